"""RoCE's counters beside simulated bandwidths: when loss is one finding about the settings."""

import pytest

from tests.analysis.analyzers.test_counter_faults import counting
from tests.analysis.runs import BAD, FABRIC, HALF, LABELS, ONE_PAIRING, START, ids
from topodiag.journal.records import Notice, Notices

FLOW_CONTROL = {"eth1 rx_prio3_pause": 10**7, "np_cnp_sent": 10**6, "np_ecn_marked_roce_packets": 10**6}
RESENT = {"packet_seq_err": 80_000, "out_of_sequence": 200_000}
DISCARDED = {"eth1 rx_discards_phy": 50_000}
LOSSY = FLOW_CONTROL | RESENT | DISCARDED
OUTSIDE_PFC = {"eth1 tx_bytes_without_pfc": 10**12, "eth1 tx_bytes_with_pfc": 10**6}
SCATTERED = BAD, "gpu006/mlx5_0", "gpu011/mlx5_1", "gpu014/mlx5_0"
SLOW = [f"endpoint:{label}=50%" for label in SCATTERED]


def everywhere(rises):
    return dict.fromkeys(LABELS, rises)


def causes(result):
    return [(finding.kind, finding.severity, finding.cause) for finding in result.findings]


@pytest.mark.parametrize("rises", [FLOW_CONTROL, FLOW_CONTROL | DISCARDED], ids=["marks", "discards too"])
def test_flow_control_on_a_fabric_at_full_speed_is_only_a_note(rises):
    result = counting(everywhere(rises))
    assert ids(result) == [] and any("congestion counters rose" in note for note in result.notes)


@pytest.mark.parametrize("labels", [LABELS, LABELS[::3]], ids=["all", "a third"])
def test_loss_at_many_endpoints_is_one_warning(labels):
    assert causes(counting(dict.fromkeys(labels, RESENT))) == [("cluster", "warn", "congestion")]


def test_timeouts_at_several_endpoints_are_one_failure():
    result = counting({label: {"local_ack_timeout_err": 9000} for label in SCATTERED})
    assert causes(result) == [("cluster", "fail", "congestion")] and not result.findings[0].confirmed


@pytest.mark.parametrize("n_endpoints", [1, 2, 3, 16, 17, 32])
def test_timeouts_fail_however_many_endpoints_have_them(n_endpoints):
    result = counting({label: {"local_ack_timeout_err": 9000} for label in LABELS[:n_endpoints]})
    assert [(finding.severity, finding.confirmed) for finding in result.findings] == [("fail", False)]


def test_timeouts_fail_beside_a_host_that_stands_out_in_other_retransmissions():
    rises = everywhere({"local_ack_timeout_err": 4000}) | {BAD: {"out_of_sequence": 10**6}}
    del rises["gpu003/mlx5_0"]
    assert counting(rises).verdict == "fail"


def test_timeouts_fail_beside_a_warning_on_the_same_part():
    warning = Notices(START, (Notice("warn", "cluster", FABRIC.topology.name, "No GPUDirect."),))
    (finding,) = counting(everywhere({"local_ack_timeout_err": 4000}), also=[warning]).findings
    assert finding.severity == "fail" and "No GPUDirect." in " ".join(finding.evidence)


@pytest.mark.parametrize(
    "step, rises",
    [
        ("diagnose", everywhere(FLOW_CONTROL) | dict.fromkeys(SCATTERED, LOSSY)),
        (ONE_PAIRING, everywhere(LOSSY)),
    ],
)
def test_a_lossy_fabric_takes_the_place_of_its_many_slow_parts(step, rises):
    assert len(counting({}, *SLOW, step=step).findings) > 1
    result = counting(rises, *SLOW, step=step)
    assert causes(result) == [("cluster", "fail", "congestion")]
    assert result.findings[0].ratio == pytest.approx(0.5, abs=0.05) and "PFC" in result.findings[0].action


