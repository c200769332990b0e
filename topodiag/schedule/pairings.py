"""The rounds of a bisection: who exchanges with whom."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from topodiag.arrays import Bools, Ints
from topodiag.errors import InputError
from topodiag.schedule.diagnose import Planner
from topodiag.schedule.matching import match_halves, unpaired
from topodiag.schedule.rounds import EXCHANGE, LOCAL, PAIRINGS, PINNED, Role, Round
from topodiag.topology.fabric import Crosses, Fabric

RANDOM_ROUNDS = 4
CONTRACT_PAIRINGS = 15
MAX_RANDOM_ROUNDS = 10_000
MAX_PAIRS = 2048 * 2047 // 2
"""All pairs of 2,048 endpoints: over half an hour of rounds."""


def bisection_rounds(
    fabric: Fabric, endpoints: Sequence[int], pairing: str = "auto", seed: int = 0, rounds: int | None = None
) -> list[Round]:
    """Pair the endpoints, in order of node and then rail.

    `seed` draws the `random` pairing's `rounds`, and moves other bisections' partners on by as many nodes.
    Where a contract names the bisection, `auto` is the contract's pairings, which no seed changes.
    """
    if pairing not in PAIRINGS:
        raise InputError(f"unknown pairing {pairing!r}", f"choose from {', '.join(PAIRINGS)}")
    members = np.unique(np.asarray(endpoints, np.int64))
    if pairing == "cross-rail" and len(members) % 4:
        raise InputError(
            f"the cross-rail pairing needs a multiple of 4 ranks, not {len(members)}",
            "use --pairing auto or halves",
        )
    if len(members) < 2:
        return []
    if pairing in ("halves", "cross-rail"):
        return _as_asked(fabric, members, pairing, seed)
    groups = _joined_groups(fabric, members)
    if not groups:
        return []
    if pairing == "all-pairs":
        return _all_pairs(fabric, groups)
    if pairing == "random":
        bisections = _random(fabric, groups, seed, RANDOM_ROUNDS if rounds is None else rounds)
    elif fabric.topology.contract.min_bisection and _spans_nodes(fabric, groups[0]):
        bisections = contract_pairings(fabric, members)
    else:
        pairs = _halves(members) if len(members) % 4 else _cross_rail(members)
        parts = [_halves(group) for group in groups] if _cut_off(fabric, pairs).any() else [pairs]
        bisections = [np.concatenate([_moved_on(fabric, part, seed) for part in parts])]
    planned = [_round(fabric, pairs, "bisection") for pairs in bisections]
    return planned + _extra_rounds(fabric, groups, _untested(fabric, groups, np.concatenate(bisections)))


def contract_pairings(fabric: Fabric, members: Ints) -> list[Ints]:
    """Return pairings that cross the highest tier, but for any endpoints that have no partner beyond it."""
    groups, node = _joined_groups(fabric, members), fabric.node_of
    pairings: list[Ints] = []
    for number in range(CONTRACT_PAIRINGS):
        pairs = Planner(fabric, members.tolist(), number).across_leaves(0)
        for group in groups:
            pairs += match_halves(unpaired(group.tolist(), pairs), lambda a, b: node[a] != node[b])
        pairings.append(np.sort(np.array(pairs, np.int64).reshape(-1, 2), axis=1))
    return pairings


def _halves(members: Ints) -> Ints:
    half = len(members) // 2
    return np.column_stack([members[:half], members[half : 2 * half]])


def _cross_rail(members: Ints) -> Ints:
    half = len(members) // 2
    return np.column_stack([members[:half], members[(np.arange(half) + half) ^ 1]])


def _cut_off(fabric: Fabric, pairs: Ints) -> Bools:
    return np.asarray(fabric.crosses(pairs[:, 0], pairs[:, 1]) == Crosses.NO_PATH)


def _moved_on(fabric: Fabric, pairs: Ints, nodes: int) -> Ints:
    """Shift the second half by whole nodes, unless that would take some pair off the network."""
    per_node = int(np.count_nonzero(fabric.node_of[pairs[:, 0]] == fabric.node_of[pairs[0, 0]]))
    moved = np.column_stack([pairs[:, 0], np.roll(pairs[:, 1], -(nodes * per_node % len(pairs)))])
    crosses = fabric.crosses(moved[:, 0], moved[:, 1])
    return pairs if np.isin(crosses, [Crosses.NODE, Crosses.NO_PATH]).any() else moved


def _round(fabric: Fabric, pairs: Ints, role: Role) -> Round:
    local = (fabric.node_of[pairs[:, 0]] == fabric.node_of[pairs[:, 1]]).all()
    return Round(EXCHANGE, tuple(map(tuple, pairs.tolist())), role, LOCAL if local else PINNED)


def _as_asked(fabric: Fabric, members: Ints, pairing: str, seed: int) -> list[Round]:
    """Plan a named pairing exactly, or refuse it."""
    pairs = _halves(members) if pairing == "halves" else _cross_rail(members)
    if len(missing := pairs[_cut_off(fabric, pairs)]):
        a, b = (fabric.names[end] for end in missing[0])
        raise InputError(
            f"the {pairing} pairing needs a path between {a} and {b}, and the topology has none",
            "use --pairing auto, which keeps to what is joined",
        )
    odd = np.zeros(fabric.n_endpoints, bool)
    odd[members[2 * len(pairs) :]] = True
    extra = _extra_rounds(fabric, _joined_groups(fabric, members), odd)
    return [_round(fabric, _moved_on(fabric, pairs, seed), "bisection"), *extra]


def _spans_nodes(fabric: Fabric, group: Ints) -> bool:
    return bool(fabric.node_of[group].min() != fabric.node_of[group].max())


def _joined_groups(fabric: Fabric, members: Ints) -> list[Ints]:
    """Split into the sets that the network joins or, where it joins no two nodes, into nodes."""
    islands = [group for group in _split(members, fabric.island_of) if _spans_nodes(fabric, group)]
    return islands or [group for group in _split(members, fabric.node_of) if len(group) > 1]


def _split(members: Ints, number_of: Ints) -> list[Ints]:
    ordered = members[np.argsort(number_of[members], kind="stable")]
    return np.split(ordered, np.flatnonzero(np.diff(number_of[ordered])) + 1)


def _untested(fabric: Fabric, groups: list[Ints], pairs: Ints) -> Bools:
    """Mark those that sat out, or met only their own node although the network joins them to another."""
    if _spans_nodes(fabric, groups[0]):
        pairs = pairs[fabric.node_of[pairs[:, 0]] != fabric.node_of[pairs[:, 1]]]
    untested = np.ones(fabric.n_endpoints, bool)
    untested[pairs] = False
    return untested


def _extra_rounds(fabric: Fabric, groups: list[Ints], untested: Bools) -> list[Round]:
    """Give a partner to each untested member of the groups, in as many rounds as that takes."""
    waiting = untested.copy()
    planned = []
    while pairs := [pair for group in groups for pair in _partners(fabric, group, waiting)]:
        waiting[np.array(pairs)] = False
        planned.append(_round(fabric, np.array(pairs), "extra"))
    return planned


def _partners(fabric: Fabric, group: Ints, waiting: Bools) -> Iterable[tuple[int, int]]:
    """Pair each waiting member with a free one, about half the group away and on another node if any is."""
    node = fabric.node_of[group] if _spans_nodes(fabric, group) else group
    busy: set[int] = set()
    for i in np.flatnonzero(waiting[group]).tolist():
        start = (i + len(group) // 2) % len(group)
        others = chain(range(start, len(group)), range(start))
        j = next((j for j in others if j not in busy and node[j] != node[i]), None)
        if i not in busy and j is not None:
            busy |= {i, j}
            yield int(group[min(i, j)]), int(group[max(i, j)])


def _all_pairs(fabric: Fabric, groups: list[Ints]) -> list[Round]:
    """Run a round-robin tournament in each group: n - 1 rounds, or n where n is odd."""
    count = sum(len(group) * (len(group) - 1) // 2 for group in groups)
    if count > MAX_PAIRS:
        raise InputError(
            f"all-pairs would measure {count:,} pairs, and the limit is {MAX_PAIRS:,} (2,048 ranks)",
            "use --pairing random, or `topodiag diagnose`, which plans 16 rounds at any size",
        )
    turns = max((len(group) - 1) | 1 for group in groups)
    return [_round(fabric, np.concatenate([_circle(g, t) for g in groups]), "extra") for t in range(turns)]


def _circle(group: Ints, turn: int) -> Ints:
    """Return one turn of the circle method: the seats that add up to twice the turn meet."""
    seats = (len(group) - 1) | 1
    first = np.arange(seats if turn < seats else 0)
    second = (2 * turn - first) % seats
    second[second == first] = seats  # the one left over meets the member outside the circle, if there is one
    return group[np.column_stack([first, second])[(first < second) & (second < len(group))]]


def _random(fabric: Fabric, groups: list[Ints], seed: int, rounds: int) -> list[Ints]:
    """Draw bisections that halve the nodes at random and pair the halves at random."""
    most = max(RANDOM_ROUNDS, min(MAX_RANDOM_ROUNDS, MAX_PAIRS // sum(len(g) // 2 for g in groups)))
    if not 1 <= rounds <= most:
        raise InputError(f"cannot plan {rounds:,} random rounds of this size", f"ask for 1 to {most:,}")
    rng = np.random.default_rng(seed % 2**64)
    bisections = []
    for _ in range(rounds):
        place = rng.permutation(len(fabric.topology.nodes))[fabric.node_of] + rng.random(fabric.n_endpoints)
        bisections.append(np.concatenate([_shuffled(fabric, g[np.argsort(place[g])], rng) for g in groups]))
    return bisections


def _shuffled(fabric: Fabric, group: Ints, rng: np.random.Generator) -> Ints:
    pairs = _halves(group)
    pairs[:, 1] = rng.permutation(pairs[:, 1])
    # One node may straddle the cut. Where it meets itself, trade partners with pairs that are clear of it.
    straddles = fabric.node_of[pairs] == fabric.node_of[group[len(pairs)]]
    inside, clear = np.flatnonzero(straddles.all(axis=1)), np.flatnonzero(~straddles.any(axis=1))
    inside, clear = inside[: len(clear)], clear[: len(inside)]
    pairs[np.r_[inside, clear], 1] = pairs[np.r_[clear, inside], 1]
    return pairs
