"""Simulated burn-ins, whose faults come and go as a test chooses."""

from dataclasses import replace

from topodiag.analysis.analyze import analyze
from topodiag.journal.records import End, Key, Notices, Run, StepEnd
from topodiag.runner.steps import run_plan
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.schedule.pairings import bisection_rounds
from topodiag.simulate.faults import parse_fault
from topodiag.simulate.shapes import Shape
from topodiag.simulate.simulator import TIGHT, Simulator
from topodiag.topology.fabric import Fabric

START = 1_800_000_000.0
CYCLE_S = 60.0
CALM = replace(TIGHT, outlier_chance=0)
PLANS = {
    "diagnose": diagnosis_rounds,
    "bisection": lambda fabric, endpoints, seed: bisection_rounds(fabric, endpoints, "auto", seed),
}
ONE_PAIRING = "one pairing"
"""A bisection that only repeats its slow pairs, and so cannot tell which end is slow."""
FABRIC = Fabric(Shape(nodes=16, rails=2, nodes_per_leaf=8, spines=2, links_per_spine=4).build())
LABELS, INDEX = FABRIC.topology.labels, FABRIC.topology.index
BAD = "gpu003/mlx5_1"
HALF = f"endpoint:{BAD}=50%"


def launch_of(fabric=FABRIC, endpoints=None, time=START, **changes):
    """Return the launch record of a real job."""
    launch = Simulator(fabric).launch(endpoints, "burnin", time)
    return replace(launch, **{"transport": "nccl", "simulated": False} | changes)


def step_records(launch, name, cycle=0, number=0, faults=(), world=CALM, fabric=FABRIC):
    """Return one step's rounds, with retests, and its end."""
    simulator = Simulator(fabric, [parse_fault(fault) for fault in faults], world)
    time = START + cycle * CYCLE_S + number
    plan = PLANS["bisection" if name == ONE_PAIRING else name](fabric, launch.endpoints, cycle)

    def measure(round_, key):
        return simulator.measure(round_, key, time)

    if name != ONE_PAIRING:
        return [*run_plan(plan, fabric, launch, measure, Key(cycle, number)), StepEnd(cycle, number, time)]
    first = measure(plan[0], Key(cycle, number))
    slow = first.src[first.gbytes_per_s < 0.8 * first.gbytes_per_s.max()]
    again = replace(plan[0], role="retest", groups=tuple(pair for pair in plan[0].groups if pair[0] in slow))
    repeats = [measure(again, Key(cycle, number, attempt=1, round=n)) for n in range(3)]
    return [first, *repeats, StepEnd(cycle, number, time)]


def burn_in(faults_in=lambda cycle: (), cycles=1, steps=("diagnose",), launch=None, fabric=FABRIC, **world):
    """Return the records of a whole run. `faults_in(cycle)` gives the faults of each cycle."""
    records = [launch or launch_of(fabric)]
    for cycle in range(cycles):
        for number, name in enumerate(steps):
            faults = faults_in(cycle)
            records += step_records(records[0], name, cycle, number, faults, replace(CALM, **world), fabric)
    return [*records, End(START + cycles * CYCLE_S)]


def one_step(*faults, step="diagnose", endpoints=None, **launch):
    """Return the records of a run of one command."""
    launch = launch_of(endpoints=endpoints, **{"command": step.replace(ONE_PAIRING, "bisection")} | launch)
    return burn_in(lambda _: faults, steps=(step,), launch=launch)


def result_of(records, fabric=FABRIC, folder=None):
    return analyze(Run(fabric.topology, lambda: records, folder))


def ids(result):
    return [finding.id for finding in result.findings]


def endpoints_of(*nodes):
    """Return the endpoints of nodes, which are numbered from 1 as in their names."""
    return [i for i in range(FABRIC.n_endpoints) if FABRIC.node_of[i] + 1 in nodes]


def with_notices(records, *notices):
    return [records[0], Notices(START, notices), *records[1:]]
