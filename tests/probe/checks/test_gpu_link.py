"""A GPU's PCIe link, read under load."""

from unittest.mock import Mock, patch

import pytest

from tests.probe.real_machines.job import Job
from topodiag.control.deadline import Deadline
from topodiag.probe.telemetry import RESEAT_CARD
from topodiag.runner.rank import phases
from topodiag.transport.nccl import NcclTransport
from topodiag.transport.protocol import Load, Part

LABEL = "gpu3/mlx5_3"


@pytest.fixture
def pod(build, monkeypatch):
    """Four hosts, where the GPU of `LABEL` has slowed its link."""
    machines = build(hosts=("gpu1", "gpu2", "gpu3", "gpu4"))
    machines[2].write(machines[2].gpu_folder(1), current_link_speed="2.5 GT/s PCIe")
    monkeypatch.setenv("TOPODIAG_SYSFS_ROOT", str(machines[2].root))
    return machines


def notices_after(pod, job, speeds, lanes=16):
    """Return what that GPU's rank says of a round in whose trials the link had these speeds."""
    machine, deadline = pod[2], Deadline(5)
    binding = next(binding for binding in job.placement.bindings if binding.label == LABEL)
    transport = Mock(NcclTransport, **{"disconnect.return_value": None})
    rank, inventory = phases.Phases(binding.rank), machine.inventory()
    with (
        patch.object(phases, "take_inventory", lambda _: inventory),
        patch.object(phases, "make_transport", lambda *_: transport),
    ):
        rank.inventory(deadline)
        rank.bind(deadline, binding, "nccl")
    rank.offer(deadline, Mock(Part, same_host=True))
    for speed in speeds:
        link = {"current_link_speed": f"{speed} GT/s PCIe", "current_link_width": lanes}
        machine.write(machine.gpu_folder(1), **link)
        rank.trial(deadline, Load(1024))
    return rank.disconnect(deadline, False, False, False).notices


@pytest.mark.parametrize("command", ["bisection", "diagnose"])
def test_a_gpu_that_stays_slow_under_load_is_named_and_its_nic_is_not(pod, command):
    job = Job(pod)
    assert job.faults == []
    job.notices += notices_after(pod, job, [8, 8, 8])
    (finding,) = job.run(command, slow={LABEL: 0.3}).findings
    assert (finding.severity, finding.target, finding.action) == ("fail", LABEL, RESEAT_CARD)
    assert pod[2].gpus[1].bus_id in " ".join((finding.summary, *finding.evidence))


@pytest.mark.parametrize("speeds", [[32] * 3, [2.5, 8, 32], [2.5, 2.5], [8, 8, 32, 8, 8], [8, 8, 8, 32]])
def test_a_link_that_trains_up_under_load_is_healthy(pod, speeds):
    assert notices_after(pod, Job(pod), speeds) == ()


def test_lanes_that_are_lost_later_are_reported_and_those_that_preflight_found_are_not(pod):
    job = Job(pod)
    assert [notice.level for notice in notices_after(pod, job, [32] * 3, lanes=4)] == ["fail"]
    assert notices_after(pod, job, [32] * 3, lanes=4) == ()


def test_a_slot_of_unknown_speed_only_warns(pod):
    pod[2].write(pod[2].gpu_folder(1).parent, vendor="0x1b36")
    assert [notice.level for notice in notices_after(pod, Job(pod), [8] * 3)] == ["warn"]


def test_a_slot_that_is_slower_than_its_peers_is_named_and_not_the_nic(pod):
    pod[2].write(pod[2].gpu_folder(1).parent, max_link_speed="8.0 GT/s PCIe")
    (finding,) = Job(pod).run("diagnose", slow={LABEL: 0.3}).findings
    assert (finding.severity, finding.target, finding.action) == ("fail", LABEL, RESEAT_CARD)


def test_gpus_that_all_have_one_lane_as_on_grace_are_healthy(build):
    machines = build()
    for machine in machines:
        for gpu in range(8):
            machine.write(machine.gpu_folder(gpu), current_link_width=1, max_link_width=1)
    assert Job(machines).faults == []
