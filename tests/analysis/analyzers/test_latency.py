"""Latencies made up link by link, analyzed as a run's journal is."""

from dataclasses import replace

import numpy as np
import pytest

from topodiag.analysis.analyze import analyze
from topodiag.analysis.analyzers.latency import plan_latency_retests
from topodiag.cli.measure import latency_rounds
from topodiag.journal.codec import decode, encode
from topodiag.journal.records import End, Key, LatencyColumns, Launch, PairRound, Run, Status, StepEnd
from topodiag.runner.steps import run_plan
from topodiag.simulate.shapes import Shape
from topodiag.topology.fabric import Fabric
from topodiag.topology.layout import assume_wiring
from topodiag.topology.model import Contract

POD = Shape(16, 2, nodes_per_leaf=8, spines=4, links_per_spine=2).build()
FABRIC = Fabric(POD)
HOSTS_US, SWITCH_US = 2.0, 0.9
"""A pair across the spines takes 4.7 µs, and one under a leaf 2.9."""
SICK, OTHER = 13, 26
LEAF = FABRIC.leaf_of[SICK]


def at(*endpoints):
    return lambda a, b: np.isin(a, endpoints) * 1.0 + np.isin(b, endpoints)


def over_uplinks(a, b):
    return (FABRIC.leaf_of[a] == LEAF) != (FABRIC.leaf_of[b] == LEAF)


def under_leaf(a, b):
    return (FABRIC.leaf_of[a] == LEAF) | (FABRIC.leaf_of[b] == LEAF)


def across(a, b):
    return FABRIC.leaf_of[a] != FABRIC.leaf_of[b]


def on_node(a, b):
    return at(*np.flatnonzero(FABRIC.node_of == FABRIC.node_of[SICK]))(a, b)


def analyzed(
    *delays, topology=POD, limit_us=None, waits=False, fast=False, noise=0.03, seed=0, cycles=1, **launch
):
    """Add `(where, µs)` to a healthy fabric. It may be `waits` for a CPU, or spare the `fast` messages."""
    topology = replace(topology, contract=Contract(max_latency_us=limit_us))
    fabric, random, everyone = Fabric(topology), np.random.default_rng(seed), tuple(range(len(POD.endpoints)))
    records = [Launch(1.0, "latency", "nccl", everyone, **launch)]

    def measure(round_, key):
        a, b = np.array(round_.groups).T
        inside = FABRIC.node_of[a] == FABRIC.node_of[b]
        healthy = (HOSTS_US + SWITCH_US * (1 + 2 * across(a, b)) * ~inside) * random.lognormal(
            0, noise, len(a)
        )
        added = np.zeros(len(a))
        for where, us in delays:
            times = where(a, b) * ~inside
            added += np.where(times, times * us, 0)
        median = healthy + added + 30 * (random.random(len(a)) < 0.01)
        lost = np.isnan(median)
        waited = added if waits else 0 * added - (waits is None)
        columns = [np.repeat(np.where(lost, 0, c), 2) for c in (median, healthy if fast else median, waited)]
        src, dst = np.c_[a, b].ravel(), np.c_[b, a].ravel()
        rates, status = np.repeat(np.nan_to_num(0.008 / median), 2), np.repeat(lost * Status.TIMED_OUT, 2)
        record = PairRound(
            key, 1.0, round_.op, round_.role, src, dst, rates, status, round_.profile, 8, False
        )
        return decode(encode(replace(record, latency=LatencyColumns(*columns))), len(everyone))

    for cycle in range(cycles):
        rounds = latency_rounds(fabric, everyone, seed + cycle)
        records += run_plan(rounds, fabric, records[0], measure, Key(cycle), plan_latency_retests)
        records.append(StepEnd(cycle, 0, 2.0))
    return analyze(Run(topology, lambda: [*records, End(2.0)]))


