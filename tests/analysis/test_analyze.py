"""What the analyser adds to the judgement of one step: notices, endings and coverage."""

from dataclasses import replace

import numpy as np
import pytest

from tests.analysis.burnin.runs import (
    BAD,
    FABRIC,
    HALF,
    ONE_PAIRING,
    START,
    burn_in,
    endpoints_of,
    ids,
    launch_of,
    one_step,
    result_of,
    step_records,
)
from topodiag.analysis.analyzer import Step, in_steps
from topodiag.analysis.analyzers import bandwidth
from topodiag.analysis.result import LinkStatus
from topodiag.importers.topology import parse_topology
from topodiag.journal.records import (
    CollectiveRound,
    CollectiveRow,
    End,
    Key,
    Notice,
    Notices,
    PairRound,
    Status,
    StepEnd,
)
from topodiag.topology.fabric import Fabric

LABELS = FABRIC.topology.labels
INDEX = FABRIC.topology.index


def with_notices(records, *notices):
    return [records[0], Notices(START, notices), *records[1:]]


def test_a_healthy_run_passes_with_no_timeline():
    result = result_of(one_step())
    assert (result.verdict, result.findings, result.timeline) == ("pass", (), ())
    assert result.coverage.measured.all()


def test_a_run_cut_off_after_any_record_is_never_a_pass_and_accuses_no_sound_part():
    records = one_step(HALF, step="bisection")
    healthy = one_step()
    for end in range(1, len(healthy)):
        result = result_of(healthy[:end])
        assert (result.verdict, result.findings) == ("incomplete", ())
        assert "cut off" in result.incomplete[0]
    for end in range(1, len(records)):
        assert all(INDEX[BAD] in finding.endpoints for finding in result_of(records[:end]).findings)


@pytest.mark.parametrize("share", ["50%", "0"])
def test_a_step_cut_off_before_its_retests_only_warns(share):
    result = result_of(one_step(f"endpoint:{BAD}={share}", step="bisection")[:2])
    assert result.verdict == "incomplete"
    assert [finding.severity for finding in result.findings] == ["warn"]


def test_a_launch_after_the_end_makes_the_run_cut_off_again():
    assert result_of([*one_step(), launch_of()]).verdict == "incomplete"


def test_an_interruption_is_forgotten_once_the_run_goes_on():
    first, *rest = burn_in()
    stop = Notices(START, (Notice("incomplete", "interrupted", "", "told to stop"),))
    assert "told to stop" in result_of([first, *rest[:3], stop]).incomplete
    assert result_of([first, *rest[:3], stop, launch_of(), *rest[3:]]).verdict == "pass"


def test_what_every_rank_says_is_one_line():
    notices = [
        Notice("incomplete", "socket", name, f"{name} fell back", "load the driver") for name in LABELS
    ]
    (reason,) = result_of(with_notices(one_step(), *notices, *notices)).incomplete
    assert reason == "gpu001/mlx5_0 fell back (the same on gpu[001-016]); load the driver"


def test_messages_that_differ_only_in_their_figures_stay_few():
    notices = [Notice("note", "rate", LABELS[n % 32], f"read {n} GB/s") for n in range(5000)]
    notes = [note for note in result_of(with_notices(one_step(), *notices)).notes if "GB/s" in note]
    assert len(notes) == 8
    assert "similar on gpu[001-016]" in notes[-1]


def test_a_fault_of_most_hosts_is_one_finding_and_that_of_a_few_is_one_each():
    notices = [
        Notice("warn", "node", node.name, f"{node.name} lacks GPUDirect") for node in FABRIC.topology.nodes
    ]
    assert ids(result_of(with_notices(one_step(), *notices))) == [f"cluster:{FABRIC.topology.name}"]
    assert ids(result_of(with_notices(one_step(), *notices[:2] * 8))) == ["node:gpu001", "node:gpu002"]


def test_a_degraded_port_and_the_slow_endpoint_it_causes_are_one_finding():
    narrow = Notice("warn", "degraded", BAD, "PCIe runs at x8", "reseat the card")
    (finding,) = result_of(with_notices(one_step(HALF), narrow)).findings
    assert (finding.id, finding.severity, finding.action) == (f"endpoint:{BAD}", "fail", "reseat the card")
    assert "PCIe runs at x8" in finding.evidence[0]


@pytest.mark.parametrize(
    ("level", "kind", "status"),
    [
        ("fail", "node", LinkStatus.WEAK),
        ("fail", "stall", LinkStatus.SUSPECT),
        ("warn", "drift", LinkStatus.OK),
    ],
)
def test_a_node_that_fails_is_not_shown_as_ok_though_its_bandwidth_is(level, kind, status):
    launch, *rest = one_step()
    result = result_of([launch, Notices(START, (Notice(level, kind, "gpu003", "It is bad."),)), *rest])
    own = np.isin(np.arange(FABRIC.n_endpoints), endpoints_of(3))
    assert (result.endpoints.status == np.where(own, status, LinkStatus.OK)).all()
    assert (result.links.status <= LinkStatus.OK).all()


