"""`topodiag analyze` on a measurement CSV, and on the run folder made from one."""

import pytest

from tests.importers.outputs import measurement_csv, text_log
from topodiag.importers.measurements import load_run
from topodiag.journal.records import Key
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.simulate.faults import Fault
from topodiag.simulate.shapes import shape_for
from topodiag.simulate.simulator import Simulator
from topodiag.topology.fabric import Fabric
from topodiag.topology.write import dump_topology

HEADER = "round,src,dst,GB/s\n"
SLOW = measurement_csv(8, {"gpu3/mlx5_1": 24.5})
POD = "version: 1\nname: pod\nnodes: gpu[1-8]\nrails: [mlx5_0, mlx5_1]\nspeed: 400G\n"


@pytest.fixture(params=[False, True], ids=["alone", "with-topology"])
def maybe_topology(request, write):
    return ("--topology", write("pod.yaml", POD)) if request.param else ()


def test_a_healthy_fabric_passes(analyze, write, maybe_topology):
    result = analyze(write("m.csv", measurement_csv(8)), *maybe_topology)
    assert (result["verdict"], result["findings"], len(result["pairs"])) == ("pass", [], 48)


@pytest.mark.parametrize("rate", [24.5, 0])
def test_a_slow_or_dead_sender_is_named(analyze, write, maybe_topology, rate):
    result = analyze(write("m.csv", measurement_csv(8, {"gpu3/mlx5_1": rate})), *maybe_topology)
    assert [(f["id"], f["direction"], f["severity"]) for f in result["findings"]] == [
        ("endpoint:gpu3/mlx5_1", "tx", "fail")
    ]


def test_the_planned_rounds_measured_elsewhere_name_each_fault(analyze, write):
    fabric = Fabric(shape_for(512, routing="adaptive").build())
    model = Simulator(fabric, [Fault("endpoint"), Fault("node"), Fault("uplinks")])
    rows = []
    for number, planned in enumerate(diagnosis_rounds(fabric, range(512))):
        done = model.measure(planned, Key(round=number))
        flows = zip(done.src, done.dst, done.gbytes_per_s, strict=True)
        rows += [f"{number},{fabric.names[a]},{fabric.names[b]},{rate:.3f}\n" for a, b, rate in flows]
    topology = write("pod.yaml", dump_topology(fabric.topology))
    result = analyze(write("m.csv", HEADER + "".join(rows)), "--topology", topology)
    failures = {finding["id"] for finding in result["findings"] if finding["severity"] == "fail"}
    assert failures == {f"{fault.kind}:{fault.target}" for fault in model.faults}


def test_a_round_with_both_directions_is_an_exchange(write):
    rows = "10,a/0,b/0,1\n2,a/0,b/0,1\n2,b/0,a/0,0\n"
    rounds = [r for r in load_run([write("m.csv", HEADER + rows)]).records() if hasattr(r, "op")]
    assert [(r.op, r.gbytes_per_s.tolist(), r.status.any()) for r in rounds] == [
        ("exchange", [1, 0], True),
        ("one-way", [1], False),
    ]


def stored(*files):
    rounds = [r for r in load_run(files).records() if hasattr(r, "op")]
    return [(r.key.attempt, r.key.round, r.role, r.gbytes_per_s[0]) for r in rounds]


def test_later_batches_are_stored_as_retests(write):
    header = "round,src,dst,GB/s,batch\n"
    fixed, first, second = "0,a/0,b/0,10,0\n1,b/0,a/0,11,\n", "2,a/0,b/0,12,1\n", "3,a/0,b/0,13,2.0\n"
    right = [(0, 0, "imported", 10), (0, 1, "imported", 11), (1, 2, "retest", 12), (2, 3, "retest", 13)]
    assert stored(write("m.csv", header + second + fixed + first)) == right
    assert stored(*(write(f"{i}.csv", header + s) for i, s in enumerate([second, fixed, first]))) == right
    assert stored(write("again.csv", header + fixed + "0" + first[1:] + "0" + second[1:])) == right
    assert stored(write("alone.csv", header + first)) == [(0, 0, "imported", 12)]


