"""What the `rdma` transport asks of libibverbs, on shapes of hardware that no lab has.

The library here is a stand-in, so this is no evidence about verbs: `test_soft_roce.py` has that.
"""

import ctypes
import ipaddress
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tests.lab.hcas import why_no_hcas
from tests.lab.instant_verbs import DEVICES, build_library, in_place_of_libibverbs, write_port
from tests.needs import unavailable
from topodiag.control.deadline import Deadline
from topodiag.probe.binding import Binding
from topodiag.runner.messages import CODEC
from topodiag.schedule.rounds import EXCHANGE, ONE_WAY, PINNED
from topodiag.transport.protocol import Load, Member, SoftwareError, TransferError
from topodiag.transport.rdma import Offer, RdmaTransport, nic_loopback_gbytes_per_s
from topodiag.transport.verbs import abi
from topodiag.transport.verbs.objects import Port, QueuePair, SetupError

MIB = 2**20


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if reason := why_no_hcas():
        unavailable(reason)
    return build_library(tmp_path_factory.mktemp("verbs"))


@pytest.fixture
def library(built, tmp_path):
    with in_place_of_libibverbs(built, tmp_path) as library:
        library.attributes_of.restype = ctypes.POINTER(abi.ibv_qp_attr)
        library.bytes_sent_by.restype = ctypes.c_uint64
        yield library
        assert ctypes.c_int.in_dll(library, "n_open").value == 0


class Pair:
    """Two ranks in this process."""

    def __init__(self, library, stack, op=EXCHANGE, nics=(DEVICES[:1], DEVICES[1:]), count=1, port=None):
        self._library = library
        bindings = [
            Binding(i, f"n{i}", i, f"n{i}/0", nics=own, queue_pairs=count) for i, own in enumerate(nics)
        ]
        self.ends = [stack.enter_context(closing(RdmaTransport(binding))) for binding in bindings]
        members = [Member(op, (0, 1), i, PINNED, 1, source_port=port) for i in range(2)]
        offers = [end.offer(member, Deadline(30)) for end, member in zip(self.ends, members, strict=True)]
        self.offers = CODEC.decode(CODEC.encode(offers))
        self.numbers = [address.number for address in Offer.unpack(self.offers[0]).addresses]

    def both(self, method, *args, timeout_s=30):
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(lambda end: getattr(end, method)(*args, Deadline(timeout_s)), self.ends))

    def connected(self, timeout_s=30):
        """Return the attributes of the first rank's first queue pair."""
        self.both("connect", self.offers, timeout_s=timeout_s)
        return self._library.attributes_of(self.numbers[0]).contents

    def move(self, load):
        self.both("stage", load)
        return self.both("transfer")

    def sent(self):
        return [self._library.bytes_sent_by(number) for number in self.numbers]


@pytest.fixture
def pair(library):
    with ExitStack() as stack:
        yield lambda **shape: Pair(library, stack, **shape)


def limit(library, **settings):
    for name, value in settings.items():
        ctypes.c_int.in_dll(library, name).value = value


@pytest.mark.parametrize(
    "load",
    [
        Load(1),
        Load(3, agg_iters=7, iters=1000),
        Load(MIB, iters=9),
        Load(3_000_001, iters=3, gbytes_per_s=0.001),
        Load(9 * MIB + 1, iters=2),
    ],
    ids=lambda load: str(load.size_bytes),
)
@pytest.mark.parametrize("count", [1, 3])
def test_exactly_the_load_arrives_within_a_small_devices_limits(library, pair, load, count):
    limit(library, max_qp_wr=64, max_msg_sz=2**16)
    ranks = pair(count=count)
    ranks.connected()
    assert min(ranks.move(load)) > 0
    assert (ranks.both("verify"), sum(ranks.sent())) == ([None, None], load.total_bytes)


def test_bytes_that_do_not_arrive_fail_the_check_though_an_earlier_load_left_the_same(library, pair):
    ranks = pair(op=ONE_WAY)
    ranks.connected()
    assert [bool(seconds) for seconds in ranks.move(Load(MIB))] == [False, True]
    limit(library, copies=0)
    ranks.move(Load(MIB))
    assert ranks.both("verify")[1].startswith(f"{MIB} of {MIB} bytes wrong")


def test_an_endpoints_ports_share_a_flow_evenly(library, pair):
    ranks = pair(nics=(DEVICES, DEVICES[:1]), count=4)
    ranks.connected()
    ranks.move(Load(MIB, iters=16))
    assert [library.device_of(number) for number in ranks.numbers] == [0, 1, 0, 1]
    assert (ranks.sent(), ranks.both("verify")) == ([4 * MIB] * 4, [None, None])
    assert [end.source() for end in ranks.ends] == [None, ("10.0.0.2", "eth3")]


def test_about_ten_milliseconds_of_work_are_posted_before_the_first_poll(library, pair):
    limit(library, copies=0)
    ranks = pair(op=ONE_WAY)
    ranks.connected()
    ranks.move(Load(MIB, iters=100, padded=True, gbytes_per_s=50))
    assert sum(ranks.sent()) / 50e9 > 0.009


