"""Evidence that is too weak for a sign-off."""

import json
from dataclasses import replace

import pytest

from tests.analysis.acceptance_runs import (
    POD,
    audited,
    burned_in,
    collective_run,
    dated,
    diagnosis,
    in_order,
    run_of,
    sound_runs,
    with_topology,
)
from tests.analysis.runs import BAD, CYCLE_S, HALF, START, burn_in, ids, one_step, with_notices
from tests.importers.wiring import exports
from topodiag.analysis.analyze import analyze
from topodiag.analysis.compare import compare
from topodiag.analysis.sign_off import sign_off
from topodiag.journal.records import LatencyColumns, Notice, PairRound
from topodiag.journal.writer import save_run
from topodiag.topology.model import BusBandwidth, Contract
from topodiag.topology.write import dump_topology

DAY_S = 86400
BRIEF = replace(POD, contract=Contract(min_burn_in_s=1))


def signed(required=("audit", "diagnosis", "collectives", "burn-in"), **changes):
    runs = {name: result for name, result in (sound_runs() | changes).items() if result}
    return sign_off(in_order(**runs), required=required)


def only_reason(signoff):
    (reason,) = signoff.result.incomplete
    return reason


def test_a_burn_in_needs_an_hour_under_load_unless_the_contract_says_otherwise():
    records = burn_in(cycles=2)
    assert "only 1m under load" in only_reason(signed(burn=analyze(run_of(records))))
    for least_s, verdict in (CYCLE_S, "pass"), (CYCLE_S + 1, "incomplete"):
        topology = replace(POD, contract=Contract(min_burn_in_s=least_s))
        assert signed(burn=analyze(run_of(records, topology))).result.verdict == verdict


def test_two_short_burn_ins_do_not_add_up_and_every_endpoint_needs_the_whole_time():
    half = replace(burned_in(), load_seconds=burned_in().load_seconds / 2)
    assert signed(burn=half, copy=half).result.verdict == "incomplete"
    joined_late = burned_in().load_seconds.copy()
    joined_late[POD.index[BAD]] = 60
    assert f"did not cover {BAD}" in only_reason(signed(burn=replace(burned_in(), load_seconds=joined_late)))


@pytest.mark.parametrize("kind", ["latency", "small messages"])
def test_a_burn_in_without_load_does_not_count_however_long(kind):
    def idle(round_):
        ones = round_.gbytes_per_s * 0 + 1
        latency = LatencyColumns(ones, ones, 0 * ones) if kind == "latency" else None
        return replace(round_, latency=latency, saturating=kind == "latency")

    records = [idle(r) if isinstance(r, PairRound) else r for r in burn_in(cycles=2)]
    assert "no link under load" in signed(burn=analyze(run_of(records, BRIEF))).result.incomplete[0]


def test_a_short_burn_in_does_not_make_up_for_a_long_one_that_failed():
    failed = burned_in(HALF)
    failed = replace(failed, timeline=tuple(replace(point, seconds=36_000) for point in failed.timeline))
    short = with_topology(burned_in(), contract=BRIEF.contract)
    assert "lasts 1h" in only_reason(signed(burn=with_topology(failed, contract=BRIEF.contract), again=short))


@pytest.mark.parametrize("name", ["audit", "diagnose", "collectives", "burn"])
def test_an_old_run_counts_for_no_stage(name):
    runs = in_order(**sound_runs())
    assert sign_off(runs | {name: dated(runs[name], START - 29 * DAY_S)}).result.verdict == "pass"
    reason = only_reason(sign_off(runs | {name: dated(runs[name], START - 31 * DAY_S)}))
    assert reason.startswith(f"{name} does not count") and "30 days before the latest run" in reason


def test_runs_that_are_all_old_are_no_pass_and_an_old_failure_stays_open(monkeypatch):
    runs = in_order(**sound_runs())
    failing = {"audit": runs["audit"], "old": dated(diagnosis(HALF), START - 700 * DAY_S)}
    assert sign_off(failing).result.verdict == "fail"
    monkeypatch.setattr("topodiag.analysis.stages.today", lambda: START + 365 * DAY_S)
    assert len(sign_off(runs).missing) == 4


def test_a_run_dated_in_the_future_counts_for_no_stage_and_ages_no_other(set_clock):
    set_clock(START + DAY_S)
    runs = in_order(**sound_runs())
    ahead = dated(runs["burn"], START + 365 * DAY_S)
    assert "in the future" in only_reason(sign_off(runs | {"burn": ahead}))
    signoff = sign_off(runs | {"ahead": ahead})
    assert signoff.result.verdict == "pass" and signoff.result.launch.time < START + DAY_S


