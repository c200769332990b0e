"""The commands of a long run.

`burnin` repeats a suite of steps under a launcher. `supervise` runs that launch line, and starts it again
when it loses a rank or a node.
"""

import argparse
import logging
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from topodiag import log
from topodiag.analysis.analyze import analyze
from topodiag.analysis.result import Result
from topodiag.analysis.waivers import waive
from topodiag.capabilities import AUTO
from topodiag.cli.flags import add_launch, parsed_by, whole_number
from topodiag.cli.job import given_flags, launch_options, measure, new_journal, run_work
from topodiag.cli.main import Parser, explain, parse
from topodiag.cli.measure import STEPS
from topodiag.cli.verdict import conclude, leave_files, result_files
from topodiag.control.launcher import launcher_size, was_requeued
from topodiag.errors import Exit, InputError
from topodiag.importers.topology import load_topology
from topodiag.journal.heartbeat import JOB, SUPERVISOR, beating, is_running
from topodiag.journal.reader import open_run
from topodiag.journal.records import Run
from topodiag.journal.writer import Journal, JournalError, new_folder
from topodiag.messages import printable
from topodiag.report.spec import Spec, check_spec, load_spec, write_reports
from topodiag.runner.burnin import losses
from topodiag.runner.burnin.cycles import BurnIn
from topodiag.runner.burnin.follow import Follower, ProgressReport
from topodiag.runner.burnin.launchers import Launcher, MpiRun
from topodiag.runner.burnin.resume import (
    TERMS,
    Progress,
    check_same_run,
    first_launch,
    has_begun,
    read_progress,
    rejoin,
    repair_journal,
)
from topodiag.runner.burnin.slurm import Srun
from topodiag.runner.burnin.suite import SHIPPED, StepCommand, Suite, load_suite, parse_run_length
from topodiag.runner.burnin.supervise import (
    DISK_FULL_STATUS,
    MOST_RESTARTS,
    UNWRITABLE_STATUS,
    Plan,
    Supervisor,
)
from topodiag.runner.dispatch import Coordinator
from topodiag.runner.session import Session
from topodiag.runner.sizing import DEFAULT_TIMEOUT_S, startup_timeout_s
from topodiag.runner.startup import Started, start
from topodiag.topology.model import Topology

_log = logging.getLogger(__name__)
_EXAMPLE = "topodiag supervise mpirun --hostfile hosts topodiag burnin SUITE.yaml --out RUN"


