"""`topodiag analyze` on the output of nccl-tests."""

import pytest

from tests.importers.outputs import json_log, nccl_lines, text_log, write_pairwise

PAIR = ("gpu2", "gpu5")
TOPOLOGY = "version: 1\nname: pod\nnodes: gpu[1-{nodes}].example.net\nrails: {rails}\nspeed: {speed}\n"


def hosts_of(row):
    return tuple(sorted(row[end].partition("/")[0] for end in ("src", "dst")))


def weak(document):
    return {hosts_of(row) for row in document["pairs"] if row["weak"]}


def findings(document):
    return [(finding["kind"], finding["severity"]) for finding in document["findings"]]


@pytest.fixture
def folder(tmp_path):
    return write_pairwise(tmp_path, 6)


@pytest.fixture
def topology(tmp_path_factory):
    def write_topology(nodes=6, rails=1, speed="400G", more=""):
        path = tmp_path_factory.mktemp("topology") / "pod.yaml"
        path.write_text(TOPOLOGY.format(nodes=nodes, rails=rails, speed=speed) + more)
        return "--topology", path

    return write_topology


@pytest.mark.parametrize("log", [text_log, json_log])
def test_healthy_pairs_pass_on_their_largest_messages(analyze, tmp_path, log):
    result = analyze(write_pairwise(tmp_path, 6, log))
    assert (result["verdict"], result["transport"], result["findings"]) == ("pass", "nccl-tests", [])
    assert [row["gbytes_per_s"] for row in result["pairs"]] == [pytest.approx(47.96, abs=0.01)] * 30
    assert "not-for-reports" not in str(result)


def test_a_drop_in_one_of_a_row_s_two_timings_is_no_fault(analyze, folder, write):
    write("gpu2_gpu5.log", text_log(PAIR, 48).replace("47.96   47.96", "20.00   20.00", 1))
    assert weak(analyze(folder)) == set()


@pytest.mark.parametrize("programs", [["sendrecv"], ["alltoall", "sendrecv"]])
def test_a_slow_pair_fails_and_no_node_is_blamed(analyze, folder, write, programs):
    write("gpu2_gpu5.log", "".join(text_log(PAIR, 20, program) for program in programs))
    result = analyze(folder)
    assert (weak(result), findings(result)) == ({PAIR}, [("path", "fail")])


def test_a_host_that_is_slow_with_everyone_is_named(analyze, tmp_path):
    result = analyze(
        write_pairwise(tmp_path, 6, lambda pair, rate: text_log(pair, 24 if "gpu3" in pair else rate))
    )
    assert [(f["kind"], f["target"], f["severity"]) for f in result["findings"]] == [("node", "gpu3", "fail")]


def test_a_slow_link_keeps_the_digits_that_the_table_rounds_away(analyze, write):
    result = analyze(write("run.log", text_log(PAIR, 0.0123, "all_gather")))
    assert result["pairs"][0]["gbytes_per_s"] == pytest.approx(0.0123, rel=0.01)


@pytest.mark.parametrize(
    "dead",
    [
        text_log(PAIR, 48).partition("#  size")[0],
        text_log(PAIR, 48).partition("  1073741824  ")[0],
        text_log(PAIR, 48).partition("#  size")[0] + "gpu5: Test NCCL failure common.cu:9 'remote error'\n",
        text_log(PAIR, 48).partition("# Using")[0],
        json_log(PAIR, 48)[:500],
    ],
)
def test_a_run_that_died_is_a_failed_pair(analyze, folder, write, dead):
    write("gpu2_gpu5.log", dead)
    result = analyze(folder)
    assert (weak(result), findings(result)) == ({PAIR}, [("path", "fail")])


@pytest.mark.parametrize("content", ["", "ssh: connect to host gpu5 port 22: No route to host\n", b"\0\1"])
def test_a_pair_whose_file_holds_no_run_does_not_pass(analyze, folder, write, content):
    write("gpu2_gpu5.log", content)
    result = analyze(folder)
    assert (result["verdict"], result["findings"]) == ("incomplete", [])
    assert "gpu2_gpu5.log" in result["incomplete"][0]


def test_other_files_in_the_folder_are_passed_over(analyze, folder, write):
    write("gpu2_gpu5.err", "")
    write("hosts.txt", "gpu1\n")
    write("plot.png", b"\x89PNG\0")
    result = analyze(folder, folder / "gpu1_gpu2.log")
    assert (result["verdict"], len(result["pairs"])) == ("pass", 30)


def test_json_beside_its_own_text_is_not_a_second_run(analyze, folder, write):
    write("gpu2_gpu5.json", json_log(PAIR, 48))
    assert len(analyze(folder)["pairs"]) == 30


