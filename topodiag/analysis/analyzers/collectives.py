"""Collectives: name the groups that were wrong, slow or unfinished, and choose which to run again.

A group is compared with its peers, the groups of the same shape. A slow one is run twice more under the same
load, on new communicators, and then alone. It counts as slow only if its best run is under its peers' worst,
and it is slow alone as well. Where a slow node and a slow rail share one endpoint, that endpoint is named.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from statistics import median_high

import numpy as np

from topodiag.analysis.analyzer import Evidence, Item, RunState, Step, StepAnalyzer
from topodiag.analysis.diagnosis.tuning import OVER_LINE_RATE
from topodiag.analysis.result import Result
from topodiag.analysis.wording import listed
from topodiag.capabilities import capabilities
from topodiag.core.findings import Finding, gravity, placed
from topodiag.hostrange import abridge
from topodiag.journal.records import CollectiveRound, CollectiveRow, Launch, Status
from topodiag.messages import counted
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Marks
from topodiag.units import format_size

MOST_OLD_GROUPS = 1_000
"""The rows that went wrong, and are kept from before each step's last cycle."""
ALONE = 3
"""The attempt in which a suspect and a healthy group each run alone. Those before it are under full load."""
_MOST_ROUNDS_ALONE = 8
_FEWEST_BYTES = 2**16
_SHORTEST_US = 100.0
"""A smaller or shorter operation measures the hosts' latency, and not a path's bandwidth."""
_MOST_EVIDENCE = 6
_MPI_PATH = "MPI chose the collectives' path, so they do not show that the rails carry traffic"
_ENDINGS = {Status.NO_CONNECTION: "could not connect for", Status.TIMED_OUT: "did not finish"}
_NARROW_DOWN = "one member is enough to hold up a group: run `topodiag diagnose` to find which"
_NODE_ACTION = "check the node's NVLinks, PCIe links and GPU clocks (nvidia-smi nvlink -s, nvidia-smi -q)"
_ENDPOINT_ACTION = "check this GPU, its PCIe link and its NIC; `topodiag diagnose` tests its cable"


class Collectives(StepAnalyzer):
    """Every round of groups. Each step is analyzed by itself."""

    reads = Evidence.COLLECTIVES

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._latest: dict[int, Sequence[CollectiveRow]] = {}
        self._bad: list[CollectiveRow] = []

    def add(self, item: Item) -> None:
        """Analyze a step's collectives, repeats included. Other tools' rows are only shown."""
        if not isinstance(item, Step) or not item.collectives:
            return
        state, tested = self.state, np.zeros(self.fabric.n_endpoints, bool)
        rows = [row for round_ in item.collectives if not round_.key.attempt for row in round_.rows]
        bad = [row for row in self._latest.get(item.number, ()) if row.wrong or row.status != Status.OK]
        self._bad += bad[: MOST_OLD_GROUPS - len(self._bad)]
        self._latest[item.number] = rows
        for members in map(list, {row.endpoints for row in rows}):
            tested[members] = True
            state.crossed_a_cable |= len(set(self.fabric.node_of[members].tolist())) > 1
        state.measured |= tested
        place = state.add_to_timeline(item, item.collectives[0].time, tested)
        if capabilities(item.launch.transport).collectives:
            self._analyze(item, place)

    def with_measurements(self, result: Result) -> Result:
        """Add each step's latest rows, and the earlier ones that went wrong."""
        return replace(
            result, collectives=(*self._bad, *(row for rows in self._latest.values() for row in rows))
        )

    def _analyze(self, step: Step, place: int) -> None:
        fabric, launch, rounds = self.fabric, step.launch, step.collectives
        transport, labels = capabilities(launch.transport), fabric.topology.labels
        rows = [row for round_ in rounds for row in round_.rows]
        speeds, wording = _GroupSpeeds(fabric, launch, rounds), _GroupWording(fabric, launch)
        stalled = {n.target for round_ in rounds for n in round_.notices if n.kind == "stall"}
        failed = [r for r in rows if has_failed(r) and stalled.isdisjoint(labels[e] for e in r.endpoints)]
        by_family: dict[str, list[Finding]] = defaultdict(list)
        for name, finding in wording.failures([row for row in failed if row.variant is None], rows):
            by_family[name].append(finding)
        for slow in speeds.slow():
            if slow.slow_throughout:
                by_family[family(slow.row)].append(wording.slowness(slow))
        by_family = {name: _merged(findings) for name, findings in by_family.items()}
        crossings = _crossings(fabric, by_family) if transport.chooses_rail else []
        findings = [*_corruptions(fabric, rows), *_one_for_each_cause(crossings, by_family)]
        self.state.history.add_unscored(findings, place, step.finished)

        notes = list(speeds.notes())
        if transport.uses_mpi and len(set(fabric.node_of[list(launch.endpoints)].tolist())) > 1:
            notes.append(_MPI_PATH)
        incomplete = [
            f"{row.group} {_ending(row)} under the variant {row.variant} ({row.detail})"
            for row in {row.variant: row for row in failed if row.variant}.values()
        ]
        if row := next(off_the_rails(fabric, rows), None):
            incomplete.append(
                f"{row.op} on {row.group} ran faster than its nodes' line rate allows, so it did not cross "
                "the rails; keep the transport off shared memory and other networks, or correct the "
                "topology's speeds and NVLink domains"
            )
        self.add_notes(step.number, step.finished, notes, incomplete)


