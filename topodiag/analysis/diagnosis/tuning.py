"""The numbers that the diagnosis rests on, each with its reason. Scores are natural logarithms of odds."""

# How much evidence it takes

PROOF = 7.0
"""The score of a finding. By Markov's inequality, chance reaches it in under 1 healthy run of 1,000."""
SUSPICION = 0.0
"""The score at which a part is worth retests: it is as likely faulty as not."""
FAR_DOWN = -1.0
"""A level, 37% of healthy, under which outliers are rare."""
CANDIDATE_MARGIN = 6.0
"""A part that scores within this of the best, 400 to 1, stays a candidate."""
LEVEL_COST = 2.3
"""Paid for fitting how much a part has left: about ten levels can be told apart."""
CHOICE_COST = 1.0
"""Paid for each further choice that a hypothesis makes, such as one direction."""
DUTIES = (1.0, 0.6, 0.25, 1 / 16, 1 / 64, 1 / 256)
"""The shares of a part's flows that a fault may touch: all, a flaky part's, or one cable's of many."""
FEWEST_ROUNDS = 4
"""A slowdown that is over within fewer rounds may be a busy host, and only warns."""
SURE = 2.0
"""Standard deviations of margin in a claim of coverage, which leave a miss under 1 time in 20."""
MOST = 0.75
"""A statement holds for a set of flows or endpoints if it holds for this share of them."""

# How healthy flows scatter

HEALTHY_SPREAD = 0.87
"""The slowest healthy pair over the fastest, as seen on real clusters."""
NOMINAL = 0.9
"""The share of line rate to expect where no measurement shows what a healthy pair gives."""
SCATTER_RANGE = (0.01, 0.06)
"""Bounds on the standard deviation of a healthy flow's log rate, which is estimated from the run."""
TAIL_SHARE, TAIL_SCATTER = 0.15, 0.06
"""This share of flows scatters this widely, however quiet the rest."""
SLOW_SCATTERS = 3.0
"""A flow needs explaining when it is this many standard deviations low."""
STRAY = 1e-3
"""The chance that a flow beats the capacity of a link that it crossed: one fast flow all but clears it."""
PERSISTENT_DIFFERENCE = 0.09
"""Healthy tiers, and full links beside idle ones, may differ by this share for good."""
PRIOR_FLOWS, PRIOR_OUTLIERS = 200, 0.03
"""Before a run shows its own rate of outliers, it is taken to have had this many flows, at this rate."""
PRIOR_FLOWS_OF_A_ROUND = 20
"""The same for one round, so that a small round with a few slow flows does not pass for a slow round."""
LEVEL_WINDOW = 0.1
"""Outliers are counted as alike within this range of log rate."""
UNSTEADY = 0.1
"""The hazard of any low rate on a part that is known to be faulty, which need not keep to one level."""
PRONENESS = 3.0
"""A healthy part may have this many times the outliers of the rest, which a long run would prove."""

# How flows share links

EVEN_SHARING = 1.25
"""Flows that collide on a fabric that shares fairly differ by less than this factor."""
UNEVEN_SHARING = 6.0
"""Real transports can give one of two colliding flows this many times what the other gets."""
FILLED = 0.85
"""Flows that carry this share of a link between them have filled it."""
OVER_LINE_RATE = 1.1
"""Traffic above this share of a line rate did not take the path that the topology describes."""
TOTAL_DIFFERENCE = 0.02
"""Healthy trunks' totals differ by this share for good, from the shape of their rounds."""
