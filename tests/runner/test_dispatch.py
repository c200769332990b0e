"""Which ranks ask NCCL about which GPUs."""

from tests.probe.machines import Machine, launch
from tests.probe.real_machines.shapes import two_planes
from topodiag.runner.dispatch import assign_queries


def host(tmp_path):
    machine = Machine(tmp_path, "h")
    two_planes(machine)
    return machine


def test_each_gpu_is_asked_about_once_however_many_ranks_there_are(tmp_path):
    machine = host(tmp_path)
    assert assign_queries(launch([machine], 6)) == {rank: [f"GPU-{rank}-h"] for rank in range(4)}
    assert assign_queries(launch([machine], 2)) == {0: ["GPU-0-h", "GPU-2-h"], 1: ["GPU-1-h", "GPU-3-h"]}


def test_ranks_with_lists_of_their_own_each_ask(tmp_path):
    machine = host(tmp_path)
    ranks = [machine.inventory(i, CUDA_VISIBLE_DEVICES="0", NCCL_IB_HCA=f"=mlx5_{i}") for i in range(2)]
    assert assign_queries(ranks) == {0: ["GPU-0-h"], 1: ["GPU-0-h"]}
