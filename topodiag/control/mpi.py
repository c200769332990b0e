"""Control over MPI."""

import ctypes
import os
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from topodiag.control import mpi_network, slurm
from topodiag.control.absentees import SignInSheet, absent_hosts, describe_absent, name_present
from topodiag.control.launcher import launcher_size
from topodiag.control.watchdog import after, exit_after, exit_now
from topodiag.errors import Exit, InputError

Blame = Callable[[Sequence[str], str], None]
"""Is told the hosts that keep a job from starting, and how."""
_ASK_SRUN = "give srun --mpi={0}, or export SLURM_MPI_TYPE={0}"
_TAG = 0
DATA_TAGS = range(1, 32768)
"""The tags left for the `mpi` transport, within what every MPI allows."""


class MpiControl:
    """Non-blocking messages on the world communicator, so that a silent rank can be named."""

    def __init__(self, timeout_s: float, interface: str | None = None, blame: Blame | None = None) -> None:
        """`interface` is the one to hold MPI's messages to."""
        self._mpi = mpi = _load()
        self._version: str = mpi.Get_library_version()
        self.interface, self._blame = interface, blame
        self.remedy = mpi_network.remedy(self._version, interface)
        # mpi4py holds the GIL through MPI_Init and MPI_Finalize, which would stop their watchdog.
        self._library = ctypes.CDLL(mpi.__file__)
        with mpi_network.variables_set(mpi_network.mpi_variables(self._version, interface)):
            self._initialise(timeout_s)
        self._world = mpi.COMM_WORLD
        self._world.Set_errhandler(mpi.ERRORS_RETURN)
        self.rank: int = self._world.Get_rank()
        self.size: int = self._world.Get_size()
        name, version = mpi.get_vendor()
        self.description = f"{name} {'.'.join(map(str, version))}"
        self._sending: deque[Any] = deque()
        self._receiving: list[tuple[int, Any]] = []
        if self.size == 1 < launcher_size():
            self.close(Exit.USAGE, timeout_s)
            raise InputError(
                f"the launcher started {launcher_size()} separate one-rank jobs: "
                f"it does not belong to {self.description}, the MPI library that mpi4py loaded "
                f"on {socket.gethostname()}",
                self._launcher_remedy(),
            )

    def _launcher_remedy(self) -> str:
        if "Open MPI" in self._version:
            return _ASK_SRUN.format("pmix") if slurm.under_srun() else "use that library's mpirun"
        own = _ASK_SRUN.format("pmi2") if slurm.under_srun() else "use that library's mpiexec"
        return f"{own}, or uninstall the `mpich` package to use the site's MPI"

    def _initialise(self, timeout_s: float) -> None:
        sheet, provided = SignInSheet(timeout_s), ctypes.c_int()
        with after(timeout_s / 2, sheet.sign_in), after(timeout_s, lambda: self._give_up(sheet, timeout_s)):
            failed = self._library.MPI_Init_thread(
                None, None, self._mpi.THREAD_FUNNELED, ctypes.byref(provided)
            )
        sheet.sign_out()
        if failed:
            raise InputError(f"MPI could not start on {socket.gethostname()}", self._launcher_remedy())

    def _give_up(self, sheet: SignInSheet, timeout_s: float) -> NoReturn:
        """End a rank that is still in MPI_Init. One of them says for whom they all wait."""
        present, size = sheet.speak_for_all(), launcher_size()
        if present is None:
            exit_now(Exit.INCOMPLETE, linger_s=4.0)  # the launcher would end the speaker too
        problem = f"MPI did not start within {timeout_s:g} s, so nothing was measured"
        if not present:
            cause = f"{socket.gethostname()} waits for a rank that has stopped, or on a dead link"
        elif len(present) < size:
            cause = f"there is no sign of {describe_absent(present, size)} in the working directory"
        else:
            cause = f"every rank on {name_present(present)} is waiting, so the fault is in MPI's own network"
        if 0 < len(present) < size:
            remedy = "check those hosts or leave them out; a slow file system needs a longer --timeout"
            if self._blame:
                self._blame(absent_hosts(present, size), "its ranks did not start MPI")
        else:
            remedy = self.remedy
            if slurm.under_srun() and slurm.mpi_plugin()[:4] != (
                "pmix" if "Open MPI" in self._version else "pmi2"
            ):
                remedy = self._launcher_remedy()
        exit_now(Exit.INCOMPLETE, f"{problem}: {cause}; {remedy}", 0.2)

    def send(self, rank: int, message: Any) -> None:
        """Start sending a message."""
        self._sending.append(self._world.isend(message, rank, _TAG))

    def flushed(self) -> bool:
        """Push on with the messages being sent; tell whether all have left."""
        while self._sending and self._sending[0].Test():
            self._sending.popleft()
        return not self._sending

    def poll(self) -> tuple[int, Any] | None:
        """Return the next message that has arrived, after its sender's rank."""
        self.flushed()
        status = self._mpi.Status()
        for _ in range(2):  # a probe may only fetch the message that the next one sees
            if (arrival := self._world.improbe(tag=_TAG, status=status)) is not None:
                self._receiving.append((status.Get_source(), arrival.irecv()))
        waiting = set()
        for place, (rank, request) in enumerate(self._receiving):
            done, message = (False, None) if rank in waiting else request.test()
            if done:
                del self._receiving[place]
                return rank, message
            waiting.add(rank)
        return None

    def close(self, status: int, timeout_s: float) -> None:
        """Leave together with the other ranks; if they do not come in time, exit with `status`."""
        with exit_after(timeout_s, status):
            self._library.MPI_Finalize()

    def abort(self, status: int) -> NoReturn:
        """End every rank now."""
        if self.size > 1:
            self._world.Abort(status)
        os._exit(status)


def _load() -> Any:
    import mpi4py

    mpi4py.rc.initialize = mpi4py.rc.finalize = False
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"no MPI library could be loaded on {socket.gethostname()} ({str(error).splitlines()[0]})",
            "load the site's MPI, install topodiag's `mpich` extra, or launch with torchrun",
        ) from error
    return MPI
