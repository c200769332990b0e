"""More ranks than GPUs, as a bare mpirun starts. The launcher is real, and the GPUs are modelled."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.launching import Job, find_launcher
from tests.measuring import verdict, with_patch
from tests.needs import unavailable
from tests.probe.machines import FakeGpu, FakeNvml, Machine
from topodiag.probe import gpus
from topodiag.probe.inventory import host_only
from topodiag.runner import job
from topodiag.runner.dispatch import with_shared_views
from topodiag.transport import nccl
from topodiag.transport.worker import Worker

RANKS, GPUS = 5, 2
ENGINE = f"{__name__}:Engine"


class Engine:
    """A worker that only tells which CPUs it may run on."""

    @staticmethod
    def can_adopt(environment):
        return True

    def describe(self):
        note("cpus", str(sorted(os.sched_getaffinity(0))))
        return 2**20, ()


def own_rank():
    return os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]


def note(what, text=""):
    Path(f"{what}.{own_rank()}").write_text(text)


def model_the_gpus():
    """Run in every rank: note whether it starts NVML, and a worker ahead of need."""

    def library():
        note("nvml")
        return FakeNvml([FakeGpu(f"0000:{i + 1}a:00.0", f"GPU-{i}-gpu1") for i in range(GPUS)], "570.86")

    def start_spare_worker():
        note("spare")
        return Worker(ENGINE, os.environ)

    gpus.library, job.start_spare_worker, nccl._ENGINE = library, start_spare_worker, ENGINE


def run_preflight(folder, mpi, *flags, before=""):
    """Return the result, and the ranks that left each kind of note."""
    if not (launcher := find_launcher(mpi)):
        unavailable(f"{mpi} is not installed")
    machine = Machine(folder / "root", "gpu1")
    for i in range(GPUS):
        machine.gpu(machine.root_port(0x10 * (i + 1)), 0x10 * (i + 1) + 10)
        machine.write(machine.gpu_folder(i), local_cpulist=",".join(map(str, os.sched_getaffinity(0))))
        machine.write("dev", **{f"nvidia{i}": ""})
    # As Open MPI binds by default, but with more ranks than this machine may have cores.
    bound = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "core:overload-allowed"]
    launch = [launcher.path, "-n", RANKS, *(bound if mpi == "openmpi" else [])]
    program = f"from {__name__} import *\n{before}\nmodel_the_gpus()"
    env = launcher.env | {"TOPODIAG_SYSFS_ROOT": machine.root, "CUDA_VISIBLE_DEVICES": None}
    with Job(launch, with_patch(program, "preflight", "--json", *flags), env, folder) as running:
        result = verdict(running.finish(), 0)
    kinds = ("spare", "nvml", "cpus")
    return result, {kind: sorted(int(file.suffix[1:]) for file in folder.glob(f"{kind}.*")) for kind in kinds}


@pytest.mark.ranks
@pytest.mark.untimed
@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_ranks_beyond_the_gpus_start_nothing_and_workers_leave_their_ranks_core(tmp_path, mpi):
    result, ranks = run_preflight(tmp_path, mpi)
    assert (result["verdict"], ranks) == ("pass", {"spare": [0, 1], "nvml": [0, 1], "cpus": [0, 1]})
    assert {file.read_text() for file in tmp_path.glob("cpus.*")} == {str(sorted(os.sched_getaffinity(0)))}


@pytest.mark.ranks
@pytest.mark.untimed
def test_every_rank_takes_part_where_they_share_the_gpus(tmp_path):
    _, ranks = run_preflight(tmp_path, "openmpi", "--share-gpu")
    assert ranks == {kind: list(range(RANKS)) for kind in ("spare", "nvml", "cpus")}


@pytest.mark.ranks
@pytest.mark.untimed
def test_a_later_rank_drives_a_gpu_that_is_bound_to_it_alone(tmp_path):
    binding = "os.environ['CUDA_VISIBLE_DEVICES'] = str(int(own_rank()) // 3)"  # like srun --ntasks-per-gpu=3
    _, ranks = run_preflight(tmp_path, "openmpi", before=binding)
    assert (ranks["spare"], ranks["cpus"]) == ([0, 1], [0, 3])


@pytest.mark.parametrize(("lookers", "shared"), [(8, True), (7, False), (0, False)])
def test_a_view_is_shared_only_by_a_host_that_has_a_rank_for_each_gpu(tmp_path, lookers, shared):
    machine = Machine(tmp_path, "gpu1")
    for i in range(8):
        machine.gpu(machine.root_port(0x10 * (i + 1)), 0x10 * (i + 1) + 10)
    view = machine.inventory()
    with patch.dict(os.environ, TOPODIAG_SYSFS_ROOT=str(tmp_path)):
        inventories = [view._replace(rank=rank) if rank < lookers else host_only(rank) for rank in range(10)]
    expected = [view._replace(rank=rank) for rank in range(10)] if shared else inventories
    assert with_shared_views(inventories) == expected
