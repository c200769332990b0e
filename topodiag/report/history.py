"""A history as text for a terminal, as JSON, as Prometheus gauges and as a page with a plot."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from tabulate import tabulate

from topodiag.analysis.history.parts import STATUSES, History, PartHistory
from topodiag.analysis.wording import listed, utc_time
from topodiag.arrays import Floats
from topodiag.messages import counted, printable
from topodiag.report.json_format import plain
from topodiag.report.layout import UNKNOWN, line_percent, three_digits
from topodiag.report.prometheus import Sample, exposition
from topodiag.version import __version__

FORMAT = 1
MAX_ROWS, MAX_PLOTTED = 24, 100
HEADERS = ("part", "status", "last verified", "GB/s then", "of line rate", "trend", "open failures")
GAUGES = {
    "part_status": "1 for a part's status over all the runs.",
    "part_last_verified_timestamp_seconds": "When the latest run that verified a part began; 0 if none did.",
    "part_line_share": "A part's bandwidth over its line rate, when it was last verified.",
    "part_trend_ratio": "A part's latest bandwidths over its earliest.",
    "history_timestamp_seconds": "When the latest run began.",
    "history_open_failures": "Failures that are not waived, and that no later run has cleared.",
    "history_folders_passed_over": "Folders that are damaged, or are no evidence.",
}
_PLOT, _SPARKLINE = (900, 240), (160, 24)


def render_text(history: History) -> str:
    """Return the parts in each status, the open failures, and the parts that most need a look."""
    counts = [[kind, *map("{:,}".format, row)] for kind, *row in _counts(history)]
    blocks = [_headline(history), _table(counts, ("", *map(_words, STATUSES)))]
    if history.failures:
        lines = _failure_lines(history)
        more = [f"and {len(lines) - MAX_ROWS:,} more"] if len(lines) > MAX_ROWS else []
        blocks.append(_section("Open failures", [*lines[:MAX_ROWS], *more]))
    parts = _by_urgency(history)
    blocks.append(_table([_cells(part) for part in parts[:MAX_ROWS]], HEADERS))
    if len(parts) > MAX_ROWS:
        blocks[-1] += f"\n... and {counted(len(parts) - MAX_ROWS, 'more part')}: see --json, or -o PAGE.html"
    if notes := _notes(history):
        blocks.append(_section("Notes", notes))
    return "\n\n".join(blocks) + "\n"


def render_json(history: History) -> str:
    """Return the runs, the open failures and every part."""
    document = {
        "format": FORMAT,
        "cluster": history.cluster,
        "simulated": history.simulated,
        "runs": [
            {"folder": str(run.folder), "time": run.summary.time or None}
            | {name: getattr(run.summary, name) for name in ("command", "transport", "verdict")}
            for run in history.runs
        ],
        "passed_over": [{"folder": folder, "reason": reason} for folder, reason in history.passed_over],
        "failures": [
            {
                "id": each.failure.finding.id,
                "summary": each.failure.summary,
                "ratio": each.failure.ratio,
                "found_in": str(each.run.folder),
                "fell_from": each.fell_from and str(each.fell_from.folder),
                "waived": each.waived,
            }
            for each in history.failures
        ],
        "parts": [
            {name: value for name, value in vars(part).items() if name not in ("times", "figures")}
            for part in history.parts
        ],
    }
    return json.dumps(plain(document), allow_nan=False) + "\n"


def render_prometheus(history: History) -> str:
    """Return each part's status, time and trend as gauges, under names that no run's report has."""
    return exposition(GAUGES, _samples(history), history.cluster, history.simulated)


def render_html(history: History) -> str:
    """Return a page that needs no script and no network."""
    environment = Environment(
        loader=PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    parts, span = _by_urgency(history), _span(history)
    return environment.get_template("history.html").render(
        history=history,
        headline=_headline(history),
        statuses=list(map(_words, STATUSES)),
        counts=_counts(history),
        failures=_failure_lines(history),
        notes=_notes(history),
        plot=_plot(history),
        headers=HEADERS,
        rows=[
            (part.status, _cells(part), _sparkline(part, span) if place < MAX_PLOTTED else "")
            for place, part in enumerate(parts)
        ],
        style=Markup((files(__package__) / "assets/page.css").read_text(encoding="utf-8")),
        version=__version__,
    )


RENDERERS: dict[str, Callable[[History], str]] = {
    "text": render_text,
    "json": render_json,
    "html": render_html,
    "prometheus": render_prometheus,
}


def _headline(history: History) -> str:
    first, last = map(_minute, _span(history))
    runs = counted(len(history.runs), "simulated run" if history.simulated else "run")
    return printable(f"{history.cluster}: {runs}, from {first} to {last} UTC")


def _span(history: History) -> tuple[float, float]:
    times = [run.summary.time for run in history.runs if run.summary.time > 0]
    return min(times, default=0), max(times, default=0)


def _minute(time: float | None) -> str:
    return utc_time(time).removesuffix(" UTC").rpartition(":")[0] if time else "never"


def _words(status: str) -> str:
    return status.replace("_", " ")


def _kind(part: PartHistory) -> str:
    return part.id.partition(":")[0]


def _counts(history: History) -> list[tuple[Any, ...]]:
    counts = Counter((_kind(part), part.status) for part in history.parts)
    kinds = dict.fromkeys(kind for kind, _ in counts)
    return [(kind, *(counts[kind, status] for status in STATUSES)) for kind in kinds]


def _by_urgency(history: History) -> list[PartHistory]:
    """Sort by status, then by the loss, in steps of 5% so that noise sets no order, and then by age."""

    def urgency(part: PartHistory) -> tuple[float, ...]:
        unproven = part.status == "not_verified" and _kind(part) == "cable"  # most routings verify none
        place = len(STATUSES) if unproven else STATUSES.index(part.status)
        return place, int(min(part.trend or 0, 0) / 0.05), part.last_verified or 0, part.trend or 0

    return sorted(history.parts, key=urgency)


def _cells(part: PartHistory) -> list[str]:
    return [
        part.id,
        _words(part.status),
        _minute(part.last_verified),
        three_digits(part.gbytes_per_s),
        line_percent(part.line_share),
        UNKNOWN if part.trend is None else f"{part.trend:+z.1%}",
        listed(part.findings, 2),
    ]


def _failure_lines(history: History) -> list[str]:
    lines = []
    for each in history.failures:
        where = f"{each.run.folder}, against {each.fell_from.folder}" if each.fell_from else each.run.folder
        status = "waived" if each.waived else "FAIL"
        lines.append(f"{status}  {each.failure.finding.id}: {each.failure.summary} ({where})")
    return lines


def _notes(history: History) -> list[str]:
    notes = [f"passed over {folder}: {reason}" for folder, reason in history.passed_over]
    if cut := [str(run.folder) for run in reversed(history.runs) if run.summary.verdict == "incomplete"]:
        notes.append(f"incomplete, and counted only for what they measured: {listed(cut)}")
    return notes


def _table(rows: Sequence[Sequence[str]], headers: Sequence[str]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    return tabulate(cells, headers, tablefmt="plain", disable_numparse=True)


def _section(title: str, lines: Sequence[str]) -> str:
    return "\n".join((title, *(f"  {printable(line)}" for line in lines)))


def _samples(history: History) -> Iterator[Sample]:
    yield "history_timestamp_seconds", {}, _span(history)[1] or None
    yield "history_open_failures", {}, sum(not each.waived for each in history.failures)
    yield "history_folders_passed_over", {}, len(history.passed_over)
    for part in history.parts:
        kind, _, target = part.id.partition(":")
        labels = {"kind": kind, "target": target}
        yield "part_status", labels | {"status": part.status}, 1
        yield "part_last_verified_timestamp_seconds", labels, part.last_verified or 0
        yield "part_line_share", labels, part.line_share
        yield "part_trend_ratio", labels, None if part.trend is None else 1 + part.trend


@dataclass(frozen=True)
class _Frame:
    """Places times and figures in a picture, whose bottom is 0 GB/s."""

    size: tuple[int, int]
    span: tuple[float, float]
    top: float

    def points(self, times: Floats, figures: Floats) -> list[tuple[float, float]]:
        (width, height), (first, last) = self.size, self.span
        x = width * (times - first) / (last - first) if last > first else np.full(len(times), width / 2)
        y = height * (1 - figures.astype(float) / self.top)
        return list(zip(x.round(1).tolist(), y.round(1).tolist(), strict=True))

    def line(self, times: Floats, figures: Floats) -> str:
        return " ".join(f"{x:g},{y:g}" for x, y in self.points(times, figures))


def _sparkline(part: PartHistory, span: tuple[float, float]) -> str:
    if len(part.times) < 2:
        return ""
    return _Frame(_SPARKLINE, span, 1.1 * float(part.figures.max())).line(part.times, part.figures)


def _plot(history: History) -> dict[str, Any] | None:
    """Return the median and the slowest endpoint of each run that the trends are made from."""
    endpoints = [part for part in history.parts if _kind(part) == "endpoint" and len(part.times)]
    if not endpoints:
        return None
    times, run = np.unique(np.concatenate([part.times for part in endpoints]), return_inverse=True)
    figures = np.concatenate([part.figures for part in endpoints]).astype(float)
    by_run = np.split(figures[np.argsort(run)], np.cumsum(np.bincount(run))[:-1])
    median, slowest = (np.array(list(map(statistic, by_run))) for statistic in (np.median, np.min))
    step = 10 ** np.floor(np.log10(median.max()))
    frame = _Frame(_PLOT, _span(history), float(step * np.ceil(1.02 * median.max() / step)))
    tips = (
        f"{_minute(time)} UTC: median {three_digits(middle)}, slowest {three_digits(least)} GB/s"
        for time, middle, least in zip(times, median, slowest, strict=True)
    )
    return {
        "median": frame.line(times, median),
        "slowest": frame.line(times, slowest),
        "dots": list(zip(frame.points(times, median), frame.points(times, slowest), tips, strict=True)),
        "levels": [(_PLOT[1] * (1 - i / 4), three_digits(frame.top * i / 4)) for i in range(5)],
        "dates": [(_PLOT[0] * i / 4, _minute(time)) for i, time in enumerate(np.linspace(*frame.span, 5))],
    }
