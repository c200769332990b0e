"""Check forwarding tables or traces against the flows, before anything is confirmed on their word.

Tables make two kinds of prediction. Flows that they put on one cable must share its rate, and flows that
they keep apart must not slow each other. Stale tables and adaptive routing break one or both. So do
switches that send the data another way than the probes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.faults import Fault, lies_between_switches
from topodiag.analysis.diagnosis.flows import Samples
from topodiag.analysis.diagnosis.likelihood import Hypothesis
from topodiag.analysis.diagnosis.observations import Observations, joined, loads_of, observe
from topodiag.arrays import Bools, combine, dense, distinct, total
from topodiag.journal.records import Launch
from topodiag.messages import counted
from topodiag.topology.fabric import Fabric, cable_name, why_unusable
from topodiag.topology.routes import links_of
from topodiag.topology.traced import TracedFabric

_FAR_OVER = 1.25
"""One round this far over a cable's rate is no rounding or buffering."""
_OVERBOOKED = 1.4
"""Flows that could alone have carried this share of a cable's rate show whether they shared it."""
_SHARED = 0.8
"""They did if together they carried less than this share of it."""
_RECURRING = 3
"""Outliers do not look like collisions on one cable in this many rounds."""
_MANY, _MANY_SHARE = 6, 0.05
"""Nor do this many of them, if they are this share of the flows between leaves."""
_PLAIN_SHARE = 0.15
"""This share of seeming collisions needs no search for faults, which they would make slow."""
FEWEST_UNCOLLIDED = 2
"""The slow flows that no collision could explain, whatever the routes, that it takes to confirm a part."""


@dataclass(frozen=True)
class TablesFit:
    """What some flows show of the tables."""

    misfit: str = ""
    """Why they are set aside."""
    borne_out: bool = False
    """Flows that they put on one cable were seen to share it."""
    may_be_collisions: tuple[Fault, ...] = ()
    """Faults between switches whose slow flows may only have collided, should the tables be stale."""


def unconfirmed_across(seen: Observations, faults: Sequence[Fault]) -> list[Fault]:
    """Confirm nothing that showed only between leaves, where the rounds were planned by wrong tables."""
    return [replace(f, confirmed=False) if seen.n_trunks[f.rows].all() else f for f in faults]


