"""Read InfiniBand switches' forwarding tables, and match them to a topology's switches and endpoints.

All four formats give a heading, then a row for each LID:

    Unicast lids [0x0-0x118] of switch Lid 73 guid 0x0002c90300000d40 (MF0;leaf3:MQM8700/U1):
    0x0004 021 : (Channel Adapter portguid 0x0002c90300000101: 'gpu003 mlx5_5')      dump_fts, ibroute
    0x0004 021 # Channel Adapter portguid 0x0002c90300000101: 'gpu003 mlx5_5'        opensm-lfts.dump

    dump_ucast_routes: Switch 0x0002c90300000d40
    0x0004 : 021  : 03   : yes                                                       .fdbs

A dump of 16,384 endpoints has 22 million rows, so it is read in pieces and its rows are parsed as arrays.
"""

import gzip
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from topodiag.arrays import Bools, Bytes, Ints
from topodiag.errors import InputError
from topodiag.hostrange import abridge, natural_key
from topodiag.importers.wiring.infiniband import switch_name
from topodiag.messages import counted
from topodiag.textfile import read_text
from topodiag.topology.fabric import NO_HOP, Fabric, hops_by_port
from topodiag.topology.model import Topology
from topodiag.topology.routes import survey_of
from topodiag.topology.tables import NO_ROUTE, Tables

_OWN_DUMP = "give --topology the same subnet's `ibnetdiscover` output, or a topology imported from it"

MAX_BYTES = 16 * 2**30
_EDITED_BYTES = 32 * 2**20
"""A larger file is taken to be as its tool wrote it, and not saved by an editor in another encoding."""
_PIECE_BYTES = 8 * 2**20
_MAX_LINE = 1000
_MAX_OTHER_LINES = 1_000_000
_LAST_UNICAST_LID = 0xBFFF

_UNREAD_BLOCK = re.compile(rb"SubnGet\(LFT\) failed(?: on switch '([^\n']{0,200})')?")
"""What `dump_fts` says on stderr, before it prints zeros or the block before as if it had read them."""
_FLAGS = re.I | re.A
_HEADING = re.compile(
    r"unicast\s+lids\s.*?\bguid\s+0x(?P<guid>[0-9a-f]{1,16})\b\s*(?:\('?(?P<description>.*?)'?\):?$)?"
    r"|dump_ucast_routes:\s*switch\s+0x(?P<bare>[0-9a-f]{1,16})\b",
    _FLAGS,
)
_ROW = re.compile(r"0x([0-9a-f]{1,4})(?:\s*:\s*|\s+)(?:(\d{1,3})(?=\s|:)|(\d{3})$|unreachable)", _FLAGS)
_FOOT = re.compile(r"\d+\s+(?:valid\s+)?lids\s+dumped", _FLAGS)
_DESTINATION = re.compile(r"portguid\s+0x([0-9a-f]{1,16})(?::\s*'(.*)')?", _FLAGS)

_DIGIT = np.full(256, 99, np.uint8)
for _digits in (b"0123456789abcdef", b"0123456789ABCDEF"):
    _DIGIT[list(_digits)] = range(16)
_ROW_WIDTH = len("0x0004 : 021 ")


def with_routes(topology: Topology, paths: Sequence[Path]) -> Topology:
    """Return a topology with the tables that `--routes` names: one reading, or one before and one after."""
    check_readings(paths)
    if not paths:
        return topology
    before, *after = (read_tables(path, topology) for path in paths)
    return with_tables(topology, before.beside(after[0]) if after else before)


def check_readings(paths: Sequence[Path]) -> None:
    """Refuse more readings than one before a run and one after it."""
    if len(paths) > 2:
        remedy = (
            "give it once, or twice for before and after the run; a folder can hold a file for each switch"
        )
        raise InputError(f"--routes is given {len(paths)} times", remedy)


def with_tables(topology: Topology, tables: Tables | None) -> Topology:
    """Return a topology with tables, which are flawed if their routes do not arrive over its cables."""
    fabric = Fabric(replace(topology, tables=tables))
    if tables and fabric.forwarding and (survey := survey_of(fabric)).n_broken:
        switch, endpoint = survey.broken
        port = tables.ports[switch, endpoint]
        does = "has no route" if port == NO_ROUTE else f"gives port {port}"
        flaw = (
            f"{counted(survey.n_broken, 'route')} cannot be followed over the topology's cables; for one, "
            f"{tables.switches[switch]} {does} for {tables.endpoints[endpoint]}"
        )
        return replace(topology, tables=replace(tables, flaw=flaw))
    return fabric.topology


def read_tables(path: Path, topology: Topology) -> Tables:
    """Read one dump, or a folder with one for each switch."""
    matcher, n_tables = _Matcher(Fabric(topology)), 0
    for table in _tables_in(path):
        matcher.add(table)
        n_tables += 1
    if not n_tables:
        remedy = "give the output of `dump_fts` or `ibroute`, opensm-lfts.dump, or a .fdbs file"
        raise InputError("holds no unicast forwarding table", remedy, path)
    if not matcher.by_lid:
        problem = f"none of its switches has the GUID or the name of one in the topology {topology.name!r}"
        raise InputError(problem, _OWN_DUMP, path)
    if not (matcher.endpoint_at >= 0).any():
        raise InputError(f"the topology {topology.name!r} lacks its switches' port numbers", _OWN_DUMP, path)
    return matcher.tables()


