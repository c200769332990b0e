"""Tracing and steering with real packets, under Linux's own hashes and limits on ICMP."""

import json
import random
from dataclasses import replace

import pytest

from benchmarks.traced.lab import SHAPE
from tests.measuring import command, needs_gpu, pair_rounds, verdict, with_patch
from topodiag.transport.protocol import SoftwareError
from topodiag.transport.tcp import TcpTransport

MBIT = 40
LOAD = ("--size=2M", "--iters=1", "--warmup-iters=0", "--timeout=5", "--out=run")
BESIDE = f"""
from topodiag.capabilities import Layer, register
register("unsteered", Layer.NIC, "{__name__}:UnsteeredTransport", chooses_rail=True)
register("broken", Layer.NIC, "{__name__}:BrokenTransport", chooses_rail=True)
from topodiag.analysis.retests import batch
from topodiag.runner import steering
batch.MAX_BATCHES = 1
steering.companion_of = lambda _: "%s" """


class UnsteeredTransport(TcpTransport):
    """Its ports are random like the kernel's, but seeded, so that flows collide alike in every run."""

    def offer(self, member, deadline):
        port = random.Random(f"{member.serial} {member.rank}").randrange(20000, 32000)
        return super().offer(replace(member, source_port=port), deadline)


class BrokenTransport(TcpTransport):
    def offer(self, member, deadline):
        raise SoftwareError("too little locked memory")


@pytest.fixture
def fabric(lab):
    return lab(**SHAPE | {"mbit": MBIT, "routing": "l4"})


def found(result):
    """Return the findings, leaving aside warnings of a passing dip, which a busy machine can cause."""
    return {f["id"]: f for f in result["findings"] if (f["kind"], f["severity"]) != ("path", "warn")}


def test_a_healthy_fabric_passes_with_nothing_unverified(fabric):
    result = verdict(fabric.run(command("diagnose", "tcp", "--topology", fabric.topology, *LOAD), 400), 0)
    assert (found(result), result["coverage"]["not_verified"]) == ({}, [])


def test_a_slow_a_one_way_and_a_dead_uplink_are_each_named(fabric, cli):
    fabric.set_rate("leaf2", "spine1", 0.8 * MBIT)
    fabric.set_rate("spine3", "leaf0", MBIT / 2, one_way=True)
    fabric.cut("leaf1", "spine2")
    result = verdict(fabric.run(command("diagnose", "tcp", "--topology", fabric.topology, *LOAD), 400), 1)
    assert {name: (f["direction"], f["ratio"]) for name, f in found(result).items()} == {
        "cable:leaf2 spine1": ("both", pytest.approx(0.8, abs=0.08)),
        "cable:leaf0 spine3": ("rx", pytest.approx(0.5, abs=0.08)),
        "cable:leaf1 spine2": ("both", 0),
    }
    assert json.loads(cli("analyze", fabric.folder / "run", "--json")[1])["findings"] == result["findings"]


def beside(companion, fabric, *flags):
    line = ("diagnose", "--json", "--transport=unsteered", "--topology", fabric.topology, *flags)
    return fabric.run(with_patch(BESIDE % companion, *line), 600)


def test_a_companion_names_the_slow_spine_and_what_it_cost_the_transport_that_is_not_steered(fabric):
    for leaf in range(4):
        fabric.set_rate(f"leaf{leaf}", "spine0", MBIT / 2)
    result = verdict(beside("tcp", fabric, *LOAD, "--size=1M"), 1)
    spine = found(result)["switch:spine0"]
    assert spine["ratio"] == pytest.approx(0.5, abs=0.08)
    assert "Left to the hash over unsteered" in str(spine["evidence"])
    assert [name for name, finding in found(result).items() if finding["confirmed"]] == ["switch:spine0"]


@pytest.mark.untimed
def test_a_companion_that_cannot_run_leaves_only_a_note(lab):
    fabric = lab(nodes=2, routing="l4", addresses=True)
    result = json.loads(beside("broken", fabric, "--size=64K", "--iters=1", "--out=run").stdout)
    assert "as broken did not run" in str(result["notes"]) and "locked memory" in str(result["notes"])
    assert "locked memory" not in str(result["incomplete"]) + str(result["findings"])
    assert not any(round_.source_ports is not None for round_ in pair_rounds(fabric.folder / "run"))


@needs_gpu
def test_steered_rdma_rounds_run_beside_nccl_and_spoil_nothing(hca_lab):
    """The software HCAs carry RoCE inside TCP, so the probes take other paths, and must not be believed."""
    fabric = hca_lab(**SHAPE | {"rails": 2, "mbit": 200, "routing": "l4", "roce": True})
    line = command("diagnose", "nccl", "--topology", fabric.topology, "--size=8M", "--iters=1", "--out=run")
    result = verdict(fabric.run(line, 600), 0)
    rounds = pair_rounds(fabric.folder / "run")
    assert [round_.traces.transport for round_ in rounds if round_.traces][:1] == ["rdma"]
    steered = [round_ for round_ in rounds if round_.source_ports is not None]
    assert len(steered) >= 16 and all(round_.gbytes_per_s.all() for round_ in steered)
    assert (result["transport"], found(result)) == ("nccl", {})
    assert "traces were set aside" in str(result["notes"])
