"""After a step's rounds, measure the legs of each slow endpoint's path: all at once, within one budget.

The result is only evidence for the findings that the rounds gave. It can neither make nor clear one.
"""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from topodiag import log
from topodiag.capabilities import capabilities
from topodiag.core.causes import CLUE
from topodiag.core.split import Leg, Packets, Split, cause_of, clue_of
from topodiag.journal.records import STEERED, Launch, Notice, Notices, PairRound, Record
from topodiag.messages import counted
from topodiag.probe.binding import Binding
from topodiag.runner.communicators import Workers
from topodiag.runner.dispatch import Stall
from topodiag.runner.messages import Failure
from topodiag.runner.startup import Turn
from topodiag.schedule.rounds import PINNED
from topodiag.topology.fabric import Fabric
from topodiag.transport.packet_sizes import small_bytes

_log = logging.getLogger(__name__)
BUDGET_S = 8.5
MOST_ENDPOINTS = 64
"""Each starts workers, which may load their libraries from one shared file system."""
_PACKETS_S, _LOOPBACK_S, _PAIR_STEP_S = 0.4, 4.0, 1.5
_PAIR_S = 0.4
_USUAL_SHARE_OF_LINE = 0.9

Call = Callable[[Mapping[int, tuple[Any, ...]]], Mapping[int, Any]]
"""Has ranks run `Legs.run`, each with its own arguments, and returns their replies."""


class Case(NamedTuple):
    """A slow endpoint, and whom it is measured beside."""

    binding: Binding
    slow_gbytes_per_s: float
    usual_gbytes_per_s: float
    sends: bool
    """Sending is its slower direction."""
    partner: Binding | None = None
    partner_is_healthy: bool = False
    same_leaf: bool = False
    steady: bool = True
    """False if some of its flows were fine. A leg that is fast a moment later then clears nothing."""
    slow_by_itself: bool = True
    """It was slow where no uplink was shared. If not, a fast pair under its leaf shows nothing."""


class _Tally:
    """Each endpoint's flows: a row for it as the sender, and one as the receiver."""

    def __init__(self, n_endpoints: int) -> None:
        self.best = np.full((2, n_endpoints), np.nan)
        self.more_lost = np.zeros((2, n_endpoints), int)
        """How many more were lost than finished."""
        self.by_itself = np.zeros((2, n_endpoints), bool)
        """Whether one stayed under its leaf or, where the switches are not described, was a retest."""


class Splitter:
    """A job's splits. In a burn-in, each endpoint has just one."""

    def __init__(self, fabric: Fabric, launch: Launch, turns: Sequence[Turn]) -> None:
        self._fabric, self._launch, self._turns = fabric, launch, turns
        self._tallies: dict[int, _Tally] = {}
        """Of this step, by turn."""
        self._done: set[int] = set()

    def see(self, record: Record) -> None:
        """Take in a round, if its flows loaded the endpoints' own paths."""
        if (
            not isinstance(record, PairRound)
            or record.profile != PINNED
            or record.latency
            or not len(record.src)
        ):
            return
        is_steered, turn = divmod(record.key.turn, STEERED)
        # Beside NCCL's rounds, steered ones use host buffers.
        if not record.saturating or (is_steered and capabilities(self._launch.transport).uses_nccl):
            return
        fabric = self._fabric
        tally = self._tallies.setdefault(turn, _Tally(fabric.n_endpoints))
        crosses = fabric.node_of[record.src] != fabric.node_of[record.dst]
        rates = record.gbytes_per_s[crosses]
        in_leaf = (fabric.leaf_of[record.src] == fabric.leaf_of[record.dst])[crosses]
        in_leaf &= record.role == "retest" or not any(switch.assumed for switch in fabric.topology.switches)
        for direction, ends in enumerate((record.src[crosses], record.dst[crosses])):
            np.fmax.at(tally.best[direction], ends, rates)
            np.add.at(tally.more_lost[direction], ends, np.where(rates > 0, -1, 1))
            tally.by_itself[direction, ends[in_leaf]] = True

    def take_cases(self) -> tuple[list[Case], list[int]]:
        """End a step. Return its cases, in which no rank has two parts, and the other slow endpoints."""
        cases: list[Case] = []
        taken: set[int] = set()
        all_slow: set[int] = set()
        tallies, self._tallies = self._tallies if self._launch.rails_chosen else {}, {}
        for turn, tally in tallies.items():
            slow, healthy = _sort_endpoints(self._fabric, self._launch, self._turns[turn], tally)
            slow = [case for case in slow if case.binding.endpoint not in self._done]
            all_slow.update(case.binding.endpoint for case in slow)
            self._done |= all_slow
            # One that is slow alone needs a split of its own, where a few can stand for many.
            per_host = Counter(case.binding.host for case in slow)
            slow.sort(key=lambda case: per_host[case.binding.host])
            chosen = [case for case in slow if case.binding.rank not in taken][: MOST_ENDPOINTS - len(cases)]
            taken.update(case.binding.rank for case in chosen)
            cases += _with_partners(self._fabric, chosen, healthy, taken)
        return cases, sorted(all_slow.difference(case.binding.endpoint for case in cases))

    def run(self, workers: Workers) -> Notices | None:
        """End a step: split the paths that it showed to be slow, and return the record, if there were any."""
        try:
            return self._split(workers)
        except Stall:
            raise
        except Exception:  # the step's own records are complete, and its verdict must stand
            _log.exception("the slow paths were not split")
            return None

    def _split(self, workers: Workers) -> Notices | None:
        coordinator = workers.coordinator
        cases, others = coordinator.while_busy(self.take_cases)
        if not cases:
            return None
        timeout_s = max(workers.timeout_s, BUDGET_S)  # a rank that uses the budget has not stalled
        with log.timed(_log, f"splitting {counted(len(cases), 'slow path')}"):
            splits = measure(cases, lambda args: coordinator.call("split", args, timeout_s))
        return Notices(time.time(), tuple(notices_of(splits, others)), splits)


