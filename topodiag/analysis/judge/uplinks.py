"""Blame the uplinks of a leaf or a pod: traffic inside it is fine, and traffic out of it is not."""

from dataclasses import dataclass, field

import numpy as np

from topodiag.analysis.judge.crossings import BOTH, Crossings
from topodiag.analysis.judge.evidence import Evidence
from topodiag.analysis.judge.fault import Fault
from topodiag.analysis.judge.grouping import Ranked, combine, dense, distinct, highest, lowest, split, total
from topodiag.analysis.judge.suspicion import other_end, over_worst_spell
from topodiag.analysis.judge.uplink_faults import fault_of_all, fault_of_group
from topodiag.analysis.judge.uplink_signs import Signs
from topodiag.arrays import Bools, Floats, Ints
from topodiag.topology.tiers import Tier, tiers_of

_PASSES = 32
"""Faulty groups that have met each other are blamed one pass after another."""
_FEW_DIPS = 6
_FAR_UNDER = 0.5

_Found = tuple[Fault, slice, int]
"""A fault, the groups that it lies in, and the view that shows it."""


@dataclass
class UplinkVerdict:
    """What the flows between leaves show."""

    explained: Bools
    blur: Floats
    """By endpoint: the `Standing.blur` of the uplinks above it."""
    faults: list[Fault] = field(default_factory=list)
    in_doubt: bool = False
    """Some leaf stands out, but not beyond chance."""
    trailing: list[str] = field(default_factory=list)
    """The switches whose pooled flows do so."""
    visible_loss: float | None = None


def judge_uplinks(evidence: Evidence, unexplained: Bools) -> UplinkVerdict:
    """Judge the uplinks of every tier by the flows that no host explains."""
    if evidence.inside.all():
        return _no_verdict(evidence)
    search = _Search(evidence, unexplained)
    leaves, *pods = tiers_of(evidence.fabric)
    with np.errstate(divide="ignore", invalid="ignore"):
        # A pod that is plainly slow comes first, or it would come out as each of its leaves.
        for tier in reversed(pods):
            search.run(tier, plain_only=True)
        for tier in (leaves, *pods):
            search.run(tier, plain_only=False)
    return search.verdict


def _no_verdict(evidence: Evidence) -> UplinkVerdict:
    return UplinkVerdict(np.zeros(len(evidence.samples), bool), np.full(evidence.fabric.n_endpoints, np.inf))


