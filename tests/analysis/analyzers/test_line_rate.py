"""The share of the line rate, and the rule that a run far under it is no pass."""

from dataclasses import replace

import numpy as np
import pytest

import topodiag
from tests.analysis.diagnosis.fabrics import ROUTINGS
from tests.analysis.runs import FABRIC, HALF, START, burn_in, endpoints_of, ids, launch_of, result_of
from topodiag import to_dict
from topodiag.analysis.analyzers import line_rate
from topodiag.analysis.result import LinkStatus
from topodiag.analysis.sign_off import sign_off
from topodiag.journal.records import End, Key, Launch, Notice, Notices, PairRound, Run
from topodiag.report.spec import analyze_with
from topodiag.simulate.shapes import Shape
from topodiag.topology.fabric import Crosses, Fabric

TCP = {"transport": "tcp", "held_to_line_rate": False}
MPI = {"transport": "mpi", "rails_chosen": False}
FEW_CPUS = Notice("note", "few-cpus", "", "The job has under 2 CPUs for each GPU.", "Ask for whole nodes.")
RACKS = Shape(16, 2, "top-of-rack", nodes_per_leaf=4, spines=2, links_per_spine=2)
"""Oversubscribed two to one."""
ONE_LEAF = Fabric(Shape(4, 1).build())


def run(*faults, step="diagnose", fabric=FABRIC, **launch):
    launch = launch_of(fabric, **{"command": step} | launch)
    return burn_in(lambda _: faults, steps=(step,), launch=launch, fabric=fabric)


def with_rounds(records, change):
    """Change each round that crossed the network."""
    return [change(r) if isinstance(r, PairRound) and r.profile != "local" else r for r in records]


def staged(records, gbytes_per_s, which=lambda round_: np.ones(len(round_.src), bool)):
    """Send some flows through host memory, at no more than a given rate."""

    def change(round_):
        rows = which(round_)
        rates = np.where(rows, np.minimum(round_.gbytes_per_s, gbytes_per_s), round_.gbytes_per_s)
        return replace(round_, gbytes_per_s=rates, paths={"NET/IB, 8 channels": np.flatnonzero(rows)})

    return with_rounds(records, change)


def with_few_cpus(records):
    return [records[0], Notices(START, (FEW_CPUS,)), *records[1:]]


def one_round(fabric, rows, launch=None, **fields):
    """Analyse one round of exchanges, given as (one end, the other, GB/s)."""
    a, b, rates = map(np.array, zip(*rows, strict=True))
    columns = np.r_[a, b], np.r_[b, a], np.tile(rates.astype(float), 2), np.zeros(2 * len(a), np.uint8)
    launch = Launch(START, "bisection", "nccl", tuple(np.unique(np.r_[a, b]).tolist()), **(launch or {}))
    return result_of(
        [launch, PairRound(Key(), START, "exchange", "bisection", *columns, **fields), End(START)], fabric
    )


def assert_incomplete_for(result, remedy):
    assert (result.verdict, ids(result)) == ("incomplete", [])
    assert [remedy in reason for reason in result.incomplete] == [True]
    assert not result.flows.weak.any()
    assert max(result.endpoints.status.max(), result.links.status.max()) <= LinkStatus.OK


def test_all_that_was_expected_can_be_four_fifths_of_the_line_rate():
    result = one_round(ONE_LEAF, [(0, 1, 40), (2, 3, 40)])
    assert result.verdict == "pass"
    assert result.bisection.measured == result.bisection.expected
    assert [result.bisection.line_share, *result.flows.line_share] == pytest.approx([0.8] * 5)


def test_a_pair_is_allowed_the_rate_of_its_slower_end():
    slow = ONE_LEAF.topology.labels[0]
    cables = tuple(replace(c, gbytes_per_s=25.0) if c.a == slow else c for c in ONE_LEAF.topology.cables)
    result = one_round(Fabric(replace(ONE_LEAF.topology, cables=cables)), [(0, 1, 24), (2, 3, 45)])
    assert result.flows.line_share == pytest.approx([0.96, 0.9] * 2)
    assert result.bisection.line_share == pytest.approx(69 / 75)


