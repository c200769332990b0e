"""What a launch on one host gives, and how mistakes end it."""

import json
import subprocess

import pytest

from tests.launching import TOPODIAG, find_launcher, start_ranks
from tests.measuring import command, notice_kinds, pair_rounds, verdict, with_patch
from topodiag.journal.reader import open_run


def topology(folder, nodes):
    path = folder / "t.yaml"
    path.write_text(f"version: 1\nname: t\nnodes: [{nodes}]\nrails: 2\nspeed: 100G\n")
    return path


@pytest.fixture
def host():
    return subprocess.check_output(["hostname"], text=True).strip()


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
@pytest.mark.untimed
def test_one_host_passes_and_says_that_no_link_was_measured(mpirun, cli, tmp_path, mpi):
    result = verdict(mpirun(4, *command("bisection", "mpi", "--out", "run"), mpi=mpi), 0)
    assert "no network link" in str(result["notes"]).lower()
    assert result["bisection"]["expected"] is None
    again = json.loads(cli("analyze", tmp_path / "run", "--json")[1])
    assert again | {"run": None} == result | {"run": None}


@pytest.mark.untimed
def test_one_rank_alone_is_incomplete(mpirun):
    assert "mpirun" in str(verdict(mpirun(1, *command("bisection", "mpi")), 3)["incomplete"])


@pytest.mark.untimed
def test_a_forgotten_host_file_does_not_pass_a_cluster(mpirun, tmp_path, host):
    flags = ("--topology", topology(tmp_path, f"{host}, other"))
    result = verdict(mpirun(5, *command("bisection", "mpi", *flags)), 3)
    assert "host" in str(result["incomplete"])
    assert len(result["pairs"]) == 2  # three ranks sat out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["bisection", "--size", "lots"], "argument --size"),
        (["bisection", "--agg-iters", "0"], "not a whole number from 1"),
        (["bisection", "--timeout", "0"], "argument --timeout"),
        (["bisection", "-b", "2M", "-e", "1M"], "is larger than"),
        (["bisection", "--no-such-flag"], "unrecognized"),
        (["bisection", "--topology", "absent.yaml"], "absent.yaml:"),
        (["bisection", "--topology", "t.yaml"], "HOST"),
        (["bisection", "--transport", "mpi", "--pairing", "cross-rail"], "cross-rail"),
        (["bisection", "--transport", "mpi", "--out", "t.yaml/run"], "t.yaml/run:"),
        (["bisect"], "invalid choice"),
    ],
)
@pytest.mark.untimed
def test_a_mistake_gives_one_message_and_leaves_nothing(mpirun, tmp_path, host, args, message):
    topology(tmp_path, "elsewhere")
    done = mpirun(3, *TOPODIAG, *args)
    (line,) = (line for line in done.stderr.splitlines() if "topodiag" in line)
    assert (done.returncode, done.stdout) == (2, "")
    assert message.replace("HOST", host) in line
    assert [path.name for path in tmp_path.iterdir()] == ["t.yaml"]


@pytest.mark.ranks
@pytest.mark.untimed
def test_the_wrong_launcher_for_the_library_is_detected(tmp_path):
    if not (find_launcher("mpich") and find_launcher("openmpi")):
        pytest.skip("needs both MPICH and Open MPI")
    library = find_launcher("openmpi").env
    with start_ranks(3, command("bisection", "mpi"), library, tmp_path, "mpich") as job:
        done = job.finish()
    assert done.returncode == 2
    assert done.stderr.count("3 separate one-rank jobs") == 1


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.untimed
def test_an_exception_on_any_rank_ends_the_job(mpirun, rank):
    patch = f"""
from topodiag.control.launcher import launcher_rank
from topodiag.runner.phases import Phases
if launcher_rank() == {rank}:
    Phases.stage = lambda *_: 1 / 0"""
    done = mpirun(4, *with_patch(patch, "bisection", "--transport", "tcp"))
    assert done.returncode == 4
    assert done.stderr.count("ZeroDivisionError") == 1


