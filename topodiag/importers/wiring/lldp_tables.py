"""A switch's own table of LLDP neighbours. Vendors differ in the headings and the order of its columns."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from os import PathLike

from topodiag.csvfile import heading_key
from topodiag.errors import InputError
from topodiag.importers.terminal import Output, outputs
from topodiag.importers.wiring.neighbours import MAC_ADDRESS, Neighbour
from topodiag.importers.wiring.survey import MAX_LINE_LENGTH, NOTHING, in_full
from topodiag.units import parse_speed

# Of two headings in one table that give the same thing, the earlier one here is taken: Cisco's `Device ID` is
# a name, and Onyx's an address beside its `System Name`.
_HEADINGS = {
    "interface": "Local Interface, Local Intf, Local Port, Loc PortID, Interface, Port, Name",
    "name": """System Name, Neighbor System Name, Sys Name, Neighbor Device ID, Neighbor Device, Neighbor Dev,
        Remote Device, Remote Host, Rem Host Name, Device ID""",
    "port": """Neighbor Port ID, Neighbor Port, Neighbor Interface, Neighbor Intf, Remote Port ID,
        Remote Port, Rem Port Id, Port ID, Port info""",
    "description": "Remote Port Descr, Port Descr, Port Desc",
    "capability": "Capability",
    "speed": "Speed",
    "ttl": "TTL, Hold-time, Exptime(s), Exptime",
    "summary": "Summary",
    "other": """Chassis ID, Rem Chassis Id, Neighbor Chassis ID, Parent Interface, Admin Status, Oper Status,
        Neighbor First Message, Neighbor Last Update""",
}
_MEANINGS = {
    heading_key(heading): (meaning, rank)
    for meaning, headings in _HEADINGS.items()
    for rank, heading in enumerate(headings.split(","))
}
_LONGEST_HEADING = 3
"""In words."""
_NEEDED = {"interface", "name", "port"}
_SIGN = re.compile(r"^[^\n,;]{0,200}?port[ -]?(?:id|info)|neighbor (?:port|int)|remote ?port", re.I | re.M)

_RULE = re.compile(r"[\s=+-]++")
_CHUNK = re.compile(r"\S++(?: \S++)*+")
_INTERFACE = re.compile(r"(?:\d{0,3}[A-Za-z][A-Za-z-]{0,30}? ?)?\d[\w/:.-]*+")
_CAPABILITIES = re.compile(r"[A-Z](?:[ ,]{0,2}[A-Z])*+")
_TOTAL = re.compile(r"\s*total entries displayed: *+(\d{1,9})", re.I)
_UNSAID = NOTHING | {"not advertised"}
_ADDRESS = re.compile(r"(?:IP|Address): ++([\w.:/]++)")
_UNRULED = re.compile(r"^\+(?= [a-z])|\|")
"""NVUE's mark on a configured interface, and SR Linux's frame."""


@dataclass
class Table:
    """What one switch lists."""

    machine: str
    """Empty if the file does not name it."""
    neighbours: list[Neighbour] = field(default_factory=list)
    addresses: list[tuple[str, str]] = field(default_factory=list)
    """Its own interfaces', where the table has them."""


def has_table(start: str) -> bool:
    """Tell whether the start of a file has the header of such a table."""
    return bool(_SIGN.search(start)) and any(
        _Columns.of(line) for output in outputs(start) for _, line in output.lines
    )


def read_tables(text: str, file: str | PathLike[str]) -> Iterator[Table]:
    """Yield the tables in a file."""
    for output in outputs(text):
        if table := _table(output, file):
            yield table


