"""One diagnosis of a routed fabric with faulty cables, and how its findings compare with the truth."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.cables.routings import Routing
from topodiag.analysis.analyze import analyze
from topodiag.runner.steps import simulate_plan
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.simulate.faults import Fault
from topodiag.simulate.simulator import WORLDS, Simulator
from topodiag.topology.fabric import Fabric, cable_name, reversed_names
from topodiag.topology.routes import survey_of

SHARES = (0.9, 0.9, 0.85, 0.75, 0.5, 0.25, 0.0)
SCENARIOS = ("right tables", "healthy", "bad spine", "another engine's", "stale", "adaptive", "relabelled")
"""The last is another engine's tables that put the same routes together on other cables. No flow can tell,
so they count as read once. All others count as read twice, as if a second reading had been as wrong."""


def draw_faults(fabric: Fabric, rng: np.random.Generator) -> list[Fault]:
    """Return one to five faults of routed cables, half of them in one direction."""
    routed = survey_of(fabric).routed.reshape(2, -1)
    faults = []
    for cable in rng.choice(np.flatnonzero(routed.any(axis=0)), rng.integers(1, 6), replace=False):
        ways = routed[:: -1 if reversed_names(fabric, np.array([cable]))[0] else 1, cable]
        one_way = str(rng.choice(np.array(["tx", "rx"])[ways]))
        direction = "both" if ways.all() and rng.random() < 0.5 else one_way
        faults.append(Fault("cable", cable_name(fabric, cable), float(rng.choice(SHARES)), direction))
    return faults


def tables_and_truths(scenario: str, routings: list[Routing]) -> Iterator[tuple[Routing, Fabric]]:
    """Yield each routing whose tables the analysis may get, with the fabric as its switches really route."""
    for own in routings:
        if scenario not in ("another engine's", "relabelled"):
            yield own, own.rerouted if scenario == "stale" else own.fabric
            continue
        for other in (other for other in routings if other.shape == own.shape):
            same = np.array_equal(own.fabric.topology.tables.ports, other.fabric.topology.tables.ports)
            if not same and (own.sharing == other.sharing) == (scenario == "relabelled"):
                yield own, other.fabric


def run_trial(scenario: str, routing: Routing, real: Fabric, world: str, seed: int) -> Counter:
    """Return the counts of one run."""
    rng, given = np.random.default_rng(seed), routing.fabric
    if scenario == "relabelled":
        given = Fabric(replace(given.topology, tables=replace(given.topology.tables, read_again=False)))
    faults = [] if scenario == "healthy" else draw_faults(real, rng)
    if scenario == "bad spine":
        spines = [switch.name for switch in given.topology.switches if switch.name.startswith("spine")]
        faults = [Fault("switch", str(rng.choice(spines)), float(rng.choice([0.85, 0.75, 0.5, 0.25])))]
    pulled = {routing.pulled} if scenario == "stale" else set()
    adaptive = "adaptive" if scenario == "adaptive" else None
    simulator = Simulator(real, faults, WORLDS[world], seed, adaptive)
    launch = simulator.launch()
    run = simulate_plan(simulator, given, launch, diagnosis_rounds(given, launch.endpoints, seed))
    result = analyze(replace(run, topology=given.topology))

    truth = {f"{fault.kind}:{fault.target}": fault for fault in faults}
    # A path that warns is an outlier, and uneven routes are real.
    accused = [f for f in result.findings if f.kind != "routing" and (f.kind, f.severity) != ("path", "warn")]
    right = [f for f in accused if f.id in truth]
    wrong = [f for f in accused if f.id not in truth and f.target not in pulled]
    counts = Counter(
        runs=1,
        faults=len(truth),
        named=len(right),
        confirmed=sum(f.confirmed for f in right),
        direction=sum((f.direction or "both") == truth[f.id].direction for f in right),
        false=len(wrong),
        false_cables=sum(f.kind == "cable" for f in wrong),
        false_confirmed=sum(f.confirmed for f in wrong),
        set_aside=any("tables were set aside" in note for note in result.notes),
        retests=sum(getattr(record, "role", "") == "retest" for record in run.records()),
    )
    flawed = (wrong or len(right) < len(truth)) if scenario in SCENARIOS[:3] else counts["false_confirmed"]
    if flawed:
        missed = [str(fault) for name, fault in truth.items() if name not in {f.id for f in right}]
        said = [(f.id, f.severity, f.confirmed) for f in wrong[:4]] + ["set aside"] * counts["set_aside"]
        print(scenario, routing.shape, routing.engine, world, seed, f"missed {missed}, false {said}")
    return counts
