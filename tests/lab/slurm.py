"""A real Slurm on a `Lab`: the controller in its head, and a slurmd on each node.

The daemons listen only in the lab's namespaces, and end with them. Slurm calls the nodes gpu0, gpu1, ...
while their host names stay node0, node1, ..., as at some sites. There are no cgroups and no accounting.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from tests.lab.wiring import HEAD
from tests.launching import CHECKOUT, find_launcher

_PROGRAMS = ("munged", "slurmctld", "slurmd", "salloc", "srun", "sbatch", "scontrol")
_PATH = f"{os.environ['PATH']}:/usr/sbin"
CPUS = 16
GPUS = 8
"""Make-believe ones on each node, so that --gpus-per-node is accepted."""


def why_no_slurm():
    """Say what this machine lacks to run Open MPI under Slurm; None if nothing."""
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        return f"not installed: {', '.join(missing)}; install slurm-wlm, munge and libpmix-dev"
    return None if find_launcher("openmpi") else "Open MPI is not installed"


def wait_until(condition, timeout=90, explain=str):
    """Return the first true value of `condition()`; fail, with `explain()`, if none comes in time."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"it did not happen in {timeout} s:\n{explain()}"
        time.sleep(0.2)
    return value


def kill_node(lab, node):
    """End every process of one of a lab's nodes at one stroke, as a crash would."""
    namespace = lab.inside(node, [])[2] + node
    found = subprocess.run(["ip", "netns", "pids", namespace], capture_output=True, text=True, check=True)
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none sees another go
        for pid in found.stdout.split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), number)


class Slurm:
    """The daemons, running on a lab from now until the lab is taken down."""

    def __init__(self, lab):
        self.lab, self.folder = lab, lab.folder / "slurm"
        lab.folder.chmod(0o755)  # munged refuses a socket that others cannot reach
        nodes = range(lab.shape.nodes)
        for name in ("bin", "dev", "state", *(f"{kind}/gpu{n}" for kind in ("spool", "tmp") for n in nodes)):
            (self.folder / name).mkdir(parents=True)
        own = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "OMPI_", "PRTE_", "PMIX_"))}
        self.env = (
            own
            | find_launcher("openmpi").env
            | {
                "SLURM_CONF": str(self.folder / "slurm.conf"),  # without it, clients would ask DNS
                "PATH": f"{self.folder / 'bin'}:{_PATH}",
                "PYTHONPATH": str(CHECKOUT),
                "OMP_NUM_THREADS": "1",
                "OMPI_MCA_mca_base_param_files": os.devnull,
            }
        )
        self._write_files()
        munge = {name: self.folder / f"munge.{name}" for name in ("key", "pid", "log", "seed")}
        files = [f"--{name}-file={path}" for name, path in munge.items()]
        self._daemon(HEAD, "munged", f"--socket={self.folder}/munge.socket", *files)
        self._daemon(HEAD, "slurmctld", "-c")
        for n in nodes:
            self.boot(n)
        wait_until(lambda: self.run("sinfo -h -t idle -o %D").stdout.strip() == str(len(nodes)), 60)

    def boot(self, number):
        """Start a node's slurmd."""
        self._daemon(f"node{number}", "slurmd", "-N", f"gpu{number}")

    def run(self, line, timeout=180, env=None):
        """Run a line of shell on the login node, in the lab's folder; return its `CompletedProcess`."""
        return subprocess.run(
            self.lab.inside(HEAD, ["bash", "-c", line]),
            env=self.env | (env or {}),
            cwd=self.lab.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    def ask(self, line):
        """Return the output of a line that must succeed."""
        done = self.run(line)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def rank_pid(self, rank):
        """Return the process id of a rank of the latest step."""
        return int((self.folder / f"rank{rank}").read_text())

    def step_cpus(self):
        """Return how many CPUs of rank 0's node the latest step was given, which a cgroup would enforce."""
        return int((self.folder / "cpus0").read_text())

    def _daemon(self, host, *words):
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(self.lab.inside(host, words), env=self.env, check=True, **quiet)

    def _write_files(self):
        folder, last = self.folder, self.lab.shape.nodes - 1
        for gpu in range(GPUS):
            (folder / f"dev/gpu{gpu}").touch()
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/dev/gpu[0-{GPUS - 1}]\n")
        # `ip netns exec` hides /sys/fs/cgroup, from which Slurm would otherwise guess.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        note_cpus = f'[ -z "$SLURM_STEP_ID" ] || echo "$SLURM_CPUS_ON_NODE" > {folder}/cpus$SLURM_PROCID'
        _script(folder / "bin/topodiag", f'{note_cpus}\nexec {sys.executable} -m topodiag "$@"')
        note_pid = f'echo "$SLURM_TASK_PID" > {folder}/rank$SLURM_PROCID'
        _script(folder / "task-prolog", f'[ "${{SLURM_STEP_NUM_TASKS:-1}}" = 1 ] || {note_pid}')
        addresses = ",".join(self.lab.shape.hosts().values())
        settings = f"""
            ClusterName=lab
            SlurmctldHost={HEAD}(10.0.0.1)
            SlurmUser=root
            AuthInfo=socket={folder}/munge.socket
            StateSaveLocation={folder}/state
            SlurmdSpoolDir={folder}/spool/%n
            TmpFS={folder}/tmp/%n
            SlurmctldPidFile={folder}/slurmctld.pid
            SlurmdPidFile={folder}/%n.pid
            SlurmctldLogFile={folder}/slurmctld.log
            SlurmdLogFile={folder}/%n.log
            TaskProlog={folder}/task-prolog
            MailProg=/bin/true
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            SelectType=select/cons_tres
            GresTypes=gpu
            MpiDefault=none
            SlurmdParameters=config_overrides
            SchedulerParameters=sched_interval=1,batch_sched_delay=0
            NodeName=DEFAULT CPUs={CPUS} RealMemory=1000 Gres=gpu:{GPUS}
            NodeName=gpu[0-{last}] NodeHostname=node[0-{last}] NodeAddr={addresses}
            PartitionName=lab Nodes=ALL Default=YES MaxTime=INFINITE State=UP
        """
        (folder / "slurm.conf").write_text("".join(f"{line.strip()}\n" for line in settings.splitlines()))


def _script(path: Path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
