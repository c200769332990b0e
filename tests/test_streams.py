"""The verdict's status and its text, wherever standard output and error lead."""

import os
import pty
import subprocess
from pathlib import Path

import pytest

from tests.launching import CHECKOUT, TOPODIAG, find_launcher, start_ranks

FAILING = [*TOPODIAG, "simulate", "--gpus", "16", "--fault", "endpoint"]


def run(command, **streams):
    return subprocess.run(command, cwd=CHECKOUT, text=True, timeout=120, **streams)


@pytest.mark.parametrize("make, flags", [(os.pipe, ["--json"]), (pty.openpty, [])])
def test_the_status_is_the_verdict_s_when_the_reader_has_gone(make, flags):
    reader, writer = make()
    os.close(reader)
    with os.fdopen(writer, "wb") as gone:
        assert run([*FAILING, *flags], stdout=gone, stderr=gone).returncode == 1


def test_the_status_is_the_verdict_s_when_both_streams_are_closed():
    assert run(["sh", "-c", 'exec "$@" >&- 2>&-', "-", *FAILING]).returncode == 1


def test_a_result_that_a_full_disk_lost_is_said_to_be_lost():
    with Path("/dev/full").open("wb") as full:
        done = run(FAILING, stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "standard output: the disk is full" in done.stderr


@pytest.mark.ranks
@pytest.mark.untimed
def test_open_mpi_leaves_no_colour_in_a_file(tmp_path):
    if not find_launcher("openmpi"):
        pytest.skip("Open MPI is not installed")
    line, colourful = [*TOPODIAG, "preflight", "--transport", "mpi"], {"TERM": "xterm", "NO_COLOR": None}
    with start_ranks(2, line, colourful, tmp_path, "openmpi") as job:
        out = job.finish().stdout
    assert ("PASS" in out, "\x1b" in out) == (True, False)
