"""Our own topology file: what it means, and what it refuses."""

import json
from collections import Counter
from pathlib import Path

import pytest
import yaml

from topodiag.errors import InputError
from topodiag.importers.topology import parse_topology
from topodiag.textfile import read_text
from topodiag.topology.graph import to_graph
from topodiag.topology.model import Cable, Endpoint, Marks, Node
from topodiag.topology.write import dump_topology

HOSTS = "nodes: gpu[001-064]\nrails: [mlx5_0, mlx5_3]\nspeed: 400G\n"
POD = f"version: 1\nname: pod-a\n{HOSTS}fabric:\n  nodes_per_leaf: 32\n  spines: 8\n  links_per_spine: 4\n"
COUNTS = ("nodes", "endpoints", "switches", "cables", "bisection_gbytes_per_s")
CONFIGS = Path(__file__).parents[2] / "configs"


def parse(text):
    return parse_topology(text, "pod.yaml")


def counts(cli, path):
    status, out, _ = cli("topology", "show", path, "--json")
    assert status == 0
    return [json.loads(out)[key] for key in COUNTS]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (POD, [64, 128, 12, 256, 3200]),
        (HOSTS, [64, 128, 0, 0, 3200]),
        (HOSTS + "fabric: {nodes_per_leaf: 32}", [64, 128, 4, 128, None]),
        (HOSTS + "fabric: {spines: 0}", [64, 128, 2, 128, 3200]),
        ("nodes: n[1-4]\nrails: 2\n", [4, 8, 0, 0, None]),
    ],
)
def test_show_counts_only_what_is_described(cli, saved, text, expected):
    assert counts(cli, saved(text)) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("one-node", [1, 8, 0, 0, None]),
        ("rail-optimized-pod", [128, 1024, 48, 2048, 25600]),
        ("top-of-rack", [32, 128, 6, 160, 800]),
    ],
)
def test_the_shipped_topologies_have_the_shapes_they_describe(cli, name, expected):
    assert counts(cli, CONFIGS / f"{name}.yaml") == expected


def test_show_gives_the_oversubscription(cli):
    assert "oversubscribed 2:1" in cli("topology", "show", CONFIGS / "top-of-rack.yaml")[1]


def test_a_layout_puts_each_rail_or_each_rack_on_a_leaf():
    by_rail, by_rack = to_graph(parse(POD)), to_graph(parse(POD + "  layout: top-of-rack\n"))
    labels = "gpu001/mlx5_0", "gpu007/mlx5_3", "gpu033/mlx5_0"
    assert [list(by_rail[label]) for label in labels] == [["leaf0"], ["leaf1"], ["leaf2"]]
    assert [list(by_rack[label]) for label in labels] == [["leaf0"], ["leaf0"], ["leaf1"]]
    assert by_rail.number_of_edges("leaf0", "spine7") == 4
    assert by_rail.edges["gpu007/mlx5_3", "leaf1", 13]["gbytes_per_s"] == 50


def test_links_give_the_nodes_and_rails_that_are_left_out():
    topology = parse(
        """
        speed: 100G
        fabric:
          links:
            - {a: "n[2,1]/ib0", b: leaf1, b_port: "[7-8]"}
            - {a: leaf2, b: n2/ib1}
            - {a: "leaf[1-2]", b: "spine[1-2]", count: 2, speed: 800G}
        """
    )
    assert topology.labels == ("n2/ib0", "n2/ib1", "n1/ib0")
    assert topology.cables[1] == Cable("n1/ib0", "leaf1", 12.5, b_port="8")
    assert Counter(cable.gbytes_per_s for cable in topology.cables) == {12.5: 3, 100: 8}


def test_gpus_may_share_a_nic_or_own_several():
    topology = parse(
        """
        nodes: [{name: "n[1-2]", rack: A1, nvlink_domain: nvl1}]
        rails: [{name: efa, nics: "rdmap[0-3]"}, {name: shared, gpus: [1, 2]}]
        endpoints: [{name: n2/shared, nics: ibp9s0}]
        speed: 100G
        marks: {peer_warn: 95%, line_fail: 0.5}
        """
    )
    assert Counter(cable.a for cable in topology.cables)["n1/efa"] == 4
    assert topology.endpoints[3] == Endpoint("n2", "shared", ("ibp9s0",), ("1", "2"))
    assert topology.nodes[1] == Node("n2", "A1", "nvl1")
    assert topology.marks == Marks(peer_warn=0.95, line_fail=0.5)


