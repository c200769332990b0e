"""Reading a suite, and running it on hosts that have no GPUs yet."""

from pathlib import Path

import pytest

from tests.launching import CHECKOUT
from tests.measuring import command, verdict
from topodiag.cli.burnin import read_suite
from topodiag.cli.main import parse
from topodiag.errors import InputError
from topodiag.report.spec import load_spec

SHIPPED = Path(__file__).parents[3] / "configs" / "suites"


@pytest.fixture
def read(tmp_path):
    def read(text, *flags):
        (tmp_path / "suite.yaml").write_text(text)
        return read_suite(parse(["burnin", str(tmp_path / "suite.yaml"), *flags]))

    return read


def test_steps_take_their_commands_long_flags(read, tmp_path):
    suite = read(
        "version: 1\ntopology: pod-a.yaml\ntransport: nccl\nduration: 24h\nsteps:\n"
        "  - diagnose: {}\n  - bisection: {agg_iters: 8, pairing: cross-rail, size: 32M, timeout: 5}\n"
        "  - diagnose\n",
        "--timeout=9",
    )
    assert (suite.topology, suite.transport, suite.duration_s) == (tmp_path / "pod-a.yaml", "nccl", 86400)
    assert [step.command for step in suite.steps] == ["diagnose", "bisection", "diagnose"]
    settings = [step.work.step.settings for step in suite.steps]
    assert (settings[1].agg_iters, settings[1].sizes) == (8, (32 * 2**20,))
    assert [each.timeout_s for each in settings] == [9, 5, 9]


def test_the_command_line_replaces_the_length_and_the_transport(read):
    suite = read("duration: 72h\ntransport: nccl\nsteps: [diagnose]", "--cycles=2", "--transport=tcp")
    assert (suite.duration_s, suite.cycles, suite.transport) == (None, 2, "tcp")


@pytest.mark.parametrize("word, placements", [("no", (False,)), ("false", (False,)), ("true", (True,))])
def test_no_narrows_a_sweep_as_it_does_on_the_command_line(read, word, placements):
    suite = read(f"cycles: 1\nsteps:\n- collectives: {{sweep: true, in_place: {word}}}")
    assert suite.steps[0].work.step.in_place == placements


def test_a_switch_takes_true_or_false(read):
    suite = read(
        "cycles: 1\nsteps:\n- bisection: {graph_launches: true}\n- bisection: {graph_launches: false}"
    )
    assert [step.work.step.settings.graph_launches for step in suite.steps] == [1, 0]


@pytest.mark.parametrize(
    "text, line, words",
    [
        ("cycles: 1\nsteps:\n- diagnose\n- bisecton: {}", 4, "did you mean 'bisection'?"),
        ("cycles: 1\nsteps:\n- burnin: {}", 3, "is not a step"),
        ("cycles: 1\nsteps:\n- bisection:\n    iters: 2\n    agg: 8", 5, "bisection has no flag 'agg'"),
        ("cycles: 1\nsteps:\n- diagnose:\n    pairing: halves", 4, "diagnose has no flag 'pairing'"),
        ("cycles: 1\nsteps:\n- bisection:\n    iters: 2\n    size: lots", 5, "--size"),
        ("cycles: 1\nsteps:\n- bisection:\n    pairing: odd", 4, "cross-rail"),
        ("cycles: 1\nsteps:\n- bisection:\n    size:", 4, "needs a value"),
        ("cycles: 1\nsteps:\n- bisection:\n    help: true", 4, "no flag 'help'"),
        ("cycles: 1\nsteps:\n- bisection:\n    transport: tcp", 4, "at the top of the suite"),
        ("cycles: 1\nsteps:\n- bisection: {size: 1M, max_size: 2M}", 3, "give one size or a sweep"),
        ("cycles: 1\nsteps:\n- bisection:\n  iters: 2", 3, "indented under it"),
        ("cycles: 1\nsteps:\n- bisection: fast", 3, "`name: value` pairs"),
        ("cycles: 1\nsteps: []", 2, "steps"),
        ("cycles: 0\nsteps: [diagnose]", 1, "cycles"),
        ("steps: [diagnose]\nduration: 24", 2, "has no unit"),
        ("steps: [diagnose]\nduration: 0s", 2, "between 0 and a year"),
        ("steps: [diagnose]", 1, "how long"),
        ("cycle: 1\nsteps: [diagnose]", 1, "did you mean 'cycles'?"),
        ("cycles: 1\nversion: 2\nsteps: [diagnose]", 2, "upgrade"),
    ],
)
def test_a_mistake_gets_its_file_line_and_remedy(read, tmp_path, text, line, words):
    with pytest.raises(InputError) as caught:
        read(text)
    assert str(caught.value).startswith(f"{tmp_path / 'suite.yaml'}:{line}: ")
    assert words in str(caught.value) and caught.value.remedy


@pytest.mark.parametrize("name", ["smoke", "acceptance", "soak"])
def test_the_shipped_suites_and_their_reports_load(name):
    suite = read_suite(parse(["burnin", str(SHIPPED / f"{name}.yaml")]))
    assert suite.steps[0].command == "diagnose"
    assert all(load_spec(report).outputs for report in suite.reports)


@pytest.mark.untimed
def test_the_acceptance_suite_runs_what_it_can_and_says_what_it_left_out(mpirun):
    suite = CHECKOUT / "configs" / "suites" / "acceptance.yaml"
    result = verdict(mpirun(2, *command("burnin", "tcp", suite, "--cycles", "1")), 0)
    (note,) = (note for note in result["notes"] if note.startswith("left out"))
    assert "(collectives): the `tcp` transport has no collectives" in note
    assert {pair["latency_us"] is None for pair in result["pairs"]} == {True, False}


@pytest.mark.parametrize(
    "steps, words",
    [
        ("[collectives]", "has no collectives"),
        ("[latency, {collectives: {ops: broadcast, root: 5}}]", "--root 5"),
    ],
)
@pytest.mark.untimed
def test_a_suite_with_nothing_to_run_or_a_step_that_nccl_would_refuse_is_an_error(
    mpirun, tmp_path, steps, words
):
    (tmp_path / "suite.yaml").write_text(f"duration: 1h\nsteps: {steps}")
    done = mpirun(2, *command("burnin", "tcp", "suite.yaml"))
    assert done.returncode == 2 and words in done.stderr
