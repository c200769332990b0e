"""Readings of the switches, beside simulated bandwidths."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.analysis.runs import BAD, FABRIC, HALF, START, burn_in, ids, one_step
from topodiag.analysis.analyze import analyze
from topodiag.analysis.analyzers.counter_readings import Count
from topodiag.analysis.analyzers.counters import HashedPairs, Siblings
from topodiag.analysis.clearing import Lack, LaterRun
from topodiag.analysis.repair import retest_command
from topodiag.analysis.requirement import requirement_of
from topodiag.analysis.result import LinkStatus
from topodiag.arrays import mix
from topodiag.importers.counters.reading import LinkEnd
from topodiag.journal.records import PairRound, Run
from topodiag.topology.fabric import Crosses, Fabric

CABLES = tuple(
    replace(cable, a_port=None if "/" in cable.a else str(i), b_port=str(i))
    for i, cable in enumerate(FABRIC.topology.cables)
)
TOPOLOGY = replace(FABRIC.topology, cables=CABLES)
UPLINKS = [i for i, cable in enumerate(CABLES) if cable.a == "leaf1"]
PORT = UPLINKS[5]
CABLE = f"cable:leaf1:{PORT} spine1:{PORT}"
run_of = cache(one_step)


@pytest.fixture
def analyzed(saved):
    """Return the result of a diagnosis with rows of `(device, port, counter, value, ...)` read around it."""

    def analyze_rows(rows, *faults, routing="adaptive", times=(START - 5, START + 70)):
        lines = (
            f"{time},{device},{port},{counter},{value}"
            for device, port, counter, *values in rows
            for time, value in zip(times, values, strict=False)
        )
        file = saved("\n".join(["time,device,port,counter,value", *lines]))
        return analyze(Run(replace(TOPOLOGY, routing=routing), lambda: run_of(*faults), counters=(file,)))

    return analyze_rows


def traffic(share, port=PORT):
    return [
        (c.a, i, "tx_bytes", 0, int(3e12 * (share if i == port else 1)))
        for i, c in enumerate(CABLES)
        if "/" not in c.a
    ]


@pytest.mark.parametrize(
    "rows",
    [
        [("leaf1", PORT, "SymbolErrorCounter", 7, 1207)],
        [("spine1", PORT, "rx_crc_errors", 0, 900)],
        [("leaf1", PORT, "raw_ber", "3e-4")],
        [("leaf1", PORT, "rx_power_dbm", -14), ("leaf1", PORT, "rx_power_low_dbm", -9.9)],
        traffic(0.2),
    ],
    ids=["errors", "errors at the far end", "BER", "optical power", "less traffic"],
)
def test_a_port_narrows_slow_uplinks_to_its_cable_and_the_finding_shows_both_sides(analyzed, rows):
    (uplinks,) = analyzed([("leaf1", PORT, "symbol_error", 0, 0)], "uplinks:leaf1=70%").findings
    result = analyzed(rows, "uplinks:leaf1=70%")
    (finding,) = result.findings
    assert (uplinks.id, finding.id, finding.severity, finding.confirmed) == (
        "uplinks:leaf1",
        CABLE,
        "fail",
        True,
    )
    assert finding.ratio == uplinks.ratio and finding.summary.endswith(uplinks.summary)
    assert np.flatnonzero(result.links.status > LinkStatus.OK).tolist() == [PORT]


@pytest.mark.parametrize(
    "rows, said",
    [
        (
            [("leaf1", PORT, "PortXmitWait", 0, 10**9), ("leaf1", PORT, "PortXmitDiscards", 0, 999)],
            "congestion",
        ),
        ([("leaf1", PORT, "symbol_error", 5000)], "only one reading"),
        ([("leaf1", PORT, "symbol_error", 65535, 65535)], "stuck at their maximum"),
        ([("leaf1", PORT, "symbol_error", 5000, 0)], "they were reset"),
        ([("leaf1", PORT, "wobble", 0, 5000)], "not known"),
        ([("leaf1", PORT, "symbol_error", 0, 0), ("leaf1", 999, "symbol_error", 0, 5000)], "leaf1 port 999"),
    ],
)
def test_what_is_no_rise_in_a_links_errors_fails_nothing_and_narrows_nothing(analyzed, rows, said):
    result = analyzed(rows)
    assert ids(result) == [] and any(said in note for note in result.notes)
    assert ids(analyzed(rows, "uplinks:leaf1=70%")) == ["uplinks:leaf1"]


def test_a_bad_cable_elsewhere_hides_no_other_fault(analyzed):
    assert sorted(ids(analyzed([("leaf1", PORT, "link_downed", 0, 2)], "uplinks:leaf2=70%", HALF))) == [
        CABLE,
        f"endpoint:{BAD}",
        "uplinks:leaf2",
    ]


def test_only_what_rose_during_the_run_counts(analyzed):
    rows, times = (
        [("leaf1", PORT, "link_downed", 0, 4, 4, 4, 9)],
        [START + s for s in (-900, -600, 30, 600, 900)],
    )
    assert ids(analyzed(rows, times=times)) == []
    (old,) = analyzed(rows, times=times[:2]).findings
    assert (old.severity, old.confirmed) == ("warn", False)


def test_errors_after_a_reset_count_but_confirm_nothing(analyzed):
    (finding,) = analyzed([("leaf1", PORT, "symbol_error", 5000, 900)]).findings
    assert (finding.id, finding.severity, finding.confirmed) == (CABLE, "fail", False)


def test_a_leafs_port_to_a_host_is_that_endpoint_unless_the_host_may_have_rebooted(analyzed):
    own = [
        (cable.b, i, "link_downed", 0, 2) for i, cable in enumerate(CABLES) if cable.a.startswith("gpu003/")
    ]
    assert [(f.id, f.severity) for f in analyzed(own[1:]).findings] == [(f"endpoint:{BAD}", "fail")]
    assert [(f.id, f.severity) for f in analyzed(own).findings] == [("node:gpu003", "warn")]
    flapping = analyzed([own[0], (*own[1][:4], 200)]).findings
    assert (f"endpoint:{BAD}", "fail", True) in [(f.id, f.severity, f.confirmed) for f in flapping]
    assert analyzed([(*row[:4], 70) for row in own]).verdict == "fail"


def test_a_spine_whose_links_all_went_down_is_one_finding(analyzed):
    rows = [(cable.a, i, "link_downed", 0, 1) for i, cable in enumerate(CABLES) if cable.b == "spine1"]
    assert ids(analyzed(rows)) == ["switch:spine1"]


def test_less_traffic_alone_only_warns_and_under_fixed_routes_confirms_nothing(analyzed):
    assert [(f.id, f.severity) for f in analyzed(traffic(0.5)).findings] == [(CABLE, "warn")]
    assert ids(analyzed(traffic(0.95), "uplinks:leaf1=70%")) == ["uplinks:leaf1"]
    assert ids(analyzed(traffic(0.2), routing="static")) == []


def test_only_a_run_that_read_its_ports_can_clear_a_cable(analyzed):
    before = analyzed([("leaf1", PORT, "link_downed", 0, 2)])
    same, other = (analyzed([("leaf1", port, "link_downed", 2, 2)]) for port in (PORT, PORT + 1))
    traffic_only, errors_only = (
        analyzed([("leaf1", PORT, name, 2, 2)]) for name in ("tx_bytes", "symbol_error")
    )
    later = same, other, traffic_only, errors_only
    need = requirement_of(before, before.findings[0])
    unread = [
        [gap.detail for gap in LaterRun(after, before.topology).lacks(need) if gap.lack is Lack.COUNTERS]
        for after in later
    ]
    assert unread == [[]] + [[("link-downs",)]] * 3
    assert retest_command(before).endswith(" --collect")


def test_an_uplink_that_was_read_over_a_shorter_span_did_not_carry_less(saved):
    lines = ["time,device,port,counter,value"]
    for port in UPLINKS:
        seconds = 30 if port == PORT else 60
        lines += [f"{START + s},leaf1,{port},tx_bytes,{s * 5 * 10**10}" for s in (0, seconds)]
    run = Run(TOPOLOGY, lambda: run_of("uplinks:leaf1=70%"), counters=(saved("\n".join(lines)),))
    assert ids(analyze(run)) == ["uplinks:leaf1"]


def test_hashing_alone_seldom_names_a_cable():
    fabric, rng, named = Fabric(replace(TOPOLOGY, routing="ecmp")), np.random.default_rng(0), []
    for _ in range(200):
        counts = [Count(LinkEnd("leaf1", str(port), port), "CSV", "tx_bytes") for port in UPLINKS]
        for count, flows in zip(counts, rng.multinomial(160, [1 / 8] * 8), strict=True):
            count.add(flows * 1e10, 60)
        named += Siblings(fabric, counts, np.full((3, len(fabric.names)), 160)).among(UPLINKS, True)
    assert len(named) <= 10 and sum(finding.confirmed for finding in named) <= 1


def named_under_a_hash_of_addresses(cycles, symmetric, share=1.0):
    """Return what each of 300 hashes makes of leaf1's uplinks, one of which passes a share of its bytes."""
    fabric = Fabric(replace(TOPOLOGY, routing="ecmp"))
    records = burn_in(lambda _: ["uplinks:leaf1=60%"], cycles)
    src, dst = np.hstack([(each.src, each.dst) for each in records if isinstance(each, PairRound)])
    pairs, far = HashedPairs(fabric), fabric.crosses(src, dst) == Crosses.SPINE
    pairs.add(src, dst)
    hashed = np.sort([src, dst], axis=0) if symmetric else (src, dst)
    for seed in range(300):
        uplink, counts = mix(mix(hashed[0], seed), hashed[1]) % len(UPLINKS), []
        for name, ends in ("tx_bytes", src), ("rx_bytes", dst):
            own = far & (fabric.leaf_of[ends] == fabric.names.index("leaf1"))
            for port, flows in zip(UPLINKS, np.bincount(uplink[own], minlength=len(UPLINKS)), strict=True):
                counts.append(Count(LinkEnd("leaf1", str(port), port), "CSV", name))
                counts[-1].add(flows * 1e10 * (share if port == PORT else 1), 60)
        yield Siblings(fabric, counts, pairs.by_switch()).among(UPLINKS, True)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("cycles", [1, 20])
def test_pairs_that_meet_again_under_a_hash_of_addresses_seldom_name_a_cable(cycles, symmetric):
    named = [finding for own in named_under_a_hash_of_addresses(cycles, symmetric) for finding in own]
    assert len(named) <= 15 and not any(finding.confirmed for finding in named)


def test_a_cable_that_passes_next_to_nothing_is_still_named_under_a_hash():
    named = [[finding.id for finding in own] for own in named_under_a_hash_of_addresses(20, False, 0.02)]
    assert named.count([CABLE]) >= 250
