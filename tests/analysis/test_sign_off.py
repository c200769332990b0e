"""Several runs as one verdict."""

from dataclasses import replace

import pytest

from tests.analysis.acceptance_runs import (
    POD,
    audited,
    burned_in,
    collective_run,
    diagnosis,
    in_order,
    run_of,
    sound_runs,
    with_topology,
)
from tests.analysis.runs import BAD, HALF, ids, one_step
from tests.report.examples import pod, result_of, swapped
from topodiag.analysis.analyze import analyze
from topodiag.analysis.result import LinkStatus, Waiver
from topodiag.analysis.sign_off import sign_off
from topodiag.errors import InputError
from topodiag.journal.records import Notice, Notices
from topodiag.topology.model import BusBandwidth, Contract

AROUND_THE_FAULT, ELSEWHERE = (1, 2, 3, 4), (5, 6, 7, 8)


def signed(*waivers, **changes):
    """Sign for the healthy runs, with others in their place or after them; None leaves one out."""
    runs = {name: result for name, result in (sound_runs() | changes).items() if result}
    return sign_off(in_order(**runs), waivers)


def state_of(signoff, stage):
    return next(each.state for each in signoff.stages if each.name == stage)


def test_four_passing_stages_pass():
    signoff = signed()
    assert (signoff.result.verdict, signoff.missing, signoff.result.findings) == ("pass", (), ())
    assert signoff.result.coverage.measured.all() and signoff.result.timeline and signoff.result.collectives


@pytest.mark.parametrize(
    "run, stage",
    [("audit", "audit"), ("diagnose", "diagnosis"), ("collectives", "collectives"), ("burn", "burn-in")],
)
def test_a_missing_stage_is_named_and_is_no_pass_unless_it_is_not_required(run, stage):
    signoff = signed(**{run: None})
    assert (signoff.result.verdict, signoff.missing) == ("incomplete", (stage,))
    assert state_of(signoff, stage) == "missing" and stage in signoff.result.incomplete[0]
    others = {name: result for name, result in sound_runs().items() if name != run}
    required = [each.name for each in signoff.stages if each.name != stage]
    assert sign_off(others, required=required).result.verdict == "pass"


def test_a_burn_in_counts_for_the_steps_of_its_suite():
    burn = burned_in()
    launch = replace(burn.launch, settings={"suite": {"steps": [{"command": "diagnose", "flags": {}}]}})
    burn = replace(burn, launch=launch, collectives=sound_runs()["collectives"].collectives)
    assert signed(diagnose=None, collectives=None, burn=burn).result.verdict == "pass"


def test_a_stage_counts_only_on_the_endpoints_that_it_covered_and_only_if_measured():
    partial = signed(diagnose=diagnosis(nodes=AROUND_THE_FAULT))
    (reason,) = partial.result.incomplete
    assert state_of(partial, "diagnosis") == "partial" and "gpu[005-016]" in reason
    inside_nodes = {f"node:{node.name}": ((2 * i, 2 * i + 1), 300.0) for i, node in enumerate(POD.nodes)}
    assert signed(collectives=analyze(collective_run(groups=inside_nodes))).result.verdict == "incomplete"
    modelled = replace(diagnosis(), launch=replace(diagnosis().launch, simulated=True))
    signoff = signed(diagnose=modelled)
    assert signoff.missing == ("diagnosis",) and state_of(signoff, "diagnosis") == "simulated"


def test_a_failure_is_cleared_only_by_a_later_run_that_could_have_seen_it():
    audit, _, collectives, burn = sound_runs().values()
    rest = {"audit": audit, "collectives": collectives, "burn": burn, "before": diagnosis(HALF)}
    signoff = sign_off(in_order(**rest, retest=diagnosis(nodes=AROUND_THE_FAULT)))
    assert signoff.result.verdict == "pass"
    assert [(c.finding.id, c.found_by, c.cleared_by) for c in signoff.cleared] == [
        (f"endpoint:{BAD}", "before", "retest")
    ]
    assert signoff.result.endpoints.status[POD.index[BAD]] == LinkStatus.OK
    assert not signoff.result.flows.weak.any()
    for later in {}, {"retest": diagnosis(nodes=ELSEWHERE)}, {"groups": collectives}:
        result = sign_off(in_order(**rest, **later)).result
        assert (result.verdict, ids(result)) == ("fail", [f"endpoint:{BAD}"])
        assert result.endpoints.status[POD.index[BAD]] == LinkStatus.WEAK and result.flows.weak.any()


def test_the_order_is_that_of_the_runs_own_dates():
    runs = in_order(healthy=diagnosis(), faulty=diagnosis(HALF))
    assert sign_off(dict(reversed(runs.items()))).result.verdict == "fail"


