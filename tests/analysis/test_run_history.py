"""What many cycles show together: flapping, sinking, and outliers that are only noise."""

from dataclasses import replace

import numpy as np
import pytest

from tests.analysis.diagnosis.fabrics import scaled, touching
from tests.analysis.runs import (
    BAD,
    CYCLE_S,
    FABRIC,
    HALF,
    ONE_PAIRING,
    START,
    burn_in,
    ids,
    launch_of,
    result_of,
    step_records,
)
from topodiag.analysis.analyzers import bandwidth
from topodiag.analysis.result import LinkStatus
from topodiag.analysis.run_history import Timeline
from topodiag.journal.records import End, Notice, PairRound, StepEnd
from topodiag.simulate.shapes import Shape
from topodiag.topology.fabric import Fabric

pytestmark = pytest.mark.slow

END = FABRIC.topology.index[BAD]
BOTH = ("diagnose", "bisection")


def one_in_five(cycle):
    return [HALF] * (cycle % 5 == 1)


def with_outliers(records, where, share=0.5):
    """Return the records with an outlier in each first attempt that `where(record)` gives rows for."""

    def slowed(record):
        if not isinstance(record, PairRound) or record.key.attempt:
            return record
        return replace(record, gbytes_per_s=record.gbytes_per_s * np.where(where(record), share, 1))

    return list(map(slowed, records))


