"""The manual's Slurm line, the batch script and the printed repair lines, under real Slurm and Open MPI."""

import json
import os
import re
import signal

import pytest

from tests.lab.slurm import CPUS, Slurm, kill_node, wait_until, why_no_slurm
from tests.launching import CHECKOUT
from tests.measuring import failures
from tests.needs import unavailable
from tests.runner.burnin.runs import assert_every_round_once, journal_text, launches, write_suite
from tests.test_launch_lines import documented
from topodiag.errors import InputError
from topodiag.runner.burnin.slurm import Srun


@pytest.fixture
def slurm(lab):
    if reason := why_no_slurm():
        unavailable(reason)
    return lambda **shape: Slurm(lab(**shape))


def submit(cluster, flags=""):
    """Submit the batch script as the manual says, on every node; return the job's number."""
    shape, script = cluster.lab.shape, CHECKOUT / "configs/burnin.sbatch"
    size = f"--nodes {shape.nodes} --ntasks-per-node {shape.rails} --output job.out {flags}"
    burnin = "suite.yaml run --topology lab.yaml --transport tcp --timeout 3"
    return cluster.ask(f"SLURM_MPI_TYPE=pmix sbatch --parsable {size} {script} {burnin}")


def output(cluster):
    path = cluster.lab.folder / "job.out"
    return path.read_text() if path.exists() else ""


def wait_for_rounds(cluster, launch):
    """Return once a run's `launch`-th job has measured something."""

    def measured():
        jobs = journal_text(cluster.lab.folder / "run").split('"record":"launch"')
        return len(jobs) > launch and '"record":"pairs"' in jobs[launch]

    wait_until(measured, explain=lambda: output(cluster))


def wait_for_state(cluster, job, *states):
    def reached():
        return cluster.ask(f"squeue -h -t all -j {job} -o %T") in states

    wait_until(reached, explain=lambda: f"{output(cluster)[-3000:]}{cluster.ask(f'scontrol show job {job}')}")


def start_soon(cluster, job):
    """Spare a requeued job its two minutes' wait. In the second of its requeue, slurmd would refuse it."""
    cluster.ask(f"scontrol update JobId={job} StartTime=now+2")


def printed(text, heading):
    """Return the commands under a heading of a result's Repair section."""
    return re.search(rf"^  {heading}.*:\n((?:    .*\n?)+)", text, re.MULTILINE)[1]


def drained(cluster):
    return cluster.ask("sinfo -h -t drain -o '%N %E'")


@pytest.mark.untimed
def test_the_srun_line_names_a_dead_cable_and_the_printed_lines_drain_retest_and_resume(slurm):
    cluster = slurm(nodes=4, rails=1, spines=1)
    lab = cluster.lab
    # As if made from topology.conf: it has Slurm's names, which the hosts do not go by.
    (lab.folder / "pod-a.yaml").write_text(re.sub(r"node(?=[\d[])", "gpu", lab.topology.read_text()))
    line = documented("salloc").replace("--nodes 64 --ntasks-per-node 8", "--nodes 4 --ntasks-per-node 1")
    lab.cut("node2/rail0", "leaf0")
    # A site's own settings put MPI on the rails.
    site = {"OMPI_MCA_btl_tcp_if_exclude": "lo,mgmt0"}
    done = cluster.run(f"{line} --transport tcp --timeout 2 --size 2M --iters 2 --out run", env=site)
    assert done.returncode == 1, done.stdout + done.stderr
    result = json.loads((lab.folder / "run/result.json").read_text())
    assert failures(result) == [("endpoint", "gpu2/rail0")]
    assert result["repair"]["resume"] == [] and "RESUME" not in done.stdout
    assert cluster.step_cpus() == CPUS

    cluster.ask(printed(done.stdout, "Drain"))
    assert drained(cluster) == "gpu2 rail0 dead (topodiag)"
    lab.heal("node2/rail0", "leaf0")
    retest = cluster.ask(printed(done.stdout, "Retest"))
    assert "PASS" in retest and cluster.step_cpus() == CPUS
    assert drained(cluster) == "gpu2 rail0 dead (topodiag)"
    assert "No reservations" in cluster.ask("scontrol show reservation")
    cluster.ask(printed(retest, "Return"))
    assert drained(cluster) == ""


@pytest.mark.untimed
def test_a_burn_in_loses_a_rank_and_then_a_node_and_ends_by_itself(slurm):
    cluster = slurm(nodes=4, rails=2, spines=2, uplink_mbit=400)
    run = cluster.lab.folder / "run"
    write_suite(cluster.lab.folder, cycles=12)
    job = submit(cluster)
    wait_for_rounds(cluster, 1)
    os.kill(cluster.rank_pid(3), signal.SIGKILL)
    wait_for_rounds(cluster, 2)
    assert cluster.step_cpus() == CPUS
    kill_node(cluster.lab, "node2")
    wait_for_state(cluster, job, "FAILED", "COMPLETED", "COMPLETING")

    result = json.loads((run / "result.json").read_text())
    lost = {f["target"]: f for f in result["findings"] if f["kind"] == "stall"}
    assert {node: f["confirmed"] for node, f in lost.items()} == {"node1": False, "node2": True}, output(
        cluster
    )
    assert (result["verdict"], result["incomplete"]) == ("fail", [])
    assert [len(launch.endpoints) for launch in launches(run)] == [8, 8, 6]
    assert_every_round_once(run, cycles=12)
    assert list(run.glob("*.csv")) and "found so far: FAIL stall:node1" in (run / "topodiag.log").read_text()
    (drain,) = result["repair"]["drain"]
    cluster.ask(drain)
    assert drained(cluster) == "gpu2 lost in burn-in (topodiag)"


@pytest.mark.untimed
def test_a_burn_in_requeues_at_its_time_limit_and_when_rank_0_s_node_dies(slurm, cli):
    cluster = slurm(nodes=3, rails=1, spines=1)
    run = cluster.lab.folder / "run"
    write_suite(cluster.lab.folder, duration="45s")
    job = submit(cluster, "--time 1")
    wait_for_rounds(cluster, 1)
    assert cli("status", run)[1].startswith("RUNNING")
    wait_for_state(cluster, job, "PENDING")
    assert "time limit" in cli("status", run)[1] and list(run.glob("*.csv"))

    start_soon(cluster, job)
    wait_for_rounds(cluster, 2)
    kill_node(cluster.lab, "node0")
    cluster.ask("scontrol update NodeName=gpu0 State=DOWN Reason=silent")  # as after SlurmdTimeout
    wait_until(lambda: cluster.ask(f"squeue -h -j {job} -o '%T %n'") == "PENDING gpu[1-2]")
    start_soon(cluster, job)
    wait_for_state(cluster, job, "FAILED", "COMPLETED")

    result = json.loads((run / "result.json").read_text())
    lost = [(f["target"], f["confirmed"]) for f in result["findings"] if f["kind"] == "stall"]
    assert (lost, result["incomplete"]) == ([("node0", True)], []), output(cluster)
    assert result["repair"]["exclude"] == "gpu0"
    assert_every_round_once(run)


@pytest.mark.parametrize("flag", ["--exclusive", "--nodes=4", "-N4"])
def test_a_flag_of_the_allocation_is_refused_by_name(monkeypatch, flag):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "gpu[0-3]")
    assert len(Srun(["srun", "--mpi=pmix", "--cpu-bind=none", "--wait=30"]).hosts) == 4
    with pytest.raises(InputError, match=flag):
        Srun(["srun", flag])
