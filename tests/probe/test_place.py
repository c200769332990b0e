"""Which ranks are active, and the GPU and NIC of each."""

import shutil

import pytest

from tests.probe.machines import (
    DGX_RAILS,
    HDR,
    FakeGpu,
    efa_node,
    four_nic_node,
    launch,
    namespace_node,
    topology_of,
)
from topodiag.errors import InputError
from topodiag.importers.topology import load_topology
from topodiag.probe.place import describe_placement, place

HOSTS = ("gpu1", "gpu2")
LAB = ("node0", "node1")


def nics_by_gpu(placement, host="gpu1"):
    """Return the number of each active GPU of a host, with its NICs."""
    return {int(s.gpu_uuid.split("-")[1]): ",".join(s.nics) for s in placement.bindings if s.host == host}


def faults(placement):
    return [(n.level, n.kind, n.target) for n in placement.notices if n.level != "note"]


def without(mapping, key):
    return {k: value for k, value in mapping.items() if k != key}


@pytest.mark.parametrize(
    "rails", [None, DGX_RAILS, DGX_RAILS[::-1], "01234567", [f"ib{i}" for i in range(8)]]
)
def test_each_gpu_takes_its_own_nic_and_storage_is_left_out(build, rails):
    placement = place(launch(build(), 8), rails and topology_of(HOSTS, rails), "auto", False)
    assert placement.transport == "nccl"
    assert nics_by_gpu(placement) == nics_by_gpu(placement, "gpu2") == dict(enumerate(DGX_RAILS))
    assert {(s.nic_kind, s.gbytes_per_s, s.turn, s.shares_gpu) for s in placement.bindings} == {
        ("rdma", 50, 0, False)
    }
    assert [binding.endpoint for binding in placement.bindings] == list(range(16))
    assert faults(placement) == []


def test_with_no_topology_nodes_are_in_natural_order_however_ranks_were_dealt(build):
    views = [machine.inventory() for machine in build(hosts=["gpu10", "gpu9"])]
    placement = place([views[rank % 2]._replace(rank=rank) for rank in range(4)], None, "auto", False)
    assert [(s.label, s.rank) for s in placement.bindings] == [
        ("gpu9/mlx5_0", 1),
        ("gpu9/mlx5_3", 3),
        ("gpu10/mlx5_0", 0),
        ("gpu10/mlx5_3", 2),
    ]
    assert {cable.gbytes_per_s for cable in placement.topology.cables} == {50}


def test_a_rank_for_each_core_leaves_the_surplus_out(build):
    placement = place(launch(build(), 112), None, "auto", False)
    assert [binding.rank for binding in placement.bindings] == [*range(8), *range(112, 120)]
    assert placement.notices[-1].kind == "surplus" and "208 of 224" in placement.notices[-1].message


def test_under_slurms_binding_each_rank_keeps_the_gpu_that_it_sees(build):
    inventories = []
    for machine in build(four_nic_node, nics_per_switch=2):
        for gpu in [machine.gpus[i] for i in (7, 1, 4)]:
            machine.gpus = [gpu]
            inventories.append(machine.inventory(len(inventories), CUDA_VISIBLE_DEVICES="0"))
    placement = place(inventories, None, "auto", False)
    assert nics_by_gpu(placement) == {1: "mlx5_1", 4: "mlx5_4", 7: "mlx5_7"}
    assert [binding.rank for binding in placement.bindings] == [1, 2, 0, 4, 5, 3]


def test_a_rank_that_sees_one_gpu_gets_it_before_a_rank_that_sees_both(build):
    (machine,) = build(hosts=["gpu1"])
    inventories = [machine.inventory(i, CUDA_VISIBLE_DEVICES=gpus) for i, gpus in enumerate(("0,1", "0"))]
    assert [binding.rank for binding in place(inventories, None, "auto", False).bindings] == [1, 0]


@pytest.mark.parametrize("rails", [None, "0123", [f"mlx5_{i}" for i in range(4)]])
def test_gpus_that_share_a_nic_take_turns_at_one_endpoint(build, rails):
    placement = place(launch(build(four_nic_node), 8), rails and topology_of(HOSTS, rails, 25), "auto", False)
    assert nics_by_gpu(placement) == {gpu: f"mlx5_{gpu // 2}" for gpu in range(8)}
    assert [(s.endpoint, s.turn) for s in placement.bindings] == [(e, t) for e in range(8) for t in (0, 1)]


def test_fewer_ranks_than_gpus_cover_the_nics_first(build):
    placement = place(launch(build(four_nic_node), 4), None, "auto", False)
    assert nics_by_gpu(placement) == {0: "mlx5_0", 2: "mlx5_1", 4: "mlx5_2", 6: "mlx5_3"}


