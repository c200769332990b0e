"""The verdict as JSON, as result.schema.json describes it."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from topodiag.analysis.contract import Reading, readings
from topodiag.analysis.result import Bisection, Flows, Latencies, LinkStatus, Result
from topodiag.analysis.sign_off import SignOff
from topodiag.analysis.thresholds import marks_for
from topodiag.analysis.verified import good_nodes
from topodiag.arrays import Bools, Floats, Ints
from topodiag.core.findings import Finding
from topodiag.journal.records import CollectiveRow, Status
from topodiag.report.headline import covered, verdict_line
from topodiag.report.sections import repair_lines
from topodiag.report.view import STATUS_WORDS, View
from topodiag.topology.fabric import Crosses

FORMAT = 1
MAX_ROWS = 100_000
"""Past this many pairs or links, only the weak ones are listed."""
Document = dict[str, Any]


def to_document(result: Result) -> Document:
    """Return the verdict and all behind it as plain data, with None for what is unknown."""
    launch = result.launch
    pairs, links = [*_bandwidth_pairs(result), *_latency_pairs(result)], _links(result)
    n_pairs = len(result.flows.src) + (len(result.latencies.src) if result.latencies else 0)
    document = {
        "format": FORMAT,
        "verdict": result.verdict,
        "summary": verdict_line(result),
        "command": launch.command,
        "transport": launch.transport,
        "simulated": launch.simulated,
        "topology": result.topology.name,
        "time": launch.time or None,
        "run": str(result.folder) if result.folder else None,
        "endpoints": {
            "covered": covered(result).sum(),
            "measured": result.coverage.measured.sum(),
            "launched": result.coverage.launched.sum(),
            "total": len(result.topology.endpoints),
        },
        "bisection": _bisection(result.bisection) if result.bisection else None,
        "findings": [_finding(finding) for finding in result.findings],
        "incomplete": result.incomplete,
        "notes": result.notes,
        "marks": asdict(marks_for(result.topology.marks, launch)),
        "coverage": _coverage(result),
        "repair": repair_lines([result]) | {"good_nodes": good_nodes(result)},
        "curves": [asdict(point) for point in result.curves],
        "timeline": [asdict(point) for point in result.timeline],
        "settings": launch.settings,
        "nccl_settings": launch.nccl_settings,
        "versions": launch.versions,
        "omitted": {
            "pairs": n_pairs - len(pairs),
            "links": len(result.topology.cables) - len(links),
        },
    }
    if result.collectives or launch.command == "collectives":
        document["collectives"] = [_collective(row) for row in result.collectives]
    if contract := tuple(readings(result)):
        document["contract"] = _contract(contract)
    if result.waivers:
        document["waivers"] = [asdict(waiver) for waiver in result.waivers]
    return {**plain(document), "pairs": pairs, "links": links}


def render_json(view: View) -> str:
    """Return the document as text, with what the report changed."""
    document = to_document(view.result)
    if signoff := view.signoff:
        document["signoff"] = plain(_signoff(signoff))
        document["repair"] |= plain(repair_lines(view.sources))
        if signoff.contract:
            document["contract"] = plain(_contract(signoff.contract))
    if view.original:
        document["original"] = asdict(view.original)
    if view.redaction_key is not None:
        document["redacted"] = True
    return json.dumps(document, allow_nan=False) + "\n"


def plain(value: Any) -> Any:
    """Return a value in the types that strict JSON has."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def _listed(weak: Bools) -> Ints:
    return np.arange(len(weak)) if len(weak) <= MAX_ROWS else np.flatnonzero(weak)


def _numbers(column: Floats, digits: int = 7) -> list[float | None]:
    """Keep only some digits: single precision would otherwise print 24.1 as 24.100000381."""
    return [float(f"{value:.{digits}g}") if math.isfinite(value) else None for value in column.tolist()]


def _rows(**columns: list[Any]) -> list[Document]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _bisection(bisection: Bisection) -> Document:
    keys = ("measured", "expected", "crosses", "line_share", "oversubscription", "steered")
    return {key: getattr(bisection, key) for key in keys}


def _bandwidth_pairs(result: Result) -> list[Document]:
    flows = result.flows.rows(_listed(result.flows.weak))
    return _pairs(
        result,
        flows,
        gbytes_per_s=_numbers(flows.gbytes_per_s),
        expected=_numbers(flows.expected),
        line_share=_numbers(flows.line_share),
        latency_us=[None] * len(flows.src),
    )


