"""The bisection bandwidth: what all pairs of a round carry together, each in its slower direction.

Where routes can collide, that depends on who meets whom. A figure is then the fabric's own only if it comes
from `schedule.pairings.contract_pairings`. Planes that were measured one after another are added up.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low

import numpy as np

from topodiag.analysis.diagnosis.flows import Samples, reverse_rows
from topodiag.analysis.result import Bisection, Flows
from topodiag.arrays import Bools, Ints, dense, total
from topodiag.journal.records import PairRound
from topodiag.schedule.pairings import CONTRACT_PAIRINGS, contract_pairings
from topodiag.topology.fabric import Crosses, Fabric

NEARLY_ALL = 0.9
"""A round that was not planned as a bisection counts as one if this share of the endpoints take part."""


class Bisections:
    """Those of each step of a run, in every cycle."""

    def __init__(self) -> None:
        self._by_step: dict[int, list[Bisection]] = {}
        self._at: tuple[int, int] | None = None
        self._members: dict[int, set[int]] = {}
        """The endpoints behind each figure of the latest step, by its place in that step's list."""

    def add(self, cycle: int, step: int, bisection: Bisection, flows: Flows) -> None:
        """Take in one turn of a step. With other endpoints than an earlier turn, it is another plane."""
        if self._at != (cycle, step):
            self._at, self._members = (cycle, step), {}
        own, members = self._by_step.setdefault(step, []), set(np.r_[flows.src, flows.dst].tolist())
        for place, others in self._members.items():
            if others.isdisjoint(members):
                own[place] = _side_by_side(own[place], bisection)
                others |= members
                return
        self._members[len(own)] = members
        own.append(bisection)

    def main(self) -> Bisection | None:
        """Return the median of the step that crossed the highest tier; of equals, the first that is fair."""
        tiers = [tier.word for tier in Crosses]
        medians = map(_median, self._by_step.values())
        return max(medians, key=lambda each: (tiers.index(each.crosses), each.fair), default=None)


def _median(bisections: Sequence[Bisection]) -> Bisection:
    best = max((each.n_endpoints, each.fair) for each in bisections)
    alike = [each for each in bisections if (each.n_endpoints, each.fair) == best]
    sums = tuple(sorted(value for each in alike for value in each.sums))
    measured = median_low(sums)
    return replace(min(alike, key=lambda each: abs(each.measured - measured)), measured=measured, sums=sums)


def _side_by_side(one: Bisection, other: Bisection) -> Bisection:
    measured, same_rounds = one.measured + other.measured, len(one.sums) == len(other.sums)
    line_share = None
    if one.line_share and other.line_share:
        line_share = measured / (one.measured / one.line_share + other.measured / other.line_share)
    return replace(
        one,
        measured=measured,
        expected=one.expected and other.expected and one.expected + other.expected,
        line_share=line_share,
        sums=tuple(np.add(one.sums, other.sums).tolist()) if same_rounds else (measured,),
        fair=one.fair and other.fair,
        n_endpoints=one.n_endpoints + other.n_endpoints,
        n_pairs=one.n_pairs + other.n_pairs,
        n_crossing=one.n_crossing + other.n_crossing,
        n_planes=one.n_planes + 1,
    )


def bisection_of(
    fabric: Fabric, rounds: Sequence[PairRound], samples: Samples, flows: Flows
) -> Bisection | None:
    """Return the median of those rounds of one turn that count as a bisection."""
    counts = _counting_rounds(rounds, samples, flows.crosses)
    counts[samples.round[samples.strayed]] = False
    if not counts.any():
        return None
    reverse = reverse_rows(samples)
    weight = np.where(reverse == np.arange(len(samples)), 1, 0.5)
    measured, expected = (
        total(samples.round, weight * np.minimum(rate, rate[reverse]), len(rounds))
        for rate in (samples.rate, flows.expected)
    )
    numbers = np.flatnonzero(counts)
    middle = numbers[np.argsort(measured[numbers], kind="stable")[(len(numbers) - 1) // 2]]
    rows, crosses = samples.round == middle, flows.crosses[counts[samples.round]]
    reachable = flows.crosses[rows & (flows.crosses != Crosses.NO_PATH)]
    tier = Crosses(int(reachable.max() if len(reachable) else Crosses.NO_PATH))
    members = np.unique(np.r_[samples.src, samples.dst])
    counting = [rounds[number] for number in numbers.tolist()]
    saturating = all(round_.saturating for round_ in counting)
    collides = fabric.topology.routing != "adaptive" or bool((crosses != tier).any())
    any_pairing_will_do = not fabric.assumed.any() and not (collides and fabric.between_switches.any())
    is_whole = weight[rows].sum() >= len(members) // 2 or rounds[int(middle)].role == "bisection"
    fair = (any_pairing_will_do and bool(is_whole)) or _are_the_contracts(fabric, members, counting)
    return Bisection(
        float(measured[middle]),
        float(expected[middle]) if expected[middle] > 0 else None,
        tier.word,
        int(middle),
        between_hosts=bool((fabric.node_of[samples.src] != fabric.node_of[samples.dst])[rows].any()),
        sums=tuple(sorted(measured[numbers if saturating else [middle]].tolist())),
        fair=fair and saturating,
        steered=rounds[int(middle)].source_ports is not None and tier == Crosses.SPINE,
        n_endpoints=len(members),
        n_pairs=round(weight[rows].sum()),
        n_crossing=round(weight[rows & (flows.crosses == tier)].sum()),
    )


def _are_the_contracts(fabric: Fabric, members: Ints, rounds: Sequence[PairRound]) -> bool:
    return len(rounds) == CONTRACT_PAIRINGS and all(
        set(map(frozenset, np.c_[round_.src, round_.dst].tolist())) == set(map(frozenset, pairs.tolist()))
        for round_, pairs in zip(rounds, contract_pairings(fabric, members), strict=True)
    )


def _counting_rounds(rounds: Sequence[PairRound], samples: Samples, crosses: Ints) -> Bools:
    """Take the rounds planned as a bisection, or else those in which nearly all cross the highest tier."""
    flows = total(samples.round, None, len(rounds))
    planned: Bools = np.array([round_.role == "bisection" for round_ in rounds], bool) & (flows > 0)
    if planned.any() or not len(samples):
        return planned
    rows = ~samples.retest & (crosses == crosses[crosses != Crosses.NO_PATH].max(initial=0))
    weight = np.where(reverse_rows(samples) == np.arange(len(samples)), 1, 0.5)
    pairs = total(samples.round[rows], weight[rows], len(rounds))
    members = dense(np.r_[samples.src, samples.dst])[1]
    # A steered round leaves out the pairs that would collide, so only a whole one stands for the fabric.
    least = np.where([round_.source_ports is None for round_ in rounds], NEARLY_ALL, 1)
    near = np.array([round_.role == "leaf" for round_ in rounds], bool)
    full = (pairs >= least * (members // 2)) & (pairs > 0)
    return np.asarray(full & ~near if (full & ~near).any() else full)