def family(row: CollectiveRow) -> str:
    """Return the grouping that a row's group came from, such as `rail` or `rows:2`."""
    kind = row.group.partition(":")[0]
    return row.group.partition("[")[0] if kind in ("rows", "columns", "ranks") else kind


def has_failed(row: CollectiveRow) -> bool:
    """Tell whether a row's group never finished."""
    return row.status not in (Status.OK, Status.CORRUPT)


def loads_the_network(fabric: Fabric, row: CollectiveRow) -> bool:
    """Tell whether a row moved large messages between nodes, or else the cluster is one node."""
    several_nodes = len(set(fabric.node_of[list(row.endpoints)].tolist())) > 1
    apart = several_nodes or len(fabric.topology.nodes) == 1
    return apart and row.size_bytes >= _FEWEST_BYTES and not has_failed(row)


def off_the_rails(fabric: Fabric, rows: Iterable[CollectiveRow]) -> Iterator[CollectiveRow]:
    """Yield the rows that were too fast for the network.

    Whatever the algorithm, each node or NVLink domain must send or receive half of the bus bandwidth.
    """
    line = np.bincount(fabric.domain_of, fabric.line_gbytes_per_s)
    for row in rows:
        if row.size_bytes >= _FEWEST_BYTES and not has_failed(row):
            domains = np.unique(fabric.domain_of[list(row.endpoints)])
            if len(domains) > 1 and row.busbw > 2 * OVER_LINE_RATE * line[domains].max():
                yield row


@dataclass(frozen=True)
class Repeat:
    """Groups to run again at the same time, in the cases and at the size of these rows."""

    groups: tuple[str, ...]
    rows: tuple[CollectiveRow, ...]


def plan_repeats(
    fabric: Fabric, launch: Launch, rounds: Sequence[CollectiveRound], attempt: int
) -> list[Repeat]:
    """Return the rounds of an attempt, from 1, given those before it; none once all is settled."""
    if attempt > ALONE:
        return []
    suspects_by_family: dict[str, list[_Slowness]] = defaultdict(list)
    for slow in _GroupSpeeds(fabric, launch, rounds).slow():
        if slow.slow_under_load and len(slow.busbws) == attempt:
            suspects_by_family[family(slow.row)].append(slow)
    repeats = []
    for name, slows in suspects_by_family.items():
        if attempt < ALONE:
            batches = [[row.group for round_ in rounds for row in round_.rows if family(row) == name]]
        else:
            suspects = list(dict.fromkeys(slow.row.group for slow in slows))
            n_rounds = 1 if name == "node" else min(len(suspects), _MOST_ROUNDS_ALONE)
            batches = [[slow.typical for slow in slows], *(suspects[i::n_rounds] for i in range(n_rounds))]
        rows = tuple(slow.row for slow in slows)
        repeats += [Repeat(tuple(dict.fromkeys(batch)), rows) for batch in batches]
    return repeats


@dataclass(frozen=True)
class _Slowness:
    """A group that was slower than its peers in one case."""

    row: CollectiveRow
    """Its first run."""
    ratio: float
    """Its best against its peers, over all the runs."""
    busbws: tuple[float, ...]
    usual_busbw: float
    n_peers: int
    typical: str
    """One of its peers that was not slow."""
    slow_under_load: bool
    ran_alone: bool
    slow_throughout: bool


def reporting_threshold(marks: Marks, launch: Launch) -> float:
    """Return the share of its like under which a group is reported."""
    # Ranks that take turns on a CPU or a GPU differ by more than the threshold for a warning.
    noisy = capabilities(launch.transport).uses_mpi or launch.settings.get("share_gpu")
    return marks.peer_fail if noisy else marks.peer_warn


