"""A fabric whose routes were traced: each pair of endpoints and source port has its known hops.

That is to ECMP what `Forwarding` is to fixed routes, and the analysis treats both alike.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from topodiag.arrays import Bools, Ints, combine, dense, distinct, total
from topodiag.messages import counted
from topodiag.topology.discovery import UNKNOWN, owners, wiring_of
from topodiag.topology.fabric import NO_HOP, Fabric, Traces
from topodiag.topology.routes import Paths, links_of, route, survey_of
from topodiag.topology.traceroutes import SILENT, Traceroutes, route_keys

_FEWEST_LOST, _OF_ITS_SHARE = 3, 1 / 3
"""A cable that never answers is taken to swallow probes if this many are lost, and this much of its share."""
_MOSTLY, _BY_CHANCE = 0.9, 1e-3
_PAIRS_SAMPLED = 2**16


class TracedFabric(Fabric):
    """The wiring of `discovery`. Columns by route have a row for each of `traces`, the first readings."""

    def __init__(self, given: Fabric, readings: Sequence[Traceroutes]) -> None:
        self.given = given
        self.traces = traces = Traceroutes.joined([each for each in readings if not each.again])
        self._later = [each for each in readings if each.again]
        self.wiring = wiring_of(given, traces)
        super().__init__(replace(self.wiring.topology, routing="static", tables=None))
        self.unnamed = frozenset(self.names) - frozenset(given.names)
        self.n_hops = 2 * len(self.cable_a)
        self._tail, self._head = np.r_[self.cable_a, self.cable_b], np.r_[self.cable_b, self.cable_a]
        self._switch_of, self._hop_of = owners(self, traces.addresses)
        self._order = np.argsort(traces.keys, kind="stable")
        self._heard = total(traces.src, (traces.answers != SILENT).any(axis=1), self.n_endpoints) > 0
        """By endpoint. A dead NIC loses all its probes, and says nothing of any uplink."""
        self.hops, arrived, inferred = self._follow()
        """By route, its hops between switches, padded with NO_HOP."""
        answered_beyond = np.maximum.accumulate((traces.answers != SILENT)[:, ::-1], axis=1)[:, ::-1]
        self.silent: Bools = self._crossed(self.hops) & ~self._crossed(self.hops[answered_beyond])
        """By hop: no probe that entered it was heard of again."""
        self.doubtful: Bools = self.silent & self._crossed(inferred)
        """By hop: routes were put on it for their silence alone, so a flow that arrives took another."""
        self.followed: Bools = arrived | np.append(self.silent, False)[self.hops].any(axis=1)
        """By route: its hops are known as far as packets get."""

    @property
    def exact(self) -> bool:
        """Tell that each flow's hops are known."""
        return True

    @cached_property
    def without_tables(self) -> Fabric:
        """Return the same wiring with its routes unknown."""
        return Fabric(self.topology)

    def hops_of(self, src: Ints, dst: Ints, ports: Ints | None = None) -> Traces:
        """Return the hops of flows from these source ports, or of any one route of each pair."""
        rows = self.rows_of(src, dst, ports)
        known = (rows >= 0) & self.followed[rows]
        near = (self.leaf_of[src] == self.leaf_of[dst]) & (self.leaf_of[src] >= 0)
        last = self.leaf_of[dst] - self.n_endpoints
        return Traces(np.where(known[:, None], self.hops[rows], NO_HOP), known | near, last)

    def rows_of(self, src: Ints, dst: Ints, ports: Ints | None = None) -> Ints:
        """Return the row of each route, or of each pair's first; -1 where none was traced."""
        keys, wanted = self.traces.keys, route_keys(src, dst, 0 if ports is None else ports)
        rows = self._order[np.searchsorted(keys, wanted, sorter=self._order).clip(max=len(keys) - 1)]
        shift = 16 * (ports is None)
        return np.where(keys[rows] >> shift == wanted >> shift, rows, -1)

    def _crossed(self, hops: Ints) -> Bools:
        return np.bincount(hops[hops != NO_HOP], minlength=self.n_hops) > 0

    def _follow(self) -> tuple[Ints, Bools, Ints]:
        """Find the hop from each switch to the next: by the answer, or else as the only one it can be.

        Return the hops, whether each route arrives, and the hops that were chosen among several for silence.
        """
        traces, rows = self.traces, np.flatnonzero(self.traces.length > 1)
        hops = np.full(traces.answers.shape, NO_HOP, np.int32)
        at, target = self.leaf_of[traces.src], self.leaf_of[traces.dst]
        arrived, inferred = np.zeros(len(traces), bool), np.zeros(0, int)
        trunk = np.flatnonzero(np.tile(self.between_switches, 2))
        if not len(trunk):
            return hops, arrived, inferred
        paths = Paths(len(self.names), self._tail[trunk], self._head[trunk], np.unique(target[target >= 0]))
        rows = rows[
            (at[rows] >= 0) & (target[rows] >= 0) & (at[rows] != target[rows]) & self._heard[traces.src[rows]]
        ]
        for column in range(traces.answers.shape[1]):
            answer, is_last = traces.answers[rows, column], traces.length[rows] == column + 2
            switch = np.where(is_last, target[rows], self._switch_of[answer])
            hop = self._hop_between(at[rows], switch, self._hop_of[answer])
            unheard = np.flatnonzero((hop == NO_HOP) & ((switch == UNKNOWN) | (answer == SILENT)))
            which, link = paths.next_links(at[rows[unheard]], target[rows[unheard]]).all()
            hop[unheard] = self._only_choice(len(unheard), which, trunk[link], hop[answer != SILENT])
            several = np.bincount(which, minlength=len(unheard)) > 1
            if column:  # where answers were being lost already, more silence points to no hop
                hop[unheard[several & (traces.answers[rows[unheard], column - 1] == SILENT)]] = NO_HOP
            inferred = np.r_[inferred, hop[unheard[several]]]
            hops[rows, column], at[rows] = hop, self._head[hop]
            arrived[rows] = is_last & (hop != NO_HOP) & (at[rows] == target[rows])
            rows = rows[~is_last & (hop != NO_HOP)]
        return hops, arrived, inferred

    def _hop_between(self, tail: Ints, head: Ints, entered: Ints) -> Ints:
        """Return the only hop between two switches or, of several, the one whose port answered."""
        size = len(self.names)
        ends = self._tail.astype(np.int64) * size + self._head
        order, wanted = np.argsort(ends), np.where(head >= 0, tail.astype(np.int64) * size + head, -1)
        start, end = (np.searchsorted(ends[order], wanted, side) for side in ("left", "right"))
        by_port = np.where((entered >= 0) & (ends[entered] == wanted), entered, NO_HOP)
        return np.where(end - start == 1, order[start.clip(max=len(order) - 1)], by_port)

    def _only_choice(self, size: int, which: Ints, choices: Ints, answered: Ints) -> Ints:
        """Return for some routes their one possible hop, or the one of them that never answered."""
        hop, n_choices = np.full(size, NO_HOP), np.bincount(which, minlength=size)
        n_answers = np.bincount(answered[answered != NO_HOP], minlength=self.n_hops)
        unseen = n_answers[choices] == 0
        unseen &= total(which, unseen, size)[which] == 1
        usual = total(which, n_answers[choices], size) / np.maximum(n_choices - 1, 1)
        n_lost = total(choices, unseen, self.n_hops)[choices]
        sure = (n_choices[which] == 1) | unseen & (
            n_lost >= np.maximum(_FEWEST_LOST, _OF_ITS_SHARE * usual[which])
        )
        hop[which[sure]] = choices[sure]
        return hop

    @cached_property
    def usable(self) -> Ints:
        """Return the routes to steer flows by: those whose acknowledgements will get back.

        Where switches hash both directions alike, a dead cable can only be tried with both on it.
        """
        traces, silent = self.traces, np.append(self.silent, False)
        back = self.rows_of(traces.dst, traces.src, traces.peer_port)
        known = self.followed & (back >= 0) & self.followed[back]
        known &= self.rows_of(traces.src, traces.dst, traces.port) == np.arange(len(traces))
        # A probe that was lost on hops that work may have met a cable that no trace has shown.
        known &= (traces.last != SILENT) | silent[self.hops].any(axis=1)
        clean = known & (traces.last[back] != SILENT)
        rows = np.flatnonzero(known & ~clean & silent[self.hops[back]].any(axis=1))
        out, home = self.hops[rows], self.hops[back[rows]]
        reverse = np.where(out == NO_HOP, NO_HOP, (out + self.n_hops // 2) % self.n_hops)
        shared = (~silent[home] | (home[:, :, None] == reverse[:, None, :]).any(axis=2)).all(axis=1)
        needed = np.append(~self._crossed(self.hops[clean]), False)[out].any(axis=1)
        return np.union1d(np.flatnonzero(clean), rows[shared & needed])

    @cached_property
    def n_routes(self) -> Ints:
        """Return how many of the usable routes cross each hop."""
        hops = self.hops[self.usable]
        return np.bincount(hops[hops != NO_HOP], minlength=self.n_hops)

    def given_with_all(self, chosen: Bools) -> Bools:
        """Tell which given cables must be among some of these, whichever of their kin they are."""
        kin, given_kin = self.wiring.kin + 1, self.wiring.given_kin + 1
        size = int(given_kin.max(initial=0)) + 1
        n_chosen, n_own = total(kin, chosen & ~self.wiring.bundled, size), total(kin, None, size)
        enough = (n_chosen == n_own) & (n_chosen >= total(given_kin, None, size))
        return np.asarray(enough[given_kin] & (given_kin > 0))

    @cached_property
    def unreached(self) -> Ints:
        """Return the given cables between the traced endpoints that no flow can be steered over."""
        given, step = self.given, 1 + len(self.traces) // _PAIRS_SAMPLED
        links = route(given, self.traces.src[::step], self.traces.dst[::step]).link
        cables = links_of(given).cables_of(np.unique(links))
        routed = np.logical_and(*(self.n_routes > 0).reshape(2, -1))
        return cables[(given.between_switches & given.described & ~self.given_with_all(routed))[cables]]

    @cached_property
    def _across(self) -> Bools:
        """Tell which routes join working endpoints of different leaves."""
        traces = self.traces
        return np.asarray((traces.length != 1) & self._heard[traces.src] & self._heard[traces.dst])

    @cached_property
    def complete(self) -> bool:
        """Tell whether flows can be steered over every cable both ways, and to and from every leaf."""
        traces, routed = self.traces, (self.n_routes > 0).reshape(2, -1)
        leaves = self.leaf_of[traces.src]
        reached = (np.isin(leaves, self.leaf_of[end[self.usable]]).all() for end in (traces.src, traces.dst))
        # Probes that vanish on no known cable may have met a switch that drops everything.
        vanished = 0 if self.silent.any() else np.count_nonzero(self._across & (traces.last == SILENT))
        return bool(
            all(reached)
            and vanished < _FEWEST_LOST
            and self.followed[traces.length > 1].mean() >= _MOSTLY
            and np.array_equal(*routed)
            and not len(self.unreached)
        )

    @cached_property
    def n_unused(self) -> Ints:
        """Return, by the given leaf, how many of its uplinks so many routes shun that it is no chance."""
        given, traces, leaves = self.given, self.traces, self.given.tiers[0]
        size, leaf = len(given.names), given.leaf_of[traces.src]
        rows = np.flatnonzero(self.followed)
        pairs, first = traces.keys[rows] >> 16, self.hops[rows, 0]
        by_ports = dense(combine(dense(pairs)[0], first))[1] > dense(pairs)[1]
        if (
            self.wiring.bundled.any()
            or given.assumed.any()
            or not (by_ports or given.topology.routing == "ecmp")
        ):
            return np.zeros(size, int)
        n_draws = distinct(leaf[rows], dense(traces.keys[rows] if by_ports else pairs)[0], size)
        n_uplinks = total(leaves.near, None, size)
        n_unreached = total(leaves.near, np.isin(leaves.cable, self.unreached), size)
        n_unused = np.minimum(n_uplinks - distinct(leaf[rows], first, size), n_unreached)
        share = 1 / n_uplinks.clip(1)
        by_chance = len(leaves.cable) * (1 - share) ** n_draws
        unheard = total(leaf, self._across & ~self.followed, size) > _OF_ITS_SHARE * share * n_draws
        return np.asarray(n_unused * ((by_chance < _BY_CHANCE) & ~unheard), int)

    @cached_property
    def flaw(self) -> str:
        """Say why the traces must not be used, as far as that is plain without measuring."""
        traces = self.traces
        if why := why_untraceable(traces):
            return why
        rows = np.flatnonzero((traces.last != SILENT) & (self.leaf_of[traces.dst] >= 0))
        last, leaf = traces.last[rows], self.leaf_of[traces.dst[rows]]
        named = self._switch_of[last]
        if (strays := (distinct(last, leaf, 1)[last] > 1) | (named >= 0) & (named != leaf)).any():
            address = traces.addresses[last[np.argmax(strays)]]
            return f"{address} answered for an endpoint that the topology puts under another leaf"
        if not len(self.usable):
            return "the addresses that answered fit no cables; give the topology the ports' addresses"
        if self._later and (n := Traceroutes.joined([traces, *self._later]).changed(self.wiring.by_ports)):
            return f"{counted(n, 'route')} changed during the run"
        return ""

    @cached_property
    def read_again(self) -> bool:
        """Tell whether routes were traced again after the load, and most of them answered."""
        return bool(self._later) and all(2 * each.whole.sum() >= len(each) for each in self._later)

    @cached_property
    def fell_silent(self) -> Bools:
        """Tell which routes were answered all the way before the load, and not after it."""
        fell = np.zeros(len(self.traces), bool)
        for later in self._later:
            rows = self.rows_of(later.src, later.dst, later.port)[~later.whole]
            fell[rows[rows >= 0]] = True
        return fell & self.traces.whole


def routed_hops(fabric: Fabric, endpoints: Sequence[int]) -> Bools:
    """Tell which hops flows between some endpoints can be sent over, by the tables or by the traces."""
    return fabric.n_routes > 0 if isinstance(fabric, TracedFabric) else survey_of(fabric, endpoints).routed


def why_untraceable(traces: Traceroutes) -> str:
    """Say what makes any further probes pointless; nothing if they are worth sending."""
    if not traces.whole.any():
        return "no probe was answered by every switch on its way, so they are silent, bridge or tunnel"
    if n := traces.changed():
        return f"{counted(n, 'probe')} took another path when sent again, so the switches spray packets"
    return ""


@lru_cache(maxsize=2)
def traced_fabric(given: Fabric, readings: tuple[Traceroutes, ...]) -> TracedFabric:
    """Return a fabric with some traces, worked out once for all of a step's batches."""
    return TracedFabric(given, readings)
