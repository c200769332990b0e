"""Have ranks ask NCCL for its view of each GPU, and collect the answers."""

from collections import defaultdict
from collections.abc import Sequence

from topodiag.probe.inventory import Inventory
from topodiag.runner.coordinator.dispatch import Coordinator
from topodiag.runner.deadlines import nccl_answer_timeout_s


def begin_asking(coordinator: Coordinator) -> None:
    """Put the questions, once, unless no NIC will be chosen: on one host, or without GPUs."""
    inventories = coordinator.inventories
    hosts = {rank.host for rank in inventories}
    if not coordinator.askers and len(hosts) > 1 and hosts == {r.host for r in inventories if r.gpus.visible}:
        coordinator.askers = asked = choose_askers(inventories)
        orders = {rank: (uuids,) for rank, uuids in asked.items()}
        coordinator.call("ask_nccl", orders, coordinator.startup_s)


def with_nccl_views(coordinator: Coordinator) -> list[Inventory]:
    """Return the inventories, with NCCL's answers in those of the ranks that asked."""
    begin_asking(coordinator)
    orders = dict.fromkeys(coordinator.askers, ())
    views = coordinator.call("hear_nccl", orders, nccl_answer_timeout_s(coordinator.startup_s))
    return [rank._replace(views=views.get(rank.rank, ())) for rank in coordinator.inventories]


def choose_askers(inventories: Sequence[Inventory]) -> dict[int, list[str]]:
    """Return the UUIDs of the GPUs that each rank asks about.

    Each GPU is asked about once by the ranks of a host that see the same NICs under the same settings.
    """
    alike = defaultdict(list)
    for rank in inventories:
        nics = tuple(nic.name for nic in rank.nics if nic.accessible)
        alike[rank.host, nics, rank.nccl_settings.get("NCCL_IB_HCA")].append(rank)
    asked: dict[int, list[str]] = defaultdict(list)
    for ranks in alike.values():
        seen_by = defaultdict(list)
        for rank in ranks:
            for gpu in rank.gpus.visible:
                seen_by[gpu.uuid or ""].append(rank.rank)
        for uuid, numbers in seen_by.items():
            asked[min(numbers, key=lambda number: len(asked.get(number, ())))].append(uuid)
    return dict(asked)
