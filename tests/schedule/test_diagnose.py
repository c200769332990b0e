"""The fixed rounds of a diagnosis."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from tests.analysis.diagnosis.fabrics import PODS, RACKS, RAILS
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.schedule.rounds import LOCAL
from topodiag.simulate.shapes import Shape, shape_for
from topodiag.topology.fabric import Crosses, Fabric
from topodiag.topology.layout import assume_wiring

TOPOLOGIES = {
    "rail-optimised": RAILS.build(),
    "top-of-rack": RACKS.build(),
    "three tiers": PODS.build(),
    "unjoined": replace(RAILS, spines=0).build(),
    "odd and uneven": replace(RAILS, nodes=37, rails=3).build(),
    "three racks": replace(RACKS, nodes=12).build(),
    "four nodes": Shape(4, 2, spines=2, links_per_spine=1).build(),
    "no topology": assume_wiring("cluster", replace(RAILS, nodes=9).build().endpoints),
    "4,096 GPUs": shape_for(4096).build(),
}


@pytest.fixture(params=TOPOLOGIES, scope="module")
def plan(request):
    fabric = Fabric(TOPOLOGIES[request.param])
    rounds = diagnosis_rounds(fabric, range(fabric.n_endpoints))
    return fabric, [np.array(round_.groups) for round_ in rounds if round_.profile != LOCAL]


def test_at_most_sixteen_rounds_cross_the_network_and_every_pair_can(plan):
    fabric, rounds = plan
    assert len(rounds) <= 16
    for pairs in rounds:
        assert len(np.unique(pairs)) == pairs.size
        assert not np.isin(fabric.crosses(*pairs.T), (Crosses.NODE, Crosses.NO_PATH)).any()


def test_every_endpoint_meets_several_partners_in_each_direction(plan):
    fabric, rounds = plan
    pairs = np.unique(np.concatenate(rounds), axis=0)
    for side in pairs.T:
        assert np.bincount(side, minlength=fabric.n_endpoints).min() >= 3


def test_every_leaf_sends_and_receives_with_all_its_endpoints_at_once(plan):
    fabric, rounds = plan
    ports = np.bincount(fabric.leaf_of)
    joined = len(np.unique(fabric.island_of)) < np.count_nonzero(ports)
    for side in (0, 1):
        loads = []
        for pairs in rounds:
            leaves = fabric.leaf_of[pairs]
            loads.append(np.bincount(leaves[leaves[:, 0] != leaves[:, 1], side], minlength=len(ports)))
        assert np.array_equal(np.max(loads, axis=0), ports * joined)


def test_part_of_a_cluster_is_planned_by_itself():
    fabric = Fabric(RAILS.build())
    launched = [e for e in range(fabric.n_endpoints) if fabric.node_of[e] % 3 == 0]
    used = {e for round_ in diagnosis_rounds(fabric, launched) for pair in round_.groups for e in pair}
    assert used == set(launched)


def test_an_nvlink_domain_gets_rounds_of_its_own():
    topology = RAILS.build()
    nodes = tuple(replace(node, nvlink_domain=f"rack{i // 4}") for i, node in enumerate(topology.nodes))
    fabric = Fabric(replace(topology, nodes=nodes))
    partners = defaultdict(set)
    for round_ in diagnosis_rounds(fabric, range(fabric.n_endpoints)):
        for a, b in round_.groups if round_.profile == LOCAL else ():
            assert fabric.domain_of[a] == fabric.domain_of[b]
            partners[a].add(b)
            partners[b].add(a)
    assert [len(partners[e]) for e in range(fabric.n_endpoints)] == [3] * fabric.n_endpoints


def test_the_seed_chooses_the_partners():
    fabric, everyone = Fabric(RAILS.build()), range(128)
    assert diagnosis_rounds(fabric, everyone, 1) == diagnosis_rounds(fabric, everyone, 1)
    assert diagnosis_rounds(fabric, everyone, 1) != diagnosis_rounds(fabric, everyone, 2**64)


def test_one_endpoint_has_nothing_to_run():
    assert diagnosis_rounds(Fabric(RAILS.build()), [5]) == []
