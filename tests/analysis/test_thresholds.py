"""Raw verbs are held closer to the line rate than NCCL is."""

from dataclasses import replace

import numpy as np
import pytest

from tests.analysis.runs import FABRIC, burn_in, ids, launch_of, one_step, result_of
from topodiag import to_dict
from topodiag.analysis.thresholds import MTU_SETTING, marks_for
from topodiag.journal.records import PairRound
from topodiag.simulate.shapes import Shape
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Marks

ONE_RAIL = Fabric(Shape(8, 1).build())


def slow_everywhere(fabric, share, step="diagnose", transport="rdma", mtu_bytes=4096):
    launch = launch_of(fabric, command=step, transport=transport, settings={MTU_SETTING: mtu_bytes})
    records = [
        replace(record, gbytes_per_s=np.minimum(record.gbytes_per_s, share * fabric.line_gbytes_per_s[0]))
        if isinstance(record, PairRound) and record.profile != "local"
        else record
        for record in burn_in(lambda _: (), steps=(step,), launch=launch, fabric=fabric)
    ]
    return result_of(records, fabric)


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
    result = slow_everywhere(ONE_RAIL, share, transport=transport, mtu_bytes=mtu_bytes)
    assert [(finding.kind, finding.severity) for finding in result.findings] == found


@pytest.mark.parametrize("step", ["bisection", "diagnose"])
@pytest.mark.parametrize("share", [0.5, 0.82])
def test_hosts_that_may_not_feed_all_their_nics_at_once_fail_no_network(step, share):
    result = slow_everywhere(FABRIC, share, step)
    assert (result.verdict, ids(result)) == ("incomplete", [])
    assert "The hosts may be the limit: all NICs of a host ran at once" in str(result.incomplete)


def test_rates_that_any_host_can_feed_fail_the_cluster():
    assert [(f.kind, f.severity) for f in slow_everywhere(FABRIC, 0.01).findings] == [("cluster", "fail")]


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