@pytest.mark.parametrize(
    "cells, counts",
    [(("4", "4096"), [4, 4096]), (("2.0", ""), [2, 0]), (("", ""), None)],
)
def test_queue_pairs_are_kept_by_flow_and_a_blank_is_unknown(write, cells, counts):
    text = "round,src,dst,GB/s,Queue Pairs\n0,b/0,a/0,48,{1}\n0,a/0,b/0,48,{0}\n".format(*cells)
    run = load_run([write("m.csv", text)])
    (round_,) = (record for record in run.records() if hasattr(record, "op"))
    if counts is None:
        assert round_.queue_pairs is None
    else:
        senders = (run.topology.labels[src] for src in round_.src)
        assert dict(zip(senders, round_.queue_pairs, strict=True)) == {"a/0": counts[0], "b/0": counts[1]}


@pytest.mark.parametrize("cell", ["0", "-1", "1.5", "many", "4x", "4097", "9" * 30, "1e999"])
def test_queue_pairs_are_a_small_positive_whole_number(refusal, write, cell):
    assert f"m.csv:2: '{cell}' is " in refusal(write("m.csv", f"queue_pairs,{HEADER}{cell},0,a/0,b/0,48\n"))


@pytest.mark.parametrize("batch", ["-1", "1.5", "monday", "1e9"])
def test_a_batch_is_a_small_whole_number(refusal, write, batch):
    text = f"batch,{HEADER}{batch},0,a/0,b/0,48\n"
    assert f"m.csv:2: '{batch}' is no batch's number" in refusal(write("m.csv", text))


@pytest.mark.parametrize(
    "saved",
    [
        SLOW.replace("\n", "\r\n").encode("utf-8-sig"),
        SLOW.replace(",", "\t").encode("utf-16"),
        SLOW.replace(",", ";").replace(".", ","),
        SLOW.replace(HEADER, HEADER.upper()),
        "Acceptance, hall 2\n\n" + SLOW.replace("\n", "\n,,,\n"),
        SLOW.replace(",", " , ").rstrip(),
        "".join(",".join(["x", *reversed(line.split(","))]) + "\n" for line in SLOW.splitlines()),
        HEADER + "".join(reversed(SLOW.splitlines(keepends=True)[1:])),
        SLOW + SLOW,
        SLOW.replace("2,gpu1/mlx5_0", "2,GPU1/MLX5_0"),
    ],
    ids=range(10),
)
def test_a_file_as_people_save_it_gives_the_same_result(analyze, write, maybe_topology, saved):
    assert analyze(write("saved.csv", saved), *maybe_topology) == analyze(
        write("m.csv", SLOW), *maybe_topology
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HEADER, "m.csv:1: there are no rows"),
        (HEADER + "0,a/0,b/0,fast\n", "m.csv:2: 'fast' is not a number"),
        (HEADER + "0,a/0,b/0,nan\n", "m.csv:2: 'nan' is not a number"),
        (HEADER + "0,a/0,b/0,-1\n", "m.csv:2: -1 is no bandwidth"),
        (HEADER + "0,a/0,b/0,48,2\n", "m.csv:2: this row has 5 cells"),
        (HEADER + "0,a/0,b/0,48\n0,a/0,b/", "m.csv:3: the row has no GB/s, or the file is cut short"),
        (SLOW[:-4], "m.csv:49: the file seems cut short inside the number 4"),
        (HEADER + "0,a/0,b/0,48\n0,a/0,b/0,24\n", "m.csv:3: round 0 already has another value"),
        (HEADER + "0,a/0,a/0,48\n", "m.csv:2: a/0 sends to itself"),
        (HEADER + "0,a/0,b,48\n", "m.csv:2: 'b' names only a host"),
        ("round,src,dst,Gb/s\n0,a/0,b/0,390\n", "m.csv:1: the heading 'Gb/s' says gigabits"),
        ("round,src,dst,MB/s\n0,a/0,b/0,390\n", "m.csv:1: the header has no column 'GB/s'"),
        ("hello\n", "m.csv: holds no measurements"),
        ("", "m.csv: holds no measurements"),
    ],
    ids=range(14),
)
def test_a_bad_file_gets_its_line_and_cause(refusal, write, text, words):
    assert words in refusal(write("m.csv", text))


