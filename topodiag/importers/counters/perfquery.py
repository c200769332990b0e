"""`perfquery`, with or without `-x`: a heading with a LID and a port, then a line for each counter."""

import re
from os import PathLike

from topodiag.errors import InputError
from topodiag.importers.counters.reading import Port, Reading
from topodiag.importers.wiring.survey import MAX_LINE_LENGTH

_FLAGS = re.I | re.A
SIGN = re.compile(r"^[ \t]*+# *+port (?:extended )?counters:", _FLAGS | re.M)

_HEADING = re.compile(r"# ?port (extended )?counters: lid (\d{1,5}) port (\d{1,3})\b.*", _FLAGS)
_COUNTER = re.compile(r"(\w++): ?\.*+ ?(\d{1,20}|0x[0-9a-f]++)", _FLAGS)
_ALL_PORTS = 255


def read(text: str, file: str | PathLike[str]) -> list[Reading]:
    """Return a reading for each heading, but for those that add up all of a switch's ports."""
    readings: list[Reading] = []
    counters: dict[str, float] | None = None
    for number, whole in enumerate(text.split("\n"), 1):
        line = " ".join(whole[:MAX_LINE_LENGTH].split())
        if heading := _HEADING.fullmatch(line):
            counters = {}
            if int(heading[3]) != _ALL_PORTS:
                port = Port(f"lid {int(heading[2])}", str(int(heading[3])))
                readings.append(Reading(file, "perfquery" + " -x" * bool(heading[1]), {port: counters}))
        elif counters is not None and (counter := _COUNTER.fullmatch(line)):
            if counter[2].isdecimal():
                counters[counter[1]] = int(counter[2])
        elif SIGN.match(line) or re.match(r"\w+:\.\.", line):
            problem = "this line of perfquery output is damaged, or names no LID and port"
            raise InputError(problem, "save the whole output of `perfquery -x LID PORT`", file, number)
    if not readings:
        raise InputError("perfquery added up all ports", "query each port, or use `perfquery -l -a`", file)
    return readings
