"""`topodiag preflight`: is this launch fit to measure?"""

import argparse
from dataclasses import replace

from tabulate import tabulate

from topodiag.cli.measuring import measure, new_journal, start_job
from topodiag.cli.measuring_flags import add_launch, launch_options
from topodiag.cli.verdict import conclude
from topodiag.errors import InputError
from topodiag.messages import printable
from topodiag.probe.place import list_choices
from topodiag.probe.preflight import as_table, describe_checks
from topodiag.runner.coordinator.dispatch import Coordinator


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add_launch(parser)
    about = "check this host alone, with no launcher and no MPI: see `topodiag preflight --node --help`"
    parser.add_argument("--node", action="store_true", help=about)


def run(args: argparse.Namespace, coordinator: Coordinator) -> int:
    """Start the job as a measurement would, and print the NICs chosen, each check and the verdict."""
    if args.node:  # spelt in full, it never starts a job
        raise InputError("--node cannot be abbreviated", "write it in full")
    started = start_job(args, coordinator, replace(launch_options(args), probe_rails=False))
    with new_journal(args, started) as journal:
        result = measure(started, journal, lambda session: None, args.waivers)
    rows = coordinator.while_busy(lambda: describe_checks(started.inventories, started.placement))
    checks = [{"check": row.check, "state": row.state, "detail": row.detail} for row in rows]
    choices = coordinator.while_busy(lambda: list_choices(started.placement))
    if choices and not args.json:
        cells = [list(map(printable, choice)) for choice in choices]
        print(tabulate(cells, ("hosts", "GPU", "NIC", "rate", "reason"), disable_numparse=True), end="\n\n")
    if not args.json:
        print(as_table(rows), end="\n\n")
    return conclude(result, args.json, checks=checks, placement=[choice._asdict() for choice in choices])
