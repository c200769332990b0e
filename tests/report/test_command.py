"""`topodiag report`: where it writes, and its exit status."""

import os
import threading

from tests.report.examples import SLOW


def test_with_no_flags_it_writes_html_into_the_run(cli, folder):
    assert cli("report", folder) == (0, "", f"Wrote {folder / 'report.html'}\n")
    assert (folder / "report.html").read_text().lstrip().startswith("<!DOCTYPE html>")


def test_the_format_follows_the_suffix(cli, folder, tmp_path):
    cli("report", folder, "-o", tmp_path / "new" / "out.prom")
    assert "topodiag_verdict" in (tmp_path / "new" / "out.prom").read_text()
    status, _, err = cli("report", folder, "-o", tmp_path / "out.txt")
    assert (status, "add --format" in err) == (2, True)


def test_the_verdict_is_the_exit_status_on_request(cli, folder):
    assert cli("report", folder, "--json", "--exit-status")[0] == 1


def test_a_reader_of_the_old_file_never_sees_the_new_one_half_written(cli, folder, tmp_path):
    path = tmp_path / "metrics" / "topodiag.prom"
    path.parent.mkdir()
    path.write_text("old")
    with path.open() as reader:
        cli("report", folder, "-o", path)
        assert reader.read() == "old"
    assert list(path.parent.iterdir()) == [path]
    assert path.stat().st_mode == (folder / "journal.jsonl").stat().st_mode


def test_a_pipe_is_written_to_and_not_replaced(cli, folder, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    read = []
    reader = threading.Thread(target=lambda: read.append(pipe.read_text()), daemon=True)
    reader.start()
    cli("report", folder, "--format", "csv", "-o", pipe)
    reader.join(10)
    assert pipe.is_fifo()
    assert SLOW in read[0]


def test_it_never_overwrites_a_run(cli, folder):
    journal = (folder / "journal.jsonl").read_bytes()
    assert cli("report", folder, "--json", "-o", folder / "journal.jsonl")[0] == 2
    assert (folder / "journal.jsonl").read_bytes() == journal


def test_it_says_what_it_replaces_and_keeps_the_file_s_mode(cli, folder, saved):
    notes = saved("kept by hand", "notes.md")
    notes.chmod(0o640)
    assert cli("report", folder, "-o", notes) == (0, "", f"Replaced {notes}\n")
    assert notes.stat().st_mode & 0o777 == 0o640


def test_nothing_is_written_if_one_file_is_read_only(cli, folder):
    (folder / "acceptance.xml").write_text("signed")
    (folder / "acceptance.xml").chmod(0o444)
    status, _, err = cli("report", folder, "--spec", "acceptance")
    assert (status, "read-only" in err) == (2, True)
    assert [path.read_text() for path in folder.glob("acceptance.*")] == ["signed"]
