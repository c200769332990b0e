"""Ask NCCL what it makes of this host, in a child process that may hang or crash without harm."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from topodiag.control.deadline import Deadline
from topodiag.probe.nccl.log import SPEAKER, parse_nccl_log
from topodiag.probe.nccl.profiles import question_environment
from topodiag.probe.nccl.site_settings import site_variables
from topodiag.probe.nccl.view import NcclView, has_paths, read_view

PROGRAM = (sys.executable, "-u", "-m", "topodiag.transport.gpu.one_rank")
_LONGEST_REASON = 300
_EXIT_S = 5.0


class Question:
    """A child that loads NCCL at once, and makes a communicator of one rank when it is told the GPU."""

    _gpu_uuid: str

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._site = site_variables(environ)
        # Files without names leave nothing behind, however the job ends.
        self._log, self._dump = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            PROGRAM,
            env=question_environment(_path(self._dump.fileno()), environ),
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            bufsize=0,
            pass_fds=[self._dump.fileno()],
            start_new_session=True,
        )

    def ask(self, gpu_uuid: str) -> None:
        """Name the GPU. The caller is free until it wants the answer."""
        self._gpu_uuid = gpu_uuid
        assert self._process.stdin
        with suppress(BrokenPipeError):  # the answer will say why it has gone
            self._process.stdin.write(f"{gpu_uuid}\n".encode())

    def answer(self, deadline: Deadline) -> NcclView:
        """Wait for NCCL's view, or for the reason that there is none; then end the child."""
        log, dump = _path(self._log.fileno()), _path(self._dump.fileno())
        try:
            # The paths are the last thing that we need, well before the communicator is ready.
            in_time = deadline.wait_for(lambda: self._process.poll() is not None or has_paths(_read(log)))
            text = _read(log)
            if self._process.returncode == 0 or has_paths(text):
                return read_view(self._gpu_uuid, text, _read(dump), self._site)
            reason = self._why_failed(text) if in_time else f"no answer in {deadline.seconds:g} s"
            return NcclView(self._gpu_uuid, problem=reason[:_LONGEST_REASON])
        finally:
            self.close(wait=True)  # a GPU in exclusive mode takes the worker only once the child has gone

    def close(self, wait: bool = False) -> None:
        """End the child, whatever it is doing."""
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # one stuck in a driver cannot be reaped
            self._process.wait(_EXIT_S * wait)
        for file in filter(None, (self._process.stdin, self._log, self._dump)):
            file.close()

    def _why_failed(self, text: str) -> str:
        if warnings := parse_nccl_log(text).warnings:
            return warnings[-1]
        if self._process.returncode < 0:
            return f"it crashed with signal {-self._process.returncode}"
        lines = [line for line in text.splitlines() if line and not SPEAKER.search(line)]
        return lines[-1] if lines else f"it exited with status {self._process.returncode}"


class Questions:
    """A rank's questions. With `early`, the first child starts now, to load while the job does."""

    def __init__(self, early: bool = False) -> None:
        self._idle = [Question(os.environ)] if early else []
        self._asked: list[Question] = []

    def ask(self, gpu_uuids: Sequence[str]) -> None:
        """Start a question about each GPU."""
        for uuid in gpu_uuids:
            self._asked.append(self._idle.pop() if self._idle else Question(os.environ))
            self._asked[-1].ask(uuid)

    def answers(self, deadline: Deadline) -> tuple[NcclView, ...]:
        """Wait for all the answers."""
        asked, self._asked = self._asked, []
        return tuple(question.answer(deadline) for question in asked)

    def close(self) -> None:
        """End the children that are left."""
        for question in (*self._idle, *self._asked):
            question.close()
        self._idle, self._asked = [], []


def _path(descriptor: int) -> Path:
    return Path(f"/proc/self/fd/{descriptor}")


def _read(path: Path) -> str:
    return path.read_text(errors="replace")
