"""Compare flows with the line rate. A run that is far under it is never a pass.

`line_rates_of` allows a flow the line rate of its slower end, or its fair share of uplinks that its round
oversubscribes. Nothing is allowed for collisions: they are a loss, though no fault.

`HostLimits` tells slow hosts from a slow network. Where nothing but the network could hold flows back, the
diagnosis fails them. Where the hosts could, they are compared only with each other, and the run is incomplete
unless the hosts came near the line rate at their best. A part that is slow on hosts with too few CPUs, among
hosts with enough, only warns for the same reason.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from topodiag.analysis.analyzer import Step
from topodiag.analysis.diagnosis.flows import (
    Samples,
    Sharing,
    classify_flows,
    gather,
    line_rates,
    reverse_rows,
)
from topodiag.analysis.diagnosis.observations import FEWEST_ALONE
from topodiag.analysis.diagnosis.tuning import HEALTHY_SPREAD, MOST, OVER_LINE_RATE
from topodiag.analysis.result import Bisection
from topodiag.analysis.run_history import COMMON
from topodiag.analysis.thresholds import marks_for
from topodiag.analysis.wording import name_endpoints
from topodiag.arrays import Bools, Floats, Ints, combine, dense, split
from topodiag.capabilities import capabilities
from topodiag.core.findings import Finding, lies_in_trunks
from topodiag.journal.records import Launch, Notice, PairRound
from topodiag.messages import counted
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import ANY_RAIL
from topodiag.topology.routes import links_of, route
from topodiag.units import format_line_rate, format_share, format_speed


@dataclass(frozen=True)
class LineRates:
    """Columns by flow, for the rounds of one turn of a step. Rates are in GB/s, and NaN is unknown."""

    samples: Samples
    at_ends: Floats
    """The line rate of its slower end: of a NIC, or of NVLink."""
    allowed: Floats
    """The same, or less where the flows of its round ask more of some uplinks than they have."""
    local: Bools
    """It stayed inside a node or an NVLink domain."""
    by_node: Bools
    """The transport chose among its nodes' NICs."""
    may_collide: Bools

    @property
    def shares(self) -> Floats:
        """Return measured over allowed. A flow that gets more than its fair share has all of it."""
        return np.minimum(self.samples.rate / self.allowed, 1)

    def with_shares(self, bisection: Bisection) -> Bisection:
        """Return the bisection with its shares: of the pairs that crossed the network, if any did."""
        rows = self.samples.round == bisection.round
        if (rows & ~self.local).any():
            rows &= ~self.local
        rows &= np.isfinite(self.allowed)
        if not rows.any():
            return bisection
        reverse = reverse_rows(self.samples)
        measured, allowed, at_ends = (
            float(np.fmin(column, column[reverse])[rows].sum())
            for column in (self.samples.rate, self.allowed, self.at_ends)
        )
        return replace(bisection, line_share=min(measured / allowed, 1), oversubscription=at_ends / allowed)


def line_rates_of(fabric: Fabric, launch: Launch, rounds: Sequence[PairRound]) -> LineRates:
    """Work out what the line rate allows the flows of one turn of a step.

    Where the transport chooses its NICs, each rank is still allowed its own endpoint's: a node's flows
    together are then allowed as many NICs as they could have used.
    """
    samples = gather(fabric.topology, rounds)
    media, at_ends = classify_flows(fabric, launch, samples), line_rates(fabric, samples)
    at_ends[samples.strayed] = np.nan
    # A measurement that names only hosts is held to one NIC. If one is above that, any may be of several.
    if fabric.topology.rails == (ANY_RAIL,) and (samples.rate > OVER_LINE_RATE * at_ends).any():
        at_ends[:] = np.nan
    # Between the GPUs of a node the link is NVLink. A copy in host memory crosses none.
    nvlink = fabric.topology.nvlink_gbytes_per_s or np.nan
    at_ends[media.local] = np.where(media.on_a_link[media.local], nvlink, np.nan)

    allowed, may_collide = at_ends.copy(), np.zeros(len(samples), bool)
    if len(rows := np.flatnonzero(~media.local & np.isfinite(at_ends))):
        sharing = _on_all_paths(fabric.without_tables, samples, rows, at_ends[rows])
        allowed[rows] *= sharing.fair_share(samples.queue_pairs[rows])
        may_collide[rows] = sharing.any_use(sharing.blind)
        if fabric.topology.routing != "adaptive":
            may_collide[rows] |= sharing.any_use(sharing.trunk & (sharing.n_sharing > 1))
    return LineRates(samples, at_ends, allowed, media.local, media.by_node, may_collide)


