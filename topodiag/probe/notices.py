"""What host checks share: the forms of their notices, and the folding of those that say the same."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from topodiag.core.causes import CLUE
from topodiag.hostrange import abridge_set
from topodiag.journal.records import Notice
from topodiag.probe.endpoints import fold_faults
from topodiag.probe.place import Placement
from topodiag.topology.model import Endpoint, RootCause


def clue(
    placement: Placement,
    at: Iterable[Endpoint],
    cause: RootCause,
    message: str,
    action: str,
    least_ratio: float | None = None,
) -> Notice:
    """Return a note of a setting that may be harmless. It is shown only if these endpoints are slow."""
    indices = sorted({placement.topology.index[endpoint.label] for endpoint in at})
    return Notice("note", CLUE, "", message, action, endpoints=tuple(indices), ratio=least_ratio, cause=cause)


def fold_endpoints(faults: Iterable[Notice], placement: Placement) -> list[Notice]:
    """Return endpoints' faults, with one for a node, a rail or the cluster whose endpoints all have it."""
    endpoints = list(dict.fromkeys(active.port.endpoint for active in placement.active_ranks))
    return fold_faults(merge_findings(faults), endpoints, placement.topology.name)


def fold_hosts(faults: Mapping[str, Notice], placement: Placement) -> list[Notice]:
    """Return hosts' faults of one sort, or one for the cluster if every host has it."""
    if len(faults) < max(2, len(placement.hosts)):
        return list(faults.values())
    first = next(iter(faults.values()))
    message = f"All of {abridge_set(faults)} are alike. {first.message}"
    return [replace(first, kind="cluster", target=placement.topology.name, message=message)]


def merge_findings(notices: Iterable[Notice]) -> list[Notice]:
    """Join the findings that would have the same id, the gravest and costliest first, and drop repeats."""
    groups: dict[object, list[Notice]] = defaultdict(list)
    for notice in dict.fromkeys(notices):
        groups[(notice.kind, notice.target) if notice.level in ("warn", "fail") else notice].append(notice)
    return [
        replace(
            group[0],
            message=" ".join(notice.message for notice in group),
            action=" ".join(dict.fromkeys(notice.action for notice in group if notice.action)),
        )
        for group in (
            sorted(group, key=lambda n: (n.level != "fail", n.ratio or 0)) for group in groups.values()
        )
    ]
