"""Which parts a result leaves verified, failed, or not verified.

A part is *failed* if a failure lies in it, and *verified* if the evidence would have shown it at half its
rate. `bandwidth_coverage.verified_by_traffic` decides the second. Every other part is *not verified*, and the
verdict says so: to find nothing in it proves nothing.

The parts are the endpoints, each with its own cables; the switches; each leaf's uplinks as a whole; and the
cables between switches. Wiring that nobody described has no parts, since nothing in it has a name.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from topodiag.analysis.result import LinkStatus, PartSet, Result, Tally, TallyKind
from topodiag.arrays import Bools, total
from topodiag.core.findings import lies_in_trunks
from topodiag.topology.fabric import Fabric, cable_names


def all_parts(fabric: Fabric) -> PartSet:
    """Return every part that the topology describes."""
    n = fabric.n_endpoints
    cables = fabric.between_switches & fabric.described
    uplinks = np.zeros(len(fabric.names), bool)
    leaves = fabric.tiers[0]
    uplinks[leaves.near[cables[leaves.cable]]] = True
    return PartSet(np.ones(n, bool), ~fabric.assumed[n:], uplinks[n:], cables)


def with_verified(result: Result, fabric: Fabric, shown: PartSet) -> Result:
    """Return the result with each part's state, given the parts that its evidence has `shown` to be healthy.

    No part that a finding marks is verified.
    """
    failed = _named(result, fabric, "fail")
    verified = shown & ~(_named(result, fabric, "warn") | _suspected(result, fabric))
    return with_states(result, fabric, verified, failed)


def with_states(result: Result, fabric: Fabric, verified: PartSet, failed: PartSet) -> Result:
    """Return the result with these parts verified, unless they are failed, and all others not verified."""
    n, status, every = fabric.n_endpoints, result.links.status, all_parts(fabric)
    verified &= every & ~failed
    # No cable stays `ok` unless it is verified.
    host = np.minimum(fabric.cable_a, fabric.cable_b)
    healthy = np.where(host < n, verified.endpoints[np.minimum(host, n - 1)], verified.cables)
    links = replace(result.links, status=np.where((status == LinkStatus.OK) & ~healthy, np.uint8(0), status))
    rest = every & ~(verified | failed)
    coverage = replace(
        result.coverage,
        verified=verified,
        not_verified=_ids(fabric, rest),
        tallies=tuple(_tallies(fabric, every, verified, rest)),
    )
    return replace(result, links=links, coverage=coverage)


def good_nodes(result: Result) -> list[str]:
    """Return the verified nodes. A gate's start a job, so no failure may lie on the paths among them."""
    nodes, endpoints = verified_nodes(result), result.topology.endpoints
    if result.launch.command != "gate":
        return nodes
    exposed = {endpoints[end].node for end in _exposed_to_failures(result)}
    return [node for node in nodes if node not in exposed]


def _exposed_to_failures(result: Result) -> Iterator[int]:
    """Yield the endpoints whose traffic may meet a failure that is not waived.

    One between switches is met under the leaves that it touches; if it touches none, anywhere.
    """
    failures = [f for f in result.findings if f.severity == "fail" and not f.waived]
    if not failures:
        return
    fabric = Fabric(result.topology)
    for finding in failures:
        trunks = [cable for cable in finding.cables if fabric.between_switches[cable]]
        under = np.isin(fabric.leaf_of, np.r_[fabric.cable_a[trunks], fabric.cable_b[trunks]])
        own = () if lies_in_trunks(fabric, finding) else finding.endpoints
        anywhere = range(fabric.n_endpoints) if trunks or finding.traits.needs_traffic else ()
        yield from [*own, *np.flatnonzero(under).tolist()] or anywhere


def verified_nodes(result: Result) -> list[str]:
    """Return the nodes all of whose endpoints traffic has verified."""
    if not (result.coverage.verified and len(result.flows.src)):
        return []
    endpoints = result.topology.endpoints
    lacking = {endpoints[i].node for i in np.flatnonzero(~result.coverage.verified.endpoints).tolist()}
    return [node for node in dict.fromkeys(endpoint.node for endpoint in endpoints) if node not in lacking]


def _ids(fabric: Fabric, parts: PartSet) -> tuple[str, ...]:
    """Name some parts as findings do. Parallel cables whose ports are unknown have one name."""
    labels, switches = fabric.names[: fabric.n_endpoints], fabric.names[fabric.n_endpoints :]
    ids = (
        *(f"endpoint:{labels[i]}" for i in np.flatnonzero(parts.endpoints).tolist()),
        *(f"switch:{switches[i]}" for i in np.flatnonzero(parts.switches).tolist()),
        *(f"uplinks:{switches[i]}" for i in np.flatnonzero(parts.uplinks).tolist()),
        *(f"cable:{name}" for name in cable_names(fabric, np.flatnonzero(parts.cables))),
    )
    return tuple(dict.fromkeys(ids))


def _tallies(fabric: Fabric, every: PartSet, verified: PartSet, rest: PartSet) -> Iterator[Tally]:
    tier = fabric.tier[fabric.n_endpoints :]
    kinds: dict[TallyKind, tuple[str, Bools | bool]] = {
        "endpoints": ("endpoints", True),
        "leaves": ("switches", tier <= 1),
        "uplinks": ("uplinks", True),
        "spines": ("switches", tier == 2),
        "cores": ("switches", tier > 2),
        "cables": ("cables", True),
    }
    for kind, (column, chosen) in kinds.items():
        size, good, unknown = (int((getattr(own, column) & chosen).sum()) for own in (every, verified, rest))
        if size:
            yield Tally(kind, good, size - good - unknown, unknown)


def _suspected(result: Result, fabric: Fabric) -> PartSet:
    """Return the parts that findings could be of, or mark: a switch by most of its cables, uplinks by any."""
    n, size, leaves = fabric.n_endpoints, len(fabric.names), fabric.tiers[0]
    candidates = {name for finding in result.findings for name in finding.candidates}
    switches = np.array([False] * n + [name in candidates for name in fabric.names[n:]], bool)
    cables = (result.links.status > LinkStatus.OK) | (switches[fabric.cable_a] & switches[fabric.cable_b])
    ends = np.r_[fabric.cable_a, fabric.cable_b]
    switches |= 2 * total(ends, np.tile(cables, 2), size) > total(ends, None, size)
    uplinks = total(leaves.near, cables[leaves.cable], size) > 0
    return PartSet(result.endpoints.status > LinkStatus.OK, switches[n:], uplinks[n:], cables)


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
        named.cables[result.links.status == LinkStatus.WEAK] = True
    return named
