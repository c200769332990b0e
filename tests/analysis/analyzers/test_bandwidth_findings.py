"""Bandwidth that falls as messages grow."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from tests.analysis.runs import one_step, result_of
from topodiag.analysis.analyzers.bandwidth_findings import collapse_notices
from topodiag.importers.topology import parse_topology
from topodiag.journal.records import Key, Launch, PairRound
from topodiag.schedule.rounds import EXCHANGE, LOCAL, PINNED
from topodiag.topology.fabric import Fabric

SIZES = 2**22, 2**24, 2**26, 2**30
HEALTHY, COLLAPSED = (31, 42, 46, 47), (31, 42, 19, 2.3)


def analyzed(curve_of, n_nodes=4, transport="nccl", profile=PINNED):
    fabric = Fabric(parse_topology(f"nodes: n[1-{n_nodes}]\nrails: 1\nspeed: 400G", "pod"))
    rounds = []
    for number, pair in enumerate(combinations(range(n_nodes), 2)):
        *curve, (size, rates) = [
            (s, np.full(2, r, float)) for s, r in zip(SIZES, curve_of(pair), strict=True)
        ]
        flows = np.array(pair), np.array(pair[::-1]), rates, np.zeros(2, int)
        rounds.append(
            PairRound(Key(round=number), 0, EXCHANGE, "extra", *flows, profile, size, True, tuple(curve))
        )
    return collapse_notices(fabric, Launch(0, "bisection", transport, tuple(range(n_nodes))), rounds)


@pytest.mark.parametrize("n_nodes, candidates", [(2, ("n1", "n2")), (3, ()), (8, ())])
def test_a_collapse_of_every_pair_fails_the_cluster(n_nodes, candidates):
    (notice,) = analyzed(lambda _: COLLAPSED, n_nodes)
    assert (notice.level, notice.kind, notice.measured, notice.expected) == ("fail", "cluster", 2.3, 42)
    assert notice.candidates == candidates and "PFC and ECN" in notice.action


@pytest.mark.parametrize("n_nodes", [3, 8])
def test_one_nodes_collapse_is_not_the_clusters(n_nodes):
    (notice,) = analyzed(lambda pair: COLLAPSED if 1 in pair else HEALTHY, n_nodes)
    assert notice.level == "note" and "PFC and ECN" in notice.action


@pytest.mark.parametrize(
    "curve, options",
    [
        (HEALTHY, {}),
        ((31, 42, 4, 47), {}),
        ((400, 90, 48, 47), {}),
        ((31, 42, 46, 0), {}),
        ((20, 18, 9, 7), {"transport": "tcp"}),
        (COLLAPSED, {"profile": LOCAL}),
    ],
    ids=["healthy", "a dip that recovers", "buffered", "lost", "out of the host's cache", "not the network"],
)
def test_what_is_no_collapse(curve, options):
    assert analyzed(lambda _: curve, **options) == ()


def test_a_jobs_own_sweep_is_analyzed_too():
    def swept(record):
        if not isinstance(record, PairRound):
            return record
        rates = record.gbytes_per_s
        return replace(record, size_bytes=2**30, gbytes_per_s=rates / 10, curve=((2**24, rates),))

    (finding,) = result_of(list(map(swept, one_step(step="bisection")))).findings
    assert (finding.kind, finding.severity) == ("cluster", "fail") and "PFC and ECN" in finding.action
