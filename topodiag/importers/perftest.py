"""Read what perftest's `ib_write_bw`, `ib_read_bw` and `ib_send_bw` print, and make a run of it.

Each transfer becomes a round, in a step with those that used the same flags. perftest prints addresses and
only its own device, so hosts and NICs are named from command lines, other transfers and the files' names.
"""

import ipaddress
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

from topodiag.errors import InputError
from topodiag.hostrange import abridge, hosts_named_in, match_hosts
from topodiag.importers import log_clues
from topodiag.importers.imported_run import (
    Mention,
    assume_endpoints,
    build_run,
    find_endpoints,
    not_compared,
    round_of_one_pair,
    unlike_runs,
)
from topodiag.journal.records import Key, Notice, PairRound, Run, Status
from topodiag.probe.rdma_errors import Explanation, explain_status
from topodiag.topology.model import ANY_RAIL, Topology
from topodiag.units import format_size

SIGN = re.compile(r"BW (?:Multicast )?Test|BW average\[")
_LONGEST_LINE = 1000
_TITLE = re.compile(r"(?:RDMA_)?(Write|Read|Send)\w* ((?:Bidirectional )?)(?:Post List )?BW Test")
_OTHER_TITLE = re.compile(r"(?:Latency|BW) (?:\w+ )?Test\s*$")
_SETTING = re.compile(
    r"(Device|Dual-port|Number of qps|Connection type|TX depth|Mtu|GID index|PCIe relax order|Link type|TOS)"
    r"\s*+:\s*+([\w.-]+)"
)
_PRINTED = {
    "Mtu": log_clues.MTU,
    "GID index": log_clues.GID_INDEX,
    "PCIe relax order": log_clues.RELAXED_ORDERING,
    "Number of qps": log_clues.QUEUE_PAIRS,
    "TX depth": log_clues.TX_DEPTH,
    "TOS": log_clues.TRAFFIC_CLASS,
}
_UNPRINTED = {
    log_clues.TRAFFIC_CLASS: re.compile(r"\s(?:--tclass|--tos|-T)[= ]*+(\d{1,3})\b"),
    log_clues.SERVICE_LEVEL: re.compile(r"\s(?:--sl|-S)[= ]*+(\d{1,2})\b"),
    log_clues.RATE_LIMIT: re.compile(r"\s--rate_limit[= ]++([\d.]{1,12})"),
}
"""The settings that only a command line shows."""
_STATUS = re.compile(r"Failed status(?: |-[^(]*\()(\d{1,3})\b")
_KNOWN_ERRORS = {
    "to RTR": Explanation(
        "",
        "Check that both sides use a RoCE v2 GID index (`show_gids`), and that the addresses answer `ping`.",
        lost_packets=True,
        meaning="A queue pair could not be connected: the GID does not suit, or the far port did not answer.",
    ),
    "Couldn't allocate MR": Explanation(
        "", "Raise the limit on locked memory (`ulimit -l unlimited`); for GPU memory, load `nvidia-peermem`."
    ),
}
_ADDRESS = re.compile(r"(local|remote) address:\s*LID (\w{1,6}),? QPN (\w+),? PSN (\w+)")
_GID = re.compile(r"\bGID: ?((?:\d{1,3}:){15}\d{1,3})")
_HEADER = re.compile(r"#bytes\s*#iterations\s*BW peak\[\w+/sec\]\s*BW average\[(\w+)/sec\]")
_ROW = re.compile(r"\s*+(\d{1,12})\s++\d++\s++[\d.]++\s++(\d{1,9}\.\d++)\s*+\d")
_ERROR = re.compile(r"Completion with error|Failed (?:status|to )|Couldn't |Unable to |Did not get Message")
_ON_GPU = re.compile(r"initializing CUDA|allocated GPU buffer|Using ROCm Device|--use_(?:cuda|rocm)")
_COMMAND = re.compile(r"(?<![\w.-])ib_(?:write|read|send)_bw((?:\s++[^\s|>&;#]++)*+)")
_PROMPT = re.compile(r"[\w.-]@([\w.-]++)[: ][^$#]{0,200}[$#] ")
_TAG = re.compile(r"([\w.-]{1,255}): ")
# The options that take no value, so that a word after one is the server.
_SWITCHES = re.compile(
    r"-[abeFgNORUzH]+|--(?:all|bidirectional|events|CPU-freq|noPeak|rdma_cm|com_rdma_cm|dualport|report\w*"
    r"|report-both|run_infinitely|cpu_util|reversed|perform_warm_up|use_\w*(?:dmabuf|hugepages|post_send)"
    r"|disable_\w+|out_json|odp|mr_per_qp|ipv6\S*|\S+=\S*)|-[^-]\S+"
)
_GBYTES = {"Gb": 1 / 8, "MB": 2**20 / 1e9, "MiB": 2**20 / 1e9}
"""By the table's unit. Releases that print MB/sec count in 2^20 bytes too."""

