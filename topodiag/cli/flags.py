"""The flags that several commands share. It imports no large library, so that `--help` is quick."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from topodiag.capabilities import AUTO, transport_choices
from topodiag.errors import InputError
from topodiag.runner.sizing import DEFAULT_TIMEOUT_S, parse_timeout
from topodiag.schedule.rounds import PAIRINGS, PINNED, SITE
from topodiag.units import parse_size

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


def add_json(parser: argparse.ArgumentParser) -> None:
    """Add --json."""
    parser.add_argument("--json", action="store_true", help="print one JSON document and nothing else")


def add_waivers(parser: argparse.ArgumentParser) -> None:
    """Add --waivers. The file is read at once, so that a mistake in it shows before a long run."""
    about = "findings that are accepted: they are listed, and do not decide the verdict"
    parser.add_argument("--waivers", type=_waivers, default=(), metavar="FILE", help=about)


def _waivers(path: str) -> object:
    from topodiag.analysis.waivers import load_waivers  # with it come NumPy and pydantic

    return load_waivers(path)


def add_baseline(parser: argparse.ArgumentParser) -> None:
    """Add --baseline."""
    about = "an accepted run: hold each part to its figure there, or to its peers' if it is new"
    parser.add_argument("--baseline", type=Path, metavar="RUN", help=about)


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


def add_launch(parser: argparse.ArgumentParser, within_a_budget: bool = False) -> None:
    """Add the flags that hold for a whole job. Nothing bounds the time that --collect takes."""
    add_topology(parser)
    add_json(parser)
    add_waivers(parser)
    add_baseline(parser)
    add_out(parser, "the run folder (default: a new one under topodiag-runs/)")
    flag = parser.add_argument
    flag(
        "--transport",
        choices=transport_choices(),
        default=AUTO,
        help="auto: nccl with GPUs, else rdma with RDMA NICs, else mpi (tcp under torchrun)",
    )
    flag(
        "--nccl-env",
        choices=(PINNED, SITE),
        default=PINNED,
        help="site: leave the path to the site's own NCCL settings (default: pinned to each rank's NIC)",
    )
    flag("--share-gpu", action="store_true", help="let ranks share one GPU, for trying things out")
    flag("--require-all", action="store_true", help="an endpoint not launched makes the run incomplete")
    if not within_a_budget:
        about = "read the switches' counters and forwarding tables around the load, with infiniband-diags"
        flag("--collect", action="store_true", help=about)
    flag("--no-trace", action="store_true", help="under ECMP, send no probes and leave the paths to the hash")
    usual = "an eighth of the budget" if within_a_budget else f"{DEFAULT_TIMEOUT_S:g}, more for long work"
    flag(
        "--timeout",
        type=parsed_by(parse_timeout),
        metavar="SECONDS",
        help=f"the deadline for each phase of a round (default: {usual})",
    )


def add_load(parser: argparse.ArgumentParser) -> None:
    """Add the flags for sizes and counts. The short ones mean what they do in nccl-tests."""
    flag = parser.add_argument_group("sizes and counts (by default, 0.2 to 1 s worth)").add_argument
    size = parsed_by(parse_size)
    flag("--size", type=size, help="of one message, such as 32M")
    flag("-b", "--min-size", "--minbytes", type=size, metavar="SIZE", help="where a sweep of sizes begins")
    flag(
        "-e",
        "--max-size",
        "--maxbytes",
        type=size,
        metavar="SIZE",
        help="where it ends; the last decides the verdict",
    )
    flag(
        "-f", "--step-factor", type=whole_number(2), default=2, metavar="N", help="between sizes (default: 2)"
    )
    flag("-n", "--iters", type=whole_number(1), metavar="N", help="timed groups")
    flag(
        "-m", "--agg-iters", type=whole_number(1, 1024), default=1, metavar="N", help="operations in a group"
    )
    flag("-w", "--warmup-iters", type=whole_number(0), metavar="N", help="untimed groups before each size")
    flag("-c", "--check", type=whole_number(0), default=1, metavar="0|1", help="check the data (default: 1)")
    flag(
        "-G",
        "--graph-launches",
        "--cudagraph",
        type=whole_number(0),
        nargs="?",
        const=1,
        default=0,
        metavar="N",
        help="capture the timed groups in a CUDA graph, and launch it N times",
    )
    flag(
        "--plant-wrong-byte",
        type=whole_number(0),
        metavar="RANK",
        help="spoil one byte that this rank sends (in a collective: receives), to see the check catch it",
    )
