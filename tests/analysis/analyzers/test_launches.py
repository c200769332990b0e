"""A journal that lacks rounds, and a job that ended without a word."""

import json
from dataclasses import replace

import pytest

from tests.analysis.burnin.runs import FABRIC, START, burn_in, launch_of, one_step, result_of
from topodiag.journal.records import Notice, Notices, PairRound, Run, StepEnd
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
