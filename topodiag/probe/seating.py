"""Give each of a host's ranks an endpoint and a GPU that it can see, or leave it out."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from topodiag.errors import InputError
from topodiag.probe.gpus import Gpu
from topodiag.probe.hosts import Host
from topodiag.probe.inventory import Inventory
from topodiag.probe.nearness import assign_gpus, nearer_port, rail_distance
from topodiag.probe.pci import normal_bus_id
from topodiag.probe.rails import Outlet


class Post(NamedTuple):
    """A place for one rank."""

    outlet: Outlet
    gpu: Gpu | None = None


def posts_for_ranks(host: Host, outlets: Sequence[Outlet], take_turns: bool) -> list[Post]:
    """Return a post for each rail and, if ranks beyond them are to take turns, enough more."""
    return [Post(outlet) for outlet in outlets] * (len(host.ranks) if take_turns else 1)


def posts_for_gpus(host: Host, outlets: Sequence[Outlet]) -> list[Post]:
    """Return a post for each GPU: every rail's first GPU, then every rail's second."""
    fixed = {i: _named_gpus(host, outlet) for i, outlet in enumerate(outlets) if outlet.endpoint.gpus}
    if not fixed and len(outlets) == len(host.gpus) and any(not o.nics and not o.absent for o in outlets):
        fixed = {i: [i] for i in range(len(outlets))}  # numbered endpoints without NICs are the GPUs
    assigned = assign_gpus(host.gpus, [outlet.nics for outlet in outlets], fixed)
    for i in set(range(len(outlets))) - fixed.keys():
        # A GPU whose own NIC the topology leaves out would only make another's look slow.
        rail, nics = outlets[i].nics, host.nics.values()
        assigned[i][1:] = [gpu for gpu in assigned[i][1:] if not nearer_port(host.gpus[gpu], rail, nics)]
    return [
        Post(outlet, host.gpus[gpus[turn]])
        for turn in range(max(map(len, assigned), default=0))
        for outlet, gpus in zip(outlets, assigned, strict=True)
        if turn < len(gpus)
    ]


def _named_gpus(host: Host, outlet: Outlet) -> list[int]:
    """Return the positions of the GPUs that the topology gives an endpoint."""
    positions = {gpu.pci.bus_id: i for i, gpu in enumerate(host.gpus)}
    positions |= {str(i): i for i in range(len(host.gpus))}
    names = [normal_bus_id(name) or name for name in outlet.endpoint.gpus]
    # Without sysfs, the GPUs that the job was not given leave no trace.
    if (unknown := set(names) - positions.keys()) and len(host.ranks) > host.usable_gpus:
        raise InputError(
            f"the topology gives {outlet.endpoint.label} GPU {min(unknown)}, which {host.name} lacks",
            f"correct its gpus, or check nvidia-smi there: it has {len(host.gpus)}",
        )
    return [positions[name] for name in names if name in positions]


def fill_posts(host: Host, posts: Sequence[Post], needs_nics: bool) -> list[tuple[Post, Inventory]]:
    """Fill the earliest posts that the ranks can. Where all see the same, the i-th rank takes the i-th."""
    ranks = host.ranks
    nics = [
        {nic.name for nic in rank.nics if nic.accessible >= host.nics[nic.name].accessible} for rank in ranks
    ]
    gpus = [{gpu.uuid for gpu in rank.gpus.visible} for rank in ranks]

    def suits(post: int, rank: int) -> bool:
        outlet, gpu = posts[post]
        if gpu and gpu.uuid not in gpus[rank]:
            return False
        return not needs_nics or all(nic.name in nics[rank] for nic in outlet.nics)

    post_of: dict[int, int] = {}
    for post in range(len(posts)):
        if len(post_of) < len(ranks):
            _make_room(post, range(len(ranks)), suits, post_of, set())
    return [(posts[post], ranks[rank]) for post, rank in sorted((p, r) for r, p in post_of.items())]


def _make_room(
    post: int, ranks: range, suits: Callable[[int, int], bool], post_of: dict[int, int], tried: set[int]
) -> bool:
    """Give a post a free rank, or else one whose own post another rank can take over."""
    free = next((rank for rank in ranks if rank not in post_of and suits(post, rank)), None)
    if free is not None:
        post_of[free] = post
        return True
    for rank in ranks:
        if rank not in tried and suits(post, rank):
            tried.add(rank)
            if _make_room(post_of[rank], ranks, suits, post_of, tried):
                post_of[rank] = post
                return True
    return False


def share_gpus(filled: Sequence[tuple[Post, Inventory]]) -> list[tuple[Post, Inventory]]:
    """Give each seated rank the least used of the GPUs that it sees, and of those the nearest."""
    load: Counter[str | None] = Counter()
    shared = []
    for (outlet, _), rank in filled:
        choices = [(load[g.uuid], rail_distance(g, outlet.nics), i) for i, g in enumerate(rank.gpus.visible)]
        if choices:
            gpu = rank.gpus.visible[min(choices)[2]]
            load[gpu.uuid] += 1
            shared.append((Post(outlet, gpu), rank))
    return shared