_IP = re.compile(r"[\d.]+")
_DEVICE = re.compile(r"mlx\d_(?:bond_)?\d+|bnxt_re\d+|ib[pP]\d+s\d+(?:f\d)?")
_BETWEEN_HOSTS = re.compile(r"[-_](?:to|vs)[-_]|--|[_ +,]")
_Port = tuple[str | None, str | None]
"""An address; and the device's name, where each rail is a subnet with the same LIDs."""

SMALLEST_ANALYZED_BYTES = 2**16
"""perftest's default. Smaller messages time the host's message rate more than the link."""
_NAME_THEM = "name each file after its two hosts, the client first, as in gpu001_gpu002.log"


@dataclass
class Side:
    """One of a run's two ports, as far as the output tells."""

    address: str | None = None
    """Its GID, as an IP address where it is one; or else its LID."""
    queue: str | None = None
    """The number and first sequence number of its first queue pair: both sides print the same."""
    host: str | None = None
    device: str | None = None


@dataclass
class Transfer:
    """A run, as one of its two sides printed it."""

    file: Path
    line: int
    verb: str = ""
    """`write`, `read` or `send`; empty if the title is lost."""
    both_ways: bool = False
    is_server: bool = False
    reversed: bool = False
    on_gpu: bool = False
    local: Side = field(default_factory=Side)
    remote: Side = field(default_factory=Side)
    settings: dict[str, str] = field(default_factory=dict)
    flags: dict[str, str] = field(default_factory=dict)
    """Those of `_UNPRINTED`, if the file has its command line."""
    rows: list[tuple[int, float]] = field(default_factory=list)
    """Bytes a message, and the average in GB/s, which with `both_ways` is the sum of the two."""
    errors: list[str] = field(default_factory=list)

    @property
    def place(self) -> str:
        """Return where it starts, for messages."""
        return f"{self.file.name}:{self.line}"


def read_transfers(text: str, file: Path) -> list[Transfer]:
    """Return a file's bandwidth runs. Under pdsh or clush, each line starts with its host."""
    lines = [(number, line[:_LONGEST_LINE]) for number, line in enumerate(text.split("\n"), 1)]
    tags = {tag[1] for _, line in lines if _TITLE.search(line) and (tag := _TAG.match(line))}
    streams: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for number, line in lines:
        tag = _TAG.match(line) if tags else None
        speaker, rest = (tag[1], line[tag.end() :]) if tag and tag[1] in tags else ("", line)
        streams[speaker].append((number, rest))
    # srun tags a line with its task's number, which names no host.
    readers = {tag: _Reader(file, None if tag.isdecimal() else tag or None) for tag in streams}
    return [transfer for tag, reader in readers.items() for transfer in reader.read(streams[tag])]