def test_a_bisection_tells_nvlink_between_hosts_from_nvlink_inside_one():
    fabric = Fabric(parse_topology("nodes: [{name: 'n[1-2]', nvlink_domain: a}]\nrails: 2", "rack"))

    def bisection(*pair):
        flows = np.array(pair), np.array(pair[::-1]), np.full(2, 650.0), np.zeros(2, np.uint8)
        round_ = PairRound(Key(), START, "exchange", "bisection", *flows, profile="site")
        return result_of([launch_of(fabric), round_, End(START)], fabric).bisection

    assert [(b.crosses, b.between_hosts) for b in (bisection(0, 1), bisection(0, 2))] == [
        ("node", False),
        ("node", True),
    ]


def test_a_degraded_port_names_the_end_of_a_slow_path():
    narrow = Notice("warn", "degraded", BAD, "PCIe runs at x8")
    (finding,) = result_of(with_notices(one_step(HALF, step=ONE_PAIRING), narrow)).findings
    assert (finding.target, finding.severity, finding.confirmed) == (BAD, "fail", False)
    assert finding.ratio == pytest.approx(0.5, abs=0.05)


def test_a_warning_does_not_take_the_blame_for_a_transfer_that_never_finished():
    records = one_step("node:gpu003=0", step="bisection")
    records[2:-2] = []  # no retests, as in another tool's logs
    result = result_of(with_notices(records, Notice("warn", "node", "gpu003", "no GPUDirect")))
    assert {(finding.kind, finding.severity) for finding in result.findings} == {
        ("path", "fail"),
        ("node", "warn"),
    }


@pytest.mark.parametrize("kind, target", [("node", "gpu003"), ("cluster", FABRIC.topology.name)])
def test_a_wide_warning_does_not_hide_one_slow_endpoint(kind, target):
    result = result_of(with_notices(one_step(HALF), Notice("warn", kind, target, "no GPUDirect")))
    assert ids(result) == [f"endpoint:{BAD}", f"{kind}:{target}"]


def test_flows_lost_to_a_stopped_rank_blame_no_link_even_after_resuming():
    launch = launch_of()
    lost = step_records(launch, "diagnose", faults=[f"endpoint:{BAD}=0"])[0]
    stall = Notices(START, (Notice("fail", "stall", BAD, "rank 5 stopped"),))
    assert (lost.status != 0).any()
    assert ids(result_of([launch, lost, stall])) == [f"stall:{BAD}"]
    rest = step_records(launch, "diagnose")[1:]
    assert ids(result_of([launch, lost, stall, launch, *rest, End(START)])) == [f"stall:{BAD}"]


def test_flows_lost_to_a_stopped_rank_leave_every_column():
    src, status = np.arange(3), np.array([Status.OK, Status.TIMED_OUT, Status.OK])
    round_ = PairRound(Key(), START, "one-way", "extra", src, src + 8, np.array([40.0, 0, 41]), status)
    stall = Notices(START, (Notice("fail", "stall", FABRIC.names[1], "rank 1 stopped"),))
    records = [launch_of(), replace(round_, queue_pairs=np.array([1, 2, 4])), stall]
    (step,) = (item for item in in_steps(FABRIC.topology, records) if isinstance(item, Step))
    (kept,) = step.turns[0]
    assert (kept.src.tolist(), kept.queue_pairs.tolist()) == ([0, 2], [1, 4])


def test_a_partial_job_passes_and_says_so_unless_all_are_required():
    part = endpoints_of(*range(1, 9))
    result = result_of(one_step(endpoints=part))
    assert result.verdict == "pass"
    assert "16 endpoints (gpu[009-016])" in result.notes[0]
    result = result_of(one_step(endpoints=part, require_all=True))
    assert result.verdict == "incomplete"
    assert "gpu[009-016]" in result.incomplete[0]


def test_an_endpoint_launched_but_not_measured_makes_the_run_incomplete():
    records = one_step(endpoints=endpoints_of(*range(1, 16)))
    result = result_of([launch_of(), *records[1:]])
    assert result.verdict == "incomplete"
    assert "launched but not measured: 2 endpoints (gpu016)" in result.incomplete[0]


@pytest.mark.parametrize("endpoints, words", [([0], "one rank alone"), ([0, 1], "no cable was measured")])
def test_a_forgotten_host_file_does_not_pass_a_cluster(endpoints, words):
    result = result_of(one_step(endpoints=endpoints, step="bisection"))
    assert result.verdict == "incomplete"
    assert words in result.incomplete[0] and "-hostfile" in result.incomplete[0]


