"""How likely each flow's rate is with no part at fault: from scatter, from outliers, or from collisions.

A flow runs at the lowest of the limits on it, so the limits are *competing risks*: each has a hazard at the
rate that was read, and hazards add. A cause explains a flow where its hazard outweighs all the others.
"""

import numpy as np
from scipy.special import expit

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.observations import DEAD, Observations
from topodiag.arrays import Bools, Floats, Ints, Ranked, quantile_of, running, total

_LOGISTIC_SCALE = np.sqrt(3) / np.pi
_DEVIATIONS_IN_QUARTILE = 0.6745
_WIDENINGS = 3


class Noise:
    """The hazards of a healthy fabric, estimated from the run itself. Columns are by flow."""

    def __init__(self, seen: Observations, outliers: bool) -> None:
        """`outliers`: a measurement is short enough to be one."""
        self._seen = seen
        self.scatter: Floats = np.where(
            seen.local, *(_scatter(seen, seen.local == local) for local in (True, False))
        )
        fine = seen.counts & (seen.level > -tuning.SLOW_SCATTERS * self.scatter)
        fast = seen.level[fine & (seen.level > tuning.SLOW_SCATTERS * self.scatter)]
        share = len(fast) / max(int(fine.sum()), 1)
        self._faster = (
            (min(float(share), 0.5), quantile_of(fast, 0.5)) if share > tuning.PRIOR_OUTLIERS else (0.0, 0.0)
        )
        self.reach = self._faster[1] + tuning.SURE * float(self.scatter.max(initial=0))
        """How far over its level a limit commonly lets a flow pass."""
        self.peak: Floats = self.limit(np.zeros(len(seen)), self.scatter)[1]
        self.slow: Bools = seen.counts & (seen.level < -tuning.SLOW_SCATTERS * self.scatter)
        self.uncollided: Bools = self.slow & ~seen.collided
        """It is slow in a way that no collision explains."""
        survival, density = self.limit(seen.level, self.scatter)
        self.steady: Floats = np.where(seen.collided, self._of_collisions(), density / survival)
        """The hazard of healthy links, collisions included."""
        self._class: Ints = 2 * (1 + seen.n_trunks) * seen.crowded + seen.local
        self._sampled = seen.counts & ~seen.retest
        self._exposure = tuning.PRIOR_FLOWS + total(self._class, self._sampled, 0)[self._class]
        # Where most flows collide, few are left to be shallow outliers.
        self._at_risk, rows = self._exposure.copy(), np.flatnonzero(seen.crowded & seen.counts)
        ranked = Ranked(self._class[rows], seen.level[rows])
        slower = running(self._sampled[rows[ranked.order]])
        self._at_risk[rows[ranked.order]] -= (
            slower[ranked.after(ranked.values - tuning.LEVEL_WINDOW / 2)] - slower[ranked.start]
        )
        self._prior_outliers = tuning.PRIOR_OUTLIERS * (1 if outliers else 0.1)
        again = seen.counts & seen.retest
        lasts = total(seen.pair, again & self.slow, 0) == np.maximum(total(seen.pair, again, 0), 1)
        self._passing = self.uncollided & self._sampled & ~lasts[seen.pair]
        self._weight, self._alike, self._in_round = np.zeros((3, len(seen)))
        self._lost = 0.0
        self._by_round = [
            np.bincount(seen.round, rows) for rows in (seen.counts, self.uncollided & seen.under)
        ]
        self.rate = np.zeros(len(seen))
        """How often flows like it are outliers."""

    def limit(self, excess: Floats, scatter: Floats | float) -> tuple[Floats, Floats]:
        """Return the chance that a limit lets a flow pass this far over its level, and the density there.

        The limit is logistic around its level, with a wider logistic for its tails and, where the run has
        pairs that are faster for good, one for those.
        """
        faster, by = self._faster
        mixture = [
            (tuning.TAIL_SHARE, 0.0, np.maximum(scatter, tuning.TAIL_SCATTER)),
            (1 - tuning.TAIL_SHARE - faster, 0.0, scatter),
        ]
        if faster:
            mixture.append((faster, by, scatter))
        survival, density = np.zeros((2, *excess.shape), np.float32)
        for share, centre, width in mixture:
            slope = np.asarray(1 / (_LOGISTIC_SCALE * width), np.float32)
            above = expit((centre - excess) * slope)
            survival += share * above
            density += share * slope * above * (1 - above)
        return np.maximum(survival, tuning.STRAY), density

    def _of_collisions(self) -> Floats:
        """Let a flow that may have collided count only by how few of its round were as slow.

        Fixed routes repeat their collisions, so under them it does not count at all.
        """
        seen, hazard = self._seen, np.full(len(self._seen), np.inf)
        rows = np.flatnonzero(seen.counts & seen.crowded & (seen.blind | seen.at_random))
        ranked = Ranked(seen.round[rows], seen.level[rows])
        rows = rows[ranked.order]
        as_slow = (ranked.after(ranked.values + tuning.LEVEL_WINDOW / 2) - ranked.start) / (
            ranked.end - ranked.start
        )
        # Retests pick slow flows, but run lighter than the quietest fixed rounds.
        fixed, collided = (
            ~seen.retest[rows],
            total(seen.round[rows], seen.collided[rows], 0)[seen.round[rows]],
        )
        if fixed.any() and (light := ~fixed & seen.blind[rows]).any():
            quiet = np.sort(ranked.values[fixed & (collided <= quantile_of(collided[fixed], 0.25))])
            as_slow[light] = (np.searchsorted(quiet, ranked.values[light] + tuning.LEVEL_WINDOW / 2) + 1) / (
                len(quiet) + 1
            )
        hazard[rows] = 2 * self.peak[rows] * as_slow
        return hazard

    def count_outliers(self, unexplained: Floats) -> None:
        """Estimate the outliers again, given the share of each flow that no cause explains."""
        seen, self._weight = self._seen, self._passing * unexplained
        rows = np.flatnonzero(self.uncollided)
        self._alike[rows] = _alike(self._class[rows], seen.level[rows], self._weight[rows])[0]
        # A brief disturbance slows many flows of one round together.
        in_round = _alike(seen.round[rows], seen.level[rows], self._weight[rows])[0] - self._weight[rows]
        flows = tuning.PRIOR_FLOWS_OF_A_ROUND + np.bincount(seen.round, seen.counts)[seen.round[rows]]
        self._in_round[rows] = in_round / flows
        self.rate = total(self._class, self._weight, 0)[self._class] / self._exposure
        self._lost = float(self._weight[seen.dead].sum())

    def holds_most_losses(self, rows: Ints) -> bool:
        """Tell whether most of the lost transfers that no cause explains are among these flows."""
        return bool(self._weight[rows] @ self._seen.dead[rows] >= tuning.MOST * self._lost)

    def in_slow_rounds(self, rows: Ints, flows: Ints) -> Bools:
        """Tell which of a part's slow flows lie in rounds that may have been slow as a whole.

        A round was not, if most of its flows were not the part's and hardly any of those were slow.
        """
        rounds, (n_flows, n_slow) = self._seen.round, self._by_round
        own, own_slow = (
            np.bincount(rounds[flows], of)[rounds[rows]]
            for of in (None, self.uncollided[flows] & self._seen.under[flows])
        )
        return np.asarray((2 * own > n_flows[rounds[rows]]) | (own_slow < tuning.MOST * n_slow[rounds[rows]]))

    def outliers(
        self, rows: Ints, own_share: Floats | float = 0, whole_rounds: Bools | bool = True
    ) -> Floats:
        """Return the hazard of an outlier for some slow flows.

        `own_share` is how much of the outliers like each to leave out, as those of the part being scored.
        """
        alike = (self._alike[rows] - self._weight[rows]) * (1 - own_share)
        share = (
            np.maximum(alike, 0) + self._prior_count(self._seen.level[rows], self._seen.crowded[rows])
        ) / self._at_risk[rows]
        return np.asarray(
            np.maximum(share, self._in_round[rows] * (own_share < 1) * whole_rounds) / tuning.LEVEL_WINDOW
        )

    def own_share(self, rows: Ints, flows: Ints) -> Floats:
        """Let each of a part's slow flows count only those before it as outliers, as in Pólya's urn.

        That lapses as its `flows` become all of their class, for then its fault and the outliers are one.
        """
        n_flows = np.bincount(self._class[flows], self._sampled[flows])[self._class[rows]]
        later = _alike(self._class[rows], self._seen.level[rows], self._weight[rows])[1] - self._weight[rows]
        return np.asarray(
            np.maximum(1 - n_flows / self._exposure[rows], 0)
            * later
            / np.maximum(self._alike[rows] - self._weight[rows], 1e-9)
        )

    def own_share_of_a_few(self, rows: Ints) -> Floats:
        """Return about what `own_share` would for a part with a handful of slow flows."""
        return np.asarray(np.minimum(1 - 1 / np.e, tuning.FEWEST_ROUNDS / np.maximum(self._alike[rows], 1)))

    def at(self, levels: Floats, flows: Ints) -> Floats:
        """Return the hazard that some flows would meet, were they all slowed to each of these levels."""
        row = flows[0]
        passing = np.flatnonzero((self._weight > 0) & (self._class == self._class[row]))
        near = np.abs(self._seen.level[passing] - levels[:, None]) < tuning.LEVEL_WINDOW / 2
        alike = (
            near @ self._weight[passing]
            + len(flows) / np.e
            + self._prior_count(levels, self._seen.crowded[row])
        )
        survival, density = self.limit(levels, self.scatter[row])
        return np.asarray(density / survival + alike / self._exposure[row] / tuning.LEVEL_WINDOW)

    def _prior_count(self, levels: Floats, crowded: Bools) -> Floats:
        """Shallow outliers are the commonest, real collisions are untidy, and a lost transfer is rare."""
        depth = np.where(levels == DEAD, 0.02, np.exp(np.maximum(levels, -3))) * (1 + crowded)
        return np.asarray(tuning.PRIOR_FLOWS * self._prior_outliers * tuning.LEVEL_WINDOW * depth)


