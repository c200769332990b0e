"""The latency of small messages: which parts add delay, how sure that is, and which pairs to repeat.

`latency_delays` compares each pair with its peers, and locates the faults.

A host that is short of CPU delays its messages as steadily as a bad link does. So a part fails by its peers
only if its ranks did not wait for a CPU and even its fastest messages were late.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum

import numpy as np

from topodiag.analysis.analyzer import Evidence, Item, RunState, Step, StepAnalyzer
from topodiag.analysis.analyzers.bandwidth_coverage import tested_endpoints
from topodiag.analysis.analyzers.latency_delays import Delays, Located, locate, observe_delays
from topodiag.analysis.diagnosis.faults import Fault, WarnReason, end_name, lies_between_switches
from topodiag.analysis.result import Latencies, Result
from topodiag.arrays import Bools, Ints
from topodiag.core.findings import Finding
from topodiag.journal.records import Launch, PairRound
from topodiag.messages import counted
from topodiag.schedule.rounds import EXCHANGE, Round
from topodiag.topology.fabric import Crosses, Fabric
from topodiag.topology.routes import links_of

MOST_OLD_ROWS = 100_000
"""The weak rows that are kept from before the last cycle."""
MAX_BATCHES, MAX_ROUNDS = 2, 8
"""The batches of retests in a step, and the rounds in a batch."""
_EXAMPLES = 3
_LONGEST_CABLES_US = 100.0
"""The time of 20 km of fibre. A tier that adds less may be meant to."""
_SUBJECTS = {
    "endpoint": "through this endpoint",
    "node": "through this node",
    "switch": "through this switch",
    "rail": "through this NIC on every node",
    "uplinks": "over its uplinks",
    "cable": "over this cable",
    "cluster": "across the cluster",
    "path": "on this path",
}
_HOST_SETTINGS = "CPU governor and C-states, PCIe power saving (ASPM) and interrupt moderation"
_ACTIONS = {
    "endpoint": "Check this NIC's FEC mode, retransmission and error counters, interrupt moderation and "
    "PCIe link, and its switch port's queues.",
    "node": f"Look at the host before its cables: {_HOST_SETTINGS}.",
    "switch": "Check this switch's queues, FEC and cut-through settings, and its logs.",
    "rail": "Compare this NIC's firmware, settings and NUMA node with the other rails'.",
    "cluster": f"Check the threshold against the transport, and what all hosts share: {_HOST_SETTINGS}.",
    "path": "Check the error counters of each candidate and the route between them, and replace nothing yet.",
}
_TRUNK_ACTION = "Rule out other traffic; then check these links' lengths, FEC mode and error counters."


class Latency(StepAnalyzer):
    """Every round of pairs that measured latency. Each step is analyzed by itself."""

    reads = Evidence.LATENCY

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._old: list[Latencies] = []
        self._last_cycle: list[Latencies] = []
        self._cycle = self._n_rounds = self._n_old = 0

    def add(self, item: Item) -> None:
        """Analyze a step's rounds of latency, retests included."""
        if isinstance(item, Step):
            for rounds in item.turns.values():
                if rounds[0].latency and any(len(round_.src) for round_ in rounds):
                    self._add_turn(item, rounds)

    def with_measurements(self, result: Result) -> Result:
        """Add the last cycle's latencies, and the first weak ones of the cycles before it."""
        if not (tables := [*self._old, *self._last_cycle]):
            return result
        return replace(result, latencies=Latencies.joined(tables))

    def _add_turn(self, step: Step, rounds: Sequence[PairRound]) -> None:
        state, fabric = self.state, self.fabric
        delays = observe_delays(fabric, step.launch, rounds)
        seen, found = delays.seen, locate(fabric, delays)
        findings, reasons = _findings(fabric, delays, found)
        place = state.add_to_timeline(step, rounds[0].time, tested_endpoints(fabric, rounds))
        state.history.add_unscored(findings, place, step.finished)
        self.add_notes(step.number, step.finished, list(_notes(delays, found)), reasons)

        crosses = np.where(seen.local, np.uint8(Crosses.NODE), fabric.crosses(delays.src, delays.dst))
        state.measured[delays.src] = state.measured[delays.dst] = True
        state.crossed_a_cable |= bool((crosses != Crosses.NODE).any())
        if step.cycle != self._cycle:
            self._keep_only_weak_rows()
            self._cycle = step.cycle
        self._last_cycle.append(
            Latencies(
                seen.round + self._n_rounds,
                delays.src,
                delays.dst,
                delays.latency_us,
                delays.expected_us,
                delays.hops,
                crosses,
                seen.status,
                found.weak,
                seen.retest,
            )
        )
        self._n_rounds += len(rounds)

    def _keep_only_weak_rows(self) -> None:
        for table in self._last_cycle:
            if len(weak := np.flatnonzero(table.weak)[: MOST_OLD_ROWS - self._n_old]):
                self._old.append(table.rows(weak))
                self._n_old += len(weak)
        self._last_cycle = []


