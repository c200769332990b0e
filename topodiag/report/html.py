"""The report as one HTML file that works offline.

The template in assets/ holds the text and the tables. The scripts there draw the pictures from `_page_data`,
in which long columns of numbers travel as base64, to keep the file small.
"""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup
from numpy.typing import ArrayLike

from topodiag.analysis.requirement import rows_behind
from topodiag.analysis.result import BandwidthTable, LinkStatus, PartSet
from topodiag.core.findings import Finding
from topodiag.messages import counted, printable
from topodiag.report import headline, layout, signoff
from topodiag.report.headline import finding_facts, is_inspection, next_steps
from topodiag.report.json_format import plain
from topodiag.report.layout import CODE, Section, Table, known, percent
from topodiag.report.locations import Ends
from topodiag.report.measurements import ENDINGS, columns, each_group
from topodiag.report.sections import SECTIONS
from topodiag.report.signoff import record_section
from topodiag.report.view import SectionName, View, cables_of, is_inside_node, switch_of
from topodiag.report.worklist import Job, WorkList, worklist_section
from topodiag.topology.fabric import Crosses
from topodiag.topology.model import Swap
from topodiag.version import __version__

SCRIPTS = ("data.js", "plot.js", "pictures.js", "page.js")
"""In the order that they need each other."""
MAX_PAIRS = 300_000
BINS = 60
MAX_FINDINGS = 1000
MAX_GROUPS = 16
MAX_CANDIDATES = 16
Data = dict[str, Any]


