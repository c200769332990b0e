"""A run that is analyzed as it grows gives what `analyze` gives, and `status` shows that without the work."""

import json
import math
import os
from dataclasses import replace

import numpy as np
import pytest

from tests.analysis.runs import (
    BAD,
    CYCLE_S,
    FABRIC,
    HALF,
    START,
    burn_in,
    endpoints_of,
    ids,
    launch_of,
    step_records,
)
from tests.lab.slurm import wait_until
from topodiag.analysis.analyze import analyze
from topodiag.analysis.result import Waiver
from topodiag.journal.reader import open_run
from topodiag.journal.records import End, Notice, Notices, StepEnd
from topodiag.journal.writer import Journal
from topodiag.report.json_format import to_document
from topodiag.runner.burnin import snapshot
from topodiag.runner.burnin.follow import Follower, ProgressReport
from topodiag.runner.burnin.resume import TERMS, read_progress
from topodiag.simulate.tables import make_tables, with_port_numbers
from topodiag.topology.fabric import Fabric
from topodiag.topology.tables import save_tables

SETTINGS = {TERMS: {"steps": [{"command": "diagnose"}], "cycles": 5}}
STALL = Notices(START + 2 * CYCLE_S + 1, (Notice("fail", "stall", "gpu016", "gpu016 was lost"),))


@pytest.fixture(scope="module")
def records():
    """A flapping NIC, and a job that loses a node in the middle of a step and is resumed without it."""
    first = launch_of(settings=SETTINGS)
    second = launch_of(endpoints=endpoints_of(*range(1, 16)), time=STALL.time + 5, settings=SETTINGS)

    def step(launch, cycle):
        return step_records(launch, "diagnose", cycle, faults=[HALF] if cycle % 2 else [])

    return [
        *(first, *step(first, 0), *step(first, 1), *step(first, 2)[:5], STALL),
        *(second, *step(second, 2)[5:], *step(second, 3), *step(second, 4), End(START + 5 * CYCLE_S)),
    ]


@pytest.fixture
def journal(tmp_path):
    with Journal.create(tmp_path / "run", FABRIC.topology) as journal:
        yield journal


def write(journal, records):
    for record in records:
        journal.append(record, sync=False)


def afresh(folder):
    return to_document(analyze(open_run(folder)))


def damage(folder):
    path = folder / "journal.jsonl"
    path.write_text(path.read_text().replace('"key":[0,0,0,0,1]', "\0" * 17))


def told(progress):
    return replace(progress, position=(progress.position.cycle, progress.position.step))


@pytest.mark.parametrize("window_rounds", [2000, 20])
def test_wherever_it_is_asked_it_gives_the_whole_analysis(journal, records, monkeypatch, window_rounds):
    monkeypatch.setattr("topodiag.analysis.analyzers.bandwidth.WINDOW_ROUNDS", window_rounds)
    follower = Follower(journal.folder)
    for number, record in enumerate(records):
        journal.append(record, sync=False)
        run = open_run(journal.folder)
        assert told(read_progress(follower.in_outline(), 1)) == told(read_progress(run, 1))
        follower.advance()
        if number % 25 == 0 or isinstance(record, Notices | End):
            follower.so_far()
            assert to_document(follower.result()) == afresh(journal.folder)
    assert set(ids(follower.result())) == {f"endpoint:{BAD}", "stall:gpu016"}
    assert len(list(follower.in_outline().records())) == 5


def test_records_that_the_disk_could_not_take_count_once(journal):
    write(journal, burn_in()[:-1])
    follower = Follower(journal.folder)
    assert ids(follower.result([STALL])) == ["stall:gpu016"]
    assert ids(follower.result()) == []


def test_a_line_that_is_damaged_or_repaired_after_it_was_read_is_noticed(journal):
    write(journal, burn_in(cycles=2))
    follower, path = Follower(journal.folder), journal.folder / "journal.jsonl"
    whole = path.read_bytes()
    assert follower.result().verdict == "pass"
    damage(journal.folder)
    assert read_progress(follower.in_outline(), 1).damaged
    assert to_document(follower.result()) == afresh(journal.folder)
    assert follower.result().verdict == "incomplete" and read_progress(follower.in_outline(), 1).damaged
    path.write_bytes(whole)
    assert follower.so_far() is None and follower.result().verdict == "pass"


def test_tables_that_arrive_or_change_during_the_run_are_used(journal):
    write(journal, burn_in())
    numbered = Fabric(with_port_numbers(FABRIC.topology))
    follower, tables = Follower(journal.folder), make_tables(numbered, np.ones(len(numbered.cable_a), bool))
    assert follower.result().topology.tables is None
    for flaw in ("", "they changed during the run"):
        save_tables(replace(tables, flaw=flaw), journal.folder)
        assert follower.result().topology.tables.flaw == flaw


def test_a_follower_that_is_behind_reads_a_step_at_a_time(journal):
    write(journal, burn_in(cycles=2))
    follower = Follower(journal.folder)
    assert [follower.advance(0) for _ in range(3)] == [None, None, 2]


