"""Measuring under torchrun, with no MPI library."""

import importlib.util
import json
import os
import re
import signal
import socket
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.launching import TOPODIAG, Job
from tests.measuring import NCCL, command, failures, verdict, wait_for_round
from tests.needs import unavailable
from topodiag.probe.binding import Binding
from topodiag.runner.communicators import Communicators, Group, Workers
from topodiag.schedule.collectives import COLLECTIVE

RECORD_PID = 'echo $$$$ > "$4/rank$RANK" && shift 4 && exec "$@"'
"""Stands in for the four words with which `Job` records a rank's process id: torchrun halves each `$$`."""


@pytest.fixture
def torchrun(tmp_path):
    """Start one torchrun with `n` ranks, where mpi4py can find no library, and return the `Job`."""
    if importlib.util.find_spec("torch") is None:
        unavailable("install the torch extra")
    with ExitStack() as stack:

        def start(n, *args, where=("--standalone", "--local-addr=127.0.0.1")):
            launch = [sys.executable, "-m", "torch.distributed.run", *where, f"--nproc-per-node={n}"]
            launch += ["--no-python", "sh", "-c", RECORD_PID, "sh"]
            return stack.enter_context(Job(launch, args, {"MPI4PY_LIBMPI": "/no/libmpi.so"}, tmp_path))

        yield start


def two_hosts(torchrun, n, *args):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = ("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}")
    return [torchrun(n, *args, where=(*shared, f"--node-rank={host}")) for host in (0, 1)]


def status_of_rank_0(done):
    """Read it from torchrun's summary: torchrun's own status is 1 for any failure."""
    return int(re.search(r"rank +: 0 .*\n +exitcode +: (-?\d+)", done.stderr)[1])


@pytest.mark.parametrize(
    ("transport", "n"), [("tcp", 4), *(pytest.param("nccl", n, marks=NCCL.marks) for n in (2, 4, 8))]
)
def test_bisection_runs(torchrun, transport, n):
    done = torchrun(n, *command("bisection", transport, "--size", "4K", "-n", "5")).finish(300)
    result = verdict(done, 0)
    assert result["transport"] == transport
    assert len({pair["src"] for pair in result["pairs"] if pair["gbytes_per_s"] > 0}) == n


def test_a_failure_reaches_torchrun_after_the_result_is_printed(torchrun):
    args = command("bisection", "tcp", "--size", "4K", "-n", "5", "--plant-wrong-byte", "1")
    first, second = (job.finish(300) for job in two_hosts(torchrun, 1, *args))
    assert [kind for kind, _ in failures(verdict(first, 1))] == ["corruption"]
    assert status_of_rank_0(first) == 1
    assert second.stdout == ""


@pytest.mark.untimed
def test_the_mpi_transport_is_refused_once(torchrun):
    done = torchrun(2, *TOPODIAG, "collectives", "--transport", "mpi").finish(300)
    assert done.stderr.count("cannot run under torchrun") == 1
    assert status_of_rank_0(done) == 2


def test_a_stopped_rank_is_named_and_the_ranks_of_every_host_end(torchrun):
    flags = ("--pairing", "random", "--rounds", "500", "--size", "4K", "-n", "5", "--timeout", "3")
    first, second = two_hosts(torchrun, 2, *command("bisection", "tcp", *flags))
    wait_for_round(first)
    os.kill(second.rank_pid(3), signal.SIGSTOP)
    result = json.loads(first.finish().stdout)
    assert [f["summary"].split()[1] for f in result["findings"] if f["kind"] == "stall"] == ["3"]
    second.wait_until(lambda: not Path(f"/proc/{second.rank_pid(2)}").exists())


def test_a_rank_that_holds_another_nccl_id_is_our_error_and_never_connects():
    replies = {"prepare": {}, "offer": {0: b"id", 1: None}, "hold": {0: b"id", 1: b"iD"}}
    coordinator = Mock(call=lambda method, *_: replies[method])
    group = Group((Binding(0, "a", 0, "a/0"), Binding(1, "b", 1, "b/0")), "site")
    with pytest.raises(RuntimeError, match="rank 1 holds another NCCL id"):
        Communicators(Workers(coordinator), COLLECTIVE, [group], 1.0).connect()
