"""`topodiag analyze` and `compare`: verdicts on measurements made earlier, by topodiag or another tool."""

import argparse
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from topodiag.analysis.analyze import analyze
from topodiag.analysis.compare import OUTCOMES, Change, Comparison, compare
from topodiag.analysis.repair import audit_command, retest_command
from topodiag.capabilities import capabilities
from topodiag.cli.flags import (
    add_baseline,
    add_counters,
    add_json,
    add_out,
    add_routes,
    add_topology,
    add_waivers,
)
from topodiag.cli.inputs import given_baseline, given_topology, held_to, routed, with_counters
from topodiag.cli.verdict import conclude
from topodiag.core.findings import Finding
from topodiag.errors import Exit
from topodiag.importers.measurements import load_run
from topodiag.journal.reader import is_run_folder
from topodiag.messages import printable
from topodiag.report.json_format import plain
from topodiag.report.signoff import waiver_line

_COMPARISON_FORMAT = 1


def configure_analyze(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument(
        "inputs",
        nargs="+",
        type=Path,
        metavar="INPUT",
        help="a run folder; or files or folders of round,src,dst,GB/s CSV, nccl-tests or perftest output",
    )
    add_topology(parser)
    add_routes(parser)
    add_counters(parser)
    add_json(parser)
    add_waivers(parser)
    add_baseline(parser)
    add_out(parser, "also save the measurements as a run folder, for `report` and `compare`")
    parser.add_argument(
        "--require-all",
        action="store_true",
        help="call the run incomplete unless it covers the whole topology",
    )


def run_analyze(args: argparse.Namespace) -> int:
    """Print the verdict and return its exit status."""
    topology = given_topology(args)
    measurements = load_run(args.inputs, topology, args.require_all)
    measurements = replace(measurements, topology=routed(measurements.topology, args.routes))
    return conclude(analyze(with_counters(measurements, args), args.waivers), args.json)


def configure_compare(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    about = "a run folder, a measurement CSV or nccl-tests logs, from {} the repair"
    parser.add_argument("before", type=Path, metavar="BEFORE", help=about.format("before"))
    parser.add_argument("after", type=Path, metavar="AFTER", help=about.format("after"))
    add_topology(parser)
    add_json(parser)
    add_waivers(parser)
    add_baseline(parser)


def run_compare(args: argparse.Namespace) -> int:
    """Print the comparison, and return the exit status of its verdict."""
    topology = given_topology(args)
    before, after = (
        analyze(held_to(load_run([path], None if is_run_folder(path) else topology), baseline))
        for path, baseline in ((args.before, None), (args.after, given_baseline(args)))
    )
    comparison = compare(before, after, args.waivers)
    simulated = before.launch.simulated or after.launch.simulated
    untested = [c.finding for c in comparison.changes if c.outcome == "not retested" and not c.finding.waived]
    # No command of ours can clear what another tool's logs showed.
    retest = None if capabilities(before.launch.transport).from_logs else retest_command(before, untested)
    if untested and before.launch.command == "audit":
        retest = audit_command(before, untested)
    if args.json:
        print(json.dumps(_document(comparison) | {"simulated": simulated, "retest": retest}, allow_nan=False))
    else:
        print("\n".join(map(printable, _lines(comparison, simulated, retest))))
    return Exit[comparison.verdict.upper()]


def _lines(comparison: Comparison, simulated: bool, retest: str | None) -> list[str]:
    groups = {outcome: [c for c in comparison.changes if c.outcome == outcome] for outcome in OUTCOMES}
    counts = ", ".join(f"{len(changes)} {outcome}" for outcome, changes in groups.items())
    lines = [f"{comparison.verdict.upper()}{' (simulated)' if simulated else ''}: {counts}"]
    for outcome, changes in groups.items():
        if changes:
            lines += ["", f"{outcome.capitalize()}:", *map(_line, changes)]
    if comparison.differences:
        lines += ["", "The runs differ in:", *(f"  {line}" for line in comparison.differences)]
    if comparison.notes:
        lines += ["", "Notes:", *(f"  {note}" for note in comparison.notes)]
    if comparison.waivers:
        lines += ["", "Waivers:", *(f"  {waiver_line(waiver)}" for waiver in comparison.waivers)]
    if comparison.incomplete:
        lines += ["", "The later run is incomplete:", *(f"  {reason}" for reason in comparison.incomplete)]
    if retest:
        lines += ["", "To test what was not:", f"  {retest}"]
    return lines


def _line(change: Change) -> str:
    states = [
        f"{word} {finding.severity}" + ("" if finding.ratio is None else f" at {finding.ratio:.0%}")
        for word, finding in (("was", change.before), ("now", change.after))
        if finding
    ]
    if change.line_share is not None:
        states.append(f"now at {change.line_share:.0%} of the line rate")
    if change.latest.waived:
        states.append("waived")
    return f"  {change.finding.id}  ({', '.join(states)})  {change.reason}".rstrip()


def _document(comparison: Comparison) -> dict[str, Any]:
    groups = {
        outcome.replace(" ", "_"): [_entry(c) for c in comparison.changes if c.outcome == outcome]
        for outcome in OUTCOMES
    }
    return {
        "format": _COMPARISON_FORMAT,
        "verdict": comparison.verdict,
        **groups,
        "incomplete": comparison.incomplete,
        "differences": comparison.differences,
        "notes": comparison.notes,
        "waivers": plain([asdict(waiver) for waiver in comparison.waivers]),
    }


def _entry(change: Change) -> dict[str, Any]:
    finding = change.finding
    return {
        "id": finding.id,
        "kind": finding.kind,
        "target": finding.target,
        "before": _state(change.before),
        "after": _state(change.after),
        "reason": change.reason or None,
        "waived": change.latest.waived,
    }


def _state(finding: Finding | None) -> dict[str, Any] | None:
    return {"id": finding.id, "severity": finding.severity, "ratio": finding.ratio} if finding else None
