"""What every rank does: wait for rank 0's order, run that phase, and reply.

`RankLoop` is the main loop of the other ranks; rank 0 runs its own `Phases` from `dispatch`. No heavy library
loads here.
"""

import pkgutil
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from topodiag.capabilities import capabilities
from topodiag.control import exit_monitor
from topodiag.control.deadline import Deadline
from topodiag.control.launcher import Signals, local_rank, slurm_node_name
from topodiag.control.protocol import Control, abort_after_output
from topodiag.errors import Exit, InputError
from topodiag.probe import telemetry
from topodiag.probe.binding import Binding
from topodiag.probe.gpus import Gpu, count_device_files, is_shareable
from topodiag.probe.inventory import Inventory, host_only, take_inventory
from topodiag.probe.nccl_view import NcclView
from topodiag.probe.path_check import FELL_BACK
from topodiag.probe.sysfs import find_root
from topodiag.probe.telemetry import LoadedGpuLink
from topodiag.runner.legs import Legs
from topodiag.runner.messages import CALL_OFF, LEAVE, SIT_OUT, WAIT, Failure, Order, Reply, RoundTrips, Spoke
from topodiag.runner.path_evidence import PathEvidence, Teardown
from topodiag.runner.sizing import order_timeout_s
from topodiag.transport.nccl import NcclQueries, NcclTransport
from topodiag.transport.protocol import (
    Collectives,
    Load,
    Member,
    Outcome,
    Readiness,
    Steerable,
    TransferError,
    TransferTimeout,
    Transport,
    Work,
)
from topodiag.transport.rdma import RdmaTransport
from topodiag.transport.tcp import loopback_gbytes_per_s
from topodiag.transport.tracing import Target, Tracer
from topodiag.transport.worker import Worker, WorkerStopped

_REPORTER_HEAD_START_S = 5.0

_FAST_SHARE = 0.1


class RankLoop:
    """A rank that takes its orders from rank 0, and ends the job if they stop coming."""

    def __init__(
        self, control: Control, signals: Signals, timeout_s: float, spare: Worker | None, queries: NcclQueries
    ) -> None:
        self._control, self._signals, self._timeout_s = control, signals, timeout_s
        self._phases = Phases(control.rank, spare, self._is_called_off, queries)
        self._spoke = Spoke(control)
        self._orders: deque[Order] = deque()
        self._leader = "rank 0"
        self._reports_stall = control.rank == 1

    def serve(self) -> None:
        """Carry out orders until told to leave."""
        phase = "start-up"
        while (order := self._next_order(phase)).method != LEAVE:
            self._timeout_s = order.timeout_s
            if order.method == SIT_OUT:
                self._sit_out()
            elif order.method == WAIT:
                self._leader, self._reports_stall = order.args or (self._leader, self._reports_stall)
            elif order.method != CALL_OFF:
                phase = order.method
                self._spoke.reply(Reply(self._phases.execute(order), self._signals.received))
                Deadline(order.timeout_s).wait_for(self._control.flushed)
        self._phases.close()

    def _has_order(self) -> bool:
        if (order := self._spoke.poll()) is not None:
            self._orders.append(order)
        return bool(self._orders)

    def _is_called_off(self) -> bool:
        return self._has_order() and any(order.method == CALL_OFF for order in self._orders)

    def _next_order(self, phase: str) -> Order:
        # One rank speaks for all. The others act only if it has stopped too.
        head_start_s = 0 if self._reports_stall else _REPORTER_HEAD_START_S
        deadline = Deadline(order_timeout_s(self._timeout_s) + head_start_s)
        self._phases.keep_padding(lambda: self._has_order() or deadline.passed())
        deadline.wait_for(self._has_order)
        if not self._orders:
            exit_monitor.note_silence()
            if self._reports_stall:
                silence = f"{self._leader} has been silent for {deadline.seconds:.0f} s since phase `{phase}`"
                advice = "`topodiag analyze` reads the rounds that were finished"
                print(f"topodiag: incomplete: stall: {silence}; {advice}", file=sys.stderr, flush=True)
            abort_after_output(self._control, Exit.INCOMPLETE)
        return self._orders.popleft()

    def _sit_out(self) -> None:
        """Sleep to the end of the job; the active ranks keep watch on rank 0."""
        self._phases.close()
        while not self._has_order():
            time.sleep(0.1)


