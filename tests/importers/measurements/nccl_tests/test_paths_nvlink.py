"""Measurements on racks whose hosts NVLink joins. A host's first letter is its rack."""

import json
from itertools import combinations

import pytest

from tests.importers.measurements.outputs import json_log, nccl_lines, text_log

ONE_RACK, TWO_RACKS = ["a1", "a2", "a3", "a4"], ["a1", "a2", "a3", "b1", "b2"]


def found(result):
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
def judged(analyze, write):
    """Analyse all pairs of some hosts, with no topology, one with `speed`, or one with `domains` too."""

    def judge(hosts, rate_of, log=text_log, topology=None, rails=1):
        files = [write("_".join(pair), log(pair, rate_of(pair))) for pair in combinations(hosts, 2)]
        nodes = [{"name": h} | ({"nvlink_domain": h[0]} if topology == "domains" else {}) for h in hosts]
        pod = {"nodes": nodes, "rails": [f"mlx5_{i}" for i in range(rails)], "speed": "400G"}
        return analyze(*files, *(("--topology", write("pod.yaml", json.dumps(pod))) if topology else ()))

    return judge


ANY_TOPOLOGY = pytest.mark.parametrize("topology", [None, "speed", "domains"])


@ANY_TOPOLOGY
@pytest.mark.parametrize("log", [text_log, json_log, logged])
@pytest.mark.parametrize("hosts", [TWO_RACKS, ["a1", "a2", "b1", "b2", "c1", "c2"]], ids=len)
def test_pairs_inside_racks_are_no_yardstick_for_those_between(judged, hosts, log, topology):
    result = judged(hosts, by_rack, log, topology)
    assert found(result) == ("pass", {})
    assert any("`nvlink_domain`" in note for note in result["notes"]) == (
        topology != "domains" and log is not logged
    )


@ANY_TOPOLOGY
@pytest.mark.parametrize("program, inside, between", [("all_reduce", 690, 340), ("alltoall", 600, 82)])
def test_racks_are_told_apart_with_several_gpus_a_host(judged, topology, program, inside, between):
    def log(pair, rate):
        return text_log(pair, inside if rate > 100 else between, program, gpus=4).replace("H100", "GB200")

    assert found(judged(TWO_RACKS, by_rack, log, topology, rails=4)) == ("pass", {})


def test_hosts_with_many_nics_are_not_taken_for_racks(judged):
    def log(pair, rate):
        return text_log(pair, 480 if rate > 100 else 200, "all_reduce", gpus=8)

    result = judged(TWO_RACKS, by_rack, log)
    assert result["findings"] and {pair["crosses"] for pair in result["pairs"]} == {"network"}


@ANY_TOPOLOGY
@pytest.mark.parametrize("inside", [False, True], ids=["NIC", "NVLink"])
def test_a_slow_host_is_still_found_on_either_route(judged, topology, inside):
    def rate_of(pair):
        return by_rack(pair) / (2 if "a2" in pair and (by_rack(pair) > 100) == inside else 1)

    verdict, findings = found(judged([*ONE_RACK, "b1", "b2", "b3"], rate_of, topology=topology))
    assert verdict == "fail" and [name.partition(":")[2][:2] for name in findings] == ["a2"]


def test_the_network_between_racks_is_held_to_its_line_rate(judged):
    result = judged(TWO_RACKS, lambda pair: 650 if by_rack(pair) > 100 else 20, topology="speed")
    assert found(result) == ("fail", {"cluster:pod": "fail"})


@ANY_TOPOLOGY
@pytest.mark.parametrize("hosts", [ONE_RACK[1:3], ONE_RACK, TWO_RACKS], ids=len)
def test_a_host_whose_log_shows_it_off_the_fabric_fails(judged, hosts, topology):
    result = judged(hosts, without("a3"), lambda *run: logged(*run, {"a3": ("0.0", 2)}), topology)
    assert found(result) == ("fail", {"node:a3": "fail"})
    assert result["findings"][0]["confirmed"] and "nvidia-smi -q" in result["findings"][0]["action"]


@pytest.mark.parametrize(
    "log",
    [text_log, json_log, lambda *run: logged(*run, {"a3": ("0.0", 3)})],
    ids=["text", "JSON", "no UUID"],
)
def test_a_host_that_only_takes_the_network_is_never_a_pass(judged, log):
    assert found(judged(ONE_RACK, without("a3"), log, "domains")) == ("fail", {"node:a3": "fail"})
    unsure = judged(ONE_RACK, without("a3"), log)
    assert found(unsure) == ("incomplete", {}) and unsure["incomplete"][0].startswith("a3 ")


@pytest.mark.parametrize("log, topology", [(logged, None), (text_log, "domains")])
def test_a_host_may_be_alone_in_its_rack(judged, log, topology):
    assert found(judged(["a1", "a2", "b1"], by_rack, log, topology)) == ("pass", {})


def test_hosts_whose_nvlink_stays_inside_them_have_no_uuid_and_pass(judged):
    states = dict.fromkeys(ONE_RACK, ("0.0", 3))
    assert found(judged(ONE_RACK, lambda _: 47, lambda *run: logged(*run, states))) == ("pass", {})


def test_a_rack_that_never_used_nvlink_passes_only_if_that_was_meant(judged):
    def turned_off(*run):
        return logged(*run, more=["NCCL_MNNVL_ENABLE set by environment to 0."])

    def turned_off_in_json(*run):
        return json_log(*run).replace("TOKEN=not-for-reports", "NCCL_MNNVL_ENABLE=0")

    assert found(judged(ONE_RACK, lambda _: 47, text_log, "domains")) == ("incomplete", {})
    for log in turned_off, turned_off_in_json:
        assert found(judged(ONE_RACK, lambda _: 47, log, "domains")) == ("pass", {})


def test_a_domain_that_nvlink_splits_in_two_is_no_pass(judged):
    result = judged(
        ONE_RACK, lambda pair: 650 if pair in (("a1", "a2"), ("a3", "a4")) else 47, topology="domains"
    )
    assert found(result) == ("incomplete", {})


@ANY_TOPOLOGY
def test_a_host_whose_runs_all_die_is_the_only_finding(judged, topology):
    def log(pair, rate):
        whole = text_log(pair, rate)
        return whole.partition("#  size")[0] + "Test NCCL failure common.cu:1\n" if "a4" in pair else whole

    verdict, findings = found(judged([*ONE_RACK, "b1", "b2"], by_rack, log, topology))
    assert verdict == "fail" and {name.partition(":")[2][:2] for name in findings} == {"a4"}


def test_a_csv_shows_racks_too_unless_a_host_is_in_none(analyze, write):
    def table(hosts, rate_of):
        rows = [
            f"{number},{a}/mlx5_0,{b}/mlx5_0,{rate_of(pair)}"
            for number, pair in enumerate(combinations(hosts, 2))
            for a, b in (pair, pair[::-1])
        ]
        return write("m.csv", "\n".join(["round,src,dst,GB/s", *rows, ""]))

    assert found(analyze(table(TWO_RACKS, by_rack))) == ("pass", {})
    verdict, findings = found(analyze(table([*ONE_RACK, "a5"], without("a3"))))
    assert (verdict, list(findings)) == ("fail", ["endpoint:a3/mlx5_0"])