@pytest.mark.untimed
def test_a_rank_that_stops_before_the_first_round_is_named_too(mpirun, host):
    patch = """
import os, signal
from topodiag.control.launcher import launcher_rank
from topodiag.runner.phases import Phases
if launcher_rank() == 1:
    Phases.bind = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)"""
    done = mpirun(2, *with_patch(patch, "bisection", "--json", "--transport", "mpi", "--timeout", "1"))
    (finding,) = verdict(done, 1)["findings"]
    assert f"rank 1 on {host} stalled in phase `bind`" in finding["summary"]


@pytest.mark.untimed
def test_what_a_library_prints_does_not_spoil_the_json(mpirun):
    patch = """
import os
from topodiag.runner.phases import Phases
Phases.ping = lambda *_: os.write(1, b"UCX WARN")"""
    done = mpirun(2, *with_patch(patch, "preflight", "--json", "--transport", "mpi"))
    assert verdict(done, 0)["verdict"] == "pass"
    assert "UCX WARN" in done.stderr


@pytest.mark.untimed
def test_other_ranks_import_no_heavy_library(mpirun):
    # One write for each rank: unbuffered, the arguments of a print mix with the other rank's.
    patch = """
import atexit
heavy = {"cupy", "jinja2", "networkx", "pydantic", "scipy", "tabulate", "yaml"}
heavy |= {"charset_normalizer", "openpyxl", "shtab"}
atexit.register(lambda: sys.stderr.write(f"loaded {sorted(heavy & set(sys.modules))}"))"""
    done = mpirun(2, *with_patch(patch, "bisection", "--transport", "tcp", "--size", "1M", "-n", "1"))
    assert done.stderr.count("loaded []") == 1


@pytest.mark.untimed
def test_the_journal_holds_settings_and_versions_but_not_the_environment(mpirun, tmp_path):
    verdict(mpirun(2, *command("bisection", "tcp", "-m", "8", "--out", "run"), env={"TOKEN": "s3cret"}), 0)
    launch = json.loads((tmp_path / "run/journal.jsonl").read_text().splitlines()[1])
    assert launch["settings"]["agg_iters"] == 8
    assert "topodiag" in launch["versions"]
    assert not any("s3cret" in path.read_text() for path in (tmp_path / "run").iterdir())


@pytest.mark.untimed
def test_a_full_disk_ends_the_run_as_incomplete_with_its_rounds_kept(mpirun):
    patch = """
import resource
from topodiag.runner.session import Session
def fill(self, *_, say=Session.say):
    limit = (self.journal.folder / "journal.jsonl").stat().st_size + 700
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    Session.say = say
Session.say = fill"""
    flags = ("--json", "--transport", "tcp", "--pairing", "random", "--size", "1M", "-n", "1")
    result = verdict(mpirun(2, *with_patch(patch, "bisection", *flags)), 3)
    assert len(result["pairs"]) in (2, 4)
    assert "the run folder cannot be written" in result["incomplete"][0]


@pytest.mark.untimed
def test_preflight_lists_its_checks_and_measures_nothing(mpirun):
    result = verdict(mpirun(2, *command("preflight", "mpi")), 0)
    assert result["pairs"] == []
    assert {check["state"] for check in result["checks"]} <= {"ok", "unknown"}
    assert result["checks"]


@pytest.mark.untimed
def test_a_hiccup_in_the_first_trial_does_not_shrink_the_messages(mpirun, tmp_path):
    patch = """
from topodiag.runner.phases import Phases
hiccups = [0.5]
Phases.transfer = lambda self, _: self._load.total_bytes / 1e8 + (hiccups.pop() if hiccups else 0)"""
    verdict(mpirun(2, *with_patch(patch, "bisection", "--json", "-c0", "--transport=tcp", "--out=run")), 0)
    assert pair_rounds(tmp_path / "run")[0].size_bytes == 2**23


