import pytest

from topodiag.capabilities import Capabilities, Layer, capabilities, register, transport_choices

CLEARED_BY = {
    "nccl": {"nccl", "nccl-tests", "csv"},
    "rdma": {"nccl", "rdma", "nccl-tests", "perftest", "csv"},
    "mpi": {"nccl", "rdma", "mpi", "nccl-tests", "perftest", "csv"},
    "tcp": {"nccl", "rdma", "tcp", "nccl-tests", "perftest", "csv"},
    "nccl-tests": {"nccl", "nccl-tests", "csv"},
    "perftest": {"nccl", "rdma", "nccl-tests", "perftest", "csv"},
    "csv": {"nccl", "nccl-tests", "csv"},
    "unheard-of": {"unheard-of"},
}


@pytest.mark.parametrize("found_with", CLEARED_BY)
def test_a_fault_is_cleared_only_by_a_run_through_the_same_layers(found_with):
    assert {name for name in CLEARED_BY if capabilities(name).can_clear(found_with)} == CLEARED_BY[found_with]


def test_an_unknown_name_is_trusted_with_nothing():
    unknown = capabilities("unheard-of")
    assert unknown == Capabilities("unheard-of")
    assert not (unknown.tests or unknown.runnable or unknown.inspects_hosts or unknown.timed)
    assert not unknown.can_clear("none")


def test_only_our_own_transports_can_be_asked_for():
    assert transport_choices() == ("auto", "nccl", "rdma", "mpi", "tcp")


@pytest.mark.parametrize("name", ["tcp", "auto"])
def test_a_name_cannot_be_taken_twice(name):
    with pytest.raises(ValueError, match=name):
        register(name, Layer.NIC)
