"""The little that a history needs of one run. It is plain data, so that it can be kept beside the run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from topodiag.analysis.contract import is_over
from topodiag.analysis.requirement import load_of
from topodiag.analysis.result import BandwidthTable, LinkStatus, PartSet, Result, Verdict
from topodiag.analysis.slurm_job import slurm_job_of
from topodiag.analysis.verified import all_parts, with_verified
from topodiag.arrays import Bools, Floats, Ints, quantiles
from topodiag.capabilities import capabilities, transports
from topodiag.core.findings import Finding, lies_in_trunks
from topodiag.topology.fabric import Crosses, Fabric, cable_names


class Seen(IntEnum):
    """What one run shows of one part."""

    NOTHING = 0
    VERIFIED = 1
    TESTED = 2
    """It carried traffic that neither verified it nor found fault with it."""
    MARKED = 3


@dataclass(frozen=True)
class Failure:
    """A finding that fails, with the ids of the parts that it lies in."""

    kind: str
    target: str
    summary: str
    ratio: float | None
    latency_us: float | None
    failed: list[str]
    suspects: list[str]

    @property
    def finding(self) -> Finding:
        """Return as much of the finding as a waiver looks at."""
        return Finding(
            self.kind, self.target, "fail", self.summary, ratio=self.ratio, latency_us=self.latency_us
        )


@dataclass(frozen=True)
class Summary:
    """One run. The columns from `seen` on have a row for each of `ids`, with 0 for a figure that it lacks."""

    cluster: str
    time: float
    """When it began; 0 for another tool's measurements."""
    command: str
    transport: str
    method: str
    """How it measured. Two runs' figures can be compared if this is the same."""
    verdict: Verdict
    simulated: bool
    damaged: bool
    """Some lines of its journal are lost."""
    peer_warn: float
    contract_transport: str | None
    counts_for: list[str]
    """The transports that show no more than its own."""
    slurm_names: dict[str, str]
    failures: list[Failure]
    ids: list[str]
    seen: list[int]
    gbytes_per_s: list[float]
    line_gbytes_per_s: list[float]
    inside_gbytes_per_s: list[float]
    """Of an endpoint's GPU, to the others of its node."""

    def undated(self) -> "Summary":
        """Return it as that of a run with no date, which verifies nothing."""
        return replace(self, time=0, seen=[Seen.TESTED if s == Seen.VERIFIED else s for s in self.seen])


class Parts:
    """A topology's parts in one row, by the ids that findings give them."""

    def __init__(self, fabric: Fabric) -> None:
        self.fabric, self._every = fabric, all_parts(fabric)
        n, every = fabric.n_endpoints, self._every
        self.ids = [
            *(f"endpoint:{name}" for name in fabric.names[:n]),
            *(f"switch:{fabric.names[n + i]}" for i in np.flatnonzero(every.switches).tolist()),
            *(f"uplinks:{fabric.names[n + i]}" for i in np.flatnonzero(every.uplinks).tolist()),
            *(f"cable:{name}" for name in cable_names(fabric, np.flatnonzero(every.cables))),
        ]
        """Parallel cables whose ports are unknown share one."""

    def among(self, parts: PartSet) -> Bools:
        """Tell whether each part is one of a set."""
        return np.concatenate([getattr(parts, name)[own] for name, own in vars(self._every).items()])

    def figures(self, of_endpoints: Floats, of_cables: Floats | None = None) -> list[float]:
        """Return a figure for each part."""
        row = np.zeros(len(self.ids))
        row[: len(of_endpoints)] = of_endpoints
        if of_cables is not None and (own := self._every.cables).any():
            row[-own.sum() :] = of_cables[own]
        return [float(f"{value:.5g}") for value in np.nan_to_num(row, posinf=0).tolist()]

    def spared(self, result: Result) -> Result:
        """Return a result in which every part is verified that its findings do not mark."""
        return with_verified(result, self.fabric, self._every)

    def verified(self, result: Result) -> Bools:
        """Tell whether a result verifies each part."""
        return self.among(result.coverage.verified or PartSet.empty(result.topology))


def summarise(result: Result, damaged: bool) -> Summary:
    """Return a run's summary. Only traffic verifies a part, and none of a damaged or an undated run."""
    launch, topology, flows = result.launch, result.topology, result.flows
    parts = Parts(Fabric(topology))
    measured = parts.figures(result.endpoints.measured, result.links.measured)
    seen = np.where(np.array(measured) > 0, Seen.TESTED, Seen.NOTHING)
    seen[np.flatnonzero(result.coverage.measured)] = Seen.TESTED
    if len(flows.src) and launch.time > 0 and not damaged:
        seen[parts.verified(result)] = Seen.VERIFIED
    seen[~parts.verified(parts.spared(result))] = Seen.MARKED
    inside = (flows.crosses == Crosses.NODE) & (not capabilities(launch.transport).in_host_memory)
    load = [f"--{name.replace('_', '-')} {value}" for name, value in sorted(load_of(launch).items())]
    both_ways = ["both ways at once"] if launch.command == "bisection" else []
    return Summary(
        topology.name,
        launch.time,
        launch.command,
        launch.transport,
        ", ".join((launch.transport, *both_ways, *load)),
        result.verdict,
        launch.simulated,
        damaged,
        topology.marks.peer_warn,
        topology.contract.transport,
        [each.name for each in transports() if is_over(result, each.name)],
        dict(slurm_job_of(launch).nodes),
        list(failures_of(result, parts)),
        parts.ids,
        seen.tolist(),
        measured,
        parts.figures(parts.fabric.line_gbytes_per_s, parts.fabric.cable_gbytes_per_s),
        parts.figures(quantiles(flows.src[inside], flows.gbytes_per_s[inside], 0.5, len(topology.endpoints))),
    )


def failures_of(result: Result, parts: Parts) -> Iterator[Failure]:
    """Yield a result's failures, but for the terms of a contract, which lie in no part."""
    for finding in result.findings:
        if finding.severity != "fail" or finding.kind == "contract":
            continue
        victims = finding.traits.above_leaves or lies_in_trunks(parts.fabric, finding)
        alone = replace(
            result,
            findings=(finding,),
            endpoints=_marked(result.endpoints, () if victims else finding.endpoints),
            links=_marked(result.links, finding.cables),
        )
        alone = parts.spared(alone)
        marked = dict.fromkeys(parts.ids[i] for i in np.flatnonzero(~parts.verified(alone)).tolist())
        suspects = set(alone.coverage.not_verified)
        yield Failure(
            finding.kind,
            finding.target,
            finding.summary,
            finding.ratio,
            finding.latency_us,
            [part for part in marked if part not in suspects],
            [part for part in marked if part in suspects],
        )


def _marked(table: BandwidthTable, rows: tuple[int, ...]) -> BandwidthTable:
    """Return a table in which these rows alone are marked."""
    status: Ints = np.zeros_like(table.status)
    status[list(rows)] = np.maximum(table.status[list(rows)], LinkStatus.SUSPECT)
    return replace(table, status=status)
