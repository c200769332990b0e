"""One batch of retests: flows that part the leading hypotheses, and repeats of what none explains."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.diagnose import Diagnosis, diagnose
from topodiag.analysis.diagnosis.faults import WarnReason, middle_flow
from topodiag.analysis.diagnosis.flows import gather
from topodiag.analysis.diagnosis.likelihood import Cause
from topodiag.analysis.diagnosis.observations import FEWEST_ALONE
from topodiag.analysis.diagnosis.parts import CABLE, NODE
from topodiag.analysis.retests.endpoints import Ends, GoodPartners, pack
from topodiag.analysis.retests.trunks import Pairing, TrunkRetests, cable_retests
from topodiag.arrays import Bools, Ints, split, total
from topodiag.journal.records import Launch, PairRound
from topodiag.schedule.diagnose import Planner, both_ways
from topodiag.schedule.matching import Pair
from topodiag.schedule.rounds import EXCHANGE, LOCAL, ONE_WAY, SITE, Round, SourcePorts
from topodiag.schedule.steered import SteeredRound
from topodiag.topology.fabric import Fabric
from topodiag.topology.traced import TracedFabric

MAX_BATCHES = 3
MAX_ROUNDS = 8
"""In one batch, across the network, beside those that load the uplinks again."""

_LOCAL_ROUNDS = 4
_COLLISION_ROUNDS = 3
_PARTNERS = 2
_ALONE = 4
_LEAVES_REPEATED = 16
_MEMBERS_TRIED = 8
"""Of a suspect part, this many flows have their ends tried with other partners."""
_REPEATS = 2
"""A pair that is proven slow is still repeated this often."""
_TRIES = 3
"""A pair that was slow once is repeated this often in a batch, as a flaky part is often fine next time."""
_LIGHT_LOAD = 16
"""In undescribed wiring, a retest round has at most one flow for this many endpoints."""


def plan_retests(fabric: Fabric, launch: Launch, rounds: Sequence[PairRound]) -> list[Round]:
    """Return the next batch of retests, or none when the evidence is in."""
    batch = 1 + max((round_.key.attempt for round_ in rounds), default=MAX_BATCHES)
    if batch > MAX_BATCHES:
        return []
    diagnosis = diagnose(fabric, launch, [gather(fabric.topology, rounds)])
    if rounds[0].traces and not diagnosis.fabric.exact:  # they misled, and no more is steered by them
        return []
    media = (diagnosis.seen.local == local for local in (False, True))
    return [
        round_ for rows in media if rows.any() for round_ in _Batch(diagnosis, rows, rounds, batch).plan()
    ]


class _Batch:
    """The retests of one medium. They run as its fixed rounds did, so that the bandwidths compare."""

    def __init__(self, diagnosis: Diagnosis, medium: Bools, rounds: Sequence[PairRound], number: int) -> None:
        self.diagnosis, self.rounds, self.number = diagnosis, rounds, number
        self.fabric, self.seen, self.parts = diagnosis.fabric, diagnosis.seen, diagnosis.scorer.parts
        seen, first = self.seen, int(np.argmax(medium))
        self.medium, self.local, self.by_node = medium, bool(seen.local[first]), bool(seen.by_node[first])
        model = rounds[seen.round[first]]
        self.blank = Round(
            model.op, (), "retest", LOCAL if self.local and model.profile != SITE else model.profile
        )
        self.exchange = model.op == EXCHANGE
        # A bisection looks for the slow ends of its own pairs, and leaves the search between switches alone.
        self.localises = all(round_.role not in ("bisection", "extra") for round_ in rounds)
        self.fine, self.alive = (
            seen.sides(medium & rows, self.fabric.n_endpoints) for rows in (~self.seen.under, ~seen.dead)
        )
        self.faults = [fault for fault in diagnosis.faults if medium[fault.rows[0]]]

    def plan(self) -> list[Round]:
        """Return the batch's rounds."""
        rows, causes = self._open_pairs(), self._unsettled()
        if self.by_node:
            theirs = [cause.best.explains for cause in causes]
            return self._as_rounds(self._with_their_nodes(np.concatenate([rows, *theirs])))
        if self.localises or self.local:
            return self._repeats_and_probes(rows, causes, self._sample_alone(self.number == 1))
        return self._for_a_bisection(rows, causes)

    def _for_a_bisection(self, rows: Ints, causes: list[Cause]) -> list[Round]:
        """Try the ends of the slow pairs, and repeat a pair only once its ends have had their turn."""
        seen, ends = self.seen, Ends(self.diagnosis, self.medium)
        if screen := ends.screen() if self.number == 1 else []:
            rounds = self._as_rounds([screen])
        else:
            flows = ends.with_good_partners(len(seen))
            # In undescribed wiring, packing fills all the rounds that it is given.
            for most in (2, MAX_ROUNDS):
                pairings, placed = pack(self.fabric, flows, most, False, self._blind_room, (), ())
                if all(placed):
                    break
            rounds = [replace(self.blank, op=ONE_WAY, groups=tuple(pairs)) for pairs in pairings]
        tried = [end for round_ in rounds for pair in round_.groups for end in pair]
        waits = (
            np.isin(seen.src, tried) & ~self.fine[0, seen.src]
            | np.isin(seen.dst, tried) & ~self.fine[1, seen.dst]
        )
        if self.number < MAX_BATCHES:
            rows = rows[~waits[rows]]
            causes = [cause for cause in causes if not waits[cause.best.explains].all()]
        ran_alone = (self.medium & seen.retest & seen.exchange & ~seen.loaded).any()
        sample = self._sample_alone(not (screen or ran_alone) and self.number < MAX_BATCHES)
        return rounds + self._repeats_and_probes(rows, causes, sample)

    def _repeats_and_probes(self, rows: Ints, causes: list[Cause], sample: Ints) -> list[Round]:
        """Return repeats of some slow flows and of a `sample`, and flows that tell hypotheses apart."""
        above = [cause for cause in causes if self.parts.kind(cause.best.part).trunks]
        probes, one_at_a_time = self._with_good_partners(rows, causes)
        one_at_a_time |= set(self.fabric.node_of[self._collide_too_often].tolist())
        wider = [c for c in above if self.parts.kind(c.best.part) != CABLE and not self.rounds[0].traces]
        crossing, loads = self._across_trunks(wider)
        if self.localises and not self.local:
            loads += cable_retests(self.diagnosis, self.alive[0] & self.alive[1], self.number)
        loads += self._slowest_round_again(bool(above))
        repeats = self._pairs(np.r_[rows, sample])
        again = self._pairs(rows[~self.seen.may_have_collided[rows]]) * (_TRIES - 1)
        again = [] if self.seen.dead[rows].any() else again
        if self.number == MAX_BATCHES and not self.localises:  # the last chance to run the slowest alone
            probes += self._pairs(rows[self.seen.collided[rows]][:_PARTNERS])
        rounds, placed = self._pack([*probes, *repeats, *crossing], again, one_at_a_time, MAX_ROUNDS)
        rounds += self._pack(self._pairs(self._collisions(bool(above))), [], set(), _COLLISION_ROUNDS)[0]
        left = rows[~np.array(placed[len(probes) : len(probes) + len(rows)], bool)]
        if self.number == 1 and self.seen.may_have_collided[left].any():
            # Too many pairs collided to repeat each alone, so all their ends are tested inside the leaves.
            pairs = Planner(self.fabric, self._working(), self.number).inside_leaves(0, lend=False)
            screens = [way.groups for way in both_ways(pairs, "retest")[: 1 if self.exchange else 2]]
            uncollided = self._pairs(np.r_[sample, rows[~self.seen.may_have_collided[rows]]])
            rounds = [
                *screens,
                *self._pack([*probes, *uncollided], [], one_at_a_time, MAX_ROUNDS - len(screens))[0],
            ]
        alone = self._pairs(np.r_[self._never_alone(), self._flaky_alone()])
        return self._as_rounds([*rounds, *([pair] for pair in alone), *loads])

    def _slowest_round_again(self, suspects: bool) -> list[Sequence[tuple[int, ...]]]:
        """Repeat a round's collisions, to see whether the switches hash anew. `suspects` lie between them."""
        seen = self.seen
        slow = self.medium & seen.under & seen.collided & ~seen.blind
        routing = self.fabric.topology.routing
        unknown = (routing == "unknown" or (routing == "ecmp" and suspects)) and not seen.rehashed.any()
        if not (self.number == 1 and self.localises and unknown and slow.any()) or seen.dead.any():
            return []
        number, leaf = int(np.bincount(seen.round[slow]).argmax()), self.fabric.leaf_of
        n_slow = np.bincount(leaf[seen.src[slow & (seen.round == number)]].clip(0), minlength=leaf.max() + 1)
        slowest = np.argsort(-n_slow, kind="stable")[: min(_LEAVES_REPEATED, np.count_nonzero(n_slow))]
        return [[pair for pair in self._pairs_of_round(number) if leaf[pair[0]] in slowest]]

    def _pairs_of_round(self, number: int) -> list[Pair]:
        seen = self.seen
        once = (seen.src < seen.dst) | (not self.exchange)
        return self._pairs(np.flatnonzero((seen.round == number) & self.medium & once))

    def _flaky_alone(self) -> Ints:
        """Return slow pairs of a flaky host that was never slow alone, and so may only be miscabled."""
        seen = self.seen
        if self.localises and self.diagnosis.scorer.assumptions.single_paths and not self.local:
            for fault in (f for f in self.faults if f.kind in ("endpoint", "node") and f.intermittent):
                if fault.measured and not np.isin(fault.rows, seen.retests_alone).any():
                    return np.resize(fault.rows, _ALONE)
        return np.zeros(0, int)

    @cached_property
    def _collide_too_often(self) -> Bools:
        """Tell which endpoints seem to collide far more often than the rest, in undescribed wiring.

        No round there is known to be free of collisions, so only running alone can show that they are flaky.
        """
        seen, size = self.seen, self.fabric.n_endpoints
        flows = self.medium & seen.counts & seen.blind & ~seen.retest & self.localises
        slow = flows & seen.under & seen.may_have_collided & self.diagnosis.unexplained
        n_slow, n_flows = (
            total(seen.src, rows, size) + total(seen.dst, rows, size) for rows in (slow, flows)
        )
        usual = n_flows * slow.sum() / max(flows.sum(), 1)
        return np.asarray((n_slow >= tuning.FEWEST_ROUNDS) & (n_slow > 2 * tuning.PRONENESS * usual))

    def _never_alone(self) -> Ints:
        """Return a few pairs that stay slow between healthy ends: on other wiring, they might collide."""
        seen = self.seen
        if self.local or not (self.localises and self.diagnosis.scorer.assumptions.single_paths):
            return np.zeros(0, int)
        again = self.medium & seen.retest & ~seen.dead & ~seen.crowded & (seen.rate < seen.fail * seen.fair)
        again &= (
            self.fine[0, seen.src]
            & self.fine[1, seen.dst]
            & ~np.isin(seen.pair, seen.pair[seen.retests_alone])
        )
        for fault in self.faults:
            again[fault.rows] &= fault.kind == "path"
        _, first, times = np.unique(seen.pair[again], return_index=True, return_counts=True)
        return np.asarray(np.flatnonzero(again)[first[times > 1]][:_ALONE])

    def _as_rounds(self, pairings: Iterable[Pairing]) -> list[Round]:
        if not isinstance(self.fabric, TracedFabric) or self.local:
            return [replace(self.blank, groups=tuple(pairs)) for pairs in pairings if pairs]
        rounds, left = [], list[tuple[int, ...]]()
        for pairs in pairings:
            if not isinstance(pairs, Mapping):
                pairs, unplaced = self._steered(self.fabric, pairs)
                left += unplaced
            rounds.append(pairs)
        rounds += [self._steered(self.fabric, left)[0]]
        return [replace(self.blank, groups=tuple(pairs), source_ports=pairs) for pairs in rounds if pairs]

    def _steered(self, fabric: TracedFabric, pairs: Pairing) -> tuple[SourcePorts, list[tuple[int, ...]]]:
        """Give each pair the route on which it was slowest, or else any. Return too those that collide."""
        own = SteeredRound(fabric, np.arange(fabric.n_endpoints), np.random.default_rng(self.number))
        left = own.add_pairs(pairs, self._slowest_ports)
        return own.pairs, left

    @cached_property
    def _slowest_ports(self) -> dict[tuple[int, ...], int]:
        rows = np.flatnonzero(self.medium & self.seen.under)
        rows = rows[np.argsort(-self.seen.level[rows])]
        return dict(zip(self._pairs(rows), self.seen.source_port[rows].tolist(), strict=True))

    def _pairs(self, rows: Ints) -> list[Pair]:
        return list(zip(self.seen.src[rows].tolist(), self.seen.dst[rows].tolist(), strict=True))

    def _working(self) -> list[int]:
        return list(np.flatnonzero(self.alive.all(axis=0)).tolist())

    @property
    def _blind_room(self) -> int:
        """Return how many flows may run together in undescribed wiring. In the last batch each runs alone."""
        return max(1, len(self.diagnosis.launch.endpoints) // _LIGHT_LOAD * (self.number < MAX_BATCHES))

    def _pack(
        self, pairs: list[Pair], if_room: list[Pair], one_at_a_time: set[int], max_rounds: int
    ) -> tuple[list[Sequence[tuple[int, ...]]], list[bool]]:
        room = max(1, min(self._blind_room, -(-len(pairs) // max_rounds)))  # as few together as will fit
        seen, may_collide = self.seen, self.diagnosis.scorer.assumptions.single_paths and not self.local
        inside = np.flatnonzero(self.medium & seen.under & (seen.n_trunks == 0) & may_collide)
        apart = set(self._pairs(inside))
        if self.local:  # pairs of one node may share a PCIe link
            max_rounds, one_at_a_time = _LOCAL_ROUNDS, set(self.fabric.node_of.tolist())
        rounds, placed = pack(
            self.fabric, [*pairs, *if_room], max_rounds, self.exchange, room, one_at_a_time, apart
        )
        return list(rounds), placed

    def _open_pairs(self) -> Ints:
        """Return a row for each slow pair that a repeat could settle, the most suspicious first."""
        seen, unsettled, proven = self.seen, self.diagnosis.unexplained.copy(), self.seen.dead.copy()
        for fault in self.faults:
            if fault.kind == "path" and (len(fault.endpoints) == 2 or not self.localises):
                unsettled[fault.rows] = True
                proven[fault.rows] |= fault.score >= tuning.PROOF
            elif fault.cause and fault.cause.best.from_totals and not self.localises:
                unsettled[fault.rows] = True  # a few very slow pairs make a total short too
        healthy = self.fine & ~self._collide_too_often
        cleared = healthy[0, seen.src] & healthy[1, seen.dst]
        repeats = total(seen.pair, seen.counts & seen.retest, 0)[seen.pair]
        # Every repeat of a dead pair costs a deadline, and it fails whatever they show.
        wanted = np.where(seen.dead, 1, np.where(proven, _REPEATS, np.inf))
        slow = self.medium & seen.counts & self.seen.under & unsettled & ~(seen.may_have_collided & cleared)
        rows = np.flatnonzero(slow & ~seen.recovered & (repeats < wanted))
        rows = rows[np.lexsort((seen.level[rows], -repeats[rows], seen.may_have_collided[rows]))]
        return np.asarray(rows[np.sort(np.unique(seen.pair[rows], return_index=True)[1])])

    def _unsettled(self) -> list[Cause]:
        """Return the suspects that would be faults, and the faults that more flows could confirm."""
        seen, marks, causes = self.seen, self.fabric.topology.marks, []
        for cause in self.diagnosis.suspects:
            best = cause.best
            if best.score < tuning.SUSPICION and self.number > 1:  # the first batch did not bear it out
                continue
            wide = best.from_totals and not self.parts.is_leaf_uplinks(best.part)
            if wide and self.number == MAX_BATCHES and np.exp(best.level) > marks.peer_fail:
                continue  # loading everything has brought no leaf to light, and cannot prove so small a loss
            if self.medium[best.explains[0]] and (
                self.seen.under[middle_flow(seen, best.at_level, best.pooled)]
                or (best.pooled and self.parts.is_leaf_uplinks(best.part))
                or wide
            ):
                causes.append(cause)
        if self.number == MAX_BATCHES:
            return causes
        for fault in self.faults:
            if fault.cause and fault.score >= tuning.PROOF:
                two_ends = fault.kind == "path" and bool(fault.cause.alternatives)
                above_or_below = (
                    len(
                        {
                            self.parts.kind(h.part).trunks
                            for h in (fault.cause.best, *fault.cause.alternatives)
                        }
                    )
                    > 1
                )
                excusable = seen.collided[fault.rows].all() and not fault.cause.best.from_totals
                brief = fault.warn_reason is WarnReason.BRIEF and fault.cause.best.level < tuning.FAR_DOWN
                # Only more rounds show whether a wide loss keeps its level, as other jobs' traffic does not.
                wide = fault.cause.best.from_totals and not self.parts.is_leaf_uplinks(fault.cause.best.part)
                if (
                    two_ends
                    or excusable
                    or brief
                    or fault.partners_uncleared
                    or ((above_or_below or wide) and self.number == 1)
                ):
                    causes.append(fault.cause)
        return causes

    def _with_good_partners(self, rows: Ints, causes: list[Cause]) -> tuple[list[Pair], set[int]]:
        """Return pairs that try each suspect side with good partners, and the nodes to try NIC by NIC."""
        seen, wanted, one_at_a_time = self.seen, dict[tuple[int, int], int](), set[int]()
        slow_again = total(seen.pair, seen.retest & seen.under, 0)[seen.pair] > 0

        def try_ends(flows: Ints, count: int, members: Ints | None = None) -> None:
            for way, ends in enumerate((seen.src[flows], seen.dst[flows])):
                unknown = seen.dead[flows] | ~self.fine[way, ends] | slow_again[flows]
                suspect = unknown if members is None else np.isin(ends, members)
                for end in ends[suspect].tolist():
                    wanted.setdefault((end, 0 if self.exchange else way), count)

        try_ends(rows[seen.dead[rows] | (self.localises & ~seen.may_have_collided[rows])], _PARTNERS)
        for cause in causes:
            flows = cause.best.explains[:: 1 + len(cause.best.explains) // _MEMBERS_TRIED]
            for hypothesis in (cause.best, *cause.alternatives):
                if not self.parts.kind(hypothesis.part).trunks and (self.localises or seen.dead[flows].any()):
                    members = self.parts.endpoints(hypothesis.part)
                    try_ends(
                        flows, _PARTNERS * (1 + (hypothesis.duty < 1)) if len(members) == 1 else 1, members
                    )
        for best in (
            fault.cause.best for fault in self.faults if fault.cause and fault.measured and self.localises
        ):
            if self.parts.kind(best.part) != NODE:
                continue
            # A flaky node is often fine alone by chance, so it gets more tries.
            alone, tries = self.diagnosis.scorer.flows_alone(best), 1 if best.persistent else _TRIES
            if len(alone) < _PARTNERS or (not best.persistent and not seen.under[alone].any()):
                members = self.parts.endpoints(best.part)
                one_at_a_time.add(int(self.fabric.node_of[members[0]]))
                wanted |= {
                    (end, best.ways[0] * (not self.exchange)): tries for end in members[:_PARTNERS].tolist()
                }
        if not wanted:
            return [], one_at_a_time
        good = self.fine[0] & self.fine[1]
        for fault in self.faults:
            good[fault.endpoints] &= (
                fault.kind in ("cluster", "uplinks", "path")
                or not fault.cause
                or self.parts.kind(fault.cause.best.part).trunks
            )
        partners = GoodPartners(self.fabric, good, self.local, len(seen))
        pairs = [
            (partner, end) if way else (end, partner)
            for (end, way), count in wanted.items()
            for partner in partners.choose(end, count)
        ]
        return pairs, one_at_a_time

    def _across_trunks(self, causes: list[Cause]) -> tuple[list[Pair], list[Pairing]]:
        """Return flows to run alone, and rounds under load. There are none of those while flows are lost."""
        seen = self.seen
        causes = [cause for cause in causes if not seen.dead[cause.best.explains].any() or self.number == 1]
        if not causes:
            return [], []
        if not self.localises:
            pooled = [
                cause.best.explains for cause in causes if cause.best.pooled and not cause.best.from_totals
            ]
            fixed = [
                n
                for n in np.unique(seen.round[np.concatenate([[], *pooled]).astype(int)])
                if not self.rounds[n].key.attempt
            ]
            return [], [self._pairs_of_round(number) for number in fixed[:_REPEATS]]
        retests = TrunkRetests(self.diagnosis, causes, self.alive[0] & self.alive[1], self.number)
        lost = seen.dead & (seen.n_trunks > 0) & self.alive[0, seen.src] & self.alive[1, seen.dst]
        same_each_time = not seen.at_random.any() and all(c.best.from_totals for c in causes)
        loads = [] if lost.any() or (same_each_time and self.number > 1) else retests.loads()
        ways = 1 if self.exchange else 2
        return retests.flows_alone(), [
            way.groups for pairs in loads for way in both_ways(pairs, "retest")[:ways]
        ]

    def _collisions(self, unsettled: bool) -> Ints:
        """Return some flows that seemed to collide: alone, fixed routes show whether a cable slowed them."""
        seen = self.seen
        if not (
            self.diagnosis.scorer.assumptions.fixed_routes
            and (self.number == 1 or (unsettled and self.localises))
        ):
            return np.zeros(0, int)
        repeated = total(seen.pair, seen.retest & ~seen.crowded, 0)[seen.pair] > 0
        rows = np.flatnonzero(
            self.medium
            & seen.counts
            & seen.collided
            & self.seen.under
            & ~seen.blind
            & self.diagnosis.unexplained
            & ~repeated
        )
        return np.asarray(np.random.default_rng(self.number).permutation(rows)[: self.fabric.n_endpoints])

    def _sample_alone(self, due: bool) -> Ints:
        """Return a few pairs to run alone, where all ran under load and the hosts may be able to do more."""
        seen, speed = self.seen, self.fabric.line_gbytes_per_s
        # A transport that is not held to the line rate must still show that it comes near it.
        line = np.where(seen.local | seen.by_node, seen.line, np.minimum(speed[seen.src], speed[seen.dst]))
        low = (
            self.medium & seen.counts & seen.from_load & ~seen.dead & (seen.healthy <= tuning.NOMINAL * line)
        )
        if not due or not low.any():
            return np.zeros(0, int)
        rows = (
            np.flatnonzero(low & ~self.seen.under) if (low & ~self.seen.under).any() else np.flatnonzero(low)
        )
        return np.asarray(rows[np.unique(np.linspace(0, len(rows) - 1, FEWEST_ALONE + 1).astype(int))])

    def _with_their_nodes(self, rows: Ints) -> list[list[Pair]]:
        """Repeat all that the same nodes ran in that round: a node's flows share its NICs."""
        seen, node_of, pairings = self.seen, self.fabric.node_of, []
        rows = rows[~seen.retest[rows]] if not seen.retest[rows].all() else rows
        for number, same in split(seen.round[rows]):
            before = self.rounds[number]
            nodes = node_of[np.r_[seen.src[rows[same]], seen.dst[rows[same]]]]
            keep = np.isin(node_of[before.src], nodes) | np.isin(node_of[before.dst], nodes)
            keep &= (node_of[before.src] != node_of[before.dst]) & (
                (before.src < before.dst) | (before.op == ONE_WAY)
            )
            pairings.append(list(zip(before.src[keep].tolist(), before.dst[keep].tolist(), strict=True)))
        return pairings[:MAX_ROUNDS]
