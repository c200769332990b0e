"""`topodiag report RUN...` and `--waivers`, in every format."""

import csv
import io
import json

import jsonschema
import networkx as nx
import pytest
from junitparser import JUnitXml

import topodiag
from tests.analysis.burnin.runs import BAD, HALF, START, burn_in, launch_of, one_step
from tests.analysis.signoff.runs import POD, audited, diagnosis, in_order, run_of
from tests.report.examples import swapped
from tests.report.test_formats import SCHEMA
from topodiag.journal.writer import save_run
from topodiag.report.formats import RENDERERS, render
from topodiag.report.selection import make_signoff_view

OTHER = "endpoint:gpu010/mlx5_0"
WAIVERS = f"""version: 1
waivers:
  - {{finding: "{OTHER}", reason: "RMA 4711 <b>"}}
  - {{finding: "endpoint:{BAD}", reason: "last year's", until: 2020-01-01}}
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Two slow NICs, of which one is then repaired; and no collectives."""
    folder = tmp_path_factory.mktemp("site")
    later = burn_in(lambda _: [f"{OTHER}=50%"], cycles=2, launch=launch_of(time=START + 2))
    runs = {"audit": audited(), "before": run_of(one_step(HALF, f"{OTHER}=50%")), "burn": run_of(later)}
    for name, run in runs.items():
        save_run(run, folder / name)
    (folder / "waivers.yaml").write_text(WAIVERS)
    return folder


@pytest.fixture
def report(cli, site, monkeypatch):
    monkeypatch.chdir(site)
    return lambda *flags: cli("report", "burn", "audit", "before", "--waivers", "waivers.yaml", *flags)


@pytest.fixture(scope="module")
def texts(site):
    results = {name: topodiag.analyze(site / name) for name in ("audit", "before", "burn")}
    view = make_signoff_view(results, waivers=topodiag.api.load_waivers(site / "waivers.yaml"))
    return {format: render(view, format) for format in RENDERERS}


def test_the_json_has_the_stages_the_repair_and_the_waivers(report):
    status, out, _ = report("--json", "--exit-status")
    document = json.loads(out)
    jsonschema.validate(document, SCHEMA)
    assert (status, document["verdict"], document["signoff"]["missing"]) == (3, "incomplete", ["collectives"])
    assert [(f["id"], f["waived"]) for f in document["findings"]] == [(OTHER, True)]
    assert [(c["id"], c["cleared_by"]) for c in document["signoff"]["cleared"]] == [
        (f"endpoint:{BAD}", "burn")
    ]
    assert [(w["expired"], w["until"]) for w in document["waivers"]] == [(False, None), (True, "2020-01-01")]
    assert document["repair"] == {"drain": [], "exclude": "", "retest": None, "resume": []}


@pytest.mark.parametrize("format, heading", [("html", "<h2>Sign-off"), ("markdown", "## Sign-off")])
def test_the_signed_page_lists_what_is_missing_cleared_and_waived(texts, format, heading):
    page = texts[format].partition(heading)[2].partition("Accepted by")[0]
    for words in (
        "INCOMPLETE",
        "no run did the collectives",
        "MISSING",
        BAD,
        "RMA 4711",
        "in force",
        "EXPIRED",
    ):
        assert words in page
    assert "4711 <b>" not in texts[format]


def test_the_formats_for_machines_give_the_same_verdict(texts):
    (suite,) = JUnitXml.fromstring(texts["junit"].encode())
    outcomes = {case.name: [type(outcome).__name__ for outcome in case.result] for case in suite}
    assert [outcomes[name] for name in ("verdict", "collectives", "audit", OTHER)] == [
        *(["Error"], ["Error"], [], ["Skipped"])
    ]
    for sample in (
        'verdict="incomplete"} 1',
        'stage="collectives"} 0',
        'severity="fail"} 0',
        'severity="waived"} 1',
    ):
        assert sample in texts["prometheus"]
    graph = nx.parse_graphml(texts["graphml"]).graph
    assert (graph["verdict"], graph["missing"], graph["waived"]) == ("incomplete", "collectives", OTHER)
    waived, lacking = csv.DictReader(io.StringIO(texts["csv"]))
    assert (waived["finding"], waived["waived"], lacking["severity"]) == (OTHER, "yes", "incomplete")


def test_a_definition_can_do_without_a_stage_and_the_page_says_so(report, site, saved):
    spec = saved("requires: [audit, diagnose, burnin]\nsections: signoff\nredact: true\n", "ours.yaml")
    status, _, err = report("--spec", spec, "--exit-status")
    page = (site / "ours.html").read_text()
    assert status == 0 and "PASS: 32 of 32 endpoints measured, 1 waived finding" in err
    assert "Not required for this verdict, and not done: collectives" in page
    assert "gpu0" not in page and "endpoint:host-0003/mlx5_1" in page


def test_one_run_keeps_its_own_verdict_and_takes_waivers(cli, site):
    flags = "--exit-status", "--format", "markdown"
    assert cli("report", site / "burn", *flags)[0] == 1
    status, out, _ = cli("report", site / "burn", *flags, "--waivers", site / "waivers.yaml")
    assert status == 0 and "RMA 4711" in out and "scontrol" not in out


def test_each_job_keeps_the_ends_and_the_retest_of_the_run_that_found_it():
    dump = swapped(POD, "gpu001/mlx5_0", "gpu001/mlx5_1")
    runs = in_order(audit=topodiag.analyze(audited(dump, POD)), diagnose=diagnosis(HALF))
    swap, slow, *_ = csv.DictReader(io.StringIO(topodiag.render_report(runs, "csv")))
    assert swap["action"].startswith("Swap two cables") and "topology audit" in swap["retest"]
    assert (slow["a"], slow["b"]) == (BAD, "leaf1") and "topodiag diagnose" in slow["retest"]
    assert "miswired" in topodiag.render_report(runs)
