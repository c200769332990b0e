"""Slurm's names for a job's hosts, and what else it takes to print Slurm's commands afterwards."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from topodiag.analysis.slurm_commands import RETEST_OF
from topodiag.control.launcher import (
    slurm_job_id,
    slurm_mpi_plugin,
    under_srun,
)
from topodiag.hostrange import match_hosts
from topodiag.probe.hosts import Host
from topodiag.probe.inventory import Inventory
from topodiag.runner.coordinator.dispatch import Coordinator
from topodiag.topology.model import Topology

LEFT_OUT = "TOPODIAG_LEFT_OUT"
"""A supervisor gives in it the nodes that it has left out, each as `name=Slurm's name`."""
_VARIABLES = {
    "id": "SLURM_JOB_ID",
    "user": "SLURM_JOB_USER",
    "account": "SLURM_JOB_ACCOUNT",
    "partition": "SLURM_JOB_PARTITION",
    "gpus_per_node": "SLURM_GPUS_ON_NODE",
    "retest_of": RETEST_OF,
}


def ask_slurm_names(coordinator: Coordinator) -> dict[int, str]:
    """Return Slurm's name for each rank's host; nothing outside Slurm, or if a launcher copied one to all."""
    if not slurm_job_id():
        return {}
    names = coordinator.call("slurm_name", dict.fromkeys(range(coordinator.size), ()), coordinator.startup_s)
    pairs = {(inventory.host, names[inventory.rank]) for inventory in coordinator.inventories}
    one_to_one = len(pairs) == len(dict(pairs)) == len(set(names.values()))
    return names if one_to_one and all(names.values()) else {}


def named_as_in(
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


def describe_job(hosts: Sequence[Host], slurm_names: Mapping[int, str]) -> dict[str, Any]:
    """Return the launch record's `slurm` setting. Its `nodes` are those that Slurm calls otherwise."""
    job: dict[str, Any] = {key: os.environ[name] for key, name in _VARIABLES.items() if name in os.environ}
    names = {host.name: slurm_names.get(host.ranks[0].rank, host.name) for host in hosts}
    names |= dict(pair.partition("=")[::2] for pair in os.environ.get(LEFT_OUT, "").split())
    job["nodes"] = {ours: theirs for ours, theirs in names.items() if ours != theirs}
    return job | ({"mpi": slurm_mpi_plugin()} if under_srun() else {})
