"""Compare a run's bisection and collectives with the absolute thresholds in its topology's `contract`.

A measurement that falls short is a `contract` finding. It names no part: the other findings do that.
Latency is only read here: its own analyzer compares each pair with the threshold, and names the part.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from topodiag.analysis.analyzers.collectives import family, has_failed
from topodiag.analysis.result import Result
from topodiag.arrays import combine, dense, quantiles
from topodiag.core.findings import Finding
from topodiag.journal.records import CollectiveRow
from topodiag.topology.fabric import Crosses, Fabric
from topodiag.topology.model import BusBandwidth, Contract
from topodiag.units import format_size

BISECTION, LATENCY = "bisection", "latency"
_MOST_EVIDENCE = 6
_ACTION = "repair the other findings; if there are none, run `topodiag diagnose` and check NCCL's settings"


@dataclass(frozen=True)
class Reading:
    """What one run shows of one term of a contract."""

    name: str
    """`bisection`, or such as `all_reduce world`."""
    required: float
    measured: float | None = None
    """None if the run did not measure it. Of several groups, the slowest."""
    shortfall: str = ""
    """Why the run cannot show that the whole cluster meets the term; empty if it can."""
    conclusive: bool = False
    """A value under `required` is a breach. It is none if, say, half of the cluster sat out a bisection."""
    evidence: tuple[str, ...] = ()

    @property
    def is_ceiling(self) -> bool:
        """Tell a latency, which must stay under its threshold, from a bandwidth."""
        return self.name == LATENCY

    @property
    def unit(self) -> str:
        """Return the unit of both values."""
        return "us" if self.is_ceiling else "GB/s"

    @property
    def met(self) -> bool | None:
        """Tell whether the whole cluster meets the term; None if the run does not settle it."""
        return False if self.breached else None if self.shortfall else True

    @property
    def breached(self) -> bool:
        """Tell whether the run shows that the term is not met."""
        if not self.conclusive or self.measured is None:
            return False
        return self.measured > self.required if self.is_ceiling else self.measured < self.required


def readings(result: Result, contract: Contract | None = None) -> Iterator[Reading]:
    """Yield a reading for each term that a contract names; by default, the result's own contract."""
    contract = contract or result.topology.contract
    if contract.min_bisection:
        yield _bisection(result, contract.min_bisection)
    for term in contract.min_busbw:
        yield _collective(result, term)
    if contract.max_latency_us:
        yield _latency(result, contract.max_latency_us)


def hold_to_contract(result: Result) -> Result:
    """Return the result with a finding for each term that is not met, and a note for each left open."""
    all_read = [reading for reading in readings(result) if not reading.is_ceiling]
    breaches = [breach(reading) for reading in all_read if reading.breached]
    notes = [
        f"the contract's {reading.name} is not settled by this run: {reading.shortfall}"
        for reading in all_read
        if reading.measured is not None and reading.shortfall and not reading.breached
    ]
    findings = sorted((*result.findings, *breaches), key=lambda finding: finding.severity != "fail")
    return replace(result, findings=tuple(findings), notes=(*result.notes, *notes))


def breach(reading: Reading) -> Finding:
    """Return the finding for a term that is not met."""
    assert reading.measured is not None
    what = "the bisection bandwidth" if reading.name == BISECTION else "the bus bandwidth"
    return Finding(
        "contract",
        reading.name,
        "fail",
        f"{what} is {reading.measured:.5g} GB/s, and the contract asks for {reading.required:.5g} GB/s",
        _ACTION,
        ratio=reading.measured / reading.required,
        measured=reading.measured,
        expected=reading.required,
        evidence=reading.evidence,
        confirmed=True,
    )


def _absent(result: Result) -> str:
    launched = result.coverage.launched
    return "" if launched.all() else f"it ran on {launched.sum()} of {len(launched)} endpoints"


def _bisection(result: Result, required: float) -> Reading:
    if (bisection := result.bisection) is None:
        return Reading(BISECTION, required, shortfall="it measured no bisection")
    shortfall = _absent(result)
    if not shortfall and bisection.crosses in _too_near(Fabric(result.topology)):
        shortfall = f"its pairs crossed no more than a {bisection.crosses}"
    evidence = f"the sum over all pairs at once, on {result.launch.transport}"
    return Reading(BISECTION, required, bisection.measured, shortfall, not shortfall, (evidence,))


def _latency(result: Result, most_us: float) -> Reading:
    """Take the slowest pair that crosses the network, each at its best."""
    table = result.latencies
    if table is None or not (rows := (table.crosses != Crosses.NODE) & np.isfinite(table.latency_us)).any():
        return Reading(LATENCY, most_us, shortfall="it measured no latency across the network")
    pair, n_pairs = dense(combine(table.src[rows], table.dst[rows]))
    slowest = float(quantiles(pair, table.latency_us[rows], 0, n_pairs).max())
    named = any(finding.latency_us is not None and finding.severity == "fail" for finding in result.findings)
    shortfall = f"a pair took {slowest:.3g} us" if slowest > most_us and not named else _absent(result)
    return Reading(LATENCY, most_us, slowest, shortfall, conclusive=named)


def _too_near(fabric: Fabric) -> list[str]:
    """Return the tiers under the one that a bisection of the whole cluster must cross."""
    nodes_under_leaf = np.bincount(np.unique(np.c_[fabric.leaf_of + 1, fabric.node_of], axis=0)[:, 0])
    n_nodes = len(fabric.topology.nodes)
    one_leaf_joins_all = nodes_under_leaf.max() == n_nodes
    has_uplinks = fabric.between_switches.any()
    tiers = [Crosses.NODE.word] if n_nodes > 1 else []
    if has_uplinks and not one_leaf_joins_all:
        tiers.append(Crosses.LEAF.word)
    return tiers


def _collective(result: Result, term: BusBandwidth) -> Reading:
    """Take each group's best bandwidth over its sizes and cases, as nccl-tests' peak is quoted."""
    best: dict[str, CollectiveRow] = {}
    for row in result.collectives:
        # nccl-tests' logs name a group by its hosts.
        groups = "world" if len(row.endpoints) == len(result.topology.endpoints) else family(row)
        counts = term.groups in (groups, family(row)) and (row.op, row.variant) == (term.op, None)
        if (
            counts
            and not has_failed(row)
            and row.size_bytes >= (term.size_bytes or 0)
            and np.isfinite(row.busbw)
        ):
            best[row.group] = max(best.get(row.group, row), row, key=lambda each: each.busbw)
    if not best:
        size = f" at {format_size(term.size_bytes)} or more" if term.size_bytes else ""
        return Reading(
            term.name, term.gbytes_per_s, shortfall=f"it ran no {term.op} on {term.groups} groups{size}"
        )
    rows = sorted(best.values(), key=lambda row: row.busbw)
    short = [row for row in rows if row.busbw < term.gbytes_per_s]
    evidence = [
        f"{row.group}: {row.busbw:.4g} GB/s at {format_size(row.size_bytes)}, on {result.launch.transport}"
        for row in short[:_MOST_EVIDENCE]
    ]
    if len(rows) > 1:
        evidence.insert(0, f"{len(short)} of {len(rows)} groups fall short")
    shortfall = _absent(result)
    # A node's group is the same in a job of any size. The others are the contract's only when they are whole.
    conclusive = not shortfall or term.groups == "node"
    return Reading(term.name, term.gbytes_per_s, rows[0].busbw, shortfall, conclusive, tuple(evidence))
