"""Compare each part with its own bandwidth in an earlier run.

One run compares a part with its peers, so it cannot see a loss that they all share. Here a part has drifted
if it has less than `peer_warn` of its earlier bandwidth left, and the fall is well beyond the scatter between
the two runs. The test is a z-test on the median logarithm of the ratios. It takes the scatter from the
differences between neighbours, which a loss common to a rail or to the cluster leaves unchanged.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from topodiag.analysis.analyzers.collectives import family, has_failed
from topodiag.analysis.requirement import load_of
from topodiag.analysis.result import LinkStatus, Result
from topodiag.arrays import Bools, Floats, Ints, quantiles
from topodiag.capabilities import capabilities
from topodiag.core.findings import Finding, is_of_a_group, lies_in_trunks
from topodiag.core.parts import MOST, levels
from topodiag.journal.records import Launch
from topodiag.topology.fabric import Crosses, Fabric

SIGMAS = 6.0
"""High enough for one endpoint in 100,000, with tails heavier than the normal distribution's."""
FEWEST_HASHED_FLOWS = 256
"""A bisection over hashed or fixed routes varies with its collisions; of this many endpoints, by about 3%."""
_NEIGHBOURS_MEDIAN = 0.954
"""The median distance between two normal samples, in standard deviations."""
_FEWEST_BYTES = 2**16
ACTION = "look at what changed between the runs: firmware, drivers, NCCL's settings, other traffic"


@dataclass(frozen=True)
class Drift:
    """The parts that have become slower, and what could not be compared."""

    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()


def find_drift(before: Result, after: Result) -> Drift:
    """Return a finding for each part that has fallen from its own earlier bandwidth."""
    was, now = before.launch, after.launch
    if not all(len(run.flows.src) or run.collectives for run in (before, after)):
        return Drift()
    if was.transport != now.transport:
        return Drift(
            notes=(f"speeds were not compared: one run used {was.transport}, the other {now.transport}",)
        )
    runs = _Runs(before, after)
    findings = list(runs.nics())
    if not capabilities(now.transport).in_host_memory:  # or a pair inside a node crosses no link
        findings += runs.inside_nodes()
    if not findings and not any(finding.severity == "fail" for finding in after.findings):
        findings += runs.bisection()  # any slow part lowers it, so it is news only if there is none
    findings = list({finding.id: finding for finding in (*runs.groups(), *findings)}.values())
    if findings and (unlike := _unlike_loads(was, now)):
        note = f"a fall in speed only warns, since the runs differ in {', '.join(unlike)}"
        return Drift(tuple(replace(finding, severity="warn") for finding in findings), (note,))
    return Drift(tuple(findings))


def _unlike_loads(was: Launch, now: Launch) -> list[str]:
    """Return the differences in how two runs measured that would change a healthy part's bandwidth."""
    one, other = ({**load_of(run), "share_gpu": bool(run.settings.get("share_gpu"))} for run in (was, now))
    unlike = [f"--{name.replace('_', '-')}" for name in one | other if one.get(name) != other.get(name)]
    # A bisection loads both directions at once.
    if (was.command == "bisection") != (now.command == "bisection"):
        unlike.insert(0, "their command")
    return unlike


class _Bandwidths:
    """The earlier and the later bandwidths of some parts, in an order in which neighbours are alike."""

    def __init__(self, was: Floats, now: Floats, threshold: float, order: Ints | None = None) -> None:
        self.was, self.now = was, now
        self.known: Bools = (was > 0) & (now > 0)
        self._change = np.log(np.where(self.known, now, 1) / np.where(self.known, was, 1))
        self._limit = np.log(max(threshold, 1e-9))
        in_order = self._change[self.known] if order is None else self._change[order][self.known[order]]
        steps = np.abs(np.diff(in_order))
        # With two or three parts, one that fell would be taken for scatter.
        self._sigma = float(np.median(steps)) / _NEIGHBOURS_MEDIAN if len(steps) > 2 else 0.0

    def fell(self, members: Ints) -> bool:
        """Tell whether these parts fell together, by more than the threshold and the scatter allow."""
        change = self._change[members]
        beyond_scatter = -SIGMAS * self._sigma / np.sqrt(len(members))
        return bool(
            np.median(change) < min(self._limit, beyond_scatter) and self.lower(members).mean() > MOST
        )

    def lower(self, members: Ints) -> Bools:
        """Return whether each part is at least half way to the threshold."""
        return np.asarray(self._change[members] < self._limit / 2)

    def finding(self, kind: str, target: str, members: Ints, what: str, endpoints: Sequence[int]) -> Finding:
        """Word the fall of some parts as one finding."""
        was, now = float(np.median(self.was[members])), float(np.median(self.now[members]))
        return fall_finding(kind, target, what, was, now, endpoints)


