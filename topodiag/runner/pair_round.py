"""Measure one round of pairs: their bandwidth under full load, or the latency of small messages."""

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from topodiag.arrays import Floats, Ints
from topodiag.capabilities import capabilities
from topodiag.journal.records import Key, LatencyColumns, Notice, PairRound, Status
from topodiag.probe.path_check import FEWEST_BYTES
from topodiag.runner import sizing
from topodiag.runner.communicators import Communicators, Group, Workers
from topodiag.runner.messages import RoundTrips
from topodiag.runner.path_evidence import Teardown
from topodiag.runner.sizing import DEFAULT_TIMEOUT_S, Settings, round_timeout_s
from topodiag.schedule.rounds import EXCHANGE, LOCAL, Round
from topodiag.transport.protocol import Load

Rates = dict[Group, list[float]]
"""For each pair, the GB/s that each member received."""
_CUT_SHORT = Notice(
    "note", "timeout", "", "Slow pairs moved less than was asked for, to finish in time", "raise --timeout"
)

_LIKELY_LOST_S = 10.0
"""TCP has sent four SYNs by then."""
_BURSTS = 5
_WARMUP_TRIPS = 8
_LATENCY_ROUND_S = 0.1
_FEWEST_IN_A_BURST, _MOST_IN_A_BURST = 4, 200


class Latency(NamedTuple):
    """A pair's row of `LatencyColumns`."""

    median_us: float = 0.0
    fast_us: float = 0.0
    cpu_wait_us: float = 0.0


