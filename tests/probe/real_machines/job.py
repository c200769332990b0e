"""A job on modelled machines. Placement, checks, workers' settings, plans and analysis are the real ones.

Only the bytes are made up: the model of NCCL reads each worker's environment and picks the NICs.
"""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from tests.probe.machines import launch
from tests.probe.real_machines import nccl_model
from topodiag.analysis.analyze import analyze
from topodiag.journal.records import End, Key, Launch, Notices, PairRound, Run, Status, StepEnd
from topodiag.probe.nccl_environment import question_environment, site_variables, worker_profile
from topodiag.probe.place import list_choices, place
from topodiag.probe.preflight import check_launch
from topodiag.runner.dispatch import assign_queries
from topodiag.runner.startup import list_turns
from topodiag.runner.steps import run_plan
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.schedule.pairings import bisection_rounds
from topodiag.schedule.rounds import EXCHANGE, PINNED
from topodiag.topology.fabric import Fabric

PLANS = {"bisection": bisection_rounds, "diagnose": diagnosis_rounds}
NVLINK = (300.0, "P2P", ["nvlink0"])
SHARE_OF_LINE = 0.92
HOST_MEMORY_GBYTES_PER_S = 16.0
SOCKET_GBYTES_PER_S = 2.0


class Job:
    """A rank for each GPU. Without `ask`, NCCL gives no view and sysfs decides."""

    def __init__(self, machines, topology=None, ask=True):
        self.machines = {machine.host: machine for machine in machines}
        per_host = len(machines[0].gpus)
        inventories = launch(machines, per_host)
        for machine, inventory in zip(machines, inventories[::per_host], strict=True):
            machine.sysfs_nics = inventory.nics
        for rank, uuids in assign_queries(inventories).items() if ask else ():
            machine = self.machines[inventories[rank].host]
            environ = question_environment("dump.xml", self._site(machine))
            views = tuple(nccl_model.view_of(machine, uuid, environ) for uuid in uuids)
            inventories[rank] = inventories[rank]._replace(views=views)
        self.placement = place(inventories, topology, "auto", False)
        self.notices = (*self.placement.notices, *check_launch(self.placement))
        self.faults = [(n.level, n.kind, n.target) for n in self.notices if n.level != "note"]
        self.kinds = {(n.level, n.kind) for n in self.notices}
        self.text = " ".join(f"{n.message} {n.action}" for n in self.notices)
        self.choices = list_choices(self.placement)
        self.carried = set()
        """The `host/NIC` of each port that has carried bytes."""
        self._routes = {}

    def _site(self, machine):
        return machine.site | {"TOPODIAG_SYSFS_ROOT": str(machine.root)}

    def nics_by_gpu(self, host="gpu1"):
        """Return the NICs of each GPU of a host, in the order of the GPUs."""
        nics = defaultdict(list)
        for binding in self.placement.bindings:
            nics[binding.gpu_uuid] += binding.nics if binding.host == host else ()
        return [",".join(nics[gpu.uuid]) for gpu in self.machines[host].gpus]

    def environment(self, binding):
        """Return the settings that NCCL would see in a worker."""
        machine = self.machines[binding.host]
        return site_variables(worker_profile(binding, PINNED, self._site(machine)).environment, machine.root)

    def run(self, command, slow=None, plane_of=lambda nic: 0):
        """Return the result. `slow` has the share of its rate that a `host/NIC` carries."""
        topology, turns = self.placement.topology, list_turns(self.placement.bindings)
        endpoints = tuple(sorted({endpoint for turn in turns for endpoint in turn}))
        fabric, start = Fabric(topology), Launch(0, command, "nccl", endpoints)
        records = [start, Notices(0, self.notices)]
        for number, turn in enumerate(turns):
            measure = partial(self._measure, turn, slow or {}, plane_of)
            own = replace(start, endpoints=tuple(sorted(turn)))
            records += run_plan(PLANS[command](fabric, own.endpoints), fabric, own, measure, Key(turn=number))
        return analyze(Run(topology, lambda: [*records, StepEnd(0, 0, 0), End(0)]))

    def _route(self, binding, slow):
        """Return the GB/s that a worker can move, its path's label and the ports that it takes."""
        if binding not in self._routes:
            machine = self.machines[binding.host]
            gpu = machine.gpu_folder([gpu.uuid for gpu in machine.gpus].index(binding.gpu_uuid))
            network, nets = nccl_model.nets_taken(machine, gpu, self.environment(binding))
            direct = nccl_model.path_between(machine, gpu, nets[0], network) in ("PIX", "P2C")
            self._routes[binding] = network, nets, direct
        network, nets, direct = self._routes[binding]
        ports = [port for net in nets for port in net.ports]
        self.carried.update(f"{binding.host}/{port}" for port in ports)
        bonded = 2 if "bond" in ports[0] else 1
        line = sum(net.megabits for net in nets) / 8000 * bonded
        line *= min(slow.get(f"{binding.host}/{port}", 1) for port in ports)
        most = SOCKET_GBYTES_PER_S if network == "Socket" else line if direct else HOST_MEMORY_GBYTES_PER_S
        return min(SHARE_OF_LINE * line, most), f"NET/{network}{'/GDRDMA' * direct}", ports

    def _measure(self, turn, slow, plane_of, round_, key):
        rows, paths = [], defaultdict(list)
        for a, b in round_.groups:
            local = turn[a].host == turn[b].host
            routes = [NVLINK if local else self._route(turn[end], slow) for end in (a, b)]
            (rate_a, path_a, ports_a), (rate_b, path_b, ports_b) = routes
            joined = plane_of(ports_a[0]) == plane_of(ports_b[0])
            for ends in ((a, b), (b, a)) if round_.op == EXCHANGE else ((a, b),):
                paths[" / ".join(dict.fromkeys((path_a, path_b)))].append(len(rows))
                rows.append(
                    (*ends, min(rate_a, rate_b) * joined, Status.OK if joined else Status.NO_CONNECTION)
                )
        columns = (np.array(column) for column in zip(*rows, strict=True))
        by_path = {path: np.array(numbers) for path, numbers in paths.items()}
        return PairRound(key, 0, round_.op, round_.role, *columns, round_.profile, paths=by_path)
