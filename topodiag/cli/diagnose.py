"""`topodiag diagnose`: a fixed set of rounds, then retests, to name the faulty part."""

import argparse

from topodiag.cli.flags import add_seed
from topodiag.cli.measuring import run_one_step
from topodiag.cli.measuring_flags import add_launch, add_load, settings
from topodiag.cli.routes import add_routes
from topodiag.errors import InputError
from topodiag.runner.coordinator.dispatch import Coordinator
from topodiag.runner.coordinator.pair_step import PairStep
from topodiag.schedule.diagnose import diagnosis_rounds


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add_launch(parser)
    add_routes(parser)
    add_seed(parser)
    add_load(parser)


def make_step(args: argparse.Namespace) -> PairStep:
    """Return the command's work as a step of a burn-in."""
    if args.routes:
        raise InputError(
            "a step cannot have tables of its own", "give them afterwards: analyze RUN --routes FILE"
        )
    return _step(args)


def _step(args: argparse.Namespace) -> PairStep:
    return PairStep(
        lambda fabric, ends, cycle: diagnosis_rounds(fabric, ends, args.seed + cycle), settings(args)
    )


def run(args: argparse.Namespace, coordinator: Coordinator) -> int:
    """Measure, and print the verdict."""
    return run_one_step(args, coordinator, _step(args))
