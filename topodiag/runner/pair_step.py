"""The step behind `bisection`, `diagnose` and `latency`: a plan of pairs, then its retests.

`SetAside` keeps the step from waiting, round after round, for endpoints that are known to be dead.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from topodiag.analysis.analyzers.bandwidth import analyze_step
from topodiag.analysis.retests.batch import plan_retests
from topodiag.errors import InputError
from topodiag.journal.records import STEERED, Key, Launch, Notice, Notices, PairRound
from topodiag.probe.endpoints import name_endpoints
from topodiag.probe.path_check import FELL_BACK
from topodiag.runner.first_contact import NO_TRAFFIC, PINNING
from topodiag.runner.path_evidence import SOFTWARE_KIND
from topodiag.runner.session import Position, Session
from topodiag.runner.sizing import Settings
from topodiag.runner.startup import Started, split_by_plane
from topodiag.runner.steered_plan import run_steered
from topodiag.runner.steering import RankProber, can_replace_the_plan, leaves_doubt, steered_transport
from topodiag.runner.steps import Measure, PlanRetests, run_plan
from topodiag.schedule.rounds import LOCAL, Round
from topodiag.topology.fabric import Fabric

_FEWEST_PARTNERS, _MOST_PARTNERS = 2, 3
_MOST_PLANNED_LOSSES, _MOST_LOSSES = 2, 3
"""Of one pair, in the planned rounds and with its retests."""
_MOST_SOFTWARE_FAILURES = 2
Ends = tuple[int, ...]


@dataclass(frozen=True)
class PairStep:
    """`plan(fabric, endpoints, cycle)` gives the rounds; partners change with the cycle."""

    plan: Callable[[Fabric, Sequence[int], int], Sequence[Round]]
    settings: Settings
    retests: PlanRetests = plan_retests
    steering: Literal["never", "instead", "after"] = "never"
    """Under ECMP, steered rounds replace the plan, or follow it if it leaves doubt between switches."""
    seed: int = 0
    """Of the steered rounds."""

    def check(self, started: Started) -> None:
        """Raise InputError if no plan fits this launch."""
        planter = self.settings.plant_wrong_byte
        if planter is not None and all(binding.rank != planter for binding in started.placement.bindings):
            raise InputError(f"--plant-wrong-byte: rank {planter} is not active", "name one that is")
        fabric = Fabric(started.topology)
        for plane in split_by_plane(started.placement.bindings) or [[]]:
            self.plan(fabric, sorted({binding.endpoint for binding in plane}), 0)

    def run(self, session: Session, position: Position) -> None:
        """Measure the plan once for each turn: of the GPUs that share an endpoint, and of the planes."""
        for turn in range(len(session.turns)):
            _Turn(self, session, position, turn).run()


class _Turn:
    """One turn of a step: its plan, its steered rounds, or both."""

    def __init__(self, step: PairStep, session: Session, position: Position, turn: int) -> None:
        self._step, self._session, self._position = step, session, position
        self._key, self._launch = Key(position.cycle, position.step, turn), session.launch_of(turn)
        self._busy = session.coordinator.while_busy
        launched, own = set(session.launch.endpoints), session.turns[turn]
        endpoints = session.launch.endpoints if position.endpoints is None else position.endpoints
        # A resumed step keeps its plan, though some of those that began it have gone.
        self._members = [endpoint for endpoint in endpoints if endpoint in own or endpoint not in launched]

    def run(self) -> None:
        """Measure the rounds. Where steered ones cannot test all that the plan does, both run."""
        step, session, turn = self._step, self._session, self._key.turn
        transport = steered_transport(session, turn) if step.steering != "never" else None
        instead = step.steering == "instead" and transport and can_replace_the_plan(session, transport)
        resumed_unsteered = (
            self._key in self._position.finished and self._steered_key not in self._position.finished
        )
        if transport and instead and not resumed_unsteered and self._steer(transport, self._members):
            return
        rounds = self._busy(partial(step.plan, session.fabric, self._members, self._position.cycle))
        records = run_plan(
            rounds, session.fabric, self._launch, self._measure(self._launch), self._key, self._retests
        )
        # GPUs that share an endpoint share its cables too.
        if (
            not transport
            or instead
            or any(own.keys() == session.turns[turn].keys() for own in session.turns[:turn])
        ):
            return
        if step.steering == "after" and not self._busy(
            partial(leaves_doubt, session.fabric, self._launch, records)
        ):
            return
        finished = (end[record.gbytes_per_s > 0] for record in records for end in (record.src, record.dst))
        working = np.unique(np.concatenate([np.zeros(0, int), *finished])).tolist()
        is_own = transport == self._launch.transport
        with nullcontext() if is_own else session.over_companion(transport, turn):
            self._steer(transport, working)

    @property
    def _steered_key(self) -> Key:
        return self._key._replace(turn=self._key.turn + STEERED)

    def _steer(self, transport: str, members: Sequence[int]) -> bool:
        session, launch = self._session, replace(self._launch, transport=transport)
        prober = RankProber(session, self._key.turn, self._position.finished)
        seed = self._step.seed + self._position.cycle
        return prober.start() and run_steered(
            session.fabric,
            launch,
            members,
            seed,
            prober,
            self._measure(launch),
            self._steered_key,
            self._retests,
        )

    def _retests(self, fabric: Fabric, launch: Launch, records: Sequence[PairRound]) -> Sequence[Round]:
        return self._busy(partial(self._step.retests, fabric, launch, records))

    def _measure(self, launch: Launch) -> Measure:
        session, finished = self._session, self._position.finished
        aside = SetAside(session.fabric, launch)

        def measure(round_: Round, key: Key) -> PairRound:
            record = finished.get(key)
            if not isinstance(record, PairRound):
                record = session.measure(aside.adapt(round_), key, self._step.settings)
            newly = self._busy(partial(aside.learn, record))
            if newly and key not in finished:
                _announce(session, newly)
            return record

        return measure


class SetAside:
    """What one step has lost so far. It follows from the step's records, so a resumed step agrees."""

    def __init__(self, fabric: Fabric, launch: Launch) -> None:
        self._fabric, self._launch = fabric, launch
        self._records: list[PairRound] = []
        self._endpoints: set[int] = set()
        self._all = False
        self._has_finished = np.zeros(fabric.n_endpoints, bool)
        self._lost_with: dict[int, set[int]] = defaultdict(set)
        """Each endpoint's partners since its last finished transfer."""
        self._software_failures: Counter[int] = Counter()
        self._losses: Counter[frozenset[int]] = Counter()
        self._just_lost: set[frozenset[int]] = set()

    def adapt(self, round_: Round) -> Round:
        """Drop the pairs that could only wait out a deadline, and pair up the partners that they leave."""
        if round_.profile == LOCAL or not (self._all or self._endpoints or self._losses):
            return round_
        retest = round_.role == "retest"
        dropped = [
            ends for ends in round_.groups if self._is_hopeless(ends, retest, bool(round_.source_ports))
        ]
        gone = set(dropped)
        kept = [ends for ends in round_.groups if ends not in gone]
        # Retests and steered rounds are packed so that they share no link, which new pairs would undo.
        packed = retest or round_.source_ports
        return replace(round_, groups=(*kept, *(() if packed or self._all else self._pair_up(dropped))))

    def learn(self, record: PairRound) -> list[int]:
        """Take in a round; return the endpoints that are set aside from now on."""
        self._records.append(record)
        if record.profile == LOCAL:
            return []
        node_of, index = self._fabric.node_of, self._fabric.topology.index
        crossed, finished = node_of[record.src] != node_of[record.dst], record.gbytes_per_s > 0
        self._has_finished[record.src[crossed & finished]] = True
        self._has_finished[record.dst[crossed & finished]] = True
        if self._lost_with or self._software_failures:
            for endpoint in np.r_[record.src[crossed & finished], record.dst[crossed & finished]].tolist():
                self._lost_with.pop(endpoint, None)
                self._software_failures.pop(endpoint, None)
        lost = zip(
            record.src[crossed & ~finished].tolist(), record.dst[crossed & ~finished].tolist(), strict=True
        )
        self._just_lost = set(map(frozenset, lost))
        self._losses.update(self._just_lost)
        for a, b in self._just_lost:
            self._lost_with[a].add(b)
            self._lost_with[b].add(a)
        self._all |= any(notice.kind in (NO_TRAFFIC, PINNING) for notice in record.notices)
        named = [(notice.kind, index[notice.target]) for notice in record.notices if notice.target in index]
        self._software_failures.update({end for kind, end in named if kind in (SOFTWARE_KIND, FELL_BACK)})
        new = {end for kind, end in named if kind == "missing"}
        new |= {end for end, count in self._software_failures.items() if count >= _MOST_SOFTWARE_FAILURES}
        new = (new | self._confirmed_dead()) - self._endpoints
        self._endpoints |= new
        return sorted(new)

    def _is_hopeless(self, ends: Ends, retest: bool, steered: bool) -> bool:
        if self._fabric.node_of[ends[0]] == self._fabric.node_of[ends[1]]:
            return False
        if self._all or not self._endpoints.isdisjoint(ends):
            return True
        if steered:  # another route may work, and the plan limits the rounds over those that will not
            return False
        pair = frozenset(ends)
        if retest:
            return self._losses[pair] >= _MOST_LOSSES
        # Connecting takes both directions, so a lost pair's reverse round would only be lost again.
        if pair in self._just_lost or self._losses[pair] >= _MOST_PLANNED_LOSSES:
            return True
        return not (self._can_show_more(*ends) and self._can_show_more(*ends[::-1]))

    def _can_show_more(self, endpoint: int, partner: int) -> bool:
        """After several losses it takes a new partner, and one under the same leaf if there was none."""
        lost, leaf_of = list(self._lost_with.get(endpoint, ())), self._fabric.leaf_of
        if len(lost) < _FEWEST_PARTNERS:
            return True
        return partner not in lost and leaf_of[endpoint] in leaf_of[[*lost, partner]]

    def _pair_up(self, dropped: Sequence[Ends]) -> list[Ends]:
        """Join left-over senders to left-over receivers under the same leaves, so the load is as planned."""
        leaf_of, node_of = self._fabric.leaf_of, self._fabric.node_of
        receivers = defaultdict(list)
        for src, dst in dropped:
            if src in self._endpoints and dst not in self._endpoints:
                receivers[leaf_of[src], leaf_of[dst]].append(dst)
        pairs: list[Ends] = []
        for src, dst in dropped:
            if dst in self._endpoints and src not in self._endpoints:
                free = receivers[leaf_of[src], leaf_of[dst]]
                if (new := next((end for end in free if node_of[end] != node_of[src]), None)) is not None:
                    free.remove(new)
                    pairs.append((src, new))
        return pairs

    def _confirmed_dead(self) -> set[int]:
        """Return those that lost every transfer with several partners that work with others."""
        partners = {
            endpoint: [end for end in ends if self._has_finished[end] and end not in self._endpoints]
            for endpoint, ends in self._lost_with.items()
            if endpoint not in self._endpoints
        }
        suspects = {end for end, own in partners.items() if len(own) >= _FEWEST_PARTNERS}
        if not suspects or not len(self._records[-1].src):
            return set()
        named = {
            endpoint
            for finding in analyze_step(self._fabric, self._launch, self._records).findings
            if finding.confirmed
            and finding.ratio == 0
            and finding.kind in ("endpoint", "node", "switch", "rail")
            for endpoint in finding.endpoints
        }
        # One that worked earlier in the step may not be named yet. Losses across the spines alone could be
        # an uplink's.
        leaf_of = self._fabric.leaf_of
        return {
            end
            for end in suspects
            if end in named
            or (len(partners[end]) >= _MOST_PARTNERS and leaf_of[end] in leaf_of[partners[end]])
        }


def _announce(session: Session, endpoints: Sequence[int]) -> None:
    names = name_endpoints([session.fabric.topology.endpoints[endpoint] for endpoint in endpoints])
    message = f"{names}: set aside for the rest of the step, so as not to hold up every round"
    session.record(Notices(time.time(), (Notice("note", "set-aside", "", message),)))
    if not session.quiet:
        session.say(message)
