"""The smallest loss that a run would have reported, 19 times in 20, by the scores that judge it.

Each kind of part is represented by its least exposed member, and trunks by the less visible way of
losing capacity: cables that are slow, or cables that are gone and routed around.
"""

from bisect import bisect_left

import numpy as np

from topodiag.analysis.analyzers.bandwidth_coverage import Sides, least_load
from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.collisions import trunk_limit
from topodiag.analysis.diagnosis.diagnose import Diagnosis
from topodiag.analysis.diagnosis.parts import (
    ALL_TRUNKS,
    CABLE,
    ENDPOINT,
    LEAF,
    NODE,
    RAIL,
    UPLINKS,
    UPPER_SWITCH,
)
from topodiag.arrays import Ints, highest, quantile_of, total
from topodiag.topology.routes import links_of

_SCATTER_OF_A_GAIN = 1.5
"""The standard deviation of one flow's score, with the flows in a fault's own tails."""
_LEVELS = -np.arange(1, 300) / 100
_PARTS_TRIED = 8
_QUIET = 0.0125
"""With more scatter than this, leaves may differ for good by as much as a loss within the thresholds."""
_FEWEST_LEAVES = 4
"""With fewer, a small loss on one leaf touches so many flows that it passes for the tier's design."""


def smallest_losses(diagnosis: Diagnosis, sides: Sides) -> dict[str, float]:
    """Return, by kind of part, the share of its bandwidth that it would have had to lose."""
    if not (~diagnosis.seen.under[sides.flow]).any():
        return {}
    model = _Sensitivity(diagnosis)
    left = model.of_hosts(sides) | model.of_trunks() | model.of_cables()
    return {kind: float(np.ceil(100 * (1 - share)) / 100) for kind, share in left.items() if share > 0}


