"""Trace, measure the rounds that the traces allow, and trace again: on a job's ranks, or on the simulator."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

import numpy as np

from topodiag.analysis.diagnosis.diagnose import diagnose
from topodiag.analysis.diagnosis.flows import gather
from topodiag.analysis.retests.batch import plan_retests
from topodiag.journal.records import (
    STEERED,
    End,
    Key,
    Launch,
    Notice,
    Notices,
    PairRound,
    Record,
    Run,
    StepEnd,
)
from topodiag.runner.steps import Measure, PlanRetests, run_plan
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.schedule.rounds import ONE_WAY, Round
from topodiag.schedule.steered import has_enough_routes, probe_waves, steered_rounds
from topodiag.simulate.simulator import Simulator
from topodiag.topology.fabric import Fabric
from topodiag.topology.traced import TracedFabric, traced_fabric, why_untraceable
from topodiag.topology.traceroutes import Traceroutes
from topodiag.transport.tracing import BURST

T = TypeVar("T")


class Prober(Protocol):
    """What sends probes, and keeps what they show."""

    def trace(self, routes: Traceroutes) -> Traceroutes:
        """Return the routes with the switches' answers."""

    def record(self, key: Key, find: Callable[[], Traceroutes | None]) -> PairRound | None:
        """Keep the traces that `find` gives as a round, unless an interrupted job has left that round."""

    def note(self, why: str) -> None:
        """Keep the reason why flows cannot be steered."""

    def while_busy(self, work: Callable[[], T]) -> T:
        """Do work of unknown length."""


def run_steered(
    fabric: Fabric,
    launch: Launch,
    members: Sequence[int],
    seed: int,
    prober: Prober,
    measure: Measure,
    key: Key,
    retests: PlanRetests = plan_retests,
) -> bool:
    """Trace, measure rounds that are steered by the traces, and trace again.

    Tell whether that has tested all that unsteered rounds could.
    """
    first = prober.record(key, partial(_find_routes, fabric, launch, members, seed, prober))
    if not (first and first.traces):
        return False
    traced = prober.while_busy(partial(traced_fabric, fabric, (first.traces,)))
    rounds = prober.while_busy(partial(steered_rounds, traced, members, seed))
    records = run_plan(rounds, fabric, launch, measure, key, retests, [first])
    used = prober.while_busy(partial(routes_to_trace_again, traced, records))
    last = prober.record(
        key._replace(attempt=records[-1].key.attempt + 1),
        lambda: used and replace(prober.trace(used), again=True),
    )
    steps = [gather(fabric.topology, [*records, *filter(None, [last])])]
    fit = prober.while_busy(lambda: diagnose(fabric, launch, steps).tables)
    return bool(fit and not fit.misfit and prober.while_busy(lambda: traced.complete))


def _find_routes(
    fabric: Fabric, launch: Launch, members: Sequence[int], seed: int, prober: Prober
) -> Traceroutes | None:
    """Trace until every cable has enough routes. Return nothing if there is no steering by them."""
    waves, found = probe_waves(fabric, members, seed), list[Traceroutes]()
    while wave := prober.while_busy(partial(next, waves, None)):
        found.append(replace(prober.trace(wave), transport=launch.transport))
        traces = prober.while_busy(partial(Traceroutes.joined, found))
        if fabric.assumed.any() and (traces.length == 1).all():  # no router lies between any two
            return None
        if why := prober.while_busy(partial(why_untraceable, traces)):
            prober.note(why)
            return None
        if len(found) > 1 and prober.while_busy(partial(has_enough_routes, fabric, traces)):
            break
    if found and (why := prober.while_busy(lambda: traced_fabric(fabric, (traces,)).flaw)):
        prober.note(why)
        return None
    return traces if found else None


def routes_to_trace_again(fabric: TracedFabric, rounds: Sequence[PairRound]) -> Traceroutes:
    """Return the routes of each sender's slowest flows, and the ways back of those that were lost."""
    flows, traces = gather(fabric.topology, rounds), fabric.traces
    rows = fabric.rows_of(flows.src, flows.dst, flows.source_port)
    across = (rows >= 0) & fabric.followed[rows]
    rows, rate = rows[across], flows.rate[across]
    lost = rows[rate == 0]
    rows = np.r_[
        fabric.rows_of(traces.dst[lost], traces.src[lost], traces.peer_port[lost]), rows[np.argsort(rate)]
    ]
    rows = rows[np.sort(np.unique(rows, return_index=True)[1])]
    rows = rows[np.argsort(traces.src[rows], kind="stable")]
    sender = traces.src[rows]
    return traces.to_repeat(rows[np.arange(len(rows)) - np.searchsorted(sender, sender) < BURST])


class _SimulatedProber:
    """A `Prober` on the simulator, which adds its records to a list."""

    def __init__(self, simulator: Simulator, records: list[Record], time: float) -> None:
        self.trace, self._records, self._time = simulator.trace, records, time

    def record(self, key: Key, find: Callable[[], Traceroutes | None]) -> PairRound | None:
        """Add the traces that `find` gives as a round."""
        if not (traces := find()):
            return None
        self._records.append(round_ := trace_round(key, self._time, traces))
        return round_

    def note(self, why: str) -> None:
        """Add the reason why flows cannot be steered."""
        self._records.append(Notices(self._time, (not_steered(why),)))

    def while_busy(self, work: Callable[[], T]) -> T:
        """Do the work."""
        return work()


def trace_round(key: Key, time: float, traces: Traceroutes) -> PairRound:
    """Return the record that holds some traces."""
    none = np.zeros(0, np.int32)
    return PairRound(key, time, ONE_WAY, "trace", none, none, np.zeros(0), none, traces=traces)


def not_steered(why: str) -> Notice:
    """Return the note on traces that are of no use."""
    message = f"The paths were left to the hash, which tests no single cable between switches: {why}"
    return Notice("note", "not-steered", "", message)


def simulate_steered(simulator: Simulator, fabric: Fabric, seed: int = 0, time: float = 0) -> Run:
    """Return the records of `diagnose` over a transport that can be steered."""
    launch = simulator.launch(time=time)
    records: list[Record] = [launch]

    def measure(round_: Round, key: Key) -> PairRound:
        records.append(record := simulator.measure(round_, key, time))
        return record

    prober = _SimulatedProber(simulator, records, time)
    if not run_steered(fabric, launch, launch.endpoints, seed, prober, measure, Key(turn=STEERED)):
        run_plan(diagnosis_rounds(fabric, launch.endpoints, seed), fabric, launch, measure)
    return Run(fabric.topology, lambda: (*records, StepEnd(0, 0, time), End(time)))
