"""Reading waivers, and what they do to a verdict."""

from dataclasses import replace
from datetime import date

import pytest

from tests.analysis.acceptance_runs import diagnosis
from tests.analysis.runs import BAD, HALF
from topodiag.analysis.compare import compare
from topodiag.analysis.result import Waiver
from topodiag.analysis.waivers import load_waivers, waive
from topodiag.core.findings import Finding
from topodiag.errors import InputError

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