class _Reader:
    def __init__(self, file: Path, host: str | None) -> None:
        self._file, self._host = file, host
        self._transfers: list[Transfer] = []
        self._run = Transfer(file, 1)
        self._titled = False
        self._gbytes: float | None = None
        self._awaits_gid: Side | None = None

    def read(self, lines: Iterable[tuple[int, str]]) -> list[Transfer]:
        for number, line in lines:
            if not self._read_opening(line, number):
                self._read_body(line, number)
        self._begin(0)
        return self._transfers

    def _begin(self, number: int) -> None:
        run = self._run
        if run.verb or run.rows or (run.errors and run.remote.host):
            run.local.device, run.local.host = run.settings.get("Device"), run.local.host or self._host
            # Only a side that sends prints the depth of its send queue.
            whole = run.local.queue and "Device" in run.settings
            run.is_server |= bool(whole) and "TX depth" not in run.settings and not run.remote.host
            self._transfers.append(run)
        self._run, self._titled = Transfer(self._file, number), False
        self._gbytes = self._awaits_gid = None

    def _read_opening(self, line: str, number: int) -> bool:
        """Read what may start a run: its command, the server's banner, CUDA's lines and the title."""
        command = _COMMAND.search(line)
        title = _TITLE.search(line) or _OTHER_TITLE.search(line)
        waits, on_gpu = "Waiting for client to connect" in line, bool(_ON_GPU.search(line))
        if not (command or title or waits or on_gpu):
            return False
        if command or self._gbytes or (self._titled and not on_gpu):
            self._begin(number)
        run = self._run
        run.is_server |= waits
        run.on_gpu |= on_gpu
        if command:
            prompt = _PROMPT.search(line, 0, command.start())
            run.local.host, run.remote.host = prompt and prompt[1], _server(command[1].split())
            run.reversed = "--reversed" in command[1]
            run.flags = {
                name: found[1] if (found := flag.search(command[1])) else log_clues.UNSET
                for name, flag in _UNPRINTED.items()
            }
        elif title:
            self._titled, run.line = True, number
            if title.groups():
                run.verb, run.both_ways = title[1].lower(), bool(title[2])
        return True

    def _read_body(self, line: str, number: int) -> None:
        run = self._run
        if self._titled and not run.verb:
            return  # a test of latency or of atomics
        if self._gbytes and (row := _ROW.match(line)):
            run.rows.append((int(row[1]), float(row[2]) * self._gbytes))
        elif header := _HEADER.search(line):
            if self._gbytes and not (run.rows or run.errors):
                raise self._interleaved(number)
            if self._gbytes:
                self._begin(number)
            self._gbytes = _GBYTES.get(header[1])
        elif address := _ADDRESS.search(line):
            side = run.local if address[1] == "local" else run.remote
            if self._gbytes or _is_other(side, address):
                raise self._interleaved(number)
            self._awaits_gid = None if side.queue else side
            if not side.queue:
                side.address = f"lid-{address[2]}" if address[2].strip("0x") else None  # RoCE has no LIDs
                side.queue = f"{address[3]} {address[4]}"
        elif self._awaits_gid and (gid := _GID.search(line)):
            self._awaits_gid.address = _gid(gid[1]) or self._awaits_gid.address
        elif "Waiting for client" in line:  # with -R a server waits once more, in the middle of its output
            run.is_server = True
        elif _ERROR.search(line):
            run.errors.append(" ".join(line.split())[:200])
        elif not self._gbytes:
            run.settings.update(_SETTING.findall(line))

    def _interleaved(self, number: int) -> InputError:
        problem = "several programs wrote to this file at once, so their results cannot be told apart"
        return InputError(problem, "give each client and each server a file of its own", self._file, number)


def _is_other(side: Side, address: re.Match[str]) -> bool:
    """Tell another run's address from that of one more queue pair."""
    return (side.address or "").startswith("lid-") and side.address != f"lid-{address[2]}"


def _server(words: list[str]) -> str | None:
    """Return the one word of a command line that is neither an option nor an option's value."""
    bare = [
        word
        for before, word in zip(["-a", *words], words, strict=False)
        if not word.startswith("-") and (not before.startswith("-") or _SWITCHES.fullmatch(before))
    ]
    return bare[0] if len(bare) == 1 and re.fullmatch(r"(?!\d+$)\w[\w.-]{0,254}", bare[0]) else None


def _gid(text: str) -> str | None:
    """Return a GID, which perftest prints as sixteen decimal bytes, as an IP address."""
    numbers = [int(part) for part in text.split(":")]
    if max(numbers) > 255 or not any(numbers):
        return None
    address = ipaddress.IPv6Address(bytes(numbers))
    return str(address.ipv4_mapped or address).replace(":", "-")


# The hosts and NICs of each transfer


def _name_sides(transfers: Sequence[Transfer], topology: Topology | None) -> list[Notice]:
    """Fill in the hosts and devices that other runs or the files' names show; say what was assumed."""
    nodes = dict.fromkeys(node.name for node in topology.nodes) if topology else None
    _keep_host_names(transfers, nodes)
    book = _AddressBook(transfers, nodes)
    by_order = [transfer.file.name for transfer in transfers if not book.fill_hosts(transfer)]
    same_nic = [transfer.place for transfer in transfers if not book.fill_far_device(transfer)]
    return list(_assumptions(by_order, same_nic))


def _keep_host_names(transfers: Sequence[Transfer], nodes: Collection[str] | None) -> None:
    """Forget a server's name that is only how the handshake reached it, such as an address or `gpu2-ib`."""
    spoken = {side.host for t in transfers for side in (t.local, t.remote) if side.host}
    known = match_hosts(spoken, nodes or ())
    for transfer in transfers:
        local, remote = transfer.local, transfer.remote
        local.host = known.get(local.host or "", local.host)
        if nodes is not None:
            remote.host = known.get(remote.host or "")
        elif remote.address and _IP.fullmatch(remote.host or ""):
            remote.host = None