def with_line_share(fabric: Fabric, finding: Finding) -> Finding:
    """Add the share of the line rate to a finding of slow hosts or pairs: their peers may be slow too."""
    at_hosts = finding.traits.part == "path" or not lies_in_trunks(fabric, finding)
    if not (finding.measured and finding.endpoints and at_hosts):
        return finding
    share = finding.measured / float(fabric.line_gbytes_per_s[list(finding.endpoints)].min())
    return replace(finding, line_share=share if share <= 1 else None)


def _on_all_paths(fabric: Fabric, samples: Samples, rows: Ints, line: Floats) -> Sharing:
    """Spread some flows evenly over their shortest paths, as if none had failed."""
    routes = route(fabric, samples.src[rows], samples.dst[rows])
    slot = combine(samples.round[rows][routes.flow], routes.link)
    return Sharing(links_of(fabric), routes, slot, line, line, adaptive=True)


class Limit(NamedTuple):
    """Something on the hosts that can hold flows under the line rate of a healthy network."""

    cause: str
    remedy: str


SOCKETS = Limit("sockets cannot fill such links", "measure with --transport rdma or nccl, on NICs with RDMA")
MPI = Limit("MPI chooses its own NICs and protocol", "measure with --transport rdma or nccl")
OTHER_TOOL = Limit(
    "the measurements do not say which NICs they took, or how",
    "measure each NIC by itself, as `topodiag diagnose` does",
)
HOST_MEMORY = Limit(
    "the flows passed through host memory, without GPUDirect RDMA",
    "load nvidia-peermem or use NVIDIA's open kernel driver, and check NCCL_NET_GDR_LEVEL",
)
ALL_NICS_AT_ONCE = Limit(
    "all NICs of a host ran at once, and its memory or a shared PCIe link may not feed them",
    "measure with --transport nccl, or one rail at a time",
)
_ANY_HOST_FEEDS_GBYTES_PER_S = 10
"""Under what one PCIe 3 x16 link carries."""
_BY_NOTICE = {"few-cpus": "the job has too few CPUs"}
"""The kinds of notice that tell of a limit. Each brings its own remedy."""


@dataclass(frozen=True)
class Shortfall:
    """What endpoints with the same line rate and the same limits showed at their best, in one cycle."""

    limits: tuple[Limit, ...]
    line_gbytes_per_s: float
    n_endpoints: int
    gbytes_per_s: float
    share: float
    """Of what the line rate allows."""
    may_have_collided: bool
    """Every one of their flows could have."""


