"""`topodiag gate`: verify the nodes of a job before it starts, within a budget of time."""

import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from topodiag.analysis.gate import gate_status
from topodiag.analysis.slurm_job import slurm_job_of
from topodiag.analysis.verified import good_nodes
from topodiag.cli.flags import add_launch, add_load, add_seed, parsed_by, whole_number
from topodiag.cli.job import load_settings, measure, new_journal, start_job
from topodiag.cli.verdict import conclude
from topodiag.errors import Exit, InputError
from topodiag.hostrange import abridge
from topodiag.messages import counted, printable
from topodiag.report.formats import write_whole
from topodiag.runner.budget import DEFAULT_BUDGET_S, holds_other_data, parse_budget
from topodiag.runner.dispatch import Coordinator
from topodiag.runner.gate import GateSession


def configure_gate(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    flag = parser.add_argument
    about = f"the answer comes within this long of the start (default: {DEFAULT_BUDGET_S:g}s)"
    flag("--budget", type=parsed_by(parse_budget), default=DEFAULT_BUDGET_S, metavar="DURATION", help=about)
    flag("--need", type=whole_number(1), metavar="N", help="good nodes, for status 0 (default: all)")
    flag("--good-nodes", type=Path, metavar="FILE", help="write their names there, one a line")
    add_launch(parser, within_a_budget=True)
    add_seed(parser)
    add_load(parser)


def run_gate(args: argparse.Namespace, coordinator: Coordinator) -> int:
    """Measure while there is time, list the good nodes, and return 0 if they are enough."""
    budget, busy = coordinator.budget, coordinator.while_busy
    assert budget
    if args.good_nodes:
        if holds_other_data(args.good_nodes):
            raise InputError("is not a list of nodes", "give --good-nodes another file", args.good_nodes)
        write_whole(args.good_nodes, "")  # a place that cannot be written is refused at once
    args.timeout = args.timeout or budget.timeout_s
    settings = load_settings(args)
    started = start_job(args, coordinator)
    need = args.need or len(started.topology.nodes if args.require_all else started.placement.hosts)
    started = replace(
        started, launch=replace(started.launch, settings={**started.launch.settings, "need": need})
    )
    with new_journal(args, started) as journal:
        work = partial(GateSession.run_gate, settings=settings, seed=args.seed)
        result = measure(started, journal, work, args.waivers, partial(GateSession, budget))
    good, status = [*map(slurm_job_of(result.launch).name_of, good_nodes(result))], gate_status(result)
    if args.good_nodes:
        write_whole(args.good_nodes, "".join(f"{node}\n" for node in good))
    budget.status = status
    busy(lambda: conclude(result, args.json, gate={"need": need, "good": len(good), "open": not status}))
    count = f"{counted(len(good), 'good node')}, of {need:,} needed"
    line = f"Gate {'open' if status == Exit.PASS else 'closed'}: {count}{': ' if good else ''}{abridge(good)}"
    print(printable(line), file=sys.stderr if args.json else sys.stdout, flush=True)
    return status
