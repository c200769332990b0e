"""Name the ranks that the others wait for in MPI_Init, when there is no MPI yet to ask with.

A rank that has waited for half of its deadline signs in, with an empty file in a hidden folder of the working
directory. The first whose deadline passes reads who has, speaks for all, and removes the folder.
"""

import os
import shutil
import socket
import sys
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from topodiag.control import slurm
from topodiag.control.launcher import launcher_rank, launcher_size
from topodiag.hostrange import abridge, natural_key

_SPEAKER = "speaker"


def absent_hosts(present: Mapping[int, str], size: int) -> list[str]:
    """Return the hosts of the ranks that are not among `present`, as far as the launcher says them."""
    nodes = slurm.nodes_by_rank()
    if len(nodes) == size:
        return list(dict.fromkeys(nodes[rank] for rank in range(size) if rank not in present))
    return []


def describe_absent(present: Mapping[int, str], size: int) -> str:
    """Name the ranks that are not among `present`, with their hosts or else those of the others."""
    ranks = abridge(f"rank{rank}" for rank in range(size) if rank not in present)
    if hosts := absent_hosts(present, size):
        return f"{ranks} on {abridge(hosts)}"
    return f"{ranks} (the others are on {name_present(present)})"


def name_present(present: Mapping[int, str]) -> str:
    """Name the hosts of some ranks."""
    return abridge(sorted(set(present.values()), key=natural_key))


class SignInSheet:
    """This rank's part in that. Where the working directory cannot be written, it knows only itself."""

    def __init__(self, timeout_s: float) -> None:
        job = [os.environ.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")]
        self._folder = Path(f".topodiag-waiting-{zlib.crc32(ascii((job, sys.argv[1:])).encode()):08x}")
        self._rank, self._timeout_s = launcher_rank(), timeout_s
        self._own: Path | None = None

    def sign_in(self) -> None:
        """Say that this rank is waiting."""
        with suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            own = self._folder / f"{self._rank}@{slurm.node_name() or socket.gethostname()}"
            own.touch()
            self._own = own
            if not self._is_fresh(self._folder / _SPEAKER):  # of an earlier job that was killed
                (self._folder / _SPEAKER).unlink()

    def sign_out(self) -> None:
        """Leave nothing behind, now that MPI has started after all."""
        if self._own:
            with suppress(OSError):
                self._own.unlink()
                self._folder.rmdir()

    def speak_for_all(self) -> dict[int, str] | None:
        """Return the waiting ranks' hosts, or none if they are unknown; None if another rank speaks."""
        if not self._own:
            return {} if self._rank == 0 else None
        try:
            (self._folder / _SPEAKER).touch(exist_ok=False)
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
