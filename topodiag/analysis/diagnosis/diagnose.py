"""From the rounds of one or more steps to their faults."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from topodiag.analysis.diagnosis import doubts
from topodiag.analysis.diagnosis.faults import Doubt, Fault, assess
from topodiag.analysis.diagnosis.hypothesis import Cause
from topodiag.analysis.diagnosis.loads import Loads, loads_of
from topodiag.analysis.diagnosis.noise import Noise
from topodiag.analysis.diagnosis.observations import Observations, joined, observe
from topodiag.analysis.diagnosis.other_traffic import with_other_traffic
from topodiag.analysis.diagnosis.overlaps import (
    as_whole_nodes,
    reconcile,
    unsure_under_slow_spines,
    without_partners,
)
from topodiag.analysis.diagnosis.pairs import PairVerdict, judge_pairs
from topodiag.analysis.diagnosis.parts import parts_of
from topodiag.analysis.diagnosis.samples import Samples, count_pairs
from topodiag.analysis.diagnosis.score import Rules, Scorer
from topodiag.analysis.diagnosis.search import Search
from topodiag.analysis.diagnosis.tables_fit import TablesCheck, TablesFit, unconfirmed_across
from topodiag.analysis.diagnosis.totals import Totals
from topodiag.analysis.diagnosis.tuning import FEWEST_ROUNDS, OVER_LINE_RATE, SUSPICION
from topodiag.arrays import Bools, split
from topodiag.core.capabilities import capabilities
from topodiag.journal.records import Launch
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes import links_of

_SELDOM = 0.25
"""Where fewer of the flows that could collide seem to have, the switches may be spreading them."""


@dataclass(frozen=True)
class Diagnosis:
    """The faults, and all that they were found from."""

    fabric: Fabric
    """With its switches marked as assumed, if the measurements contradict the wiring."""
    launch: Launch
    scorer: Scorer
    totals: Totals
    loads: Loads
    faults: list[Fault]
    suspects: list[Cause]
    """More flows could prove or clear them."""
    unexplained: Bools
    pairs: PairVerdict
    incomplete: list[str]
    tables: TablesFit | None = None
    """Where forwarding tables were given."""

    @property
    def seen(self) -> Observations:
        """Return the observations."""
        return self.scorer.seen

    @property
    def weak(self) -> Bools:
        """Tell which flows a fault slowed, or are slow with no excuse."""
        weak, under = self.pairs.weak | self.seen.dead | self.seen.slow_everywhere, self.seen.under
        for fault in self.faults:
            weak[fault.rows] |= under[fault.rows] & (fault.fails | ~self.seen.collided[fault.rows])
        return weak[self.seen.same_as]


def diagnose(fabric: Fabric, launch: Launch, steps: Sequence[Samples], list_dips: bool = True) -> Diagnosis:
    """Find the faults. If the flows contradict the forwarding tables, do without those."""
    if not fabric.topology.tables:
        return _on_wiring(fabric, launch, steps, list_dips)
    check = TablesCheck(fabric, launch, steps)
    fit = TablesFit(check.misfit())
    if not fit.misfit:
        found = _on_wiring(fabric, launch, steps, list_dips)
        fit, faults = check.judge(found.fabric, found.faults)
    if fit.misfit:
        found = _on_wiring(fabric.without_tables, launch, steps, list_dips)
        faults = unconfirmed_across(found.seen, found.faults)
    return replace(found, faults=faults, tables=fit)


def _on_wiring(fabric: Fabric, launch: Launch, steps: Sequence[Samples], list_dips: bool) -> Diagnosis:
    """Find the faults. If the flows contradict the file, do without it and confirm none."""
    found = _diagnose(fabric, launch, steps, list_dips)
    unproven = np.ones(len(found.seen), bool)
    for fault in found.faults:
        unproven[fault.rows] = fault.doubt is not None or (fault.intermittent and not fault.confirmed)
    wrong = (
        doubts.beats_wiring(fabric, found.seen, found.loads)
        or doubts.groups_otherwise(found.seen, unproven)
        or doubts.fine_only_alone(found.seen)
    )
    if wrong:
        found = _diagnose(_undescribed(fabric), launch, steps, list_dips)
    elif np.count_nonzero(found.seen.rate > OVER_LINE_RATE * found.seen.line) < FEWEST_ROUNDS:
        if doubts.slow_only_in_company(found.seen)[0] < 2:
            return found
        # Miscabling looks like a fault of some flows: whether they collide depends on what else runs.
        faults = [
            replace(f, confirmed=False) if (f.intermittent or f.partial) and f.measured else f
            for f in found.faults
        ]
        return replace(found, faults=faults)
    faults = [replace(fault, confirmed=False) for fault in found.faults]
    return replace(found, faults=faults, incomplete=[*filter(None, [wrong]), *found.incomplete])


@lru_cache(maxsize=1)
def _undescribed(fabric: Fabric) -> Fabric:
    switches = tuple(replace(switch, assumed=True) for switch in fabric.topology.switches)
    return Fabric(replace(fabric.topology, switches=switches))


def _diagnose(fabric: Fabric, launch: Launch, steps: Sequence[Samples], list_dips: bool) -> Diagnosis:
    tables = [observe(fabric, launch, samples) for samples in steps]
    reasons = [
        line
        for step, table in zip(steps, tables, strict=True)
        for line in doubts.about_the_samples(fabric, step, table)
    ]
    seen, routing = joined(tables), fabric.topology.routing
    used = np.bincount(np.r_[seen.src, seen.dst], minlength=fabric.n_endpoints) > 0
    parts, whole = parts_of(fabric, used, bool(seen.by_node.any())), bool(used.all())
    from_logs, exact = capabilities(launch.transport).from_logs, links_of(fabric).exact
    rules = Rules(
        pooled=exact or bool(seen.collided.sum() <= _SELDOM * seen.crowded.sum()),
        single_paths=routing != "adaptive" and not exact,
        fixed_routes=routing in ("static", "unknown") and not (exact or seen.at_random.any()),
        timed=not from_logs,
    )
    scorer = Scorer(seen, parts, Noise(seen, dips=not from_logs), rules)
    faults, known = _slow_cluster(fabric, seen)
    search = Search(scorer, known)
    found = [fault for cause in search.causes if (fault := assess(fabric, scorer, cause))]
    found = reconcile(fabric, scorer, found)
    causes = (fault.cause for fault in found if fault.cause and fault.score > SUSPICION)
    blamed = [hypothesis for cause in causes for hypothesis in (cause.best, *cause.rivals)]
    totals = Totals(fabric, scorer, blamed, used)
    short, maybe_short = ([], []) if exact else totals.search()
    found += [fault for cause in short if (fault := assess(fabric, scorer, cause))]
    found = unsure_under_slow_spines(fabric, without_partners(scorer, found))
    # A part that was never once fast is no pass, however few its flows.
    found += [
        fault
        for cause in search.suspects
        if cause.best.lasting and not seen.collided[cause.best.explains].any() and list_dips
        if (fault := assess(fabric, scorer, cause)) and fault.kind != "path" and _all_its_flows(scorer, cause)
    ]
    if from_logs:
        found = [
            replace(f, fails=f.fails or (f.doubt is Doubt.FEW_FLOWS and f.ratio < seen.fail[f.rows[0]]))
            for f in found
        ]
    unexplained = ~known & ~_accounted_for(scorer, found)
    # Behind undescribed wiring, being slow only in company is what thin uplinks do.
    found = [f for f in found if not (f.doubt is Doubt.IN_COMPANY and seen.blind[f.rows].all())]
    found = with_other_traffic(fabric, scorer, found, whole)
    if any(fault.doubt is Doubt.OTHER_TRAFFIC for fault in found):
        unexplained &= seen.dead | (seen.n_links == 0)
    pairs = judge_pairs(fabric, scorer, unexplained, list_dips)
    faults += [*as_whole_nodes(fabric, found), *pairs.faults]
    if not any(fault.fails for fault in faults):
        reasons += doubts.nothing_shown_sound(seen, unexplained)
    loads = loads_of(seen, links_of(fabric))
    suspects = [*search.suspects, *maybe_short]
    return Diagnosis(fabric, launch, scorer, totals, loads, faults, suspects, unexplained, pairs, reasons)


def _all_its_flows(scorer: Scorer, cause: Cause) -> bool:
    flows = scorer.flows(cause.best.part, cause.best.ways)
    return bool(scorer.seen.under[flows].all() and len(np.unique(scorer.seen.round[flows])) > 1)


def _accounted_for(scorer: Scorer, faults: Sequence[Fault]) -> Bools:
    """Tell which slow flows need no finding of their own: a faulty part's, whatever rate they read."""
    seen, known = scorer.seen, np.zeros(len(scorer.seen), bool)
    for fault in faults:
        known[fault.rows] = True
        if best := fault.cause and fault.cause.best:
            known[best.covers] = True
            if best.duty == 1 or fault.fails:
                flows = scorer.flows(best.part, best.ways)
                known[flows[seen.dead[flows] == (not fault.measured)]] |= fault.kind != "path" or best.lasting
    return known


