"""Choose the next batch of retests from the samples so far."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from topodiag.analysis.judge.diagnosis import Diagnosis, diagnose
from topodiag.analysis.judge.grouping import dense, distinct, split
from topodiag.analysis.judge.packing import Packer
from topodiag.analysis.judge.partners import GoodPartners
from topodiag.analysis.judge.paths import RETESTS_OF_A_PAIR
from topodiag.analysis.judge.samples import gather, pair_keys
from topodiag.analysis.uplink_retests import more_load
from topodiag.arrays import Ints
from topodiag.journal.records import Launch, PairRound
from topodiag.schedule.diagnose import Planner, both_ways
from topodiag.schedule.diagnose_matching import Pair
from topodiag.schedule.rounds import EXCHANGE, LOCAL, ONE_WAY, SITE, Round
from topodiag.topology.fabric import Fabric

MAX_BATCHES = 3
MAX_ROUNDS = 8
"""In one batch, across the network, beside those that load the uplinks again."""

_LOCAL_ROUNDS = 4
_PARTNERS = 2
_MANY_DIPS = 32
"""Of this many slow pairs some will dip again by chance, so all are repeated twice in the first batch."""
_LIGHT_LOAD = 16
"""In undescribed wiring, a retest round has at most one flow for this many endpoints."""


def plan_retests(fabric: Fabric, launch: Launch, rounds: Sequence[PairRound]) -> list[Round]:
    """Return the next batch of retests, or none when the evidence is in."""
    batch = 1 + max((round_.key.attempt for round_ in rounds), default=MAX_BATCHES)
    if batch > MAX_BATCHES:
        return []
    planned: list[Round] = []
    for diagnosis in diagnose(fabric, launch, gather(rounds)):
        planned += _Batch(diagnosis, rounds, batch).plan()
    return planned


class _Batch:
    """The retests of one medium. They run as its fixed rounds did, so that the figures compare."""

    def __init__(self, diagnosis: Diagnosis, rounds: Sequence[PairRound], number: int) -> None:
        self.diagnosis, self.rounds, self.number = diagnosis, rounds, number
        self.evidence, self.samples = diagnosis.evidence, diagnosis.evidence.samples
        model = rounds[self.samples.round[0]]
        profile = LOCAL if self.evidence.local and model.profile != SITE else model.profile
        self.blank = Round(model.op, (), "retest", profile)
        self.exchange = model.op == EXCHANGE
        # A bisection asks whether its own pairs are sound. It takes other partners only where it must.
        self.localises = all(round_.role not in ("bisection", "extra") for round_ in rounds)

    def plan(self) -> list[Round]:
        """Return the batch's rounds."""
        rows = self._open_pairs()
        if self.evidence.by_node:
            return self._as_rounds(self._with_their_company(rows))
        loaded = more_load(self.diagnosis, self.number) if self.localises else []
        packer, left = self._pack(rows, MAX_ROUNDS)
        screens = [] if loaded else self._screens(left)
        if screens:
            packer, _ = self._pack(rows[self.evidence.telling[rows]], MAX_ROUNDS - len(screens))
        return self._as_rounds([*screens, *packer.rounds, *loaded])

    def _as_rounds(self, pairings: Sequence[Sequence[tuple[int, ...]]]) -> list[Round]:
        return [replace(self.blank, groups=tuple(pairs)) for pairs in pairings]

    def _open_pairs(self) -> Ints:
        """Return a row for each slow pair that a repeat could settle, the most suspicious first."""
        evidence, samples = self.evidence, self.samples
        slow = self.diagnosis.pairs.standing | (self.diagnosis.pairs.weak & ~samples.retest)
        rows = np.flatnonzero(slow & (evidence.telling | ~evidence.cleared))
        if not len(rows):
            return rows
        keys = (
            pair_keys(samples.src, samples.dst)
            if self.exchange
            else samples.src * len(evidence.best) + samples.dst
        )
        pair, size = dense(keys)
        repeats = distinct(pair[samples.retest], samples.round[samples.retest], size)[pair[rows]]
        # Every repeat of a dead pair costs a deadline, and it fails whatever they show.
        settled = self.diagnosis.pairs.repeated[rows] | evidence.dead[rows]
        rows = rows[
            (repeats < np.where(evidence.dead[rows], 1, RETESTS_OF_A_PAIR))
            | (~settled & ~evidence.cleared[rows])
        ]
        rows = rows[np.lexsort((evidence.ratio[rows], ~evidence.telling[rows]))]
        return rows[np.sort(np.unique(pair[rows], return_index=True)[1])]

    def _pack(self, rows: Ints, max_rounds: int) -> tuple[Packer, Ints]:
        """Pack suspects with good partners, then the pairs themselves; return the rows that found no room."""
        evidence, samples = self.evidence, self.samples
        with_partners = self._with_good_partners(rows[evidence.telling[rows]])
        # In undescribed wiring as few run together as will fit, and in the last batch each runs by itself.
        most = len(evidence.launch.endpoints) // _LIGHT_LOAD if self.number < MAX_BATCHES else 1
        room = max(1, min(most, -(-(len(rows) + len(with_partners)) // max_rounds)))
        max_rounds = _LOCAL_ROUNDS if evidence.local else max_rounds
        packer = Packer(evidence.fabric, max_rounds, self.exchange, evidence.local, room)
        for pair in with_partners:
            packer.add(pair)
        pairs = list(zip(samples.src[rows].tolist(), samples.dst[rows].tolist(), strict=True))
        left = rows[[not packer.add(pair) for pair in pairs]]
        if self.number == 1 and len(rows) >= _MANY_DIPS and not len(left):
            for pair in pairs:
                packer.add(pair)
        return packer, left

    def _with_good_partners(self, rows: Ints) -> list[Pair]:
        evidence = self.evidence
        rows = rows if self.localises else rows[evidence.dead[rows]]
        sides = evidence.sides.reshape(2, -1)[:, rows]
        unproven = (evidence.best[sides] < evidence.mark[rows]) | evidence.dead[rows]
        suspects = sides.T[unproven.T].tolist()
        if self.localises and self.number == 1:
            for fault in self.diagnosis.faults:
                if fault.kind == "endpoint" and fault.level.measured > 0:
                    suspects += (2 * fault.endpoints[0] + np.arange(2)[fault.ways]).tolist()
        # A finding that rests only on flows which may have collided is tried alone, member by member.
        doubted = [
            side
            for fault in self.diagnosis.faults
            if fault.kind in ("endpoint", "node") and not evidence.telling[fault.rows].any()
            for side in (2 * fault.endpoints + np.arange(2)[fault.ways, None]).ravel().tolist()
        ]
        if not suspects and not doubted:
            return []
        wanted = dict.fromkeys(suspects, _PARTNERS) | dict.fromkeys(doubted, 1)
        good = GoodPartners(self.diagnosis)
        return [
            (partner, side // 2) if side % 2 else (side // 2, partner)
            for side, count in wanted.items()
            if not (self.exchange and side % 2 and side - 1 in wanted)
            for partner in good.choose(side // 2, count)
        ]

    def _screens(self, left: Ints) -> list[Sequence[tuple[int, ...]]]:
        """Where too many pairs collided to repeat each alone, test all their ends inside the leaves."""
        evidence, fabric = self.evidence, self.evidence.fabric
        left = left[~evidence.telling[left]]
        if not len(left) or self.number > 1:
            return []
        members = np.unique(evidence.sides // 2).tolist()
        pairs = Planner(fabric, members, self.number).inside_leaves(0, lend=False)
        return [way.groups for way in both_ways(pairs, "retest")[: 1 if self.exchange else 2]]

    def _with_their_company(self, rows: Ints) -> list[list[Pair]]:
        """Repeat all that the same nodes ran in that round: a node's flows share its NICs."""
        node_of, pairings = self.evidence.fabric.node_of, []
        for number, same in split(self.samples.round[rows]):
            before = self.rounds[number]
            nodes = node_of[np.r_[self.samples.src[rows[same]], self.samples.dst[rows[same]]]]
            keep = np.isin(node_of[before.src], nodes) | np.isin(node_of[before.dst], nodes)
            keep &= (node_of[before.src] != node_of[before.dst]) & (
                (before.src < before.dst) | (before.op == ONE_WAY)
            )
            pairings.append(list(zip(before.src[keep].tolist(), before.dst[keep].tolist(), strict=True)))
        return pairings[:MAX_ROUNDS]