def _latency_pairs(result: Result) -> list[Document]:
    """Return more rows for `pairs`. Their rounds are numbered after those of bandwidth."""
    if result.latencies is None:
        return []
    table = result.latencies.rows(_listed(result.latencies.weak))
    unknown = [None] * len(table.src)
    return _pairs(
        result,
        replace(table, round=table.round + int(result.flows.round.max(initial=-1)) + 1),
        gbytes_per_s=[0.0 if lost else None for lost in np.isnan(table.latency_us)],
        expected=unknown,
        line_share=unknown,
        latency_us=_numbers(table.latency_us, 6),
        expected_latency_us=_numbers(table.expected_us, 6),
        hops=[None if hops < 0 else hops for hops in table.hops.tolist()],
    )


def _pairs(result: Result, table: Flows | Latencies, **values: list[Any]) -> list[Document]:
    labels = result.topology.labels
    tiers = {tier.value: tier.word for tier in Crosses}
    endings = {status.value: status.name.lower() for status in Status}
    return _rows(
        round=table.round.tolist(),
        src=[labels[i] for i in table.src.tolist()],
        dst=[labels[i] for i in table.dst.tolist()],
        **values,
        weak=table.weak.tolist(),
        retest=table.retest.tolist(),
        crosses=[tiers[tier] for tier in table.crosses.tolist()],
        status=[endings[status] for status in table.status.tolist()],
    )


def _links(result: Result) -> list[Document]:
    links, view = result.links, View(result)
    rows = _listed(links.status == LinkStatus.WEAK)
    cables = [result.topology.cables[i] for i in rows.tolist()]
    return _rows(
        a=[cable.a for cable in cables],
        b=[cable.b for cable in cables],
        measured=_numbers(links.measured[rows]),
        expected=_numbers(links.expected[rows]),
        status=[STATUS_WORDS[status] for status in links.status[rows].tolist()],
        a_port=[cable.a_port for cable in cables],
        b_port=[cable.b_port for cable in cables],
        pooled=view.pooled[rows].tolist(),
        assumed=(~view.fabric.described[rows]).tolist(),
    )


def _finding(finding: Finding) -> Document:
    keys = ("id", "kind", "target", "severity", "direction", "ratio", "measured", "expected", "line_share")
    keys_in_words = ("summary", "action", "evidence", "candidates", "confirmed", "waived", "cause")
    document = {key: getattr(finding, key) for key in keys + keys_in_words}
    if finding.cause_evidence:
        document["cause_evidence"] = finding.cause_evidence
    if finding.intermittent:
        document["intermittent"] = True
    if finding.latency_us is not None:
        document["latency_us"] = finding.latency_us
    if finding.times:
        document["times"] = finding.times
    return document


def _coverage(result: Result) -> Document:
    coverage = result.coverage
    untested = np.flatnonzero(~coverage.measured)[:MAX_ROWS]
    return {
        "untested": [result.topology.labels[i] for i in untested.tolist()],
        "not_verified": coverage.not_verified,
        "parts": [asdict(tally) for tally in coverage.tallies],
        "links": {word: (result.links.status == status).sum() for status, word in enumerate(STATUS_WORDS)},
        "smallest_loss": coverage.smallest_loss,
        "uplink_load": coverage.uplink_load,
        "remarks": coverage.remarks,
    }


def _collective(row: CollectiveRow) -> Document:
    keys = ("op", "members", "time_us", "algbw", "busbw", "wrong")
    case = ("group", "dtype", "redop", "in_place", "root", "variant", "graphs", "detail")
    return {key: getattr(row, key) for key in keys + case} | {
        "bytes": row.size_bytes,
        "status": Status(row.status).name.lower(),
    }


def _signoff(signoff: SignOff) -> dict[str, Any]:
    """Return the JSON's `signoff`."""
    return {
        "missing": signoff.missing,
        "stages": [asdict(stage) for stage in signoff.stages],
        "verified": [asdict(each) for each in signoff.verified],
        "left_out": signoff.left_out,
        "runs": [
            {
                "name": run.name,
                "command": run.result.launch.command,
                "transport": run.result.launch.transport,
                "time": run.result.launch.time or None,
                "verdict": run.verdict,
                "endpoints": covered(run.result).sum(),
                "stages": run.stages,
                "replaced_by": run.replaced_by,
            }
            for run in signoff.runs
        ],
        "cleared": [
            {
                "id": each.finding.id,
                "severity": each.finding.severity,
                "found_by": each.found_by,
                "cleared_by": each.cleared_by,
            }
            for each in signoff.cleared
        ],
    }


def _contract(contract: tuple[Reading, ...]) -> list[dict[str, Any]]:
    """Return the JSON's `contract`."""
    return [
        {"name": r.name, "required": r.required, "measured": r.measured, "unit": r.unit, "met": r.met}
        for r in contract
    ]
