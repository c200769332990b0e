"""Each machine of docs/transports.md, healthy and faulty, with no topology file unless a test says so."""

import shutil

import pytest

from tests.probe.machines import DGX_RAILS, eight_nic_node, topology_of
from tests.probe.real_machines import shapes
from tests.probe.real_machines.job import Job
from tests.probe.real_machines.shapes import GB200_NICS

HOSTS = ("gpu1", "gpu2", "gpu3", "gpu4")


def numbered(pattern, count, first=0):
    return [pattern.format(i) for i in range(first, first + count)]


def in_twos(pattern, count):
    return [f"{pattern.format(2 * i)},{pattern.format(2 * i + 1)}" for i in range(count)]


MACHINES = {
    # The NICs of each GPU, and an endpoint's line rate.
    eight_nic_node: (list(DGX_RAILS), 50),
    shapes.ndv5: ([f"mlx5_ib{i ^ 1}" for i in range(8)], 50),
    shapes.p5: ([",".join(f"rdmap{16 * i + 24 + j}s0" for j in range(4)) for i in range(8)], 50),
    shapes.gb200: (list(GB200_NICS), 100),
    shapes.multi_plane: (list(GB200_NICS), 100),
    shapes.grace_dual_port: (in_twos("mlx5_{}", 4), 25),
    shapes.p6: (numbered("efa{}", 8), 50),
    shapes.p5en: (in_twos("efa{}", 8), 50),
    shapes.bonds: ([f"mlx5_bond_{i // 2}" for i in range(8)], 50),
    shapes.two_nics_four_gpus: (["mlx5_0", "mlx5_0", "mlx5_1", "mlx5_1"], 25),
    shapes.two_planes: (in_twos("mlx5_{}", 4), 25),
    shapes.sriov: ([f"mlx5_{9 + 4 * i}" for i in range(8)], 50),
    shapes.a3_mega: (numbered("eth{}", 8, 1), 25),
    shapes.slingshot: (numbered("hsn{}", 4), 25),
    shapes.a3_ultra: (numbered("mlx5_{}", 8), 50),
    shapes.hpcx: (list(DGX_RAILS), 50),
}


def findings(result):
    return [(finding.severity, finding.kind, finding.target) for finding in result.findings]


def odd_or_even(nic):
    return int(nic[-1]) % 2


@pytest.mark.parametrize("shape", MACHINES, ids=lambda shape: shape.__name__)
def test_a_healthy_cluster_passes_on_every_port_and_a_slow_one_is_named(build, shape):
    (nics, line_rate), job = MACHINES[shape], Job(build(shape, HOSTS))
    assert (job.nics_by_gpu(), job.faults) == (nics, [])
    assert {cable.gbytes_per_s for cable in job.placement.topology.cables} == {line_rate}
    plane_of = odd_or_even if shape is shapes.two_planes else lambda nic: 0
    result = job.run("bisection", plane_of=plane_of)
    assert (result.verdict, findings(result)) == ("pass", [])
    ports = ",".join(nics).split(",")
    assert {port for port in job.carried if port.startswith("gpu1/")} == {f"gpu1/{port}" for port in ports}

    (label,) = {b.label for b in job.placement.bindings if b.host == "gpu1" and ports[-1] in b.nics}
    result = job.run("diagnose", {f"gpu1/{ports[-1]}": 0.5}, plane_of)
    assert (result.verdict, [target for _, _, target in findings(result)]) == ("fail", [label])


@pytest.mark.parametrize("shape", [shapes.p6, shapes.bonds, shapes.a3_mega, shapes.a3_ultra])
def test_a_cluster_that_is_slow_everywhere_is_held_to_the_line_rate(build, shape):
    job = Job(build(shape, HOSTS))
    slow = {f"{binding.host}/{nic}": 0.5 for binding in job.placement.bindings for nic in binding.nics}
    assert findings(job.run("bisection", slow)) == [("fail", "cluster", "cluster")]


