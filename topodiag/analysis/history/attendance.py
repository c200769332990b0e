"""Who was launched and who was measured: what a pass does and does not cover."""

from collections.abc import Iterable

import numpy as np

from topodiag.analysis.history.wording import name_endpoints, when
from topodiag.arrays import Bools
from topodiag.journal.records import Launch
from topodiag.messages import counted
from topodiag.topology.fabric import Fabric

CHECKS_ONLY = ("preflight", "audit")
"""The commands that send no traffic."""


class Attendance:
    """The launches of a run, and the endpoints that each began with."""

    def __init__(self, fabric: Fabric, first: Launch, running: bool = False) -> None:
        self._fabric, self._running = fabric, running
        self.launch = first
        self.launched = self._mask(first)
        self.ended = False
        self._launches = 1
        self._out_of_service = np.zeros(fabric.n_endpoints, bool)
        self._left_at = np.full(fabric.n_endpoints, np.nan)
        self._joined_at = np.full(fabric.n_endpoints, np.nan)

    def resume(self, launch: Launch) -> None:
        """Take in a later launch."""
        now = self._mask(launch)
        self._left_at[self.launched & ~now] = launch.time
        self._joined_at[now & ~self.launched] = launch.time
        self.launch, self.launched, self.ended = launch, now, False
        self._launches += 1
        self._out_of_service[:] = False

    def excuse(self, part: Iterable[int]) -> None:
        """Take in the endpoints of a faulty part. If the job began without them, that is why."""
        endpoints = list(part)
        if not self.launched[endpoints].any():
            self._out_of_service[endpoints] = True

    @property
    def dropped(self) -> Bools:
        """Return the endpoints that an earlier launch had and the latest has not."""
        return np.asarray(np.isfinite(self._left_at) & ~self.launched)

    def incomplete(self, measured: Bools, crossed_a_cable: bool, explained: bool) -> list[str]:
        """Return the reasons why the run cannot pass. `explained`: the job has given some of its own."""
        reasons = []
        if not self.ended and self._running:
            reasons.append("the run is still going; `topodiag status` says how far it has come")
        elif not self.ended:
            remedy = "continue it with --resume" if self.launch.command == "burnin" else "run it again"
            reasons.append(f"the run was cut off before its end; {remedy}")
        elif self.launch.command not in CHECKS_ONLY and (crossed_a_cable or not explained):
            reasons += self._unmeasured(measured, crossed_a_cable)
        absent = ~self.launched & ~self._out_of_service
        if self.launch.require_all and absent.any():
            reasons.append(f"--require-all: not launched: {self._describe(absent)}; add them to the job")
        return reasons

    def notes(self, measured: Bools, crossed_a_cable: bool) -> list[str]:
        """Return remarks on a job that covers part of the topology, or whose nodes changed."""
        notes = []
        if measured.any() and not crossed_a_cable and len(self._fabric.topology.nodes) == 1:
            notes.append("no network link was measured: every rank ran on one host")
        never = ~self.launched & ~self.dropped & ~self._out_of_service
        if never.any() and not self.launch.require_all and self.launch.command != "audit":
            notes.append(f"the job covers part of the topology; untested: {self._describe(never)}")
        if self._launches > 1:
            notes.append(f"the run was resumed {counted(self._launches - 1, 'time')}")
        for times, who, text in (
            (self._left_at, self.dropped, "dropped from the job, and untested since"),
            (self._joined_at, self.launched, "added to the job, and tested without a break only since"),
        ):
            for time in np.unique(times[who & np.isfinite(times)]):
                notes.append(f"{self._describe(who & (times == time))}: {text} {when(time)}")
        return notes

    def _unmeasured(self, measured: Bools, crossed_a_cable: bool) -> list[str]:
        hint = "give the launcher its hosts (mpirun -hostfile FILE, or srun -N)"
        if self.launch.command == "analyze":
            hint = "add measurements between nodes"
            if not measured.any():
                return ["the input holds no measurement; give logs or a CSV that do"]
        if self._out_of_service.any() and not crossed_a_cable:
            return ["no cable was measured: too few endpoints have a working NIC"]
        if self.launched.sum() < 2 and not measured.any():
            return [f"one rank alone has no partner to measure with; start several (mpirun -n) and {hint}"]
        nodes = self._fabric.node_of
        if not crossed_a_cable and len(np.unique(nodes)) > 1:
            if len(np.unique(nodes[self.launched])) > 1 and self.launch.command != "analyze":
                hint = "choose a pairing or groups that join different nodes"
            return [f"no cable was measured, though the topology has several nodes; {hint}"]
        missed = self.launched & ~measured
        if missed.any():
            in_groups = self.launch.command == "collectives"
            hint = "add --groups that include them" if in_groups else "add a partner that each can reach"
            return [f"launched but not measured: {self._describe(missed)}; {hint}"]
        return []

    def _describe(self, chosen: Bools) -> str:
        names = name_endpoints(self._fabric.topology, np.flatnonzero(chosen))
        return f"{counted(int(chosen.sum()), 'endpoint')} ({names})"

    def _mask(self, launch: Launch) -> Bools:
        mask = np.zeros(self._fabric.n_endpoints, bool)
        mask[list(launch.endpoints)] = True
        return mask
