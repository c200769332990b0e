"""The flags of the commands that run under a launcher."""

import argparse

from topodiag.cli.flags import add_json, add_out, add_topology, add_waivers, parsed_by, whole_number
from topodiag.errors import InputError
from topodiag.runner.coordinator.startup import LaunchOptions
from topodiag.runner.deadlines import DEFAULT_TIMEOUT_S, parse_timeout
from topodiag.runner.settings import Settings
from topodiag.schedule.rounds import PINNED, SITE
from topodiag.transport.choose import TRANSPORTS
from topodiag.units import format_size, parse_size

_SWEEP_END_BYTES = 32 * 2**20


def add_launch(parser: argparse.ArgumentParser) -> None:
    """Add the flags that hold for a whole job."""
    add_topology(parser)
    add_json(parser)
    add_waivers(parser)
    add_out(parser, "the run folder (default: a new one under topodiag-runs/)")
    flag = parser.add_argument
    flag(
        "--transport",
        choices=TRANSPORTS,
        default="auto",
        help="auto: nccl with GPUs, else mpi (tcp under torchrun)",
    )
    flag(
        "--nccl-env",
        choices=(PINNED, SITE),
        default=PINNED,
        help="site: leave the path to the site's own NCCL settings (default: pinned to each rank's NIC)",
    )
    flag("--share-gpu", action="store_true", help="let ranks share one GPU, for trying things out")
    flag("--require-all", action="store_true", help="an endpoint not launched makes the run incomplete")
    flag(
        "--collect",
        action="store_true",
        help="read the switches' counters and forwarding tables around the load, with infiniband-diags",
    )
    flag(
        "--timeout",
        type=parsed_by(parse_timeout),
        metavar="SECONDS",
        help=f"the deadline for each phase of a round (default: {DEFAULT_TIMEOUT_S:g}, more for long work)",
    )


def add_load(parser: argparse.ArgumentParser) -> None:
    """Add the flags for sizes and counts. The short ones mean what they do in nccl-tests."""
    flag = parser.add_argument_group("sizes and counts (by default, 0.2 to 1 s worth)").add_argument
    size = parsed_by(parse_size)
    flag("--size", type=size, help="of one message, such as 32M")
    flag("-b", "--min-size", "--minbytes", type=size, metavar="SIZE", help="where a sweep of sizes begins")
    flag(
        "-e", "--max-size", "--maxbytes", type=size, metavar="SIZE", help="where it ends; the last is judged"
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


def launch_options(args: argparse.Namespace) -> LaunchOptions:
    """Read the flags of `add_launch`."""
    return LaunchOptions(
        args.command, args.transport, args.nccl_env, args.share_gpu, args.require_all, args.timeout
    )


def settings(args: argparse.Namespace) -> Settings:
    """Read the flags of `add_load`."""
    return Settings(
        sizes=_sizes(args),
        iters=args.iters,
        agg_iters=args.agg_iters,
        warmup_iters=args.warmup_iters,
        graph_launches=args.graph_launches,
        check=bool(args.check),
        timeout_s=args.timeout,
        plant_wrong_byte=args.plant_wrong_byte,
    )


def _sizes(args: argparse.Namespace) -> tuple[int, ...]:
    if args.min_size is None and args.max_size is None:
        return () if args.size is None else (args.size,)
    if args.size is not None:
        raise InputError("--size cannot go with -b or -e", "give one size or a sweep")
    # As in nccl-tests, the end that is not given is 32M.
    last = args.max_size or max(args.min_size, _SWEEP_END_BYTES)
    sizes = [args.min_size or min(last, _SWEEP_END_BYTES)]
    if sizes[0] > last:
        raise InputError(f"-b {format_size(sizes[0])} is larger than -e {format_size(last)}", "swap them")
    while sizes[-1] * args.step_factor <= last:
        sizes.append(sizes[-1] * args.step_factor)
    return tuple(sizes)
