import json
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from topodiag.errors import InputError
from topodiag.journal import codec
from topodiag.journal.reader import open_run
from topodiag.journal.records import (
    CollectiveRound,
    CollectiveRow,
    End,
    Key,
    Launch,
    Notice,
    Notices,
    PairRound,
    Run,
    StepEnd,
)
from topodiag.journal.writer import Journal, new_folder, save_run
from topodiag.topology.layout import assume_wiring
from topodiag.topology.model import Endpoint

TOPOLOGY = assume_wiring("t", [Endpoint(f"n{i}", "eth0") for i in range(200)], 50.0)
NOTICE = Notice("fail", "stall", "n1/eth0", "a\nb ü", "look")
LAUNCH = Launch(1.0, "bisection", "tcp", tuple(range(200)), settings={"size": 8}, versions={"nccl": "2"})


def pairs(rows):
    src, rates = np.arange(rows), np.arange(rows) / 4
    extras = {"curve": ((16, rates / 2),), "paths": {"TCP": src}, "details": {0: "why"}, "notices": (NOTICE,)}
    return PairRound(Key(1, 2, 0, 3, 4), 2.0, "one-way", "leaf", src, src[::-1], rates, src % 5, **extras)


RECORDS = [
    LAUNCH,
    pairs(0),
    pairs(4),
    pairs(200),
    CollectiveRound(Key(), 3.0, (CollectiveRow("all_reduce", "world", (0, 1), (0, 1), 8, 1.0, 2.0, 2.0, 0),)),
    Notices(4.0, (NOTICE,)),
    StepEnd(0, 1, 5.0, {3: {"symbol_error": 2}}, {3: 61.0}),
    End(6.0),
]


@pytest.fixture
def folder(tmp_path):
    return save_run(Run(TOPOLOGY, lambda: RECORDS), tmp_path / "run").folder


def test_every_record_comes_back_as_it_was_written(folder):
    run = open_run(folder)
    assert run.topology == TOPOLOGY
    for read, written in zip(run.records(), RECORDS, strict=True):
        for field in fields(written):
            np.testing.assert_equal(getattr(read, field.name), getattr(written, field.name))


def test_a_journal_cut_anywhere_keeps_its_whole_records_and_can_be_continued(folder):
    path = folder / "journal.jsonl"
    whole = path.read_bytes()
    for length in range(whole.index(b'{"record":"pairs"'), len(whole), 97):
        path.write_bytes(whole[:length])
        kept = list(map(type, RECORDS[: whole[:length].count(b"\n") - 1]))
        assert list(map(type, open_run(folder).records())) == kept
        with Journal.reopen(folder) as journal:
            journal.append(End(7.0), sync=False)
        assert list(map(type, open_run(folder).records())) == [*kept, End]


def test_a_damaged_line_costs_only_itself_and_is_never_a_pass(folder):
    path = folder / "journal.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([*lines[:3], b"\0\0" + lines[3][40:], *lines[4:]]))
    records = list(open_run(folder).records())
    assert len(records) == len(RECORDS)
    assert (records[2].notices[0].level, records[2].notices[0].message[:6]) == ("incomplete", "line 4")


@given(st.sampled_from(RECORDS), st.data())
def test_any_value_in_any_field_gives_a_record_or_is_called_damage(record, data):
    stored = json.loads(codec.encode(record))
    values = st.recursive(st.none() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=4)
    stored[data.draw(st.sampled_from(sorted(stored)))] = data.draw(values)
    try:
        assert type(codec.decode(json.dumps(stored).encode(), 200)) is type(record)
    except ValueError as error:
        assert str(error)


def test_a_later_format_is_refused_with_the_remedy(folder):
    path = folder / "journal.jsonl"
    path.write_bytes(path.read_bytes().replace(b'"format": 1', b'"format": 2'))
    with pytest.raises(InputError, match=r"journal.jsonl:1: has format 2.*upgrade"):
        open_run(folder)


def test_a_run_is_never_overwritten(folder):
    before = (folder / "journal.jsonl").read_bytes()
    with pytest.raises(InputError, match="already holds a run"):
        Journal.create(folder, TOPOLOGY)
    assert (folder / "journal.jsonl").read_bytes() == before


def test_a_users_topology_file_is_never_overwritten(tmp_path):
    (tmp_path / "topology.yaml").write_text("mine")
    with pytest.raises(InputError, match="would be overwritten"):
        Journal.create(tmp_path, TOPOLOGY)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_two_jobs_cannot_write_one_folder(folder):
    with Journal.reopen(folder), pytest.raises(InputError, match="another job"):
        Journal.reopen(folder)


def test_a_second_writer_is_noticed_where_locks_do_not_reach(folder):
    with Journal.reopen(folder) as journal:
        with (folder / "journal.jsonl").open("ab") as other:
            other.write(codec.encode(LAUNCH))
        with pytest.raises(InputError, match="another job"):
            journal.append(End(0.0))


def test_runs_begun_together_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {new_folder(None) for _ in range(3)}
    assert folders == set(Path("topodiag-runs").iterdir())
    assert len(folders) == 3
