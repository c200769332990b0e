"""What an nccl-tests log says besides its figures: NCCL's version, the NIC, the warnings and the ranks."""

import json

import pytest

from tests.importers.measurements.outputs import nccl_lines, text_log, write_pairwise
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


def test_runs_of_one_rank_each_get_the_hint_on_mpi(analyze, write):
    one, other = (text_log([host], 48, program="broadcast", style="old") for host in ("gpu1", "gpu2"))
    preamble, rank, other_rank = one.partition("#  Rank")[0], one.splitlines()[3], other.splitlines()[3]
    together = write("b.log", f"{preamble}{preamble}{rank}\n{other_rank}\n")
    for files in [write("a.log", one + other)], [together], [write("1.log", one), write("2.log", other)]:
        result = analyze(*files)
        assert result["verdict"] == "incomplete"
        assert "2 runs had one rank each" in result["incomplete"][0]
        assert "MPI=1" in result["incomplete"][0]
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
