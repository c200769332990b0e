"""Ranks and nodes that are lost under plain mpirun, with real packets."""

import json
import os
import shlex
import signal
import subprocess

import pytest

from tests.lab.fabric import _remote_launch
from tests.lab.slurm import kill_node, wait_until
from tests.launching import TOPODIAG, Job, find_launcher
from tests.measuring import command, verdict
from tests.runner.burnin.runs import assert_every_round_once, journal_text, launches, write_suite

pytestmark = pytest.mark.untimed
BURNIN = ("suite.yaml", "--topology", "lab.yaml", "--out", "run", "--timeout", "3")


def supervise(fabric, mpi, *flags):
    """Start a supervised burn-in on every node. Each rank leaves its process id under its host's name."""
    launcher, nodes = find_launcher(mpi), fabric.shape.nodes
    if launcher is None:
        pytest.skip(f"{mpi} is not installed")
    hosts = ",".join(f"node{node}:1" for node in range(nodes))
    remote, variables = _remote_launch(launcher, hosts, fabric._ssh(), "mgmt0")
    wrapper = ["sh", "-c", '[ ! -e "$(hostname).off" ] && echo $$ > "$(hostname).pid" && exec "$@"', "-"]
    line = [*launcher.command(nodes), *remote, *wrapper, *command("burnin", "tcp", *BURNIN)]
    words = shlex.join(map(str, [*TOPODIAG, "supervise", *flags, *line]))
    return Job(
        fabric.inside("head", ["sh", "-c", f"exec {words}"]), [], launcher.env | variables, fabric.folder
    )


def wait_for_rounds(job, run, launch):
    def measured():
        jobs = journal_text(run).split('"record":"launch"')
        return len(jobs) > launch and '"record":"pairs"' in jobs[launch]

    job.wait_until(measured, timeout=120)


def kill_rank(fabric, node):
    os.kill(int((fabric.folder / f"{node}.pid").read_text()), signal.SIGKILL)


def lost(result):
    return {f["target"]: (f["severity"], f["confirmed"]) for f in result["findings"] if f["kind"] == "stall"}


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_rank_0_is_lost_twice_and_another_node_once_and_the_burn_in_ends_by_itself(lab, mpi):
    fabric = lab(nodes=5, rails=1, spines=1)
    run = fabric.folder / "run"
    write_suite(fabric.folder, cycles=14)
    with supervise(fabric, mpi) as job:
        for launch, strike, node in (
            (1, kill_rank, "node0"),
            (2, kill_node, "node3"),
            (3, kill_rank, "node0"),
        ):
            wait_for_rounds(job, run, launch)
            strike(fabric, node)
        done = job.finish()
    result = verdict(done, 1)
    assert lost(result) == {"node0": ("fail", True), "node3": ("fail", False)}, done.stderr
    assert [len(launch.endpoints) for launch in launches(run)] == [5, 5, 5, 4]
    assert (result["incomplete"], result["repair"]["exclude"]) == ([], "node[0,3]")
    assert_every_round_once(run, cycles=14)
    assert json.loads((run / "result.json").read_text()) == result


def test_a_host_that_is_off_is_left_out_and_the_last_restart_still_leaves_the_reports(lab, cli):
    fabric = lab(nodes=3, rails=1, spines=1)
    run = fabric.folder / "run"
    write_suite(fabric.folder, duration="1h")
    (fabric.folder / "node1.off").touch()
    with supervise(fabric, None, "--max-restarts", "0") as job:
        wait_for_rounds(job, run, 1)
        assert "cut off" not in cli("analyze", run)[1]
        os.kill(int((fabric.folder / "node2.pid").read_text()), signal.SIGSTOP)
        job.wait_until(lambda: cli("status", run)[1].startswith("STALLED: no reply from node2"))
        result = verdict(job.finish(), 1)
    assert lost(result) == {"node1": ("fail", True), "node2": ("fail", False)}
    assert "gave up after 0 restarts" in result["incomplete"][0] and list(run.glob("*.csv"))
    assert json.loads(cli("status", run, "--json")[1])["state"] == "ended"


