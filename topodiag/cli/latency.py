"""`topodiag latency`: each pair's time for a small message, held against pairs with as many hops."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from topodiag.analysis.latency.retests import plan_latency_retests
from topodiag.cli.flags import add_seed, parsed_by, whole_number
from topodiag.cli.measuring import run_one_step
from topodiag.cli.measuring_flags import add_launch
from topodiag.errors import InputError
from topodiag.runner.coordinator.dispatch import Coordinator
from topodiag.runner.coordinator.pair_step import PairStep
from topodiag.runner.settings import Settings
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.schedule.rounds import EXCHANGE, Round
from topodiag.topology.fabric import Fabric
from topodiag.units import format_size, parse_size

_USUAL_BYTES, _MOST_BYTES = 8, 2**14


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add_launch(parser)
    add_seed(parser)
    flag = parser.add_argument
    about = f"of a message, up to {format_size(_MOST_BYTES)} (default: {_USUAL_BYTES} bytes)"
    flag("--size", type=parsed_by(_small_size), default=_USUAL_BYTES, help=about)
    about = "timed round trips for each pair in each round (default: 0.1 s worth, from 20 to 1,000)"
    flag("-n", "--iters", type=whole_number(10, 100_000), metavar="N", help=about)


def make_step(args: argparse.Namespace) -> PairStep:
    """Return the command's work, for itself or for a burn-in."""
    return PairStep(
        lambda fabric, ends, cycle: latency_rounds(fabric, ends, args.seed + cycle),
        Settings(sizes=(args.size,), iters=args.iters, timeout_s=args.timeout, ping_pong=True),
        plan_latency_retests,
    )


def run(args: argparse.Namespace, coordinator: Coordinator) -> int:
    """Measure, and print the verdict."""
    return run_one_step(args, coordinator, make_step(args))


def latency_rounds(fabric: Fabric, endpoints: Sequence[int], seed: int = 0) -> list[Round]:
    """Return a diagnosis's rounds as exchanges. A round's reverse is then a repeat on new connections."""
    return [
        replace(round_, op=EXCHANGE, groups=tuple(tuple(sorted(pair)) for pair in round_.groups))
        for round_ in diagnosis_rounds(fabric, endpoints, seed)
    ]


def _small_size(text: str) -> int:
    if (size_bytes := parse_size(text)) > _MOST_BYTES:
        problem = f"a message over {format_size(_MOST_BYTES)} measures bandwidth as much as latency"
        raise InputError(problem, "sweep larger sizes with `topodiag bisection -b SIZE -e SIZE`")
    return size_bytes
