"""Control over MPI: starting it against a deadline, and non-blocking messages.

MPI's own messages are kept on the management network, where no dead rail can hang them. No launcher has one
flag for this, and each MPI reads other variables. They are set only while MPI starts, because NCCL's network
plugins read some of the same ones.
"""

import ctypes
import os
import re
import shutil
import socket
import sys
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from topodiag.capabilities import AUTO, capabilities
from topodiag.control.deadline import after, exit_after, exit_now
from topodiag.control.launcher import (
    absent_hosts,
    describe_absent,
    launcher_rank,
    launcher_size,
    slurm_mpi_plugin,
    slurm_node_name,
    under_srun,
)
from topodiag.errors import Exit, InputError
from topodiag.hostrange import abridge_set

Blame = Callable[[Sequence[str], str], None]
"""A callback that takes the hosts that keep a job from starting, and the reason."""
_ASK_SRUN = "give srun --mpi={0}, or export SLURM_MPI_TYPE={0}"
_TAG = 0
DATA_TAGS = range(1, 32768)
"""The tags left for the `mpi` transport, within what every MPI allows."""

INTERFACE = "TOPODIAG_MPI_INTERFACE"
LEAVE_ALONE = "site"
_OPEN_MPI_INTERFACE = "OMPI_MCA_btl_tcp_if_include"
_ROUTES = Path("/proc/net/route")

_REPORTER = "reporter"


class MpiControl:
    """Non-blocking messages on the world communicator, so that a silent rank can be named."""

    def __init__(self, timeout_s: float, interface: str | None = None, blame: Blame | None = None) -> None:
        """`interface` is the one that MPI's messages are restricted to."""
        self._mpi = mpi = _load()
        self._version: str = mpi.Get_library_version()
        self.interface, self._blame = interface, blame
        self.remedy = remedy(self._version, interface)
        # mpi4py holds the GIL through MPI_Init and MPI_Finalize, which would stop their watchdog.
        self._library = ctypes.CDLL(mpi.__file__)
        with variables_set(mpi_variables(self._version, interface)):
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
            return _ASK_SRUN.format("pmix") if under_srun() else "use that library's mpirun"
        own = _ASK_SRUN.format("pmi2") if under_srun() else "use that library's mpiexec"
        return f"{own}, or uninstall the `mpich` package to use the site's MPI"

    def _initialise(self, timeout_s: float) -> None:
        files, provided = _StartupFiles(timeout_s), ctypes.c_int()
        with (
            after(timeout_s / 2, files.mark_waiting),
            after(timeout_s, lambda: self._give_up(files, timeout_s)),
        ):
            failed = self._library.MPI_Init_thread(
                None, None, self._mpi.THREAD_FUNNELED, ctypes.byref(provided)
            )
        files.remove()
        if failed:
            raise InputError(f"MPI could not start on {socket.gethostname()}", self._launcher_remedy())

    def _give_up(self, files: "_StartupFiles", timeout_s: float) -> NoReturn:
        """End a rank that is still in MPI_Init. One of them says for whom they all wait."""
        present, size = files.claim_report(), launcher_size()
        if present is None:
            exit_now(Exit.INCOMPLETE, linger_s=4.0)  # the launcher would end the reporting rank too
        problem = f"MPI did not start within {timeout_s:g} s, so nothing was measured"
        if not present:
            cause = f"{socket.gethostname()} waits for a rank that has stopped, or on a dead link"
        elif len(present) < size:
            cause = f"there is no sign of {describe_absent(present, size)} in the working directory"
        else:
            hosts = abridge_set(present.values())
            cause = f"every rank on {hosts} is waiting, so the fault is in MPI's own network"
        if 0 < len(present) < size:
            remedy = "check those hosts or leave them out; a slow file system needs a longer --timeout"
            if self._blame:
                self._blame(absent_hosts(present, size), "its ranks did not start MPI")
        else:
            plugin = "pmix" if "Open MPI" in self._version else "pmi2"
            wrong_plugin = under_srun() and not slurm_mpi_plugin().startswith(plugin)
            remedy = self._launcher_remedy() if wrong_plugin else self.remedy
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


