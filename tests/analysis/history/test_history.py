"""`topodiag history`, on folders of runs."""

import gzip
import json
import random
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from tests.analysis.history.nights import DAY_S, night
from tests.analysis.runs import BAD, FABRIC, HALF, START
from topodiag.analysis.analyze import analyze
from topodiag.analysis.history import stored
from topodiag.analysis.history.summary import Parts
from topodiag.analysis.sign_off import sign_off
from topodiag.journal.reader import open_run
from topodiag.topology.model import Contract

PART, OTHER = f"endpoint:{BAD}", "endpoint:gpu012/mlx5_0"


@pytest.fixture
def read(cli, tmp_path):
    """Return the JSON of the history of `tmp_path`, with its parts by id."""

    def run(*flags):
        status, out, err = cli("history", tmp_path, "--json", *flags)
        assert status == 0, err
        document = json.loads(out)
        return document | {"parts": {part["id"]: part for part in document["parts"]}}

    return run


def state(document, part=PART):
    own = document["parts"][part]
    return own["status"], own["last_verified"] and (own["last_verified"] - START) / DAY_S


def test_a_failure_stays_until_a_run_that_could_have_seen_it_does_not(read, tmp_path):
    night(tmp_path, 0)
    night(tmp_path, 1, HALF)
    night(tmp_path, 2, nodes=range(9, 17))
    found = read()
    assert (state(found), state(found, OTHER)) == (("failed", 0), ("verified", 2))
    assert found["parts"][PART]["findings"] == [PART]
    assert found["parts"][PART]["gbytes_per_s"] == pytest.approx(48.5, rel=0.02)
    night(tmp_path, 3, transport="tcp")
    assert state(read()) == ("failed", 0)
    night(tmp_path, 4, nodes=range(1, 9))
    found = read()
    assert (state(found), found["failures"]) == (("verified", 4), [])


def test_a_run_dated_in_the_future_verifies_clears_and_ages_nothing(read, tmp_path, set_clock):
    night(tmp_path, 0)
    night(tmp_path, 1, HALF)
    night(tmp_path, 365)
    for today, states in (2, (("failed", 0), ("verified", 1))), (366, (("verified", 365),) * 2):
        set_clock(START + today * DAY_S)
        found = read()
        assert (state(found), state(found, OTHER)) == states
        assert ("in the future" in json.dumps(found)) == (today < 365)


def test_a_part_is_stale_after_thirty_days_and_not_verified_if_no_run_reached_it(read, tmp_path):
    night(tmp_path, 0, nodes=range(1, 5))
    night(tmp_path, 31, nodes=range(9, 17))
    found = read()
    assert state(found) == ("stale", 0)
    assert state(found, "endpoint:gpu007/mlx5_0") == ("not_verified", None)


def test_a_run_over_less_than_the_contracts_transport_verifies_nothing(read, tmp_path):
    night(tmp_path, 0, topology=replace(FABRIC.topology, contract=Contract(transport="nccl")))
    night(tmp_path, 1, transport="tcp")
    assert state(read()) == ("verified", 0)


def test_a_slow_loss_that_no_single_run_sees_has_a_trend_and_then_fails(read, tmp_path):
    for day, share in enumerate((100, 100, 96, 96)):
        night(tmp_path, day, f"cluster={share}%") if share < 100 else night(tmp_path, day)
    own = read()["parts"][PART]
    assert (own["status"], own["trend"]) == ("verified", pytest.approx(-0.04, abs=0.015))
    assert analyze(open_run(night(tmp_path, 4, "cluster=88%"))).verdict == "pass"
    found = read()
    assert (state(found), found["failures"][0]["id"].partition(":")[0]) == (("suspect", 3), "cluster")
    night(tmp_path, 5)
    assert state(read()) == ("verified", 5)


def test_a_waiver_holds_until_the_fault_grows(read, tmp_path, saved):
    waivers = "--waivers", saved(f'waivers: [{{finding: "{PART}", reason: RMA}}]')
    night(tmp_path, 0, HALF)
    assert state(read(*waivers)) == ("waived", None)
    night(tmp_path, 1, f"{PART}=25%")
    assert state(read(*waivers)) == ("failed", None)


@pytest.mark.parametrize("seed", range(6))
def test_no_part_is_verified_and_no_failure_cleared_that_the_sign_off_would_not(read, tmp_path, seed):
    rng, results = random.Random(seed), {}
    faults = [HALF, f"{PART}=85%", "node:gpu012=60%", "uplinks:leaf1=40%", "switch:spine0=30%", "cluster=88%"]
    for day in range(5):
        nodes = rng.choice([None, None, range(1, 9), (3, 12)])
        transport = rng.choice(["nccl", "nccl", "tcp"])
        own = rng.sample(faults, rng.randrange(2))
        folder = night(tmp_path, day, *own, nodes=nodes, transport=transport)
        results[folder.name] = analyze(open_run(folder))
    signed, parts, found = sign_off(results).result, Parts(FABRIC), read()
    allowed = {part for part, good in zip(parts.ids, parts.verified(signed), strict=True) if good}
    assert {id for id, part in found["parts"].items() if part["status"] == "verified"} <= allowed
    assert {each["id"] for each in found["failures"]} == {
        f.id for f in signed.findings if f.severity == "fail"
    }


