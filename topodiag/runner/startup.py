"""From launched ranks to seated, checked and started ones."""

import platform
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from topodiag.control.launcher import under_torchrun
from topodiag.errors import InputError
from topodiag.hostrange import abridge
from topodiag.journal.notice import Notice
from topodiag.journal.records import Launch
from topodiag.probe.inventory import Inventory
from topodiag.probe.placement import Placement, place
from topodiag.probe.preflight import check_launch
from topodiag.probe.seat import Seat
from topodiag.runner.crew import Crew, Stall
from topodiag.runner.joins import probe_joins
from topodiag.runner.meeting import Workers
from topodiag.runner.settings import DEFAULT_TIMEOUT_S
from topodiag.schedule.rounds import LOCAL, PINNED
from topodiag.topology.model import Topology
from topodiag.transport.protocol import Readiness
from topodiag.version import __version__

_ANY_HOST_FILLS_GBYTES_PER_S = 0.05
_NO_SOCKET_FILLS_GBYTES_PER_S = 3.0
_LOOPBACK_MARGIN = 3
"""A real NIC costs a host several times what its loopback does."""
_SLOW_SOCKETS = Notice(
    "note",
    "sockets",
    "",
    "The links are faster than these hosts' sockets can fill, so pairs are compared only with their like",
    "NCCL over RDMA tests the line rate",
)


@dataclass(frozen=True)
class LaunchOptions:
    """The choices that hold for a whole job."""

    command: str
    transport: str = "auto"
    profile: str = PINNED
    """For pairs that cross the network: PINNED or SITE."""
    share_gpu: bool = False
    require_all: bool = False
    timeout_s: float | None = None
    probe_rails: bool = True
    """Whether to find out which rails are joined, if the topology does not say."""
    local_profile: str = LOCAL
    """The one to start with, in a job on a single host."""


@dataclass(frozen=True)
class Started:
    """A job that is ready to measure."""

    options: LaunchOptions
    workers: Workers
    inventories: Sequence[Inventory]
    placement: Placement
    topology: Topology
    launch: Launch
    notices: tuple[Notice, ...]
    stall: Stall | None = None
    """Ranks that stopped on the way. The job then only reports them."""


def start(
    crew: Crew, topology: Topology | None, options: LaunchOptions, settings: Mapping[str, Any]
) -> Started:
    """Seat the ranks, check the hosts and start the transport. `settings` go into the launch record."""
    inventories = crew.inventories
    placement = crew.while_busy(lambda: _place(inventories, topology, options))
    notices = (*placement.notices, *crew.while_busy(lambda: check_launch(inventories, placement)))
    launch = _launch_record(crew, placement, options, settings)
    placed = Started(options, Workers(crew), inventories, placement, placement.topology, launch, notices)
    try:
        return _get_ready(placed)
    except Stall as stall:
        return replace(placed, stall=stall)


def _launch_record(
    crew: Crew, placement: Placement, options: LaunchOptions, settings: Mapping[str, Any]
) -> Launch:
    first = sorted((seat for seat in placement.seats if seat.turn == 0), key=lambda seat: seat.endpoint)
    ours = {"topodiag": __version__, "python": platform.python_version(), "control": crew.control.description}
    return Launch(
        time.time(),
        options.command,
        placement.transport,
        endpoints=tuple(seat.endpoint for seat in first),
        rails_chosen=placement.transport != "mpi" and options.profile == PINNED,
        require_all=options.require_all,
        ranks=tuple(seat.rank for seat in first),
        settings=settings,
        versions={**ours, **crew.inventories[first[0].rank if first else 0].versions},
    )


def _get_ready(placed: Started) -> Started:
    """Start the transport, and add what only it can tell."""
    options, workers, launch, topology = placed.options, placed.workers, placed.launch, placed.topology
    crew, seats, notices = workers.crew, placed.placement.seats, list(placed.notices)
    timeout_s = options.timeout_s or DEFAULT_TIMEOUT_S
    crew.keep({seat.rank for seat in seats})
    crew.call("sit", {seat.rank: (seat, launch.transport) for seat in seats}, timeout_s)
    several_hosts = len({seat.host for seat in seats}) > 1
    _start_workers(workers, seats, options.profile if several_hosts else options.local_profile)
    readiness = next(iter(workers.ready.values()), Readiness(0))
    if readiness.overridden:
        message = f"Overridden, to hold each pair to its own path: {', '.join(readiness.overridden)}"
        notices.append(Notice("note", "nccl-env", "", message, "--nccl-env site keeps them"))
    notices += _odd_versions(workers, seats)
    if launch.rails_chosen and options.probe_rails:
        topology, found = probe_joins(workers, topology, seats, timeout_s)
        notices += found
    held = not several_hosts or _fills_links(crew, placed.placement, timeout_s)
    if not held:
        notices.append(_SLOW_SOCKETS)
    launch = replace(
        launch,
        held_to_line_rate=held,
        versions={**launch.versions, **dict(readiness.versions)},
        nccl_settings=dict(readiness.settings),
    )
    return replace(placed, topology=topology, launch=launch, notices=tuple(notices))


def _place(inventories: Sequence[Inventory], topology: Topology | None, options: LaunchOptions) -> Placement:
    placement = place(inventories, topology, options.transport, options.share_gpu)
    if placement.transport != "mpi" or not under_torchrun():
        return placement
    if options.transport == "mpi":
        raise InputError("the `mpi` transport cannot run under torchrun", "give --transport tcp or nccl")
    return place(inventories, topology, "tcp", options.share_gpu)


def _start_workers(workers: Workers, seats: Sequence[Seat], profile: str) -> None:
    failures = workers.start({seat.rank: profile for seat in seats})
    if failures:
        hosts = dict.fromkeys(seat.host for seat in seats if seat.rank in failures)
        reason = failures[min(failures)].reason
        remedy = "fix that, leave those hosts out, or measure without GPUs by --transport tcp or mpi"
        raise InputError(f"a GPU is present but unusable on {abridge(hosts)}: {reason}", remedy)


def _odd_versions(workers: Workers, seats: Sequence[Seat]) -> list[Notice]:
    """Name the hosts whose workers loaded another NCCL than the rest."""
    loaded = {rank: dict(ready.versions).get("nccl") for (rank, _), ready in workers.ready.items()}
    usual = statistics.mode(loaded.values() or [None])
    odd = {seat.host: loaded[seat.rank] for seat in seats if loaded[seat.rank] != usual}
    if not odd:
        return []
    message = (
        f"{abridge(odd)} loaded NCCL {', '.join(sorted(set(map(str, odd.values()))))}, and the rest {usual}"
    )
    return [Notice("incomplete", "nccl-version", "", message, "install one version everywhere")]


def _fills_links(crew: Crew, placement: Placement, timeout_s: float) -> bool:
    """Tell whether the transport can be expected to reach the line rate."""
    seats = placement.seats
    fastest = max(seat.gbytes_per_s or 0.0 for seat in seats)
    over_sockets = placement.transport == "tcp" or all(seat.nic_kind == "ethernet" for seat in seats)
    if not over_sockets or fastest <= _ANY_HOST_FILLS_GBYTES_PER_S:
        return True
    if fastest >= _NO_SOCKET_FILLS_GBYTES_PER_S:
        return False
    carried = crew.call("loopback", {seat.rank: () for seat in seats}, timeout_s, together=True)
    return bool(statistics.median_low(carried.values()) >= _LOOPBACK_MARGIN * fastest)
