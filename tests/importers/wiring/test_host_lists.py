"""Slurm's topologies, and launchers' host files."""

import pytest

from tests.importers.wiring import exports
from tests.importers.wiring.exports import fabric, parse


def test_scontrol_lists_nodes_on_upper_switches_too():
    shown = parse(
        "SwitchName=s0 Level=0 LinkSpeed=1 Nodes=r[1-2]n[1-2]\n"
        "SwitchName=s1 Level=0 LinkSpeed=1 Nodes=x1 Switches=(null)\n"
        "SwitchName=top Level=1 LinkSpeed=1 Nodes=r[1-2]n[1-2],x1 Switches=s[0-1]\n"
    )
    conf = "SwitchName=s0 Nodes=r1n[1-2],\\\nr2n[1-2] # two racks\n"
    conf += 'SwitchName=s1 Nodes="x1"\nSwitchName=top Switches=s0,s1'
    assert shown == parse(conf)
    assert len(shown.endpoints) == 5


def test_slurm_blocks_become_nvlink_domains():
    blocks = parse(
        "BlockName=b1 BlockIndex=0 Nodes=n[1-2] BlockSize=2\nBlockName=b2 Nodes=n3\nBlockSizes=2,4\n"
        "AggregatedBlock=b1,b2 BlockIndex=2 Nodes=n[1-3] BlockSize=4"
    )
    assert [node.nvlink_domain for node in blocks.nodes] == ["b1", "b1", "b2"]
    text = """
    - {topology: other, tree: {switches: [{switch: s, nodes: x}]}}
    - topology: main
      cluster_default: true
      block: {blocks: [{block: b1, nodes: "n[1-2]"}, {block: b2, nodes: n3}]}
    """
    assert parse(text) == blocks


def test_host_files_of_every_launcher():
    text = "n1 slots=8 max_slots=8\nn2:4\nn2:4\nme@n3.site # spare\n10.0.0.4:2:ib0\nn[5-6]\nn7:2 ifhn=n7-ib\n"
    assert [node.name for node in parse(text).nodes] == ["n1", "n2", "n3.site", "10.0.0.4", "n5", "n6", "n7"]
    assert [node.name for node in parse("node1,node2\n").nodes] == ["node1", "node2"]


def test_slurm_yaml_with_sorted_keys():
    text = "- cluster_default: true\n  topology: t\n  tree:\n    switches:\n    - {nodes: n1, switch: s}\n"
    assert parse(text) == parse("SwitchName=s Nodes=n1")


def test_flags_supply_what_slurm_does_not_say(cli, saved):
    path = saved(exports.slurm_conf(fabric(4, 2, 2, arrangement="top-of-rack")))
    status, out, said = cli("topology", "import", path, "--rails", "ib[0-1]", "--speed", "HDR")
    assert status == 0
    assert {(c.a, c.gbytes_per_s) for c in parse(out).cables} >= {("gpu004/ib1", 25), ("leaf0", None)}
    assert "how many cables" in said


def test_a_node_in_two_slurm_ranges_is_named(cli, saved):
    conf = "SwitchName=a Nodes=n[1-5]\nSwitchName=b Nodes=n[5-9]\nSwitchName=top Switches=a,b\n"
    said = " ".join(cli("topology", "audit", saved(conf))[1].split())
    assert "than the other nodes: n5. n5 is under a and b" in said
    assert "each node has one rail" not in said
    assert "than the other nodes" not in " ".join(parse(exports.slurm_conf(fabric())).notes)


@pytest.mark.parametrize("key", ["AggregatedBlock", "BlockName"])
def test_a_larger_slurm_block_is_said_to_be_left_out(key):
    topology = parse(f"BlockName=b1 Nodes=n[1-2]\nBlockName=b2 Nodes=n[3-4]\n{key}=b[1-2] Nodes=n[1-4]\n")
    assert [node.nvlink_domain for node in topology.nodes] == ["b1", "b1", "b2", "b2"]
    assert topology.notes[0].startswith("Left out: the larger blocks b[1-2]. If NVLink joins")
