"""Blame the rails, switches, nodes and endpoints that are slow with partners that are fine elsewhere."""

from dataclasses import replace

import numpy as np

from topodiag.analysis.judge.evidence import Evidence
from topodiag.analysis.judge.fault import FALSE_ALARM, Fault, direction_of, level_of
from topodiag.analysis.judge.grouping import combine, highest, quantile_of, split, total
from topodiag.analysis.judge.parts import Partition, measured_endpoints, partitions
from topodiag.analysis.judge.suspicion import Suspicion, other_end, over_whole_step, over_worst_spell
from topodiag.arrays import Bools, Floats, Ints

_NEARLY = 1.05
"""A member this close above its mark does not clear a part whose other members are under it."""
_SHORTEST_SPELL = 4
"""Fewer slow rounds in a row are a passing dip."""
_MUCH_WORSE = 0.8
"""A member under this share of its faulty part's rate has a fault of its own."""


def locate(evidence: Evidence, unexplained: Bools, spells: bool, inside: bool) -> tuple[list[Fault], Bools]:
    """Return the faulty parts, largest first, and the flows that they explain.

    With `spells`, a part may have been well for some of the step. With `inside`, it must have been slow
    within its own leaf, so that no uplink can be the cause.
    """
    explained = np.zeros(len(unexplained), bool)
    if not (evidence.slow & unexplained).any():
        return [], explained
    suspicion = (over_worst_spell if spells else over_whole_step)(evidence, unexplained)
    faults: list[Fault] = []
    for partition in partitions(evidence) if suspicion.against.any() else ():
        if found := _Search(suspicion, partition, spells, inside).faults():
            faults += found
            left = _share_left(faults, suspicion)
            floor = _MUCH_WORSE * left * evidence.reference.healthy
            as_held = np.isfinite(left) & ((evidence.samples.rate >= floor) | ~evidence.telling)
            # A warning must not hide a failure that happens to pass through the same part.
            explained = as_held | np.isfinite(_share_left([f for f in faults if f.level.fails], suspicion))
            mark = np.minimum(evidence.mark, floor)
            suspicion = replace(suspicion, unexplained=unexplained & ~as_held, mark=mark)
    return faults, explained


def _share_left(faults: list[Fault], suspicion: Suspicion) -> Floats:
    """Return the share of its rate that the faults leave each flow that they touch, or infinity."""
    evidence = suspicion.evidence
    share = np.full((evidence.fabric.n_endpoints, 2), np.inf)
    for fault in faults:
        before = np.minimum(share[fault.endpoints, fault.ways], 1)
        share[fault.endpoints, fault.ways] = before * fault.level.ratio
    affected = suspicion.considered | evidence.slow[suspicion.flow]
    by_flow = np.where(affected, share.ravel()[evidence.sides], np.inf).reshape(2, -1).min(axis=0)
    return np.asarray(np.minimum(by_flow, by_flow[evidence.reverse]))


