"""`topodiag supervise`: run a burn-in's launch line, and start it again when it loses a rank or a node."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from topodiag import log
from topodiag.analysis.analyze import analyze
from topodiag.analysis.result import Result
from topodiag.analysis.waivers import waive
from topodiag.cli import burnin
from topodiag.cli.flags import whole_number
from topodiag.cli.main import parse
from topodiag.cli.verdict import conclude
from topodiag.control.launcher import launcher_size, was_requeued
from topodiag.errors import Exit, InputError
from topodiag.journal.heartbeat import SUPERVISOR, beating, is_running
from topodiag.journal.reader import open_run
from topodiag.journal.writer import Journal, new_folder
from topodiag.runner.burnin.resume import has_begun
from topodiag.runner.deadlines import DEFAULT_TIMEOUT_S, startup_timeout_s
from topodiag.runner.supervisor.launcher import Launcher
from topodiag.runner.supervisor.mpirun import MpiRun
from topodiag.runner.supervisor.srun import Srun
from topodiag.runner.supervisor.supervise import MOST_RESTARTS, Plan, Supervisor

_EXAMPLE = "topodiag supervise mpirun --hostfile hosts topodiag burnin SUITE.yaml --out RUN"


def configure(parser: argparse.ArgumentParser) -> None:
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


def run(args: argparse.Namespace) -> int:
    """See the burn-in through, write its reports, print its verdict, and return the exit status for that."""
    if launcher_size() > 1:
        raise InputError("the supervisor belongs outside the launcher", f"write `{_EXAMPLE}`")
    launch, program, flags = _split(args.line)
    job = parse(flags)
    suite = burnin.read_suite(job)
    specs, topology = burnin.report_specs(suite), burnin.read_topology(job, suite)
    with tempfile.TemporaryDirectory(prefix="topodiag-") as scratch:
        launcher: Launcher = Srun(launch) if Path(launch[0]).name == "srun" else MpiRun(launch, Path(scratch))
        folder = _claim_folder(job)
        if has_begun(folder):
            burnin.check_resumable(open_run(folder), job, suite, topology)

        def report() -> Result:
            result = waive(analyze(open_run(folder)), job.waivers)
            burnin.leave_reports(result, specs)
            return result

        # Ranks choose MPI's network before anyone has read the suite, so they are told its transport.
        more = ["--out", str(folder), "--resume", "--supervised"]
        more += ["--transport", suite.transport] if job.transport == "auto" != suite.transport else []
        timeouts_s = startup_timeout_s(flags), job.timeout or DEFAULT_TIMEOUT_S
        command = [*program, *flags, *more]
        plan = Plan(launcher, command, folder, len(suite.steps), topology, timeouts_s, args.max_restarts)
        supervisor, status = Supervisor(plan, report), None
        log.keep_in(folder)
        try:
            with beating(folder, SUPERVISOR):
                supervisor.run()
        except (InputError, OSError) as error:
            if not has_begun(folder):
                raise
            print(f"topodiag: supervisor: cannot go on: {error}", file=sys.stderr)  # what was measured stands
        try:
            if has_begun(folder):
                status = conclude(report(), job.json)
        finally:
            supervisor.leave()
    return Exit.USAGE if supervisor.refused else Exit.INCOMPLETE if status is None else status


def _split(line: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """Return the launcher's words, those that start topodiag, and `burnin` with its own."""
    words = list(line[1:] if line[:1] == ["--"] else line)
    for at in range(1, len(words) - 1):
        if words[at + 1] == "burnin" and Path(words[at]).name == "topodiag":
            start = at - 2 if words[at - 1] == "-m" and at > 2 else at
            return words[:start], words[start : at + 1], words[at + 1 :]
    raise InputError("expected a launcher, and then `topodiag burnin`", f"write `{_EXAMPLE}`")


def _claim_folder(job: argparse.Namespace) -> Path:
    """Return the run's folder, once it is sure that nobody else is at work there."""
    begun = burnin.continues_a_run(job)
    folder = new_folder(job.out)
    if is_running(folder) and not was_requeued():
        raise InputError("another job is writing this run", "wait for it, or use another --out", folder)
    if has_begun(folder) and not begun:
        raise InputError("already holds a run", "choose another --out, or continue it with --resume", folder)
    if begun and not was_requeued():
        with Journal.reopen(folder):
            pass
    return folder
