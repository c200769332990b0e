import pytest

from topodiag.core.findings import KINDS, UNKNOWN_KIND, Finding
from topodiag.core.parts import Part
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
    ("name", "kind", "endpoints", "cables"),
    [
        ("endpoint:a/r0", "endpoint", (0,), (0,)),
        ("degraded:b/mlx5_1:1", "endpoint", (3,), (3,)),
        ("degraded:leaf0:1/2", "port", (2,), (2,)),
        ("stall:b", "node", (2, 3), (2, 3)),
        ("missing:leaf1", "switch", (1, 3), (1, 3, 5)),
        ("missing:c", "unknown", (), ()),
        ("uplinks:leaf1", "uplinks", (), (5,)),
        ("cable:leaf1:9 spine:2", "cable", (), (5,)),
        ("path:a/r0 b", "path", (0, 2, 3), ()),
        ("rail:r0", "rail", (0, 2), (0, 2)),
        ("drift:lab", "cluster", (0, 1, 2, 3), (0, 1, 2, 3)),
    ],
)
def test_a_target_names_a_part(name, kind, endpoints, cables):
    found = part(name)
    assert (found.kind, found.endpoints(FABRIC), found.cables(FABRIC)) == (kind, endpoints, cables)


def test_a_name_is_split_into_its_ports_node_and_rail():
    assert part("cable:leaf1:9 spine:2").ports == (Port("leaf1", "9"), Port("spine", "2"))
    assert (part("stall:b/mlx5_1:1").node, part("stall:b/mlx5_1:1").rail) == ("b", "mlx5_1:1")
    assert (part("degraded:leaf0:1/2").node, part("degraded:leaf0:1/2").device) == (None, "leaf0")


def test_a_part_contains_what_lies_wholly_in_it():
    assert part("node:a").contains(part("endpoint:a/r0"), FABRIC)
    assert part("uplinks:leaf1").contains(part("cable:leaf1:9 spine:2"), FABRIC)
    assert not part("switch:leaf0").contains(part("node:a"), FABRIC)
    assert not part("node:a").contains(part("missing:c"), FABRIC)


def test_an_unknown_kind_drains_nothing_and_is_no_symptom():
    traits = Finding("novel", "a", "fail", "").traits
    assert "novel" not in KINDS
    assert traits is UNKNOWN_KIND
    assert (traits.drains_node, traits.width, traits.needs_traffic) == (False, None, True)