def render_html(view: View) -> str:
    """Return the page."""
    script = f'(() => {{\n"use strict";\n{_assets(*SCRIPTS)}}})();'
    work = WorkList(view)
    sections = {name: each for name in view.sections if (each := _section(view, name, work)) is not None}
    return _template().render(
        view=view,
        result=view.result,
        headline=headline,
        layout=layout,
        signoff=signoff,
        counted=counted,
        version=__version__,
        findings=view.findings[:MAX_FINDINGS],
        actions=next_steps(view.findings[:MAX_FINDINGS]),
        sections=sections,
        data=_page_data(view, work),
        record=record_section(view),
        style=Markup(_assets("page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable_text,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["prose"] = _prose
    return environment.get_template("page.html")


def _prose(text: str) -> Markup:
    """Return a sentence, with its commands as code."""
    pieces = enumerate(CODE.split(printable(text)))
    return Markup().join(Markup("<code>{}</code>").format(piece) if i % 2 else piece for i, piece in pieces)


def _printable_text(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _assets(*names: str) -> str:
    folder = files(__package__) / "assets"
    return "\n".join((folder / name).read_text("utf-8") for name in names)


def _section(view: View, name: SectionName, work: WorkList) -> Section | None:
    """Return a section's words, or None if the run gives it nothing to show. Scripts draw the pictures."""
    result = view.result
    measured = bool(view.shown_flows.any())
    pictures = {
        "findings": (f"Findings ({len(view.findings)})", bool(result.findings)),
        "fabric": ("Fabric", bool(view.shown.any())),
        "heatmap": ("Nodes and rails", bool(view.shown.any())),
        "matrix": ("Pair matrix", measured),
        "spread": ("Spread of bandwidth", measured),
    }
    if name in pictures:
        title, present = pictures[name]
        return Section(title) if present else None
    if name == "worklist":
        return worklist_section(view, view.max_rows, work) if result.findings else None
    return SECTIONS[name](view) or None


def _page_data(view: View, work: WorkList) -> Data:
    """Return the fabric, its measurements and the findings' places."""
    result, fabric = view.result, view.fabric
    topology = result.topology
    column_names, column = columns(view)
    switches = slice(fabric.n_endpoints, None)
    ends, verified = Ends(topology), result.coverage.verified or PartSet.empty(topology)
    host = np.where(view.pooled, -1, np.minimum(fabric.cable_a, fabric.cable_b))
    return {
        "inspection": is_inspection(result),
        "lowShare": topology.marks.peer_warn,
        "nodes": {"name": _texts(topology.nodes, "name"), "rack": _texts(topology.nodes, "rack")},
        "rails": [printable(rail) for rail in topology.rails],
        "columns": [printable(name) for name in column_names],
        "endpoints": {
            "node": _packed(fabric.node_of, "i4"),
            "rail": _packed(fabric.rail_of, "i4"),
            "column": _packed(column, "i4"),
            "leaf": _packed(fabric.leaf_of, "i4"),
            "nic": _column([" ".join(endpoint.nics) for endpoint in topology.endpoints]),
            "shown": _packed(view.shown, "u1"),
            "lineShare": _packed(view.endpoint_line_share, "f4"),
            **_parts(replace(result.endpoints, status=view.endpoint_status)),
        },
        "switches": {
            "name": _texts(topology.switches, "name"),
            "rack": _texts(topology.switches, "rack"),
            "tier": _packed(fabric.tier[switches], "i4"),
            "assumed": _packed(fabric.assumed[switches], "u1"),
            "verified": _packed(verified.switches, "u1"),
        },
        "cables": {
            "a": _packed(fabric.cable_a, "i4"),
            "b": _packed(fabric.cable_b, "i4"),
            "aPort": _texts(topology.cables, "a_port"),
            "bPort": _texts(topology.cables, "b_port"),
            "aCage": _column([ends.cage(cable.a, cable.a_port) for cable in topology.cables]),
            "bCage": _column([ends.cage(cable.b, cable.b_port) for cable in topology.cables]),
            "pooled": _packed(view.pooled, "u1"),
            "lineShare": _packed(np.append(view.endpoint_line_share, np.nan)[host], "f4"),
            "verified": _packed(verified.cables, "u1"),
            **_parts(result.links),
        },
        "pairs": _pairs_data(view),
        "findings": [
            place | {key: _packed(place[key], "i4") for key in ("endpoints", "cables")}
            for place in _finding_places(view, work)
        ],
        "spread": plain(_spread(view)),
        "curves": plain([asdict(point) for point in result.curves]),
        "timeline": plain([{**asdict(point), "findings": len(point.findings)} for point in result.timeline]),
    }


def _packed(column: ArrayLike, kind: str) -> Data:
    return {"packed": kind, "base64": base64.b64encode(np.asarray(column, f"<{kind}").tobytes()).decode()}


def _texts(parts: tuple[Any, ...], field: str) -> list[str]:
    return _column([getattr(part, field) or "" for part in parts])


def _column(texts: list[str]) -> list[str]:
    """Return a column of text; an empty one if no part has any."""
    return [printable(text) for text in texts] if any(texts) else []


def _parts(parts: BandwidthTable) -> Data:
    return {
        "measured": _packed(parts.measured, "f4"),
        "expected": _packed(parts.expected, "f4"),
        "status": _packed(parts.status, "u1"),
    }


def _pairs_data(view: View) -> Data:
    """Return the worst row of each direction of each pair. Past the limit, the best are left out."""
    flows, n_endpoints = view.result.flows, view.fabric.n_endpoints
    rows = np.flatnonzero(view.shown_flows)
    rows = rows[np.lexsort((view.flow_share[rows], ~flows.weak[rows], flows.gbytes_per_s[rows] != 0))]
    pair = flows.src[rows].astype(np.int64) * n_endpoints + flows.dst[rows]
    distinct = rows[np.sort(np.unique(pair, return_index=True)[1])]
    rows = distinct[:MAX_PAIRS]
    node_of = view.fabric.node_of
    over_nvlink = (flows.crosses == Crosses.NODE) & (node_of[flows.src] != node_of[flows.dst])
    index = "u2" if n_endpoints <= 2**16 else "i4"
    return {
        "src": _packed(flows.src[rows], index),
        "dst": _packed(flows.dst[rows], index),
        "measured": _packed(flows.gbytes_per_s[rows], "f4"),
        "expected": _packed(flows.expected[rows], "f4"),
        "lineShare": _packed(flows.line_share[rows], "f4"),
        "overNvlink": _packed(over_nvlink[rows], "u1") if over_nvlink.any() else None,
        "ending": _packed(flows.status[rows], "u1"),
        "endings": {int(status): word for status, word in ENDINGS.items()},
        "status": _packed(np.where(flows.weak[rows], LinkStatus.WEAK, LinkStatus.OK), "u1"),
        "omitted": len(distinct) - len(rows),
    }


def _spread(view: View) -> list[Data]:
    """Return a histogram for each class of pairs. Retests are left out: they would count a fault again."""
    flows = view.result.flows
    first = view.shown_flows & ~flows.retest & np.isfinite(flows.gbytes_per_s)
    histograms = []
    for tier in np.unique(flows.crosses[first]):
        same_tier = first & (flows.crosses == tier)
        speeds, expected = flows.gbytes_per_s[same_tier], flows.expected[same_tier]
        expected = expected[np.isfinite(expected)]
        typical = float(np.median(expected)) if len(expected) else None
        top = 1.05 * max(float(speeds.max()), typical or 0) or 1
        histograms.append(
            {
                "crosses": Crosses(tier).word,
                "top": top,
                "median": np.median(speeds),
                "expected": typical,
                "all": np.histogram(speeds, BINS, (0, top))[0],
                "weak": np.histogram(speeds[flows.weak[same_tier]], BINS, (0, top))[0],
            }
        )
    return histograms


def _finding_places(view: View, work: WorkList) -> Iterator[dict[str, Any]]:
    """Yield the place of each finding that the page has a card for."""
    jobs = defaultdict(list)
    for job in work.jobs:
        for finding in job.findings:
            jobs[finding.id].append(job)
    by_id = {finding.id: finding for finding in view.result.findings}
    for finding in view.findings[:MAX_FINDINGS]:
        own = jobs[finding.id]
        halves = [by_id[half.id] for half in own[0].findings] if isinstance(finding.repair, Swap) else []
        yield _place(view, finding, own, halves)


def _place(view: View, finding: Finding, jobs: Sequence[Job], halves: Sequence[Finding]) -> dict[str, Any]:
    ratio = "" if known(finding.ratio) is None else f" at {percent(finding.ratio)}"
    part, traits, switch = view.part(finding), finding.traits, switch_of(view, finding)
    # A slow endpoint is the usual finding, and needs no word before its name.
    name = part.name if finding.kind == part.kind == "endpoint" else f"{finding.kind} {part.name}"
    cables = list(dict.fromkeys(cable for half in (finding, *halves) for cable in cables_of(view, half)))
    # Hosts whose traffic crossed a spine, or a cable between switches, are not where its fault lies.
    above_leaves = part.kind == "cable" or (switch is not None and view.fabric.tier[switch] != 1)
    own_bandwidth = len(jobs) == 1 and jobs[0].measured is not None
    return {
        "kind": finding.kind,
        "part": part.kind,
        "switch": view.switch_vertex.get(part.device) if part.kind == "port" else switch,
        "label": printable(name + ratio + (" (waived)" if finding.waived else "")),
        "severity": headline.finding_status(finding),
        "names": [printable(name) for name in _names(view, finding, jobs)],
        "facts": ", ".join(finding_facts(finding)),
        "summary": CODE.sub(r"\1", printable(finding.summary)),
        "candidates": [printable(name) for name in finding.candidates[:MAX_CANDIDATES]],
        "measured": known(finding.measured) if own_bandwidth else None,
        "expected": known(finding.expected) if own_bandwidth else None,
        "lineShare": finding.line_share if own_bandwidth else None,
        "endpoints": () if above_leaves else finding.endpoints,
        "cables": cables,
        # Lost bandwidth is shared by a group of cables, but wrong wiring holds for each of them.
        "onEachCable": len(cables) == 1 or (traits.cabling and not traits.slows_traffic),
        "pairs": None if above_leaves else _which_pairs(view, finding),
        "tables": [_as_data(table) for table in _tables(view, finding, jobs)],
    }


def _names(view: View, finding: Finding, jobs: Sequence[Job]) -> list[str]:
    """Return the hosts and switches that a finding or its repair is at, even those that are absent."""
    devices = [port.device for port in view.part(finding).ports]
    devices += (end.name for job in jobs for end in (job.a, job.b))
    if isinstance(finding.repair, Swap):
        devices.append(finding.repair.other.device)
    return list(dict.fromkeys(device.partition("/")[0] for device in devices if device))


def _which_pairs(view: View, finding: Finding) -> str | None:
    """Say which pairs show a finding: `between` its endpoints, `inside` its node, or `at` either end."""
    if is_inside_node(view, finding):
        return "inside"
    part, traits = view.part(finding), finding.traits
    if part.kind == "path":
        return "between"
    # Pairs that share uplinks each get a part of them, which is not the share that the uplinks have left.
    if part.kind in ("uplinks", "group"):
        return None
    by_failed_transfers = traits.needs_traffic and not traits.proves_fault
    return "at" if finding.ratio is not None or by_failed_transfers else None


def _tables(view: View, finding: Finding, jobs: Sequence[Job]) -> Iterator[Table]:
    if jobs and all(job.absent for job in jobs):
        rows = [(str(j.a), str(j.b), "missing (ends inferred)" if j.inferred else "missing") for j in jobs]
        yield Table("Missing uplinks", ("from", "to", "status"), "lll", rows, alarming=range(len(rows)))
    if groups := rows_behind(view.result, finding):
        largest_first = sorted(groups, key=lambda row: (not row.wrong, -row.size_bytes, row.busbw))
        yield each_group(largest_first, MAX_GROUPS, "The collectives that showed it")


def _as_data(table: Table) -> dict[str, Any]:
    rows = [
        {"cells": [printable(cell) for cell in row], "alarming": i in table.alarming}
        for i, row in enumerate(table.rows)
    ]
    return {"caption": table.caption, "headers": table.headers, "rows": rows}
