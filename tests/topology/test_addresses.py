"""The addresses of ports and switches, in the file and back."""

import pytest

from topodiag.errors import InputError
from topodiag.topology.load import parse_yaml_topology
from topodiag.topology.write import dump_topology

LINKS = """
fabric:
  links:
    - {a: "n[1-2]/eth0", b: leaf1, b_address: 10.1.0.1/24}
    - {a: leaf1, b: "spine[1-2]", a_address: "10.[100-101].0.2", b_address: "10.[100-101].0.1"}
    - {a: leaf1, b: spine3, b_address: "FD00:0:0::1%swp1/127"}
    - {a: leaf1, b: spine4}
  addresses: {spine4: [10.255.0.4, "fd00::4"], leaf1: 10.255.1.1/32}
"""
LAYOUT = "nodes: n[1-4]\nrails: 2\nfabric: {spines: 2, addresses: {spine1: [10.255.0.1]}}"


def test_addresses_are_read_as_the_kernel_writes_them() -> None:
    topology = parse_yaml_topology(LINKS, "t.yaml")
    assert [(cable.a_address, cable.b_address) for cable in topology.cables[1:]] == [
        (None, "10.1.0.1"),
        ("10.100.0.2", "10.100.0.1"),
        ("10.101.0.2", "10.101.0.1"),
        (None, "fd00::1"),
        (None, None),
    ]
    own = {switch.name: switch.addresses for switch in topology.switches if switch.addresses}
    assert own == {"leaf1": ("10.255.1.1",), "spine4": ("10.255.0.4", "fd00::4")}


@pytest.mark.parametrize("text", [LINKS, LAYOUT])
def test_addresses_are_written_back(text: str) -> None:
    topology = parse_yaml_topology(text, "t.yaml")
    written = dump_topology(topology)
    assert parse_yaml_topology(written, "t.yaml") == topology
    assert ("links:" in written) == ("links:" in text)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("10.1.0.1/24", "10.1.0", "'10.1.0' is not an IP address"), ("{spine4: [", "{spine9: [", "no switch")],
)
def test_a_wrong_address_or_switch_is_refused(old: str, new: str, message: str) -> None:
    with pytest.raises(InputError, match=message):
        parse_yaml_topology(LINKS.replace(old, new), "t.yaml")
