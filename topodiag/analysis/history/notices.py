"""Turn what ranks saw into findings, reasons and notes, with one line for what many of them say."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from topodiag.analysis.history.wording import listed, name_endpoints
from topodiag.analysis.result import Finding, Severity
from topodiag.journal.notice import Level, Notice
from topodiag.journal.records import Launch, Notices
from topodiag.topology.model import Topology

MOST_WORDINGS = 8
"""Messages may hold figures that differ every time. Past this many of one kind, one stands for the rest."""
MOST_TIMES = 100
MOST_ALIKE = 8
"""More findings than this in the same words are one finding, if they are also most of the cluster."""
ENDINGS = ("interrupted", "control")
"""The kinds of notice that tell why a job ended early."""
_TARGET = "\0"


@dataclass
class _Remark:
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


class NoticeBoard:
    """Every notice of a run, without repeats."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._remarks: dict[tuple[Level, str], dict[str, _Remark]] = {}
        self._faults: dict[tuple[str, str], _Fault] = {}

    def add(self, record: Notices) -> None:
        """Take in what was seen at one moment."""
        for notice in record.notices:
            if notice.level in ("warn", "fail"):
                self._add_fault(notice, record.time)
            else:
                self._add_remark(notice)

    def forget_interruptions(self) -> None:
        """Drop the reasons why an earlier launch ended, now that the run has gone on."""
        self._remarks = {key: said for key, said in self._remarks.items() if key[1] not in ENDINGS}

    def lines(self, level: Level) -> list[str]:
        """Return the notes, or the reasons for an incomplete verdict."""
        return [
            self._line(remark)
            for (its_level, _), wordings in self._remarks.items()
            if its_level == level
            for remark in wordings.values()
        ]

    def findings(self, launch: Launch, timed: bool) -> Iterator[Finding]:
        """Yield a finding for each target, or one for the cluster where most of it says the same."""
        alike: dict[tuple[str, ...], list[Finding]] = {}
        for fault in self._with_ranks_in_their_nodes():
            finding = self._finding(fault, timed)
            words = (finding.kind, finding.severity, *map(_wording, fault.notices))
            alike.setdefault(words, []).append(finding)
        for group in alike.values():
            endpoints = sorted({endpoint for finding in group for endpoint in finding.endpoints})
            cabling = launch.command == "audit" or any(
                finding.cables for finding in group
            )  # a row of work each
            if len(group) > MOST_ALIKE and 2 * len(endpoints) > len(launch.endpoints) and not cabling:
                yield self._for_cluster(group, endpoints)
            else:
                yield from group

    def _with_ranks_in_their_nodes(self) -> Iterable[_Fault]:
        """Return the faults, with the stalls of a lost node's ranks as evidence of that loss."""
        faults = dict(self._faults)
        for kind, target in self._faults:
            node = kind, target.partition("/")[0]
            if kind == "stall" and "/" in target and node in faults:
                notices = [*faults[node].notices, *faults.pop((kind, target)).notices]
                faults[node] = replace(faults[node], notices=notices)
        return faults.values()

    def _add_remark(self, notice: Notice) -> None:
        wordings = self._remarks.setdefault((notice.level, notice.kind), {})
        wording = _wording(notice)
        if wording not in wordings and len(wordings) >= MOST_WORDINGS:
            wording = next(reversed(wordings))
            wordings[wording].varies = True
        wordings.setdefault(wording, _Remark(notice)).targets[notice.target] = None

    def _add_fault(self, notice: Notice, time: float) -> None:
        fault = self._faults.setdefault((notice.kind, notice.target), _Fault())
        if notice not in fault.notices:
            fault.notices = sorted([*fault.notices, notice], key=lambda n: n.level != "fail")[:MOST_WORDINGS]
        fault.confirmed |= bool(notice.confirmed)
        fault.candidates |= dict.fromkeys(notice.candidates)
        if len(fault.times) < MOST_TIMES and time not in fault.times[-1:]:
            fault.times.append(time)

    def _line(self, remark: _Remark) -> str:
        notice, targets = remark.first, [target for target in remark.targets if target]
        text = notice.message.removesuffix(".")
        if notice.target and notice.target not in text:
            text = f"{notice.target}: {text}"
        if len(targets) > 1 or remark.varies:
            text += f" ({'similar' if remark.varies else 'the same'} on {self._name(targets) or 'this run'})"
        if notice.message.endswith("."):
            return f"{text}. {notice.action}".rstrip()
        return f"{text}; {notice.action}" if notice.action else text

    def _name(self, targets: list[str]) -> str:
        if all(target in self._members for target in targets):
            return name_endpoints(self._topology, (i for target in targets for i in self._members[target]))
        return listed(targets)

    def _finding(self, fault: _Fault, timed: bool) -> Finding:
        gravest = fault.notices[0]
        severity: Severity = "fail" if gravest.level == "fail" else "warn"
        return Finding(
            gravest.kind,
            gravest.target or self._topology.name,
            severity,
            gravest.message,
            gravest.action,
            evidence=tuple(notice.message for notice in fault.notices[1:]),
            # A stall may be the job's doing, and wrong bytes the sender's: neither proves a host faulty.
            confirmed=fault.confirmed
            or (
                gravest.confirmed is None
                and gravest.kind not in ("stall", "corruption")
                and not fault.candidates
            ),
            candidates=tuple(fault.candidates),
            ratio=gravest.ratio,
            measured=gravest.measured,
            expected=gravest.expected,
            endpoints=_within(gravest.endpoints or self.endpoints_of(gravest), len(self._topology.endpoints)),
            cables=_within(gravest.cables, len(self._topology.cables)),
            times=tuple(fault.times) if timed else (),
            repair=gravest.repair,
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
        )

    def endpoints_of(self, notice: Notice) -> Iterable[int]:
        """Return the endpoints that a notice's target stands for."""
        endpoints = self._topology.endpoints
        if notice.kind == "rail":
            return (i for i, endpoint in enumerate(endpoints) if endpoint.rail == notice.target)
        if notice.kind != "cluster" and notice.target in self._members:
            return self._members[notice.target]
        return range(len(endpoints)) if notice.target in ("", self._topology.name) else ()

    @cached_property
    def _members(self) -> Mapping[str, list[int]]:
        """Return the endpoints that each node's name and each label stands for."""
        members: dict[str, list[int]] = {}
        for i, endpoint in enumerate(self._topology.endpoints):
            members.setdefault(endpoint.node, []).append(i)
            members[endpoint.label] = [i]
        return members


def _within(indices: Iterable[int], size: int) -> tuple[int, ...]:
    return tuple(index for index in indices if 0 <= index < size)


def _wording(notice: Notice) -> str:
    """Return a notice's words without the names that differ from rank to rank."""
    text = f"{notice.message}; {notice.action}"
    for name in filter(None, notice.target.split("/", 1)):
        text = re.sub(rf"(?<![\w.-]){re.escape(name)}(?![\w-])", _TARGET, text) if name in text else text
    return text
