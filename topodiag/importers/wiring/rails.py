"""Decide which rail each NIC is on, where hosts name their NICs differently or not at all.

A translation is chosen for each way of naming and not for each host, so that one host's swapped
cables stay visible.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from topodiag.hostrange import natural_key

_Names = frozenset[str]
_MAX_NAMINGS = 16
"""How many of the most common ways of naming a host with fewer NICs is tried against."""


class Plug(NamedTuple):
    """A host's NIC, and the switch that it is cabled to."""

    host: str
    nic: str | None
    leaf: str


def infer_rails(plugs: Sequence[Plug]) -> list[str]:
    """Return each plug's rail. Rails take the names that most hosts use, and differ within a host."""
    naming_of = _namings(plugs)
    by_naming: dict[_Names, list[Plug]] = defaultdict(list)
    for plug in plugs:
        if plug.nic is not None:
            by_naming[naming_of[plug.host]].append(plug)
    namings = sorted(by_naming, key=lambda names: (-len(by_naming[names]), -len(names), sorted(names)))
    usual = namings[0] if namings else frozenset()
    alike = [names for names in namings if names <= usual or names >= usual]
    named = Counter(plug.leaf for plug in plugs if plug.nic)
    rail_of_leaf = _majorities([(p.leaf, p.nic) for names in alike for p in by_naming[names] if p.nic], named)
    translations: dict[_Names, Mapping[str, str]] = {names: {} for names in alike}
    for names in namings:
        if names not in translations:
            table = translations[names] = _translate(names, usual, by_naming[names], rail_of_leaf)
            found = _majorities([(p.leaf, table.get(p.nic, p.nic)) for p in by_naming[names] if p.nic], named)
            rail_of_leaf.update({leaf: rail for leaf, rail in found.items() if leaf not in rail_of_leaf})
    rails = [p.nic and translations[naming_of[p.host]].get(p.nic, p.nic) for p in plugs]
    return _fill_unnamed(plugs, rails, rail_of_leaf, usual)


def _namings(plugs: Sequence[Plug]) -> dict[str, _Names]:
    """Return each host's NIC names, counting those it lacks if it has most of a common set."""
    own: dict[str, set[str]] = defaultdict(set)
    for plug in plugs:
        if plug.nic is not None:
            own[plug.host].add(plug.nic)
    counts = Counter(map(frozenset, own.values()))
    common = sorted(counts, key=lambda names: (-counts[names], sorted(names)))[:_MAX_NAMINGS]
    whole = {
        names: next((c for c in common if names <= c and 2 * len(names) > len(c)), names) for names in counts
    }
    return {host: whole[frozenset(names)] for host, names in own.items()}


def _majorities(votes: Iterable[tuple[str, str]], voters: Mapping[str, int]) -> dict[str, str]:
    """Return the value with most of each key's votes. A vote or two among many voters may be stray cables."""
    counts = Counter(votes)
    cast = Counter(key for key, _ in counts.elements())
    return {
        key: value
        for (key, value), count in counts.items()
        if 2 * count > cast[key] and (count > 2 or 2 * count >= voters[key])
    }


def _translate(
    names: _Names, usual: _Names, plugs: Sequence[Plug], rail_of_leaf: Mapping[str, str]
) -> dict[str, str]:
    """Return the rails of one way of naming: by the leaves that it shares, or else by the names' order."""
    votes = ((p.nic, rail_of_leaf[p.leaf]) for p in plugs if p.nic and p.leaf in rail_of_leaf)
    table = _majorities(votes, Counter(p.nic for p in plugs if p.nic))
    if len({table.get(name, name) for name in names}) < len(names):
        table = {}
    if len(names) == len(usual):
        left = sorted(names - table.keys(), key=natural_key)
        free = sorted(usual - set(table.values()), key=natural_key)
        if len(left) == len(free):
            table.update(zip(left, free, strict=True))
    return table


def _fill_unnamed(
    plugs: Sequence[Plug], rails: Sequence[str | None], rail_of_leaf: Mapping[str, str], usual: _Names
) -> list[str]:
    """Give a NIC with no name its leaf's rail, or else the first rail that its host has free."""
    filled = {i: rail for i, rail in enumerate(rails) if rail}
    taken = {(plugs[i].host, rail) for i, rail in filled.items()}
    in_order = sorted(usual, key=natural_key)
    tried: Counter[str] = Counter()
    unnamed = (i for i, rail in enumerate(rails) if not rail)
    for i in sorted(unnamed, key=lambda i: natural_key(plugs[i].leaf)):
        host, rail = plugs[i].host, rail_of_leaf.get(plugs[i].leaf)
        while rail is None or (host, rail) in taken:
            rail = in_order[tried[host]] if tried[host] < len(in_order) else str(tried[host])
            tried[host] += 1
        filled[i] = rail
        taken.add((host, rail))
    return [filled[i] for i in range(len(plugs))]
