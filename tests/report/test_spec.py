"""Report definitions, through `topodiag report --spec`."""

import json

import pytest

from tests.report.examples import SLOW, bisection_of, pod, run_of
from topodiag.errors import InputError
from topodiag.journal.writer import save_run
from topodiag.report.spec import check_spec, load_spec


@pytest.fixture
def define(tmp_path):
    def write(text):
        (tmp_path / "spec.yaml").write_text(text)
        return tmp_path / "spec.yaml"

    return write


@pytest.mark.parametrize(
    ("name", "written", "says"),
    [
        ("acceptance", ["acceptance.html", "acceptance.xml"], "Accepted by"),
        ("worklist", ["worklist.csv", "worklist.md"], SLOW),
        ("vendor", ["vendor.html", "vendor.json"], "host-0007/mlx5_1"),
    ],
)
def test_the_shipped_definitions_work_by_name(cli, folder, tmp_path, name, written, says):
    assert cli("report", folder, "--spec", name, "-o", tmp_path / "out")[0] == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == written
    assert says in (tmp_path / "out" / written[0]).read_text()


def test_a_definition_sets_the_title_the_sections_and_the_grouping(cli, folder, define):
    spec = define("title: Hall 2\nsections: [worklist, summary]\ngroup_by: rack\n")
    _, out, _ = cli("report", folder, "--spec", spec, "--format", "markdown")
    assert [line for line in out.splitlines() if line.startswith("#")] == [
        "# Hall 2: pod-a",
        "## Work list",
        "## By rack",
    ]
    assert "Rack: r2" in out


@pytest.mark.parametrize(
    ("wanted", "shown"),
    [
        ("{nodes: 'gpu[005-008]'}", 1),
        ("{nodes: gpu007.corp.example, severity: fail}", 1),
        ("{racks: r1}", 0),
        ("{racks: r2, rails: mlx5_0}", 0),
        ("{leaves: [leaf1], kinds: [endpoint]}", 1),
        ("{kinds: [node, switch]}", 0),
        ("{severity: warn}", 0),
    ],
)
def test_a_filter_narrows_the_list_and_never_the_verdict(cli, folder, define, wanted, shown):
    spec = define(f"filter: {wanted}")
    _, out, _ = cli("report", folder, "--spec", spec, "--format", "markdown")
    assert "**FAIL: 16 of 16" in out
    assert f"Filtered: showing {shown} of 1 finding" in out
    assert out.count("### FAIL") == shown
    assert len(json.loads(cli("report", folder, "--spec", spec, "--json")[1])["findings"]) == 1


def test_other_thresholds_analyze_the_run_again_and_say_so(cli, tmp_path, define):
    folder = save_run(run_of(pod(), {SLOW: 0.85}), tmp_path / "run").folder
    spec = define("marks: {peer_fail: 90%}")
    document = json.loads(cli("report", folder, "--spec", spec, "--json")[1])
    assert (document["verdict"], document["original"]["verdict"]) == ("fail", "pass")
    for format in "html", "markdown", "junit":
        assert "own verdict was PASS" in cli("report", folder, "--spec", spec, "--format", format)[1]
    assert "original" not in json.loads(
        cli("report", folder, "--spec", define("marks: {peer_fail: 80%}"), "--json")[1]
    )


@pytest.mark.parametrize(
    ("text", "line", "remedy"),
    [
        ("title: x\nsectons: [findings]", 2, "did you mean 'sections'"),
        ("sections:\n  - findings\n  - heat", 3, "'heatmap'"),
        ("sections:\n  - findings\n  - findings", 3, "keep one"),
        ("title: x\nversion: 2", 2, "1"),
        ("outputs:\n  - {format: pdf, file: a.pdf}", 2, "'html'"),
        ("outputs:\n  - {format: csv, file: a}\n  - {format: json, file: ./a}", 3, "keep one"),
        ("outputs:\n  - {format: csv}", 2, "add it"),
        ("marks:\n  peer_warn: 0.5\n  peer_fail: 0.9", 2, "lower peer_fail"),
        ("marks:\n  line_fail: lots", 2, "%"),
        ("filter:\n  nodes:\n    - gpu001\n    - gpu07", 4, "it has gpu[001-008]"),
        ("filter:\n  kinds: [endpoint, nic]", 2, "uplinks"),
        ("filter:\n  nodes: gpu[9-1]", 2, "lower number first"),
    ],
)
def test_a_mistake_gets_file_line_and_remedy_and_writes_nothing(cli, folder, define, text, line, remedy):
    spec, before = define(text), set(folder.iterdir())
    status, out, err = cli("report", folder, "--spec", spec)
    assert (status, out, set(folder.iterdir())) == (2, "", before)
    assert err.startswith(f"topodiag: error: {spec}:{line}: ")
    assert remedy in err


@pytest.mark.parametrize(("share", "status"), [(0.92, 3), (0.97, 0)])
def test_a_pair_under_a_stricter_threshold_that_was_never_retested_is_no_pass(
    cli, tmp_path, define, share, status
):
    folder = save_run(bisection_of(pod(), {SLOW: share}), tmp_path / "run").folder
    assert cli("report", folder, "--exit-status")[0] == 0
    assert cli("report", folder, "--exit-status", "--spec", define("marks: {peer_fail: 95%}"))[0] == status


def test_a_filter_can_be_checked_before_a_run(define):
    check_spec(load_spec(define("filter: {racks: r2}")), pod())
    with pytest.raises(InputError, match="no rack r3"):
        check_spec(load_spec(define("filter: {racks: r3}")), pod())


def test_an_unknown_definition_lists_the_shipped_ones(cli, folder):
    assert "acceptance, worklist, vendor" in cli("report", folder, "--spec", "acceptence")[2]
