"""Turn a cause into a fault: which part it is named after, how slow it is, and whether it is confirmed."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import combinations

import numpy as np

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.flows import count_pairs, pair_keys
from topodiag.analysis.diagnosis.likelihood import BOTH_WAYS, OUT, Cause, Hypothesis, Scorer, fit_part
from topodiag.analysis.diagnosis.observations import DEAD, Observations
from topodiag.analysis.diagnosis.parts import CABLE, Kind
from topodiag.arrays import Bools, Ints, dense, split, total
from topodiag.core.findings import Direction
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes import links_of

ROUNDS_TO_CONFIRM = 3
LISTED = {True: 200, False: 10}
"""The most pairs to list one by one, by whether they fail. All are marked weak."""
_NO_OUTLIER = 0.4
"""Between ends that were never seen to be fast, even one flow this slow is no pass."""
_FEW_PAIRS = 12
"""The median of fewer may lie at the top of the healthy spread."""


class WarnReason(Enum):
    """Why a fault only warns, however slow it is."""

    BRIEF = auto()
    FEW_FLOWS = auto()
    UNDER_LOAD = auto()
    FINE_ALONE = auto()
    OTHER_TRAFFIC = auto()


@dataclass(frozen=True, eq=False)
class Fault:
    """A finding, before it is put into words. Rates are in GB/s."""

    kind: str
    target: str
    rows: Ints
    """The flows that show it."""
    measured: float
    expected: float
    fails: bool
    endpoints: Ints
    links: Ints = field(default_factory=lambda: np.zeros(0, int))
    """Those that it lies in, or may lie in."""
    direction: Direction | None = None
    candidates: tuple[str, ...] = ()
    confirmed: bool = False
    intermittent: bool = False
    partners_uncleared: bool = False
    """Each of its slow flows also crossed another part that never did better."""
    warn_reason: WarnReason | None = None
    score: float = np.inf
    cause: Cause | None = None
    part_kind: Kind | None = None
    """Of the part that it is named after; None for one pair, or for a cluster that is slow everywhere."""

    @property
    def ratio(self) -> float:
        """Return measured over expected."""
        return self.measured / self.expected if self.measured else 0.0

    @property
    def partial(self) -> bool:
        """Tell whether it lies in only some of its links."""
        return bool(self.cause and self.cause.best.duty < 1 and not self.intermittent)

    def uncollided(self, seen: Observations) -> Ints:
        """Return those of its flows that no collision explains."""
        pooled = self.cause and self.cause.best.pooled
        return np.asarray(self.rows[~(seen.may_have_collided if pooled else seen.collided)[self.rows]])

    def or_else(self, *names: str) -> "Fault":
        """Return it unconfirmed, with further candidates."""
        candidates = dict.fromkeys((*(self.candidates or [self.target]), *names))
        return replace(self, confirmed=False, candidates=tuple(candidates))

    def as_warning(self, warn_reason: WarnReason) -> "Fault":
        """Return it as a warning."""
        return replace(self, fails=False, confirmed=False, warn_reason=warn_reason)


def lies_between_switches(fabric: Fabric, fault: Fault) -> bool:
    """Tell whether a fault is in cables between switches, and in no host's."""
    return bool(len(fault.links) and fault.links.min() >= links_of(fabric).first_trunk)


