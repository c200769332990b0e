"""Reading waivers, and what they do to a verdict."""

from dataclasses import replace
from datetime import date

import pytest

from tests.analysis.acceptance_runs import diagnosis, in_order
from tests.analysis.runs import BAD, HALF
from topodiag.analysis.compare import compare
from topodiag.analysis.result import Waiver
from topodiag.analysis.sign_off import sign_off
from topodiag.analysis.waivers import load_waivers, waive
from topodiag.core.findings import Finding
from topodiag.errors import InputError
from topodiag.report.sections import repair_section
from topodiag.report.view import View

ID, LAST_DAY = f"endpoint:{BAD}", date(2027, 2, 1)
FILE = f'version: 1\nwaivers:\n  - {{finding: "{ID}", reason: "RMA 4711", until: 2027-02-01}}\n'
RMA = Waiver(ID, "RMA 4711", LAST_DAY)


@pytest.mark.parametrize(
    "text",
    [
        FILE,
        FILE.replace("\n", "\r\n").encode("utf-16"),
        FILE.replace("2027-02-01", "2027/2/1").replace("endpoint:", "Endpoint: "),
        f"Waivers:\n  Finding: {ID}\n  Reason: RMA 4711\n  Until: '2027-02-01'\n",
    ],
)
def test_a_file_reads_the_same_however_it_was_typed(saved, text):
    assert load_waivers(saved(text)) == (RMA,)


@pytest.mark.parametrize(
    "old, new, line, words",
    [
        ("2027-02-01", "01/02/2027", 3, "year-month-day"),
        ("2027-02-01", "2027-02-30", 3, "not a date"),
        ('"RMA 4711"', '" "', 3, "say why"),
        (' reason: "RMA 4711",', "", 3, "'reason' is missing"),
        ("endpoint:", "", 3, "kind and its target"),
        ("until", "untill", 3, "did you mean 'until'"),
        ("version: 1", "version: 2", 1, "version 1"),
    ],
)
def test_a_mistake_is_named_with_its_line(saved, old, new, line, words):
    with pytest.raises(InputError, match=words) as caught:
        load_waivers(saved(FILE.replace(old, new)))
    assert caught.value.line == line


def test_a_waiver_holds_through_its_last_day():
    last, next_day = (waive(diagnosis(HALF), [RMA], date(2027, 2, day)) for day in (1, 2))
    assert (last.verdict, last.findings[0].waived, last.findings[0].severity) == ("pass", True, "fail")
    assert (next_day.verdict, next_day.findings[0].waived, next_day.waivers[0].expired) == (
        "fail",
        False,
        True,
    )


def test_a_waiver_accepts_its_own_finding_and_nothing_else():
    waiver = replace(RMA, until=None)
    assert waive(diagnosis(HALF, "node:gpu009=50%"), [waiver]).verdict == "fail"
    assert waive(replace(diagnosis(HALF), incomplete=("cut off",)), [waiver]).verdict == "incomplete"
    other = waive(diagnosis(HALF), [Waiver("node:gpu003", "wider")])
    assert (other.verdict, other.waivers[0].matched) == ("fail", False)


def test_a_cable_is_named_from_either_end():
    result = replace(diagnosis(), findings=(Finding("cable", "leaf3:17 spine1:4", "fail", "slow"),))
    assert waive(result, [Waiver("cable:spine1:4 leaf3:17", "ordered")]).verdict == "pass"


def test_compare_passes_over_what_is_waived_and_still_lists_it():
    comparison = compare(diagnosis(HALF), diagnosis(HALF), [replace(RMA, until=None)])
    assert (comparison.verdict, comparison.changes[0].outcome) == ("pass", "still bad")


def nic_at(share):
    return diagnosis(f"endpoint:{BAD}={share}")


def test_under_its_floor_a_finding_counts_again(saved):
    waivers = load_waivers(saved(f'waivers: [{{finding: "{ID}", reason: RMA, min_ratio: 65%}}]'))
    states = [(r.verdict, r.waivers[0].outgrown) for r in (waive(nic_at(s), waivers) for s in ("70%", "60%"))]
    assert states == [("pass", False), ("fail", True)]


def test_the_printed_waiver_accepts_the_fault_as_it_is_and_no_worse(saved):
    printed = dict(repair_section(View(nic_at("70%"))).commands)
    waivers = load_waivers(saved(next(text for text in printed.values() if text.startswith("waivers:"))))
    assert [waive(nic_at(share), waivers).verdict for share in ("70%", "50%", "0")] == [
        "pass",
        "fail",
        "fail",
    ]


@pytest.mark.parametrize(
    "later, floor, fails", [("68%", None, False), ("50%", None, True), ("0", None, True), ("50%", 0.4, False)]
)
def test_across_runs_a_waiver_covers_the_fault_as_it_was(later, floor, fails):
    runs, waivers = in_order(was=nic_at("70%"), now=nic_at(later)), [Waiver(ID, "RMA", min_ratio=floor)]
    assert (compare(*runs.values(), waivers).verdict == "fail") == fails
    assert (sign_off(runs, waivers).result.verdict == "fail") == fails


def test_a_waived_nic_does_not_hide_its_neighbour_when_a_node_turns_out_to_be_two_faults():
    after = diagnosis(HALF)
    (nic,) = after.findings
    other = replace(nic, target="gpu003/mlx5_0", endpoints=(nic.endpoints[0] - 1,))
    after = replace(after, findings=(nic, other))
    assert compare(diagnosis("node:gpu003=50%"), after, [Waiver(ID, "RMA")]).verdict == "fail"
