"""Lay several runs' figures over one topology, so that a sign-off is drawn like a single run."""

from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np

from topodiag.analysis.diagnosis.edges import untested
from topodiag.analysis.latency.table import Latencies
from topodiag.analysis.result import Coverage, Finding, Flows, LinkStatus, Parts, Result
from topodiag.analysis.signoff.model import SignedRun
from topodiag.arrays import Bools, Ints
from topodiag.journal.records import CollectiveRow
from topodiag.topology.fabric import Crosses, cables_in
from topodiag.topology.model import Topology

COMMAND = "sign-off"


def joined_result(cluster: Topology, runs: Sequence[SignedRun]) -> Result:
    """Return the findings that stand, with each part's latest figures. `runs` has the earliest first."""
    placed = [_Placed(run.result, cluster) for run in runs]
    sending = [each for each in placed if each.result.coverage.measured.any()]
    main = _widest([each for each in sending if len(each.result.flows.src)] or sending or placed)
    launch = replace(
        main.result.launch,
        command=COMMAND if sending else main.result.launch.command,
        time=max(run.result.launch.time for run in runs),
        simulated=any(run.result.launch.simulated for run in runs),
    )
    coverage = _coverage(sending or placed, main)
    findings = [each.finding(finding) for each in placed for finding in each.result.findings]
    timed = [each for each in placed if each.result.timeline]
    with_latency = [each for each in placed if each.result.latencies]
    bisections = [each for each in sending if each.result.bisection]
    return Result(
        cluster,
        replace(launch, endpoints=tuple(np.flatnonzero(coverage.launched).tolist()), ranks=()),
        _flows(placed, main),
        _parts(placed, "links", len(cluster.cables)),
        _parts(placed, "endpoints", len(cluster.endpoints)),
        coverage,
        tuple(sorted(findings, key=lambda finding: finding.severity != "fail")),
        bisection=_widest(bisections).result.bisection if bisections else None,
        curves=next((each.result.curves for each in reversed(placed) if each.result.curves), ()),
        timeline=_widest(timed).result.timeline if timed else (),
        collectives=_collectives(placed),
        latencies=_widest(with_latency).latencies() if with_latency else None,
    )


class _Placed:
    """A run's result, and where its endpoints and cables are in the cluster's topology; -1 for nowhere."""

    def __init__(self, result: Result, cluster: Topology) -> None:
        self.result, self._size = result, len(cluster.endpoints)
        self.endpoints: Ints = np.array([cluster.index.get(name, -1) for name in result.topology.labels], int)
        self.links: Ints = cables_in(result.topology, cluster)

    def finding(self, finding: Finding) -> Finding:
        ends, cables = self.endpoints[list(finding.endpoints)], self.links[list(finding.cables)]
        return replace(
            finding, endpoints=tuple(ends[ends >= 0].tolist()), cables=tuple(cables[cables >= 0].tolist())
        )

    def latencies(self) -> Latencies:
        """Return the run's latencies, less the weak ones of findings that no longer stand."""
        table, blamed = self.result.latencies, self.blamed("endpoints")
        assert table
        moved = replace(table, src=self.endpoints[table.src], dst=self.endpoints[table.dst])
        rows = (~table.weak | blamed[table.src] | blamed[table.dst]) & (moved.src >= 0) & (moved.dst >= 0)
        return Latencies(*(getattr(moved, field.name)[rows] for field in fields(Latencies)))

    def mask(self, chosen: Bools) -> Bools:
        return np.isin(np.arange(self._size), self.endpoints[chosen])

    def blamed(self, column: str) -> Bools:
        """Return whether a finding that stands lies on each of the run's own `endpoints` or `links`."""
        own = [i for f in self.result.findings for i in (f.cables if column == "links" else f.endpoints)]
        return np.isin(np.arange(len(getattr(self, column))), own)


def _widest(placed: Sequence[_Placed]) -> _Placed:
    """Return the run on the most endpoints; of equals, the latest."""
    return max(reversed(placed), key=lambda each: int(each.result.coverage.launched.sum()))


def _coverage(placed: Sequence[_Placed], main: _Placed) -> Coverage:
    """Count every endpoint that any run reached, but only the sensitivity of the runs on all of them."""
    launched, measured = (
        np.logical_or.reduce([each.mask(getattr(each.result.coverage, column)) for each in placed])
        for column in ("launched", "measured")
    )
    smallest: dict[str, float] = {}
    loads: dict[str, float] = {}
    for coverage in (each.result.coverage for each in placed):
        if coverage.launched.sum() >= main.result.coverage.launched.sum():
            for kind, loss in coverage.smallest_loss.items():
                smallest[kind] = min(loss, smallest.get(kind, loss))
        for leaf, load in coverage.uplink_load.items():
            loads[leaf] = max(load, loads.get(leaf, load))
    return replace(
        main.result.coverage, launched=launched, measured=measured, smallest_loss=smallest, uplink_load=loads
    )


def _parts(placed: Sequence[_Placed], column: str, size: int) -> Parts:
    """Give each part its latest reading, or the one behind a finding that stands on it."""
    joined = untested(size)
    for standing in (False, True):
        for each in placed:
            own, where = getattr(each.result, column), getattr(each, column)
            if standing:
                rows = each.blamed(column) & (where >= 0) & (own.status > LinkStatus.OK)
                rows &= own.status >= joined.status[where] if size else False
            else:  # an alarm with no finding left behind it has been cleared
                rows = (where >= 0) & (own.status == LinkStatus.OK)
            for name in (field.name for field in fields(Parts)):
                getattr(joined, name)[where[rows]] = getattr(own, name)[rows]
    return joined


def _flows(placed: Sequence[_Placed], main: _Placed) -> Flows:
    """Return the flows from the widest run on. Weak ones, of any run, stay while their finding stands."""
    tables, n_rounds = [], 0
    for place, each in enumerate(placed):
        flows, blamed = each.result.flows, each.blamed("endpoints")
        src, dst = each.endpoints[flows.src], each.endpoints[flows.dst]
        stands = blamed[flows.src] | blamed[flows.dst]
        if any(not finding.endpoints for finding in each.result.findings):
            stands |= flows.crosses == Crosses.SPINE
        rows = np.where(flows.weak, stands, place >= placed.index(main)) & (src >= 0) & (dst >= 0)
        moved = replace(flows, round=flows.round + n_rounds, src=src, dst=dst)
        tables.append([getattr(moved, field.name)[rows] for field in fields(Flows)])
        n_rounds += int(flows.round.max(initial=-1)) + 1
    return Flows(*map(np.concatenate, zip(*tables, strict=True)))


def _collectives(placed: Sequence[_Placed]) -> tuple[CollectiveRow, ...]:
    """Return the latest rows of each case, and the earlier ones on which a finding stands."""
    latest: dict[tuple[object, ...], list[CollectiveRow]] = {}
    kept = []
    for each in placed:
        own: dict[tuple[object, ...], list[CollectiveRow]] = {}
        blamed = each.blamed("endpoints")
        for row in each.result.collectives:
            ends, wrong = (
                tuple(each.endpoints[list(e)].tolist()) for e in (row.endpoints, row.wrong_endpoints)
            )
            if -1 in ends:
                continue
            moved = replace(row, endpoints=ends, wrong_endpoints=wrong)
            if blamed[list(row.endpoints)].any():
                kept.append(moved)
            else:
                own.setdefault((row.group, ends, row.op, row.dtype, row.redop, row.variant), []).append(moved)
        latest |= own
    return (*kept, *(row for rows in latest.values() for row in rows))