@pytest.mark.parametrize(
    "rises, faults",
    [
        pytest.param(FLOW_CONTROL, SLOW, id="no loss"),
        pytest.param(RESENT, SLOW, id="no congestion"),
        pytest.param(LOSSY, [HALF], id="one NIC"),
        pytest.param(LOSSY, ["uplinks:leaf1=50%"], id="one leaf"),
        pytest.param(LOSSY, SLOW, id="fast NICs lose as much"),
        pytest.param(LOSSY, ["rail:mlx5_1=50%"], id="a fast rail loses as much"),
        pytest.param(RESENT | OUTSIDE_PFC, [HALF], id="fast NICs have the same class"),
    ],
)
def test_parts_that_may_have_faults_of_their_own_keep_their_findings(rises, faults):
    result = counting(everywhere(rises), *faults, step="diagnose")
    assert ids(result) == ids(counting({}, *faults, step="diagnose")) != []
    assert "congestion" not in {finding.cause for finding in result.findings}


def test_a_cable_that_damages_packets_is_named_and_not_its_partners_loss():
    rises = everywhere(RESENT) | {BAD: RESENT | {"eth1 rx_crc_errors_phy": 9000}}
    assert causes(counting(rises, HALF, step="diagnose")) == [("endpoint", "fail", "cable")]


def test_a_bad_cable_in_a_lossy_fabric_is_a_finding_of_its_own():
    rises = dict.fromkeys(SCATTERED, LOSSY) | {"gpu001/mlx5_0": LOSSY | {"eth1 rx_crc_errors_phy": 9000}}
    assert sorted(causes(counting(rises, *SLOW, step="diagnose"))) == [
        ("cluster", "fail", "congestion"),
        ("endpoint", "fail", "cable"),
    ]


def test_a_host_whose_traffic_misses_the_lossless_priority():
    own = dict.fromkeys(("gpu003/mlx5_0", BAD), RESENT | OUTSIDE_PFC)
    result = counting(everywhere({"packet_seq_err": 9000}) | own, "node:gpu003=50%", step="diagnose")
    (finding,) = result.findings
    assert (finding.id, finding.severity, finding.cause) == ("node:gpu003", "fail", "congestion")
    assert "gpu003 sent 100% of the bytes in priorities that have no PFC" in finding.summary
    with_no_loss = counting({BAD: OUTSIDE_PFC})
    assert ids(with_no_loss) == [] and any("no PFC" in note for note in with_no_loss.notes)


def test_one_host_at_an_end_of_all_the_loss_is_named_without_its_partners():
    rises = everywhere({"packet_seq_err": 4000}) | {BAD: {"out_of_sequence": 130_000}}
    del rises["gpu003/mlx5_0"]
    assert causes(counting(rises)) == [("endpoint", "warn", None)]


def test_a_csv_of_pauses_discards_marks_and_cnps_at_one_nic_passes_with_a_note(cli, saved, tmp_path):
    (tmp_path / "pod.yaml").write_text("version: 1\nnodes: n[1-4]\nrails: [mlx5_0]\nspeed: 400G\n")
    flows = "".join(f"0,n{a}/mlx5_0,n{b}/mlx5_0,48.2\n" for a, b in ("12", "21", "34", "43"))
    (tmp_path / "run.csv").write_text("round,src,dst,GB/s\n" + flows)
    names = "rx_prio3_pause rx_pause_ctrl_phy rx_discards_phy np_cnp_sent np_ecn_marked_roce_packets"
    rows = "".join(f"{600 * n},n3,mlx5_0,{name},{n * 10**6}\n" for n in (0, 1) for name in names.split())
    counters = saved("time,device,port,counter,value\n" + rows)
    status, out, _ = cli(
        "analyze", tmp_path / "run.csv", "--topology", tmp_path / "pod.yaml", "--counters", counters
    )
    said = " ".join(out.split())
    assert status == 0 and "not known" not in said and "congestion counters rose on n3/mlx5_0" in said
    assert "pause frames, discards, ECN marks, CNPs" in said