def test_a_lone_log_that_stops_without_an_error_is_cut_short(analyze, write):
    result = analyze(write("run.log", text_log(PAIR, 48).partition("  1073741824  ")[0]))
    assert (result["verdict"], result["findings"]) == ("incomplete", [])
    assert "cut short" in result["incomplete"][0]
    assert result["collectives"][0]["bytes"] == 2**24


def test_unlike_runs_are_not_compared(analyze, tmp_path):
    def log(pair, rate):
        return text_log(pair, 14) + text_log(pair, rate, "all_reduce") + text_log(pair, 380, "all_reduce", 8)

    result = analyze(write_pairwise(tmp_path, 4, log))
    assert (result["verdict"], result["findings"], weak(result)) == ("pass", [], set())


def test_a_pair_that_ran_something_else_does_not_pass_unseen(analyze, folder, write):
    write("gpu2_gpu5.log", text_log(PAIR, 5, "all_reduce"))
    result = analyze(folder)
    assert (result["verdict"], result["findings"]) == ("incomplete", [])


def test_small_messages_prove_nothing(analyze, noticed, write):
    log = write("run.log", text_log(PAIR, 48, sizes=(8, 1024)))
    result = analyze(log)
    assert result["verdict"] == "incomplete" and "-e 1G" in result["incomplete"][0]
    assert ("incomplete", "small messages") in noticed(log)


def test_wrong_results_fail(analyze, folder, write):
    write("gpu2_gpu5.log", text_log(PAIR, 48, wrong=3))
    assert findings(analyze(folder)) == [("corruption", "fail")]


def test_collectives_over_many_hosts_give_values_and_no_blame(analyze, write):
    groups = [[f"gpu{4 * i + j}" for j in range(4)] for i in range(4)]
    text = "".join(text_log(hosts, 380 if i else 40, "all_reduce", 8) for i, hosts in enumerate(groups))
    result = analyze(write("run.log", text))
    assert (result["verdict"], result["findings"], result["pairs"]) == ("pass", [], [])
    assert [round(row["busbw"], -1) for row in result["collectives"]] == [40, 380, 380, 380]
    assert result["collectives"][0]["members"] == list(range(32))


def test_a_collective_that_died_blames_nobody_and_does_not_pass(analyze, write):
    text = text_log(["gpu1", "gpu2", "gpu3"], 48).partition("#  size")[0]
    result = analyze(write("run.log", text + "gpu3: Test NCCL failure common.cu:9 'remote error'\n"))
    assert (result["verdict"], result["findings"]) == ("incomplete", [])
    assert "gpu3: Test NCCL failure" in result["incomplete"][0]


@pytest.mark.parametrize("rails", [1, 8])
def test_a_topology_adds_the_line_rate(analyze, folder, topology, rails):
    assert analyze(folder, *topology(rails=rails))["findings"] == []
    assert findings(analyze(folder, *topology(rails=rails, speed="800G"))) == [("cluster", "fail")]


def test_no_rail_is_blamed_for_what_a_log_says_of_a_host(analyze, tmp_path, topology):
    write_pairwise(tmp_path, 6, lambda pair, rate: text_log(pair, 24 if "gpu3" in pair else rate))
    more = "fabric: {nodes_per_leaf: 3, spines: 2, links_per_spine: 2}\n"
    result = analyze(tmp_path, *topology(rails=8, more=more))
    assert [finding["id"] for finding in result["findings"]] == ["node:gpu3.example.net"]


def test_runs_on_all_gpus_are_not_held_to_one_line_rate(analyze, tmp_path, topology):
    write_pairwise(tmp_path, 6, lambda pair, _: text_log(pair, 380, "all_reduce", 8))
    assert analyze(tmp_path, *topology(rails=8), "--require-all")["verdict"] == "pass"


@pytest.mark.parametrize("larger", [{"nodes": 7}, {"rails": 8}])
def test_require_all_asks_for_every_node_and_rail(analyze, folder, topology, larger):
    assert analyze(folder, *topology(**larger))["verdict"] == "pass"
    assert analyze(folder, *topology(**larger), "--require-all")["verdict"] == "incomplete"


def test_a_host_that_the_topology_lacks_is_named(refusal, folder, topology):
    assert "lacks gpu6" in refusal(folder, *topology(nodes=5))


@pytest.mark.parametrize(
    ("via", "send_via", "verdict", "words"),
    [
        ("NET/IB/0/GDRDMA", None, "pass", []),
        ("NET/IB/0/GDRDMA", "NET/IB/0", "pass", []),
        ("NET/IB/0/GDRDMA", "NET/IB/0(1)/GDRDMA", "pass", ["PXN"]),
        ("NET/IB/0", None, "pass", ["GPUDirect"]),
        ("NET/Socket/0", None, "incomplete", ["TCP sockets"]),
    ],
)
def test_the_path_in_the_log_is_reported(analyze, tmp_path, via, send_via, verdict, words):
    result = analyze(
        write_pairwise(
            tmp_path, 3, lambda pair, rate: text_log(pair, rate, nccl=nccl_lines(pair, via, send_via))
        )
    )
    assert result["verdict"] == verdict
    assert [word for word in ("PXN", "GPUDirect", "TCP sockets") if word in str(result)] == words