class _GroupSpeeds:
    """One step's groups, sorted into those that should be equally fast."""

    def __init__(self, fabric: Fabric, launch: Launch, rounds: Sequence[CollectiveRound]) -> None:
        self._fabric, self._through_mpi = fabric, capabilities(launch.transport).uses_mpi
        self._threshold = reporting_threshold(fabric.topology.marks, launch)
        self._shapes: dict[tuple[int, ...], Hashable] = {}
        peer_sets: dict[Hashable, dict[int, dict[str, CollectiveRow]]] = defaultdict(
            lambda: defaultdict(dict)
        )
        self._uncompared: dict[str, str] = {}
        """The groupings whose speed is shown but not compared, each with the reason."""
        for round_ in rounds:
            for row in round_.rows:
                if row.judged and row.variant is None and self._is_comparable(row):
                    like = (family(row), self._shape(row), row.op, row.dtype, row.redop, row.in_place)
                    peer_sets[like][round_.key.attempt][row.group] = row
        self._peer_sets = [runs for runs in peer_sets.values() if self._has_peers(list(runs[0].values()))]
        for runs in self._peer_sets:
            self._uncompared.pop(family(next(iter(runs[0].values()))), None)

    def slow(self) -> Iterator[_Slowness]:
        """Yield whatever was slow in its first run, with what became of it."""
        for runs in self._peer_sets:
            usual = median_high(row.busbw for row in runs[0].values())
            suspects = {name for name, row in runs[0].items() if row.busbw < self._threshold * usual}
            typical = next(name for name, row in runs[0].items() if row.busbw == usual)
            healthy = {
                at: [r.busbw for g, r in rows.items() if g not in suspects] for at, rows in runs.items()
            }
            usuals = {attempt: median_high(busbws) for attempt, busbws in healthy.items() if busbws}
            usuals[0] = usual
            for name in (name for name in runs[0] if name in suspects):
                own = {
                    attempt: runs[attempt][name].busbw for attempt in sorted(usuals) if name in runs[attempt]
                }
                loaded = [attempt for attempt in own if attempt < ALONE]
                under_load = max(own[a] for a in loaded) / min(usuals[a] for a in loaded)
                ratio = max(under_load, own[ALONE] / usuals[ALONE]) if ALONE in own else under_load
                yield _Slowness(
                    runs[0][name],
                    ratio,
                    tuple(own.values()),
                    usual,
                    len(runs[0]) - 1,
                    typical,
                    slow_under_load=under_load < self._threshold,
                    ran_alone=ALONE in own,
                    slow_throughout=ratio < self._threshold and len(own) > ALONE,
                )

    def notes(self) -> Iterator[str]:
        """Say what was not compared, and what was slow without being named."""
        notes = defaultdict(list)
        for name, reason in self._uncompared.items():
            notes[f"speed shown but not compared, as {reason}"].append(name)
        slows = list(self.slow())
        named = {slow.row.group for slow in slows if slow.slow_throughout}
        for slow in slows:
            if slow.row.group not in named:
                notes[_why_not_named(slow)].append(slow.row.group)
        for words, names in notes.items():
            yield f"{listed(list(dict.fromkeys(names)))}: {words}"

    def _is_comparable(self, row: CollectiveRow) -> bool:
        if self._through_mpi and family(row) == "rail":
            self._uncompared["rail"] = "MPI chooses its own NICs"
        elif self._through_mpi and len(set(self._fabric.node_of[list(row.endpoints)])) == 1:
            self._uncompared[family(row)] = "MPI measures only host memory inside a node"
        else:
            return True
        return False

    def _has_peers(self, rows: Sequence[CollectiveRow]) -> bool:
        if not rows:
            return False
        size_bytes, time_us = median_high(r.size_bytes for r in rows), median_high(r.time_us for r in rows)
        if len(rows) < 2:
            self._uncompared.setdefault(family(rows[0]), "no other group is like it")
        elif size_bytes < _FEWEST_BYTES or time_us < _SHORTEST_US:
            self._uncompared[family(rows[0])] = "the size is too small to show bandwidth; raise --size"
        else:
            return True
        return False

    def _shape(self, row: CollectiveRow) -> Hashable:
        """Return what groups must share to be equally fast."""
        if row.endpoints not in self._shapes:
            fabric, ends = self._fabric, list(row.endpoints)
            nodes = fabric.node_of[ends].tolist()
            # Inside a node, the way between GPUs depends on which they are. Beyond it, on the wiring.
            way: Hashable = tuple(fabric.rail_of[ends].tolist()) if family(row) != "node" else ()
            if len(set(nodes)) > 1:
                way = tuple(
                    len(set(of[ends].tolist())) for of in (fabric.rail_of, fabric.leaf_of, fabric.domain_of)
                )
            line_rates = frozenset(rate for rate in fabric.line_gbytes_per_s[ends].tolist() if rate > 0)
            self._shapes[row.endpoints] = (tuple(sorted(Counter(nodes).values())), way, line_rates)
        return self._shapes[row.endpoints]


