"""Each cause that a host's files or NVML show is named, and none on a healthy machine."""

import itertools
import struct
from types import SimpleNamespace

import pynvml
import pytest

from tests.probe.checking import HOSTS, check
from tests.probe.machines import DGX_RAILS, eight_nic_node, fabric, launch, nvlinks, topology_of
from tests.probe.real_machines import shapes
from tests.probe.real_machines.job import Job
from tests.probe.real_machines.test_machines import MACHINES
from topodiag.core.causes import CLUE
from topodiag.probe import peer_to_peer
from topodiag.probe.binding import Binding
from topodiag.probe.preflight import check_node
from topodiag.probe.telemetry import LoadedGpuLink

RAILS = [f"mlx5_{i}" for i in range(4)]
ACS_AS_LINUX_SETS_IT, DIRECT_TRANSLATED = 0x1D, 0x40


def roce_node(machine, address=lambda rail: f"10.{rail + 1}.0.9"):
    """Four GPUs on NVLink switches, each beside a RoCE rail."""
    machine.management()
    for i, name in enumerate(RAILS):
        for_gpu, for_nic = machine.switch(0x10 * (i + 1), 2, i // 2)
        machine.gpu(for_gpu, 0x10 * (i + 1) + 10, i // 2)
        machine.gpus[i].answers |= {"NvLinkState": nvlinks(18), "GpuFabricInfo": fabric()}
        machine.rdma(name, machine.connectx(for_nic, 0x10 * (i + 1) + 8, i // 2))
        machine.roce(name, f"rail{i}", address(i))
    machine.write("sys/module/nvidia_peermem", version="570.86")


def one_subnet(rail):
    return f"10.1.0.{rail + 1}"


def in_a_job(machines, transport="auto", rails=RAILS):
    topology = topology_of([machine.host for machine in machines], rails)
    return check(launch(machines, len(rails)), topology, transport)


def on_a_node(machine):
    return check_node(machine.inventory(), topology_of([machine.host], RAILS), None)


def causes(notices):
    return [(n.level, n.target, n.cause) for n in notices if n.cause and n.kind != CLUE]


def clues(notices):
    return [(n.cause, n.endpoints) for n in notices if n.kind == CLUE]


def answer(**answers):
    return lambda machine: machine.gpus[1].answers.update(answers)


def lose_address(machine):
    machine.write("sys/class/infiniband/mlx5_1/ports/1/gids", **dict.fromkeys("23", ":".join(["0000"] * 8)))


def share_a_subnet(machine):
    machine.route("rail1", "10.1.0.10")


FAULTS = {
    "mtu": (lambda m: m.write("sys/class/net/rail1", mtu=1500), "warn", "/mlx5_1", "link set rail1 mtu 9000"),
    "gid": (lose_address, "fail", "/mlx5_1", "mlx5_1 has no IPv4 GID"),
    "arp": (share_a_subnet, "warn", "", "net.ipv4.conf.all.arp_ignore=1"),
    "acs": (
        lambda m: m.set_acs(m.card("mlx5_1").parent, ACS_AS_LINUX_SETS_IT),
        "warn",
        "/mlx5_1",
        "for b in 0000:23:00.0; do setpci",
    ),
    "iommu": (lambda m: m.translate(m.gpu_folder(1)), "warn", "", "iommu=pt"),
    "pcie": (lambda m: m.write(m.card("mlx5_1"), current_link_width=4), "fail", "/mlx5_1", "lspci -vv"),
    "nvlink down": (answer(NvLinkState=nvlinks(16)), "warn", "", "16 are up, where its peers have 18"),
    "nvlink unjoined": (answer(GpuFabricInfo=fabric(state=2)), "fail", "", "fabric: in progress"),
    "nvlink refused": (answer(GpuFabricInfo=fabric(status=3)), "fail", "", "fabric manager"),
    "gpu errors": (answer(TotalEccErrors=2), "warn", "", "2 uncorrected memory errors"),
    "gpu pending": (answer(RemappedRows=(0, 1, 1, 0)), "warn", "", "nvidia-smi -r"),
    "gpu worn out": (answer(RemappedRows=(0, 8, 0, 1)), "fail", "", "failed to remap"),
    "gpu hot": (answer(CurrentClocksEventReasons=0x48), "warn", "", "HW Thermal Slowdown"),
    "gpu braked": (answer(CurrentClocksEventReasons=0x88), "warn", "", "HW Power Brake"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_cause_is_named_with_its_fix_in_a_job_and_on_the_node_alone(build, name):
    (fault, level, part, words), machines = FAULTS[name], build(roce_node)
    fault(machines[1])
    for notices in (in_a_job(machines).notices, on_a_node(machines[1]).notices):
        assert causes(notices) == [(level, f"gpu2{part}", name.split()[0])]
        (said,) = (f"{notice.message} {notice.action}" for notice in notices if notice.cause)
        assert words in said and "cable" not in said


HARMLESS = {
    "nothing": lambda machine: None,
    "an MTU that still holds RoCE's largest packet": lambda m: m.write("sys/class/net/rail1", mtu=4200),
    "one subnet, with arp_ignore for all": lambda m: (
        share_a_subnet(m),
        m.write("proc/sys/net/ipv4/conf/all", arp_ignore=1),
    ),
    "ACS on the root port": lambda m: m.set_acs(m.card("mlx5_1").parents[2], ACS_AS_LINUX_SETS_IT),
    "ACS that lets ATS through": lambda m: m.set_acs(
        m.card("mlx5_1").parent, ACS_AS_LINUX_SETS_IT | DIRECT_TRANSLATED
    ),
    "ACS and an IOMMU in a virtual machine": lambda m: (
        FAULTS["acs"][0](m),
        FAULTS["iommu"][0](m),
        m.make_virtual(),
    ),
    "an IOMMU that passes through": lambda m: m.translate(m.gpu_folder(1), mode="identity"),
    "rows that were remapped long ago": answer(RemappedRows=(3, 1, 0, 0)),
    "a power cap": answer(CurrentClocksEventReasons=pynvml.nvmlClocksEventReasonSwPowerCap),
    "a GPU that is changing its clocks": lambda m: answer(
        CurrentClocksEventReasons=itertools.cycle((0x08, 0x01)).__next__
    )(m),
    "a container that hides the GIDs": lambda m: [
        file.unlink() for file in m.root.glob("sys/class/infiniband/*/ports/1/gids/*")
    ],
    "a driver that does not say": answer(NvLinkState=None, GpuFabricInfo=None, RemappedRows=None),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_does_no_harm_is_no_cause(build, name):
    machines = build(roce_node)
    HARMLESS[name](machines[1])
    for notices in (in_a_job(machines).notices, on_a_node(machines[1]).notices):
        assert [notice for notice in notices if notice.cause] == []


def as_delivered(machine, shape):
    """Add what such a machine has when it is healthy, and what would be a fault on another."""
    for gpu in machine.gpus:
        rack = shape in (shapes.gb200, shapes.multi_plane)
        gpu.answers |= {"NvLinkState": nvlinks(18), "GpuFabricInfo": fabric(cluster=7 * rack, clique=rack)}
    machine.write("dev/nvidia-caps-imex-channels", channel0="")
    devices = list((machine.root / "sys/bus/pci/devices").iterdir())
    guest = shape in (shapes.ndv5, shapes.p5, shapes.p5en, shapes.p6, shapes.a3_mega, shapes.a3_ultra)
    if guest:
        machine.make_virtual()
    if guest or machine.c2c:
        machine.translate(*devices)
        for bridge in (device for device in devices if (device / "config").exists()):
            machine.set_acs(bridge, ACS_AS_LINUX_SETS_IT)
    if shape in (eight_nic_node, shapes.hpcx):  # IPoIB, which verbs do not use
        for i in range(8):
            machine.route(f"ib{i}", one_subnet(i))
        machine.write("sys/class/net/ib3", mtu=2044)


@pytest.mark.parametrize("shape", [*MACHINES, shapes.ncv4], ids=lambda shape: shape.__name__)
def test_no_cause_is_raised_on_any_healthy_machine(build, shape):
    machines = build(shape)
    for machine in machines:
        as_delivered(machine, shape)
    job = Job(machines)
    assert (job.faults, causes(job.notices)) == ([], [])
    assert causes(check_node(machines[0].inventory(), None, None).notices) == []


def test_a_setting_is_judged_by_what_it_does_to_the_transport(build):
    machines = build()
    for machine in machines:
        as_delivered(machine, shapes.a3_ultra if machine is machines[0] else eight_nic_node)
    machines[1].set_acs(machines[1].card("mlx5_0").parent, ACS_AS_LINUX_SETS_IT)
    machines[1].gpus[0].answers["RemappedRows"] = (0, 8, 0, 1)
    found = {transport: in_a_job(machines, transport, DGX_RAILS).notices for transport in ("nccl", "tcp")}
    assert [cause for *_, cause in causes(found["nccl"])] == ["acs", "gpu"]
    assert [cause for *_, cause in causes(found["tcp"])] == ["mtu", "arp"]


def test_acs_that_needs_root_is_unread_and_never_fine(build):
    machines = build(roce_node)
    assert in_a_job(machines).rows["ACS"] == "ok"
    for config in (machines[1].root / "sys/devices").rglob("config"):
        config.write_bytes(bytes(64))
    found = in_a_job(machines)
    assert (found.rows["ACS"], found.faults) == ("unknown", [])
    assert "ACS is unread on gpu2: it needs root" in found.text


@pytest.mark.parametrize(
    ("extended", "redirects"),
    [
        (bytes(8), {"b": False}),
        (b"\xff" * 8, {}),
        (struct.pack("<I4x", 0x0001 | 0x100 << 20), {}),
        (struct.pack("<I4x", 0x0001 | 0x800 << 20), {}),
    ],
    ids=["no capabilities", "gone from the bus", "a loop", "cut short"],
)
def test_a_configuration_space_without_a_readable_acs_accuses_nobody(tmp_path, extended, redirects):
    (tmp_path / "sys/bus/pci/devices/b").mkdir(parents=True)
    (tmp_path / "sys/bus/pci/devices/b/config").write_bytes(bytes(0x100) + extended)
    device = peer_to_peer.Pci("d", ("pci0000:00", "root port", "b"))
    assert peer_to_peer.read_acs(tmp_path, [device]) == redirects


@pytest.mark.parametrize("name", ["acs", "iommu", "arp", "gpu hot"])
def test_what_every_host_has_is_one_finding(build, name):
    machines = build(roce_node, HOSTS)
    for machine in machines:
        FAULTS[name][0](machine)
    assert causes(in_a_job(machines).notices) == [
        ("warn", "mlx5_1" if name == "acs" else "pod", name[:5].split()[0])
    ]


def test_a_host_whose_every_rail_has_a_small_mtu_is_found_by_its_peers(build):
    machines = build(roce_node)
    for rail in range(4):
        machines[0].write(f"sys/class/net/rail{rail}", mtu=1500)
    assert causes(in_a_job(machines).notices) == [("warn", "gpu1", "mtu")]
    alone = on_a_node(machines[0]).notices
    assert (causes(alone), clues(alone)) == ([], [("mtu", (0, 1, 2, 3))])


@pytest.mark.parametrize(
    ("index", "found", "suspect"),
    [("3", [], False), ("1", [], True), ("2", [], True), ("5", [("fail", "pod", "gid")], False)],
)
def test_the_sites_gid_index_is_the_one_judged(build, index, found, suspect):
    machines = build(roce_node)
    for machine in machines:
        machine.site["NCCL_IB_GID_INDEX"] = index
    notices = in_a_job(machines).notices
    assert (causes(notices), clues(notices)) == (found, [("gid", tuple(range(8)))] * suspect)


def add_ipv6(machine, rail="mlx5_1"):
    port = machine.root / f"sys/class/infiniband/{rail}/ports/1"
    machine.write(port / "gids", **dict.fromkeys("45", "2001:0db8:0000:0000:0000:0000:0000:0009"))
    machine.write(port / "gid_attrs/types", **{"4": "IB/RoCE v1", "5": "RoCE v2"})


@pytest.mark.parametrize("n_hosts", [2, 3])
@pytest.mark.parametrize("transport", ["nccl", "rdma"])
def test_an_ipv6_address_on_one_host_of_a_link_local_fabric_is_no_fault(build, transport, n_hosts):
    machines = build(roce_node, HOSTS[:n_hosts], address=lambda rail: None)
    add_ipv6(machines[1])
    assert causes(in_a_job(machines, transport).notices) == causes(on_a_node(machines[1]).notices) == []


@pytest.mark.parametrize(
    ("transport", "family", "fails"), [("nccl", "", False), ("nccl", "AF_INET6", True), ("rdma", "", True)]
)
def test_a_rail_that_lost_its_ipv6_address_fails_where_the_job_would_use_it(build, transport, family, fails):
    machines = build(roce_node, HOSTS, address=lambda rail: None)
    for machine, rail in itertools.product(machines, RAILS):
        machine.site["NCCL_IB_ADDR_FAMILY"] = family
        if (machine.host, rail) != ("gpu2", "mlx5_1"):
            add_ipv6(machine, rail)
    assert causes(in_a_job(machines, transport).notices) == [("fail", "gpu2/mlx5_1", "gid")] * fails


def test_a_fabric_of_link_local_gids_is_only_a_suspect(build):
    notices = in_a_job(build(roce_node, address=lambda rail: None)).notices
    assert (causes(notices), [cause for cause, _ in clues(notices)]) == ([], ["gid"])


def test_arp_that_the_routes_filter_is_only_a_suspect(build):
    machines = build(roce_node, address=one_subnet)
    for machine in machines:
        machine.write("proc/sys/net/ipv4/conf/all", arp_filter=1)
    notices = in_a_job(machines).notices
    assert (causes(notices), [cause for cause, _ in clues(notices)]) == ([], ["arp"])


def test_settings_that_slow_the_sites_jobs_are_noted(build):
    (machine,) = build(shapes.bonds, ["gpu1"])
    machine.site |= {"NCCL_IB_QPS_PER_CONNECTION": "1", "NCCL_IB_PCI_RELAXED_ORDERING": "0"}
    notices = check_node(machine.inventory(), None, None).notices
    assert [(n.level, n.action) for n in notices if n.cause == "software"] == [
        ("note", "Set `NCCL_IB_PCI_RELAXED_ORDERING=2`."),
        ("note", "Set `NCCL_IB_QPS_PER_CONNECTION=8`."),
    ]


@pytest.mark.parametrize(
    ("name", "share", "cause"),
    [("acs", 0.5, "acs"), ("mtu", 0.78, "mtu"), ("gpu errors", 0.5, None), ("gpu pending", 0.5, None)],
)
def test_a_slow_endpoint_takes_the_cause_of_a_setting_that_can_slow_it(build, name, share, cause):
    machines = build(roce_node, "abcd")
    FAULTS[name][0](machines[1])
    (slow,) = (f for f in Job(machines).run("diagnose", {"b/mlx5_1": share}).findings if f.severity == "fail")
    assert (slow.target, slow.cause, "replace" in slow.action) == ("b/mlx5_1", cause, False)


@pytest.mark.parametrize(
    ("odd", "usual", "rails", "share"),
    [(1500, 9000, 1, 0.5), (1500, 9000, 1, 0), (1500, 9000, 4, 0.5), (9000, 1500, 1, 0.78)],
    ids=["too slow", "dead", "a whole host", "larger"],
)
def test_an_mtu_that_cannot_account_for_the_loss_is_only_evidence(build, odd, usual, rails, share):
    machines = build(roce_node, "abcd")
    for machine, rail in itertools.product(machines, range(4)):
        mtu = odd if machine.host == "b" and rail < rails else usual
        machine.write(f"sys/class/net/rail{rail}", mtu=mtu)
    findings = Job(machines).run("diagnose", {f"b/{rail}": share for rail in RAILS[:rails]}).findings
    (slow,) = (finding for finding in findings if finding.severity == "fail")
    assert (slow.cause, "mtu" in slow.action) == (None, False) and "MTU" in " ".join(slow.evidence)


def test_a_small_mtu_on_all_of_roce_does_not_explain_a_cluster_at_half_its_rate(build):
    machines = build(roce_node, "abcd")
    for machine, rail in itertools.product(machines, range(4)):
        machine.write(f"sys/class/net/rail{rail}", mtu=1500)
    slow = {f"{host}/{rail}": 0.5 for host in "abcd" for rail in RAILS}
    assert [(f.kind, f.cause) for f in Job(machines).run("diagnose", slow).findings] == [("cluster", None)]


def test_small_packets_can_cost_sockets_far_more_than_they_cost_rdma(build):
    machines = build(roce_node)
    FAULTS["mtu"][0](machines[1])
    least = [n.ratio for way in ("nccl", "tcp") for n in in_a_job(machines, way).notices if n.cause == "mtu"]
    assert least == pytest.approx([0.755, 1 / 6], abs=0.001)


def test_a_suspect_setting_explains_only_the_endpoints_that_it_sets_apart(build):
    machines, slow = build(shapes.grace_dual_port, "abcd"), {"b/mlx5_2": 0.5, "b/mlx5_3": 0.5}
    found = []
    for translating in (machines[1:2], machines):
        for machine in translating:
            machine.translate(machine.gpu_folder(1))
        found.append({finding.cause for finding in Job(machines).run("diagnose", slow).findings})
    assert found == [{"iommu"}, {None}]


def in_racks(machines, cliques):
    for machine, (cluster, clique) in zip(machines, cliques, strict=True):
        machine.write("dev/nvidia-caps-imex-channels", channel0="")
        for gpu in machine.gpus:
            gpu.answers["GpuFabricInfo"] = fabric(cluster=cluster, clique=clique)
    return machines


@pytest.mark.parametrize(
    ("cliques", "odd"),
    [
        ([(1, 5), (1, 5), (1, 5), (1, 6)], ["d"]),
        ([(1, 5), (1, 5), (1, 6), (1, 6)], []),
        ([(1, 5), (1, 5), (1, 5), (2, 5)], []),
    ],
    ids=["a tray alone", "two partitions", "another rack"],
)
def test_a_tray_outside_its_racks_clique_is_named(build, cliques, odd):
    notices = in_a_job(in_racks(build(roce_node, "abcd"), cliques)).notices
    assert causes(notices) == [("warn", host, "nvlink") for host in odd]


def test_a_tray_without_an_imex_channel_is_named_and_the_service_is_unread(build):
    machines = in_racks(build(roce_node), [(1, 5)] * 2)
    assert in_a_job(machines).rows["IMEX"] == "unknown"
    (machines[1].root / "dev/nvidia-caps-imex-channels/channel0").unlink()
    assert causes(in_a_job(machines).notices) == [("warn", "gpu2", "nvlink")]


def test_hosts_that_share_no_clique_need_no_imex_channel(build):
    machines = in_racks(build(roce_node), [(1, 5), (2, 5)])
    (machines[1].root / "dev/nvidia-caps-imex-channels/channel0").unlink()
    assert causes(in_a_job(machines).notices) == []


@pytest.mark.parametrize(("c2c_links", "found"), [(0, ["fail"]), (10, [])])
def test_the_idle_pcie_link_of_a_working_grace_gpu_is_no_fault(build, monkeypatch, c2c_links, found):
    (machine,) = build(roce_node, ["gpu1"])
    count = SimpleNamespace(nvmlReturn=0, value=SimpleNamespace(uiVal=c2c_links))
    answer(FieldValues=lambda fields: [count] * (fields[0][0] == pynvml.NVML_FI_DEV_C2C_LINK_COUNT))(machine)
    machine.write(machine.gpu_folder(1), current_link_speed="2.5 GT/s PCIe")
    monkeypatch.setenv("TOPODIAG_SYSFS_ROOT", str(machine.root))
    binding = Binding(0, "gpu1", 0, "gpu1/mlx5_1", gbytes_per_s=50)
    link = LoadedGpuLink(binding, machine.inventory().gpus.visible[1])
    for _ in range(10):
        link.read()
    assert [notice.level for notice in link.notices()] == found
    answer(UtilizationRates=SimpleNamespace(gpu=100))(machine)
    assert [level for level, *_ in causes(on_a_node(machine).notices)] == found


def on_grace(machine, lanes):
    """Join the GPUs to the CPU by NVLink, and put them to work with so many of their 16 lanes."""
    count = SimpleNamespace(nvmlReturn=0, value=SimpleNamespace(uiVal=10))
    for number, gpu in enumerate(machine.gpus):
        gpu.answers["FieldValues"] = lambda ids: [count] * (ids[0][0] == pynvml.NVML_FI_DEV_C2C_LINK_COUNT)
        gpu.answers |= {"UtilizationRates": SimpleNamespace(gpu=100), "PerformanceState": 0}
        machine.write(machine.gpu_folder(number), current_link_width=lanes[number])


@pytest.mark.parametrize(
    ("shape", "lanes", "found"),
    [
        (shapes.grace_dual_port, [1] * 4, []),
        (shapes.grace_dual_port, [16, 4, 16, 16], ["warn"]),
        (shapes.gb200, [16, 4, 16, 16], ["fail"]),
    ],
    ids=["one lane by design", "unlike its peers", "crossed by Data Direct"],
)
def test_a_grace_gpus_lanes_fail_only_where_its_nics_bytes_cross_them(build, shape, lanes, found):
    machines = build(shape)
    for machine in machines:
        on_grace(machine, lanes if machine is machines[1] else [max(lanes)] * 4)
    assert [level for level, *_ in Job(machines).faults] == found
    alone = check_node(machines[1].inventory(), None, None).notices
    assert [n.level for n in alone if n.cause == "pcie"] == ["warn"] * len(found)


def test_a_host_with_three_wrong_settings_has_all_three_named(build, cli, monkeypatch, tmp_path):
    (machine,) = build(roce_node, ["k1"], address=lambda rail: None if rail == 2 else one_subnet(rail))
    machine.write("sys/class/net/rail1", mtu=1500)
    for gpu in machine.gpus:
        (machine.root / "sys/bus/pci/devices" / gpu.bus_id).unlink()
    monkeypatch.setattr("topodiag.probe.gpus.library", machine.library)
    machine.gpus.clear()
    monkeypatch.setenv("TOPODIAG_SYSFS_ROOT", str(machine.root))
    topology = tmp_path / "host.yaml"
    topology.write_text("nodes: k[1-4]\nrails: mlx5_[0-3]\nspeed: 400G\n")
    status, out, _ = cli("preflight", "--node", "--gpus", 0, "--topology", topology)
    assert (status, out.splitlines()[0]) == (1, "FAIL: mlx5_2 has no IPv4 GID, unlike its peers.")
    assert "mlx5_1 has MTU 1500, where its peers have 9000" in out
    assert "rail[0-1,3] share a subnet with arp_ignore 0" in out
