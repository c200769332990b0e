"""Measuring under torchrun, with no MPI library, and the messages that cross its store as JSON."""

import importlib.util
import json
import os
import pickle
import re
import signal
import socket
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from tests.launching import TOPODIAG, Job
from tests.measuring import NCCL, command, failures, verdict, wait_for_round, with_patch
from tests.needs import unavailable
from tests.probe.machines import Machine, eight_nic_node, launch
from topodiag.errors import InputError
from topodiag.journal.records import Notice
from topodiag.probe.binding import Binding
from topodiag.probe.place import place
from topodiag.runner.communicators import Communicators, Group, Workers
from topodiag.runner.messages import CODEC, Failure, Order, Reply
from topodiag.runner.path_evidence import Teardown
from topodiag.runner.phases import Phases
from topodiag.schedule.collectives import COLLECTIVE
from topodiag.transport.nccl import NcclTransport
from topodiag.transport.protocol import Member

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


def passed_on(message):
    return CODEC.decode(CODEC.encode(message))


@pytest.mark.parametrize(
    "message",
    [
        (3, Order("offer", 30.0, (Member("exchange", range(0, 64, 8), 1, "site", 7),))),
        Reply((("fe80::1", 80, 0, 0), bytes(range(256)))),
        Reply(
            Teardown(True, None, (Notice("note", "x", "", "Genève \udcff"),), variables={"NCCL_NET": "IB"})
        ),
        Reply(Failure("late", True)),
        [["tuple", 1], {1: (), "dict": []}, float("inf")],
        Reply(InputError("bad", "mend it", "pod.yaml", 3)),
    ],
)
def test_a_message_comes_back_with_its_types(message):
    assert repr(passed_on(message)) == repr(message)


def test_the_inventories_and_bindings_of_gpu_hosts_come_back(tmp_path):
    machines = [Machine(tmp_path / host, host) for host in ("gpu1", "gpu2")]
    for machine in machines:
        eight_nic_node(machine)
    inventories = launch(machines, 8)
    message = inventories, place(inventories, None, "nccl", False).bindings
    assert repr(passed_on(message)) == repr(message)


def test_numpy_numbers_are_numbers_and_other_classes_are_refused():
    assert repr(passed_on([np.float64(0.5), np.int32(2), np.True_])) == "[0.5, 2, True]"
    with pytest.raises(TypeError, match="not among the classes"):
        CODEC.encode(Path("run"))


@pytest.mark.parametrize(
    "data", [pickle.dumps(Order("wait", 1)), b'["print","x"]', b'["Order"]', b"[]", b"[[]]", b"[" * 10**5]
)
def test_anything_else_is_not_a_message(data):
    with pytest.raises(ValueError):
        CODEC.decode(data)


def test_an_order_names_a_phase_and_sets_only_variables_of_nccl():
    phases = Phases(0)
    with pytest.raises(ValueError, match="not a phase"):
        phases.execute(Order("__init__", 1))
    phases._transport = NcclTransport(Binding(0, "a", 0, "a/0"))
    with pytest.raises(ValueError, match="only NCCL's variables"):
        phases.execute(Order("prepare", 1, ("site\nPYTHONPATH=elsewhere",)))


def test_the_messages_of_collectives_can_be_encoded(mpirun):
    """Under torchrun these need a GPU, so here they go through the codec on their way to MPI."""
    patch = """
from topodiag.control.mpi import MpiControl
from topodiag.runner.messages import CODEC
send = MpiControl.send
MpiControl.send = lambda self, rank, message: send(self, rank, CODEC.decode(CODEC.encode(message)))"""
    flags = ("--json", "--transport=mpi", "--groups=world", "--size=64K", "-n1")
    assert len(verdict(mpirun(3, *with_patch(patch, "collectives", *flags)), 0)["collectives"]) == 3
