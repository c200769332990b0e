"""`topodiag analyze`: the verdict for measurements that were made earlier, by us or by another tool."""

import argparse
from dataclasses import replace
from pathlib import Path

from topodiag.analysis.analyze import analyze
from topodiag.analysis.waivers import waive
from topodiag.cli.counter_flags import add_counters, with_counters
from topodiag.cli.flags import add_json, add_out, add_topology, add_waivers
from topodiag.cli.routes import add_routes, routed
from topodiag.cli.verdict import conclude
from topodiag.importers.measurements import load_run
from topodiag.importers.topology import load_topology


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument(
        "inputs",
        nargs="+",
        type=Path,
        metavar="INPUT",
        help="a run folder; or files or folders of round,src,dst,GB/s CSV, nccl-tests or perftest output",
    )
    add_topology(parser)
    add_routes(parser)
    add_counters(parser)
    add_json(parser)
    add_waivers(parser)
    add_out(parser, "also save the measurements as a run folder, for `report` and `compare`")
    parser.add_argument(
        "--require-all",
        action="store_true",
        help="call the run incomplete unless it covers the whole topology",
    )


def run(args: argparse.Namespace) -> int:
    """Print the verdict and return its exit status."""
    topology = load_topology(args.topology) if args.topology else None
    measurements = load_run(args.inputs, topology, args.require_all)
    measurements = replace(measurements, topology=routed(measurements.topology, args.routes))
    return conclude(waive(analyze(with_counters(measurements, args)), args.waivers), args.json)
