"""The package as users get it: installed elsewhere, with only what they asked for."""

import json
import os
import socket
import subprocess
import sys

import pytest

from tests.launching import CHECKOUT, find_launcher

pytestmark = pytest.mark.install
BISECTION = ("bisection", "--agg-iters", "8", "--transport", "mpi", "--json", "--out", "run")


def run(*argv, cwd, env=None, status=0):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(argv, cwd=cwd, env=clean | (env or {}), capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def install(folder, requirement):
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    run(folder / "env/bin/pip", "install", "--quiet", "--no-compile", requirement, cwd=folder)
    return folder / "env/bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, CHECKOUT, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def plain(wheel, tmp_path_factory):
    """The wheel, with no extra."""
    return install(tmp_path_factory.mktemp("plain"), wheel)


def test_the_wheel_runs_the_main_job_under_the_sites_open_mpi(plain, tmp_path):
    if (launcher := find_launcher("openmpi")) is None:
        pytest.skip("Open MPI is not installed")
    result = json.loads(run(*launcher.command(4), plain / "topodiag", *BISECTION, cwd=tmp_path).stdout)
    assert (result["verdict"], len(result["pairs"])) == ("pass", 4)
    assert "Open MPI" in str(result["versions"])


def test_offline_commands_need_no_mpi_and_measuring_says_what_is_missing(plain, tmp_path):
    options = {"cwd": tmp_path, "env": {"MPI4PY_LIBMPI": "libnone.so"}}
    run(plain / "topodiag", "simulate", "--gpus", "64", "--out", "run", **options)
    assert run(plain / "topodiag", "analyze", "run", **options).stdout.count("64 of 64 endpoints")
    run(plain / "topodiag", "report", "run", "--spec", "acceptance", **options)
    assert list(tmp_path.rglob("*.html"))
    error = run(plain / "topodiag", "bisection", status=2, **options).stderr
    assert error.count("\n") == 1
    assert "`mpich` extra" in error


def test_the_wheel_has_the_suites_and_accepts_outside_the_checkout(plain, tmp_path):
    if (launcher := find_launcher("openmpi")) is None:
        pytest.skip("Open MPI is not installed")
    (tmp_path / "pod.yaml").write_text(f"version: 1\nnodes: {socket.gethostname()}\nrails: [r0, r1]\n")
    flags = "--topology pod.yaml --out pod --transport mpi --size 64K --suite smoke --burn-in 1s --json --"
    # With no dump and one host, every stage runs and the sign-off still lacks two.
    done = run(plain / "topodiag", "accept", *flags.split(), *launcher.command(2), cwd=tmp_path, status=3)
    assert "no run did the audit" in json.loads(done.stdout)["incomplete"][0]
    assert (tmp_path / "pod/runs/06-burnin/result.json").exists(), done.stderr
    assert "Network acceptance" in (tmp_path / "pod/acceptance.html").read_text()


@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="not a git checkout")
def test_a_git_url_with_the_mpich_extra_runs_the_main_job(tmp_path):
    url = CHECKOUT.as_uri().replace("file://", "git+file://localhost")  # pip before 24 wants a host
    tools = install(tmp_path, f"topodiag[mpich] @ {url}")
    result = json.loads(
        run(tools / "mpiexec", "-n", "4", tools / "topodiag", *BISECTION, cwd=tmp_path).stdout
    )
    assert (result["verdict"], len(result["pairs"])) == ("pass", 4)
    assert "MPICH" in str(result["versions"])


def test_the_cuda12_extra_loads_its_own_nccl(wheel, tmp_path):
    tools = install(tmp_path, f"{wheel}[cuda12]")
    ask = "import json, topodiag.transport.gpu.cuda as c; print(json.dumps(dict(c.nccl_versions())))"
    versions = json.loads(run(tools / "python", "-c", ask, cwd=tmp_path).stdout)
    assert versions["nccl"].startswith("2.")
    assert versions["nccl_library"].startswith(str(tmp_path))
