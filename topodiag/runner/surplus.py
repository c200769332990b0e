"""Ranks beyond their host's GPUs, as a bare mpirun starts: one on every core.

They will likely sit out, so they start neither a worker nor NVML unless rank 0 turns out to need them.
"""

from collections import defaultdict
from collections.abc import Sequence

from topodiag.control.launcher import local_rank
from topodiag.probe.gpus import count_device_files
from topodiag.probe.inventory import Inventory
from topodiag.probe.sysfs import find_root


def is_beyond_the_gpus() -> bool:
    """Tell whether this host has GPUs, and a rank for each of them ahead of this one."""
    return 0 < count_device_files(find_root()) <= local_rank()


def with_shared_views(inventories: Sequence[Inventory]) -> list[Inventory]:
    """Give ranks that did not look their host's view, where those that did have a GPU each and see alike."""
    lookers = defaultdict(list)
    for inventory in inventories:
        if inventory.looked:
            lookers[inventory.host].append(inventory)
    views = {host: own[0] for host, own in lookers.items() if _suffice(own)}
    return [
        views[own.host]._replace(rank=own.rank) if not own.looked and own.host in views else own
        for own in inventories
    ]


def _suffice(lookers: Sequence[Inventory]) -> bool:
    """Tell whether these ranks can drive all that their host has."""
    return all(
        0 < len(rank.gpus.visible) <= len(lookers) and not rank.gpus.others and rank.nics == lookers[0].nics
        for rank in lookers
    )
