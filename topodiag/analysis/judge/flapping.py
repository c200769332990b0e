"""Endpoints whose transfers fail now and then, with one partner after another."""

import numpy as np

from topodiag.analysis.judge.evidence import Evidence
from topodiag.analysis.judge.fault import Fault, direction_of, level_of
from topodiag.analysis.judge.grouping import distinct, split, total
from topodiag.analysis.judge.locate import with_history
from topodiag.analysis.judge.parts import partitions
from topodiag.analysis.judge.suspicion import other_end
from topodiag.arrays import Bools


def find_flapping(evidence: Evidence, unexplained: Bools, inside: bool) -> tuple[list[Fault], Bools]:
    """Blame an endpoint that failed with several partners, none of which failed with anyone else.

    Another tool's runs also die for reasons of their own, so there it must fail with a third of its partners.
    """
    dead = evidence.dead & unexplained
    explained = np.zeros(len(dead), bool)
    if not dead.any():
        return [], explained
    size, endpoint = evidence.fabric.n_endpoints, evidence.sides // 2
    partner, failed = other_end(endpoint), np.tile(dead, 2)
    partners = distinct(endpoint[failed], partner[failed], size)
    alone = failed & (partners[partner] == 1)
    blamed = distinct(endpoint[alone], partner[alone], size) >= 2
    if evidence.launch.command == "analyze":
        blamed &= (partners >= 3) & (3 * partners >= distinct(endpoint, partner, size))
    if inside:
        blamed &= total(endpoint[failed & np.tile(evidence.inside, 2)], None, size) > 0
    else:  # a dead downlink under fixed routes fails one endpoint with every partner outside its leaf
        blamed &= ~evidence.well_inside
    ends, smallest, faults = np.flatnonzero(failed & blamed[endpoint]), partitions(evidence)[-1], []
    for number, own in split(endpoint[ends]):
        rows, receiving = ends[own] % len(dead), ends[own] >= len(dead)
        direction = direction_of(evidence, rows, not receiving.all(), bool(receiving.any()))
        name = smallest.name(int(smallest.part_of[number]))
        fault = Fault(
            smallest.kind, name, level_of(evidence, rows), direction, rows, np.array([number]), inside
        )
        faults.append(fault if evidence.from_logs else with_history(evidence, fault))
        explained[rows] = True
    return faults, explained
