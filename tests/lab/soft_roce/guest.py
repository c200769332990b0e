"""guest.py FOLDER: inside the machine, run the cases of FOLDER/cases.json, and leave their output there.

Python and MPI each take many seconds to start under emulation. So this one process imports topodiag and forks
every job's ranks, and their orders travel over pipes. All else is the real command.
"""

import ctypes
import gc
import importlib
import json
import multiprocessing
import os
import resource
import select
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from topodiag.cli.main import main
from topodiag.probe.sysfs import ROOT_VARIABLE
from topodiag.runner import job

_CLONE_NEWUTS, _CAPABILITIES_VERSION = 0x04000000, 0x20080522
_IMPORTED_LATE = ("cli.measure", "cli.verdict", "cli.burnin", "transport.rdma")


class PipeControl:
    """A `Control` with a pipe from rank 0 to each of the others."""

    description, interface, remedy = "pipes", None, ""

    def __init__(self, rank, size, pipes):
        self.rank, self.size = rank, size
        self._ends = {0: pipes[rank][1]} if rank else {other: pipes[other][0] for other in range(1, size)}

    def send(self, rank, message):
        self._ends[rank].send(message)

    def flushed(self):
        return True

    def poll(self):
        ready = select.select(list(self._ends.values()), [], [], 0)[0]
        return next(((rank, end.recv()) for rank, end in self._ends.items() if end in ready), None)

    def close(self, status, timeout_s):
        pass

    def abort(self, status):
        os._exit(status)


def _call(function, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*args):
        raise OSError(ctypes.get_errno(), function)


def _view_of(host, devices):
    """Return a root for topodiag in which a host has only its own NICs. All are in this one kernel."""
    root = Path(os.environ["TMPDIR"], "roots", host)
    links = ["proc", "dev", *(f"sys/class/infiniband/{device}" for device in devices), "sys/class/net"]
    for link in links:
        (root / link).parent.mkdir(parents=True, exist_ok=True)
        if not (root / link).exists():
            (root / link).symlink_to(f"/{link}")
    return str(root)


def _be_rank(case, rank, pipes):
    host, size = case["hosts"][rank], len(case["hosts"])
    _call("unshare", _CLONE_NEWUTS)
    socket.sethostname(host)
    os.environ.update(PMI_RANK=str(rank), PMI_SIZE=str(size), **case["variables"][host])
    if limit := case["memlock"].get(host):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
        # Root may pass the limit until it drops its capabilities.
        _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION), (ctypes.c_uint32 * 6)())
    if rank == 0:
        os.dup2(os.open("out", os.O_WRONLY | os.O_CREAT), 1)
    job.connect = lambda *_: PipeControl(rank, size, pipes)
    status = main(case["args"])
    sys.stdout.flush()
    sys.exit(status)


def _run_job(case):
    for host, devices in case["devices"].items():
        case["variables"].setdefault(host, {})[ROOT_VARIABLE] = _view_of(host, devices)
    pipes = [multiprocessing.Pipe() for _ in case["hosts"]]
    fork = multiprocessing.get_context("fork").Process
    ranks = [fork(target=_be_rank, args=(case, rank, pipes), daemon=True) for rank in range(len(pipes))]
    for rank in ranks:
        rank.start()
    while running := [rank.sentinel for rank in ranks if rank.is_alive()]:
        select.select(running, [], [])
        assert not any(rank.exitcode for rank in ranks[1:]), "a rank has crashed"
    Path("status").write_text(str(ranks[0].exitcode))


def _run_cases(shared):
    for module in _IMPORTED_LATE:
        importlib.import_module(f"topodiag.{module}")
    gc.freeze()
    for name, case in json.loads((shared / "cases.json").read_text()).items():
        print(f"The case {name}:", flush=True)
        folder = Path(os.environ["TMPDIR"], name)  # in memory: a wait for the host's files would skip time
        folder.mkdir()
        os.chdir(folder)
        Path("topology.yaml").write_text(case["topology"])
        subprocess.run(["sh", "-e"], input=case["before"], text=True, check=True)
        if case["args"]:
            _run_job(case)
        subprocess.run(["sh", "-e"], input=case["after"], text=True, check=True)
        shutil.copytree(folder, shared / name, copy_function=shutil.copyfile)


if __name__ == "__main__":
    _run_cases(Path(sys.argv[1]))
