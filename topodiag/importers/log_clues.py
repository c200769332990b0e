"""What other tools' logs say of why a run was slow or failed.

A reader describes each run on two hosts as a `LoggedRun`. Three questions are then asked of them all:

- What does a failed run's own error say?
- Which setting divides the slow runs from the fast ones?
- Does a setting that all share account for what was seen, as one queue pair on a bond does for half its rate?

The answers are notes. They decide nothing, and only give a cause to what the diagnosis finds.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from topodiag.arrays import Ints
from topodiag.core.causes import CLUE, TEST_SETTING, least_ratio_of_mtu
from topodiag.hostrange import abridge_set
from topodiag.journal.records import Notice
from topodiag.messages import counted
from topodiag.probe.rdma_errors import Explanation
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import RootCause, Topology

MTU, GID_INDEX, RELAXED_ORDERING = "MTU", "GID index", "PCIe relax order"
TRAFFIC_CLASS, SERVICE_LEVEL, QUEUE_PAIRS = "traffic class", "service level", "number of queue pairs"
MESSAGE_SIZE, RATE_LIMIT, TX_DEPTH = "message size", "rate limit", "TX depth"
NCCL_VERSION, GPUDIRECT = "NCCL version", "GPUDirect RDMA"
UNSET = ""
"""The value of a variable or a flag that a host is known to have run without."""

_BY_CHANCE = 0.05
"""Where other runs are slow too, a value's own must be this unlikely all to be among them."""
_MOST_NAMED = 3
_ONE_MEMBER = (0.8, 1.02)
"""The share of its line rate that one healthy member of a bond carries."""
_BOND_SIZES = (2, 4)
LINK_LOCAL = "a link-local address (fe80::) that no router forwards"
ROUTABLE_GID = (
    "Choose the RoCE v2 index with an IPv4 address, which `show_gids` lists and is often 3, and measure "
    "again with it (`-x` for perftest, NCCL_IB_GID_INDEX for NCCL)."
)


class _Setting(NamedTuple):
    """What it means if a setting divides the runs."""

    names: str
    """A pattern."""
    cause: RootCause
    effect: str = ""
    how: str = ""
    """How to change it."""
    slows: bool = True
    stops: bool = False
    """It can make a transfer fail."""


_SETTINGS = (
    _Setting(
        MTU,
        "mtu",
        how="for 4096 on RoCE, `ip link set IF mtu 9000`, and as much on the switch's port",
        stops=True,
    ),
    _Setting(
        f"{GID_INDEX}|NCCL_IB_(GID_INDEX|ADDR_(FAMILY|RANGE))",
        "gid",
        how="`show_gids` lists them",
        slows=False,  # healthy hosts often number their GIDs differently
        stops=True,
    ),
    _Setting("NCCL_IB_ROCE_VERSION_NUM", "gid", stops=True),
    _Setting(
        f"{TRAFFIC_CLASS}|{SERVICE_LEVEL}|NCCL_IB_(FIFO_)?(TC|SL)",
        "congestion",
        "Traffic of another class may miss the lossless queue.",
        stops=True,
    ),
    _Setting(f"{GPUDIRECT}|NCCL_(NET_GDR_(LEVEL|READ|C2C)|DMABUF_ENABLE)", "gpudirect"),
    _Setting(
        f"{RELAXED_ORDERING}|NCCL_IB_PCI_RELAXED_ORDERING",
        "software",
        "Without relaxed ordering, some hosts' PCIe gives far less.",
        "leave out `--disable_pcie_relaxed`; for NCCL, set NCCL_IB_PCI_RELAXED_ORDERING=2",
    ),
    _Setting(QUEUE_PAIRS, "software", how="`-q`"),
    _Setting(f"{NCCL_VERSION}|NCCL_(NET|NET_PLUGIN|CROSS_NIC|IB_(DISABLE|PKEY))", "software", stops=True),
    _Setting(
        f"{MESSAGE_SIZE}|{RATE_LIMIT}|{TX_DEPTH}"
        "|NCCL_(M(IN|AX)_(NCHANNELS|P2P_NCHANNELS|NRINGS|CTAS)|NCHANNELS_PER_NET_PEER|NTHREADS|ALGO|PROTO)"
        "|NCCL_(BUFFSIZE|CHUNK_SIZE|P2P_NET_CHUNKSIZE|(TOPO|GRAPH)_FILE|IGNORE_CPU_AFFINITY)"
        "|NCCL_((PXN|P2P)_DISABLE|P2P_(PXN_)?LEVEL|MNNVL_ENABLE)"
        "|NCCL_IB_(QPS_PER_CONNECTION|SPLIT_DATA_ON_QPS|ADAPTIVE_ROUTING|AR_THRESHOLD|MERGE_NICS)",
        "software",
    ),
)
"""Where several settings divide the runs alike, the first of these gives the cause.

Any other may differ by chance on a host with a bad cable. It is only named, as its value may be a secret.
"""
_NO_BEARING = re.compile(r"NCCL_(DEBUG.*|.*_DUMP_FILE.*|HOSTID|COMM_ID|RAS_.*|SOCKET_IFNAME|IB_HCA|TESTS_.*)")
"""These only label a run, or differ from host to host by nature. The choice of NIC has a check of its own."""


