"""Start a job: place the ranks, run the preflight checks, and start the transport.

Start-up also learns what only a running job can: Slurm's names for the hosts, which rails reach each other
where no file says, and whether sockets can fill the links.
"""

import logging
import os
import platform
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from topodiag import log
from topodiag.analysis.repair import FOUND_IN, RETEST_OF
from topodiag.analysis.thresholds import MTU_SETTING
from topodiag.capabilities import AUTO, capabilities
from topodiag.control.launcher import slurm_job_id, slurm_mpi_plugin, under_srun, under_torchrun
from topodiag.errors import InputError, UnfitHosts
from topodiag.hostrange import abridge, match_hosts
from topodiag.journal.records import Launch, Notice, Status
from topodiag.probe.binding import Binding
from topodiag.probe.hosts import TORCHRUN_CPU_TRANSPORT, Host
from topodiag.probe.inventory import Inventory
from topodiag.probe.place import Placement, describe_placement, place
from topodiag.probe.preflight import check_launch
from topodiag.runner.communicators import Communicators, Group, Workers
from topodiag.runner.dispatch import Coordinator, Stall
from topodiag.runner.messages import Failure
from topodiag.runner.sizing import DEFAULT_TIMEOUT_S
from topodiag.schedule.rounds import EXCHANGE, LOCAL, PINNED
from topodiag.topology.model import Switch, Topology
from topodiag.transport.protocol import Member, Readiness
from topodiag.transport.rdma import Offer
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
    "--transport rdma or nccl tests the line rate, on NICs with RDMA",
)

Turn: TypeAlias = Mapping[int, Binding]
"""By endpoint, the binding that drives it."""

LEFT_OUT = "TOPODIAG_LEFT_OUT"
"""A supervisor gives in it the nodes that it has left out, each as `name=Slurm's name`."""
_SLURM_VARIABLES = {
    "id": "SLURM_JOB_ID",
    "user": "SLURM_JOB_USER",
    "account": "SLURM_JOB_ACCOUNT",
    "partition": "SLURM_JOB_PARTITION",
    "gpus_per_node": "SLURM_GPUS_ON_NODE",
    "retest_of": RETEST_OF,
    "found_in": FOUND_IN,
}

_PROBED_NODES = 8
"""Enough that a few dead NICs cannot make joined rails look unjoined."""


@dataclass(frozen=True)
class LaunchOptions:
    """The choices that hold for a whole job."""

    command: str
    transport: str = AUTO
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
    if options.transport == AUTO or capabilities(options.transport).uses_nccl:
        with log.timed(_log, "waiting for NCCL's view"):
            inventories = coordinator.with_nccl_views()
    slurm_names = _ask_slurm_names(coordinator)
    inventories = coordinator.while_busy(lambda: _named_as_in(topology, inventories, slurm_names))
    with log.timed(_log, "placement"):
        placement = coordinator.while_busy(lambda: _place(inventories, topology, options))
    coordinator.while_busy(lambda: _log_placement(placement, options))
    notices = (*placement.notices, *coordinator.while_busy(lambda: check_launch(placement)))
    interface = coordinator.control.interface
    if capabilities(placement.transport).uses_mpi and interface and len(placement.hosts) > 1:
        message = f"MPI was held to {interface}, so the mpi transport measured that and not the rails"
        notices += (Notice("incomplete", "mpi-interface", "", message, "give --transport mpi, rdma or tcp"),)
    if slurm_job_id():
        settings = {**settings, "slurm": _describe_slurm_job(placement.hosts, slurm_names)}
    launch = _launch_record(coordinator, placement, options, settings)
    workers = Workers(coordinator, placement.transport, options.timeout_s or DEFAULT_TIMEOUT_S)
    placed = Started(options, workers, placement, placement.topology, launch, notices)
    try:
        return _get_ready(placed)
    except Stall as stall:
        return replace(placed, stall=stall)


def _place(inventories: Sequence[Inventory], topology: Topology | None, options: LaunchOptions) -> Placement:
    collectives = options.command == "collectives"
    placement = place(inventories, topology, options.transport, options.share_gpu, collectives)
    if not capabilities(placement.transport).uses_mpi or not under_torchrun():
        return placement
    if options.transport != AUTO:
        problem = f"the `{options.transport}` transport cannot run under torchrun"
        raise InputError(problem, "give --transport tcp, rdma or nccl")
    return place(inventories, topology, TORCHRUN_CPU_TRANSPORT, options.share_gpu)


