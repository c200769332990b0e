"""Each check of a pair's path, with a faulty and a healthy case."""

from dataclasses import replace

import pytest

from topodiag.probe.binding import Binding
from topodiag.probe.nccl_log import parse_nccl_log, split_nccl_log
from topodiag.probe.path_check import check_own_rail, check_path
from topodiag.schedule.rounds import LOCAL, PINNED, SITE

GB = 10**9
RDMA = Binding(0, "gpu1", 0, "gpu1/mlx5_1", nics=("mlx5_1",), nic_kind="rdma", gbytes_per_s=50, channels=8)
EFA = replace(RDMA, nics=("efa0", "efa1"), nic_kind="efa")
SOCKETS = Binding(0, "node0", 0, "node0/rail0", nics=("rail0",), nic_kind="ethernet", interface="rail0")


def log_of(
    send, receive=None, channels=8, first="NET/IB : Using [0]mlx5_1:1/IB [1]mlx5_11:1/IB ; OOB eno1:x"
):
    lines = [
        first,
        f"2 coll channels, 8 p2p channels, {channels} p2p channels per peer",
        f"Channel 00/1 : 0[0] -> 1[0] [send] via {send}",
        f"Channel 00/1 : 1[0] -> 0[0] [receive] via {receive or send}",
    ]
    return parse_nccl_log("".join(f"gpu1:7:7 [0] NCCL INFO {line}\n" for line in lines))


def prove(binding, log, profile=PINNED, moved=None, size=(GB, GB)):
    before = dict.fromkeys(moved or (), (5 * GB, 5 * GB))
    after = {name: (5 * GB + tx, 5 * GB + rx) for name, (tx, rx) in (moved or {}).items()}
    label, notices = check_path(binding, profile, log, before, after, *size)
    assert all(notice.action for notice in notices if notice.level != "note")
    return label, [(notice.level, notice.kind) for notice in notices]


@pytest.mark.parametrize("profile", [PINNED, SITE])
def test_rdma_on_the_bindings_own_nic_is_proved_by_the_log_alone(profile):
    assert prove(RDMA, log_of("NET/IB/0/GDRDMA/Shared"), profile) == ("NET/IB/GDRDMA, 8 channels", [])


@pytest.mark.parametrize("profile", [PINNED, SITE])
@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (log_of("NET/Socket/0"), "socket-fallback"),
        (log_of("NET/IB/0(2)/GDRDMA", "NET/IB/0/GDRDMA"), "pxn"),
        (log_of("NET/IB/1/GDRDMA"), "wrong-nic"),
        (log_of("NET/IBext_v8/1/GDRDMA"), "wrong-nic"),
        (
            log_of("NET/IB/0/GDRDMA", first="NET/IB : Made virtual device [0] name=mlx5_1+mlx5_2 ndevs=2"),
            "wrong-nic",
        ),
        (log_of("NET/IB/0/GDRDMA", channels=2), "channels"),
    ],
)
def test_another_path_than_the_intended_one_is_incomplete(profile, log, cause):
    assert prove(RDMA, log, profile)[1] == [("incomplete", cause)]


def test_nccls_own_choice_of_four_channels_is_enough_for_400g():
    assert prove(RDMA, log_of("NET/IB/0/GDRDMA", channels=4))[1] == []


def test_a_nic_with_a_direct_link_to_its_gpu_is_the_same_nic():
    assert prove(RDMA, log_of("NET/IB/0/GDRDMA(PCI)", first="NET/IB : Using [0]mlx5_1_dma:1/IB"))[1] == []


def test_sockets_on_an_ethernet_rail_are_no_fall_back():
    log = log_of("NET/Socket/0", channels=2, first="NET/Socket : Using [0]rail0:10.1.0.2<0>")
    assert prove(SOCKETS, log) == ("NET/Socket, 2 channels", [])
    assert prove(replace(SOCKETS, nics=("rail1",), interface="rail1"), log)[1] == [
        ("incomplete", "wrong-nic")
    ]


