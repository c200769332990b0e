"""The four stages of an acceptance: which runs count for each, and what it still lacks."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from topodiag.analysis.analyzers.collectives import loads_the_network, off_the_rails
from topodiag.analysis.clearing import LaterRun, is_in_the_future
from topodiag.analysis.contract import is_over
from topodiag.analysis.requirement import Duration, Reach, Requirement, length_of
from topodiag.analysis.result import Result
from topodiag.analysis.wording import name_endpoints, utc_time
from topodiag.capabilities import capabilities
from topodiag.core.findings import Finding
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Contract, Topology
from topodiag.units import format_duration

StageName = Literal["audit", "diagnosis", "collectives", "burn-in"]
STAGES: tuple[StageName, ...] = get_args(StageName)
State = Literal["done", "partial", "insufficient", "simulated", "missing"]

DEFAULT_BURN_IN_S = 3600.0
MOST_DAYS_APART, MOST_DAYS_OLD = 30, 180
"""A run is recent if it ended no longer than this before the latest one began, and before today."""
_DAY_S = 86400
_SLOWED_BY_A_FAULT = 10
"""With its retests and timeouts, a cycle that meets a fault may take this many times as long."""
_COMMANDS: Mapping[StageName, str] = {
    "audit": "topodiag topology audit",
    "diagnosis": "topodiag diagnose",
    "collectives": "topodiag collectives",
    "burn-in": "topodiag burnin",
}
_REACH: Mapping[StageName, Reach] = {"audit": Reach.AUDIT, "collectives": Reach.COLLECTIVE}


@dataclass(frozen=True)
class Stage:
    """One of the four parts of an acceptance, and how much of the cluster has been through it."""

    name: StageName
    state: State
    runs: tuple[str, ...]
    required: bool
    shortfall: str = ""
    """What keeps it from being done, with the remedy."""


def stages_of(result: Result) -> tuple[StageName, ...]:
    """Return the stages that a run did. A burn-in also counts for those that its suite has as steps."""
    commands = result.commands
    # Another tool's measurements are a diagnosis if they could have named one slow endpoint.
    by_another_tool = "analyze" in commands and result.coverage.smallest_loss.get("endpoint") is not None
    did: Mapping[StageName, bool] = {
        "audit": "audit" in commands,
        "diagnosis": "diagnose" in commands or by_another_tool,
        "collectives": result.launch.command == "collectives" or bool(result.collectives),
        "burn-in": "burnin" in commands,
    }
    return tuple(stage for stage, done in did.items() if done)


def today() -> float:
    """Return the time at which the sign-off is made."""
    return time.time()


def recent_since(latest_start: float) -> tuple[float, str]:
    """Return the time from which runs are recent, and the same in words."""
    return max(
        (latest_start - MOST_DAYS_APART * _DAY_S, f"{MOST_DAYS_APART} days before the latest run"),
        (today() - MOST_DAYS_OLD * _DAY_S, f"{MOST_DAYS_OLD} days ago"),
    )


def not_recent(runs: Mapping[str, Result]) -> dict[str, str]:
    """Say of each run that is not recent why it is not. Another tool's measurements have no date to go by."""
    spans = {
        name: [run.launch.time, *(point.time + point.seconds for point in run.timeline)]
        for name, run in runs.items()
        if run.launch.time > 0
    }
    ends = {name: max(span) for name, span in spans.items()}
    ahead = {
        name: f"it is dated {utc_time(end)}, which is in the future; check the clocks, and measure again"
        for name, end in ends.items()
        if is_in_the_future(end)
    }
    limit, words = recent_since(max((min(spans[name]) for name in spans.keys() - ahead), default=0))
    old = {name: f"it ended {utc_time(end)}, over {words}" for name, end in ends.items() if end < limit}
    return old | ahead


def is_of_the_design(audit: Result, designs: Iterable[Topology]) -> bool:
    """Tell whether an audit read how the fabric should be, and not how it was built."""
    fabric, settings = audit.topology, audit.launch.settings
    has_ports = any(cable.a_port or cable.b_port for cable in fabric.cables)
    is_a_design = any(map(fabric.same_cables, designs))
    # The first release did not record it. A dump names the ports, and does not say how the switches route.
    if not settings.get("of_design", fabric.routing != "unknown" or (is_a_design and not has_ports)):
        return False
    return is_a_design or bool(audit.incomplete) or not (has_ports and settings.get("against"))


