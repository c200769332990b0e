"""Raw verbs are held closer to the line rate than NCCL is."""

from dataclasses import replace

import numpy as np
import pytest

from tests.analysis.runs import FABRIC, ids, launch_of, one_step, result_of
from topodiag import to_dict
from topodiag.analysis.thresholds import MTU_SETTING, marks_for
from topodiag.journal.records import PairRound
from topodiag.topology.model import Marks


@pytest.mark.parametrize(
    ("transport", "mtu_bytes", "share", "found"),
    [
        ("nccl", 4096, 0.80, []),
        ("rdma", 4096, 0.80, [("cluster", "fail")]),
        ("rdma", 4096, 0.86, [("cluster", "warn")]),
        ("rdma", 1024, 0.86, []),
        ("rdma", 4096, 0.91, []),
    ],
)
def test_a_cluster_that_is_slow_everywhere_is_held_to_what_headers_leave(transport, mtu_bytes, share, found):
    records = [
        replace(record, gbytes_per_s=np.minimum(record.gbytes_per_s, share * FABRIC.line_gbytes_per_s[0]))
        if isinstance(record, PairRound) and record.profile != "local"
        else record
        for record in one_step(transport=transport, settings={MTU_SETTING: mtu_bytes})
    ]
    assert [(finding.kind, finding.severity) for finding in result_of(records).findings] == found


def test_a_healthy_fabric_passes_and_the_result_gives_the_thresholds_that_were_applied():
    result = result_of(one_step(transport="rdma", settings={MTU_SETTING: 4096}))
    assert ids(result) == []
    assert to_dict(result)["marks"] == {
        "peer_warn": 0.9,
        "peer_fail": 0.8,
        "line_warn": 0.88,
        "line_fail": 0.83,
    }


@pytest.mark.parametrize(
    ("given", "applied"),
    [
        ((0.95, 0.92), (0.95, 0.92)),
        ((0.8, 0.72), (0.88, 0.83)),
        ((0.6, 0.5), (0.6, 0.5)),
        ((0.72, 0.7), (0.72, 0.72)),
    ],
)
def test_a_topology_may_ask_for_more_or_for_less_than_the_defaults(given, applied):
    launch = launch_of(transport="rdma", settings={MTU_SETTING: 4096})
    marks = marks_for(Marks(line_warn=given[0], line_fail=given[1]), launch)
    assert (marks.line_warn, marks.line_fail) == applied
