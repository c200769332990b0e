"""Reshape a diagnosis by the forwarding tables: no flows collide, and every routed cable is filled."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from topodiag.schedule.rounds import Round
from topodiag.schedule.routed_round import RoutedRound
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes.survey import survey_of

_FILLINGS = 2
"""Each direction of a cable should be full in this many rounds, since one slow flow may be a passing dip."""


def filling_every_cable(
    fabric: Fabric, endpoints: Sequence[int], rounds: Sequence[Round], seed: int
) -> list[Round]:
    """Keep each round's pairs as far as they do not collide, and give the rest the cables least tested.

    So the rounds still load whole leaves where the routes allow it, which is what the diagnosis goes by if
    the tables prove wrong. In the second half, the cables that have fallen behind come before those pairs.
    """
    survey, members, rng = survey_of(fabric, endpoints), np.array(endpoints, int), np.random.default_rng(seed)
    routed = np.flatnonzero(survey.routed)
    filled, reshaped = np.zeros(len(survey.routed), int), []
    for number, round_ in enumerate(rounds):
        own = RoutedRound(fabric, survey, members, rng)
        # Those with the fewest routes have the fewest chances.
        order = routed[np.lexsort((rng.random(len(routed)), survey.load[routed], filled[routed]))]
        due = int(2 * _FILLINGS * number / len(rounds)) + 1 - _FILLINGS
        for times in range(due):
            own.fill(order[filled[order] == times])
        own.add_pairs(round_.groups)
        for times in np.unique(filled[order]).tolist() if round_.role == "spine" else ():
            own.fill(order[filled[order] == times])
        filled += own.full
        reshaped.append(replace(round_, groups=tuple(own.pairs)))
    return reshaped
