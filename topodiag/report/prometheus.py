"""A result as Prometheus text, for the node exporter's textfile collector."""

from collections.abc import Iterator, Mapping
from typing import get_args

from topodiag.analysis.result import Verdict
from topodiag.messages import printable
from topodiag.report.headline import covered, finding_status
from topodiag.report.layout import known
from topodiag.report.view import STATUS_WORDS, View

BYTES_PER_GB = 1e9
GAUGES = {
    "verdict": "1 for the run's verdict, 0 for the others.",
    "own_marks": "1 if the verdict is by the run's own thresholds, 0 if by a report's.",
    "run_timestamp_seconds": "When the run's latest launch began.",
    "endpoints": "Endpoints in the topology, launched, and covered by the verdict.",
    "links": "Cables with each status.",
    "parts": "Parts of each kind that are verified, failed, or not verified.",
    "findings": "Findings of each severity that are not waived, and the waived ones.",
    "stage_done": "1 if a stage of the sign-off has covered the whole cluster.",
    "finding": "1 for each finding.",
    "finding_ratio": "A finding's measured over expected.",
    "bisection_bytes_per_second": "Bisection bandwidth, in one direction.",
    "bisection_expected_bytes_per_second": "Expected bisection bandwidth, in one direction.",
    "bisection_line_share": "Bisection bandwidth over what the line rate allows.",
    "endpoint_status": "0 not verified, 1 ok, 2 suspect, 3 weak.",
    "endpoint_bytes_per_second": "An endpoint's bandwidth, in one direction.",
    "endpoint_expected_bytes_per_second": "An endpoint's expected bandwidth, in one direction.",
    "collective_bus_bytes_per_second": "A group's bus bandwidth at the largest size.",
}

Sample = tuple[str, Mapping[str, str], float | None]


def render_prometheus(view: View) -> str:
    """Return every known value as a gauge."""
    result = view.result
    shared = {"cluster": result.topology.name} | ({"simulated": "true"} if result.launch.simulated else {})
    # Keyed by labels, since one repeated series makes the collector drop the whole file.
    series: dict[str, dict[str, float]] = {name: {} for name in GAUGES}
    for name, labels, value in (*_totals(view), *_parts(view)):
        if (number := known(value)) is not None:
            text = ",".join(f'{key}="{_escape(label)}"' for key, label in {**shared, **labels}.items())
            series[name][text] = number
    lines = []
    for name, samples in series.items():
        if samples:
            lines += [f"# HELP topodiag_{name} {GAUGES[name]}", f"# TYPE topodiag_{name} gauge"]
            lines += [f"topodiag_{name}{{{labels}}} {value:.12g}" for labels, value in samples.items()]
    return "\n".join(lines) + "\n"


def _escape(label: str) -> str:
    return printable(label).replace("\\", "\\\\").replace('"', '\\"')


def _bytes(gbytes: float | None) -> float | None:
    return None if gbytes is None else float(gbytes) * BYTES_PER_GB


def _totals(view: View) -> Iterator[Sample]:
    result = view.result
    for verdict in get_args(Verdict):
        yield "verdict", {"verdict": verdict}, verdict == result.verdict
    yield "own_marks", {}, view.original is None
    yield "run_timestamp_seconds", {}, result.launch.time or None
    yield "endpoints", {"state": "total"}, len(result.topology.endpoints)
    yield "endpoints", {"state": "launched"}, result.coverage.launched.sum()
    yield "endpoints", {"state": "covered"}, covered(result).sum()
    for status, word in enumerate(STATUS_WORDS):
        yield "links", {"status": word}, (result.links.status == status).sum()
    for tally in result.coverage.tallies:
        for state in ("verified", "failed", "not_verified"):
            yield "parts", {"kind": tally.kind, "state": state}, getattr(tally, state)
    for severity in ("fail", "warn", "waived") if result.waivers else ("fail", "warn"):
        yield "findings", {"severity": severity}, sum(finding_status(f) == severity for f in result.findings)
    for stage in view.stages:
        yield "stage_done", {"stage": stage.name}, stage.state == "done"
    if bisection := result.bisection:
        yield "bisection_bytes_per_second", {}, _bytes(bisection.measured)
        yield "bisection_expected_bytes_per_second", {}, _bytes(bisection.expected)
        yield "bisection_line_share", {}, bisection.line_share


def _parts(view: View) -> Iterator[Sample]:
    result = view.result
    for finding in result.findings:
        labels = {"kind": finding.kind, "target": finding.target, "severity": finding_status(finding)}
        yield "finding", labels, 1
        yield "finding_ratio", labels, finding.ratio
    parts = result.endpoints
    for i, endpoint in enumerate(result.topology.endpoints):
        labels = {"node": endpoint.node, "rail": endpoint.rail}
        yield "endpoint_status", labels, view.endpoint_status[i]
        yield "endpoint_bytes_per_second", labels, _bytes(parts.measured[i])
        yield "endpoint_expected_bytes_per_second", labels, _bytes(parts.expected[i])
    # A later sample replaces an earlier one, so each group keeps its slowest at the largest size.
    for row in sorted(result.collectives, key=lambda row: (row.size_bytes, -row.busbw)):
        labels = {"op": row.op, "group": row.group, "variant": row.variant or ""}
        yield "collective_bus_bytes_per_second", labels, _bytes(row.busbw)
