"""`topodiag report RUN...` and `--waivers`, in every format."""

import csv
import io
import json
from dataclasses import replace

import jsonschema
import networkx as nx
import numpy as np
import pytest
from junitparser import JUnitXml

import topodiag
from tests.analysis.acceptance_runs import POD, audited, diagnosis, in_order, run_of
from tests.analysis.runs import BAD, HALF, START, burn_in, launch_of, one_step
from tests.report.examples import audit_of, collective, pod, quantum_2, result_of, simulated, swapped
from tests.report.test_json_format import SCHEMA
from topodiag.analysis.result import Bisection
from topodiag.journal.writer import save_run
from topodiag.report.formats import RENDERERS, render
from topodiag.report.spec import make_signoff_view
from topodiag.report.terminal import render_text
from topodiag.report.view import View
from topodiag.topology.layout import assume_wiring
from topodiag.topology.model import Contract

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
    brief = replace(POD, contract=Contract(min_burn_in_s=30))
    runs = {
        "audit": audited(),
        "before": run_of(one_step(HALF, f"{OTHER}=50%")),
        "burn": run_of(later, brief),
    }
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
    assert len(document["repair"].pop("good_nodes")) == len({name.split("/")[0] for name in POD.labels}) - 1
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


def over_the_signatures(result):
    text = render(View(result, sections=("signoff",)), "markdown")
    return text[text.index("## Sign-off") : text.index("| role")]


def only_collectives(*rows):
    result = audit_of(pod())
    return replace(result, launch=replace(result.launch, command="collectives"), collectives=rows)


@pytest.mark.parametrize("format", ["html", "markdown"])
def test_cables_are_counted_only_where_they_are_described(healthy, format):
    assert "16 cables between switches" in render(View(healthy), format)
    text = render(View(result_of(assume_wiring("pod", pod().endpoints))), format)
    assert ("undescribed switches" in text, "16 cables" in text) == (True, False)


def test_real_logs_claim_no_cable(faulty17):
    assert "17 cables" not in render_text(faulty17)
    assert "does not describe" in over_the_signatures(faulty17)


def test_a_sign_off_says_if_no_traffic_was_sent():
    audit = audit_of(quantum_2())
    preflight = replace(audit, launch=replace(audit.launch, command="preflight"))
    for result in audit, preflight, simulated(16):
        assert "No traffic was sent" in over_the_signatures(result)


def test_a_sign_off_says_if_no_network_link_was_measured(healthy):
    for result in result_of(pod(), endpoints=range(2)), only_collectives(collective()):
        assert "No network link was measured" in over_the_signatures(result)
    for result in healthy, only_collectives(collective("rail:mlx5_0", endpoints=(0, 2))):
        assert "network link" not in over_the_signatures(result)


def test_a_sign_off_says_if_no_part_was_held_to_the_line_rate(healthy):
    among_peers = replace(healthy, launch=replace(healthy.launch, held_to_line_rate=False))
    said = ["Parts were compared with each other" in over_the_signatures(r) for r in (healthy, among_peers)]
    assert said == [False, True]


def test_the_notes_and_the_gaps_come_before_the_signatures(healthy):
    result = replace(healthy, notes=("A remark.",), incomplete=("cut off",))
    assert "Incomplete: cut off" in over_the_signatures(result)
    for format in "html", "markdown":
        text = render(View(result, sections=("signoff",)), format)
        assert text.index("A remark.") < text.index("Accepted by")


def test_with_nothing_to_compare_with_no_share_is_given(healthy):
    flows = replace(healthy.flows, expected=healthy.flows.expected * np.nan)
    for expected in None, np.nan:
        result = replace(healthy, flows=flows, bisection=Bisection(3.2, expected, "network"))
        text = render_text(result)
        assert "3.20 GB/s (25.6 Gb/s), no line rate is known; nothing to compare it with" in text
        assert ("not compared" in text, " share " in text) == (True, False)
        assert "nothing to compare it with" in render(View(result), "html")
        assert "nothing to be compared with" in over_the_signatures(result)


def test_coverage_names_the_parts_in_which_no_loss_would_have_shown(healthy):
    def text(**losses):
        return render_text(replace(healthy, coverage=replace(healthy.coverage, smallest_loss=losses)))

    seen = text(endpoint=0.1, node=0.1, uplinks=0.25, spine=0.3)
    assert "endpoint 10%, node 10%, one leaf's uplinks 25%, the spines 30%." in seen
    assert "any size" not in seen
    assert "of any size in: one leaf's uplinks, the spines." in text(endpoint=0.1, spine=None)
