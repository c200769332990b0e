import numpy as np
import pytest

from topodiag.core.findings import KINDS, UNKNOWN_KIND, Finding
from topodiag.core.parts import Part, widest_parts
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Cable, Endpoint, Node, Port, Switch, Topology

TOPOLOGY = Topology(
    "lab",
    (Node("a"), Node("b")),
    tuple(Endpoint(node, rail) for node in "ab" for rail in ("r0", "mlx5_1:1")),
    (Switch("leaf0"), Switch("leaf1"), Switch("spine")),
    (
        Cable("a/r0", "leaf0", b_port="1/1"),
        Cable("a/mlx5_1:1", "leaf1", b_port="1/1"),
        Cable("b/r0", "leaf0", b_port="1/2"),
        Cable("b/mlx5_1:1", "leaf1", b_port="1/2"),
        Cable("leaf0", "spine", a_port="9", b_port="1"),
        Cable("spine", "leaf1", a_port="2", b_port="9"),
    ),
)
FABRIC = Fabric(TOPOLOGY)


def part(name: str) -> Part:
    kind, _, target = name.partition(":")
    return Finding(kind, target, "fail", "").part(TOPOLOGY)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("endpoint:a/r0", "endpoint"),
        ("degraded:b/mlx5_1:1", "endpoint"),
        ("degraded:leaf0:1/2", "port"),
        ("stall:b", "node"),
        ("missing:leaf1", "switch"),
        ("missing:c", "unknown"),
        ("uplinks:leaf1", "uplinks"),
        ("cable:leaf1:9 spine:2", "cable"),
        ("path:a/r0 b", "path"),
        ("rail:r0", "rail"),
        ("drift:lab", "cluster"),
    ],
)
def test_a_target_names_a_part(name, kind):
    assert part(name).kind == kind


def test_a_name_is_split_into_its_ports_node_and_rail():
    assert part("cable:leaf1:9 spine:2").ports == (Port("leaf1", "9"), Port("spine", "2"))
    assert (part("stall:b/mlx5_1:1").node, part("stall:b/mlx5_1:1").rail) == ("b", "mlx5_1:1")
    assert (part("degraded:leaf0:1/2").node, part("degraded:leaf0:1/2").device) == (None, "leaf0")


@pytest.mark.parametrize(
    ("affected", "parts"),
    [
        ([0, 1, 2, 3], [("cluster", "lab", [0, 1, 2, 3])]),
        ([0, 1, 2], [("rail", "r0", [0, 2]), ("endpoint", "a/mlx5_1:1", [1])]),
        ([2, 3], [("node", "b", [2, 3])]),
    ],
)
def test_the_fewest_parts_account_for_some_endpoints(affected, parts):
    assert list(widest_parts(FABRIC, np.isin(range(4), affected), np.ones(4, bool))) == parts


def test_an_unknown_kind_drains_nothing_and_is_no_symptom():
    traits = Finding("novel", "a", "fail", "").traits
    assert "novel" not in KINDS
    assert traits is UNKNOWN_KIND
    assert (traits.drains_node, traits.width, traits.needs_traffic) == (False, None, True)
