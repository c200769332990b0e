"""The step behind `bisection`, `diagnose` and `latency`: a plan of pairs, then its retests."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from topodiag.analysis.retests import plan_retests
from topodiag.errors import InputError
from topodiag.journal.notice import Notice
from topodiag.journal.records import Key, Launch, Notices, PairRound
from topodiag.probe.notices import name_endpoints
from topodiag.runner.coordinator.session import Position, Session
from topodiag.runner.coordinator.set_aside import SetAside
from topodiag.runner.coordinator.startup import Started
from topodiag.runner.coordinator.turns import split_by_plane
from topodiag.runner.settings import Settings
from topodiag.runner.steps import PlanRetests, run_plan
from topodiag.schedule.rounds import Round
from topodiag.topology.fabric import Fabric


@dataclass(frozen=True)
class PairStep:
    """`plan(fabric, endpoints, cycle)` gives the rounds; partners change with the cycle."""

    plan: Callable[[Fabric, Sequence[int], int], Sequence[Round]]
    settings: Settings
    retests: PlanRetests = plan_retests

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
        busy = session.coordinator.while_busy
        endpoints = session.launch.endpoints if position.endpoints is None else position.endpoints
        launched = set(session.launch.endpoints)

        def measure(aside: SetAside, round_: Round, key: Key) -> PairRound:
            record = position.finished.get(key)
            if not isinstance(record, PairRound):
                record = session.measure(aside.adapt(round_), key, self.settings)
            if (newly := busy(partial(aside.learn, record))) and key not in position.finished:
                _announce(session, newly)
            return record

        def retests(fabric: Fabric, launch: Launch, records: Sequence[PairRound]) -> Sequence[Round]:
            return busy(partial(self.retests, fabric, launch, records))

        for turn, own in enumerate(session.turns):
            # A resumed step keeps its plan, though some of those that began it have gone.
            members = [endpoint for endpoint in endpoints if endpoint in own or endpoint not in launched]
            launch = session.launch_of(turn)
            run_plan(
                busy(partial(self.plan, session.fabric, members, position.cycle)),
                session.fabric,
                launch,
                partial(measure, SetAside(session.fabric, launch)),
                Key(position.cycle, position.step, turn),
                retests,
            )


def _announce(session: Session, endpoints: Sequence[int]) -> None:
    names = name_endpoints([session.fabric.topology.endpoints[endpoint] for endpoint in endpoints])
    message = f"{names}: set aside for the rest of the step, so as not to hold up every round"
    session.record(Notices(time.time(), (Notice("note", "set-aside", "", message),)))
    if not session.quiet:
        session.say(message)
