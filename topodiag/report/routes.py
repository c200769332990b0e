"""Name the switches that a pair's traffic can cross."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra

from topodiag.report.figures import name_range
from topodiag.topology.fabric import Crosses, Fabric


class Routes:
    """Shortest routes over a fabric's switches. Which of them a flow took is not known."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        a, b = fabric.cable_a, fabric.cable_b
        trunk = (a >= fabric.n_endpoints) & (b >= fabric.n_endpoints)
        size = len(fabric.names)
        self._graph = coo_array((np.ones(trunk.sum()), (a[trunk], b[trunk])), shape=(size, size)).tocsr()

    def describe(self, src: int, dst: int, crosses: int) -> str:
        """Return each hop in turn, such as `leaf1 > spine[1-8] > leaf4`."""
        fabric = self._fabric
        leaves = fabric.leaf_of[[src, dst]]
        if crosses not in (Crosses.LEAF, Crosses.SPINE) or leaves.min() < 0:
            return "inside the node" if crosses == Crosses.NODE else Crosses(crosses).word
        from_src, from_dst = dijkstra(self._graph, directed=False, indices=leaves, unweighted=True)
        length = from_src[leaves[1]]
        if not np.isfinite(length):
            return Crosses(crosses).word
        on_route = from_src + from_dst == length
        hops = (np.flatnonzero(on_route & (from_src == hop)) for hop in range(int(length) + 1))
        return " > ".join(name_range([fabric.names[v] for v in hop], "switch", 30) for hop in hops)
