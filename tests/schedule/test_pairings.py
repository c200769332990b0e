"""The pairings of a bisection."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from topodiag.errors import InputError
from topodiag.schedule.pairings import bisection_rounds
from topodiag.schedule.rounds import PAIRINGS
from topodiag.topology.fabric import Crosses, Fabric
from topodiag.topology.layout import assume_wiring
from topodiag.topology.model import Endpoint


def cluster(rails_by_node, joined=True):
    endpoints = [
        Endpoint(f"n{i}", str(rail)) for i, rails in enumerate(rails_by_node) for rail in range(rails)
    ]
    return Fabric(assume_wiring("test", endpoints, rails_joined=joined))


def plan(fabric, *args, **kwargs):
    return bisection_rounds(fabric, range(fabric.n_endpoints), *args, **kwargs)


def test_halves_give_the_odd_rank_a_round_that_is_not_counted():
    first, second = plan(cluster([1] * 7), "halves")
    assert (first.groups, first.role) == (((0, 3), (1, 4), (2, 5)), "bisection")
    assert (second.groups, second.role) == (((2, 6),), "extra")


@pytest.mark.parametrize("pairing", ["cross-rail", "auto"])
def test_eight_ranks_change_rail(pairing):
    assert [r.groups for r in plan(cluster([2] * 4), pairing)] == [((0, 5), (1, 4), (2, 7), (3, 6))]


def test_auto_takes_halves_for_other_counts():
    assert [r.groups for r in plan(cluster([2] * 3))] == [((0, 3), (1, 4), (2, 5))]


def test_auto_keeps_to_rails_that_are_not_joined():
    first, second = plan(cluster([2] * 5, joined=False))
    assert set(first.groups) == {(0, 4), (1, 5), (2, 6), (3, 7)}
    assert set(second.groups) == {(2, 8), (3, 9)}


def test_the_order_of_launch_does_not_matter():
    fabric = cluster([2] * 4)
    assert bisection_rounds(fabric, [7, 2, 5, 0], "halves")[0].groups == ((0, 5), (2, 7))


def test_one_node_is_paired_inside_itself():
    assert [(r.profile, len(r.groups)) for r in plan(cluster([8], joined=False))] == [("local", 4)]


@pytest.mark.parametrize(
    ("fabric", "options", "problem"),
    [
        (cluster([2] * 3), {"pairing": "cross-rail"}, "multiple of 4 ranks, not 6"),
        (cluster([2] * 4, joined=False), {"pairing": "cross-rail"}, "between n0/0 and n2/1"),
        (cluster([2] * 3, joined=False), {"pairing": "halves"}, "between n0/0 and n1/1"),
        (cluster([1] * 2049), {"pairing": "all-pairs"}, "the limit is"),
        (cluster([2] * 2), {"pairing": "random", "rounds": 0}, "0 random rounds"),
        (cluster([2] * 2), {"pairing": "ring"}, "unknown pairing"),
    ],
)
def test_a_pairing_that_cannot_run_is_refused_with_a_remedy(fabric, options, problem):
    with pytest.raises(InputError, match=problem) as refusal:
        plan(fabric, **options)
    assert refusal.value.remedy


@given(st.integers(2, 40))
def test_all_pairs_meet_once_in_the_fewest_rounds(n):
    rounds = plan(cluster([1] * n), "all-pairs")
    assert sorted(pair for r in rounds for pair in r.groups) == list(combinations(range(n), 2))
    assert len(rounds) == n - 1 + n % 2


@pytest.mark.parametrize(("pairing", "joined"), [("halves", False), ("auto", False), ("cross-rail", True)])
def test_each_seed_moves_the_partners_on_by_a_node(pairing, joined):
    fabric = cluster([2] * 8, joined)
    partners = [dict(plan(fabric, pairing, seed)[0].groups)[0] for seed in range(5)]
    assert [partner - partners[0] for partner in partners] == [0, 2, 4, 6, 0]


def test_random_partners_follow_the_seed():
    fabric = cluster([4] * 16)
    assert plan(fabric, "random", seed=1) == plan(fabric, "random", seed=1)
    assert len({plan(fabric, "random", seed=seed, rounds=1)[0].groups for seed in range(10)}) == 10


@given(st.integers(2, 9), st.integers(1, 8), st.integers(0, 99))
def test_random_bisections_of_like_nodes_never_stay_inside_a_node(nodes, rails, seed):
    for planned in plan(cluster([rails] * nodes), "random", seed=seed):
        assert all(a // rails != b // rails for a, b in planned.groups)


@settings(max_examples=300)
@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=7),
    st.booleans(),
    st.sampled_from(PAIRINGS),
    st.integers(0, 3),
)
def test_no_round_repeats_an_endpoint_or_needs_a_missing_path(rails_by_node, joined, pairing, seed):
    fabric = cluster(rails_by_node, joined)
    try:
        rounds = plan(fabric, pairing, seed)
    except InputError:
        assert pairing in ("halves", "cross-rail")
        return
    for planned in rounds:
        pairs = np.array(planned.groups)
        assert len(np.unique(pairs)) == pairs.size
        assert Crosses.NO_PATH not in fabric.crosses(pairs[:, 0], pairs[:, 1])


@settings(max_examples=300)
@given(
    st.lists(st.integers(1, 6), min_size=2, max_size=7),
    st.booleans(),
    st.sampled_from(["auto", "random", "all-pairs"]),
)
def test_every_endpoint_joined_to_another_node_is_tested_over_the_network(rails_by_node, joined, pairing):
    fabric = cluster(rails_by_node, joined)
    node, island = fabric.node_of, fabric.island_of
    possible = {e for e in range(len(node)) if ((island == island[e]) & (node != node[e])).any()}
    tested = {e for r in plan(fabric, pairing) for a, b in r.groups if node[a] != node[b] for e in (a, b)}
    assert tested == possible
