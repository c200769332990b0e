"""Find one topology's cables in another."""

from collections import Counter
from collections.abc import Hashable, Iterator

import numpy as np

from topodiag.arrays import Ints
from topodiag.topology.model import Topology


def cables_in(one: Topology, other: Topology) -> Ints:
    """Return the index in `other` of each of `one`'s cables, or -1.

    A cable between switches is known by its ends and their ports. A host's is known by its endpoint alone, so
    it stays the same cable when a repair moves it to another port.
    """
    if one.cables == other.cables:
        return np.arange(len(one.cables))
    index = {key: i for i, key in enumerate(_keys(other))}
    return np.array([index.get(key, -1) for key in _keys(one)], int)


def _keys(topology: Topology) -> Iterator[Hashable]:
    seen = Counter[Hashable]()
    for cable in topology.cables:
        hosts = frozenset(end for end in (cable.a, cable.b) if end in topology.index)
        ports = frozenset(((cable.a, cable.a_port), (cable.b, cable.b_port)))
        ends = hosts or ports
        seen[ends] += 1
        yield ends, seen[ends]
