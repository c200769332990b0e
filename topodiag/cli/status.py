"""`status`: how far a run has come, and what it has found so far."""

import argparse
import json
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from topodiag.analysis.analyze import analyze
from topodiag.analysis.result import Result, Waiver
from topodiag.analysis.waivers import waive
from topodiag.analysis.wording import utc_time
from topodiag.cli.flags import add_json, add_waivers
from topodiag.errors import Exit
from topodiag.journal.heartbeat import JOB, SUPERVISOR, is_running, read_heartbeat
from topodiag.journal.reader import open_run
from topodiag.journal.records import Run
from topodiag.messages import printable
from topodiag.report.headline import verdict_line
from topodiag.report.json_format import to_document
from topodiag.runner.burnin import losses
from topodiag.runner.burnin.cycles import seconds_left
from topodiag.runner.burnin.resume import (
    TERMS,
    Progress,
    first_launch,
    has_begun,
    read_progress,
)
from topodiag.runner.burnin.snapshot import load_snapshot
from topodiag.units import format_duration, parse_duration

_STATUS_FORMAT = 1
_MOST_FINDINGS = 20
_State = Literal["running", "stalled", "ended"]


@dataclass(frozen=True)
class _Status:
    """How far a run has come. Cycles and steps count from 1, and None is unknown or does not apply."""

    state: _State
    detail: str
    finished: bool = False
    cycle: int | None = None
    cycles: int | None = None
    step: int | None = None
    steps: int | None = None
    spent_s: float | None = None
    left_s: float | None = None
    last_record: float | None = None
    findings_as_of: float | None = None
    """When the findings were worked out, if the run may have more. There is then no verdict."""

    @property
    def has_verdict(self) -> bool:
        return self.state == "ended" and self.findings_as_of is None


def configure_status(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("folder", type=Path, metavar="RUN", help="a run folder")
    add_json(parser)
    add_waivers(parser)


def run_status(args: argparse.Namespace) -> int:
    """Print the run's status. The exit status is no verdict."""
    if is_running(args.folder) and not has_begun(args.folder):
        status, result = _Status("running", "the job is starting"), None
    else:
        status, result = _look_at(args.folder, args.waivers)
    if args.json:
        print(json.dumps(_status_document(status, result), allow_nan=False))
    else:
        print("\n".join(map(printable, _status_lines(status, result))))
    return Exit.PASS


def _look_at(folder: Path, waivers: Sequence[Waiver]) -> tuple[_Status, Result]:
    """Analyze a short run. Of a long one, take what its job last found."""
    run, snapshot = open_run(folder), load_snapshot(folder)
    if snapshot is None:
        return _status_of(run, folder), analyze(run, waivers)
    status = _status_of(snapshot.outline.of(run), folder)
    if not snapshot.is_final(folder):
        status = replace(status, findings_as_of=snapshot.time)
    return status, waive(snapshot.as_result(run, first_launch(run)), waivers)


def _status_of(run: Run, folder: Path) -> _Status:
    suite = first_launch(run).settings.get(TERMS) or {}
    n_steps = len(suite.get("steps", ()))
    progress = read_progress(run, n_steps or 1)
    state, detail = _state(run, folder, progress)
    last_record = progress.last_job and progress.last_job.last_time
    if progress.ended or not n_steps:
        return _Status(
            state, detail, progress.ended, spent_s=progress.spent_s, last_record=last_record or None
        )
    position, cycles = progress.position, suite.get("cycles")
    done = position.cycle * n_steps + position.step
    duration_s = parse_duration(str(suite["duration"])) if suite.get("duration") else None
    left_s = seconds_left(duration_s, cycles and cycles * n_steps, done, progress.spent_s)
    cycle, step = divmod(min(done, cycles * n_steps - 1) if cycles else done, n_steps)
    return _Status(
        state,
        detail,
        cycle=cycle + 1,
        cycles=cycles,
        step=step + 1,
        steps=n_steps,
        spent_s=progress.spent_s,
        left_s=left_s,
        last_record=last_record or None,
    )


def _state(run: Run, folder: Path, progress: Progress) -> tuple[_State, str]:
    if progress.ended:
        return "ended", "it did all that it set out to do"
    job, supervisor = read_heartbeat(folder, JOB), read_heartbeat(folder, SUPERVISOR)
    if job and job.late:
        return "stalled", f"rank 0 has given no sign for {format_duration(round(job.age_s))}"
    if job:
        return ("stalled", job.trouble) if job.trouble else ("running", "")
    if supervisor and supervisor.late:
        return "stalled", f"the supervisor has given no sign for {format_duration(round(supervisor.age_s))}"
    if supervisor:
        return "running", "the supervisor is between two jobs"
    last = progress.last_job
    if last and (loss := losses.find_loss(folder, run.topology, last)):
        return "ended", " ".join(notice.message for notice in losses.as_notices(loss, None, False).notices)
    said = last.notices[-1].message if last and last.notices else "the job ended without a word"
    return "ended", f"unfinished: {said}"


def _status_lines(status: _Status, result: Result | None) -> list[str]:
    lines = [f"{status.state.upper()}{': ' if status.detail else ''}{status.detail}"]
    progress = []
    if status.cycle:
        of = f" of {status.cycles:,}" if status.cycles else ""
        progress.append(f"cycle {status.cycle:,}{of}, step {status.step} of {status.steps}")
    if status.spent_s is not None:
        progress.append(f"{format_duration(round(status.spent_s))} spent")
    if status.left_s is not None:
        progress.append(f"about {format_duration(round(status.left_s))} left")
    if status.last_record:
        ago = format_duration(round(max(time.time() - status.last_record, 0)))
        progress.append(f"last record {utc_time(status.last_record)}, {ago} ago")
    if progress:
        lines.append("; ".join(progress))
    if result is None:
        return lines
    lines.append("")
    if status.has_verdict:
        lines.append(verdict_line(result))
    else:
        when = f"by {utc_time(status.findings_as_of)}" if status.findings_as_of else "so far"
        lines.append(f"Found {when}:" if result.findings else f"Found {when}: nothing")
    for finding in result.findings[:_MOST_FINDINGS]:
        lines.append(
            f"  {'waived' if finding.waived else finding.severity.upper()}  {finding.id}: {finding.summary}"
        )
    if len(result.findings) > _MOST_FINDINGS:
        lines.append(f"  and {len(result.findings) - _MOST_FINDINGS:,} more, which `topodiag analyze` gives")
    if status.state == "ended" and not status.has_verdict:
        lines.append("That may not be all: `topodiag analyze` reads the whole run, and gives its verdict.")
    return lines


def _status_document(status: _Status, result: Result | None) -> dict[str, Any]:
    verdict = result.verdict if result and status.has_verdict else None
    findings = to_document(result)["findings"] if result else []
    return {"format": _STATUS_FORMAT, **asdict(status), "verdict": verdict, "findings": findings}
