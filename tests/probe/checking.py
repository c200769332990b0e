"""Run the host checks of a launch on hosts made of files."""

from types import SimpleNamespace

from tests.probe.machines import (
    DGX_RAILS,
    topology_of,
)
from topodiag.probe.place import place
from topodiag.probe.preflight import check_launch, describe_checks

HOSTS = ("gpu1", "gpu2", "gpu3")
POD = topology_of(HOSTS)
ONE_RAIL = topology_of(HOSTS, DGX_RAILS[:1])


def check(inventories, topology=POD, transport="auto", share_gpu=False):
    placement = place(inventories, topology, transport, share_gpu)
    notices = [*placement.notices, *check_launch(placement)]
    return SimpleNamespace(
        faults=[(n.level, n.kind, n.target) for n in notices if n.level != "note"],
        text=" ".join(f"{n.message} {n.action}" for n in notices),
        notices=notices,
        rows={name: state for name, state, _ in describe_checks(placement)},
    )


def not_ok(found):
    return {name: state for name, state in found.rows.items() if state != "ok"}
