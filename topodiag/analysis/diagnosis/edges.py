"""Map the flows onto the graph: a measured value, an expected one and a status for each part."""

from collections.abc import Container, Sequence

import numpy as np

from topodiag.analysis.diagnosis.diagnose import Diagnosis
from topodiag.analysis.diagnosis.observations import Observations
from topodiag.analysis.diagnosis.tuning import NOMINAL
from topodiag.analysis.result import Finding, LinkStatus, Parts
from topodiag.arrays import Bools, Floats, Ints, highest, quantiles, row_of_highest
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes.links import links_of


def untested(size: int) -> Parts:
    """Return rows for parts that nothing crossed."""
    return Parts(np.full(size, np.nan), np.full(size, np.nan), np.zeros(size, np.uint8))


class Sides:
    """Every network flow twice: at its sender, as side 2e, and at its receiver, as side 2e + 1."""

    def __init__(self, fabric: Fabric, seen: Observations) -> None:
        self.size = 2 * fabric.n_endpoints
        rows = np.flatnonzero(~seen.local & (np.isfinite(seen.healthy) | seen.dead))
        self.flow, self.side = np.tile(rows, 2), np.r_[2 * seen.src[rows], 2 * seen.dst[rows] + 1]
        self.of_line: Floats = np.nan_to_num(
            seen.line[self.flow] / fabric.line_gbytes_per_s[self.side // 2], nan=1
        )
        """The share of this end's line rate that its partner's allows."""
        self.offered: Floats = self.of_line * np.nan_to_num((seen.fair / seen.healthy)[self.flow], nan=1)
        """The same, with the other flows of its round."""

    def best(self, values: Floats | Bools) -> Floats:
        """Return each endpoint's highest value in its worse direction; minus infinity if it lacks one."""
        return np.asarray(highest(self.side, values.astype(float), self.size).reshape(-1, 2).min(axis=1))


def endpoint_parts(diagnosis: Diagnosis, sides: Sides, findings: Sequence[Finding]) -> Parts:
    """Give each endpoint what it did in its slower direction, or what a finding says of it.

    It is `ok` only if it both sent and received at its full rate.
    """
    fabric, seen, flow = diagnosis.fabric, diagnosis.seen, sides.flow
    cleared = ~seen.under[flow] & (sides.offered > NOMINAL)
    # The median of the flows that cleared it is fairer than the best, which would flatter a noisy link.
    best = np.append(flow, -1)[row_of_highest(sides.side, seen.rate[flow], sides.size)]
    measured, expected = (
        np.where(
            np.isnan(median := quantiles(sides.side[cleared], usual[flow[cleared]], 0.5, sides.size)),
            np.append(other, np.nan)[best],
            median,
        )
        for usual, other in ((seen.rate, seen.rate), (seen.fair, seen.likely))
    )
    side = _slower_sides(measured, expected)
    parts = Parts(measured[side], expected[side], (sides.best(cleared) > 0).astype(np.uint8))
    if seen.by_node.any():  # nobody knows which of a node's NICs such a transport used
        first, alone = fabric.first_of_node, np.bincount(fabric.node_of)[fabric.node_of] == 1
        parts = Parts(parts.measured[first], parts.expected[first], parts.status[first] * alone)
    weak = np.bincount(sides.side[diagnosis.pairs.weak[seen.same_as[flow]]] // 2, minlength=len(side)) > 0
    parts.status[weak & (parts.status == LinkStatus.UNTESTED)] = LinkStatus.SUSPECT
    for finding in sorted(findings, key=status_of):
        if not lies_in_trunks(fabric, finding) and status_of(finding):
            members = list(finding.endpoints)
            parts.status[members] = np.maximum(parts.status[members], status_of(finding))
            if finding.kind == "cluster":
                parts.expected[members] = fabric.line_gbytes_per_s[members]
            elif finding.kind != "path" and finding.cables:
                parts.measured[members], parts.expected[members] = finding.measured, finding.expected
    return parts


def _slower_sides(measured: Floats, expected: Floats) -> Ints:
    share = np.nan_to_num(measured / expected, nan=np.inf).reshape(-1, 2)
    return np.asarray(2 * np.arange(len(share)) + share.argmin(axis=1))


def link_parts(
    diagnosis: Diagnosis, endpoints: Parts, findings: Sequence[Finding], partial: Container[str]
) -> Parts:
    """Give each cable its endpoint's figures, or an even share of what its trunk carried at full load.

    The findings named in `partial` lie in only some of their cables.
    """
    fabric, loads = diagnosis.fabric, diagnosis.loads
    links, parts = links_of(fabric), untested(len(fabric.cable_a))
    full = np.flatnonzero(loads.likely >= NOMINAL * highest(loads.link, loads.likely, links.size)[loads.link])
    # The best of those rounds, since a slow partner must not count against it.
    best = row_of_highest(loads.link[full], (loads.carried / loads.likely)[full], links.size)
    measured, expected = (np.append(column[full], np.nan)[best] for column in (loads.carried, loads.likely))
    status = np.isfinite(measured).astype(np.uint8)
    for by_link, own in zip((measured, expected, status), vars(endpoints).values(), strict=True):
        by_link[: links.first_local] = np.repeat(own, 2)
    status[: links.first_local] = np.repeat(endpoints.status == LinkStatus.OK, 2)
    link, cable = links.cable_link, links.cable
    share = np.nan_to_num(fabric.cable_gbytes_per_s[cable] / links.gbytes_per_s[link], nan=0)
    share = np.where(share > 0, share, 1 / links.n_cables[link])
    row = row_of_highest(cable, -np.nan_to_num((measured / expected)[link], nan=np.inf), len(parts.status))
    known, row = row >= 0, row[row >= 0]
    parts.measured[known], parts.expected[known] = (
        column[link[row]] * share[row] for column in (measured, expected)
    )
    parts.status[known] = -highest(cable, -status[link].astype(float), len(known))[known]
    for finding in findings:
        cables, grave = list(finding.cables), status_of(finding)
        parts.status[cables] = np.maximum(
            parts.status[cables], min(grave, LinkStatus.SUSPECT) if finding.id in partial else grave
        )
    return parts


def status_of(finding: Finding) -> int:
    """Call a part weak only where it is itself the failure, and not one of several candidates."""
    if finding.severity == "warn":
        return LinkStatus.UNTESTED if finding.kind == "path" else LinkStatus.SUSPECT
    return LinkStatus.SUSPECT if finding.kind == "path" or finding.candidates else LinkStatus.WEAK


def lies_in_trunks(fabric: Fabric, finding: Finding) -> bool:
    """Tell whether a finding is about cables between switches, so that its endpoints are only its victims."""
    return bool(finding.cables and fabric.between_switches[finding.cables[0]])
