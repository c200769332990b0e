"""Absolute thresholds for the bisection and for collectives."""

from dataclasses import replace
from typing import get_args

import pytest

from tests.analysis.acceptance_runs import POD, collective_run, run_of
from tests.analysis.runs import endpoints_of, ids, one_step
from topodiag.analysis.analyze import analyze
from topodiag.analysis.compare import compare
from topodiag.analysis.contract import readings
from topodiag.core.capabilities import transports
from topodiag.errors import InputError
from topodiag.schedule.collectives import OPS
from topodiag.topology.load import Op, TransportName, parse_yaml_topology
from topodiag.topology.model import BusBandwidth, Contract
from topodiag.topology.write import dump_topology

HOSTS = "nodes: gpu[1-4]\nrails: 2\nspeed: 400G\n"


def held_to(**terms):
    return replace(POD, contract=Contract(**terms))


def test_a_contract_is_read_and_written_back():
    topology = parse_yaml_topology(
        HOSTS + "contract:\n  min_bisection: 1.2 Tb/s\n  max_latency_us: 2.5us\n"
        "  min_burn_in: 1h30m\n  min_line_share: 92%\n  transport: NCCL\n  min_busbw:\n"
        "    - {op: all_reduce, busbw: 370 GB/s, size: 1G}\n"
        "    - {op: All-Gather, groups: node, busbw: 40GB/s}\n",
        "pod.yaml",
    )
    terms = BusBandwidth("all_reduce", "world", 370.0, 2**30), BusBandwidth("all_gather", "node", 40.0)
    assert topology.contract == Contract(150.0, terms, 2.5, 5400.0, 0.92, "nccl")
    assert parse_yaml_topology(dump_topology(topology), "pod.yaml") == topology
    assert get_args(Op) == OPS and {each.name for each in transports()} <= set(get_args(TransportName))


@pytest.mark.parametrize(
    "entry, words",
    [
        ("min_bisection: 370G", "lacks its unit"),
        ("min_bisection: 370", "lacks its unit"),
        ("max_latency_us: 5ms", "microseconds"),
        ("min_burn_in: long", "not a duration"),
        ("min_line_share: 92", "not a share"),
        ("transport: ncl", "nccl"),
        ("min_busbw: {op: reduce, busbw: 1 GB/s}", "all_reduce"),
        ("min_busbw: [{op: broadcast, busbw: 1 GB/s}, {op: broadcast, busbw: 2 GB/s}]", "twice"),
    ],
)
def test_an_ambiguous_term_is_refused(entry, words):
    with pytest.raises(InputError, match=words):
        parse_yaml_topology(f"{HOSTS}contract:\n  {entry}\n", "pod.yaml")


def test_a_bisection_under_the_contracts_fails_unless_part_of_the_cluster_sat_out():
    records = one_step(step="bisection")
    measured = analyze(run_of(records)).bisection.measured
    assert analyze(run_of(records, held_to(min_bisection=0.99 * measured))).verdict == "pass"
    strict = held_to(min_bisection=1.01 * measured)
    short = analyze(run_of(records, strict))
    assert (short.verdict, ids(short), short.findings[0].measured) == (
        "fail",
        ["contract:bisection"],
        measured,
    )
    part = analyze(run_of(one_step(step="bisection", endpoints=endpoints_of(1, 2, 9, 10)), strict))
    (reading,) = readings(part)
    assert (part.verdict, reading.met) == ("pass", None) and "8 of 32" in part.notes[-1]
    # Neither a smaller job nor a file without the term clears it.
    assert {compare(short, later).verdict for later in (part, analyze(run_of(records)))} == {"incomplete"}


def test_every_group_must_reach_the_bus_bandwidth_at_a_size_that_counts():
    nodes = {"node:gpu001": ((0, 1), 300.0), "node:gpu002": ((2, 3), 290.0)}

    def result(*term):
        topology = held_to(min_busbw=(BusBandwidth("all_reduce", *term),))
        return analyze(collective_run(groups=nodes, endpoints=range(4), topology=topology))

    (finding,) = result("node", 295.0).findings
    assert (finding.id, finding.measured) == ("contract:all_reduce node", 290.0)
    assert "node:gpu002" in finding.evidence[1] and len(finding.evidence) == 2
    assert [
        result(*term).findings for term in (("node", 290.0), ("world", 295.0), ("node", 295.0, 2**30))
    ] == [()] * 3