@dataclass
class _Rows:
    """Consecutive rows, and where their lines start in a piece of the file."""

    lid: Ints
    port: Ints
    start: Ints
    piece: bytes


@dataclass
class SwitchTable:
    """One switch's table."""

    guid: int
    description: str
    line: int
    rows: list[_Rows] = field(default_factory=list)

    def ports(self) -> Bytes:
        """Return the port for every LID up to the highest listed. Of two rows for one, the first holds."""
        ports = np.full(
            1 + max((rows.lid.max(initial=0) for rows in self.rows), default=0), NO_ROUTE, np.uint8
        )
        for rows in reversed(self.rows):
            ports[rows.lid[::-1]] = rows.port[::-1]
        return ports[: _LAST_UNICAST_LID + 1]

    def destinations(self, wanted: Bools) -> Iterator[tuple[int, int, str]]:
        """Yield the port, and the destination's GUID and description, for the rows with a `wanted` port."""
        for rows in self.rows:
            own = wanted[rows.port]
            for port, start in zip(rows.port[own].tolist(), rows.start[own].tolist(), strict=True):
                if found := _DESTINATION.search(_line_at(rows.piece, start)):
                    yield port, int(found[1], 16), found[2] or ""


def _tables_in(path: Path) -> Iterator[SwitchTable]:
    files = (file for file in path.glob("[!.]*") if file.is_file()) if path.is_dir() else [path]
    for file in sorted(files, key=lambda file: natural_key(file.name)):
        yield from _read_switch_tables(file)


def _guid(text: str | None) -> int | None:
    try:
        return int((text or "").replace(":", ""), 16)
    except ValueError:
        return None


class _Matcher:
    """The tables read so far, by the topology's switches."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric, topology = fabric, fabric.topology
        self._switches = tuple(switch.name for switch in topology.switches)
        self._by_guid = {_guid(switch.guid): i for i, switch in enumerate(topology.switches)}
        self._by_name = {s.name.casefold(): i for i, s in enumerate(topology.switches) if not _guid(s.guid)}
        self._endpoint_by_guid = {_guid(endpoint.guid): i for i, endpoint in enumerate(topology.endpoints)}
        hops = hops_by_port(fabric)
        far = np.r_[fabric.cable_b, fabric.cable_a, -1][hops]
        self.endpoint_at = np.where((hops != NO_HOP) & (far < fabric.n_endpoints), far, -1)
        """A matrix of switches by port numbers."""
        self.by_lid: dict[int, Bytes] = {}
        self._flaws: list[str] = []

    def add(self, table: SwitchTable) -> None:
        """Take a table, unless its switch is not the topology's."""
        switch = self._by_guid.get(table.guid, self._by_name.get(switch_name(table.description).casefold()))
        if switch is None:
            return
        ports, topology = table.ports(), self._fabric.topology
        if not np.array_equal(self.by_lid.setdefault(switch, ports), ports):
            self._flaws.append(f"they hold two different tables for {self._switches[switch]}")
        for port, guid, description in table.destinations(self.endpoint_at[switch] >= 0):
            listed = self.endpoint_at[switch, port]
            found = self._endpoint_by_guid.get(
                guid, topology.index.get("/".join(description.split()), listed)
            )
            if found != listed and not self._flaws:
                self._flaws.append(
                    f"they have {topology.labels[found]} on port {port} of {self._switches[switch]}, where "
                    f"the topology has {topology.labels[listed]}"
                )

    def tables(self) -> Tables:
        """Return the tables by endpoint. Of an endpoint's several LIDs, traffic goes to the lowest."""
        fabric, labels = self._fabric, self._fabric.topology.labels
        size = 1 + max(map(len, self.by_lid.values()))
        lid_of = np.full(fabric.n_endpoints, size - 1)
        for switch, ports in self.by_lid.items():
            lids = np.flatnonzero(self.endpoint_at[switch, ports] >= 0)
            np.minimum.at(lid_of, self.endpoint_at[switch, ports[lids]], lids)
        by_endpoint = np.full((len(self._switches), fabric.n_endpoints), NO_ROUTE, np.uint8)
        for switch, ports in self.by_lid.items():
            by_endpoint[switch] = np.pad(ports, (0, size - len(ports)), constant_values=NO_ROUTE)[lid_of]
        leaves = np.unique(fabric.leaf_of[fabric.leaf_of >= 0]) - fabric.n_endpoints
        if absent := [self._switches[leaf] for leaf in leaves.tolist() if leaf not in self.by_lid]:
            self._flaws.append(f"they hold no table for {abridge(absent)}")
        cables = np.bincount(np.r_[fabric.cable_a, fabric.cable_b])[: fabric.n_endpoints]
        if len(several := np.flatnonzero(cables > 1)):
            self._flaws.append(f"{labels[several[0]]} has several cables, and so no single route")
        return Tables(self._switches, labels, by_endpoint, next(iter(self._flaws), ""))


