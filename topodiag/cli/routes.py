"""The flag `--routes`, which several commands share."""

import argparse
import sys
from pathlib import Path

from topodiag.analysis.history.routing import set_aside
from topodiag.errors import InputError
from topodiag.importers.forwarding_tables import with_routes
from topodiag.messages import printable
from topodiag.topology.model import Topology
from topodiag.topology.routes.forwarding import why_unusable


def add_routes(parser: argparse.ArgumentParser) -> None:
    """Add --routes."""
    parser.add_argument(
        "--routes",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="forwarding tables, to name the exact cable: dump_fts, ibroute, opensm-lfts.dump or .fdbs. "
        "Given twice: read before and after the run",
    )


def routed(topology: Topology, paths: list[Path]) -> Topology:
    """Return a topology with the tables that --routes names, if it names any."""
    if paths and all(switch.assumed for switch in topology.switches):
        raise InputError(
            "--routes needs the switches and their ports", "give `ibnetdiscover`'s output as --topology"
        )
    return with_routes(topology, paths)


def say_if_set_aside(topology: Topology) -> None:
    """Tell the user at once if a plan has to do without its tables."""
    if topology.tables and (why := why_unusable(topology)):
        print(f"topodiag: {printable(set_aside(why))}", file=sys.stderr)