class TablesCheck:
    """The flows of some steps, held against a fabric's tables."""

    _why_wrong = "they are stale"
    _odd_hops = 0.0
    """The share of the hops on which seeming collisions may recur. Tables can be stale in just one place."""

    def __init__(self, fabric: Fabric, launch: Launch, steps: Sequence[Samples]) -> None:
        self.fabric, self._launch, self._steps, self._links = fabric, launch, steps, links_of(fabric)

    @cached_property
    def _seen(self) -> Observations:
        return joined([observe(self.fabric, self._launch, step) for step in self._steps])

    @cached_property
    def _could_collide(self) -> Bools:
        """Tell which slow flows could have filled a cable with another, had they left the tables' routes."""
        seen, unrouted = self._seen, self.fabric.without_tables
        slow = seen.counts & seen.under & (seen.n_trunks > 0)
        if slow.any():
            slow &= np.concatenate(
                [observe(unrouted, self._launch, step, fixed=True).collided for step in self._steps]
            )
        return slow

    def misfit(self) -> str:
        """Say why the tables do not fit, as far as that is plain before any fault is looked for."""
        if flaw := self._flaw():
            return flaw
        if self._seen.by_node.any():
            return "this transport chooses its own NICs, so no flow's route is known"
        return self._arrived_with_no_route() or self._beat_a_cable() or self._collided_everywhere()

    def beside(self, diagnosed_on: Fabric, faults: Sequence[Fault]) -> tuple[TablesFit, list[Fault]]:
        """Return how the tables fit beside the faults, and those with none confirmed that is not proven."""
        if diagnosed_on is not self.fabric:
            return TablesFit("the wiring is not the topology's"), list(faults)
        if misfit := self._collided_beside(faults):
            return TablesFit(misfit), list(faults)
        above = [fault for fault in faults if lies_between_switches(self.fabric, fault)]
        may_be_collisions = [
            f for f in above if np.count_nonzero(~self._could_collide[f.rows]) < FEWEST_UNCOLLIDED
        ]
        fit = TablesFit("", self._shared_as_predicted(), tuple(may_be_collisions))
        unproven = [*may_be_collisions, *self._unsure(above)] if fit.borne_out else above
        return fit, [replace(fault, confirmed=False) if fault in unproven else fault for fault in faults]

    def _flaw(self) -> str:
        return "" if self.fabric.forwarding else why_unusable(self.fabric.topology)

    def _unsure(self, faults: Sequence[Fault]) -> Sequence[Fault]:
        """Stale tables that only put the same routes on other cables fit every flow."""
        tables = self.fabric.topology.tables
        return [] if tables and tables.read_again else faults

    def _arrived_with_no_route(self) -> str:
        fabric, seen = self.fabric, self._seen
        rows = np.flatnonzero(seen.counts & ~seen.dead & ~seen.local)
        rows = rows[~fabric.hops_of(seen.src[rows], seen.dst[rows], seen.source_port[rows]).arrived]
        if not len(rows):
            return ""
        src, dst = (fabric.names[end[rows[0]]] for end in (seen.src, seen.dst))
        return f"they have no route from {src} to {dst}, yet the traffic arrived"

    def _beat_a_cable(self) -> str:
        links, loads = self._links, loads_of(self._seen, self._links)
        load = np.nan_to_num(loads.carried / links.gbytes_per_s[loads.link]) * (loads.n_flows > 1)
        if load.max(initial=0) <= _FAR_OVER and np.count_nonzero(load > tuning.OVER_LINE_RATE) < 2:
            return ""
        over = links.cables_of(loads.link[load > tuning.OVER_LINE_RATE])
        worst = cable_name(self.fabric, int(links.cables_of(loads.link[[np.argmax(load)]])[0]))
        return (
            f"by them {counted(len(over), 'cable')} carried more than the line rate ({worst}: "
            f"{load.max():.0%}), so {self._why_wrong} or routing is adaptive"
        )

    def _collided_everywhere(self) -> str:
        """Look for a mass of seeming collisions, on links that were all fast at other times."""
        seen, uses = self._seen, self._seen.uses
        cleared = total(uses.link, ~seen.under[uses.flow], self._links.size) > 0
        odd = self._could_collide & ~seen.crowded & (total(uses.flow, ~cleared[uses.link], len(seen)) == 0)
        return self._slowed_each_other(odd) if self._are_many(odd, _PLAIN_SHARE) else ""

    def _collided_beside(self, faults: Sequence[Fault]) -> str:
        """Look for seeming collisions that no fault explains, too many or too regular to be outliers."""
        seen, odd = self._seen, self._could_collide & ~self._seen.crowded
        # Routes that crowd onto a few switches look just like a fault of all of them.
        whole = [f for f in faults if f.kind == "cluster" and lies_between_switches(self.fabric, f)]
        parts = (f for f in faults if f.kind != "path" or lies_between_switches(self.fabric, f))
        for fault in (f for f in parts if f not in whole):
            steady = fault.cause is None or self._is_no_collision(fault.cause.best)
            if steady or np.mean(self._could_collide[fault.rows]) < tuning.MOST:
                odd[fault.rows] = False
        uses = np.flatnonzero(odd[seen.uses.flow] & (seen.uses.link >= self._links.first_trunk))
        flow = seen.uses.flow[uses]
        # A long run has more chances, so recurrence is counted within each step.
        rounds = distinct(dense(combine(seen.uses.link[uses], seen.step[flow]))[0], seen.round[flow], 1)
        recurring = (
            np.count_nonzero(rounds >= _RECURRING) > self._odd_hops * 2 * self.fabric.between_switches.sum()
        )
        return self._slowed_each_other(odd) if recurring or self._are_many(odd, _MANY_SHARE) else ""

    def _is_no_collision(self, best: Hypothesis) -> bool:
        return best.steady

    def _are_many(self, flows: Bools, share: float) -> bool:
        across = np.count_nonzero(self._seen.counts & (self._seen.n_trunks > 0))
        return bool(flows.sum() >= max(_MANY, share * across))

    def _shared_as_predicted(self) -> bool:
        """Tell whether some cables were overbooked. Had their flows not shared them, that is a misfit."""
        seen, links, uses = self._seen, self._links, self._seen.uses
        own = np.flatnonzero(uses.hashed & ~seen.dead[uses.flow])
        slot, size = dense(combine(seen.round[uses.flow[own]], uses.link[own]))
        alone = total(slot, seen.healthy[uses.flow[own]] / links.gbytes_per_s[uses.link[own]], size)
        return bool(np.count_nonzero(alone > _OVERBOOKED) >= FEWEST_UNCOLLIDED)

    def _slowed_each_other(self, flows: Bools) -> str:
        return (
            f"{counted(int(flows.sum()), 'flow')} that they keep apart slowed each other, so "
            f"{self._why_wrong} or other jobs use the fabric"
        )


