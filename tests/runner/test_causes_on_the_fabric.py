"""Causes that are named from real packets, with no cable blamed for what is not the cable's."""

import json
import subprocess

import pytest

from tests.lab import wiring
from tests.launching import TOPODIAG
from tests.measuring import verdict, with_patch
from topodiag.journal.reader import open_run

PATIENT = """
from topodiag.runner import split
split.BUDGET_S, split._PACKETS_S, split._LOOPBACK_S, split._PAIR_STEP_S = 120, 3, 40, 20
"""
AS_IF_ON_GPUS = """
from dataclasses import replace
split._PAIR_S = 3  # beside which a shaper's burst is nothing
def on_a_gpu(binding):
    return replace(binding, gpu_uuid="GPU-absent", gpu_bus_id="7e57:99:00.0")
measure = split.measure
split.measure = lambda cases, call: measure(
    [case._replace(binding=on_a_gpu(case.binding), partner=on_a_gpu(case.partner)) for case in cases], call
)
"""


def ip(fabric, namespace, *lines, tool="ip"):
    batch = fabric.inside(namespace, [tool, "-batch", "-"])
    subprocess.run(batch, input="\n".join([*lines, ""]), text=True, check=True)


def measure(fabric, transport, *flags, patch=""):
    """Return the result of a bisection, and the figures of the paths that it split."""
    run = fabric.folder / "run"
    flags += ("--json", "--transport", transport, "--topology", fabric.topology, "--out", run)
    done = fabric.run(with_patch(PATIENT + patch, "bisection", *flags))
    assert done.stdout, done.stderr
    splits = [split for record in open_run(run).records() for split in getattr(record, "splits", ())]
    return json.loads(done.stdout), splits


def causes(result):
    """Return each finding's target and cause, but for the stray slow pairs of a busy machine."""
    stray = ("warn", None)
    return [(f["target"], f["cause"]) for f in result["findings"] if (f["severity"], f["cause"]) != stray]


def test_a_host_with_a_small_mtu_is_named(lab):
    fabric = lab(nodes=2, rails=1, spines=0, mbit=40)
    ip(fabric, "node1", "link set rail0 mtu 1500")
    ip(fabric, "leaf0", "link set node1 mtu 1500")
    result, _ = measure(fabric, "tcp")
    assert causes(result) == [("node1/rail0", "mtu")]
    assert "ip link set rail0 mtu 9000" in result["findings"][0]["action"]


def test_a_switch_port_that_drops_full_packets_is_named_by_their_loss(lab):
    fabric = lab(nodes=4, rails=1, spines=0, mbit=40)
    ip(fabric, "leaf0", "link set node1 mtu 1500")
    ip(fabric, "node1", "link set rail0 gso_max_segs 1")  # a veth lets a packet of several segments through
    result, _ = measure(fabric, "tcp", "--timeout", 5)
    assert causes(result) == [("node1/rail0", "mtu")]
    assert "cable" not in result["findings"][0]["action"]


def join_the_rails(fabric, careless):
    """Put every rail on one bridge and in one subnet. All but the `careless` node set arp_ignore."""
    ip(fabric, "leaf0", "link add both up type bridge")
    for node in range(fabric.shape.nodes):
        leaf0 = f"{fabric.folder.name}-leaf0"
        ip(fabric, "leaf1", f"link set node{node} down", f"link set node{node} netns {leaf0} name two{node}")
        ip(fabric, "leaf0", *(f"link set {port}{node} master both up" for port in ("node", "two")))
        ip(fabric, "leaf0", *wiring.shaper_lines(f"two{node}", fabric.shape.mbit), tool="tc")
        for rail in range(2):
            address, table = f"10.9.0.{10 * (rail + 1) + node}", 100 + rail
            lines = (f"addr flush dev rail{rail}", f"addr add {address}/24 dev rail{rail}")
            lines += (
                f"rule add from {address} lookup {table}",
                f"route add 10.9.0.0/24 dev rail{rail} table {table}",
            )
            ip(fabric, f"node{node}", *lines)
        settings = (f"arp_ignore={int(node != careless)}", "arp_announce=2")
        command = ["sysctl", "-qw", *(f"net.ipv4.conf.all.{setting}" for setting in settings)]
        subprocess.run(fabric.inside(f"node{node}", command), check=True)
    fabric.topology.write_text(
        f"nodes: node[0-{fabric.shape.nodes - 1}]\nrails: [rail0, rail1]\nspeed: 40M\n"
    )


def test_arp_flux_is_named(lab):
    fabric = lab(nodes=2, rails=2, spines=0, mbit=40)
    join_the_rails(fabric, careless=1)
    result, _ = measure(fabric, "tcp")
    assert causes(result) == [("node1", "arp")]


COUNT = """
from topodiag.transport.packet_sizes import PacketCounter
counter = PacketCounter("10.9.0.21", "rail1")
print(counter.address[1], flush=True)
print(counter.count(60)[2])
"""
SEND = """
from topodiag.transport.packet_sizes import PacketCounter
PacketCounter("10.9.0.20", "rail1").send(("10.9.0.21", {}), 9000, 60)
"""


@pytest.mark.untimed
@pytest.mark.parametrize(("answered", "wrong_way"), [("rail0", "rail0"), ("rail1", "None")])
def test_packets_that_come_in_by_another_rail_show_it(lab, answered, wrong_way):
    fabric = lab(nodes=2, rails=2, spines=0, mbit=40)
    join_the_rails(fabric, careless=1)
    address = fabric.inside("node1", ["cat", f"/sys/class/net/{answered}/address"])
    mac = subprocess.check_output(address, text=True).strip()
    ip(fabric, "node0", f"neigh replace 10.9.0.21 lladdr {mac} dev rail1")  # which answers first is a race
    python = [TOPODIAG[0], "-c"]
    with subprocess.Popen(fabric.inside("node1", [*python, COUNT]), stdout=subprocess.PIPE, text=True) as end:
        subprocess.run(fabric.inside("node0", [*python, SEND.format(int(end.stdout.readline()))]), check=True)
        assert end.stdout.read().strip() == wrong_way


def test_a_slow_cable_is_told_from_its_nic_though_the_gpu_cannot_be_measured(hca_lab):
    fabric = hca_lab(nodes=4, rails=1, spines=0, mbit=40, roce=True)
    fabric.set_rate(*fabric.cable("node1/mlx5_1"), 10)
    result, (split,) = measure(fabric, "rdma", patch=AS_IF_ON_GPUS)
    assert (result["verdict"], split.gpu_copy.gbytes_per_s, bool(split.gpu_copy.problem)) == (
        "fail",
        None,
        True,
    )
    assert split.host_pair.gbytes_per_s < 0.002 < 0.004 < split.loopback.gbytes_per_s
    assert (split.packets.full_share > 0, split.loopback.links[0].lanes) == (True, 16)
    assert causes(result) == [("node1/mlx5_1", "cable")]


@pytest.mark.untimed
def test_one_host_runs_each_nic_in_loopback(hca_lab, monkeypatch):
    fabric = hca_lab(nodes=1, rails=1, spines=0, roce=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(fabric.folder / "lib"))
    patient = "from topodiag.transport import node_load as n; n._LONGEST_S = n._OPEN_S = n._DEVICE_S = 60"
    command = with_patch(patient, "preflight", "--node", "--load", "--json", "--gpus", 0)
    done = subprocess.run(fabric.inside("node0", fabric.with_hcas(command)), capture_output=True, text=True)
    assert verdict(done, 0)["load_gbytes_per_s"]["mlx5_1"] > 0
