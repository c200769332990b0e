"""Retests between switches: of uplinks and spines, and of single cables where the routes are known."""

from collections.abc import Collection, Iterable, Sequence
from random import Random

import numpy as np

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.diagnose import Diagnosis
from topodiag.analysis.diagnosis.faults import lies_between_switches
from topodiag.analysis.diagnosis.likelihood import Cause
from topodiag.analysis.diagnosis.parts import CABLE
from topodiag.analysis.diagnosis.tables_fit import FEWEST_UNCOLLIDED
from topodiag.analysis.retests.endpoints import pack
from topodiag.arrays import Bools, Ints, highest, total
from topodiag.schedule.diagnose import Planner
from topodiag.schedule.matching import Pair, match, split_by
from topodiag.schedule.routed import RoutedRound
from topodiag.schedule.steered import SteeredRound
from topodiag.topology.routes import links_of, route, survey_of
from topodiag.topology.traced import TracedFabric, routed_hops

PAIRINGS = (4, 8, 12)
"""By batch, for a leaf whose flows may collide. Each runs both ways."""
_PAIRINGS_WITHOUT_HASHING = 2
_FLOWS_ALONE = 4
_PEERS = 6
_NEAR = 64
"""How many leaves to consider as partners. It keeps the work linear."""


class TrunkRetests:
    """The retests of one batch for the unsettled causes that lie above the hosts."""

    def __init__(self, diagnosis: Diagnosis, causes: list[Cause], working: Bools, batch: int) -> None:
        """`working` marks the endpoints that can be sent to."""
        self._fabric = fabric = diagnosis.fabric
        self._parts, self._causes, self._batch = diagnosis.scorer.parts, causes, batch
        self._random, self._members = Random(batch), np.flatnonzero(working).tolist()
        self._leaf, self._node, self._island = (
            c.tolist() for c in (fabric.leaf_of, fabric.node_of, fabric.island_of)
        )
        self._under = {self._leaf[leaf[0]]: leaf for leaf in split_by(self._members, self._leaf)}
        self._line: list[float] = np.nan_to_num(fabric.line_gbytes_per_s).tolist()
        tiers = fabric.tiers
        self._pod: list[int] = (tiers[1].group_of if len(tiers) > 1 else fabric.island_of).tolist()
        self._suspects = set[int]()
        for hypothesis in (h for cause in causes for h in (cause.best, *cause.alternatives)):
            if self._parts.is_leaf_uplinks(hypothesis.part):
                self._suspects |= set(fabric.leaf_of[self._parts.endpoints(hypothesis.part)].tolist())
        self._suspects &= self._under.keys()
        self._from_totals = any(cause.best.from_totals for cause in causes)
        self._wide = any(not self._parts.is_leaf_uplinks(cause.best.part) for cause in causes)

    def flows_alone(self) -> list[Pair]:
        """Return pairs that cross the suspects, for those that may hold back even one flow."""
        if all(cause.best.pooled for cause in self._causes):
            return []
        pairs: list[Pair] = []
        for _ in range(_FLOWS_ALONE):
            for leaf, other in self._couples(
                list(self._under) if self._wide else sorted(self._suspects), False
            ):
                pairs += [way for pair in self._matched(leaf, other)[:1] for way in (pair, pair[::-1])]
        return pairs

    def loads(self) -> list[list[Pair]]:
        """Return pairings in which each suspect leaf fills its uplinks, with a new partner each time."""
        by_chance = any(c.best.from_totals or c.best.duty < 1 for c in self._causes)
        count = PAIRINGS[self._batch - 1] if by_chance else _PAIRINGS_WITHOUT_HASHING
        if self._wide:
            planner = Planner(self._fabric, self._members, self._batch)
            return [planner.across_leaves(turn) for turn in range(count)]
        rounds = [self._loaded(self._in_turn(turn)) for turn in range(count + count % 2)]
        # Among few leaves the suspects take every partner, so the peers need rounds of their own.
        couples = ({self._leaf[end] for end in pair} for pairs in rounds for pair in pairs)
        if self._from_totals and all(couple & self._suspects for couple in couples):
            peers = sorted(self._under.keys() - self._suspects)
            rounds += [self._loaded(peers, left_out=self._suspects) for _ in range(count // 2)]
        return rounds

    def _loaded(self, leaves: list[int], left_out: Iterable[int] = ()) -> list[Pair]:
        return [pair for couple in self._couples(leaves, True, left_out) for pair in self._matched(*couple)]

    def _in_turn(self, turn: int) -> list[int]:
        """Return the suspects, and a few other leaves whose totals they can be held against."""
        others = sorted(self._under.keys() - self._suspects) if self._from_totals else []
        return [
            *sorted(self._suspects, reverse=turn % 2 == 1),
            *self._random.sample(others, min(len(others), _PEERS)),
        ]

    def _couples(
        self, leaves: list[int], loaded: bool, left_out: Iterable[int] = ()
    ) -> list[tuple[int, int]]:
        """Give leaves a partner each: not a suspect, in the same pod and as large, as far as there is one.

        Under load, only one couple may leave each pod, whose own uplinks might hide a leaf's.
        """
        free = self._random.sample(sorted(self._under), len(self._under))
        pools = {
            pod[0]: pod for pod in split_by(free, {leaf: self._pod[self._under[leaf][0]] for leaf in free})
        }
        pool_of = {leaf: pool for pool in pools.values() for leaf in pool}
        taken, left_pods, couples = set(left_out), set[int](), []
        for leaf in leaves:
            if leaf in taken:
                continue
            first, size = self._under[leaf][0], len(self._under[leaf])
            start = self._random.randrange(len(free))
            near = [
                *pool_of[leaf][:_NEAR],
                *(free[(start + step) % len(free)] for step in range(min(_NEAR, len(free)))),
            ]
            options = [
                other
                for other in near
                if other != leaf
                and other not in taken
                and self._island[self._under[other][0]] == self._island[first]
            ]
            if not options:
                continue
            other = min(
                options,
                key=lambda o: (
                    o in self._suspects,
                    -min(len(self._under[o]), size),
                    pool_of[o] is not pool_of[leaf],
                ),
            )
            pods = {pool_of[leaf][0], pool_of[other][0]}
            if loaded and len(pods) > 1:
                if pods & left_pods:
                    continue
                left_pods |= pods
            taken |= {leaf, other}
            couples.append((leaf, other))
        return couples

    def _matched(self, leaf: int, other: int) -> list[Pair]:
        senders, receivers = (self._random.sample(self._under[x], len(self._under[x])) for x in (leaf, other))
        for ends in (senders, receivers):  # equals meet, so that the load is as high as it can be
            ends.sort(key=lambda end: -self._line[end])
        return match(senders, receivers, lambda a, b: self._node[a] != self._node[b])


Pairing = Collection[tuple[int, ...]]
"""A round's pairs; where they are steered, as `SourcePorts`."""
_ROUNDS = 4
_ENOUGH_FLOWS = 12
"""What this many flows in one direction of a cable have not settled, more will not."""


def cable_retests(diagnosis: Diagnosis, working: Bools, batch: int) -> Sequence[Pairing]:
    """Return one batch's rounds, among the `working` endpoints; none without tables or traces."""
    if not diagnosis.fabric.exact:
        return _full_loads(diagnosis, working) if diagnosis.tables else []
    retests = _CableRetests(diagnosis, working, batch)
    return [pairs for pairs in (*retests.of_suspect_cables(), *retests.of_the_tables()) if pairs]


def _full_loads(diagnosis: Diagnosis, working: Bools) -> list[list[Pair]]:
    """Return whole leaves' rounds if, to avoid collisions by tables now set aside, the plan left some out."""
    seen, links, loads = diagnosis.seen, links_of(diagnosis.fabric), diagnosis.loads
    planner = Planner(diagnosis.fabric, np.flatnonzero(working).tolist(), 0)
    pairings = [planner.across_leaves(turn) for turn in range(_ROUNDS)]
    rounds = [way for pairs in pairings if pairs for way in (pairs, [(b, a) for a, b in pairs])]
    wanted = np.zeros(links.size)
    for pairs in rounds[:2]:
        routes = route(diagnosis.fabric, *np.array(pairs).T)
        wanted = np.maximum(wanted, total(routes.link, routes.share, links.size))
    most = np.maximum(highest(loads.link, loads.n_flows, links.size), 0)
    short = most[links.trunks] < tuning.MOST * wanted[links.trunks]
    return rounds if short.any() and not seen.dead.any() else []


class _CableRetests:
    """Columns are by hop: one direction of one cable."""

    def __init__(self, diagnosis: Diagnosis, working: Bools, batch: int) -> None:
        self._diagnosis, self._fabric, self._batch = diagnosis, diagnosis.fabric, batch
        self._routed = routed_hops(self._fabric, diagnosis.launch.endpoints)
        self._traced = isinstance(self._fabric, TracedFabric)
        self._link = links_of(self._fabric).trunk_of_hop
        self._rng, healthy = np.random.default_rng(batch), working.copy()
        self._faulty = np.zeros(len(self._link), bool)
        for fault in diagnosis.faults:
            if lies_between_switches(self._fabric, fault):
                self._faulty |= np.isin(self._link, fault.links)
            elif fault.kind in ("endpoint", "node"):
                healthy[fault.endpoints] = False
        self._members = np.flatnonzero(healthy)

    def _round(self, overbooking: int = 1) -> RoutedRound | SteeredRound:
        if isinstance(self._fabric, TracedFabric):
            return SteeredRound(self._fabric, self._members, self._rng, overbooking)
        survey = survey_of(self._fabric, self._diagnosis.launch.endpoints)
        return RoutedRound(self._fabric, survey, self._members, self._rng, overbooking)

    def of_suspect_cables(self) -> list[Pairing]:
        """Fill each suspect cable by new routes, which keep off the other suspects where they can."""
        suspect, rounds = self._suspect_hops(), list[Pairing]()
        may_be_collisions = self._may_be_collisions()
        filled = np.zeros(len(suspect), int)
        best = self._diagnosis.scorer.best_levels[0][self._link]
        uncleared = self._routed & ~self._faulty & np.isfinite(best) & (best < np.log(tuning.NOMINAL))
        for _ in range(_ROUNDS if suspect.any() or may_be_collisions else 0):
            own = self._round()
            if self._traced:  # the retests themselves must not leave a fault's neighbours never cleared
                own.fill(np.flatnonzero(uncleared & (filled == 0)), avoid=self._faulty)
            wanted = self._rng.permutation(np.flatnonzero(suspect))
            wanted = wanted[np.argsort(filled[wanted], kind="stable")]
            own.fill(wanted, avoid=suspect | self._faulty)
            own.fill(wanted, avoid=self._faulty)
            own.fill(wanted[~self._faulty[wanted] | (filled[wanted] == 0)])
            filled += own.full
            rounds.append(own.pairs)
        return rounds + self._alone(may_be_collisions)

    def _suspect_hops(self) -> Bools:
        """Tell which hops are candidates, or were slow with no explanation in half their flows or more."""
        diagnosis, scorer, uses = self._diagnosis, self._diagnosis.scorer, self._diagnosis.seen.uses
        size, seen = links_of(self._fabric).size, diagnosis.seen
        slow = (scorer.noise.uncollided & diagnosis.unexplained & (scorer.settled == 0))[uses.flow]
        fullest = uses.pooled > seen.level[uses.flow] - tuning.LEVEL_WINDOW / 2
        free = fullest & ~seen.collided[uses.flow]
        n_slow, n_fine = (
            total(uses.link, free & rows, size) for rows in (slow, ~scorer.noise.slow[uses.flow])
        )
        suspect = (n_slow > 0) & (n_slow >= n_fine)
        unsure = [
            fault.cause for fault in diagnosis.faults if fault.cause and not self._is_settled(fault.cause)
        ]
        for cause in (*diagnosis.suspects, *unsure):
            for hypothesis in (cause.best, *cause.alternatives):
                kind = scorer.parts.kind(hypothesis.part)
                if kind == CABLE or (kind.trunks and self._traced):  # `TrunkRetests` cannot steer
                    suspect[scorer.parts.links(hypothesis.part)] = True
        for fault in (fault for fault in diagnosis.faults if fault.partners_uncleared):
            suspect[uses.link[scorer.uses_of(fault.rows)]] = True
        # Every lost transfer costs a deadline.
        tries = total(uses.link, np.where(seen.dead[uses.flow], 2, 1) * seen.retest[uses.flow], size)
        return np.asarray((suspect & (tries < _ENOUGH_FLOWS))[self._link] & self._routed)

    def _is_settled(self, cause: Cause) -> bool:
        rounds = np.unique(self._diagnosis.seen.round[cause.best.explains])
        return not cause.alternatives and len(rounds) >= tuning.FEWEST_ROUNDS

    def _may_be_collisions(self) -> list[Ints]:
        """Return the slow hops of each fault that may yet be only a collision."""
        parts, fit = self._diagnosis.scorer.parts, self._diagnosis.tables
        causes = (fault.cause.best for fault in (fit.may_be_collisions if fit else ()) if fault.cause)
        slow = (np.isin(self._link, parts.links(best.part, best.ways)) for best in causes)
        return [np.flatnonzero(hops & self._routed) for hops in slow]

    def _alone(self, faults: list[Ints]) -> list[Pairing]:
        """Send a flow over each fault twice, beside only flows that no routing could put on its cables."""
        rounds: list[Pairing] = []
        for _ in range(FEWEST_UNCOLLIDED if faults else 0):
            own, wanted = self._round(), np.concatenate([self._rng.permutation(hops)[:1] for hops in faults])
            own.fill(wanted, avoid=self._faulty)
            own.fill(wanted)
            pairs, ports = [(src, dst) for src, dst in own.pairs], own.pairs
            for apart in pack(self._fabric.without_tables, pairs, _ROUNDS, False, 1, (), ())[0]:
                rounds.append({pair: ports[pair] for pair in apart} if isinstance(ports, dict) else apart)
        return rounds

    def of_the_tables(self) -> list[Pairing]:
        """Put twice its rate on as many cables as will go, in the first batch.

        Rounds without collisions look alike under many routings. Only collisions tell them apart.
        """
        rounds: list[Pairing] = []
        # Ethernet shares a cable unevenly, which would blur the level of one that is slow.
        hops = self._routed & ~(self._faulty | self._suspect_hops()) if self._traced else self._routed
        for _ in range((self._batch == 1) * (1 + (self._traced or self._faulty.any()))):
            own = self._round(overbooking=2)
            own.overbook(self._rng.permutation(np.flatnonzero(hops)))
            rounds.append(own.pairs if own.full.any() else [])
        return rounds
