"""An NCCL before 2.28.7 logs no path from a GPU to a NIC, on machines where that matters and where not."""

import re

import pytest

from tests.probe.machines import DGX_RAILS, eight_nic_node
from tests.probe.real_machines import nccl_model, shapes
from tests.probe.real_machines.job import Job
from topodiag.probe.nccl.view import read_view
from topodiag.probe.unfit import UnfitHosts

HOSTS = ("gpu1", "gpu2", "gpu3", "gpu4")


@pytest.fixture
def install(monkeypatch):
    def install(version, paths=False, hosts=HOSTS):
        def read(uuid, log, dump, site):
            if log.partition(":")[0] in hosts:
                log = f"NCCL version {version}+cuda12.9\n" + (log if paths else re.sub(r"NET/0-.*", "", log))
            return read_view(uuid, log, dump, site)

        monkeypatch.setattr(nccl_model, "read_view", read)

    return install


@pytest.mark.parametrize("shape", [shapes.gb200, shapes.ndv5])
@pytest.mark.parametrize("version", ["2.9.9", "2.27.7", "2.28.3"])
def test_it_is_refused_by_name_where_the_pci_bus_does_not_show_a_gpus_nic(build, install, shape, version):
    install(version, hosts=("gpu2", "gpu3"))
    with pytest.raises(UnfitHosts) as refusal:
        Job(build(shape, HOSTS))
    assert refusal.value.hosts == ("gpu2", "gpu3")
    assert f"NCCL {version} on gpu[2-3]" in str(refusal.value) and "2.28.7" in str(refusal.value)


@pytest.mark.parametrize("version", ["2.28.7", "2.32.7", "3.0.0"])
def test_later_releases_are_taken(build, install, version):
    install(version, paths=True)
    assert Job(build(shapes.gb200, HOSTS)).nics_by_gpu() == list(shapes.GB200_NICS)


def test_it_still_serves_where_each_gpu_shares_a_switch_with_its_nic(build, install):
    install("2.27.7")
    job = Job(build(eight_nic_node, HOSTS))
    assert (job.nics_by_gpu(), job.faults) == (list(DGX_RAILS), [])
    assert job.run("bisection").verdict == "pass"
    slow = {f"{host}/{nic}": 0.5 for host in HOSTS for nic in DGX_RAILS}
    assert job.run("bisection", slow).verdict == "fail"
