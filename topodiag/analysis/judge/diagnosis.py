"""Explain the slow flows with as few causes as the evidence allows."""

from dataclasses import dataclass

import numpy as np

from topodiag.analysis.judge.evidence import Evidence
from topodiag.analysis.judge.fault import Fault, Level
from topodiag.analysis.judge.flapping import find_flapping
from topodiag.analysis.judge.locate import locate
from topodiag.analysis.judge.parts import measured_endpoints
from topodiag.analysis.judge.paths import PairVerdict, judge_pairs
from topodiag.analysis.judge.samples import Samples, pair_keys
from topodiag.analysis.judge.uplinks import UplinkVerdict, judge_uplinks
from topodiag.analysis.judge.weighing import is_local, local_evidence, network_evidence
from topodiag.arrays import Bools
from topodiag.journal.records import Launch
from topodiag.topology.fabric import Fabric

_HOLDS_NICS = ("endpoint", "node", "switch", "rail")


@dataclass(frozen=True)
class Diagnosis:
    """The causes found in one medium."""

    evidence: Evidence
    faults: list[Fault]
    weak: Bools
    pairs: PairVerdict
    uplinks: UplinkVerdict


def diagnose(fabric: Fabric, launch: Launch, samples: Samples) -> list[Diagnosis]:
    """Diagnose the network and the links inside nodes, each where it has flows."""
    local = is_local(fabric, samples)
    media: list[Diagnosis] = []
    for weigh, rows in ((network_evidence, ~local), (local_evidence, local)):
        if rows.any():
            evidence = weigh(fabric, launch, samples.select(rows))
            media.append(_explain(evidence, _lost_with_a_nic(evidence, media[0].faults if media else [])))
    return media


def _lost_with_a_nic(evidence: Evidence, network_faults: list[Fault]) -> Bools:
    """Tell which lost transfers inside a node may have gone through a NIC that is known to be dead."""
    dead = _through(evidence, [f for f in network_faults if not f.level.measured and f.kind in _HOLDS_NICS])
    on_no_known_link = evidence.reference.warn == 0
    return np.asarray((dead | dead[evidence.reverse]) & evidence.dead & on_no_known_link)


def _explain(evidence: Evidence, known: Bools) -> Diagnosis:
    """Explain the slow flows, but for those with a `known` cause in another medium."""
    faults = [] if known.all() else _slow_cluster(evidence)
    unexplained = ~evidence.dead if faults and evidence.dead.all() else ~known

    def blame_hosts(inside: bool) -> None:
        for spells in (False,) if evidence.from_logs else (False, True):
            accept(*locate(evidence, unexplained.copy(), spells, inside))
        accept(*find_flapping(evidence, unexplained, inside))

    def accept(found: list[Fault], explained: Bools) -> None:
        faults.extend(found)
        unexplained[explained] = False

    # What shows inside a leaf cannot be the uplinks, and what only shows outside it may be.
    blame_hosts(inside=True)
    hosts = ~unexplained
    uplinks = judge_uplinks(
        evidence, unexplained & ~_through(evidence, faults) & ~_between_slow_nodes(evidence)
    )
    accept(uplinks.faults, uplinks.explained)
    if uplinks.faults:  # their flows had counted as dips, among which a slow host could hide
        blame_hosts(inside=True)
    if (evidence.telling & unexplained & ~evidence.inside).any() or not evidence.inside.any():
        blame_hosts(inside=False)
    pairs = judge_pairs(evidence, unexplained)
    shown = hosts | (~unexplained & evidence.telling)
    for fault in faults:
        shown[fault.rows] |= fault.level.fails or fault.kind != "uplinks"
    weak = pairs.weak | (evidence.slow & shown) | evidence.reference.slow_everywhere
    return Diagnosis(evidence, [*faults, *pairs.faults], weak, pairs, uplinks)


def _through(evidence: Evidence, faults: list[Fault]) -> Bools:
    """Tell which flows pass through a part that was slow all along, however they read."""
    slow = np.zeros((evidence.fabric.n_endpoints, 2), bool)
    for fault in faults:
        if fault.kind != "cluster" and not fault.remarks:
            slow[fault.endpoints, fault.ways] = True
    return np.asarray(slow.ravel()[evidence.sides].reshape(2, -1).any(axis=0))


def _between_slow_nodes(evidence: Evidence) -> Bools:
    """Tell which flows of a two-node job go a way that is slow inside the leaves too, so past no uplink."""
    node_of, samples = evidence.fabric.node_of, evidence.samples
    nodes, sender = np.unique(node_of[samples.src], return_inverse=True)
    if len(np.union1d(nodes, node_of[samples.dst])) != 2:
        return np.zeros(len(samples), bool)
    inside, slow = (np.bincount(sender, evidence.inside & rows) for rows in (True, evidence.slow))
    return np.asarray((slow > 0.75 * inside)[sender])


def _slow_cluster(evidence: Evidence) -> list[Fault]:
    """Report that everything is equally far under its line rate, or that nothing finished at all."""
    samples, topology = evidence.samples, evidence.fabric.topology
    rows = np.flatnonzero(evidence.reference.slow_everywhere)
    if len(rows):
        row = rows[np.argsort((evidence.reference.healthy / evidence.line)[rows])[len(rows) // 2]]
        measured, line = float(evidence.reference.healthy[row]), float(evidence.line[row])
        level = Level(measured, line, measured < topology.marks.line_fail * line)
    elif evidence.dead.all() and len(np.unique(pair_keys(samples.src, samples.dst))) > 1:
        rows, level = np.arange(len(samples)), Level(0, float(evidence.fair[0]), True)
    else:
        return []
    members = measured_endpoints(evidence)
    nodes = np.unique(evidence.fabric.node_of[members]).tolist()
    # Every flow between two nodes passes through both.
    candidates = tuple(topology.nodes[node].name for node in nodes) if len(nodes) == 2 else ()
    return [Fault("cluster", topology.name, level, None, rows, members, not candidates, candidates)]
