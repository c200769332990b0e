"""What a verdict rests on and what it leaves out, for whoever signs it.

That is the stages and their runs, the cleared findings, the contract, the waivers, and what was not measured.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from topodiag.analysis.contract import readings
from topodiag.analysis.result import Result, Waiver
from topodiag.analysis.sign_off import SignedRun, SignOff
from topodiag.analysis.stages import STAGES, Stage, least_burn_in_s, stages_of
from topodiag.analysis.wording import utc_time
from topodiag.capabilities import Layer, capabilities
from topodiag.messages import counted
from topodiag.report.headline import cautions, covered, is_inspection, verdict_line
from topodiag.report.layout import UNKNOWN, Section, Table
from topodiag.report.view import View
from topodiag.topology.fabric import Crosses
from topodiag.units import format_duration, format_share

_STATES = {
    "done": "done",
    "insufficient": "MISSING: no run of it counts",
    "partial": "done on part of the cluster",
    "simulated": "MISSING: only simulated",
}
_SINGULAR = {"leaves": "leaf", "switches": "switch", "cables between switches": "cable between switches"}
_MOST_WAIVERS = 4
"""Beside the verdict. The table of waivers has them all."""


def signoff_section(view: View) -> Section:
    """Leave room for signatures under the verdict, and under what the run left undone."""
    rows = [(role, "", "", "") for role in ("Tested by", "Accepted by")]
    lines = [*cautions(view), f"{verdict_line(view.result)}.", *_limits(view.result), *reservations(view)]
    signatures = Table("", ("role", "name", "date", "signature"), "llll", rows)
    return Section("Sign-off", lines, [*record_tables(view), signatures])


def reservations(view: View) -> list[str]:
    """Return what belongs beside the verdict, since it could make a reader hesitate to rely on it."""
    # Those that do not count come first: each leaves a failure standing, or is a mistake.
    waivers = sorted(view.result.waivers, key=lambda w: w.matched and not (w.expired or w.outgrown))
    lines = [f"Waiver of {waiver_line(waiver)}." for waiver in waivers[:_MOST_WAIVERS]]
    if rest := Counter(map(waiver_state, waivers[_MOST_WAIVERS:])):
        lines.append(f"More waivers: {'; '.join(f'{state} ({count})' for state, count in rest.items())}.")
    if view.signoff or "signoff" in view.sections:
        left_out = view.signoff.left_out if view.signoff else ()
        lines += [*_transports(view.sources), *_stages_left_out(view), *(f"{why}." for why in left_out)]
        lines.append(verified_line(view))
    return lines


def verified_line(view: View) -> str:
    """Say by which evidence how many parts were verified."""
    result, by_means = view.result, defaultdict[str | None, list[tuple[str, int]]](list)
    if view.signoff:
        for each in view.signoff.verified:
            by_means[each.by].append((each.kind, each.count))
    else:
        means = "audit" if is_inspection(result) else "traffic"
        by_means[means] = [(tally.kind, tally.verified) for tally in result.coverage.tallies]
    clauses = [
        f"by {by}: {parts}"
        for by, counts in by_means.items()
        if by and (parts := ", ".join(_parts_phrase(kind, count) for kind, count in counts if count))
    ]
    opening = "A real run would have verified" if result.launch.simulated else "Verified"
    return f"{opening} {'; '.join(clauses)}." if clauses else "No part was verified."


def _parts_phrase(kind: str, count: int) -> str:
    if kind == "uplinks":
        return f"the uplinks of {_parts_phrase('leaves', count)}"
    kind = "cables between switches" if kind == "cables" else kind
    return f"{count:,} {kind}" if count > 1 else f"1 {_SINGULAR.get(kind, kind.removesuffix('s'))}"


def what_was_not_measured(result: Result) -> str | None:
    """Say so if the run sent no traffic, or none over the network."""
    if is_inspection(result):
        looked_at = "the cabling as its file lists it" if result.launch.command == "audit" else "the hosts"
        return f"No traffic was sent, so no network link was measured. Only {looked_at} could be checked."
    if result.launch.simulated:
        return "No traffic was sent, so no network link was measured."
    if not (len(result.flows.src) or result.collectives):
        if result.latencies:
            return "Only latency was measured, so the bandwidth of no link was."
        return "No traffic was measured, so no network link was measured."
    if not _crossed_the_network(result):
        return "No network link was measured: all the traffic stayed inside its node, or on NVLink."
    return None


def _limits(result: Result) -> list[str]:
    """Return all that someone who signs for the network must know was left undone."""
    lines = [f"Incomplete: {reason}" for reason in result.incomplete]
    if unmeasured := what_was_not_measured(result):
        return [unmeasured, *lines]
    if any(switch.assumed for switch in result.topology.switches):
        lines.append("Wiring that the topology does not describe was not tested cable by cable.")
    network = result.flows.crosses != Crosses.NODE
    if network.any() and np.isnan(result.flows.expected[network]).all():
        lines.append("The network's measurements had nothing to be compared with.")
    elif network.any() and not result.launch.held_to_line_rate:
        lines.append("Parts were compared with each other, and none was failed against a line rate.")
    return lines


def _stages_left_out(view: View) -> list[str]:
    """Say which stages of an acceptance the verdict does without."""
    if view.signoff:
        opening = "Not required for this verdict, and not done"
        lacking = [
            stage.name for stage in view.signoff.stages if not stage.required and stage.state != "done"
        ]
    else:
        opening = "This verdict is that of one run, and does not include"
        lacking = [stage for stage in STAGES if stage not in stages_of(view.result)]
    return [f"{opening}: {', '.join(lacking)}."] if lacking else []


def _transports(results: Sequence[Result]) -> list[str]:
    """Say what carried real traffic, and if none passed through NCCL or the GPUs."""
    used = {r.launch.transport for r in results if not (is_inspection(r) or r.launch.simulated)}
    untested = [
        words
        for layer, words in ((Layer.NCCL, "NCCL"), (Layer.GPU, "the GPUs"))
        if not any(layer in capabilities(transport).tests for transport in used)
    ]
    if not used or not untested:
        return [f"Traffic was carried by {' and '.join(sorted(used))}."] if used else []
    verb = "was" if untested == ["NCCL"] else "were"
    return [
        f"Only {' and '.join(sorted(used))} carried traffic, so {' and '.join(untested)} {verb} not tested."
    ]


def _crossed_the_network(result: Result) -> bool:
    if not np.isin(result.flows.crosses, (Crosses.NODE, Crosses.NO_PATH)).all():
        return True
    endpoints = result.topology.endpoints
    groups = {row.endpoints for row in result.collectives}
    return any(len({endpoints[i].node for i in group}) > 1 for group in groups)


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
    if waiver.outgrown:
        why = f"is under its floor of {format_share(waiver.min_ratio)}" if waiver.min_ratio else "has grown"
        return f"the fault {why}, so it does not count"
    if waiver.matched and waiver.min_ratio:
        return f"in force, down to {format_share(waiver.min_ratio)}"
    return "in force" if waiver.matched else "matches no finding"


def waiver_line(waiver: Waiver) -> str:
    """Give a waiver in one line."""
    until = f", until {waiver.until}" if waiver.until else ""
    return f"{waiver.finding}: {waiver.reason}{until}: {waiver_state(waiver)}"


def _signoff_tables(signoff: SignOff) -> list[Table]:
    stages = [(stage.name, stage_words(stage), ", ".join(stage.runs)) for stage in signoff.stages]
    lacking = [i for i, stage in enumerate(signoff.stages) if stage.required and stage.state != "done"]
    headers = ("run", "command", "transport", "began", "length", "endpoints", "its own verdict")
    cleared = [
        (f"{c.finding.severity.upper()} {c.finding.id}", c.found_by, c.cleared_by) for c in signoff.cleared
    ]
    verified = [(each.kind, each.by or "NOTHING", f"{each.count:,}") for each in signoff.verified]
    by_nothing = [i for i, each in enumerate(signoff.verified) if not each.by]
    return [
        Table(
            "What verified each part", ("parts", "verified by", "count"), "llr", verified, alarming=by_nothing
        ),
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
        utc_time(result.timeline[0].time if result.timeline else launch.time) if launch.time > 0 else UNKNOWN,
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
            f"{'at most' if r.is_ceiling else 'at least'} {r.in_words(r.required)}",
            UNKNOWN if r.measured is None else r.in_words(r.measured),
            {True: "met", False: "NOT MET", None: "not settled"}[r.met],
        )
        for r in contract
    ]
    rows += _terms_of_stages(view.signoff) if view.signoff else ()
    unmet = [i for i, reading in enumerate(contract) if reading.breached]
    return Table("Contract", ("measurement", "required", "measured", "state"), "lrrl", rows, alarming=unmet)


def _terms_of_stages(signoff: SignOff) -> Iterator[tuple[str, str, str, str]]:
    """Yield the contract's terms that decide which runs count for a stage."""
    contract, stages = signoff.result.topology.contract, {stage.name: stage for stage in signoff.stages}
    states = {name: "met" if stage.state == "done" else "not settled" for name, stage in stages.items()}
    runs = [run.result for run in signoff.runs if run.name in stages["burn-in"].runs]
    if loads := [
        run.load_seconds[run.coverage.measured].min() for run in runs if run.coverage.measured.any()
    ]:
        least = f"at least {format_duration(least_burn_in_s(contract))}"
        yield "burn-in under load", least, format_duration(max(loads)), states["burn-in"]
    if contract.transport:
        used = {run.result.launch.transport for run in signoff.runs if run.name in stages["diagnosis"].runs}
        yield "transport", contract.transport, ", ".join(sorted(used)) or UNKNOWN, states["diagnosis"]


def _waivers(result: Result) -> Table:
    rows = [(w.finding, w.reason, str(w.until or "no end"), waiver_state(w)) for w in result.waivers]
    expired = [i for i, waiver in enumerate(result.waivers) if waiver.expired or waiver.outgrown]
    return Table("Waivers", ("finding", "reason", "until", "state"), "llll", rows, alarming=expired)
