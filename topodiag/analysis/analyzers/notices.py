"""What was seen directly and written down as notices: host checks, stalls, wrong bytes, an audit's faults.

A notice's level makes it a finding, a reason for an incomplete verdict or a note. Many ranks say the same, so
repeats are dropped, and what most of the cluster says is reported once.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from topodiag.analysis.analyzer import Analyzer, Evidence, Findings, Item, RunState
from topodiag.analysis.result import Result
from topodiag.analysis.wording import listed, name_endpoints
from topodiag.core.causes import CAUSES, CLUE, TEST_SETTING, Clue
from topodiag.core.findings import Finding, Severity, traits_of
from topodiag.core.parts import Part
from topodiag.journal.records import Launch, Level, Notice

MOST_WORDINGS = 8
"""Messages may hold numbers that differ every time. Past this many of one kind, one stands for the rest."""
MOST_TIMES = 100
MOST_ALIKE = 8
"""More findings than this in the same words are one finding, if they are also most of the cluster."""
ENDINGS = ("interrupted", "control")
"""The kinds of notice that tell why a job ended early."""
_TARGET = "\0"


@dataclass
class _Message:
    """One wording, with `_TARGET` for the target's own name, and all who said it."""

    first: Notice
    targets: dict[str, None] = field(default_factory=dict)
    varies: bool = False


@dataclass
class _Fault:
    """All that was said of one kind about one target, gravest first."""

    notices: list[Notice] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    confirmed: bool = False
    """Some notice says that it proves the fault, whatever its kind."""
    candidates: dict[str, None] = field(default_factory=dict)