def fall_finding(
    kind: str, target: str, what: str, was: float, now: float, endpoints: Sequence[int]
) -> Finding:
    """Return the finding that a bandwidth has fallen."""
    was, now = float(was), float(now)
    summary = f"{what} fell from {was:.3g} to {now:.3g} GB/s"
    return Finding(
        kind,
        target,
        "fail",
        summary,
        ACTION,
        ratio=now / was,
        measured=now,
        expected=was,
        endpoints=tuple(endpoints),
    )


class _Runs:
    """Two runs' bandwidths, in the later one's topology."""

    def __init__(self, before: Result, after: Result) -> None:
        self._before, self._after, self._fabric = before, after, Fabric(after.topology)
        self._threshold = max(run.topology.marks.peer_warn for run in (before, after))
        self._earlier = np.array([before.topology.index.get(label, -1) for label in after.topology.labels])

    def nics(self) -> Iterator[Finding]:
        """Yield the parts whose endpoints became slower."""
        was, expected = map(self._of_earlier, (own_bandwidths(self._before), self._before.endpoints.expected))
        return slower_endpoints(self._after, self._fabric, was, expected, self._threshold)

    def inside_nodes(self) -> Iterator[Finding]:
        """Yield the parts that became slower between a node's own GPUs."""
        was = self._of_earlier(local_figures(self._before))
        return slower_inside_nodes(self._after, self._fabric, was, self._threshold)

    def bisection(self) -> Iterator[Finding]:
        """Yield the cluster, if the same endpoints in the same pairing carry less together."""
        before, after = self._before, self._after
        if not (before.bisection and after.bisection) or before.bisection.crosses != after.bisection.crosses:
            return
        launched = after.coverage.launched
        same_job = (
            launched.sum() == before.coverage.launched.sum()
            and (self._of_earlier(before.coverage.launched)[launched] == 1).all()
        )
        same_pairs = before.launch.settings.get("pairing", "auto") == after.launch.settings.get(
            "pairing", "auto"
        )
        if same_job and same_pairs:
            yield from slower_bisection(after, before.bisection.measured, self._threshold)

    def groups(self) -> Iterator[Finding]:
        """Yield the groups whose bus bandwidth fell, in a case that both runs timed on the same members."""
        earlier, later = bus_bandwidths(self._before), bus_bandwidths(self._after)
        index = self._after.topology.index
        for case in (case for case in later if case in earlier):
            shared = [group for group in later[case] if group in earlier[case]]
            was, now = (np.array([side[case][group] for group in shared]) for side in (earlier, later))
            bandwidths = _Bandwidths(was, now, self._threshold)
            for rows in _all_or_each(bandwidths):
                name = f"every {case[0]}" if len(rows) > 1 else shared[rows[0]][0]
                endpoints = sorted({index[label] for row in rows for label in shared[row][1]})
                yield bandwidths.finding("group", name, rows, f"the bus bandwidth of {case[1]}", endpoints)

    def _of_earlier(self, column: Floats | Bools) -> Floats:
        return np.asarray(np.append(column.astype(float), np.nan)[self._earlier])


def slower_endpoints(
    after: Result, fabric: Fabric, was: Floats, expected: Floats, threshold: float
) -> Iterator[Finding]:
    """Yield the fewest parts that account for the endpoints that fell from the bandwidths that they had."""
    topology, now = after.topology, own_bandwidths(after)
    order = np.argsort(fabric.rail_of, kind="stable")
    wide = _Bandwidths(was, now, threshold, order)
    # Healthy pairs can differ by 10%, so an endpoint's lead over its peers may have been chance.
    at_most_expected = np.fmin(was, expected)
    narrow = _Bandwidths(np.where(np.isnan(was), np.nan, at_most_expected), now, threshold, order)
    parts = [*levels(fabric), ("endpoint", np.arange(fabric.n_endpoints), topology.labels)]
    if not after.launch.rails_chosen:
        parts = [level for level in parts if level[0] in ("cluster", "node")]
    # With one partner, either end could be the one that fell.
    several_partners = _partners(after) > 1
    left = wide.known.copy()
    for kind, part_of, names in parts:
        on_one_node = kind in ("node", "endpoint")
        bandwidths = narrow if on_one_node else wide
        lower = np.flatnonzero(left & (part_of >= 0))
        for part in np.unique(part_of[lower[bandwidths.lower(lower)]]).tolist():
            members = np.flatnonzero(left & (part_of == part))
            if on_one_node:
                fits = several_partners[members].all() and (kind == "endpoint" or len(members) > 1)
            else:
                fits = len(np.unique(fabric.node_of[members])) > 1
            if fits and bandwidths.fell(members):
                left[members] = False
                what = "its bandwidth" if kind == "endpoint" else "its endpoints' median bandwidth"
                yield bandwidths.finding(kind, names[part], members, what, members.tolist())


