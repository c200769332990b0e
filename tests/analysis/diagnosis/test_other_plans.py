"""Rounds that another tool planned and measured."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.analysis.diagnosis.fabrics import (
    RAILS,
    build,
    judge,
    measure,
    named,
    scaled,
    simulate,
    written_out,
)
from topodiag.analysis.analyzers.bandwidth import analyze_step as judge_step
from topodiag.analysis.retests.batch import plan_retests
from topodiag.journal.records import Key, Launch, PairRound
from topodiag.schedule.rounds import EXCHANGE, LOCAL, ONE_WAY
from topodiag.simulate.shapes import Shape
from topodiag.topology.fabric import Fabric
from topodiag.topology.layout import assume_wiring

TEN = Fabric(assume_wiring("ten", Shape(10, 1).build().endpoints))


def all_pairs(rate, **options):
    rounds = [[(a, b, rate(a, b)), (b, a, rate(a, b))] for a, b in combinations(range(10), 2)]
    return written_out(TEN, rounds, EXCHANGE, **options)


def test_pairs_that_differ_by_thirteen_per_cent_are_all_healthy():
    assert not all_pairs(lambda a, b: 44.2 if (a + b) % 3 == 0 else 39.0).flows.weak.any()


def test_exchanges_name_the_endpoint_but_no_direction():
    assert named(all_pairs(lambda a, b: 20 if 3 in (a, b) else 40)) == {"endpoint:gpu004/mlx5_0": None}


def test_a_host_that_is_fine_with_most_partners_is_not_condemned():
    bad = {(1, 4): 1, (4, 7): 0, (2, 6): 0}
    judgement = all_pairs(lambda a, b: bad.get((a, b), 40))
    assert [(f.kind, f.severity) for f in judgement.findings] == [("path", "fail")] * 2 + [("path", "warn")]
    assert judgement.flows.weak.sum() == 6


def test_a_long_run_of_nccl_tests_is_no_passing_dip():
    (finding,) = all_pairs(lambda a, b: 1 if (a, b) == (1, 4) else 40, transport="nccl-tests").findings
    assert (finding.kind, finding.severity) == ("path", "fail")


@pytest.mark.parametrize("fault", ["endpoint:gpu007/mlx5_3", "node:gpu007", "uplinks:leaf3"])
def test_a_few_random_pairings_are_enough(fault):
    assert set(named(judge(simulate(build(RAILS), f"{fault}=50%"), pairing="random", retests=False))) == {
        fault
    }


def test_one_pairing_with_no_retest_can_only_warn():
    judgement = judge(simulate(build(RAILS), "endpoint=50%"), pairing="auto", retests=False)
    assert [(f.kind, f.severity) for f in judgement.findings] == [("path", "warn")]


def test_flows_of_one_round_that_leave_the_same_endpoint_share_its_link():
    fabric = Fabric(Shape(6, 1).build())
    rounds = [[(a, (a + step) % 6, 24) for a in range(6) for step in (gap, gap + 1)] for gap in (1, 2, 4)]
    assert named(written_out(fabric, rounds)) == {}
    halved = [[(a, b, rate / 2) for a, b, rate in rows] for rows in rounds]
    assert any(finding.severity == "fail" for finding in written_out(fabric, halved).findings)


@pytest.mark.parametrize("part", ["endpoint:gpu007/mlx5_3", "switch:leaf3"])
def test_a_tool_that_sends_a_nodes_own_pairs_through_its_nics_gives_a_dead_part_one_finding(part):
    fabric, launch, rounds = measure(simulate(build(RAILS), f"{part}=dead"), retests=False)
    alive = np.concatenate([r.src[r.gbytes_per_s > 0] for r in rounds if r.profile != LOCAL])

    def through_nics(round_):
        works = np.isin(round_.src, alive) & np.isin(round_.dst, alive)
        return scaled(replace(round_, gbytes_per_s=np.full(len(works), 48.0)), ~works, 0)

    rounds = [through_nics(r) if r.profile == LOCAL else r for r in rounds]
    judgement = judge_step(fabric, replace(launch, transport="csv", simulated=False), rounds)
    assert set(named(judgement)) == {part}
    assert judgement.flows.weak[judgement.flows.gbytes_per_s == 0].all()


def test_nothing_finishing_is_one_finding():
    assert named(all_pairs(lambda a, b: 0)) == {"cluster:ten": None}


def odd_topology(random):
    shape = Shape(
        nodes=random.randint(1, 9),
        rails=random.randint(1, 3),
        layout=random.choice(["rail-optimized", "top-of-rack"]),
        nodes_per_leaf=random.randint(1, 4),
        spines=random.randint(0, 2),
        links_per_spine=random.randint(1, 2),
        leaves_per_pod=random.choice([None, 2]),
        routing=random.choice(["adaptive", "ecmp", "static", "unknown"]),
    )
    topology = shape.build()
    if random.random() < 0.2:
        return assume_wiring("odd", topology.endpoints, random.choice([None, 50]), random.random() < 0.5)
    speeds = random.choice([[50], [50], [None], [25, 50, None]])
    cables = [
        replace(c, gbytes_per_s=random.choice(speeds)) for c in topology.cables if random.random() < 0.95
    ]
    return replace(topology, cables=tuple(cables))


def odd_round(random, n_endpoints, number, rates):
    order = random.sample(range(n_endpoints), n_endpoints // 2 * 2)[: 2 * random.randint(0, n_endpoints)]
    op = random.choice([ONE_WAY, ONE_WAY, EXCHANGE])
    src, dst = order[::2], order[1::2]
    src, dst = (src + dst, dst + src) if op == EXCHANGE else (src, dst)
    rate = np.array([random.choice(rates) for _ in src], float)
    columns = np.array(src, int), np.array(dst, int), rate, 2 * (rate == 0)
    return PairRound(Key(round=number), 0, op, "imported", *columns, saturating=random.random() < 0.95)


@pytest.mark.filterwarnings("error")
@given(st.randoms(use_true_random=True))
def test_any_samples_on_any_wiring_give_a_judgement_and_valid_retests(random):
    fabric = Fabric(odd_topology(random))
    rates = random.choice([[48] * 9 + [0, 20], [0], [0, 1, 12, 24, 48, 400], [20]])
    rounds = [odd_round(random, fabric.n_endpoints, i, rates) for i in range(random.randint(0, 14))]
    transport = random.choice(["nccl", "mpi", "csv"])
    launch = Launch(
        0, "diagnose", transport, tuple(range(fabric.n_endpoints)), rails_chosen=transport != "mpi"
    )
    judgement = judge_step(fabric, launch, rounds)
    assert judgement.flows.weak[judgement.flows.gbytes_per_s == 0].all()
    assert any(f.severity == "fail" for f in judgement.findings) or judgement.flows.gbytes_per_s.all()
    assert all(np.isfinite(finding.ratio) for finding in judgement.findings)
    for round_ in plan_retests(fabric, launch, rounds):
        members = [end for pair in round_.groups for end in pair]
        assert 0 < len(members) == len(set(members))