class _Search:
    """Each pass blames groups that do worse than all their partners; the next goes without their flows."""

    def __init__(self, evidence: Evidence, unexplained: Bools) -> None:
        self.evidence = evidence
        self.verdict = _no_verdict(evidence)
        self.fair = _fair_after_faults(evidence, unexplained)
        self.doubtful_host = _may_be_the_host(evidence, unexplained)
        island = evidence.fabric.island_of
        self.usable = unexplained & ~self.doubtful_host & evidence.samples.saturating
        self.usable &= island[evidence.samples.src] == island[evidence.samples.dst]

    def run(self, tier: Tier, plain_only: bool) -> None:
        """Add one tier's faults to the verdict."""
        group = tier.group_of[self.evidence.sides // 2].reshape(2, -1)
        for _ in range(_PASSES):
            rows = np.flatnonzero(self.usable & (group[0] != group[1]))
            if not len(rows) or not tier.blameable.any():
                return
            signs = Signs(Crossings(self.evidence, tier, rows, self.fair))
            suspect = _plain_pods(signs) if plain_only else (signs.pooled | signs.recurs).max(axis=1)
            if tier.height == 1 and self.verdict.visible_loss is None:
                self.verdict.visible_loss = signs.visible_loss
            everywhere = None if plain_only else _shared_fault(signs)
            if everywhere:
                self._accept(tier, [(everywhere, slice(None), BOTH)])
            elif suspect.any():
                self._accept(tier, _worst_of_their_partners(signs, suspect))
            else:
                self.verdict.in_doubt |= signs.in_doubt
                near = np.unique(tier.near[signs.trailing[tier.owner]])
                self.verdict.trailing += [self.evidence.fabric.names[switch] for switch in near]
                blur = np.where(tier.blameable, signs.standing.blur, np.inf)[tier.group_of]
                self.verdict.blur = np.minimum(self.verdict.blur, blur)
                return

    def _accept(self, tier: Tier, found: list[_Found]) -> None:
        ratio, fails = np.full((tier.n_groups, 2), np.inf), np.zeros((tier.n_groups, 2), bool)
        for fault, groups, view in found:
            ways = slice(None) if view == BOTH else slice(view, view + 1)
            ratio[groups, ways], fails[groups, ways] = fault.level.ratio, fault.level.fails
            self.verdict.faults.append(fault)
        self._account_for(tier, ratio, fails)

    def _account_for(self, tier: Tier, ratio: Floats, fails: Bools) -> None:
        """Set aside the flows through blamed uplinks. A warning does not explain one that is far worse."""
        evidence = self.evidence
        src, dst = tier.group_of[evidence.samples.src], tier.group_of[evidence.samples.dst]
        level = np.where(src != dst, np.minimum(ratio[src, 0], ratio[dst, 1]), np.inf)
        level = np.minimum(level, self._backed_up(src, dst, level))
        mild = (evidence.samples.rate > 0.8 * level * self.fair) | ~evidence.telling
        explained = np.isfinite(level) & (fails[src, 0] | fails[dst, 1] | mild)
        explained &= (
            ~self.doubtful_host | evidence.cleared | (evidence.samples.rate >= 0.9 * level * self.fair)
        )
        self.verdict.explained |= explained | explained[evidence.reverse]
        self.usable &= np.isinf(level) & np.isinf(level[evidence.reverse])

    def _backed_up(self, src: Ints, dst: Ints, level: Floats) -> Floats:
        """Spread a level to the flows that left or entered a group beside many that it holds back."""
        result, crossing = np.full(len(level), np.inf), src != dst
        for group in (src, dst):
            trunk, size = dense(combine(self.evidence.samples.round, group))
            many = 4 * np.bincount(trunk, np.isfinite(level)) >= np.bincount(trunk, crossing)
            shared = many[trunk] & crossing & ~self.evidence.load.crowded & (level > 0)
            result[shared] = np.minimum(result, np.maximum(lowest(trunk, level, size), 0.7)[trunk])[shared]
        return result


def _shared_fault(signs: Signs) -> Fault | None:
    if signs.sound_elsewhere:
        return None
    if signs.slow_everywhere:
        return fault_of_all(signs)
    hits = signs.scattered()
    return None if hits is None else fault_of_all(signs, hits)


def _worst_of_their_partners(signs: Signs, suspect: Bools) -> list[_Found]:
    crossings, found = signs.crossings, []
    standing = np.where(suspect, signs.order_of_blame(), np.inf)
    worst = suspect & (standing <= lowest(crossings.group, standing[crossings.partner], len(suspect)))
    chosen = np.flatnonzero(worst[crossings.group])
    for group, ends in split(crossings.group[chosen]):
        fault, view = fault_of_group(signs, group, chosen[ends])
        found.append((fault, slice(group, group + 1), view))
    return found


def _plain_pods(signs: Signs) -> Bools:
    """Tell which pods are slow as a whole, in each of several leaves."""
    crossings, size = signs.crossings, len(signs.mean)
    hashed = crossings.sums(crossings.crowded) > signs.n_flows / 2
    slow = (signs.under_marks | (signs.pooled & hashed)).any(axis=1)
    leaf = crossings.evidence.fabric.leaf_of[crossings.endpoint]
    by_leaf = (np.bincount(leaf, signs.value) / np.bincount(leaf))[leaf]
    mean, share = signs.mean[:, BOTH], signs.standing.share[:, BOTH]
    halfway = (mean + np.where(np.isfinite(share) & (share > 0), mean / share, 1)) / 2
    # Nor may one leaf at the far end account for it.
    far = dense(combine(crossings.group, other_end(leaf)))[0]
    by_far_leaf = (np.bincount(far, signs.value) / np.bincount(far))[far]
    low = total(crossings.group, np.maximum(by_leaf, by_far_leaf) < halfway[crossings.group], size)
    # Collisions blur those means, but not the flows that are slow with no collision to blame.
    telling = crossings.evidence.telling[crossings.flow]
    of_one_leaf = highest(crossings.group, np.bincount(leaf, telling)[leaf], size)
    slow &= of_one_leaf < np.maximum(_FEW_DIPS, 0.85 * signs.n_telling)
    return np.asarray(
        slow & (low > 0.75 * signs.n_flows[:, BOTH]) & (distinct(crossings.group, leaf, size) > 1)
    )


def _fair_after_faults(evidence: Evidence, unexplained: Bools) -> Floats:
    """Share the trunks again, now that some flows are known to want less."""
    held = ~unexplained & evidence.slow & ~evidence.dead
    if not held.any():
        return evidence.fair
    healthy, line = evidence.reference.healthy, evidence.line
    rates = evidence.sharing.fair_rates(np.where(held, evidence.samples.rate / healthy, 1) * line)
    return np.where(held | np.isnan(line), evidence.fair, rates / line * healthy)


def _may_be_the_host(evidence: Evidence, unexplained: Bools) -> Bools:
    """Tell which flows are slow at an end that may be faulty itself, unlike most under its leaf."""
    telling = evidence.telling & unexplained
    if not telling.any():
        return telling
    leaves, endpoint = tiers_of(evidence.fabric)[0], evidence.sides // 2
    spell = over_worst_spell(evidence, unexplained).against
    both_ways = (np.bincount(evidence.sides, spell, len(evidence.best)) > 0).reshape(-1, 2).min(axis=1)
    suspect = (evidence.best[evidence.sides] < np.tile(evidence.mark, 2)) | (spell & both_ways[endpoint])
    group, node, size = leaves.group_of[endpoint], evidence.fabric.node_of[endpoint], leaves.n_groups
    unknown = suspect & np.tile(unexplained, 2)
    most = 2 * distinct(group[unknown], endpoint[unknown], size) > distinct(group, endpoint, size)
    most &= distinct(group[unknown], node[unknown], size) > 1
    by_flow = suspect.reshape(2, -1).any(axis=0) & ~(suspect & most[group]).reshape(2, -1).any(axis=0)
    # Where collisions keep most of a leaf under the mark, a faulty end is still far under its neighbours.
    best, way = evidence.best[evidence.sides], 2 * group + evidence.sides % 2
    usual = Ranked(way, best).quantiles(0.5, 2 * size)
    by_flow |= (suspect & (best < _FAR_UNDER * usual[way])).reshape(2, -1).any(axis=0)
    return np.asarray(by_flow & telling)
