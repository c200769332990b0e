"""Absolute thresholds for the bisection and for collectives."""

import re
from dataclasses import replace
from itertools import cycle, product
from typing import get_args

import numpy as np
import pytest

from tests.analysis.acceptance_runs import POD, collective_run, in_order, run_of
from tests.analysis.runs import BAD, START, endpoints_of, ids, launch_of, one_step
from topodiag.analysis.analyze import analyze
from topodiag.analysis.compare import compare
from topodiag.analysis.contract import readings
from topodiag.analysis.sign_off import sign_off
from topodiag.capabilities import transports
from topodiag.errors import InputError
from topodiag.journal.records import End, Key, StepEnd
from topodiag.report.terminal import render_text
from topodiag.schedule.collectives import OPS
from topodiag.schedule.pairings import CONTRACT_PAIRINGS, bisection_rounds
from topodiag.simulate.shapes import Shape
from topodiag.simulate.simulator import EXACT, Simulator
from topodiag.topology.fabric import Crosses, Fabric
from topodiag.topology.load import Op, parse_yaml_topology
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
    assert get_args(Op) == OPS
    for name in (each.name for each in transports()):
        assert parse_yaml_topology(f"{HOSTS}contract: {{transport: {name}}}", "p").contract.transport == name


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


HASHED = replace(POD, routing="ecmp", contract=Contract(min_bisection=660.0))


def bisection(sums, topology=HASHED, **plan):
    """Return a bisection whose rounds add up to `sums`, which are repeated as often as it takes."""
    fabric, launch = Fabric(topology), launch_of(command="bisection")
    simulator, rounds = Simulator(fabric), bisection_rounds(fabric, launch.endpoints, **plan)
    records = [simulator.measure(round_, Key(round=number), START) for number, round_ in enumerate(rounds)]
    even = (
        replace(record, gbytes_per_s=np.full(len(record.src), 2 * total / len(record.src)))
        for record, total in zip(records, cycle(sums))
    )
    return analyze(run_of([launch, *even, StepEnd(0, 0, START), End(START)], topology))


@pytest.mark.parametrize("shape", [{"nodes_per_leaf": 8}, {"nodes_per_leaf": 16}, {"nodes_per_leaf": 4}])
def test_the_contracts_pairings_all_cross_the_spines_and_no_seed_changes_them(shape):
    fabric = Fabric(replace(Shape(nodes=16, rails=2, spines=2, **shape).build(), contract=HASHED.contract))
    rounds = bisection_rounds(fabric, range(32))
    assert rounds == bisection_rounds(fabric, range(32), seed=7)
    assert len({frozenset(round_.groups) for round_ in rounds}) == CONTRACT_PAIRINGS
    for pairs in (np.array(round_.groups) for round_ in rounds):
        assert sorted(pairs.ravel()) == list(range(32)) and (fabric.crosses(*pairs.T) == Crosses.SPINE).all()
    assert len(bisection_rounds(Fabric(POD), range(32))) == 1


def test_where_routes_collide_no_other_pairing_settles_the_contract():
    assert bisection([750]).verdict == "pass"
    for pairing, total in product(("cross-rail", "random"), (640, 750)):
        (reading,) = readings(result := bisection([total], pairing=pairing))
        assert (reading.met, result.verdict) == (None, "incomplete")


def test_a_close_call_takes_more_runs_which_are_added_up():
    close = bisection([650, 670, 680])
    assert close.verdict == "incomplete" and "hashing" in close.incomplete[0]
    met = [sign_off(in_order(**dict.fromkeys(names, close))).contract[0].met for names in ("a", "ab", "abc")]
    assert met[0] is None and met[-1] is True


def test_a_lucky_rerun_adds_to_a_bisection_and_a_repair_replaces_it():
    short, lucky, repaired = bisection([630, 640, 650]), bisection([661, 665]), bisection([760, 780])
    assert (ids(short), lucky.verdict) == (["contract:bisection"], "pass")
    for later, verdict in (lucky, "incomplete"), (repaired, "pass"):
        runs = in_order(short=short, later=later)
        assert compare(*runs.values()).verdict == verdict
        assert ("contract:bisection" in ids(sign_off(runs).result)) == (later is lucky)


@pytest.mark.parametrize(
    "figures, cleared",
    [
        ((39.5, 40.1), False),
        ((39.5, 39.6, 40.1, 40.2), False),
        ((39.5, 40.1, 40.2), True),
        ((30.0, 31.0, 40.1), True),
    ],
)
def test_a_bus_bandwidth_that_fell_short_takes_most_like_runs_or_a_real_gain(figures, cleared):
    topology = held_to(min_busbw=(BusBandwidth("all_reduce", "world", 40.0),))
    runs = in_order(**{str(busbw): analyze(collective_run(busbw, topology=topology)) for busbw in figures})
    signoff = sign_off(runs)
    assert ids(signoff.result) == ([] if cleared else ["contract:all_reduce world"])
    assert signoff.contract[0].met is (cleared or None)


def test_one_rerun_with_other_nccl_settings_clears_a_bus_bandwidth_and_a_lucky_one_does_not():
    topology = held_to(min_busbw=(BusBandwidth("all_reduce", "world", 40.0),))
    short, lucky = (analyze(collective_run(busbw, topology=topology)) for busbw in (39.5, 40.1))
    tuned = replace(lucky, launch=replace(lucky.launch, nccl_settings={"NCCL_ALGO": "Ring"}))
    assert (compare(short, lucky).verdict, compare(short, tuned).verdict) == ("incomplete", "pass")


def test_planes_that_take_turns_are_added_up_and_gpus_that_share_a_nic_are_not():
    links = "".join(f"    - {{a: 'gpu[1-4]/{rail}', b: leaf{rail}}}\n" for rail in (0, 1))
    topology = parse_yaml_topology(
        f"{HOSTS}contract: {{min_bisection: 180 GB/s}}\nfabric:\n  links:\n{links}", "p"
    )
    fabric = Fabric(topology)
    planes = [bisection_rounds(fabric, range(rail, 8, 2), "halves")[0] for rail in (0, 0, 1, 1)]
    turns = [Simulator(fabric, world=EXACT).measure(round_, Key(turn=n)) for n, round_ in enumerate(planes)]

    def result(turns):
        return analyze(run_of([launch_of(fabric, command="bisection"), *turns, End(START)], topology))

    assert (result(turns).bisection.measured, result(turns).verdict) == (200, "pass")
    assert next(readings(result(turns[:2]))).met is None


def test_every_endpoint_is_held_to_the_share_of_the_line_rate():
    def result(least, *faults, step="diagnose"):
        return analyze(run_of(one_step(*faults, step=step), held_to(min_line_share=least)))

    assert result(0.92).verdict == "pass"
    (finding,) = result(0.92, f"endpoint:{BAD}=94%").findings
    assert finding.id == "contract:line share" and finding.evidence[0].endswith(f": {BAD}")
    assert ids(result(0.99)) == ["contract:line share"]
    assert next(readings(result(0.99, step="bisection"))).met is None  # a partner may have held it back


def test_the_headline_says_how_the_pairs_add_up_to_it():
    result = bisection([700, 720, 740, 760], pairing="random")
    middle = result.flows.gbytes_per_s[result.flows.round == result.bisection.round]
    assert result.bisection.measured == pytest.approx(middle.sum() / 2) == 720
    assert re.search(
        r"16 pairs, each in its slower .* median of 4 rounds; only \d+ of them", render_text(result)
    )
