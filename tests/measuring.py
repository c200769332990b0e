"""Helpers for tests that run a measuring command."""

import json
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from tests.launching import TOPODIAG
from topodiag.journal.reader import open_run
from topodiag.journal.records import PairRound
from topodiag.transport import worker


@cache
def has_gpu():
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetCount() > 0
    return False


def needs_gpu(test):
    """Mark a test that runs NCCL."""
    return pytest.mark.gpu(pytest.mark.skipif(not has_gpu(), reason="no GPU")(test))


NCCL = pytest.param("nccl", marks=[pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="no GPU")])


def command(name, transport, *args):
    """Return a command line that prints JSON; NCCL's ranks share one GPU."""
    sharing = ["--share-gpu"] if transport == "nccl" else []
    return [*TOPODIAG, name, "--json", "--transport", transport, *sharing, *args]


def with_patch(patch, *args):
    """Return a command line that changes the product before it runs."""
    program = f"import sys\n{patch}\nfrom topodiag.cli.main import main\nsys.exit(main())"
    return [sys.executable, "-c", program, *args]


def verdict(done, status):
    """Return a finished command's JSON, having checked its exit status."""
    assert done.returncode == status, done.stderr + done.stdout[:3000]
    return json.loads(done.stdout)


def failures(result):
    return [(f["kind"], f["target"]) for f in result["findings"] if f["severity"] == "fail"]


def weak_pairs(result):
    """Return the weak pairs of the planned rounds, without direction."""
    return {frozenset((p["src"], p["dst"])) for p in result["pairs"] if p["weak"] and not p["retest"]}


def pair_rounds(folder):
    return [record for record in open_run(Path(folder)).records() if isinstance(record, PairRound)]


def notice_kinds(run):
    return {(n.level, n.kind) for record in run.records() for n in getattr(record, "notices", ())}


def wait_for_round(job, number=0):
    """Return once a running job has printed a round's line."""
    job.wait_until(lambda: f"round {number}:" in job.output()[1], timeout=120)


def worker_pid(job, rank):
    """Return the process id of a rank's NCCL worker."""
    pid = job.rank_pid(rank)

    def find():
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                parent = int(stat.read_text().rpartition(") ")[2].split()[1])
                if parent == pid and worker.__name__ in stat.with_name("cmdline").read_text():
                    return int(stat.parent.name)
        return None

    return job.wait_until(find)
