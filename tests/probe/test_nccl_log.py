"""NCCL's own log, in the formats of its releases, and the number of queue pairs that it shows."""

from collections import Counter

import pytest

from topodiag.probe.nccl_log import count_queue_pairs, lasting_lines, parse_nccl_log, split_nccl_log

KIB, MIB = 2**10, 2**20
FOUR_QUEUE_PAIRS = "NCCL_IB_QPS_PER_CONNECTION set by environment to 4."


def logged(*messages, speaker="gpu1:10:11 [0]"):
    return "".join(f"{speaker} NCCL INFO {message}\n" for message in messages)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Ring 00 : 7 -> 8 [receive] via NET/AWS Libfabric/0", (0, 7, "AWS Libfabric", 0, None, False)),
        ("Channel 01 : 1[101d0] -> 8[101c0] [send] via NET/IB/1/GDRDMA", (1, 8, "IB", 1, None, True)),
        ("Channel 03/1 : 0[0] -> 9[1] [send] via NET/IB/1(2)/GDRDMA/Shared", (3, 9, "IB", 1, 2, True)),
        ("Channel 03/1 : 1[1] -> 9[1] [send] via NET/IB/1(0)/GDRDMA(PCI)", (3, 9, "IB", 1, 0, True)),
        ("Channel 12/1 : 1[0] -> 0[0] [receive] via NET/Socket/0/Shared", (12, 1, "Socket", 0, None, False)),
        ("Channel 00/0 : 0[0] -> 1[0] [send] via NET/A v9/4/GDRDMA/new=1", (0, 1, "A v9", 4, None, True)),
    ],
)
def test_a_network_connection_is_read_in_every_form(message, expected):
    (c,) = parse_nccl_log(logged(message)).connections
    assert (c.channel, c.peer, c.network, c.device, c.relay, c.gdrdma) == expected


@pytest.mark.parametrize(
    ("via", "transport"),
    [("P2P/CUMEM/read", "P2P"), ("P2P/MNNVL", "P2P"), ("SHM/direct", "SHM"), ("direct shared memory", "SHM")],
)
def test_a_connection_inside_a_host_names_no_network(via, transport):
    (connection,) = parse_nccl_log(logged(f"Channel 00 : 0[0] -> 1[1] via {via}")).connections
    assert (connection.transport, connection.network) == (transport, None)


@pytest.mark.parametrize(
    ("messages", "network", "nics"),
    [
        (["NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_11:1/IB [RO]; OOB ib0:192.0.2.1<0>"], "IB", ("mlx5_11",)),
        (["NET/IB : Using [0]a:1/IB/SHARP [1]b:1:3/IB/SHARP ; OOB ib0:192.0.2.1<0>"], "IBext_v8", ("b",)),
        (["NET/IB : Using [0]a:1/RoCE [1]={[1] b:1/RoCE, [2] c:1/RoCE} ; OOB e:192.0.2.1"], "IB", ("b", "c")),
        (["NET/IB : Made virtual device [1] name=a+b speed=400000 ndevs=2"], "IB", ("a", "b")),
        (
            ["NET/IB : Using [1]a:1/IB", "NET/Socket : Using [0]lo:127.0.0.1<0> [1]e:fe80::1%e<0>"],
            "Socket",
            ("e",),
        ),
        (["NET/OFI NIC group 1 device #0 0000:58:00.0"], "Libfabric", ("0000:58:00.0",)),
        (["NET/IB : Using [0]a:1/IB"], "IB", ()),
    ],
)
def test_a_device_index_is_resolved_to_its_nics(messages, network, nics):
    log = parse_nccl_log(logged(*messages, f"Channel 00/1 : 0[0] -> 1[0] [send] via NET/{network}/1"))
    assert log.connections[0].nics == nics


