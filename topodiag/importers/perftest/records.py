"""Make a run of perftest's runs: a round for each, in a step for each kind that can be compared."""

import re
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from topodiag.errors import InputError
from topodiag.importers.endpoint_names import Mention, assume_endpoints, find_endpoints
from topodiag.importers.host_view import ANY_RAIL
from topodiag.importers.perftest.naming import name_sides
from topodiag.importers.perftest.text import Side, Transfer
from topodiag.journal.notice import Notice
from topodiag.journal.records import End, Key, Launch, Notices, PairRound, Record, Run, Status
from topodiag.schedule.rounds import EXCHANGE, ONE_WAY
from topodiag.topology.model import Topology
from topodiag.units import format_size

SMALLEST_JUDGED_BYTES = 2**16
"""perftest's default. Smaller messages time the host's message rate more than the link."""
_NAME_THEM = "name each file after its two hosts, the client first, as in gpu001_gpu002.log"


class _Kind(NamedTuple):
    """What two runs must share for their figures to be compared."""

    verb: str
    both_ways: bool
    connection: str
    queue_pairs: str
    on_gpu: bool

    def __str__(self) -> str:
        flags = f"{' -b' * self.both_ways} -c {self.connection} -q {self.queue_pairs}"
        return f"ib_{self.verb}_bw{flags}{' from GPU memory' * self.on_gpu}"


def transfers_run(transfers: Sequence[Transfer], topology: Topology | None, notices: Sequence[Notice]) -> Run:
    """Return the run that the transfers make together, with notices about their files."""
    said = [*notices, *name_sides(transfers, topology)]
    transfers = _each_once(transfers)
    placed = [t for t in transfers if _label(t.local, topology) and _label(t.remote, topology)]
    if not placed:
        first = transfers[0]
        problem = (
            f"perftest failed: {first.errors[0]}" if first.errors else "nothing names this run's two hosts"
        )
        remedy = "give the output of a run that started" if first.errors else _NAME_THEM
        raise InputError(problem, remedy, first.file, first.line)
    mentions: dict[str, Mention] = {}
    for transfer in placed:
        for side in transfer.local, transfer.remote:
            host, _, nic = (label := _label(side, topology)).partition("/")
            mentions.setdefault(label, Mention(host, nic, transfer.file, transfer.line))
    view, index = (topology, _find(mentions, topology)) if topology else assume_endpoints(mentions)
    kinds: dict[_Kind, list[Transfer]] = {}
    for transfer in transfers:
        if notice := _why_not_judged(transfer, topology):
            said.append(notice)
        else:
            kinds.setdefault(_kind(transfer), []).append(transfer)
    said += _remarks(kinds)
    records: list[Record] = [
        Launch(0.0, "analyze", "perftest", tuple(sorted(set(index.values())))),
        Notices(0.0, tuple(dict.fromkeys(said))),
    ]
    for step, like in enumerate(kinds.values()):
        for number, transfer in enumerate(like):
            near, far = (index[_label(side, topology)] for side in (transfer.local, transfer.remote))
            records.append(_round(Key(step=step, round=number), transfer, near, far))
    records.append(End(0.0))
    return Run(view, lambda: records)


def _remarks(kinds: Mapping[_Kind, Sequence[Transfer]]) -> Iterator[Notice]:
    """Say where runs could not be compared with the rest."""
    if len(kinds) < 2:
        return
    counts = ", ".join(f"{len(like)} of {kind}" for kind, like in list(kinds.items())[:6])
    yield Notice("note", "unlike runs", "", f"only like runs are compared with each other: {counts}")
    for kind, like in kinds.items():
        if len(like) == 1 and any(len(others) > 1 for others in kinds.values()):
            message = f"{like[0].place}: no other pair ran {kind}, so this one was not compared"
            yield Notice("incomplete", "unlike runs", "", message, "run every pair with the same flags")


def _each_once(transfers: Sequence[Transfer]) -> list[Transfer]:
    """Keep one side's output of a run, the client's if it has a result: the other is no second opinion."""
    runs: dict[object, list[Transfer]] = {}
    for i, transfer in enumerate(transfers):
        sides = frozenset((side.address, side.queue) for side in (transfer.local, transfer.remote))
        runs.setdefault(sides if transfer.remote.queue else i, []).append(transfer)
    kept: list[Transfer] = []
    for same in runs.values():
        best = min(same, key=lambda t: (not (t.rows or t.errors), t.is_server))
        kept += {tuple(t.rows): t for t in same if t.local == best.local}.values()
    return kept