def test_the_cache_spares_every_analysis_and_is_not_trusted_once_a_run_changes(read, tmp_path, monkeypatch):
    night(tmp_path, 0)
    night(tmp_path, 1, HALF)
    last = night(tmp_path, 2)
    first = read()
    with monkeypatch.context() as patch:
        patch.setattr(stored, "analyze", None)
        assert read() == first
    faulty = night(tmp_path / ".aside", 2, HALF)
    (last / "journal.jsonl").write_bytes((faulty / "journal.jsonl").read_bytes())
    assert (state(first), state(read())) == (("verified", 2), ("failed", 0))


@pytest.mark.parametrize("harm", ["torn", "other format", "other shape", "unwritable"])
def test_the_cache_is_never_needed(read, tmp_path, harm):
    cache = night(tmp_path, 0, HALF) / stored.CACHE_FILE
    expected, whole = read(), cache.read_bytes()
    forged = json.loads(gzip.decompress(whole))
    forged["summary"]["failures"] = []
    cache.unlink()
    if harm == "unwritable":
        cache.mkdir()
    else:
        text = json.dumps(forged | {"format": 2} if harm == "other format" else [1])
        cache.write_bytes(whole[:-9] if harm == "torn" else gzip.compress(text.encode()))
    assert read() == expected


@pytest.mark.parametrize("harm", ["header", "line", "no journal", "topology", "bytes"])
def test_a_damaged_run_is_named_and_verifies_nothing(cli, read, tmp_path, harm):
    night(tmp_path, 0)
    folder = night(tmp_path, 1)
    journal = folder / "journal.jsonl"
    lines = journal.read_text().splitlines(keepends=True)
    if harm in ("header", "line"):
        lines[0 if harm == "header" else 3] = "{broken\n"
        journal.write_text("".join(lines))
    elif harm == "no journal":
        journal.unlink()
    else:
        (folder / "topology.yaml").write_bytes(b"nodes: [" if harm == "topology" else bytes(range(256)))
    found = read()
    assert (state(found), [each["folder"] for each in found["passed_over"]]) == (
        ("verified", 0),
        [str(folder)],
    )
    assert f"passed over {folder}: " in cli("history", tmp_path)[1]


def test_a_damaged_run_clears_no_failure(read, tmp_path):
    night(tmp_path, 0, HALF)
    journal = night(tmp_path, 1) / "journal.jsonl"
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join([*lines[:3], "{broken\n", *lines[4:]]))
    assert state(read()) == ("failed", None)


def test_a_simulated_run_is_no_evidence_beside_real_ones(cli, read, tmp_path):
    night(tmp_path, 1, simulated=True)
    assert read()["simulated"] and "1 simulated run" in cli("history", tmp_path)[1]
    night(tmp_path, 0, HALF)
    assert state(read()) == ("failed", None)


def test_runs_of_two_clusters_and_no_runs_are_refused(cli, tmp_path):
    assert cli("history", tmp_path)[0] == 2
    night(tmp_path, 0)
    night(tmp_path, 1, topology=replace(FABRIC.topology, name="pod-b"))
    status, _, err = cli("history", tmp_path)
    assert status == 2 and "different clusters" in err


def test_nodes_are_listed_with_the_longest_untested_first(cli, tmp_path):
    def order(nodes):
        status, out, _ = cli("history", tmp_path, "--longest-untested", nodes)
        assert status == 0
        return out.split()

    assert order("gpu[002,001]") == ["gpu002", "gpu001"]
    night(tmp_path, 0, nodes=range(1, 9), settings={"slurm": {"id": "7", "nodes": {"gpu005": "n5"}}})
    night(tmp_path, 1, HALF, nodes=range(1, 5))
    assert order("gpu003,n5,gpu009,new1") == ["gpu009", "new1", "n5", "gpu003"]


def test_the_page_plots_each_run_and_keeps_names_as_text(cli, tmp_path):
    topology = replace(FABRIC.topology, name="<script>pod")
    for day in range(3):
        night(tmp_path, day, *[HALF][: day // 2], topology=topology)
    assert cli("history", tmp_path, "-o", tmp_path / "history.html")[0] == 0
    page = (tmp_path / "history.html").read_text()
    assert "<script" not in page and "&lt;script&gt;pod" in page
    plot = ElementTree.fromstring(page[page.index("<svg") : page.index("</svg>") + 6])
    slowest, median = (
        [240 - float(point.split(",")[1]) for point in line.get("points").split()]
        for line in plot.iter("polyline")
    )
    assert [low / high for low, high in zip(slowest, median, strict=True)] == pytest.approx(
        [1, 1, 0.5], abs=0.04
    )
    assert page.index(f'"failed"><td>{PART}') < page.index(OTHER)