class _Sensitivity:
    """Its methods return the largest share that a part could have left and be reported; 0 for none."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis, self.seen, self.parts = diagnosis, diagnosis.seen, diagnosis.scorer.parts
        self.noise, self.links, seen = diagnosis.scorer.noise, links_of(diagnosis.fabric), diagnosis.seen
        self.network = np.flatnonzero(seen.counts & ~seen.local & np.isfinite(seen.healthy))
        self.retested = diagnosis.launch.command != "analyze"
        self.scatter = float(self.noise.scatter[self.network[0]])
        self.warn = float(seen.warn[self.network].min())
        # Where a fault would slow every flow, only the line rate is left to go by.
        by_line = diagnosis.fabric.topology.marks.line_warn * seen.line / seen.healthy
        self.by_line = float(np.nan_to_num(by_line[self.network]).min())
        fine = seen.level[self.network[~seen.under[self.network]]]
        self.lucky = max(quantile_of(fine, 0.97), tuning.SURE * self.scatter)
        """How far above its level one pair may read."""

    def _visible(self, threshold: float, flows: Ints, weight: float, cost: float) -> float:
        """Return the slightest limit on these flows that would score, and be under a threshold."""
        if not threshold or not len(flows):
            return 0
        margin = self.lucky / np.sqrt(weight) + self.scatter / 2
        top = min(np.log(threshold) - margin, -(tuning.SLOW_SCATTERS + tuning.SURE) * self.scatter)
        levels = np.r_[top, _LEVELS[top > _LEVELS]]
        gain = np.log(self.noise.peak[flows[0]] / self.noise.at(levels, flows)) - 1
        score = weight * gain - tuning.SURE * _SCATTER_OF_A_GAIN * np.sqrt(weight) - cost - tuning.LEVEL_COST
        return float(np.exp(levels[score >= tuning.PROOF].max(initial=-np.inf)))

    def of_hosts(self, sides: Sides) -> dict[str, float]:
        """Return the shares for the parts that hold NICs."""
        seen, flow, parts = self.seen, sides.flow, self.parts
        # A flow that could collide shows a loss if it is then retested alone, or if none around it collided.
        quiet = total(seen.round, seen.collided, 0)[seen.round[flow]] == 0
        shows = ~seen.under[flow] & (~seen.crowded[flow] | quiet | self.retested)
        offered = sides.best(sides.offered * shows)
        blamed = np.concatenate([np.zeros(0, int), *(fault.endpoints for fault in self.diagnosis.faults)])
        tested = np.setdiff1d(np.flatnonzero(np.isfinite(offered)), blamed)
        if not len(tested):
            return {}
        full = shows & (sides.offered >= tuning.NOMINAL * offered[sides.side // 2])
        count = total(sides.side[full], None, sides.size).reshape(-1, 2)[tested]
        side = 2 * tested[count.min(axis=1).argmin()] + count[count.min(axis=1).argmin()].argmin()
        flows, left = flow[full & (sides.side == side)], {}
        for kind in (ENDPOINT, NODE, LEAF, RAIL):
            if len(members := np.flatnonzero(parts.of_kind(kind))):
                widest = members[np.argmax(np.diff(parts.ways[0].indptr)[members])]
                most = np.isin(self.network, self.diagnosis.scorer.flows(widest)).mean() > tuning.MOST
                threshold = self.by_line if most else self.warn
                # Short of proof, a pair that stays slow is still listed with both its ends.
                listed = min(threshold, np.exp(-tuning.SLOW_SCATTERS * self.scatter)) * np.exp(
                    -self.lucky - self.scatter
                )
                proven = self._visible(threshold, flows, len(flows), parts.cost[widest] + tuning.CHOICE_COST)
                left[kind.finding] = (proven or listed * (len(flows) > 0)) * min(1.0, offered[tested].min())
        if (np.bincount(self.links.port_endpoint) > 1).any():  # the other plane may take up a leaf's traffic
            left.pop(LEAF.finding, None)
        return left

    def of_cables(self) -> dict[str, float]:
        """Return the share for one cable between switches. One that is slow in its rounds gets retests."""
        if not (load := least_load(self.diagnosis)):
            return {}
        cost = self.parts.cost[self.parts.of_kind(CABLE)].max() + tuning.CHOICE_COST
        flows = self.network[(self.seen.n_links[self.network] > 0) & ~self.seen.crowded[self.network]]
        n_flows = 2 * tuning.FEWEST_ROUNDS
        return {"cable": load * self._visible(self.warn, flows[:n_flows], n_flows, cost)}

    def of_trunks(self) -> dict[str, float]:
        """Return the shares for one leaf's uplinks, and for all leaves' at once."""
        parts, links, loads = self.parts, self.links, self.diagnosis.loads
        leaves = np.array(
            [part for part in np.flatnonzero(parts.of_kind(UPLINKS)).tolist() if parts.is_leaf_uplinks(part)],
            int,
        )
        if not len(leaves) or not np.isfinite(loads.offered).any():
            return {}
        fullest = np.maximum(highest(loads.link, np.nan_to_num(loads.offered), links.size), 0)
        load = np.min([way[leaves] @ fullest / np.diff(way.indptr)[leaves] for way in parts.ways], axis=0)
        leaves = leaves[np.argsort(load, kind="stable")]
        tried = np.unique(leaves[np.linspace(0, len(leaves) - 1, _PARTS_TRIED).astype(int)]).tolist()
        under_load = bool(self.seen.from_load[self.network].any())
        # One leaf of two, like all at once, slows every flow that crosses: only lone flows set a standard.
        everywhere = (
            min(
                self.warn,
                tuning.HEALTHY_SPREAD
                * self.by_line
                / self.diagnosis.fabric.topology.marks.line_warn
                * tuning.NOMINAL,
            )
            if under_load
            else self.warn
        )
        if under_load and not self.retested:
            everywhere = self.by_line
        slight = (
            len(leaves) >= _FEWEST_LEAVES
            and not under_load
            and self.diagnosis.fabric.topology.routing == "adaptive"
        )
        slight &= self.scatter < _QUIET
        one = 1.0 if slight else self.warn if len(leaves) > 2 else everywhere
        left = {"uplinks": min(self._of_uplinks(part, part, one) for part in tried)}
        spines = [
            part
            for part in np.flatnonzero(parts.of_kind(UPPER_SWITCH, ALL_TRUNKS)).tolist()
            if parts.is_whole_network(part)
        ]
        if spines and (links.tier > 1).any():
            left["spine"] = min(self._of_uplinks(spines[0], part, everywhere) for part in tried)
        return left

    def _slowed(self, part: int, threshold: float) -> float:
        """Return the share for uplinks whose cables are all slower, in the direction that shows less."""
        seen, loads, left = self.seen, self.diagnosis.loads, []
        for way in (0, 1):
            links = self.parts.links(part, (way,))
            flows = self.diagnosis.scorer.flows(part, (way,))
            if self.diagnosis.fabric.topology.routing == "adaptive":
                rows = np.flatnonzero(np.isin(loads.link, links))
                offered = highest(loads.round[rows], np.nan_to_num(loads.offered[rows]), seen.round[-1] + 1)[
                    seen.round[flows]
                ]
            else:  # each flow feels the one cable that it is on
                flows = flows if self.retested and seen.crowded[flows].all() else flows[~seen.crowded[flows]]
                flows = flows[~seen.spread[flows]]
                offered = np.nan_to_num(
                    seen.line[flows] / self._legs(flows) / self.links.slowest_cable[links].max()
                )
            flows = flows[offered >= tuning.NOMINAL * offered.max(initial=0)]
            weight = np.sqrt(np.unique(seen.round[flows], return_counts=True)[1]).sum()
            weight *= 1 + (self.retested and len(np.unique(seen.round[flows])) < tuning.FEWEST_ROUNDS)
            cost = self.parts.cost[part] + 2 * tuning.CHOICE_COST
            least = offered[offered >= tuning.NOMINAL * offered.max(initial=0)].min(initial=1)
            left.append(self._visible(threshold, flows, float(weight), cost) * min(1.0, least))
        return min(left)

    def _by_total(self, part: int, leaf: int) -> tuple[float, float]:
        """Return the shares of a leaf's uplinks, and of their speed, at which `part`'s total is short."""
        own, loads, seen = self.parts.links(leaf, (0,)), self.diagnosis.loads, self.seen
        cables = int(self.links.n_cables[own].sum())
        if self.diagnosis.fabric.topology.routing == "adaptive" or cables == 1 or self.links.exact:
            return 1, 0
        found, flows = self.diagnosis.totals.total(part), self.diagnosis.scorer.flows(leaf, (0,))
        if found is None or not len(flows):
            return 0, 0
        n_flows, legs = int(loads.n_flows[np.isin(loads.link, own)].max()), self._legs(flows).max()
        line = np.nanmin(seen.line[flows], initial=np.inf) / legs
        room = float(np.nan_to_num(self.links.slowest_cable[own].max() / line))
        queue_pairs = max(1, int(seen.queue_pairs[flows].min() // legs))
        healthy = trunk_limit(n_flows, cables, room, queue_pairs)
        # The other trunks on its way hold a flow back already, which hides some of the loss.
        others = int(np.median(seen.n_links[flows]) * (1 + seen.two_way[flows].any())) - 1

        def shows(cables_left: int, speed: float) -> bool:
            left = trunk_limit(n_flows, cables_left, room * speed, queue_pairs)
            return left.mean_share(healthy, others) <= found.reported * healthy.mean_share(healthy, others)

        left = bisect_left(range(1, cables), True, key=lambda n: not shows(n, 1))
        percent = bisect_left(range(1, 100), True, key=lambda n: not shows(cables, n / 100))
        return left / cables, percent / 100 * bool(seen.spread[flows].any())

    def _legs(self, flows: Ints) -> Ints:
        """Return how many leaves the sender of each flow is cabled to."""
        return np.asarray(np.bincount(self.links.port_endpoint, minlength=1)[self.seen.src[flows]])

    def _of_uplinks(self, part: int, leaf: int, threshold: float) -> float:
        """Return the share at which `part` shows a leaf's uplinks slow, or missing if that shows less."""
        missing, slow_in_total = self._by_total(part, leaf)
        return min(missing, min(slow_in_total, threshold) or self._slowed(leaf, threshold))
