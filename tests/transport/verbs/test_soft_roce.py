"""The `rdma` transport on the kernel's own verbs. One boot of an emulated machine runs every case."""

import json

import pytest

from tests.lab.soft_roce.cases import Case, run_cases
from tests.lab.soft_roce.machine import why_no_machine
from tests.lab.soft_roce.wiring import Fabric, cut, device_of, heal, set_mtu, set_rate
from tests.measuring import pair_rounds
from tests.needs import unavailable
from topodiag.journal.reader import open_run

pytestmark = pytest.mark.ranks

FABRIC = Fabric(nodes=4, rails=1, spines=0, mbit=20)
BAD = "node1/rail0"
CABLE = (BAD, "leaf0")
TIMEOUT_S = 12
BRIEF = f"bisection --size 64K --iters 16 --warmup-iters 0 --timeout {TIMEOUT_S}"
PERFTEST = "ib_write_bw --gid-index 1 --iters 40 --CPU-freq --report_gbits --output=bandwidth --ib-dev"
HOSTS = ("node0", "node1")
CASES = {
    "perftest": Case(
        before=f"""{PERFTEST} {device_of(BAD)} >/dev/null &
        until ss -Hltn | grep -q .; do sleep 1; done
        {PERFTEST} {device_of("node0/rail0")} 127.0.0.1 >gbits; wait"""
    ),
    "two nodes": Case("bisection"),
    "latency": Case("latency --iters 20"),
    "healthy": Case(BRIEF, nodes=4),
    "half rate": Case(BRIEF, nodes=4, before=set_rate(*CABLE, 10), after=set_rate(*CABLE, FABRIC.mbit)),
    "dead": Case(BRIEF, nodes=4, before=cut(*CABLE), after=heal(*CABLE)),
    "link-local gid": Case(BRIEF, variables={host: {"NCCL_IB_GID_INDEX": "0"} for host in HOSTS}),
    "two unfit hosts": Case(
        BRIEF, nodes=4, memlock={"node1": 2**20}, variables={"node2": {"NCCL_IB_GID_INDEX": "7"}}
    ),
    "small mtu": Case(BRIEF, before=set_mtu("leaf0", BAD, 1500)),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    if reason := why_no_machine():
        unavailable(reason)
    return run_cases(FABRIC, CASES, tmp_path_factory.mktemp("soft-roce"))


def result_of(folder, status):
    result = json.loads((folder / "out").read_text())
    assert (result["transport"], int((folder / "status").read_text())) == ("rdma", status), result
    return result


def named(result):
    return [(f["kind"], f["target"], f["severity"], f["confirmed"]) for f in result["findings"]]


def causes(folder):
    notices = (n for record in open_run(folder / "run").records() for n in getattr(record, "notices", ()))
    return {(n.target, n.cause) for n in notices if n.level == "incomplete" and n.cause}


def test_the_bandwidth_is_within_two_percent_of_ib_write_bw(folders):
    theirs = float((folders["perftest"] / "gbits").read_text()) / 8
    ours = [pair["gbytes_per_s"] for pair in result_of(folders["two nodes"], 0)["pairs"]]
    assert ours == pytest.approx([theirs] * 2, rel=0.02)
    assert theirs == pytest.approx(FABRIC.mbit / 8000, rel=0.05)


def test_a_healthy_fabric_passes(folders):
    result = result_of(folders["healthy"], 0)
    assert (result["findings"], result["endpoints"]["measured"]) == ([], 4)
    assert result["marks"]["line_fail"] == 0.83
    assert {count for record in pair_rounds(folders["healthy"] / "run") for count in record.queue_pairs} == {
        1
    }


def test_latency_is_measured(folders):
    result = result_of(folders["latency"], 3)  # one pair has no peers
    assert min(pair["latency_us"] for pair in result["pairs"]) > 0


def test_a_nic_at_half_rate_is_named(folders):
    result = result_of(folders["half rate"], 1)
    assert named(result) == [("endpoint", BAD, "fail", True)]
    assert result["findings"][0]["ratio"] == pytest.approx(0.5, abs=0.05)


def test_a_dead_cable_is_named_and_no_round_waits_out_its_deadline(folders):
    result = result_of(folders["dead"], 1)
    assert (named(result), result["findings"][0]["ratio"]) == ([("endpoint", BAD, "fail", True)], 0)
    troubles = [text for record in pair_rounds(folders["dead"] / "run") for text in record.details.values()]
    assert troubles
    assert not [text for text in troubles if "not done after" in text]


@pytest.mark.parametrize(
    ("case", "cause", "fix"), [("link-local gid", "gid", "NCCL_IB_GID_INDEX"), ("small mtu", "mtu", "4200")]
)
def test_a_setting_that_loses_packets_gets_its_fix_and_blames_no_cable(folders, case, cause, fix):
    result = result_of(folders[case], 3)
    assert (result["findings"], {its for _, its in causes(folders[case])}) == ([], {cause})
    assert fix in str(result["incomplete"])


def test_hosts_with_little_locked_memory_or_no_such_gid_are_left_out_and_the_rest_measured(folders):
    result = result_of(folders["two unfit hosts"], 1)
    assert causes(folders["two unfit hosts"]) == {("node1/rail0", "software"), ("node2/rail0", "gid")}
    assert [(f["kind"], f["target"], f["cause"]) for f in result["findings"]] == [
        ("setting", "node2/rail0", "gid")
    ]
    assert result["endpoints"]["measured"] == 2
    assert "LimitMEMLOCK" in str(result["incomplete"])
