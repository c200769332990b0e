"""Name a cable between switches by both its ends, such as `leaf3:17 spine1:4`."""

import numpy as np

from topodiag.arrays import Bools, Ints
from topodiag.topology.fabric import Fabric


def reversed_names(fabric: Fabric, cables: Ints) -> Bools:
    """Tell which cables' names start with their end `b`. The end nearer to the hosts comes first."""
    a, b = fabric.cable_a[cables], fabric.cable_b[cables]
    return np.where(fabric.tier[a] == fabric.tier[b], b < a, fabric.tier[b] < fabric.tier[a])


def cable_ends(fabric: Fabric, cable: int) -> list[str]:
    """Return `switch:port` for both ends, in the order of the cable's name."""
    own = fabric.topology.cables[cable]
    ends = [f"{name}:{port}" if port else name for name, port in ((own.a, own.a_port), (own.b, own.b_port))]
    return ends[::-1] if reversed_names(fabric, np.array([cable]))[0] else ends


def cable_name(fabric: Fabric, cable: int) -> str:
    """Return the target of a finding about a cable."""
    return " ".join(cable_ends(fabric, cable))
