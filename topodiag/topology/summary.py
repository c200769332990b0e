"""A topology in a few numbers."""

from collections import Counter
from typing import Any

import numpy as np

from topodiag.topology.cuts import bisection_gbytes_per_s
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Topology

FORMAT = 1


def summarise(topology: Topology) -> dict[str, Any]:
    """Return what `topology show --json` prints. Assumed switches and their cables are not counted."""
    fabric = Fabric(topology)
    real = fabric.described
    tiers = fabric.tier[fabric.n_endpoints :][~fabric.assumed[fabric.n_endpoints :]]
    at_host = ~fabric.between_switches
    uncabled = np.setdiff1d(np.arange(fabric.n_endpoints), np.r_[fabric.cable_a, fabric.cable_b])
    return {
        "format": FORMAT,
        "name": topology.name,
        "nodes": len(topology.nodes),
        "endpoints": len(topology.endpoints),
        "switches": len(tiers),
        "cables": int(real.sum()),
        "bisection_gbytes_per_s": bisection_gbytes_per_s(topology) if topology.endpoints else None,
        "rails": list(topology.rails),
        "routing": topology.routing,
        "switches_by_tier": np.bincount(tiers[tiers > 0])[1:].tolist(),
        "host_cables": _by_speed(fabric.cable_gbytes_per_s[at_host].tolist()),
        "switch_cables": _by_speed(fabric.cable_gbytes_per_s[real & ~at_host].tolist()),
        "oversubscription": _oversubscription(fabric),
        "islands": len(np.unique(np.delete(fabric.island_of, uncabled))),
        "wiring_assumed": bool(fabric.assumed.any()),
        "uncabled": [topology.labels[i] for i in uncabled],
        "notes": list(topology.notes),
    }


def _by_speed(speeds: list[float]) -> list[dict[str, float | None]]:
    counts = Counter(speed if speed > 0 else None for speed in speeds)
    return [{"gbytes_per_s": speed, "count": count} for speed, count in counts.most_common()]


def _oversubscription(fabric: Fabric) -> float | None:
    """Return the highest ratio of a leaf's host cables to its uplinks, in line rate."""
    near, far = np.r_[fabric.cable_a, fabric.cable_b], np.r_[fabric.cable_b, fabric.cable_a]
    speed = np.tile(fabric.cable_gbytes_per_s, 2)
    on_leaf = (fabric.tier[near] == 1) & ~fabric.assumed[near] & (near != far)
    down, up = (
        np.bincount(near[chosen], speed[chosen], len(fabric.names))
        for chosen in (on_leaf & (far < fabric.n_endpoints), on_leaf & (far >= fabric.n_endpoints))
    )
    known = (down > 0) & (up > 0)
    return round(float((down[known] / up[known]).max()), 3) if known.any() else None
