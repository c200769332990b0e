"""`topodiag accept` under a real Slurm, on a faulty fabric: one command, typed after each repair."""

import json
from pathlib import Path

import yaml

from tests.lab.slurm import Slurm, why_no_slurm
from tests.launching import CHECKOUT
from tests.needs import unavailable

LOAD = {"size": "2M", "iters": 1}
"""What suits links of 100 Mbit/s, in place of the usual sizes."""
CONTRACT = "contract: {min_bisection: 0.03 GB/s, min_line_share: 80%, min_burn_in: 4s, transport: tcp}\n"
# The variable points MPI at the fabric for the collectives. The other stages keep it off the rails.
ACCEPT = (
    "OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self OMPI_MCA_btl_tcp_if_include=rail0 TOPODIAG_MPI_INTERFACE=mgmt0 "
    "salloc --nodes 4 --ntasks-per-node 2 topodiag accept --topology pod-a.yaml --dump fabric.csv "
    "--out pod-a --suite suite.yaml --size 2M --iters 1 -- srun --mpi=pmix --cpu-bind=none"
)


def cable_list(fabric, slow=None):
    """Return the fabric's cables, with one of them at half its speed."""
    rows = ["A Device,A Port,B Device,B Port,Speed"]
    for a, b, mbit in fabric.shape.cables():
        speed = mbit / 2 if (a.label, b.label) == slow else mbit
        rows.append(f"{a.label.partition('/')[0]},{a.device},{b.label},{b.device},{speed:g}M")
    return "\n".join(rows) + "\n"


def lighter_suite():
    """Return the shipped suite, with sizes that suit the lab."""
    suite = yaml.safe_load((CHECKOUT / "configs/suites/acceptance.yaml").read_text())
    for command, flags in (item for step in suite["steps"] for item in step.items()):
        if command in ("diagnose", "bisection"):
            flags |= {"max_size": "2M"} if "max_size" in flags else LOAD | {"agg_iters": 1}
    return yaml.safe_dump(suite)


def test_a_fabric_with_faults_is_repaired_and_signed_for(lab, cli, monkeypatch):
    if reason := why_no_slurm():
        unavailable(reason)
    fabric = lab(nodes=4, rails=2, mbit=100, uplink_mbit=400, routing="l4")
    cluster, runs = Slurm(fabric), Path("pod-a/runs")
    monkeypatch.chdir(fabric.folder)

    def accept(status, *stages):
        """Type the command, and check which stages it runs."""
        before = set(runs.glob("*"))
        done = cluster.run(ACCEPT, timeout=900)
        ran = [path.name.partition("-")[2] for path in sorted(set(runs.glob("*")) - before)]
        assert (done.returncode, ran) == (status, list(stages)), done.stdout + done.stderr
        assert cli("report", *runs.iterdir(), "--spec", "acceptance", "--exit-status")[0] == status
        return done.stdout

    Path("suite.yaml").write_text(lighter_suite())
    Path("fabric.csv").write_text(cable_list(fabric))
    design = cli("topology", "import", "fabric.csv")[1].replace("fabric:\n", "fabric:\n  routing: ecmp\n")
    Path("pod-a.yaml").write_text(design + CONTRACT)
    Path("fabric.csv").write_text(cable_list(fabric, slow=("node3/rail0", "leaf0")))
    assert "node3/rail0" in accept(1, "audit")

    Path("fabric.csv").write_text(cable_list(fabric))
    fabric.set_rate("node1/rail1", "leaf1", 50)
    assert "endpoint:node1/rail1" in accept(1, "audit", "preflight", "diagnose")
    assert "node1/rail1" in Path("pod-a/worklist.csv").read_text()

    fabric.set_rate("node1/rail1", "leaf1", 100)
    assert "pod-a/acceptance.html" in accept(0, "diagnose", "bisection", "latency", "collectives", "burnin")
    fixed = json.loads(cli("compare", *sorted(runs.glob("*-diagnose")), "--json")[1])["fixed"]
    assert "endpoint:node1/rail1" in [each["id"] for each in fixed]
    page = Path("pod-a/acceptance.html").read_text()
    assert "What verified each part" in page and "NCCL" in page
    assert "node1/rail1" not in Path("pod-a/worklist.csv").read_text()

    # By hand, in the same folder: a retest, and the burn-in after a repair, may be on a few nodes.
    def by_hand(status, out, nodes, command):
        launch = f"salloc --nodelist gpu[{nodes}] --ntasks-per-node 2 srun --mpi=pmix"
        flags = f"--topology pod-a.yaml --transport tcp --out {runs / out}"
        done = cluster.run(f"{launch} topodiag {command} {flags}", timeout=900)
        assert done.returncode == status, done.stdout + done.stderr

    fabric.set_rate("node2/rail0", "leaf0", 50)
    by_hand(1, "10-burnin", "0-3", "burnin suite.yaml --duration 8s")
    fabric.set_rate("node2/rail0", "leaf0", 100)
    by_hand(0, "11-retest", "1-3", "diagnose --size 2M --iters 1")
    fixed = json.loads(cli("compare", runs / "10-burnin", runs / "11-retest", "--json")[1])["fixed"]
    assert "endpoint:node2/rail0" in [each["id"] for each in fixed]
    by_hand(0, "12-diagnose", "0-3", "diagnose --size 2M --iters 1")
    status, _, err = cli("report", *runs.iterdir(), "--spec", "acceptance", "--exit-status")
    assert status == 3 and "node2/rail0 failed the burn-in" in err, err
    by_hand(0, "13-burnin", "1-3", "burnin suite.yaml --duration 8s")
    accept(0)
