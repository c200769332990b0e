"""`topodiag accept`: run each stage of an acceptance that is still to do, and write the page to sign.

It runs outside the launcher, and starts one command for each stage. Their run folders, under `runs/`, and any
baseline are all that it keeps: `topodiag report DIR/runs/* --spec acceptance`, with that baseline, gives the
same verdict.
"""

import argparse
import math
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from topodiag.analysis.analyze import analyze
from topodiag.analysis.clearing import cluster_differences
from topodiag.analysis.figures import BASELINE_FILE, dump_baseline, load_baseline
from topodiag.analysis.result import Result
from topodiag.analysis.stages import least_burn_in_s
from topodiag.analysis.wording import listed
from topodiag.capabilities import AUTO, capabilities, transport_choices
from topodiag.cli.burnin import can_resume, read_suite
from topodiag.cli.flags import add_baseline, add_json, add_waivers, parsed_by, whole_number
from topodiag.cli.inputs import given_baseline, held_to, is_held_in_a_sign_off
from topodiag.cli.main import parse
from topodiag.control.launcher import launcher_size, was_requeued
from topodiag.errors import Exit, InputError
from topodiag.hostrange import natural_key
from topodiag.importers.topology import load_plan, load_topology
from topodiag.journal.heartbeat import SUPERVISOR, beating, is_running
from topodiag.journal.reader import open_run
from topodiag.messages import printable
from topodiag.report.formats import check_replaceable, render, write_whole
from topodiag.report.headline import verdict_line
from topodiag.report.signoff import reservations
from topodiag.report.spec import defined, load_spec, make_signoff_view
from topodiag.report.view import View
from topodiag.report.worklist import WorkList
from topodiag.runner.acceptance import COMMANDS, Standing, reasons_to_repeat, standing
from topodiag.runner.burnin.launchers import start_launcher
from topodiag.runner.burnin.resume import TERMS, has_begun, topology_changes
from topodiag.runner.burnin.slurm import Srun
from topodiag.runner.burnin.suite import parse_run_length
from topodiag.runner.sizing import parse_timeout
from topodiag.schedule.collectives import OPS
from topodiag.schedule.rounds import PINNED, SITE
from topodiag.units import format_duration, parse_duration, parse_size

_EXAMPLE = "topodiag accept --topology FILE --out DIR -- srun -N 64"
_PROGRAM = (sys.executable, "-m", "topodiag")
_USUAL_LENGTH, _LEAST_LENGTH = 2, 1.25
"""A burn-in's length over the contract's `min_burn_in`, which counts only the steps that load the network."""
_MOST_RUNS = 3
"""Of one stage in a row, for a term of the contract that is too close to call."""
_MOST_JOBS = 20
_USUAL_SUITE = Path("acceptance")
_MPI_ON_THE_RAILS = "point it at the fabric, as with UCX_NET_DEVICES or OMPI_MCA_btl_tcp_if_include"


