"""Compare runs with the absolute thresholds in a topology's `contract`.

A measurement that falls short is a `contract` finding. It names no part: the other findings do that.
Latency is only read here: its own analyzer compares each pair with the threshold, and names the part.
The least length of a burn-in is a matter for `stages`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median_low

import numpy as np

from topodiag.analysis.analyzers.bisection import NEARLY_ALL
from topodiag.analysis.analyzers.collectives import family, has_failed, off_the_rails
from topodiag.analysis.result import Result
from topodiag.analysis.wording import name_endpoints
from topodiag.arrays import Floats, combine, dense, quantiles
from topodiag.capabilities import capabilities
from topodiag.core.findings import Finding
from topodiag.journal.records import CollectiveRow
from topodiag.messages import counted
from topodiag.schedule.diagnose import PAIRINGS_OF_EACH_KIND
from topodiag.schedule.pairings import CONTRACT_PAIRINGS
from topodiag.topology.fabric import Crosses, Fabric
from topodiag.topology.model import BusBandwidth, Contract
from topodiag.units import format_size

BISECTION, LATENCY, LINE_SHARE = "bisection", "latency", "line share"
_REAL_CHANGE = 1.1
"""Two figures that differ by this factor, and beyond their scatter, are of a fabric that has changed."""
_ENOUGH_ROUNDS = 3 * CONTRACT_PAIRINGS
"""From so many on, their median settles even a close call."""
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
    close_call: bool = False
    """The runs so far are fit to settle it, and too few."""

    @property
    def is_ceiling(self) -> bool:
        """Tell a latency, which must stay under its threshold, from a bandwidth."""
        return self.name == LATENCY

    @property
    def unit(self) -> str:
        """Return the unit of both values."""
        return {LATENCY: "us", LINE_SHARE: "% of the line rate"}.get(self.name, "GB/s")

    def in_words(self, value: float) -> str:
        """Return one of its values with the unit."""
        return f"{value:.5g}{'' if self.name == LINE_SHARE else ' '}{self.unit}"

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


def readings(
    result: Result, contract: Contract | None = None, earlier: Sequence[Result] = ()
) -> Iterator[Reading]:
    """Yield a reading for each term that a contract names; by default, the result's own contract.

    A bisection or a collective adds to those of the `earlier` runs, so that no lucky rerun meets a term.
    """
    contract = contract or result.topology.contract
    terms = [_bisection(result, contract.min_bisection, earlier)] if contract.min_bisection else []
    terms += (_repeated_collective(result, term, earlier) for term in contract.min_busbw)
    if contract.min_line_share:
        terms.append(_line_share(result, contract.min_line_share))
    if contract.max_latency_us:
        terms.append(_latency(result, contract.max_latency_us))
    for reading in terms:
        if not is_over(result, contract.transport):
            shortfall = f"it used {result.launch.transport}, and the contract names {contract.transport}"
            reading = replace(reading, shortfall=shortfall, conclusive=False, close_call=False)
        yield reading


def unread(contract: Contract) -> Iterator[Reading]:
    """Yield each term of a contract as it stands before any run."""
    terms = [
        (BISECTION, contract.min_bisection, "bisection"),
        *((term.name, term.gbytes_per_s, "collectives") for term in contract.min_busbw),
        (LINE_SHARE, 100 * (contract.min_line_share or 0), "diagnose"),
        (LATENCY, contract.max_latency_us, "latency"),
    ]
    for name, required, command in terms:
        if required:
            yield Reading(name, required, shortfall=f"add a run of `topodiag {command}` that measures it")


def is_over(result: Result, transport: str | None) -> bool:
    """Tell whether a run is known to have used a contract's transport, or one that shows as much."""
    own = capabilities(result.launch.transport)
    names_its_tool = own.from_logs or not own.imported
    return transport is None or (names_its_tool and own.can_clear(transport))


def strictest(contracts: Sequence[Contract]) -> Contract:
    """Return every term that any of the contracts names, at its most demanding."""

    def given(name: str) -> list[float]:
        return [value for each in contracts if (value := getattr(each, name)) is not None]

    collectives: dict[str, BusBandwidth] = {}
    for term in (term for each in contracts for term in each.min_busbw):
        both = term, collectives.get(term.name, term)
        collectives[term.name] = max(both, key=lambda each: (each.gbytes_per_s, each.size_bytes or 0))
    transports = [each.transport for each in contracts if each.transport]
    return Contract(
        max(given("min_bisection"), default=None),
        tuple(collectives.values()),
        min(given("max_latency_us"), default=None),
        max(given("min_burn_in_s"), default=None),
        max(given("min_line_share"), default=None),
        max(transports, key=lambda name: capabilities(name).tests.value, default=None),
    )


