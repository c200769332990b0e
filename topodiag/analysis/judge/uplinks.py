"""Blame the uplinks of a leaf or a pod: traffic inside it is fine, and traffic out of it is not."""

from dataclasses import dataclass, field, replace

import numpy as np

from topodiag.analysis.judge.crossings import BOTH, RX, TX, Crossings
from topodiag.analysis.judge.evidence import Evidence
from topodiag.analysis.judge.fault import Fault, Level, direction_of, level_of
from topodiag.analysis.judge.grouping import distinct, lowest, split, total
from topodiag.analysis.judge.suspicion import other_end, over_worst_spell
from topodiag.analysis.judge.uplink_peers import compare_with_peers
from topodiag.analysis.judge.uplink_signs import (
    log_chance_of_recurring,
    nearly_all_slow,
    total_too_low,
    unexplained_flows,
)
from topodiag.arrays import Bools, Floats, Ints
from topodiag.topology.tiers import Tier, tiers_of

_FALSE_ALARM = 2e-4
"""Over all leaves. Unlike an endpoint, a healthy leaf has slow flows in every run, so this is strict."""
_DOUBT = 0.05
"""Evidence that chance gives this often, over all leaves, is worth more rounds."""
_PASSES = 4


@dataclass
class UplinkVerdict:
    """What the flows between leaves show."""

    explained: Bools
    faults: list[Fault] = field(default_factory=list)
    in_doubt: bool = False
    visible_loss: float | None = None


def judge_uplinks(evidence: Evidence, unexplained: Bools) -> UplinkVerdict:
    """Judge each tier from the top, so that a pod's fault does not come out as each of its leaves'."""
    verdict = UplinkVerdict(np.zeros(len(unexplained), bool))
    if evidence.inside.all():
        return verdict
    fair = _fair_after_faults(evidence, unexplained)
    usable = unexplained & ~_may_be_the_host(evidence, unexplained) & evidence.samples.saturating
    for tier in reversed(tiers_of(evidence.fabric)):
        src, dst = tier.group_of[evidence.samples.src], tier.group_of[evidence.samples.dst]
        island = evidence.fabric.island_of
        crossing = (src != dst) & (island[evidence.samples.src] == island[evidence.samples.dst])
        for _ in range(_PASSES):
            rows = np.flatnonzero(usable & crossing)
            if not len(rows):
                break
            with np.errstate(divide="ignore", invalid="ignore"):
                taken = _Pass(Crossings(evidence, tier, rows, fair), verdict).run()
            if not taken.any():
                break
            usable &= ~taken
    return verdict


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
    fabric, leaves = evidence.fabric, tiers_of(evidence.fabric)[0]
    endpoint, short = evidence.sides // 2, evidence.best[evidence.sides] < np.tile(evidence.mark, 2)
    suspect = (short & np.tile(evidence.slow, 2)) | over_worst_spell(evidence, unexplained).against
    group, node = leaves.group_of[endpoint], fabric.node_of[endpoint]
    most = 2 * distinct(group[suspect], endpoint[suspect], leaves.n_groups) > distinct(
        group, endpoint, leaves.n_groups
    )
    most &= distinct(group[suspect], node[suspect], leaves.n_groups) > 1
    by_flow = suspect.reshape(2, -1).any(axis=0) & ~(suspect & most[group]).reshape(2, -1).any(axis=0)
    return np.asarray(by_flow & telling)