def test_a_fault_that_several_runs_saw_is_listed_once():
    assert ids(signed(diagnose=diagnosis(HALF), burn=burned_in(HALF)).result) == [f"endpoint:{BAD}"]


def test_a_part_that_failed_the_burn_in_needs_another_after_its_repair():
    retested = {"burn": burned_in(HALF), "retest": diagnosis()}
    signoff = signed(**retested)
    (reason,) = signoff.result.incomplete
    assert state_of(signoff, "burn-in") == "partial" and reason.startswith(BAD) and "repair" in reason
    assert signed(**retested, again=burned_in()).result.verdict == "pass"


def over_tcp(result):
    return replace(result, launch=replace(result.launch, transport="tcp"))


def test_a_burn_in_over_tcp_does_not_repeat_one_that_failed_over_nccl():
    signoff = signed(burn=burned_in(HALF), retest=diagnosis(), again=over_tcp(burned_in()))
    assert (signoff.result.verdict, state_of(signoff, "burn-in")) == ("incomplete", "partial")
    assert signed(burn=over_tcp(burned_in(HALF)), again=over_tcp(burned_in())).result.verdict == "pass"


def test_a_run_over_tcp_does_not_replace_one_that_was_cut_off_over_nccl():
    cut_off = analyze(run_of(one_step()[:-1]))
    signoff = signed(diagnose=cut_off, again=over_tcp(diagnosis()))
    assert signoff.result.verdict == "incomplete" and not any(run.replaced_by for run in signoff.runs)


def test_only_another_audit_clears_wrong_cabling():
    wrong = analyze(audited(swapped(POD, "gpu001/mlx5_0", "gpu001/mlx5_1"), POD))
    assert {finding.kind for finding in signed(audit=wrong).result.findings} == {"miswired"}
    assert signed(audit=wrong, again=analyze(audited())).result.verdict == "fail"  # it had no plan
    assert signed(audit=wrong, again=analyze(audited(POD, POD))).result.verdict == "pass"


def test_an_incomplete_run_holds_the_sign_off_until_it_is_done_again_and_no_waiver_helps():
    cut_off = analyze(run_of(one_step(HALF)[:-1]))
    runs = {"burn": burned_in(), "diagnose": None, "late": cut_off}
    result = signed(Waiver(f"endpoint:{BAD}", "RMA"), **runs).result
    assert result.verdict == "incomplete" and result.incomplete[0] == f"late: {cut_off.incomplete[0]}"
    assert signed(**runs, again=diagnosis()).result.verdict == "pass"


def test_a_waived_nic_that_is_down_needs_no_stage_but_one_left_out_for_another_reason_does():
    others = [i for i, label in enumerate(POD.labels) if label != BAD]
    launch, *rest = collective_run(endpoints=others).records()
    down = Notices(0.0, (Notice("fail", "missing", BAD, "its port is down"),))
    waiver = Waiver(f"missing:{BAD}", "RMA")
    runs = {"diagnose": None, "collectives": None, "early": diagnosis()}
    assert signed(waiver, **runs, last=analyze(run_of([launch, down, *rest]))).result.verdict == "pass"
    assert signed(waiver, **runs, last=analyze(run_of([launch, *rest]))).result.verdict == "incomplete"


def test_each_term_of_the_contract_needs_a_run_on_the_whole_cluster():
    def verdict(*terms):
        return signed(burn=with_topology(burned_in(), contract=Contract(min_busbw=terms))).result

    assert verdict(BusBandwidth("all_reduce", "world", 45.0)).verdict == "pass"
    assert ids(verdict(BusBandwidth("all_reduce", "world", 45.1))) == ["contract:all_reduce world"]
    assert (
        "contract's latency"
        in signed(burn=with_topology(burned_in(), contract=Contract(max_latency_us=5))).result.incomplete[0]
    )
    assert "contract's all_gather world" in verdict(BusBandwidth("all_gather", "world", 1.0)).incomplete[0]


def with_guids(result, first):
    switches = (replace(switch, guid=f"0x{first + i:x}") for i, switch in enumerate(POD.switches))
    return with_topology(result, switches=tuple(switches))


@pytest.mark.parametrize(
    "other, words",
    [
        (lambda: result_of(pod(("a1", "a2", "a3", "gpu001"))), "one has the nodes"),
        (lambda: with_topology(diagnosis(), name="hall-2"), "named"),
        (lambda: with_guids(diagnosis(), 200), "other GUIDs"),
    ],
)
def test_runs_of_different_clusters_are_refused(other, words):
    with pytest.raises(InputError, match=f"different clusters.*{words}"):
        sign_off({"one": with_guids(diagnosis(), 100), "other": other()})
