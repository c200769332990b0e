"""Map the flows onto the graph: a measured value, an expected one and a status for each part."""

from collections.abc import Container, Sequence

import numpy as np

from topodiag.analysis.judge.evidence import Evidence
from topodiag.analysis.judge.grouping import Ranked, combine, dense, highest, row_of_highest, total
from topodiag.analysis.result import Finding, LinkStatus, Parts
from topodiag.arrays import Floats
from topodiag.topology.fabric import Fabric
from topodiag.topology.tiers import Tier, tiers_of


def untested(size: int) -> Parts:
    """Return rows for parts that nothing crossed."""
    return Parts(np.full(size, np.nan), np.full(size, np.nan), np.zeros(size, np.uint8))


def endpoint_parts(fabric: Fabric, network: Evidence | None, findings: Sequence[Finding]) -> Parts:
    """Give each endpoint the best it did in its slower direction, or what a finding says of it."""
    parts = untested(fabric.n_endpoints)
    if network is not None:
        _fill_from_best_flows(parts, network)
    for finding in sorted(findings, key=_status):
        if finding.kind == "uplinks" or _in_uplinks(fabric, finding):
            continue
        members = list(finding.endpoints)
        if finding.kind != "path" or finding.confirmed or finding.severity == "fail":
            parts.status[members] = np.maximum(parts.status[members], _status(finding))
        if finding.kind == "cluster":
            parts.expected[members] = fabric.line_gbytes_per_s[members]
        elif finding.kind != "path" and finding.cables:
            parts.measured[members], parts.expected[members] = finding.measured, finding.expected
    return parts


def _fill_from_best_flows(parts: Parts, network: Evidence) -> None:
    fabric, size = network.fabric, len(network.best)
    rate, ends = np.tile(network.samples.rate, 2), np.arange(len(network.sides))
    # The median of flows that ran alone is fairer than the best, which would flatter a noisy link.
    alone = np.tile(network.load.alone & ~network.slow, 2)
    median = Ranked(network.sides[alone], rate[alone]).quantiles(0.5, size)
    best = row_of_highest(network.sides, rate, size)
    measured = np.where(np.isfinite(median), median, np.where(best >= 0, rate[ends[best]], np.nan))
    expected = np.where(
        np.isfinite(median), np.tile(network.reference.healthy, 2)[best], np.tile(network.likely, 2)[best]
    )
    side = 2 * np.arange(fabric.n_endpoints) + np.nan_to_num(measured / expected, nan=np.inf).reshape(
        -1, 2
    ).argmin(axis=1)
    if network.by_node:
        side = side[np.searchsorted(fabric.node_of, fabric.node_of)]
    tested = np.isfinite(measured[side])
    parts.measured[tested], parts.expected[tested] = measured[side[tested]], expected[side[tested]]
    # Nobody knows which of a node's NICs such a transport used.
    unsure = network.by_node & (np.bincount(fabric.node_of)[fabric.node_of] > 1)
    parts.status[tested & ~unsure] = LinkStatus.OK


def link_parts(
    fabric: Fabric,
    network: Evidence | None,
    endpoints: Parts,
    findings: Sequence[Finding],
    partial: Container[str],
) -> Parts:
    """Give each cable its endpoint's figures, or an even share of what its leaf's uplinks carried.

    The findings named in `partial` lie in only some of their cables.
    """
    parts = untested(len(fabric.cable_a))
    if network is None:
        return parts
    host = np.minimum(fabric.cable_a, fabric.cable_b)
    access = np.flatnonzero(host < fabric.n_endpoints)
    host = host[access]
    share = np.nan_to_num(fabric.cable_gbytes_per_s[access] / fabric.line_gbytes_per_s[host], nan=0)
    share = np.where(share > 0, share, 1 / np.bincount(host)[host])
    parts.measured[access] = endpoints.measured[host] * share
    parts.expected[access] = endpoints.expected[host] * share
    parts.status[access] = np.isfinite(parts.measured[access]) & (endpoints.status[host] > 0)
    for tier in tiers_of(fabric) if not network.by_node else ():
        measured, expected = busiest_round(network, tier)
        speed = fabric.cable_gbytes_per_s[tier.cable]
        share = speed / total(tier.owner, speed, tier.n_groups)[tier.owner]
        share = np.where(np.isfinite(share), share, 1 / tier.n_uplinks[tier.owner])
        parts.measured[tier.cable] = measured[tier.owner] * share
        parts.expected[tier.cable] = expected[tier.owner] * share
        parts.status[tier.cable] = np.isfinite(measured[tier.owner])
    for finding in findings:
        if finding.kind != "path" or finding.confirmed or finding.severity == "fail":
            cables = list(finding.cables)
            status = LinkStatus.SUSPECT if finding.id in partial else _status(finding)
            parts.status[cables] = np.maximum(parts.status[cables], status)
    return parts


def busiest_round(network: Evidence, tier: Tier) -> tuple[Floats, Floats]:
    """Return what each group's uplinks carried and should have, in their slower direction, at full load."""
    group = tier.group_of[network.sides // 2].reshape(2, -1)
    ends = np.flatnonzero(np.tile(group[0] != group[1], 2))
    flow, size = ends % len(network.samples), 2 * tier.n_groups
    key = 2 * group.ravel()[ends].astype(np.int64) + network.sides[ends] % 2
    trunk, n_trunks = dense(combine(network.samples.round[flow], key))
    owner = highest(trunk, key, n_trunks).astype(int)
    measured, expected = (
        total(trunk, rate[flow], n_trunks) for rate in (network.samples.rate, network.likely)
    )
    full = expected >= 0.9 * highest(owner, expected, size)[owner]
    # The best of those rounds, since a slow partner must not count against it.
    best = row_of_highest(owner[full], (measured / expected)[full], size)
    measured, expected = (np.r_[column[full], np.nan][best] for column in (measured, expected))
    side = 2 * np.arange(tier.n_groups) + np.nan_to_num(measured / expected, nan=np.inf).reshape(
        -1, 2
    ).argmin(axis=1)
    return measured[side], expected[side]


def _status(finding: Finding) -> int:
    """Call a part weak only where it is itself the failure, and not one of several candidates."""
    sure = finding.severity == "fail" and finding.kind != "path"
    return LinkStatus.WEAK if sure else LinkStatus.SUSPECT


def _in_uplinks(fabric: Fabric, finding: Finding) -> bool:
    first = finding.cables[:1]
    return any(min(fabric.cable_a[cable], fabric.cable_b[cable]) >= fabric.n_endpoints for cable in first)