def _sort_endpoints(
    fabric: Fabric, launch: Launch, turn: Turn, tally: _Tally
) -> tuple[list[Case], list[Binding]]:
    """Return the endpoints whose every flow in one direction was slow, or most lost; and the healthy ones."""
    best, marks = tally.best, fabric.topology.marks
    rates = np.fmin(*best)
    alike = defaultdict(list)
    for end, binding in turn.items():
        if not np.isnan(rates[end]):
            alike[binding.gbytes_per_s, binding.gpudirect is False].append(end)
    slow, healthy = [], []
    for (line, through_host), ends in alike.items():
        usual = float(np.quantile(rates[ends], 0.75, method="higher"))
        if line and launch.held_to_line_rate and not through_host and usual < marks.line_warn * line:
            usual = _USUAL_SHARE_OF_LINE * line
        for end in ends:
            direction = int(best[0, end] != rates[end])
            by_itself = bool(tally.by_itself[direction, end])
            case = Case(turn[end], float(rates[end]), usual, not direction, slow_by_itself=by_itself)
            if rates[end] < marks.peer_warn * usual:
                slow.append(case)
            elif tally.more_lost[:, end].max() > 0:
                slow.append(case._replace(steady=False))
            else:
                healthy.append(turn[end])
    return slow, healthy


def _with_partners(
    fabric: Fabric, cases: Sequence[Case], healthy: Sequence[Binding], taken: set[int]
) -> Iterator[Case]:
    """Give each a healthy partner on another host, under its leaf and on its rail if there is one.

    Those that are left pair up among themselves. `taken` gains the partners' ranks.
    """
    leaf_of, endpoints = fabric.leaf_of.tolist(), fabric.topology.endpoints
    waiting: list[Case] = []
    for case in cases:
        own = case.binding
        leaf, rail = leaf_of[own.endpoint], endpoints[own.endpoint].rail
        free = (
            b for b in healthy if b.rank not in taken and b.host != own.host and b.nic_kind == own.nic_kind
        )
        partner = min(
            free,
            key=lambda b: (leaf_of[b.endpoint] != leaf, endpoints[b.endpoint].rail != rail),
            default=None,
        )
        if partner:
            taken.add(partner.rank)
            same_leaf = leaf_of[partner.endpoint] == leaf
            yield case._replace(partner=partner, partner_is_healthy=True, same_leaf=same_leaf)
            continue
        near = (c for c in waiting if c.binding.host != own.host and leaf_of[c.binding.endpoint] == leaf)
        if other := next(near, None):
            waiting.remove(other)
            yield other._replace(partner=own, same_leaf=True)
            yield case._replace(partner=other.binding, same_leaf=True, sends=not other.sends)
        else:
            waiting.append(case)
    yield from waiting


