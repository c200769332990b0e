"""What the flows of a round share, and what that leaves each of them."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.special import bdtr

from topodiag.analysis.judge.grouping import Ranked, combine, dense, lowest, row_of_highest, split, total
from topodiag.analysis.judge.samples import Samples
from topodiag.arrays import Bools, Floats, Ints
from topodiag.topology.fabric import Fabric
from topodiag.topology.tiers import Tier, tiers_of

_FILLING_PASSES = 8


@dataclass(frozen=True)
class Sharing:
    """A trunk is a set of parallel cables, in one direction and one round. A use is a flow on a trunk."""

    flow: Ints
    trunk: Ints
    """These two are by use, and the rest by trunk."""
    gbytes_per_s: Floats
    cables: Floats
    room: Floats
    """How many flows fit with no chance of a collision; infinity under adaptive routing."""

    @cached_property
    def n_flows(self) -> Floats:
        """Return the number of flows on each trunk."""
        return total(self.trunk, None, len(self.cables))

    def crowded(self, n_rows: int) -> Floats:
        """Return the number of trunks on which each flow could collide with others."""
        return total(self.flow, (self.n_flows > self.room)[self.trunk].astype(float), n_rows)

    def fair_rates(self, demand: Floats) -> Floats:
        """Share the trunks max-min fairly among flows that want `demand`."""
        known = np.isfinite(self.gbytes_per_s[self.trunk]) & np.isfinite(demand[self.flow])
        flow, trunk = self.flow[known], self.trunk[known]
        one_cable = np.where(np.isinf(self.room), np.inf, self.gbytes_per_s / self.cables)
        demand = np.minimum(demand, lowest(flow, one_cable[trunk], len(demand)))
        rate, left, size = demand.copy(), self.gbytes_per_s.copy(), len(self.cables)
        for _ in range(_FILLING_PASSES):
            share = left[trunk] / total(trunk, None, size)[trunk]
            rate[flow] = np.minimum(demand, lowest(flow, share, len(demand)))[flow]
            # A flow is settled by its own demand, or by a trunk that is the tightest for all its flows.
            tightest = lowest(trunk, rate[flow], size)[trunk] >= share * (1 - 1e-9)
            settled = rate >= demand
            settled[flow[tightest]] = True
            done = settled[flow]
            if done.all():
                break
            left -= total(trunk[done], rate[flow[done]], size)
            flow, trunk = flow[~done], trunk[~done]
        return rate

    def hashed_rates(self, line: Floats, points: Floats) -> Floats:
        """Return each flow's mean rate if it is hashed at random onto a cable at this many `points`."""
        n_flows, rate = self.n_flows, line.copy()
        uses = np.flatnonzero(((n_flows > self.room) & np.isfinite(self.gbytes_per_s))[self.trunk])
        worst = row_of_highest(self.flow[uses], (n_flows / self.gbytes_per_s)[self.trunk[uses]], len(line))
        rows = np.flatnonzero((worst >= 0) & np.isfinite(line))
        trunk = self.trunk[uses[worst[rows]]]
        speed = self.gbytes_per_s[trunk] / self.cables[trunk] / line[rows]
        cases = np.array([n_flows[trunk], self.cables[trunk], speed, points[rows]])
        for _, same in split(dense(_case_keys(cases))[0]):
            rate[rows[same]] *= _hashed_share(*cases[:, same[0]].tolist())
        return rate

    def collided(self, rate: Floats, healthy: Floats, line: Floats, unevenness: float) -> Bools:
        """Tell which flows could owe their rate to a collision.

        Flows that collide fill a cable between them, and none gets over `unevenness` times another.
        """
        slowed = (rate > 0) & (rate < 0.92 * healthy)
        uses = (self.n_flows > self.room)[self.trunk] & slowed[self.flow]
        flow, trunk = self.flow[uses], self.trunk[uses]
        ranked = Ranked(trunk, rate[flow])
        order = ranked.order()
        flow, trunk = flow[order], trunk[order]
        own = rate[flow]
        slower, company = ranked.below(trunk, own), ranked.below(trunk, unevenness * own)
        # A slower one may have had as much here, and lost it further on.
        filled = own * slower + ranked.sum_of_lowest(trunk, company) - ranked.sum_of_lowest(trunk, slower)
        cable = (self.gbytes_per_s / self.cables)[trunk] / line[flow]
        enough = filled >= np.where(np.isfinite(cable), 0.85 * cable, 0.5) * healthy[flow]
        result = np.zeros(len(rate), bool)
        result[flow[enough & (company > 1)]] = True
        return result


def _case_keys(cases: Floats) -> Ints:
    keys: Ints = np.zeros(cases.shape[1], np.int64)
    for column in cases:
        keys = combine(dense(keys)[0], np.rint(column * 16).astype(np.int64))
    return keys