def test_names_that_look_like_other_types_stay_text():
    topology = parse("nodes: [0012, no, 1:2, 1e3]\nrails: [00]")
    assert [node.name for node in topology.nodes] == ["0012", "no", "1:2", "1e3"]
    assert yaml.safe_load(dump_topology(topology))["nodes"] == ["0012", "no", "1:2", "1e3"]


def test_a_lone_host_named_by_a_number_is_not_written_as_a_count():
    topology = parse("nodes: [7]\nrails: 1\n")
    assert parse(dump_topology(topology)).labels == topology.labels == ("7/0",)


def test_anchors_and_merges_work():
    text = "fabric:\n  links:\n  - &up {a: n1/r, b: leaf, speed: NDR}\n  - {<<: *up, a: n2/r}\n"
    assert parse(text).cables[1] == Cable("n2/r", "leaf", 50)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 10}]\n" for i in range(12))
LINKS = HOSTS + "fabric:\n  links:\n    - {a: gpu001/mlx5_0, b: leaf1, b_port: 1}\n"


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (POD.replace("400G", "400"), 5, "has no unit"),
        (POD.replace("spines:", "spins:"), 8, "did you mean 'spines'"),
        (POD.replace("spines: 8", "spines: many"), 8, "whole number"),
        (POD.replace("spines: 8", "spines: -1"), 8, "greater than"),
        (POD.replace("version: 1", "version: 2"), 1, "version 1"),
        (POD.replace("  spines: 8\n", ""), 8, "needs `spines`"),
        (POD.replace("  spines", "\tspines"), 8, "not tabs"),
        (POD + "  routing: clever\n", 10, "'adaptive'"),
        (POD + "  links: []\n", 7, "one form"),
        (POD + "speed: 200G\n", 10, "twice"),
        (POD + "---\nname: b\n", 10, "second"),
        (POD + "marks: {peer_warn: 90}\n", 10, "90%"),
        (POD + "marks: {peer_warn: 50%}\n", 10, "above"),
        ("rails: 2\nnodes: [gpu[01-04]]\n", 2, '"gpu[01-04]"'),
        ("rails: 2\nnodes:\n  - n[1-4]\n  - n4\n", 4, "n4 is listed twice"),
        ("rails: 2\nnodes: n1 n2\n", 2, "commas"),
        ("nodes: n1\nrails: [a, b\n", 2, "cut short"),
        ("nodes: n1\n", 1, "no rails"),
        ("rails: 8\nnodes: 64\n", 2, "is a count"),
        (LINKS + "    - {a: gpu065/mlx5_0, b: leaf1}\n", 7, "'gpu065'"),
        (LINKS + "    - {a: gpu002/mlx5_1, b: leaf1}\n", 7, "no rail 'mlx5_1'"),
        (LINKS + "    - {a: gpu002, b: leaf1}\n", 7, "is a node"),
        (LINKS + "    - {a: leaf1}\n", 7, "'b' is missing"),
        (LINKS + "    - {a: leaf1, b: leaf1}\n", 7, "itself"),
        (LINKS + "    - {a: leaf1, b: s, a_port: 1}\n", 7, "from line 6"),
        (LINKS + "    - {a: leaf1, b: s, count: 999999999999}\n", 7, "5,000,000 cables"),
        ("nodes: n[1-99999999999]\nrails: 2\n", 1, "1,000,000 names"),
        ("nodes: n[1-9999]\nrails: 9999\n", 2, "2,000,000 endpoints"),
        (POD.replace("spine: 4", "spine: 99999999"), 6, "5,000,000 cables"),
        (BOMB, 7, "aliases"),
        ("nodes: &a [*a]\n", 1, "anchor"),
        ("nodes: " + "[" * 100, 1, "nested"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_mistake_gets_its_file_line_and_remedy(cli, saved, text, line, words):
    path = saved(text, "pod.yaml")
    status, out, error = cli("topology", "show", path)
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert f"{path}:{line}: " in error
    assert words in error
    assert "; " in error


def test_a_file_over_the_limit_is_refused(saved):
    with pytest.raises(InputError, match="over 1 MiB"):
        read_text(saved("#" * (2**20 + 1)), 2**20)
