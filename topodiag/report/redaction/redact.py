"""A copy of a result that can leave the site. Every format is then made from the copy.

Every field of every record is visited, and its text is scrubbed unless a rule here says otherwise. A field
that is added later is therefore redacted without anyone having to think of it.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from topodiag.analysis.result import Result
from topodiag.report.redaction.pseudonyms import Pseudonyms
from topodiag.report.redaction.vocabulary import is_safe
from topodiag.report.view import View
from topodiag.topology.repair import Port, RestoreSwitch

FOLDER = Path("/path/to/run")
"""Absolute, or the retest command would put the working folder before it."""
_KEYWORDS = {"kind", "severity", "direction", "crosses", "command", "transport", "routing", "op", "redop"}
_KEYWORDS |= {"groups", "state", "verdict"}
"""Fields that hold one of our own keywords, which must stay even if a host is called `node`."""
_DROPPED = {"description", "tables"}
"""Whatever an administrator typed, and the forwarding tables, which hold every name."""
_KEYED_BY_KEYWORDS = {"settings", "versions", "nccl_settings", "smallest_loss", "graphs"}


def redact(view: View) -> View:
    """Return the view with its hosts, switches, addresses and GUIDs replaced, free text included."""
    results = [view.result, *(view.sources if view.signoff else ())]
    if view.signoff:  # a host that is named only by a finding that was cleared is a host all the same
        results.append(replace(view.result, findings=tuple(each.finding for each in view.signoff.cleared)))
    switches = dict.fromkeys(switch for result in results for switch in _switches(result))
    hosts = (host for result in results for host in _hosts(result) if host not in switches)
    names = Pseudonyms(hosts, switches, _kept(view))
    result, title, signoff = _scrubbed((view.result, view.title, view.signoff), names)
    return replace(view, result=result, title=title, signoff=signoff, redaction_key=names.key)


def _switches(result: Result) -> Iterator[str]:
    """Yield the topology's switches, then those that a finding misses."""
    yield from (switch.name for switch in result.topology.switches if not switch.assumed)
    nodes = {node.name for node in result.topology.nodes}
    for finding in result.findings:
        name, colon, _ = finding.target.partition(":")
        if isinstance(finding.repair, RestoreSwitch):
            yield finding.repair.switch
        elif finding.kind == "missing" and colon and "/" not in name and name not in nodes:
            yield name


def _hosts(result: Result) -> Iterator[str]:
    """Yield the topology's nodes, then the hosts that only a finding or a node description names."""
    topology = result.topology
    yield from (node.name for node in topology.nodes)
    for finding in result.findings:
        if finding.kind == "node":
            yield finding.target
        elif finding.kind == "missing" and "/" not in finding.target:
            yield finding.target.partition(":")[0]
        elif finding.kind not in ("path", "cluster", "rail", "group", "cable") and "/" in finding.target:
            yield finding.target.partition("/")[0]
    for endpoint in topology.endpoints:  # machines that share a name are imported as NAME-GUID
        name = (endpoint.description or "").partition(" ")[0]
        if name and endpoint.node.startswith(f"{name}-"):
            yield name
    # A word before one of our rails is a host, even if it is also a word of our own, such as `storage`.
    at_rail = re.compile(rf"(?<![\w./-])([\w.-]+)/(?:{'|'.join(map(re.escape, topology.rails))})(?![\w/-])")
    said = (text for f in result.findings for text in (f.summary, f.action, *f.evidence))
    for text in (*said, *result.notes, *result.incomplete):
        yield from at_rail.findall(text)


def _kept(view: View) -> Iterator[str]:
    """Yield the site's own words that a reader needs, and that name no machine."""
    topology = view.result.topology
    yield from (topology.name, view.title or "", *topology.rails)
    yield from (part.rack or "" for part in topology.nodes)
    yield from (part.rack or "" for part in topology.switches)
    yield from (switch.name for switch in topology.switches if switch.assumed)
    yield from (name for endpoint in topology.endpoints for name in (*endpoint.nics, *endpoint.gpus))
    yield from (port or "" for cable in topology.cables for port in (cable.a_port, cable.b_port))


def _scrubbed(value: Any, names: Pseudonyms) -> Any:
    if isinstance(value, str | Path):
        return names.name(str(value))
    if isinstance(value, Mapping):
        return {_scrubbed(key, names): _scrubbed(item, names) for key, item in value.items()}
    if isinstance(value, Port):
        return Port(*(_scrubbed(item, names) for item in value))
    if isinstance(value, list | tuple):
        return tuple(_scrubbed(item, names) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{f.name: _field(f.name, getattr(value, f.name), names) for f in fields(value)}
        )
    return value


def _field(field: str, value: Any, names: Pseudonyms) -> Any:
    if value is None or field in _DROPPED:
        return None
    if field in _KEYWORDS and isinstance(value, str):
        return _keyword(value, names)
    if field in _KEYED_BY_KEYWORDS:
        return {_keyword(key, names): _setting(key, item, names) for key, item in value.items()}
    match field:
        case "folder":
            return FOLDER
        case "guid":
            return names.guid(value)
        case "label":
            return names.label(value)
        case "group" if ":" in value:
            kind, _, name = value.partition(":")
            return f"{_keyword(kind, names)}:{names.name(name)}"
    return _scrubbed(value, names)


def _keyword(word: str, names: Pseudonyms) -> str:
    return word if is_safe(word) else names.name(word)


def _setting(key: str, value: Any, names: Pseudonyms) -> Any:
    """Drop the settings that hold an address, and a path's folders, however they are spelt."""
    if key.endswith(("_COMM_ID", "_HOSTID", "_ADDR")):
        return "(redacted)"
    if key == "slurm":  # the job, its user and account, and Slurm's own names for the nodes
        return None
    if isinstance(value, str) and "/" in value and (value.startswith("/") or key.lower().endswith("_file")):
        value = f".../{Path(value).name}"
    return _scrubbed(value, names)