def test_a_share_lies_between_0_and_1_and_takes_a_known_rate():
    assert one_round(ONE_LEAF, [(0, 1, 0), (2, 3, 51)]).flows.line_share.tolist() == [0, 1] * 2
    cables = tuple(replace(cable, gbytes_per_s=None) for cable in ONE_LEAF.topology.cables)
    result = one_round(Fabric(replace(ONE_LEAF.topology, cables=cables)), [(0, 1, 1), (2, 3, 1)])
    assert (result.verdict, result.bisection.line_share) == ("pass", None)
    assert np.isnan(result.flows.line_share).all()


@pytest.mark.parametrize(
    ("transport", "nvlink", "share"), [("nccl", 400.0, 0.75), ("nccl", None, None), ("mpi", 400.0, None)]
)
def test_inside_a_node_the_line_rate_is_nvlinks_and_host_memory_has_none(transport, nvlink, share):
    fabric = Fabric(replace(Shape(1, 4).build(), nvlink_gbytes_per_s=nvlink))
    launch = Launch(START, "bisection", transport, (0, 1, 2, 3))
    src, dst = np.arange(4), np.array([1, 0, 3, 2])
    round_ = PairRound(Key(), START, "exchange", "bisection", src, dst, np.full(4, 300.0), np.zeros(4, int))
    result = result_of([launch, round_, End(START)], fabric)
    assert (result.verdict, result.bisection.line_share) == ("pass", share)


@pytest.mark.parametrize("step", ["bisection", "diagnose"])
def test_oversubscribed_uplinks_allow_less_than_the_nics(step):
    fabric = Fabric(replace(RACKS, routing="adaptive").build())
    result = result_of(run(step=step, fabric=fabric), fabric)
    bisection = result.bisection
    assert bisection.oversubscription == pytest.approx(2)
    assert bisection.line_share == pytest.approx(bisection.measured / (16 * 25))
    assert result.flows.line_share[result.flows.crosses != Crosses.NODE].min() > 0.9


def test_collisions_are_a_loss_against_the_line_rate():
    fabric = Fabric(replace(FABRIC.topology, routing="ecmp"))
    bisection = result_of(run(step="bisection", fabric=fabric), fabric).bisection
    assert bisection.line_share == pytest.approx(bisection.measured / (16 * 50))
    assert bisection.line_share < 0.7


def test_small_messages_have_a_share_and_are_not_put_down_to_the_hosts():
    result = one_round(ONE_LEAF, [(0, 1, 1), (2, 3, 1)], {"held_to_line_rate": False}, saturating=False)
    assert result.bisection.line_share == pytest.approx(0.02)
    assert ["too small" in reason for reason in result.incomplete] == [True]


@pytest.mark.parametrize("step", ["bisection", "diagnose"])
@pytest.mark.parametrize(("launch", "limit"), [(TCP, line_rate.SOCKETS), (MPI, line_rate.MPI)])
def test_a_transport_far_under_the_line_rate_is_incomplete(step, launch, limit):
    result = result_of(run("cluster=10%", step=step, **launch))
    assert_incomplete_for(result, limit.remedy)
    assert result.bisection.line_share == pytest.approx(0.096, abs=0.005)
    assert result_of(run(step=step, **launch)).verdict == "pass"


def test_mpi_with_one_nic_to_choose_from_fails_the_cluster_only_if_it_could_fill_the_links():
    fabric = Fabric(Shape(8, 1).build())
    assert result_of(run("cluster=10%", fabric=fabric, **MPI), fabric).verdict == "fail"
    result = result_of(run("cluster=10%", fabric=fabric, held_to_line_rate=False, **MPI), fabric)
    assert_incomplete_for(result, line_rate.MPI.remedy)


def test_mpi_through_one_of_a_nodes_nics_is_not_cleared_by_a_flow_that_ran_alone():
    def through_one_nic(round_):
        node = FABRIC.node_of[round_.src]
        return replace(round_, gbytes_per_s=48 / np.bincount(node)[node])

    launch, together, *rest = run(step="bisection", **MPI)
    rows = FABRIC.rail_of[np.minimum(together.src, together.dst)] == 0
    columns = {name: getattr(together, name)[rows] for name in ("src", "dst", "gbytes_per_s", "status")}
    alone = replace(together, key=Key(attempt=1), role="retest", queue_pairs=None, **columns)
    result = result_of(with_rounds([launch, together, alone, *rest[-2:]], through_one_nic))
    assert result.flows.gbytes_per_s.max() == 48
    assert_incomplete_for(result, line_rate.MPI.remedy)