@pytest.mark.parametrize(
    "command, verdict", [("preflight", "pass"), ("audit", "pass"), ("diagnose", "incomplete")]
)
def test_only_commands_that_send_nothing_pass_without_measurements(command, verdict):
    assert result_of([launch_of(command=command), End(START)]).verdict == verdict


def test_nodes_dropped_before_resuming_are_untested_from_then_on():
    first, later = launch_of(), launch_of(endpoints=endpoints_of(*range(1, 16)), time=START + 60)
    steps = step_records(first, "diagnose"), step_records(later, "diagnose", cycle=1)
    result = result_of([first, *steps[0], later, *steps[1], End(START + 120)])
    assert result.verdict == "pass"
    assert any(
        "(gpu016): dropped from the job, and untested since 2027-01-15 08:01:00" in n for n in result.notes
    )
    assert np.flatnonzero(~result.coverage.measured).tolist() == endpoints_of(16)
    assert np.flatnonzero(result.endpoints.status == LinkStatus.UNTESTED).tolist() == endpoints_of(16)


def test_a_sweep_gives_the_spread_at_each_size():
    launch, round_, *rest = one_step(step="bisection")
    swept = replace(round_, size_bytes=2**20, curve=((1024, np.arange(1.0, 33.0)),))
    small, large = result_of([launch, swept, *rest]).curves
    assert (small.crosses, small.size_bytes, small.low, small.median, small.high) == (
        "spine",
        1024,
        1,
        16.5,
        32,
    )
    assert (large.size_bytes, large.high) == (2**20, round_.gbytes_per_s.max())


def test_collectives_count_as_measured_and_keep_their_latest_rows():
    everyone = tuple(range(32))
    records = [launch_of()]
    for cycle in range(3):
        row = CollectiveRow("all_reduce", "world", everyone, everyone, 2**26, 100.0 + cycle, 20.0, 40.0, 0)
        records += [CollectiveRound(Key(cycle), START + cycle, (row,)), StepEnd(cycle, 0, START + cycle)]
    result = result_of([*records, End(START + 3)])
    assert (result.verdict, [row.time_us for row in result.collectives]) == ("pass", [102.0])


def test_a_slow_group_is_a_symptom_of_the_endpoint_that_another_step_names():
    def row(rail, busbw):
        ends = tuple(range(rail, 32, 2))
        return CollectiveRow(
            "all_reduce", f"rail:mlx5_{rail}", ends, ends, 2**28, 1e4, busbw, busbw, 0, judged=True
        )

    groups = [CollectiveRound(Key(0, 1, 0, n), START, (row(0, 48.0), row(1, 24.0))) for n in range(4)]
    assert ids(result_of([launch_of(), *groups, End(START)])) == ["rail:mlx5_1"]
    assert ids(result_of([*burn_in(lambda _: [HALF])[:-1], *groups, End(START)])) == [f"endpoint:{BAD}"]


def test_a_long_run_lists_its_weak_flows_and_its_last_cycle(monkeypatch):
    monkeypatch.setattr(bandwidth, "MOST_OLD_ROWS", 100)
    records = burn_in(lambda cycle: [HALF] * (cycle == 2), cycles=12, steps=("bisection",))
    flows = result_of(records).flows
    last = sum(isinstance(record, PairRound) for record in records) - 1
    assert (flows.round == last).sum() == 32
    assert flows.weak[flows.round < last].all() and flows.weak.any()


@pytest.mark.parametrize("require_all", [False, True])
@pytest.mark.parametrize("level, kind", [("fail", "missing"), ("incomplete", "no-address")])
def test_an_endpoint_whose_nic_is_down_is_not_blamed_on_the_launch(level, kind, require_all):
    working = [i for i in endpoints_of(*range(1, 16)) if FABRIC.topology.labels[i] != BAD]
    launch, *rest = one_step(endpoints=working, require_all=require_all)
    result = result_of([launch, Notices(START, (Notice(level, kind, BAD, "down"),)), *rest])
    (line,) = (line for line in result.notes + result.incomplete if "the job" in line)
    assert "2 endpoints (gpu016)" in line


def test_a_job_whose_ports_are_all_down_is_not_told_to_start_more_ranks():
    down = Notices(START, (Notice("fail", "cluster", FABRIC.topology.name, "down"),))
    result = result_of([replace(launch_of(), endpoints=()), down, End(START)])
    assert (result.verdict, result.notes) == ("fail", ())
    assert result.incomplete == ("no cable was measured: too few endpoints have a working NIC",)