class HostLimits:
    """The cycles of a run in which the hosts may have held the flows far under the line rate."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        self._noticed: dict[float, dict[Limit, None]] = {}
        self._short_of_cpus: dict[float, dict[int, Limit]] = {}
        """Both are by the time of the launch; this one then by endpoint."""
        self._excused: dict[int, Limit] = {}
        """The endpoints whose failure was put down to their host."""
        self._cycles: set[int] = set()
        self._short: dict[tuple[tuple[Limit, ...], float], tuple[Shortfall, set[int]]] = {}
        self._excused_a_failure = False

    def add_notices(self, launch: Launch, notices: Iterable[Notice]) -> None:
        """Take in what a launch said of its hosts."""
        for notice in notices:
            if notice.kind in _BY_NOTICE:
                remedy = notice.action[:1].lower() + notice.action[1:].removesuffix(".")
                limit = Limit(_BY_NOTICE[notice.kind], remedy)
                self._noticed.setdefault(launch.time, {})[limit] = None
                self._short_of_cpus.setdefault(launch.time, {}).update(dict.fromkeys(notice.endpoints, limit))

    def short_of_cpus(self, launch: Launch) -> Mapping[int, Limit]:
        """Return the endpoints with too few CPUs. If all have, none is worse off than its peers."""
        short = self._short_of_cpus.get(launch.time, {})
        return {} if not short or short.keys() >= set(launch.endpoints) else short

    def excuse(self, launch: Launch, finding: Finding) -> Finding:
        """Return a failure as a warning, if it is slow traffic at the NICs of hosts with too few CPUs."""
        short = self.short_of_cpus(launch)
        own = {end: short[end] for end in finding.endpoints if end in short}
        # Either end of a path can slow it. NVLink needs no CPU, and a lack of CPUs loses no transfer.
        on_those_hosts = len(own) >= len(finding.endpoints) / (2 if finding.traits.part == "path" else 1)
        at_nics = bool(finding.cables) and not lies_in_trunks(self._fabric, finding)
        if not (own and on_those_hosts and at_nics and finding.ratio and finding.severity == "fail"):
            return finding
        self._excused |= own
        limit = next(iter(own.values()))
        return replace(
            finding,
            severity="warn",
            confirmed=False,
            action=f"Replace nothing yet: {limit.remedy}, and measure again.",
            evidence=(f"The host may be the limit: {limit.cause}.", *finding.evidence),
        )

    def add_window(
        self, steps: Sequence[Step], rates: Sequence[LineRates], findings: Iterable[Finding]
    ) -> bool:
        """Take in a window of steps. Tell whether it fails the cluster for what may be the hosts."""
        cluster_fails = any(f.kind == "cluster" and f.severity == "fail" and f.ratio for f in findings)
        # That failure goes by the typical flow, which lies under the best.
        marks = self._fabric.topology.marks
        floor = (
            marks_for(marks, steps[-1].launch).line_fail / HEALTHY_SPREAD
            if cluster_fails
            else marks.line_fail
        )
        excused = False
        for cycle, own in groupby(zip(steps, rates, strict=True), lambda each: each[0].cycle):
            its_steps, its_rates = zip(*own, strict=True)
            self._cycles.add(cycle)
            limits = self._limits_of(its_steps[-1].launch, any(r.by_node.any() for r in its_rates))
            uses_verbs = capabilities(its_steps[-1].launch.transport).uses_verbs
            if cluster_fails and uses_verbs and any(_may_outrun_hosts(self._fabric, r) for r in its_rates):
                limits = (ALL_NICS_AT_ONCE, *limits)
            for best in _at_their_best(self._fabric, its_rates, limits):
                if best.share < floor:
                    key = best.limits, best.line_gbytes_per_s
                    self._short.setdefault(key, (best, set()))[1].add(cycle)
                    excused |= cluster_fails and bool(limits)
        self._excused_a_failure |= excused
        return excused

    def incomplete(self, findings: Iterable[Finding]) -> Iterator[str]:
        """Yield the reasons why the run cannot pass. A few slow cycles of many are left to the diagnosis."""
        for shortfall, cycles in self._short.values():
            if self._excused_a_failure or len(cycles) >= COMMON * len(self._cycles):
                yield _reason(shortfall, len(cycles), len(self._cycles))
        warned = {end for f in findings if f.severity == "warn" and f.ratio for end in f.endpoints}
        for limit in dict.fromkeys(self._excused.values()):
            if slow := [end for end, own in self._excused.items() if own == limit and end in warned]:
                names = name_endpoints(self._fabric.topology, slow)
                yield f"{names} read slow, and {limit.cause} there. To test the network, {limit.remedy}."

    def _limits_of(self, launch: Launch, by_node: bool) -> tuple[Limit, ...]:
        noticed, transport = tuple(self._noticed.get(launch.time, {})), capabilities(launch.transport)
        if transport.uses_mpi and (by_node or not launch.held_to_line_rate):
            return (MPI, *noticed)
        if not launch.held_to_line_rate:
            return (SOCKETS if transport.runnable else OTHER_TOOL, *noticed)
        return noticed


def _may_outrun_hosts(fabric: Fabric, turn: LineRates) -> bool:
    """Tell whether several NICs of some host together moved more than any host is sure to feed."""
    samples, rows = turn.samples, np.flatnonzero(~turn.local & (turn.samples.rate > 0))
    if not len(rows):
        return False
    sender = dense(combine(samples.round[rows], fabric.node_of[samples.src[rows]]))[0]
    n_flows, moved = np.bincount(sender), np.bincount(sender, samples.rate[rows])
    return bool(((n_flows > 1) & (moved > _ANY_HOST_FEEDS_GBYTES_PER_S)).any())


def _at_their_best(
    fabric: Fabric, turns: Iterable[LineRates], limits: tuple[Limit, ...]
) -> Iterator[Shortfall]:
    """Yield the best bandwidth of each class of endpoints that has some limit."""
    size = fabric.n_endpoints
    fastest, allowed = np.zeros((2, size))
    direct, unhindered = np.zeros((2, size), bool)
    for turn in turns:
        samples, rows = turn.samples, _shows_host_speed(fabric, turn, ALL_NICS_AT_ONCE in limits)
        for end in (samples.src, samples.dst):
            np.maximum.at(fastest, end[rows], samples.rate[rows])
            np.maximum.at(allowed, end[rows], turn.allowed[rows])
            direct[end[rows & ~samples.host_memory]] = True
            unhindered[end[rows & ~turn.may_collide]] = True
    ends = np.flatnonzero((fastest > 0) & (bool(limits) | ~direct))
    line = fabric.line_gbytes_per_s[ends]
    for _, places in split(2 * np.unique(line, return_inverse=True)[1] + direct[ends]):
        alike = ends[places]
        its_limits = limits if direct[alike[0]] else (HOST_MEMORY, *limits)
        best = alike[_representative(fastest[alike], allowed[alike], unhindered[alike])]
        yield Shortfall(
            its_limits,
            float(line[places[0]]),
            len(alike),
            float(fastest[best]),
            float(fastest[best] / allowed[best]),
            may_have_collided=not unhindered[alike].any(),
        )


def _shows_host_speed(fabric: Fabric, turn: LineRates, share_a_limit: bool) -> Bools:
    """Tell which flows show what their hosts can put on the network. A host's NICs may `share_a_limit`."""
    samples = turn.samples
    rows = ~turn.local & samples.saturating & (samples.rate > 0) & np.isfinite(turn.allowed)
    # A transport that sends all of a node's flows through one NIC looks fine until they run together.
    if len(chosen := np.flatnonzero(rows & (turn.by_node | share_a_limit))):
        node = fabric.node_of[samples.src[chosen]]
        sender = dense(combine(samples.round[chosen], node))[0]
        together, most = np.bincount(sender)[sender], np.zeros(len(fabric.topology.nodes), int)
        np.maximum.at(most, node, together)
        rows[chosen] = together >= MOST * most[node]
    return np.asarray(rows)


