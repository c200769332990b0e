"""Fixtures and settings that all tests share."""

from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from topodiag.cli.main import main

pytest_plugins = ["tests.lab.plugin"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=50,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def runs_do_not_age():
    """Keep the tests' runs, which have fixed dates, recent enough for a sign-off, and none in the future."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("topodiag.analysis.stages.today", lambda: 0.0)
        patch.setattr("topodiag.analysis.clearing.latest_credible_time", lambda: float("inf"))
        yield


@pytest.fixture
def set_clock(monkeypatch):
    """Return a function that sets the time after which a run's date is in the future."""
    return lambda time: monkeypatch.setattr("topodiag.analysis.clearing.latest_credible_time", lambda: time)


@pytest.fixture
def cli(capsys):
    """Run an offline command in this process; return its status, output and error output."""

    def run(*argv):
        status = main([str(arg) for arg in argv])
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def samples():
    """Public captures from real clusters, which are not ours to ship."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("the folder of public sample files is not beside this checkout")
    return folder


@pytest.fixture
def saved(tmp_path):
    """Save text or bytes; return the path. The name has no suffix, since content decides the format."""

    def save(content, name="pod"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save