class Phases:
    """One rank's devices and transport. Each public method is a phase, and takes its deadline."""

    _binding: Binding
    _load: Load
    _gpu_link: LoadedGpuLink
    _tracer: Tracer

    def __init__(
        self,
        rank: int,
        spare: Worker | None = None,
        is_called_off: Callable[[], bool] | None = None,
        queries: NcclQueries | None = None,
    ) -> None:
        """`spare` is a worker that was started early. `is_called_off` ends a phase before its deadline."""
        self._rank, self._spare, self._is_called_off = rank, spare, is_called_off
        self._queries = queries or NcclQueries()
        self._gpus: dict[str | None, Gpu] = {}
        """By UUID, as the inventory found them."""
        self._legs = Legs()
        self._evidence: PathEvidence | None = None
        self._transport: Transport | None = None
        self._set_aside: tuple[Transport, Binding] | None = None
        """The job's own, while a companion runs."""
        self._pad_timeout_s: float | None = None
        self._late_error: TransferError | None = None
        self._errors: dict[int, tuple[Binding, dict[str, int]]] = {}
        """By plane: the binding, and its error counts at the last look."""

    @property
    def transport(self) -> Transport:
        """Return the transport of an active rank."""
        assert self._transport is not None
        return self._transport

    @property
    def evidence(self) -> PathEvidence:
        """Return what is known of the round that has begun."""
        assert self._evidence is not None
        return self._evidence

    def execute(self, order: Order) -> Any:
        """Carry out an order; return its result, or what went wrong."""
        if order.method.startswith("_"):
            raise ValueError(f"{order.method!r} is not a phase")
        time.sleep(order.start_in_s)
        try:
            late_error, self._late_error = self._late_error, None
            if late_error and order.method != "disconnect":
                raise late_error
            return getattr(self, order.method)(self._deadline(order.timeout_s), *order.args)
        except TransferError as error:
            return self._failure(error)
        except InputError as error:
            return error

    def _deadline(self, timeout_s: float) -> Deadline:
        return Deadline(timeout_s, is_called_off=self._is_called_off)

    def _failure(self, error: TransferError) -> Failure:
        stopped, timed_out = isinstance(error, WorkerStopped), isinstance(error, TransferTimeout)
        called_off = isinstance(error, TransferTimeout) and error.called_off
        if self._evidence and not called_off:
            self._evidence.error = error
        return Failure(str(error), stopped or timed_out, stopped, called_off)

    def keep_padding(self, stop: Callable[[], bool]) -> None:
        """After a padded transfer, keep the path busy until `stop`."""
        timeout_s, self._pad_timeout_s = self._pad_timeout_s, None
        if timeout_s is not None:
            try:
                self.transport.pad(stop, lambda: self._deadline(timeout_s))
            except TransferError as error:
                self._late_error = error

    def close(self) -> None:
        """Release the transport, and end any query of NCCL and any worker that was never needed."""
        self._queries.close()
        if self._spare:
            self._spare.kill(wait=False)
            self._spare = None
        if self._transport is not None:
            self._transport.close()

    def ping(self, deadline: Deadline) -> None:
        """Show that this rank is still running."""

    def inventory(self, deadline: Deadline, needed: bool = False) -> Inventory:
        """Describe this host. A rank that will likely sit out only names it, unless it is `needed`."""
        if is_beyond_the_gpus() and not needed:
            return host_only(self._rank)
        inventory = take_inventory(self._rank)
        self._gpus = {gpu.uuid: gpu for gpu in inventory.gpus.visible}
        if self._spare and len(self._gpus) == 1:  # placement can give it no other
            (uuid,) = self._gpus
            if uuid and is_shareable(uuid):  # NCCL's query opens it too
                self._spare.open_early(uuid)
        return inventory

    def slurm_name(self, deadline: Deadline) -> str | None:
        """Return Slurm's name for this host."""
        return slurm_node_name()

    def watch(self, deadline: Deadline, run_folder: str, host: str, first_of_host: bool) -> None:
        """See to it that this rank's death leaves a note in the run folder."""
        exit_monitor.watch(run_folder, host, first_of_host)

    def ask_nccl(self, deadline: Deadline, gpu_uuids: Sequence[str]) -> None:
        """Start asking NCCL for its view from these GPUs."""
        self._queries.ask(gpu_uuids)

    def hear_nccl(self, deadline: Deadline) -> tuple[NcclView, ...]:
        """Return NCCL's answers."""
        return self._queries.answers(deadline)

    def bind(self, deadline: Deadline, binding: Binding, transport: str) -> None:
        """Take the endpoint, GPU and NICs that rank 0 chose, in place of those of another plane."""
        self._queries.close()
        if isinstance(self._transport, NcclTransport):
            self._transport.rebind(binding)
        else:
            spare, self._spare = self._spare, None
            self._transport = make_transport(transport, binding, deadline.seconds, spare)
        self._binding = binding
        self._gpu_link = LoadedGpuLink(binding, self._gpus.get(binding.gpu_uuid))
        if binding.plane not in self._errors:
            self._errors[binding.plane] = binding, telemetry.read_errors(binding)

    def begin_companion(self, deadline: Deadline, binding: Binding, transport: str) -> None:
        """Set the job's transport aside, and take another for some rounds."""
        self._set_aside = self.transport, self._binding
        self._transport, self._binding = make_transport(transport, binding, deadline.seconds, None), binding

    def end_companion(self, deadline: Deadline) -> None:
        """Go back to the job's own transport."""
        assert self._set_aside
        companion, (self._transport, self._binding) = self.transport, self._set_aside
        companion.close()

    def source(self, deadline: Deadline, roce: bool) -> str | None:
        """Get ready to trace. Return the address that the flows leave from, if they can be steered."""
        if not (isinstance(self.transport, Steerable) and (source := self.transport.source())):
            return None
        self._tracer = Tracer(*source, roce)
        return source[0]

    def trace(self, deadline: Deadline, targets: Sequence[tuple[str, int, int, int]]) -> Any:
        """Trace the routes to some other ranks."""
        return self._tracer.trace([Target(*target) for target in targets], deadline)

    def loopback(self, deadline: Deadline) -> float:
        """Measure what this host's sockets can carry."""
        return loopback_gbytes_per_s()

    def prepare(self, deadline: Deadline, profile: str) -> Readiness:
        """Start the transport for a profile."""
        return self.transport.prepare(profile, deadline)

    def offer(self, deadline: Deadline, member: Member) -> Any:
        """Begin a round."""
        self._evidence = PathEvidence(self._binding, member)
        offer = self.transport.offer(member, deadline)
        if self._evidence.port_is_down():  # NCCL would wait for it, or else fall back to sockets
            raise TransferError("its port is down")
        return offer

    def hold(self, deadline: Deadline, nccl_id: bytes) -> bytes:
        """Take the group's NCCL id, and return the one that is then held."""
        assert isinstance(self.transport, NcclTransport)
        return self.transport.hold(nccl_id, deadline)

    def connect(self, deadline: Deadline, offers: Sequence[Any]) -> None:
        """Connect to the group."""
        self.transport.connect(offers, deadline)

    def greet(self, deadline: Deadline) -> None:
        """Prove queue pairs, once both ends have connected them."""
        assert isinstance(self.transport, RdmaTransport)
        self.transport.greet(deadline)

    def stage(self, deadline: Deadline, load: Load) -> None:
        """Get a load ready."""
        self._load = load
        self.transport.stage(load, deadline)

    def transfer(self, deadline: Deadline) -> float:
        """Move the staged load."""
        seconds = self.transport.transfer(deadline)
        self.evidence.moved_bytes += self._load.total_bytes
        self.evidence.last_size_bytes = self._load.size_bytes
        if self._load.padded:
            self._pad_timeout_s = deadline.seconds
        return seconds

    def trial(self, deadline: Deadline, load: Load) -> float:
        """Stage a load and move it, where it matters little that all pairs start together."""
        self.stage(deadline, load)
        seconds = self.transfer(deadline)
        self._gpu_link.read()  # not after a timed transfer, whose padding must follow at once
        return seconds

    def ping_pong(self, deadline: Deadline, load: Load, n_bursts: int) -> RoundTrips:
        """Stage an exchange, and time it as round trips."""
        self.stage(deadline, load)
        return _time_round_trips(self.transport, load, n_bursts, deadline)

    def verify(self, deadline: Deadline) -> str | None:
        """Describe the wrong bytes received. The order also ends the padding."""
        return self.transport.verify(deadline) if self._load.check else None

    def stage_work(self, deadline: Deadline, work: Work) -> None:
        """Get a collective ready."""
        assert isinstance(self.transport, Collectives)
        self.transport.stage_work(work, deadline)
        self.evidence.moved_bytes += work.size_bytes  # about the least that any algorithm moves

    def run_work(self, deadline: Deadline) -> Outcome:
        """Time and check the staged collective."""
        assert isinstance(self.transport, Collectives)
        outcome = self.transport.run_work(deadline)
        self._gpu_link.read()
        return outcome

    def disconnect(self, deadline: Deadline, failed: bool, retire: bool, send_log: bool) -> Teardown:
        """End a round, by force if the group `failed` or to `retire` the worker; say which path it took."""
        broken = failed or retire
        try:
            text = self.transport.disconnect(broken, deadline)
        except TransferError:
            broken, text = True, self.transport.disconnect(True, deadline)
        teardown = self.evidence.check(failed, text, send_log)
        if not broken and any(notice.kind == FELL_BACK for notice in teardown.notices):
            broken = True  # NCCL looks for NICs once in a process, so this one would keep to its sockets
            self.transport.disconnect(True, deadline)
        return replace(teardown, broken=broken, notices=teardown.notices + self._gpu_link.notices())

    def split(self, deadline: Deadline, order: str, seconds: float, *args: Any) -> Any:
        """Measure one leg of a slow path."""
        return self._legs.run(order, seconds, *args)

    def health(self, deadline: Deadline) -> dict[int, tuple[dict[str, int], float | None]]:
        """Return, by plane, the error counters that rose since the last look and the GPU's temperature."""
        health = {}
        for plane, (binding, before) in self._errors.items():
            counts = telemetry.read_errors(binding)
            self._errors[plane] = binding, counts
            health[plane] = telemetry.rises(before, counts), telemetry.read_gpu_celsius(binding)
        return health


