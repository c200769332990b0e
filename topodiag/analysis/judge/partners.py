"""Partners that are known to be good."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from topodiag.analysis.judge.diagnosis import Diagnosis
from topodiag.schedule.diagnose_matching import split_by

_SEARCH = 64


class GoodPartners:
    """Endpoints that reached their mark and are part of no finding, handed out in turn."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        evidence, fabric = diagnosis.evidence, diagnosis.evidence.fabric
        good = np.zeros(len(evidence.best), bool)
        good[evidence.sides[np.tile(~evidence.slow, 2)]] = True
        for fault in diagnosis.faults:
            if fault.kind in ("endpoint", "node", "switch", "rail"):
                good.reshape(-1, 2)[fault.endpoints] = False
        members = np.flatnonzero(good.reshape(-1, 2).all(axis=1)).tolist()
        self._node: list[int] = fabric.node_of.tolist()
        self._local = evidence.local
        near = [fabric.domain_of] if evidence.local else [fabric.leaf_of, fabric.island_of]
        self._places: list[list[int]] = [place.tolist() for place in near]
        self._pools = [{place[pool[0]]: pool for pool in split_by(members, place)} for place in self._places]
        self._turn = len(evidence.samples)

    def choose(self, suspect: int, count: int) -> list[int]:
        """Return different partners, from the suspect's own leaf as far as it has them."""
        return list(islice(dict.fromkeys(self._candidates(suspect)), count))

    def _candidates(self, suspect: int) -> Iterator[int]:
        self._turn += 2
        for place, pools in zip(self._places, self._pools, strict=True):
            pool = pools.get(place[suspect], [])
            for step in range(min(len(pool), _SEARCH)):
                partner = pool[(self._turn + step) % len(pool)]
                if partner != suspect and (self._local or self._node[partner] != self._node[suspect]):
                    yield partner