@pytest.mark.untimed
def test_a_failure_of_software_is_no_flow_and_ends_its_partners_wait(mpirun, tmp_path):
    patch = """
from topodiag.control.launcher import launcher_rank
from topodiag.transport.tcp import TcpTransport
from topodiag.transport.worker import WorkerDied
def die(*_):
    raise WorkerDied("its worker was killed (Aborted)")
if launcher_rank() in (2, 3):
    TcpTransport.transfer = die"""
    flags = (
        "--json",
        "--transport=tcp",
        "--pairing=halves",
        "--timeout=600",
        "--size=1M",
        "-n1",
        "--out=run",
    )
    result = verdict(mpirun(6, *with_patch(patch, "bisection", *flags)), 3)
    assert result["findings"] == []
    assert ("incomplete", "software") in notice_kinds(open_run(tmp_path / "run"))
    assert "(Aborted)" in str(result["incomplete"])
    assert sorted(pair_rounds(tmp_path / "run")[0].src) == [1, 4]


def test_many_short_chores_on_rank_0_are_not_taken_for_a_stall(mpirun):
    patch = """
import time
from topodiag.runner import pair_step, sizing
sizing._GRACE_S = 0.5
pair_step.PairStep.run = lambda _, session, place: [
    session.coordinator.while_busy(lambda: time.sleep(0.3)) for _ in range(18)
]"""
    done = mpirun(2, *with_patch(patch, "bisection", "--json", "--transport", "tcp", "--timeout", "1"))
    assert "stall" not in done.stderr
    assert verdict(done, 3)["pairs"] == []


@pytest.mark.untimed
def test_rank_0_may_open_a_socket_for_every_rank(mpirun):
    patch = """
import atexit, resource
most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (256, most))
atexit.register(lambda: print(f"raised {resource.getrlimit(resource.RLIMIT_NOFILE)[0] == most}"))"""
    assert "raised True" in mpirun(1, *with_patch(patch, "preflight", "--transport", "tcp")).stdout


@pytest.mark.untimed
def test_workers_start_afresh_now_and_then(mpirun):
    patch = """
from topodiag.runner import communicators
from topodiag.runner.phases import Phases
communicators._ROUNDS_PER_WORKER = 2
Phases.prepare = lambda *args, prepare=Phases.prepare: print("started", file=sys.stderr) or prepare(*args)"""
    flags = ("--transport=tcp", "--pairing=random", "--rounds=1", "--size=1M", "-n1")
    assert mpirun(3, *with_patch(patch, "bisection", *flags)).stderr.count("started") == 5


@pytest.mark.untimed
def test_ranks_that_cannot_reach_each_other_are_neither_accused_nor_passed(mpirun):
    patch = """
from topodiag.control.launcher import launcher_rank
if launcher_rank() == 0:
    from topodiag.probe import assignment
    assignment._fenced_hosts = lambda ranks: {active.port.endpoint.node for active in ranks}"""
    result = verdict(mpirun(2, *with_patch(patch, "diagnose", "--json", "--transport", "tcp")), 3)
    assert (result["pairs"], result["findings"]) == ([], [])


@pytest.mark.parametrize("room_bytes", [10, 400])
@pytest.mark.untimed
def test_a_disk_that_is_full_from_the_start_gives_one_message(mpirun, room_bytes):
    patch = f"""
import resource
from topodiag.journal import writer
def fill(topology, dump=writer.dump_topology):
    resource.setrlimit(resource.RLIMIT_FSIZE, ({room_bytes}, resource.RLIM_INFINITY))
    return dump(topology)
writer.dump_topology = fill"""
    done = mpirun(2, *with_patch(patch, "bisection", "--transport", "tcp", "--out", "run"))
    assert done.returncode == 2
    assert "run: cannot be written" in done.stderr


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_a_surplus_rank_that_stops_neither_holds_the_job_nor_changes_the_verdict(mpirun, tmp_path, host, mpi):
    patch = """
import os, signal
from topodiag.runner import phases, sizing
sizing._GRACE_S = 2
phases.RankLoop._sit_out = lambda _: os.kill(os.getpid(), signal.SIGSTOP)"""
    flags = ("--json", "--transport", "tcp", "--timeout", "1", "--topology", topology(tmp_path, host))
    verdict(mpirun(3, *with_patch(patch, "bisection", *flags), mpi=mpi, timeout=40), 0)
