"""Hold a run to a baseline: each part to its own figure there, or to its peers' if it is new.

A fall is named as `drift.py` names one. A part that could not be compared is not verified, and makes the run
incomplete. So does a baseline that did not pass, or was measured in another way.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from topodiag.analysis.drift import (
    ACTION,
    fall_finding,
    own_bandwidths,
    slower_bisection,
    slower_endpoints,
    slower_inside_nodes,
)
from topodiag.analysis.figures import (
    BASELINE_FILE,
    Baseline,
    HeldRun,
    bisections_of,
    groups_of,
    latencies_of,
    load_baseline,
    method_of,
    ran_exchanges,
)
from topodiag.analysis.requirement import LEAST_GAIN
from topodiag.analysis.result import BandwidthTable, LinkStatus, PartSet, Result, status_of
from topodiag.analysis.verified import with_verified
from topodiag.analysis.wording import name_endpoints
from topodiag.arrays import Bools, Floats
from topodiag.capabilities import Layer, capabilities
from topodiag.core.findings import Finding
from topodiag.errors import InputError
from topodiag.journal.records import Launch, Run
from topodiag.topology.fabric import Crosses, Fabric

_MOST_LATENCY_GROWTH = 1.5
_SEND_NOTHING = ("preflight", "audit")


def hold_to_baseline(result: Result, fabric: Fabric, run: Run) -> Result:
    """Return the result held to the baseline that the run was given or keeps, if it has one."""
    kept = run.folder / BASELINE_FILE if run.folder else None
    if isinstance(run, HeldRun) and run.baseline:
        baseline, source = run.baseline, run.baseline.source
    elif kept and (kept.exists() or "baseline" in result.launch.settings):
        try:
            baseline, source = load_baseline(kept), str(kept.absolute())
        except (InputError, OSError):
            return _not_held(
                result, fabric, f"its {BASELINE_FILE} is missing or damaged; give --baseline again"
            )
    else:
        return result
    settings = {**result.launch.settings, "baseline": source}
    result = replace(result, launch=replace(result.launch, settings=settings))
    if why := why_not_comparable(baseline, result.launch):
        return _not_held(result, fabric, str(why))
    return _Comparison(result, fabric, baseline).result()


def why_not_comparable(baseline: Baseline, launch: Launch) -> InputError | None:
    """Say why a run cannot be held to a baseline, if it cannot."""
    if baseline.simulated and not launch.simulated:
        return InputError("the baseline is a simulation", "give a run that was measured")
    if baseline.verdict != "pass":
        remedy = "give a run that passed, with the --waivers under which it did"
        return InputError(f"the baseline's verdict is {baseline.verdict}", remedy)
    was, now = baseline.method, method_of(launch)
    unlike = [flag for flag in {**was, **now} if was.get(flag) != now.get(flag)]
    if unlike and launch.command not in _SEND_NOTHING:
        flags = ", ".join(f"{f} ({was.get(f, 'not given')}, now {now.get(f, 'not given')})" for f in unlike)
        return InputError(f"the baseline differs in {flags}", "measure as it did")
    return None


def _not_held(result: Result, fabric: Fabric, why: str) -> Result:
    result = with_verified(result, fabric, PartSet.empty(result.topology))
    return replace(result, incomplete=(*result.incomplete, f"the run was not held to its baseline: {why}"))


class _Comparison:
    """A result beside a baseline that was measured in the same way. The columns are by endpoint."""

    def __init__(self, result: Result, fabric: Fabric, baseline: Baseline) -> None:
        self._result, self._fabric, self._baseline, self._topology = result, fabric, baseline, result.topology
        self._threshold = max(baseline.peer_warn, result.topology.marks.peer_warn)
        self._least = self._threshold / LEAST_GAIN
        """The share of its figure that a single reading must reach, as in a retest."""
        self._line, self._was, self._expected, self._inside = self._figures()
        flows, self._now = result.flows, own_bandwidths(result)
        self._network = flows.rows(flows.crosses != Crosses.NODE)
        self._on_network = self._mask(np.r_[self._network.src, self._network.dst].tolist())
        self._short = self._now < self._least * np.fmin(self._was, self._expected)
        self._compared: dict[str, bool] = {}
        """For each kind of measurement that the run has, whether the baseline has figures for it."""

    def result(self) -> Result:
        """Return the result with a finding for each fall that its own failures do not account for."""
        result = self._result
        failures = [f for f in result.findings if f.severity == "fail" and not f.traits.above_leaves]
        failed, known = self._covered(failures), {finding.id for finding in failures}
        falls = [
            *self._slower_ports(),
            *self._slower_pairs(),
            *self._slower_groups(),
            *self._slower_latencies(),
        ]
        if (
            not falls and result.verdict != "fail"
        ):  # any slow part lowers it, so it is news only if there is none
            falls += self._slower_bisection()
        falls = [_worded(f) for f in falls if f.id not in known and not failed[list(f.endpoints)].all()]
        reasons = []
        if (
            ran_exchanges(result)
            and not self._baseline.exchanges
            and any(f.severity == "fail" for f in falls)
        ):
            falls = [replace(fall, severity="warn") for fall in falls]
            reasons.append(
                "a bisection may read under a one-way baseline; use `topodiag diagnose` to be sure"
            )
        unsettled = ~(self._was > 0) | ~(self._now > 0) | self._short
        unheld = self._on_network & unsettled & ~failed & ~self._covered(falls)
        if unheld.any():
            names = name_endpoints(self._topology, np.flatnonzero(unheld))
            why = "it has no figure for them or their like, or this run has no steady one"
            reasons.append(f"not held to the baseline: {names}; {why}")
        result = self._with_falls(list({fall.id: fall for fall in falls}.values()), unheld)
        notes = [
            f"the baseline has no figure for the {kind}" for kind, has in self._compared.items() if not has
        ]
        if result.launch.command in _SEND_NOTHING:
            notes.append("this run sends nothing, so only its ports' speeds were held to the baseline")
        elif not any(self._compared.values()):
            reasons += [f"{note}; give one that measured the same" for note in notes]
            reasons, notes = reasons or ["the run measured nothing that a baseline has figures for"], []
        return replace(result, incomplete=(*result.incomplete, *reasons), notes=(*result.notes, *notes))

    def _figures(self) -> Floats:
        """Return the baseline's columns in this topology. Peers of one line rate fill the gaps."""
        known, nothing = self._baseline.endpoints, (0.0,) * 4
        every = np.array([*known.values(), nothing])
        own = np.array([known.get(label, nothing) for label in self._topology.labels])
        line = np.nan_to_num(self._fabric.line_gbytes_per_s)
        for rate in np.unique(line):
            for column in (1, 2, 3):
                peers = every[np.isclose(every[:, 0], rate, rtol=0.01) & (every[:, column] > 0), column]
                if len(peers):
                    own[(line == rate) & ~(own[:, column] > 0), column] = np.median(peers)
        return np.where(own > 0, own, np.nan).T

    def _slower_ports(self) -> Iterator[Finding]:
        """Yield the endpoints whose line rate is lower, in a run that has no traffic to show it."""
        line = self._fabric.line_gbytes_per_s
        lower = (line * LEAST_GAIN < self._line) & (self._result.launch.command in _SEND_NOTHING)
        for end in np.flatnonzero(lower).tolist():
            label = self._topology.labels[end]
            yield fall_finding("degraded", label, "its line rate", self._line[end], line[end], [end])

    def _slower_pairs(self) -> Iterator[Finding]:
        result, fabric = self._result, self._fabric
        falls: list[Finding] = []
        if self._on_network.any():
            self._compared["bandwidth"] = bool((self._was > 0).any())
            if len(np.unique(fabric.node_of[self._on_network])) > 2:  # two show nothing of a rail or a leaf
                falls += slower_endpoints(result, fabric, self._was, self._expected, self._threshold)
            falls += self._slower_paths(self._short & ~self._covered(falls))
        if Layer.GPU in capabilities(result.launch.transport).tests and len(self._network.src) < len(
            result.flows.src
        ):
            self._compared["bandwidth inside nodes"] = bool((self._inside > 0).any())
            falls += slower_inside_nodes(result, fabric, self._inside, self._threshold)
        return iter(falls)

    def _slower_paths(self, short: Bools) -> Iterator[Finding]:
        """Yield the falls of endpoints whose partners were all on one node, so that either may be slow."""
        node_of, labels, flows = self._fabric.node_of, self._topology.labels, self._network
        partners, between = defaultdict[int, set[int]](set), defaultdict[tuple[int, ...], set[int]](set)
        for src, dst in zip(
            flows.src[short[flows.src]].tolist(), flows.dst[short[flows.src]].tolist(), strict=True
        ):
            partners[src].add(dst)
        for end, others in partners.items():
            if len(nodes := set(node_of[[end, *others]].tolist())) > 2:
                continue
            if len(others) > 1 and not short[list(others)].any():  # they do better with its node's other NICs
                yield fall_finding(
                    "endpoint", labels[end], "its bandwidth", self._was[end], self._now[end], [end]
                )
            else:
                between[tuple(sorted(nodes))].update([end], [e for e in others if short[e]] or others)
        for pair, members in between.items():
            ends = sorted(members)
            exact = len(ends) == 2 and self._result.launch.rails_chosen
            names = [labels[end] for end in ends] if exact else [self._topology.nodes[n].name for n in pair]
            was, now = (float(np.median(column[ends][short[ends]])) for column in (self._was, self._now))
            fall = fall_finding("path", " ".join(names), "the bandwidth between them", was, now, ends)
            yield replace(fall, candidates=tuple(names), action="add a third node, to tell which end is slow")

    def _slower_bisection(self) -> Iterator[Finding]:
        for name in bisections_of(self._result).keys() & self._baseline.bisections.keys():
            yield from slower_bisection(self._result, self._baseline.bisections[name], self._threshold)

    def _slower_groups(self) -> Iterator[Finding]:
        """Yield the groups under their own figure, or under that of as large groups in the same case."""
        own, alike = {}, defaultdict(list)
        for figure in self._baseline.groups:
            own[figure.case, *figure.endpoints] = figure.busbw
            alike[figure.case, len(figure.endpoints)].append(figure.busbw)
        usual = {key: float(np.median(figures)) for key, figures in alike.items()}
        for case, group, members, busbw in groups_of(self._result):
            was = usual.get((case, len(members)), 0.0)
            was = min(was, own.get((case, *members), was))  # its lead over its peers may have been chance
            self._compared["collectives"] = self._compared.get("collectives", True) and was > 0
            if busbw < self._least * was:
                ends = sorted(self._topology.index[label] for label in members)
                yield fall_finding(
                    "group", group, f"the bus bandwidth of {case.split()[1]}", was, busbw, ends
                )

    def _slower_latencies(self) -> Iterator[Finding]:
        """Yield the cluster, if its usual latency has grown. The run itself holds each pair to that."""
        figures, ends = self._baseline.latencies_us, np.flatnonzero(self._result.coverage.measured).tolist()
        for hops, now in latencies_of(self._result).items():
            self._compared["latency"] = self._compared.get("latency", True) and hops in figures
            if now > _MOST_LATENCY_GROWTH * figures.get(hops, np.inf):
                summary = f"the median latency rose from {figures[hops]:.3g} to {now:.3g} µs"
                name = self._topology.name
                yield Finding("cluster", name, "fail", summary, ACTION, endpoints=tuple(ends), latency_us=now)

    def _with_falls(self, falls: Sequence[Finding], unheld: Bools) -> Result:
        result = self._result
        ends = BandwidthTable(*(column.copy() for column in vars(result.endpoints).values()))
        for fall in (fall for fall in falls if fall.kind != "group"):
            members = list(fall.endpoints)
            status = status_of(fall) or LinkStatus.SUSPECT
            ends.status[members] = np.maximum(ends.status[members], status)
            ends.expected[members] = np.fmax(ends.expected[members], self._was[members])
        new, findings = {fall.id: fall for fall in falls}, []
        for finding in result.findings:  # the run's own warning says more of the part, such as its direction
            if (same := new.pop(finding.id, None)) and same.severity == "fail":
                finding = replace(finding, severity="fail", evidence=(same.summary, *finding.evidence))
            findings.append(finding)
        findings += new.values()
        findings.sort(key=lambda finding: finding.severity != "fail")
        shown = result.coverage.verified or PartSet.empty(self._topology)
        shown = replace(shown, endpoints=shown.endpoints & ~unheld)
        return with_verified(replace(result, findings=tuple(findings), endpoints=ends), self._fabric, shown)

    def _covered(self, findings: Sequence[Finding]) -> Bools:
        return self._mask([end for finding in findings for end in finding.endpoints])

    def _mask(self, endpoints: Sequence[int]) -> Bools:
        mask = np.zeros(self._fabric.n_endpoints, bool)
        mask[list(endpoints)] = True
        return mask


def _worded(fall: Finding) -> Finding:
    return replace(fall, summary=f"Against the baseline, {fall.summary}.")