class End(NamedTuple):
    """One host's part in a run."""

    endpoint: int
    settings: Mapping[str, str]
    """Those that the log shows. One that it says nothing of is left out."""
    error: Explanation | None = None
    link_local_gid: bool = False
    one_queue_pair_on: str = ""
    """The bonded device, if it used one with a single queue pair for each connection."""


@dataclass(frozen=True, eq=False)
class LoggedRun:
    """A run on two hosts."""

    like: Hashable
    """The same for runs that should give the same bandwidth."""
    gbytes_per_s: float
    """0 if it failed."""
    ends: Sequence[End]


def clues_in(runs: Sequence[LoggedRun], topology: Topology) -> Iterator[Notice]:
    """Yield the clues, the surest first."""
    yield from _errors(runs, topology)
    by_kind = defaultdict(list)
    for run in runs:
        by_kind[run.like].append(run)
    for like in by_kind.values():
        # Ask apart which finished and how fast, so that a dead host does not hide a slow one's setting.
        yield from _dividing_settings([replace(r, gbytes_per_s=bool(r.gbytes_per_s)) for r in like], topology)
        yield from _dividing_settings([run for run in like if run.gbytes_per_s], topology)
    yield from _link_local_gids(runs, len(topology.endpoints))
    yield from _bonds(runs, topology)


def _endpoints(runs: Iterable[LoggedRun]) -> set[int]:
    return {end.endpoint for run in runs for end in run.ends}


def _hosts(topology: Topology, endpoints: Iterable[int]) -> str:
    return abridge_set({topology.endpoints[end].node for end in endpoints})


def _to_blame(
    chosen: Collection[LoggedRun], others: Iterable[LoggedRun], cleared: Collection[int]
) -> set[int]:
    """Return the endpoints that took part only in the chosen runs; of those, any that was in all of them."""
    only = _endpoints(chosen) - _endpoints(others) - set(cleared)
    return only.intersection(*(_endpoints([run]) for run in chosen)) or only


# Errors


def _errors(runs: Sequence[LoggedRun], topology: Topology) -> Iterator[Notice]:
    alike: dict[tuple[object, ...], list[tuple[LoggedRun, End]]] = defaultdict(list)
    for run in runs:
        for end in run.ends:
            if end.error and end.error.fix and not run.gbytes_per_s:
                alike[end.error.cause, end.error.fix, end.error.meaning].append((run, end))
    for reports in alike.values():
        failed, speakers = {run for run, _ in reports}, {end.endpoint for _, end in reports}
        error = reports[0][1].error
        assert error and error.fix
        said = f"{counted(len(failed), 'run')} failed on {_hosts(topology, speakers)}"
        # An error may be the far end's doing, so it lies with the hosts that no run got past.
        blamed = _to_blame(failed, (run for run in runs if run.gbytes_per_s), ())
        yield Notice(
            "note",
            CLUE,
            "",
            f"{said}. {error.meaning}" if error.meaning else f'{said} with "{error.words}".',
            error.fix,
            tuple(sorted(blamed & speakers or blamed or speakers)),
            ratio=0.0,
            confirmed=True,
            cause=error.cause,
        )


