"""--counters, for the commands that judge files."""

import argparse
from dataclasses import replace
from pathlib import Path

from topodiag.importers.counters.files import copy_readings, load_readings, stored_readings
from topodiag.importers.counters.reading import Ports
from topodiag.journal.records import Run
from topodiag.journal.writer import save_run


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
    """Return the run with the readings of --counters, as stored with them if there is an --out."""
    if not args.out:
        return replace(run, counters=tuple(args.counters))
    load_readings(args.counters, Ports(run.topology))  # a bad file is refused before anything is written
    stored = save_run(run, args.out)
    copy_readings([*stored_readings(run.folder), *args.counters], run.topology, args.out)
    return stored
