"""The counters of RoCE sites: `ethtool -S` and `rdma statistic` on hosts, and SONiC's tables on switches.

None of them names its machine, so a prompt or the file's name has to. `probe/counter_kinds.py` knows each
driver's names; the hundreds of others, such as those of single queues, are dropped.
"""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from topodiag.errors import InputError
from topodiag.importers.counters.reading import Format, Port, Reading
from topodiag.importers.terminal import Output, outputs
from topodiag.probe.counter_kinds import kind_of, with_bytes_by_class

_Counters = dict[str, float]
_Table = tuple[str, dict[str, _Counters]]
"""The name of what printed it, and each port's counters."""

_ETHTOOL_SIGN = re.compile(
    r"NIC statistics:|Standard stats for |^[\w.: \t-]{0,99}?\b(?:[rt]x|link)_[\w.]++:[ \t]++\d++[ \t]*+$",
    re.I | re.M,
)
_ETHTOOL_HEADING = re.compile(r"NIC statistics:|Standard stats for (\S+):", re.I)
_ETHTOOL_COUNTER = re.compile(r"\s*+([\w.-]++)\s*+:\s*+(\S*+)(?:\s++\D.*)?", re.A)
_INTERFACE = re.compile(r"\bethtool\b[^|;]*? (?:-S|--statistics) ++(\w[\w.-]*+)")

_RDMA_SIGN = re.compile(r'\blink[ \t]++\S+/\d++\s|"ifname"\s*+:', re.I)
_RDMA_LINK = re.compile(r"(\S+)/(\d{1,3})", re.A)

_SONIC_SIGN = re.compile(r'\bIFACE\s++STATE\b|\bPort\s++[RT]x\s++PFC0|"(?:RX_ERR|FEC_UNCORR)"\s*+:', re.I)
_SONIC_HEADING = re.compile(r"(?:IFACE(?= STATE )|PORT ([RT]X)(?= PFC0)) (.*)")
_SONIC_PORT = re.compile(r"[a-z][a-z-]*+\d[\w/.-]*+", re.I)
_SECOND_WORD = re.compile(r" (?:[KMG]?B/S|\(\S*\))(?= |$)")
"""Of a rate such as `653.87 MB/s`, and of `FLR(P) (Accuracy)` and its cells."""
_SONIC_NUMBER = re.compile(r"\d{1,20}|\d{1,3}(?:,\d{3}){1,6}|\d\.\d{1,9}E[-+]\d{1,3}", re.I | re.A)
_STATES = ("U", "D", "X")
"""Up, down and disabled."""
_JSON_START = re.compile(r'\s*+[\[{]\s*+(?:[{"]|$)')
_COUNT = re.compile(r"\d{1,20}", re.A)


def _read(text: str, file: Path) -> list[Reading]:
    """Return a reading for each table. A port that one command lists twice may be two machines'."""
    readings = []
    for output in outputs(text):
        printed, seen = "\n".join(line for _, line in output.lines), set[tuple[str, str]]()
        readers = (read for sign, read in _READERS if sign.search(printed))
        for tool, table in (table for read in readers for table in read(output, file)):
            ports = {Port(output.machine, name): counters for name, counters in table.items() if counters}
            listed = {(tool, port.number) for port in ports}
            if listed & seen:
                raise _unnamed_repeat(tool, file)
            seen |= listed
            if ports:
                readings.append(
                    Reading(file, tool, ports, named_by_file=True, by_interface=tool == "ethtool")
                )
    return readings


def _unnamed_repeat(tool: str, file: Path) -> InputError:
    problem = f"several outputs of {tool} follow each other, with nothing to say which port each is"
    return InputError(problem, "give each a file, or keep each one's prompt and command above it", file)


def _damaged(tool: str, file: Path, line: int) -> InputError:
    problem = f"this output of {tool} is cut short or damaged"
    return InputError(problem, "save the whole output, unwrapped", file, line)


def _json(output: Output, tool: str, file: Path) -> Any:
    """Return the document in an output; None if the output is text."""
    starts = (i for i, (_, line) in enumerate(output.lines) if _JSON_START.match(line))
    if (start := next(starts, None)) is None:
        return None
    text = "\n".join(line for _, line in output.lines[start:]).lstrip()
    try:
        document, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        raise _damaged(tool, file, output.lines[start][0]) from None
    if "{" in text[end:]:
        raise _unnamed_repeat(tool, file)
    return document