def _why_not_named(slow: _Slowness) -> str:
    if not slow.slow_under_load:
        return "slow once but not when repeated, which is no fault"
    if slow.ran_alone:
        return "slow only while the other groups ran; `topodiag bisection` tests the links that they share"
    return "slow, but the repeats that would confirm it were not run"


class _GroupWording:
    """Describes a group's fault as that of its node or rail, where the transport allows it."""

    def __init__(self, fabric: Fabric, launch: Launch) -> None:
        self._topology, self._knows_rails = fabric.topology, capabilities(launch.transport).chooses_rail

    def failures(
        self, failed: Sequence[CollectiveRow], rows: Sequence[CollectiveRow]
    ) -> Iterator[tuple[str, Finding]]:
        """Yield each failed group's grouping and finding; one finding if all of a grouping failed."""
        for name in dict.fromkeys(map(family, failed)):
            own = [row for row in failed if family(row) == name]
            findings = [self._finding(row, _ending(row), 0.0, row.detail) for row in own]
            if 1 < len(own) == len({row.group for row in rows if family(row) == name}):
                whole = replace(own[0], group=f"every {name}", endpoints=sum((r.endpoints for r in own), ()))
                action = "check the site's settings; `topodiag diagnose` tests each endpoint"
                findings = [replace(self._finding(whole, _ending(whole), 0.0, whole.detail), action=action)]
            yield from ((name, finding) for finding in findings)

    def slowness(self, slow: _Slowness) -> Finding:
        """Return the finding for a group that was slow every time."""
        row, runs = slow.row, ", ".join(f"{busbw:.3g}" for busbw in slow.busbws)
        summary = f"runs {row.op} at {slow.ratio:.0%} of the speed of its like"
        evidence = (
            f"{_case(row)}: busbw {runs} GB/s, the last time alone, "
            f"against {slow.usual_busbw:.3g} for {counted(slow.n_peers, 'like group')}"
        )
        finding = self._finding(row, summary, slow.ratio, evidence)
        return replace(
            finding,
            severity="fail" if slow.ratio < self._topology.marks.peer_fail else "warn",
            measured=slow.ratio * slow.usual_busbw,
            expected=slow.usual_busbw,
            confirmed=not finding.candidates,
        )

    def _finding(self, row: CollectiveRow, summary: str, ratio: float, evidence: str) -> Finding:
        ends = tuple(dict.fromkeys(row.endpoints))
        nodes = tuple(dict.fromkeys(self._topology.endpoints[end].node for end in ends))
        finding = Finding(
            "group",
            row.group,
            "fail",
            f"the group {summary}",
            _NARROW_DOWN,
            ratio=ratio,
            evidence=(f"{row.group}: {evidence}",),
            candidates=tuple(self._topology.labels[end] for end in ends) if self._knows_rails else nodes,
            endpoints=ends,
        )
        if len(nodes) == 1:
            action = _NODE_ACTION if self._knows_rails else "check the node's processes and its kernel log"
            summary = f"a group inside it {summary}"
            return replace(
                finding, kind="node", target=nodes[0], summary=summary, action=action, candidates=()
            )
        if family(row) == "rail" and self._knows_rails:
            return replace(
                finding, kind="rail", target=row.group[len("rail:") :], summary=f"its group {summary}"
            )
        if family(row) in ("rail", "leaf") and not self._knows_rails:
            return replace(finding, target=abridge(nodes))
        return finding


def _case(row: CollectiveRow) -> str:
    words = (
        row.op,
        "of",
        format_size(row.size_bytes),
        row.dtype,
        row.redop,
        "in place" if row.in_place else "",
    )
    case = " ".join(filter(None, words))
    return f"{case} under {row.variant}" if row.variant else case


def _ending(row: CollectiveRow) -> str:
    return f"{_ENDINGS.get(Status(row.status), 'failed in')} {row.op}"