def test_an_unknown_plugin_is_unverified_unless_the_counters_vouch_for_it():
    log = log_of("NET/Acme Fabric/3")
    assert prove(RDMA, log) == ("NET/Acme Fabric, 8 channels, unverified", [("note", "unverified")])
    assert prove(RDMA, log, moved={"mlx5_1": (GB, GB)}) == ("NET/Acme Fabric, 8 channels", [])
    assert prove(RDMA, log, moved={"mlx5_1": (0, 0), "mlx5_2": (GB, GB)})[1] == [("incomplete", "wrong-nic")]


@pytest.mark.parametrize("network", ["IB", "NCCL RDMA Plugin v10", "gIB"])
def test_host_memory_is_a_finding_unless_preflight_has_accounted_for_it(network):
    log, moved = log_of(f"NET/{network}/0"), {"mlx5_1": (GB, GB)}
    assert prove(RDMA, log, moved=moved)[1] == [("warn", "node")]
    assert prove(replace(RDMA, gpudirect=False), log, moved=moved)[1] == []


def test_a_plugins_nic_may_have_any_name_in_the_log_but_may_not_take_to_sockets():
    slingshot = replace(RDMA, nics=("hsn0",), nic_kind="plugin", interface="hsn0")
    log = log_of("NET/AWS Libfabric/0/GDRDMA", first="NET/OFI NIC group 0 device #0 0000:91:00.0")
    assert prove(slingshot, log)[1] == [("note", "unverified")]
    assert prove(slingshot, log_of("NET/Socket/0"))[1] == [("incomplete", "socket-fallback")]


def test_missing_gpudirect_is_the_same_finding_from_every_rank_of_a_host():
    bindings = [RDMA, replace(RDMA, rank=1, label="gpu1/other")]
    (notice,) = {
        n for binding in bindings for n in check_path(binding, PINNED, log_of("NET/IB/0"), {}, {}, GB, GB)[1]
    }
    assert (notice.level, notice.kind, notice.target) == ("warn", "node", "gpu1")
    assert prove(RDMA, log_of("NET/IB/0", "NET/IB/0/GDRDMA"))[1] == []


def test_a_pinned_pair_must_cross_the_network_and_a_local_one_must_not():
    nvlink, network = log_of("P2P/MNNVL"), log_of("NET/IB/1/GDRDMA")
    assert prove(RDMA, nvlink) == ("P2P/MNNVL, 8 channels", [("incomplete", "not-network")])
    assert prove(RDMA, network, LOCAL)[1] == [("incomplete", "not-local")]
    assert prove(RDMA, nvlink, LOCAL)[1] == prove(RDMA, nvlink, SITE)[1] == []


@pytest.mark.parametrize("profile", [PINNED, LOCAL, SITE])
def test_ranks_that_share_a_gpu_may_meet_on_loopback(profile):
    binding = replace(RDMA, shares_gpu=True, interface="lo")
    assert prove(binding, log_of("NET/Socket/0"), profile) == ("NET/Socket, 8 channels, loopback", [])


