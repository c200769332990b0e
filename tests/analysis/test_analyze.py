"""A whole run, from its records to its result, however it ended."""

from dataclasses import replace

import numpy as np
import pytest

from tests.analysis.runs import (
    BAD,
    FABRIC,
    HALF,
    INDEX,
    START,
    ids,
    launch_of,
    one_step,
    result_of,
    step_records,
)
from topodiag.analysis.analyzer import Step, in_steps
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


def test_a_healthy_run_passes_with_no_timeline():
    result = result_of(one_step())
    assert (result.verdict, result.findings, result.timeline) == ("pass", (), ())
    assert result.coverage.measured.all()


def test_a_run_cut_off_after_any_record_is_never_a_pass_and_accuses_no_healthy_part():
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


def test_collectives_count_as_measured_and_keep_their_latest_rows():
    everyone = tuple(range(32))
    records = [launch_of()]
    for cycle in range(3):
        row = CollectiveRow("all_reduce", "world", everyone, everyone, 2**26, 100.0 + cycle, 20.0, 40.0, 0)
        records += [CollectiveRound(Key(cycle), START + cycle, (row,)), StepEnd(cycle, 0, START + cycle)]
    result = result_of([*records, End(START + 3)])
    assert (result.verdict, [row.time_us for row in result.collectives]) == ("pass", [102.0])
