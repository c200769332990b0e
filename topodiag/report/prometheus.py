"""A result as Prometheus text, for the node exporter's textfile collector."""

from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

import numpy as np

from topodiag.analysis.result import Verdict
from topodiag.arrays import Floats, quantiles
from topodiag.messages import printable
from topodiag.report.headline import covered, finding_status
from topodiag.report.layout import known
from topodiag.report.view import STATUS_WORDS, View
from topodiag.topology.fabric import Crosses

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
    "endpoint_line_share": "An endpoint's bandwidth over its line rate.",
    "endpoint_latency_seconds": "The median one-way latency of an endpoint's pairs across the network.",
    "endpoint_expected_latency_seconds": "The median latency that was expected of those pairs.",
    "endpoint_last_verified_timestamp_seconds": "When the latest run whose traffic verified it began.",
    "collective_bus_bytes_per_second": "A group's bus bandwidth at the largest size.",
}

Sample = tuple[str, Mapping[str, str], float | None]


def render_prometheus(view: View) -> str:
    """Return every known value as a gauge."""
    result = view.result
    return exposition(GAUGES, (*_totals(view), *_parts(view)), result.topology.name, result.launch.simulated)


def exposition(gauges: Mapping[str, str], samples: Iterable[Sample], cluster: str, simulated: bool) -> str:
    """Return the samples whose values are known, as text. `gauges` has the help for each name."""
    shared = {"cluster": cluster} | ({"simulated": "true"} if simulated else {})
    # Keyed by labels, since one repeated series makes the collector drop the whole file.
    series: dict[str, dict[str, float]] = {name: {} for name in gauges}
    for name, labels, value in samples:
        if (number := known(value)) is not None:
            text = ",".join(f'{key}="{_escape(label)}"' for key, label in {**shared, **labels}.items())
            series[name][text] = number
    lines = []
    for name, own in series.items():
        if own:
            lines += [f"# HELP topodiag_{name} {gauges[name]}", f"# TYPE topodiag_{name} gauge"]
            lines += [f"topodiag_{name}{{{labels}}} {value:.12g}" for labels, value in own.items()]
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
    parts, verified_at = result.endpoints, _verified_at(view)
    latency_s, expected_s = _latencies(view)
    for i, endpoint in enumerate(result.topology.endpoints):
        labels = {"node": endpoint.node, "rail": endpoint.rail}
        yield "endpoint_status", labels, view.endpoint_status[i]
        yield "endpoint_bytes_per_second", labels, _bytes(parts.measured[i])
        yield "endpoint_expected_bytes_per_second", labels, _bytes(parts.expected[i])
        yield "endpoint_line_share", labels, view.endpoint_line_share[i]
        yield "endpoint_latency_seconds", labels, latency_s[i]
        yield "endpoint_expected_latency_seconds", labels, expected_s[i]
        yield "endpoint_last_verified_timestamp_seconds", labels, verified_at.get(endpoint.label)
    # A later sample replaces an earlier one, so each group keeps its slowest at the largest size.
    for row in sorted(result.collectives, key=lambda row: (row.size_bytes, -row.busbw)):
        labels = {"op": row.op, "group": row.group, "variant": row.variant or ""}
        yield "collective_bus_bytes_per_second", labels, _bytes(row.busbw)


def _latencies(view: View) -> list[Floats]:
    """Return each endpoint's median latency across the network and the one expected, in seconds."""
    table, size = view.result.latencies, len(view.result.topology.endpoints)
    if table is None:
        return [np.full(size, np.nan)] * 2
    medians = []
    for us in table.latency_us, table.expected_us:
        rows = (table.crosses != Crosses.NODE) & (us > 0) & np.isfinite(us)
        medians.append(quantiles(table.src[rows], us[rows], 0.5, size) / 1e6)
    return medians


def _verified_at(view: View) -> dict[str, float]:
    """Return, for each endpoint that is verified, the start of the latest run whose traffic showed it."""
    times: dict[str, float] = {}
    for run in view.sources:
        if run.coverage.verified and len(run.flows.src) and run.launch.time > 0:
            own = np.flatnonzero(run.coverage.verified.endpoints).tolist()
            times |= {run.topology.labels[end]: run.launch.time for end in own}
    verified, labels = view.result.coverage.verified, view.result.topology.labels
    own = np.flatnonzero(verified.endpoints).tolist() if verified else []
    return {labels[end]: times[labels[end]] for end in own if labels[end] in times}
