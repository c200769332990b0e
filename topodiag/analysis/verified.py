"""Which parts a result leaves verified, failed, or not verified.

A part is *failed* if a failure lies in it, and *verified* if the evidence would have shown it at half its
rate. `bandwidth_coverage.verified_by_traffic` decides the second. Every other part is *not verified*, and the
verdict says so: to find nothing in it proves nothing.

The parts are the endpoints, each with its own cables; the switches; each leaf's uplinks as a whole; and the
cables between switches. Wiring that nobody described has no parts, since nothing in it has a name.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from topodiag.analysis.result import LinkStatus, PartSet, Result
from topodiag.arrays import Bools
from topodiag.topology.fabric import Fabric, cable_names


class Tally(NamedTuple):
    """How many parts of one kind are in each state."""

    kind: str
    """`endpoints`, `leaves`, `uplinks`, `spines`, `cores` or `cables`."""
    verified: int
    failed: int
    not_verified: int


def all_parts(fabric: Fabric) -> PartSet:
    """Return every part that the topology describes."""
    n = fabric.n_endpoints
    cables = fabric.between_switches & fabric.described
    uplinks = np.zeros(len(fabric.names), bool)
    leaves = fabric.tiers[0]
    uplinks[leaves.near[cables[leaves.cable]]] = True
    return PartSet(np.ones(n, bool), ~fabric.assumed[n:], uplinks[n:], cables)


def with_verified(result: Result, fabric: Fabric, shown: PartSet) -> Result:
    """Return the result with each part's state, given the parts that its evidence has `shown` to be sound.

    No part that a finding marks is verified, and no cable stays `ok` unless it is.
    """
    n, status = fabric.n_endpoints, result.links.status
    failed, marked = _named(result, fabric, "fail"), _named(result, fabric, "warn")
    marked |= replace(failed, endpoints=result.endpoints.status > LinkStatus.OK, cables=status > LinkStatus.OK)
    verified = shown & all_parts(fabric) & ~(failed | marked)
    host = np.minimum(fabric.cable_a, fabric.cable_b)
    sound = np.where(host < n, verified.endpoints[np.minimum(host, n - 1)], verified.cables)
    links = replace(result.links, status=np.where((status == LinkStatus.OK) & ~sound, np.uint8(0), status))
    rest = ids_of(fabric, all_parts(fabric) & ~(verified | failed))
    coverage = replace(result.coverage, verified=verified, not_verified=rest)
    return replace(result, links=links, coverage=coverage)


def ids_of(fabric: Fabric, parts: PartSet) -> tuple[str, ...]:
    """Name some parts as findings do. Parallel cables whose ports are unknown have one name."""
    labels, switches = fabric.names[: fabric.n_endpoints], fabric.names[fabric.n_endpoints :]
    ids = (
        *(f"endpoint:{labels[i]}" for i in np.flatnonzero(parts.endpoints).tolist()),
        *(f"switch:{switches[i]}" for i in np.flatnonzero(parts.switches).tolist()),
        *(f"uplinks:{switches[i]}" for i in np.flatnonzero(parts.uplinks).tolist()),
        *(f"cable:{name}" for name in cable_names(fabric, np.flatnonzero(parts.cables))),
    )
    return tuple(dict.fromkeys(ids))


def not_verified(result: Result, fabric: Fabric) -> PartSet:
    """Return the parts that `coverage.not_verified` names."""
    return all_parts(fabric) & ~(_verified(result) | _named(result, fabric, "fail"))


def tallies(result: Result, fabric: Fabric) -> list[Tally]:
    """Count the parts of each kind that the topology has, from the hosts upwards."""
    every, verified, rest = all_parts(fabric), _verified(result), not_verified(result, fabric)
    tier = fabric.tier[fabric.n_endpoints :]
    kinds: dict[str, tuple[str, Bools | bool]] = {
        "endpoints": ("endpoints", True),
        "leaves": ("switches", tier <= 1),
        "uplinks": ("uplinks", True),
        "spines": ("switches", tier == 2),
        "cores": ("switches", tier > 2),
        "cables": ("cables", True),
    }
    counted = []
    for kind, (column, chosen) in kinds.items():
        total, good, unknown = (int((getattr(own, column) & chosen).sum()) for own in (every, verified, rest))
        if total:
            counted.append(Tally(kind, good, total - good - unknown, unknown))
    return counted


def good_nodes(result: Result, fabric: Fabric) -> list[str]:
    """Return the nodes whose endpoints are all verified."""
    lacking = np.bincount(fabric.node_of, ~_verified(result).endpoints, len(result.topology.nodes))
    return [result.topology.nodes[i].name for i in np.flatnonzero(lacking == 0).tolist()]


def _verified(result: Result) -> PartSet:
    return result.coverage.verified or PartSet.empty(result.topology)


def _named(result: Result, fabric: Fabric, severity: str) -> PartSet:
    """Return the parts in which findings of one severity lie. One of several candidates is not named."""
    named, topology = PartSet.empty(result.topology), result.topology
    switch = {each.name: i for i, each in enumerate(topology.switches)}
    for finding in result.findings:
        if finding.severity != severity or finding.candidates:
            continue
        kind, cables = finding.traits.part, list(finding.cables)
        if kind in ("switch", "uplinks") and finding.target in switch:
            named.uplinks[switch[finding.target]] = True
            named.switches[switch[finding.target]] |= kind == "switch"
        elif finding.target in topology.index or kind == "node":
            # A warning that tells of no loss, such as one of a host's settings, takes nothing from traffic.
            named.endpoints[list(finding.endpoints)] |= severity == "fail" or finding.ratio is not None
        elif len(cables) == 1:
            named.cables[cables] |= fabric.between_switches[cables]
    if severity == "fail":
        named.endpoints[result.endpoints.status == LinkStatus.WEAK] = True
    return named