def _slow_cluster(fabric: Fabric, seen: Observations) -> tuple[list[Fault], Bools]:
    """Return a fault where all flows are under their line rate or none finished, and the flows lost."""
    lost, faults = np.zeros(len(seen), bool), list[Fault]()
    for _, rows in split(2 * seen.step + seen.local):
        lost[rows] = seen.dead[rows].all() and count_pairs(seen.src[rows], seen.dst[rows]) > 1
    for local in (False, True):
        rows = np.flatnonzero((lost | seen.slow_everywhere) & (seen.local == local) & seen.counts)
        if not len(rows) or (local and faults and lost[rows].all()):
            continue
        worst = rows[np.argmin(np.where(lost[rows], 0, (seen.healthy / seen.line)[rows]))]
        measured, line = 0.0 if lost[worst] else float(seen.healthy[worst]), float(seen.line[worst])
        members = np.unique(np.r_[seen.src[rows], seen.dst[rows]])
        nodes = np.unique(fabric.node_of[members]).tolist()
        # Every flow between two nodes passes through both.
        both = tuple(fabric.topology.nodes[node].name for node in nodes) if len(nodes) == 2 else ()
        fails = not measured or measured < fabric.topology.marks.line_fail * line
        fault = Fault("cluster", fabric.topology.name, rows, measured, line, fails, members, candidates=both)
        faults.append(replace(fault, confirmed=not both))
    return faults, lost
