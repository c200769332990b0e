"""Which cause a loss of bandwidth takes from the hosts' reports and clues, and how its repair is cleared."""

from dataclasses import replace
from functools import cache

import pytest

from tests.analysis.acceptance_runs import in_order, run_of, sound_runs
from tests.analysis.runs import (
    BAD,
    FABRIC,
    HALF,
    LABELS,
    ONE_PAIRING,
    START,
    ids,
    launch_of,
    one_step,
    result_of,
    with_notices,
)
from topodiag.analysis.analyze import analyze
from topodiag.analysis.compare import compare
from topodiag.analysis.sign_off import sign_off
from topodiag.core.causes import CAUSES, CLUE
from topodiag.journal.records import End, Launch, Notice, Notices

NODE, DEAD = "gpu003", f"endpoint:{BAD}=0"
EVERYWHERE = "cluster=50%"
records_of = cache(one_step)


def clue(cause, target=BAD, proven=False, action="", kind=CLUE):
    return Notice("note", kind, target, f"Saw {cause} on {target}.", action, confirmed=proven, cause=cause)


def found(faults, *notices):
    return result_of(with_notices(records_of(*faults), *notices))


def causes(faults, *notices):
    return {finding.target: finding.cause for finding in found(faults, *notices).findings}


@pytest.mark.parametrize("fault", [HALF, DEAD, f"node:{NODE}=50%", EVERYWHERE])
def test_traffic_alone_gives_no_cause_and_has_nothing_replaced(fault):
    (finding,) = found([fault]).findings
    assert finding.cause is None and finding.action and "replace" not in finding.action.lower()


@pytest.mark.parametrize("cause", CAUSES)
def test_a_measured_clue_gives_its_cause_its_evidence_and_the_usual_fix(cause):
    (finding,) = found([HALF], clue(cause, proven=True)).findings
    assert (finding.cause, finding.action, finding.confirmed) == (cause, CAUSES[cause].fix, True)
    assert finding.evidence[0] == finding.cause_evidence == f"Saw {cause} on {BAD}."
    assert ("cable" in finding.action) == (cause == "cable")


def test_a_report_that_explains_slow_traffic_gives_it_its_cause():
    narrow = Notice("warn", "degraded", BAD, "PCIe runs at x8.", "Reseat the card.", cause="pcie")
    (finding,) = found([HALF], narrow, clue("cable", proven=True)).findings
    assert (finding.cause, finding.cause_evidence, finding.action) == ("pcie", narrow.message, narrow.action)
    assert sum(narrow.message in line for line in finding.evidence) == 1


def test_clues_on_healthy_parts_are_not_shown():
    result = found([], clue("iommu", ""), clue("nic", proven=True))
    assert (result.verdict, result.findings, result.notes) == ("pass", (), found([]).notes)


def test_a_note_with_a_cause_is_shown_once():
    note = clue("mtu", kind="mtu")
    assert any(note.message in line for line in found([], note).notes)
    assert not any(note.message in line for line in found([HALF], note).notes)


def test_a_setting_of_every_host_explains_a_slow_cluster_but_never_one_slow_nic():
    everywhere = [clue("iommu", label) for label in LABELS]
    assert causes([HALF], *everywhere) == {BAD: None}
    assert causes([EVERYWHERE, f"endpoint:{BAD}=20%"], *everywhere) == {
        FABRIC.topology.name: "iommu",
        BAD: None,
    }


def test_a_clue_on_one_nic_does_not_explain_a_slow_cluster():
    assert causes([EVERYWHERE], clue("pcie", proven=True)) == {FABRIC.topology.name: None}


def test_a_slow_node_is_not_put_down_to_all_its_cables():
    cables = [clue("cable", label, True) for label in LABELS if label.startswith(NODE)]
    assert causes([f"node:{NODE}=50%"], *cables) == {NODE: None}


def test_no_fault_of_the_hosts_explains_slow_uplinks():
    (uplinks,) = found(["uplinks:leaf0=30%"]).findings
    under_it = [clue("pcie", LABELS[end], True) for end in uplinks.endpoints]
    assert causes(["uplinks:leaf0=30%"], *under_it) == {"leaf0": None}


