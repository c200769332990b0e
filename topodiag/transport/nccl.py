"""NCCL as a rank uses it: always in a child process, which may hang or crash without harm.

`NcclTransport` is the `nccl` transport. It keeps a worker for each profile, and passes its calls to the
`gpu.engine` in that worker. `NcclQueries` asks NCCL what it makes of this host, before any NIC is chosen.
"""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from topodiag.control.deadline import Deadline
from topodiag.probe.binding import Binding
from topodiag.probe.nccl_environment import (
    nccl_settings,
    question_environment,
    site_variables,
    worker_profile,
)
from topodiag.probe.nccl_log import SPEAKER, lasting_lines, parse_nccl_log
from topodiag.probe.nccl_view import NcclView, has_paths, read_view
from topodiag.schedule.collectives import split_profile
from topodiag.schedule.rounds import PINNED
from topodiag.transport.protocol import Burst, Load, Member, Outcome, Readiness, TransferError, Work
from topodiag.transport.worker import Worker

_ENGINE = "topodiag.transport.gpu.engine:Engine"
_LOGGING = {
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,ENV,NET",
    "NCCL_DEBUG_FILE": "",
    "NCCL_SET_THREAD_NAME": "1",
}
_IB_TICK_S = 4.096e-6
_NCCL_IB_TIMEOUT, _NCCL_IB_RETRY_CNT = 20, 7
_LEAST_IB_TIMEOUT = 14
"""NCCL's own default until version 2.14."""
_SHARE_OF_DEADLINE = 1 / 3

_QUERY_PROGRAM = (sys.executable, "-u", "-m", "topodiag.transport.gpu.one_rank")
_LONGEST_REASON = 300
_EXIT_S = 5.0


class NcclTransport:
    """A new communicator for each group. A worker that fails is killed, and replaced when next needed."""

    _profile: str

    def __init__(self, binding: Binding, timeout_s: float | None = None, spare: Worker | None = None) -> None:
        """`timeout_s` is the deadline for a round's phases."""
        self._binding, self._timeout_s, self._spare = binding, timeout_s, spare
        self._workers: dict[str, Worker] = {}
        self._preambles: dict[str, str] = {}
        """What each worker logged once and never will again, such as its list of NICs."""

    def rebind(self, binding: Binding) -> None:
        """Take other NICs. NCCL reads its list of them once in a process, so the workers end."""
        self._binding = binding
        for profile in list(self._workers):
            self._retire(profile)

    def prepare(self, profile: str, deadline: Deadline) -> Readiness:
        """Start the profile's worker afresh, and have it open the GPU."""
        try:
            return self._start(profile, deadline)
        except TransferError:
            if not self._workers or deadline.passed():
                raise
        for other in list(self._workers):  # a GPU in exclusive mode takes one process at a time
            self._retire(other)
        return replace(self._start(profile, deadline), alone=True)

    def _start(self, profile: str, deadline: Deadline) -> Readiness:
        self._profile = profile
        self._retire(profile)
        base, variables = split_profile(profile)
        if not all(name.startswith("NCCL_") for name in variables):  # LD_PRELOAD would run code
            raise ValueError("an order may set only NCCL's variables")
        chosen = worker_profile(self._binding, base, {**os.environ, **variables})
        if base == PINNED and self._binding.nic_kind == "rdma" and self._timeout_s:
            site = site_variables(os.environ)
            ours = ib_timeout_within(self._timeout_s, site)
            changed = {name: (site[name], value) for name, value in ours.items() if name in site}
            chosen = replace(
                chosen,
                environment={**chosen.environment, **ours},
                overridden={**chosen.overridden, **changed},
            )
        self._workers[profile] = self._new_worker({**chosen.environment, **_LOGGING}, chosen.cpus, deadline)
        try:
            ring_limit_bytes, versions = self._call("describe", deadline)
        except TransferError:
            self._retire(profile)
            raise
        overridden = tuple(
            f"{name} (the site has {theirs})"
            for name, (theirs, _) in chosen.overridden.items()
            if theirs is not None and name.startswith("NCCL_")
        )
        settings = tuple(nccl_settings(chosen.environment).items())
        return Readiness(ring_limit_bytes, versions, settings, overridden)

    def _new_worker(self, environment: Mapping[str, str], cpus: Sequence[int], deadline: Deadline) -> Worker:
        spare, self._spare = self._spare, None
        if spare and spare.adopt(environment, cpus, deadline):
            return spare
        if spare:
            spare.kill()
        return Worker(_ENGINE, environment, cpus)

    def offer(self, member: Member, deadline: Deadline) -> Any:
        """Return the NCCL id, on the group's first rank."""
        self._profile = member.profile
        return self._call("offer", deadline, member)

    def hold(self, nccl_id: bytes, deadline: Deadline) -> bytes:
        """Hand the group's id to the worker; return the id that the worker then holds."""
        return bytes(self._call("hold", deadline, nccl_id))

    def connect(self, offers: Sequence[Any], deadline: Deadline) -> None:
        """Make the communicator, with the id that its first rank offered."""
        self.hold(offers[0], deadline)
        self._call("connect", deadline)

    def stage(self, load: Load, deadline: Deadline) -> None:
        """Fill the send buffer and poison the receive buffer."""
        self._call("stage", deadline, load)

    def transfer(self, deadline: Deadline) -> float:
        """Move the staged load; return the seconds that it took to arrive."""
        return float(self._call("transfer", deadline))

    def ping_pong(self, deadline: Deadline) -> Burst:
        """Time the staged exchange as round trips."""
        burst: Burst = self._call("ping_pong", deadline)
        return burst

    def pad(self, stop: Callable[[], bool], new_deadline: Callable[[], Deadline]) -> None:
        """Move further groups while both ends agree to."""
        while self._call("pad", new_deadline(), not stop()):
            pass

    def verify(self, deadline: Deadline) -> str | None:
        """Describe the wrong bytes received, if there are any."""
        damage: str | None = self._call("verify", deadline)
        return damage

    def stage_work(self, work: Work, deadline: Deadline) -> None:
        """Fill the inputs and poison the outputs."""
        self._call("stage_work", deadline, work)

    def run_work(self, deadline: Deadline) -> Outcome:
        """Time the staged work, and check it if it asks."""
        outcome: Outcome = self._call("run_work", deadline)
        return outcome

    def disconnect(self, broken: bool, deadline: Deadline) -> str | None:
        """Destroy the communicator, or if `broken` the whole worker; return NCCL's log."""
        profile = self._profile
        preamble = self._preambles.get(profile, "")
        if broken:
            return preamble + self._retire(profile)
        self._call("disconnect", deadline)
        log = self._workers[profile].take_output()
        self._preambles[profile] = preamble + lasting_lines(log, preamble)
        return preamble + log

    def close(self) -> None:
        """End the workers, without waiting for the driver to clear up after them."""
        for worker in filter(None, (self._spare, *self._workers.values())):
            worker.kill(wait=False)
        self._spare, self._workers = None, {}

    def _call(self, method: str, deadline: Deadline, *args: Any) -> Any:
        return self._workers[self._profile].call(method, deadline, *args)

    def _retire(self, profile: str) -> str:
        self._preambles.pop(profile, None)
        worker = self._workers.pop(profile, None)
        return worker.kill() if worker else ""