def test_round_trips_fill_the_ring_in_every_burst(pair):
    ranks = pair()
    ranks.connected()
    ranks.both("stage", Load(16, iters=20))
    for _ in range(2):
        assert [len(burst.seconds) for burst in ranks.both("ping_pong")] == [20, 20]
    assert ranks.both("verify") == [None, None]


def test_roce_takes_the_sites_classes_the_smaller_mtu_and_one_steered_queue_pair(library, pair, monkeypatch):
    monkeypatch.setenv("NCCL_IB_TC", "106")
    monkeypatch.setenv("NCCL_IB_SL", "3")
    (ctypes.c_int * 2).in_dll(library, "mtu")[1] = abi.IBV_MTU_256 + 2
    ranks = pair(count=4, port=0xD234)
    state = ranks.connected()
    path, route = state.ah_attr, state.ah_attr.grh
    assert (len(ranks.numbers), state.path_mtu, path.sl, path.is_global) == (1, abi.IBV_MTU_256 + 2, 3, 1)
    assert (route.flow_label, route.sgid_index, route.traffic_class) == (0x1234, 3, 106)
    assert str(ipaddress.IPv6Address(bytes(route.dgid)).ipv4_mapped) == "10.0.1.2"


@pytest.mark.parametrize(
    ("peer_gids", "flags", "lid_and_is_global"),
    [
        (["fe80::2"], 0, (101, 0)),
        (["fe80::2"], abi.IBV_QPF_GRH_REQUIRED, (101, 1)),
        (["fec0:0:0:2::2", "fec0:0:7:2::2"], 0, (7, 1)),
    ],
    ids=["one subnet", "a virtual port", "across a router"],
)
def test_infiniband_goes_by_lid_in_the_sites_partition(
    library, pair, tmp_path, monkeypatch, peer_gids, flags, lid_and_is_global
):
    monkeypatch.setenv("NCCL_IB_PKEY", "2")
    limit(library, port_flags=flags)
    for device, gids in zip(DEVICES, (["fe80::1"], peer_gids), strict=True):
        write_port(tmp_path, device, [*((gid, 0) for gid in gids), None], "InfiniBand")
    state = pair().connected()
    assert (state.ah_attr.dlid, state.ah_attr.is_global, state.pkey_index) == (*lid_and_is_global, 2)


@pytest.mark.parametrize("timeout_s", [5, 12, 30, 600])
def test_a_nic_gives_up_within_the_deadline_even_at_twice_its_nominal_timeout(pair, timeout_s):
    state = pair().connected(timeout_s)
    assert 1 < 4.096e-6 * 2**state.timeout * (state.retry_cnt + 1) < timeout_s / 2


@pytest.mark.parametrize(
    ("with_ipv6", "entry", "peer"), [((0,), 1, "fe80::2"), ((1,), 1, "fe80::2"), ((0, 1), 2, "fd00::2")]
)
def test_an_ipv6_address_is_used_only_if_both_ends_have_one(pair, tmp_path, with_ipv6, entry, peer):
    for end, device in enumerate(DEVICES[:2]):
        local, routable = f"fe80::{end + 1}", (f"fd00::{end + 1}", 2) if end in with_ipv6 else None
        write_port(tmp_path, device, [(local, 1), (local, 2), routable, None])
    route = pair().connected().ah_attr.grh
    assert (route.sgid_index, str(ipaddress.IPv6Address(bytes(route.dgid)))) == (entry, peer)


def test_of_two_ends_with_unlike_gids_only_the_one_with_no_address_is_told_so(pair, tmp_path):
    write_port(tmp_path, DEVICES[1], [("fe80::1", 1), ("fe80::1", 2), None, None])
    ranks, errors = pair(), []
    for end in ranks.ends:
        with pytest.raises(TransferError) as caught:
            end.connect(ranks.offers, Deadline(30))
        errors.append(caught.value)
    assert not isinstance(errors[0], SoftwareError)
    assert errors[1].cause == "gid"


def test_a_nic_in_loopback_sends_for_about_as_long_as_asked(library):
    limit(library, copies=0)
    rate = nic_loopback_gbytes_per_s(DEVICES[0], seconds=0.02, timeout_s=120)
    assert library.bytes_sent_by(1) >= 0.01 * rate * 1e9 > 0


def test_a_device_that_the_library_has_no_provider_for_names_the_packages(library, tmp_path):
    write_port(tmp_path, "bnxt_re0", [("10.0.0.9", 2)])
    with pytest.raises(SetupError, match="does not list bnxt_re0") as caught:
        nic_loopback_gbytes_per_s("bnxt_re0")
    assert "ibverbs-providers" in caught.value.fix


def test_a_completion_queue_holds_every_write_that_a_dead_path_would_flush(library, monkeypatch):
    sizes, create = [], abi.load().ibv_create_cq
    monkeypatch.setattr(abi.load(), "ibv_create_cq", lambda *args: sizes.append(args[1]) or create(*args))
    with closing(Port(DEVICES[0])) as port, closing(QueuePair(port, 4096)) as pair:
        assert sizes[0] >= pair.depth == 4096
