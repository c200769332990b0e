"""Whether a run is whole: its endpoints, its journal, and how its jobs ended."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.analysis.runs import (
    BAD,
    FABRIC,
    START,
    burn_in,
    endpoints_of,
    launch_of,
    one_step,
    result_of,
    step_records,
)
from topodiag.analysis.result import LinkStatus
from topodiag.journal.records import (
    End,
    Notice,
    Notices,
    PairRound,
    Run,
    StepEnd,
)
from topodiag.journal.writer import save_run

SUITE = {
    "suite": {"duration": None, "cycles": 3, "steps": [{"command": "diagnose"}, {"command": "bisection"}]}
}


@pytest.fixture(scope="module")
def records():
    return burn_in(cycles=3, steps=("diagnose", "bisection"), launch=launch_of(settings=SUITE))


def place(record):
    if isinstance(record, PairRound):
        return record.key.cycle, record.key.step, record.key.round
    return (record.cycle, record.step, 99) if isinstance(record, StepEnd) else (-1, -1, -1)


@pytest.mark.parametrize(
    "lost",
    [
        lambda at: at == (1, 0, 5),
        lambda at: at[:2] == (0, 0) and 0 < at[2] < 99,
        lambda at: at[0] == 1,
        lambda at: at[0] == 2,
        lambda at: at[:2] == (0, 0),
        lambda at: at == (1, 1, 0),
        lambda at: at > (0, 0, 0),
    ],
    ids=[
        "a round",
        "the rest of a step",
        "a cycle",
        "the last cycle",
        "the first step",
        "a step's only round",
        "nearly all",
    ],
)
def test_a_journal_with_rounds_missing_is_incomplete(records, lost):
    result = result_of([record for record in records if not lost(place(record))])
    assert result.verdict == "incomplete" and "the journal lacks" in result.incomplete[0]


def test_the_whole_journal_passes(records):
    assert result_of(records).verdict == "pass"


def test_a_job_that_was_killed_and_resumed_warns_and_one_that_was_told_to_stop_does_not(records):
    def findings(*last_words):
        return result_of(
            [*records[:5], *last_words, replace(records[0], time=START + 9), *records[5:]]
        ).findings

    assert [(finding.kind, finding.severity) for finding in findings()] == [("stall", "warn")]
    assert findings(Notices(START, (Notice("incomplete", "interrupted", "", "told to stop"),))) == ()


@pytest.mark.parametrize("time", [9.99e12, -1.0, float("nan")])
def test_a_damaged_time_names_its_line(cli, tmp_path, time):
    launch, first, *rest = one_step()
    save_run(Run(FABRIC.topology, lambda: [launch, replace(first, time=time), *rest]), tmp_path / "run")
    status, out, _ = cli("analyze", tmp_path / "run", "--json")
    assert status == 3 and "line 3 of journal.jsonl is damaged" in json.loads(out)["incomplete"][0]


def test_a_launch_after_the_end_makes_the_run_cut_off_again():
    assert result_of([*one_step(), launch_of()]).verdict == "incomplete"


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