def _representative(fastest: Floats, allowed: Floats, unhindered: Bools) -> int:
    """Return the endpoint that represents its class.

    That is the upper quartile's, by which the diagnosis compares the others. Where most had no flow that was
    safe from collisions, it is the fastest.
    """
    # To fill a small share of thin uplinks shows little, if enough others had more room.
    ends = np.flatnonzero(allowed >= HEALTHY_SPREAD * allowed.max())
    if len(ends) < 2 * FEWEST_ALONE:
        ends = np.arange(len(allowed))
    ends = ends[np.argsort(fastest[ends] / allowed[ends], kind="stable")]
    return int(ends[int(MOST * len(ends)) if unhindered[ends].mean() > 0.5 else -1])


def _reason(shortfall: Shortfall, n_short: int, n_cycles: int) -> str:
    when = f" in {n_short:,} of {n_cycles:,} cycles" if n_cycles > 1 else ""
    causes, remedies = zip(*shortfall.limits, strict=True)
    reason = (
        f"At their best{when}, {counted(shortfall.n_endpoints, 'endpoint')} of "
        f"{format_line_rate(shortfall.line_gbytes_per_s)} reached {format_speed(shortfall.gbytes_per_s)}, "
        f"{format_share(shortfall.share)} of the line rate, so the network is not shown to carry more. "
        f"The hosts may be the limit: {'; '.join(dict.fromkeys(causes))}. "
        f"To test the network, {'; '.join(remedies)}."
    )
    if shortfall.may_have_collided:
        reason += " The flows may also have collided: `topodiag diagnose` tests each NIC inside its leaf."
    return reason