def test_a_run_dated_in_the_future_clears_nothing_and_its_failures_stay_open(set_clock):
    set_clock(START + DAY_S)
    runs, ahead = in_order(**sound_runs(), bad=diagnosis(HALF)), dated(diagnosis(), START + 2 * DAY_S)
    assert sign_off(runs | {"ahead": ahead}).result.verdict == "fail"
    (change,) = compare(runs["bad"], ahead).changes
    assert change.outcome == "not retested" and "in the future" in change.reason
    assert sign_off(runs | {"bad": dated(runs["bad"], START + 2 * DAY_S)}).result.verdict == "fail"
    set_clock(START + 3 * DAY_S)
    assert sign_off(runs | {"ahead": ahead}).result.verdict == "pass"


def test_nothing_has_drifted_in_a_run_that_is_not_known_to_be_later(set_clock):
    set_clock(START + DAY_S)
    runs = in_order(**sound_runs()) | {"ahead": dated(diagnosis("cluster=86%"), START + 2 * DAY_S)}
    assert sign_off(runs).result.verdict == "pass"
    set_clock(START + 3 * DAY_S)
    assert sign_off(runs).result.verdict == "fail"


def test_a_simulation_beside_measured_runs_is_left_out():
    modelled = replace(diagnosis(HALF), launch=replace(diagnosis().launch, simulated=True))
    signoff = signed(model=modelled)
    assert (signoff.result.verdict, signoff.result.launch.simulated) == ("pass", False)
    assert signoff.left_out == ("model does not count: it is simulated",)
    assert signoff.result.bisection == signed().result.bisection


def test_an_undated_run_disturbs_no_order_and_neither_clears_nor_is_cleared():
    runs = in_order(first=diagnosis(), again=diagnosis(HALF)) | {"other": dated(diagnosis(), 0)}
    for names in sorted(runs), sorted(runs, reverse=True):
        assert ids(sign_off({name: runs[name] for name in names}).result) == [f"endpoint:{BAD}"]
    assert sign_off(in_order(**sound_runs()) | {"a": dated(diagnosis(HALF), 0)}).result.verdict == "fail"


def test_a_fall_between_two_runs_fails_until_the_bandwidth_is_back():
    records = one_step()
    slower = [
        replace(r, gbytes_per_s=0.8 * r.gbytes_per_s) if isinstance(r, PairRound) else r for r in records
    ]
    fallen = analyze(run_of(slower))
    assert fallen.verdict == "pass"
    assert ids(signed(later=fallen).result) == [f"cluster:{POD.name}"]
    assert signed(later=fallen, again=fallen).result.verdict == "fail"
    assert signed(later=fallen, again=diagnosis()).result.verdict == "pass"


def test_every_term_of_every_runs_contract_holds_at_its_strictest():
    def asking(result, *terms, **others):
        return with_topology(result, contract=Contract(min_busbw=terms, **others))

    first = asking(diagnosis(), BusBandwidth("all_gather", "world", 1.0))
    assert "all_gather" in only_reason(signed(diagnose=first, burn=asking(burned_in(), min_burn_in_s=1)))
    high, low = (BusBandwidth("all_reduce", "world", busbw) for busbw in (46.0, 44.0))
    assert signed(diagnose=asking(diagnosis(), high), burn=asking(burned_in(), low)).result.verdict == "fail"


@pytest.mark.parametrize(
    "named, used, verdict",
    [("nccl", "tcp", "incomplete"), ("nccl", "csv", "incomplete"), ("tcp", "nccl", "pass")],
)
def test_a_stage_counts_only_over_the_contracts_transport(named, used, verdict):
    run = replace(diagnosis(), launch=replace(diagnosis().launch, transport=used))
    assert signed(diagnose=with_topology(run, contract=Contract(transport=named))).result.verdict == verdict


def test_collectives_over_the_line_rate_or_of_a_few_bytes_are_no_stage_and_meet_no_contract():
    topology = replace(POD, contract=Contract(min_busbw=(BusBandwidth("all_reduce", "world", 100.0),)))
    assert (
        analyze(collective_run(190.0, topology=topology)).verdict == "pass"
    )  # as switches that reduce allow
    too_fast = analyze(collective_run(1300.0, topology=topology))
    assert "did not cross the rails" in too_fast.incomplete[0]
    signoff = signed(collectives=too_fast)
    assert (signoff.missing, signoff.contract[0].met) == (("collectives",), None)
    assert signed(collectives=analyze(collective_run(size_bytes=8))).missing == ("collectives",)


def test_a_run_that_was_to_read_the_switches_and_could_not_is_incomplete():
    failed = Notice("note", "collect", "", "the switches' counters were not collected: it needs root")
    run = analyze(run_of(with_notices(one_step(), failed)))
    assert "--collect did not read" in only_reason(signed(diagnose=run))