def hold_to_contract(result: Result) -> Result:
    """Return the result with a finding for each term that is not met, and a word on each left open."""
    all_read = [reading for reading in readings(result) if not reading.is_ceiling]
    breaches = [breach(reading) for reading in all_read if reading.breached]
    reasons = left_open(result)
    notes = [_not_settled(each) for each in all_read if each.measured is not None and each.met is None]
    return replace(
        result,
        findings=tuple(sorted((*result.findings, *breaches), key=lambda finding: finding.severity != "fail")),
        incomplete=(*result.incomplete, *reasons),
        notes=(*result.notes, *(note for note in notes if note not in reasons)),
    )


def left_open(result: Result) -> tuple[str, ...]:
    """Say so if the run is a bisection of the whole cluster, and yet does not settle the contract's."""
    contract, launch = result.topology.contract, result.launch
    is_for_it = launch.command == "bisection" and launch.settings.get("pairing") != "all-pairs"
    if not (contract.min_bisection and is_for_it and is_over(result, contract.transport)) or _absent(result):
        return ()
    reading = _bisection(result, contract.min_bisection, ())
    return (_not_settled(reading),) if reading.met is None else ()


def _not_settled(reading: Reading) -> str:
    return f"the contract's {reading.name} is not settled by this run: {reading.shortfall}"


def breach(reading: Reading) -> Finding:
    """Return the finding for a term that is not met."""
    assert reading.measured is not None
    names = {BISECTION: "the bisection bandwidth", LINE_SHARE: "the slowest endpoint"}
    measured, required = map(reading.in_words, (reading.measured, reading.required))
    is_a_speed = reading.name != LINE_SHARE
    return Finding(
        "contract",
        reading.name,
        "fail",
        f"{names.get(reading.name, 'the bus bandwidth')} is {measured}, and the contract asks for {required}",
        _ACTION,
        ratio=reading.measured / reading.required,
        measured=reading.measured if is_a_speed else None,
        expected=reading.required if is_a_speed else None,
        evidence=reading.evidence,
        confirmed=True,
    )


def _absent(result: Result) -> str:
    launched = result.coverage.launched
    return "" if launched.all() else f"it ran on {launched.sum()} of {len(launched)} endpoints"


def _bisection(result: Result, required: float, earlier: Sequence[Result]) -> Reading:
    if (bisection := result.bisection) is None:
        return Reading(BISECTION, required, shortfall="it measured no bisection")
    if shortfall := _no_bisection_of_the_whole(result):
        return Reading(BISECTION, required, bisection.measured, shortfall)
    sums = _pooled((*earlier, result)) if bisection.fair else bisection.sums
    low, high = _bounds(result, sums)
    evidence = (
        f"the sum over all pairs at once, each in its slower direction, on {result.launch.transport}: the "
        f"median of {counted(len(sums), 'round')}, from {sums[0]:.4g} to {sums[-1]:.4g} GB/s",
    )
    if not bisection.fair:
        shortfall = "it takes `topodiag bisection` with this contract, the usual pairing and large messages"
        # No luck explains why the pairings of a diagnosis all fall far short.
        far_short = len(sums) >= 2 * PAIRINGS_OF_EACH_KIND and sums[-1] < NEARLY_ALL * required
        return Reading(BISECTION, required, median_low(sums), shortfall, far_short, evidence)
    if low < required <= high and len(sums) < _ENOUGH_ROUNDS:
        shortfall = (
            f"hashing puts it between {low:.4g} and {high:.4g} GB/s; run `topodiag bisection` again, and "
            "`topodiag report` adds the runs up"
        )
    return Reading(BISECTION, required, median_low(sums), shortfall, not shortfall, evidence, bool(shortfall))


def _no_bisection_of_the_whole(result: Result) -> str:
    bisection, size = result.bisection, len(result.topology.endpoints)
    assert bisection
    if absent := _absent(result):
        return absent
    if bisection.crosses in _too_near(Fabric(result.topology)):
        return f"its pairs crossed no more than a {bisection.crosses}"
    if bisection.n_endpoints < size:
        return f"its bisection had {bisection.n_endpoints} of {size} endpoints"
    return ""


