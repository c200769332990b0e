"""The verdict and the findings in words, the same in every format.

The phrases are made from a result's fields. A finding's own sentences are passed on, and never read.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass

import numpy as np

from topodiag.analysis.analyzers.collectives import reporting_threshold
from topodiag.analysis.result import HeldTo, Result
from topodiag.analysis.thresholds import marks_for
from topodiag.analysis.wording import listed, utc_time
from topodiag.arrays import Bools
from topodiag.core.causes import CAUSES
from topodiag.core.findings import Finding
from topodiag.messages import counted
from topodiag.report.layout import known, line_percent, percent, three_digits
from topodiag.report.view import View
from topodiag.topology.fabric import Crosses
from topodiag.topology.model import ANY_RAIL, Marks, Swap

SIMULATED = "SIMULATED: these values come from a model. Nothing was measured."
DIRECTIONS = {"tx": "sending", "rx": "receiving", "both": "both ways"}
MOST_CANDIDATES = 8
_SHORT = 0.03
"""A smaller shortfall from what was expected is within the scatter of a healthy run."""
_OVERSUBSCRIBED = 1.05
"""Uplinks that allow less than the NICs do, by this factor, are worth a mention."""


@dataclass(frozen=True)
class MainBandwidth:
    """The bandwidth that heads a report, in GB/s."""

    name: str
    measured: float
    expected: float | None
    line_share: float | None
    oversubscription: float | None = None


def is_inspection(result: Result) -> bool:
    """Tell an audit or a preflight, which look and send nothing, from a measurement."""
    return not len(result.flows.src) and result.launch.command in ("audit", "preflight")


def covered(result: Result) -> Bools:
    """Return whether each endpoint counts towards the N of `N of M endpoints`."""
    return result.coverage.launched if is_inspection(result) else result.coverage.measured


def endpoints_phrase(result: Result) -> str:
    """Return `N of M endpoints`, with what was done to them."""
    done = "checked" if is_inspection(result) else "simulated" if result.launch.simulated else "measured"
    return f"{covered(result).sum()} of {len(result.topology.endpoints)} endpoints {done}"


def finding_status(finding: Finding) -> str:
    """Return `waived`, or else the finding's severity."""
    return "waived" if finding.waived else finding.severity


def findings_phrase(result: Result) -> str:
    """Count the failures, the warnings and the waived findings."""
    states = [finding_status(finding) for finding in result.findings]
    nouns = {"fail": "failure", "warn": "warning", "waived": "waived finding"}
    counts = ((states.count(state), noun) for state, noun in nouns.items())
    return ", ".join(counted(number, noun) for number, noun in counts if number) or "no findings"


def verdict_line(result: Result) -> str:
    """Return the verdict in one line."""
    line = f"{result.verdict.upper()}: {endpoints_phrase(result)}, {findings_phrase(result)}"
    return f"{line}; not verified: {rest}" if (rest := not_verified_phrase(result)) else line


def not_verified_phrase(result: Result) -> str:
    """Name the kinds of part that are not verified, and how many, if others are verified."""
    kinds = [
        tally.kind if not tally.verified else f"{tally.not_verified} of {tally.total} {tally.kind}"
        for tally in result.coverage.tallies
        if tally.not_verified
    ]
    if len(result.topology.nodes) > 1 and any(switch.assumed for switch in result.topology.switches):
        kinds.append("undescribed switches")
    return ", ".join(kinds)


def title(view: View) -> str:
    """Return the report's title, with the cluster's name."""
    return f"{view.title or 'Network report'}: {view.result.topology.name}"


def run_line(result: Result) -> str:
    """Say what was run, on what, and when."""
    launch, topology = result.launch, result.topology
    facts = [f"topodiag {launch.command}", f"{topology.name} ({counted(len(topology.nodes), 'node')})"]
    if not (is_inspection(result) or launch.simulated):
        facts.append(f"transport {launch.transport}")
    if launch.time > 0 and not launch.simulated:
        facts.append(utc_time(launch.time))
    return ", ".join(facts)


def running_head(view: View) -> str:
    """Return the heading of each printed page: the cluster, the run's date and the verdict."""
    result, launch = view.result, view.result.launch
    date = utc_time(launch.time) if launch.time > 0 else "date of the run unknown"
    return f"{title(view)} · {date} · {result.verdict.upper()}{' (simulated)' if launch.simulated else ''}"


