"""The child's side of a `Worker`. It never imports MPI, and it dies with its rank."""

import ctypes
import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

from topodiag.errors import InputError
from topodiag.probe.limits import allowed_cpus, choose_cpus
from topodiag.transport.protocol import TransferError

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


def serve(engine_name: str, channel: Connection) -> None:
    """Load the libraries, then answer calls until the rank hangs up."""
    engine = None
    with suppress(Exception):  # the first call meets the same error, and reports it
        pkgutil.resolve_name(engine_name)
    with suppress(EOFError):
        while True:
            method, args = channel.recv()
            try:
                if method == "adopt":
                    channel.send((pkgutil.resolve_name(engine_name).is_untouched() and _adopt(*args), None))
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


def main(engine_name: str, descriptor: int, parent: int, *cpus: int) -> None:
    """Tie this process to its rank and its CPUs, then serve."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    # A batch system signals every process. The rank decides when this one ends.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _move_to(cpus)
    serve(engine_name, Connection(descriptor))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
