"""Name many endpoints, or many moments, in one line."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from topodiag.hostrange import compress
from topodiag.topology.model import Topology

MOST_LISTED = 6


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
    by_suffix: dict[str, dict[str, None]] = {}
    for endpoint in chosen:
        whole = present[endpoint.node] == size[endpoint.node] and len(chosen) > 1
        by_suffix.setdefault("" if whole else f"/{endpoint.rail}", {})[endpoint.node] = None
    return listed([name_nodes(list(nodes), suffix) for suffix, nodes in sorted(by_suffix.items())])


def name_nodes(nodes: Sequence[str], suffix: str = "") -> str:
    """Name nodes as a host range, or only the first few where that is too long to read."""
    text = compress(nodes)
    if len(text) <= 100 and not (suffix and "," in text.split("[")[0] + text.partition("]")[2]):
        return text + suffix
    return listed([node + suffix for node in nodes])
