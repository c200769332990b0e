"""Readings during a run: traffic, errors, temperature, and a GPU's PCIe link under load."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pynvml
import pytest

from tests.probe.real_machines.job import Job
from topodiag.control.deadline import Deadline
from topodiag.probe import gpus, telemetry
from topodiag.probe.binding import Binding
from topodiag.probe.telemetry import RESEAT_CARD, read_errors, read_gpu_celsius, read_traffic, rises
from topodiag.runner import phases
from topodiag.transport.nccl import NcclTransport
from topodiag.transport.protocol import Load, Member

BINDING = Binding(
    0, "gpu1", 0, "gpu1/mlx5_0", gpu_uuid="GPU-0-gpu1", nics=("mlx5_0",), nic_kind="rdma", interface="ib0"
)
LABEL = "gpu3/mlx5_3"


@pytest.fixture
def node(build, monkeypatch):
    (machine,) = build(hosts=["gpu1"])
    monkeypatch.setattr(gpus, "library", machine.library)
    return machine


def count(node, nic, folder, **values):
    node.write(f"sys/class/infiniband/{nic}/ports/1/{folder}", **values)


def test_infiniband_counts_words_of_four_bytes_and_efa_counts_bytes(node):
    count(node, "mlx5_0", "counters", port_xmit_data=10, port_rcv_data=20)
    count(node, "mlx5_3", "hw_counters", tx_bytes=10, rx_bytes=20)
    assert read_traffic(BINDING, node.root) == {"mlx5_0": (40, 80), "mlx5_3": (10, 20)}


def test_counters_that_are_stuck_at_their_maximum_or_unreadable_are_left_out(node):
    count(node, "mlx5_0", "counters", port_xmit_data=2**32 - 1, port_rcv_data=20)
    count(node, "mlx5_3", "counters", port_xmit_data="N/A (no PMA)", port_rcv_data="N/A (no PMA)")
    assert read_traffic(BINDING, node.root) == {}


def test_interfaces_whose_drivers_count_late_are_left_out(node):
    node.interface("late0", None, node.pci(node.root_port(3), 4, 0x14E4, 0x1750, 0x020000, "bnxt_en"))
    node.write("sys/class/net/ib0/statistics", tx_bytes=7, rx_bytes=9)
    traffic = read_traffic(replace(BINDING, nic_kind="ethernet"), node.root)
    assert (traffic["ib0"], "late0" in traffic) == ((7, 9), False)


def test_errors_come_from_the_bindings_own_port_interface_and_nvlinks(node):
    count(node, "mlx5_0", "counters", symbol_error=5, port_xmit_wait=999)
    count(node, "mlx5_3", "counters", symbol_error=6)
    node.write("sys/class/net/ib0/statistics", rx_crc_errors=2)
    node.gpus[0].answers = {
        "NvLinkState": lambda link: link if link < 2 else None,
        "NvLinkErrorCounter": lambda link, kind: (
            3 + link if kind == pynvml.NVML_NVLINK_ERROR_DL_CRC_FLIT else None
        ),
    }
    assert read_errors(BINDING, node.root) == {
        "mlx5_0 symbol_error": 5,
        "ib0 rx_crc_errors": 2,
        "nvlink crc_flit": 7,
    }


def test_newer_nvlinks_are_read_by_field(node):
    def answer(field):
        unknown = field != (pynvml.NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS, 0)
        return SimpleNamespace(nvmlReturn=3 * unknown, value=SimpleNamespace(ullVal=4))

    node.gpus[0].answers = {"NvLinkState": 1, "FieldValues": lambda fields: list(map(answer, fields))}
    assert read_errors(BINDING, node.root) == {"nvlink rcv_errors": 4}


def test_the_temperature_is_that_of_the_bindings_gpu_or_unknown(node):
    node.gpus[0].answers["Temperature"] = 61
    assert read_gpu_celsius(BINDING) == 61
    assert read_gpu_celsius(replace(BINDING, gpu_uuid="GPU-1-gpu1")) is None
    node.nvml_error = "Driver Not Loaded"
    assert read_gpu_celsius(BINDING) is None


def test_a_bonds_members_are_read_and_an_infiniband_ports_interface_is_not(node):
    node.write("sys/class/net/ib0", carrier_down_count=1)
    node.write("sys/class/net/ib0/bonding", slaves="eth7")
    node.write("sys/class/net/eth7", carrier_down_count=4)
    assert read_errors(BINDING, node.root) == {"ib0 carrier_down_count": 1, "eth7 carrier_down_count": 4}
    count(node, "mlx5_0", "counters", link_downed=2)
    assert read_errors(BINDING, node.root) == {"mlx5_0 link_downed": 2}


def test_roces_counters_are_read_by_any_drivers_names_and_at_the_interface_under_a_vlan(node, monkeypatch):
    count(node, "mlx5_0", "hw_counters", np_cnp_sent=4, to_retransmits=3, lifespan=10, rx_write_requests=9)
    count(node, "mlx5_0", "gid_attrs/ndevs", **{"0": "eth7"})
    statistics = {f"tx_prio{n}_bytes": 10**n for n in range(8)} | {"rx_prio3_pause": 6, "rx_packets": 1}
    monkeypatch.setattr(telemetry, "read_statistics", lambda name: statistics if name == "eth7" else {})
    monkeypatch.setattr(telemetry, "REAL_ROOT", node.root)
    assert read_errors(BINDING, node.root) == {
        "mlx5_0 np_cnp_sent": 4,
        "mlx5_0 to_retransmits": 3,
        "eth7 rx_prio3_pause": 6,
        "eth7 tx_bytes_with_pfc": 1000,
        "eth7 tx_bytes_without_pfc": 11_110_111,
    }


def test_a_rise_allows_for_a_reset_and_says_which_counters_are_stuck():
    before = {"a link_downed": 9, "a symbol_error": 65535, "a port_rcv_errors": 5, "b rx_errors": 255}
    now = before | {"a link_downed": 2, "c symbol_error": 70}
    assert rises(before, now) == {"a link_downed": 2, "a symbol_error at maximum": 0}


@pytest.fixture
def pod(build, monkeypatch):
    """Four hosts, where the GPU of `LABEL` has slowed its link."""
    machines = build(hosts=("gpu1", "gpu2", "gpu3", "gpu4"))
    machines[2].write(machines[2].gpu_folder(1), current_link_speed="2.5 GT/s PCIe")
    monkeypatch.setenv("TOPODIAG_SYSFS_ROOT", str(machines[2].root))
    return machines


def notices_after(pod, job, speeds, lanes=16):
    """Return what that GPU's rank says of a round in whose trials the link had these speeds."""
    machine, deadline = pod[2], Deadline(5)
    binding = next(binding for binding in job.placement.bindings if binding.label == LABEL)
    transport = Mock(NcclTransport, **{"disconnect.return_value": None})
    rank, inventory = phases.Phases(binding.rank), machine.inventory()
    with (
        patch.object(phases, "take_inventory", lambda _: inventory),
        patch.object(phases, "make_transport", lambda *_: transport),
    ):
        rank.inventory(deadline)
        rank.bind(deadline, binding, "nccl")
    rank.offer(deadline, Mock(Member, same_host=True))
    for speed in speeds:
        link = {"current_link_speed": f"{speed} GT/s PCIe", "current_link_width": lanes}
        machine.write(machine.gpu_folder(1), **link)
        rank.trial(deadline, Load(1024))
    return rank.disconnect(deadline, False, False, False).notices


