"""A result, and the choices of what a report shows of it. Every format is rendered from a `View`.

The functions at the end say where a finding lies: on which cables, inside a node, or in a switch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from topodiag.analysis.diagnosis.tuning import OVER_LINE_RATE
from topodiag.analysis.result import LinkStatus, Result, Verdict
from topodiag.analysis.sign_off import SignOff
from topodiag.analysis.stages import Stage
from topodiag.arrays import Bools, Floats, Ints
from topodiag.core.findings import Finding
from topodiag.core.parts import Part
from topodiag.topology.fabric import Crosses, Fabric
from topodiag.topology.model import Marks

SectionName = Literal[
    "findings",
    "fabric",
    "heatmap",
    "matrix",
    "spread",
    "summary",
    "pairs",
    "curves",
    "timeline",
    "collectives",
    "latency",
    "worklist",
    "repair",
    "coverage",
    "settings",
    "signoff",
]
Grouping = Literal["rail", "node", "leaf", "rack"]
DEFAULT_SECTIONS: tuple[SectionName, ...] = tuple(n for n in get_args(SectionName) if n != "signoff")
STATUS_WORDS = tuple(status.name.lower() for status in LinkStatus)
"""Indexed by `LinkStatus`."""


@dataclass(frozen=True)
class Original:
    """The run's own thresholds and verdict, where a report analyzes it with other thresholds."""

    marks: Marks
    verdict: Verdict


@dataclass(frozen=True)
class View:
    """Filters narrow what is listed and drawn. They never change the verdict."""

    result: Result
    title: str | None = None
    sections: tuple[SectionName, ...] = DEFAULT_SECTIONS
    group_by: Grouping | None = None
    only_endpoints: Bools | None = None
    only_findings: tuple[int, ...] | None = None
    original: Original | None = None
    redaction_key: Mapping[str, str] | None = None
    """What each pseudonym stands for, if the result is redacted. No report may show it."""
    max_rows: int = 200
    """Of each table but the work list."""
    signoff: SignOff | None = None
    """The runs behind the result, if it joins several."""

    @property
    def sources(self) -> tuple[Result, ...]:
        """Return each run's own result, with those of its findings that are still open."""
        return tuple(run.result for run in self.signoff.runs) if self.signoff else (self.result,)

    @property
    def stages(self) -> tuple[Stage, ...]:
        """Return a sign-off's stages. A single run has none."""
        return self.signoff.stages if self.signoff else ()

    @cached_property
    def fabric(self) -> Fabric:
        """Return the topology in columns."""
        return Fabric(self.result.topology)

    @cached_property
    def shown(self) -> Bools:
        """Return whether each endpoint passes the filter."""
        everything = np.ones(len(self.result.topology.endpoints), bool)
        return everything if self.only_endpoints is None else self.only_endpoints

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """Return the findings that pass the filter."""
        findings = self.result.findings
        return findings if self.only_findings is None else tuple(findings[i] for i in self.only_findings)

    @cached_property
    def endpoint_status(self) -> Ints:
        """Return each endpoint's `LinkStatus`. One that matched its peers is `ok` only if verified."""
        status, verified = self.result.endpoints.status, self.result.coverage.verified
        return status * ((status != LinkStatus.OK) | verified.endpoints) if verified else status

    @cached_property
    def endpoint_line_share(self) -> Floats:
        """Return each endpoint's bandwidth over its line rate."""
        own = share(self.result.endpoints.measured, self.fabric.line_gbytes_per_s)
        return np.where(own <= OVER_LINE_RATE, np.minimum(own, 1), np.nan)

    @cached_property
    def shown_flows(self) -> Bools:
        """Return whether either end of each flow passes the filter."""
        return self.shown[self.result.flows.src] | self.shown[self.result.flows.dst]

    @cached_property
    def flow_share(self) -> Floats:
        """Return each flow's share of what was expected or, with no expectation, of its tier's median."""
        flows = self.result.flows
        reference = np.array(flows.expected, float)
        for tier in np.unique(flows.crosses[np.isnan(reference)]):
            same_tier = flows.crosses == tier
            reference[same_tier & np.isnan(reference)] = np.median(flows.gbytes_per_s[same_tier])
        return share(flows.gbytes_per_s, reference)

    @cached_property
    def endpoint_cables(self) -> Mapping[int, Sequence[int]]:
        """Return the cables of each endpoint that has any."""
        cables: dict[int, list[int]] = {}
        for ends in (self.fabric.cable_a, self.fabric.cable_b):
            for cable in np.flatnonzero(ends < self.fabric.n_endpoints).tolist():
                cables.setdefault(int(ends[cable]), []).append(cable)
        return cables

    @cached_property
    def switch_vertex(self) -> Mapping[str, int]:
        """Return each switch's vertex, by name."""
        switches = self.result.topology.switches
        return {switch.name: self.fabric.n_endpoints + i for i, switch in enumerate(switches)}

    @cached_property
    def pooled(self) -> Bools:
        """Return whether each cable's bandwidth is a share of several cables': an uplink's, or a bond's."""
        bonded = [cable for cables in self.endpoint_cables.values() if len(cables) > 1 for cable in cables]
        pooled = self.fabric.between_switches.copy()
        pooled[bonded] = True
        return pooled

    @cached_property
    def weak_inside_node(self) -> Bools:
        """Return whether each endpoint is in a weak flow that stayed inside its node."""
        flows = self.result.flows
        rows = flows.weak & (flows.crosses == Crosses.NODE)
        return np.isin(np.arange(self.fabric.n_endpoints), np.r_[flows.src[rows], flows.dst[rows]])

    @cached_property
    def _parts(self) -> Mapping[str, Part]:
        return {finding.id: finding.part(self.result.topology) for finding in self.result.findings}

    def part(self, finding: Finding) -> Part:
        """Return the part that one of the result's findings is about."""
        return self._parts[finding.id]

    def unfiltered(self) -> "View":
        """Return the same view of the whole result."""
        return replace(self, only_endpoints=None, only_findings=None)