@pytest.mark.parametrize(
    ("shape", "nic"),
    [
        (shapes.gb200, "ibp3s0"),
        (shapes.grace_dual_port, "mlx5_2"),
        (shapes.two_planes, "mlx5_2"),
        (shapes.p6, "efa2"),
    ],
)
def test_a_port_that_is_down_is_named_and_no_other_moves(build, shape, nic):
    machines = build(shape)
    machines[0].take_down(nic)
    job = Job(machines)
    assert job.faults == [("fail", "missing", f"gpu1/{nic}")]
    seats = {
        host: {(b.nics, b.gpu_bus_id, b.plane) for b in job.placement.bindings if b.host == host}
        for host in HOSTS[:2]
    }
    assert seats["gpu1"] == {seat for seat in seats["gpu2"] if seat[0] != (nic,)}


def test_a_gb200_rail_that_is_down_everywhere_is_not_passed_over(build):
    machines = build(shapes.gb200, HOSTS[:3])
    for machine in machines:
        machine.take_down("ibp3s0")
    assert Job(machines).faults == [("fail", "rail", "ibp3s0")]


def test_a_card_that_fell_off_the_bus_leaves_the_other_ports_in_their_planes(build):
    machines = build(shapes.grace_dual_port)
    for name in ("mlx5_0", "mlx5_1"):
        shutil.rmtree(machines[0].root / "sys/class/infiniband" / name)
    job = Job(machines)
    assert job.faults == [("fail", "missing", "gpu1/mlx5_0"), ("fail", "missing", "gpu1/mlx5_1")]
    assert all(binding.plane == odd_or_even(binding.label) for binding in job.placement.bindings)


def test_a_storage_nic_does_not_stand_in_for_a_rail_that_fell_off_the_bus(build):
    machines = build()
    shutil.rmtree(machines[0].root / "sys/class/infiniband/mlx5_4")
    assert Job(machines).faults == [("fail", "missing", "gpu1/mlx5_4")]


@pytest.mark.parametrize("rails", [numbered("mlx5_{}", 8), "01234567"])
def test_a_topology_with_an_endpoint_for_each_port_has_them_all_measured(build, rails):
    job = Job(build(shapes.two_planes, HOSTS), topology_of(HOSTS, rails, 25))
    assert (job.run("bisection", plane_of=odd_or_even).verdict, len(job.carried)) == ("pass", 32)


def test_a_second_port_at_half_rate_is_never_passed_over_in_silence(build):
    machines = build(shapes.two_planes)
    machines[0].set_port("mlx5_3", rate=shapes.EDR)
    assert Job(machines).faults == [("fail", "degraded", "gpu1/mlx5_3")]
    machines[1].set_port("mlx5_3", rate=shapes.EDR)
    assert Job(machines).faults == [("incomplete", "slower-port", "")]
    for machine in machines:
        machine.site = {"NCCL_IB_HCA": "^mlx5_3"}
    assert Job(machines).faults == []


def test_a_gpus_first_binding_knows_its_other_port(build):
    first = Job(build(shapes.grace_dual_port)).placement.bindings[0]
    assert [port.label for port in (first, *first.other_planes)] == ["gpu1/mlx5_0", "gpu1/mlx5_1"]


def test_two_ports_that_a_topology_makes_one_endpoint_are_fused_so_that_planes_match(build):
    job = Job(build(shapes.two_planes), topology_of(HOSTS[:2], "0123"))
    settings = job.environment(job.placement.bindings[0])
    assert (job.faults, job.nics_by_gpu()) == ([], in_twos("mlx5_{}", 4))
    assert (settings["NCCL_IB_HCA"], settings["NCCL_NET_MERGE_LEVEL"]) == ("=mlx5_0,mlx5_1", "PHB")


@pytest.mark.parametrize("shape", [shapes.p6, shapes.a3_mega, shapes.slingshot])
def test_without_its_plugin_no_other_network_passes_for_the_fabric(build, shape):
    machines = build(shape)
    for machine in machines:
        machine.plugin = None
    job = Job(machines)
    assert (job.run("bisection").verdict, job.carried) == ("incomplete", set())
    assert (
        job.kinds & {("incomplete", "unlisted"), ("incomplete", "socket-fallback")} and "plugin" in job.text
    )


