"""How many separately hashed connections carry a flow, from NCCL's log."""

import pytest

from topodiag.probe.nccl.log import lasting_lines, parse_nccl_log
from topodiag.probe.nccl.queue_pairs import count_queue_pairs

KIB, MIB = 2**10, 2**20
FOUR_QUEUE_PAIRS = "NCCL_IB_QPS_PER_CONNECTION set by environment to 4."


def logged(*messages):
    return "".join(f"gpu1:10:11 [0] NCCL INFO {message}\n" for message in messages)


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
