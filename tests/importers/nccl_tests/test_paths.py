"""What an nccl-tests log says besides its bandwidths: NCCL's version, the NIC, the warnings and NVLink.

On racks whose hosts NVLink joins, a host's first letter is its rack.
"""

import json
from itertools import combinations

import pytest

from tests.importers.outputs import json_log, nccl_lines, text_log, write_pairwise
from topodiag.importers.measurements import load_run

POD = "nodes: gpu[1-5]\nrails: [mlx5_0]\nspeed: 400G\n"


def found(result):
    return {finding["id"]: finding["severity"] for finding in result["findings"]}


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return lambda log: write_pairwise(tmp_path / "logs", 5, log)


@pytest.fixture(params=[False, True], ids=["alone", "with-topology"])
def maybe_topology(request, write):
    return ("--topology", write("pod.yaml", POD)) if request.param else ()


def versioned(rate_of):
    def log(pair, _):
        version = "2.21.5" if "gpu4" in pair else "2.18.3"
        return text_log(pair, rate_of(pair), style="old", nccl=[f"NCCL version {version}+cuda12.4"])

    return log


def test_slow_runs_that_are_those_of_one_version_blame_no_host(analyze, logs, maybe_topology):
    result = analyze(logs(versioned(lambda pair: 30 if "gpu4" in pair else 46)), *maybe_topology)
    (finding,) = result["findings"]
    assert (result["verdict"], finding["kind"], finding["severity"]) == ("incomplete", "drift", "warn")
    assert all(
        words in finding["summary"] for words in ("2.21.5 is slow (4 runs", "2.18.3 give", "include gpu4")
    )
    assert "DRAIN" not in json.dumps(result)


def test_a_version_that_is_also_fast_excuses_nobody(analyze, logs):
    result = analyze(logs(versioned(lambda pair: 20 if "gpu2" in pair else 46)))
    assert found(result) == {"node:gpu2": "fail"}
    assert "the runs mix NCCL 2.18.3 and 2.21.5" in result["notes"]


def with_other_nic(rate):
    def log(pair, usual):
        lines = [line.replace("mlx5_0", "mlx5_6") if "gpu3:" in line else line for line in nccl_lines(pair)]
        return text_log(pair, rate if "gpu3" in pair else usual, nccl=lines)

    return log


def test_a_host_that_is_slow_on_another_nic_is_a_matter_of_mapping(analyze, logs, maybe_topology):
    result = analyze(logs(with_other_nic(23)), *maybe_topology)
    assert (result["verdict"], found(result)) == ("incomplete", {"placement:gpu3": "warn"})
    assert "gpu3 used mlx5_6" in result["findings"][0]["summary"]


def test_speed_on_another_nic_does_not_pass_the_planned_one(analyze, logs, write):
    folder = logs(with_other_nic(48))
    assert analyze(folder, "--topology", write("pod.yaml", POD))["verdict"] == "incomplete"
    for agreeing in POD + "endpoints: [{name: gpu3/mlx5_0, nics: mlx5_6}]", POD.replace("[mlx5_0]", "1"):
        result = analyze(folder, "--topology", write("pod.yaml", agreeing))
        assert (result["verdict"], result["findings"]) == ("pass", [])


WARN = "gpu1:100:200 [0] net_ofi.cc:12 NCCL WARN NET/OFI registration refused, code -22"


def test_a_failure_quotes_nccl_s_warning(analyze, write):
    start = text_log(["gpu1", "gpu2"], 48, nccl=[WARN]).partition("#  size")[0]
    error = "gpu2: Test NCCL failure common.cu:1 'system error (run with NCCL_DEBUG=INFO for details)'\n"
    result = analyze(write("r.log", start + error))
    assert result["verdict"] == "fail"
    assert "gpu1: NCCL WARN NET/OFI registration refused, code -22" in json.dumps(result["findings"])
    assert "NCCL_DEBUG=INFO for details" not in json.dumps(result)


def test_warnings_of_runs_that_finished_are_one_note(analyze, logs):
    result = analyze(logs(lambda pair, rate: text_log(pair, rate, nccl=[WARN] * ("gpu1" in pair))))
    assert sum("NCCL WARN NET/OFI registration refused" in note for note in result["notes"]) == 1


