"""The same run reads the same, however it was printed, launched and saved."""

import json
import re
from pathlib import Path

import pytest

from tests.importers.outputs import GIB, SIZES, json_log, text_log
from topodiag.errors import InputError
from topodiag.importers.nccl_tests.output import is_json_report, read_json_trials, read_trials

HOSTS = ("gpu1", "gpu2")
FILE = Path("run.log")
CLEAN = text_log(HOSTS, 48)


def only(text):
    (trial,) = read_trials(text, FILE)
    return trial


@pytest.mark.parametrize("style", ["new", "old", "per-iter"])
def test_every_layout_gives_the_same_values(style):
    trial = only(text_log(HOSTS, 48, "all_reduce", style=style))
    assert (trial.hosts, trial.finished, trial.corrupt) == (list(HOSTS), True, False)
    assert [row.size_bytes for row in trial.rows] == list(SIZES)
    assert [timing.busbw for timing in trial.rows[-1].timings] == [47.96, 47.96]


@pytest.mark.parametrize("style", ["new", "old", "per-iter"])
def test_rows_are_read_without_their_header(style):
    text = text_log(HOSTS, 48, "all_reduce", style=style)
    assert only(re.sub(r".*busbw.*\n", "", text)).rows == only(text).rows


def test_the_first_release_timed_in_milliseconds():
    trial = only(
        "# Using devices\n#   Rank  0 on gpu1 device  0 [0x04] Tesla P100\n"
        "#      bytes  N  type  op  time  algbw  busbw  res  time  algbw  busbw  res\n"
        "    33554432  8388608  float  sum  3.355  10.00  15.00  2e-07  3.355  10.00  15.00  2e-07\n"
        " Out of bounds values : 0 OK\n"
    )
    assert trial.rows[0].out_of_place == (pytest.approx(3355), 10, 15, None)


@pytest.mark.parametrize(
    "prefix",
    [
        "[1,0]<stdout>:",
        "[prterun-h-9@1,0]<stdout>: ",
        " 0: ",
        "[0] ",
        "gpu1: ",
        "2025-03-01T10:20:30.1Z ",
        "12 ",
    ],
)
@pytest.mark.parametrize("spaces", [" +", "$^"])
def test_a_prefix_on_every_line_and_lost_spacing_change_nothing(prefix, spaces):
    lines = (re.sub(spaces, " ", line).strip() if spaces == " +" else line for line in CLEAN.splitlines())
    trial = only("".join(f"{prefix}{line}\n" for line in lines))
    assert (trial.hosts, trial.rows, trial.finished) == (list(HOSTS), only(CLEAN).rows, True)


@pytest.mark.parametrize("hosts", [HOSTS, ("10-0-0-1", "10-0-0-2"), ("e01", "e02")])
@pytest.mark.parametrize("prefix", ["", "[1,0]<stdout>:", "0: "])
@pytest.mark.parametrize("after", [r"sum +-1", r"\d\.\d\d +0", "N/A"])
@pytest.mark.parametrize("level", ["NCCL INFO", "init.cc:9 NCCL WARN", "init.cc:9 (init) NCCL ATTN"])
def test_a_row_torn_by_nccl_is_joined_again(hosts, prefix, after, level):
    clean = text_log(hosts, 48)
    noise = f"{hosts[0]}:100:200 [0] {level} Connected all rings\n{hosts[1]}:7:8 [0] {level} 1 2 3 4 5\n"
    torn = re.sub(after + r"(?=\s)", lambda found: found[0] + noise, clean)
    trial = only("".join(prefix + line for line in torn.splitlines(keepends=True)))
    assert trial.rows == only(clean).rows
    assert [log.host for log in trial.nccl_logs] == list(hosts)


def test_an_attn_line_anywhere_is_neither_an_error_nor_a_warning():
    said = "Cuda failure alloc.h:9, falling back to /dev/shm"
    attn = f"[2027-01-05 10:00:00] {HOSTS[0]}:100:200 [0] shm.cc:9 (open) NCCL ATTN {said}\n"
    trial = only("".join(attn + line for line in CLEAN.splitlines(keepends=True)))
    assert (trial.rows, trial.finished, trial.error, trial.warnings) == (only(CLEAN).rows, True, None, {})
    assert set(trial.nccl_logs[0].attentions) == {said}


