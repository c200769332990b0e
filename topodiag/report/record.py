"""What a verdict rests on, for whoever signs it: stages, runs, repairs, the contract and waivers."""

from dataclasses import asdict
from typing import Any

from topodiag.analysis.contract import Reading, readings
from topodiag.analysis.result import Result, Waiver
from topodiag.analysis.signoff.model import SignedRun, SignOff, Stage
from topodiag.messages import counted
from topodiag.report.figures import UNKNOWN, moment
from topodiag.report.headline import covered, is_inspection
from topodiag.report.layout import Section, Table
from topodiag.report.view import View
from topodiag.units import format_duration

_STATES = {"done": "done", "partial": "done on part of the cluster", "simulated": "MISSING: only simulated"}


def record_section(view: View) -> Section:
    """Return the record as a section of its own, for a report that has no room for signatures."""
    return Section("What the verdict rests on", tables=record_tables(view))


def record_tables(view: View) -> list[Table]:
    """Return those of the tables that have rows."""
    tables = [
        *(_signoff_tables(view.signoff) if view.signoff else ()),
        _contract(view),
        _waivers(view.result),
    ]
    return [table.without_blank_columns() for table in tables if table.rows]


def stage_words(stage: Stage) -> str:
    """Say how far a stage has come."""
    if stage.state == "missing":
        return "MISSING" if stage.required else "not done, and not required"
    return _STATES[stage.state]


def waiver_state(waiver: Waiver) -> str:
    """Say whether a waiver counts."""
    if waiver.expired:
        return "EXPIRED, so it does not count"
    return "in force" if waiver.matched else "matches no finding"


def waiver_line(waiver: Waiver) -> str:
    """Give a waiver in one line."""
    until = f", until {waiver.until}" if waiver.until else ""
    return f"{waiver.finding}: {waiver.reason}{until}: {waiver_state(waiver)}"


def signoff_document(signoff: SignOff) -> dict[str, Any]:
    """Return the JSON's `signoff`."""
    return {
        "missing": signoff.missing,
        "stages": [asdict(stage) for stage in signoff.stages],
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


def contract_document(contract: tuple[Reading, ...]) -> list[dict[str, Any]]:
    """Return the JSON's `contract`."""
    return [
        {"name": r.name, "required": r.required, "measured": r.measured, "unit": r.unit, "met": r.met}
        for r in contract
    ]


def _signoff_tables(signoff: SignOff) -> list[Table]:
    stages = [(stage.name, stage_words(stage), ", ".join(stage.runs)) for stage in signoff.stages]
    lacking = [i for i, stage in enumerate(signoff.stages) if stage.required and stage.state != "done"]
    headers = ("run", "command", "transport", "began", "length", "endpoints", "its own verdict")
    cleared = [
        (f"{c.finding.severity.upper()} {c.finding.id}", c.found_by, c.cleared_by) for c in signoff.cleared
    ]
    return [
        Table("Stages", ("stage", "state", "runs"), "lll", stages, alarming=lacking),
        Table("Runs, the earliest first", headers, "lllllrl", [_run_cells(run) for run in signoff.runs]),
        Table(
            "Cleared: a later run could have seen each of these, and did not",
            ("finding", "found by", "cleared by"),
            "lll",
            cleared,
        ),
    ]


def _run_cells(run: SignedRun) -> tuple[str, ...]:
    result, launch = run.result, run.result.launch
    return (
        run.name,
        launch.command,
        UNKNOWN if is_inspection(result) else launch.transport,
        moment(result.timeline[0].time if result.timeline else launch.time) if launch.time > 0 else UNKNOWN,
        _length(result),
        f"{covered(result).sum()} of {len(result.topology.endpoints)}",
        run.verdict.upper() + (f", replaced by {run.replaced_by}" if run.replaced_by else ""),
    )


def _length(result: Result) -> str:
    if not result.timeline:
        return UNKNOWN
    first, last = result.timeline[0], result.timeline[-1]
    cycles = counted(last.cycle, "cycle")
    return f"{cycles} over {format_duration(last.time - first.time)}" if last.time > first.time else cycles


def _contract(view: View) -> Table:
    contract = view.signoff.contract if view.signoff else tuple(readings(view.result))
    if not view.signoff:  # one run answers only for what it measured
        contract = tuple(reading for reading in contract if reading.measured is not None)
    rows = [
        (
            r.name,
            f"{'at most' if r.is_ceiling else 'at least'} {r.required:.5g} {r.unit}",
            UNKNOWN if r.measured is None else f"{r.measured:.5g} {r.unit}",
            {True: "met", False: "NOT MET", None: "not settled"}[r.met],
        )
        for r in contract
    ]
    unmet = [i for i, reading in enumerate(contract) if reading.breached]
    return Table("Contract", ("figure", "required", "measured", "state"), "lrrl", rows, alarming=unmet)


def _waivers(result: Result) -> Table:
    rows = [(w.finding, w.reason, str(w.until or "no end"), waiver_state(w)) for w in result.waivers]
    expired = [i for i, waiver in enumerate(result.waivers) if waiver.expired]
    return Table("Waivers", ("finding", "reason", "until", "state"), "llll", rows, alarming=expired)
