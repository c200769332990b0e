"""The flags of the commands in `measure.py`. They stand apart so that `--help` imports little."""

import argparse
from collections.abc import Callable, Sequence

from topodiag.cli.flags import (
    add_launch,
    add_load,
    add_pairing,
    add_routes,
    add_seed,
    parsed_by,
    whole_number,
)
from topodiag.errors import InputError
from topodiag.schedule.collectives import DTYPES, OPS, REDOPS, parse_grouping, parse_variants
from topodiag.units import format_size, parse_size

_LATENCY_BYTES, _MOST_LATENCY_BYTES = 8, 2**14
IN_PLACE = {"no": (False,), "yes": (True,), "both": (False, True)}
_SPELLINGS = {name.replace("_", ""): name for name in OPS} | {
    "float": "float32",
    "double": "float64",
    "half": "float16",
}
"""What nccl-tests calls them."""


def configure_preflight(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add_launch(parser)
    about = "check this host alone, with no launcher and no MPI: see `topodiag preflight --node --help`"
    parser.add_argument("--node", action="store_true", help=about)


def configure_bisection(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add_launch(parser)
    add_pairing(parser)
    add_load(parser)


def configure_diagnose(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add_launch(parser)
    add_routes(parser)
    add_seed(parser)
    add_load(parser)


def configure_latency(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add_launch(parser)
    add_seed(parser)
    flag = parser.add_argument
    about = f"of a message, up to {format_size(_MOST_LATENCY_BYTES)} (default: {_LATENCY_BYTES} bytes)"
    flag("--size", type=parsed_by(_small_size), default=_LATENCY_BYTES, help=about)
    about = "timed round trips for each pair in each round (default: 0.1 s worth, from 20 to 1,000)"
    flag("-n", "--iters", type=whole_number(10, 100_000), metavar="N", help=about)


def _small_size(text: str) -> int:
    if (size_bytes := parse_size(text)) > _MOST_LATENCY_BYTES:
        problem = f"a message over {format_size(_MOST_LATENCY_BYTES)} measures bandwidth as much as latency"
        raise InputError(problem, "sweep larger sizes with `topodiag bisection -b SIZE -e SIZE`")
    return size_bytes


def configure_collectives(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add_launch(parser)
    flag = parser.add_argument_group("collectives (a LIST has commas)").add_argument
    for name, choices, usual in (("--ops", OPS, 3), ("--dtypes", DTYPES, 1), ("--redops", REDOPS, 1)):
        about = f"of {', '.join(choices)}, or all (default: {','.join(choices[:usual])})"
        flag(name, type=parsed_by(_names(choices)), default=(), metavar="LIST", help=about)
    flag(
        "--groups",
        type=parsed_by(_groupings),
        default=(),
        metavar="LIST",
        help="of world, node, rail, leaf, rows:K, columns:K, ranks:0+2+5 (default: node,rail,world)",
    )
    flag("--root", type=whole_number(0), metavar="N", help="of a broadcast, within each group (default: 0)")
    flag("--in-place", choices=IN_PLACE, nargs="?", const="yes", help="write over the input (default: no)")
    flag(
        "--sweep",
        action="store_true",
        help="check every operation, type, reduction, placement and group size, at several sizes",
    )
    flag("--compare-graphs", action="store_true", help="time CUDA graphs against plain launches")
    flag(
        "--nccl-variants",
        type=parsed_by(_variants),
        action="extend",
        nargs="+",
        default=[],
        metavar="SETS",
        help="also run under each set of variables: NCCL_ALGO=Ring,tree:NCCL_ALGO=Tree+NCCL_PROTO=Simple",
    )
    add_load(parser)


def _items(text: str) -> list[str]:
    return [item.strip().lower() for item in text.split(",")]


def _names(choices: Sequence[str]) -> Callable[[str], tuple[str, ...]]:
    def parse(text: str) -> tuple[str, ...]:
        names = [_SPELLINGS.get(item.replace("-", "").replace("_", ""), item) for item in _items(text)]
        if unknown := [name for name in names if name not in (*choices, "all")]:
            raise InputError(f"{unknown[0][:40]!r} is not known", f"choose from {', '.join(choices)}")
        return tuple(choices if "all" in names else dict.fromkeys(names))

    return parse


def _groupings(text: str) -> tuple[str, ...]:
    """Check the groupings, but keep them as text for the launch record."""
    return tuple(dict.fromkeys(str(parse_grouping(item)) for item in _items(text)))


def _variants(text: str) -> str:
    parse_variants(text)
    return text
