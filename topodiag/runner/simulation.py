"""Run a plan and its retests on a modelled fabric."""

from collections.abc import Sequence

from topodiag.journal.records import End, Key, PairRound, Record, Run, StepEnd
from topodiag.runner.steps import run_plan
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.schedule.rounds import Round
from topodiag.simulate.simulator import Simulator
from topodiag.topology.fabric import Fabric


def simulate_diagnosis(
    simulator: Simulator,
    endpoints: Sequence[int] | None = None,
    seed: int = 0,
    time: float = 0,
    described: Fabric | None = None,
) -> Run:
    """Return the records that `diagnose` would leave. They hold samples, and nothing of the faults.

    `described` is all that the plan and the analysis know of the fabric, where that is less than the truth.
    """
    fabric, launch = described or simulator.fabric, simulator.launch(endpoints, time=time)

    def measure(round_: Round, key: Key) -> PairRound:
        return simulator.measure(round_, key, time)

    rounds = run_plan(diagnosis_rounds(fabric, launch.endpoints, seed), fabric, launch, measure)
    records: list[Record] = [launch, *rounds, StepEnd(0, 0, time), End(time)]
    return Run(fabric.topology, lambda: records)
