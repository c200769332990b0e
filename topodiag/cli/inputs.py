"""Read what the shared flags name: --topology, --routes, --counters and --baseline."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from topodiag.analysis.analyze import analyze
from topodiag.analysis.analyzers.bandwidth_findings import set_aside
from topodiag.analysis.figures import (
    BASELINE_FILE,
    Baseline,
    HeldRun,
    dump_baseline,
    figures_of,
    load_baseline,
)
from topodiag.errors import InputError
from topodiag.importers.counters.files import READINGS_FOLDER, copy_readings, load_readings, stored_readings
from topodiag.importers.counters.reading import Ports
from topodiag.importers.forwarding_tables import with_routes
from topodiag.importers.measurements import load_run
from topodiag.importers.topology import load_topology
from topodiag.journal.records import Run
from topodiag.journal.writer import check_unused, save_run
from topodiag.messages import printable
from topodiag.report.formats import write_whole
from topodiag.topology.fabric import why_unusable
from topodiag.topology.model import Topology


def given_topology(args: argparse.Namespace) -> Topology | None:
    """Load the topology that --topology names, if any."""
    return load_topology(args.topology) if args.topology else None


def given_baseline(args: argparse.Namespace) -> Baseline | None:
    """Return the figures of the run that --baseline names, if any. Its verdict is that under --waivers."""
    if (path := args.baseline) is None:
        return None
    if path.name == BASELINE_FILE:
        return replace(load_baseline(path), source=str(path.absolute()))
    return figures_of(analyze(load_run([path], None), args.waivers), path)


def held_to(run: Run, baseline: Baseline | None, out: Path | None = None) -> Run:
    """Return a run with a baseline, if there is one. A run that was just stored in `out` keeps it there."""
    if baseline and out:
        write_whole(out / BASELINE_FILE, dump_baseline(baseline))
    return HeldRun.of(run, baseline) if baseline and not out else run


def is_held_in_a_sign_off(run: Run) -> bool:
    """Tell a diagnosis. One baseline has no figures for the other stages, which would stay incomplete."""
    return getattr(next(iter(run.records())), "command", None) == "diagnose"


def routed(topology: Topology, paths: list[Path]) -> Topology:
    """Return a topology with the tables that --routes names, if it names any."""
    if paths and all(switch.assumed for switch in topology.switches):
        raise InputError(
            "--routes needs the switches and their ports", "give `ibnetdiscover`'s output as --topology"
        )
    return with_routes(topology, paths)


def warn_of_unusable_routes(topology: Topology) -> None:
    """Tell the user at once if a plan has to do without its tables."""
    if topology.tables and (why := why_unusable(topology)):
        print(f"topodiag: {printable(set_aside(why))}", file=sys.stderr)


def with_counters(run: Run, args: argparse.Namespace) -> Run:
    """Return the run with --counters and --baseline, as stored with them if there is an --out."""
    baseline = given_baseline(args)
    if not args.out:
        return held_to(replace(run, counters=tuple(args.counters)), baseline)
    if not baseline and run.folder and (run.folder / BASELINE_FILE).exists():
        baseline = load_baseline(run.folder / BASELINE_FILE)
    load_readings(args.counters, Ports(run.topology))  # a bad file is refused before anything is written
    check_unused(args.out, READINGS_FOLDER, BASELINE_FILE)
    stored = save_run(run, args.out)
    copy_readings([*stored_readings(run.folder), *args.counters], run.topology, args.out)
    return held_to(stored, baseline, args.out)
