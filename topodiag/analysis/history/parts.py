"""Each part's status and trend, from a cluster's runs in the order of their dates.

A part is verified by the sign-off's rules: a recent run's traffic verified it, over the contract's transport,
and no failure lies on it that a later run has not cleared. A fall from an earlier run's bandwidth is such a
failure. The sign-off compares every two runs for one, which a year of runs does not allow. So the summaries
choose the earlier runs that a run has fallen furthest from, and `compare` is asked about those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

import numpy as np

from topodiag.analysis.clearing import host_key
from topodiag.analysis.history.stored import StoredRun
from topodiag.analysis.history.summary import Failure, Seen, Summary
from topodiag.analysis.result import Waiver
from topodiag.analysis.stages import recent_since
from topodiag.analysis.waivers import as_first_seen, in_force
from topodiag.arrays import Bools, Floats, Ints
from topodiag.errors import InputError

Status = Literal["failed", "suspect", "waived", "stale", "not_verified", "verified"]
STATUSES: tuple[Status, ...] = get_args(Status)
"""The most urgent first."""
TREND_RUNS = 5
"""A trend compares the medians of up to this many figures at either end."""
_MOST_COMPARED = 3


@dataclass(frozen=True)
class PartHistory:
    """One part. Times are seconds since the epoch, and None is never or unknown."""

    id: str
    status: Status
    findings: tuple[str, ...]
    """The ids of the open failures that lie on it."""
    last_tested: float | None
    last_verified: float | None
    verified_in: str | None
    gbytes_per_s: float | None
    """When it was last verified, like `line_share`."""
    line_share: float | None
    trend: float | None
    """Its latest figures over its earliest, less 1: -0.04 is a loss of 4%."""
    times: Floats = field(repr=False)
    figures: Floats = field(repr=False)
    """In GB/s at `times`, from the runs that measured it the way that most did."""


@dataclass(frozen=True)
class OpenFailure:
    """A failure that no later run has cleared."""

    failure: Failure
    run: StoredRun
    fell_from: StoredRun | None = None
    waived: bool = False


@dataclass(frozen=True)
class History:
    """What some runs show of each part."""

    runs: tuple[StoredRun, ...]
    """The earliest first."""
    parts: tuple[PartHistory, ...]
    failures: tuple[OpenFailure, ...]
    passed_over: tuple[tuple[str, str], ...]
    """Each folder that verifies nothing, and why."""

    @property
    def cluster(self) -> str:
        """Return the name of the latest topology."""
        return _of_jobs(self.runs)[-1].summary.cluster

    @property
    def simulated(self) -> bool:
        """Tell whether the runs are simulated: either all are, or none is."""
        return self.runs[0].summary.simulated


def history(
    runs: Sequence[StoredRun],
    waivers: Sequence[Waiver] = (),
    ids: Sequence[str] = (),
    unread: Sequence[tuple[str, str]] = (),
) -> History:
    """Return the history of the parts with some ids; by default, of all that any job's topology has."""
    runs, passed_over = evidence(runs)
    _refuse_other_clusters(runs)
    table = _Table(runs)
    failures = _with_waivers(runs, _open_failures(runs, table), waivers)
    listed = dict.fromkeys(ids or (part for run in reversed(_of_jobs(runs)) for part in run.summary.ids))
    parts = _part_histories(runs, table, failures, list(listed))
    return History(tuple(runs), tuple(parts), tuple(failures), (*unread, *passed_over))


def evidence(runs: Sequence[StoredRun]) -> tuple[list[StoredRun], list[tuple[str, str]]]:
    """Return the runs that count, the earliest first, and why others do not."""
    any_real = not all(run.summary.simulated for run in runs)
    kept, passed_over = [], []
    for run in sorted(runs, key=lambda run: (run.summary.time, run.folder)):
        if run.summary.simulated and any_real:
            passed_over.append((str(run.folder), "it is simulated"))
            continue
        kept.append(run)
        if run.summary.damaged or run.summary.time <= 0:
            why = "it is dated in the future" if run.is_postdated else "it carries no date"
            why = "its journal is damaged" if run.summary.damaged else why
            passed_over.append((str(run.folder), f"{why}, so only its failures count"))
    return kept, passed_over