def test_on_one_host_with_no_topology_every_gpu_is_an_endpoint(build):
    placement = place(launch(build(four_nic_node, ["gpu1"]), 8), None, "auto", False)
    assert [(s.label, s.gpu_uuid) for s in placement.bindings] == [
        (f"gpu1/{i}", f"GPU-{i}-gpu1") for i in range(8)
    ]


@pytest.mark.parametrize("rails", [None, "01234567"])
def test_an_efa_gpu_owns_the_four_devices_behind_its_switch(build, rails):
    placement = place(launch(build(efa_node), 8), rails and topology_of(HOSTS, rails), "auto", False)
    assert nics_by_gpu(placement) == {
        i: ",".join(f"rdmap{16 * i + 24 + j}s0" for j in range(4)) for i in range(8)
    }
    assert {binding.nic_kind for binding in placement.bindings} == {"efa"}


def test_a_slower_storage_nic_behind_a_gpus_switch_is_left_out(build):
    machines = build()
    for machine in machines:
        port = machine.bridge(machine.card("mlx5_0").parents[1], 0x15)
        machine.rdma("mlx5_00", machine.connectx(port, 0x16), HDR)
    assert nics_by_gpu(place(launch(machines, 8), None, "auto", False)) == dict(enumerate(DGX_RAILS))


def test_the_file_may_choose_gpus_and_name_nics(build):
    rails = [
        {"rail": "a", "nics": ("mlx5_0",), "gpus": ("7",)},
        {"rail": "b", "nics": ("mlx5_3", "mlx5_4"), "gpus": ("00000000:1A:00.0",)},
    ]
    placement = place(launch(build(), 8), topology_of(HOSTS, rails), "nccl", False)
    assert nics_by_gpu(placement) == {7: "mlx5_0", 0: "mlx5_3,mlx5_4"}
    with pytest.raises(InputError, match="gives gpu1/mlx5_0 GPU 9, which gpu1 lacks"):
        place(launch(build(), 9), topology_of(HOSTS, [{"rail": "mlx5_0", "gpus": ("9",)}]), "nccl", False)


def test_names_from_a_fabric_dump_are_found_by_description_or_guid(build):
    machines = build()
    for machine in machines:
        machine.write("sys/class/infiniband/mlx5_4", node_desc=f"{machine.host} HCA-5")
        machine.write("sys/class/infiniband/mlx5_9", node_guid="0c42:a103:0012:abcd")
    topology = topology_of(HOSTS, ["HCA-5", {"rail": "x", "guid": "0x0C42A1030012ABCD"}])
    assert nics_by_gpu(place(launch(machines, 2), topology, "nccl", False)) == {2: "mlx5_4", 5: "mlx5_9"}


@pytest.mark.parametrize("rails", [None, DGX_RAILS, "01234567"])
def test_a_port_that_is_down_is_named_and_its_gpu_does_not_move(build, rails):
    machines = build()
    machines[0].take_down("mlx5_4")
    placement = place(launch(machines, 8), rails and topology_of(HOSTS, rails), "auto", False)
    assert faults(placement) == [("fail", "missing", "gpu1/2" if rails == "01234567" else "gpu1/mlx5_4")]
    assert nics_by_gpu(placement) == without(dict(enumerate(DGX_RAILS)), 2)
    assert len(placement.topology.endpoints) == 16


def test_a_rail_that_is_down_everywhere_is_one_finding(build):
    machines = build(four_nic_node, ["gpu1", "gpu2", "gpu3"], nics_per_switch=2)
    for machine in machines:
        machine.take_down("mlx5_1")
    placement = place(launch(machines, 8), None, "auto", False)
    assert faults(placement) == [("fail", "rail", "mlx5_1")]
    assert nics_by_gpu(placement) == {gpu: f"mlx5_{gpu}" for gpu in range(8) if gpu != 1}


def test_a_node_whose_ports_are_all_down_is_one_finding(build):
    machines = build()
    for name in DGX_RAILS:
        machines[1].take_down(name)
    placement = place(launch(machines, 8), None, "auto", False)
    assert (faults(placement), nics_by_gpu(placement, "gpu2")) == ([("fail", "node", "gpu2")], {})