def test_the_findings_so_far_are_said_after_a_step_when_they_change(journal, monkeypatch):
    monkeypatch.setattr("topodiag.runner.burnin.follow.SHARE_OF_TIME", math.inf)
    said, waivers = [], [Waiver("stall:gpu016", "known")]
    report = ProgressReport(Follower(journal.folder), waivers, said.append)
    records = burn_in(lambda cycle: [HALF] if cycle > 1 else [], cycles=4)
    for record in (*records[:-2], STALL, records[-2]):
        journal.append(record, sync=False)
        before = len(said)
        report.update()
        assert len(said) == before or isinstance(record, StepEnd)
    assert said[:2] == ["found so far: nothing", f"found so far: FAIL endpoint:{BAD}"]
    assert len(said) == 3 and "waived stall:gpu016" in said[2]


def test_in_the_background_it_waits_for_the_run_to_begin(tmp_path):
    said = []
    with ProgressReport(Follower(tmp_path), (), said.append).in_background():
        with Journal.create(tmp_path, FABRIC.topology) as journal:
            write(journal, burn_in(lambda _: [HALF]))
        wait_until(lambda: said, 120)
    assert said == [f"found so far: FAIL endpoint:{BAD}"]


@pytest.fixture
def status(cli, journal, monkeypatch):
    """Return `status` of a run that counts as long: from its snapshot alone, or else from its journal."""
    monkeypatch.setattr(snapshot, "LEAST_BYTES", 0)

    def run(*flags, cached=True):
        with monkeypatch.context() as patch:
            patch.setattr(f"topodiag.cli.status.{'analyze' if cached else 'load_snapshot'}", lambda *_: None)
            code, out, _ = cli("status", journal.folder, *flags)
        assert code == 0
        return json.loads(out) if "--json" in flags else out

    return run


def test_status_of_a_long_run_that_has_ended_is_that_of_its_analysis(journal, records, status, tmp_path):
    write(journal, records)
    Follower(journal.folder).result()
    waivers = tmp_path / "waivers.yaml"
    waivers.write_text(f"waivers:\n- {{finding: 'endpoint:{BAD}', reason: known}}")
    for flags in (["--json"], ["--json", "--waivers", waivers], ["--waivers", waivers]):
        assert status(*flags) == status(*flags, cached=False)
    assert status("--json")["verdict"] == "fail" and f"waived  endpoint:{BAD}" in status("--waivers", waivers)


@pytest.mark.parametrize("look", [Follower.so_far, Follower.result])
def test_status_gives_no_verdict_from_a_snapshot_that_the_journal_has_outgrown(
    journal, records, status, look
):
    write(journal, records[: (first := records.index(STALL))])
    follower = Follower(journal.folder)
    follower.advance(math.inf)
    look(follower)
    write(journal, records[first:-2])
    quick, whole = status("--json"), status("--json", cached=False)
    assert (quick["verdict"], whole["verdict"]) == (None, "fail")
    assert quick["findings_as_of"] and [f["id"] for f in quick["findings"]] == [f"endpoint:{BAD}"]
    progress = ("state", "detail", "cycle", "step", "spent_s", "left_s", "last_record")
    assert [quick[key] for key in progress] == [whole[key] for key in progress]
    assert "`topodiag analyze` reads" in status()


@pytest.mark.parametrize("change", ["journal", "topology", "counters", "program"])
def test_status_gives_no_stored_pass_once_an_input_has_changed(journal, status, monkeypatch, change):
    folder, follower = journal.folder, Follower(journal.folder)
    write(journal, burn_in(cycles=2))
    os.utime(folder / "journal.jsonl", (0, 0))  # so that the next write is later on any clock
    follower.result()
    assert status("--json")["verdict"] == "pass"
    if change == "journal":
        damage(folder)
    elif change == "topology":
        (folder / "topology.yaml").write_text((folder / "topology.yaml").read_text().replace("400G", "1600G"))
    elif change == "counters":
        (folder / "counters").mkdir()
        (folder / "counters/001").write_text("anything")
    else:
        monkeypatch.setattr(snapshot, "program_hash", lambda: "another")
    assert status("--json")["verdict"] is None
    assert to_document(follower.result()) == afresh(folder)


def test_a_journal_that_cannot_be_read_for_a_moment_ends_nothing(journal):
    write(journal, burn_in(lambda _: [HALF]))
    said, path = [], journal.folder / "topology.yaml"
    report = ProgressReport(Follower(journal.folder), (), said.append)
    away = path.rename(path.with_name("away"))
    report.update()
    away.rename(path)
    report.update()
    assert said == [f"found so far: FAIL endpoint:{BAD}"]


def test_a_snapshot_that_is_damaged_or_another_journal_s_is_passed_over(journal, cli, status, tmp_path):
    write(journal, burn_in())
    Follower(journal.folder).result()
    passed = (journal.folder / snapshot.SNAPSHOT_FILE).read_bytes()
    with Journal.create(tmp_path / "other", FABRIC.topology) as other:
        write(other, burn_in(lambda _: [HALF]))
    for content in (passed, passed[:-9], b"[]", b"\xff"):
        (other.folder / snapshot.SNAPSHOT_FILE).write_bytes(content)
        assert json.loads(cli("status", other.folder, "--json")[1])["verdict"] == "fail"
