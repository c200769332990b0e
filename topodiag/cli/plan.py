"""`topodiag plan`: print the rounds that a command would run."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from topodiag.analysis.analyzer import Step, in_steps
from topodiag.analysis.retests.batch import plan_retests
from topodiag.cli.flags import add_json, add_pairing, add_routes, add_topology, whole_number
from topodiag.cli.inputs import given_topology, routed, warn_of_unusable_routes
from topodiag.errors import Exit, InputError
from topodiag.importers.measurements import load_run
from topodiag.importers.topology import load_topology
from topodiag.messages import counted, printable
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.schedule.pairings import bisection_rounds
from topodiag.schedule.rounds import EXCHANGE, Round
from topodiag.topology.fabric import Crosses, Fabric
from topodiag.topology.layout import assume_wiring
from topodiag.topology.model import Endpoint

MAX_RANKS = 1_048_576
SHOWN_ROUNDS = 24
SHOWN_PAIRS = 96
"""Shared among the rounds shown."""
WORDS = {tier.value: tier.word for tier in Crosses}
PLACES = {
    "node": "inside a node",
    "leaf": "under one leaf",
    "network": "over the network",
    "spine": "across the spines",
}


def configure_plan(parser: argparse.ArgumentParser) -> None:
    """Add the flags."""
    parser.add_argument(
        "planned",
        choices=("bisection", "diagnose", "retest"),
        help="the command to plan; or `retest`, for the next batch of retests that the inputs call for",
    )
    parser.add_argument(
        "inputs", nargs="*", type=Path, metavar="INPUT", help="for `retest`: the measurements so far"
    )
    add_topology(parser)
    add_routes(parser)
    parser.add_argument(
        "--ranks", type=whole_number(1, MAX_RANKS), metavar="N", help="plan for N ranks, each on its own host"
    )
    add_pairing(parser)
    parser.add_argument("--all", action="store_true", help="list every pair, however many there are")
    add_json(parser)


def run_plan(args: argparse.Namespace) -> int:
    """Print the plan."""
    if args.planned == "retest":
        fabric, rounds = _retests(args)
    else:
        fabric = _fabric(args)
        rounds = _rounds(fabric, args)
    warn_of_unusable_routes(fabric.topology)
    names: Sequence[str | int] = range(args.ranks) if args.ranks else fabric.topology.labels
    if args.json:
        print(json.dumps({"format": 1, "rounds": [_document(fabric, names, round_) for round_ in rounds]}))
    else:
        print(*map(printable, _lines(fabric, names, rounds, args)), sep="\n")
    return Exit.PASS


def _retests(args: argparse.Namespace) -> tuple[Fabric, list[Round]]:
    if not args.inputs:
        raise InputError(
            "retests follow from measurements", "give the CSV or run folder: plan retest INPUT..."
        )
    if args.ranks or args.rounds is not None or args.pairing != "auto":
        raise InputError("retests choose their own pairs", "leave out --ranks, --pairing and --rounds")
    run = load_run(args.inputs, given_topology(args))
    fabric = Fabric(routed(run.topology, args.routes))
    steps = (item for item in in_steps(run.topology, run.records()) if isinstance(item, Step))
    turns = ((step, rounds) for step in steps for rounds in step.turns.values())
    # Of several steps, the longest of the last cycle has the most to go on.
    if latest := max(turns, key=lambda turn: (turn[0].cycle, len(turn[1])), default=None):
        return fabric, plan_retests(fabric, latest[0].launch, latest[1])
    return fabric, []


def _fabric(args: argparse.Namespace) -> Fabric:
    if args.inputs:
        raise InputError(f"plan {args.planned} takes no measurements", "give a topology with --topology FILE")
    if (args.topology is None) == (args.ranks is None):
        raise InputError("a plan needs one description of the cluster", "give --topology FILE or --ranks N")
    if args.routes and args.planned == "bisection":
        raise InputError(
            "a bisection's pairs do not depend on the routes", "leave out --routes, or plan diagnose"
        )
    ranks = [Endpoint(str(rank), "0") for rank in range(args.ranks or 0)]
    topology = load_topology(args.topology) if args.topology else assume_wiring("ranks", ranks)
    return Fabric(routed(topology, args.routes))


def _rounds(fabric: Fabric, args: argparse.Namespace) -> list[Round]:
    if args.rounds is not None and args.pairing != "random":
        raise InputError("--rounds counts random bisections", "add --pairing random, or leave it out")
    if args.planned == "bisection":
        return bisection_rounds(fabric, range(fabric.n_endpoints), args.pairing, args.seed, args.rounds)
    if args.pairing != "auto":
        raise InputError("diagnose chooses its own pairs", "leave out --pairing")
    return diagnosis_rounds(fabric, range(fabric.n_endpoints), args.seed)


def _crossings(fabric: Fabric, round_: Round) -> list[str]:
    pairs = np.array(round_.groups, int).reshape(-1, 2)
    return [WORDS[tier] for tier in fabric.crosses(pairs[:, 0], pairs[:, 1]).tolist()]


def _document(fabric: Fabric, names: Sequence[str | int], round_: Round) -> dict[str, object]:
    pairs = [(names[a], names[b]) for a, b in round_.groups]
    return {"mode": round_.op, "role": round_.role, "pairs": pairs, "crosses": _crossings(fabric, round_)}


def _lines(
    fabric: Fabric, names: Sequence[str | int], rounds: list[Round], args: argparse.Namespace
) -> Iterator[str]:
    paired = {end for round_ in rounds for pair in round_.groups for end in pair}
    then = ", then retests of any suspects" if rounds and args.planned != "retest" else ""
    reach = f"{len(paired):,} of {len(names):,} endpoints"
    yield f"{args.planned}: {counted(len(rounds), 'round')}{then}; {reach}"
    alone = [str(name) for end, name in enumerate(names) if end not in paired]
    if alone and args.planned != "retest":
        yield f"No partner for: {', '.join(alone[:8])}{' and more' if len(alone) > 8 else ''}"
    shown = rounds if args.all else rounds[:SHOWN_ROUNDS]
    most = len(names) if args.all else min(16, SHOWN_PAIRS // max(1, len(shown)))
    for number, round_ in enumerate(shown):
        yield ""
        yield from _round_lines(number, round_, names, _crossings(fabric, round_), most)
    if len(shown) < len(rounds) or any(len(round_.groups) > most for round_ in shown):
        yield ""
        rest = (
            f"... and {counted(len(rounds) - len(shown), 'more round')}. " if len(shown) < len(rounds) else ""
        )
        yield f"{rest}--all or --json lists every pair."


def _round_lines(
    number: int, round_: Round, names: Sequence[str | int], crosses: list[str], most: int
) -> Iterator[str]:
    counts = ", ".join(
        f"{counted(n, 'pair')} {PLACES.get(word, word)}" for word, n in Counter(crosses).items()
    )
    aside = " (not in the bisection bandwidth)" if round_.role == "extra" else ""
    yield f"Round {number}, {round_.op}: {counts}{aside}"
    rows = [(str(names[a]), str(names[b])) for a, b in round_.groups[:most]]
    width = max((len(name) for row in rows for name in row), default=0)
    arrow = "<->" if round_.op == EXCHANGE else "->"
    for (a, b), word in zip(rows, crosses, strict=False):
        yield f"  {a:{width}} {arrow} {b:{width}}  {word}"
    if len(crosses) > most:
        yield f"  ... {len(crosses) - most:,} more"
