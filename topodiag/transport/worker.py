"""A child process that a rank supervises and can kill, so that NCCL's settings and hangs stay inside it.

`Worker` is the rank's side. The child runs this module as a program; it never imports MPI, and it dies with
its rank.
"""

import ctypes
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from topodiag.control.deadline import Deadline
from topodiag.errors import InputError
from topodiag.probe.limits import allowed_cpus, choose_cpus
from topodiag.transport.protocol import SoftwareError, TransferError, TransferTimeout

_LOG_LIMIT_BYTES = 4 * 2**20
_EXIT_S = 5.0
LIBRARY_FAILED = 70
"""The status with which a worker exits when its library reports an error but never returns from a call."""

_PR_SET_PDEATHSIG = 1
_OUR_MISTAKES = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    NameError,
    TypeError,
    ValueError,
)


class WorkerStopped(SoftwareError):
    """The deadline passed because our own worker was not running."""


class WorkerDied(SoftwareError):
    """The worker's process ended by itself, or somebody killed it."""

    fix = (
        "Look in dmesg for the OOM killer or an Xid, and in the run folder's nccl.log for NCCL's last lines."
    )


class Worker:
    """An object in a child process, whose methods are called with a deadline."""

    def __init__(self, engine: str, environment: Mapping[str, str], cpus: Sequence[int] = ()) -> None:
        """Start the process; `engine` is its class, as `module:name`."""
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = (engine, theirs.fileno(), os.getpid(), *cpus)
            # -u unbuffers the C library's output too, which is where NCCL logs.
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "topodiag.transport.worker", *map(str, arguments)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._channel = Connection(ours.detach())

    def call(self, method: str, deadline: Deadline, *args: Any) -> Any:
        """Call a method, and return its result or raise its error."""
        try:
            self._channel.send((method, args))
            while not self._channel.poll(0.05):
                if deadline.passed():
                    if self._is_stopped():
                        raise WorkerStopped(f"its worker, process {self._process.pid}, was stopped")
                    raise TransferTimeout(deadline)
            result, error = self._channel.recv()
        except (EOFError, OSError):
            raise self._fate() from None
        if error is not None:
            raise error
        return result

    def take_output(self) -> str:
        """Return what the process has printed since the last call."""
        self._output.seek(0)
        text = self._output.read(_LOG_LIMIT_BYTES)
        self._output.truncate(0)
        return text.decode(errors="replace")

    def open_early(self, gpu_uuid: str) -> None:
        """Have a worker that is waiting to be adopted open its GPU meanwhile. It does not reply."""
        with suppress(OSError):
            self._channel.send(("open_early", (gpu_uuid,)))

    def adopt(self, environment: Mapping[str, str], cpus: Sequence[int], deadline: Deadline) -> bool:
        """Give a worker that was started early another environment; tell whether it could."""
        with suppress(TransferError):
            return bool(self.call("adopt", deadline, dict(environment), tuple(cpus)))
        return False

    def kill(self, wait: bool = True) -> str:
        """End the process, whatever it is doing; return its last output."""
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # one stuck in a driver cannot be reaped
            self._process.wait(_EXIT_S * wait)
        self._channel.close()
        with self._output:
            return self.take_output()

    def _is_stopped(self) -> bool:
        with suppress(OSError):
            return Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(") ")[2][0] in "Tt"
        return False

    def _fate(self) -> TransferError:
        try:
            status = self._process.wait(_EXIT_S)
        except subprocess.TimeoutExpired:
            return WorkerDied("its worker hung up")
        if status == LIBRARY_FAILED:
            return TransferError("NCCL reported an error")
        how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        return WorkerDied(f"its worker {how}")


def _main(engine_name: str, descriptor: int, parent: int, *cpus: int) -> None:
    """Tie this process to its rank and its CPUs, then serve."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    # A batch system signals every process. The rank decides when this one ends.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _move_to(cpus)
    _serve(engine_name, Connection(descriptor))


def _serve(engine_name: str, channel: Connection) -> None:
    """Load the libraries, then answer calls until the rank hangs up."""
    engine = None
    with suppress(Exception):  # the first call meets the same error, and reports it
        pkgutil.resolve_name(engine_name)
    with suppress(EOFError):
        while True:
            method, args = channel.recv()
            if method == "open_early":
                with suppress(Exception):  # as above
                    pkgutil.resolve_name(engine_name).open_early(*args)
                continue
            try:
                if method == "adopt":
                    channel.send(
                        (pkgutil.resolve_name(engine_name).can_adopt(args[0]) and _adopt(*args), None)
                    )
                    continue
                engine = engine or pkgutil.resolve_name(engine_name)()
                channel.send((getattr(engine, method)(*args), None))
            except Exception as error:
                channel.send((None, _for_the_rank(error)))


def _adopt(environment: Mapping[str, str], cpus: Sequence[int]) -> bool:
    os.environ.clear()
    os.environ.update(environment)
    _move_to(cpus)
    return True


def _move_to(cpus: Sequence[int]) -> None:
    # On the one core that launchers often bind a rank to, NCCL's threads would starve each other.
    with suppress(OSError):
        os.sched_setaffinity(0, choose_cpus(cpus, allowed_cpus()))


def _for_the_rank(error: Exception) -> Exception:
    """Keep our own mistakes from being taken for the fabric's, and CuPy's classes out of the rank."""
    if isinstance(error, InputError | TransferError):
        return error
    if isinstance(error, _OUR_MISTAKES):
        return RuntimeError(f"in the worker:\n{''.join(traceback.format_exception(error))}")
    return TransferError(" ".join(str(error).split())[:300] or type(error).__name__)


if __name__ == "__main__":
    _main(sys.argv[1], *map(int, sys.argv[2:]))
