"""Start real ranks under whichever launcher matches the MPI library in use."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
TOPODIAG = (sys.executable, "-m", "topodiag")

_SONAMES = {"mpich": "libmpi.so.12:libmpich.so.12", "openmpi": "libmpi.so.40"}
_ASK_MPI4PY = (
    "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.Get_library_version())"
)
_RECORD_PID = 'echo $$ > "$0/rank${OMPI_COMM_WORLD_RANK:-$PMI_RANK}" && exec "$@"'


@dataclass(frozen=True)
class Launcher:
    """An `mpiexec`, and the variables that make mpi4py load its library."""

    path: str
    flavour: str
    major: int
    env: dict[str, str] = field(default_factory=dict)

    def command(self, ranks):
        """Return the start of a command line for more ranks than there may be cores."""
        crowded = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        return [self.path, "-n", str(ranks), *(crowded if self.flavour == "openmpi" else [])]


def _library_flavour(env):
    done = subprocess.run(
        [sys.executable, "-c", _ASK_MPI4PY], env=os.environ | env, capture_output=True, text=True
    )
    return None if done.returncode else "openmpi" if "Open MPI" in done.stdout else "mpich"


@cache
def find_launcher(flavour=None):
    """Return the launcher for `mpich` or `openmpi`, by default mpi4py's choice; None if there is none."""
    preferred = _library_flavour({})
    flavour = flavour or preferred
    env = {} if flavour == preferred else {"MPI4PY_LIBMPI": _SONAMES[flavour]}
    if flavour is None or (env and _library_flavour(env) != flavour):
        return None
    # A wheel's launcher comes first, as its library does.
    for name in (Path(sys.executable).with_name("mpiexec"), "mpiexec", f"mpiexec.{flavour}"):
        if path := shutil.which(name):
            said = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
            version = re.search(r"(\d+)\.\d+", said)
            if version and ("HYDRA" in said) == (flavour == "mpich"):
                return Launcher(path, flavour, int(version[1]), env)
    return None


class Job(subprocess.Popen):
    """A running launcher. Its output goes to files, so it never blocks on a reader."""

    def __init__(self, launch, args, env=None, cwd=None):
        self._scratch = tempfile.TemporaryDirectory(prefix="job-")
        self._folder = Path(self._scratch.name)
        path = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | (env or {})
        argv = [*launch, "sh", "-c", _RECORD_PID, self._folder, *args]
        with (self._folder / "out").open("w") as out, (self._folder / "err").open("w") as err:
            super().__init__(
                [str(arg) for arg in argv],
                env={name: str(value) for name, value in env.items() if value is not None},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def output(self):
        """Return standard output and error so far."""
        return tuple((self._folder / name).read_text(errors="replace") for name in ("out", "err"))

    def wait_until(self, condition, timeout=60):
        """Return the first true value of `condition()`; fail if the job ends or the time passes first."""
        deadline = time.monotonic() + timeout
        while True:
            over = self.poll() is not None or time.monotonic() > deadline
            if value := condition():
                return value
            assert not over, f"it did not happen; status {self.returncode}:\n{''.join(self.output())}"
            time.sleep(0.02)

    def rank_pid(self, rank, timeout=60):
        """Return a rank's process id, once it has started."""
        file = self._folder / f"rank{rank}"
        return int(self.wait_until(lambda: file.exists() and file.read_text().strip(), timeout))

    def finish(self, timeout=120):
        """Wait for the end and return a `CompletedProcess`; past the timeout, kill the job and fail."""
        try:
            self.wait(timeout)
        except subprocess.TimeoutExpired:
            self.kill_all()
            raise AssertionError(f"still running after {timeout} s:\n{''.join(self.output())}") from None
        return subprocess.CompletedProcess(self.args, self.returncode, *self.output())

    def kill_all(self):
        """Kill the launcher and every rank at one moment, if the job still runs.

        All are stopped first, and killed by process group. Otherwise the first to go could be seen to die
        alone, and a burn-in would rightly name its node.
        """
        if self.poll() is not None:
            return
        groups = [self.pid]
        for file in self._folder.glob("rank*"):
            with suppress(ProcessLookupError, ValueError):
                groups.append(os.getpgid(int(file.read_text())))
        for number, group in product((signal.SIGSTOP, signal.SIGKILL), groups):
            with suppress(ProcessLookupError):
                os.killpg(group, number)
        self.wait()

    def __exit__(self, *_):
        self.kill_all()
        self._scratch.cleanup()


def start_ranks(n, args, env=None, cwd=None, mpi=None):
    """Start `n` ranks of a command on this host. A variable set to None in `env` is removed."""
    launcher = find_launcher(mpi)
    return Job(launcher.command(n), args, launcher.env | (env or {}), cwd)