# Settings that divide the runs


class _Division(NamedTuple):
    """A value that only slow runs had, and the one that the fast runs had in its place."""

    name: str
    value: str
    usual: str

    @property
    def least_ratio(self) -> float | None:
        """Return the least share of the bandwidth that the value leaves, if that is known."""
        if self.name == MTU and self.value.isdecimal() and self.usual.isdecimal():
            return least_ratio_of_mtu(int(self.value), int(self.usual))
        return None

    def phrase(self, value: str) -> str:
        """Write the setting with one of its values, as it reads after `ran`."""
        if value == UNSET:
            return f"without {self.name}" if self.name.isupper() else f"with no {self.name}"
        if self.name == QUEUE_PAIRS and value.isdecimal():
            return f"with {counted(int(value), 'queue pair')}"
        if self.name.startswith("NCCL_"):
            return f"with {self.name}={value}"
        return f"with {self.name}: {value}" if value in ("ON", "OFF") else f"with {self.name} {value}"


def _dividing_settings(runs: Sequence[LoggedRun], topology: Topology) -> Iterator[Notice]:
    by_value: dict[str, dict[str, set[LoggedRun]]] = defaultdict(lambda: defaultdict(set))
    for run in runs:
        for end in run.ends:
            for name, value in end.settings.items():
                by_value[name][value].add(run)
    together: dict[frozenset[LoggedRun], list[_Division]] = defaultdict(list)
    for name, values in by_value.items():
        if len(values) > 1 and not _NO_BEARING.fullmatch(name):
            for division in _divisions(name, values, topology.marks.peer_warn):
                together[frozenset(values[division.value])].append(division)
    for slow, divisions in together.items():
        # What an MTU costs is known, and the other settings may be behind a greater loss.
        bounded = [d for d in divisions if d.least_ratio and any(run.gbytes_per_s for run in slow)]
        for division in bounded:
            yield replace(_division_notice([division], slow, runs, topology), ratio=division.least_ratio)
        if others := [division for division in divisions if division not in bounded]:
            yield _division_notice(sorted(others), slow, runs, topology)


def _divisions(name: str, values: Mapping[str, set[LoggedRun]], share: float) -> Iterator[_Division]:
    """Yield each value all of whose runs are slow, beside the runs that had only the one usual value."""
    pure = {
        value: rates
        for value, runs in values.items()
        if (
            rates := [
                r.gbytes_per_s for r in runs if all(e.settings.get(name, value) == value for e in r.ends)
            ]
        )
    }
    if not pure:
        return
    usual = max(pure, key=lambda value: median(pure[value]))
    least = share * median(pure[usual])
    slow = [value for value, runs in values.items() if all(run.gbytes_per_s < least for run in runs)]
    # If hosts are fast with several values, as with GID indices of their own, no value is shown to matter.
    if len(slow) == len(values) - 1:
        slow_anyway = sum(rate < least for rate in pure[usual]) / len(pure[usual])
        yield from (_Division(name, v, usual) for v in slow if slow_anyway ** len(values[v]) < _BY_CHANCE)


