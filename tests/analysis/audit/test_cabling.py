"""The repair that each cabling fault carries, as data."""

from dataclasses import replace

import pytest

from tests.report.examples import quantum_2, swapped, unplugged
from topodiag.analysis.audit.run import audit
from topodiag.journal.codec import decode, encode
from topodiag.journal.records import Notices
from topodiag.topology.model import ConnectUplinks, Port, RestoreSwitch, Swap

FABRIC = quantum_2()


def repairs(built, plan=None):
    """Return each fault's repair by target, having checked that a journal keeps them."""
    (record,) = (record for record in audit(built, plan).records() if isinstance(record, Notices))
    assert decode(encode(record), len(built.endpoints)) == record
    return {notice.target: notice.repair for notice in record.notices if notice.target}


@pytest.mark.parametrize(
    ("one", "other", "plan"),
    [
        ("dgx01/rail0", "dgx01/rail1", None),
        ("dgx01/rail0", "dgx06/rail3", FABRIC),
        ("leaf1:33", "leaf6:40", FABRIC),
    ],
)
def test_the_halves_of_a_swap_name_each_other(one, other, plan):
    a, b = Port(*one.split(":")), Port(*other.split(":"))
    assert repairs(swapped(FABRIC, one, other), plan) == {one: Swap(a, b), other: Swap(b, a)}


def test_only_a_plan_gives_the_ports_of_a_missing_uplink():
    built = unplugged(FABRIC, "leaf2:34")
    assert repairs(built) == {"leaf2": ConnectUplinks(1, ((Port("leaf2"), Port("spine0")),), planned=False)}
    assert repairs(built, FABRIC) == {
        "leaf2": ConnectUplinks(1, ((Port("leaf2", "34"), Port("spine0", "6")),), planned=True)
    }


def test_an_absent_switch_is_named():
    built = replace(
        FABRIC,
        switches=tuple(switch for switch in FABRIC.switches if switch.name != "spine1"),
        cables=tuple(cable for cable in FABRIC.cables if cable.b != "spine1"),
    )
    assert repairs(built, FABRIC) == {"spine1": RestoreSwitch("spine1")}
