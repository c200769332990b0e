"""A finding, and the table of its kinds.

Code asks `finding.traits` what a kind implies, and `finding.part(topology)` what its target names. A new kind
is one row of `KINDS`, and one in docs/findings.md.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from topodiag.core.parts import Part, PartKind
from topodiag.topology.model import Repair, RootCause, Topology

if TYPE_CHECKING:  # every rank may import this module, and only rank 0 may load SciPy
    from topodiag.topology.fabric import Fabric

Severity = Literal["fail", "warn"]
Direction = Literal["tx", "rx", "both"]


@dataclass(frozen=True)
class Kind:
    """What holds for every finding of one kind."""

    part: PartKind | None = None
    """What its target names. None where that varies, as between a node and an endpoint."""
    width: int | None = None
    """For the kinds that slow traffic shows: such a finding can be a symptom of a wider one."""
    needs_traffic: bool = False
    """Only a run that sends data over the part can find or clear it. The others are found by inspection."""
    drains_node: bool = False
    """A confirmed failure that lies on one node is a reason to drain that node."""
    at_nic: bool = False
    """It lies on an endpoint's cable, unless it names another."""
    has_cables: bool = True
    """It can be repaired at a cable. False for what lies in hosts, settings or routes."""
    above_leaves: bool = False
    """It lies between switches, so its `endpoints` are only its victims."""
    needs_switch_data: bool = False
    """Only the switches' counters or forwarding tables can clear it."""
    cabling: bool = False
    """A port's or a cable's state, read directly. These are listed first."""
    slows_traffic: bool = False
    """When a host reports it, it explains low bandwidth at its endpoints."""
    proves_fault: bool = True
    """One report of it confirms its target. A stall may be the job's doing, and wrong bytes the sender's."""


KINDS: dict[str, Kind] = {
    "endpoint": Kind("endpoint", width=1, needs_traffic=True, drains_node=True, at_nic=True),
    "node": Kind("node", width=2, needs_traffic=True, drains_node=True, has_cables=False, slows_traffic=True),
    "switch": Kind("switch", width=3, needs_traffic=True),
    "uplinks": Kind("uplinks", width=2, needs_traffic=True, above_leaves=True),
    "cable": Kind("cable", width=2, needs_traffic=True, above_leaves=True, needs_switch_data=True),
    "routing": Kind("cluster", needs_traffic=True, has_cables=False, needs_switch_data=True),
    "rail": Kind("rail", width=4, needs_traffic=True, has_cables=False, slows_traffic=True),
    "cluster": Kind("cluster", width=5, needs_traffic=True, has_cables=False, slows_traffic=True),
    "path": Kind("path", width=0, needs_traffic=True),
    "group": Kind("group", needs_traffic=True, has_cables=False),
    "stall": Kind(needs_traffic=True, drains_node=True, proves_fault=False),
    "corruption": Kind(needs_traffic=True, proves_fault=False),
    "degraded": Kind(drains_node=True, at_nic=True, cabling=True, slows_traffic=True),
    "missing": Kind(drains_node=True, at_nic=True, cabling=True, slows_traffic=True),
    "miswired": Kind(at_nic=True, cabling=True),
    "setting": Kind(has_cables=False, slows_traffic=True),
    "gpu": Kind("node", drains_node=True, has_cables=False),
    "contract": Kind("group"),
    "drift": Kind(),
    "placement": Kind(),
}
UNKNOWN_KIND = Kind(needs_traffic=True, proves_fault=False)
"""A later release's journal may hold a kind that `KINDS` lacks. It counts in the verdict, but is never folded
into another finding and drains no node. No run can be known to have tested for it, so none clears it."""


def traits_of(kind: str) -> Kind:
    """Return a kind's row of `KINDS`, or `UNKNOWN_KIND`."""
    return KINDS.get(kind, UNKNOWN_KIND)


@dataclass(frozen=True)
class Finding:
    """One cause, with its evidence and the next thing to do."""

    kind: str
    target: str
    severity: Severity
    summary: str
    action: str = ""
    direction: Direction | None = None
    ratio: float | None = None
    """Measured over expected."""
    measured: float | None = None
    expected: float | None = None
    evidence: tuple[str, ...] = ()
    candidates: tuple[str, ...] = ()
    """The parts it could be, where the evidence cannot tell them apart."""
    confirmed: bool = False
    """It was seen with several partners or again on a retest, and no other part explains it."""
    endpoints: tuple[int, ...] = ()
    """Where it lies, as indices into the topology."""
    cables: tuple[int, ...] = ()
    intermittent: bool = False
    times: tuple[float, ...] = ()
    """When it was seen in a burn-in, in seconds since the epoch."""
    waived: bool = False
    """A waiver accepts it, so it does not decide the verdict."""
    latency_us: float | None = None
    """One way, where it is latency that shows the fault. It then has no `ratio`."""
    from_readings: tuple[str, ...] = ()
    """What --counters or --collect showed of it. Only a run that reads the same at its ports can clear it."""
    repair: Repair | None = None
    """What `action` says, as data, where a report needs more than its words."""
    line_share: float | None = None
    """`measured` over the line rate, where it is the bandwidth of each of `endpoints`."""
    cause: RootCause | None = None
    """Why the part is faulty; None where the evidence does not tell."""
    cause_evidence: str = ""
    """The first line of `evidence`, if that is what points to the cause. Otherwise the summary does."""
    least_ratio: float | None = None
    """Of a host's setting: the least share of the bandwidth that it leaves, as in a `Clue`."""

    @property
    def id(self) -> str:
        """Return a name that is the same in every run that finds it."""
        return f"{self.kind}:{self.target}"

    @property
    def traits(self) -> Kind:
        """Return what its kind implies."""
        return traits_of(self.kind)

    def part(self, topology: Topology) -> Part:
        """Return the part that its target names."""
        return Part.parse(self.target, topology, self.traits.part)


def gravity(finding: Finding) -> tuple[bool, bool, float]:
    """Order findings from the least to the most grave."""
    return finding.severity == "fail", finding.confirmed, -(1.0 if finding.ratio is None else finding.ratio)


def is_slow_path_warning(finding: Finding) -> bool:
    """Tell whether a finding only warns of a slow path."""
    return finding.traits.part == "path" and finding.severity == "warn"


def is_of_a_group(finding: Finding) -> bool:
    """Tell whether a finding says only that some member of a collective's group is slow."""
    return finding.kind == "group" or (
        finding.kind == "rail" and not finding.confirmed and bool(finding.candidates)
    )


def holds_a_side(inside: Collection[int], path: Finding) -> bool:
    """Tell whether these of a path's endpoints could slow all its pairs, of which it may stand for many."""
    return 3 * len(inside) >= len(path.endpoints) > 0


def lies_in_trunks(fabric: "Fabric", finding: Finding) -> bool:
    """Tell whether a finding is about cables between switches, so that its endpoints are only its victims."""
    return bool(finding.cables and fabric.between_switches[finding.cables[0]])


def placed(fabric: "Fabric", kind: str, target: str, endpoints: Sequence[int], like: Finding) -> Finding:
    """Return a finding like another, about a part with these endpoints and their cables."""
    cables = np.flatnonzero(np.isin(fabric.cable_a, endpoints) | np.isin(fabric.cable_b, endpoints))
    return replace(
        like,
        kind=kind,
        target=target,
        candidates=(),
        endpoints=tuple(endpoints),
        cables=tuple(cables.tolist()),
    )
