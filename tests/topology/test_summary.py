"""The theoretical bisection bandwidth."""

import itertools
import random

import networkx as nx
import pytest

from topodiag.topology.load import parse_yaml_topology
from topodiag.topology.summary import bisection_gbytes_per_s


def width(text):
    """Return the width of a fabric whose cables carry 1 GB/s, unless they say otherwise."""
    return bisection_gbytes_per_s(parse_yaml_topology(f"speed: 1 GB/s\n{text}", "pod.yaml"))


def links(*entries):
    return "fabric:\n  links:\n" + "".join(f'  - {{a: "{a}", b: "{b}", count: {n}}}\n' for a, b, n in entries)


@pytest.mark.parametrize(
    ("nodes", "fabric", "expected"),
    [
        (1, "spines: 2", None),
        (7, "spines: 0", 6),
        (8, "spines: 1", 8),
        (8, "spines: 0, nodes_per_leaf: 4", 0),
        (8, "spines: 1, nodes_per_leaf: 4", 2),
        (12, "spines: 1, nodes_per_leaf: 4", 6),
        (64, "spines: 2, nodes_per_leaf: 4, layout: top-of-rack", 16),
        (8, "layout: rail-optimized", 8),
        (8, "layout: top-of-rack, nodes_per_leaf: 4", None),
        (8, "spines: 2, nodes_per_leaf: 4, uplink_speed: 1M", 0.0005),
    ],
)
def test_layouts_with_two_rails(nodes, fabric, expected):
    assert width(f"nodes: n[1-{nodes}]\nrails: 2\nfabric: {{{fabric}}}") == expected


def test_the_cut_follows_the_pods_however_nodes_are_numbered():
    hosts = [(f"n{i}/r", f"leaf{i % 16}", 1) for i in range(64)]
    leaves = [(f"leaf{i}", f"spine{i % 4}", 4) for i in range(16)]
    assert width(links(*hosts, *leaves, ("spine[0-3]", "core", 3))) == 6


def test_a_ring_of_switches_is_cut_in_two_places():
    hosts = [(f"n{i}/r", f"sw{i * 5 % 12}", 4) for i in range(12)]
    assert width(links(*hosts, *((f"sw{i}", f"sw{(i + 1) % 12}", 1) for i in range(12)))) == 2


def test_hosts_cabled_back_to_back():
    assert width(links(("a/r0", "b/r0", 1), ("a/r1", "b/r1", 1))) == 2


def narrowest_of_all(entries, nodes):
    graph = nx.Graph()
    graph.add_edges_from((a.split("/")[0], b, {"capacity": n}) for a, b, n in entries)

    def cut(half):
        sided = graph.copy()
        sided.add_edges_from((node, node in half) for node in nodes)
        return nx.minimum_cut_value(sided, True, False)

    return min(map(cut, itertools.combinations(nodes, len(nodes) // 2)))


@pytest.mark.parametrize("seed", range(12))
def test_uneven_trees_agree_with_trying_every_split(seed):
    rng = random.Random(seed)
    nodes = [f"n{i}" for i in range(rng.randint(5, 9))]
    entries = [(f"{node}/r", f"leaf{rng.randrange(6)}", rng.randint(2, 3)) for node in nodes]
    entries += [(f"leaf{i}", f"spine{rng.randrange(2)}", rng.randint(1, 5)) for i in range(6)]
    entries += [(f"spine{i}", "core", rng.randint(1, 6)) for i in range(2)]
    assert width(links(*entries)) == narrowest_of_all(entries, nodes)
