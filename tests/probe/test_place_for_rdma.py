"""When `auto` takes `rdma`, and what each of its ranks drives."""

import shutil

import pytest

from tests.probe.machines import DGX_RAILS, efa_node, four_nic_node, launch, namespace_node, topology_of
from topodiag.errors import InputError
from topodiag.probe.place import place

NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}
HOSTS = ("gpu1", "gpu2")


def roce_card_for_management(machine):
    card = machine.connectx(machine.root_port(1), 2)
    machine.rdma("mlx5_0", card, layer="Ethernet")
    machine.interface("mgmt0", "10.0.0.9", card)


@pytest.mark.parametrize(
    ("hosts", "site", "collectives", "transport"),
    [
        ({}, {}, False, "rdma"),
        ({}, {}, True, "mpi"),
        ({}, {"NCCL_IB_DISABLE": "1"}, False, "mpi"),
        ({"hosts": HOSTS[:1]}, {}, False, "mpi"),
        ({"shape": efa_node}, {}, False, "mpi"),
        ({"shape": namespace_node}, {}, False, "mpi"),
        ({"shape": roce_card_for_management}, {}, False, "mpi"),
    ],
)
def test_auto_takes_rdma_only_where_it_can_do_the_work(build, hosts, site, collectives, transport):
    ranks = launch(build(**hosts), 8, **NO_GPUS, **site)
    assert place(ranks, None, "auto", False, collectives).transport == transport


@pytest.mark.parametrize("rails", [None, DGX_RAILS, [f"ib{i}" for i in range(8)]])
def test_each_rank_drives_one_compute_port_from_its_numa_node(build, rails):
    placement = place(launch(build(), 8), rails and topology_of(HOSTS, rails), "rdma", False)
    own = placement.bindings[:8]
    assert [binding.nics for binding in own] == [(rail,) for rail in DGX_RAILS]
    assert [binding.cpus[0] for binding in own] == [0] * 4 + [4] * 4
    assert {(binding.gpu_uuid, binding.queue_pairs, binding.plane) for binding in own} == {(None, 2, 0)}


def test_ranks_beyond_the_rails_sit_out(build):
    assert len(place(launch(build(), 64), None, "rdma", False).bindings) == 2 * len(DGX_RAILS)


def test_the_sites_list_of_nics_chooses_the_rails(build):
    placement = place(launch(build(), 2, NCCL_IB_HCA="=mlx5_3,mlx5_4"), None, "rdma", False)
    assert {binding.nics for binding in placement.bindings} == {("mlx5_3",), ("mlx5_4",)}


@pytest.mark.parametrize(("n_ports", "gbytes_per_s", "count"), [(1, 12.5, 1), (1, 100, 4), (3, 100, 6)])
def test_queue_pairs_grow_with_the_rate_and_divide_among_the_ports(build, n_ports, gbytes_per_s, count):
    topology = topology_of(HOSTS, [{"rail": "a", "nics": DGX_RAILS[:n_ports]}], gbytes_per_s)
    assert {b.queue_pairs for b in place(launch(build(), 1), topology, "rdma", False).bindings} == {count}


@pytest.mark.parametrize(
    ("hosts", "problem"),
    [
        ({"shape": efa_node}, "EFA"),
        ({"shape": namespace_node}, "no RDMA device behind rail"),
        ({"hosts": HOSTS[:1]}, "every rank is on gpu1"),
    ],
)
def test_what_has_no_reliable_connections_to_measure_is_refused(build, hosts, problem):
    with pytest.raises(InputError, match=problem):
        place(launch(build(**hosts), 2), None, "rdma", False)


def test_a_host_whose_rdma_driver_is_not_loaded_is_not_measured_and_not_blamed(build):
    machines = build(hosts=(*HOSTS, "gpu3"))
    shutil.rmtree(machines[2].root / "sys/class/infiniband")
    placement = place(launch(machines, 1, **NO_GPUS), topology_of((*HOSTS, "gpu3"), ["ib0"]), "auto", False)
    assert [(n.level, n.target, n.cause) for n in placement.outages] == [
        ("incomplete", "gpu3/ib0", "software")
    ]
    assert (placement.transport, len(placement.bindings)) == ("rdma", 2)


@pytest.mark.parametrize(("gbytes_per_s", "planes"), [(25, [0, 0, 0, 0]), (50, [0, 1, 0, 1])])
def test_two_nics_that_one_link_to_memory_cannot_fill_take_turns(build, gbytes_per_s, planes):
    topology = topology_of(HOSTS, [f"mlx5_{i}" for i in range(4)], gbytes_per_s)
    placement = place(launch(build(four_nic_node, nics_per_switch=2), 4), topology, "rdma", False)
    assert [binding.plane for binding in placement.bindings] == 2 * planes
    assert [binding.rank for binding in placement.bindings] == list(range(8))