def test_settings_channels_and_warnings_are_read():
    text = logged(
        "NCCL version 2.28.9+cuda13.0",
        "NCCL_PXN_DISABLE set by environment to 1.",
        "NCCL_IB_HCA set to =mlx5_1",
        "Comm config minCTAs reset to NCCL_MIN_CTAS=4",
        "P2P Chunksize set to 131072",
        "8 coll channels, 8 collnet channels, 0 nvls channels, 16 p2p channels, 4 p2p channels per peer",
    )
    log = parse_nccl_log(
        text + "\n[2025-03-01 10:20:30] gpu1:10:12 [0] net_ib.cc:99 NCCL WARN NET/IB: retry\n"
    )
    assert (log.host, log.pid, log.version) == ("gpu1", 10, "2.28.9")
    assert log.variables == {"NCCL_PXN_DISABLE": "1", "NCCL_IB_HCA": "=mlx5_1", "NCCL_MIN_CTAS": "4"}
    assert (log.p2p_channels, log.p2p_channels_per_peer, log.warnings) == (16, 4, ("NET/IB: retry",))


def test_a_fragment_keeps_earlier_devices_but_not_earlier_connections():
    line = "Channel 00/1 : 0[0] -> {}[0] [send] via NET/IB/0"
    first = parse_nccl_log(logged("NCCL version 2.28.9", "NET/IB : Using [0]mlx5_3:1/IB", line.format(1)))
    second = parse_nccl_log(logged(line.format(2)), first)
    assert second.version == "2.28.9"
    assert [(c.peer, c.nics) for c in second.connections] == [(2, ("mlx5_3",))]
    assert parse_nccl_log("", second).connections == ()


def test_each_process_of_a_mixed_log_has_its_own_devices():
    one, two = "[1,0]<stdout>:gpu1:10:11 [0]", " 8: gpu2:10:11 [0]"
    text = logged("NET/IB : Using [0]a:1/IB", speaker=one) + logged("NET/IB : Using [0]b:1/IB", speaker=two)
    text += "".join(logged("Channel 00 : 0[0] -> 8[0] [send] via NET/IB/0", speaker=s) for s in (one, two))
    assert [(log.host, log.connections[0].nics) for log in split_nccl_log(text)] == [
        ("gpu1", ("a",)),
        ("gpu2", ("b",)),
    ]


def test_the_provider_under_the_ofi_plugin_is_read():
    log = parse_nccl_log(
        logged("NET/OFI Selected provider is efa (found 16 nics)", "Using network Libfabric")
    )
    assert (log.network, log.provider) == ("Libfabric", "efa")


@pytest.mark.parametrize(
    ("name", "version", "processes", "routes"),
    [
        ("nccl-debug/jeanzay-a100-ib.log", "2.10.3", 32, None),
        ("nccl-tests/eks-p4d-mpirun-tagged-old.log", "2.9.9", 16, {("AWS Libfabric", (), True): 64}),
        ("nccl-tests/ssbandjl-allgather-truncated.log", "2.26.6", 2, {("IB", ("mlx5_0",), False): 8}),
    ],
)
def test_real_logs_give_every_connection(samples, name, version, processes, routes):
    text = (samples / name).read_text()
    log = parse_nccl_log(text)
    assert (log.version, len(split_nccl_log(text))) == (version, processes)
    assert len(log.connections) == text.count(" via ")
    found = Counter((c.network, c.nics, c.gdrdma) for c in log.connections if c.transport == "NET")
    assert found == (
        routes or {("IB", (f"hfi1_{n}",), False): text.count(f"NET/IB/{i}") for i, n in ((1, 0), (3, 3))}
    )


def test_the_attentions_of_2_32_are_read_apart_from_warnings():
    place = "\n[2027-01-02 10:20:30] gpu1:10:11 [0] misc/param.cc:100 (ncclLoadParam) NCCL"
    log = parse_nccl_log(f"{place} ATTN Invalid value x for NCCL_IB_TC\n{place} WARN Cuda failure\n")
    assert (log.host, log.pid) == ("gpu1", 10)
    assert (log.attentions, log.warnings) == (("Invalid value x for NCCL_IB_TC",), ("Cuda failure",))
    assert parse_nccl_log("", log).attentions == ()