class PairMeasurement:
    """Connect, find each pair's rate, time it under full load, check the bytes, and disconnect."""

    def __init__(self, workers: Workers, round_: Round, pairs: Sequence[Group], settings: Settings) -> None:
        self._workers, self._round, self._settings, self.pairs = workers, round_, settings, pairs
        self._comms = Communicators(workers, round_.op, pairs, settings.timeout_s or DEFAULT_TIMEOUT_S)
        self._receivers = (1, 0) if round_.op == EXCHANGE else (1,)
        self._damage: dict[tuple[Group, int], str] = {}
        self._began = time.time()
        self._measured: list[tuple[int, Rates]] = []
        self.latencies: dict[Group, Latency] = {}
        self.role, self.saturating = round_.role, not settings.ping_pong
        self.notices = self._comms.notices
        self.teardowns: dict[int, Teardown] = {}

    def run(self, paces: dict[str, sizing.Pace]) -> None:
        """Measure the pairs, and bring each profile's pace up to date."""
        comms, settings = self._comms, self._settings
        timeout_s = comms.timeout_s
        comms.timeout_s = min(timeout_s, _LIKELY_LOST_S) if self._round.likely_lost else timeout_s
        comms.connect()
        comms.timeout_s = timeout_s
        if settings.ping_pong:
            self._time_small_messages()
            self.teardowns = comms.close()
            return
        shared_gpu = any(binding.shares_gpu for pair in self.pairs for binding in pair.bindings)
        takes_turns = shared_gpu and not settings.sizes
        earlier, rates = self._find_rates(paces, sizing.SHARED_TRIAL_S if takes_turns else sizing.TRIAL_S)
        known = _new_paces(earlier, rates) | paces
        if rates:
            slowest = min({pair.profile for pair in rates}, key=lambda profile: known[profile].gbytes_per_s)
            pace = known[slowest]
            if takes_turns:
                # A pair's one group must far outlast its wait for the GPU, though earlier rounds were slower.
                pace = replace(pace, gbytes_per_s=max(rates[p] for p in rates if p.profile == slowest))
            sizes = sizing.message_sizes(
                settings, pace.gbytes_per_s, self._ring_limit_bytes(), shared_gpu, pace.least_s
            )
            comms.timeout_s = round_timeout_s(settings, sizes[-1], pace.gbytes_per_s)
            self._measured = [(size, self._time(size, rates)) for size in sizes[:-1]]
            self._measured.append((sizes[-1], self._time(sizes[-1], rates, pace)))
            self.saturating = not settings.sizes or sizing.is_saturating(
                sizes[-1], settings.agg_iters, pace.gbytes_per_s
            )
        self.teardowns = comms.close()
        # A pair that left its path must not set the sizes for those that keep to theirs.
        timed = {pair: rate for pair, rate in self.gbytes_per_s().items() if not pair.strayed}
        for profile, pace in _new_paces(timed, {pair: rates[pair] for pair in timed}).items():
            paces[profile] = replace(paces.get(profile, pace), settled=pace.settled)

    def gbytes_per_s(self) -> dict[Group, float]:
        """Return the rate of each pair that finished, in its slower direction."""
        rates = self._measured[-1][1] if self._measured else {}
        return {pair: min(both[at] for at in self._receivers) for pair, both in rates.items()}

    def _time_small_messages(self) -> None:
        comms, size_bytes = self._comms, self._settings.sizes[-1]
        latencies = _time_latencies(comms, self._settings)
        self._verify(list(latencies))
        can = capabilities(self._workers.transport)
        if not (can.uses_sockets or can.uses_verbs):  # those are bound to their NIC
            # Small messages are lost among a host's other traffic, so the byte counters need more to go on.
            self._try({pair: Load(FEWEST_BYTES) for pair in comms.live if pair.crosses_network})
        self.latencies = {pair: latencies[pair] for pair in comms.live}
        rates = {pair: [size_bytes / times.median_us / 1e3] * 2 for pair, times in self.latencies.items()}
        self._measured = [(size_bytes, rates)]

    def _verify(self, pairs: Sequence[Group]) -> None:
        for pair, damages in self._comms.each("verify", pairs).items():
            self._damage |= {(pair, position): damage for position, damage in enumerate(damages) if damage}

    def _ring_limit_bytes(self) -> int:
        ready = self._workers.ready
        live = self._comms.live or self._comms.groups
        return min(ready[rank, pair.profile].ring_limit_bytes for pair in live for rank in pair.ranks)

    def _run(self, loads: Mapping[Group, Load]) -> dict[Group, list[float]]:
        """Run each pair's load, all at once; return the seconds that each member took to receive it."""
        comms, planter = self._comms, self._settings.plant_wrong_byte

        def own_load(pair: Group, position: int) -> tuple[Load]:
            plants = pair.bindings[position].rank == planter
            return (replace(loads[pair], plant_wrong_byte=True) if plants else loads[pair],)

        staged = comms.each("stage", list(loads), own_load)
        return comms.each("transfer", list(staged), together=True)

    def _slower_s(self, seconds: Sequence[float]) -> float:
        return max(seconds[position] for position in self._receivers)

    def _try(self, loads: Mapping[Group, Load]) -> dict[Group, float]:
        """Run each pair's untimed load; return the seconds that it took."""
        taken = self._comms.each("trial", list(loads), lambda pair, _: (loads[pair],), together=True)
        return {pair: self._slower_s(seconds) for pair, seconds in taken.items()}

    def _find_rates(
        self, paces: Mapping[str, sizing.Pace], trial_s: float
    ) -> tuple[dict[Group, float], dict[Group, float]]:
        """Warm each pair up with growing trials, until one is long enough. Return its last two rates."""
        pairs = self._comms.live
        ring_limit_bytes = self._ring_limit_bytes() if pairs else 0
        rates = {pair: paces[pair.profile].gbytes_per_s if pair.profile in paces else 0.0 for pair in pairs}
        earlier = dict(rates)
        totals = {p: max(sizing.FIRST_TRIAL_BYTES, 1.5 * trial_s * rates[p] * 1e9) for p in pairs}
        # A first pace sizes the whole job's messages, and one hiccup would make them too small for good.
        unconfirmed = {pair for pair in pairs if pair.profile not in paces}
        while totals:
            loads = {p: sizing.trial_load(total, ring_limit_bytes, rates[p]) for p, total in totals.items()}
            totals = {}
            for pair, seconds in self._try(loads).items():
                total = loads[pair].total_bytes
                earlier[pair], rates[pair] = rates[pair], total / seconds / 1e9
                if seconds < trial_s / (1 if pair in unconfirmed else 2):
                    totals[pair] = total * min(16, 1.5 * trial_s / seconds)
                elif pair in unconfirmed:
                    unconfirmed.remove(pair)
                    totals[pair] = total
        return earlier, {pair: rates[pair] for pair in self._comms.live}

    def _time(self, size_bytes: int, rates: Mapping[Group, float], pace: sizing.Pace | None = None) -> Rates:
        """Time a size: briefly as a point of a sweep, or under full load for as long as `pace` says."""
        comms, settings = self._comms, self._settings
        budget_s = comms.timeout_s / 2
        loads = {p: sizing.fitted_load(settings, size_bytes, rates[p], budget_s) for p in comms.live}
        group_s = {pair: sizing.group_s(load) for pair, load in loads.items()}
        # The trials have warmed up all that a size of our own choice uses.
        cold = loads if settings.sizes or settings.warmup_iters is not None else {}
        counts = {pair: sizing.warmup_iters(settings, load, budget_s) for pair, load in cold.items()}
        warm_ups = {pair: replace(loads[pair], iters=count) for pair, count in counts.items() if count}
        for pair, seconds in self._try(warm_ups).items():
            group_s[pair] = max(group_s[pair], seconds / counts[pair])
        live = comms.live
        padded = pace is not None and len(live) > 1
        target_s = {pair: pace.round_s_for(rates[pair]) if pace else sizing.SWEEP_POINT_S for pair in live}
        loads = {
            pair: sizing.timed_load(settings, loads[pair], group_s[pair], target_s[pair], budget_s, padded)
            for pair in live
        }
        if any(load.size_bytes < size_bytes or load.iters < (settings.iters or 0) for load in loads.values()):
            comms.notices.append(_CUT_SHORT)
        taken_s = self._run(loads)
        self._verify(list(taken_s))
        return {
            pair: [loads[pair].total_bytes / s / 1e9 if s else 0.0 for s in taken_s[pair]]
            for pair in comms.live
        }

    def record(self, key: Key) -> PairRound:
        """Return the round's record, without the pairs that are left out."""
        measured = self._measured
        rows = [(pair, receiver) for pair in self.pairs if not pair.left_out for receiver in self._receivers]

        def column(rates: Rates) -> Floats:
            return np.array([rates[pair][at] if pair in rates else 0.0 for pair, at in rows], float)

        size_bytes, rates = measured[-1] if measured else (None, {})
        status = np.array([pair.status for pair, _ in rows], np.int32)
        details = {
            row: "; ".join(trouble.text for trouble in pair.troubles)
            for row, (pair, _) in enumerate(rows)
            if pair.troubles
        }
        notices = list(self._comms.notices)
        paths = defaultdict(list)
        for row, (pair, receiver) in enumerate(rows):
            if pair.path:
                paths[pair.path].append(row)
            if damage := self._damage.get((pair, receiver)):
                status[row] = status[row] or Status.CORRUPT
                details.setdefault(row, damage)
                notices.append(_corruption(pair, receiver, damage))
        latency = _latency_columns(self.latencies, [pair for pair, _ in rows if self._settings.ping_pong])
        ports = [pair.source_ports[1 - at] for pair, at in rows if pair.source_ports]
        return PairRound(
            key,
            self._began,
            self._round.op,
            self._round.role,
            src=np.array([pair.bindings[1 - at].endpoint for pair, at in rows], np.int32),
            dst=np.array([pair.bindings[at].endpoint for pair, at in rows], np.int32),
            gbytes_per_s=column(rates),
            status=status,
            profile=self._round.profile,
            size_bytes=size_bytes,
            saturating=self.saturating,
            curve=tuple((size, column(rates)) for size, rates in measured[:-1]),
            paths={path: np.array(numbers, np.int32) for path, numbers in paths.items()},
            details=details,
            notices=tuple(dict.fromkeys(notices)),
            latency=latency if self._settings.ping_pong else None,
            queue_pairs=self._queue_pairs([pair for pair, _ in rows]),
            source_ports=np.array(ports, np.int32) if ports else None,
        )

    def _queue_pairs(self, pairs: Sequence[Group]) -> Ints | None:
        """Return how many connections carried each pair's flow in one direction, if that is known of any."""

        def count(pair: Group) -> int:
            if pair.status != Status.OK or not pair.crosses_network or self._settings.ping_pong:
                return 0
            if capabilities(self._workers.transport).uses_sockets:
                return 1
            # NCCL makes as many as the end with more ports needs.
            return max(self.teardowns[rank].queue_pairs for rank in pair.ranks)

        counts = np.array([count(pair) for pair in pairs], np.int32)
        return counts if counts.any() else None