def test_runs_of_one_rank_each_get_the_hint_on_mpi(analyze, noticed, write):
    one, other = (text_log([host], 48, program="broadcast", style="old") for host in ("gpu1", "gpu2"))
    preamble, rank, other_rank = one.partition("#  Rank")[0], one.splitlines()[3], other.splitlines()[3]
    together = write("b.log", f"{preamble}{preamble}{rank}\n{other_rank}\n")
    for files in [write("a.log", one + other)], [together], [write("1.log", one), write("2.log", other)]:
        result = analyze(*files)
        assert result["verdict"] == "incomplete"
        assert ("incomplete", "singletons") in noticed(*files)
        assert "2 runs" in result["incomplete"][0] and "MPI=1" in result["incomplete"][0]
    assert sum("hung or was killed" in reason for reason in analyze(together)["incomplete"]) == 2


@pytest.mark.parametrize(
    ("program", "busbw", "explained"),
    [("all_reduce", 80, True), ("all_reduce", 95, False), ("sendrecv", 80, False)],
)
def test_bus_bandwidth_over_several_gpus_may_exceed_the_wire(analyze, write, program, busbw, explained):
    log = write("r.log", text_log(["gpu1", "gpu2"], busbw, program, gpus=4))
    result = analyze(log, "--topology", write("pod.yaml", POD))
    said = "all_reduce's busbw over several GPUs a host can exceed the wire" in " ".join(result["notes"])
    assert (said, result["findings"]) == (explained, [])
    assert not explained or "--size" not in json.dumps(result["incomplete"])
    assert explained or result["verdict"] == "incomplete"


def channels(count, via="NET/IB/0/GDRDMA/Shared", first=0):
    lines = nccl_lines(["gpu1", "gpu2"], via)
    return [
        line.replace("Channel 00", f"Channel {n:02}") for n in range(first, first + count) for line in lines
    ]


def said_by_both(message):
    return [f"gpu{rank + 1}:{100 + rank}:1 [0] NCCL INFO {message}" for rank in (0, 1)]


@pytest.mark.parametrize(
    "lines, count",
    [
        ([], None),
        (channels(2), 2),
        ([line for line in channels(4) if line.startswith("gpu1")], 4),
        (said_by_both("NCCL_IB_QPS_PER_CONNECTION set by environment to 4.") + channels(2), 8),
        (said_by_both("NCCL_IB_QPS_PER_CONNECTION set by environment to 4."), None),
        (said_by_both("NET/IB : Made virtual device [0] name=mlx5_0+mlx5_1 speed=400000") + channels(2), 4),
        (channels(4, "NET/IB/0/GDRDMA") + channels(2, first=8), 2),
        (channels(2, "NET/AWS Libfabric/0/GDRDMA"), None),
    ],
    ids=["no log", "channels", "one side", "setting", "setting alone", "fused", "idle rings", "EFA"],
)
def test_a_flow_has_the_queue_pairs_that_its_log_shows(write, lines, count):
    run = load_run([write("r.log", text_log(["gpu1", "gpu2"], 48, nccl=lines))])
    (column,) = [record.queue_pairs for record in run.records() if hasattr(record, "op")]
    assert (column if column is None else column.tolist()) == (count and [count, count])


ONE_RACK, TWO_RACKS = ["a1", "a2", "a3", "a4"], ["a1", "a2", "a3", "b1", "b2"]


def rack_findings(result):
    return result["verdict"], {finding["id"]: finding["severity"] for finding in result["findings"]}


def by_rack(pair):
    return 650 if pair[0][0] == pair[1][0] else 47


def without(host):
    return lambda pair: 47 if host in pair else by_rack(pair)


def logged(pair, rate, states=(), more=()):
    """Return a run with NCCL's own lines. `states` has the hosts whose fabric is not their rack's."""
    lines = []
    for rank, host in enumerate(pair):
        uuid, state = dict(states).get(host, (f"{host[0]}0.5e", 3))
        fabric = f"MNNVL busId 0x801000 fabric UUID {uuid} cliqueId 0x1 state {state} healthMask 0x0"
        lines += [f"{host}:{100 + rank}:7 [0] NCCL INFO {message}" for message in (fabric, *more)]
    via = "P2P/MNNVL" if rate > 100 else "NET/IB/0/GDRDMA"
    return text_log(pair, rate, nccl=lines + nccl_lines(pair, via))


