"""`topodiag burnin`: a suite of steps, repeated for hours."""

import argparse
import importlib
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from topodiag import log
from topodiag.analysis.analyze import analyze
from topodiag.analysis.result import Result
from topodiag.analysis.waivers import waive
from topodiag.cli.flags import parsed_by, whole_number
from topodiag.cli.main import Parser
from topodiag.cli.measuring import given_flags, measure, new_journal
from topodiag.cli.measuring_flags import add_launch, launch_options
from topodiag.cli.verdict import conclude
from topodiag.errors import Exit, InputError
from topodiag.importers.topology import load_topology
from topodiag.journal.heartbeat import JOB, beating
from topodiag.journal.reader import open_run
from topodiag.journal.records import Run
from topodiag.journal.writer import Journal
from topodiag.messages import printable
from topodiag.report.json_format import to_document
from topodiag.report.selection import check_spec
from topodiag.report.spec import Spec, load_spec
from topodiag.report.terminal import render_text
from topodiag.report.write import write_reports, write_whole
from topodiag.runner.burnin import losses
from topodiag.runner.burnin.bulletin import Bulletin
from topodiag.runner.burnin.cycles import BurnIn
from topodiag.runner.burnin.mend import mend
from topodiag.runner.burnin.resume import (
    TERMS,
    Progress,
    check_same_run,
    has_begun,
    read_progress,
    rejoin,
)
from topodiag.runner.burnin.suite import StepCommand, Suite, load_suite, parse_run_length
from topodiag.runner.coordinator.dispatch import Coordinator
from topodiag.runner.coordinator.session import Session, Step
from topodiag.runner.coordinator.shutdown import run_to_end
from topodiag.runner.coordinator.startup import Started, start
from topodiag.topology.model import Topology

STEPS = ("bisection", "diagnose", "latency", "collectives")
"""The commands that can be steps. Each one's module has `configure(parser)` and `make_step(args)`."""


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    flag = parser.add_argument
    flag("suite", type=Path, metavar="SUITE.yaml", help="the steps, and how long to repeat them")
    flag("--resume", action="store_true", help="continue the run in --out")
    flag("--duration", type=parsed_by(parse_run_length), help="in place of the suite's length, such as 12h")
    flag("--cycles", type=whole_number(1), metavar="N", help="in place of the suite's length")
    flag("--supervised", action="store_true", help=argparse.SUPPRESS)  # the supervisor gives the verdict
    add_launch(parser)


def run(args: argparse.Namespace, coordinator: Coordinator) -> int:
    """Burn in, write the suite's reports, and print the verdict."""
    busy = coordinator.while_busy
    with ExitStack() as stack:
        with coordinator.signals.interruptible(), ExitStack() as starting:
            suite = busy(lambda: read_suite(args))
            specs = busy(lambda: report_specs(suite))
            topology = busy(lambda: read_topology(args, suite))
            journal, stored, progress = None, None, Progress()
            if continues_a_run(args):
                journal = reopened = stack.enter_context(busy(lambda: Journal.reopen(args.out)))
                stored = run_so_far = busy(lambda: open_run(args.out))
                busy(lambda: check_resumable(run_so_far, args, suite, topology))
                progress = busy(lambda: read_progress(run_so_far, len(suite.steps)))
                if progress.ended and not progress.damaged:
                    return busy(lambda: _finish(waive(analyze(run_so_far), args.waivers), specs, args.json))
                busy(lambda: _record_loss(reopened, run_so_far, progress))
            if args.out and (journal or not has_begun(args.out)):
                starting.enter_context(beating(args.out, JOB))
            started = _start(args, coordinator, suite, topology, stored, progress)
            for spec in specs:
                busy(partial(check_spec, spec, started.topology))
        journal = journal or stack.enter_context(new_journal(args, started))
        work = partial(_burn_in, suite, progress, Bulletin(args.waivers))
        if args.supervised:
            return _measure_only(started, journal, work)
        result = measure(started, journal, work, args.waivers)
    return busy(lambda: _finish(result, specs, args.json))


def _burn_in(suite: Suite, progress: Progress, bulletin: Bulletin, session: Session) -> None:
    losses.post_witnesses(session)
    if progress.damaged:
        mend(session, suite, progress)
    if not progress.ended:
        BurnIn(suite, progress, after_step=bulletin).run(session)
    session.coordinator.while_busy(lambda: losses.clear_notes(session.journal.folder))


def _record_loss(journal: Journal, run: Run, progress: Progress) -> None:
    """Name the node that ended the last job, unless rank 0 or a supervisor has."""
    job = progress.last_job
    unexplained = job and not progress.ended and not any(notice.kind == "stall" for notice in job.notices)
    if job and unexplained and (loss := losses.find_loss(journal.folder, run.topology, job)):
        journal.append(losses.as_notices(loss, run.topology, doubt_fails=False))
    losses.clear_notes(journal.folder)