def test_a_plugins_nic_that_is_down_is_named(build):
    machines = build(shapes.a3_mega)
    machines[1].write("sys/class/net/eth3", operstate="down")
    assert Job(machines).faults == [("fail", "missing", "gpu2/eth3")]


def test_a_bond_that_lost_a_member_is_degraded_even_if_all_have(build):
    machines = build(shapes.bonds)
    machines[0].write("sys/class/net/reth3", operstate="down")
    job = Job(machines)
    assert (job.faults, "reth3 is down" in job.text) == ([("fail", "degraded", "gpu1/mlx5_bond_1")], True)
    for machine in machines:
        for member in numbered("reth{}", 8)[1::2]:
            machine.write(f"sys/class/net/{member}", operstate="down")
    assert Job(machines).faults == [("fail", "cluster", "cluster")]


def test_bonds_get_enough_queue_pairs_to_load_both_members(build):
    job = Job(build(shapes.bonds))
    assert job.environment(job.placement.bindings[0])["NCCL_IB_QPS_PER_CONNECTION"] == "8"


@pytest.mark.parametrize(
    ("shape", "names"),
    [(shapes.bonds, "=mlx5_0"), (eight_nic_node, "^mlx5_4"), (eight_nic_node, "=mlx5_1,mlx5_7")],
)
def test_a_sites_list_that_leaves_out_a_gpus_own_nic_is_incomplete(build, shape, names):
    machines = build(shape)
    for machine in machines:
        machine.site = {"NCCL_IB_HCA": names}
    assert ("incomplete", "excluded", "") in Job(machines).faults


def test_a_sites_list_that_leaves_out_storage_is_no_concern(build):
    machines = build()
    for machine in machines:
        machine.site = {"NCCL_IB_HCA": "=" + ",".join(DGX_RAILS)}
    assert Job(machines).faults == []


def test_with_fewer_nics_than_gpus_each_nic_has_its_nearest_gpu_first_and_nobody_is_told_to_load_a_module(
    build,
):
    job = Job(build(shapes.two_nics_four_gpus))
    first = [(b.gpu_uuid, b.gpudirect) for b in job.placement.bindings if b.host == "gpu1" and not b.turn]
    assert first == [("GPU-1-gpu1", True), ("GPU-2-gpu1", True)]
    assert ("note", "far-gpu") in job.kinds and "peermem" not in job.text


def test_two_nics_near_one_gpu_both_get_that_gpu(build):
    machines = build(shapes.two_nics_four_gpus)
    for machine in machines:
        port = machine.bridge(machine.card("mlx5_0").parents[1], 0x26, 1)
        machine.rdma("mlx5_2", machine.connectx(port, 0x27, 1), shapes.HDR)
    job = Job(machines)
    assert (job.nics_by_gpu()[1], job.faults) == ("mlx5_2,mlx5_0", [])


def test_pods_with_different_virtual_functions_have_the_same_rails(build):
    job = Job(build(shapes.sriov))
    assert job.placement.topology.rails == tuple(numbered("mlx5_{}", 8))
    assert (job.nics_by_gpu("gpu1")[0], job.nics_by_gpu("gpu2")[0]) == ("mlx5_9", "mlx5_10")


def test_a_setting_that_the_plugin_refuses_is_quoted(build):
    machines = build(shapes.a3_ultra)
    machines[0].site["NCCL_CROSS_NIC"] = "1"
    said = [notice.message for notice in Job(machines).notices if notice.kind == "unknown"]
    assert "gpu1 (NCCL/NET (shim) mismatch enforced: NCCL_CROSS_NIC=1" in str(said)


@pytest.mark.parametrize("site", [{}, {"NCCL_NET_PLUGIN_REF_COUNT": "0"}])
def test_a_plugin_stays_loaded_from_one_communicator_to_the_next(build, site):
    machines = build(shapes.p6)
    machines[0].site = site
    job = Job(machines)
    assert job.environment(job.placement.bindings[0])["NCCL_NET_PLUGIN_REF_COUNT"] == "1"


