"""The flags that several commands share, and how --routes, --counters and --baseline are applied."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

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
from topodiag.analysis.waivers import load_waivers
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
from topodiag.schedule.pairings import PAIRINGS
from topodiag.topology.fabric import why_unusable
from topodiag.topology.model import Topology

T = TypeVar("T")


def parsed_by(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Make an argparse type of a function that raises InputError, so that the message names the flag."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def whole_number(least: int, most: int = 10**9) -> Callable[[str], int]:
    """Make an argparse type for a bounded whole number."""

    def convert(text: str) -> int:
        if not (text.isdecimal() and len(text) <= len(str(most)) and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a whole number from {least} to {most:,}")
        return int(text)

    return convert


def add_topology(parser: argparse.ArgumentParser) -> None:
    """Add --topology."""
    about = "a topology YAML, or any file that `topology import` reads"
    parser.add_argument("--topology", type=Path, metavar="FILE", help=about)


def given_topology(args: argparse.Namespace) -> Topology | None:
    """Load the topology that --topology names, if any."""
    return load_topology(args.topology) if args.topology else None


def add_json(parser: argparse.ArgumentParser) -> None:
    """Add --json."""
    parser.add_argument("--json", action="store_true", help="print one JSON document and nothing else")


def add_waivers(parser: argparse.ArgumentParser) -> None:
    """Add --waivers. The file is read at once, so that a mistake in it shows before a long run."""
    about = "findings that are accepted: they are listed, and do not decide the verdict"
    parser.add_argument("--waivers", type=load_waivers, default=(), metavar="FILE", help=about)


def add_baseline(parser: argparse.ArgumentParser) -> None:
    """Add --baseline."""
    about = "an accepted run: hold each part to its figure there, or to its peers' if it is new"
    parser.add_argument("--baseline", type=Path, metavar="RUN", help=about)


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


def add_out(parser: argparse.ArgumentParser, about: str = "the run folder to write") -> None:
    """Add --out."""
    parser.add_argument("--out", type=Path, metavar="DIR", help=about)


def add_seed(parser: argparse.ArgumentParser) -> None:
    """Add --seed."""
    parser.add_argument(
        "--seed", type=whole_number(0, 2**63), default=0, help="chooses partners (default: 0)"
    )


def add_pairing(parser: argparse.ArgumentParser) -> None:
    """Add --pairing, with --seed and --rounds."""
    parser.add_argument("--pairing", choices=PAIRINGS, default="auto", help="who meets whom (default: auto)")
    add_seed(parser)
    parser.add_argument("--rounds", type=whole_number(1, 10_000), help="how many random bisections to run")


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


def warn_of_unusable_routes(topology: Topology) -> None:
    """Tell the user at once if a plan has to do without its tables."""
    if topology.tables and (why := why_unusable(topology)):
        print(f"topodiag: {printable(set_aside(why))}", file=sys.stderr)


def add_counters(parser: argparse.ArgumentParser) -> None:
    """Add --counters."""
    parser.add_argument(
        "--counters",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a reading of ports' counters or link quality: ibqueryerrors, perfquery or mlxlink output, "
        "a time,device,port,counter,value CSV, or a folder of them; give several in the order taken",
    )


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