def found(result):
    return {(f.kind, f.target, f.severity, f.confirmed) for f in result.findings}


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.3])
def test_a_healthy_fabric_passes_though_its_far_pairs_take_longer(noise):
    result = analyzed(noise=noise, seed=int(100 * noise))
    rows = result.latencies
    assert (result.verdict, result.findings) == ("pass", ())
    assert set(rows.hops) == {0, 1, 3}
    assert np.median(rows.latency_us[rows.hops == 3]) == pytest.approx(4.7, rel=0.1)
    assert not len(result.flows.src)


@pytest.mark.parametrize(
    "where, kind, target",
    [
        (at(SICK), "endpoint", POD.labels[SICK]),
        (over_uplinks, "uplinks", FABRIC.names[LEAF]),
        (under_leaf, "switch", FABRIC.names[LEAF]),
    ],
)
def test_the_part_that_adds_delay_is_named(where, kind, target):
    assert found(analyzed((where, 8))) == {(kind, target, "fail", True)}


def test_a_smaller_delay_warns():
    assert [(f.target, f.severity) for f in analyzed((at(SICK), 3)).findings] == [(POD.labels[SICK], "warn")]


def test_delays_that_add_along_a_path_blame_no_third_part():
    result = analyzed((at(SICK), 40), (at(OTHER), 10), (over_uplinks, 15))
    assert {f.target for f in result.findings} == {POD.labels[SICK], POD.labels[OTHER], FABRIC.names[LEAF]}


@pytest.mark.parametrize("noisy", [{"waits": True}, {"fast": True}, {"settings": {"share_gpu": True}}])
@pytest.mark.parametrize("where", [at(SICK), on_node])
def test_a_noisy_host_is_neither_failed_nor_passed(where, noisy):
    result = analyzed((where, 500), **noisy)
    assert result.verdict == "incomplete"
    assert [(f.severity, f.confirmed) for f in result.findings] == [("warn", False)]


@pytest.mark.parametrize("where, options", [(on_node, {}), (at(SICK), {"waits": None})])
def test_what_a_hosts_software_could_cause_is_not_confirmed(where, options):
    assert [(f.severity, f.confirmed) for f in analyzed((where, 20), **options).findings] == [("fail", False)]


def test_a_slow_tier_is_no_standard_for_itself_unless_the_contract_allows_it():
    assert [(f.kind, f.severity) for f in analyzed((across, 1000)).findings] == [("cluster", "fail")]
    assert [(f.kind, f.severity) for f in analyzed((across, 40)).findings] == [("cluster", "warn")]
    assert analyzed((across, 40), limit_us=100).findings == ()


def test_the_threshold_fails_what_peers_would_pass_but_not_a_passing_spike():
    assert analyzed(limit_us=6).verdict == "pass"
    assert found(analyzed(limit_us=4)) == {("cluster", POD.name, "fail", False)}
    assert found(analyzed((at(SICK), 1.8), limit_us=6)) == {("endpoint", POD.labels[SICK], "fail", False)}


def test_undescribed_wiring_hides_hop_counts_but_not_a_late_nic():
    unknown = assume_wiring("pod", POD.endpoints)
    assert analyzed(topology=unknown).findings == ()
    assert found(analyzed((at(SICK), 20), topology=unknown)) == {("endpoint", POD.labels[SICK], "fail", True)}


def test_where_mpi_chooses_the_nic_only_the_node_is_named():
    (finding,) = analyzed((on_node, 20), rails_chosen=False).findings
    assert (finding.kind, finding.target) == ("node", POD.endpoints[SICK].node)


def test_a_dead_cable_is_named():
    (finding,) = analyzed((at(SICK), np.nan)).findings
    assert (finding.target, finding.severity, finding.ratio) == (POD.labels[SICK], "fail", 0)


def test_a_burn_in_keeps_the_last_cycle_and_the_weak_rows_before_it():
    result = analyzed((at(SICK), 8), cycles=2)
    rows = result.latencies
    assert len(result.findings[0].times) == 2
    assert rows.weak[rows.round < rows.round[~rows.weak].min()].sum() > 20
    assert len(rows.src) < 1.2 * len(analyzed().latencies.src)
