"""The commands that measure once, under a launcher: preflight, bisection, diagnose, latency and collectives.

All but preflight are one step, which a burn-in's suite can also repeat: see `STEPS`.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tabulate import tabulate

from topodiag.analysis.analyzers.latency import plan_latency_retests
from topodiag.cli.job import launch_options, load_settings, measure, new_journal, run_one_step, start_job
from topodiag.cli.measure_flags import (
    IN_PLACE,
    configure_bisection,
    configure_collectives,
    configure_diagnose,
    configure_latency,
)
from topodiag.cli.verdict import conclude
from topodiag.errors import InputError
from topodiag.messages import printable
from topodiag.probe.place import list_choices
from topodiag.probe.preflight import as_table, describe_checks
from topodiag.runner.collectives import CollectiveStep
from topodiag.runner.dispatch import Coordinator
from topodiag.runner.pair_step import PairStep
from topodiag.runner.session import Step
from topodiag.runner.sizing import Settings
from topodiag.schedule.collectives import ALL_TO_ALL, OPS, parse_grouping, parse_variants
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.schedule.pairings import bisection_rounds
from topodiag.schedule.rounds import EXCHANGE, SITE, Round
from topodiag.topology.fabric import Fabric

_USUAL_OPS = OPS[:3]


def run_preflight(args: argparse.Namespace, coordinator: Coordinator) -> int:
    """Start the job as a measurement would, and print the NICs chosen, each check and the verdict."""
    if args.node:  # spelt in full, it never starts a job
        raise InputError("--node cannot be abbreviated", "write it in full")
    started = start_job(args, coordinator, replace(launch_options(args), probe_rails=False))
    with new_journal(args, started) as journal:
        result = measure(started, journal, lambda session: None, args.waivers)
    rows = coordinator.while_busy(lambda: describe_checks(started.placement))
    checks = [{"check": row.check, "state": row.state, "detail": row.detail} for row in rows]
    choices = coordinator.while_busy(lambda: list_choices(started.placement))
    if choices and not args.json:
        cells = [list(map(printable, choice)) for choice in choices]
        print(tabulate(cells, ("hosts", "GPU", "NIC", "rate", "reason"), disable_numparse=True), end="\n\n")
    if not args.json:
        print(as_table(rows), end="\n\n")
    return conclude(result, args.json, checks=checks, placement=[choice._asdict() for choice in choices])


def run_bisection(args: argparse.Namespace, coordinator: Coordinator) -> int:
    """Measure all pairs of one pairing at once."""
    return run_one_step(args, coordinator, _bisection_step(args))


def _bisection_step(args: argparse.Namespace) -> PairStep:
    return PairStep(
        lambda fabric, ends, cycle: bisection_rounds(
            fabric, ends, args.pairing, args.seed + cycle, args.rounds
        ),
        load_settings(args),
        steering="never" if args.no_trace else "after",
        seed=args.seed,
    )


def run_diagnose(args: argparse.Namespace, coordinator: Coordinator) -> int:
    """Run a fixed set of rounds, and then retests, to name the faulty part."""
    return run_one_step(args, coordinator, _diagnose_step(args))


def _diagnose_step(args: argparse.Namespace) -> PairStep:
    return PairStep(
        lambda fabric, ends, cycle: diagnosis_rounds(fabric, ends, args.seed + cycle),
        load_settings(args),
        steering="never" if args.no_trace else "instead",
        seed=args.seed,
    )


def _diagnose_step_of_suite(args: argparse.Namespace) -> PairStep:
    if args.routes:
        raise InputError(
            "a step cannot have tables of its own", "give them afterwards: analyze RUN --routes FILE"
        )
    return _diagnose_step(args)


def run_latency(args: argparse.Namespace, coordinator: Coordinator) -> int:
    """Time each pair's small messages, and compare pairs with as many hops."""
    return run_one_step(args, coordinator, _latency_step(args))


def _latency_step(args: argparse.Namespace) -> PairStep:
    return PairStep(
        lambda fabric, ends, cycle: latency_rounds(fabric, ends, args.seed + cycle),
        Settings(sizes=(args.size,), iters=args.iters, timeout_s=args.timeout, ping_pong=True),
        plan_latency_retests,
    )


def latency_rounds(fabric: Fabric, endpoints: Sequence[int], seed: int = 0) -> list[Round]:
    """Return a diagnosis's rounds as exchanges. A round's reverse is then a repeat on new connections."""
    return [
        replace(round_, op=EXCHANGE, groups=tuple(tuple(sorted(pair)) for pair in round_.groups))
        for round_ in diagnosis_rounds(fabric, endpoints, seed)
    ]


def run_collectives(args: argparse.Namespace, coordinator: Coordinator) -> int:
    """Measure under the site's own NCCL settings, as training would, and print the verdict."""
    args.nccl_env = SITE  # the launch record must say so too
    options = replace(launch_options(args), local_profile=SITE)
    return run_one_step(args, coordinator, _collectives_step(args), options)


def _collectives_step(args: argparse.Namespace) -> CollectiveStep:
    ops = args.ops or (OPS if args.sweep else _USUAL_OPS)
    in_place = IN_PLACE[args.in_place or ("both" if args.sweep else "no")]
    if ops == (ALL_TO_ALL,) and in_place == (True,):
        raise InputError("all_to_all cannot run in place", "leave out --in-place")
    if args.sweep and not args.check:
        raise InputError("--sweep with -c 0 would check nothing", "leave one out")
    variants = tuple(
        dict.fromkeys(variant for text in args.nccl_variants for variant in parse_variants(text))
    )
    if len({variant.name for variant in variants}) < len(variants):
        raise InputError("two sets of --nccl-variants have the same name", "rename one")
    return CollectiveStep(
        load_settings(args),
        ops,
        tuple(map(parse_grouping, args.groups)),
        args.dtypes,
        args.redops,
        in_place,
        args.root,
        args.sweep,
        args.compare_graphs,
        variants,
    )


class StepMaker(NamedTuple):
    """How a suite reads a step's flags, and makes its work from them."""

    configure: Callable[[argparse.ArgumentParser], None]
    make_step: Callable[[argparse.Namespace], Step]


STEPS = {
    "bisection": StepMaker(configure_bisection, _bisection_step),
    "diagnose": StepMaker(configure_diagnose, _diagnose_step_of_suite),
    "latency": StepMaker(configure_latency, _latency_step),
    "collectives": StepMaker(configure_collectives, _collectives_step),
}
