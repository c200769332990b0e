"""Runs and results for the report tests, from the flow model and the real analysis."""

from dataclasses import replace

from topodiag.analysis.analyze import analyze
from topodiag.analysis.audit.run import audit
from topodiag.analysis.result import CurvePoint, TimePoint
from topodiag.journal.records import CollectiveRow, End, Run, StepEnd
from topodiag.runner.steps import run_plan, simulate_diagnosis
from topodiag.schedule.pairings import bisection_rounds
from topodiag.simulate.faults import Fault, choose_targets, parse_fault
from topodiag.simulate.shapes import shape_for
from topodiag.simulate.simulator import EXACT, Simulator
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Cable, Endpoint, Node, Switch, Topology

NODES = tuple(f"gpu{number:03}" for number in range(1, 9))
SLOW = "gpu007/mlx5_1"
HOSTILE = (
    "=1+1",
    "<img src=x onerror=alert(1)>",
    "<!--<script>{{7*7}}",
    "a\"b'c\\d&amp;",
    "[link](x)|*b*`c`",
    "red\x1b[31m\nFAIL\ufffe",
    "@nöde_",
    "-2+3",
)


def pod(nodes=NODES, gbytes_per_s=50.0):
    """Two rails, a leaf for each, and two spines; four nodes to a rack."""
    endpoints = tuple(Endpoint(node, f"mlx5_{rail}") for node in nodes for rail in range(2))
    hosts = [
        Cable(endpoint.label, f"leaf{i % 2}", gbytes_per_s, "1", str(i // 2 + 1))
        for i, endpoint in enumerate(endpoints)
    ]
    uplinks = [Cable(f"leaf{i % 2}", f"spine{i // 2 % 2}", gbytes_per_s) for i in range(len(endpoints))]
    return Topology(
        "pod-a",
        tuple(Node(node, f"r{i // 4 + 1}") for i, node in enumerate(nodes)),
        endpoints,
        tuple(Switch(name, "net") for name in ("leaf0", "leaf1", "spine0", "spine1")),
        (*hosts, *uplinks),
        "adaptive",
    )


def run_of(topology, slow=None, endpoints=None):
    """Diagnose a model in which `slow` endpoints keep a share of their bandwidth, and call it measured."""
    run = simulate_diagnosis(_simulator(Fabric(topology), slow), endpoints, time=1.8e9)
    launch, *rest = run.records()
    records = [replace(launch, simulated=False, transport="nccl"), *rest]
    return replace(run, records=lambda: records)


def bisection_of(topology, slow=None):
    """Run a bisection and its retests on the model."""
    fabric = Fabric(topology)
    simulator = _simulator(fabric, slow)
    launch = replace(simulator.launch(), command="bisection")
    rounds = run_plan(bisection_rounds(fabric, launch.endpoints), fabric, launch, simulator.measure)
    return Run(topology, lambda: [launch, *rounds, StepEnd(0, 0, 0), End(0)])


def _simulator(fabric, slow):
    return Simulator(fabric, [Fault("endpoint", *fault) for fault in (slow or {}).items()], world=EXACT)


def result_of(topology, slow=None, endpoints=None):
    return analyze(run_of(topology, slow, endpoints))


def simulated(gpus, *faults, **shape):
    """Diagnose a fat tree with faults written as for `simulate --fault`."""
    fabric = Fabric(shape_for(gpus, **shape).build())
    chosen = choose_targets(fabric, [*map(parse_fault, faults)], seed=0)
    return analyze(simulate_diagnosis(Simulator(fabric, chosen, world=EXACT), time=1.8e9))


def quantum_2(leaves=8, spines=4):
    """Four rails of QM9700 leaves, each with two uplinks to every spine, from port 33 on."""
    nodes = [f"dgx{number:02}" for number in range(leaves)]
    endpoints = [Endpoint(node, f"rail{k}", (f"mlx5_{2 * k}",)) for node in nodes for k in range(4)]
    cables = [
        Cable(e.label, f"leaf{i // 16 * 4 + i % 4}", 50.0, None, str(i // 4 % 4 + 1), 4)
        for i, e in enumerate(endpoints)
    ]
    cables += [
        Cable(f"leaf{leaf}", f"spine{k // 2}", 50.0, str(33 + k), str(2 * leaf + k % 2 + 1), 4)
        for leaf in range(leaves)
        for k in range(2 * spines)
    ]
    switches = [
        Switch(name, guid=f"0x{i + 1:016x}", description=f"MF0;{name}:MQM9700/U1")
        for i, name in enumerate(dict.fromkeys(cable.b for cable in cables))
    ]
    return Topology("hall-2", tuple(map(Node, nodes)), tuple(endpoints), tuple(switches), tuple(cables))


def unplugged(topology, *ports):
    """Remove the cables at some `switch:port`."""
    return replace(topology, cables=tuple(c for c in topology.cables if f"{c.a}:{c.a_port}" not in ports))


def swapped(topology, one, other):
    """Exchange the far ends of the cables at two endpoints or `switch:port`."""
    at = {c.a if "/" in c.a else f"{c.a}:{c.a_port}": c for c in topology.cables}
    partner = {at[one]: at[other], at[other]: at[one]}
    cables = (
        replace(c, b=partner[c].b, b_port=partner[c].b_port) if c in partner else c for c in topology.cables
    )
    return replace(topology, cables=tuple(cables))


def audit_of(topology, plan=None):
    return analyze(audit(topology, plan))


def collective(group="node:gpu001", busbw=100.0, **fields):
    row = CollectiveRow("all_reduce", group, (0, 1), (0, 1), 2**20, 10.5, busbw, busbw, 0, redop="sum")
    return replace(row, **fields)


def with_everything(result):
    """Add what only sweeps, burn-ins and collectives have."""
    graphs = {"capture_us": 812.0, "plain_us": [20.0, 22.0], "graph_us": [10.0, 11.0], "speedup": 2.0}
    ids = tuple(finding.id for finding in result.findings)
    return replace(
        result,
        curves=tuple(CurvePoint("leaf", 4**k, k * 2.0, k * 3.5, k * 3.7) for k in range(5, 14)),
        timeline=tuple(
            TimePoint(1.8e9 + 600 * k, k, 0.5 if k % 5 == 2 else 0.95, 0.98, ids if k % 5 == 2 else (), 61.0)
            for k in range(40)
        ),
        collectives=(
            collective(f"node:{result.topology.nodes[0].name}", variant="ring", graphs=graphs),
            collective(f"node:{result.topology.nodes[0].name}", 80.0, variant="tree"),
        ),
    )
