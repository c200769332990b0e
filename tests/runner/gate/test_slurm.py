"""The batch scripts for a gate and for idle nodes, and a retest among busy nodes, under real Slurm."""

import json
import time

import pytest

from tests.lab.slurm import Slurm, wait_until, why_no_slurm
from tests.launching import CHECKOUT
from tests.measuring import failures
from tests.needs import unavailable

FLAGS = "--topology lab.yaml --transport tcp"
QUICK = f"{FLAGS} --size 2M --iters 2"


@pytest.fixture
def slurm(lab):
    """Start Slurm on nodes of one NIC, with the batch scripts set to one task for each."""
    if reason := why_no_slurm():
        unavailable(reason)

    def start(nodes):
        cluster = Slurm(lab(nodes=nodes, rails=1, spines=1))
        cluster.env["SLURM_MPI_TYPE"] = "pmix"
        for name in ("gate.sbatch", "idle.sbatch"):
            text = (CHECKOUT / "configs" / name).read_text()
            (cluster.lab.folder / name).write_text(text.replace("ntasks-per-node=8", "ntasks-per-node=1"))
        return cluster

    return start


def wait_for_an_empty_queue(cluster):
    wait_until(lambda: not cluster.ask("squeue -h"), 180, lambda: cluster.ask("squeue"))


def gated_job(cluster, name, need, budget):
    """Submit a job that notes where it runs; return those nodes, the gate's result and the job's output."""
    folder = cluster.lab.folder
    job = f"sh -c 'echo $SLURMD_NODENAME >> {name}.ran'"
    gate = f"gate.sbatch {need} {QUICK} --out {name} -- {job}"
    cluster.ask(f"GATE_BUDGET={budget} sbatch --nodes 4 --output {name}.out {gate}")
    wait_for_an_empty_queue(cluster)
    ran, output = folder / f"{name}.ran", (folder / f"{name}.out").read_text()
    assert (folder / name / "result.json").exists(), output
    result = json.loads((folder / name / "result.json").read_text())
    return sorted(ran.read_text().split()) if ran.exists() else [], result, output


def test_the_job_starts_on_exactly_the_good_nodes_within_the_budget(slurm):
    cluster = slurm(4)
    lab = cluster.lab
    lab.set_rate("node0/rail0", "leaf0", 40)  # the batch script's own node
    ran, result, output = gated_job(cluster, "slow", need=3, budget=60)
    assert (ran, failures(result)) == (["gpu1", "gpu2", "gpu3"], [("endpoint", "node0/rail0")]), output
    assert (result["repair"]["exclude"], result["repair"]["good_nodes"]) == (
        "gpu0",
        ["node1", "node2", "node3"],
    )

    lab.set_rate("node0/rail0", "leaf0", 100)
    lab.cut("node2/rail0", "leaf0")
    began = time.time()
    ran, result, output = gated_job(cluster, "dead", need=3, budget=40)
    assert (ran, result["repair"]["exclude"]) == (["gpu0", "gpu1", "gpu3"], "gpu2"), output
    assert (lab.folder / "dead.ran").stat().st_mtime - began < 40 + 10  # Slurm's own work is not the gate's
    assert not list(lab.folder.glob("topodiag-good-nodes*"))


@pytest.mark.untimed
def test_no_job_starts_if_the_gate_gives_no_answer(slurm):
    cluster = slurm(3)
    done = cluster.run("sbatch --wait --nodes 3 --output out gate.sbatch 2 --no-such-flag -- touch ran")
    assert done.returncode == 1 and not (cluster.lab.folder / "ran").exists()
    assert "not starting the job" in (cluster.lab.folder / "out").read_text()


def launched_nodes(run):
    launch = json.loads((run / "journal.jsonl").read_text().splitlines()[1])
    return set(launch["endpoints"])


@pytest.mark.untimed
def test_idle_nodes_are_all_tested_in_turn_and_given_up_to_a_job(slurm):
    cluster = slurm(6)
    runs = cluster.lab.folder / "runs"
    cluster.ask("scontrol update NodeName=gpu1 State=DRAIN Reason=repair")
    for _ in range(2):
        cluster.ask(f"IDLE_NODES=3 bash idle.sbatch runs {FLAGS} --size 256K --iters 2")
        wait_for_an_empty_queue(cluster)
    first, second = map(launched_nodes, sorted(runs.glob("2*")))
    assert (first, second - first) == ({0, 2, 3}, {4, 5}), (runs / ".idle.out").read_text()

    cluster.ask("scontrol update NodeName=gpu1 State=RESUME")
    wait_until(lambda: cluster.ask("sinfo -h -n gpu1 -o %t") == "idle")
    # Left alone, this one would take minutes.
    cluster.ask(f"IDLE_NODES=3 bash idle.sbatch runs {FLAGS} --budget 170 --size 32M --iters 8")
    wait_until(lambda: len(list(runs.glob("2*/topodiag.log"))) == 3)
    assert 1 in launched_nodes(max(runs.glob("2*")))
    cluster.ask("sbatch --nodes 6 --exclusive --wrap 'touch ran'")
    wait_until((cluster.lab.folder / "ran").exists, 60)
    assert "giving way" in (runs / ".idle.out").read_text()


def test_the_printed_retest_takes_an_idle_partner_in_place_of_a_busy_one(slurm):
    cluster = slurm(5)
    lab = cluster.lab
    lab.set_rate("node2/rail0", "leaf0", 40)
    done = cluster.run(f"salloc -N5 --exclusive srun topodiag gate {QUICK} --json --out run")
    repair = json.loads(done.stdout)["repair"]
    assert done.returncode == 1 and repair["exclude"] == "gpu2", done.stderr
    cluster.ask(repair["drain"][0])
    cluster.ask("sbatch --exclusive --nodes 2 --nodelist gpu[0-1] --wrap 'sleep 600'")
    wait_until(lambda: cluster.ask("squeue -h -o %T") == "RUNNING")
    lab.set_rate("node2/rail0", "leaf0", 100)
    retest = cluster.run(repair["retest"], timeout=120)
    assert "NodeName=gpu2 State=RESUME" in retest.stdout, repair["retest"] + retest.stdout + retest.stderr
    assert launched_nodes(next(lab.folder.glob("topodiag-runs/*"))) == {2, 3, 4}
