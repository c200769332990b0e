"""The rule that clears a finding."""

from dataclasses import replace

import pytest

from tests.analysis.burnin.runs import HALF
from tests.analysis.signoff.runs import diagnosis
from topodiag.analysis.compare import compare


def over(transport, result):
    return replace(result, launch=replace(result.launch, transport=transport))


def outcomes(before, after):
    return [change.outcome for change in compare(before, after).changes if change.before]


@pytest.mark.parametrize(
    "found_with, retested_with, outcome",
    [
        ("nccl", "nccl", "fixed"),
        ("tcp", "nccl", "fixed"),
        ("ucx", "ucx", "fixed"),
        ("nccl", "ucx", "not retested"),
        ("ucx", "tcp", "not retested"),
        ("ucx", "nccl", "not retested"),
        ("nccl", "perftest", "not retested"),
        ("csv", "tcp", "not retested"),
    ],
)
def test_only_a_transport_that_is_known_to_show_as_much_clears_a_fault(found_with, retested_with, outcome):
    assert outcomes(over(found_with, diagnosis(HALF)), over(retested_with, diagnosis())) == [outcome]


def test_nothing_clears_a_finding_of_an_unknown_kind():
    before = diagnosis(HALF)
    before = replace(before, findings=(replace(before.findings[0], kind="firmware"),))
    assert outcomes(before, diagnosis()) == ["not retested"]
