"""Say in one line what holds for many endpoints, moments or steps."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from topodiag.hostrange import abridge, natural_key
from topodiag.topology.model import Topology

MOST_LISTED = 6
MOST_REMARKS = 40
_FIGURE = re.compile(r"[0-9][0-9.,]*")


class Remarks:
    """What the steps remarked. Of remarks that differ only in their figures, the latest step's stand."""

    def __init__(self) -> None:
        self._lines: dict[str, list[str]] = {}

    def add(self, lines: Iterable[str]) -> None:
        """Take in one step's remarks."""
        alike: dict[str, list[str]] = {}
        for line in lines:
            alike.setdefault(_FIGURE.sub("", line), []).append(line)
        room = len(self._lines) < MOST_REMARKS
        self._lines |= {words: lines for words, lines in alike.items() if room or words in self._lines}

    def lines(self) -> list[str]:
        """Return the remarks kept."""
        return [line for lines in self._lines.values() for line in lines]


def listed(items: Sequence[str], most: int = MOST_LISTED) -> str:
    """Join the first few items, and count the rest."""
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def counted(number: int, noun: str) -> str:
    """Return `1 cycle` or `2 cycles`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def when(time: float) -> str:
    """Write a moment the same way on every machine."""
    try:
        return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    except (OverflowError, OSError, ValueError):
        return "an unknown time"


def name_endpoints(topology: Topology, endpoints: Iterable[int]) -> str:
    """Name whole nodes as a host range, and the other endpoints by rail."""
    chosen = [topology.endpoints[i] for i in sorted(set(map(int, endpoints)))]
    present, size = Counter(e.node for e in chosen), Counter(e.node for e in topology.endpoints)
    whole = [node for node, count in present.items() if count == size[node] and len(chosen) > 1]
    named = set(whole)
    others = sorted((e for e in chosen if e.node not in named), key=lambda e: natural_key(e.rail))
    return abridge([*whole, *(endpoint.label for endpoint in others)], MOST_LISTED)
