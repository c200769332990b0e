"""The child that asks NCCL, played by small programs. `test_asking_on_a_gpu` has the real one."""

import os
import sys

import pytest

from tests.probe.test_nccl_view import CAPTURED
from topodiag.control.deadline import Deadline
from topodiag.transport import nccl
from topodiag.transport.nccl import NcclQuery

ANSWERS_AND_HANGS = f"""
assert input() == "GPU-a" and os.environ["NCCL_IB_GID_INDEX"] == "3"
shutil.copyfile("{CAPTURED}/switch.xml", os.environ["NCCL_TOPO_DUMP_FILE"])
print(open("{CAPTURED}/switch.txt").read())
time.sleep(600)
"""


@pytest.fixture
def ask(monkeypatch):
    def ask(program, timeout_s=60):
        monkeypatch.setattr(
            nccl, "_QUERY_PROGRAM", (sys.executable, "-u", "-c", f"import os, shutil, time\n{program}")
        )
        query = NcclQuery({**os.environ, "NCCL_IB_GID_INDEX": "3"})
        query.ask("GPU-a")
        return query.answer(Deadline(timeout_s))

    return ask


def test_the_answer_is_taken_as_soon_as_it_is_whole(ask):
    view = ask(ANSWERS_AND_HANGS)
    assert (view.gpu_uuid, view.network, len(view.devices), view.problem) == ("GPU-a", "IB", 3, None)


@pytest.mark.parametrize(
    ("program", "problem"),
    [
        ('print("h:1:1 [0] net.cc:9 NCCL WARN No plugin\\ninvalid usage"); exit(1)', "No plugin"),
        ('print("CuPy cannot be loaded"); exit(1)', "CuPy cannot be loaded"),
        (
            'print("invalid usage\\nh:1:1 [0] a.cc:9 (f) NCCL ATTN shm close failed"); exit(1)',
            "invalid usage",
        ),
        ("os.kill(os.getpid(), 9)", "it crashed with signal 9"),
        ("", "NCCL wrote no topology that can be read"),
    ],
)
def test_a_child_that_fails_gives_its_reason(ask, program, problem):
    assert ask(program).problem == problem


def test_a_child_that_hangs_is_given_up(ask):
    assert ask("time.sleep(600)", 0.2).problem == "no answer in 0.2 s"
