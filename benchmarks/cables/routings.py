"""Fabrics routed by real OpenSM on ibsim, before and after the loss of a cable."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from tests.lab.ibsim import ENGINES, Subnet, three_tiers, two_tiers
from topodiag.arrays import split
from topodiag.importers.forwarding_tables import with_routes
from topodiag.importers.topology import load_topology
from topodiag.topology.fabric import Fabric

SHAPES = {
    "two tiers": two_tiers(leaves=16, hosts=16, spines=8, parallel=2, rails=4),
    "three tiers": three_tiers(pods=4, leaves=4, hosts=8, spines=4, parallel=2, cores=2),
    "oversubscribed": two_tiers(leaves=8, hosts=20, spines=4, parallel=3),
}


@dataclass(frozen=True)
class Routing:
    shape: str
    engine: str
    fabric: Fabric
    rerouted: Fabric
    """The same cables, with the tables that the engine made once one of them was pulled."""
    pulled: str

    @cached_property
    def sharing(self) -> set[bytes]:
        """Return, for each direction of each cable, the routes that cross it, without naming the cable."""
        forwarding = self.fabric.forwarding
        leaf, dst = np.meshgrid(np.unique(forwarding.leaf_of), np.arange(self.fabric.n_endpoints))
        hops = forwarding.trace(leaf.ravel(), dst.ravel()).hops
        route, place = np.nonzero(hops >= 0)
        return {route[rows].tobytes() for _, rows in split(hops[route, place])}


def capture(folder: Path, shape: str, engine: str) -> Routing:
    """Route a shape, unless `folder` has its dumps already."""
    names = ("ibnetdiscover", "before", "after")
    wiring, before, after = (folder / f"{shape}-{engine}-{name}.txt" for name in names)
    subnet = Subnet(SHAPES[shape])
    port = len(subnet.peers["leaf3"]) - 1
    pulled = "leaf3:{} {}:{}".format(port, *subnet.peers["leaf3"][port - 1])
    if not after.exists():
        with subnet:
            subnet.route(engine)
            wiring.write_text(subnet.run("ibnetdiscover"))
            before.write_text(subnet.run("dump_fts"))
            subnet.unlink("leaf3", port)
            subnet.route(engine)
            after.write_text(subnet.run("dump_fts"))
    topology = replace(load_topology(wiring), name=shape)
    return Routing(
        shape, engine, *(Fabric(with_routes(topology, [path, path])) for path in (before, after)), pulled
    )


def capture_all(folder: Path) -> list[Routing]:
    folder.mkdir(parents=True, exist_ok=True)
    return [capture(folder, shape, engine) for shape in SHAPES for engine in ENGINES]