@pytest.fixture
def analyzed(analyze, write):
    """Analyse all pairs of some hosts, with no topology, one with `speed`, or one with `domains` too."""

    def run(hosts, rate_of, log=text_log, topology=None, rails=1):
        files = [write("_".join(pair), log(pair, rate_of(pair))) for pair in combinations(hosts, 2)]
        nodes = [{"name": h} | ({"nvlink_domain": h[0]} if topology == "domains" else {}) for h in hosts]
        pod = {"nodes": nodes, "rails": [f"mlx5_{i}" for i in range(rails)], "speed": "400G"}
        return analyze(*files, *(("--topology", write("pod.yaml", json.dumps(pod))) if topology else ()))

    return run


ANY_TOPOLOGY = pytest.mark.parametrize("topology", [None, "speed", "domains"])


@ANY_TOPOLOGY
@pytest.mark.parametrize("log", [text_log, json_log, logged])
@pytest.mark.parametrize("hosts", [TWO_RACKS, ["a1", "a2", "b1", "b2", "c1", "c2"]], ids=len)
def test_pairs_inside_racks_are_no_yardstick_for_those_between(analyzed, hosts, log, topology):
    result = analyzed(hosts, by_rack, log, topology)
    assert rack_findings(result) == ("pass", {})
    assert any("`nvlink_domain`" in note for note in result["notes"]) == (
        topology != "domains" and log is not logged
    )


@ANY_TOPOLOGY
@pytest.mark.parametrize("program, inside, between", [("all_reduce", 690, 340), ("alltoall", 600, 82)])
def test_racks_are_told_apart_with_several_gpus_a_host(analyzed, topology, program, inside, between):
    def log(pair, rate):
        return text_log(pair, inside if rate > 100 else between, program, gpus=4).replace("H100", "GB200")

    assert rack_findings(analyzed(TWO_RACKS, by_rack, log, topology, rails=4)) == ("pass", {})


@ANY_TOPOLOGY
def test_nvlink_and_the_network_each_have_their_own_curve(analyzed, topology):
    curves = analyzed(TWO_RACKS, by_rack, logged, topology)["curves"]
    largest = max(point["size_bytes"] for point in curves)
    medians = {point["crosses"]: point["median"] for point in curves if point["size_bytes"] == largest}
    assert medians == pytest.approx({"node": 650, "network": 47}, rel=0.02)  # the logs add a latency


def test_hosts_with_many_nics_are_not_taken_for_racks(analyzed):
    def log(pair, rate):
        return text_log(pair, 480 if rate > 100 else 200, "all_reduce", gpus=8)

    result = analyzed(TWO_RACKS, by_rack, log)
    assert result["findings"] and {pair["crosses"] for pair in result["pairs"]} == {"network"}


@ANY_TOPOLOGY
@pytest.mark.parametrize("inside", [False, True], ids=["NIC", "NVLink"])
def test_a_slow_host_is_still_found_on_either_route(analyzed, topology, inside):
    def rate_of(pair):
        return by_rack(pair) / (2 if "a2" in pair and (by_rack(pair) > 100) == inside else 1)

    verdict, findings = rack_findings(analyzed([*ONE_RACK, "b1", "b2", "b3"], rate_of, topology=topology))
    assert verdict == "fail" and [name.partition(":")[2][:2] for name in findings] == ["a2"]


def test_the_network_between_racks_is_held_to_its_line_rate(analyzed):
    result = analyzed(TWO_RACKS, lambda pair: 650 if by_rack(pair) > 100 else 20, topology="speed")
    assert rack_findings(result) == ("fail", {"cluster:pod": "fail"})


@ANY_TOPOLOGY
@pytest.mark.parametrize("hosts", [ONE_RACK[1:3], ONE_RACK, TWO_RACKS], ids=len)
def test_a_host_whose_log_shows_it_off_the_fabric_fails(analyzed, hosts, topology):
    result = analyzed(hosts, without("a3"), lambda *run: logged(*run, {"a3": ("0.0", 2)}), topology)
    assert rack_findings(result) == ("fail", {"node:a3": "fail"})
    assert result["findings"][0]["confirmed"] and "nvidia-smi -q" in result["findings"][0]["action"]


