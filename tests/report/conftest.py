from dataclasses import replace

import pytest

import topodiag
from tests.report.examples import HOSTILE, SLOW, audit_of, pod, result_of, run_of, with_everything
from topodiag import capabilities
from topodiag.capabilities import Capabilities, Layer
from topodiag.core.findings import KINDS, Finding, Kind
from topodiag.journal.writer import save_run


@pytest.fixture(scope="session")
def healthy():
    return result_of(pod())


@pytest.fixture(scope="session")
def faulty():
    return result_of(pod(), {SLOW: 0.5})


@pytest.fixture(scope="session")
def hostile():
    """A result in which every name would act on some format, and one NIC of each of four is slow."""
    slow = {f"{HOSTILE[node]}/mlx5_{rail}": 0.5 for node, rail in ((0, 0), (1, 1), (4, 0), (5, 1))}
    return with_everything(result_of(pod(HOSTILE + tuple(f"n{i}" for i in range(8))), slow))


@pytest.fixture
def folder(tmp_path):
    """A run folder with one NIC at half rate."""
    return save_run(run_of(pod(), {SLOW: 0.5}), tmp_path / "run").folder


@pytest.fixture(scope="session")
def dgx(samples):
    """The audit of a real fabric with a swap, an absent leaf and 26 missing uplinks."""
    return audit_of(topodiag.load_topology(samples / "ibnetdiscover" / "topograph-dgx-ndr.out"))


@pytest.fixture(scope="session")
def faulty17(samples):
    """Real nccl-tests logs of every pair of 17 nodes: five pairs are dead and eight slow."""
    return topodiag.analyze(samples / "nccl-tests-pairwise" / "faulty17")


@pytest.fixture
def extended(monkeypatch, healthy):
    """A result of a new transport, with findings of two new kinds."""
    monkeypatch.setitem(KINDS, "scorched", Kind(at_nic=True))
    monkeypatch.setitem(KINDS, "fanless", Kind("switch"))
    monkeypatch.setitem(capabilities._REGISTRY, "warp", Capabilities("warp", Layer.NIC, "warp:Warp"))
    findings = (
        Finding("scorched", SLOW, "fail", "Too hot.", endpoints=(13,)),
        Finding("fanless", "spine1", "warn", "No fan."),
    )
    return replace(healthy, findings=findings, launch=replace(healthy.launch, transport="warp"))
