"""Groups, cases and sets of variables, as the user writes them."""

import pytest

from topodiag.errors import InputError
from topodiag.schedule.collectives import (
    OPS,
    Case,
    all_cases,
    every_size,
    groups_of,
    parse_grouping,
    parse_variants,
    split_profile,
)
from topodiag.topology.fabric import Fabric
from topodiag.topology.load import parse_yaml_topology

POD = "version: 1\nname: pod\nnodes: n[0-3]\nrails: [a, b]\nspeed: 400G\n"
WIRED = POD + "fabric: {nodes_per_leaf: 2, spines: 1}\n"


def groups(text, topology=WIRED, endpoint_of=None):
    fabric = Fabric(parse_yaml_topology(topology, "pod.yaml"))
    return groups_of(parse_grouping(text), fabric, endpoint_of or {rank: rank for rank in range(8)})


@pytest.mark.parametrize(
    ("text", "members"),
    [
        ("world", [tuple(range(8))]),
        ("rows:2", [(0, 1), (2, 3), (4, 5), (6, 7)]),
        ("columns:2", [(0, 2, 4, 6), (1, 3, 5, 7)]),
        ("rows:3", [(0, 1, 2), (3, 4, 5), (6, 7)]),
        ("rows:7", [tuple(range(7))]),
        ("node", [(0, 1), (2, 3), (4, 5), (6, 7)]),
        ("rail", [(0, 2, 4, 6), (1, 3, 5, 7)]),
        ("leaf", [(0, 2), (1, 3), (4, 6), (5, 7)]),
        ("ranks:5+0+2", [(5, 0, 2)]),
    ],
)
def test_each_grouping_has_its_members(text, members):
    assert list(groups(text).values()) == members


def test_groups_follow_the_ranks_endpoints_and_leave_out_idle_ranks():
    endpoint_of = {0: 0, 1: 2, 4: 1, 5: 3}
    assert groups("node", endpoint_of=endpoint_of) == {"node:n0": (0, 4), "node:n1": (1, 5)}
    assert list(groups("rows:2", endpoint_of=endpoint_of).values()) == [(0, 1), (4, 5)]
    with pytest.raises(InputError, match="rank 2, which is not active"):
        groups("ranks:0+2", endpoint_of=endpoint_of)


def test_wiring_that_nobody_described_has_no_leaves():
    assert groups("leaf", POD) == {}


@pytest.mark.parametrize("text", ["", "nodes", "rows", "rows:0", "rows:-1", "rows:²", "ranks:3", "ranks:1+1"])
def test_a_bad_grouping_is_refused(text):
    with pytest.raises(InputError):
        parse_grouping(text)


def test_the_sweep_has_every_group_size_of_a_small_job_and_few_of_a_large_one():
    assert [grouping.numbers[0] for grouping in every_size(8)] == [2, 3, 4, 5, 6, 7, 8]
    assert [grouping.numbers[0] for grouping in every_size(100)][-4:] == [16, 32, 64, 100]


def test_sizes_and_bus_factors_are_those_of_nccl_tests():
    cases = [Case(op) for op in OPS]
    assert [case.bus_factor(4) for case in cases] == [1.5, 0.75, 1, 0.75, 0.75]
    assert [case.real_bytes(1000, 3) for case in cases] == [1000, 960, 1000, 960, 960]
    assert [case.real_bytes(1, 3) for case in cases] == [4, 12, 4, 12, 12]


def test_only_reductions_have_a_redop_and_only_broadcast_has_a_root():
    cases = list(all_cases(OPS, ["int32"], ["min", "max"], [False, True], 2))
    assert len(cases) == 4 + 2 + 2 + 4 + 1
    assert {case.op for case in cases if case.redop} == {"all_reduce", "reduce_scatter"}
    assert {case.op for case in cases if case.root == 2} == {"broadcast"}


def test_values_may_hold_the_marks_that_divide_sets():
    text = "NCCL_PROTO=LL,Simple,tree:NCCL_ALGO=ring;allreduce:tree+NCCL_IB_HCA==mlx5_0:1,mlx5_1"
    first, second = parse_variants(text)
    assert (first.name, second.name) == ("NCCL_PROTO=LL,Simple", "tree")
    expected = {"NCCL_ALGO": "ring;allreduce:tree", "NCCL_IB_HCA": "=mlx5_0:1,mlx5_1"}
    assert split_profile(second.profile) == ("site", expected)


@pytest.mark.parametrize(
    "text",
    [
        "Ring",
        "NCCL_ALGO=",
        "LD_PRELOAD=x",
        "NCCL_DEBUG=WARN",
        "NCCL_A=1+NCCL_A=2",
        "site:NCCL_A=1",
        "NCCL_A=\n",
    ],
)
def test_a_set_that_cannot_be_proved_or_read_is_refused(text):
    with pytest.raises(InputError):
        parse_variants(text)