def _measure_only(started: Started, journal: Journal, work: Callable[[Session], None]) -> int:
    """Leave the analysis to the supervisor, which reads in the journal how the job ended."""
    session = Session(started, journal)
    count = f"{len(started.launch.endpoints)} of {len(started.topology.endpoints)} endpoints"
    session.say(f"burnin over {started.launch.transport} on {count}; run folder {journal.folder}")
    run_to_end(session, work)
    if nccl_log := started.workers.first_log:
        with suppress(InputError):
            write_whole(journal.folder / "nccl.log", nccl_log)
    log.save()
    return Exit.PASS


def read_suite(args: argparse.Namespace) -> Suite:
    """Load the suite, with what the command line puts in place of its settings."""
    commands = {name: StepCommand(partial(_parse_step, name, args), _make_step) for name in STEPS}
    suite = load_suite(args.suite, commands)
    if args.duration or args.cycles:
        suite = replace(suite, duration_s=args.duration, cycles=args.cycles)
    if suite.duration_s is None and suite.cycles is None:
        remedy = "add `duration: 24h` or `cycles: 10`"
        raise suite.document.error("the suite does not say how long to run", remedy, "steps")
    return suite if args.transport == "auto" else replace(suite, transport=args.transport)


def _parse_step(command: str, job: argparse.Namespace, argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog=f"topodiag {command}", allow_abbrev=False)
    importlib.import_module(f"topodiag.cli.{command}").configure(parser)
    parser.set_defaults(command=command, timeout=job.timeout)
    return parser.parse_args(argv)


def _make_step(args: argparse.Namespace) -> Step:
    step: Step = importlib.import_module(f"topodiag.cli.{args.command}").make_step(args)
    return step


def report_specs(suite: Suite) -> list[Spec]:
    """Load the definitions of the suite's reports."""
    with suite.document.at("report"):
        return [load_spec(name, Path(suite.document.file).parent) for name in suite.reports]


def read_topology(args: argparse.Namespace, suite: Suite) -> Topology | None:
    """Load the topology that the flags or the suite name, if any."""
    if args.topology is None and suite.topology and not suite.topology.exists():
        problem = f"there is no topology file {str(suite.topology)!r}"
        raise suite.document.error(problem, "give its path from the suite's folder", "topology")
    path = args.topology or suite.topology
    return load_topology(path) if path else None


def _terms(args: argparse.Namespace, suite: Suite) -> dict[str, Any]:
    """Return all that must stay the same when a run is resumed."""
    file = "given" if args.topology or suite.topology else None
    return suite.terms | {"a topology file": file, "--nccl-env": args.nccl_env, "--share-gpu": args.share_gpu}


def check_resumable(run: Run, args: argparse.Namespace, suite: Suite, topology: Topology | None) -> None:
    """Raise InputError unless these flags and files continue the run as it was begun."""
    check_same_run(run, _terms(args, suite), topology)


def continues_a_run(args: argparse.Namespace) -> bool:
    """Tell whether --out holds a run that is to be continued."""
    if not args.resume:
        if args.out:  # so that --resume finds it, however early the job dies
            args.out.mkdir(parents=True, exist_ok=True)
        return False
    if args.out is None:
        raise InputError("--resume needs the run's folder", "give it as --out DIR")
    if not args.out.is_dir():
        raise InputError("there is no such run folder", "check --out, or begin without --resume", args.out)
    return has_begun(args.out)


def _start(
    args: argparse.Namespace,
    coordinator: Coordinator,
    suite: Suite,
    topology: Topology | None,
    stored: Run | None,
    progress: Progress,
) -> Started:
    """Start the ranks, and check that every step can run on them."""
    options = replace(launch_options(args), transport=suite.transport, probe_rails=not stored)
    settings = given_flags(args) | {"suite_file": str(args.suite.absolute()), TERMS: _terms(args, suite)}
    del settings["supervised"]
    settings["collect"] = args.collect or suite.collect
    if suite.topology:
        settings.setdefault("topology", suite.topology.name)
    started = start(coordinator, topology, options, settings)
    if stored:
        started = rejoin(stored, started, progress.last_job)
    for number, step in enumerate(suite.steps):
        with suite.document.at("steps", number):
            coordinator.while_busy(partial(step.work.check, started))
    return started


def leave_reports(result: Result, specs: Sequence[Spec]) -> None:
    """Write the result and the suite's reports into the run folder."""
    assert result.folder
    try:
        write_whole(result.folder / "result.json", json.dumps(to_document(result), allow_nan=False) + "\n")
        write_whole(result.folder / "result.txt", render_text(result, False))
    except InputError as error:
        print(printable(f"topodiag: cannot write the result: {error}"), file=sys.stderr)
    _write_reports(result, specs)


def _write_reports(result: Result, specs: Sequence[Spec]) -> None:
    assert result.folder
    for spec in specs:
        try:
            remark = f"wrote {', '.join(map(str, write_reports(result, spec, result.folder)))}"
        except (OSError, InputError) as error:  # hours of measuring still get their verdict
            remark = f"cannot write a report: {error}; make it later with `topodiag report`"
        print(printable(f"topodiag: {remark}"), file=sys.stderr)


def _finish(result: Result, specs: Sequence[Spec], as_json: bool) -> int:
    _write_reports(result, specs)
    return conclude(result, as_json)
