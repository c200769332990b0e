"""Control over MPI."""

import ctypes
import os
from collections import deque
from typing import Any, NoReturn

from topodiag.control.launcher import launcher_rank, launcher_size
from topodiag.control.watchdog import exit_after
from topodiag.errors import Exit, InputError

_TAG = 0
DATA_TAGS = range(1, 32768)
"""The tags left for the `mpi` transport, within what every MPI allows."""


class MpiControl:
    """Non-blocking messages on the world communicator, so that a silent rank can be named."""

    def __init__(self, timeout_s: float) -> None:
        self._mpi = mpi = _load()
        # mpi4py holds the GIL through MPI_Init and MPI_Finalize, which would stop their watchdog.
        self._library = ctypes.CDLL(mpi.__file__)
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
                f"it does not belong to {self.description}, the MPI library that mpi4py loaded",
                "use that library's mpiexec, uninstall the `mpich` package to use the site's MPI, "
                "or give srun --mpi=pmix",
            )

    def _initialise(self, timeout_s: float) -> None:
        rank = launcher_rank()
        message = (
            f"MPI did not start within {timeout_s:g} s, so nothing was measured; a rank has stopped or a "
            "link that MPI uses is dead: keep MPI on the management network, or raise --timeout"
        )
        # Rank 0 speaks first, rank 1 if rank 0 is the one that stopped, and the rest only leave.
        with exit_after(timeout_s + 2 * min(rank, 2), Exit.INCOMPLETE, message if rank < 2 else "", 0.2):
            provided = ctypes.c_int()
            if self._library.MPI_Init_thread(None, None, self._mpi.THREAD_FUNNELED, ctypes.byref(provided)):
                raise InputError("MPI could not start", "try the launcher with a plain MPI program")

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
            f"no MPI library could be loaded ({str(error).splitlines()[0]})",
            "load the site's MPI, install topodiag's `mpich` extra, or launch with torchrun",
        ) from error
    return MPI
