"""`preflight --node --load`: on a modelled host for its judgement, and on a GPU for its figures."""

import ctypes
import itertools
import json
import os
import subprocess
import sys
import threading

import pynvml
import pytest

from tests.launching import TOPODIAG
from tests.measuring import needs_gpu
from tests.probe.machines import Machine
from tests.probe.test_causes import roce_node
from topodiag.probe import gpus, nics
from topodiag.probe.sysfs import REAL_ROOT
from topodiag.transport import meter
from topodiag.transport.protocol import TransferError

IDLE, FULL = "2.5 GT/s PCIe", "32.0 GT/s PCIe"


class Host:
    """A machine whose GPUs' links are slow until they are loaded, and its devices' rates."""

    def __init__(self, root):
        self.machine = Machine(root, "gpu1")
        roce_node(self.machine)
        self.rates, self.trains_to, self.looked = {}, {}, threading.Semaphore(0)
        for index in range(4):
            self.machine.write(self.machine.gpu_folder(index), current_link_speed=IDLE)

    def worker(self, engine, environment, cpus):
        return FakeWorker(self, environment.get("CUDA_VISIBLE_DEVICES"))


class FakeWorker:
    def __init__(self, host, uuid):
        self.host, self.uuid = host, uuid

    def call(self, method, deadline, *args):
        if method == "open":
            return None
        host, name = self.host, self.uuid or args[1][0]
        if self.uuid:
            gpu = host.machine.gpu_folder(int(self.uuid.split("-")[1]))
            host.machine.write(gpu, current_link_speed=host.trains_to.get(gpu, FULL))
        while host.looked.acquire(blocking=False):
            pass
        for _ in range(3):  # so that one whole reading of the links falls within the load
            assert host.looked.acquire(timeout=60)
        rate = next(host.rates[name]) if name in host.rates else 48.0
        if isinstance(rate, Exception):
            raise rate
        return rate

    def kill(self, wait):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch):
    made, read_pci = Host(tmp_path), meter.read_pci
    monkeypatch.setattr(meter, "Worker", made.worker)
    monkeypatch.setattr(meter, "_READ_EVERY_S", 0.001)
    monkeypatch.setattr(meter, "read_pci", lambda path: (made.looked.release(), read_pci(path))[1])
    monkeypatch.setattr(gpus, "library", made.machine.library)
    monkeypatch.setattr(nics, "ipv4_address", made.machine.addresses.get)
    monkeypatch.setenv("TOPODIAG_SYSFS_ROOT", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return made


@pytest.fixture
def load(cli):
    def run():
        status, out, _ = cli("preflight", "--node", "--load", "--json")
        result = json.loads(out)
        rows = {row["check"]: row for row in result["checks"]}
        return status, [(f["target"], f["cause"]) for f in result["findings"]], rows

    return run


def test_links_that_train_up_under_load_are_healthy(host, load):
    status, found, rows = load()
    assert (status, found, rows["PCIe"]["state"]) == (0, [], "ok")
    assert rows["NICs in loopback"]["detail"] == rows["GPUs to host memory"]["detail"] == "48 to 48 GB/s"


def test_a_gpu_whose_link_stays_slow_fails_only_under_load(host, load, cli):
    host.trains_to[host.machine.gpu_folder(2)] = "8.0 GT/s PCIe"
    host.rates["GPU-2-gpu1"] = iter([13, 13])
    assert cli("preflight", "--node")[0] == 0
    assert load()[:2] == (1, [("gpu1/mlx5_2", "pcie")])


def test_a_link_that_the_copies_outran_was_not_their_way(host, load):
    host.trains_to[host.machine.gpu_folder(2)] = IDLE
    assert load()[:2] == (0, [])


def test_gpus_whose_copies_outrun_their_one_lane_are_healthy(host, load):
    for number in range(len(host.machine.gpus)):
        host.machine.write(host.machine.gpu_folder(number), current_link_width=1)
    assert load()[:2] == (0, [])


def test_slow_copies_that_outran_the_pcie_link_are_not_put_down_to_it(host, load):
    for number in range(len(host.machine.gpus)):
        host.machine.write(host.machine.gpu_folder(number), current_link_width=1)
    host.rates["GPU-1-gpu1"] = iter([20, 21])
    assert load()[:2] == (1, [("gpu1/mlx5_1", "gpu")])


def test_a_bridge_that_stays_slow_is_named(host, load):
    bridge = host.machine.write(host.machine.gpu_folder(2).parents[1], current_link_speed="8.0 GT/s PCIe")
    _, found, rows = load()
    assert found == [("gpu1/mlx5_2", "pcie")] and f"the switch {bridge.name}" in rows["PCIe"]["detail"]


@pytest.mark.parametrize(
    ("device", "named"), [("mlx5_1", ("gpu1/mlx5_1", "nic")), ("GPU-1-gpu1", ("gpu1/mlx5_1", "pcie"))]
)
def test_a_device_is_named_only_if_it_is_slow_twice(host, load, device, named):
    host.rates[device] = iter([20, 21, 20, 47])
    assert load()[:2] == (1, [named])
    assert load()[:2] == (0, [])


def test_a_nic_that_can_fill_its_port_is_sound_though_its_peers_are_faster(host, load):
    host.rates |= {f"mlx5_{i}": iter([90, 90]) for i in range(3)}
    assert load()[:2] == (0, [])


def test_a_device_that_cannot_be_measured_is_unknown_and_no_fault(host, load):
    host.rates["mlx5_1"] = iter([TransferError("libibverbs is not installed")])
    status, found, rows = load()
    assert (status, found, rows["NICs in loopback"]["state"]) == (0, [], "unknown")
    assert "mlx5_1 could not be measured: libibverbs is not installed" in rows["NICs in loopback"]["detail"]


def test_a_load_that_measured_nothing_is_no_pass(host, cli):
    devices = (name for i in range(4) for name in (f"mlx5_{i}", f"GPU-{i}-gpu1"))
    host.rates = {name: itertools.repeat(TransferError("no library")) for name in devices}
    status, out, _ = cli("preflight", "--node", "--load")
    assert status == 3 and out.startswith("INCOMPLETE: --load measured nothing")
    assert cli("preflight", "--node", "--load", "--json")[0] == 3


PLAIN_COPY = """
import ctypes, time
cuda, size, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(2**29), 20
context, host, device = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_uint64()
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
assert not (cuda.cuCtxSetCurrent(context) or cuda.cuMemHostAlloc(ctypes.byref(host), size, 0))
assert not cuda.cuMemAlloc_v2(ctypes.byref(device), size)
for copy, ends in [(cuda.cuMemcpyHtoD_v2, (device, host)), (cuda.cuMemcpyDtoH_v2, (host, device))] * 2:
    began = time.perf_counter()
    assert not any(copy(*ends, size) for _ in range(count)) and not cuda.cuCtxSynchronize()
    print(count * size.value / (time.perf_counter() - began) / 1e9)
"""


@needs_gpu
def test_the_pcie_figure_is_within_5_percent_of_a_plain_cuda_copy():
    gpu = gpus.read_gpus(REAL_ROOT, {}).visible[0]
    done = subprocess.run([*TOPODIAG, "preflight", "--node", "--load", "--json"], capture_output=True)
    ours = json.loads(done.stdout)["load_gbytes_per_s"][gpu.pci.bus_id]
    near = ["taskset", "-c", gpu.pci.cpulist] if gpu.pci.cpulist else []
    environ = os.environ | {"CUDA_VISIBLE_DEVICES": gpu.uuid}
    plain = subprocess.check_output([*near, sys.executable, "-c", PLAIN_COPY], env=environ)
    assert ours == pytest.approx(min(map(float, plain.split()[2:])), rel=0.05)


@needs_gpu
def test_nvml_says_of_the_gpu_what_nvidia_smi_does():
    gpu = gpus.read_gpus(REAL_ROOT, {}).visible[0]

    def smi(*args):
        return subprocess.run(["nvidia-smi", "-i", gpu.uuid, *args], capture_output=True, text=True).stdout

    fields = "ecc.errors.uncorrected.volatile.total,clocks_throttle_reasons.hw_slowdown"
    errors, slowdown = smi(f"--query-gpu={fields}", "--format=csv,noheader").strip().split(", ")
    assert gpu.uncorrected == (int(errors) if errors.isdecimal() else None)
    assert bool(gpu.slowdown) == (slowdown == "Active")
    assert (gpu.nvlinks or 0) == smi("nvlink", "-s").count("GB/s")
    assert (gpu.remap is not None) == ("Remapping Failure Occurred" in smi("-q", "-d", "ROW_REMAPPER"))
    state = smi("-q").partition("    Fabric\n")[2].partition("\n")[0]
    assert (gpu.fabric == gpus.FABRIC_JOINED) == state.endswith("Completed")


def test_the_fabrics_state_is_read_into_a_buffer_of_nvmls_size():
    assert gpus._FABRIC_INFO.size == ctypes.sizeof(pynvml.c_nvmlGpuFabricInfo_t)