# A dump's text


def _read_switch_tables(path: Path) -> Iterator[SwitchTable]:
    """Yield a file's unicast tables. Lines around them, such as prompts and warnings, are passed over."""
    table: SwitchTable | None = None
    has_feet, n_others = False, 0
    for item in _rows_and_other_lines(path):
        if isinstance(item, _Rows):
            if table:
                table.rows.append(item)
            continue
        number, line = item
        heading, foot = _HEADING.search(line), _FOOT.match(line)
        if heading or foot or line.lower().startswith("multicast"):
            if table and has_feet and not foot:
                raise _cut_short(path, table.line)
            if table:
                has_feet = bool(foot)
                yield table
            guid = heading and int(heading["guid"] or heading["bare"], 16)
            table = SwitchTable(guid or 0, heading["description"] or "", number) if heading else None
        elif table and line[:2].lower() == "0x":
            problem = "this row of a forwarding table is cut short or damaged"
            raise InputError(problem, "save the tool's whole output, unwrapped", path, number)
        elif (n_others := n_others + 1) > _MAX_OTHER_LINES:
            raise InputError(
                f"over {_MAX_OTHER_LINES:,} lines are of no table", "check the path", path, number
            )
    if table and has_feet:
        raise _cut_short(path, table.line)
    if table:
        yield table


def _cut_short(path: Path, line: int) -> InputError:
    return InputError("the table that starts here is cut short", "save the tool's whole output", path, line)


def _line_at(piece: bytes, start: int) -> str:
    return piece[start : start + _MAX_LINE].partition(b"\n")[0].decode(errors="replace").strip()


def _rows_and_other_lines(path: Path) -> Iterator[_Rows | tuple[int, str]]:
    """Yield runs of rows, and between them each other line that is not blank, with its number."""
    before = 0
    for piece in _pieces(path):
        if unread := _UNREAD_BLOCK.search(piece):
            switch = (unread[1] or b"a switch").decode(errors="replace")
            problem = f"dump_fts could not read all the table of {switch}, and printed wrong ports for it"
            raise InputError(
                problem, "run it again", path, before + piece.count(b"\n", 0, unread.start()) + 1
            )
        data = np.frombuffer(piece + b"\n" * _ROW_WIDTH, np.uint8)
        start = np.r_[0, np.flatnonzero(data[: len(piece) - 1] == ord("\n")) + 1]
        lid, port, is_row = _as_printed(data[start[:, None] + np.arange(_ROW_WIDTH)])
        first = 0
        for place in [*np.flatnonzero(~is_row & (data[start] != ord("\n"))).tolist(), None]:
            line = "" if place is None else _line_at(piece, start[place])
            if row := _ROW.match(line):
                lid[place], is_row[place] = int(row[1], 16), True
                port[place] = min(int(row[2] or row[3] or NO_ROUTE), NO_ROUTE)
            elif line or place is None:
                if len(rows := first + np.flatnonzero(is_row[first:place])):
                    yield _Rows(lid[rows], port[rows], start[rows], piece)
                if place is not None:
                    first = place
                    yield before + place + 1, line
        before += len(start)


def _as_printed(text: Bytes) -> tuple[Ints, Ints, Bools]:
    """Parse the starts of lines in the tools' own columns; return LID, port, and which are such rows."""
    colon = (text[:, 7] == ord(":")) & (text[:, 8] == ord(" "))
    after = np.where(colon[:, None], text[:, 9:13], text[:, 7:11])
    lid, port = _DIGIT[text[:, 2:6]], _DIGIT[after[:, :3]]
    is_row = (text[:, 0] == ord("0")) & (text[:, 1] == ord("x")) & (text[:, 6] == ord(" "))
    is_row &= (lid < 16).all(axis=1) & (port < 10).all(axis=1) & (after[:, 3] <= ord(" "))
    return lid @ np.array([4096, 256, 16, 1]), np.minimum(port @ np.array([100, 10, 1]), NO_ROUTE), is_row


def _pieces(path: Path) -> Iterator[bytes]:
    """Yield a file's content, unpacked, in pieces of whole lines."""
    try:
        size, packed = 0, False
        if path.is_file():
            with path.open("rb") as head:
                size, packed = path.stat().st_size, head.read(2) == b"\x1f\x8b"
        if not packed and size <= _EDITED_BYTES:
            yield f"{read_text(path)}\n".encode(errors="replace")
            return
        with gzip.open(path) if packed else path.open("rb") as file:
            while piece := file.read(_PIECE_BYTES) + file.readline(_MAX_LINE):
                if max(size, file.tell()) > MAX_BYTES:
                    raise InputError(f"the file is over {MAX_BYTES >> 30} GiB", "check the path", path)
                if b"\0" in piece:
                    raise InputError("the file holds binary data", "give the tool's output as it is", path)
                yield piece
    except (OSError, EOFError, zlib.error) as error:
        problem = getattr(error, "strerror", None) or "the compressed file is cut short or damaged"
        raise InputError(problem, "check the file", path) from None
