"""`topodiag status`: whether a run is still going, how far it has come, and what it has found so far."""

import argparse
import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from topodiag.analysis.analyze import analyze
from topodiag.analysis.history.wording import when
from topodiag.analysis.result import Result
from topodiag.analysis.waivers import waive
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
from topodiag.runner.burnin.resume import TERMS, Progress, first_launch, has_begun, read_progress
from topodiag.units import format_duration, parse_duration

FORMAT = 1
MOST_FINDINGS = 20
State = Literal["running", "stalled", "ended"]


@dataclass(frozen=True)
class Standing:
    """Where a run stands. Cycles and steps count from 1, and None is unknown or does not apply."""

    state: State
    detail: str
    finished: bool = False
    cycle: int | None = None
    cycles: int | None = None
    step: int | None = None
    steps: int | None = None
    spent_s: float | None = None
    left_s: float | None = None
    last_record: float | None = None


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("folder", type=Path, metavar="RUN", help="a run folder")
    add_json(parser)
    add_waivers(parser)


def run(args: argparse.Namespace) -> int:
    """Print the run's standing. The exit status is no verdict."""
    if is_running(args.folder) and not has_begun(args.folder):
        standing, result = Standing("running", "the job is starting"), None
    else:
        stored = open_run(args.folder)
        standing, result = _standing(stored, args.folder), waive(analyze(stored), args.waivers)
    if args.json:
        print(json.dumps(_document(standing, result), allow_nan=False))
    else:
        print("\n".join(map(printable, _lines(standing, result))))
    return Exit.PASS


def _standing(run: Run, folder: Path) -> Standing:
    suite = first_launch(run).settings.get(TERMS) or {}
    n_steps = len(suite.get("steps", ()))
    progress = read_progress(run, n_steps or 1)
    state, detail = _state(run, folder, progress)
    last_record = progress.last_job and progress.last_job.last_time
    if progress.ended or not n_steps:
        return Standing(
            state, detail, progress.ended, spent_s=progress.spent_s, last_record=last_record or None
        )
    position, cycles = progress.position, suite.get("cycles")
    done = position.cycle * n_steps + position.step
    duration_s = parse_duration(str(suite["duration"])) if suite.get("duration") else None
    left_s = seconds_left(duration_s, cycles and cycles * n_steps, done, progress.spent_s)
    cycle, step = divmod(min(done, cycles * n_steps - 1) if cycles else done, n_steps)
    return Standing(
        state,
        detail,
        False,
        cycle + 1,
        cycles,
        step + 1,
        n_steps,
        progress.spent_s,
        left_s,
        last_record or None,
    )


def _state(run: Run, folder: Path, progress: Progress) -> tuple[State, str]:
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


def _lines(standing: Standing, result: Result | None) -> list[str]:
    lines = [f"{standing.state.upper()}{': ' if standing.detail else ''}{standing.detail}"]
    progress = []
    if standing.cycle:
        of = f" of {standing.cycles:,}" if standing.cycles else ""
        progress.append(f"cycle {standing.cycle:,}{of}, step {standing.step} of {standing.steps}")
    if standing.spent_s is not None:
        progress.append(f"{format_duration(round(standing.spent_s))} spent")
    if standing.left_s is not None:
        progress.append(f"about {format_duration(round(standing.left_s))} left")
    if standing.last_record:
        ago = format_duration(round(max(time.time() - standing.last_record, 0)))
        progress.append(f"last record {when(standing.last_record)}, {ago} ago")
    if progress:
        lines.append("; ".join(progress))
    if result is None:
        return lines
    lines.append("")
    if standing.state == "ended":
        lines.append(verdict_line(result))
    else:
        lines.append("Found so far:" if result.findings else "Found so far: nothing")
    for finding in result.findings[:MOST_FINDINGS]:
        lines.append(
            f"  {'waived' if finding.waived else finding.severity.upper()}  {finding.id}: {finding.summary}"
        )
    if len(result.findings) > MOST_FINDINGS:
        lines.append(f"  and {len(result.findings) - MOST_FINDINGS:,} more, which `topodiag analyze` gives")
    return lines


def _document(standing: Standing, result: Result | None) -> dict[str, Any]:
    verdict = result.verdict if result and standing.state == "ended" else None
    findings = to_document(result)["findings"] if result else []
    return {"format": FORMAT, **asdict(standing), "verdict": verdict, "findings": findings}