def test_a_link_that_is_bad_one_cycle_in_five_is_one_intermittent_finding_with_its_times():
    result = result_of(burn_in(one_in_five, cycles=15, steps=BOTH))
    (finding,) = result.findings
    assert (finding.id, finding.severity, finding.intermittent) == (f"endpoint:{BAD}", "fail", True)
    assert {(time - START) // CYCLE_S for time in finding.times} == {1, 6, 11}
    assert finding.evidence[0] == "seen in 3 of the 15 cycles that tested it"
    assert [point.cycle for point in result.timeline if point.findings] == [2, 7, 12]
    assert [round(point.low_share, 1) for point in result.timeline[:3]] == [1.0, 0.5, 1.0]
    assert np.flatnonzero(result.endpoints.status != LinkStatus.OK).tolist() == [END]


@pytest.mark.parametrize("step, share", [("diagnose", "50%"), ("bisection", "50%"), ("bisection", "0")])
def test_later_passes_never_erase_a_failure(step, share):
    records = burn_in(lambda cycle: [f"endpoint:{BAD}={share}"] * (cycle == 0), cycles=12, steps=(step,))
    (finding,) = result_of(records).findings
    assert (finding.severity, finding.intermittent, END in finding.endpoints) == ("fail", True, True)


def test_a_fault_that_comes_and_stays_is_not_intermittent():
    (finding,) = result_of(burn_in(lambda cycle: [HALF] * (cycle >= 4), cycles=10, steps=BOTH)).findings
    assert (finding.id, finding.intermittent) == (f"endpoint:{BAD}", False)
    assert "from 2027-01-15 08:04:00 UTC on" in finding.evidence[0]


def test_changing_partners_turn_slow_paths_into_their_common_endpoint():
    (finding,) = result_of(burn_in(one_in_five, cycles=15, steps=("bisection",))).findings
    assert (finding.id, finding.intermittent, len(finding.times)) == (f"endpoint:{BAD}", True, 3)


def test_changing_partners_name_a_slow_node_too():
    assert ids(result_of(burn_in(lambda _: ["node:gpu003=50%"], 4, ("bisection",)))) == ["node:gpu003"]


def test_changing_partners_accuse_no_endpoint_of_a_bad_uplink():
    fabric = Fabric(replace(FABRIC.topology, routing="static"))
    result = result_of(burn_in(lambda _: ["uplink:leaf0=25%"], 16, ("bisection",), fabric=fabric), fabric)
    assert result.findings
    assert not [
        f.id for f in result.findings if f.kind in ("endpoint", "node") and "leaf0" not in f.candidates
    ]


@pytest.mark.parametrize("fault", ["node:gpu005=50%", "switch:leaf1=50%", "uplinks:leaf2=40%"])
def test_a_wider_fault_is_one_finding_whichever_steps_see_it(fault):
    result = result_of(burn_in(lambda cycle: [fault] * (cycle % 3 == 1), cycles=9, steps=BOTH))
    assert [(f.id, f.intermittent) for f in result.findings] == [(fault.partition("=")[0], True)]


def test_two_flapping_links_are_two_findings():
    def faults(cycle):
        return one_in_five(cycle) + ["endpoint:gpu012/mlx5_0=0"] * (cycle == 3)

    assert ids(result_of(burn_in(faults, cycles=10, steps=BOTH))) == [
        "endpoint:gpu012/mlx5_0",
        f"endpoint:{BAD}",
    ]


def test_scattered_outliers_in_a_long_run_are_no_finding():
    result = result_of(burn_in(cycles=20, steps=BOTH, outlier_chance=0.03))
    assert (result.verdict, result.findings) == ("pass", ())
    assert any("flows were outliers" in note for note in result.notes)
    assert (
        result.links.status == np.where(FABRIC.between_switches, LinkStatus.UNTESTED, LinkStatus.OK)
    ).all()


@pytest.mark.parametrize("fault", [HALF, "uplink:leaf0=25%"])
def test_a_lasting_fault_is_not_chance_though_each_of_its_paths_is_seen_once(fault):
    shape = Shape(nodes=64, rails=2, nodes_per_leaf=16, spines=4, links_per_spine=4, routing="static")
    fabric = Fabric(shape.build())
    result = result_of(
        burn_in(lambda _: [fault], 8, ("bisection",), fabric=fabric, outlier_chance=0.01), fabric
    )
    assert result.verdict == "fail"
    assert fault != HALF or ids(result) == [f"endpoint:{BAD}"]


def test_one_uplink_that_is_slow_in_one_cycle_of_many_is_no_run_of_outliers():
    fabric = Fabric(Shape(32, 4, nodes_per_leaf=16, spines=4, links_per_spine=1, routing="static").build())
    faults = {3: ["uplink:leaf2=25%"]}
    records = burn_in(
        lambda cycle: faults.get(cycle, []), 10, ("diagnose",), fabric=fabric, outlier_chance=0.002
    )
    assert [(f.id, f.severity) for f in result_of(records, fabric).findings] == [("uplinks:leaf2", "fail")]


def test_the_few_transfers_that_one_uplink_lost_are_never_put_down_to_outliers():
    fabric = Fabric(Shape(32, 2, nodes_per_leaf=16, spines=4, links_per_spine=4, routing="static").build())
    faults = {3: ["uplink:leaf0=dead,tx"]}
    records = burn_in(
        lambda cycle: faults.get(cycle, []), 20, ("diagnose",), fabric=fabric, outlier_chance=0.01
    )
    failed = [f.id for f in result_of(records, fabric).findings if f.severity == "fail"]
    assert failed == ["uplinks:leaf0"]


def test_a_pair_that_fails_once_in_a_long_run_is_chance_only_if_its_levels_are_those_of_outliers():
    records = burn_in(cycles=20, steps=("bisection",), outlier_chance=0.05)
    *rounds, end = step_records(records[0], ONE_PAIRING, 20, faults=[HALF])

    def verdict(*shares):
        slow = [scaled(r, touching(r, END), share) for r, share in zip(rounds, shares, strict=True)]
        return result_of([*records[:-1], *slow, end, records[-1]]).verdict

    assert (verdict(1, 1, 1, 1), verdict(0.9, 1.5, 1.2, 1.7)) == ("fail", "pass")


@pytest.mark.parametrize("rails_chosen, part", [(True, f"endpoint:{BAD}"), (False, "node:gpu003")])
def test_outliers_too_short_for_any_retest_are_a_fault_when_they_keep_to_one_part(rails_chosen, part):
    def where(record):
        return (
            ((record.src == END) | (record.dst == END))
            & (record.key.round == 0)
            & (record.key.cycle % 2 == 0)
        )

    records = burn_in(cycles=30, launch=launch_of(rails_chosen=rails_chosen), outlier_chance=0.0005)
    (finding,) = result_of(with_outliers(records, where)).findings
    assert (finding.id, finding.severity, finding.intermittent) == (part, "fail", True)
    assert len(finding.times) >= 9


@pytest.mark.parametrize("part", [f"endpoint:{BAD}", "node:gpu005", "rail:mlx5_0", "cluster"])
def test_bandwidth_that_sinks_within_the_thresholds_is_reported_on_its_part(part):
    (finding,) = result_of(
        burn_in(lambda cycle: [f"{part}={100 - cycle * 0.4:.1f}%"] if cycle else [], 20)
    ).findings
    assert finding.id.startswith(part) and finding.severity == "warn"
    assert "bandwidth sank by" in " ".join((finding.summary, *finding.evidence))


def test_bandwidth_that_sinks_everywhere_fails_even_with_no_line_rate_to_hold_it_to():
    launch = launch_of(held_to_line_rate=False)
    records = burn_in(lambda cycle: [f"cluster={99 - cycle / 2:.1f}%"], 70, ("bisection",), launch)
    (finding,) = result_of(records).findings
    assert (finding.kind, finding.severity, finding.intermittent) == ("cluster", "fail", False)
    assert finding.ratio == pytest.approx(0.73, abs=0.03)


def test_scatter_is_not_a_trend():
    assert result_of(burn_in(cycles=12, noise=0.025)).findings == ()


def test_temperatures_and_counters_within_their_thresholds_are_only_evidence():
    def counted(record):
        celsius = dict.fromkeys(range(32), 60.0) | {END: 88.0}
        rises = {END: {"symbol_error": 4}, 0: {"port_rcv_errors": 1}}
        return replace(record, counters=rises, gpu_celsius=celsius) if isinstance(record, StepEnd) else record

    result = result_of(list(map(counted, burn_in(one_in_five, cycles=3))))
    (finding,) = result.findings
    assert f"error counters rose on {BAD} (symbol_error +12)" in finding.evidence
    assert f"the GPU of {BAD} peaked at 88 °C, and the median GPU at 60 °C" in finding.evidence
    assert any("gpu001/mlx5_0 (port_rcv_errors +3)" in note for note in result.notes)
    assert result.timeline[0].max_gpu_celsius == 88


def test_a_long_timeline_is_thinned_and_keeps_its_findings():
    steps = Timeline()
    for cycle in range(5_000):
        steps.add(float(cycle), cycle, 0, None)
    timeline = steps.points({"endpoint:x": [4_321]})
    assert len(timeline) == 500
    assert [point.cycle for point in timeline if point.findings] == [4_321]


@pytest.mark.parametrize("flapping", [False, True])
def test_hosts_with_three_times_the_outliers_are_healthy_and_one_that_flaps_is_not(flapping):
    rng = np.random.default_rng(1)
    chance = 0.01 * rng.uniform(1, 3, FABRIC.n_endpoints)
    chance[END] = 0.3 if flapping else chance[END]

    def slowed(record):
        if not isinstance(record, PairRound):
            return record
        hit = rng.random(len(record.src)) < chance[record.src]
        share = np.where(hit & (record.role != "local"), rng.uniform(0.4, 0.8, len(hit)), 1)
        return replace(record, gbytes_per_s=record.gbytes_per_s * share)

    assert ids(result_of(list(map(slowed, burn_in(cycles=30))))) == [f"endpoint:{BAD}"] * flapping


def test_one_more_cycle_does_not_change_the_verdict_on_a_noisy_fabric():
    records = burn_in(cycles=12, outlier_chance=0.03, tail=0.02)
    ends = [at for at, record in enumerate(records) if isinstance(record, StepEnd)]
    assert {result_of([*records[: at + 1], records[-1]]).verdict for at in ends[8:]} == {"pass"}


def test_windows_add_up_to_the_same_finding_as_one_judgement(monkeypatch):
    records = burn_in(one_in_five, cycles=10, steps=BOTH, outlier_chance=0.002)
    (whole,) = result_of(records).findings
    monkeypatch.setattr(bandwidth, "WINDOW_FLOWS", 300)
    (pieced,) = result_of(records).findings
    assert (pieced.id, pieced.severity, pieced.intermittent) == (whole.id, "fail", True)
    assert pieced.evidence[0] == whole.evidence[0] == "seen in 2 of the 10 cycles that tested it"


def test_a_leaf_whose_ports_go_down_is_named_though_later_flows_take_another_network():
    launch, ports = launch_of(), np.flatnonzero(FABRIC.leaf_of == FABRIC.names.index("leaf1"))

    def over_sockets(record):
        if not isinstance(record, PairRound):
            return record
        fell = [Notice("incomplete", "socket-fallback", FABRIC.names[end], "fell back") for end in ports]
        rates = np.where(np.isin(record.src, ports) | np.isin(record.dst, ports), 150, record.gbytes_per_s)
        return replace(record, gbytes_per_s=rates, notices=tuple(fell))

    records = [
        launch,
        *step_records(launch, "bisection"),
        *step_records(launch, "bisection", 1, faults=["switch:leaf1=dead"]),
    ]
    for cycle in (2, 3):
        records += map(over_sockets, step_records(launch, "bisection", cycle))
    (finding,) = result_of([*records, End(START + 300)]).findings
    assert (finding.id, finding.ratio, finding.intermittent) == ("switch:leaf1", 0, False)