class _StartupFiles:
    """Shows which ranks are waiting in MPI_Init, when there is no MPI yet to ask with.

    A rank that has waited for half of its deadline creates an empty file in a hidden folder of the working
    directory. The first whose deadline passes lists the files, reports for all, and removes the folder.
    Where the working directory cannot be written, rank 0 reports, and knows of no other rank.
    """

    def __init__(self, timeout_s: float) -> None:
        job = [os.environ.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")]
        self._folder = Path(f".topodiag-waiting-{zlib.crc32(ascii((job, sys.argv[1:])).encode()):08x}")
        self._rank, self._timeout_s = launcher_rank(), timeout_s
        self._own: Path | None = None

    def mark_waiting(self) -> None:
        """Say that this rank is waiting."""
        with suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            own = self._folder / f"{self._rank}@{slurm_node_name() or socket.gethostname()}"
            own.touch()
            self._own = own
            if not self._is_fresh(self._folder / _REPORTER):  # of an earlier job that was killed
                (self._folder / _REPORTER).unlink()

    def remove(self) -> None:
        """Leave nothing behind, now that MPI has started after all."""
        if self._own:
            with suppress(OSError):
                self._own.unlink()
                self._folder.rmdir()

    def claim_report(self) -> dict[int, str] | None:
        """Return the waiting ranks' hosts, or none if they are unknown; None if another rank reports."""
        if not self._own:
            return {} if self._rank == 0 else None
        try:
            (self._folder / _REPORTER).touch(exist_ok=False)
            names = [path.name.partition("@") for path in self._folder.glob("*@*") if self._is_fresh(path)]
        except OSError:
            return None
        shutil.rmtree(self._folder, ignore_errors=True)
        present = {int(rank): host for rank, _, host in names if rank.isdecimal()}
        return {rank: host for rank, host in present.items() if rank < launcher_size()}

    def _is_fresh(self, path: Path) -> bool:
        """Go by the file server's clock, which this rank's own file shows."""
        now = self._own.stat().st_mtime if self._own else time.time()
        return now - path.stat().st_mtime < self._timeout_s / 2


def choose_interface(words: Sequence[str]) -> str | None:
    """Return the interface to restrict MPI to, for a command line; None to leave MPI as it is set up."""
    asked = os.environ.get(INTERFACE)
    transport = words[words.index("--transport") + 1] if "--transport" in words[:-1] else AUTO
    if asked == LEAVE_ALONE or capabilities(transport).uses_mpi:
        return None
    # With no GPUs, `auto` measures MPI's own path.
    has_gpus = "SLURM_GPUS_ON_NODE" in os.environ or Path("/dev/nvidiactl").exists()
    if asked or not under_srun() or (transport == "auto" and not has_gpus):
        return asked or None
    try:
        return interface_towards(os.environ.get("SLURM_LAUNCH_NODE_IPADDR", ""), _ROUTES.read_text())
    except OSError:  # such as an IPv6 address
        return None


def interface_towards(address: str, routes: str) -> str | None:
    """Return the interface of the longest route to an IPv4 address, from the text of /proc/net/route."""
    wanted = int.from_bytes(socket.inet_aton(address), sys.byteorder)
    fitting = [
        (-int(mask, 16).bit_count(), int(metric), interface)
        for interface, network, _, _, _, _, metric, mask, *_ in map(str.split, routes.splitlines()[1:])
        if wanted & int(mask, 16) == int(network, 16) and interface != "*"
    ]
    return min(fitting)[2] if fitting else None


def mpi_variables(library: str, interface: str | None) -> dict[str, str | None]:
    """Return the variables to set, or with None to unset, for the MPI that gave this version text."""
    variables: dict[str, str | None] = {}
    has_ofi = re.search(r"^MPICH Device:.*ofi", library, re.MULTILINE)
    if has_ofi and under_srun() and "MPIR_CVAR_CH4_NETMOD" not in os.environ:
        # Over UCX, MPICH publishes 4 KiB of addresses and unset padding, in lines that fit the 1,024 bytes of
        # Slurm's pmi2 plugin only while the padding happens to be zeros. A longer line hangs MPI_Init.
        variables["MPIR_CVAR_CH4_NETMOD"] = "ofi"
    if interface is None:
        return variables
    if "Open MPI" in library:
        given = None if os.environ.get(INTERFACE) else os.environ.get(_OPEN_MPI_INTERFACE)
        return {
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "tcp,self",
            _OPEN_MPI_INTERFACE: given or interface,
            "OMPI_MCA_btl_tcp_if_exclude": None,
            "OMPI_MCA_coll": "^hcoll,ucc",
            "OMPI_MCA_osc": "^ucx",
        }
    return variables | {
        "UCX_TLS": "tcp,self",
        "UCX_NET_DEVICES": interface,
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": interface,
    }


@contextmanager
def variables_set(variables: dict[str, str | None]) -> Iterator[None]:
    """Change the environment for the length of the block."""
    before = {name: os.environ.get(name) for name in variables}
    _assign(variables)
    try:
        yield
    finally:
        _assign(before)


def remedy(library: str, interface: str | None = None) -> str:
    """Say how to get an MPI's messages through, under this launcher."""
    if interface:
        return f"check {interface}, to which MPI was held, or name another interface in {INTERFACE}"
    if under_srun():
        return f"unless you measure with --transport mpi, name the management interface in {INTERFACE}"
    if "Open MPI" in library:
        flags = f"--mca oob_tcp_if_include eth0 -x {INTERFACE}=eth0"
    else:
        flags = f"-iface eth0 -genv {INTERFACE} eth0"
    return f"keep MPI on the management network, with {flags}"


def _assign(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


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
