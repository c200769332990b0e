"""A run loses no file that was in its --out folder before it."""

import pytest

from tests.measuring import command

SIMULATE = "simulate", "--gpus", "16"


def with_own_file(tmp_path, name):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text("kept by hand")
    return path


@pytest.mark.parametrize(
    "name, flags", [("topology.yaml", ()), ("routes.npz", ()), ("dump_fts.txt", ("--routing", "tables"))]
)
def test_a_file_under_one_of_the_run_s_names_is_refused(cli, tmp_path, name, flags):
    own = with_own_file(tmp_path, name)
    status, _, err = cli(*SIMULATE, *flags, "--out", own.parent)
    assert (status, name in err) == (2, True)
    assert [path.read_text() for path in own.parent.iterdir()] == ["kept by hand"]


def test_a_folder_of_counters_is_not_taken_for_the_run_s(cli, saved, tmp_path):
    with_own_file(tmp_path, "counters/before.txt")
    table = saved("round,src,dst,GB/s\n0,a/0,b/0,48\n")
    status, _, err = cli("analyze", table, "--out", tmp_path / "out")
    assert (status, "counters: exists" in err) == (2, True)


def test_other_files_stay(cli, tmp_path):
    own = with_own_file(tmp_path, "notes.txt")
    assert (cli(*SIMULATE, "--out", own.parent)[0], own.read_text()) == (0, "kept by hand")


@pytest.mark.untimed
def test_a_job_keeps_a_result_that_is_not_its_own(mpirun, tmp_path):
    own = with_own_file(tmp_path, "result.json")
    done = mpirun(2, *command("preflight", "mpi", "--out", own.parent))
    assert (done.returncode, "result.json: exists" in done.stderr) == (2, True)
    assert own.read_text() == "kept by hand"