class _AddressBook:
    """What all the runs together show of each address."""

    def __init__(self, transfers: Sequence[Transfer], nodes: Collection[str] | None) -> None:
        self._devices: dict[str, set[str]] = defaultdict(set)
        for side in (transfer.local for transfer in transfers):
            if side.address and side.device:
                self._devices[side.address].add(side.device)
        self._subnet_per_rail = any(len(names) > 1 for names in self._devices.values())
        self._in_name = {file: hosts_in_name(file, nodes) for file in {t.file for t in transfers}}
        self._own: dict[_Port, set[str]] = defaultdict(set)
        self._called: dict[_Port, set[str]] = defaultdict(set)
        self._possible: dict[_Port, set[str]] = {}
        for transfer in transfers:
            for side, names in (transfer.local, self._own), (transfer.remote, self._called):
                port, hosts = self._port(transfer, side), set(self._in_name[transfer.file])
                if side.address and side.host:
                    names[port].add(side.host)
                if side.address and hosts:
                    self._possible[port] = self._possible.get(port, hosts) & hosts

    def _port(self, transfer: Transfer, side: Side) -> _Port:
        return side.address, transfer.local.device if self._subnet_per_rail else None

    def fill_hosts(self, transfer: Transfer) -> bool:
        """Name a run's hosts where anything does; return False if the order in its file's name had to."""
        sides = (transfer.remote, transfer.local) if transfer.is_server else (transfer.local, transfer.remote)
        for side in sides:
            port = self._port(transfer, side)
            fits = self._own.get(port) or self._called.get(port) or self._possible.get(port, set())
            side.host = min(fits) if len(fits) == 1 else side.host
        unnamed = [side for side in sides if not side.host]
        left = [host for host in self._in_name[transfer.file] if all(host != side.host for side in sides)]
        if len(left) != len(unnamed):
            return True
        for side, host in zip(unnamed, left, strict=True):
            side.host = host
        return len(unnamed) < 2

    def fill_far_device(self, transfer: Transfer) -> bool:
        """Name the far side's NIC; return False if it was only taken to be named as the near one."""
        near, theirs = transfer.local.device, self._devices.get(transfer.remote.address or "", set())
        in_name = set(_DEVICE.findall(transfer.file.name))
        if len(theirs) == 1 and not self._subnet_per_rail:
            transfer.remote.device = min(theirs)
        elif len(in_name) == 2 and near in in_name:
            transfer.remote.device = min(name for name in in_name if name != near)
        else:
            transfer.remote.device = near
            return near in theirs or not transfer.remote.address
        return True


def hosts_in_name(file: Path, nodes: Collection[str] | None) -> list[str]:
    """Return the two hosts in a file's name: the topology's, or else two words alike but for numbers."""
    if nodes is not None:
        found = hosts_named_in(file.name, nodes)
        return found if len(found) == 2 else []
    alike = defaultdict(list)
    for word in dict.fromkeys(_BETWEEN_HOSTS.split(_DEVICE.sub("", file.stem))):
        if re.fullmatch(r"[A-Za-z][\w.-]*\d", word.strip("-")):
            alike[re.sub(r"\d+", "#", word.strip("-"))].append(word.strip("-"))
    pairs = [words for words in alike.values() if len(words) == 2]
    return pairs[0] if len(pairs) == 1 else []


def _assumptions(files: Sequence[str], places: Sequence[str]) -> Iterator[Notice]:
    if files:
        message = f"the first host in the name of {abridge(dict.fromkeys(files), 3)} was taken for the client"
        yield Notice("note", "perftest hosts", "", message)
    if places:
        message = f"in {abridge(places, 3)}, the far NIC was taken to have the same name as the near one"
        yield Notice("note", "perftest NICs", "", message, "give the far side's output too if it has not")


# Rounds


class _Kind(NamedTuple):
    """What two runs must share for their results to be compared."""

    verb: str
    both_ways: bool
    connection: str
    queue_pairs: str
    on_gpu: bool

    def __str__(self) -> str:
        both_ways, memory = " -b" if self.both_ways else "", " from GPU memory" if self.on_gpu else ""
        return f"ib_{self.verb}_bw{both_ways} -c {self.connection} -q {self.queue_pairs}{memory}"


