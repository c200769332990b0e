"""Run a plan and its retests on a modelled fabric."""

from collections.abc import Sequence
from functools import partial

from topodiag.journal.records import End, Launch, Record, Run, StepEnd
from topodiag.runner.steps import run_plan
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.schedule.rounds import Round
from topodiag.simulate.simulator import Simulator
from topodiag.topology.fabric import Fabric


def simulate_plan(simulator: Simulator, fabric: Fabric, launch: Launch, rounds: Sequence[Round]) -> Run:
    """Return the records that a job would leave. They hold samples, and nothing of the faults.

    `fabric` is all that the retests and the analysis know, which may be less than the simulator does.
    """
    measured = run_plan(rounds, fabric, launch, partial(simulator.measure, time=launch.time))
    records: list[Record] = [launch, *measured, StepEnd(0, 0, launch.time), End(launch.time)]
    return Run(fabric.topology, lambda: records)


def simulate_diagnosis(
    simulator: Simulator, endpoints: Sequence[int] | None = None, seed: int = 0, time: float = 0
) -> Run:
    """Return the records of `diagnose` on a fabric that is wired as described."""
    fabric, launch = simulator.fabric, simulator.launch(endpoints, time=time)
    return simulate_plan(simulator, fabric, launch, diagnosis_rounds(fabric, launch.endpoints, seed))
