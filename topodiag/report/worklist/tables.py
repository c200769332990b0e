"""The work list as CSV, and as tables to read."""

import csv
import io

from topodiag.messages import printable
from topodiag.report.figures import figure, percent, some
from topodiag.report.headline import standing
from topodiag.report.layout import Section, Table
from topodiag.report.view import View
from topodiag.report.worklist.jobs import Job, WorkList

FORMULA_STARTS = tuple("=+-@")
COLUMNS = (
    *("finding", "severity", "confirmed", "direction", "a", "a_rack", "a_port", "b", "b_rack", "b_port"),
    *("label", "measured_gbytes_per_s", "expected_gbytes_per_s", "action", "retest", "simulated"),
    *("a_nic", "b_nic", "a_cage", "b_cage", "inferred", "cables", "ratio", "candidates", "waived"),
)
"""Scripts may read these by position: add new ones at the end."""
HEADERS = ("finding", "end A", "end B", "result", "action", "retest")


def render_csv(view: View) -> str:
    """Return the work list as CSV in which no cell is a formula."""
    out, work = io.StringIO(), WorkList(view)
    writer = csv.DictWriter(out, COLUMNS, lineterminator="\n")
    writer.writeheader()
    for jobs in work.by_group().values():
        writer.writerows({key: _inert(cell) for key, cell in _row(view, work, job).items()} for job in jobs)
    for reason in view.result.incomplete if view.signoff else ():  # a run that is lacking is work too
        simulated = _yes_or_no(view.result.launch.simulated)
        writer.writerow({"severity": "incomplete", "action": _inert(reason), "simulated": simulated})
    return out.getvalue()


def _row(view: View, work: WorkList, job: Job) -> dict[str, str]:
    worst = job.findings[0]
    row = {
        "finding": "; ".join(finding.id for finding in job.findings),
        "severity": worst.severity,
        "confirmed": _yes_or_no(worst.confirmed),
        "direction": worst.direction or "",
        "label": job.label,
        "measured_gbytes_per_s": "" if job.measured is None else figure(job.measured),
        "expected_gbytes_per_s": "" if job.expected is None else figure(job.expected),
        "action": job.action,
        "retest": work.retest(job),
        "simulated": _yes_or_no(view.result.launch.simulated),
        "inferred": _yes_or_no(job.inferred),
        "cables": str(len(job.cables) or ""),
        "ratio": "" if job.ratio is None else f"{job.ratio:.2f}",
        "candidates": "; ".join(worst.candidates),
        "waived": _yes_or_no(worst.waived),
    }
    for side, end in ("a", job.a), ("b", job.b):
        row |= {side if key == "name" else f"{side}_{key}": text for key, text in end._asdict().items()}
    return row


def _yes_or_no(fact: bool) -> str:
    return "yes" if fact else "no"


def _inert(cell: str) -> str:
    cell = printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(FORMULA_STARTS) else cell


def worklist_section(view: View, max_rows: int | None = None, work: WorkList | None = None) -> Section:
    """Lay the jobs out for reading, a table for each group."""
    work = work or WorkList(view)
    if not work.jobs:
        return Section("Work list", ["No finding calls for work."])
    room = len(work.jobs) if max_rows is None else max_rows
    tables = []
    for name, jobs in work.by_group().items():
        if room > 0:
            caption = f"{(view.group_by or '').capitalize()}: {name}" if name else ""
            rows = [_cells(work, job) for job in jobs[:room]]
            tables.append(Table(caption, HEADERS, "lllllc", rows).without_blank_columns())
        room -= len(jobs)
    lines = [work.first_look] if work.first_look else []
    if room < 0:
        lines.append(f"The first {max_rows} of {len(work.jobs):,} jobs. The CSV and the Markdown have all.")
    return Section("Work list", lines, tables)


def _cells(work: WorkList, job: Job) -> tuple[str, ...]:
    worst, label = job.findings[0], job.label
    ids = "; ".join(finding.id for finding in job.findings)
    return (
        f"{standing(worst).upper()} {ids}{'' if worst.confirmed else ' (not confirmed)'}",
        f"{job.a}, cable {label}" if label else str(job.a),
        str(job.b),
        _outcome(job),
        f"{job.action} Could be: {some(worst.candidates)}." if worst.candidates else job.action,
        work.retest(job),
    )


def _outcome(job: Job) -> str:
    if job.measured is not None:
        return figure(job.measured) + (f" of {figure(job.expected)} GB/s" if job.expected else " GB/s")
    if job.ratio is None:
        return ""
    pool = f", {len(job.cables)} cables together" if len(job.cables) > 1 else ""
    return f"{percent(job.ratio)} of expected{pool}"