@pytest.mark.parametrize("step", ["bisection", "diagnose"])
def test_flows_without_gpudirect_are_incomplete_unless_they_fill_their_links(step):
    assert_incomplete_for(result_of(staged(run(step=step), 16)), "nvidia-peermem")
    assert result_of(staged(run(step=step), 45)).verdict == "pass"


def test_one_host_without_gpudirect_is_not_hidden_by_the_others():
    def at_one_node(round_):
        return (FABRIC.node_of[round_.src] == 3) | (FABRIC.node_of[round_.dst] == 3)

    assert_incomplete_for(result_of(staged(run(), 16, at_one_node)), "nvidia-peermem")


def test_a_far_gpus_turn_is_no_shortfall_of_a_nic_that_a_near_gpu_filled():
    launch, *near, step_end, end = run()
    far = [replace(round_, key=round_.key._replace(turn=1)) for round_ in staged(near, 16)]
    assert result_of([launch, *near, *far, step_end, end]).verdict == "pass"


@pytest.mark.parametrize("step", ["bisection", "diagnose"])
@pytest.mark.parametrize("left", ["50%", "72%"])
def test_a_slow_cluster_with_few_cpus_is_incomplete_and_without_them_fails(step, left):
    records = run(f"cluster={left}", step=step)
    assert [(f.kind, f.severity) for f in result_of(records).findings] == [("cluster", "fail")]
    assert_incomplete_for(result_of(with_few_cpus(records)), "ask for whole nodes")


def short_of_cpus(records, nodes):
    notice = replace(FEW_CPUS, endpoints=tuple(endpoints_of(*nodes)))
    return [records[0], Notices(START, (notice,)), *records[1:]]


@pytest.mark.parametrize("step", ["bisection", "diagnose"])
def test_a_few_slow_hosts_that_are_short_of_cpus_are_incomplete_and_not_drained(step):
    records = run("node:gpu002=50%", "node:gpu005=50%", step=step)
    assert result_of(records).verdict == "fail"
    result = result_of(short_of_cpus(records, (2, 5)))
    assert result.verdict == "incomplete"
    assert {(finding.severity, finding.confirmed) for finding in result.findings} == {("warn", False)}
    assert ["ask for whole nodes" in reason for reason in result.incomplete] == [True]
    assert max(result.endpoints.status.max(), result.links.status.max()) < LinkStatus.WEAK
    assert "DRAIN" not in str(to_dict(result))


@pytest.mark.parametrize(
    ("fault", "nodes"),
    [("node:gpu003=50%", (2,)), ("node:gpu002=dead", (2,)), ("node:gpu002=50%", range(1, 100))],
    ids=["another host", "a dead host", "every host is as short"],
)
def test_few_cpus_do_not_excuse(fault, nodes):
    (finding,) = result_of(short_of_cpus(run(fault), nodes)).findings
    assert (finding.kind, finding.severity, finding.confirmed) == ("node", "fail", True)


def test_a_host_that_is_still_slow_once_it_has_enough_cpus_fails():
    first = short_of_cpus(run("node:gpu002=50%", command="burnin"), (2,))
    again = burn_in(lambda _: ["node:gpu002=50%"], 2, launch=launch_of(time=START + 30))
    second_cycle = [r for r in again if isinstance(r, PairRound) and r.key.cycle == 1]
    result = result_of([*first[:-1], again[0], *second_cycle, *again[-2:]])
    assert (result.verdict, ids(result)[0], result.incomplete) == ("fail", "node:gpu002", ())


def test_each_remedy_for_few_cpus_is_given():
    launch, *rest = run("cluster=50%")
    notices = Notices(START, (FEW_CPUS, replace(FEW_CPUS, action="Raise the quota.")))
    assert_incomplete_for(result_of([launch, notices, *rest]), "ask for whole nodes; raise the quota")


def test_few_cpus_that_fill_the_links_pass_and_excuse_no_later_launch():
    fast = with_few_cpus(run(command="burnin"))
    assert result_of(fast).verdict == "pass"
    slow = burn_in(lambda _: ["cluster=50%"], 2, launch=launch_of(time=START + 30))
    second_cycle = [r for r in slow if isinstance(r, PairRound) and r.key.cycle == 1]
    assert result_of([*fast[:-1], slow[0], *second_cycle, *slow[-2:]]).verdict == "fail"