def _new_paces(others: Mapping[Group, float], rates: Mapping[Group, float]) -> dict[str, sizing.Pace]:
    """Return each profile's usual rate, which has settled if the pairs' other readings agree with it."""
    paces = {}
    for profile in {pair.profile for pair in rates}:
        own = [pair for pair in rates if pair.profile == profile]
        change = statistics.median(abs(others[pair] / rates[pair] - 1) for pair in own)
        # Inside a node there is no congestion control that could still be finding its level.
        settled = profile == LOCAL or change <= sizing.SETTLED_WITHIN
        paces[profile] = sizing.Pace(statistics.median_high(rates[pair] for pair in own), settled)
    return paces


def _corruption(pair: Group, receiver: int, damage: str) -> Notice:
    source, target = pair.bindings[1 - receiver].label, pair.bindings[receiver].label
    action = f"retest {source} and {target} with other partners: either host, or the path, changes data"
    return Notice("fail", "corruption", target, f"received from {source}: {damage}", action)


def _time_latencies(comms: Communicators, settings: Settings) -> dict[Group, Latency]:
    """Warm each pair up, then time the user's count of round trips or a tenth of a second's worth."""
    size_bytes = settings.sizes[-1]
    warm_up = Load(size_bytes, iters=_WARMUP_TRIPS)
    trials = comms.each("ping_pong", comms.live, lambda *_: (warm_up, 1), together=True)
    loads = {
        pair: Load(size_bytes, iters=_burst(settings, first.median_s, comms.timeout_s), check=settings.check)
        for pair, (first, _) in trials.items()
    }
    timed = comms.each("ping_pong", list(loads), lambda pair, _: (loads[pair], _BURSTS), together=True)
    return {pair: _one_way(*ends) for pair, ends in timed.items()}


def _burst(settings: Settings, trip_s: float, timeout_s: float) -> int:
    """Return the round trips in a burst. A slow link gets fewer, so that it finishes before the timeout."""
    usual = min(max(int(_LATENCY_ROUND_S / _BURSTS / trip_s), _FEWEST_IN_A_BURST), _MOST_IN_A_BURST)
    wanted = -(-settings.iters // _BURSTS) if settings.iters else usual
    return max(1, min(wanted, int(timeout_s / 4 / _BURSTS / trip_s)))


def _one_way(first: RoundTrips, second: RoundTrips) -> Latency:
    """Halve the times of the rank that sends first. A wait for a CPU at either end is in them."""
    waits = first.cpu_wait_s, second.cpu_wait_s
    wait_us = -1.0 if None in waits else sum(filter(None, waits)) / 2 * 1e6
    return Latency(first.median_s / 2 * 1e6, first.fast_s / 2 * 1e6, wait_us)


def _latency_columns(latencies: Mapping[Group, Latency], pairs: Sequence[Group]) -> LatencyColumns:
    """Return a row for each of some pairs."""
    rows = np.array([latencies.get(pair, Latency()) for pair in pairs], float)
    return LatencyColumns(*rows.reshape(-1, len(Latency._fields)).T)
