"""`topodiag collectives` on real ranks."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.launching import TOPODIAG
from tests.measuring import NCCL, command, failures, verdict
from topodiag.journal.reader import open_run
from topodiag.journal.records import CollectiveRound
from topodiag.schedule.collectives import OPS

BRIEF = ("--size", "64K", "-n", "1", "-w", "0")
BUS_FACTORS = {"all_reduce": lambda n: 2 * (n - 1) / n, "broadcast": lambda n: 1}
transports = pytest.mark.parametrize("transport", ["mpi", NCCL])


def meddling(how, rank, *args):
    own = command("collectives", "mpi", *args)[len(TOPODIAG) :]
    return [sys.executable, Path(__file__).with_name("meddle.py"), how, rank, *own]


@transports
def test_eight_ranks_run_every_operation_over_rows_and_columns(mpirun, transport):
    flags = ("--ops", ",".join(OPS), "--groups", "rows:2,columns:2", "--root", "1", "-m", "3", *BRIEF)
    rows = verdict(mpirun(8, *command("collectives", transport, *flags), timeout=240), 0)["collectives"]
    groups = [[0, 1], [2, 3], [4, 5], [6, 7], [0, 2, 4, 6], [1, 3, 5, 7]]
    assert sorted((r["op"], r["members"]) for r in rows) == sorted((op, g) for op in OPS for g in groups)
    for row in rows:
        factor = BUS_FACTORS.get(row["op"], lambda n: (n - 1) / n)(len(row["members"]))
        assert (row["wrong"], row["bytes"]) == (0, 65_536)
        assert row["algbw"] == pytest.approx(row["bytes"] / row["time_us"] / 1e3, rel=1e-3)
        assert row["busbw"] == pytest.approx(row["algbw"] * factor, rel=1e-3)


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_the_sweep_covers_types_reductions_placements_and_group_sizes(mpirun, mpi):
    done = mpirun(
        3, *command("collectives", "mpi", "--sweep", "--size", "70000", "-m", "2"), mpi=mpi, timeout=240
    )
    rows = verdict(done, 0)["collectives"]
    assert {row["wrong"] for row in rows} == {0}
    assert {len(row["members"]) for row in rows} == {2, 3}
    cases = {(row["op"], row["dtype"], row["redop"], row["in_place"]) for row in rows}
    assert len(cases) == 3 * (6 + 2 + 2 + 6 + 1)


@transports
def test_a_planted_wrong_element_fails_the_run_and_is_located(mpirun, transport):
    flags = ("--ops", "all", "--groups", "rows:2", "--dtypes", "int32", "--plant-wrong-byte", "2", *BRIEF)
    result = verdict(mpirun(4, *command("collectives", transport, *flags)), 1)
    (finding,) = result["findings"]
    assert finding["kind"] == "corruption"
    expected, found = re.search(
        r"rank 2, index 16383: expected (\S+), found (\S+)", finding["summary"]
    ).groups()
    assert int(expected) ^ int(found) == 1
    assert {(tuple(r["members"]), r["wrong"]) for r in result["collectives"]} == {((0, 1), 0), ((2, 3), 1)}


def test_a_wrong_input_is_seen_by_its_whole_group_and_is_one_finding(mpirun):
    flags = ("--ops", "all_reduce", "--dtypes", "int32", *BRIEF)
    result = verdict(mpirun(3, *meddling("lie", 1, *flags)), 1)
    (finding,) = result["findings"]
    assert "index 5:" in finding["summary"] and len(finding["candidates"]) == 3
    assert [row["wrong"] for row in result["collectives"]] == [3]


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_a_group_that_hangs_costs_one_deadline_and_the_others_finish(mpirun, mpi):
    result = verdict(
        mpirun(4, *meddling("hang", 3, "--groups", "rows:2", "--timeout", "4", *BRIEF), mpi=mpi), 1
    )
    statuses = [(row["members"], row["status"]) for row in result["collectives"]]
    assert statuses == [([0, 1], "ok")] * 3 + [([2, 3], "timed_out")]
    assert [kind for kind, _ in failures(result)] == ["node"]


def test_a_slow_group_is_repeated_and_then_named(lab):
    fabric = lab(nodes=4, rails=1)
    flags = ("--topology", fabric.topology, "--groups", "rows:2", "--ops", "all_reduce", "--out", "run")
    result = verdict(
        fabric.run(meddling("dawdle", 3, *flags, "--size", "1M", "-n", "2"), mpi_over="rail0"), 1
    )
    assert failures(result) == [("group", "rows:2[1]")]
    assert len(result["collectives"]) == 2
    rounds = [r for r in open_run(fabric.folder / "run").records() if isinstance(r, CollectiveRound)]
    assert [(r.key.attempt, len(r.rows)) for r in rounds] == [(0, 2), (1, 2), (2, 2), (3, 1), (3, 1)]


def test_ranks_outside_every_group_wait_and_are_reported_as_not_measured(mpirun):
    result = verdict(mpirun(3, *command("collectives", "mpi", "--groups", "ranks:2+1,leaf", *BRIEF)), 3)
    assert {(tuple(row["members"]), row["wrong"]) for row in result["collectives"]} == {((2, 1), 0)}
    assert any("--groups leaf gave no group" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--root", "2"], "--root 2 is outside world"),
        (["--groups", "ranks:0+9"], "rank 9"),
        (["--dtypes", "bfloat16"], "needs NCCL"),
        (["--transport", "tcp"], "has no collectives"),
        (["--ops", "gather"], "'gather' is not known"),
    ],
)
def test_what_cannot_run_is_refused_before_anything_is_written(mpirun, tmp_path, flags, said):
    done = mpirun(2, *command("collectives", "mpi", "--out", "run", *flags))
    assert done.returncode == 2
    assert done.stderr.count(said) == 1 and "Traceback" not in done.stderr
    assert not (tmp_path / "run").exists()


def test_a_burn_in_resumes_in_the_middle_of_its_collectives(mpirun, tmp_path):
    step = "{ops: [all_gather], groups: ['rows:2', world], size: 64K, iters: 1, in_place: true}"
    (tmp_path / "suite.yaml").write_text(
        f"version: 1\ntransport: mpi\ncycles: 2\nsteps:\n- collectives: {step}\n"
    )
    burnin = (*TOPODIAG, "burnin", "suite.yaml", "--out", "run", "--json")
    verdict(mpirun(4, *burnin), 0)
    journal = tmp_path / "run" / "journal.jsonl"
    lines = journal.read_text().splitlines(keepends=True)
    rounds = [n for n, line in enumerate(lines) if json.loads(line).get("record") == "collectives"]
    journal.write_text("".join(lines[: rounds[2] + 1]))
    assert len(verdict(mpirun(4, *burnin, "--resume"), 0)["collectives"]) == 3
    keys = [r.key for r in open_run(tmp_path / "run").records() if isinstance(r, CollectiveRound)]
    assert [key.round for key in keys] == [0, 1, 0, 1] and len(set(keys)) == 4