def _log_placement(placement: Placement, options: LaunchOptions) -> None:
    gpus = "every host has a GPU" if capabilities(placement.transport).uses_nccl else "no host has a GPU"
    _log.info("transport %s: %s", placement.transport, gpus if options.transport == AUTO else "as asked")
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
        rails_chosen=capabilities(placement.transport).chooses_rail and options.profile == PINNED,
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
    verbs = placed.placement.capabilities.uses_verbs
    # Under `rdma` a rank has just one binding, whatever its plane.
    bindings = placed.placement.bindings if verbs or not planes else planes[0]
    coordinator.keep({binding.rank for binding in placed.placement.bindings})
    workers.bind(bindings)
    several_hosts = len({binding.host for binding in bindings}) > 1
    _start_workers(workers, bindings, options.profile if several_hosts else options.local_profile)
    if verbs:
        placed = _try_ports(placed)
        launch, notices = placed.launch, list(placed.notices)
        planes = split_by_plane(placed.placement.bindings)
    readiness = next(iter(workers.ready.values()), Readiness(0))
    for name, value in (*readiness.versions, *readiness.settings):
        _log.info("the first worker has %s=%s", name, value)
    _log.info("phases of start-up: %s", coordinator.take_phase_times())
    if readiness.overridden:
        message = f"Overridden, to hold each pair to its own path: {', '.join(readiness.overridden)}"
        notices.append(Notice("note", "nccl-env", "", message, "--nccl-env site keeps them"))
    notices += _odd_versions(workers, bindings)
    if launch.rails_chosen and options.probe_rails:
        topology, found = _find_joined_rails(workers, topology, planes, timeout_s)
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


def _try_ports(placed: Started) -> Started:
    """Leave out the endpoints that cannot make a queue pair, and record the others' smallest MTU."""
    workers, placement, launch = placed.workers, placed.placement, placed.launch
    alone = {b.rank: (Member(EXCHANGE, (b.rank,), 0, PINNED, workers.serial),) for b in placement.bindings}
    offers = workers.coordinator.call("offer", alone, workers.coordinator.startup_s)
    orders = {rank: (isinstance(offer, Failure), False, False) for rank, offer in offers.items()}
    teardowns = workers.coordinator.call("disconnect", orders, workers.timeout_s)
    reasons = [reason for rank in sorted(teardowns) if (reason := teardowns[rank].reason)]
    unfit = {reason.target for reason in reasons}
    kept = [i for i, binding in enumerate(placement.bindings) if binding.label not in unfit]
    placement = replace(
        placement,
        bindings=tuple(placement.bindings[i] for i in kept),
        active_ranks=tuple(placement.active_ranks[i] for i in kept),
    )
    ranks = {binding.endpoint: binding.rank for binding in placement.bindings if binding.turn == 0}
    launch = replace(launch, endpoints=tuple(ranks), ranks=tuple(ranks.values()))
    made = (Offer.unpack(offer) for offer in offers.values() if not isinstance(offer, Failure))
    if mtus := {address.mtu_bytes for offer in made for address in offer.addresses}:
        launch = replace(launch, settings={**launch.settings, MTU_SETTING: min(mtus)})
    return replace(placed, placement=placement, launch=launch, notices=(*placed.notices, *reasons))


def _start_workers(workers: Workers, bindings: Sequence[Binding], profile: str) -> None:
    failures = workers.start({binding.rank: profile for binding in bindings})
    if failures:
        hosts = dict.fromkeys(binding.host for binding in bindings if binding.rank in failures)
        reason = failures[min(failures)].reason
        remedy = "fix that, leave those hosts out, or measure without GPUs by --transport rdma, tcp or mpi"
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
    fastest = max((binding.gbytes_per_s or 0.0 for binding in bindings), default=0.0)
    without_rdma = all(binding.nic_kind == "ethernet" for binding in bindings)
    over_sockets = without_rdma or capabilities(placement.transport).uses_sockets
    if not over_sockets or fastest <= _ANY_HOST_FILLS_GBYTES_PER_S:
        return True
    if fastest >= _NO_SOCKET_FILLS_GBYTES_PER_S:
        return False
    carried = coordinator.call(
        "loopback", {binding.rank: () for binding in bindings}, timeout_s, together=True
    )
    return bool(statistics.median_low(carried.values()) >= _LOOPBACK_MARGIN * fastest)


def split_by_plane(bindings: Iterable[Binding]) -> list[list[Binding]]:
    """Return the bindings of each plane. Within one, no rank has two."""
    planes = defaultdict(list)
    for binding in bindings:
        planes[binding.plane].append(binding)
    return [planes[plane] for plane in sorted(planes)]


def list_turns(bindings: Iterable[Binding]) -> list[Turn]:
    """Return the turns of a step of pairs: one for each GPU that shares a NIC, in each plane.

    An endpoint with fewer GPUs than the others has them go again.
    """
    turns: list[Turn] = []
    for plane in split_by_plane(bindings):
        users = defaultdict(list)
        for binding in sorted(plane, key=lambda binding: binding.turn):
            users[binding.endpoint].append(binding)
        turns += [
            {endpoint: own[turn % len(own)] for endpoint, own in users.items()}
            for turn in range(max(map(len, users.values())))
        ]
    return turns or [{}]


def _ask_slurm_names(coordinator: Coordinator) -> dict[int, str]:
    """Return Slurm's name for each rank's host; nothing outside Slurm, or if a launcher copied one to all."""
    if not slurm_job_id():
        return {}
    names = coordinator.call("slurm_name", dict.fromkeys(range(coordinator.size), ()), coordinator.startup_s)
    pairs = {(inventory.host, names[inventory.rank]) for inventory in coordinator.inventories}
    one_to_one = len(pairs) == len(dict(pairs)) == len(set(names.values()))
    return names if one_to_one and all(names.values()) else {}


