"""The four kinds of run of an acceptance, made from the flow model and called measured."""

from dataclasses import replace
from functools import cache

from tests.analysis.runs import CYCLE_S, FABRIC, START, burn_in, launch_of, one_step
from topodiag.analysis.analyze import analyze
from topodiag.analysis.audit.run import audit
from topodiag.journal.records import CollectiveRound, CollectiveRow, End, Key, Run, StepEnd

POD = FABRIC.topology


def run_of(records, topology=POD):
    return Run(topology, lambda: records)


def audited(topology=POD, plan=None):
    run = audit(topology, plan and replace(plan))  # a plan of its own, and not the same file
    launch, *rest = run.records()
    return run_of([replace(launch, time=START), *rest], topology)


def collective_run(busbw=45.0, groups=None, endpoints=None, topology=POD, size_bytes=2**28):
    """Return an all_reduce on `groups`, by name; by default on the world."""
    launch = launch_of(endpoints=endpoints, command="collectives")
    rows = tuple(
        CollectiveRow("all_reduce", name, ends, ends, size_bytes, 1e4, speed, speed, 0, judged=True)
        for name, (ends, speed) in (groups or {"world": (launch.endpoints, busbw)}).items()
    )
    return run_of([launch, CollectiveRound(Key(), START, rows), StepEnd(0, 0, START), End(START)], topology)


@cache
def diagnosis(*faults, nodes=None):
    endpoints = nodes and [i for i in range(FABRIC.n_endpoints) if FABRIC.node_of[i] + 1 in nodes]
    return analyze(run_of(one_step(*faults, endpoints=endpoints)))


@cache
def burned_in(*faults):
    """Return a burn-in of two cycles, which is taken to have loaded each endpoint for an hour."""
    result = analyze(run_of(burn_in(lambda _: faults, cycles=2)))
    return replace(result, load_seconds=result.load_seconds * 3600 / CYCLE_S)


@cache
def sound_runs():
    """Return a passing run of each stage, by name."""
    results = analyze(audited()), diagnosis(), analyze(collective_run()), burned_in()
    return dict(zip(("audit", "diagnose", "collectives", "burn"), results, strict=True))


def dated(result, time):
    """Move a run, with its cycles and its findings, to begin at another time."""
    shift = time - result.launch.time
    return replace(
        result,
        launch=replace(result.launch, time=time),
        timeline=tuple(replace(point, time=point.time + shift) for point in result.timeline),
        findings=tuple(replace(f, times=tuple(t + shift for t in f.times)) for f in result.findings),
    )


def in_order(**results):
    """Date the results an hour apart."""
    return {name: dated(result, START + 3600 * hour) for hour, (name, result) in enumerate(results.items())}


def with_topology(result, **changes):
    return replace(result, topology=replace(result.topology, **changes))