def longest_untested(runs: Sequence[StoredRun], nodes: Sequence[str]) -> list[str]:
    """Sort nodes, under the topology's names or Slurm's, by their endpoint that is longest untested."""
    tested: dict[str, dict[str, float]] = {}
    slurm_names: dict[str, str] = {}
    for summary in (run.summary for run in _of_jobs(runs)):
        slurm_names |= {host_key(theirs): host_key(ours) for ours, theirs in summary.slurm_names.items()}
        latest: dict[str, dict[str, float]] = {}
        for part, seen in zip(summary.ids, summary.seen, strict=True):
            if part.startswith("endpoint:"):
                node = host_key(part.removeprefix("endpoint:").partition("/")[0])
                time = summary.time if seen and not summary.damaged else tested.get(node, {}).get(part, 0)
                latest.setdefault(node, {})[part] = time
        tested |= latest

    def last_test(node: str) -> float:
        return min(tested.get(slurm_names.get(host_key(node), host_key(node)), {}).values(), default=0)

    return sorted(dict.fromkeys(nodes), key=last_test)


def _of_jobs(runs: Sequence[StoredRun]) -> Sequence[StoredRun]:
    """Leave out audits, if there is anything else: a dump also lists hosts for storage and management."""
    return [run for run in runs if run.summary.command != "audit"] or runs


def _refuse_other_clusters(runs: Sequence[StoredRun]) -> None:
    """Compare the first run of each topology with the first of all."""
    firsts: dict[tuple[str, ...], StoredRun] = {}
    for run in runs:
        firsts.setdefault((run.summary.cluster, *run.summary.ids), run)
    first, *others = firsts.values()
    for run in others:
        if reason := run.differs_from(first):
            problem = f"{first.folder} and {run.folder} are runs of different clusters: {reason}"
            raise InputError(problem, "give the runs of one cluster")
        run.release()


class _Table:
    """The summaries, with a row for each run and a column for each part. The last column is for no part."""

    def __init__(self, runs: Sequence[StoredRun]) -> None:
        summaries = [run.summary for run in runs]
        ids = dict.fromkeys(part for summary in summaries for part in summary.ids)
        self.column = {part: i for i, part in enumerate(ids)}
        shape = len(runs), len(ids) + 1
        self.seen: Ints = np.zeros(shape, np.uint8)
        self.measured, self.line, self.inside = (np.zeros(shape, np.float32) for _ in range(3))
        for row, summary in enumerate(summaries):
            columns, seen = self.columns(summary.ids), np.array(summary.seen, np.uint8)
            np.maximum.at(self.seen[row], columns, seen)
            idle = columns[seen == Seen.NOTHING]  # cables that share an id are verified only together
            self.seen[row, idle[self.seen[row, idle] == Seen.VERIFIED]] = Seen.TESTED
            if summary.time > 0 and not summary.damaged:
                self.measured[row, columns] = summary.gbytes_per_s
                self.line[row, columns] = summary.line_gbytes_per_s
                self.inside[row, columns] = summary.inside_gbytes_per_s
        self.time: Floats = np.array([summary.time for summary in summaries])
        self.method: Ints = np.unique([summary.method for summary in summaries], return_inverse=True)[1]
        self.is_endpoint: Bools = np.array([*(part.startswith("endpoint:") for part in ids), False])

    def columns(self, ids: Sequence[str]) -> Ints:
        """Return some parts' columns."""
        return np.array([self.column.get(part, -1) for part in ids], int)

    def fell_from(self, row: int, threshold: float, explained: Sequence[str]) -> Iterator[int]:
        """Yield a few earlier runs of the same method, which between them have a run's largest falls."""
        earlier = np.flatnonzero(self.method[:row] == self.method[row])
        wanted = self.is_endpoint.copy()
        wanted[self.columns(explained)] = False
        falls = []
        for figures in self.measured, self.inside:
            best = figures[:row].max(axis=0, initial=0)
            columns = np.flatnonzero(wanted & (figures[row] > 0) & (figures[row] < threshold * best))
            was, now = figures[np.ix_(earlier, columns)], figures[row, columns]
            falls.append(np.maximum(threshold * was / now - 1, 0))
        left = np.hstack(falls)
        for _ in range(_MOST_COMPARED):
            if not left.any():
                return
            furthest = int(np.square(left).sum(axis=1).argmax())
            yield int(earlier[furthest])
            left = left[:, left[furthest] == 0]