def _ethtool(output: Output, file: Path) -> Iterator[_Table]:
    """Read `name: count` on each line. The heading may have been lost to `grep`."""
    asked = _INTERFACE.search(output.command)
    interface, counters = asked[1] if asked else "", _Counters()
    for number, line in output.lines:
        if heading := _ETHTOOL_HEADING.fullmatch(line.strip()):
            yield "ethtool", {interface: with_bytes_by_class(counters)}
            interface, counters = heading[1] or interface, {}
        elif (counter := _ETHTOOL_COUNTER.fullmatch(line)) and kind_of(counter[1]):
            if not _COUNT.fullmatch(counter[2]):
                raise _damaged("ethtool", file, number)
            if counter[1] == next(iter(counters), None):
                raise _unnamed_repeat("ethtool", file)
            counters[counter[1]] = int(counter[2])
    yield "ethtool", {interface: with_bytes_by_class(counters)}


def _rdma(output: Output, file: Path) -> Iterator[_Table]:
    """Read `link DEVICE/PORT` and then names and counts in turn, over any number of lines."""
    tool, table = "rdma statistic", dict[str, _Counters]()
    document = _json(output, tool, file)
    try:
        words = list(_rdma_words(output) if document is None else _rdma_json_words(document, output))
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError):
        raise _damaged(tool, file, output.lines[0][0]) from None
    counters: _Counters | None = None
    for (number, name), (_, value) in zip(words, [*words[1:], (0, "")], strict=False):
        if name.lower() == "link" and (link := _RDMA_LINK.fullmatch(value)):
            nic = link[1] if link[2] == "1" else f"{link[1]}:{link[2]}"
            if nic in table:
                raise _unnamed_repeat(tool, file)
            counters = table[nic] = {}
        elif name == "cntn" and counters is not None:
            remedy = "save the output of `rdma statistic show`, without `qp`"
            raise InputError("these are the counters of single queue pairs", remedy, file, number)
        elif counters is not None and kind_of(name) and not name.endswith(":"):
            if not _COUNT.fullmatch(value):
                raise _damaged(tool, file, number)
            counters[name] = int(value)
    yield tool, table


def _rdma_words(output: Output) -> Iterator[tuple[int, str]]:
    return ((number, word) for number, line in output.lines for word in line.split())


def _rdma_json_words(document: Any, output: Output) -> Iterator[tuple[int, str]]:
    for link in document:
        (device,) = link["ifname"].split()
        pairs = ("link", f"{device}/{int(link['port'])}"), *link.items()
        yield from ((output.lines[0][0], str(word)) for pair in pairs for word in pair)


def _sonic(output: Output, file: Path) -> Iterator[_Table]:
    """Read `show interfaces counters`, its `errors` and `fec-stats`, and `show pfc counters`."""
    if (document := _json(output, "SONiC", file)) is not None:
        try:
            rows = {port: _sonic_row(cells.items()) for port, cells in document.items()}
        except (AttributeError, ValueError):
            raise _damaged("SONiC", file, output.lines[0][0]) from None
        yield _sonic_tool([name for cells in document.values() for name in cells]), rows
        return
    columns, table = list[str](), dict[str, _Counters]()
    for number, line in output.lines:
        port = line.split()[0]
        words = _SECOND_WORD.sub("", " ".join(line.upper().split()))
        if heading := _SONIC_HEADING.fullmatch(words):
            yield _sonic_tool(columns), table
            way = f"_{heading[1]}" if heading[1] else ""
            columns, table = [name + way for name in heading[2].split()], {}
        elif columns and _SONIC_PORT.fullmatch(port):
            if port in table:
                raise _unnamed_repeat("SONiC", file)
            try:
                table[port] = _sonic_row(zip(columns, words.split()[1:], strict=True))
            except ValueError:
                raise _damaged("SONiC", file, number) from None
    yield _sonic_tool(columns), table


def _sonic_tool(columns: list[str]) -> str:
    """Name a table by its columns. Each is saved and cleared apart from the others."""
    kinds = {"FEC_UNCORR": "FEC table", "PFC0_RX": "PFC table (Rx)", "PFC0_TX": "PFC table (Tx)"}
    return f"SONiC's {next((kinds[name] for name in kinds if name in columns), 'port counters')}"


def _sonic_row(cells: Iterable[tuple[str, object]]) -> _Counters:
    counters = _Counters()
    for name, cell in cells:
        if name == "STATE" and cell in _STATES:
            counters |= {"link_enabled": int(cell != "X"), "link_up": int(cell == "U")}
        elif kind_of(name) and cell != "N/A":
            if not _SONIC_NUMBER.fullmatch(text := str(cell)):
                raise ValueError(cell)
            counters[name] = float(text) if "." in text else int(text.replace(",", ""))
    return counters


_READERS = (_ETHTOOL_SIGN, _ethtool), (_RDMA_SIGN, _rdma), (_SONIC_SIGN, _sonic)
FORMAT = Format(
    "ethtool -S, rdma statistic, SONiC's counters",
    _read,
    re.compile("|".join(sign.pattern for sign, _ in _READERS), re.I | re.M),
)
