"""`topodiag analyze` on the output of ib_write_bw and its kin."""

from itertools import permutations

import pytest

from tests.importers.outputs import measurement_csv, perftest_log
from topodiag.importers.measurements import load_run

POD = "name: pod\nnodes: gpu[1-4]\nrails: [mlx5_0, mlx5_1]\nspeed: 400G\n"
HOSTS = ["gpu1", "gpu2", "gpu3", "gpu4"]
ONE = perftest_log("gpu1", "gpu2", 48)


def flows(*files):
    run = load_run(files)
    rounds = [record for record in run.records() if hasattr(record, "op")]
    rows = (row for r in rounds for row in zip(r.src, r.dst, r.gbytes_per_s, strict=True))
    return [(run.topology.labels[a], run.topology.labels[b], round(rate, 2)) for a, b, rate in rows]


@pytest.fixture
def all_pairs(tmp_path, write):
    """Write a file for each ordered pair of hosts on each rail, named so, with one NIC at a given rate."""

    def run(rate=48, name="{client}_{server}_mlx5_{nic}.log"):
        (tmp_path / "logs").mkdir()
        for client, server in permutations(HOSTS, 2):
            for nic in 0, 1:
                slow = nic == 1 and "gpu3" in (client, server)
                text = perftest_log(client, server, rate if slow else 48, (nic, nic))
                write("logs/" + name.format(client=client, server=server, nic=nic), text)
        return tmp_path / "logs"

    return run


@pytest.fixture(params=[False, True], ids=["alone", "with-topology"])
def maybe_topology(request, write):
    return ("--topology", write("pod.yaml", POD)) if request.param else ()


def test_healthy_ports_pass(analyze, all_pairs, maybe_topology):
    result = analyze(all_pairs(), *maybe_topology)
    assert (result["verdict"], result["findings"], len(result["pairs"])) == ("pass", [], 24)


@pytest.mark.parametrize(
    "name", ["{client}_{server}_mlx5_{nic}.log", "ib_write_bw-{nic}_{server}-to-{client}.txt"]
)
def test_a_slow_nic_is_named_whichever_host_a_file_names_first(analyze, all_pairs, maybe_topology, name):
    result = analyze(all_pairs(24, name), *maybe_topology)
    assert [(f["id"], f["severity"]) for f in result["findings"]] == [("endpoint:gpu3/mlx5_1", "fail")]


@pytest.mark.parametrize(
    ("options", "directions"),
    [
        ({}, ["12"]),
        ({"unit": "MB"}, ["12"]),
        ({"unit": "MiB", "roce": True}, ["12"]),
        ({"sizes": (2, 4096, 2**23)}, ["12"]),
        ({"side": "server"}, ["12"]),
        ({"verb": "Read"}, ["21"]),
        ({"verb": "Read", "side": "server"}, ["21"]),
        ({"both_ways": True}, ["12", "21"]),
    ],
    ids=str,
)
def test_units_and_directions(write, options, directions):
    file = write("gpu1_gpu2.log", perftest_log("gpu1", "gpu2", 48.5, **options))
    assert flows(file) == [(f"gpu{a}/mlx5_0", f"gpu{b}/mlx5_0", 48.5) for a, b in directions]


@pytest.mark.parametrize("roce", [False, True])
def test_both_sides_make_one_run_and_name_each_other(write, roce):
    client, server = (
        perftest_log("gpu1", "gpu2", 48, (0, 3), side=s, roce=roce) for s in ("client", "server")
    )
    right = [("gpu1/mlx5_0", "gpu2/mlx5_3", 48)]
    session = (
        f"root@gpu2:~# ib_write_bw -d mlx5_3\n{server}[root@gpu1 bin]# ./ib_write_bw -F 192.0.2.2\n{client}"
    )
    assert flows(write("session.txt", session)) == right
    tagged = zip(
        (f"gpu1: {line}\n" for line in ["", *client.splitlines()]),
        (f"gpu2: {line}\n" for line in [*server.splitlines(), ""]),
        strict=True,
    )
    assert flows(write("pdsh.txt", "".join(line for pair in tagged for line in pair))) == right


@pytest.mark.parametrize(
    "words", ["-d mlx5_0 -F gpu2", "gpu2 -q 1 -d mlx5_0", "--report_gbits gpu2 -s 65536 | tee x"]
)
def test_the_server_is_found_on_the_command_line(write, words):
    assert flows(write("r.log", f"me@gpu1:~$ ib_write_bw {words}\n{ONE}")) == [
        ("gpu1/mlx5_0", "gpu2/mlx5_0", 48)
    ]