def plan_latency_retests(fabric: Fabric, launch: Launch, rounds: Sequence[PairRound]) -> list[Round]:
    """Return the next batch: pairs that are late or lost with no part to explain it, and not yet cleared."""
    if not any(len(round_.src) for round_ in rounds) or rounds[-1].key.attempt >= MAX_BATCHES:
        return []
    delays = observe_delays(fabric, launch, rounds)
    seen, found = delays.seen, locate(fabric, delays)
    # Every repeat of a lost pair costs a deadline.
    first_batch = rounds[-1].key.attempt == 0
    in_doubt = seen.under & seen.counts & found.unexplained & (first_batch | ~seen.dead)
    for fault in found.beyond_limit:
        in_doubt[fault.rows] |= fault.kind == "path"
    rows = np.flatnonzero(in_doubt & ~seen.local)
    rows = rows[np.argsort(seen.level[rows], kind="stable")]
    pairings: list[list[tuple[int, int]]] = [[] for _ in range(MAX_ROUNDS)]
    taken: list[set[int]] = [set() for _ in pairings]
    for pair in dict.fromkeys(zip(delays.src[rows].tolist(), delays.dst[rows].tolist(), strict=True)):
        if (free := next((n for n, ends in enumerate(taken) if ends.isdisjoint(pair)), None)) is not None:
            pairings[free].append(pair)
            taken[free].update(pair)
    return [Round(EXCHANGE, tuple(pairs), "retest") for pairs in pairings if pairs]


def _findings(fabric: Fabric, delays: Delays, found: Located) -> tuple[list[Finding], list[str]]:
    """Return the gravest finding for each part, and the reasons why the step cannot pass."""
    seen, wording = delays.seen, _DelayWording(fabric, delays, found.always_over)
    findings, reasons = [], []
    for fault in found.faults:
        findings.append(finding := wording.finding(fault))
        # The delay of a busy host can hide that of a link, so it is no pass either.
        hidden = fault.fails and wording.excuse(fault) in (_Excuse.BUSY, _Excuse.UNEVEN)
        too_few = fault.warn_reason is WarnReason.FEW_FLOWS and fault.ratio < seen.fail[fault.rows[0]]
        if finding.severity == "warn" and (hidden or too_few):
            reasons.append(f"the latency of {fault.kind} {fault.target} is in doubt. {finding.action}")
    findings += (wording.finding(fault, by_peers=False) for fault in found.beyond_limit)
    findings.sort(key=lambda finding: (finding.severity == "fail", finding.confirmed))
    network = np.isfinite(delays.latency_us) & ~seen.local
    if network.any() and np.isnan(delays.expected_us[network]).all() and not delays.limited.any():
        reasons.append(
            "the latency had nothing to be compared with; add nodes, or a contract's `max_latency_us`"
        )
    return list({finding.id: finding for finding in findings}.values()), reasons