def _with_evidence(finding: Finding, other: Finding) -> Finding:
    evidence = tuple(dict.fromkeys((*finding.evidence, *other.evidence)))[:_MOST_EVIDENCE]
    return replace(finding, evidence=evidence)


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    """Keep the gravest finding of each name, with the others' evidence."""
    kept: dict[str, Finding] = {}
    for finding in sorted(findings, key=gravity, reverse=True):
        kept[finding.id] = _with_evidence(kept.get(finding.id, finding), finding)
    return list(kept.values())


def _crossings(fabric: Fabric, by_family: dict[str, list[Finding]]) -> list[Finding]:
    """Return the endpoints where bad nodes and bad rails meet, unless there are several of both."""
    for one, other in combinations(sorted(by_family, key=lambda name: name not in ("node", "rail")), 2):
        if min(len(by_family[one]), len(by_family[other])) > 1:
            continue
        pairs = [
            (a, b, set(a.endpoints) & set(b.endpoints)) for a in by_family[one] for b in by_family[other]
        ]
        pairs = [pair for pair in pairs if pair[2]]
        if pairs and all(len(shared) == 1 for _, _, shared in pairs):
            # A group that meets a bad group at every one of its members is the cause itself.
            whole = any(set(f.endpoints) <= set().union(*(p[2] for p in pairs)) for f in pairs[0][:2])
            return [] if whole else [_crossing(fabric, a, b, shared.pop()) for a, b, shared in pairs]
    return []


def _crossing(fabric: Fabric, a: Finding, b: Finding, endpoint: int) -> Finding:
    graver, other = sorted((a, b), key=gravity, reverse=True)
    like = replace(
        _with_evidence(graver, other),
        summary=f"the only member that {a.id} and {b.id} share, and both groups "
        + ("are slow" if a.ratio and b.ratio else "are slow or fail"),
        action=_ENDPOINT_ACTION,
        confirmed=bool(a.ratio and b.ratio),  # slow groups were repeated; failed ones were not
    )
    return placed(fabric, "endpoint", fabric.topology.labels[endpoint], [endpoint], like)


def _one_for_each_cause(crossings: Sequence[Finding], by_family: dict[str, list[Finding]]) -> list[Finding]:
    """Fold a group into a narrower finding that it overlaps. Nodes and rails do not explain each other."""
    kept = list(crossings)
    groups = _merged(finding for findings in by_family.values() for finding in findings)
    at = {end: place for place, finding in enumerate(kept) for end in finding.endpoints}
    for finding in sorted(groups, key=lambda f: (f.kind == "group", len(f.endpoints))):
        near = (at[end] for end in finding.endpoints if end in at)
        cause = next((place for place in near if _explains(kept[place], finding)), None)
        if cause is None:
            at = dict.fromkeys(finding.endpoints, len(kept)) | at
            kept.append(finding)
        else:
            kept[cause] = _with_evidence(kept[cause], finding)
    return kept


def _explains(cause: Finding, symptom: Finding) -> bool:
    if cause.severity == "warn" and symptom.severity == "fail":
        return False
    return cause.kind == "endpoint" or symptom.kind == "group"


def _corruptions(fabric: Fabric, rows: Iterable[CollectiveRow]) -> list[Finding]:
    """Name each sole holder of wrong elements. Where several hold them, any member may be the cause."""
    labels = fabric.topology.labels
    kept: list[Finding] = []
    at: dict[int, int] = {}
    for row in sorted((r for r in rows if r.wrong_endpoints), key=lambda r: len(r.wrong_endpoints)):
        first, *others = row.wrong_endpoints
        suspects = tuple(dict.fromkeys(row.endpoints)) if others else (first,)
        finding = Finding(
            "corruption",
            labels[first],
            "fail",
            f"{row.op} gave a wrong element: {row.detail}",
            "run its group again without it: "
            + (
                "any member, or a path, may have changed the data"
                if others
                else "it, or its path, changes data"
            ),
            evidence=(
                f"{row.group}: {_case(row)}: {counted(row.wrong or 0, 'wrong element')} "
                f"on {listed([labels[end] for end in row.wrong_endpoints], 3)}",
            ),
            candidates=tuple(labels[end] for end in suspects) if others else (),
            confirmed=not others,
            endpoints=(first,),
        )
        if (known := next((at[end] for end in suspects if end in at), None)) is None:
            at |= dict.fromkeys(suspects, len(kept))
            kept.append(finding)
        else:
            kept[known] = _with_evidence(kept[known], finding)
    return kept