class _Pass:
    """Blame the groups that do worse than all their partners. The next pass goes without their flows."""

    def __init__(self, crossings: Crossings, verdict: UplinkVerdict) -> None:
        self.crossings, self.verdict = crossings, verdict
        self.evidence, self.tier = crossings.evidence, crossings.tier
        self.standing = compare_with_peers(crossings)
        self.under_marks = (nearly_all_slow(crossings) | total_too_low(crossings)) & self.tier.blameable[
            :, None
        ]
        self.hits = unexplained_flows(crossings)
        inside = self.evidence.inside & self.evidence.cleared
        dips = (self.evidence.telling[inside].sum() + 0.5) / (inside.sum() + 50)
        priors = [(50 * dips + 1, 150), (0.5, 10)]
        self.recurring = [
            log_chance_of_recurring(crossings, *args) for args in zip(self.hits, priors, strict=True)
        ]
        self.present = (crossings.sums(np.ones(len(crossings.flow)))[:, BOTH] > 0) & self.tier.blameable
        self.limit = np.log(_FALSE_ALARM / max(1, self.present.sum()))

    def run(self) -> Bools:
        """Add this pass's faults to the verdict, and return the flows that they account for."""
        crossings, verdict = self.crossings, self.verdict
        taken = np.zeros(len(self.evidence.samples), bool)
        if not self.present.any():
            return taken
        if self.tier.height == 1 and np.isfinite(self.standing.share[self.present, BOTH]).any():
            verdict.visible_loss = float(np.median(self.standing.visible_loss[self.present, BOTH]))
        chance = np.minimum.reduce([self.standing.log_chance, *self.recurring]).min(axis=1)
        suspect = self.present & (self.under_marks.any(axis=1) | (chance < self.limit))
        if self.tier.height > 1:
            suspect &= self._in_every_leaf()
        if not suspect.any():
            verdict.in_doubt |= bool(
                (chance[self.present] < self.limit + np.log(_DOUBT / _FALSE_ALARM)).any()
            )
            return taken
        for fault, ends in self._faults(suspect):
            rows = crossings.flow[ends]
            taken[rows] = taken[self.evidence.reverse[rows]] = True
            mild = self.evidence.samples.rate[rows] > 0.8 * fault.level.ratio * crossings.fair[rows]
            rows = rows if fault.level.fails else rows[mild | ~self.evidence.telling[rows]]
            verdict.explained[rows] = verdict.explained[self.evidence.reverse[rows]] = True
            verdict.faults.append(fault)
        return taken

    def _in_every_leaf(self) -> Bools:
        """Tell which pods have several leaves, none of which does much better than the pod."""
        crossings, size = self.crossings, self.tier.n_groups
        leaf = self.evidence.fabric.leaf_of[crossings.endpoint]
        value = self._value()
        by_leaf = (np.bincount(leaf, value) / np.bincount(leaf))[leaf]
        mean = total(crossings.group, value, size) / total(crossings.group, None, size)
        rest = np.where(np.isfinite(self.standing.share[:, BOTH]), mean / self.standing.share[:, BOTH], 1)
        low = total(crossings.group, (by_leaf < ((mean + rest) / 2)[crossings.group]).astype(float), size)
        return (low > 0.75 * total(crossings.group, None, size)) & (distinct(crossings.group, leaf, size) > 1)

    def _value(self) -> Floats:
        return (self.evidence.samples.rate / self.evidence.likely)[self.crossings.flow]

    def _faults(self, suspect: Bools) -> list[tuple[Fault, Ints]]:
        crossings, size = self.crossings, self.tier.n_groups
        mean = (crossings.sums(self._value()) / crossings.sums(np.ones(len(crossings.flow))))[:, BOTH]
        badness = np.where(suspect, np.round(mean, 9) + np.arange(size) * 1e-15, np.inf)
        everywhere = self.under_marks.any(axis=1).sum() > max(2, 0.75 * self.present.sum())
        if everywhere and np.nanmin(np.r_[self.standing.share[self.present, BOTH], 1]) > 0.5:
            return [self._all_groups()]
        worst = suspect & (badness <= lowest(crossings.group, badness[other_end(crossings.group)], size))
        chosen = np.flatnonzero(worst[crossings.group])
        return [self._one_group(group, chosen[ends]) for group, ends in split(crossings.group[chosen])]

    def _all_groups(self) -> tuple[Fault, Ints]:
        ends, fabric = np.arange(len(self.crossings.flow)), self.evidence.fabric
        rows, members = self.crossings.rows, np.unique(self.crossings.endpoint)
        above = tuple(fabric.names[vertex] for vertex in np.unique(self.tier.far))
        level = self._pooled_level(ends, np.nan)
        return Fault(
            "cluster", fabric.topology.name, level, None, rows, members, True, above, self.tier.cable
        ), ends

    def _one_group(self, group: int, ends: Ints) -> tuple[Fault, Ints]:
        crossings, evidence = self.crossings, self.evidence
        pooled = self.under_marks[group].any() or self.standing.log_chance[group].min() < self.limit
        hits = self.hits[int(self.recurring[1][group].min() < self.recurring[0][group].min())][ends]
        way = crossings.key[ends] % 2
        sends, receives = self._slow_ways(group, ends, way, hits, pooled)
        view = BOTH if sends == receives else TX if sends else RX
        keep = (way == view) | (view == BOTH)
        ends, hits = ends[keep], hits[keep]
        rows = crossings.flow[ends]
        if pooled:
            level, remarks = self._pooled_level(ends, self.standing.share[group, view]), ()
            recurs = min(chances[group].min() for chances in self.recurring) < self.limit
            level = replace(
                level, fails=level.fails or (recurs and hits.any() and level_of(evidence, rows[hits]).fails)
            )
        else:
            rows = rows[hits]
            level = level_of(evidence, rows)
            remarks = (
                f"Only {len(rows)} of its {len(ends)} flows were slow, which points to some uplinks, not all.",
            )
        names = _switch_names(evidence, self.tier, group)
        fault = Fault(
            "uplinks", names[0], level, direction_of(evidence, rows, sends, receives), rows,
            np.flatnonzero(self.tier.group_of == group), len(np.unique(evidence.samples.round[rows])) > 1,
            names if len(names) > 1 else (), self.tier.cable[self.tier.owner == group], remarks=remarks,
        )  # fmt: skip
        return self._with_only_partner(fault, group, ends), ends

    def _slow_ways(self, group: int, ends: Ints, way: Ints, hits: Bools, pooled: bool) -> tuple[bool, bool]:
        """Name one direction only where the other lost far less."""
        loss = total(way, hits.astype(float), 2)
        if pooled:
            by_marks = total(way, self._value()[ends], 2) / total(way, None, 2)
            shares = self.standing.share[group, :BOTH]
            loss = np.nan_to_num(1 - np.where(np.isfinite(shares), shares, by_marks))
        least = (0.35 if pooled else 0.2) * loss.max()
        sure = self.under_marks[group] | (self.standing.log_chance[group] < self.limit)
        return bool(loss[TX] >= least or sure[TX]), bool(loss[RX] >= least or sure[RX])

    def _pooled_level(self, ends: Ints, share: float) -> Level:
        """Return the level of lone flows if those are slow, and otherwise of all that loaded the uplinks."""
        crossings, evidence = self.crossings, self.evidence
        even = crossings.flow[ends[~crossings.crowded[ends]]]
        if crossings.crowded[ends].any() and len(even) > 2 and evidence.slow[even].mean() > 0.75:
            return level_of(evidence, even)
        rows = crossings.flow[ends[crossings.loaded[ends] | crossings.crowded[ends]]]
        measured, expected = evidence.samples.rate[rows].mean(), evidence.likely[rows].mean()
        if (
            share < 1
            and measured > 0
            and (crossings.crowded[ends].any() or share < measured / expected + 0.05)
        ):
            expected = measured / share
        return Level(
            float(measured), float(expected), bool(measured < evidence.reference.fail[rows].mean() * expected)
        )

    def _with_only_partner(self, fault: Fault, group: int, ends: Ints) -> Fault:
        """List both groups where they only ever sent to each other."""
        crossings, evidence = self.crossings, self.evidence
        partners = crossings.group[(ends + len(crossings.rows)) % len(crossings.flow)]
        partner = int(partners[0])
        if (partners != partner).any() or (
            other_end(crossings.group)[crossings.group == partner] != group
        ).any():
            return fault
        row = fault.rows[np.argmin(evidence.ratio[fault.rows])]
        pair = np.array([evidence.samples.src[row], evidence.samples.dst[row]])
        names = (*_switch_names(evidence, self.tier, group), *_switch_names(evidence, self.tier, partner))
        return replace(
            fault,
            kind="path",
            target=" ".join(evidence.fabric.names[end] for end in pair),
            direction=None,
            endpoints=pair,
            confirmed=False,
            candidates=names,
            uplinks=self.tier.cable[np.isin(self.tier.owner, (group, partner))],
            remarks=(*fault.remarks, "These switches only sent to each other, so their uplinks look alike."),
        )


def _switch_names(evidence: Evidence, tier: Tier, group: int) -> tuple[str, ...]:
    return tuple(evidence.fabric.names[vertex] for vertex in np.unique(tier.near[tier.owner == group]))
