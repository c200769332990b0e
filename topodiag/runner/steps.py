"""Run a plan and then its retests, on whatever makes the samples: a job's ranks, or the simulator."""

from collections.abc import Callable, Sequence
from functools import partial

from topodiag.analysis.retests.batch import plan_retests
from topodiag.journal.records import End, Key, Launch, PairRound, Record, Run, StepEnd
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.schedule.pairings import bisection_rounds
from topodiag.schedule.rounds import Round
from topodiag.simulate.simulator import Simulator
from topodiag.topology.fabric import Fabric

Measure = Callable[[Round, Key], PairRound]
PlanRetests = Callable[[Fabric, Launch, Sequence[PairRound]], Sequence[Round]]


def run_plan(
    rounds: Sequence[Round],
    fabric: Fabric,
    launch: Launch,
    measure: Measure,
    place: Key | None = None,
    retests: PlanRetests = plan_retests,
    before: Sequence[PairRound] = (),
) -> list[PairRound]:
    """Measure the rounds, then batches of retests until none is called for; return them after `before`.

    Keys take their cycle, step and turn from `place`. They are the same whenever the samples are,
    so a `measure` that answers from a journal continues an interrupted step.
    """
    key = place or Key()
    records = list(before)
    while rounds:
        numbered = enumerate(rounds, 0 if key.attempt else len(before))
        records += [measure(round_, key._replace(round=number)) for number, round_ in numbered]
        rounds = retests(fabric, launch, records)
        key = key._replace(attempt=key.attempt + 1)
    return records


def simulate_plan(simulator: Simulator, fabric: Fabric, launch: Launch, *steps: Sequence[Round]) -> Run:
    """Return the records that a job would leave. They hold samples, and nothing of the faults.

    `fabric` is all that the retests and the analysis know, which may be less than the simulator does.
    """
    records: list[Record] = [launch]
    for number, rounds in enumerate(steps):
        measure = partial(simulator.measure, time=launch.time)
        records += (
            *run_plan(rounds, fabric, launch, measure, Key(0, number)),
            StepEnd(0, number, launch.time),
        )
    return Run(fabric.topology, lambda: (*records, End(launch.time)))


def simulate_diagnosis(
    simulator: Simulator, endpoints: Sequence[int] | None = None, seed: int = 0, time: float = 0
) -> Run:
    """Return the records of `diagnose` and of any contract's bisection, on a fabric wired as described."""
    fabric, launch = simulator.fabric, simulator.launch(endpoints, time=time)
    steps = [diagnosis_rounds(fabric, launch.endpoints, seed)]
    if fabric.topology.contract.min_bisection:
        steps.append(bisection_rounds(fabric, launch.endpoints))
    return simulate_plan(simulator, fabric, launch, *steps)