def make_transport(name: str, binding: Binding, timeout_s: float, spare: Worker | None) -> Transport:
    """Import a transport and make it for a binding. Only NCCL has a use for a spare worker."""
    abilities = capabilities(name)
    make: Callable[..., Transport] = pkgutil.resolve_name(abilities.implementation)
    if abilities.uses_nccl:
        return make(binding, timeout_s, spare)
    if spare:
        spare.kill()
    return make(binding)


def _time_round_trips(transport: Transport, load: Load, n_bursts: int, deadline: Deadline) -> RoundTrips:
    """Run the staged load several times, so that one long stall does not pass for a host that is busy."""
    bursts = [transport.ping_pong(deadline) for _ in range(n_bursts)]
    fast_s, median_s = np.quantile([s for burst in bursts for s in burst.seconds], (_FAST_SHARE, 0.5))
    waits = [burst.cpu_wait_s / load.iters for burst in bursts if burst.cpu_wait_s is not None]
    return RoundTrips(float(median_s), float(fast_s), float(np.median(waits)) if waits else None)


def is_beyond_the_gpus() -> bool:
    """Tell whether this host has GPUs, and a rank for each of them ahead of this one.

    A bare mpirun starts a rank on every core. The surplus ones will likely sit out, so they start neither a
    worker nor NVML unless rank 0 turns out to need them.
    """
    return 0 < count_device_files(find_root()) <= local_rank()
