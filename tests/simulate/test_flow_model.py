"""The flow model, against figures worked out by hand and against networkx."""

from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from topodiag.journal.records import Key, Status
from topodiag.schedule.rounds import EXCHANGE, LOCAL, ONE_WAY, PINNED, Round
from topodiag.simulate.faults import parse_fault
from topodiag.simulate.network import ROUTINGS, Loads, fair_rates
from topodiag.simulate.shapes import Shape, shape_for
from topodiag.simulate.simulator import EXACT, ROUGH, TIGHT, Simulator
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Cable, Endpoint, Node, Switch, Topology
from topodiag.topology.routes import UNREACHABLE, Paths

# Endpoints 0-15 are under leaf0 and 16-31 under leaf1, which have 16 uplinks each.
TWO_LEAVES = Shape(32, 1, nodes_per_leaf=16, spines=4, links_per_spine=4).build()
ACROSS = [(i, i + 16) for i in range(16)]


def measure(topology, pairs, *faults, op=ONE_WAY, routing=None, world=EXACT, number=0, profile=PINNED):
    simulator = Simulator(Fabric(topology), [*map(parse_fault, faults)], world, routing=routing)
    return simulator.measure(Round(op, tuple(pairs), "spine", profile), Key(round=number))


def rates(*args, **kwargs):
    return measure(*args, **kwargs).gbytes_per_s


def wired(*cables):
    names = dict.fromkeys(name for cable in cables for name in cable[:2])
    endpoints = tuple(Endpoint(*name.split("/")) for name in sorted(names) if "/" in name)
    switches = tuple(Switch(name) for name in names if "/" not in name)
    nodes = tuple(map(Node, dict.fromkeys(endpoint.node for endpoint in endpoints)))
    return Topology("test", nodes, endpoints, switches, tuple(Cable(*cable) for cable in cables))


@given(st.lists(st.sets(st.integers(0, 5), min_size=1), min_size=1, max_size=12), st.integers(0, 99))
def test_every_flow_is_the_fastest_on_some_full_link(paths, seed):
    rng = np.random.default_rng(seed)
    flow, link = np.array([(i, link) for i, path in enumerate(paths) for link in path]).T
    capacity, part = rng.integers(0, 5, 6) * 10.0, rng.choice([0.5, 1], len(flow))
    rate = fair_rates(len(paths), Loads(flow, link, part), capacity)
    carried = np.bincount(link, part * rate[flow], 6)
    assert (carried <= capacity + 1e-6).all()
    for i, path in enumerate(paths):
        assert any(
            carried[k] > capacity[k] - 1e-6 and rate[i] > rate[flow[link == k]].max() - 1e-6 for k in path
        )


@given(st.integers(2, 12), st.floats(0.1, 0.9), st.integers(0, 99))
def test_next_hops_are_exactly_those_on_shortest_paths(n, density, seed):
    graph = nx.gnp_random_graph(n, density, seed)
    tail, head = np.array([*graph.to_directed().edges], int).reshape(-1, 2).T
    paths = Paths(n, tail, head, np.arange(n))
    at, target = np.divmod(np.arange(n * n), n)
    question, link = paths.next_links(at, target).all()
    hops = dict(nx.all_pairs_shortest_path_length(graph))
    assert paths.hops(at, target).tolist() == [
        hops[a].get(b, UNREACHABLE) for a in range(n) for b in range(n)
    ]
    nearer = {(a * n + b, c) for a in graph for b in hops[a] for c in graph[a] if hops[c][b] < hops[a][b]}
    assert set(zip(question.tolist(), head[link].tolist(), strict=True)) == nearer


def test_an_exchange_shows_the_slower_direction_and_one_way_rounds_tell_them_apart():
    fault = "endpoint:gpu001/mlx5_0=50%,tx"
    assert rates(TWO_LEAVES, [(0, 1), (2, 3)], fault, op=EXCHANGE).tolist() == [25, 25, 50, 50]
    assert [rates(TWO_LEAVES, [pair], fault)[0] for pair in [(0, 1), (1, 0)]] == [25, 50]


@pytest.mark.parametrize(
    ("fault", "slow"),
    [
        ("node:gpu001", [0, 1]),
        ("rail:mlx5_1", [1, 3]),
        ("switch:leaf0", [0, 2]),
        ("cluster", [0, 1, 2, 3]),
        ("uplinks:leaf0", []),
        ("nvlink:gpu001", []),
    ],
)
def test_each_fault_slows_its_own_part(fault, slow):
    measured = rates(Shape(4, 2).build(), [(0, 4), (1, 5), (2, 6), (3, 7)], fault)
    assert measured.tolist() == [25 if pair in slow else 50 for pair in range(4)]


def test_dead_and_unjoined_pairs_never_finish():
    measured = measure(Shape(3, 2, spines=0).build(), [(0, 2), (1, 4), (3, 5)], "endpoint:gpu001/mlx5_0=dead")
    assert measured.gbytes_per_s.tolist() == [0, 0, 50]
    assert measured.status.tolist() == [Status.TIMED_OUT, Status.NO_CONNECTION, Status.OK]


