import json

import pytest

from tests.measuring import notice_kinds
from topodiag.importers.measurements import load_run


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file


@pytest.fixture
def analyze(cli):
    """Run `analyze --json`, and return the document once its verdict is seen to match the exit status."""

    def run(*argv):
        status, out, err = cli("analyze", *argv, "--json")
        assert status in (0, 1, 3), err
        document = json.loads(out)
        assert status == {"pass": 0, "fail": 1, "incomplete": 3}[document["verdict"]]
        return document

    return run


@pytest.fixture
def noticed():
    """Import files, and return the level and kind of each notice."""
    return lambda *files: notice_kinds(load_run(files))


@pytest.fixture
def refusal(cli):
    """Run `analyze` on bad input, and return its one message."""

    def run(*argv):
        status, out, err = cli("analyze", *argv)
        assert (status, out, err.count("\n")) == (2, "", 1), out + err
        return err

    return run
