"""`topodiag history`: each part's status, when it was last verified and its trend, from many runs."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from topodiag.analysis.history.parts import evidence, history, longest_untested
from topodiag.analysis.history.stored import StoredRun, run_folders
from topodiag.analysis.history.summary import Parts
from topodiag.cli.flags import add_waivers, parsed_by
from topodiag.cli.inputs import given_topology
from topodiag.errors import Exit, InputError
from topodiag.hostrange import expand
from topodiag.messages import printable
from topodiag.report.formats import BY_SUFFIX, write_whole
from topodiag.report.history import RENDERERS
from topodiag.topology.fabric import Fabric


def configure_history(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    flag, answer = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    flag("folders", nargs="+", type=Path, metavar="RUN", help="a run folder, or a folder of them")
    flag("--topology", type=Path, metavar="FILE", help="list its parts (default: all that any run has)")
    add_waivers(parser)
    answer("--format", choices=RENDERERS, help="default: by -o's suffix, or text")
    answer("--json", dest="format", action="store_const", const="json", help="--format json")
    flag("-o", "--output", "--out", type=Path, metavar="FILE", help="write this file, such as history.html")
    answer(
        "--longest-untested",
        type=parsed_by(expand),
        metavar="NODES",
        help="print only these nodes, such as gpu[001-064], one a line: the longest untested first",
    )


def run_history(args: argparse.Namespace) -> int:
    """Print or write the history. The exit status is no verdict."""
    output = None if args.output == Path("-") else args.output
    format = args.format or (_format_of(output) if output and args.longest_untested is None else "text")
    topology = given_topology(args)
    runs, unread = _open(args.folders)
    if args.longest_untested is not None:
        runs, passed_over = evidence(runs)
        text = "".join(f"{node}\n" for node in longest_untested(runs, args.longest_untested))
        passed_over += unread
    elif runs:
        whole = history(runs, args.waivers, Parts(Fabric(topology)).ids if topology else (), unread)
        text = RENDERERS[format](whole)
        passed_over = list(whole.passed_over) if output or format != "text" else []
    else:
        raise InputError(f"there is no run to read: {': '.join(unread[0])}", "give run folders")
    for folder, reason in passed_over:
        print(printable(f"topodiag: passed over {folder}: {reason}"), file=sys.stderr)
    if output:
        print(printable(f"{'Replaced' if write_whole(output, text) else 'Wrote'} {output}"), file=sys.stderr)
    else:
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
    return Exit.PASS


def _format_of(output: Path) -> str:
    format = {".txt": "text", **BY_SUFFIX}.get(output.suffix.lower())
    if format is None or format not in RENDERERS:
        remedy = "end it in .html, .json, .prom or .txt, or add --format"
        raise InputError(f"the name {str(output)!r} does not tell the format", remedy)
    return format


def _open(paths: Sequence[Path]) -> tuple[list[StoredRun], list[tuple[str, str]]]:
    """Return the runs that can be read, and what is wrong with each of the others."""
    runs, unread, folders = [], [], list(run_folders(paths))
    counts = sys.stderr.isatty()
    for number, folder in enumerate(folders, 1):
        if counts:
            print(f"Reading run {number:,} of {len(folders):,}", end="\r", file=sys.stderr, flush=True)
        try:
            runs.append(StoredRun(folder))
        except InputError as error:
            file = "it" if error.file in (None, folder) else f"{Path(error.file or '').name}:"
            unread.append((str(folder), f"{file} {error.problem}"))
        except OSError as error:
            unread.append((str(folder), f"it cannot be read: {error.strerror}"))
    if counts:
        print(" " * 40, end="\r", file=sys.stderr)
    return runs, unread
