"""Where a finding lies: on which cables, inside a node, or in a switch."""

import numpy as np

from topodiag.analysis.result import Finding
from topodiag.report.view import View

AT_A_NIC = ("endpoint", "degraded", "missing", "miswired")
"""The kinds that lie on an endpoint's cable, unless they name another."""


def is_inside_node(view: View, finding: Finding) -> bool:
    """Tell whether a finding is of NVLink or PCIe between one node's GPUs, and so of no cable."""
    if finding.kind not in ("endpoint", "node", "path") or finding.cables or not finding.endpoints:
        return False
    return bool(view.weak_inside_node[list(finding.endpoints)].any()) and (
        len(set(view.fabric.node_of[list(finding.endpoints)].tolist())) == 1
    )


def switch_of(view: View, finding: Finding) -> int | None:
    """Return the vertex of the switch that a finding is about, if it is about one that is there."""
    return view.switch_vertex.get(finding.target) if finding.kind in ("switch", "uplinks") else None


def cables_of(view: View, finding: Finding) -> list[int]:
    """Return the described cables among which a finding lies. One in a host or a route lies on none."""
    fabric, switch = view.fabric, switch_of(view, finding)
    if finding.kind in ("cluster", "rail", "node", "group", "routing") or is_inside_node(view, finding):
        return []
    if finding.kind == "path":  # it blames neither end, and so neither's own cable
        return [cable for cable in finding.cables if view.fabric.between_switches[cable]]
    if finding.cables:
        return [cable for cable in finding.cables if view.fabric.described[cable]]
    if switch is not None:
        at = np.flatnonzero((fabric.cable_a == switch) | (fabric.cable_b == switch))
        far = fabric.cable_a[at] + fabric.cable_b[at] - switch
        upward = fabric.tier[far] > fabric.tier[switch]
        return [int(cable) for cable in (at[upward] if finding.kind == "uplinks" else at)]
    # What an audit finds missing is not in the topology; the cables that are there are the sound ones.
    if finding.kind not in AT_A_NIC or view.result.launch.command == "audit":
        return []
    own = (cable for endpoint in finding.endpoints for cable in view.endpoint_cables.get(endpoint, ()))
    return [cable for cable in own if view.fabric.described[cable]]
