"""`topodiag latency` with real ranks, and on the namespace fabric with real packets."""

import json
import os
import subprocess
import sys

import pytest

from tests.lab.delay import delayed
from tests.launching import TOPODIAG
from tests.measuring import NCCL, command, failures, needs_gpu, verdict, with_patch

DELAY_S = 0.01
"""In one direction of a cable, so a latency grows by half of it."""


@pytest.mark.untimed
@pytest.mark.parametrize("transport", ["tcp", "mpi", NCCL])
def test_every_transport_times_every_pair_and_the_journal_gives_the_same(mpirun, cli, tmp_path, transport):
    result = verdict(mpirun(3, *command("latency", transport, "--size", "1K", "-n", "20", "--out", "run")), 0)
    assert len({(pair["src"], pair["dst"]) for pair in result["pairs"]}) == 6
    assert all(0.1 < pair["latency_us"] < 1e5 and pair["gbytes_per_s"] is None for pair in result["pairs"])
    assert json.loads(cli("analyze", tmp_path / "run", "--json")[1])["pairs"] == result["pairs"]
    assert "Latency, in µs one way" in cli("report", tmp_path / "run", "--format", "markdown")[1]


@pytest.mark.untimed
@pytest.mark.parametrize("transport", ["tcp", "mpi", NCCL])
def test_the_bytes_of_small_messages_are_checked(mpirun, transport):
    patch = (
        "from dataclasses import replace\nfrom topodiag.runner.phases import Phases\n"
        "Phases.stage = lambda self, by, load, stage=Phases.stage: "
        "stage(self, by, replace(load, plant_wrong_byte=self._rank == 1))"
    )
    flags = command("latency", transport, "-n", "10")[len(TOPODIAG) :]
    assert [kind for kind, _ in failures(verdict(mpirun(2, *with_patch(patch, *flags)), 1))] == ["corruption"]


def test_a_delayed_cable_is_named_with_its_delay(lab):
    fabric = lab(nodes=4, rails=2, spines=1)
    latency = command("latency", "tcp", "--topology", fabric.topology, "-n", "20")
    with delayed(fabric, "node1/rail1", "leaf1", DELAY_S):
        result = verdict(fabric.run(latency), 1)
    (finding,) = (f for f in result["findings"] if f["severity"] == "fail")
    assert (finding["id"], finding["confirmed"]) == ("endpoint:node1/rail1", True)
    assert 1 < finding["latency_us"] / (DELAY_S / 2 * 1e6) < 1.5
    with delayed(fabric, "leaf0", "spine0", DELAY_S):
        result = verdict(fabric.run(latency), 1)
    # Two leaves share all their traffic, so nothing tells their uplinks apart.
    (finding,) = (f for f in result["findings"] if f["severity"] == "fail")
    assert "leaf0" in finding["candidates"] and not finding["confirmed"]


def test_a_rank_that_is_short_of_cpu_is_no_fault(lab):
    fabric, cpu = lab(nodes=4, rails=1, spines=0), {max(os.sched_getaffinity(0))}
    job = fabric.start(command("latency", "tcp", "--topology", fabric.topology, "-n", "10"))
    job.wait_until(lambda: "run folder" in job.output()[1])
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
        try:
            for pid in (hog.pid, job.rank_pid(2)):
                os.sched_setaffinity(pid, cpu)
            os.sched_setscheduler(job.rank_pid(2), os.SCHED_BATCH, os.sched_param(0))  # it never goes first
            result = json.loads(job.finish().stdout)
        finally:
            hog.kill()
    assert not failures(result)
    assert not any(finding["confirmed"] for finding in result["findings"])
    if "waited for a CPU" not in str([result["findings"], result["notes"]]):
        pytest.skip("this machine is so busy that the starved rank did not stand out")


@needs_gpu
def test_nccl_names_a_delayed_cable(lab):
    fabric = lab(nodes=4, rails=1, spines=0, namespace_per_nic=True)
    with delayed(fabric, "node1/rail0", "leaf0", 6 * DELAY_S):
        done = fabric.run(command("latency", "nccl", "--topology", fabric.topology, "-n", "10"))
    # Ranks that share a GPU wait for it, so nothing fails by its peers.
    assert [f["id"] for f in verdict(done, 3)["findings"]] == ["endpoint:node1/rail0"]
