"""Flags that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from topodiag.analysis.waivers import load_waivers
from topodiag.errors import InputError
from topodiag.schedule.pairings import PAIRINGS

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


def add_topology(parser: argparse.ArgumentParser, required: bool = False) -> None:
    """Add --topology."""
    about = "a topology YAML, or any file that `topology import` reads"
    parser.add_argument("--topology", type=Path, metavar="FILE", required=required, help=about)


def add_json(parser: argparse.ArgumentParser) -> None:
    """Add --json."""
    parser.add_argument("--json", action="store_true", help="print one JSON document and nothing else")


def add_waivers(parser: argparse.ArgumentParser) -> None:
    """Add --waivers. The file is read at once, so that a mistake in it shows before a long run."""
    about = "findings that are accepted: they are listed, and do not decide the verdict"
    parser.add_argument("--waivers", type=load_waivers, default=(), metavar="FILE", help=about)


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
