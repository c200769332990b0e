"""A suite on hosts that have no GPUs yet."""

import pytest

from tests.launching import CHECKOUT
from tests.measuring import command, verdict

pytestmark = pytest.mark.untimed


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
def test_a_suite_with_nothing_to_run_or_a_step_that_nccl_would_refuse_is_an_error(
    mpirun, tmp_path, steps, words
):
    (tmp_path / "suite.yaml").write_text(f"duration: 1h\nsteps: {steps}")
    done = mpirun(2, *command("burnin", "tcp", "suite.yaml"))
    assert done.returncode == 2 and words in done.stderr
