"""The measurements that rounds of pairs add to a result."""

from dataclasses import replace

import numpy as np

from tests.analysis.runs import (
    HALF,
    START,
    burn_in,
    launch_of,
    one_step,
    result_of,
)
from topodiag.analysis.analyzers import bandwidth
from topodiag.importers.topology import parse_topology
from topodiag.journal.records import (
    End,
    Key,
    PairRound,
)
from topodiag.topology.fabric import Fabric


def test_a_bisection_tells_nvlink_between_hosts_from_nvlink_inside_one():
    fabric = Fabric(parse_topology("nodes: [{name: 'n[1-2]', nvlink_domain: a}]\nrails: 2", "rack"))

    def bisection(*pair):
        flows = np.array(pair), np.array(pair[::-1]), np.full(2, 650.0), np.zeros(2, np.uint8)
        round_ = PairRound(Key(), START, "exchange", "bisection", *flows, profile="site")
        return result_of([launch_of(fabric), round_, End(START)], fabric).bisection

    assert [(b.crosses, b.between_hosts) for b in (bisection(0, 1), bisection(0, 2))] == [
        ("node", False),
        ("node", True),
    ]


def test_a_sweep_gives_the_spread_at_each_size():
    launch, round_, *rest = one_step(step="bisection")
    swept = replace(round_, size_bytes=2**20, curve=((1024, np.arange(1.0, 33.0)),))
    small, large = result_of([launch, swept, *rest]).curves
    assert (small.crosses, small.size_bytes, small.low, small.median, small.high) == (
        "spine",
        1024,
        1,
        16.5,
        32,
    )
    assert (large.size_bytes, large.high) == (2**20, round_.gbytes_per_s.max())


def test_a_long_run_lists_its_weak_flows_and_its_last_cycle(monkeypatch):
    monkeypatch.setattr(bandwidth, "MOST_OLD_ROWS", 100)
    records = burn_in(lambda cycle: [HALF] * (cycle == 2), cycles=12, steps=("bisection",))
    flows = result_of(records).flows
    last = sum(isinstance(record, PairRound) for record in records) - 1
    assert (flows.round == last).sum() == 32
    assert flows.weak[flows.round < last].all() and flows.weak.any()