def test_with_no_names_addresses_stand_for_hosts_unless_there_is_a_topology(write, refusal):
    assert flows(write("r.log", ONE)) == [("lid-0x10/any", "lid-0x20/any", 48)]
    assert flows(write("r.log", perftest_log("gpu1", "gpu2", 48, roce=True)))[0][0] == "192.0.2.16/any"
    assert "name each file after its two hosts" in refusal(
        write("r.log", ONE), "--topology", write("t.yaml", POD)
    )


def test_an_assumed_far_nic_is_said(analyze, noticed, write):
    log = write("gpu1_gpu2.log", ONE)
    assert ("note", "perftest NICs") in noticed(log) and "far NIC" in str(analyze(log)["notes"])
    assert flows(write("gpu1_mlx5_0_gpu2_mlx5_4.log", ONE)) == [("gpu1/mlx5_0", "gpu2/mlx5_4", 48)]


def test_a_transfer_that_failed_is_a_failure_with_its_error(analyze, write):
    result = analyze(
        write("gpu1_gpu2.log", perftest_log("gpu1", "gpu2", 0, error="Failed status 12: wr_id 0"))
    )
    assert result["verdict"] == "fail"
    assert "Failed status 12" in str(result["findings"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "holds no bandwidth run"),
        (ONE[: ONE.index("384.00") + 2], "has no result"),
        (ONE[ONE.index(" Dual-port") :], "title is lost"),
        (ONE.replace("Dual-port       : OFF", "Dual-port       : ON"), "sum of two ports"),
        (ONE.replace("qps   : 1", "qps   : 8"), "no other pair ran"),
        (perftest_log("gpu1", "gpu2", 48, sizes=(2, 1024)), "no message reached 64 KiB"),
        (ONE.partition(" local")[0] + "Couldn't allocate MR\n", "never started: Couldn't allocate MR"),
        (ONE.replace(" remote", " local address: LID 0x33 QPN 0x1 PSN 0x1\n remote") + ONE, "at once"),
        (ONE.replace(" #bytes", ONE.splitlines()[-3] + "\n #bytes"), "at once"),
    ],
    ids=range(9),
)
def test_one_spoilt_file_keeps_the_rest_from_passing(analyze, all_pairs, text, words):
    folder = all_pairs()
    (folder / "gpu1_gpu2_mlx5_0.log").write_text(text)
    result = analyze(folder)
    assert (result["verdict"], result["findings"]) == ("incomplete", [])
    assert words in " ".join(result["incomplete"])


def test_latency_tests_and_loopbacks_give_no_flow(write):
    latency = ONE.replace("BW Test", "Latency Test").replace("BW average", "t_avg")
    assert flows(write("gpu1_gpu2.log", latency + ONE + latency)) == [("gpu1/mlx5_0", "gpu2/mlx5_0", 48)]
    assert flows(write("r.log", perftest_log("gpu1", "gpu1", 48))) == []


def test_it_is_not_mixed_with_other_tools(refusal, write):
    assert "analyze each by itself" in refusal(write("r.log", ONE), write("m.csv", measurement_csv(4)))


@pytest.mark.parametrize("sides", [["server"], ["client", "server"]], ids="+".join)
def test_a_server_that_waits_again_for_rdma_cm_is_still_one_run(write, sides):
    pairs = ("gpu1", "gpu2"), ("gpu2", "gpu3"), ("gpu3", "gpu1")

    def session(side):
        for client, server in pairs:
            host, peer = (client, server) if side == "client" else (server, "")
            yield f"root@{host}:~# ib_write_bw -d mlx5_0 -R {peer}\n"
            yield perftest_log(client, server, 48, side=side, roce=True, rdma_cm=True)

    files = [write(f"{side}s.log", "".join(session(side))) for side in sides]
    assert flows(*files) == [(f"{a}/mlx5_0", f"{b}/mlx5_0", 48) for a, b in pairs]


@pytest.mark.parametrize("line, counts", [("Number of qps   : 4", [4]), ("", None)])
def test_a_flow_has_the_queue_pairs_that_its_output_states(write, line, counts):
    run = load_run([write("gpu1_gpu2.log", ONE.replace("Number of qps   : 1", line))])
    (column,) = [record.queue_pairs for record in run.records() if hasattr(record, "op")]
    assert (column if column is None else column.tolist()) == counts
