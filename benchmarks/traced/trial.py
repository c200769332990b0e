"""One steered diagnosis of a modelled fabric with faulty cables, and how it compares with the truth."""

import time
from collections import Counter, defaultdict
from dataclasses import replace
from functools import lru_cache

import numpy as np

from topodiag.analysis.analyze import analyze
from topodiag.analysis.result import Result
from topodiag.arrays import split
from topodiag.journal.records import PairRound, Run
from topodiag.runner.steered_plan import simulate_steered
from topodiag.simulate.faults import Fault
from topodiag.simulate.probes import with_addresses
from topodiag.simulate.simulator import WORLDS, Simulator
from topodiag.simulate.tables import with_port_numbers
from topodiag.topology.fabric import Fabric, cable_name
from topodiag.topology.layout import wire_undescribed
from topodiag.topology.model import Topology
from topodiag.topology.traceroutes import SILENT, Traceroutes
from topodiag.transport.tracing import ANSWER_S, GAP_S, Pace, retries_for

SHARES = (0.85, 0.85, 0.8, 0.75, 0.5, 0.25, 0.0)
FILES = ("addresses", "cables", "hosts")
"""What the topology gives: everything; the wiring without addresses; only nodes, rails and their speed."""


def fabrics_of(topology: Topology, file: str) -> tuple[Fabric, Fabric]:
    """Return the fabric as it is, and as the analysis is told."""
    wired = replace(with_port_numbers(topology), routing="ecmp")
    real = Fabric(with_addresses(wired))
    if file == "hosts":
        speed = wired.cables[0].gbytes_per_s
        return real, Fabric(wire_undescribed(wired.name, wired.nodes, wired.endpoints, speed))
    return real, real if file == "addresses" else Fabric(wired)


def draw_faults(fabric: Fabric, count: int, rng: np.random.Generator) -> list[Fault]:
    """Return faults of different cables between switches, half of them in one direction."""
    cables = rng.choice(np.flatnonzero(fabric.between_switches), count, replace=False).tolist()
    ways = rng.choice(["both", "both", "tx", "rx"], count).tolist()
    shares = rng.choice(SHARES, count).tolist()
    return [Fault("cable", cable_name(fabric, c), s, w) for c, s, w in zip(cables, shares, ways, strict=True)]


class TimedSimulator(Simulator):
    """It also works out how long the ranks would have probed, at their own pace."""

    def __init__(self, *args, **options) -> None:
        super().__init__(*args, **options)
        self.probing_s, self._paces = 0.0, defaultdict(Pace)

    def trace(self, routes: Traceroutes) -> Traceroutes:
        found = super().trace(routes)
        n_silent = np.maximum(found.length - 1, 0) - (found.answers != SILENT).sum(axis=1)
        again, n_routes = np.flatnonzero(n_silent), np.bincount(found.src)
        again = [again[own[: retries_for(n_routes[src])]] for src, own in split(found.src[again])]
        rows = np.concatenate([np.flatnonzero(found.length > 1), *again])
        clock = defaultdict(lambda: self.probing_s + GAP_S)
        for src, silent in zip(found.src[rows].tolist(), n_silent[rows].tolist(), strict=True):
            clock[src] = self._paces[src].take(clock[src]) + silent * ANSWER_S
        self.probing_s = max(clock.values())
        return found

    def measure(self, round_, key, time=0):
        self._paces.clear()  # the switches' allowances fill up again during the rounds
        return super().measure(round_, key, time)


@lru_cache(maxsize=1)
def _aliases(real: Fabric) -> dict[str, set[str]]:
    own = defaultdict(set)
    for cable in real.topology.cables:
        own[cable.a].add(cable.a_address)
        own[cable.b].add(cable.b_address)
    for switch in real.topology.switches:
        own[switch.name] |= {switch.name, *switch.addresses}
    return own


def names_of(real: Fabric, fault: Fault) -> set[str]:
    """Return the ids by which a finding may name a faulty cable or switch: by names, or by addresses."""
    own = _aliases(real)
    if fault.kind != "cable":
        return {f"{fault.kind}:{name}" for name in own[fault.target] | {fault.target}}
    lower, _, upper = fault.target.partition(" ")
    lower, upper = lower.partition(":")[0], upper.partition(":")[0]
    ends = [(a, b) for a in own[lower] for b in own[upper]]
    return {f"cable:{fault.target}", *(f"cable:{a} {b}" for pair in ends for a, b in (pair, pair[::-1]))}


def accusations(result: Result) -> list:
    """Return the findings, but for a pair that was slow once, which is an outlier."""
    return [f for f in result.findings if (f.kind, f.severity) != ("path", "warn")]


def run_trial(
    real: Fabric, given: Fabric, faults: list[Fault], seed: int, world="tight", **how
) -> tuple[Run, Result, Counter]:
    """Return a run, its result and its counts. `how` goes to the simulator."""
    simulator = TimedSimulator(real, faults, WORLDS[world], seed, **how)
    began = time.process_time()
    run = simulate_steered(simulator, given, seed)
    result = analyze(run)
    accused, truths = accusations(result), [names_of(real, fault) for fault in faults]
    right = [next((f for f in accused if f.id in names), None) for names in truths]
    wrong = [f for f in accused if f not in right]
    rounds = [r for r in run.records() if isinstance(r, PairRound) and r.role in ("leaf", "spine", "retest")]
    counts = Counter(
        faults=len(faults),
        named=sum(map(bool, right)),
        confirmed=sum(f.confirmed for f in right if f),
        false=len(wrong),
        false_confirmed=sum(f.confirmed for f in wrong),
        also_hashed=int(any(r.source_ports is None and r.role == "spine" for r in rounds)),
        rounds=sum(r.role != "retest" for r in rounds),
        retests=sum(r.role == "retest" for r in rounds),
        probing_s=simulator.probing_s,
        cpu_s=time.process_time() - began,
    )
    return run, result, counts
