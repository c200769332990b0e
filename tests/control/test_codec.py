"""Messages as JSON. tests/control/test_torch_store.py sends them through a real store."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.measuring import verdict, with_patch
from tests.probe.machines import Machine, eight_nic_node, launch
from topodiag.errors import InputError
from topodiag.journal.records import Notice
from topodiag.probe.binding import Binding
from topodiag.probe.place import place
from topodiag.runner.messages import CODEC, Failure, Order, Reply
from topodiag.runner.path_evidence import Teardown
from topodiag.runner.phases import Phases
from topodiag.transport.nccl import NcclTransport
from topodiag.transport.protocol import Member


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