def test_ctrl_c_keeps_the_finding_of_a_hung_rank_0(lab):
    fabric = lab(nodes=3, rails=1, spines=1)
    write_suite(fabric.folder, duration="1h")
    with supervise(fabric, None) as job:
        wait_for_rounds(job, fabric.folder / "run", 1)
        os.kill(int((fabric.folder / "node0.pid").read_text()), signal.SIGSTOP)
        job.wait_until(lambda: "has been silent" in job.output()[1], timeout=120)
        job.send_signal(signal.SIGINT)
        result = verdict(job.finish(), 1)
    assert lost(result) == {"node0": ("fail", False)}
    assert len(launches(fabric.folder / "run")) == 1


def test_it_outlives_its_terminal_and_ctrl_c_then_blames_no_node(lab):
    fabric = lab(nodes=2, rails=1, spines=1)
    run = fabric.folder / "run"
    write_suite(fabric.folder, duration="1h")
    with supervise(fabric, None) as job:
        wait_for_rounds(job, run, 1)
        job.send_signal(signal.SIGHUP)
        steps = journal_text(run).count('"record":"step-end"')
        job.wait_until(lambda: journal_text(run).count('"record":"step-end"') > steps + 2)
        job.send_signal(signal.SIGINT)
        result = json.loads(job.finish().stdout)
    assert (lost(result), len(launches(run))) == ({}, 1)
    assert "told to stop" in str(result["incomplete"])


@pytest.fixture
def small_disk():
    """Mount a file system of 1 MB on a new folder."""
    folders = []

    def mount(folder):
        folder.mkdir()
        if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder]).returncode:
            pytest.skip("a tmpfs cannot be mounted here")
        folders.append(folder)

    yield mount
    for folder in folders:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("freed", [True, False])
def test_a_full_disk_is_named_and_no_node(lab, small_disk, freed):
    fabric = lab(nodes=2, rails=1, spines=1)
    small_disk(run := fabric.folder / "run")
    write_suite(fabric.folder, duration="1h")
    with supervise(fabric, None) as job:
        wait_for_rounds(job, run, 1)
        with pytest.raises(OSError, match="No space"):
            (run / "filler").write_bytes(bytes(2**20))
        job.wait_until(lambda: "disk was full" in job.output()[1])
        if freed:
            (run / "filler").unlink()
            wait_for_rounds(job, run, 2)
        job.send_signal(signal.SIGTERM)
        result = json.loads(job.finish().stdout)
    assert (lost(result), "disk was full" in str(result["notes"])) == ({}, True)
    assert ("disk was full" in str(result["incomplete"]), "damaged" in str(result)) == (not freed, False)


def test_a_resume_by_hand_names_the_killed_rank_and_measures_damaged_lines_again(lab, cli):
    fabric = lab(nodes=4, rails=1, spines=1)
    run, line = fabric.folder / "run", command("burnin", "tcp", *BURNIN)
    write_suite(fabric.folder, cycles=6)
    job = fabric.start(line)
    job.wait_until(lambda: journal_text(run).count('"record":"step-end"') >= 3)
    os.kill(job.rank_pid(2), signal.SIGKILL)
    job.finish()
    wait_until(
        lambda: "node2 was lost" in cli("status", run)[1], 10
    )  # rank 0 may outlive its launcher a little
    text = journal_text(run).replace('"key":[0,0,0,0,0]', "\0" * 9).replace('"cycle":1,', "\0" * 9)
    (run / "journal.jsonl").write_text(text)
    result = verdict(fabric.run([*line, "--resume"]), 1)
    assert (lost(result), result["incomplete"]) == ({"node2": ("fail", False)}, [])
    assert "rank 2 crashed or was killed" in str(result["findings"])
    assert "2 damaged lines" in str(result["notes"])
    assert_every_round_once(run, cycles=6)