class HostNotices(Analyzer):
    """Every notice of a run, without repeats."""

    reads = Evidence.NOTICES

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._topology = state.run.topology
        self._messages: dict[tuple[Level, str], dict[str, _Message]] = {}
        self._faults: dict[tuple[str, str], _Fault] = {}
        self._clues: dict[tuple[object, ...], Notice] = {}
        """The latest of each cause and action at each place, since their numbers vary from cycle to cycle."""

    def add(self, item: Item) -> None:
        """Take in the new notices. A new launch drops the reasons why the one before it ended."""
        self._take_new_notices()
        if isinstance(item, Launch):
            self._messages = {key: said for key, said in self._messages.items() if key[1] not in ENDINGS}

    def findings(self, result: Result) -> Findings:
        """Return a finding for each target, or one for the cluster where most of it says the same."""
        self._take_new_notices()
        launch, findings = self.state.launch, []
        alike: dict[tuple[str, ...], list[Finding]] = {}
        for fault in self._with_ranks_in_their_nodes():
            finding = self._finding(fault)
            words = (finding.kind, finding.severity, *map(_wording, fault.notices))
            alike.setdefault(words, []).append(finding)
        for group in alike.values():
            endpoints = sorted({endpoint for finding in group for endpoint in finding.endpoints})
            # Each cable is a job of its own for a technician.
            cabling = launch.command == "audit" or any(finding.cables for finding in group)
            if len(group) > MOST_ALIKE and 2 * len(endpoints) > len(launch.endpoints) and not cabling:
                findings.append(self._for_cluster(group, endpoints))
            else:
                findings += group
        return Findings(reported=findings, clues=[self._clue(notice) for notice in self._clues.values()])

    def incomplete(self, findings: Sequence[Finding]) -> list[str]:
        """Return a line for each different notice of the level `incomplete`."""
        return self._lines("incomplete")

    def notes(self, findings: Sequence[Finding]) -> list[str]:
        """Return a line for each different notice of the level `note`, unless a finding quotes it."""
        return self._lines("note", quoted=[line for finding in findings for line in finding.evidence])

    def _take_new_notices(self) -> None:
        for record in self.state.new_notices:
            for notice in record.notices:
                if notice.level in ("warn", "fail"):
                    self._add_fault(notice, record.time)
                    continue
                if notice.kind in (CLUE, TEST_SETTING) or notice.cause:
                    self._clues[
                        notice.target, notice.endpoints, notice.cables, notice.cause, notice.action
                    ] = notice
                if notice.kind != CLUE:
                    self._add_message(notice)
        self.state.new_notices.clear()

    def _add_fault(self, notice: Notice, time: float) -> None:
        fault = self._faults.setdefault((notice.kind, notice.target), _Fault())
        if notice not in fault.notices:
            fault.notices = sorted([*fault.notices, notice], key=lambda n: n.level != "fail")[:MOST_WORDINGS]
        fault.confirmed |= bool(notice.confirmed)
        fault.candidates |= dict.fromkeys(notice.candidates)
        if len(fault.times) < MOST_TIMES and time not in fault.times[-1:]:
            fault.times.append(time)

    def _add_message(self, notice: Notice) -> None:
        wordings = self._messages.setdefault((notice.level, notice.kind), {})
        wording = _wording(notice)
        if wording not in wordings and len(wordings) >= MOST_WORDINGS:
            wording = next(reversed(wordings))
            wordings[wording].varies = True
        wordings.setdefault(wording, _Message(notice)).targets[notice.target] = None

    def _with_ranks_in_their_nodes(self) -> Iterable[_Fault]:
        """Return the faults, with the stalls of a lost node's ranks as evidence of that loss."""
        faults = dict(self._faults)
        for kind, target in self._faults:
            if kind != "stall":
                continue
            part = Part.parse(target, self._topology)
            if part.kind == "endpoint" and (node := (kind, part.node or "")) in faults:
                notices = [*faults[node].notices, *faults.pop((kind, target)).notices]
                faults[node] = replace(faults[node], notices=notices)
        return faults.values()

    def _finding(self, fault: _Fault) -> Finding:
        gravest, topology = fault.notices[0], self._topology
        severity: Severity = "fail" if gravest.level == "fail" else "warn"
        by_kind = gravest.confirmed is None and traits_of(gravest.kind).proves_fault and not fault.candidates
        return Finding(
            gravest.kind,
            gravest.target or topology.name,
            severity,
            gravest.message,
            gravest.action or (CAUSES[gravest.cause].fix if gravest.cause else ""),
            evidence=tuple(notice.message for notice in fault.notices[1:]),
            confirmed=fault.confirmed or by_kind,
            candidates=tuple(fault.candidates),
            ratio=None if _least_ratio(gravest) else gravest.ratio,
            measured=gravest.measured,
            expected=gravest.expected,
            endpoints=_within(gravest.endpoints or self.state.endpoints_of(gravest), len(topology.endpoints)),
            cables=_within(gravest.cables, len(topology.cables)),
            times=tuple(fault.times) if self.state.is_dated else (),
            repair=gravest.repair,
            cause=gravest.cause,
            least_ratio=_least_ratio(gravest),
        )

    def _clue(self, notice: Notice) -> Clue:
        topology = self._topology
        endpoints = notice.endpoints or (() if notice.cables else self.state.endpoints_of(notice))
        return Clue(
            notice.cause,
            notice.message,
            notice.action,
            _within(endpoints, len(topology.endpoints)),
            _within(notice.cables, len(topology.cables)),
            proven=bool(notice.confirmed),
            of_lost_transfers=notice.ratio == 0,
            of_the_test=notice.kind == TEST_SETTING,
            least_ratio=_least_ratio(notice),
        )

    def _for_cluster(self, group: list[Finding], endpoints: list[int]) -> Finding:
        first = group[0]
        where = f"the same on {name_endpoints(self._topology, endpoints)}"
        return Finding(
            "cluster" if first.kind == "node" else first.kind,
            self._topology.name,
            first.severity,
            f"{first.summary} ({where})",
            first.action,
            evidence=first.evidence,
            confirmed=first.confirmed,
            endpoints=tuple(endpoints),
            times=first.times,
            cause=first.cause,
            least_ratio=first.least_ratio,
        )

    def _lines(self, level: Level, quoted: Sequence[str] = ()) -> list[str]:
        return [
            self._line(message)
            for (its_level, _), wordings in self._messages.items()
            if its_level == level
            for message in wordings.values()
            if not (message.first.cause and any(message.first.message in text for text in quoted))
        ]

    def _line(self, message: _Message) -> str:
        notice, targets = message.first, [target for target in message.targets if target]
        text = notice.message.removesuffix(".")
        if notice.target and notice.target not in text:
            text = f"{notice.target}: {text}"
        if len(targets) > 1 or message.varies:
            text += f" ({'similar' if message.varies else 'the same'} on {self._name(targets) or 'this run'})"
        if notice.message.endswith("."):
            return f"{text}. {notice.action}".rstrip()
        return f"{text}; {notice.action}" if notice.action else text

    def _name(self, targets: list[str]) -> str:
        members = self.state.members
        if all(target in members for target in targets):
            return name_endpoints(self._topology, (i for target in targets for i in members[target]))
        return listed(targets)


def _least_ratio(notice: Notice) -> float | None:
    return notice.ratio or None if notice.cause and CAUSES[notice.cause].is_bounded else None


def _within(indices: Iterable[int], size: int) -> tuple[int, ...]:
    return tuple(index for index in indices if 0 <= index < size)


def _wording(notice: Notice) -> str:
    """Return a notice's words without the names that differ from rank to rank."""
    text, part = f"{notice.message}; {notice.action}", Part("endpoint", notice.target)
    for name in filter(None, (part.node, part.rail)):
        text = re.sub(rf"(?<![\w.-]){re.escape(name)}(?![\w-])", _TARGET, text) if name in text else text
    return text