def _division_notice(
    divisions: Sequence[_Division], slow: Collection[LoggedRun], runs: Sequence[LoggedRun], topology: Topology
) -> Notice:
    failed = not any(run.gbytes_per_s for run in slow)
    possible = [setting for setting in _SETTINGS if (setting.stops if failed else setting.slows)]
    suspects = {d: setting for setting in possible for d in divisions if re.fullmatch(setting.names, d.name)}
    first = next(iter(suspects), divisions[0])
    ends = [end for run in slow for end in run.ends]
    holders = {end.endpoint for end in ends if end.settings.get(first.name) == first.value}
    cleared = {end.endpoint for end in ends if end.settings.get(first.name) == first.usual}
    others = [run for run in runs if run not in slow]
    always = holders - {e.endpoint for run in others for e in run.ends if first.name in e.settings}
    blamed = _to_blame(slow, others, cleared) or always or _endpoints(slow)
    if first.name == QUEUE_PAIRS:  # the diagnosis takes such runs by themselves, so all their hosts read slow
        blamed = _endpoints(slow)
    if not suspects:
        names = " and ".join(division.name for division in divisions[:_MOST_NAMED])
        message = f"The runs of {_hosts(topology, blamed)} differ from the others in {names}"
        return Notice("note", CLUE, "", f"{message}, which may be chance.", "", tuple(sorted(blamed)))
    setting, named = suspects[first], list(suspects)[:_MOST_NAMED]
    had = " and ".join(division.phrase(division.value) for division in named)
    usual = " and ".join(division.phrase(division.usual) for division in named)
    outcome = "failed" if failed else "was slow"
    if blamed == always:
        message = f"{_hosts(topology, blamed)} alone ran {had}, and the others {usual}. Every such run"
        message += f" {outcome} ({len(slow):,} of {len(runs):,})"
    else:
        message = f"Every run {had} {outcome} ({len(slow):,} of {len(runs):,}), unlike those {usual}"
    how = f" ({setting.how})" if setting.how else ""
    return Notice(
        "note",
        TEST_SETTING,
        "",
        f"{message}. {setting.effect}".rstrip(),
        f"Run {_hosts(topology, blamed)} {usual}, as the others ran{how}, and measure again.",
        tuple(sorted(blamed)),
        confirmed=True,
        cause=setting.cause,
    )


# Settings that all the runs may share


def _link_local_gids(runs: Sequence[LoggedRun], n_endpoints: int) -> Iterator[Notice]:
    """Suspect a link-local GID where packets were lost. It works within one subnet, so it is no proof.

    It is shown to be at work if the hosts fall into groups, each of which reaches only its own.
    """
    local = [run for run in runs if any(end.link_local_gid for end in run.ends)]
    lost = [run for run in local if any(end.error and end.error.lost_packets for end in run.ends)]
    if not lost:
        return
    indices = [end.settings.get(GID_INDEX) for run in lost for end in run.ends if end.link_local_gid]
    message = (
        f"The runs used GID index {indices[0]}, {LINK_LOCAL}." if indices[0] else f"The GID is {LINK_LOCAL}."
    )
    users = {end.endpoint for run in local for end in run.ends if end.link_local_gid}
    clue = Notice("note", CLUE, "", message, ROUTABLE_GID, tuple(sorted(users)), ratio=0.0, cause="gid")
    yield clue
    met = _pairs(run for run in local if run.gbytes_per_s)
    subnet = connected_components(coo_array((np.ones(met.shape[1]), tuple(met)), (n_endpoints,) * 2))[1]
    sides = subnet[_pairs(lost)]
    parted = (sides[0] != sides[1]) & (np.bincount(subnet)[sides] > 1).all(axis=0)
    for own in np.unique(sides[:, parted]):
        yield replace(
            clue, kind=TEST_SETTING, endpoints=tuple(np.flatnonzero(subnet == own).tolist()), confirmed=True
        )


def _pairs(runs: Iterable[LoggedRun]) -> Ints:
    """Return the runs' first endpoints, and their second ones."""
    return np.array([[end.endpoint for end in run.ends] for run in runs], int).reshape(-1, 2).T


def _bonds(runs: Sequence[LoggedRun], topology: Topology) -> Iterator[Notice]:
    bonded = [run for run in runs if any(end.one_queue_pair_on for end in run.ends)]
    if not bonded:
        return
    line, (low, high) = Fabric(topology).line_gbytes_per_s, _ONE_MEMBER
    shares = {run: run.gbytes_per_s / min(line[end.endpoint] for end in run.ends) for run in bonded}
    halved = [run for run in bonded if any(low <= n * shares[run] <= high for n in _BOND_SIZES)]
    # If another such run got more, one queue pair is not the limit.
    if halved and not any(share > high / min(_BOND_SIZES) for share in shares.values()):
        ends = [end for run in halved for end in run.ends if end.one_queue_pair_on]
        yield Notice(
            "note",
            TEST_SETTING,
            "",
            f"The runs had one queue pair, which uses one member of the bond {ends[0].one_queue_pair_on}.",
            "Measure again with more: `-q 8` for perftest, NCCL_IB_QPS_PER_CONNECTION=8 for NCCL.",
            tuple(sorted({end.endpoint for end in ends})),
            confirmed=True,
            cause="software",
        )
