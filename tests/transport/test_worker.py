"""The supervision of a worker process, with a stand-in for the engine. It says nothing about NCCL."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from tests.launching import CHECKOUT
from tests.probe.machines import Machine
from topodiag.control.deadline import Deadline
from topodiag.probe import gpus
from topodiag.probe.binding import Binding
from topodiag.runner.phases import Phases
from topodiag.transport.nccl import NcclTransport, ib_timeout_within
from topodiag.transport.protocol import SoftwareError, TransferError, TransferTimeout
from topodiag.transport.worker import LIBRARY_FAILED, Worker, WorkerDied, WorkerStopped

ENGINE = "tests.transport.test_worker:Engine"
ENVIRONMENT = os.environ | {"PYTHONPATH": str(CHECKOUT), "GREETING": "hello"}


class Engine:
    @staticmethod
    def open_early(gpu_uuid):
        print("opened", gpu_uuid.lower())

    @staticmethod
    def can_adopt(environment):
        return "TOUCHED" not in os.environ

    def give_up(self):
        os._exit(LIBRARY_FAILED)

    def introduce(self):
        print(os.environ["GREETING"])
        return os.getpid(), os.sched_getaffinity(0), "mpi4py" in sys.modules

    def describe(self):
        fcntl.flock(os.open(os.environ["EXCLUSIVE"], os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        return 1, ()

    def hang(self):
        time.sleep(600)

    def crash(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def fail(self, error):
        raise error


@pytest.fixture
def worker():
    worker = Worker(ENGINE, ENVIRONMENT, cpus=[min(os.sched_getaffinity(0))])
    yield worker
    worker.kill()


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and ") Z" not in stat.read_text()


def test_it_has_its_environment_and_cpus_and_no_mpi(worker):
    _, cpus, has_mpi = worker.call("introduce", Deadline(60))
    assert (cpus, has_mpi) == ({min(os.sched_getaffinity(0))}, False)
    assert (worker.take_output(), worker.take_output()) == ("hello\n", "")


def test_a_hang_costs_one_deadline(worker):
    with pytest.raises(TransferTimeout, match=r"0\.2 s"):
        worker.call("hang", Deadline(0.2))


def test_a_stopped_worker_is_told_from_a_hung_transfer(worker):
    os.kill(worker.call("introduce", Deadline(60))[0], signal.SIGSTOP)
    with pytest.raises(WorkerStopped):
        worker.call("introduce", Deadline(0.5))


def test_a_crash_is_a_fault_of_software(worker):
    with pytest.raises(WorkerDied, match="was killed"):
        worker.call("crash", Deadline(60))


def test_an_error_of_the_library_is_no_crash(worker):
    with pytest.raises(TransferError) as raised:
        worker.call("give_up", Deadline(60))
    assert not isinstance(raised.value, SoftwareError)


def test_a_worker_started_early_takes_its_environment_later_unless_cuda_has_read_it(worker):
    assert worker.adopt(ENVIRONMENT | {"GREETING": "later", "TOUCHED": "1"}, (), Deadline(60))
    assert not worker.adopt(ENVIRONMENT, (), Deadline(60))
    worker.call("introduce", Deadline(60))
    assert worker.take_output() == "later\n"


@pytest.mark.parametrize(
    ("uuid", "printed"), [("GPU-1", "opened gpu-1\n"), (None, "")], ids=["opens", "fails"]
)
def test_opening_a_gpu_early_leaves_no_reply_for_the_next_call_to_take(worker, uuid, printed):
    worker.open_early(uuid)
    assert worker.call("introduce", Deadline(60))[2] is False
    assert worker.take_output() == printed + "hello\n"


@pytest.mark.parametrize(
    ("timeout_s", "site", "ours"),
    [
        (30, {}, "18"),
        (30, {"NCCL_IB_TIMEOUT": "22"}, "18"),
        (30, {"NCCL_IB_TIMEOUT": "0"}, "18"),
        (30, {"NCCL_IB_TIMEOUT": "16"}, None),
        (30, {"NCCL_IB_RETRY_CNT": "3"}, "19"),
        (120, {}, None),
        (0.5, {}, "14"),
    ],
)
def test_a_nic_is_made_to_give_up_before_the_deadline(timeout_s, site, ours):
    assert ib_timeout_within(timeout_s, site).get("NCCL_IB_TIMEOUT") == ours


def test_a_mistake_of_ours_is_not_blamed_on_the_fabric(worker):
    with pytest.raises(TransferError, match="remote process exited"):
        worker.call("fail", Deadline(60), RuntimeError("remote process exited"))
    with pytest.raises(RuntimeError, match="KeyError"):
        worker.call("fail", Deadline(60), KeyError("oops"))


def test_a_busy_worker_dies_with_its_rank():
    script = f"""
import os
from topodiag.control.deadline import Deadline
from topodiag.transport.worker import Worker
worker = Worker({ENGINE!r}, os.environ)
print(worker.call("introduce", Deadline(60))[0], flush=True)
try:
    worker.call("hang", Deadline(0.2))
finally:
    os.kill(os.getpid(), 9)
"""
    pid = int(subprocess.run([sys.executable, "-c", script], env=ENVIRONMENT, capture_output=True).stdout)
    assert Deadline(10).wait_for(lambda: not is_running(pid))


def test_a_device_that_takes_one_process_gets_one_worker_at_a_time(monkeypatch, tmp_path):
    monkeypatch.setattr("topodiag.transport.nccl._ENGINE", ENGINE)
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    monkeypatch.setenv("EXCLUSIVE", str(tmp_path))
    transport = NcclTransport(Binding(0, "gpu1", 0, "gpu1/0"))
    try:
        assert [transport.prepare(name, Deadline(60)).alone for name in ("pinned", "local")] == [False, True]
    finally:
        transport.close()


@pytest.mark.parametrize(
    ("count", "mode", "opened"),
    [
        (1, pynvml.NVML_COMPUTEMODE_DEFAULT, ["GPU-0-gpu1"]),
        (1, pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS, []),
        (2, pynvml.NVML_COMPUTEMODE_DEFAULT, []),
    ],
    ids=["the only one", "exclusive", "placement must choose"],
)
def test_a_gpu_is_opened_early_only_if_it_is_certain_and_can_be_shared(
    tmp_path, monkeypatch, count, mode, opened
):
    machine, calls = Machine(tmp_path, "gpu1"), []
    for i in range(count):
        machine.gpu(machine.root_port(0x10 * (i + 1)), 0x10 * (i + 1) + 10)
        machine.gpus[i].answers["ComputeMode"] = mode
    monkeypatch.setattr(gpus, "library", machine.library)
    monkeypatch.setenv("TOPODIAG_SYSFS_ROOT", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    phases = Phases(0, SimpleNamespace(open_early=calls.append, kill=lambda wait: calls.append("killed")))
    phases.inventory(Deadline(60))
    phases.close()
    assert calls == [*opened, "killed"]