def transfers_run(transfers: Sequence[Transfer], topology: Topology | None, notices: Sequence[Notice]) -> Run:
    """Return the run that the transfers make together, with notices about their files."""
    said = [*notices, *_name_sides(transfers, topology)]
    outputs = {_identity(transfer.local, transfer.remote): transfer for transfer in transfers}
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
        if notice := _why_not_analyzed(transfer, topology):
            said.append(notice)
        else:
            kinds.setdefault(_kind(transfer), []).append(transfer)
    said += _comparison_notices(kinds)
    rounds, logged = [], []
    for step, like in enumerate(kinds.values()):
        for number, transfer in enumerate(like):
            near, far = (index[_label(side, topology)] for side in (transfer.local, transfer.remote))
            rounds.append(_round(Key(step=step, round=number), transfer, near, far))
            far_side = (
                outputs.get(_identity(transfer.remote, transfer.local)) if transfer.remote.queue else None
            )
            ends = _end(near, transfer), _end(far, far_side)
            like_it = _kind(transfer)._replace(queue_pairs="")
            logged.append(log_clues.LoggedRun(like_it, float(rounds[-1].gbytes_per_s[0]), ends))
    said += log_clues.clues_in(logged, view)
    return build_run("perftest", view, index.values(), rounds, said)


def _comparison_notices(kinds: Mapping[_Kind, Sequence[Transfer]]) -> Iterator[Notice]:
    """Say where runs could not be compared with the rest."""
    if len(kinds) < 2:
        return
    yield unlike_runs((kind, len(like)) for kind, like in kinds.items())
    for kind, like in kinds.items():
        if len(like) == 1 and any(len(others) > 1 for others in kinds.values()):
            yield not_compared(like[0].place, kind)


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


def _identity(local: Side, remote: Side) -> tuple[str | None, ...]:
    """Return what tells one side's output of a run from all others."""
    return local.address, local.queue, remote.address, remote.queue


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


def _why_not_analyzed(transfer: Transfer, topology: Topology | None) -> Notice | None:
    def reason(tag: str, message: str, action: str) -> Notice:
        return Notice("incomplete", tag, "", f"{transfer.place}: {message}", action)

    near, far = (_label(side, topology).partition("/")[0] for side in (transfer.local, transfer.remote))
    if transfer.errors and not transfer.rows and not transfer.remote.queue:
        fix = said.fix if (said := _explained(transfer)) else None
        return reason("died", f"the run never started: {_quoted(transfer)}", fix or "run it again")
    if not (near and far):
        return reason("unnamed", "nothing names this run's two hosts", _NAME_THEM)
    if near == far:
        return Notice(
            "note", "loopback", "", f"{transfer.place}: both sides ran on {near}, so it was not analyzed"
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
        return reason("dual port", "the bandwidth is the sum of two ports", "run it again without -O")
    if max(transfer.rows)[0] < SMALLEST_ANALYZED_BYTES:
        message = f"no message reached {format_size(SMALLEST_ANALYZED_BYTES)}, so it says little of the link"
        return reason("small messages", message, "run it again with -s 1048576")
    return None


def _failed(transfer: Transfer) -> bool:
    """Tell whether the transfer itself failed. After a result, other errors come from tidying up."""
    lost = any("Completion with error" in error for error in transfer.errors)
    return lost or (bool(transfer.errors) and not transfer.rows)


def _explained(transfer: Transfer) -> Explanation | None:
    errors = "; ".join(transfer.errors)
    if status := _STATUS.search(errors):
        return explain_status(int(status[1]), status[0], transfer.on_gpu)
    return next(
        (said._replace(words=words) for words, said in _KNOWN_ERRORS.items() if words in errors), None
    )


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
    stated = transfer.settings.get("Number of qps", "")
    queue_pairs = [int(stated) if re.fullmatch("[0-9]{1,5}", stated) else 0] * len(flows)
    if _failed(transfer):
        detail = f"{transfer.place}: {_quoted(transfer)}"
        return round_of_one_pair(key, flows, [], Status.FAILED, detail, queue_pairs)
    sweep = list(_sweep(transfer))
    status = Status.OK if sweep[-1][1] else Status.TIMED_OUT
    return round_of_one_pair(key, flows, sweep, status, "", queue_pairs)


def _end(endpoint: int, output: Transfer | None) -> log_clues.End:
    """Describe one side of a run, from its own output if that was given."""
    if output is None:
        return log_clues.End(endpoint, {})
    side = output.local
    link_local = (side.address or "").startswith("fe80-")
    printed = {name: output.settings[key] for key, name in _PRINTED.items() if key in output.settings}
    if output.rows:
        printed[log_clues.MESSAGE_SIZE] = format_size(max(output.rows)[0])
    one_queue_pair = printed.get(log_clues.QUEUE_PAIRS) == "1" and "bond" in (side.device or "")
    return log_clues.End(
        endpoint,
        output.flags | printed,
        _explained(output),
        link_local_gid=link_local and output.settings.get("Link type") == "Ethernet",
        one_queue_pair_on=side.device if one_queue_pair and side.device else "",
    )