def start_spare_worker() -> Worker | None:
    """On a host with GPUs, have a worker load CuPy and NCCL while MPI starts and rank 0 plans."""
    return Worker(_ENGINE, {**os.environ, **_LOGGING}) if Path("/dev/nvidiactl").exists() else None


def ib_timeout_within(timeout_s: float, site: Mapping[str, str]) -> dict[str, str]:
    """Return the setting, if one is needed, that makes a NIC give up well before our deadline does.

    A NIC waits 4.096 µs × 2^NCCL_IB_TIMEOUT for each try, and then reports error 12.
    """

    def number(name: str, default: int) -> int:
        return int(site[name]) if site.get(name, "").isdecimal() else default

    tries = 1 + number("NCCL_IB_RETRY_CNT", _NCCL_IB_RETRY_CNT)
    fitting = max(_LEAST_IB_TIMEOUT, int(math.log2(_SHARE_OF_DEADLINE * timeout_s / tries / _IB_TICK_S)))
    # 0 means for ever.
    return (
        {}
        if 0 < number("NCCL_IB_TIMEOUT", _NCCL_IB_TIMEOUT) <= fitting
        else {"NCCL_IB_TIMEOUT": str(fitting)}
    )


class NcclQueries:
    """A rank's queries. With `early`, the first child starts now, to load while the job does."""

    def __init__(self, early: bool = False) -> None:
        self._idle = [NcclQuery(os.environ)] if early else []
        self._asked: list[NcclQuery] = []

    def ask(self, gpu_uuids: Sequence[str]) -> None:
        """Start a query about each GPU."""
        for uuid in gpu_uuids:
            self._asked.append(self._idle.pop() if self._idle else NcclQuery(os.environ))
            self._asked[-1].ask(uuid)

    def answers(self, deadline: Deadline) -> tuple[NcclView, ...]:
        """Wait for all the answers."""
        asked, self._asked = self._asked, []
        return tuple(query.answer(deadline) for query in asked)

    def close(self) -> None:
        """End the children that are left."""
        for query in (*self._idle, *self._asked):
            query.close()
        self._idle, self._asked = [], []


class NcclQuery:
    """A child that loads NCCL at once, and makes a communicator of one rank when it is told the GPU."""

    _gpu_uuid: str

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._site = site_variables(environ)
        # Files without names leave nothing behind, however the job ends.
        self._log, self._dump = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            _QUERY_PROGRAM,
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


def _path(descriptor: int) -> Path:
    return Path(f"/proc/self/fd/{descriptor}")


def _read(path: Path) -> str:
    return path.read_text(errors="replace")
