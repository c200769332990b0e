"""Start a job: place the ranks, run the preflight checks, and start the transport."""

import logging
import platform
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from topodiag import log
from topodiag.control.launcher import (
    slurm_job_id,
    under_torchrun,
)
from topodiag.errors import InputError
from topodiag.hostrange import abridge
from topodiag.journal.notice import Notice
from topodiag.journal.records import Launch
from topodiag.probe.binding import Binding
from topodiag.probe.inventory import Inventory
from topodiag.probe.place import Placement, describe_placement, place
from topodiag.probe.preflight import check_launch
from topodiag.probe.unfit import UnfitHosts
from topodiag.runner.coordinator.askers import with_nccl_views
from topodiag.runner.coordinator.communicators import Workers
from topodiag.runner.coordinator.dispatch import Coordinator, Stall
from topodiag.runner.coordinator.joined_rails import find_joined_rails
from topodiag.runner.coordinator.slurm_job import ask_slurm_names, describe_job, named_as_in
from topodiag.runner.coordinator.turns import split_by_plane
from topodiag.runner.deadlines import DEFAULT_TIMEOUT_S
from topodiag.schedule.rounds import LOCAL, PINNED
from topodiag.topology.model import Topology
from topodiag.transport.protocol import Readiness
from topodiag.version import __version__

_log = logging.getLogger(__name__)
_ANY_HOST_FILLS_GBYTES_PER_S = 0.05
_NO_SOCKET_FILLS_GBYTES_PER_S = 3.0
_LOOPBACK_MARGIN = 3
"""A real NIC costs a host several times what its loopback does."""
_SLOW_SOCKETS = Notice(
    "note",
    "sockets",
    "",
    "The links are faster than these hosts' sockets can fill, so pairs are compared only with their peers",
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
    coordinator: Coordinator, topology: Topology | None, options: LaunchOptions, settings: Mapping[str, Any]
) -> Started:
    """Place the ranks, check the hosts and start the transport. `settings` go into the launch record."""
    inventories = coordinator.inventories
    _log.info("%d ranks over %s; %s", coordinator.size, coordinator.control.description, options)
    if options.transport in ("auto", "nccl"):
        with log.timed(_log, "waiting for NCCL's view"):
            inventories = with_nccl_views(coordinator)
    slurm_names = ask_slurm_names(coordinator)
    inventories = coordinator.while_busy(lambda: named_as_in(topology, inventories, slurm_names))
    with log.timed(_log, "placement"):
        placement = coordinator.while_busy(lambda: _place(inventories, topology, options))
    coordinator.while_busy(lambda: _log_placement(placement, options))
    notices = (*placement.notices, *coordinator.while_busy(lambda: check_launch(inventories, placement)))
    if placement.transport == "mpi" and (interface := coordinator.control.interface) and placement.hosts[1:]:
        message = f"MPI was held to {interface}, so the mpi transport measured that and not the rails"
        notices += (Notice("incomplete", "mpi-interface", "", message, "give --transport mpi or tcp"),)
    if slurm_job_id():
        settings = {**settings, "slurm": describe_job(placement.hosts, slurm_names)}
    launch = _launch_record(coordinator, placement, options, settings)
    workers = Workers(coordinator, placement.transport, options.timeout_s or DEFAULT_TIMEOUT_S)
    placed = Started(options, workers, inventories, placement, placement.topology, launch, notices)
    try:
        return _get_ready(placed)
    except Stall as stall:
        return replace(placed, stall=stall)


def _log_placement(placement: Placement, options: LaunchOptions) -> None:
    gpus = "every host has a GPU" if placement.transport == "nccl" else "no host has a GPU"
    _log.info("transport %s: %s", placement.transport, gpus if options.transport == "auto" else "as asked")
    for line in describe_placement(placement):
        _log.info("%s", line)