def configure_burnin(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    flag = parser.add_argument
    about = f"the steps, and how long to repeat them: a YAML file, or {', '.join(SHIPPED)}"
    flag("suite", type=Path, metavar="SUITE", help=about)
    flag("--resume", action="store_true", help="continue the run in --out")
    flag("--duration", type=parsed_by(parse_run_length), help="in place of the suite's length, such as 12h")
    flag("--cycles", type=whole_number(1), metavar="N", help="in place of the suite's length")
    flag("--supervised", action="store_true", help=argparse.SUPPRESS)  # the supervisor gives the verdict
    add_launch(parser)


def run_burnin(args: argparse.Namespace, coordinator: Coordinator) -> int:
    """Burn in, write the suite's reports, and print the verdict."""
    try:
        return _run_burnin(args, coordinator)
    except JournalError as error:
        status = explain(error)
        return _status_for_supervisor(error) if args.supervised else status


def _status_for_supervisor(error: JournalError) -> int:
    return DISK_FULL_STATUS if error.disk_is_full else UNWRITABLE_STATUS


def _run_burnin(args: argparse.Namespace, coordinator: Coordinator) -> int:
    busy = coordinator.while_busy
    with ExitStack() as stack:
        with coordinator.signals.interruptible(), ExitStack() as starting:
            suite = busy(lambda: read_suite(args))
            specs = busy(lambda: _report_specs(suite))
            topology = busy(lambda: _read_topology(args, suite))
            journal, stored, progress = None, None, Progress()
            if _continues_a_run(args):
                journal = reopened = stack.enter_context(busy(lambda: Journal.reopen(args.out)))
                stored = run_so_far = busy(lambda: open_run(args.out))
                busy(lambda: check_same_run(run_so_far, _terms(args, suite), topology))
                progress = busy(lambda: read_progress(run_so_far, len(suite.steps)))
                if progress.ended and not progress.damaged:
                    return busy(lambda: _finish(analyze(run_so_far, args.waivers), specs, args.json))
                busy(lambda: _record_loss(reopened, run_so_far, progress))
            if args.out and (journal or not has_begun(args.out)):
                starting.enter_context(beating(args.out, JOB))
            started = _start(args, coordinator, suite, topology, stored, progress)
            for spec in specs:
                busy(partial(check_spec, spec, started.topology))
        journal = journal or stack.enter_context(new_journal(args, started))
        if args.supervised:
            return _measure_only(started, journal, partial(_burn_in, suite, progress, None))
        follower = Follower(journal.folder)

        def work(session: Session) -> None:
            report = ProgressReport(follower, args.waivers, partial(_say_and_log, session))
            _burn_in(suite, progress, report.update, session)

        result = measure(started, journal, work, args.waivers, result_with=follower.result)
    return busy(lambda: _finish(result, specs, args.json))


def read_suite(args: argparse.Namespace) -> Suite:
    """Load the suite, with what the command line puts in place of its settings."""
    commands = {name: StepCommand(partial(_parse_step, name, args), STEPS[name].make_step) for name in STEPS}
    suite = load_suite(args.suite, commands)
    if args.duration or args.cycles:
        suite = replace(suite, duration_s=args.duration, cycles=args.cycles)
    if suite.duration_s is None and suite.cycles is None:
        remedy = "add `duration: 24h` or `cycles: 10`"
        raise suite.document.error("the suite does not say how long to run", remedy, "steps")
    return suite if args.transport == AUTO else replace(suite, transport=args.transport)


def _parse_step(command: str, job: argparse.Namespace, argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog=f"topodiag {command}", allow_abbrev=False)
    STEPS[command].configure(parser)
    parser.set_defaults(command=command, timeout=job.timeout)
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        flag = unknown[0].removeprefix("--").partition("=")[0].replace("-", "_")
        parser.error(f"{command} has no flag {flag[:60]!r}")
    return args


def _report_specs(suite: Suite) -> list[Spec]:
    """Load the definitions of the suite's reports."""
    with suite.document.at("report"):
        return [load_spec(name, Path(suite.document.file).parent) for name in suite.reports]


def _read_topology(args: argparse.Namespace, suite: Suite) -> Topology | None:
    """Load the topology that the flags or the suite name, if any."""
    if args.topology is None and suite.topology and not suite.topology.exists():
        problem = f"there is no topology file {str(suite.topology)!r}"
        raise suite.document.error(problem, "give its path from the suite's folder", "topology")
    path = args.topology or suite.topology
    return load_topology(path) if path else None


def _continues_a_run(args: argparse.Namespace) -> bool:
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


def can_resume(args: argparse.Namespace) -> bool:
    """Tell whether --out holds an unfinished burn-in that these flags would continue."""
    run, suite = open_run(args.out), read_suite(args)
    try:
        check_same_run(run, _terms(args, suite), _read_topology(args, suite))
    except InputError:
        return False
    same_transport = suite.transport in (AUTO, first_launch(run).transport)
    return same_transport and not read_progress(run, len(suite.steps)).ended


def _terms(args: argparse.Namespace, suite: Suite) -> dict[str, Any]:
    """Return all that must stay the same when a run is resumed."""
    file = "given" if args.topology or suite.topology else None
    return suite.terms | {"a topology file": file, "--nccl-env": args.nccl_env, "--share-gpu": args.share_gpu}


def _record_loss(journal: Journal, run: Run, progress: Progress) -> None:
    """Name the node that ended the last job, unless rank 0 or a supervisor has."""
    job = progress.last_job
    unexplained = job and not progress.ended and not any(notice.kind == "stall" for notice in job.notices)
    if job and unexplained and (loss := losses.find_loss(journal.folder, run.topology, job)):
        journal.append(losses.as_notices(loss, run.topology, False))
    losses.clear_notes(journal.folder)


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
    file = str(Path(suite.document.file).absolute())
    settings = given_flags(args) | {"suite_file": file, TERMS: _terms(args, suite)}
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


def _say_and_log(session: Session, line: str) -> None:
    session.say(line)
    _log.info("%s", line)


def _burn_in(
    suite: Suite, progress: Progress, after_step: Callable[[], None] | None, session: Session
) -> None:
    losses.start_exit_monitors(session)
    if progress.damaged:
        repair_journal(session, suite, progress)
    if not progress.ended:
        BurnIn(suite, progress, after_step=after_step).run(session)
    session.coordinator.while_busy(lambda: losses.clear_notes(session.journal.folder))


def _measure_only(started: Started, journal: Journal, work: Callable[[Session], None]) -> int:
    """Leave the analysis to the supervisor, which reads in the journal how the job ended."""
    error = run_work(started, journal, work).journal_error
    leave_files(journal.folder, {"nccl.log": started.workers.first_log})
    log.save()
    return _status_for_supervisor(error) if error else Exit.PASS


def _finish(result: Result, specs: Sequence[Spec], as_json: bool) -> int:
    _write_reports(result, specs)
    return conclude(result, as_json)


def _write_reports(result: Result, specs: Sequence[Spec]) -> None:
    assert result.folder
    for spec in specs:
        try:
            old = {path for output in spec.outputs if (path := result.folder / output.file).exists()}
            paths = write_reports(result, spec, result.folder)
            message = ", ".join(f"{'replaced' if path in old else 'wrote'} {path}" for path in paths)
        except (OSError, InputError) as error:  # hours of measuring still get their verdict
            message = f"cannot write a report: {error}; make it later with `topodiag report`"
        print(printable(f"topodiag: {message}"), file=sys.stderr)


def configure_supervise(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument(
        "--max-restarts",
        type=whole_number(0),
        default=MOST_RESTARTS,
        metavar="N",
        help=f"give up after this many (default: {MOST_RESTARTS})",
    )
    parser.add_argument(
        "line",
        nargs=argparse.REMAINDER,
        metavar="LAUNCHER ... topodiag burnin ...",
        help="the whole launch line",
    )


def run_supervise(args: argparse.Namespace) -> int:
    """See the burn-in through, write its reports, print its verdict, and return the exit status for that."""
    if launcher_size() > 1:
        raise InputError("the supervisor belongs outside the launcher", f"write `{_EXAMPLE}`")
    signal.signal(signal.SIGHUP, lambda *_: None)  # outlive the terminal; the job would inherit SIG_IGN
    launch, program, flags = _split_line(args.line)
    job = parse(flags)
    suite = read_suite(job)
    specs, topology = _report_specs(suite), _read_topology(job, suite)
    with tempfile.TemporaryDirectory(prefix="topodiag-") as scratch:
        launcher: Launcher = Srun(launch) if Path(launch[0]).name == "srun" else MpiRun(launch, Path(scratch))
        folder = _claim_folder(job)
        if has_begun(folder):
            check_same_run(open_run(folder), _terms(job, suite), topology)

        def report() -> Result:
            result = waive(supervisor.result(), job.waivers)
            leave_files(folder, result_files(result))
            _write_reports(result, specs)
            return result

        # Ranks choose MPI's network before anyone has read the suite, so they are told its transport.
        more = ["--out", str(folder), "--resume", "--supervised"]
        if job.transport == AUTO and suite.transport != AUTO:
            more += ["--transport", suite.transport]
        timeouts_s = startup_timeout_s(flags), job.timeout or DEFAULT_TIMEOUT_S
        command = [*program, *flags, *more]
        plan = Plan(launcher, command, folder, len(suite.steps), topology, timeouts_s, args.max_restarts)
        supervisor, status = Supervisor(plan, report, job.waivers), None
        log.keep_in(folder)
        try:
            with beating(folder, SUPERVISOR):
                supervisor.run()
        except (InputError, OSError) as error:
            if not has_begun(folder):
                raise
            # What was measured still gets its verdict.
            print(f"topodiag: supervisor: cannot go on: {error}", file=sys.stderr)
        try:
            if has_begun(folder):
                status = conclude(report(), job.json)
        finally:
            supervisor.leave()
    return Exit.USAGE if supervisor.refused else Exit.INCOMPLETE if status is None else status


def _split_line(line: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """Return the launcher's words, those that start topodiag, and `burnin` with its own."""
    words = list(line[1:] if line[:1] == ["--"] else line)
    for at in range(1, len(words) - 1):
        if words[at + 1] == "burnin" and Path(words[at]).name == "topodiag":
            start = at - 2 if words[at - 1] == "-m" and at > 2 else at
            return words[:start], words[start : at + 1], words[at + 1 :]
    raise InputError("expected a launcher, and then `topodiag burnin`", f"write `{_EXAMPLE}`")


def _claim_folder(job: argparse.Namespace) -> Path:
    """Return the run's folder, once it is sure that nobody else is at work there."""
    begun = _continues_a_run(job)
    folder = new_folder(job.out)
    if is_running(folder) and not was_requeued():
        raise InputError("another job is writing this run", "wait for it, or use another --out", folder)
    if has_begun(folder) and not begun:
        raise InputError("already holds a run", "choose another --out, or continue it with --resume", folder)
    if begun and not was_requeued():
        with Journal.reopen(folder):
            pass
    return folder
