"""The cause of a slow or failed pair, from what other tools' logs say of it."""

import json
import random
import re
from itertools import combinations, permutations

import pytest

from tests.importers.outputs import json_log, nccl_lines, perftest_log, text_log
from topodiag.core.causes import CLUE, TEST_SETTING
from topodiag.importers.measurements import load_run
from topodiag.journal.records import Notices

HOSTS = [f"gpu{n}" for n in range(1, 6)]
POD = "nodes: gpu[1-5]\nrails: [mlx5_0]\nspeed: 400G\n"
TWO_LEAVES = (
    POD
    + """fabric:
  links:
    - {a: "gpu[1-3]/mlx5_0", b: leaf1}
    - {a: "gpu[4-5]/mlx5_0", b: leaf2}
    - {a: "leaf[1-2]", b: spine1, count: 3}
"""
)
COMPLETION = "NET/IB: Got completion from peer 192.0.2.9<4021> with status={} opcode=0 len=0 vendor err 81"
CABLE_ADVICE = re.compile(r"cable|transceiver", re.IGNORECASE)


def nccl_run(pair, rate, says=lambda host: (), warning=None, via="NET/IB/0/GDRDMA"):
    """Return a run in which each host logs `says(host)`. With a `warning`, a host and its words, it dies."""
    lines = nccl_lines(pair, via) if via else []
    lines += [f"{h}:{100 + i}:200 [0] NCCL INFO {text}" for i, h in enumerate(pair) for text in says(h)]
    log = text_log(pair, rate or 1, nccl=lines)
    if not warning:
        return log
    host, words = warning
    return (
        f"{log[: log.index('#  size')]}{host}:{100 + pair.index(host)}:200 [0] net.cc:1 NCCL WARN {words}\n"
        f"{host}: Test NCCL failure common.cu:411 'unhandled system error / '\n"
    )


def perftest_run(pair, rate, printed=(), flags="", **options):
    """Return a client's command and output on RoCE, with more lines among its settings."""
    log = perftest_log(*pair, rate, roce=True, **options)
    more = "".join(f" {line}\n" for line in ("Link type       : Ethernet", *printed))
    command = f"root@{pair[0]}:~# ib_write_bw {flags} {pair[1]}\n"
    return command + log.replace(" TX depth", f"{more} TX depth")


@pytest.fixture
def verdict(analyze, write):
    """Analyze `run(pair)` for every pair of hosts."""

    def of(run, topology=POD, hosts=HOSTS):
        log = write("all.log", "".join(run(pair) for pair in combinations(hosts, 2)))
        return analyze(log, *(["--topology", write("pod.yaml", topology)] if topology else []))

    return of


def only(result, target, cause):
    (finding,) = result["findings"]
    assert (result["verdict"], finding["target"], finding["cause"]) == ("fail", target, cause)
    if cause:
        assert finding["evidence"][0] == finding["cause_evidence"]
        assert not CABLE_ADVICE.search(finding["action"])
    return finding


# What a run's own error says


