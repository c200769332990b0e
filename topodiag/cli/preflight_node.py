"""`topodiag preflight --node`: is this host fit for a job? It needs no launcher, and leaves no file.

It runs before every job, so it has a parser of its own, and loads the analysis and its numerical libraries
only for the flags that need a whole result.
"""

import argparse
import os
import time
from collections.abc import Container, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from topodiag.core.causes import CLUE
from topodiag.errors import Exit, InputError
from topodiag.journal.records import Notice
from topodiag.messages import printable
from topodiag.probe.inventory import take_inventory
from topodiag.probe.place import place_node
from topodiag.probe.preflight import NodeCheck, as_table, check_node

if TYPE_CHECKING:
    from topodiag.analysis.result import Result

_NOTHING_LOADED = Notice(
    "incomplete",
    "load",
    "",
    "--load measured nothing: it found no RDMA rail and no GPU that it could use.",
    "Mend what the table gives as unknown. A NIC without RDMA can only be tested against another host.",
)


def configure_preflight(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    flag = parser.add_argument
    flag("--node", action="store_true", required=True, help="this host alone, for a Slurm prolog or NHC")
    flag("--topology", type=Path, metavar="FILE", help="the rails and speed that this host should have")
    flag("--gpus", type=int, metavar="N", help="the number of GPUs that it should have")
    about = "also measure each NIC in loopback and each GPU's PCIe link, in about ten seconds"
    flag("--load", action="store_true", help=about)
    flag("--waivers", type=Path, metavar="FILE", help="findings that do not decide the verdict")
    flag(
        "--baseline", type=Path, metavar="RUN", help="an accepted run, to whose line rates the ports are held"
    )
    flag("--json", action="store_true", help="print one JSON document and nothing else")
    flag("--out", type=Path, metavar="DIR", help="a run folder to write (default: none)")


def run_preflight(args: argparse.Namespace) -> int:
    """Print the verdict with its first cause, and then each check."""
    if args.gpus is not None and args.gpus < 0:
        raise InputError(f"--gpus {args.gpus} is no number of GPUs", "give 0 or more")
    topology = None
    if args.topology:
        from topodiag.importers.topology import load_topology

        topology = load_topology(args.topology)
    # Slurm gives a prolog the job's CUDA_VISIBLE_DEVICES, but it is the whole host that is checked.
    environ = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    inventory = take_inventory(0, environ=environ)
    if args.load:
        from topodiag.transport.node_load import measure_node

        inventory = measure_node(place_node(inventory, topology, args.gpus))
    found = check_node(inventory, topology, args.gpus)
    if args.load and not inventory.loaded:
        found = replace(found, notices=(*found.notices, _NOTHING_LOADED))
    if not (args.json or args.out or args.waivers or args.baseline):
        return _print(found, waived=())
    result = _as_result(args, found, inventory.versions)
    if not (args.json or args.baseline):
        return _print(found, {finding.id for finding in result.findings if finding.waived})
    from topodiag.cli.verdict import conclude

    figures = {"load_gbytes_per_s": inventory.loaded} if args.load else {}
    return conclude(result, args.json, checks=[row._asdict() for row in found.rows], **figures)


def _as_result(args: argparse.Namespace, found: NodeCheck, versions: Mapping[str, str]) -> "Result":
    from topodiag.analysis.analyze import analyze
    from topodiag.analysis.waivers import load_waivers
    from topodiag.cli.inputs import given_baseline, held_to
    from topodiag.journal.records import End, Launch, Notices, Record, Run
    from topodiag.journal.writer import save_run

    waivers, now = load_waivers(args.waivers) if args.waivers else (), time.time()
    given = {
        "node": True,
        "gpus": args.gpus,
        "load": args.load or None,
        "topology": args.topology and args.topology.name,
    }
    settings = {name: value for name, value in given.items() if value is not None}
    launch = Launch(now, "preflight", "none", found.endpoints, settings=settings, versions=versions)
    records: tuple[Record, ...] = launch, Notices(now, found.notices), End(now)
    stored = Run(found.topology, lambda: records)
    baseline = given_baseline(argparse.Namespace(baseline=args.baseline, waivers=waivers))
    return analyze(held_to(save_run(stored, args.out) if args.out else stored, baseline, args.out), waivers)


def _print(found: NodeCheck, waived: Container[str]) -> Exit:
    """Lead with one line that can serve as a drain reason or in NHC's log."""
    unwaived = [notice for notice in found.notices if f"{notice.kind}:{notice.target}" not in waived]
    status, causes = Exit.PASS, ["every GPU and rail is fit" if found.n_gpus else "every rail is fit"]
    if len(unwaived) < len(found.notices):
        causes = ["every fault is waived"]
    for level, its_status in (("warn", Exit.PASS), ("incomplete", Exit.INCOMPLETE), ("fail", Exit.FAIL)):
        if messages := [notice.message for notice in unwaived if notice.level == level]:
            status, causes = its_status, messages
            if level == "warn":
                causes[0] = f"Warning: {causes[0]}"
    more = f" (and {len(causes) - 1} more)" if len(causes) > 1 else ""
    actions = dict.fromkeys(
        f"Next: {printable(n.action)}"
        for n in unwaived
        if n.action and (n.level != "note" or (n.cause and n.kind != CLUE))
    )
    print(printable(f"{status.name}: {causes[0]}{more}"), "", as_table(found.rows), *actions, sep="\n")
    return status