def _named_as_in(
    topology: Topology | None, inventories: list[Inventory], slurm_names: Mapping[int, str]
) -> list[Inventory]:
    """Call the hosts by Slurm's names if the topology does, as one made from topology.conf will."""
    if not topology or not slurm_names:
        return inventories
    known = [node.name for node in topology.nodes]
    by_host = match_hosts({inventory.host for inventory in inventories}, known)
    if len(match_hosts(set(slurm_names.values()), known)) <= len(by_host):
        return inventories
    return [inventory._replace(host=slurm_names[inventory.rank]) for inventory in inventories]


def _describe_slurm_job(hosts: Sequence[Host], slurm_names: Mapping[int, str]) -> dict[str, Any]:
    """Return the launch record's `slurm` setting. Its `nodes` are those that Slurm calls otherwise."""
    job: dict[str, Any] = {
        key: os.environ[name] for key, name in _SLURM_VARIABLES.items() if name in os.environ
    }
    names = {host.name: slurm_names.get(host.ranks[0].rank, host.name) for host in hosts}
    names |= dict(pair.partition("=")[::2] for pair in os.environ.get(LEFT_OUT, "").split())
    job["nodes"] = {ours: theirs for ours, theirs in names.items() if ours != theirs}
    return job | ({"mpi": slurm_mpi_plugin()} if under_srun() else {})


def _find_joined_rails(
    workers: Workers, topology: Topology, planes: Sequence[Sequence[Binding]], timeout_s: float
) -> tuple[Topology, list[Notice]]:
    """Split a topology's one assumed switch into one for each set of rails that can connect."""
    if [switch.assumed for switch in topology.switches] != [True]:
        return topology, []
    # The first plane goes last, so that its workers are still there for the first round.
    found = [_probe_plane(workers, topology, bindings, timeout_s) for bindings in reversed(planes)][::-1]
    if all(len(own) == 1 for own in found):
        return topology, []
    islands = [island for own in found for island in own]
    return _split_switch(topology, islands), [_describe_islands(islands)]


def _probe_plane(
    workers: Workers, topology: Topology, bindings: Sequence[Binding], timeout_s: float
) -> list[list[str]]:
    by_node: dict[str, dict[str, Binding]] = defaultdict(dict)
    for binding in bindings:
        endpoint = topology.endpoints[binding.endpoint]
        by_node[endpoint.node].setdefault(endpoint.rail, binding)
    rails = list(dict.fromkeys(rail for node in by_node.values() for rail in node))
    fullest = sorted(by_node.values(), key=len, reverse=True)
    if len(fullest) < 2 or len(fullest[0]) < len(rails):
        return [rails]
    nodes = [node for node in fullest if len(node) >= len(fullest[1])]
    nodes = nodes[:: max(1, len(nodes) // _PROBED_NODES)][:_PROBED_NODES]
    return _find_islands(workers, nodes, rails, timeout_s)


def _find_islands(
    workers: Workers, nodes: Sequence[dict[str, Binding]], rails: Sequence[str], timeout_s: float
) -> list[list[str]]:
    joined = {rail: rail for rail in rails}  # each rail's island, named after one of its rails
    for shift in range(1, len(rails) // 2 + 1):
        hops = [(rail, rails[(i + shift) % len(rails)]) for i, rail in enumerate(rails)]
        tried = {
            Group((near[a], far[b]), PINNED): (a, b)
            for near, far in zip(nodes[::2], nodes[1::2], strict=False)
            for a, b in hops
            if joined[a] != joined[b] and b in far and a in near
        }
        comms = Communicators(workers, EXCHANGE, list(tried), timeout_s)
        comms.connect()
        comms.close()
        for pair, (a, b) in tried.items():
            if pair.status == Status.OK or pair.left_out:  # a failure of software shows no gap
                joined = {rail: joined[a] if own == joined[b] else own for rail, own in joined.items()}
    islands = defaultdict(list)
    for rail in rails:
        islands[joined[rail]].append(rail)
    return list(islands.values())


def _split_switch(topology: Topology, islands: Sequence[Sequence[str]]) -> Topology:
    (whole,) = topology.switches
    number = {rail: i for i, island in enumerate(islands) for rail in island}
    name = {endpoint.label: f"{whole.name}{number.get(endpoint.rail, 0)}" for endpoint in topology.endpoints}
    return replace(
        topology,
        switches=tuple(Switch(f"{whole.name}{i}", assumed=True) for i in range(len(islands))),
        cables=tuple(
            replace(cable, b=name[cable.a]) if cable.b == whole.name else replace(cable, a=name[cable.b])
            for cable in topology.cables
        ),
    )


def _describe_islands(islands: Sequence[Sequence[str]]) -> Notice:
    sets = " | ".join(" ".join(island) for island in islands)
    message = f"The rails are not joined, so pairs stay within: {sets}"
    action = "if they should be joined, give a topology that says so"
    if len(set(map(len, islands))) > 1:  # no design joins all rails but some
        return Notice("incomplete", "rails", "", f"{message}, which is unevenly split", action)
    return Notice("note", "rails", "", message, action)