def main_bandwidth(result: Result) -> MainBandwidth | None:
    """Return the bisection bandwidth or, if no round was a bisection, that of the median pair."""
    if total := result.bisection:
        name = f"bisection bandwidth {_where(total.crosses, total.between_hosts)}"
        name += ", with flows steered apart" if total.steered else ""
        return MainBandwidth(name, total.measured, total.expected, total.line_share, total.oversubscription)
    flows = result.flows
    rows, crosses = np.flatnonzero(~flows.retest & (flows.crosses != Crosses.NODE)), Crosses.NETWORK
    if not len(rows):
        rows, crosses = np.flatnonzero(~flows.retest), Crosses.NODE
    if not len(rows):
        return None
    row = rows[np.argsort(flows.gbytes_per_s[rows])[(len(rows) - 1) // 2]]
    src, dst = (result.topology.endpoints[end[row]] for end in (flows.src, flows.dst))
    between_hosts = src.node != dst.node
    measured, expected, share = (flows.gbytes_per_s[row], flows.expected[row], flows.line_share[row])
    return MainBandwidth(
        f"median pair {_where(crosses.word, between_hosts)}", float(measured), known(expected), known(share)
    )


def _where(crosses: str, between_hosts: bool) -> str:
    return off_network_phrase(between_hosts) if crosses == Crosses.NODE.word else f"across the {crosses}"


def off_network_phrase(between_hosts: bool) -> str:
    """Say where traffic went that crossed no cable. NVLink may join several hosts."""
    return "over NVLink" if between_hosts else "inside the node"


def speed_phrase(gbytes_per_s: float) -> str:
    """Give a bandwidth in bytes, as NCCL does, and in bits, as links are sold."""
    return f"{three_digits(gbytes_per_s)} GB/s ({three_digits(8 * gbytes_per_s)} Gb/s)"


def expected_phrase(main: MainBandwidth) -> str:
    """Give what the run's own pairs, and the routing, lead one to expect. To reach that is no 100%."""
    if not (expected := known(main.expected)):
        return "nothing to compare it with"
    short = 1 - main.measured / expected
    return f"expected {three_digits(expected)} GB/s" + (
        f" ({percent(short)} short)" if short >= _SHORT else ""
    )


def line_rate_phrase(result: Result, main: MainBandwidth) -> str:
    """Say what the share of the line rate is a share of, or that there is none."""
    hosts_only = result.topology.rails == (ANY_RAIL,)
    if main.line_share is None:
        return "no line rate is known" + (" for a host's bandwidth" if hosts_only else "")
    if main.oversubscription and main.oversubscription > _OVERSUBSCRIBED:
        of_nics = line_percent(main.line_share / main.oversubscription)
        return f"of the line rate of oversubscribed uplinks ({of_nics} of the NICs')"
    return "of the line rate of one NIC" if hosts_only else "of the line rate"


def bandwidth_line(result: Result) -> str | None:
    """Give the main bandwidth, its share of the line rate, and what was expected."""
    if (main := main_bandwidth(result)) is None:
        return None
    of_line = line_rate_phrase(result, main)
    if main.line_share is not None:
        of_line = f"{line_percent(main.line_share)} {of_line}"
    name = main.name[0].upper() + main.name[1:]
    return f"{name}: {speed_phrase(main.measured)}, {of_line}; {expected_phrase(main)}"


def how_summed(result: Result) -> str | None:
    """Say how the table of pairs adds up to the bisection bandwidth."""
    if not (total := result.bisection) or not total.sums:
        return None
    words = f"Bisection: the sum over {counted(total.n_pairs, 'pair')}, each in its slower direction"
    if total.n_planes > 1:
        words += f", on {total.n_planes} planes that took turns"
    if len(total.sums) > 1:
        words += f", in the median of {len(total.sums):,} rounds"
    if total.n_crossing < total.n_pairs:
        words += f"; only {total.n_crossing:,} of them crossed the {total.crosses}"
    return f"{words}."


def thresholds_phrase(marks: Marks) -> str:
    """Give the four thresholds."""
    peer_warn, peer_fail, line_warn, line_fail = (f"{share * 100:g}%" for share in astuple(marks))
    return (
        f"warn under {peer_warn} and fail under {peer_fail} of comparable measurements;"
        f" warn under {line_warn} and fail under {line_fail} of what the line rate allows"
    )


def thresholds_line(view: View) -> str | None:
    """Say which thresholds were applied to the measurements; in a sign-off, to each run's if they differ."""
    runs = [(run.name, run.result) for run in view.signoff.runs] if view.signoff else [("", view.result)]
    names = defaultdict(list)
    for name, result in runs:
        if applied := _thresholds_applied(result):
            names[applied].append(name)
    heading = "Thresholds of {}" if len(names) > 1 else "Thresholds"
    return " ".join(f"{heading.format(', '.join(own))}: {text}." for text, own in names.items()) or None


def _thresholds_applied(result: Result) -> str:
    held_to, marks = result.coverage.held_to, marks_for(result.topology.marks, result.launch)
    peer_warn, peer_fail, line_warn, line_fail = (f"{share * 100:g}%" for share in astuple(marks))
    clauses = {
        HeldTo.PEERS: f"warn under {peer_warn} and fail under {peer_fail} of comparable measurements",
        HeldTo.LINE_RATE: f"warn under {line_warn} and fail under {line_fail} of what the line rate allows",
        HeldTo.HALF_THE_THRESHOLDS: "half those shares for messages too small to fill a link",
        HeldTo.WARNINGS_ONLY: f"inside a node with no like, only warn, under {peer_warn} of its median pair",
    }
    applied = [clause for standard, clause in clauses.items() if standard in held_to]
    if HeldTo.LINE_RATE not in held_to and np.isfinite(result.flows.line_share).any():
        applied.append("the line rate fails nothing in this run, and can only make it incomplete")
    if result.collectives:
        least = reporting_threshold(marks, result.launch)
        warn = f"warn under {peer_warn} and " if least > marks.peer_fail else ""
        applied.append(f"collectives {warn}fail under {peer_fail} of like groups, if they have any")
    return "; ".join(applied)


def cautions(view: View) -> list[str]:
    """Return what a reader must know before trusting the rest of the report."""
    result = view.result
    lines = [SIMULATED] if result.launch.simulated else []
    if view.original:
        lines.append(
            "This report's thresholds differ from the run's."
            f" Here: {thresholds_phrase(marks_for(result.topology.marks, result.launch))}."
            f" The run's own verdict was {view.original.verdict.upper()}, and its retests were chosen,"
            f" by its thresholds: {thresholds_phrase(marks_for(view.original.marks, result.launch))}."
        )
    if view.only_endpoints is not None or view.only_findings is not None:
        lines.append(
            f"Filtered: showing {len(view.findings)} of {counted(len(result.findings), 'finding')} and"
            f" {view.shown.sum()} of {len(view.shown)} endpoints. The verdict is that of the whole run."
        )
    if view.redaction_key is not None:
        lines.append(
            "Redacted: names, addresses and GUIDs are replaced, and so is any word that may be a name."
        )
    return lines


def finding_facts(finding: Finding) -> list[str]:
    """Return a finding's direction, bandwidth and status, each in a few words."""
    facts = [DIRECTIONS[finding.direction]] if finding.direction else []
    if known(finding.ratio) is not None:
        facts.append(f"{percent(finding.ratio)} of expected")
    if finding.line_share is not None:
        facts.append(f"{line_percent(finding.line_share)} of the line rate")
    if None not in (known(finding.measured), known(finding.expected)):
        facts.append(f"{three_digits(finding.measured)} of {three_digits(finding.expected)} GB/s")
    if finding.intermittent:
        facts.append("intermittent")
    if finding.confirmed and facts:
        facts.append("confirmed")
    return facts


def cause_phrase(finding: Finding) -> str:
    """Name the cause and what points to it. Empty where none is wanted, as for a miswiring."""
    if finding.cause:
        return f"{CAUSES[finding.cause].name}. {finding.cause_evidence}".rstrip()
    measured = finding.ratio is not None or finding.latency_us is not None
    if finding.cause_evidence or (measured and finding.traits.width is not None and not finding.repair):
        return f"not known yet. {finding.cause_evidence}".rstrip()
    return ""


def finding_evidence(finding: Finding) -> list[str]:
    """Return the evidence that `cause_phrase` leaves, then the candidates and the times."""
    lines = [line for line in finding.evidence if line != finding.cause_evidence]
    if finding.candidates:
        lines.append(f"Could be: {listed(finding.candidates, MOST_CANDIDATES)}")
    if finding.times:
        lines.append(f"Seen at: {listed([utc_time(time) for time in finding.times], 4)}")
    return lines


def next_steps(findings: Sequence[Finding]) -> list[str]:
    """Return each finding's action, but of a swap only the first half's: the second points to it."""
    other_half, seen, actions = swaps(findings), set(), []
    for finding in findings:
        other = other_half.get(finding.id)
        if other and other.id in seen:
            actions.append(f"no action: the swap for {other.target} fixes both cables")
        else:
            actions.append(finding.action)
        seen.add(finding.id)
    return actions


def swaps(findings: Iterable[Finding]) -> dict[str, Finding]:
    """Return, by id, the other half of each swap whose halves are both among the findings."""
    halves = {finding.repair: finding for finding in findings if isinstance(finding.repair, Swap)}
    return {
        finding.id: other
        for swap, finding in halves.items()
        if swap.this != swap.other and (other := halves.get(Swap(swap.other, swap.this)))
    }