def _scatter(seen: Observations, rows: Bools) -> float:
    """Return the standard deviation of healthy flows, from their quartiles.

    It starts from the flows near the top, and widens, so that a mild fault of many flows stays out of it.
    """
    rows = rows & seen.counts & ~seen.collided
    levels = seen.level[rows & ~seen.loaded if 4 * (rows & ~seen.loaded).sum() > rows.sum() else rows]
    scatter = 2 * tuning.SCATTER_RANGE[0]
    for _ in range(_WIDENINGS):
        if len(near := levels[np.abs(levels) < tuning.SLOW_SCATTERS * scatter]):
            lower, middle, upper = (quantile_of(near, share) for share in (0.25, 0.5, 0.75))
            spread = min(middle - lower, (upper - lower) / 2) / _DEVIATIONS_IN_QUARTILE
            scatter = float(np.clip(spread, *tuning.SCATTER_RANGE))
    return scatter


def _alike(keys: Ints, levels: Floats, weights: Floats) -> Floats:
    """Return for each row the weight of its group near its level, and that of those sorted at or after it."""
    ranked, result = Ranked(keys, levels), np.empty((2, len(keys)))
    sums = running(weights[ranked.order])
    low, high = (sums[ranked.after(ranked.values + side * tuning.LEVEL_WINDOW / 2)] for side in (-1, 1))
    result[:, ranked.order] = high - low, high - sums[:-1]
    return result
