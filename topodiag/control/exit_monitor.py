"""Exit monitors: they record in the run folder how a burn-in's ranks ended, so a lost node can be named.

When one rank is lost, the launcher kills all the others, so no rank can record it. Two idle shells do
instead. Each waits for the end of a pipe that only its rank holds open, and then adds a line to its host's
file.

- One shares the rank's process group. Launchers kill whole groups, so it outlives its rank only if that
  crashed or was killed alone. It writes `died RANK`.
- One for each host has a session of its own, and writes `outlived`. A host that lacks this line, where the
  others have it, went down with its ranks.
"""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from topodiag.control.launcher import launcher_rank, under_torchrun

FOLDER = ".witnesses"
DIED, WATCHING, OUTLIVED, SILENCE, UNFIT = "died", "watching", "outlived", "silence", "unfit"

_shells: list[subprocess.Popen[bytes]] = []
"""The rank's own comes first."""
_notes: list[int] = []
"""The descriptor of this host's file, once it is open."""


def watch(run_folder: str, host: str, first_of_host: bool) -> None:
    """Start this rank's exit monitors. A host that cannot write to the run folder has none."""
    with suppress(OSError):
        _notes.append(_open(Path(run_folder), host))
        _start_shell(f"{DIED} {launcher_rank()}", own_session=False, held=_pmi_socket())
        # Slurm and container runtimes end every process of a job, whatever its session.
        if first_of_host and "SLURM_JOB_ID" not in os.environ and not under_torchrun():
            _start_shell(OUTLIVED, own_session=True)
            os.write(_notes[0], f"{WATCHING}\n".encode())


def dismiss() -> None:
    """Say that this rank is about to end of its own accord."""
    for shell in _shells[:1]:
        shell.kill()


def note_silence() -> None:
    """Say that this rank has given up waiting for rank 0."""
    for descriptor in _notes:
        with suppress(OSError):
            os.write(descriptor, f"{SILENCE}\n".encode())


def note_unfit(run_folder: Path, host: str, reason: str) -> None:
    """Say that a job could not start because of this host."""
    with suppress(OSError):
        (run_folder / FOLDER).mkdir(exist_ok=True)
        with os.fdopen(_open(run_folder, host), "w", encoding="utf-8") as file:
            print(UNFIT, *reason.split(), file=file)


def _open(run_folder: Path, host: str) -> int:
    return os.open(run_folder / FOLDER / quote(host, safe=""), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)


def _pmi_socket() -> list[int]:
    """Return the rank's socket to its launcher, if it has one. An outer launcher's variable may be stale.

    MPICH kills a rank's group as soon as this closes, so the shell holds it open until its line is written.
    """
    number = os.environ.get("PMI_FD", "")
    return [int(number)] if Path("/dev/fd", number).is_socket() else []


def _start_shell(line: str, own_session: bool, held: Sequence[int] = ()) -> None:
    _shells.append(
        subprocess.Popen(
            ["/bin/sh", "-c", f"read _; echo {line}"],
            stdin=subprocess.PIPE,
            stdout=_notes[0],
            stderr=subprocess.DEVNULL,
            start_new_session=own_session,
            pass_fds=held,
        )
    )
