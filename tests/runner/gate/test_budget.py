"""A gate answers within its budget, whatever hangs, and leaves no earlier list of good nodes."""

import subprocess
import time
from itertools import product
from types import SimpleNamespace

import pytest

from tests.analysis.runs import FABRIC
from tests.launching import CHECKOUT, TOPODIAG
from tests.measuring import command, failures, needs_gpu, verdict, with_patch
from topodiag.importers.topology import load_topology
from topodiag.journal.records import Key
from topodiag.runner.budget import holds_other_data
from topodiag.runner.dispatch import OutOfTime
from topodiag.runner.gate import GateSession
from topodiag.runner.session import Session
from topodiag.schedule.gate import gate_rounds
from topodiag.simulate.simulator import Simulator

LAUNCHER_S = 8
"""What a busy machine may take to start the ranks and to end them."""
HANG = """
import os, signal, time
from topodiag.control.launcher import launcher_rank
from topodiag.runner import job, phases, sizing
sizing._GRACE_S = 2
if launcher_rank() == {rank}:
    {where} = lambda *_: {how}"""
STOP, SLEEP = "os.kill(os.getpid(), signal.SIGSTOP)", "time.sleep(600)"


def gate(fabric, rank, where, how, *flags):
    """Run a gate in which a rank stops; return the job, its seconds, and the list of good nodes."""
    listed = fabric.folder / "good"
    listed.write_text("node0\nnode1\nnode2\nnode3\n")
    flags = "--topology", fabric.topology, "--size", "2M", "--iters", "2", "--good-nodes", listed, *flags
    line = with_patch(
        HANG.format(rank=rank, where=where, how=how), "gate", "--json", "--transport", "tcp", *flags
    )
    began = time.monotonic()
    done = fabric.run(line, timeout=80)
    return done, time.monotonic() - began, listed.read_text().split()


def test_the_gate_goes_on_without_a_rank_that_hangs(lab):
    fabric = lab(nodes=4, rails=1, spines=1)
    done, seconds, good = gate(fabric, 2, "phases.Phases.transfer", STOP, "--need", "3", "--timeout", "3")
    result = verdict(done, 0)
    assert (good, failures(result)) == (["node0", "node1", "node3"], [("stall", "node2/rail0")])
    assert result["repair"]["exclude"] == "node2" and seconds < 60


@pytest.mark.parametrize(
    "rank, where, how",
    [(2, "phases.Phases.transfer", STOP), (0, "phases.Phases.transfer", STOP), (0, "job.connect", SLEEP)],
)
def test_a_hang_that_outlasts_the_budget_leaves_no_good_node(lab, rank, where, how):
    fabric = lab(nodes=4, rails=1, spines=1)
    done, seconds, good = gate(fabric, rank, where, how, "--budget", "10", "--timeout", "30")
    assert done.returncode and not good and seconds < 10 + LAUNCHER_S, done.stderr


@pytest.mark.untimed
def test_a_bad_flag_leaves_no_earlier_list_and_no_other_file_is_taken_for_one(mpirun, tmp_path):
    (tmp_path / "good").write_text("node0\n")
    assert mpirun(2, *TOPODIAG, "gate", "--need", "none", "--good-nodes", "good").returncode == 2
    assert not (tmp_path / "good").read_text()
    (tmp_path / "pod.yaml").write_text("version: 1\n")
    done = mpirun(2, *TOPODIAG, "gate", "--good-nodes", "pod.yaml")
    assert done.returncode == 2 and "not a list of nodes" in done.stderr
    assert (tmp_path / "pod.yaml").read_text() == "version: 1\n"


@pytest.mark.parametrize("text", ["src,dst,gbps\na,b,1\n", "node0 slots=8\n", "swap the cable on Monday\n"])
def test_only_names_are_taken_for_an_earlier_list(tmp_path, text):
    (tmp_path / "other").write_text(text)
    (tmp_path / "list").write_text("gpu-01.pod_a\r\ngpu02\n")
    assert holds_other_data(tmp_path / "other") and not holds_other_data(tmp_path / "list")


@pytest.mark.parametrize("flag", ["--budget=2m", "--need", "--good-nodes"])
def test_the_batch_script_refuses_the_flags_that_it_gives_itself(tmp_path, flag):
    line = "bash", CHECKOUT / "configs/gate.sbatch", "2", flag, "--", "true"
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and flag in done.stderr


@needs_gpu
def test_over_nccl_the_gate_lists_all_but_the_node_with_a_slow_nic(hca_lab):
    fabric = hca_lab(nodes=4, rails=1, spines=0, mbit=200)
    endpoint = next(label for label in load_topology(fabric.topology).labels if label.startswith("node1/"))
    fabric.set_rate(*fabric.cable(endpoint), 80)
    flags = "--topology", fabric.topology, "--size", "8M", "--iters", "1", "--good-nodes", "good"
    began = time.monotonic()
    result = verdict(fabric.run(command("gate", "nccl", *flags, "--budget", "90", "--need", "3")), 0)
    assert time.monotonic() - began < 90 + LAUNCHER_S
    assert (result["transport"], failures(result)) == ("nccl", [("endpoint", endpoint)])
    assert (fabric.folder / "good").read_text().split() == ["node0", "node2", "node3"]


def test_each_plane_gets_its_share_of_the_time(monkeypatch):
    clock, measured = SimpleNamespace(now=0.0), []

    def begin(session, *_):
        session.fabric, session.turns, session.coordinator = FABRIC, [{}, {}], SimpleNamespace()
        session.workers = SimpleNamespace(timeout_s=7.5)

    def take_two_seconds(session, round_, key, settings):
        clock.now += 2 * bool(round_.groups)
        measured.extend([key.turn] if round_.groups else [])
        return Simulator(FABRIC).measure(round_, key, 0.0)

    monkeypatch.setattr("topodiag.runner.gate.time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(Session, "__init__", begin)
    monkeypatch.setattr(Session, "measure", take_two_seconds)
    session = GateSession(SimpleNamespace(seconds=60, ends_at=30, timeout_s=7.5), None, None)
    rounds = gate_rounds(FABRIC, range(FABRIC.n_endpoints))
    with pytest.raises(OutOfTime):
        for turn, (number, round_) in product((0, 1), enumerate(rounds)):
            session.measure(round_, Key(turn=turn, round=number), None)
    assert measured == [0] * 6 + [1] * 6 and clock.now < 30