def _pooled(runs: Sequence[Result]) -> list[float]:
    """Return the sums of the last run, and of those before it that measured the same fabric the same way."""
    last, pool = runs[-1], list[float]()
    for run in runs:
        alike = (run.launch.transport, run.topology.labels) == (last.launch.transport, last.topology.labels)
        if not (alike and run.bisection and run.bisection.fair) or _no_bisection_of_the_whole(run):
            continue
        own = run.bisection.sums
        if pool:
            lower, higher = sorted((pool, own), key=median_low)
            apart = _bounds(run, lower)[1] < _bounds(run, higher)[0]
            if apart and _REAL_CHANGE * median_low(lower) < median_low(higher):
                pool = []
        pool = sorted((*pool, *own))
        if _faults(run) - _faults(last):  # they have been repaired since
            pool = []
    return pool


def _faults(result: Result) -> set[str]:
    return {f.id for f in result.findings if f.severity == "fail" and f.kind != "contract"}


def _bounds(result: Result, sums: Sequence[float]) -> tuple[float, float]:
    """Return where the median of sorted sums lies, by a sign test at about 90%. Only hashes vary it."""
    if result.topology.routing in ("static", "adaptive"):
        return median_low(sums), median_low(sums)
    outer = max(int(len(sums) / 2 - 0.82 * len(sums) ** 0.5), 0)
    return sums[outer], sums[-1 - outer]


def line_shares(result: Result, fabric: Fabric) -> Floats:
    """Return each endpoint's share of its line rate. A lone faster NIC is held to what a partner can give."""
    line = fabric.line_gbytes_per_s
    line = np.minimum(line, np.sort(np.nan_to_num(line))[-2:][0])
    return result.endpoints.measured / np.where(line > 0, line, np.nan)


def _line_share(result: Result, least: float) -> Reading:
    """Take the slowest endpoint, in percent."""
    shares, launch = line_shares(result, Fabric(result.topology)), result.launch
    if not np.isfinite(shares).any():
        return Reading(LINE_SHARE, 100 * least, shortfall="it measured no endpoint whose line rate is known")
    slow, unknown = np.flatnonzero(shares < least), np.flatnonzero(np.isnan(shares))
    shortfall = f"it has no figure for {name_endpoints(result.topology, unknown)}" if len(unknown) else ""
    # In a bisection, a partner or a collision may be what holds an endpoint back.
    alone = "diagnose" in result.commands and launch.held_to_line_rate
    if not launch.rails_chosen or (len(slow) and not alone):
        shortfall = "it takes `topodiag diagnose`, over a transport that can fill each NIC by itself"
    evidence = (f"under it, on {launch.transport}: {name_endpoints(result.topology, slow)}",)
    slowest = min(100 * float(np.nanmin(shares)), 100)
    return Reading(LINE_SHARE, 100 * least, slowest, shortfall, alone and launch.rails_chosen, evidence)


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


def _repeated_collective(result: Result, term: BusBandwidth, earlier: Sequence[Result]) -> Reading:
    """Let a run meet a term only if most of the runs like it do, since the last real change."""
    reading = _collective(result, term)
    if not reading.met or reading.measured is None:
        return reading
    figures = [reading.measured]
    for run in reversed(earlier):
        other = _collective(run, term)
        if other.measured is None or other.shortfall or _setup(run) != _setup(result):
            continue
        if _faults(run) - _faults(result) or _REAL_CHANGE * other.measured < reading.measured:
            break
        figures.append(other.measured)
    if median_low(figures) >= term.gbytes_per_s:
        return reading
    shortfall = (
        f"{len(figures)} like runs gave from {min(figures):.4g} to {max(figures):.4g} GB/s, and most must "
        "meet it; run `topodiag collectives` again, and give them all to `topodiag report`"
    )
    return replace(
        reading, measured=median_low(figures), shortfall=shortfall, conclusive=False, close_call=True
    )


def _setup(result: Result) -> tuple[object, ...]:
    """Return what must be the same for a collective's two figures to differ only by chance."""
    launch, largest = result.launch, max(row.size_bytes for row in result.collectives)
    return launch.transport, launch.versions, launch.nccl_settings, result.topology.labels, largest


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
    if next(off_the_rails(Fabric(result.topology), rows), None):
        return Reading(term.name, term.gbytes_per_s, rows[0].busbw, "it did not cross the rails")
    shortfall = _absent(result)
    # A node's group is the same in a job of any size. The others are the contract's only when they are whole.
    conclusive = not shortfall or term.groups == "node"
    return Reading(term.name, term.gbytes_per_s, rows[0].busbw, shortfall, conclusive, tuple(evidence))
