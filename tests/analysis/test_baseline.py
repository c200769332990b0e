"""--baseline: a node, a pair or a cluster held to an accepted run."""

import json
import shlex
import shutil
from dataclasses import replace

import pytest

from tests.analysis.acceptance_runs import POD, audited, collective_run, run_of
from tests.analysis.analyzers.test_latency import analyzed as latency_result
from tests.analysis.runs import BAD, HALF, endpoints_of, ids, one_step
from topodiag.analysis.analyze import analyze
from topodiag.analysis.baseline import hold_to_baseline
from topodiag.analysis.compare import compare
from topodiag.analysis.figures import HeldRun, figures_of
from topodiag.analysis.verified import good_nodes
from topodiag.journal.writer import save_run
from topodiag.topology.fabric import Fabric

SLOWER = "cluster=82%"
"""It passes by itself: all peers are alike, and near enough to the line rate."""


def run(*faults, nodes=None, **launch):
    return run_of(one_step(*faults, endpoints=nodes and endpoints_of(*nodes), **launch))


@pytest.fixture
def held(tmp_path):
    return lambda later, earlier: analyze(HeldRun.of(later, figures_of(analyze(earlier), tmp_path)))


@pytest.mark.parametrize("nodes", [None, (1, 2, 3, 4), (3, 4)])
@pytest.mark.parametrize("accepted", [None, (9, 10, 11, 12)])
def test_parts_are_held_to_their_own_figures_or_to_their_peers(held, nodes, accepted):
    baseline, slower = run(nodes=accepted), run(SLOWER, nodes=nodes)
    healthy = held(run(nodes=nodes), baseline)
    assert (healthy.verdict, len(good_nodes(healthy))) == ("pass", len(nodes or POD.nodes))
    result = held(slower, baseline)
    assert (analyze(slower).verdict, result.verdict, good_nodes(result)) == ("pass", "fail", [])


def test_of_two_nodes_neither_is_blamed_unless_their_other_nics_tell(held):
    assert ids(held(run(f"endpoint:{BAD}=83%", nodes=(3, 4)), run())) == [f"endpoint:{BAD}"]
    (finding,) = held(run("node:gpu003=83%", nodes=(3, 4)), run()).findings
    assert (finding.kind, finding.severity, finding.confirmed) == ("path", "fail", False)
    assert finding.candidates == ("gpu003", "gpu004")


def test_a_fault_that_the_run_finds_by_itself_is_listed_once(held):
    assert ids(held(run(HALF), run())) == [f"endpoint:{BAD}"]


def test_a_warning_becomes_a_failure_and_only_a_run_with_a_baseline_clears_it(held):
    slow = run(f"endpoint:{BAD}=85%")
    result = held(slow, run())
    assert (analyze(slow).verdict, result.verdict, ids(result)) == ("pass", "fail", [f"endpoint:{BAD}"])
    assert compare(result, held(run(), run())).verdict == "pass"
    assert compare(result, analyze(run())).verdict == "incomplete"


@pytest.mark.parametrize(
    "faults, launch, reason",
    [
        ((), {"transport": "tcp"}, "--transport"),
        ((), {"settings": {"size": 2**20}}, "--size"),
        ((), {"settings": {"nccl_env": "site"}}, "--nccl-env"),
        ((), {"simulated": True}, "simulation"),
        ((HALF,), {}, "verdict is fail"),
    ],
)
def test_a_baseline_that_cannot_be_compared_gives_no_pass_and_no_good_node(held, faults, launch, reason):
    result = held(run(), run(*faults, **launch))
    assert (result.verdict, good_nodes(result)) == ("incomplete", []) and reason in result.incomplete[0]


def test_a_baseline_that_measured_something_else_gives_no_pass(held):
    assert held(run(), collective_run()).verdict == "incomplete"
    assert held(collective_run(), run()).verdict == "incomplete"
    assert held(collective_run(size_bytes=2**27), collective_run()).verdict == "incomplete"


def test_a_bisection_under_a_one_way_baseline_is_no_proof(held):
    assert held(run(step="bisection"), run()).verdict == "pass"
    assert held(run(SLOWER, step="bisection"), run()).verdict == "incomplete"
    assert held(run(SLOWER, step="bisection"), run(step="bisection")).verdict == "fail"


@pytest.mark.parametrize("busbw, verdict", [(44.0, "pass"), (36.0, "fail")])
def test_collectives_are_held_to_their_bus_bandwidth(held, busbw, verdict):
    assert held(collective_run(busbw), collective_run(45.0)).verdict == verdict


@pytest.mark.parametrize("added_us, verdict", [(0.2, "pass"), (4.0, "fail")])
def test_a_latency_that_all_pairs_share_is_held_to_the_baselines(tmp_path, added_us, verdict):
    later = latency_result((lambda a, b: a >= 0, added_us))
    baseline = HeldRun.of(run(), figures_of(latency_result(), tmp_path))
    assert later.verdict == "pass"
    assert hold_to_baseline(later, Fabric(later.topology), baseline).verdict == verdict


def test_an_audit_is_held_to_the_line_rates(held):
    halved = replace(POD, cables=tuple(replace(c, gbytes_per_s=c.gbytes_per_s / 2) for c in POD.cables))
    assert [held(audited(each), run()).verdict for each in (POD, halved)] == ["pass", "fail"]


def test_a_run_keeps_its_baseline_for_its_reports_and_its_retest(cli, tmp_path):
    accepted, raw, kept = (tmp_path / name for name in ("accepted", "raw", "kept"))
    save_run(run(), accepted)
    save_run(run(SLOWER), raw)
    assert cli("report", raw, "--json", "--exit-status", "--baseline", accepted)[0] == 1
    assert cli("compare", raw, raw, "--baseline", accepted)[0] == 1
    assert cli("analyze", raw, "--baseline", accepted, "--out", kept)[0] == 1
    shutil.rmtree(accepted)
    status, out, _ = cli("report", kept, "--json", "--exit-status")
    assert status == 1 and cli("analyze", raw)[0] == 0
    words = shlex.split(json.loads(out)["repair"]["retest"])
    assert cli("analyze", raw, "--baseline", words[words.index("--baseline") + 1])[0] == 1
    assert str(tmp_path) not in cli("report", kept, "--json", "--redact")[1]
    (kept / "baseline.json").write_text("{")
    assert cli("analyze", kept)[0] == 3


def test_a_baseline_may_have_passed_under_a_waiver(cli, tmp_path):
    save_run(run(HALF), tmp_path / "run")
    waivers = tmp_path / "waivers.yaml"
    waivers.write_text(f"version: 1\nwaivers: [{{finding: 'endpoint:{BAD}', reason: RMA}}]\n")
    assert cli("analyze", tmp_path / "run", "--baseline", tmp_path / "run", "--waivers", waivers)[0] == 0