def hosts(topology, keep):
    endpoints = tuple(endpoint for endpoint in topology.endpoints if keep(endpoint))
    gone, names = set(topology.labels) - {e.label for e in endpoints}, {e.node for e in endpoints}
    nodes = tuple(node for node in topology.nodes if node.name in names)
    cables = tuple(cable for cable in topology.cables if gone.isdisjoint((cable.a, cable.b)))
    return replace(topology, nodes=nodes, endpoints=endpoints, cables=cables)


@pytest.mark.parametrize("dropped", ["gpu016", BAD])
def test_a_topology_that_leaves_out_what_the_audit_found_is_no_pass(dropped):
    cut = hosts(POD, lambda endpoint: dropped not in (endpoint.node, endpoint.label))
    runs = in_order(
        audit=analyze(audited()), collectives=analyze(collective_run(endpoints=range(30), topology=cut))
    )
    assert any(
        f"does not cover {dropped}" in why for why in sign_off(runs, required=["audit"]).result.incomplete
    )


def test_a_topology_that_leaves_out_a_whole_rail_is_no_pass():
    cut = hosts(POD, lambda endpoint: endpoint.rail != "mlx5_1")
    runs = in_order(
        audit=analyze(audited()), collectives=analyze(collective_run(endpoints=range(16), topology=cut))
    )
    reasons = sign_off(runs, required=["audit"]).result.incomplete
    assert any("does not cover" in why and "mlx5_1" in why for why in reasons)


def test_the_hosts_nics_for_storage_are_only_noted():
    cables = [(cable.a, cable.b) for cable in POD.cables]
    storage = [(f"{name}/mlx5_9", "storage-leaf") for name in ("store1", *(node.name for node in POD.nodes))]
    built = exports.wired([*cables, *storage, ("storage-leaf", "spine0")])
    result = signed(audit=analyze(audited(built, POD))).result
    assert result.verdict == "pass" and "gpu[001-016]/mlx5_9" in result.notes[0]


def test_an_audit_with_no_plan_and_no_two_like_cables_has_checked_nothing():
    one, two = ([(f"gpu{n}/mlx5_0", "leaf0") for n in range(count)] for count in (1, 2))
    assert [analyze(audited(exports.wired(each))).verdict for each in (one, two)] == ["incomplete", "pass"]


def test_a_storage_host_in_the_audit_is_only_noted():
    cables = [(cable.a, cable.b) for cable in POD.cables]
    result = signed(audit=analyze(audited(exports.wired([*cables, ("store1/mlx5_0", "leaf0")])))).result
    assert result.verdict == "pass" and "does not cover store1" in result.notes[0]


@pytest.mark.parametrize(
    "fabric, plan, counts",
    [
        ("design.yaml", None, False),
        ("design.yaml", "design.yaml", False),
        ("copy.yaml", "design.yaml", False),
        ("plan.dot", None, False),
        ("sheet.csv", "sheet.csv", False),
        ("sheet.csv", "design.yaml", True),
        ("dump.txt", None, True),
    ],
)
def test_an_audit_of_the_design_is_no_audit(cli, saved, monkeypatch, tmp_path, fabric, plan, counts):
    monkeypatch.chdir(tmp_path)
    built = exports.with_ports(POD)
    saved(dump_topology(POD), "design.yaml"), saved(dump_topology(replace(POD, name="copy")), "copy.yaml")
    saved(exports.dot(built), "plan.dot"), saved(exports.cut_sheet(built), "sheet.csv")
    saved(exports.ibnetdiscover(built), "dump.txt"), saved("requires: audit", "spec.yaml")
    cli("topology", "audit", fabric, *(("--against", plan) if plan else ()), "--out", "audit")
    status, _, err = cli("report", "audit", "--spec", "spec.yaml", "--exit-status")
    assert (status, "it read the design" in err) == ((0, False) if counts else (3, True))


def test_one_folder_is_judged_as_several_are(cli, tmp_path):
    save_run(run_of(one_step()), tmp_path / "run")
    status, out, _ = cli("report", tmp_path / "run", "--spec", "acceptance", "--exit-status", "--json")
    assert (status, json.loads(out)["signoff"]["missing"]) == (3, ["audit", "collectives", "burn-in"])


def test_each_weak_stage_gives_its_own_reason():
    runs = in_order(**sound_runs()) | {
        "audit": analyze(audited(replace(POD, is_design=True))),
        "collectives": analyze(collective_run(1300.0)),
        "burn": dated(analyze(run_of(burn_in())), START - 700 * DAY_S),
    }
    reasons = " ".join(sign_off(runs).result.incomplete)
    assert all(words in reasons for words in ("the design", "the rails", "30 days", "no link under load"))
