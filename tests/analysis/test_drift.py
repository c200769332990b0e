"""Each part against its own earlier bandwidth."""

from dataclasses import replace

import numpy as np
import pytest

from tests.analysis.acceptance_runs import collective_run, diagnosis, run_of, with_topology
from tests.analysis.runs import BAD, HALF, one_step
from topodiag.analysis.analyze import analyze
from topodiag.analysis.compare import compare
from topodiag.analysis.result import Flows
from topodiag.journal.records import PairRound
from topodiag.topology.fabric import Crosses
from topodiag.topology.model import Marks


def changes(before, after):
    return [(c.outcome, c.after.id, c.after.severity) for c in compare(before, after).changes]


def scaled(share, step="diagnose", **launch):
    """Return a healthy run in which every bandwidth has this share left."""
    records = one_step(step=step, **launch)
    slower = [
        replace(r, gbytes_per_s=r.gbytes_per_s * share) if isinstance(r, PairRound) else r for r in records
    ]
    return analyze(run_of(slower))


@pytest.mark.parametrize("step", ["diagnose", "bisection"])
def test_a_cluster_that_fell_everywhere_fails_though_each_run_passes(step):
    before, after = scaled(1, step), scaled(40 / 48.5, step)
    assert (before.verdict, after.verdict) == ("pass", "pass")
    assert changes(before, after) == [("new", f"cluster:{before.topology.name}", "fail")]
    assert compare(before, after).changes[0].after.ratio == pytest.approx(40 / 48.5, abs=0.005)
    assert changes(after, before) == changes(before, scaled(0.95, step)) == []


@pytest.mark.parametrize("part", [f"endpoint:{BAD}", "node:gpu005", "rail:mlx5_1"])
def test_a_part_that_only_warns_among_its_peers_fails_against_its_own_past(part):
    after = diagnosis(f"{part}=85%")
    assert after.verdict == "pass"
    assert changes(diagnosis(), after) == [("new", part, "fail")]


def test_an_endpoint_that_only_lost_its_lead_over_its_peers_has_not_fallen():
    before = diagnosis()
    measured = before.endpoints.measured.copy()
    measured[5] *= 1.13
    assert changes(replace(before, endpoints=replace(before.endpoints, measured=measured)), before) == []


def test_a_failure_is_not_reported_again_as_a_fall():
    assert changes(diagnosis(), diagnosis(HALF)) == [("new", f"endpoint:{BAD}", "fail")]


def test_runs_that_measured_differently_do_not_fail_and_say_how_they_differ():
    smaller = compare(scaled(1), scaled(0.8, settings={"size": 65536, "slurm": {"job": "7"}}))
    assert (smaller.verdict, smaller.differences) == ("pass", ("size: none, then 65536",))
    assert smaller.changes[0].after.severity == "warn" and "--size" in smaller.notes[0]
    sockets = compare(scaled(1), scaled(0.8, transport="tcp"))
    assert (sockets.changes, sockets.differences) == ((), ("transport: nccl, then tcp",))


def test_a_collective_is_held_to_its_own_bus_bandwidth_at_the_same_size():
    before = analyze(collective_run(370.0))
    assert changes(before, analyze(collective_run(300.0))) == [("new", "group:world", "fail")]
    assert changes(before, analyze(collective_run(300.0, size_bytes=2**20))) == []


@pytest.mark.parametrize("transport, fell", [("nccl", True), ("tcp", False)])
def test_pairs_inside_a_node_are_compared_only_where_they_cross_a_link(transport, fell):
    before = scaled(1, transport=transport)
    flows = before.flows
    slower = np.where(flows.crosses == Crosses.NODE, flows.gbytes_per_s / 2, flows.gbytes_per_s)
    assert bool(changes(before, replace(before, flows=replace(flows, gbytes_per_s=slower)))) == fell


def with_first_nodes_paths_at(share, retests):
    """Return a healthy run in which the pairs inside one node read differently."""

    def changed(record):
        if not isinstance(record, PairRound):
            return record
        own = (record.src < 2) & (record.dst < 2)
        return replace(record, gbytes_per_s=np.where(own, share, 1) * record.gbytes_per_s)

    result = analyze(run_of(list(map(changed, one_step()))))
    flows = result.flows
    own = flows.rows((flows.src < 2) & (flows.dst < 2))
    again = replace(own, gbytes_per_s=own.gbytes_per_s * retests / share, retest=np.ones(len(own.src), bool))
    return replace(result, flows=Flows.joined([flows, again, again, again]), findings=())


@pytest.mark.parametrize("retests, fell", [(1, False), (0.5, True)])
def test_a_nodes_own_paths_have_fallen_only_if_their_retests_agree(retests, fell):
    found = changes(diagnosis(), with_first_nodes_paths_at(0.5, retests))
    assert found == [("new", "node:gpu001", "fail")] * fell


def test_a_node_whose_own_paths_only_lost_their_lead_has_not_fallen():
    assert changes(with_first_nodes_paths_at(1.15, 1.15), diagnosis()) == []


def test_looser_marks_in_the_later_run_hide_no_fall():
    after = with_topology(scaled(0.8), marks=Marks(peer_warn=0.5, peer_fail=0.4))
    assert compare(scaled(1), after).verdict == "fail"