def test_efa_is_observed_by_its_counters():
    log = log_of("NET/Libfabric/0/GDRDMA", first="NET/OFI Selected provider is efa")
    half = (GB // 2, GB // 2)
    assert prove(EFA, log, moved={"efa0": half, "efa1": half}) == ("NET/Libfabric/GDRDMA, 8 channels", [])
    assert prove(EFA, log, moved={"efa0": (0, 0), "efa1": (0, 0), "efa2": (GB, GB)})[1] == [
        ("note", "unverified")
    ]
    over_tcp = log_of("NET/Libfabric/0", first="NET/OFI Selected provider is tcp")
    assert prove(EFA, over_tcp)[1] == [("incomplete", "socket-fallback")]


@pytest.mark.parametrize(
    ("moved", "size"),
    [
        ({"rail0": (0, 0), "rail1": (2 * GB, 2 * GB)}, (GB, GB)),
        ({"rail0": (999, GB), "rail1": (GB, 999)}, (GB, GB)),
        ({"rail0": (0, 0), "mgmt0": (0, GB)}, (0, GB)),
    ],
)
def test_bytes_that_another_interface_carried_are_incomplete(moved, size):
    assert prove(SOCKETS, None, moved=moved, size=size) == ("TCP, wrong NIC", [("incomplete", "wrong-nic")])


def test_a_busy_neighbour_is_no_concern():
    assert prove(SOCKETS, None, moved={"rail0": (GB, 999), "rail1": (GB, GB)}, size=(GB, 0)) == ("TCP", [])


@pytest.mark.parametrize(
    "moved",
    [
        {},
        {"rail1": (GB, GB)},
        {"rail0": (0, 0), "rail1": (0, 0)},
        {"rail0": (GB // 3, GB // 3), "rail1": (GB, GB)},
        {"rail0": (-GB, -GB), "rail1": (GB, GB)},
    ],
    ids=["none", "absent", "silent", "lagging", "reset"],
)
def test_counters_that_fall_short_are_no_accusation(moved):
    assert prove(SOCKETS, None, moved=moved) == ("TCP, unverified", [("note", "unverified")])


def test_a_transfer_too_small_to_count_raises_nothing():
    assert prove(SOCKETS, None, moved={"rail0": (0, 0), "mgmt0": (GB, GB)}, size=(16, 16))[1] == []


@pytest.mark.parametrize(
    ("via", "moved", "kinds"),
    [
        ("NET/IB/0", {"mlx5_1": (GB, GB)}, []),
        ("NET/IB/0", {"mlx5_1": (999, 999), "mlx5_11": (GB, GB)}, ["off-rail"]),
        ("P2P/MNNVL", {"mlx5_1": (0, 0)}, ["off-rail"]),
        ("NET/IB/0", {}, []),
        ("NET/IB/1", {}, ["off-rail"]),
        ("NET/Acme Fabric/7", {}, ["unverified"]),
    ],
)
def test_a_rails_collective_must_show_on_that_rails_counters_or_else_in_the_log(via, moved, kinds):
    notices = check_own_rail(RDMA, log_of(via), dict.fromkeys(moved, (0, 0)), moved, GB)
    assert [notice.kind for notice in notices] == kinds


def logs_with_network_connections(path):
    logs = split_nccl_log(path.read_text(errors="replace"))
    return [log for log in logs if any(c.transport == "NET" for c in log.connections)]


def test_a_real_infiniband_log_shows_its_nic_and_that_gpudirect_is_missing(samples):
    logs = logs_with_network_connections(samples / "nccl-debug/jeanzay-a100-ib.log")
    assert logs
    for log in logs:
        used = tuple({nic for connection in log.connections for nic in connection.nics})
        binding = replace(RDMA, nics=used, gbytes_per_s=12.5)
        label, notices = prove(binding, log, SITE)
        receives = any(c.direction == "receive" and c.transport == "NET" for c in log.connections)
        assert (label.partition("+")[0].partition(",")[0], notices) == (
            "NET/IB",
            [("warn", "node")] * receives,
        )
        assert prove(replace(binding, nics=("hfi1_9",)), log, SITE)[1] == [("incomplete", "wrong-nic")]


def test_a_real_efa_log_is_neither_a_fall_back_nor_short_of_gpudirect(samples):
    logs = logs_with_network_connections(samples / "nccl-tests/eks-p4d-mpirun-tagged-old.log")
    binding = replace(EFA, nics=("efa0",), gbytes_per_s=12.5)
    assert logs
    for log in logs:
        label, notices = prove(binding, log, SITE, {"efa0": (GB, GB)})
        assert (label.startswith("NET/AWS Libfabric/GDRDMA"), notices) == (True, [])