class TracesCheck(TablesCheck):
    """The flows of some steps, held against the traces that they were steered by."""

    fabric: TracedFabric
    _why_wrong = "the switches hash data otherwise than probes,"
    _odd_hops = 0.01
    """Another hash would show everywhere, and traces are read twice."""

    def _flaw(self) -> str:
        fabric = self.fabric
        if fabric.flaw:
            return fabric.flaw
        # A cable that died on the way back would get the blame put on those on the way out.
        seen, traces = self._seen, fabric.traces
        lost = fabric.rows_of(seen.src[seen.dead], seen.dst[seen.dead], seen.source_port[seen.dead])
        lost = lost[lost >= 0]
        back = fabric.rows_of(traces.dst[lost], traces.src[lost], traces.peer_port[lost])
        return "a route died during the run" if fabric.fell_silent[np.r_[lost, back]].any() else ""

    def _is_no_collision(self, best: Hypothesis) -> bool:
        """A hash that the probes do not match would spare some of a cable's flows."""
        return best.persistent

    def _unsure(self, faults: Sequence[Fault]) -> Sequence[Fault]:
        fabric, wiring = self.fabric, self.fabric.wiring
        several = self._links.trunk_of_hop[np.tile(wiring.bundled, 2)]

        def is_unsure(fault: Fault) -> bool:
            # Flows may have been lost further on, in a part that never answered and that no file names.
            if not fault.measured and fabric.unnamed and not fabric.complete:
                return True
            # Where addresses were matched by their order, only the way up a cable is certain.
            guessed = wiring.guessed and fault.direction == "rx"
            return fault.kind == "cable" and bool(guessed or np.isin(fault.links, several).any())

        return list(filter(is_unsure, faults)) if fabric.read_again else faults

    def _shared_as_predicted(self) -> bool:
        """Tell whether flows that were put on one cable lost by it. Its speed need not be known."""
        seen, uses = self._seen, self._seen.uses
        own = np.flatnonzero((uses.link >= self._links.first_trunk) & ~seen.dead[uses.flow])
        flow = uses.flow[own]
        slot, size = dense(combine(seen.round[flow], uses.link[own]))
        speed = self._links.gbytes_per_s[uses.link[own]]
        speed = np.where(np.isnan(speed), seen.healthy[flow], speed)
        overbooked = total(slot, seen.healthy[flow] / speed, size) > _OVERBOOKED
        carried, alone = (total(slot, rate[flow], size)[overbooked] for rate in (seen.rate, seen.healthy))
        shared = carried < _SHARED * alone
        return bool(shared.sum() >= FEWEST_UNCOLLIDED and shared.mean() >= tuning.NOMINAL)
