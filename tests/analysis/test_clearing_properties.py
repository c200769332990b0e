"""Whatever the fault, only a later, measured run of the same cluster, as long and as strict, clears it."""

from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.analysis.acceptance_runs import POD, dated, diagnosis, run_of, sound_runs
from tests.analysis.runs import BAD, START, burn_in, one_step
from topodiag.analysis.analyze import analyze
from topodiag.analysis.compare import compare, follow_up
from topodiag.analysis.sign_off import sign_off
from topodiag.errors import InputError
from topodiag.topology.model import Marks

DAY_S = 86_400.0
PARTS = (f"endpoint:{BAD}", "node:gpu012", "switch:leaf1", "uplinks:leaf1", "rail:mlx5_0")
faults = st.builds("{}={}%".format, st.sampled_from(PARTS), st.sampled_from((30, 50)))
ages = st.floats(1, 400 * DAY_S)
seeded = settings(derandomize=True, deadline=None, max_examples=20, database=None)


def is_open(failed, later):
    """Tell whether the failure stands. The rule, `compare` and the sign-off must agree."""
    stands = any(change.outcome != "fixed" for change in follow_up(failed, later))
    assert (compare(failed, later).verdict != "pass") == stands
    assert (sign_off({"failed": failed, "later": later}).result.verdict == "fail") == stands
    return stands


@cache
def soak(cycles, fault=None, onset=0):
    return analyze(run_of(burn_in(lambda cycle: [fault] if fault and cycle >= onset else [], cycles)))


@cache
def under(marks, *faults):
    return analyze(run_of(one_step(*faults), replace(POD, marks=marks)))


@seeded
@given(faults, ages)
def test_a_failure_opens_again_when_its_retest_is_made_older(fault, age):
    assert not is_open(diagnosis(fault), dated(diagnosis(), START + age))
    assert is_open(diagnosis(fault), dated(diagnosis(), START - age))


@seeded
@given(faults)
def test_a_failure_opens_again_when_its_retest_is_simulated_or_undated(fault):
    later = dated(diagnosis(), START + DAY_S)
    assert is_open(diagnosis(fault), replace(later, launch=replace(later.launch, simulated=True)))
    assert is_open(diagnosis(fault), replace(later, launch=replace(later.launch, time=0.0)))


def with_guids(result, prefix):
    endpoints = tuple(replace(end, guid=f"0x{prefix}{i}") for i, end in enumerate(POD.endpoints))
    return replace(result, topology=replace(POD, endpoints=endpoints))


@seeded
@given(faults, st.booleans())
def test_a_failure_opens_again_when_its_retest_is_another_clusters(fault, by_guids):
    failed, later = diagnosis(fault), dated(diagnosis(), START + DAY_S)
    other = replace(later, topology=replace(POD, name="other-hall"))
    if by_guids:
        failed, later, other = with_guids(failed, "a"), with_guids(later, "a"), with_guids(later, "b")
    assert not is_open(failed, later)
    assert {change.outcome for change in follow_up(failed, other)} == {"not retested"}
    with pytest.raises(InputError, match="different clusters"):
        compare(failed, other)
    with pytest.raises(InputError, match="different clusters"):
        sign_off({"failed": failed, "later": other})


@seeded
@given(st.sampled_from(PARTS[:2]), st.sampled_from((3, 5)), st.integers(1, 6))
def test_a_failure_opens_again_when_its_retest_is_shorter_than_it_took_to_appear(part, onset, cycles):
    failed = soak(onset + 2, f"{part}=50%", onset)
    assert is_open(failed, dated(soak(cycles), START + DAY_S)) == (cycles <= onset)


@seeded
@given(faults, st.sampled_from((Marks(0.9, 0.2, 0.75, 0.2), Marks(0.2, 0.1, 0.2, 0.1))), st.booleans())
def test_looser_thresholds_clear_nothing(fault, marks, repaired):
    assert is_open(diagnosis(fault), dated(under(marks, *([] if repaired else [fault])), START + DAY_S))


@seeded
@given(faults, st.permutations(range(5)), st.permutations(range(5)))
def test_the_order_of_the_arguments_changes_no_sign_off(fault, hours, order):
    results = {"failed": diagnosis(fault), **sound_runs()}
    runs = [
        (name, dated(results[name], START + 3600 * hour)) for name, hour in zip(results, hours, strict=True)
    ]

    def summary(signed):
        result = signed.result
        return result.verdict, result.findings, result.incomplete, signed.stages, signed.cleared

    assert summary(sign_off(dict(runs[i] for i in order))) == summary(sign_off(dict(runs)))
