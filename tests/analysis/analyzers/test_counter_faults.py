"""What the hosts counted on their own ports."""

from dataclasses import replace
from functools import cache

import pytest

from tests.analysis.runs import BAD, FABRIC, HALF, ONE_PAIRING, START, ids, one_step, result_of
from topodiag.analysis.repair import drain_commands
from topodiag.analysis.result import LinkStatus
from topodiag.importers.topology import parse_topology
from topodiag.journal.records import Notice, Notices, PairRound, Status, StepEnd
from topodiag.topology.fabric import Fabric
from topodiag.topology.write import dump_topology

INDEX = FABRIC.topology.index
run_of = cache(one_step)


def counting(rises, *faults, step="bisection", fabric=FABRIC, also=()):
    """Return the result of a step in which endpoints counted these rises."""
    *records, end, last = run_of(*faults, step=step)
    counters = {INDEX[label]: own for label, own in rises.items()}
    return result_of([*records, replace(end, counters=counters), *also, last], fabric)


def graded(result):
    return [(finding.id, finding.severity, finding.confirmed) for finding in result.findings]


@pytest.mark.parametrize(
    "counter, rise, severity",
    [
        ("mlx5_1 link_downed", 1, "fail"),
        ("eth1 carrier_down_count", 7, "fail"),
        ("mlx5_1 symbol_error", 121, "fail"),
        ("mlx5_1 symbol_error", 120, "warn"),
        ("mlx5_1 symbol_error", 60, None),
        ("mlx5_1 link_error_recovery", 11, "fail"),
        ("mlx5_1 local_link_integrity_errors", 1, "fail"),
        ("mlx5_1 symbol_error", 1, None),
        ("mlx5_1 rnr_nak_retry_err", 10**4, None),
        ("eth1 rx_crc_errors", 500, "fail"),
        ("eth1 rx_errors", 10**6, None),
        ("mlx5_1 port_xmit_discards", 10**9, None),
        ("mlx5_1 port_rcv_remote_physical_errors", 10**4, None),
        ("eth1 rx_missed_errors", 10**9, None),
        ("nvlink recovery", 10**3, None),
    ],
)
def test_a_counter_decides_by_its_threshold_whatever_the_bandwidth(counter, rise, severity):
    result = counting({BAD: {counter: rise}})
    assert graded(result) == ([(f"endpoint:{BAD}", severity, severity == "fail")] if severity else [])
    assert bool(drain_commands(result)) == (severity == "fail")
    assert severity or any(f"{BAD} ({counter} +{rise:,})" in note for note in result.notes)


@pytest.mark.parametrize("rises", [{"port_rcv_errors": 500}, {"excessive_buffer_overrun_errors": 1}], ids=str)
def test_a_counter_with_other_causes_fails_the_link_but_takes_bit_errors_to_confirm(rises):
    assert graded(counting({BAD: rises})) == [(f"endpoint:{BAD}", "fail", False)]
    assert graded(counting({BAD: rises | {"symbol_error": 500}})) == [(f"endpoint:{BAD}", "fail", True)]


def test_the_topology_changes_a_threshold_and_keeps_it():
    text = dump_topology(FABRIC.topology) + "link_health: {link_downs: 20, symbol_errors: off, raw_ber: 1e-7}"
    topology = parse_topology(text, "pod")
    assert parse_topology(dump_topology(topology), "pod") == topology != FABRIC.topology
    assert ids(counting({BAD: {"link_downed": 7, "symbol_error": 10**4}}, fabric=Fabric(topology))) == []
    assert counting({BAD: {"link_downed": 21}}, fabric=Fabric(topology)).verdict == "fail"


@pytest.mark.parametrize("rises, verdict", [([20] * 48, "pass"), ([0] * 40 + [70, 70] + [0] * 6, "fail")])
def test_a_long_run_is_analyzed_by_its_worst_hour(rises, verdict):
    ends = [
        StepEnd(0, 0, START + 1200 * n, {INDEX[BAD]: {"symbol_error": r}}) for n, r in enumerate(rises, 1)
    ]
    assert counting({}, also=ends).verdict == verdict


