"""`topodiag compare`: what was fixed between two runs, and what became slower."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from topodiag.analysis.analyze import analyze
from topodiag.analysis.compare import OUTCOMES, Change, Comparison, compare
from topodiag.analysis.repair import retest_command
from topodiag.analysis.result import Finding
from topodiag.cli.flags import add_json, add_topology, add_waivers
from topodiag.errors import Exit
from topodiag.importers.measurements import load_run
from topodiag.importers.topology import load_topology
from topodiag.journal.reader import is_run_folder
from topodiag.journal.records import LOGS
from topodiag.messages import printable
from topodiag.report.json_format import plain
from topodiag.report.record import waiver_line

FORMAT = 1


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    about = "a run folder, a measurement CSV or nccl-tests logs, from {} the repair"
    parser.add_argument("before", type=Path, metavar="BEFORE", help=about.format("before"))
    parser.add_argument("after", type=Path, metavar="AFTER", help=about.format("after"))
    add_topology(parser)
    add_json(parser)
    add_waivers(parser)


def run(args: argparse.Namespace) -> int:
    """Print the comparison, and return the exit status of its verdict."""
    topology = load_topology(args.topology) if args.topology else None
    before, after = (
        analyze(load_run([path], None if is_run_folder(path) else topology))
        for path in (args.before, args.after)
    )
    comparison = compare(before, after, args.waivers)
    simulated = before.launch.simulated or after.launch.simulated
    untested = [c.finding for c in comparison.changes if c.outcome == "not retested" and not c.finding.waived]
    # No command of ours can clear what another tool's logs showed.
    retest = None if before.launch.transport in LOGS else retest_command(before, untested)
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
    states += ["waived"] * (change.after or change.finding).waived
    return f"  {change.finding.id}  ({', '.join(states)})  {change.reason}".rstrip()


def _document(comparison: Comparison) -> dict[str, Any]:
    groups = {
        outcome.replace(" ", "_"): [_entry(c) for c in comparison.changes if c.outcome == outcome]
        for outcome in OUTCOMES
    }
    remarks = {"incomplete": comparison.incomplete, "differences": comparison.differences}
    remarks |= {"notes": comparison.notes}
    waivers = plain([asdict(waiver) for waiver in comparison.waivers])
    return {"format": FORMAT, "verdict": comparison.verdict, **groups, **remarks, "waivers": waivers}


def _entry(change: Change) -> dict[str, Any]:
    finding = change.finding
    return {
        "id": finding.id,
        "kind": finding.kind,
        "target": finding.target,
        "before": _state(change.before),
        "after": _state(change.after),
        "reason": change.reason or None,
        "waived": (change.after or finding).waived,
    }


def _state(finding: Finding | None) -> dict[str, Any] | None:
    return {"id": finding.id, "severity": finding.severity, "ratio": finding.ratio} if finding else None
