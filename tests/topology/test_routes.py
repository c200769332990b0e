"""The links that flows cross, against networkx and against values worked out by hand."""

from random import Random

import networkx as nx
import numpy as np
import pytest

from benchmarks.accuracy.rewiring import REWIRED
from topodiag.simulate.shapes import Shape
from topodiag.topology.fabric import Fabric
from topodiag.topology.layout import assume_wiring
from topodiag.topology.routes import links_of, route

PODS = Shape(16, 2, nodes_per_leaf=4, spines=2, links_per_spine=2, leaves_per_pod=2, links_per_core=4).build()


@pytest.mark.parametrize("family", [None, *REWIRED])
def test_a_flow_crosses_just_the_cables_of_its_shortest_paths(family):
    topology = REWIRED[family](PODS, Random(0)) if family else PODS
    fabric, random = Fabric(topology), Random(1)
    links = links_of(fabric)
    for a, b in (random.sample(range(fabric.n_endpoints), 2) for _ in range(20)):
        ends = fabric.names[a], fabric.names[b]
        graph = nx.Graph((c.a, c.b) for c in topology.cables if "/" not in c.a or c.a in ends)
        paths = list(nx.all_shortest_paths(graph, *ends))
        routes = route(fabric, np.array([a]), np.array([b]))
        crossed = {
            frozenset((topology.cables[c].a, topology.cables[c].b)) for c in links.cables_of(routes.link)
        }
        assert crossed == {frozenset(hop) for path in paths for hop in nx.utils.pairwise(path)}
        assert routes.share.sum() == pytest.approx(len(paths[0]) - 1)


def test_switches_that_lead_to_the_same_leaves_share_their_trunks():
    links = links_of(Fabric(PODS))
    assert np.bincount(links.tier).tolist() == [0, 8, 4, 1]
    assert sorted(set(links.gbytes_per_s[links.trunks])) == [4 * 50, 8 * 50]


def test_undescribed_wiring_is_one_link_of_unknown_speed():
    fabric = Fabric(assume_wiring("cluster", PODS.endpoints, 50))
    routes, links = route(fabric, np.array([0]), np.array([5])), links_of(fabric)
    assert routes.link.tolist() == [0, 11, links.first_undescribed]
    assert np.isnan(links.gbytes_per_s[links.first_undescribed])