def test_a_flap_settles_which_end_of_a_slow_path_is_at_fault():
    (path,) = counting({}, HALF, step=ONE_PAIRING).findings
    (finding,) = counting({BAD: {"link_downed": 2}}, HALF, step=ONE_PAIRING).findings
    assert (path.kind, finding.id, finding.candidates, finding.confirmed) == (
        "path",
        f"endpoint:{BAD}",
        (),
        True,
    )
    assert (
        finding.ratio == path.ratio
        and "went down 2 times" in finding.summary
        and path.summary in finding.summary
    )


def test_the_transfers_that_a_flap_lost_blame_nothing_else():
    def lose(record):
        if not isinstance(record, PairRound) or record.key.round not in (0, 1, 4):
            return record
        lost = (record.src == INDEX[BAD]) | (record.dst == INDEX[BAD])
        return replace(record, gbytes_per_s=record.gbytes_per_s * ~lost, status=lost * Status.NO_CONNECTION)

    *records, end, last = map(lose, run_of(step="diagnose"))
    assert graded(result_of([*records, end, last])) != [(f"endpoint:{BAD}", "fail", True)]
    result = result_of([*records, replace(end, counters={INDEX[BAD]: {"link_downed": 3}}), last])
    assert graded(result) == [(f"endpoint:{BAD}", "fail", True)]
    assert [label for label, i in INDEX.items() if result.endpoints.status[i] != LinkStatus.OK] == [BAD]


def test_a_link_that_went_down_for_good_is_dead_and_does_not_flap():
    down = {BAD: {"link_downed": 1}}
    results = counting(down, f"endpoint:{BAD}=dead", step="diagnose"), counting(down, step="diagnose")
    assert [(f.ratio, f.intermittent) for result in results for f in result.findings] == [
        (0, False),
        (None, True),
    ]


def test_a_flap_does_not_take_the_blame_for_another_endpoints_fault():
    result = counting({"gpu009/mlx5_0": {"link_downed": 2}}, HALF, step="diagnose")
    assert sorted(ids(result)) == [f"endpoint:{BAD}", "endpoint:gpu009/mlx5_0"]


@pytest.mark.parametrize("downs, kind", [(1, "missing"), (3, "endpoint")])
def test_a_port_that_was_found_down_is_one_finding(downs, kind):
    found = Notices(START, (Notice("fail", "missing", BAD, "The port is down."),))
    assert ids(counting({BAD: {"link_downed": downs}}, also=[found])) == [f"{kind}:{BAD}"]


def test_links_that_go_down_together_blame_what_they_share_and_drain_no_healthy_node():
    under_leaf = [label for label, i in INDEX.items() if FABRIC.leaf_of[i] == FABRIC.leaf_of[0]]
    result = counting({label: {"link_downed": 1} for label in under_leaf})
    assert (graded(result), drain_commands(result)) == ([("switch:leaf0", "fail", False)], [])
    assert ids(counting({f"gpu003/mlx5_{rail}": {"link_downed": 1} for rail in (0, 1)})) == ["node:gpu003"]


def test_a_counter_that_is_stuck_is_a_note_and_one_that_filled_up_fails():
    result = counting({BAD: {"mlx5_1 symbol_error at maximum": 0}})
    assert ids(result) == [] and any("stuck at their maximum" in note for note in result.notes)
    (finding,) = counting({BAD: {"mlx5_1 symbol_error at maximum": 900}}).findings
    assert "symbol_error +900 or more" in finding.summary


@pytest.mark.parametrize(
    "counter, severity, of_all",
    [
        ("local_ack_timeout_err", "fail", "fail"),
        ("retrans_timeout_events", "fail", "warn"),
        ("packet_seq_err", "warn", "warn"),
    ],
)
def test_retransmissions_name_an_endpoint_that_stands_out_but_confirm_nothing(counter, severity, of_all):
    assert graded(counting({BAD: {counter: 5000}})) == [(f"endpoint:{BAD}", severity, False)]
    everywhere = counting({label: {counter: 5000} for label in INDEX})
    assert [(finding.kind, finding.severity) for finding in everywhere.findings] == [("cluster", of_all)]
    assert ids(counting({BAD: {"link_downed": 2}, "gpu009/mlx5_0": {counter: 5000}})) == [f"endpoint:{BAD}"]
