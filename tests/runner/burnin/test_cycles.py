"""`topodiag burnin` on this host, and the arithmetic of its cycles and time."""

import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.analysis.runs import FABRIC, START, endpoints_of, launch_of, step_records
from tests.measuring import command, pair_rounds, verdict
from topodiag.cli.burnin import read_suite
from topodiag.cli.main import parse
from topodiag.errors import InputError
from topodiag.journal.records import Run
from topodiag.journal.writer import Journal
from topodiag.runner.burnin.cycles import BurnIn
from topodiag.runner.burnin.resume import TERMS, Progress, check_same_run, read_progress
from topodiag.runner.session import Position
from topodiag.topology.layout import assume_wiring
from topodiag.topology.model import Marks

TWO_STEPS = "steps:\n- diagnose\n- bisection: {agg_iters: 8}\n"
QUICK = "steps:\n- bisection: {size: 1M, iters: 2}\n"


@pytest.fixture
def suite_of(tmp_path):
    def read(text):
        (tmp_path / "suite.yaml").write_text(text)
        return read_suite(parse(["burnin", str(tmp_path / "suite.yaml")]))

    return read


def places_run(suite, progress):
    """Run a burn-in whose steps take a minute each on a fake clock; return them and the lines printed."""
    places, lines = [], []
    session = SimpleNamespace(
        say=lines.append, run_step=lambda _, position: places.append((position.cycle, position.step))
    )
    BurnIn(suite, progress, lambda: 60.0 * len(places)).run(session)
    return places, lines


@pytest.mark.parametrize(
    "length, progress, expected",
    [
        ("cycles: 2", Progress(), [(0, 0), (0, 1), (1, 0), (1, 1)]),
        ("duration: 150s", Progress(), [(0, 0), (0, 1), (1, 0)]),
        ("duration: 1s", Progress(), [(0, 0), (0, 1)]),
        ("duration: 1h\ncycles: 1", Progress(), [(0, 0), (0, 1)]),
        ("duration: 1h", Progress(Position(7, 1), 3500), [(7, 1), (8, 0)]),
        ("duration: 1h", Progress(Position(7, 1), 3600), []),
        ("duration: 1h", Progress(Position(7, 0, finished={"key": "round"}), 3700), [(7, 0)]),
    ],
)
def test_steps_repeat_until_the_first_limit_and_time_already_spent_counts(
    suite_of, length, progress, expected
):
    assert places_run(suite_of(f"{length}\n{TWO_STEPS}"), progress)[0] == expected


def test_progress_gives_the_time_left(suite_of):
    _, lines = places_run(suite_of(f"cycles: 5\n{TWO_STEPS}"), Progress())
    assert lines[3] == "cycle 2 of 5, step 2 of 2 (bisection): 3m spent, about 7m left"


def test_the_journal_tells_where_to_go_on_and_waits_between_jobs_do_not_count():
    first = launch_of(time=START - 30)
    later = launch_of(endpoints=endpoints_of(1, 2, 3), time=START + 9000)
    begun = step_records(first, "diagnose", cycle=1)[:3]
    records = [first, *step_records(first, "diagnose"), *begun, later]
    progress = read_progress(Run(FABRIC.topology, lambda: records), n_steps=1)
    assert progress.position == Position(1, 0, first.endpoints, {round_.key: round_ for round_ in begun})
    assert (progress.spent_s, progress.ended) == (90, False)


def test_a_changed_suite_or_topology_is_refused_by_naming_the_difference(suite_of):
    text, topology = f"cycles: 5\n{TWO_STEPS}", FABRIC.topology
    records = [launch_of(settings={TERMS: suite_of(text).terms})]
    run, cable = Run(topology, lambda: records, Path("run")), topology.cables[0]

    def refusal(text, **changes):
        with pytest.raises(InputError) as caught:
            check_same_run(run, suite_of(text).terms, replace(topology, **changes))
        return caught.value.problem.partition("has changed: ")[2]

    check_same_run(run, suite_of(f"# a comment\nreport: vendor\n{text}").terms, topology)
    assert refusal(text.replace("8", "4")) == "agg_iters of step 2 was 8 and is now 4"
    assert refusal(text.replace("5", "6")) == "cycles was 5 and is now 6"
    assert refusal(text + "- diagnose") == "step 3 (diagnose) was added"
    assert refusal(text.replace("- diagnose", "- bisection")) == "step 1 was diagnose and is now bisection"
    assert refusal(text, marks=Marks(peer_fail=0.5)) == "peer_fail was 0.8 and is now 0.5"
    assert refusal(text, cables=topology.cables[1:]) == f"cable {cable.a} - {cable.b} was removed"
    slower = (replace(cable, gbytes_per_s=25.0), *topology.cables[1:])
    assert refusal(text, cables=slower).endswith(f"{cable.a} - {cable.b} was 50.0 and is now 25.0")