class _Search:
    """One look for faulty parts of one kind."""

    def __init__(self, suspicion: Suspicion, partition: Partition, spells: bool, inside: bool) -> None:
        self.suspicion, self.partition, self.spells, self.inside = suspicion, partition, spells, inside
        self.evidence = suspicion.evidence
        self.endpoint: Ints = self.evidence.sides // 2
        self.partner: Ints = other_end(self.endpoint)
        self.part = partition.part_of[self.endpoint]

    def faults(self) -> list[Fault]:
        """Return the parts whose evidence chance does not explain."""
        suspicion, part, size = self.suspicion, self.part, self.partition.size
        suspect = suspicion.against & self._wholly_short()[part, self.evidence.sides % 2]
        if not suspect.any():
            return []
        internal = part == other_end(part)
        counted = suspect & (suspicion.own | internal)
        chance = self._log_chances() * counted
        once = chance * np.where(internal & other_end(counted), 0.5, 1)
        members = measured_endpoints(self.evidence)
        # A spell can start anywhere, which gives chance many more tries.
        limit = np.log(FALSE_ALARM / (2 * len(members)) / (100 if self.spells else 1))
        likely = total(part, once, size) < limit
        ends = np.flatnonzero(suspect & likely[part])
        members = members[likely[self.partition.part_of[members]]]
        by_part = {number: members[rows] for number, rows in split(self.partition.part_of[members])}
        found = []
        for number, rows in split(part[ends]):
            own = ends[rows][counted[ends[rows]]]
            if self._enough(ends[rows], own) and self._needs_whole_part(own, chance[own], once[own].sum()):
                found.append(self._fault(number, own, by_part[number]))
        return found

    def _wholly_short(self) -> Bools:
        """Tell, by part and direction, where every member stayed under its mark, or nearly so."""
        evidence, suspicion, size = self.evidence, self.suspicion, self.partition.size
        n_sides = len(suspicion.best)
        key = (2 * self.partition.part_of[:, None] + np.arange(2)).ravel()
        short = np.bincount(evidence.sides, suspicion.short, n_sides) > 0
        whole = np.bincount(key, short, 2 * size) > 0
        if self.partition.subpart_of is not None:
            mark = highest(evidence.sides, np.tile(evidence.mark, 2), n_sides)
            near = short | (np.isfinite(suspicion.best) & (suspicion.best < _NEARLY * mark))
            members = np.bincount(key, np.isfinite(evidence.best), 2 * size)
            whole = (members > 1) & (np.bincount(key, near, 2 * size) >= members - members // 16)
            n_short = np.bincount(key, short, 2 * size)
            whole &= 2 * n_short >= members
            # Two endpoints that are slow in different directions are more likely two faults than one.
            halves = ((members == 2) & (n_short == 1) & ~whole).reshape(-1, 2).any(axis=1)
            whole &= ~np.repeat(halves, 2) | (self.partition.kind != "node")
        whole[-2:] = False
        return whole.reshape(-1, 2)

    def _log_chances(self) -> Floats:
        evidence, flow = self.evidence, self.suspicion.flow
        counts = np.ones(len(evidence.samples), bool)
        if self.spells or self.partition.kind == "endpoint":
            # A route can give one endpoint the same collision in every round.
            counts = evidence.telling | (evidence.load.undescribed & (not self.spells))
        if self.spells and self.inside:
            counts = counts & evidence.inside
        return self.suspicion.log_chance * counts[flow]

    def _enough(self, ends: Ints, own: Ints) -> bool:
        """Tell whether the part was slow in several rounds and with several partners."""
        evidence, flow = self.evidence, self.suspicion.flow
        if self.spells:
            ends = own[evidence.telling[flow[own]]]
        members = len(set(self.endpoint[ends].tolist()))
        pairs = len(set(combine(self.endpoint[ends], self.partner[ends]).tolist()))
        rounds = len(set(evidence.samples.round[flow[ends]].tolist()))
        within = np.count_nonzero(evidence.inside[flow[own]])
        # One bad downlink under fixed routes also gives a spell, but only of what one endpoint receives.
        both_ways = len(set((evidence.sides[ends] % 2).tolist())) == 2
        outside = both_ways and not evidence.well_inside[self.endpoint[ends]].any()
        placed = within > 1 if self.inside else outside or not self.spells
        fewest = _SHORTEST_SPELL if self.spells and not evidence.dead[flow[own]].all() else 2
        lasted = rounds >= fewest and (fewest == 2 or len(ends) >= fewest * members)
        return bool(pairs >= max(2, 1.5 * members) and lasted and placed)

    def _needs_whole_part(self, own: Ints, chance: Floats, whole_chance: float) -> bool:
        """Tell whether the evidence stands without the part's worst member."""
        subpart_of = self.partition.subpart_of
        if subpart_of is None:
            return True
        subparts, subpart = np.unique(subpart_of[self.endpoint[own]], return_inverse=True)
        if len(subparts) == 2 and self.partition.kind == "node":
            best = highest(subpart, self.suspicion.best[self.evidence.sides[own]], 2)
            if best.min() < _MUCH_WORSE**2 * best.max():
                return False
        return bool(whole_chance - np.bincount(subpart, chance).min() < np.log(10 * FALSE_ALARM))

    def _fault(self, number: int, own: Ints, members: Ints) -> Fault:
        evidence, kind, name = self.evidence, self.partition.kind, self.partition.name(number)
        rows = np.unique(self.suspicion.flow[own])
        counts = np.bincount(evidence.sides[own] % 2, minlength=2)
        ways = ((counts > 1) | (3 * counts >= counts.max())).tolist()
        # What its endpoints receive is what a switch sends.
        direction = direction_of(evidence, rows, *(ways[::-1] if kind == "switch" and self.inside else ways))
        best = self.suspicion.best[evidence.sides.reshape(2, -1)[:, rows]]
        middle = quantile_of(self.suspicion.best[np.unique(evidence.sides[own])], 0.5)
        # Its level is that of its ordinary members, and not of one with a further fault.
        worse = (np.isfinite(best) & (best < _MUCH_WORSE * middle)).any(axis=0)
        worse |= evidence.dead[rows] & (middle > 0)
        ordinary = rows if worse.all() else rows[~worse]
        confirmed = bool(evidence.telling[rows].any()) or kind in ("rail", "switch")
        fault = Fault(kind, name, level_of(evidence, ordinary), direction, rows, members, confirmed)
        if self.spells:
            fault = with_history(evidence, fault)
        return fault if evidence.inside[rows].any() else _seen_from_outside(evidence, fault, self.spells)


def with_history(evidence: Evidence, fault: Fault) -> Fault:
    """Say when a part that was well for some of the step was not."""
    samples = evidence.samples
    first, last = samples.round[fault.rows].min(), samples.round[fault.rows].max()
    later = np.searchsorted(samples.round, last, "right")
    ends = {"tx": [samples.src], "rx": [samples.dst]}.get(fault.direction or "", [samples.src, samples.dst])
    own = np.logical_or.reduce([np.isin(end[later:], fault.endpoints) for end in ends])
    recovered = bool(
        (samples.rate[later:] >= (evidence.reference.warn * evidence.reference.healthy)[later:])[own].any()
    )
    if not recovered:
        return replace(fault, remarks=(f"It was well until round {first}, and bad from then on.",))
    level = replace(fault.level, fails=bool(evidence.dead[fault.rows].any()))
    remark = f"It was bad in rounds {first} to {last}, and well afterwards."
    return replace(fault, level=level, intermittent=True, confirmed=level.fails, remarks=(remark,))


def _seen_from_outside(evidence: Evidence, fault: Fault, spells: bool) -> Fault:
    """List the leaf too, where every slow flow crossed its uplinks and nothing clears them."""
    fabric = evidence.fabric
    leaves = np.unique(fabric.leaf_of[fault.endpoints])
    if len(leaves) > 1 or leaves[0] < 0:
        return fault
    neighbours = np.isfinite(evidence.best.reshape(-1, 2)[fabric.leaf_of == leaves[0]]).any(axis=1)
    if not spells and neighbours.sum() > len(fault.endpoints):
        return fault
    leaf = fabric.names[leaves[0]]
    remark = f"No slow flow stayed inside {leaf}, so its ports and its uplinks look alike."
    kind = "uplinks" if fault.kind == "switch" else fault.kind
    candidates = tuple(dict.fromkeys([fault.target, leaf])) if kind != "uplinks" else ()
    return replace(fault, kind=kind, candidates=candidates, confirmed=False, remarks=(*fault.remarks, remark))