@pytest.mark.parametrize(("name", "words"), [("gpu9/mlx5_0", "lacks the node"), ("gpu2/ib0", "has no rail")])
def test_a_name_that_the_topology_lacks_is_refused(refusal, write, name, words):
    message = refusal(
        write("m.csv", f"{HEADER}0,gpu1/mlx5_0,{name},48\n"), "--topology", write("t.yaml", POD)
    )
    assert f"m.csv:2: the topology 'pod' {words}" in message


RENAMED = POD + "endpoints:\n  - {name: gpu3/mlx5_0, nics: mlx5_1}\n  - {name: gpu3/mlx5_1, nics: mlx5_2}\n"


def test_a_nic_s_name_that_is_also_a_rail_s_is_read_like_the_host_s_other_names(analyze, refusal, write):
    pod = "--topology", write("pod.yaml", RENAMED)
    by_rail = measurement_csv(8, {"gpu3/mlx5_0": 21})
    by_nic = by_rail.replace("gpu3/mlx5_1", "gpu3/mlx5_2").replace("gpu3/mlx5_0", "gpu3/mlx5_1")
    result = analyze(write("m.csv", by_nic), *pod)
    assert [finding["id"] for finding in result["findings"]] == ["endpoint:gpu3/mlx5_0"]
    assert result == analyze(write("m.csv", by_rail), *pod)
    mixed = write("m.csv", by_nic.replace("gpu3/mlx5_1", "gpu3/mlx5_0", 1))
    assert "gpu3/mlx5_1 is ambiguous" in refusal(mixed, *pod)


def test_hosts_may_be_named_in_full(analyze, write):
    pod = "--topology", write("pod.yaml", POD)
    full = SLOW.replace("/mlx", ".example.net/mlx")
    assert analyze(write("full.csv", full), *pod) == analyze(write("m.csv", SLOW), *pod)


def test_a_file_of_hosts_alone_blames_no_rail(analyze, write, maybe_topology):
    rows = [line for line in SLOW.splitlines(keepends=True) if "mlx5_0" not in line]
    result = analyze(write("m.csv", "".join(rows).replace("/mlx5_1", "")), *maybe_topology)
    assert [finding["id"] for finding in result["findings"]] == ["node:gpu3"]


def test_each_file_has_its_own_rounds(analyze, write):
    result = analyze(write("a.csv", measurement_csv(8)), write("b.csv", measurement_csv(8)))
    assert {row["round"] for row in result["pairs"]} == set(range(6))


def test_a_run_folder_is_written_only_when_asked(analyze, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = write("m.csv", SLOW)
    analyze(file)
    assert list(tmp_path.iterdir()) == [file]
    assert analyze(file, "--out", "run") == analyze("run") == analyze("run/journal.jsonl")


def test_a_stored_run_can_be_held_to_more(analyze, refusal, write, tmp_path):
    run = tmp_path / "run"
    pod = POD.replace("1-8", "1-9")
    analyze(write("m.csv", measurement_csv(8)), "--topology", write("pod.yaml", pod), "--out", run)
    assert analyze(run)["verdict"] == "pass"
    assert analyze(run, "--require-all")["verdict"] == "incomplete"
    assert analyze(run, "--topology", write("fast.yaml", pod.replace("400G", "800G")))["verdict"] == "fail"
    assert "does not have the run's endpoints" in refusal(run, "--topology", write("other.yaml", POD))
    assert "analyzed alone" in refusal(run, tmp_path / "m.csv")


def test_inputs_that_make_no_run_are_refused(refusal, write, tmp_path):
    assert "holds no measurements" in refusal(tmp_path)
    assert "No such file" in refusal(tmp_path / "absent.csv")
    assert "cannot be analyzed together" in refusal(write("m.csv", SLOW), write("r.log", text_log("ab", 48)))