class Evidence:
    """A sign-off's runs, the earliest first, as evidence for the stages."""

    def __init__(
        self,
        cluster: Topology,
        runs: Mapping[str, Result],
        still_open: Mapping[str, Sequence[Finding]],
        unfit: Mapping[str, str],
    ) -> None:
        """`runs` have all their findings. `unfit` says why some of them count for nothing."""
        self._cluster, self._runs, self._open, self._unfit = cluster, runs, still_open, unfit

    def stage(self, name: StageName, required: bool, cleared: Mapping[str, Sequence[Finding]]) -> Stage:
        """Return how far a stage has come. `cleared` has each run's findings that have been repaired."""
        own = {run: result for run, result in self._runs.items() if name in stages_of(result)}
        remedy = f"add a run of `{_COMMANDS[name]}`"
        flaws = {run: list(self._flaws(name, run)) for run in own}
        if not own:
            return Stage(name, "missing", (), required, f"no run did the {name}; {remedy}")
        if all(result.launch.simulated for result in own.values()):
            return Stage(name, "simulated", tuple(own), required, f"the {name} was only simulated; {remedy}")
        counted = tuple(run for run in own if not flaws[run])
        left, repaired = self._left(name, own, counted, cleared) if counted else (set(), [])
        if counted and not left:
            return Stage(name, "done", counted, required)
        lacks = [
            f"{run} does not count as the {name}: {', and '.join(why)}" for run, why in flaws.items() if why
        ]
        if name == "burn-in":
            remedy += (
                f" that loads each endpoint for {format_duration(least_burn_in_s(self._cluster.contract))}"
            )
        if not counted:
            return Stage(name, "insufficient", tuple(own), required, "; ".join((*lacks, remedy)))
        which = name_endpoints(self._cluster, left)
        lack = f"the {name} did not cover {which}"
        if left == {end for need in repaired for end in need.endpoints}:
            lack = f"{which} failed the {name}, and had none like it since the repair"
        longest = max((need.duration.seconds for need in repaired if need.duration), default=0)
        if longest > least_burn_in_s(self._cluster.contract):
            remedy += f" and lasts {format_duration(longest)}"
        return Stage(
            name, "partial", counted, required, "; ".join((lack, *lacks, f"{remedy}; it must include them"))
        )

    def _flaws(self, stage: StageName, name: str) -> Iterator[str]:
        """Yield what keeps a whole run from counting for a stage."""
        run, contract = self._runs[name], self._cluster.contract
        if name in self._unfit:
            yield self._unfit[name]
        wanted = contract.transport
        applies = stage != "audit" and (stage != "collectives" or capabilities(wanted or "").collectives)
        if applies and not is_over(run, wanted):
            yield f"it used {run.launch.transport}, and the contract names {wanted}"
        if stage == "collectives":
            fabric = Fabric(run.topology)
            if capabilities(run.launch.transport).runnable and any(off_the_rails(fabric, run.collectives)):
                yield "they did not cross the rails"
            elif not any(loads_the_network(fabric, row) for row in run.collectives):
                yield "no group of several nodes moved large messages"
        if stage == "burn-in":
            if not (longest := run.load_seconds.max(initial=0)):
                yield f"in its {format_duration(length_of(run).seconds)}, it put no link under load"
            elif longest < least_burn_in_s(contract):
                yield f"it had only {format_duration(longest)} under load (see the contract's min_burn_in)"

    def _left(
        self,
        stage: StageName,
        own: Mapping[str, Result],
        counted: Collection[str],
        cleared: Mapping[str, Sequence[Finding]],
    ) -> tuple[set[int], list[Requirement]]:
        """Return the endpoints that have not been through a stage, and the needs of those that failed it."""
        cluster = self._cluster
        everywhere = tuple(range(len(cluster.endpoints)))
        # An incomplete run counts, since its own reasons keep the sign-off incomplete.
        first = Requirement(
            cluster, everywhere, _REACH.get(stage, Reach.TRAFFIC), by_host=True, may_be_incomplete=True
        )
        needs = [first]
        for name, run in own.items():
            if name in counted:
                later = LaterRun(run, cluster)
                # An open finding that a NIC is down accounts for that NIC, as it does in the run itself.
                failures = (
                    f for f in self._open.get(name, ()) if (f.kind, f.severity) == ("missing", "fail")
                )
                down = self._in_cluster(run, (end for finding in failures for end in finding.endpoints))
                brief = self._in_cluster(
                    run, _loaded_too_briefly(run, cluster.contract) if stage == "burn-in" else ()
                )
                needs = [
                    replace(
                        need, endpoints=tuple(set(need.endpoints) - (later.verifies(need) - brief) - down)
                    )
                    for need in needs
                ]
            if stage == "burn-in":  # a short retest shows that a repair works, but not that it lasts
                faults = (f for f in cleared.get(name, ()) if f.severity == "fail" and f.kind != "contract")
                needs += (self._again(first, run, finding) for finding in faults)
        return {end for need in needs for end in need.endpoints}, [n for n in needs[1:] if n.endpoints]

    def _again(self, need: Requirement, run: Result, finding: Finding) -> Requirement:
        """Ask for a burn-in like the one that a part failed. To clear the fault may take longer."""
        return replace(
            need,
            endpoints=tuple(self._in_cluster(run, finding.endpoints))
            if finding.endpoints
            else need.endpoints,
            transport=run.launch.transport,
            duration=Duration(0, run.timeline[0].seconds / _SLOWED_BY_A_FAULT) if run.timeline else None,
        )

    def _in_cluster(self, run: Result, endpoints: Iterable[int]) -> set[int]:
        index, labels = self._cluster.index, run.topology.labels
        return {index[labels[end]] for end in endpoints if labels[end] in index}


def least_burn_in_s(contract: Contract) -> float:
    """Return how long a burn-in must load each endpoint."""
    return DEFAULT_BURN_IN_S if contract.min_burn_in_s is None else contract.min_burn_in_s


def _loaded_too_briefly(run: Result, contract: Contract) -> list[int]:
    return list(
        np.flatnonzero((run.load_seconds < least_burn_in_s(contract)) | (run.load_seconds == 0)).tolist()
    )