@pytest.mark.untimed
def test_a_burn_in_writes_its_report_and_can_be_resumed_to_no_effect(mpirun, tmp_path):
    (tmp_path / "suite.yaml").write_text(f"cycles: 2\nreport: worklist\n{QUICK}")
    line, run = command("burnin", "mpi", "suite.yaml", "--out", "run"), tmp_path / "run"
    done = mpirun(2, *line)
    result, written = verdict(done, 0), (run / "journal.jsonl").read_bytes()
    assert "cycle 2 of 2" in done.stderr and list(run.glob("*.csv"))
    assert verdict(mpirun(2, *line, "--resume"), 0) == result
    with Journal.reopen(run):
        assert "another job is writing" in mpirun(2, *line, "--resume").stderr
    for flags, words in (
        (["--resume", "--cycles", "3"], "cycles was 2 and is now 3"),
        ([], "already holds a run"),
    ):
        done = mpirun(2, *line, *flags)
        assert (done.returncode, done.stderr.count(words)) == (2, 1)
    assert (run / "journal.jsonl").read_bytes() == written


def test_a_terminated_burn_in_resumes_past_a_torn_line_with_no_topology_file(mpistart, mpirun, cli, tmp_path):
    (tmp_path / "suite.yaml").write_text(f"duration: 4s\n{QUICK}")
    line, journal = command("burnin", "tcp", "suite.yaml", "--out", "run"), tmp_path / "run" / "journal.jsonl"
    job = mpistart(2, *line)
    job.wait_until(lambda: "cycle 2" in job.output()[1])
    job.terminate()
    job.finish()
    with journal.open("ab") as file:
        file.write(b'{"record":"pai')
    assert cli("analyze", journal.parent)[0] == 3
    verdict(mpirun(2, *line, "--resume"), 0)
    keys = [round_.key for round_ in pair_rounds(journal.parent) if not round_.key.attempt]
    assert [key.cycle for key in keys] == list(range(len(keys)))


@pytest.mark.parametrize(
    "text, flags, words",
    [
        ("report: nothing.yaml", [], "suite.yaml:1: there is no report definition"),
        ("topology: nothing.yaml", [], "suite.yaml:1: there is no topology file"),
        ("", ["--resume"], "--resume needs the run's folder"),
        ("", ["--resume", "--out", "typo"], "there is no such run folder"),
    ],
)
@pytest.mark.untimed
def test_a_mistake_is_one_message_before_anything_runs(mpirun, tmp_path, text, flags, words):
    (tmp_path / "suite.yaml").write_text(f"{text}\ncycles: 1\n{QUICK}")
    done = mpirun(2, *command("burnin", "mpi", "suite.yaml", *flags))
    assert (done.returncode, done.stdout, done.stderr.count(words)) == (2, "", 1)
    assert [path.name for path in tmp_path.iterdir()] == ["suite.yaml"]


def test_the_slurm_script_hands_srun_a_command_that_parses(tmp_path):
    srun = tmp_path / "srun"
    srun.write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
    srun.chmod(0o755)
    script = Path(__file__).parents[3] / "configs" / "burnin.sbatch"
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    line = ["bash", script, "soak.yaml", "my runs/soak", "--require-all"]
    words = subprocess.run(line, env=env, cwd=tmp_path, capture_output=True, text=True).stdout.splitlines()
    args = parse(words[words.index("topodiag") + 1 :])
    assert (args.resume, args.require_all, (tmp_path / args.out).is_dir()) == (True, True, True)


def test_another_speed_is_refused_where_the_switches_are_not_described(suite_of):
    terms, endpoints = suite_of(f"cycles: 5\n{TWO_STEPS}").terms, FABRIC.topology.endpoints
    probed = assume_wiring("pod", endpoints, 50.0, rails_joined=False)
    run = Run(probed, lambda: [launch_of(settings={TERMS: terms})], Path("run"))
    check_same_run(run, terms, assume_wiring("pod", endpoints, 50.0))
    with pytest.raises(InputError, match=r"gpu001/mlx5_0 was 50\.0 and is now 25\.0"):
        check_same_run(run, terms, assume_wiring("pod", endpoints, 25.0))