def slower_inside_nodes(
    after: Result, fabric: Fabric, earlier: Floats, threshold: float
) -> Iterator[Finding]:
    """Yield the cluster, or else each node, whose paths between its own GPUs became slower."""
    topology, columns = after.topology, (earlier, _local_bandwidths(after, after.flows.gbytes_per_s))
    both = (columns[0] > 0) & (columns[1] > 0)
    was, now = (quantiles(fabric.node_of[both], c[both], 0.5, len(topology.nodes)) for c in columns)
    bandwidths = _Bandwidths(was, now, threshold)
    for nodes in _all_or_each(bandwidths):
        kind, name = ("cluster", topology.name) if len(nodes) > 1 else ("node", topology.nodes[nodes[0]].name)
        endpoints = np.flatnonzero(both & np.isin(fabric.node_of, nodes)).tolist()
        yield bandwidths.finding(kind, name, nodes, "the bandwidth between a node's own GPUs", endpoints)


def slower_bisection(after: Result, was: float, threshold: float) -> Iterator[Finding]:
    """Yield the cluster, if its bisection bandwidth fell from what the same pairs had."""
    assert after.bisection
    bandwidths, only = (
        _Bandwidths(np.array([was]), np.array([after.bisection.measured]), threshold),
        np.array([0]),
    )
    if bandwidths.fell(only):
        ends = np.flatnonzero(after.coverage.launched).tolist()
        finding = bandwidths.finding("cluster", after.topology.name, only, "the bisection bandwidth", ends)
        collides = after.topology.routing != "adaptive" and after.bisection.crosses in ("spine", "network")
        if collides and len(ends) < FEWEST_HASHED_FLOWS:
            summary = f"{finding.summary}, which colliding routes alone could explain"
            finding = replace(finding, severity="warn", summary=summary)
        yield finding


def local_figures(result: Result) -> Floats:
    """Return what each endpoint had inside its node. A node's lead over its peers may have been chance."""
    flows = result.flows
    return _local_bandwidths(
        result, np.fmin(flows.gbytes_per_s, np.where(flows.expected > 0, flows.expected, np.nan))
    )


def _all_or_each(bandwidths: _Bandwidths) -> list[Ints]:
    """Return all the parts as one, if they fell together, or else each that fell."""
    known = np.flatnonzero(bandwidths.known)
    if len(known) and bandwidths.fell(known):
        return [known]
    return [one for one in known[bandwidths.lower(known)].reshape(-1, 1) if bandwidths.fell(one)]


def own_bandwidths(result: Result) -> Floats:
    """Return each endpoint's GB/s, but NaN where a partner, a shared link or a collision may have set it."""
    fabric, parts = Fabric(result.topology), result.endpoints
    own = parts.status == LinkStatus.OK
    if not result.launch.rails_chosen:  # such a run clears no single NIC, and gives each its node's bandwidth
        own = parts.status <= LinkStatus.OK
    for finding in result.findings:
        traits = finding.traits
        at_hosts = bool(traits.width) and not traits.above_leaves  # a path, of width 0, blames neither end
        if at_hosts and not is_of_a_group(finding) and not lies_in_trunks(fabric, finding):
            own[list(finding.endpoints)] = True
    return np.where(own, parts.measured, np.nan)


def _partners(result: Result) -> Ints:
    """Return how many endpoints of other nodes each endpoint sent to."""
    flows, size = result.flows, len(result.topology.endpoints)
    rows = flows.crosses != Crosses.NODE
    return np.bincount(
        np.unique(flows.src[rows].astype(np.int64) * size + flows.dst[rows]) // size, minlength=size
    )


def _local_bandwidths(result: Result, gbytes_per_s: Floats) -> Floats:
    """Return each endpoint's median over its flows inside its node. Retests outvote a stray reading."""
    flows = result.flows
    rows = (flows.crosses == Crosses.NODE) & (flows.gbytes_per_s > 0)
    return quantiles(flows.src[rows], gbytes_per_s[rows], 0.5, len(result.topology.endpoints))


_Group = tuple[str, frozenset[str]]


def bus_bandwidths(result: Result) -> dict[tuple[object, ...], dict[_Group, float]]:
    """Return, for each case that was timed, the best bus bandwidth of each group, known by its members."""
    labels = result.topology.labels
    cases: dict[tuple[object, ...], dict[_Group, float]] = {}
    largest = max((row.size_bytes for row in result.collectives), default=0)
    for row in result.collectives:
        timed = row.judged or row.size_bytes == largest
        if timed and row.size_bytes >= _FEWEST_BYTES and not has_failed(row):
            case = family(row), row.op, row.dtype, row.redop, row.in_place, row.variant, row.size_bytes
            group, groups = (
                (row.group, frozenset(labels[i] for i in row.endpoints)),
                cases.setdefault(case, {}),
            )
            groups[group] = max(row.busbw, groups.get(group, 0.0))
    return cases
