"""A copy of a result that can leave the site. Every format is then made from the copy."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from topodiag.analysis.result import Finding, Result
from topodiag.report.pseudonyms import Pseudonyms
from topodiag.report.view import View
from topodiag.topology.model import Topology

FOLDER = Path("/path/to/run")
"""Absolute, or the retest command would put the working folder before it."""


def redact(view: View) -> View:
    """Return the view with its hosts, switches, addresses and GUIDs replaced, free text included."""
    result = view.result
    switches = dict.fromkeys(switch.name for switch in result.topology.switches if not switch.assumed)
    names = Pseudonyms((host for host in _hosts(result) if host not in switches), switches)
    topology = _topology(result.topology, names)
    launch, coverage = result.launch, result.coverage
    findings = tuple(_finding(finding, names) for finding in result.findings)
    result = replace(
        result,
        topology=topology,
        launch=replace(
            launch,
            settings={key: _setting(key, value, names) for key, value in launch.settings.items()},
            versions=_deep(launch.versions, names),
            nccl_settings={key: _setting(key, value, names) for key, value in launch.nccl_settings.items()},
        ),
        coverage=replace(
            coverage, uplink_load=_deep(coverage.uplink_load, names), remarks=_deep(coverage.remarks, names)
        ),
        findings=findings,
        incomplete=_deep(result.incomplete, names),
        notes=_deep(result.notes, names),
        timeline=tuple(replace(point, findings=_deep(point.findings, names)) for point in result.timeline),
        collectives=tuple(
            replace(
                row,
                group=_group(row.group, names),
                variant=_deep(row.variant, names),
                detail=names.scrub(row.detail),
            )
            for row in result.collectives
        ),
        folder=result.folder and FOLDER,
    )
    return replace(view, result=result, title=_deep(view.title, names), redaction_key=names.key)


def _hosts(result: Result) -> Iterator[str]:
    """Yield the topology's nodes, then those that only a finding knows, such as a missing one."""
    yield from (node.name for node in result.topology.nodes)
    for finding in result.findings:
        if finding.kind == "node":
            yield finding.target
        elif finding.kind == "missing" and "/" not in finding.target:
            yield finding.target.rpartition(":")[0] or finding.target
        elif finding.kind not in ("path", "cluster", "rail", "group") and "/" in finding.target:
            yield finding.target.partition("/")[0]


def _deep(value: Any, names: Pseudonyms) -> Any:
    if isinstance(value, Mapping):
        return {_deep(key, names): _deep(item, names) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(_deep(item, names) for item in value)
    return names.name(str(value)) if isinstance(value, str | Path) else value


def _setting(key: str, value: Any, names: Pseudonyms) -> Any:
    """Drop what may be a bare host name that the topology lacks, and a path's folders, however spelt."""
    if key.endswith(("_COMM_ID", "_HOSTID", "_ADDR")):
        return "(redacted)"
    if isinstance(value, str) and "/" in value and (value.startswith("/") or key.lower().endswith("_file")):
        value = f".../{Path(value).name}"
    return _deep(value, names)


def _group(group: str, names: Pseudonyms) -> str:
    kind, colon, name = group.partition(":")
    return f"{kind}:{names.name(name)}" if colon and kind not in ("rows", "columns", "ranks") else group


def _topology(topology: Topology, names: Pseudonyms) -> Topology:
    """Descriptions are dropped: they are whatever an administrator typed."""
    endpoints = tuple(
        replace(
            e,
            node=names.name(e.node),
            rail=names.scrub(e.rail),
            nics=_deep(e.nics, names),
            gpus=_deep(e.gpus, names),
            guid=e.guid and names.guid(e.guid),
            description=None,
        )
        for e in topology.endpoints
    )
    switches = tuple(
        replace(
            s,
            name=names.name(s.name),
            rack=_deep(s.rack, names),
            guid=s.guid and names.guid(s.guid),
            description=None,
        )
        for s in topology.switches
    )
    nodes = tuple(
        replace(
            n, name=names.name(n.name), rack=_deep(n.rack, names), nvlink_domain=_deep(n.nvlink_domain, names)
        )
        for n in topology.nodes
    )
    cables = tuple(
        replace(
            c,
            a=names.name(c.a),
            b=names.name(c.b),
            a_port=c.a_port and names.scrub(c.a_port),
            b_port=c.b_port and names.scrub(c.b_port),
            label=_deep(c.label, names),
        )
        for c in topology.cables
    )
    return replace(
        topology,
        name=names.scrub(topology.name),
        nodes=nodes,
        endpoints=endpoints,
        switches=switches,
        cables=cables,
        notes=_deep(topology.notes, names),
    )


def _finding(finding: Finding, names: Pseudonyms) -> Finding:
    texts = ("target", "summary", "action", "evidence", "candidates")
    return replace(finding, **{field: _deep(getattr(finding, field), names) for field in texts})