class _Columns:
    """What each column of a table gives, and where it starts."""

    def __init__(self, meanings: Sequence[str], starts: Sequence[int]) -> None:
        self.meanings, self.starts = meanings, starts

    @classmethod
    def of(cls, header: str) -> "_Columns | None":
        """Return the columns of a line, if it is the header."""
        if not _SIGN.search(header := _spaced(header)) or "," in header:
            return None
        found = []
        for chunk in _CHUNK.finditer(header):
            words = list(re.finditer(r"\S+", chunk[0]))
            while words:
                keys = {
                    n: heading_key("".join(w[0] for w in words[:n])) for n in range(_LONGEST_HEADING, 0, -1)
                }
                length = next((n for n, key in keys.items() if key in _MEANINGS), 1)
                found.append((*_MEANINGS.get(keys[length], ("other", 0)), chunk.start() + words[0].start()))
                del words[:length]
        best = {meaning: start for meaning, _, start in sorted(found, key=lambda own: -own[1])}
        if not best.keys() >= _NEEDED:
            return None
        meanings = [meaning if best[meaning] == start else "other" for meaning, _, start in found]
        return cls(meanings, [start for _, _, start in found])

    def take_rule(self, line: str) -> None:
        """Go by the dashes under the headings, which EOS centres over them."""
        if len(starts := [dashes.start() for dashes in re.finditer("-+", line)]) == len(self.starts):
            self.starts = starts

    def cells(self, line: str) -> dict[str, str] | None:
        """Return a row's cells: by its gaps, by the columns' places, or by words if the spacing is lost."""
        cuts = self.starts[1:]
        placed = [line[a:b].strip() for a, b in pairwise([0, *cuts, len(line) + 1])]
        torn = [cut for cut in cuts if cut < len(line) and " " not in line[cut - 1 : cut + 1]]
        # Cisco lets a long name run into the interface.
        is_aligned = "  " in line and (not torn or (torn == cuts[:1] and self.meanings[0] == "name"))
        for cells in _CHUNK.findall(line), placed if is_aligned else [], self._words(line):
            if len(cells) == len(self.meanings):
                row = dict(zip(self.meanings, cells, strict=True))
                if _INTERFACE.fullmatch(row["interface"]) and _is_plausible(row):
                    return row
        return (
            {"summary": placed[-1], "interface": placed[0]}
            if is_aligned and "summary" in self.meanings
            else None
        )

    def _words(self, line: str) -> list[str]:
        """Return a row's words, with the cells that may be empty or hold spaces put right."""
        words = line.split()
        if "capability" in self.meanings:
            place = self.meanings.index("capability")
            if not _CAPABILITIES.fullmatch("".join(words[place : place + 1])):
                words.insert(place, "")
        if self.meanings[-1] == "description":
            last = len(self.meanings) - 1
            words[last:] = [" ".join(words[last:])]
        return words


def _spaced(line: str) -> str:
    return _UNRULED.sub(" ", line[:MAX_LINE_LENGTH].replace("\t", " \t").expandtabs())


def _is_plausible(row: dict[str, str]) -> bool:
    capability = row.get("capability", "").replace("N/A", "")
    return row.get("ttl", "0").isdecimal() and (not capability or bool(_CAPABILITIES.fullmatch(capability)))


def _table(output: Output, file: str | PathLike[str]) -> Table | None:
    table, columns, wrapped = Table(output.machine), None, ""
    for number, whole in output.lines:
        line = _spaced(whole)
        if header := _Columns.of(whole):  # a pager may repeat it
            columns = header
        elif columns is None:
            continue
        elif _RULE.fullmatch(line):
            columns.take_rule(line)
        elif line.lower().startswith("chassis id:"):
            raise InputError(
                "this is the long form of the LLDP table", "save it without `detail`", file, number
            )
        elif total := _TOTAL.match(line):
            if int(total[1]) > len(table.neighbours):
                problem = f"the table should have {total[1]} rows, but has {len(table.neighbours)}"
                raise InputError(problem, "save the whole output, with paging off", file, number)
        elif columns.meanings[0] == "name" and len(line.split()) == 1:
            wrapped = line.strip()  # NX-OS gives a long name a line of its own
        elif row := columns.cells(line) or (wrapped and columns.cells(f"{wrapped} {line.strip()}")):
            _add(table, row, wrapped if "capability" in row else "", file, number)
            wrapped = ""
        elif any(map(_is_like_a_port, line.split()[:2])):
            raise _damaged(file, number)
    return table if columns else None


def _is_like_a_port(word: str) -> bool:
    """Tell the start of a row from that of a remark under the table."""
    return word[0].isalpha() and bool(_INTERFACE.fullmatch(word))


def _damaged(file: str | PathLike[str], line: int) -> InputError:
    problem = "this row of the LLDP table is cut short, or does not fit its header"
    return InputError(problem, "save the whole output, unwrapped", file, line)


def _add(table: Table, row: dict[str, str], wrapped: str, file: str | PathLike[str], line: int) -> None:
    said = {meaning: "" if cell.lower() in _UNSAID else cell for meaning, cell in row.items()}
    # EOS and NX-OS shorten the names of their own ports, and not of their neighbours'.
    interface = in_full(said["interface"]) if "ttl" in row else said["interface"]
    if address := _ADDRESS.search(said.get("summary", "")):
        table.addresses.append((interface, address[1]))
    name, port = said.get("name") or wrapped, said.get("port", "")
    if not (name or port):  # Cumulus lists every interface
        return
    if not row.get("port"):
        raise _damaged(file, line)
    neighbour = Neighbour(interface, name=name, port=port, port_description=said.get("description", ""))
    neighbour.port_is_mac = bool(MAC_ADDRESS.fullmatch(port))
    if said.get("capability") == "S":
        neighbour.capabilities.add("station")
    with suppress(InputError):
        neighbour.gbytes_per_s = parse_speed(said.get("speed", ""))
    table.neighbours.append(neighbour)
