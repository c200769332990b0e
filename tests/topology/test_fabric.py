"""The tier of each switch, which the audit, the diagnosis and the reports all take from Fabric."""

from dataclasses import replace

import pytest

from tests.importers.wiring.exports import wired
from topodiag.analysis.analyze import analyze
from topodiag.runner.steps import simulate_diagnosis
from topodiag.simulate.simulator import Simulator
from topodiag.topology.fabric import Fabric
from topodiag.topology.layout import assume_wiring

HOSTS = [(f"gpu{leaf}{n}/mlx5_0", f"leaf{leaf}") for leaf in range(8) for n in range(4)]
CLOS = HOSTS + [(f"leaf{leaf}", f"spine{spine}") for leaf in range(8) for spine in range(4)]
STRAY_HOST = [("ufm/mlx5_0", "spine0")]
EMPTY_LEAF = [("leaf8", f"spine{spine}") for spine in range(4)]


def tiers(topology):
    fabric = Fabric(topology)
    return dict(zip(fabric.names, fabric.tier.tolist(), strict=True))


@pytest.mark.parametrize("more", [[], STRAY_HOST, EMPTY_LEAF], ids=["plain", "stray host", "empty leaf"])
def test_a_leaf_is_a_leaf_and_a_spine_a_spine_wherever_the_hosts_are(more):
    found = tiers(wired(CLOS + more))
    assert found == {name: 0 if "/" in name else 1 if "leaf" in name else 2 for name in found}


def test_cables_to_a_spine_with_a_stray_host_are_uplinks():
    fabric = Fabric(wired(CLOS + STRAY_HOST))
    (leaves,) = fabric.tiers
    assert leaves.n_uplinks[leaves.group_of[: len(HOSTS)]].tolist() == len(HOSTS) * [4]


def test_a_stray_host_on_a_spine_fails_no_healthy_fabric():
    fabric = Fabric(replace(wired(CLOS + STRAY_HOST), routing="adaptive"))
    result = analyze(simulate_diagnosis(Simulator(fabric, [], seed=0), time=1.8e9))
    assert (result.verdict, result.findings) == ("pass", ())


def test_an_assumed_switch_is_above_what_is_cabled_to_it_and_an_unreached_one_has_no_tier():
    topology = wired([*HOSTS, ("leaf0", "fabric"), ("leaf1", "fabric"), ("spare0", "spare1")])
    switches = tuple(replace(switch, assumed=switch.name == "fabric") for switch in topology.switches)
    found = tiers(replace(topology, switches=switches))
    assert (found["leaf0"], found["fabric"], found["spare0"]) == (1, 2, -1)
    assert tiers(assume_wiring("hosts", topology.endpoints))["fabric"] == 1
