"""Name the groups whose collectives were wrong, slow or unfinished, with one finding for each cause."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from topodiag.analysis.group_speeds import GroupSpeeds, Slowness, family, has_failed
from topodiag.analysis.history.parts import endpoint_finding
from topodiag.analysis.history.tracks import gravity
from topodiag.analysis.history.wording import listed
from topodiag.analysis.result import Finding
from topodiag.hostrange import abridge
from topodiag.journal.records import CollectiveRound, CollectiveRow, Launch, Status
from topodiag.messages import counted
from topodiag.topology.fabric import Fabric
from topodiag.units import format_size

_MOST_EVIDENCE = 6
_MPI_PATH = "MPI chose the collectives' path, so they do not show that the rails carry traffic"
_ENDINGS = {Status.NO_CONNECTION: "could not connect for", Status.TIMED_OUT: "did not finish"}
_NARROW_DOWN = "one member is enough to hold up a group: run `topodiag diagnose` to find which"
_NODE_ACTION = "check the node's NVLinks, PCIe links and GPU clocks (nvidia-smi nvlink -s, nvidia-smi -q)"
_ENDPOINT_ACTION = "check this GPU, its PCIe link and its NIC; `topodiag diagnose` tests its cable"


@dataclass(frozen=True)
class GroupJudgement:
    """What one step of collectives shows."""

    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    incomplete: tuple[str, ...] = ()


def judge_collectives(fabric: Fabric, launch: Launch, rounds: Sequence[CollectiveRound]) -> GroupJudgement:
    """Judge one step's rounds, repeats included. Other tools' figures are shown, and never judged."""
    if launch.transport not in ("nccl", "mpi"):
        return GroupJudgement()
    rows = [row for round_ in rounds for row in round_.rows]
    speeds, namer = GroupSpeeds(fabric, launch, rounds), _Namer(fabric, launch)
    stalled = {n.target for round_ in rounds for n in round_.notices if n.kind == "stall"}
    labels = fabric.topology.labels
    failed = [r for r in rows if has_failed(r) and stalled.isdisjoint(labels[e] for e in r.endpoints)]
    troubles: dict[str, list[Finding]] = defaultdict(list)
    for name, finding in namer.failures([row for row in failed if row.variant is None], rows):
        troubles[name].append(finding)
    for slow in speeds.slow():
        if slow.slow_throughout:
            troubles[family(slow.row)].append(namer.slowness(slow))
    troubles = {name: _merged(findings) for name, findings in troubles.items()}
    crossings = _crossings(fabric, troubles) if launch.transport == "nccl" else []
    nodes = set(fabric.node_of[list(launch.endpoints)].tolist())
    incomplete = (
        f"{row.group} {_ending(row)} under the variant {row.variant} ({row.detail})"
        for row in {row.variant: row for row in failed if row.variant}.values()
    )
    return GroupJudgement(
        (*_corruptions(fabric, rows), *_one_for_each_cause(crossings, troubles)),
        (*speeds.notes(), *[_MPI_PATH] * (launch.transport == "mpi" and len(nodes) > 1)),
        tuple(incomplete),
    )


class _Namer:
    """Words a group's trouble as that of its node or rail, where the transport allows it."""

    def __init__(self, fabric: Fabric, launch: Launch) -> None:
        self._topology, self._knows_rails = fabric.topology, launch.transport == "nccl"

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

    def slowness(self, slow: Slowness) -> Finding:
        """Return the finding for a group that was slow every time."""
        row, runs = slow.row, ", ".join(f"{busbw:.3g}" for busbw in slow.busbws)
        summary = f"runs {row.op} at {slow.ratio:.0%} of the speed of its like"
        evidence = (
            f"{_case(row)}: busbw {runs} GB/s, the last time alone, "
            f"against {slow.usual_busbw:.3g} for {counted(slow.n_like, 'like group')}"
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
    words = (row.op, "of", format_size(row.size_bytes), row.dtype, row.redop, "in place" * row.in_place)
    return " ".join(filter(None, words)) + f" under {row.variant}" * bool(row.variant)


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


def _crossings(fabric: Fabric, troubles: dict[str, list[Finding]]) -> list[Finding]:
    """Return the endpoints where bad nodes and bad rails meet, unless there are several of both."""
    for one, other in combinations(sorted(troubles, key=lambda name: name not in ("node", "rail")), 2):
        if min(len(troubles[one]), len(troubles[other])) > 1:
            continue
        pairs = [(a, b, set(a.endpoints) & set(b.endpoints)) for a in troubles[one] for b in troubles[other]]
        pairs = [pair for pair in pairs if pair[2]]
        if pairs and all(len(shared) == 1 for _, _, shared in pairs):
            # A group that meets trouble at every one of its members is the cause itself.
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
    return endpoint_finding(fabric, endpoint, like)


def _one_for_each_cause(crossings: Sequence[Finding], troubles: dict[str, list[Finding]]) -> list[Finding]:
    """Fold a group into a narrower finding that it overlaps. Nodes and rails do not explain each other."""
    kept = list(crossings)
    groups = _merged(finding for findings in troubles.values() for finding in findings)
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
    """Name each lone holder of wrong elements. Where several hold them, any member may be the cause."""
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