@lru_cache(maxsize=4096)
def _hashed_share(n_flows: float, cables: float, speed: float, points: float) -> float:
    """Return the mean share of its line rate that the fullest of a flow's cables leaves it."""
    others = np.arange(int(n_flows))
    at_most = bdtr(others, int(n_flows) - 1, min(1.0, 1 / cables)) ** points
    return float(np.diff(at_most, prepend=0) @ np.minimum(1, speed / (others + 1)))


def find_sharing(fabric: Fabric, samples: Samples, line: Floats, by_node: bool) -> Sharing:
    """Find the trunks of every flow that finished. Where `line` is unknown, so are their speeds."""
    tiers, alive = tiers_of(fabric), samples.rate > 0
    sets = [_unknown_wiring(fabric, samples, alive)]
    for end in () if by_node else (samples.src, samples.dst):
        # Another tool's round can give one endpoint several flows.
        slot = dense(combine(samples.round, end))[0]
        rows = np.flatnonzero(alive & (np.bincount(slot)[slot] > 1))
        speed = fabric.line_gbytes_per_s[end[rows]]
        sets.append(_trunks(fabric, samples, line, rows, end[rows], speed, np.ones(len(rows))))
    for tier in tiers:
        src, dst = tier.group_of[samples.src], tier.group_of[samples.dst]
        rows = np.flatnonzero(alive & (src != dst))
        for group in (src[rows], dst[rows]):
            cables = np.maximum(tier.n_uplinks[group], 1)
            sets.append(_trunks(fabric, samples, line, rows, group, tier.gbytes_per_s[group], cables))
    sets.append(_common_spines(fabric, tiers[0], samples, line, alive))
    offsets = np.cumsum([0, *(len(found.cables) for found in sets)])
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(found, name) for found in sets]) for name in vars(sets[0])
    }
    columns["trunk"] += np.repeat(offsets[:-1], [len(found.flow) for found in sets])
    return Sharing(**columns)


def _trunks(
    fabric: Fabric,
    samples: Samples,
    line: Floats,
    rows: Ints,
    key: Ints,
    speed: Floats,
    cables: Floats | Ints,
) -> Sharing:
    """Gather rows with the same round and key onto a trunk; `speed` and `cables` are by row."""
    trunk, size = dense(combine(samples.round[rows], key))
    fastest = -lowest(trunk, -line[rows], size)
    speed = np.where(np.isfinite(fastest), lowest(trunk, speed, size), np.nan)
    cables = lowest(trunk, cables, size)
    room = np.full(size, np.inf) if fabric.topology.routing == "adaptive" else speed / cables / fastest
    return Sharing(rows, trunk, speed, cables, np.where(np.isfinite(speed), np.fmax(1, 1.001 * room), 1))


def undescribed(fabric: Fabric, src: Ints, dst: Ints) -> Bools:
    """Tell which pairs meet in wiring where any flow could share a cable with any other."""
    leaves, leaf = tiers_of(fabric)[0], fabric.leaf_of[src]
    first, second = leaves.group_of[src], leaves.group_of[dst]
    known = leaves.blameable[first] & leaves.blameable[second]
    return np.asarray(np.where(first == second, (leaf >= 0) & fabric.assumed[leaf], ~known))


def _unknown_wiring(fabric: Fabric, samples: Samples, alive: Bools) -> Sharing:
    """Give all the flows through the same undescribed wiring one trunk of unknown speed."""
    rows = np.flatnonzero(alive & undescribed(fabric, samples.src, samples.dst))
    backwards = (samples.exchange & (samples.src > samples.dst))[rows]
    trunk, size = dense(combine(samples.round[rows], 2 * fabric.island_of[samples.src[rows]] + backwards))
    return Sharing(rows, trunk, np.full(size, np.nan), np.ones(size), np.ones(size))


def _common_spines(fabric: Fabric, leaves: Tier, samples: Samples, line: Floats, alive: Bools) -> Sharing:
    """Hold two leaves that are cabled to different spines to the spines that both reach."""
    speed = fabric.cable_gbytes_per_s[leaves.cable]
    wiring = total(leaves.owner, speed * np.sqrt(leaves.far + np.pi), leaves.n_groups)
    src, dst = leaves.group_of[samples.src], leaves.group_of[samples.dst]
    rows = np.flatnonzero(alive & (np.abs(wiring[src] - wiring[dst]) > 1e-9 * wiring[src]))
    src, dst = src[rows], dst[rows]
    pair, size = dense(combine(src, dst))
    common = np.zeros(size)
    if size:
        first = row_of_highest(pair, pair, size)
        matrix = csr_array((speed, (leaves.owner, leaves.far)), shape=(leaves.n_groups, len(fabric.names)))
        common = np.ravel(matrix[src[first]].minimum(matrix[dst[first]]).sum(axis=1))
    own = total(leaves.owner, speed, leaves.n_groups)
    keep = (common[pair] > 0) & (common[pair] < 0.999 * np.minimum(own[src], own[dst]))
    share, src = common[pair[keep]] / own[src[keep]], src[keep]
    speed, cables = share * leaves.gbytes_per_s[src], share * leaves.n_uplinks[src]
    return _trunks(fabric, samples, line, rows[keep], pair[keep], speed, cables)
