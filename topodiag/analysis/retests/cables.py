"""Retests along known routes: flows that tell one cable from the next, and a test of the tables."""

import numpy as np

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.diagnose import Diagnosis
from topodiag.analysis.diagnosis.faults import lies_between_switches
from topodiag.analysis.diagnosis.hypothesis import Cause
from topodiag.analysis.diagnosis.parts import CABLE
from topodiag.arrays import Bools, Ints, highest, total
from topodiag.schedule.diagnose import Planner
from topodiag.schedule.diagnose_matching import Pair
from topodiag.schedule.routed import RoutedRound
from topodiag.topology.route_survey import survey_of
from topodiag.topology.routes import links_of, route

_ROUNDS = 4
_ENOUGH_FLOWS = 12
"""What this many flows in one direction of a cable have not settled, more will not."""


def cable_retests(diagnosis: Diagnosis, working: Bools, batch: int) -> list[list[Pair]]:
    """Return one batch's rounds, among the `working` endpoints; none if no tables were given."""
    if not diagnosis.fabric.forwarding:
        return _full_loads(diagnosis, working) if diagnosis.tables else []
    retests = _CableRetests(diagnosis, working, batch)
    return [pairs for pairs in (*retests.of_doubtful_cables(), *retests.of_the_tables()) if pairs]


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
        self._survey = survey_of(self._fabric, diagnosis.launch.endpoints)
        self._link = links_of(self._fabric).trunk_of_hop
        self._rng, sound = np.random.default_rng(batch), working.copy()
        self._faulty = np.zeros(len(self._link), bool)
        for fault in diagnosis.faults:
            if lies_between_switches(self._fabric, fault):
                self._faulty |= np.isin(self._link, fault.links)
            elif fault.kind in ("endpoint", "node"):
                sound[fault.endpoints] = False
        self._members = np.flatnonzero(sound)

    def _round(self, overbooking: int = 1) -> RoutedRound:
        return RoutedRound(self._fabric, self._survey, self._members, self._rng, overbooking)

    def of_doubtful_cables(self) -> list[list[Pair]]:
        """Fill each cable in doubt by new routes, which keep off the others in doubt where they can."""
        doubtful, rounds = self._doubtful(), []
        unwitnessed = self._unwitnessed()
        filled = np.zeros(len(doubtful), int)
        for _ in range(_ROUNDS if doubtful.any() or unwitnessed else 0):
            own = self._round()
            wanted = self._rng.permutation(np.flatnonzero(doubtful))
            wanted = wanted[np.argsort(filled[wanted], kind="stable")]
            own.fill(wanted, avoid=doubtful | self._faulty)
            own.fill(wanted, avoid=self._faulty)
            own.fill(wanted[~self._faulty[wanted] | (filled[wanted] == 0)])
            filled += own.full
            rounds.append(own.pairs)
        return rounds + self._alone(unwitnessed)

    def _doubtful(self) -> Bools:
        """Tell which hops are candidates, or were slow with no explanation in half their flows or more."""
        diagnosis, scorer, uses = self._diagnosis, self._diagnosis.scorer, self._diagnosis.seen.uses
        size, seen = links_of(self._fabric).size, diagnosis.seen
        slow = (scorer.noise.telling & diagnosis.unexplained & (scorer.settled == 0))[uses.flow]
        fullest = uses.pooled > seen.level[uses.flow] - tuning.DIP_WINDOW / 2
        free = fullest & ~seen.collided[uses.flow]
        n_slow, n_fine = (
            total(uses.link, free & rows, size) for rows in (slow, ~scorer.noise.slow[uses.flow])
        )
        doubtful = (n_slow > 0) & (n_slow >= n_fine)
        unsure = [
            fault.cause for fault in diagnosis.faults if fault.cause and not self._is_settled(fault.cause)
        ]
        for cause in (*diagnosis.suspects, *unsure):
            for hypothesis in (cause.best, *cause.rivals):
                if scorer.parts.kind(hypothesis.part) == CABLE:
                    doubtful[scorer.parts.links(hypothesis.part)] = True
        for fault in (fault for fault in diagnosis.faults if fault.unwitnessed):
            doubtful[uses.link[scorer.uses_of(fault.rows)]] = True
        # Every lost transfer costs a deadline.
        tries = total(uses.link, np.where(seen.dead[uses.flow], 2, 1) * seen.retest[uses.flow], size)
        return np.asarray((doubtful & (tries < _ENOUGH_FLOWS))[self._link] & self._survey.routed)

    def _is_settled(self, cause: Cause) -> bool:
        rounds = np.unique(self._diagnosis.seen.round[cause.best.explains])
        return not cause.rivals and len(rounds) >= tuning.FEWEST_ROUNDS

    def _unwitnessed(self) -> list[Ints]:
        """Return the slow hops of each fault that may yet be only a collision."""
        parts, fit = self._diagnosis.scorer.parts, self._diagnosis.tables
        causes = (fault.cause.best for fault in (fit.unwitnessed if fit else ()) if fault.cause)
        slow = (np.isin(self._link, parts.links(best.part, best.ways)) for best in causes)
        return [np.flatnonzero(hops & self._survey.routed) for hops in slow]

    def _alone(self, faults: list[Ints]) -> list[list[Pair]]:
        """Send a flow over each of a few faults with nothing else running, twice."""
        rounds = []
        for hops in 2 * faults[:_ROUNDS]:
            own = self._round()
            own.fill(self._rng.permutation(hops)[:1])
            rounds.append(own.pairs)
        return rounds

    def of_the_tables(self) -> list[list[Pair]]:
        """Put twice its rate on as many cables as will go, in the first batch.

        Rounds without collisions look alike under many routings. Only collisions tell them apart.
        """
        rounds = []
        for _ in range((self._batch == 1) * (1 + self._faulty.any())):
            own = self._round(overbooking=2)
            own.overbook(self._rng.permutation(np.flatnonzero(self._survey.routed)))
            rounds.append(own.pairs if own.full.any() else [])
        return rounds
