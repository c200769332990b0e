"""The launch lines of the manual and of the MPIJob, run as they are written."""

import os
import re
import shlex
import sys

import pytest
import yaml

from tests.launching import CHECKOUT, Job, find_launcher
from topodiag.control import mpi

pytestmark = pytest.mark.untimed

SITE = {"NCCL_IB_HCA": "=mlx5_0,mlx5_3", "NCCL_ALGO": "Ring Tree", "LD_LIBRARY_PATH": "/opt/plugin/lib"}
CROWDED_LAB = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_mca_base_param_files": os.devnull,
    "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
    "OMPI_MCA_rtc": "^hwloc",
}
ON_THE_RAILS = {
    "OMPI_MCA_btl_tcp_if_include": "rail0",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "rail0",
    "UCX_NET_DEVICES": "rail0",
}
"""A site's own settings of MPI."""


def documented(start):
    manual = (CHECKOUT / "docs/launching.md").read_text()
    return re.search(rf"^    ({re.escape(start)}.*?[^\\])$", manual, re.MULTILINE | re.DOTALL)[1]


def operators():
    job = yaml.safe_load((CHECKOUT / "configs/mpijob.yaml").read_text())
    (container,) = job["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]["spec"]["containers"]
    assert container["command"] == ["sh", "-c"]
    return container["args"][0]


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("mpi", "line"),
    [
        ("openmpi", documented('"$(command -v mpirun)"')),
        ("mpich", documented("mpiexec")),
        ("openmpi", operators()),
    ],
    ids=["open-mpi", "mpich", "mpi-operator"],
)
def test_a_launch_line_passes_on_the_sites_variables_and_keeps_mpi_off_a_dead_rail(lab, tmp_path, mpi, line):
    launcher = find_launcher(mpi)
    if launcher is None or (mpi == "openmpi" and launcher.major > 4):
        pytest.skip(f"needs {'Open MPI 4' if mpi == 'openmpi' else 'MPICH'}")
    fabric, tools = lab(nodes=2, rails=1), tmp_path / "bin"
    tools.mkdir()
    fabric.cut("node1/rail0", "leaf0")
    write_script(tools / ("mpirun" if mpi == "openmpi" else "mpiexec"), f'exec {launcher.path} "$@"')
    enter = shlex.join(fabric.inside("HOST", [])).replace("HOST", '"$host"')
    write_script(
        tools / "ssh",
        "while case $1 in -[po]) shift ;; -*) ;; *) false ;; esac; do shift; done\nhost=$1; shift\n"
        f'exec {enter} env -i HOME=/ PATH=/usr/bin:/bin sh -c "$*"',
    )
    own = " ".join(f"{name}={value}" for name, value in {"PYTHONPATH": CHECKOUT, **launcher.env}.items())
    write_script(
        tools / "topodiag",
        f'env > {tmp_path}/$(hostname).env\nexec env {own} {sys.executable} -m topodiag "$@" --transport tcp',
    )
    (tmp_path / "hosts").write_text("node0\nnode1\n" if mpi == "mpich" else "node0 slots=1\nnode1 slots=1\n")
    (tmp_path / "pod-a.yaml").write_text(fabric.topology.read_text())
    for written, here in (
        ("ppr:8", "ppr:1"),
        ("-ppn 8", "-ppn 1"),
        *([] if "/data" in line else [("eth0", "mgmt0")]),
        ("diagnose", "preflight"),
    ):
        line = line.replace(written, here)
    inherited = dict.fromkeys(name for name in os.environ if name.startswith(("OMPI_MCA_", "PRTE_MCA_")))
    from_operator = {
        "MANAGEMENT_INTERFACE": "mgmt0",
        "OMPI_MCA_orte_default_hostfile": tmp_path / "hosts",
        "OMPI_MCA_plm_rsh_args": "-o ConnectionAttempts=10",
    }
    env = (
        inherited
        | CROWDED_LAB
        | SITE
        | ON_THE_RAILS
        | {"PATH": f"{tools}:{os.environ['PATH']}", "HYDRA_LAUNCHER_EXEC": tools / "ssh"}
    )
    launch = fabric.inside("head", ["sh", "-c", line.replace("/data", str(tmp_path))])
    with Job(launch, [], env | (from_operator if "/data" in line else {}), tmp_path) as job:
        done = job.finish()
    assert (done.returncode, "2 of 2 ranks active" in done.stdout) == (0, True), done.stdout + done.stderr
    for node in ("node0", "node1"):
        arrived = dict(row.partition("=")[::2] for row in (tmp_path / f"{node}.env").read_text().splitlines())
        assert all(value in arrived.get(name, "") for name, value in SITE.items())


@pytest.mark.parametrize(("library", "start"), [("Open MPI", '"$(command -v mpirun)"'), ("MPICH", "mpiexec")])
def test_a_stalled_start_advises_the_flags_of_the_manual(monkeypatch, library, start):
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS", raising=False)
    assert mpi.remedy(library).partition(", with ")[2] in documented(start)


def test_open_mpis_collectives_that_open_the_rails_are_turned_off(monkeypatch):
    monkeypatch.setenv(*re.search(r"-x (\w+)=(\w+)", documented('"$(command -v mpirun)"')).groups())
    variables = mpi.mpi_variables("Open MPI", mpi.choose_interface(["diagnose"]))
    assert (variables["OMPI_MCA_coll"], variables["OMPI_MCA_btl_tcp_if_include"]) == ("^hcoll,ucc", "eth0")