def middle_flow(seen: Observations, rows: Ints, pooled: bool = False) -> int:
    """Return the median flow among those least disturbed by others."""
    for disturbed in (seen.collided,) if pooled else (seen.collided, seen.crowded, seen.loaded):
        rows = rows if disturbed[rows].all() else rows[~disturbed[rows]]
    return int(rows[np.argsort(np.nan_to_num(seen.rate[rows] / seen.fair[rows]))[(len(rows) - 1) // 2]])


def end_name(fabric: Fabric, seen: Observations, row: int, endpoint: int) -> str:
    """Return the smallest part that one end of a flow is known to have used."""
    where = fabric.topology.endpoints[endpoint]
    return where.node if seen.by_node[row] else where.label


def pair_fault(fabric: Fabric, seen: Observations, rows: Ints, proven: bool) -> Fault:
    """Return a fault for the slow flows of one pair, which cannot say at which end it lies."""
    dead = rows[seen.dead[rows]]
    row = middle_flow(seen, dead if len(dead) else rows)
    ends = [int(seen.src[row]), int(seen.dst[row])]
    if seen.two_way[row] or np.ptp(seen.src[rows]):  # the same name whichever way it ran first
        ends.sort()
    rate, fair = float(seen.rate[row]), float(seen.fair[row])
    fails = not rate or (proven and rate < seen.fail[row] * fair)
    members = np.array(sorted(ends))
    fault = Fault("path", " ".join(fabric.names[end] for end in ends), rows, rate, fair, bool(fails), members)
    if fails and rate and len(alone := seen.retests_alone[seen.pair[seen.retests_alone] == seen.pair[row]]):
        fault = (
            fault
            if seen.under[alone].any() or seen.blind[rows].any()
            else fault.as_warning(WarnReason.FINE_ALONE)
        )
    node = fabric.node_of[members[0]]
    if seen.local[row] and proven and np.array_equal(members, np.flatnonzero(fabric.node_of == node)):
        return replace(fault, kind="node", target=fabric.topology.nodes[node].name, confirmed=True)
    return replace(fault, candidates=tuple(end_name(fabric, seen, row, end) for end in members.tolist()))


def assess(scorer: Scorer, cause: Cause) -> Fault | None:
    """Return the fault behind a cause; None if it is within the thresholds, and so a healthy difference."""
    fabric, seen, parts, best = scorer.fabric, scorer.seen, scorer.parts, cause.best
    rows, every = best.explains, (best, *cause.alternatives)
    row = middle_flow(seen, best.at_level, best.pooled)
    measured, expected = float(seen.rate[row]), float(seen.fair[row])
    warn, fail = seen.warn[row], seen.fail[row]
    # Neither a total of colliding flows, nor the hashing of spread ones, says anything of the line rate.
    if best.from_totals or (
        measured and parts.kind(best.part).trunks and seen.spread[row] and not best.pooled
    ):
        warn, fail = fabric.topology.marks.peer_warn, fabric.topology.marks.peer_fail
        measured = float(seen.rate[rows].mean())
        expected = measured / float(np.exp(best.level))
    # A leaf that is slow only when its uplinks are full has lost capacity, however little.
    lost_capacity = any(h.pooled and h.steady and parts.is_leaf_uplinks(h.part) for h in every)
    lost_capacity &= all(parts.kind(h.part).trunks for h in every)
    # Cables are alike, so among its siblings one stands out by half of what an endpoint needs.
    if parts.kind(best.part) == CABLE and best.steady and warn:
        warn = (1 + warn) / 2
    if measured and measured >= warn * expected and not lost_capacity:
        return None
    names = tuple(
        dict.fromkeys(name for h in sorted(every, key=lambda h: h.part) for name in parts.names(h.part))
    )
    if count_pairs(seen.src[rows], seen.dst[rows]) == 1:
        fault = pair_fault(fabric, seen, rows, best.score >= tuning.PROOF)
        candidates = fault.candidates and tuple(dict.fromkeys((*fault.candidates, *names)))
        return replace(fault, candidates=candidates, score=best.score, cause=cause)

    heads = _heads(scorer, cause)
    kind, target = parts.heading(heads[0].part)
    if len(heads) > 1:
        kind, target = "path", " ".join(parts.heading(head.part)[1] for head in heads)
    others = () if cause.alternatives or best.from_totals else _never_cleared(scorer, best)
    own = parts.kind(heads[0].part)
    only_spine = own.trunks and kind == "cluster"  # it cannot be told from all the cables that lead to it
    fault = Fault(
        kind,
        target,
        rows,
        measured,
        expected,
        fails=bool(not measured or measured < fail * expected),
        endpoints=np.unique(np.concatenate([parts.endpoints(head.part) for head in heads])),
        links=np.concatenate([parts.links(head.part) for head in heads]),
        direction=_direction(seen, heads[0]) if own.directed and len(heads) == 1 else None,
        candidates=(*names, *others) if len(every) > 1 or len(names) > 1 or others or only_spine else (),
        partners_uncleared=bool(others),
        intermittent=best.recovered or (best.duty < 1 and not own.trunks),
        score=best.score,
        cause=cause,
        part_kind=own,
    )
    if best.score < tuning.PROOF and measured:
        # Another tool's log holds the mean of a long run, which is no outlier.
        fails = not scorer.assumptions.timed and fault.ratio < seen.fail[rows[0]]
        return replace(fault, fails=bool(fails), warn_reason=WarnReason.FEW_FLOWS)
    one_part = not (fault.candidates or best.from_totals or (best.erratic and own.trunks))
    repeated = len(np.unique(seen.round[fault.uncollided(seen)])) >= ROUNDS_TO_CONFIRM
    return replace(fault, confirmed=one_part and repeated and best.score >= tuning.PROOF)


def _heads(scorer: Scorer, cause: Cause) -> list[Hypothesis]:
    """Return the smallest part that fits best, or one for each end where the candidates lie at both."""
    parts, every = (
        scorer.parts,
        sorted((cause.best, *cause.alternatives), key=lambda h: scorer.parts.by_size(h.part)),
    )
    ends = {h.part: parts.endpoints(h.part) for h in every} if cause.alternatives else {}
    # A few cables of a trunk can mimic a host's persistent fault, but are then the less likely cause.
    at_a_host = cause.best.persistent and not parts.kind(cause.best.part).trunks
    for one, other in combinations([h for h in every if h.persistent or not at_a_host], 2):
        if (
            parts.kind(one.part) == parts.kind(other.part)
            and not np.isin(ends[one.part], ends[other.part]).any()
        ):
            return [one, other]
    fit = max(h.score + parts.cost[h.part] for h in every)
    fitting = [
        h
        for h in every
        if h.score + parts.cost[h.part]
        > fit - tuning.CANDIDATE_MARGIN / 2 * parts.kind(h.part).trunks - tuning.CHOICE_COST
    ]
    # A host that is slow only at times, and only as a trunk would make it, is the less likely of the two.
    likely = [
        h for h in fitting if h.persistent or parts.kind(h.part).trunks or (h.level <= DEAD and h.duty == 1)
    ]
    return (likely or fitting)[:1]


def _never_cleared(scorer: Scorer, hypothesis: Hypothesis) -> tuple[str, ...]:
    """Name the other parts that could together be at fault instead, if every slow flow has one.

    None of them fits alone, but where many parts are faulty it may be only their partner.
    """
    uses, parts = scorer.seen.uses, scorer.parts
    own = scorer.uses_of(hypothesis.at_level)
    links, starts = uses.link[own], parts.by_link.indptr
    own = own[~np.isin(links, parts.links(hypothesis.part)) & (starts[links + 1] > starts[links])]
    levels = (uses.pooled if hypothesis.pooled else uses.single)[own]
    highest = scorer.best_levels[int(hypothesis.pooled), uses.link[own]]
    own = own[
        (highest < levels + scorer.noise.reach + tuning.LEVEL_WINDOW / 2)
        & (np.abs(levels - hypothesis.level) < tuning.LEVEL_WINDOW)
    ]
    if len(np.unique(uses.flow[own])) < tuning.NOMINAL * len(hypothesis.at_level):
        return ()
    names = (
        name for link in np.unique(uses.link[own]).tolist() for name in parts.names(parts.smallest_on(link))
    )
    return tuple(name for name in dict.fromkeys(names) if name not in parts.names(hypothesis.part))


def _direction(seen: Observations, hypothesis: Hypothesis) -> Direction | None:
    if seen.two_way[hypothesis.explains].all():
        return None
    return "both" if hypothesis.ways == BOTH_WAYS else "tx" if hypothesis.ways == (OUT,) else "rx"


@dataclass(frozen=True)
class SlowPairs:
    """The pairs worth a finding, and what became of the rest."""

    faults: list[Fault]
    weak: Bools
    recovered: int
    """The number of slow pairs that were fine when repeated."""
    unlisted: int


def analyze_pairs(scorer: Scorer, unexplained: Bools, list_outliers: bool) -> SlowPairs:
    """Fail pairs that never finished or were often slow, and warn of an outlier that no retest clears."""
    fabric, seen = scorer.fabric, scorer.seen
    slow = seen.counts & seen.under & unexplained
    recovered = len(np.unique(seen.pair[slow & ~seen.dead & ~seen.retest & seen.recovered]))
    weak = slow & ~seen.may_have_collided & (seen.dead | ~seen.recovered)
    weak &= ~_by_chance(scorer)
    if weak.any() and len(seen) < 1000 and count_pairs(seen.src, seen.dst) < _FEW_PAIRS:
        weak &= ~(seen.rate >= tuning.HEALTHY_SPREAD * seen.fair) | (
            seen.warn > fabric.topology.marks.peer_warn
        )
    if not weak.any():
        return SlowPairs([], weak, recovered, 0)
    pair, n_pairs = dense(2 * pair_keys(seen.src, seen.dst) + seen.local)
    suspect = np.flatnonzero(np.isin(pair, pair[weak], kind="table") & seen.counts)
    groups = [suspect[same] for _, same in split(pair[suspect])]
    groups.sort(key=lambda rows: (-weak[rows].sum(), seen.level[rows].min()))
    faults: dict[bool, list[Fault]] = {True: [], False: []}
    n_weak, fast = 0, seen.sides(~seen.under & ~seen.local, fabric.n_endpoints)
    for rows in groups:
        own = rows[weak[rows]]
        if len(faults[True]) >= LISTED[True] or (
            len(own) == 1 and not list_outliers and not seen.dead[own[0]]
        ):
            n_weak += list_outliers
            continue
        # Another tool's log holds the mean of a long run, which is no outlier.
        score = _score(scorer, rows, n_pairs) if scorer.assumptions.timed and len(own) > 1 else 0.0
        proven = score >= tuning.PROOF or not scorer.assumptions.timed
        fault = pair_fault(fabric, seen, own, proven)
        if (
            not (proven or fault.fails)
            and (len(own) > 1 or fault.ratio < _NO_OUTLIER)
            and not (fast[0, seen.src[own]] & fast[1, seen.dst[own]]).any()
        ):
            fault = fault.as_warning(WarnReason.FEW_FLOWS)
        if proven or list_outliers or fault.fails:
            n_weak += 1
            faults[fault.fails].append(replace(fault, score=max(score, tuning.PROOF * proven)))
    listed = [fault for fails in (True, False) for fault in faults[fails][: LISTED[fails]]]
    return SlowPairs(listed, weak, recovered, n_weak - len(listed))


def _by_chance(scorer: Scorer) -> Bools:
    """Tell which flows are under their threshold by no more than the run's own scatter explains.

    It is a one-sided z-test of the flow, and one of its pair's mean. Where nothing was retested, as in
    another tool's file, the threshold alone decides.
    """
    seen, margin = scorer.seen, tuning.SURE * scorer.noise.scatter
    alone = seen.counts & ~seen.may_have_collided & (seen.warn > 0) & ~seen.dead
    over = np.log(seen.rate / seen.fair / np.where(alone, seen.warn, 1), where=alone, out=np.zeros(len(seen)))
    n_flows = np.maximum(total(seen.pair, alone, 0), 1)[seen.pair]
    mean = total(seen.pair, over, 0)[seen.pair] / n_flows
    retested = total(seen.step, seen.retest, 0)[seen.step] > 0
    return np.asarray(alone & retested & (over > -margin) & (mean > -margin / np.sqrt(n_flows)))


def _score(scorer: Scorer, rows: Ints, n_pairs: int) -> float:
    """Score a pair as a fault at one of its ends, on its own flows alone."""
    seen, parts = scorer.seen, scorer.parts
    part = parts.smallest_on(
        2 * int(seen.src[rows[0]]) + links_of(scorer.fabric).first_local * int(seen.local[rows[0]])
    )
    fit = fit_part(scorer, part, among=rows)
    return fit.score + float(parts.cost[part] - np.log(n_pairs)) if fit else 0.0