@pytest.mark.parametrize(
    "log",
    [text_log, json_log, lambda *run: logged(*run, {"a3": ("0.0", 3)})],
    ids=["text", "JSON", "no UUID"],
)
def test_a_host_that_only_takes_the_network_is_never_a_pass(analyzed, log):
    assert rack_findings(analyzed(ONE_RACK, without("a3"), log, "domains")) == ("fail", {"node:a3": "fail"})
    unsure = analyzed(ONE_RACK, without("a3"), log)
    assert rack_findings(unsure) == ("incomplete", {}) and unsure["incomplete"][0].startswith("a3 ")


@pytest.mark.parametrize("log, topology", [(logged, None), (text_log, "domains")])
def test_a_host_may_be_alone_in_its_rack(analyzed, log, topology):
    assert rack_findings(analyzed(["a1", "a2", "b1"], by_rack, log, topology)) == ("pass", {})


def test_hosts_whose_nvlink_stays_inside_them_have_no_uuid_and_pass(analyzed):
    states = dict.fromkeys(ONE_RACK, ("0.0", 3))
    assert rack_findings(analyzed(ONE_RACK, lambda _: 47, lambda *run: logged(*run, states))) == ("pass", {})


def test_a_rack_that_never_used_nvlink_passes_only_if_that_was_meant(analyzed):
    def turned_off(*run):
        return logged(*run, more=["NCCL_MNNVL_ENABLE set by environment to 0."])

    def turned_off_in_json(*run):
        return json_log(*run).replace("TOKEN=not-for-reports", "NCCL_MNNVL_ENABLE=0")

    assert rack_findings(analyzed(ONE_RACK, lambda _: 47, text_log, "domains")) == ("incomplete", {})
    for log in turned_off, turned_off_in_json:
        assert rack_findings(analyzed(ONE_RACK, lambda _: 47, log, "domains")) == ("pass", {})


def test_a_domain_that_nvlink_splits_in_two_is_no_pass(analyzed):
    result = analyzed(
        ONE_RACK, lambda pair: 650 if pair in (("a1", "a2"), ("a3", "a4")) else 47, topology="domains"
    )
    assert rack_findings(result) == ("incomplete", {})


@ANY_TOPOLOGY
def test_a_host_whose_runs_all_die_is_the_only_finding(analyzed, topology):
    def log(pair, rate):
        whole = text_log(pair, rate)
        return whole.partition("#  size")[0] + "Test NCCL failure common.cu:1\n" if "a4" in pair else whole

    verdict, findings = rack_findings(analyzed([*ONE_RACK, "b1", "b2"], by_rack, log, topology))
    assert verdict == "fail" and {name.partition(":")[2][:2] for name in findings} == {"a4"}


@ANY_TOPOLOGY
def test_a_host_whose_pairs_over_nvlink_all_fail_is_a_node_and_no_endpoint(analyzed, topology):
    def log(pair, rate):
        whole = logged(pair, rate)
        if "a2" not in pair:
            return whole
        start = [line for line in whole.partition("#  size")[0].splitlines() if " via " not in line]
        warning = f"a2:{100 + pair.index('a2')}:7 [0] transport/p2p.cc:1 NCCL WARN Cuda failure 800"
        return "\n".join([*start, warning, "a2: Test NCCL failure common.cu:1 'unhandled cuda error'\n"])

    result = analyzed(ONE_RACK, by_rack, log, topology, rails=4)
    assert rack_findings(result) == ("fail", {"node:a2": "fail"})


def test_a_csv_shows_racks_too_unless_a_host_is_in_none(analyze, write):
    def table(hosts, rate_of):
        rows = [
            f"{number},{a}/mlx5_0,{b}/mlx5_0,{rate_of(pair)}"
            for number, pair in enumerate(combinations(hosts, 2))
            for a, b in (pair, pair[::-1])
        ]
        return write("m.csv", "\n".join(["round,src,dst,GB/s", *rows, ""]))

    assert rack_findings(analyze(table(TWO_RACKS, by_rack))) == ("pass", {})
    verdict, findings = rack_findings(analyze(table([*ONE_RACK, "a5"], without("a3"))))
    assert (verdict, list(findings)) == ("fail", ["endpoint:a3/mlx5_0"])