def _label(side: Side, topology: Topology | None) -> str:
    """Return `host/NIC`, or nothing. With no topology, a port's address may stand for its host."""
    if side.host:
        return f"{side.host}/{side.device or ANY_RAIL}"
    return f"{side.address}/{ANY_RAIL}" if side.address and not topology else ""


def _find(mentions: Mapping[str, Mention], topology: Topology) -> dict[str, int]:
    """Find the endpoints. Where the topology names no NICs, a node's only endpoint stands for any."""
    only: dict[str, str] = {}
    for endpoint in topology.endpoints:
        unnamed = endpoint.node not in only and not endpoint.nics and endpoint.rail.isdecimal()
        only[endpoint.node] = endpoint.rail if unnamed else ""
    named = {name: m._replace(nic=only.get(m.host) or m.nic) for name, m in mentions.items()}
    return find_endpoints(named, topology, own_names=True)


def _why_not_judged(transfer: Transfer, topology: Topology | None) -> Notice | None:
    def reason(tag: str, message: str, action: str) -> Notice:
        return Notice("incomplete", tag, "", f"{transfer.place}: {message}", action)

    near, far = (_label(side, topology).partition("/")[0] for side in (transfer.local, transfer.remote))
    if transfer.errors and not transfer.rows and not transfer.remote.queue:
        return reason("died", f"the run never started: {_quoted(transfer)}", "run it again")
    if not (near and far):
        return reason("unnamed", "nothing names this run's two hosts", _NAME_THEM)
    if near == far:
        return Notice(
            "note", "loopback", "", f"{transfer.place}: both sides ran on {near}, so it was not judged"
        )
    if _failed(transfer):
        return None
    if not transfer.rows:
        return reason("cut short", "the output has no result", "give the whole output, or run it again")
    if not transfer.verb:
        return reason(
            "cut short", "the title is lost, which tells one direction from two", "give the whole output"
        )
    if transfer.settings.get("Dual-port") == "ON":
        return reason("dual port", "the figure is the sum of two ports", "run it again without -O")
    if max(transfer.rows)[0] < SMALLEST_JUDGED_BYTES:
        message = f"no message reached {format_size(SMALLEST_JUDGED_BYTES)}, so it says little of the link"
        return reason("small messages", message, "run it again with -s 1048576")
    return None


def _failed(transfer: Transfer) -> bool:
    """Tell whether the transfer itself failed. After a result, other errors come from tidying up."""
    lost = any("Completion with error" in error for error in transfer.errors)
    return lost or (bool(transfer.errors) and not transfer.rows)


def _quoted(transfer: Transfer) -> str:
    return "; ".join(transfer.errors[:2])


def _kind(transfer: Transfer) -> _Kind:
    connection, queue_pairs = transfer.settings.get("Connection type"), transfer.settings.get("Number of qps")
    return _Kind(transfer.verb, transfer.both_ways, connection or "RC", queue_pairs or "1", transfer.on_gpu)


def _sweep(transfer: Transfer) -> Iterator[tuple[int, float]]:
    """Yield one direction's GB/s at each size, smallest first."""
    by_size: dict[int, list[float]] = {}
    for size, rate in sorted(transfer.rows):
        by_size.setdefault(size, []).append(rate / 2 if transfer.both_ways else rate)
    yield from ((size, median(rates)) for size, rates in by_size.items())


def _round(key: Key, transfer: Transfer, near: int, far: int) -> PairRound:
    # A read brings the server's bytes to the client.
    near_sends = (transfer.verb == "read") == (transfer.is_server != transfer.reversed)
    flows = [(near, far), (far, near)] if transfer.both_ways else [(near, far) if near_sends else (far, near)]
    src, dst = np.array(flows, np.int32).T
    failed = _failed(transfer)
    *curve, (size_bytes, rate) = [(None, 0.0)] if failed else _sweep(transfer)
    count = transfer.settings.get("Number of qps", "")
    status = Status.FAILED if failed else Status.OK if rate else Status.TIMED_OUT
    return PairRound(
        key,
        0.0,
        EXCHANGE if transfer.both_ways else ONE_WAY,
        "imported",
        src,
        dst,
        np.full(len(src), rate),
        np.full(len(src), status, np.uint8),
        size_bytes=size_bytes,
        curve=tuple((size, np.full(len(src), figure)) for size, figure in curve if size),
        details=dict.fromkeys(range(len(src)), f"{transfer.place}: {_quoted(transfer)}") if failed else {},
        queue_pairs=np.full(len(src), int(count), np.int32) if re.fullmatch("[0-9]{1,5}", count) else None,
    )