@pytest.mark.parametrize("apart", [False, True])
def test_a_pair_that_fell_back_to_sockets_is_not_called_a_bad_link(analyze, folder, write, apart):
    logged = [line.replace(":10", ":70") for line in nccl_lines(PAIR, "NET/Socket/0")]
    run = text_log(PAIR, 2, nccl=[] if apart else logged)
    write("gpu2_gpu5.log", run.replace("Pid    10", "Pid    70"))
    write("debug.txt", "\n".join(logged if apart else []))
    result = analyze(folder)
    assert (result["verdict"], result["findings"]) == ("incomplete", [])


def test_sockets_are_no_fall_back_on_a_rail_that_is_that_interface(analyze, tmp_path, topology):
    write_pairwise(tmp_path, 3, lambda pair, _: text_log(pair, 2, nccl=nccl_lines(pair, "NET/Socket/0")))
    assert analyze(tmp_path, *topology(rails="[eth0]", speed="20G"))["verdict"] == "pass"


@pytest.mark.parametrize("rails", [None, 2])
def test_a_lone_pair_with_nothing_to_compare_with_is_no_pass(analyze, write, topology, rails):
    result = analyze(
        write("run.log", text_log(PAIR, 3.2, "all_reduce", 2)), *(topology(rails=rails) if rails else ())
    )
    assert result["verdict"] == "incomplete" and "nothing to be compared with" in result["incomplete"][0]
    assert result["bisection"]["expected"] is None and not result["coverage"]["smallest_loss"]


def test_a_saved_run_gives_the_same_result(analyze, folder, write, topology, tmp_path_factory):
    write("gpu2_gpu5.log", text_log(PAIR, 48).partition("#  size")[0])
    write("all.log", text_log(["gpu1", "gpu2", "gpu3"], 48, "all_reduce"))
    out = tmp_path_factory.mktemp("runs") / "run"
    assert analyze(folder, *topology(rails=2), "--out", out) == analyze(out)


def test_healthy10_passes_with_no_weak_pair(analyze, samples):
    result = analyze(samples / "nccl-tests-pairwise" / "healthy10")
    assert (result["verdict"], result["findings"], weak(result)) == ("pass", [], set())
    assert len({hosts_of(row) for row in result["pairs"]}) == 45


def test_faulty17_fails_on_its_thirteen_pairs_and_condemns_no_node(analyze, samples):
    result = analyze(samples / "nccl-tests-pairwise" / "faulty17")
    dead = {hosts_of(row) for row in result["pairs"] if row["gbytes_per_s"] == 0}
    slow = {hosts_of(row) for row in result["pairs"] if 0 < row["gbytes_per_s"] < 1}
    assert (len(slow), len(dead), weak(result)) == (8, 5, slow | dead)
    assert findings(result) == [("path", "fail")] * 13


@pytest.mark.parametrize(
    ("name", "verdict", "busbw", "without_gpudirect"),
    [
        ("nccl-tests/eks-p4d-mpirun-tagged-old.log", "incomplete", [43.81], 0),
        ("nccl-tests/superbench-allreduce-old.log", "pass", [235.26], 0),
        ("nccl-tests/xxrjun-10node-5collectives.log", "pass", [320.54, 324.29, 323.4, 50.38, 15.22], 0),
        ("nccl-tests/ssbandjl-allgather-truncated.log", "incomplete", [0.46], 2),
        ("nccl-debug/jeanzay-a100-ib.log", "incomplete", [], 4),
    ],
)
def test_real_logs_give_their_values_and_path(analyze, samples, name, verdict, busbw, without_gpudirect):
    result = analyze(samples / name)
    assert result["verdict"] == verdict
    assert [row["busbw"] for row in result.get("collectives", [])] == pytest.approx(busbw, rel=1e-3)
    assert findings(result) == [("node", "warn")] * without_gpudirect


def test_pairs_on_multi_node_nvlink_do_not_make_the_network_look_slow(analyze, tmp_path):
    def log(pair, rate):
        if "gpu6" in pair:
            return text_log(pair, rate, nccl=nccl_lines(pair))
        return text_log(pair, 700, nccl=nccl_lines(pair, "P2P/MNNVL"))

    result = analyze(write_pairwise(tmp_path, 6, log))
    assert (result["verdict"], result["findings"]) == ("pass", [])
    assert "multi-node NVLink" in str(result["notes"])


def test_runs_inside_single_hosts_do_not_pass_a_network(analyze, write):
    result = analyze(write("run.log", "".join(text_log([host], 480, "all_reduce", 8) for host in PAIR)))
    assert (result["verdict"], len(result["collectives"])) == ("incomplete", 2)
