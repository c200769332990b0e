"""The check of a collective's result, against operations carried out here on whole arrays."""

import numpy as np
import pytest

from topodiag.schedule.collectives import COLLECTIVE, DTYPES, OPS, REDOPS, Case, all_cases
from topodiag.transport.host import HostBuffer
from topodiag.transport.operands import Operands, Values, _format_element, encode
from topodiag.transport.protocol import Member, Work

STAGING = np.empty(40_000, np.uint8)
"""Small, so that results are read in several pieces."""


class Rank:
    def __init__(self, work, position, n):
        self.dtype = work.case.dtype
        self.operands = Operands(Member(COLLECTIVE, range(n), position, "site", 1), work, 2**20)
        self.target = HostBuffer()
        self.source = self.target if work.case.in_place else HostBuffer()
        self.operands.fill(self.source, self.target)

    def input(self, slot):
        at = self.operands.offsets[slot][0]
        return self.source.bytes[at : at + self.operands.input_bytes].view(self.dtype).copy()

    def output(self, slot):
        at = self.operands.offsets[slot][1]
        return self.target.bytes[at : at + self.operands.output_bytes].view(self.dtype)

    def check(self):
        return self.operands.check(self.target, STAGING)


def operate(case, inputs, position):
    n = len(inputs)
    if case.redop:
        whole = getattr(np, case.redop)(inputs, axis=0)
        return whole if case.op == "all_reduce" else np.split(whole, n)[position]
    if case.op == "all_to_all":
        return np.concatenate([np.split(each, n)[position] for each in inputs])
    return inputs[case.root] if case.op == "broadcast" else np.concatenate(inputs)


def run(case, n=3, size_bytes=150_000, **options):
    work = Work(case, size_bytes, agg_iters=2, check=True, **options)
    members = [Rank(work, position, n) for position in range(n)]
    for slot in range(2):
        inputs = [member.input(slot) for member in members]
        for position, member in enumerate(members):
            member.output(slot)[:] = operate(case, inputs, position)
    return members


@pytest.mark.parametrize("op", OPS)
def test_a_right_result_passes_in_every_case(op):
    for case in all_cases([op], DTYPES[:4], REDOPS, [False, True], 2):
        for size_bytes in (1, 150_000):
            assert [member.check() for member in run(case, 3, size_bytes)] == [(0, "")] * 3, case


def test_a_wrong_element_is_given_with_its_index_and_both_values():
    member = run(Case("all_reduce", "int32", "sum"))[1]
    right = int(member.output(1)[30_000])
    member.output(1)[30_000] = 7
    assert member.check() == (1, f"index 30000 of operation 1: expected {right}, found 7")


@pytest.mark.parametrize("case", list(all_cases(OPS, ["float32"], ["sum"], [False, True], 0)), ids=str)
def test_an_operation_that_never_ran_is_caught(case):
    wrong, _ = Rank(Work(case, 3_072, check=True), 1, 3).check()
    assert wrong >= 256


def test_blocks_operations_and_runs_cannot_stand_in_for_each_other():
    case = Case("all_gather")
    blocks, operations, runs = run(case)
    blocks.output(0)[:] = np.roll(blocks.output(0), blocks.operands.block_elements)
    operations.output(1)[:] = operations.output(0)
    runs.output(0)[:] = run(case, salt=1)[2].output(0)
    assert all(member.check()[0] > 0.99 * len(member.output(0)) for member in (blocks, operations, runs))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [2, 100, 700])
def test_sums_are_exact_in_any_order_and_need_every_member(dtype, n):
    values = Values(Case("all_reduce", dtype, "sum"), n, 0)
    inputs = np.array([values.of_member(position) for position in range(n)])
    assert inputs.any(axis=1).all()
    furthest = np.abs(inputs).sum(axis=0).max()
    for whole in (furthest, furthest - 1, 1 - furthest):
        assert _format_element(encode(np.array([whole]), dtype), dtype) == str(whole)


def test_every_member_of_a_large_group_decides_some_minimum():
    values = Values(Case("all_reduce", "bfloat16", "min"), 512, 0)
    inputs = np.array([values.of_member(position) for position in range(512)])
    assert set(inputs.argmin(axis=0)) == set(range(512))
