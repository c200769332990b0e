"""Modelled fabrics, and short ways to judge them."""

from dataclasses import replace

import numpy as np

from topodiag.analysis.analyzers.bandwidth import analyze_step as judge_step
from topodiag.journal.records import Key, Launch, PairRound, Status
from topodiag.runner.steps import run_plan
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.schedule.pairings import bisection_rounds
from topodiag.schedule.rounds import ONE_WAY
from topodiag.simulate.faults import parse_fault
from topodiag.simulate.shapes import Shape
from topodiag.simulate.simulator import TIGHT, Simulator
from topodiag.topology.fabric import Fabric

ROUTINGS = ("adaptive", "ecmp", "static")
RAILS = Shape(32, 4, nodes_per_leaf=16, spines=4, links_per_spine=4)
"""Leaves 0 to 7 with 16 endpoints and 16 uplinks each."""
RACKS = Shape(24, 4, "top-of-rack", nodes_per_leaf=4, spines=4, links_per_spine=2)
"""Six leaves, oversubscribed two to one."""
PODS = Shape(32, 4, nodes_per_leaf=8, spines=4, links_per_spine=2, leaves_per_pod=4, links_per_core=8)
STEADY = replace(TIGHT, outlier_chance=0)


def build(shape, routing="adaptive"):
    return replace(shape, routing=routing).build()


def simulate(topology, *faults, world=STEADY, seed=0, **options):
    return Simulator(Fabric(topology), [parse_fault(fault) for fault in faults], world, seed, **options)


def measure(simulator, pairing=None, retests=True, described=None, tamper=None, **launch_fields):
    """Run a diagnosis, or a bisection's pairing; `tamper` may change each round's samples."""
    fabric = Fabric(described) if described else simulator.fabric
    launch = replace(simulator.launch(), **launch_fields)
    everyone = launch.endpoints
    planned = bisection_rounds(fabric, everyone, pairing) if pairing else diagnosis_rounds(fabric, everyone)

    def one(round_, key):
        samples = simulator.measure(round_, key)
        return tamper(samples) if tamper else samples

    if retests:
        return fabric, launch, run_plan(planned, fabric, launch, one)
    rounds = [one(round_, Key(round=number)) for number, round_ in enumerate(planned)]
    return fabric, launch, [replace(round_, role="imported") for round_ in rounds]


def judge(simulator, **options):
    return judge_step(*measure(simulator, **options))


def named(judgement):
    """Return each finding's id and direction."""
    return {finding.id: finding.direction for finding in judgement.findings}


def scaled(round_, rows, factor):
    """Return a round in which some rows read another rate."""
    rates = np.where(rows, round_.gbytes_per_s * factor, round_.gbytes_per_s)
    return replace(round_, gbytes_per_s=rates, status=np.where(rates > 0, Status.OK, Status.TIMED_OUT))


def touching(round_, endpoint):
    return (round_.src == endpoint) | (round_.dst == endpoint)


def written_out(fabric, rounds, op=ONE_WAY, transport="csv", **launch_fields):
    """Judge rounds given as lists of (source, destination, GB/s)."""
    records = []
    for number, rows in enumerate(rounds):
        src, dst, rates = map(np.array, zip(*rows, strict=True))
        status = np.where(rates > 0, Status.OK, Status.TIMED_OUT)
        records.append(PairRound(Key(round=number), 0, op, "imported", src, dst, rates.astype(float), status))
    launch = Launch(0, "analyze", transport, tuple(range(fabric.n_endpoints)), **launch_fields)
    return judge_step(fabric, launch, records)
