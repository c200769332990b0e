"""The turns of a step of pairs: it runs once for each GPU that shares a NIC, and once for each plane."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from topodiag.probe.binding import Binding

Turn: TypeAlias = Mapping[int, Binding]
"""By endpoint, the binding that drives it."""


def split_by_plane(bindings: Iterable[Binding]) -> list[list[Binding]]:
    """Return the bindings of each plane. Within one, no rank has two."""
    planes = defaultdict(list)
    for binding in bindings:
        planes[binding.plane].append(binding)
    return [planes[plane] for plane in sorted(planes)]


def list_turns(bindings: Iterable[Binding]) -> list[Turn]:
    """Return the turns in order. An endpoint with fewer GPUs than the others has them go again."""
    turns: list[Turn] = []
    for plane in split_by_plane(bindings):
        users = defaultdict(list)
        for binding in sorted(plane, key=lambda binding: binding.turn):
            users[binding.endpoint].append(binding)
        turns += [
            {endpoint: own[turn % len(own)] for endpoint, own in users.items()}
            for turn in range(max(map(len, users.values())))
        ]
    return turns or [{}]
