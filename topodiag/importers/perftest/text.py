"""Find the runs in what perftest printed, among prompts and other programs' lines."""

import ipaddress
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from topodiag.errors import InputError

SIGN = re.compile(r"BW (?:Multicast )?Test|BW average\[")
_LONGEST_LINE = 1000
_TITLE = re.compile(r"(?:RDMA_)?(Write|Read|Send)\w* ((?:Bidirectional )?)(?:Post List )?BW Test")
_OTHER_TITLE = re.compile(r"(?:Latency|BW) (?:\w+ )?Test\s*$")
_SETTING = re.compile(r"(Device|Dual-port|Number of qps|Connection type|TX depth)\s*+:\s*+([\w.-]+)")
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
        self._run, self._titled, self._gbytes, self._awaits_gid = (
            Transfer(self._file, number),
            False,
            None,
            None,
        )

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
        problem = "several programs wrote to this file at once, so their figures cannot be told apart"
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