def _notes(delays: Delays, found: Located) -> Iterator[str]:
    seen = delays.seen
    if len(allowed := delays.allowed_us[seen.counts & ~seen.local & ~seen.dead]):
        yield (
            f"latency: a part that adds under {_format_us(float(allowed.max()))} one way would have passed "
            "beside its peers; one that adds twice that fails"
        )
    if (late := seen.counts & seen.under & delays.busy & found.unexplained).any():
        pairs = counted(len(np.unique(seen.pair[late])), "pair")
        yield f"latency: {pairs} read late while the ranks waited for a CPU or a shared GPU: no fault"


class _Excuse(Enum):
    """Why late messages may be no fault of the network: what was seen, and what to do."""

    BUSY = (
        "Its ranks waited for a CPU or a shared GPU for much of that time, so the link may be healthy.",
        "Stop other work on these hosts, give each rank a core and a GPU of its own, and measure again.",
    )
    UNEVEN = (
        "Its fastest messages were not that late, as with other traffic, retransmissions or a busy host.",
        "Measure again while nothing else runs; if it stays, read the error counters along its path.",
    )
    PASSING = (
        "It was late only at times, as a host is that is briefly busy.",
        "Run a burn-in to see whether it comes back; change nothing unless it does.",
    )
    LONG_CABLES = (
        "All pairs with that many hops are as late, which long cables would explain.",
        "If that is by design, give what you accept as `max_latency_us` in the topology's contract.",
    )
    INSIDE_A_NODE = (
        "Pairs inside a node may differ by design.",
        "Compare `nvidia-smi topo -m` with another node's, and check `nvidia-smi nvlink -s`.",
    )