def test_under_adaptive_routing_a_bad_uplink_slows_its_whole_leaf_and_only_at_full_load():
    assert rates(TWO_LEAVES, ACROSS, "uplink:leaf0=25%") == pytest.approx([50 * 15.25 / 16] * 16)
    assert rates(TWO_LEAVES, ACROSS[:8], "uplink:leaf0=25%") == pytest.approx([50] * 8)


def test_under_static_routing_a_bad_uplink_slows_one_destination():
    assert sorted(rates(TWO_LEAVES, ACROSS, "uplink:leaf0=25%", routing="static")) == [12.5] + [50] * 15


@pytest.mark.parametrize("routing", ["adaptive", "static"])
def test_a_shift_runs_at_line_rate_through_three_tiers(routing):
    assert rates(
        shape_for(4096).build(), [(i, i + 2048) for i in range(2048)], routing=routing
    ).min() == pytest.approx(50)


def test_oversubscribed_uplinks_are_shared():
    assert rates(
        Shape(32, 1, nodes_per_leaf=16, spines=4, links_per_spine=1).build(), ACROSS
    ) == pytest.approx([12.5] * 16)


def test_ecmp_fills_as_many_uplinks_as_random_choices_hit():
    topology = Shape(32, 1, nodes_per_leaf=16, spines=16, links_per_spine=1).build()
    mean = np.mean([rates(topology, ACROSS, routing="ecmp", number=n) for n in range(100)])
    assert mean / 50 == pytest.approx(1 - (15 / 16) ** 16, abs=0.02)


@pytest.mark.parametrize(("routing", "same"), [("ecmp", False), ("ecmp-pair", True), ("static", True)])
def test_only_ecmp_by_connection_gives_a_pair_a_new_path(routing, same):
    first, second = (rates(TWO_LEAVES, ACROSS, routing=routing, number=n).tolist() for n in range(2))
    assert (first == second) == same


@pytest.mark.parametrize("routing", ROUTINGS)
def test_switches_route_around_a_link_that_is_down(routing):
    assert rates(TWO_LEAVES, ACROSS, *["uplink:leaf0=down"] * 15, routing=routing).sum() == pytest.approx(50)


def test_adaptive_traffic_takes_both_ways_round_a_ring():
    ring = wired(
        ("a/0", "s0", 50),
        ("b/0", "s2", 50),
        ("c/0", "s1", 50),
        ("s0", "s1", 10),
        ("s1", "s2", 10),
        ("s2", "s3", 30),
        ("s3", "s0", 20),
    )
    assert rates(ring, [(0, 1)], routing="adaptive") == pytest.approx([30])
    assert rates(ring, [(0, 1)], routing="ecmp")[0] in (10, 20)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize(
    "cables",
    [
        [("a/0", "b/0", 50)],
        [("a/0", "s", 25), ("a/0", "s", 25), ("b/0", "s", 50)],
        [("a/0", "s", 25), ("a/0", "t", 25), ("b/0", "s", 25), ("b/0", "t", 25)],
        [("a/0", "s"), ("b/0", "t"), ("s", "top"), ("t", "top")],
    ],
    ids=["back to back", "two ports", "two planes", "no speeds"],
)
def test_unusual_wiring_carries_its_line_rate(cables, routing):
    assert rates(wired(*cables), [(0, 1)], routing=routing) == pytest.approx([50])


def test_nvlink_joins_a_domain_only_in_local_rounds():
    topology = Shape(2, 2).build()
    nodes = tuple(replace(node, nvlink_domain="rack") for node in topology.nodes)
    topology = replace(topology, nodes=nodes, nvlink_gbytes_per_s=900)
    assert rates(topology, [(0, 2), (1, 3)], "nvlink:gpu001/mlx5_0", profile=LOCAL).tolist() == [450, 900]
    assert rates(topology, [(0, 2), (1, 3)], "nvlink:gpu001/mlx5_0").tolist() == [50, 50]


def test_the_tight_world_has_new_noise_each_round_and_the_rough_one_lasting_rates():
    topology, pairs = shape_for(2048).build(), [(i, i + 1024) for i in range(1024)]
    tight, rough = (
        [rates(topology, pairs, world=replace(w, outlier_chance=0), number=n) for n in range(2)]
        for w in (TIGHT, ROUGH)
    )
    assert (tight[0].mean(), tight[0].std()) == pytest.approx((48.5, 0.485), abs=0.05)
    assert abs(np.corrcoef(tight)[0, 1]) < 0.1 < 0.9 < np.corrcoef(rough)[0, 1]
    assert np.quantile(rough[0], [0.5, 0.95]) == pytest.approx([39.8, 44.1], abs=0.3)


def test_dips_pass():
    topology, pairs = shape_for(2048).build(), [(i, i + 1024) for i in range(1024)]
    first, second = (
        rates(topology, pairs, world=replace(EXACT, outlier_chance=0.02), number=n) < 46 for n in range(2)
    )
    assert 10 < first.sum() < 35
    assert (first & second).sum() < 3