class _Orders:
    """Orders that share one budget of time."""

    def __init__(self, call: Call) -> None:
        self._call, self._end = call, time.monotonic() + BUDGET_S

    def give(self, order: str, most_s: float, args: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Return the results of the ranks that have one."""
        seconds = min(most_s, max(0.0, self._end - time.monotonic()))
        replies = self._call({rank: (order, seconds, *own) for rank, own in args.items()})
        return {rank: r for rank, r in replies.items() if r is not None and not isinstance(r, Failure)}


def measure(cases: Sequence[Case], call: Call) -> tuple[Split, ...]:
    """Measure one leg after another, on every slow endpoint and its partner at once."""
    orders = _Orders(call)
    bindings = {b.rank: b for case in cases for b in (case.binding, case.partner) if b}
    partner_of = {case.binding.rank: case.partner.rank for case in cases if case.partner}
    partner_of |= {partner: rank for rank, partner in partner_of.items()}
    counters = orders.give("begin", 0, {rank: (binding,) for rank, binding in bindings.items()})
    packets = _count_packets(orders, partner_of, counters)
    steady = {b.rank for case in cases if case.steady for b in (case.binding, case.partner) if b}
    loopback = orders.give("measure", _LOOPBACK_S, dict.fromkeys(steady, ("nic",)))
    pairs = _move_host_buffers(
        orders, [c for c in cases if c.binding.gpu_uuid and c.slow_by_itself], loopback
    )
    gpu_copy = orders.give("measure", BUDGET_S, dict.fromkeys(steady, ("gpu",)))
    orders.give("end", 0, dict.fromkeys(bindings, ()))
    splits = []
    for case in cases:
        rank, partner = case.binding.rank, case.partner.endpoint if case.partner else None
        split = Split(case.binding.endpoint, case.slow_gbytes_per_s, case.usual_gbytes_per_s, partner)
        if case.steady:
            on_gpu = bool(case.binding.gpu_uuid)
            split = replace(
                split,
                loopback=_with_control(case, loopback),
                gpu_copy=_with_control(case, gpu_copy),
                host_pair=(pairs.get(rank) if on_gpu else Leg(case.slow_gbytes_per_s))
                if case.slow_by_itself
                else None,
                gpudirect=on_gpu and case.binding.gpudirect is not False,
                pair_is_its_own=case.partner_is_healthy and (case.same_leaf or not on_gpu),
            )
        splits.append(replace(split, packets=packets.get(rank)))
    return tuple(splits)


def _with_control(case: Case, legs: Mapping[int, Leg]) -> Leg | None:
    leg = legs.get(case.binding.rank)
    control = legs.get(case.partner.rank) if case.partner and case.partner_is_healthy else None
    return replace(leg, control_gbytes_per_s=control.gbytes_per_s) if leg and control else leg


def _count_packets(
    orders: _Orders, partner_of: Mapping[int, int], counters: Mapping[int, Any]
) -> dict[int, Packets]:
    """Return, for both ranks of each pair on Ethernet, what arrived of packets of their lower MTU."""
    sizes = {
        a: min(counters[a][1], counters[b][1]) for a, b in partner_of.items() if {a, b} <= counters.keys()
    }
    sent = orders.give("send_packets", _PACKETS_S, {a: (counters[partner_of[a]][0], sizes[a]) for a in sizes})
    shares = orders.give("count_packets", _PACKETS_S, {partner_of[rank]: () for rank in sent})
    packets = {}
    for rank in shares:
        both = (shares[end] for end in (rank, partner_of[rank]) if end in shares)
        small, full, _ = min(both, key=lambda share: (share[1], -share[0]))
        packets[rank] = Packets(small_bytes(sizes[rank]), sizes[rank], small, full, came_by=shares[rank][2])
    return packets


def _move_host_buffers(orders: _Orders, cases: Sequence[Case], loopback: Mapping[int, Leg]) -> dict[int, Leg]:
    """Return, for both ranks of each pair, its rate in the slow direction. A pair that fails drops out."""
    total_bytes: dict[tuple[int, ...], int] = {}
    for case in cases:
        ends = (case.binding.rank, case.partner.rank) if case.partner else ()
        if ends and all(loopback.get(rank, Leg()).gbytes_per_s for rank in ends):
            rate = max(case.slow_gbytes_per_s, case.usual_gbytes_per_s / 8)
            total_bytes[ends if case.sends else ends[::-1]] = round(_PAIR_S * rate * 1e9)
    pairs = list(total_bytes)

    def step(args: Callable[[tuple[int, ...], int], tuple[Any, ...]]) -> dict[int, Any]:
        replies = orders.give(
            "pair", _PAIR_STEP_S, {rank: args(ends, rank) for ends in pairs for rank in ends}
        )
        pairs[:] = [ends for ends in pairs if all(rank in replies for rank in ends)]
        return replies

    offers = step(lambda ends, rank: ("offer", rank == ends[0]))
    step(lambda ends, _: ("connect", [offers[rank] for rank in ends]))
    step(lambda ends, _: ("transfer", total_bytes[ends] // 4))  # to warm up
    rates = step(lambda ends, _: ("transfer", total_bytes[ends]))
    failed = {rank: Leg(problem="it did not finish") for ends in total_bytes for rank in ends}
    return failed | {rank: Leg(rates[ends[1]]) for ends in pairs for rank in ends}


def notices_of(splits: Sequence[Split], others: Sequence[int]) -> Iterator[Notice]:
    """Yield each split as a clue. A cause in the hosts that all show is suspected of the `others`."""
    clues = [clue for split in splits if (clue := clue_of(split))]
    for clue in clues:
        yield Notice(
            "note", CLUE, "", clue.seen, clue.action, clue.endpoints, confirmed=True, cause=clue.cause
        )
    causes = set(map(cause_of, splits))
    if others and len(splits) >= MOST_ENDPOINTS and len(causes) == 1 and causes.isdisjoint((None, "cable")):
        message = f"The {len(splits)} slow endpoints whose paths were split all showed it."
        yield Notice("note", CLUE, "", message, clues[0].action, tuple(others), cause=clues[0].cause)