@pytest.mark.parametrize(
    ("clues", "cause"),
    [
        ([clue("iommu"), clue("pcie", proven=True)], "pcie"),
        ([clue("cable", proven=True), clue("mtu")], "mtu"),
        ([clue(None, proven=True), clue("iommu")], "iommu"),
        ([clue("congestion"), clue("cable", proven=True)], "cable"),
    ],
)
def test_one_cause_takes_precedence_and_the_other_stays_as_evidence(clues, cause):
    (finding,) = found([HALF], *clues).findings
    assert finding.cause == cause and {each.message for each in clues} == set(finding.evidence[:2])


def test_a_clue_with_no_cause_gives_the_next_test():
    (finding,) = found([HALF], clue(None, proven=True, action="Read the switch's port.")).findings
    assert (finding.cause, finding.action) == (None, "Read the switch's port.")


@pytest.mark.parametrize(("cause", "taken"), [("gid", "gid"), ("pcie", None)])
def test_a_warning_explains_a_dead_nic_only_if_it_can_stop_a_transfer(cause, taken):
    result = found([DEAD], Notice("warn", "setting", BAD, "It is set wrongly.", cause=cause))
    assert (ids(result)[0], result.findings[0].cause) == (f"endpoint:{BAD}", taken)


@pytest.mark.parametrize(("way", "cause"), [("", "mtu"), (",tx", None), (",rx", None)])
def test_an_mtu_does_not_slow_one_direction_alone(way, cause):
    small = Notice("warn", "setting", BAD, "Its MTU is 1500.", ratio=0.4, cause="mtu")
    slow = found([HALF + way], small).findings[0]
    assert (slow.id, slow.cause) == (f"endpoint:{BAD}", cause) and small.message in slow.evidence


def test_an_mtu_that_costs_too_little_does_not_say_which_end_of_a_path_is_slow():
    small = Notice("warn", "setting", BAD, "Its MTU is 1500.", ratio=0.75, cause="mtu")
    findings = result_of(with_notices(one_step(HALF, step=ONE_PAIRING), small)).findings
    assert [(f.kind, f.severity, f.cause) for f in findings] == [
        ("path", "fail", None),
        ("setting", "warn", "mtu"),
    ]
    assert findings[1].ratio is None


# The repair of a setting


WRONG_MTU = Notice("fail", "setting", BAD, "Its MTU is 1500.", cause="mtu")


def node_check(*notices, **settings):
    ends = tuple(end for end, label in enumerate(LABELS) if label.startswith(NODE))
    launch = Launch(START, "preflight", "none", ends, settings={"node": True, **settings})
    return analyze(run_of([launch, Notices(START, notices), End(START)]))


def outcome(before, after):
    return [change.outcome for change in compare(*in_order(before=before, after=after).values()).changes]


@pytest.mark.parametrize(
    "failed",
    [
        lambda: found([], WRONG_MTU),
        lambda: found([HALF], WRONG_MTU),
        lambda: found([DEAD], clue("gid")),
        lambda: found([EVERYWHERE], clue("iommu", "")),
        lambda: found([], *(replace(WRONG_MTU, target=label) for label in LABELS)),
        lambda: node_check(WRONG_MTU),
    ],
)
def test_a_sign_off_fails_until_a_run_follows_the_repair(failed):
    healthy = sound_runs()
    assert sign_off(in_order(**healthy, wrong=failed())).result.verdict == "fail"
    signed = sign_off(in_order(wrong=failed(), **healthy))
    assert (signed.result.verdict, len(signed.cleared)) == ("pass", 1)


def test_the_check_of_one_node_clears_what_it_found_if_it_does_as_much():
    assert outcome(node_check(WRONG_MTU), node_check()) == ["fixed"]
    assert outcome(node_check(WRONG_MTU, load=True), node_check(load=True)) == ["fixed"]
    assert outcome(node_check(WRONG_MTU, load=True), node_check()) == ["not retested"]
    assert outcome(found([], WRONG_MTU), node_check()) == ["not retested"]


def test_a_setting_that_slowed_traffic_is_cleared_only_by_traffic():
    inspected = result_of([launch_of(command="preflight"), End(START)])
    slowed = result_of(with_notices(one_step(HALF, step=ONE_PAIRING), WRONG_MTU))
    assert ids(slowed) == [f"setting:{BAD}"]
    assert outcome(found([], WRONG_MTU), inspected) == ["fixed"]
    assert (outcome(slowed, inspected), outcome(slowed, found([]))) == (["not retested"], ["fixed"])