def group_of(fabric: Fabric, endpoint: int, grouping: Grouping) -> str:
    """Return the name of an endpoint's rail, node, leaf or rack."""
    if grouping == "rail":
        return fabric.topology.endpoints[endpoint].rail
    if grouping == "leaf":
        leaf = fabric.leaf_of[endpoint]
        return fabric.names[leaf] if leaf >= 0 else "no leaf"
    node = fabric.topology.nodes[fabric.node_of[endpoint]]
    return node.name if grouping == "node" else node.rack or "no rack"


def share(measured: Floats, expected: Floats) -> Floats:
    """Return measured over expected, NaN where either is unknown or nothing was expected."""
    return np.asarray(measured / np.where(expected > 0, expected, np.nan))


def is_inside_node(view: View, finding: Finding) -> bool:
    """Tell whether a finding is of NVLink or PCIe between one node's GPUs, and so of no cable."""
    by_slow_traffic, ends = finding.traits.width is not None, list(finding.endpoints)
    if not by_slow_traffic or view.part(finding).kind not in ("endpoint", "node", "path") or finding.cables:
        return False
    return bool(view.weak_inside_node[ends].any()) and len(set(view.fabric.node_of[ends].tolist())) == 1


def switch_of(view: View, finding: Finding) -> int | None:
    """Return the vertex of the switch that a finding is about, if it is about one that is there."""
    part = view.part(finding)
    return view.switch_vertex.get(part.name) if part.kind in ("switch", "uplinks") else None


def cables_of(view: View, finding: Finding) -> list[int]:
    """Return the described cables among which a finding lies. One in a host or a route lies on none."""
    fabric, part, switch = view.fabric, view.part(finding), switch_of(view, finding)
    if not finding.traits.has_cables or is_inside_node(view, finding):
        return []
    if part.kind == "path":  # it blames neither end, and so neither's own cable
        return [cable for cable in finding.cables if fabric.between_switches[cable]]
    if finding.cables:
        return [cable for cable in finding.cables if fabric.described[cable]]
    if switch is not None:
        at = np.flatnonzero((fabric.cable_a == switch) | (fabric.cable_b == switch))
        far = fabric.cable_a[at] + fabric.cable_b[at] - switch
        upward = fabric.tier[far] > fabric.tier[switch]
        return [int(cable) for cable in (at[upward] if part.kind == "uplinks" else at)]
    # What an audit finds missing is not in the topology; the cables that are there are the healthy ones.
    if not finding.traits.at_nic or view.result.launch.command == "audit":
        return []
    own = (cable for endpoint in finding.endpoints for cable in view.endpoint_cables.get(endpoint, ()))
    return [cable for cable in own if fabric.described[cable]]
