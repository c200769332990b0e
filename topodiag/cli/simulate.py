"""`topodiag simulate`: diagnose a modelled fabric with chosen faults."""

import argparse
import sys
import time
from dataclasses import replace
from typing import get_args

from topodiag.analysis.analyze import analyze
from topodiag.cli.flags import (
    add_baseline,
    add_json,
    add_out,
    add_routes,
    add_topology,
    add_waivers,
    parsed_by,
    whole_number,
)
from topodiag.cli.inputs import given_baseline, held_to, routed
from topodiag.cli.verdict import conclude
from topodiag.errors import InputError
from topodiag.importers.topology import load_topology
from topodiag.journal.writer import check_unused, save_run
from topodiag.messages import printable
from topodiag.runner.steered_plan import simulate_steered
from topodiag.runner.steps import simulate_diagnosis
from topodiag.simulate.faults import KINDS, choose_targets, health_with, parse_fault
from topodiag.simulate.network import ROUTINGS, TABLES
from topodiag.simulate.probes import with_addresses
from topodiag.simulate.shapes import shape_for
from topodiag.simulate.simulator import WORLDS, Simulator
from topodiag.simulate.tables import dump_fts, make_tables, with_port_numbers
from topodiag.topology.fabric import Fabric
from topodiag.topology.layout import Arrangement
from topodiag.topology.model import Routing, Topology

DEFAULT_GPUS = 1024
MAX_GPUS = 262_144
MAX_QUEUE_PAIRS = 64
TABLES_DUMP = "dump_fts.txt"
_DESCRIBED_AS: dict[str, Routing] = {TABLES: "static", "ecmp-pair": "ecmp"}
SHAPE_FLAGS = ("gpus", "rails", "layout", "oversubscription")


def configure_simulate(parser: argparse.ArgumentParser) -> None:
    """Add the flags."""
    parser.epilog = "example: topodiag simulate --fault nic:gpu007/mlx5_3=50%,tx --fault uplinks=0.7"
    parser.add_argument(
        "--fault",
        type=parsed_by(parse_fault),
        action="append",
        default=[],
        metavar="KIND[:TARGET][=SHARE[@OFTEN]][,tx|rx]",
        help=f"a fault to put in; may be repeated. KIND: {', '.join(KINDS)}. TARGET: the part's name "
        "(default: one at random). SHARE: the bandwidth it has left, or dead, or down (default: 0.5). "
        "OFTEN: the share of the rounds in which it is there",
    )
    parser.add_argument(
        "--routing",
        choices=(*ROUTINGS, TABLES),
        help="ecmp hashes each queue pair, ecmp-pair each pair; tables is static, and the analysis gets "
        "the forwarding tables (default: tables with --routes; else the topology's; else tables for a "
        "fault of a cable, or adaptive)",
    )
    parser.add_argument(
        "--queue-pairs",
        type=whole_number(1, MAX_QUEUE_PAIRS),
        metavar="N",
        help="for each flow; ecmp hashes each on its own (default: as our nccl rounds use, 8 at 400G)",
    )
    parser.add_argument(
        "--trace",
        action="store_true",
        help="trace and steer the flows, as rdma and tcp do; the routing is then ecmp by default",
    )
    parser.add_argument(
        "--world", choices=WORLDS, default="tight", help="how much healthy pairs differ (default: tight)"
    )
    parser.add_argument(
        "--seed", type=whole_number(0, 2**63), default=0, help="chooses all that is random (default: 0)"
    )
    add_topology(parser)
    add_routes(parser)
    add_json(parser)
    add_waivers(parser)
    add_baseline(parser)
    add_out(parser, "write a run folder, for `topodiag report`")
    shape = parser.add_argument_group("without --topology, a fat tree of 400G cables")
    shape.add_argument("--gpus", type=whole_number(2, MAX_GPUS), metavar="N", help=f"default: {DEFAULT_GPUS}")
    shape.add_argument("--rails", type=whole_number(1, 32), metavar="N", help="GPUs in a node (default: 8)")
    shape.add_argument("--layout", choices=get_args(Arrangement), help="default: rail-optimized")
    shape.add_argument(
        "--oversubscription", type=whole_number(1, 32), metavar="N", help="hosts to an uplink (default: 1)"
    )


def run_simulate(args: argparse.Namespace) -> int:
    """Simulate, analyse and print; the exit status is the verdict's."""
    simulator, baseline = _simulator(args), given_baseline(args)
    if args.trace:
        simulated = simulate_steered(simulator, simulator.fabric, args.seed, time.time())
    else:
        simulated = simulate_diagnosis(simulator, seed=args.seed, time=time.time())
    tables = simulator.fabric.topology.tables if args.out and not args.routes else None
    if tables:
        check_unused(args.out, TABLES_DUMP)
    stored = save_run(simulated, args.out) if args.out else simulated
    result = analyze(held_to(stored, baseline, args.out), args.waivers)
    if tables:
        with (args.out / TABLES_DUMP).open("w", encoding="utf-8") as file:
            file.writelines(dump_fts(tables, simulator.fabric.topology))
    faults = "  ".join(map(str, simulator.faults)) or "none (add one with --fault)"
    print(
        f"Simulated: {simulator.routing} routing, {args.world} world, seed {args.seed}.",
        f"Faults put in, and kept from the analysis: {printable(faults)}\n",
        sep="\n",
        file=sys.stderr if args.json else sys.stdout,
    )
    return conclude(result, args.json)


def _simulator(args: argparse.Namespace) -> Simulator:
    topology, routing = _topology(args), args.routing
    one_cable = any(fault.kind == "cable" for fault in args.fault)
    if args.trace:
        if args.routes or routing == TABLES:
            raise InputError("--trace is for switches that hash, and have no tables", "leave one of them out")
        routing = routing or ("ecmp" if not args.topology else None)
        topology = topology if args.topology else with_addresses(topology)
    elif not routing and (args.routes or (one_cable and not args.topology)):
        routing = TABLES
    if args.routes:
        # The analysis is not told of another routing: it must find out that the tables do not fit.
        topology = topology if args.topology else replace(topology, routing="unknown")
        topology = routed(topology, args.routes * (2 if len(args.routes) == 1 else 1))  # they never change
    elif routing:
        topology = replace(topology, routing=_DESCRIBED_AS.get(routing, routing))
    fabric = Fabric(topology)
    faults = choose_targets(fabric, args.fault, args.seed % 2**62)
    if routing == TABLES and not args.routes:
        linked = health_with(fabric, [fault for fault in faults if fault.duty == 1]).linked
        fabric = Fabric(replace(topology, tables=make_tables(fabric, linked)))
    return Simulator(
        fabric, faults, WORLDS[args.world], args.seed, routing, args.queue_pairs or args.trace or None
    )


def _topology(args: argparse.Namespace) -> Topology:
    shape = {name: value for name in SHAPE_FLAGS if (value := getattr(args, name)) is not None}
    if args.topology and shape:
        raise InputError(f"--{next(iter(shape))} and --topology both describe the fabric", "give only one")
    if args.topology:
        topology = load_topology(args.topology)
    else:
        topology = shape_for(shape.pop("gpus", DEFAULT_GPUS), **shape).build()
    needs_ports = args.routing == TABLES or any(fault.kind == "cable" for fault in args.fault)
    return with_port_numbers(topology) if needs_ports or (args.routes and not args.topology) else topology
