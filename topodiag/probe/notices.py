"""Merge the notices that have one cause or one target, before they go into the journal."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from topodiag.hostrange import abridge
from topodiag.journal.records import Notice
from topodiag.topology.model import Endpoint

_FEWEST_FOR_A_RAIL = 3


def fold_faults(faults: Iterable[Notice], endpoints: Sequence[Endpoint], cluster: str) -> list[Notice]:
    """Move a fault that all the endpoints of the cluster, a node or a rail share onto that part."""
    by_label = {endpoint.label: endpoint for endpoint in endpoints}
    nodes, rails = Counter(e.node for e in endpoints), Counter(e.rail for e in endpoints)
    alike = defaultdict(list)
    for fault in faults:
        alike[fault.level, fault.kind, fault.action].append(fault)
    folded = []
    for group in alike.values():
        if len(nodes) > 1 and len(group) == len(endpoints) >= _FEWEST_FOR_A_RAIL:
            folded.append(_for_part(group, "cluster", cluster))
            continue
        wholes, group = _gather(group, {f.target: by_label[f.target].node for f in group}, nodes, "node", 2)
        folded += wholes
        parts = {f.target: by_label[f.target].rail for f in group}
        wholes, group = _gather(group, parts, rails, "rail", _FEWEST_FOR_A_RAIL)
        folded += wholes + group
    return folded


def _gather(
    faults: Sequence[Notice], part_of: Mapping[str, str], sizes: Mapping[str, int], kind: str, fewest: int
) -> tuple[list[Notice], list[Notice]]:
    """Return a notice for each part whose every endpoint is faulty, and the other faults."""
    members = defaultdict(list)
    for fault in faults:
        members[part_of[fault.target]].append(fault)
    whole = {part: own for part, own in members.items() if len(own) == sizes[part] >= fewest}
    rest = [fault for fault in faults if part_of[fault.target] not in whole]
    return [_for_part(own, kind, part) for part, own in whole.items()], rest


def _for_part(faults: Sequence[Notice], kind: str, target: str) -> Notice:
    first = faults[0]
    message = f"All {len(faults)} endpoints of {target} are alike. At {first.target}: {first.message}"
    if first.level == "incomplete":
        return replace(first, target=target if kind == "node" else "", message=message)
    return replace(first, kind=kind, target=target, message=message)


def merge_findings(notices: Iterable[Notice]) -> list[Notice]:
    """Join the findings that would have the same id, at the worse level, and drop repeated notices."""
    groups: dict[object, list[Notice]] = defaultdict(list)
    for notice in dict.fromkeys(notices):
        groups[(notice.kind, notice.target) if notice.level in ("warn", "fail") else notice].append(notice)
    return [
        replace(
            group[0],
            level="fail" if any(notice.level == "fail" for notice in group) else group[0].level,
            message=" ".join(notice.message for notice in group),
            action=" ".join(dict.fromkeys(notice.action for notice in group if notice.action)),
        )
        for group in groups.values()
    ]


def name_endpoints(endpoints: Sequence[Endpoint]) -> str:
    """Return any number of endpoints in a few words."""
    if len(endpoints) <= 3:
        return ", ".join(endpoint.label for endpoint in endpoints)
    return f"{len(endpoints)} endpoints of {abridge(dict.fromkeys(e.node for e in endpoints))}"