def test_the_uncabled_second_port_of_each_card_is_no_fault(build):
    machines = build(four_nic_node)
    for machine in machines:
        for i in range(4):
            machine.rdma(
                f"spare{i}", machine.connectx(machine.card(f"mlx5_{i}").parent, 16 * i + 24, i // 2, 1)
            )
            machine.take_down(f"spare{i}")
    placement = place(launch(machines, 8), None, "auto", False)
    assert (faults(placement), nics_by_gpu(placement)) == ([], {gpu: f"mlx5_{gpu // 2}" for gpu in range(8)})


@pytest.mark.parametrize("rails", [None, [f"mlx5_{i}" for i in range(4)]])
def test_a_nic_that_fell_off_the_bus_takes_its_gpus_with_it(build, rails):
    machines = build(four_nic_node)
    shutil.rmtree(machines[0].root / "sys/class/infiniband/mlx5_1")
    placement = place(launch(machines, 8), rails and topology_of(HOSTS, rails, 25), "auto", False)
    assert faults(placement) == [("fail", "missing", "gpu1/mlx5_1")]
    assert nics_by_gpu(placement) == {gpu: f"mlx5_{gpu // 2}" for gpu in (0, 1, 4, 5, 6, 7)}


def test_rdma_devices_that_a_container_was_not_given_are_not_measured(build):
    machines = build()
    machines[0].write(machines[0].card("mlx5_0") / "infiniband_verbs/uverbs0")
    assert faults(place(launch(machines, 8), topology_of(HOSTS), "nccl", False)) == [
        ("incomplete", "no-access", "gpu1/mlx5_0")
    ]
    machines[0].write("dev/infiniband", uverbs0="")
    assert faults(place(launch(machines, 8), topology_of(HOSTS), "nccl", False)) == []


def test_short_and_qualified_names_match_on_part_of_a_cluster(build):
    topology = topology_of(["gpu0", "gpu1", "gpu2.site.example"])
    placement = place(launch(build(hosts=["gpu1.site.example", "gpu2"]), 1), topology, "nccl", False)
    assert [binding.label for binding in placement.bindings] == ["gpu1/mlx5_0", "gpu2.site.example/mlx5_0"]
    assert (placement.topology, placement.notices) == (topology, ())


def test_hosts_that_the_file_lacks_are_an_error_that_names_them(build):
    with pytest.raises(InputError, match=r"the topology pod lacks node\[0-1\]"):
        place(launch(build(namespace_node, LAB), 1), topology_of(HOSTS), "auto", False)


def test_unusable_gpus_are_an_error_that_names_the_hosts(build):
    machines = build(four_nic_node, ["gpu1", "gpu2", "gpu3"])
    machines[1].nvml_error = machines[2].nvml_error = "Driver/library version mismatch"
    with pytest.raises(InputError, match=r"on gpu\[2-3\], NVML does not start \(Driver/library"):
        place(launch(machines, 1), None, "auto", False)
    assert len(place(launch(machines, 1), None, "mpi", False).bindings) == 3


def test_gpus_on_some_hosts_only_are_an_error(build):
    with pytest.raises(InputError, match=r"no GPU is available on node\[0-1\], though the other hosts"):
        place(launch(build() + build(namespace_node, LAB), 1), None, "auto", False)


def test_a_gpu_that_fell_off_the_bus_is_an_error(build):
    machines = build()
    (machines[1].root / "sys/bus/pci/devices" / machines[1].gpus.pop().bus_id).unlink()
    with pytest.raises(InputError, match="GPUs are missing on gpu2: hosts like them have 8"):
        place(launch(machines, 8), None, "auto", False)


def test_a_job_that_was_given_no_gpus_says_so(build):
    placement = place(launch(build(), 1, CUDA_VISIBLE_DEVICES=""), None, "auto", False)
    assert placement.transport == "rdma"
    assert "the GPUs of gpu[1-2] were not given to this job" in placement.notices[0].message


def test_without_gpus_the_ith_rank_takes_rail_i_and_the_rest_sit_out(build):
    topology = topology_of(LAB, ["rail1", "rail0"])
    bindings = place(launch(build(namespace_node, LAB), 3), topology, "tcp", False).bindings
    assert [(s.rank, s.interface, s.address) for s in bindings if s.host == "node1"] == [
        (3, "rail1", "10.2.0.2"),
        (4, "rail0", "10.1.0.2"),
    ]


def test_tcp_with_no_topology_avoids_management_and_keeps_every_rank_active(build):
    machines = build(namespace_node, LAB)
    machines[0].interface("docker0", "172.17.0.1")
    placement = place(launch(machines, 3), None, "tcp", False)
    assert [(s.label, s.turn) for s in placement.bindings[:3]] == [
        ("node0/rail0", 0),
        ("node0/rail0", 1),
        ("node0/rail1", 0),
    ]
    assert {cable.gbytes_per_s for cable in placement.topology.cables} == {None}


def test_tcp_uses_the_management_interface_where_there_is_no_other(build):
    bindings = place(launch(build(four_nic_node), 1), None, "tcp", False).bindings
    assert [(s.label, s.gbytes_per_s) for s in bindings] == [("gpu1/eno1", 1.25), ("gpu2/eno1", 1.25)]


def test_tcp_on_an_rdma_rail_binds_to_its_interface_or_says_that_it_cannot(build):
    machines = build()
    machines[1].addresses["ib1"] = None
    placement = place(launch(machines, 2), topology_of(HOSTS), "tcp", False)
    assert [binding.interface for binding in placement.bindings] == ["ib0", "ib1", "ib0"]
    assert faults(placement) == [("incomplete", "no-address", "gpu2/mlx5_3")]


def test_tcp_on_one_host_uses_loopback(build):
    bindings = place(launch(build(namespace_node, ["node0"]), 3), None, "tcp", False).bindings
    assert [(binding.label, binding.address) for binding in bindings] == [
        (f"node0/{i}", "127.0.0.1") for i in range(3)
    ]


def test_a_rail_that_one_host_lacks_is_missing_and_no_rank_takes_its_neighbour(build):
    machines = build(namespace_node, ["node0"]) + build(namespace_node, ["node1"], rails=[1])
    placement = place(launch(machines, 2), topology_of(LAB, ["rail0", "rail1"]), "tcp", False)
    assert [(binding.rank, binding.interface) for binding in placement.bindings] == [
        (0, "rail0"),
        (1, "rail1"),
        (3, "rail1"),
    ]
    assert faults(placement) == [("fail", "missing", "node1/rail0")]


def test_a_rail_that_no_host_has_is_an_error_except_under_mpi(build):
    inventories, topology = launch(build(namespace_node, LAB), 2), topology_of(LAB, ["rail0", "mlx5_0"])
    with pytest.raises(InputError, match=r"rail mlx5_0; use the hosts' own names \(node0 has admin, rail"):
        place(inventories, topology, "tcp", False)
    placement = place(inventories, topology, "auto", False)
    assert (placement.transport, len(placement.bindings), faults(placement)) == ("mpi", 4, [])


@pytest.mark.parametrize("topology", [None, topology_of(LAB, ["rail0", "rail1"]), topology_of(LAB, "01")])
def test_ranks_that_each_see_one_nic_and_share_one_gpu_take_the_nic_that_they_see(build, topology):
    machines = [build(namespace_node, [host], rails=[rail])[0] for host in LAB for rail in (1, 0)]
    for machine in machines:
        machine.gpus = [FakeGpu("0000:01:00.0", "GPU-only")]
    bindings = place(launch(machines, 1), topology, "auto", True).bindings
    assert [(binding.rank, binding.interface) for binding in bindings] == [
        (1, "rail0"),
        (0, "rail1"),
        (3, "rail0"),
        (2, "rail1"),
    ]
    assert {(binding.gpu_uuid, binding.shares_gpu, binding.nic_kind) for binding in bindings} == {
        ("GPU-only", True, "ethernet")
    }


@pytest.mark.parametrize(
    ("topology", "share_gpu", "active"), [(None, False, 1), (None, True, 9), (topology_of(["vm"]), True, 8)]
)
def test_sharing_a_gpu_makes_every_rank_active_up_to_the_rails(build, topology, share_gpu, active):
    (machine,) = build(None, ["vm"])
    machine.gpus = [FakeGpu("0000:01:00.0", "GPU-only")]
    placement = place(launch([machine], 9), topology, "auto", share_gpu)
    assert ([binding.rank for binding in placement.bindings], faults(placement)) == (list(range(active)), [])


def test_a_file_that_names_no_nics_takes_the_rails_of_the_hosts(build, tmp_path):
    (tmp_path / "topology.conf").write_text("SwitchName=s1 Nodes=gpu[1-3]\n")
    topology = load_topology(tmp_path / "topology.conf")
    placement = place(launch(build(), 8), topology, "auto", False)
    assert (placement.topology.rails, nics_by_gpu(placement)) == (DGX_RAILS, dict(enumerate(DGX_RAILS)))
    placement = place(launch(build(efa_node), 8), topology, "auto", False)
    assert [(binding.turn, len(binding.nics)) for binding in placement.bindings] == [(0, 4)] * 16


def test_gpus_whose_own_nics_the_file_leaves_out_are_not_sent_through_distant_ones(build):
    placement = place(launch(build(), 8), topology_of(HOSTS, ["mlx5_0", "mlx5_3"]), "auto", False)
    assert nics_by_gpu(placement) == {0: "mlx5_0", 1: "mlx5_3"}


@pytest.mark.parametrize("rails", [None, "0123"])
def test_a_host_whose_rdma_driver_is_gone_is_not_measured_over_its_management_nic(build, rails):
    machines = build(four_nic_node)
    shutil.rmtree(machines[1].root / "sys/class/infiniband")
    placement = place(launch(machines, 8), rails and topology_of(HOSTS, rails, 25), "auto", False)
    assert (faults(placement), nics_by_gpu(placement, "gpu2")) == ([("fail", "node", "gpu2")], {})


def test_counted_rails_keep_their_numbers_where_one_is_absent(build):
    machines = build(namespace_node, ["node0"]) + build(namespace_node, ["node1"], rails=[1])
    placement = place(launch(machines, 2), topology_of(LAB, "01"), "tcp", False)
    assert (placement.bindings[-1].label, placement.bindings[-1].interface) == ("node1/1", "rail1")
    assert faults(placement) == [("fail", "missing", "node1/0")]


def test_a_lone_host_with_uncabled_ports_still_measures_its_gpus(build):
    (machine,) = build(hosts=["gpu1"])
    for name in (*DGX_RAILS, "mlx5_1", "mlx5_2", "mlx5_7", "mlx5_8"):
        machine.take_down(name)
    placement = place(launch([machine], 8), None, "auto", False)
    assert (len(placement.bindings), faults(placement)) == (8, [("warn", "node", "gpu1")])


def test_storage_nics_do_not_stand_in_for_rails_that_are_down_everywhere(build):
    machines = build()
    for machine in machines:
        for name in DGX_RAILS:
            machine.take_down(name)
    placement = place(launch(machines, 8), None, "auto", False)
    assert (placement.bindings, faults(placement)) == ((), [("fail", "cluster", "cluster")])


def test_workers_do_not_crowd_onto_the_few_near_cpus_that_their_job_has(build):
    machines = build()
    machines[0].cpus = [0, 1, *range(4, 8), *range(9, 19)]
    bindings = place(launch(machines, 8), None, "auto", False).bindings
    assert [binding.cpus for binding in bindings[:8]] == [()] * 4 + [(4, 5, 6, 7, 9)] * 4


def without_rail_addresses(build):
    """Return hosts whose first interfaces are a container's bridge and the BMC's, as NCCL would find them."""
    machines = build()
    for number, machine in enumerate(machines):
        machine.addresses = {"lo": "127.0.0.1", "eno1": f"10.0.0.{number + 1}"}
        machine.interface("br-5d1f0c7e92ab", "172.18.0.1")
        machine.interface("cni0", f"10.244.{number}.1")
        machine.interface("bmc0", "169.254.3.1")
        machine.interface("container0", "10.88.0.1")
    return machines


def bootstrap_interfaces(machines):
    return {b.bootstrap_interface for b in place(launch(machines, 8), None, "auto", False).bindings}


def test_nccl_meets_on_the_management_network_where_no_rail_has_an_address(build):
    machines = without_rail_addresses(build)
    assert bootstrap_interfaces(machines) == {"eno1"}
    for machine in machines:
        machine.write("proc/net", route="")
    assert bootstrap_interfaces(machines) == {"eno1"}
    del machines[1].addresses["eno1"]
    assert bootstrap_interfaces(machines) == {None}


def test_nccl_meets_on_a_bridge_that_holds_the_hosts_own_address(build):
    machines = without_rail_addresses(build)
    for machine in machines:
        machine.interface("br-ex", machine.addresses.pop("eno1"))
        machine.write("proc/net", route="br-ex\t00000000\t0100000A\t0003\t0\t0\t100\t00000000\t0\t0\t0")
        machine.write("etc", hosts=f"127.0.0.1 {machine.host}")
    assert bootstrap_interfaces(machines) == {"br-ex"}


def test_each_rank_has_its_devices_and_the_storage_nics_are_named_as_passed_over(build):
    rule, *lines = describe_placement(place(launch(build(), 8), None, "auto", False))
    assert rule.startswith("no topology names the NICs")
    assert lines[1].startswith("rank 1 is gpu1/mlx5_3: NIC mlx5_3 (rdma, up, 50 GB/s); GPU ")
    assert all("behind the NIC's PCIe switch" in line for line in lines[:16])
    passed_over = {line.split()[4] for line in lines[16:] if line.startswith("passed over on gpu[1-2]:")}
    assert "mlx5_1" in passed_over and "mlx5_3" not in passed_over