@pytest.mark.parametrize("topology", [POD, None])
@pytest.mark.parametrize(
    ("warning", "cause", "fix"),
    [
        (COMPLETION.format(4), "acs", "ACS and the IOMMU"),
        (COMPLETION.format("IBV_WC_LOC_PROT_ERR(4)"), "acs", "ACS and the IOMMU"),
        (COMPLETION.format(1), "mtu", "same MTU"),
        ("Call to ibv_modify_qp failed with error Invalid argument", "gid", "NCCL_IB_GID_INDEX"),
        ("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "software", "ulimit -l"),
        ("MNNVL (cliqueSize 8) is available but not working on this system.", "nvlink", "IMEX"),
        ("Cuda failure 800 'operation not permitted'", None, "Xid"),  # these GPUs have no multi-node NVLink
    ],
)
def test_an_error_gives_the_cause_and_the_fix(verdict, topology, warning, cause, fix):
    def run(pair):
        return nccl_run(pair, 48, warning=("gpu2", warning) if "gpu2" in pair else None)

    assert fix in only(verdict(run, topology), "gpu2/mlx5_0" if topology else "gpu2", cause)["action"]


def test_cuda_error_800_on_multi_node_nvlink_points_to_imex(verdict):
    joined = ["MNNVL busId 0x801000 fabric UUID 6a1d.90c4 cliqueId 0x7 state 3 healthMask 0xaa"]

    def run(pair):
        warning = ("gpu2", "Cuda failure 800 'operation not permitted'") if "gpu2" in pair else None
        return nccl_run(pair, 650, lambda _: joined, warning, via=None)

    action = only(verdict(run, None), "gpu2", "nvlink")["action"]
    assert "nvidia-imex-ctl" in action and "nvidia-caps-imex-channels" in action


def test_an_error_that_the_partners_report_lies_with_the_host_that_no_run_got_past(verdict):
    def run(pair):
        partner = pair[pair[0] == "gpu2"]
        return nccl_run(pair, 48, warning=(partner, COMPLETION.format(11)) if "gpu2" in pair else None)

    only(verdict(run), "gpu2/mlx5_0", "acs")


def test_lost_packets_alone_give_no_cause_and_no_cable_to_replace(verdict):
    def run(pair):
        return nccl_run(pair, 48, warning=("gpu2", COMPLETION.format(12)) if "gpu2" in pair else None)

    action = only(verdict(run), "gpu2/mlx5_0", None)["action"]
    assert "preflight" in action and "replace" not in action


def test_one_runs_error_does_not_explain_why_the_others_are_slow(verdict):
    def run(pair):
        warning = ("gpu2", "Too many open files") if pair == ("gpu1", "gpu2") else None
        return nccl_run(pair, 24 if "gpu2" in pair else 48, warning=warning)

    assert {finding["cause"] for finding in verdict(run)["findings"] if finding["ratio"]} == {None}


@pytest.mark.parametrize("status", ["status 4:", "status-local protection error (4):"])
@pytest.mark.parametrize(("flags", "cause"), [("--use_cuda=0", "acs"), ("", None)])
def test_perftest_points_to_acs_only_from_gpu_memory(verdict, status, flags, cause):
    def run(pair):
        error = {"error": f"Failed {status} wr_id 0 syndrom 0x51"} if "gpu1" in pair else {}
        return perftest_run(pair, 48, flags=flags, **error)

    assert "IOMMU" in only(verdict(run), "gpu1/mlx5_0", cause)["action"]


def test_a_collective_that_died_is_given_its_fix(analyze, write):
    log = nccl_run(HOSTS, 0, warning=("gpu3", COMPLETION.format(4)))
    assert any("ACS and the IOMMU" in reason for reason in analyze(write("world.log", log))["incomplete"])


# The setting that divides the slow runs from the fast ones


def variable(name, value):
    return [f"{name} set by environment to {value}."]


def queue_pair(mtu=5, gid=3):
    return [
        f"NET/IB: ncclIbConnect: NCCL Dev 0 IbDev 0 Port 1 qp_num 311 mtu {mtu} GID {gid} (0/A02C0FFFF0000)"
    ]


@pytest.mark.parametrize(
    ("odd", "usual", "cause", "evidence", "fix"),
    [
        (
            [],
            variable("NCCL_IB_TC", 104),
            "congestion",
            "gpu4 alone ran without NCCL_IB_TC",
            "NCCL_IB_TC=104",
        ),
        (variable("NCCL_IB_SL", 1), [], "congestion", "with NCCL_IB_SL=1", "without NCCL_IB_SL"),
        (variable("NCCL_MAX_CTAS", 1), variable("NCCL_MAX_CTAS", 8), "software", "CTAS=1", "CTAS=8"),
        (
            ["NET/IB : Using [0]mlx5_0:1/IB ; OOB eth0:192.0.2.1<0>"],
            [],
            "software",
            "order: OFF",
            "order: ON",
        ),
    ],
)
def test_a_setting_of_nccl_that_only_the_slow_host_has(verdict, odd, usual, cause, evidence, fix):
    def run(pair):
        return nccl_run(pair, 22 if "gpu4" in pair else 47, lambda host: odd if host == "gpu4" else usual)

    result = verdict(run)
    finding = only(result, "gpu4/mlx5_0", cause)
    assert evidence in finding["cause_evidence"] and fix in finding["action"]
    assert not any(evidence in note for note in result["notes"])


@pytest.mark.parametrize(
    ("odd", "usual", "rate", "cause"), [(3, 5, 37, "mtu"), (3, 5, 22, None), (5, 3, 37, None)]
)
@pytest.mark.parametrize("tool", ["nccl", "perftest"])
def test_an_mtu_is_the_cause_only_of_a_loss_that_smaller_packets_bring(
    verdict, tool, odd, usual, rate, cause
):
    def run(pair, odd=odd):
        slow = "gpu4" in pair
        if tool == "perftest":
            mtu = f"Mtu             : {128 << (odd if slow else usual)}[B]"
            return perftest_run(pair, rate if slow else 48, [mtu])
        return nccl_run(pair, rate if slow else 48, lambda host: queue_pair(odd if host == "gpu4" else usual))

    result = verdict(run)
    finding = only(result, "gpu4/mlx5_0", cause)
    assert f"MTU {128 << odd}" in finding["evidence"][0]
    assert (f"with MTU {128 << usual}" in finding["action"]) == bool(cause)
    alone = only(verdict(lambda pair: run(pair, usual)), "gpu4/mlx5_0", None)
    assert finding["confirmed"] == (alone["confirmed"] and not cause)
    assert not (cause and result["repair"]["drain"])


def test_a_small_mtu_and_a_length_error_are_one_cause(verdict):
    def run(pair):
        warning = ("gpu4", COMPLETION.format(1)) if "gpu4" in pair else None
        return nccl_run(pair, 47, lambda host: queue_pair(3 if host == "gpu4" else 5), warning)

    finding = only(verdict(run), "gpu4/mlx5_0", "mtu")
    assert all(words in finding["cause_evidence"] for words in ("MTU 1024", "MTU 4096", "length error"))


def test_the_environment_in_the_json_is_compared(analyze, tmp_path):
    for pair in permutations(HOSTS, 2):
        report = json.loads(json_log(pair, 20 if "gpu3" in pair else 47))
        report["env"] += ["NCCL_MAX_NCHANNELS=1"] if "gpu3" in pair else ["NCCL_DEBUG=WARN"]
        (tmp_path / f"{pair[0]}_{pair[1]}.json").write_text(json.dumps(report))
    assert "with NCCL_MAX_NCHANNELS=1" in only(analyze(tmp_path), "gpu3", "software")["cause_evidence"]


@pytest.mark.parametrize(
    ("odd", "usual", "cause", "evidence"),
    [
        ((["PCIe relax order: OFF"],), (["PCIe relax order: ON"],), "software", "PCIe relax order: OFF"),
        (([], ""), ([], "--tclass=106"), "congestion", "no traffic class"),
        (([], "--rate_limit 200"), ([], ""), "software", "rate limit 200"),
    ],
)
@pytest.mark.parametrize("host", ["gpu1", "gpu3", "gpu5"], ids=["client", "either", "server"])
def test_a_setting_of_perftest_that_only_the_slow_runs_have_drains_no_node(
    verdict, host, odd, usual, cause, evidence
):
    result = verdict(lambda pair: perftest_run(pair, *((25, *odd) if host in pair else (48, *usual))))
    finding = only(result, f"{host}/mlx5_0", cause)
    assert evidence in finding["cause_evidence"] and host in finding["action"]
    assert not finding["confirmed"] and not result["repair"]["drain"]


def test_a_slow_host_with_the_usual_settings_has_no_cause_and_is_drained(verdict):
    result = verdict(lambda pair: perftest_run(pair, 25 if "gpu1" in pair else 48, ["PCIe relax order: ON"]))
    assert only(result, "gpu1/mlx5_0", None)["confirmed"] and result["repair"]["drain"]


@pytest.mark.parametrize(
    "says",
    [
        lambda host: queue_pair(gid=int(host[3:])),
        lambda host: variable("NCCL_DEBUG_FILE", "other" if host == "gpu4" else "usual"),
        lambda host: variable("NCCL_IB_TC", 104) if host in ("gpu1", "gpu2", "gpu3") else [],
        lambda host: queue_pair(mtu=3),
    ],
    ids=["each its own", "no bearing", "a fast host has it too", "all have it"],
)
def test_a_setting_that_does_not_divide_the_runs_is_no_cause(verdict, says):
    only(verdict(lambda pair: nccl_run(pair, 22 if "gpu4" in pair else 47, says)), "gpu4/mlx5_0", None)


def test_a_run_that_died_before_it_read_a_variable_did_not_lack_it(verdict):
    def run(pair):
        if "gpu4" in pair:
            return nccl_run(pair, 0, lambda _: ["Using network IB"], ("gpu4", "something new"), via=None)
        return nccl_run(pair, 47, lambda _: variable("NCCL_IB_TC", 104))

    only(verdict(run), "gpu4/mlx5_0", None)


def test_two_slow_hosts_keep_their_own_causes(verdict):
    def run(pair):
        rate = 12 if "gpu1" in pair else 30 if "gpu4" in pair else 47
        return nccl_run(pair, rate, lambda host: [] if host == "gpu4" else variable("NCCL_IB_TC", 104))

    result = verdict(run, POD.replace("1-5", "1-7"), [*HOSTS, "gpu6", "gpu7"])
    assert {f["target"]: f["cause"] for f in result["findings"]} == {
        "gpu1/mlx5_0": None,
        "gpu4/mlx5_0": "congestion",
    }


def clues_of(*files):
    records = (record for record in load_run(files).records() if isinstance(record, Notices))
    return [notice for record in records for notice in record.notices if notice.kind in (CLUE, TEST_SETTING)]


@pytest.mark.parametrize("seed", range(10))
def test_healthy_runs_give_no_clue_whatever_their_settings(write, seed):
    chance = random.Random(seed)
    says = {
        host: queue_pair(chance.choice([4, 5]), chance.choice([3, 5]))
        + variable("NCCL_X", chance.randrange(2))
        for host in HOSTS
    }
    runs = (nccl_run(pair, chance.uniform(43, 47), says.get) for pair in combinations(HOSTS, 2))
    assert clues_of(write("all.log", "".join(runs))) == []


@pytest.mark.parametrize(
    "name",
    [
        "nccl-tests-pairwise/healthy10",
        "nccl-tests-pairwise/faulty17",
        "nccl-tests",
        "nccl-debug/jeanzay-a100-ib.log",
        "nccl-debug/softverbs-healthy-net-ib.log",
    ],
)
def test_public_logs_that_show_no_cause_are_given_none(samples, name):
    assert clues_of(samples / name) == []


# Settings that all the runs share


def link_local(pair, lost):
    error = {"error": "Failed status 12: wr_id 0 syndrom 0x81"} if lost else {}
    log = perftest_run(pair, 48, ["GID index       : 0"], **error)
    return log.replace("GID: 00:00:", "GID: 254:128:")


@pytest.mark.parametrize("topology", [TWO_LEAVES, POD])
def test_a_link_local_gid_explains_why_nothing_crosses_a_router(verdict, topology):
    result = verdict(lambda pair: link_local(pair, (pair[0] < "gpu4") != (pair[1] < "gpu4")), topology)
    assert result["findings"] and {finding["cause"] for finding in result["findings"]} == {"gid"}
    assert not result["repair"]["drain"]
    finding = result["findings"][0]
    assert "GID index 0, a link-local" in finding["cause_evidence"] and "RoCE v2" in finding["action"]


def test_a_link_local_gid_that_serves_the_others_does_not_explain_one_dead_host(verdict):
    only(verdict(lambda pair: link_local(pair, "gpu2" in pair)), "gpu2/mlx5_0", None)


def on_a_bond(verdict, rate_of, queue_pairs=1):
    def run(pair):
        log = perftest_run(pair, rate_of(pair)).replace("mlx5_0", "mlx5_bond_0")
        return log.replace("qps   : 1", f"qps   : {queue_pairs}")

    return verdict(run, POD.replace("mlx5_0", "mlx5_bond_0"))


def test_one_queue_pair_on_a_bond_explains_half_its_rate(verdict):
    action = only(on_a_bond(verdict, lambda _: 24.4), "pod", "software")["action"]
    assert "-q" in action and "NCCL_IB_QPS_PER_CONNECTION" in action


@pytest.mark.parametrize(("rate", "queue_pairs"), [(24.4, 8), (5, 1)])
def test_a_bond_explains_nothing_else(verdict, rate, queue_pairs):
    only(on_a_bond(verdict, lambda _: rate, queue_pairs), "pod", None)


def test_a_host_that_is_slower_than_one_member_has_a_fault_of_its_own(verdict):
    result = on_a_bond(verdict, lambda pair: 6 if "gpu2" in pair else 24.4)
    assert {f["kind"]: f["cause"] for f in result["findings"]} == {"cluster": "software", "endpoint": None}


# The repair


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            lambda pair: perftest_run(
                pair, *((25, ["Mtu : 1024[B]"]) if "gpu1" in pair else (48, ["Mtu : 4096[B]"]))
            ),
            lambda pair: perftest_run(pair, 48, ["Mtu : 4096[B]"]),
        ),
        (
            lambda pair: nccl_run(
                pair, 47, warning=("gpu2", COMPLETION.format(4)) if "gpu2" in pair else None
            ),
            lambda pair: nccl_run(pair, 47),
        ),
        (
            lambda pair: link_local(pair, (pair[0] < "gpu4") != (pair[1] < "gpu4")),
            lambda pair: perftest_run(pair, 48, ["GID index : 3"]),
        ),
        (
            lambda pair: perftest_run(pair, 24.4),
            lambda pair: perftest_run(pair, 48).replace("qps   : 1", "qps   : 8"),
        ),
    ],
    ids=["mtu", "acs", "gid", "queue pairs"],
)
def test_new_logs_show_that_a_setting_was_repaired(cli, write, before, after):
    logs = [
        write(name, "".join(map(run, combinations(HOSTS, 2)))) for name, run in (("a", before), ("b", after))
    ]
    status, out, _ = cli("compare", *logs, "--topology", write("pod.yaml", TWO_LEAVES), "--json")
    assert (status, len(json.loads(out)["fixed"])) == (0, 1), out


def test_a_queue_pair_that_could_not_be_connected_is_given_a_test_and_no_cause(verdict):
    def run(pair):
        log = perftest_run(pair, 48)
        return f"{log[: log.index(' #bytes')]}Failed to modify QP 311 to RTR\n" if "gpu2" in pair else log

    assert "show_gids" in only(verdict(run), "gpu2/mlx5_0", None)["action"]


def test_runs_with_fewer_queue_pairs_than_the_fast_ones_confirm_nothing(verdict):
    def run(pair):
        log = perftest_run(pair, 24 if "gpu2" in pair else 48)
        return log if "gpu2" in pair else log.replace("qps   : 1", "qps   : 4")

    (finding,) = verdict(run)["findings"]
    assert (finding["cause"], finding["confirmed"]) == ("software", False)
    assert "with 1 queue pair was slow" in finding["cause_evidence"]
