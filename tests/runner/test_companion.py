"""Where steered `rdma` rounds may run beside NCCL's."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.analysis.runs import launch_of
from topodiag.probe.binding import Binding
from topodiag.probe.nics import Nic
from topodiag.probe.sysfs import Link, Pci
from topodiag.runner.steering import steered_transport
from topodiag.simulate.shapes import Shape
from topodiag.topology.fabric import Fabric


@pytest.mark.parametrize(("root_ports", "companion"), [("ab", "rdma"), ("aa", None)])
def test_nics_that_share_a_pcie_link_to_memory_get_no_rounds_from_host_buffers(root_ports, companion):
    fabric = Fabric(replace(Shape(4, 2).build(), routing="ecmp"))
    turn, inventories = {}, {}
    for rank, end in enumerate(fabric.topology.endpoints):
        root_port = root_ports[fabric.topology.rails.index(end.rail)]
        pci = Pci(end.rail, ("root", root_port), link=Link(end.rail, 16, 16, 16, 16))
        nic = Nic(end.rail, "rdma", True, "ACTIVE", gbytes_per_s=25, link_layer="Ethernet", pci=pci)
        turn[rank] = Binding(rank, end.node, rank, end.label, nics=(end.rail,), nic_kind="rdma")
        inventories[rank] = SimpleNamespace(nics=(nic,))
    coordinator, launch = SimpleNamespace(inventories=inventories), launch_of(fabric, transport="nccl")
    session = SimpleNamespace(fabric=fabric, launch=launch, turns=[turn], coordinator=coordinator)
    assert steered_transport(session, 0) == companion