@pytest.mark.parametrize("shape", [shapes.hpcx, shapes.a3_ultra])
def test_missing_gpudirect_is_reported_under_any_plugin(build, shape):
    machines = build(shape)
    shutil.rmtree(machines[1].root / "sys/module/nvidia_peermem")
    job = Job(machines)
    assert (job.faults, job.nics_by_gpu("gpu2")) == ([("warn", "node", "gpu2")], MACHINES[shape][0])
    shutil.rmtree(machines[0].root / "sys/module/nvidia_peermem")
    assert Job(machines).faults == [("warn", "cluster", "cluster")]


def test_a_graph_file_in_nccls_own_settings_stops_no_pair(build):
    job = Job(build(shapes.ncv4, HOSTS))
    assert (job.run("bisection").verdict, ("note", "tcp-sockets") in job.kinds) == ("pass", True)
    assert [target for _, _, target in findings(job.run("diagnose", {"gpu2/eno1": 0.5}))] == ["gpu2/eno1"]


@pytest.mark.parametrize(
    ("limit", "levels"), [("unlimited", []), (2**36, []), (2**29, ["note"]), (2**23, ["incomplete"])]
)
def test_a_low_limit_on_locked_memory_is_named_with_its_host(build, limit, levels):
    machines = build()
    machines[1].limit_memlock(limit)
    found = [notice for notice in Job(machines).notices if notice.kind == "memlock"]
    assert [notice.level for notice in found] == levels
    assert all("on gpu2 " in notice.message and "ulimit -l" in notice.message for notice in found)


@pytest.mark.parametrize(("user_ids", "faults"), [("0 0 4294967295", 0), ("0 1000 1", 1)])
def test_ipc_lock_lifts_the_limit_except_in_a_rootless_container(build, user_ids, faults):
    machines = build()
    machines[1].limit_memlock(2**16)
    machines[1].write("proc/self", status="CapEff:\t00000000a80465fb", uid_map=user_ids)
    assert Job(machines).faults == [("incomplete", "memlock", "")] * faults


@pytest.mark.parametrize(
    "shape", [s for s in MACHINES if s not in (shapes.gb200, shapes.multi_plane)], ids=lambda s: s.__name__
)
def test_without_nccls_view_sysfs_still_finds_the_fabric(build, shape):
    job = Job(build(shape), ask=False)
    assert sorted(",".join(job.nics_by_gpu()).split(",")) == sorted(",".join(MACHINES[shape][0]).split(","))
    assert job.faults == []


def test_roce_cards_are_measured_over_sockets_where_the_site_has_turned_rdma_off(build):
    machines = build(shapes.bonds)
    for machine in machines:
        machine.site = {"NCCL_IB_DISABLE": "1"}
    job = Job(machines)
    assert ({b.nics[0] for b in job.placement.bindings}, job.faults) == (set(numbered("bond{}", 4)), [])
    assert ("note", "tcp-sockets") in job.kinds


def test_the_table_says_why_each_nic_was_taken_or_left(build):
    rows = [tuple(choice) for choice in Job(build(shapes.gb200)).choices]
    assert rows[0] == ("gpu[1-2]", "0008:06:00.0", "ibP2p3s0", "800G", "NCCL: PIX, Data Direct")
    assert [row[2:] for row in rows[4:]] == [
        ("bluefield0", "200G", "not measured: on another network than the rails"),
        ("bluefield1", "200G", "not measured: on another network than the rails"),
        ("eno1", "10G", "not measured: management"),
    ]


@pytest.mark.parametrize("command", ["bisection", "diagnose"])
@pytest.mark.parametrize(("cpus", "verdict"), [(8, "incomplete"), (64, "fail")])
def test_a_slow_cluster_fails_only_if_the_job_had_enough_cpus(build, command, cpus, verdict):
    machines = build(hosts=HOSTS)
    for machine in machines:
        machine.cpus = range(cpus)
    result = Job(machines).run(command, slow={f"{host}/{nic}": 0.5 for host in HOSTS for nic in DGX_RAILS})
    advised = any("salloc --exclusive" in reason for reason in result.incomplete)
    assert (result.verdict, advised) == (verdict, verdict == "incomplete")