def configure_accept(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.epilog = f"example: {_EXAMPLE}"
    flag = parser.add_argument
    flag(
        "--topology", type=Path, required=True, metavar="FILE", help="the cluster's design, with its contract"
    )
    flag("--out", type=Path, required=True, metavar="DIR", help="for the runs and the page; all nodes see it")
    flag("--dump", type=Path, metavar="FILE", help="the fabric as built, for the audit: ibnetdiscover's, say")
    flag("--against", type=Path, metavar="PLAN", help="a cut sheet to audit the dump against")
    about = "the burn-in's length, such as 8h (default: twice the contract's min_burn_in, or 2h)"
    flag("--burn-in", type=parsed_by(parse_run_length), metavar="DURATION", help=about)
    flag("--suite", type=Path, default=_USUAL_SUITE, help="the burn-in's steps (default: acceptance)")
    about = "default: the contract's, or else what suits the hosts"
    flag("--transport", choices=transport_choices(), default=AUTO, help=about)
    add_waivers(parser)
    add_baseline(parser)
    add_json(parser)
    flag("launcher", nargs="+", metavar="LAUNCHER", help="after `--`: the launch line, without the program")
    flag = parser.add_argument_group("passed on to the stages that take them").add_argument
    flag("--collect", action="store_true", help="read the switches' counters and forwarding tables")
    flag("--nccl-env", choices=(PINNED, SITE), default=PINNED, help="site: leave the path to NCCL's settings")
    flag("--share-gpu", action="store_true", help="let ranks share one GPU, for trying things out")
    flag("--timeout", type=parsed_by(parse_timeout), metavar="SECONDS", help="for each phase of a round")
    flag("--size", type=parsed_by(parse_size), help="of one message; the burn-in's is in its suite")
    flag("-n", "--iters", type=whole_number(1), metavar="N", help="timed groups; likewise")


def run_accept(args: argparse.Namespace) -> int:
    """Run the stages until one fails, and return the exit status of the sign-off's verdict."""
    if launcher_size() > 1 or any(Path(word).name == "topodiag" for word in args.launcher[-2:]):
        raise InputError("accept goes outside the launcher, whose line has no program", f"write `{_EXAMPLE}`")
    if not shutil.which(args.launcher[0]):
        raise InputError(f"the launcher {args.launcher[0][:60]!r} is not on PATH", f"write `{_EXAMPLE}`")
    acceptance = _Acceptance(args)
    if is_running(args.out) and not was_requeued():
        raise InputError("another acceptance is at work here", "wait for it, or use another --out", args.out)
    (args.out / "runs").mkdir(parents=True, exist_ok=True)
    with beating(args.out, SUPERVISOR):
        return acceptance.run()


class _Lines:
    """The command line of each stage."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self.topology = args, load_topology(args.topology)
        self.baseline_file: Path = args.out / BASELINE_FILE
        contract = self.topology.contract
        self.transport: str | None = contract.transport if args.transport == AUTO else args.transport
        self.least_s = least_burn_in_s(contract)
        self.burn_in_s: float = args.burn_in or _USUAL_LENGTH * self.least_s
        if self.burn_in_s >= self.least_s:
            self.burn_in_s = max(self.burn_in_s, _LEAST_LENGTH * self.least_s, 1)

    def transport_of(self, command: str) -> str | None:
        """Return the transport that a stage is asked to use. Where that has no collectives, MPI runs them."""
        if command == "collectives" and self.transport and not capabilities(self.transport).collectives:
            return "mpi"
        return self.transport

    def words(self, command: str, folder: Path) -> list[str]:
        """Return a stage's command and flags."""
        args, flags = self._args, dict[str, object](out=folder.absolute())
        if command == "audit":
            flags["against"] = args.against and args.against.absolute()
            return ["topology", "audit", str(args.dump.absolute()), *_typed(flags)]
        flags |= {"topology": args.topology.absolute(), "transport": self.transport_of(command)}
        flags |= {"require-all": True, "share-gpu": args.share_gpu, "timeout": args.timeout}
        flags["nccl-env"] = args.nccl_env == SITE and command != "collectives" and SITE
        flags["collect"] = args.collect and command in ("diagnose", "burnin")
        if command in ("diagnose", "bisection", "collectives"):
            flags |= {"size": args.size, "iters": args.iters}
        if command == "diagnose" and self.baseline_file.exists():
            flags["baseline"] = self.baseline_file.absolute()
        if command == "bisection":
            flags["agg-iters"] = not args.iters and 8
        if command == "collectives" and (terms := self.topology.contract.min_busbw):
            flags["ops"] = ",".join(dict.fromkeys((*OPS[:3], *(term.op for term in terms))))
            flags["groups"] = ",".join(dict.fromkeys(("node", "rail", "world", *(t.groups for t in terms))))
            flags["size"] = max(args.size or 0, *(term.size_bytes or 0 for term in terms))
        if command == "burnin":
            suite = args.suite.absolute() if args.suite.is_file() else args.suite
            flags |= {"duration": f"{math.ceil(self.burn_in_s)}s", "resume": has_begun(folder)}
            return [command, str(suite), *_typed(flags)]
        return [command, *_typed(flags)]

    def whole(self, command: str, folder: Path) -> list[str]:
        """Return the line that runs a stage."""
        line = [*_PROGRAM, *self.words(command, folder)]
        if command == "audit":
            return line
        line = [*self._args.launcher, *line]
        return [*_PROGRAM, "supervise", *line] if command == "burnin" and not self.unsupervised else line

    @property
    def unsupervised(self) -> str:
        """Say why the burn-in cannot be started again when it loses a node; empty if it can."""
        name = Path(self._args.launcher[0]).name
        if name != "srun":
            return "" if name.startswith(("mpirun", "mpiexec")) else f"{name} cannot be supervised"
        try:
            Srun(self._args.launcher)
        except InputError as error:
            return error.problem
        return ""


def _typed(flags: dict[str, object]) -> Iterator[str]:
    """Yield the flags that have a value. Ranks look for --transport and its value as two words."""
    for name, value in flags.items():
        if value:
            yield from (f"--{name}",) if value is True else (f"--{name}", str(value))


class _Acceptance:
    """The runs in one folder, and their sign-off."""

    def __init__(self, args: argparse.Namespace) -> None:
        """Read every input, so that no mistake in one shows only after hours."""
        self._args, self._lines = args, _Lines(args)
        self._runs: Path = args.out / "runs"
        self._page, self._worklist = load_spec("acceptance"), load_spec("worklist")
        for output in *self._page.outputs, *self._worklist.outputs:
            check_replaceable(args.out / output.file)
        for command in COMMANDS[1:-1]:
            parse(self._lines.words(command, self._runs))
        self._suite = read_suite(parse(self._lines.words("burnin", self._runs)))
        if args.against and not args.dump:
            raise InputError("--against needs the fabric as built", "give it as --dump FILE")
        dumps = [args.dump, *args.dump.glob("*"), *filter(None, [args.against])] if args.dump else []
        self._dumped = max((path.stat().st_ctime for path in dumps), default=0.0)
        file = self._lines.baseline_file
        kept = replace(load_baseline(file), source=str(file.absolute())) if file.exists() else None
        self._baseline = given_baseline(args) or kept
        self._results: dict[str, Result] = {}
        self._view: View | None = None
        self._interrupted = False

    def run(self) -> int:
        """Run what is left to do, write the reports, and return the exit status."""
        folders = sorted(self._runs.iterdir(), key=lambda path: natural_key(path.name))
        self._read([folder for folder in folders if has_begun(folder)])
        self._refuse_another_cluster()
        if self._baseline and self._args.baseline:
            write_whole(self._lines.baseline_file, dump_baseline(self._baseline))
        for caution in self._cautions():
            _say(caution)
        stopped_at, status = None, None
        for number, command in enumerate(COMMANDS, 1):
            title = f"[{number}/{len(COMMANDS)}] {command}"
            if command == "audit" and not self._args.dump:
                _say(f"{title}: {'done before' if self._standing(command).done else 'left out'}")
            elif not self._standing(command).runs:
                status = self._run_stage(command, title)
            elif why := self._why_to_repeat(command):
                status = self._run_stage(command, title, f", again as {why}")
            else:
                _say(f"{title}: done before, in {self._runs / self._standing(command).runs[-1].name}")
            if status is not None or self._interrupted or self._standing(command).blocks:
                stopped_at = command
                break
        return self._conclude(stopped_at, status)

    def _refuse_another_cluster(self) -> None:
        """One run of it among the others would make every later sign-off impossible."""
        for name, run in self._results.items():
            if run.launch.command == "audit":
                continue
            asked = replace(run, topology=self._lines.topology)
            if reason := next(cluster_differences(run, asked, compare_nodes=run.has_topology_file), None):
                problem = f"is a run of another cluster than {self._args.topology}: {reason}"
                raise InputError(problem, "use another --out", self._runs / name)

    def _cautions(self) -> Iterator[str]:
        lines, wanted = self._lines, self._lines.topology.contract.transport
        if self._baseline and not self._args.baseline:
            yield f"the diagnosis is held to the baseline of an earlier call, {lines.baseline_file}"
        if not (self._args.dump or self._standing("audit").done):
            yield "the page will be incomplete with no audit: add --dump FILE, now or in a later call"
        if lines.burn_in_s < lines.least_s and not self._standing("burnin").done:
            least = format_duration(lines.least_s)
            yield f"the page will be incomplete with under {least} of burn-in, the contract's min_burn_in"
        if wanted and not capabilities(lines.transport or wanted).can_clear(wanted):
            yield f"the page will be incomplete over {lines.transport}: the contract names {wanted}"

    def _standing(self, command: str) -> Standing:
        return standing(command, self._view.signoff if self._view else None)

    def _why_to_repeat(self, command: str) -> str:
        """Say why a stage that has run must run again; empty if it need not."""
        stage = self._standing(command)
        assert self._view and self._view.signoff
        if not stage.done:
            return "it failed" if stage.failures else "the sign-off needs more of it"
        latest, transport = stage.runs[-1].result, self._lines.transport_of(command)
        if command == "audit":
            return "" if self._has_audited(latest) else "there is a new dump or plan"
        reasons = chain(
            reasons_to_repeat(command, latest, self._view.signoff, self._lines.topology, transport),
            self._new_flags(command, [run.result.launch.settings for run in stage.runs]),
        )
        return next(reasons, "")

    def _has_audited(self, audit: Result) -> bool:
        """Tell whether an audit read the dump and the plan that are given now. Those may be older files."""
        args = self._args
        if self._dumped > audit.launch.time or any(
            topology_changes(audit.topology, load_topology(args.dump))
        ):
            return False
        return not args.against or audit.launch.settings.get("against") == load_plan(args.against).name

    def _new_flags(self, command: str, runs: Sequence[Mapping[str, Any]]) -> Iterator[str]:
        """Yield what this call asks of a stage that none of its runs, given by their settings, has done."""
        args, terms = self._args, [run.get(TERMS, {}) for run in runs]
        if not args.share_gpu and all(run.get("share_gpu") for run in runs):
            yield "it ran with --share-gpu"
        if (
            args.nccl_env == SITE
            and command != "collectives"
            and all(r.get("nccl_env") != SITE for r in runs)
        ):
            yield "it ran without --nccl-env site"
        if command == "diagnose" and args.collect and not any(run.get("collect") for run in runs):
            yield "it ran without --collect"
        if command == "burnin":
            if args.suite != _USUAL_SUITE:
                terms = [own for own in terms if own.get("steps") == self._suite.terms["steps"]]
            if not terms:
                yield "it ran other steps than those of --suite"
            elif (args.burn_in or 0) > max(parse_duration(own.get("duration") or "0s") for own in terms):
                yield "it was shorter than --burn-in"

    def _run_stage(self, command: str, title: str, why_again: str = "") -> Exit | None:
        """Run a stage. If that left no run, return the exit status for it."""
        for _ in range(_MOST_RUNS):
            folder, began = self._folder_for(command), time.monotonic()
            line = self._lines.whole(command, folder)
            _say(f"{title}{why_again}: {shlex.join(line)}")
            if command == "burnin" and self._lines.unsupervised:
                _say(f"the burn-in will stop if it loses a node, as {self._lines.unsupervised}")
            status = self._call(line)
            if not has_begun(folder):
                _say(f"{title}: it ended with status {status} before it measured anything")
                return Exit.USAGE if status == Exit.USAGE else Exit.INCOMPLETE
            self._read([folder])
            stage = self._standing(command)
            outcome = "failed" if stage.failures else "done" if stage.done else "incomplete"
            _say(f"{title}: {outcome}, after {format_duration(round(time.monotonic() - began))}")
            if stage.blocks or self._interrupted:
                break
            for why in stage.incomplete or stage.lacking:
                _say(why)
            if not stage.done and self._lines.transport_of(command) != self._lines.transport:
                _say(f"MPI ran them, as {self._lines.transport} has no collectives: {_MPI_ON_THE_RAILS}")
            if not stage.close_call:
                break
        return None

    def _folder_for(self, command: str) -> Path:
        """Return a new run's folder, or that of a burn-in which was cut off before it found a failure."""
        stage = self._standing(command)
        if command == "burnin" and stage.runs and stage.runs[-1].name == list(self._results)[-1]:
            last = stage.runs[-1]
            folder = self._runs / last.name
            if last.result.verdict == "incomplete" and can_resume(parse(self._lines.words(command, folder))):
                return folder
        number = len(self._results) + 1
        while has_begun(folder := self._runs / f"{number:02}-{command}"):
            number += 1
        return folder

    def _call(self, line: Sequence[str]) -> int:
        """Run a line, whose own result stays in its run folder, and pass on any request to stop."""
        with start_launcher(line, stdout=subprocess.DEVNULL) as process:

            def stop(*_: object) -> None:
                self._interrupted = True
                process.terminate()

            handlers = {signal.SIGINT: stop, signal.SIGTERM: stop, signal.SIGHUP: lambda *_: None}
            before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
            try:
                return process.wait()
            finally:
                for number, handler in before.items():
                    signal.signal(number, handler)

    def _read(self, folders: Sequence[Path]) -> None:
        """Add some runs to the sign-off, and write its reports, so that none outlives its verdict."""
        for folder in folders:
            run = open_run(folder)
            baseline = self._baseline if is_held_in_a_sign_off(run) else None
            self._results[folder.name] = analyze(held_to(run, baseline))
        if not self._results:
            return
        self._view = make_signoff_view(self._results, waivers=self._args.waivers)
        for spec in self._page, self._worklist:
            for output in spec.outputs:
                write_whole(self._args.out / output.file, render(defined(self._view, spec), output.format))

    def _conclude(self, stopped_at: str | None, status: Exit | None) -> int:
        """Print the verdict with the work list. A stage that did not run makes no pass of earlier ones."""
        view, out = self._view, self._args.out
        if view is None:
            return status or Exit.INCOMPLETE
        if stopped_at and view.result.verdict == "pass":
            for output in self._page.outputs:
                (out / output.file).unlink(missing_ok=True)
            _say(f"stopped at {stopped_at}; there is no page, as the earlier runs do not show what is asked")
            return status or Exit.INCOMPLETE
        verdict = view.result.verdict
        lines = [verdict_line(view.result)]
        if not stopped_at:
            lines += (f"  {line}" for line in reservations(view) if line)
        reasons = self._standing(stopped_at).incomplete if stopped_at else view.result.incomplete
        lines += (f"  Incomplete: {why}" for why in reasons)
        if verdict == "fail":
            lines += "", f"Work list, also in {out / 'worklist.md'} and .csv:", *_jobs(view)
        if verdict == "pass":
            lines += "", f"The page to sign is {out / 'acceptance.html'}"
        else:
            where = f"Stopped at {stopped_at}. " if stopped_at else ""
            first = {"audit": "Repair, dump the fabric again, and run"}.get(
                stopped_at or "", "Repair, and run"
            )
            first = first if verdict == "fail" else "See to that, and run"
            lines += "", f"{where}{first} accept again: it repeats only what is called for."
        if self._args.json:
            print(render(view, "json").rstrip("\n"))
        print("\n".join(map(printable, lines)), file=sys.stderr if self._args.json else sys.stdout)
        return status if status == Exit.USAGE else Exit[verdict.upper()]


def _jobs(view: View) -> Iterator[str]:
    """Yield the jobs that answer a failure, each with its place and what to do."""
    jobs = [j for j in WorkList(view).jobs if j.findings[0].severity == "fail" and not j.findings[0].waived]
    for job in jobs[:_MOST_JOBS]:
        yield f"  {job.findings[0].id}: {job.findings[0].summary}"
        if job.b.name or job.a.rack:
            yield f"      At: {' to '.join(filter(None, map(str, (job.a, job.b))))}"
        if job.findings[0].candidates:
            yield f"      Could be: {listed(job.findings[0].candidates)}"
        yield f"      Next: {job.action}"
    if len(jobs) > _MOST_JOBS:
        yield f"  and {len(jobs) - _MOST_JOBS:,} more"


def _say(message: str) -> None:
    print(printable(f"topodiag: accept: {message}"), file=sys.stderr, flush=True)