@pytest.mark.parametrize("style", ["new", "old"])
def test_runs_in_one_file_stay_apart_when_one_dies(style):
    dead = text_log(("gpu1", "gpu3"), 48, style=style).partition("#  size")[0]
    trials = read_trials(dead + text_log(HOSTS, 24, style=style) + dead, FILE)
    assert [(trial.hosts[1], trial.died) for trial in trials] == [
        ("gpu3", True),
        ("gpu2", False),
        ("gpu3", True),
    ]


@pytest.mark.parametrize(
    ("kept", "hosts"), [((0, 3, 4, 7, 8, 11), [*"aaaabbbbcccc"]), ((6, 7, 8, 9), []), ((0, 11), [])]
)
def test_a_shortened_list_of_ranks_does_not_pass_for_a_pair(kept, hosts):
    lines = text_log("abc", 48, gpus=4).split("\n")
    text = "\n".join(line for line in lines if "Rank" not in line or int(line.split()[2]) in kept)
    assert only(text).hosts == hosts


def test_runs_that_wrote_at_once_are_refused():
    (head, rows), (other_head, other_rows) = (
        re.split(r"(?m)^(?= +1024 )", text_log(hosts, 48)) for hosts in (HOSTS, ("gpu3", "gpu4"))
    )
    with pytest.raises(InputError, match="several runs wrote to this file at once"):
        read_trials(head + other_head + rows + other_rows, FILE)


def test_a_run_that_reached_its_last_size_needs_no_footer():
    assert only(CLEAN.partition("# Out of")[0]).finished


def test_a_value_that_lost_digits_is_not_used():
    trial = only(CLEAN[: CLEAN.index("47.96       0") + 1])
    assert trial.died
    assert trial.largest_rows()[0].size_bytes < GIB


@pytest.mark.parametrize(
    ("program", "operation"),
    [("all_reduce",) * 2, ("all_gather",) * 2, ("sendrecv",) * 2, ("alltoall", "all_to_all")],
)
def test_the_operation_is_told_from_the_rows_where_no_line_names_it(program, operation):
    text = re.sub(r".*(version|starting).*\n", "", text_log(HOSTS, 48, program))
    assert only(text).operation() == operation


def test_json_gives_what_the_text_gives():
    (trial,) = read_json_trials(json_log(HOSTS, 48), FILE)
    printed = only(CLEAN)
    assert (trial.hosts, trial.program, trial.nccl_version) == (printed.hosts, printed.program, "2.28.9")
    assert trial.rows[-1][:5] == printed.rows[-1][:5]
    assert trial.rows[-1].out_of_place == pytest.approx(printed.rows[-1].out_of_place, abs=0.05)


def test_json_is_known_however_it_was_laid_out():
    text = f"```json\n{json.dumps(json.loads(json_log(HOSTS, 48)), indent=2, sort_keys=True)}\n```\n"
    assert is_json_report(text)
    assert read_json_trials(text, FILE) == read_json_trials(json_log(HOSTS, 48), FILE)


def test_json_lists_one_device_for_a_process_with_several_gpus():
    (trial,) = read_json_trials(json_log(HOSTS, 48).replace('"ngpus":1', '"ngpus":4'), FILE)
    assert trial.hosts == ["gpu1"] * 4 + ["gpu2"] * 4


def test_json_cut_anywhere_is_a_run_that_died():
    text = json_log(HOSTS, 48)
    for cut in range(text.index('"results"'), text.index('"out_of_bounds"')):
        (trial,) = read_json_trials(text[:cut], FILE)
        assert (trial.died, trial.hosts) == (True, list(HOSTS))
    assert len(trial.rows) == len(SIZES)


def test_every_real_log_gives_its_counts(samples):
    counts = json.loads((samples / "counts.json").read_text())
    for file in sorted((samples / "nccl-tests").iterdir()):
        trials = read_trials(file.read_text(), file)
        for trial, run in zip(trials, counts[f"nccl-tests/{file.name}"]["runs"], strict=True):
            (last,) = trial.largest_rows()
            assert (len(trial.hosts), len(set(trial.hosts))) == (run["ranks"], run["hosts"])
            assert (len(trial.rows), trial.finished) == (run["rows"], run["complete"])
            assert last.size_bytes == run["largest_size"]
            assert last.out_of_place.busbw == run["busbw_at_largest_out_of_place"]
