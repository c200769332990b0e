"""docs/accepting.md, followed step by step on a real fabric with faults in it."""

import json
from pathlib import Path

import yaml

from tests.launching import TOPODIAG

SUITE = Path(__file__).parents[1] / "configs" / "suites" / "acceptance.yaml"
LOAD = {"size": "2M", "iters": 1}
"""What suits links of 100 Mbit/s, in place of the usual sizes."""
FLAGS = [word for name, value in LOAD.items() for word in (f"--{name}", str(value))]
CONTRACT = "contract: {min_bisection: 0.03 GB/s, min_line_share: 80%, min_burn_in: 5s, transport: tcp}\n"


def cable_list(fabric, slow=None):
    """Return the fabric's cables, with one of them at half its speed."""
    rows = ["A Device,A Port,B Device,B Port,Speed"]
    for a, b, mbit in fabric.shape.cables():
        speed = mbit / 2 if (a.label, b.label) == slow else mbit
        rows.append(f"{a.label.partition('/')[0]},{a.device},{b.label},{b.device},{speed:g}M")
    return "\n".join(rows) + "\n"


def test_a_fabric_with_faults_is_repaired_and_signed_for(lab, cli, monkeypatch):
    fabric = lab(nodes=4, rails=2, mbit=100, uplink_mbit=400, routing="l4")
    monkeypatch.chdir(fabric.folder)

    def job(out, *args, status=0, transport="tcp", **options):
        flags = "--topology", "pod-a.yaml", "--transport", transport, "--out", f"runs/{out}"
        done = fabric.run([*TOPODIAG, *args, *flags], **options)
        assert done.returncode == status, done.stdout + done.stderr

    def sign():
        status, _, err = cli("report", *Path("runs").iterdir(), "--spec", "acceptance", "--exit-status")
        return status, err

    Path("fabric.csv").write_text(cable_list(fabric, slow=("node3/rail0", "leaf0")))
    assert cli("topology", "audit", "fabric.csv", "--out", "runs/audit")[0] == 1
    Path("fabric.csv").write_text(cable_list(fabric))
    assert cli("topology", "audit", "fabric.csv", "--out", "runs/audit-2")[0] == 0
    design = cli("topology", "import", "fabric.csv")[1].replace("fabric:\n", "fabric:\n  routing: ecmp\n")
    Path("pod-a.yaml").write_text(design + CONTRACT)
    job("preflight", "preflight", "--require-all")

    fabric.set_rate("node1/rail1", "leaf1", 50)
    job("diagnose", "diagnose", *FLAGS, status=1)
    assert cli("report", "runs/diagnose", "--spec", "worklist")[0] == 0
    assert "node1/rail1" in Path("runs/diagnose/worklist.csv").read_text() and sign()[0] == 1
    fabric.set_rate("node1/rail1", "leaf1", 100)
    job("retest", "diagnose", *FLAGS, nodes=[0, 1, 2])
    fixed = json.loads(cli("compare", "runs/diagnose", "runs/retest", "--json")[1])["fixed"]
    assert "endpoint:node1/rail1" in [each["id"] for each in fixed]

    job("bisection", "bisection", *FLAGS)
    groups = "collectives", "--groups", "world,node,rail", *FLAGS
    job("collectives", *groups, transport="mpi", mpi_over="rail0")
    job("latency", "latency")

    suite = yaml.safe_load(SUITE.read_text()) | {"duration": "10s"}
    for command, flags in (item for step in suite["steps"] for item in step.items()):
        if command in ("diagnose", "bisection"):
            flags |= {"max_size": "2M"} if "max_size" in flags else LOAD | {"agg_iters": 1}
    Path("acceptance.yaml").write_text(yaml.safe_dump(suite))
    fabric.set_rate("node2/rail0", "leaf0", 50)
    job("burnin", "burnin", "acceptance.yaml", status=1)
    fabric.set_rate("node2/rail0", "leaf0", 100)
    job("diagnose-2", "diagnose", *FLAGS)
    status, err = sign()
    assert status == 3 and "node2/rail0 failed the burn-in" in err, err
    job("burnin-2", "burnin", "acceptance.yaml", nodes=[1, 2, 3])
    status, err = sign()
    assert status == 0, err
    page = Path("acceptance.html").read_text()
    assert "What verified each part" in page and "NCCL" in page