class _DelayWording:
    """Findings for the faults of one step."""

    def __init__(self, fabric: Fabric, delays: Delays, always_over: Bools) -> None:
        self._fabric, self._delays, self._seen, self._always_over = fabric, delays, delays.seen, always_over
        self._links = links_of(fabric)

    def excuse(self, fault: Fault) -> _Excuse | None:
        """Return what else than the network would explain a fault."""
        delays, rows = self._delays, fault.rows
        if not fault.measured:
            return None
        excess = np.median((delays.latency_us - delays.expected_us)[rows])
        holds = {
            _Excuse.INSIDE_A_NODE: self._seen.local[rows].all(),
            _Excuse.BUSY: delays.busy[rows].mean() >= 0.5,
            _Excuse.PASSING: fault.intermittent or fault.warn_reason is WarnReason.BRIEF,
            _Excuse.UNEVEN: delays.uneven[rows].mean() >= 0.5,
            _Excuse.LONG_CABLES: delays.tier_is_slow[rows].mean() >= 0.5 and excess < _LONGEST_CABLES_US,
        }
        return next((excuse for excuse, so in holds.items() if so), None)

    def finding(self, fault: Fault, by_peers: bool = True) -> Finding:
        """Return a fault's finding. It is held against its peers, or else only against the threshold."""
        seen, fabric, delays, members = self._seen, self._fabric, self._delays, fault.endpoints
        excuse = self.excuse(fault) if by_peers else None
        rows = fault.rows if not fault.measured else fault.rows[~seen.dead[fault.rows]]
        over = self._always_over[rows].any()
        if seen.by_node[rows[0]]:
            members = np.flatnonzero(np.isin(fabric.node_of, fabric.node_of[members]))
        above_hosts = lies_between_switches(fabric, fault)
        host = self._host_in_doubt(fault) if fault.measured and not above_hosts else ()
        action = _TRUNK_ACTION if above_hosts else _ACTIONS.get(fault.kind, _TRUNK_ACTION)
        cables = self._links.cables_of(fault.links if above_hosts else 2 * members)
        sure = fault.confirmed and not (excuse or host or seen.site_profile[rows].any())
        return Finding(
            kind=fault.kind,
            target=fault.target,
            severity="fail" if over or (fault.fails and not excuse) else "warn",
            summary=self._summary(fault, rows, by_peers, bool(over), above_hosts),
            action=excuse.value[1] if excuse else action if fault.measured else "Run `topodiag diagnose`.",
            ratio=None if fault.measured else 0.0,
            evidence=(
                *self._evidence(rows),
                *(excuse.value[:1] if excuse else self._caveats(fault, host)),
            ),
            candidates=tuple(dict.fromkeys((*fault.candidates, *host)))
            if fault.kind == "endpoint"
            else fault.candidates,
            confirmed=bool(sure and not delays.unwatched[rows].any()),
            endpoints=tuple(members.tolist()),
            cables=() if seen.local[rows].all() else tuple(cables.tolist()),
            intermittent=fault.intermittent,
            latency_us=float(np.median(delays.latency_us[rows])) if fault.measured else None,
        )

    def _host_in_doubt(self, fault: Fault) -> tuple[str, ...]:
        """Return the part and its node, unless another NIC shows that the node's software is prompt."""
        fabric, seen = self._fabric, self._seen
        if fault.kind not in ("endpoint", "node"):
            return ()
        node = int(fabric.node_of[fault.endpoints[0]])
        prompt = np.logical_or(*seen.sides(seen.counts & ~seen.under & ~seen.local, fabric.n_endpoints))
        prompt[fault.endpoints] = False
        return (
            () if prompt[fabric.node_of == node].any() else (fault.target, fabric.topology.nodes[node].name)
        )

    def _caveats(self, fault: Fault, host: tuple[str, ...]) -> list[str]:
        caveats = {
            "No other NIC of this node was prompt, so the host's settings could be the cause.": host,
            "The kernel does not count waits for a CPU, so a busy host could be the cause.": (
                self._delays.unwatched[fault.rows].any()
            ),
        }
        return [caveat for caveat, holds in caveats.items() if holds]

    def _summary(self, fault: Fault, rows: Ints, by_peers: bool, over: bool, above_hosts: bool) -> str:
        delays = self._delays
        where = _SUBJECTS.get(fault.kind, "through it")
        if fault.kind in ("cluster", "path") and above_hosts:
            where = "between leaves" if fault.kind == "cluster" else "between these switches"
        elif fault.kind == "cluster" and not by_peers:
            where = f"of {counted(len(np.unique(self._seen.pair[rows])), 'pair')}"
        subject = f"{'Some small' if fault.partial else 'Small'} messages {where}"
        when = " at times" if fault.intermittent else ""
        if not fault.measured:
            return f"{subject} never arrived{when}."
        standards = []
        if by_peers:
            peers = (
                "fewer hops would allow"
                if delays.tier_is_slow[rows].all()
                else "pairs with as many hops take"
            )
            standards.append(f"{peers} {_format_us(float(np.median(delays.expected_us[rows])))}")
        if over:
            standards.append(f"the threshold is {self._fabric.topology.contract.max_latency_us:g} µs")
        took = _format_us(float(np.median(delays.latency_us[rows])))
        return f"{subject} took{when} {took} one way, where {' and '.join(standards)}."

    def _evidence(self, rows: Ints) -> list[str]:
        seen, times = self._seen, self._delays.latency_us[rows]
        pairs, rounds = (len(np.unique(column[rows])) for column in (seen.pair, seen.round))
        line = f"{counted(pairs, 'pair')} in {counted(rounds, 'round')}"
        if np.isnan(times).all():
            lines = [f"{line} never finished."]
        else:
            span = dict.fromkeys(_format_us(float(pick(times))) for pick in (np.nanmin, np.nanmax))
            lines = [f"{line} took {' to '.join(span)}."]
        worst = rows[np.argsort(-np.nan_to_num(times, nan=np.inf), kind="stable")]
        once_a_pair = worst[np.sort(np.unique(seen.pair[worst], return_index=True)[1])]
        return lines + [self._example(row) for row in np.sort(once_a_pair[:_EXAMPLES]).tolist()]

    def _example(self, row: int) -> str:
        seen, time = self._seen, float(self._delays.latency_us[row])
        route = " and ".join(end_name(self._fabric, seen, row, end[row]) for end in (seen.src, seen.dst))
        return (
            f"Round {seen.round[row]}, {route}: {'never finished' if np.isnan(time) else _format_us(time)}."
        )


def _format_us(value: float) -> str:
    """Return a time to three digits, with its unit."""
    return f"{value:,.0f} µs" if value >= 100 else f"{value:.3g} µs"