@pytest.mark.parametrize("command", ["bisection", "diagnose"])
def test_a_gpu_that_stays_slow_under_load_is_named_and_its_nic_is_not(pod, command):
    job = Job(pod)
    assert job.faults == []
    job.notices += notices_after(pod, job, [8, 8, 8])
    (finding,) = job.run(command, slow={LABEL: 0.3}).findings
    assert (finding.severity, finding.target, finding.action) == ("fail", LABEL, RESEAT_CARD)
    assert pod[2].gpus[1].bus_id in " ".join((finding.summary, *finding.evidence))


@pytest.mark.parametrize("speeds", [[32] * 3, [2.5, 8, 32], [2.5, 2.5], [8, 8, 32, 8, 8], [8, 8, 8, 32]])
def test_a_link_that_trains_up_under_load_is_healthy(pod, speeds):
    assert notices_after(pod, Job(pod), speeds) == ()


def test_lanes_that_are_lost_later_are_reported_and_those_that_preflight_found_are_not(pod):
    job = Job(pod)
    assert [notice.level for notice in notices_after(pod, job, [32] * 3, lanes=4)] == ["fail"]
    assert notices_after(pod, job, [32] * 3, lanes=4) == ()


def test_a_slot_of_unknown_speed_only_warns(pod):
    pod[2].write(pod[2].gpu_folder(1).parent, vendor="0x1b36")
    assert [notice.level for notice in notices_after(pod, Job(pod), [8] * 3)] == ["warn"]


def test_a_slot_that_is_slower_than_its_peers_is_named_and_not_the_nic(pod):
    pod[2].write(pod[2].gpu_folder(1).parent, max_link_speed="8.0 GT/s PCIe")
    (finding,) = Job(pod).run("diagnose", slow={LABEL: 0.3}).findings
    assert (finding.severity, finding.target, finding.action) == ("fail", LABEL, RESEAT_CARD)


def test_gpus_that_all_have_one_lane_as_on_grace_are_healthy(build):
    machines = build()
    for machine in machines:
        for gpu in range(8):
            machine.write(machine.gpu_folder(gpu), current_link_width=1, max_link_width=1)
    assert Job(machines).faults == []
