"""Recover the repairs of an audit that was stored before notices had a `repair`.

Such a journal has them only in its sentences, and does not hold the plan from which to work them out again.
These patterns are the wording of those releases. They never see a newer notice, and never need to change.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from topodiag.journal.notice import Notice
from topodiag.journal.records import Notices
from topodiag.topology.model import Topology
from topodiag.topology.repair import ConnectUplinks, Port, Repair, RestoreSwitch, Swap

_PARTNER = re.compile(r"swapped with (.+?)(?: \([^()]*\))?\.?$")
_COUNT = re.compile(r"missing (\d{1,6}) cables")
_PLACE = re.compile(r"[:,] (\d{1,4}) to ([^,]+?)(?: port ([^,]+?))?(?: from port ([^,]+))?(?=,|$)")


def predates_repairs(line: bytes) -> bool:
    """Tell whether a line of notices lacks the key. Inside a string, its quotes would be escaped."""
    return b'"repair":' not in line


def with_repairs(record: Notices, topology: Topology) -> Notices:
    """Return an old audit's notices as the audit now gives them."""
    switches = {switch.name for switch in topology.switches}
    miswired = {
        _as_worded(notice.target): _port(notice.target)
        for notice in record.notices
        if notice.kind == "miswired"
    }
    notices = (replace(notice, repair=_repair(notice, miswired, switches)) for notice in record.notices)
    return replace(record, notices=tuple(notices))


def _repair(notice: Notice, miswired: Mapping[str, Port], switches: Collection[str]) -> Repair | None:
    if notice.kind == "miswired":
        partner = _PARTNER.search(notice.message)
        if partner and partner[1] in miswired:
            return Swap(_port(notice.target), miswired[partner[1]])
    elif notice.kind == "uplinks" and notice.target in switches:
        count = _COUNT.search(notice.action)
        cables = tuple(
            (Port(notice.target, port or None), Port(spine if spine in switches else "", spine_port or None))
            for number, spine, spine_port, port in _PLACE.findall(notice.action)
            for _ in range(int(number))
        )
        return ConnectUplinks(int(count[1]) if count else 1, cables, "where the plan has" in notice.message)
    elif notice.kind == "missing" and "switch's power" in notice.action and "/" not in notice.target:
        return RestoreSwitch(notice.target)
    return None


def _port(target: str) -> Port:
    device, colon, name = target.partition(":")
    return Port(device, name) if colon and "/" not in device else Port(target)


def _as_worded(target: str) -> str:
    return target if "/" in target.partition(":")[0] else target.replace(":", " port ")