def _open_failures(runs: Sequence[StoredRun], table: _Table) -> list[OpenFailure]:
    still_open: dict[object, OpenFailure] = {}
    in_use = set[StoredRun]()
    for row, run in enumerate(runs):
        for key, each in list(still_open.items()):
            may_clear = each.run.summary.time > 0 and not run.summary.damaged
            if may_clear and each.failure.finding.id in run.settles(each.run, each.fell_from):
                del still_open[key]
        for failure in run.summary.failures:
            still_open[_sameness(run, failure)] = OpenFailure(failure, run)
        explained = [part for each in still_open.values() for part in each.failure.failed]
        falls = (each.failure for each in still_open.values() if each.fell_from)
        explained += (part for failure in falls for part in failure.suspects)
        compared = [runs[i] for i in table.fell_from(row, run.summary.peer_warn, explained)]
        for earlier in compared:
            for failure in run.falls_from(earlier):
                still_open.setdefault(("fall", failure.finding.id), OpenFailure(failure, run, earlier))
        needed = {r for each in still_open.values() for r in (each.run, each.fell_from) if r}.union(compared)
        for other in (in_use | {run}) - needed:
            other.release()
        in_use = needed
    return list(still_open.values())


def _sameness(run: StoredRun, failure: Failure) -> tuple[object, ...]:
    """Return what two failures share if the same run would clear both. Each burn-in has its own length."""
    summary = run.summary
    return failure.finding.id, summary.method, run if summary.command == "burnin" else summary.command


def _with_waivers(
    runs: Sequence[StoredRun], failures: Sequence[OpenFailure], waivers: Sequence[Waiver]
) -> list[OpenFailure]:
    seen = [failure.finding for run in runs for failure in run.summary.failures]
    waivers = as_first_seen(waivers, (*seen, *(each.failure.finding for each in failures if each.fell_from)))
    return [replace(each, waived=in_force(waivers, each.failure.finding)) for each in failures]


def _part_histories(
    runs: Sequence[StoredRun], table: _Table, failures: Sequence[OpenFailure], ids: Sequence[str]
) -> Iterator[PartHistory]:
    lying_on: dict[str, list[tuple[Status, str]]] = {}
    for each in failures:
        named: dict[Status, list[str]] = {"failed": each.failure.failed, "suspect": each.failure.suspects}
        for status, parts in named.items():
            for part in parts:
                lying_on.setdefault(part, []).append(
                    ("waived" if each.waived else status, each.failure.finding.id)
                )
    verified = (table.seen == Seen.VERIFIED) & _may_vouch([run.summary for run in runs])[:, None]
    for each in failures:  # a run may pass by itself a part that has fallen, or whose fault it cannot see
        verified[runs.index(each.run) :, table.columns([*each.failure.failed, *each.failure.suspects])] = (
            False
        )
    last_verified, last_marked = _last(verified), _last(table.seen == Seen.MARKED)
    last_tested = _last((table.measured > 0) | verified | (table.seen == Seen.TESTED))
    recent = recent_since(float(table.time[-1]))[0]
    for part, column in zip(ids, table.columns(ids).tolist(), strict=True):
        row, own = last_verified[column], lying_on.get(part, [])
        status = "not_verified" if row < 0 else "stale" if table.time[row] < recent else "verified"
        if own:
            status = min((status for status, _ in own), key=STATUSES.index)
        elif last_marked[column] > row:
            status = "suspect"
        figure, line = (float(of[row, column]) if row >= 0 else 0.0 for of in (table.measured, table.line))
        rows = np.flatnonzero(table.measured[:, column] > 0)
        rows = rows[table.method[rows] == _usual(table.method[rows])]
        yield PartHistory(
            part,
            status,
            tuple(dict.fromkeys(finding for _, finding in own)),
            float(table.time[last_tested[column]]) or None if last_tested[column] >= 0 else None,
            float(table.time[row]) if row >= 0 else None,
            str(runs[row].folder) if row >= 0 else None,
            figure or None,
            min(figure / line, 1.0) if figure and line else None,
            _trend(table.measured[rows, column]),
            table.time[rows],
            table.measured[rows, column],
        )


def _may_vouch(summaries: Sequence[Summary]) -> Bools:
    """Tell whether each run used a transport that shows all that any run's contract asks for."""
    wanted = {summary.contract_transport for summary in summaries if summary.contract_transport}
    return np.array([wanted.issubset(summary.counts_for) for summary in summaries])


def _last(chosen: Bools) -> list[int]:
    """Return each column's last chosen row, or -1."""
    return list(np.where(chosen.any(axis=0), len(chosen) - 1 - chosen[::-1].argmax(axis=0), -1).tolist())


def _usual(methods: Ints) -> int:
    """Return the method of most of the latest runs, so that a trend follows a lasting change of method."""
    return int(np.bincount(methods[-2 * TREND_RUNS :], minlength=1).argmax())


def _trend(figures: Floats) -> float | None:
    count = min(TREND_RUNS, len(figures) // 2)
    return float(np.median(figures[-count:]) / np.median(figures[:count])) - 1 if count else None
