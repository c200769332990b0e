"""InfiniBand's counter tools.

`ibqueryerrors` prints a line for each port that has errors or, with `--counters`, for every port's traffic.
`perfquery`, with or without `-x`, prints a heading with a LID and a port, then a line for each counter.
"""

import re
from os import PathLike

from topodiag.errors import InputError
from topodiag.importers.counters.reading import Format, Port, Reading, Sweep
from topodiag.importers.wiring.infiniband import guid
from topodiag.importers.wiring.survey import MAX_LINE_LENGTH

_SWEEP_TOOL = "ibqueryerrors"
_FLAGS = re.I | re.A
_SWEEP_SIGN = re.compile(
    r"^[ \t]*+(?:guid 0x[0-9a-f]++ ++port |## ++summary: ++\d++ nodes checked)", _FLAGS | re.M
)

_SWEEP_HEADING = re.compile(r'(errors|data counters) for (?:0x[0-9a-f]++ )?"(.*)"', _FLAGS)
_PORT = re.compile(r"guid 0x([0-9a-f]{1,16}) port (all|\d{1,3}):(.*)", _FLAGS)
_SWEEP_COUNTER = re.compile(r" ?\[(\w++) ==? (\d{1,20})(?: \([^()\[\]]*+\))?\]", _FLAGS)
_CHECKED = re.compile(r"## (\d{1,9}) ports checked", _FLAGS)
_FAILED = re.compile(r"## (\d{1,9}) pma query failures", _FLAGS)
_PERFQUERY_SIGN = re.compile(r"^[ \t]*+# *+port (?:extended )?counters:", _FLAGS | re.M)

_PERFQUERY_HEADING = re.compile(r"# ?port (extended )?counters: lid (\d{1,5}) port (\d{1,3})\b.*", _FLAGS)
_PERFQUERY_COUNTER = re.compile(r"(\w++): ?\.*+ ?(\d{1,20}|0x[0-9a-f]++)", _FLAGS)
_ALL_PORTS = 255


def _read_ibqueryerrors(text: str, file: str | PathLike[str]) -> list[Reading]:
    """Return a reading for each time that the tool was run. Each ends with its summary."""
    readings, listing = [], _Listing(file)
    for number, whole in enumerate(text.split("\n"), 1):
        line = " ".join(whole[:4000].split())
        if listing.checked is not None and line and not _continues_summary(line):
            readings.append(listing.reading())
            listing = _Listing(file)
        listing.add(line, number)
    return [*readings, listing.reading()] if listing.ports or listing.checked is not None else readings


def _continues_summary(line: str) -> bool:
    return line.startswith(("##", "[")) and not line.lower().startswith("## summary")


class _Listing:
    """The lines of one run of the tool."""

    def __init__(self, file: str | PathLike[str]) -> None:
        self._file, self._description, self._of_traffic = file, "", False
        self._thresholds: dict[str, int] = {}
        self._suppressed: list[str] = []
        self.ports: dict[Port, dict[str, float]] = {}
        self.checked: int | None = None

    def add(self, line: str, number: int) -> None:
        if heading := _SWEEP_HEADING.fullmatch(line):
            self._description, self._of_traffic = heading[2], heading[1].lower() != "errors"
        elif (port := _PORT.fullmatch(line)) and not _SWEEP_COUNTER.sub("", port[3]):
            if port[2].isdecimal():  # `port ALL` repeats the sum
                where = Port(guid(port[1]), str(int(port[2])), self._description)
                self.ports[where] = {name: int(value) for name, value in _SWEEP_COUNTER.findall(port[3])}
        elif checked := _CHECKED.match(line):
            self.checked = int(checked[1])
        elif failed := _FAILED.match(line):
            self.checked = max((self.checked or 0) - int(failed[1]), 0)
        elif line.lower().startswith("## thresholds"):
            self._thresholds = {name: int(value) for name, value in _SWEEP_COUNTER.findall(line)}
        elif line.lower().startswith("## suppressed:"):
            self._suppressed = line.split()[2:]
        elif line.lower().startswith("guid 0x") or _SWEEP_COUNTER.match(line):
            problem = "this line of ibqueryerrors output is cut short or damaged"
            raise InputError(problem, "save the whole output, unwrapped", self._file, number)

    def reading(self) -> Reading:
        if self._of_traffic:
            return Reading(self._file, f"{_SWEEP_TOOL} --counters", self.ports)
        sweep = Sweep(self.checked or 0, self._thresholds, self._suppressed)
        return Reading(self._file, _SWEEP_TOOL, self.ports, sweep=sweep)


def _read_perfquery(text: str, file: str | PathLike[str]) -> list[Reading]:
    """Return a reading for each heading, but for those that add up all of a switch's ports."""
    readings: list[Reading] = []
    counters: dict[str, float] | None = None
    for number, whole in enumerate(text.split("\n"), 1):
        line = " ".join(whole[:MAX_LINE_LENGTH].split())
        if heading := _PERFQUERY_HEADING.fullmatch(line):
            counters = {}
            if int(heading[3]) != _ALL_PORTS:
                port = Port(f"lid {int(heading[2])}", str(int(heading[3])))
                readings.append(
                    Reading(file, "perfquery -x" if heading[1] else "perfquery", {port: counters})
                )
        elif counters is not None and (counter := _PERFQUERY_COUNTER.fullmatch(line)):
            if counter[2].isdecimal():
                counters[counter[1]] = int(counter[2])
        elif _PERFQUERY_SIGN.match(line) or re.match(r"\w+:\.\.", line):
            problem = "this line of perfquery output is damaged, or names no LID and port"
            raise InputError(problem, "save the whole output of `perfquery -x LID PORT`", file, number)
    if not readings:
        raise InputError("perfquery added up all ports", "query each port, or use `perfquery -l -a`", file)
    return readings


IBQUERYERRORS = Format("ibqueryerrors", _read_ibqueryerrors, _SWEEP_SIGN)
PERFQUERY = Format("perfquery", _read_perfquery, _PERFQUERY_SIGN)