def _launch_record(
    coordinator: Coordinator, placement: Placement, options: LaunchOptions, settings: Mapping[str, Any]
) -> Launch:
    first = sorted(
        (binding for binding in placement.bindings if binding.turn == 0), key=lambda binding: binding.endpoint
    )
    ours = {
        "topodiag": __version__,
        "python": platform.python_version(),
        "control": coordinator.control.description,
    }
    return Launch(
        time.time(),
        options.command,
        placement.transport,
        endpoints=tuple(binding.endpoint for binding in first),
        rails_chosen=placement.transport != "mpi" and options.profile == PINNED,
        require_all=options.require_all,
        ranks=tuple(binding.rank for binding in first),
        settings=settings,
        versions={**ours, **coordinator.inventories[first[0].rank if first else 0].versions},
    )


def _get_ready(placed: Started) -> Started:
    """Start the transport, and add what only it can tell."""
    options, workers, launch, topology = placed.options, placed.workers, placed.launch, placed.topology
    coordinator, timeout_s, notices = workers.coordinator, workers.timeout_s, list(placed.notices)
    planes = split_by_plane(placed.placement.bindings)
    bindings = planes[0] if planes else []
    coordinator.keep({binding.rank for binding in placed.placement.bindings})
    workers.bind(bindings)
    several_hosts = len({binding.host for binding in bindings}) > 1
    _start_workers(workers, bindings, options.profile if several_hosts else options.local_profile)
    readiness = next(iter(workers.ready.values()), Readiness(0))
    for name, value in (*readiness.versions, *readiness.settings):
        _log.info("the first worker has %s=%s", name, value)
    _log.info("phases of start-up: %s", coordinator.take_phase_times())
    if readiness.overridden:
        message = f"Overridden, to hold each pair to its own path: {', '.join(readiness.overridden)}"
        notices.append(Notice("note", "nccl-env", "", message, "--nccl-env site keeps them"))
    notices += _odd_versions(workers, bindings)
    if launch.rails_chosen and options.probe_rails:
        topology, found = find_joined_rails(workers, topology, planes, timeout_s)
        notices += found
    held = not several_hosts or _fills_links(coordinator, placed.placement, timeout_s)
    _log.info("the transport can%s be expected to fill the links", "" if held else "not")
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


def _start_workers(workers: Workers, bindings: Sequence[Binding], profile: str) -> None:
    failures = workers.start({binding.rank: profile for binding in bindings})
    if failures:
        hosts = dict.fromkeys(binding.host for binding in bindings if binding.rank in failures)
        reason = failures[min(failures)].reason
        remedy = "fix that, leave those hosts out, or measure without GPUs by --transport tcp or mpi"
        raise UnfitHosts(f"a GPU is present but unusable on {abridge(hosts)}: {reason}", remedy).on(hosts)


def _odd_versions(workers: Workers, bindings: Sequence[Binding]) -> list[Notice]:
    """Name the hosts whose workers loaded another NCCL than the rest."""
    loaded = {rank: dict(ready.versions).get("nccl") for (rank, _), ready in workers.ready.items()}
    usual = statistics.mode(loaded.values() or [None])
    odd = {binding.host: loaded[binding.rank] for binding in bindings if loaded[binding.rank] != usual}
    if not odd:
        return []
    message = (
        f"{abridge(odd)} loaded NCCL {', '.join(sorted(set(map(str, odd.values()))))}, and the rest {usual}"
    )
    return [Notice("incomplete", "nccl-version", "", message, "install one version everywhere")]


def _fills_links(coordinator: Coordinator, placement: Placement, timeout_s: float) -> bool:
    """Tell whether the transport can be expected to reach the line rate."""
    bindings = placement.bindings
    fastest = max(binding.gbytes_per_s or 0.0 for binding in bindings)
    over_sockets = placement.transport == "tcp" or all(binding.nic_kind == "ethernet" for binding in bindings)
    if not over_sockets or fastest <= _ANY_HOST_FILLS_GBYTES_PER_S:
        return True
    if fastest >= _NO_SOCKET_FILLS_GBYTES_PER_S:
        return False
    carried = coordinator.call(
        "loopback", {binding.rank: () for binding in bindings}, timeout_s, together=True
    )
    return bool(statistics.median_low(carried.values()) >= _LOOPBACK_MARGIN * fastest)