def pair_log(*messages, via="NET/IB/0/GDRDMA/Shared", channels=8, per_peer=8, chunk=128 * KIB):
    return logged(
        "NET/IB : Made virtual device [0] name=mlx5_0 speed=400000 ndevs=1",
        "NET/IB : Made virtual device [2] name=mlx5_0+mlx5_1 speed=800000 ndevs=2",
        f"P2P Chunksize set to {chunk}",
        f"2 coll channels, 0 nvls channels, {channels} p2p channels, {per_peer} p2p channels per peer",
        *messages,
        *(f"Channel {channel:02}/1 : 0[0] -> 1[0] [send] via {via}" for channel in range(per_peer)),
    )


def count(text, size_bytes=32 * MIB):
    return count_queue_pairs(parse_nccl_log(text), size_bytes)


@pytest.mark.parametrize(
    ("size_bytes", "shape", "expected"),
    [
        (1, {}, 1),
        (64 * KIB, {}, 1),
        (128 * KIB, {}, 2),
        (192 * KIB, {}, 3),
        (512 * KIB, {}, 4),
        (512 * KIB + 1, {}, 8),
        (32 * MIB, {}, 8),
        (512 * KIB, {"channels": 16}, 8),
        (MIB, {"chunk": 512 * KIB}, 4),
        (32 * MIB, {"channels": 32, "per_peer": 2}, 2),
        (32 * MIB, {"channels": 1, "per_peer": 1}, 1),
    ],
)
def test_only_the_channels_that_a_size_uses_count(size_bytes, shape, expected):
    assert count(pair_log(**shape), size_bytes) == expected


@pytest.mark.parametrize(
    ("messages", "via", "expected"),
    [
        ([FOUR_QUEUE_PAIRS], "NET/IB/0", 32),
        ([FOUR_QUEUE_PAIRS, "NCCL_IB_SPLIT_DATA_ON_QPS set by environment to 1."], "NET/IB/0", 32),
        ([], "NET/IB/2/GDRDMA", 16),
        ([FOUR_QUEUE_PAIRS], "NET/IBext_v8/2/GDRDMA", 64),
        ([FOUR_QUEUE_PAIRS], "NET/Socket/0", 8),
        (["NET/Socket: Using 2 threads and 3 sockets per thread"], "NET/Socket/0", 48),
    ],
)
def test_each_channel_has_its_own_queue_pairs_on_each_port_or_its_own_sockets(messages, via, expected):
    assert count(pair_log(*messages, via=via)) == expected


@pytest.mark.parametrize(
    "connected",
    [
        "NET/IB: NCCL Dev 0 IbDev 0 Port 1 qpn 507 mtu 5 GID 3 (0/201010AFFFF0000) fifoRkey=0x2",
        "NET/IB: ncclIbConnectImpl: NCCL Dev 0 IbDev 0 Port 1 qp_num 507 mtu 5 GID 3 (0/201010AFFFF0000)",
    ],
    ids=["2.28", "2.32"],
)
def test_the_queue_pairs_that_were_connected_count_though_no_variable_is_logged(connected):
    round_log = pair_log(*[connected] * 6, per_peer=2)
    assert count(round_log) == count(lasting_lines(round_log, "") + round_log) == 6
    assert count_queue_pairs(parse_nccl_log(round_log, parse_nccl_log(round_log)), MIB) == 6


@pytest.mark.parametrize(
    "text",
    [
        pair_log(via="NET/Libfabric/0/GDRDMA"),
        pair_log(via="P2P/MNNVL"),
        logged("Channel 00/1 : 0[0] -> 1[0] [send] via NET/IB/0"),
    ],
    ids=["another plugin", "no network", "no channels stated"],
)
def test_what_the_log_does_not_say_is_unknown(text):
    assert count(text) == 0


def test_a_variable_that_nccl_first_needs_in_a_later_round_is_kept_once():
    kept = lasting_lines(pair_log(via="P2P/CUMEM"), "")
    for _ in range(2):
        kept += lasting_lines(pair_log(FOUR_QUEUE_PAIRS), kept)
    assert kept.count(FOUR_QUEUE_PAIRS) == kept.count("Chunksize") == 1
    assert parse_nccl_log(kept).connections == ()
    assert count(kept + pair_log()) == 32
