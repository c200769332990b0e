"""What the commands under a launcher share: rank 0's way from their flags to the verdict."""

import argparse
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from topodiag import log
from topodiag.analysis.analyze import analyze
from topodiag.analysis.baseline import why_not_comparable
from topodiag.analysis.figures import BASELINE_FILE, dump_baseline
from topodiag.analysis.result import Result, Waiver
from topodiag.analysis.waivers import waive
from topodiag.cli.inputs import given_baseline, given_topology, routed, warn_of_unusable_routes
from topodiag.cli.verdict import JOB_FILES, conclude, leave_files, result_files
from topodiag.errors import InputError
from topodiag.importers.counters.files import READINGS_FOLDER
from topodiag.importers.forwarding_tables import check_readings
from topodiag.journal.reader import open_run
from topodiag.journal.records import Record
from topodiag.journal.writer import Journal, check_unused, new_folder
from topodiag.report.formats import write_whole
from topodiag.runner.dispatch import Coordinator
from topodiag.runner.session import Position, Session, Step, run_to_end
from topodiag.runner.sizing import Settings
from topodiag.runner.startup import LaunchOptions, Started, start
from topodiag.runner.switch_readings import TABLES_FOLDER, keep_reading
from topodiag.units import format_size

_log = logging.getLogger(__name__)
_SWEEP_END_BYTES = 32 * 2**20
MakeSession = Callable[[Started, Journal], Session]
"""A job's work is given the session that this makes."""


def launch_options(args: argparse.Namespace) -> LaunchOptions:
    """Read the flags of `add_launch`."""
    return LaunchOptions(
        args.command, args.transport, args.nccl_env, args.share_gpu, args.require_all, args.timeout
    )


def load_settings(args: argparse.Namespace) -> Settings:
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


def given_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Return the flags that say how a run measured, for its launch record."""
    no_settings = ("command", "json", "out", "waivers", "good_nodes")
    flags = {name: value for name, value in vars(args).items() if name not in no_settings}
    # A file's name says which was used, without the user's folders.
    flags |= {name: value.name for name, value in flags.items() if isinstance(value, Path)}
    flags["routes"] = [path.name for path in flags.get("routes", ())] or None
    return {
        name: value for name, value in flags.items() if isinstance(value, int | float | str | list | tuple)
    }


def run_one_step(
    args: argparse.Namespace, coordinator: Coordinator, step: Step, options: LaunchOptions | None = None
) -> int:
    """Run a command that is a single step, and return its exit status."""
    routes: list[Path] = getattr(args, "routes", [])
    check_readings(routes)
    started = start_job(args, coordinator, options)
    if routes:
        started = replace(
            started, topology=coordinator.while_busy(lambda: routed(started.topology, routes[:1]))
        )
        warn_of_unusable_routes(started.topology)
    coordinator.while_busy(lambda: step.check(started))

    def work(session: Session) -> None:
        session.run_step(step, Position())
        if routes[1:]:
            coordinator.while_busy(lambda: keep_reading(session.journal.folder, started.topology, routes[1]))

    with new_journal(args, started) as journal:
        result = measure(started, journal, work, args.waivers)
    return coordinator.while_busy(lambda: conclude(result, args.json))


def start_job(
    args: argparse.Namespace, coordinator: Coordinator, options: LaunchOptions | None = None
) -> Started:
    """Load the topology that the flags name, if any, and start the ranks on it."""
    with coordinator.signals.interruptible():
        topology = coordinator.while_busy(lambda: given_topology(args))
        return start(coordinator, topology, options or launch_options(args), given_flags(args))


def new_journal(args: argparse.Namespace, started: Started) -> Journal:
    """Create the run folder, with any baseline. One that could never give a pass is refused."""

    def create() -> Journal:
        baseline = given_baseline(args)
        if baseline and (why := why_not_comparable(baseline, started.launch)):
            raise why.at(args.baseline)
        folder = new_folder(args.out)
        check_unused(folder, *JOB_FILES, READINGS_FOLDER, TABLES_FOLDER, BASELINE_FILE)
        journal = Journal.create(folder, started.topology)
        if baseline:
            write_whole(folder / BASELINE_FILE, dump_baseline(baseline))
        return journal

    return started.workers.coordinator.while_busy(create)


def measure(
    started: Started,
    journal: Journal,
    work: Callable[[Any], None],
    waivers: Sequence[Waiver] = (),
    make_session: MakeSession = Session,
    result_with: Callable[[Sequence[Record]], Result] | None = None,
) -> Result:
    """Do the work, however it ends; analyze the journal, and leave the result beside it.

    Work that analyzes as it goes gives `result_with`, which takes the records that could not be written.
    """
    unwritten = run_work(started, journal, work, make_session).unwritten

    def finish() -> Result:
        with log.timed(_log, "the analysis"):
            if result_with:
                result = waive(result_with(unwritten), waivers)
            else:
                result = analyze(open_run(journal.folder).followed_by(unwritten), waivers)
        _log.info("the verdict is %s", result.verdict)
        leave_files(journal.folder, result_files(result) | {"nccl.log": started.workers.first_log})
        log.save()
        return result

    return started.workers.coordinator.while_busy(finish)


def run_work(
    started: Started, journal: Journal, work: Callable[[Any], None], make_session: MakeSession = Session
) -> Session:
    """Announce the job and do its work. The journal records how it ended."""
    session, launch = make_session(started, journal), started.launch
    count = f"{len(launch.endpoints)} of {len(started.topology.endpoints)} endpoints"
    session.say(f"{launch.command} over {launch.transport} on {count}; run folder {journal.folder}")
    run_to_end(session, work)
    return session