@pytest.mark.parametrize(
    "records",
    [
        lambda: run("cluster=40%", HALF, **TCP),
        lambda: with_few_cpus(run("cluster=40%", HALF)),
        lambda: staged(run("cluster=40%", HALF), 50),
    ],
)
def test_a_fault_among_slow_peers_still_fails(records):
    result = result_of(records())
    assert (result.verdict, ids(result), len(result.incomplete)) == ("fail", [HALF.partition("=")[0]], 1)


@pytest.mark.parametrize(
    ("step", "routing"),
    [("bisection", "adaptive"), ("bisection", "static"), *(("diagnose", routing) for routing in ROUTINGS)],
)
@pytest.mark.parametrize("shape", [RACKS, Shape(32, 2, nodes_per_leaf=8, spines=2, links_per_spine=4)])
@pytest.mark.parametrize("launch", [TCP, MPI])
def test_collisions_and_thin_uplinks_are_not_put_down_to_the_hosts(step, routing, shape, launch):
    fabric = Fabric(replace(shape, routing=routing).build())
    assert result_of(run(step=step, fabric=fabric, **launch), fabric).incomplete == ()


def test_one_flow_that_collisions_spared_clears_the_hosts():
    fabric = Fabric(Shape(16, 1, nodes_per_leaf=8, spines=2, links_per_spine=4, routing="ecmp").build())
    for fastest, incomplete in (47, 0), (24, 1):
        rows = [(end, end + 8, rate) for end, rate in enumerate([fastest, 24, 24, 24, 24, 16, 16, 16])]
        assert len(one_round(fabric, rows, {"held_to_line_rate": False}).incomplete) == incomplete


def test_thin_uplinks_that_slow_hosts_fill_do_not_clear_them():
    fabric = Fabric(replace(RACKS, routing="adaptive").build())
    assert_incomplete_for(result_of(staged(run(fabric=fabric), 24), fabric), "nvidia-peermem")


@pytest.mark.parametrize(("gbytes_per_s", "verdict", "share"), [(5, "incomplete", 0.1), (48, "pass", 0.96)])
def test_a_hosts_bandwidth_is_held_to_one_of_its_nics(tmp_path, gbytes_per_s, verdict, share):
    pairs = [(f"gpu00{a}", f"gpu00{b}") for a in range(1, 5) for b in range(1, 5) if a != b]
    rows = [f"{number},{a},{b},{gbytes_per_s}" for number, (a, b) in enumerate(pairs)]
    (tmp_path / "hosts.csv").write_text("\n".join(["round,src,dst,gbytes_per_s", *rows]))
    result = topodiag.analyze(topodiag.load_run(tmp_path / "hosts.csv", topology=Shape(4, 2).build()))
    assert result.verdict == verdict
    assert result.flows.line_share == pytest.approx([share] * 12)


@pytest.mark.parametrize(("slow_cycles", "incomplete"), [(range(12), 1), (range(8, 12), 1), ((), 0)])
def test_a_burn_in_is_analyzed_cycle_by_cycle(slow_cycles, incomplete):
    records = burn_in(
        lambda cycle: ["cluster=10%"] if cycle in slow_cycles else [], 12, ("bisection",), launch_of(**TCP)
    )
    assert len(result_of(records).incomplete) == incomplete


def test_a_report_goes_by_its_own_thresholds():
    records = run("cluster=80%", **TCP)
    assert result_of(records).verdict == "pass"
    stricter = replace(FABRIC.topology.marks, line_warn=0.95, line_fail=0.9)
    assert_incomplete_for(
        analyze_with(Run(FABRIC.topology, lambda: records), stricter), line_rate.SOCKETS.remedy
    )


def test_a_sign_off_is_incomplete_until_a_run_reaches_the_line_rate():
    slow, fast = result_of(run("cluster=10%", **TCP)), result_of(run(time=START + 600))
    alone = sign_off({"tcp": slow}, required=["diagnosis"]).result
    assert_incomplete_for(replace(alone, incomplete=alone.incomplete[:1]), line_rate.SOCKETS.remedy)
    assert len(alone.incomplete) == 2 and alone.incomplete[1].startswith("nothing verifies endpoint:")
    joined = sign_off({"tcp": slow, "nccl": fast}, required=["diagnosis"]).result
    assert (joined.verdict, joined.bisection) == ("pass", fast.bisection)
    assert np.array_equal(joined.flows.line_share, fast.flows.line_share, equal_nan=True)
