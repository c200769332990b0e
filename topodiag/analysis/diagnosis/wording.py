"""Put a fault into words: what was seen, and what to do next."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from topodiag.analysis.diagnosis.diagnose import Diagnosis
from topodiag.analysis.diagnosis.faults import Doubt, Fault, end_name, lies_between_switches
from topodiag.analysis.diagnosis.tuning import PROOF
from topodiag.analysis.result import Finding
from topodiag.arrays import Bools, Ints
from topodiag.hostrange import abridge
from topodiag.journal.records import Status
from topodiag.messages import counted
from topodiag.topology.routes.links import links_of
from topodiag.units import format_speed

_EXAMPLES = 3
_ACTIONS = {
    "endpoint": "Check this NIC's link rate, error counters and PCIe link; then reseat or replace its cable "
    "and transceivers.",
    "node": "Look at the host, not its cables: PCIe and ACS settings, GPUDirect, NIC firmware and CPU load.",
    "switch": "Check this switch's port speeds, configuration, firmware and logs.",
    "rail": "Compare this NIC's firmware, settings and PCIe slot with the other rails'.",
    "uplinks": "Read the link state and error counters of its uplinks to see which are down or degraded.",
    "cluster": "Run `topodiag preflight`; check the speed in the topology, and what all hosts share: "
    "GPUDirect, PCIe settings, MTU and firmware.",
    "path": "Run `topodiag diagnose` with other nodes as partners, to see which of the candidates it is.",
}
_TRUNK_ACTIONS = {
    "cable": "Read the link rate and error counters of both ports; then reseat or replace the cable and its "
    "transceivers.",
    "uplinks": _ACTIONS["uplinks"],
    "switch": "Read the link state, error counters and logs of these switches.",
    "path": "Read the link state and error counters of the links between the candidates.",
    "cluster": "Rule out other traffic; then check the spines' links, the routing and its congestion "
    "control, and the topology's uplinks.",
}
_LOCAL_ACTION = "Check `nvidia-smi nvlink -s`, the GPUs' PCIe links and the fabric manager's log."
_UNSURE_ACTION = "Check the link rate and error counters of each candidate, and replace nothing yet."
_DOUBTS = {
    Doubt.BRIEF: (
        "It was over within a few rounds, as on a host that is briefly busy.",
        "Run a burn-in to see whether it comes back; change nothing unless it does.",
    ),
    Doubt.FEW_FLOWS: (
        "It was slow in every one of its flows, but they are too few to rule out chance.",
        "Measure it again with other partners; `topodiag plan retest` gives the pairs.",
    ),
    Doubt.IN_COMPANY: (
        "Its NICs were slow together and fine one at a time: they share a limit, or are cabled to another "
        "leaf than the topology says.",
        "Check its cabling with `topodiag topology audit`, then what its NICs share, such as PCIe switches.",
    ),
    Doubt.FINE_ALONE: (
        "It was slow beside flows that should not touch it, and fine alone: its ends may be cabled otherwise "
        "than the topology says, or its fault comes and goes.",
        "Check its cabling with `topodiag topology audit`, then run a burn-in.",
    ),
    Doubt.OTHER_TRAFFIC: (
        "Its level changed from round to round, which a broken part's seldom does: other traffic is the "
        "likely cause.",
        "Run again while no other job uses the fabric; if none did, check `routing` in the topology.",
    ),
}
_ENDINGS = {Status.NO_CONNECTION: "never connected", Status.FAILED: "failed"}
_SITE_PATH = "NCCL chose the path, so the traffic may have used another NIC of the same node."
_WAYS: dict[str | None, str] = {"tx": "out of", "rx": "into"}
_UPLINK_WAYS: dict[str | None, str] = {"tx": "leaving by", "rx": "arriving by"}


def reason_for(fault: Fault) -> str | None:
    """Return why a warning that is deep enough to fail keeps the run from passing."""
    if fault.doubt in (None, Doubt.BRIEF):
        return None
    assert fault.doubt
    return " ".join(
        (f"{fault.kind} {fault.target} ran at {fault.ratio:.0%} of what is expected.", *_DOUBTS[fault.doubt])
    )


class Wording:
    """Findings for the faults of one diagnosis."""

    def __init__(self, diagnosis: Diagnosis, details: Mapping[int, str]) -> None:
        """Take what went wrong, by flow."""
        self._fabric, self._seen, self._details = diagnosis.fabric, diagnosis.seen, details
        self._links = links_of(self._fabric)

    def finding(self, fault: Fault) -> Finding:
        """Return the finding for a fault."""
        seen, fabric, members = self._seen, self._fabric, fault.endpoints
        if seen.by_node[fault.rows[0]]:
            members = np.flatnonzero(np.isin(fabric.node_of, fabric.node_of[members]))
        links = fault.links if lies_between_switches(self._fabric, fault) else 2 * members
        names_a_nic = fault.kind in ("endpoint", "rail", "switch", "uplinks")
        site_path = names_a_nic and bool(seen.site_profile[fault.rows].any())
        remarks = [*_DOUBTS[fault.doubt][:1]] if fault.doubt else []
        return Finding(
            kind=fault.kind,
            target=fault.target,
            severity="fail" if fault.fails else "warn",
            summary=self._summary(fault),
            action=self._action(fault),
            direction=fault.direction,
            ratio=fault.ratio,
            measured=fault.measured,
            expected=fault.expected if np.isfinite(fault.expected) else None,
            evidence=(*self._evidence(fault), *remarks, *([_SITE_PATH] if site_path else [])),
            candidates=fault.candidates,
            confirmed=fault.confirmed and not site_path,
            endpoints=tuple(members.tolist()),
            cables=() if self._is_local(fault) else tuple(self._links.cables_of(links).tolist()),
            intermittent=fault.intermittent,
        )

    def _is_local(self, fault: Fault) -> bool:
        return bool(self._seen.local[fault.rows].all())

    def _is_dip(self, fault: Fault) -> bool:
        return fault.kind == "path" and fault.score < PROOF and np.ptp(self._seen.round[fault.rows]) == 0

    def _subject(self, fault: Fault) -> str:
        n, way = len(fault.endpoints), _WAYS.get(fault.direction, "through")
        if lies_between_switches(self._fabric, fault):
            which = "one or more of these switches" if len(fault.candidates) > 1 else "this switch"
            ends = fault.target.split()[:: -1 if fault.direction == "rx" else 1]
            where = {
                "cable": "over this cable" + f" from {' to '.join(ends)}" * (fault.direction in _WAYS),
                "uplinks": f"{_UPLINK_WAYS.get(fault.direction, 'over')} its uplinks",
                "switch": f"through {which}",
                "cluster": "between leaves",
                "path": "between these switches",
            }[fault.kind]
            return f"{'Some traffic' if fault.partial else 'Traffic'} {where}"
        return {
            "endpoint": f"Traffic {way} this {'GPU' if self._is_local(fault) else 'endpoint'}",
            "node": f"Traffic {way} {'this node' if n == 1 else f'all {n} of its endpoints'}",
            "switch": f"Traffic {way} all {n} of its endpoints",
            "rail": f"Traffic {way} this NIC on all {n} nodes",
            "cluster": "All traffic",
            "path": "Traffic between this pair" if n == 2 else f"Traffic among {n} endpoints",
        }[fault.kind]

    def _summary(self, fault: Fault) -> str:
        subject = self._subject(fault) + " over NVLink or PCIe" * self._is_local(fault)
        when = " at times" * fault.intermittent
        if not fault.measured:
            return f"{subject} never arrived{when}."
        standard = "line rate" if fault.kind == "cluster" and not len(fault.links) else "expected"
        amount = f"{format_speed(fault.measured)}, {fault.ratio:.0%} of the {format_speed(fault.expected)}"
        once = ", in a dip that no other round repeats" * bool(self._is_dip(fault))
        return f"{subject} ran{when} at {amount} {standard}{once}."

    def _action(self, fault: Fault) -> str:
        if fault.doubt and not fault.fails:
            return _DOUBTS[fault.doubt][1]
        if self._is_local(fault):
            return _LOCAL_ACTION
        if fault.kind == "cable" and not fault.confirmed:
            return _UNSURE_ACTION if fault.candidates else _TRUNK_ACTIONS["cable"].partition(";")[0] + "."
        if lies_between_switches(self._fabric, fault):
            return _TRUNK_ACTIONS[fault.kind]
        if self._is_dip(fault) and not fault.fails:
            return "Measure this pair again; change nothing unless it is slow again."
        if fault.kind == "path" and len(self._doing_better(fault, fault.endpoints)) == len(fault.endpoints):
            return "Both ends are fine with others: check the route between them, and both hosts' logs."
        if fault.kind == "endpoint" and not fault.confirmed:
            return _UNSURE_ACTION if fault.candidates else _ACTIONS["endpoint"].partition(";")[0] + "."
        return _ACTIONS[fault.kind]

    def _doing_better(self, fault: Fault, endpoints: Ints) -> Ints:
        """Return those of some endpoints that were fine in a flow like a fault's, in the same direction."""
        rows, sides = fault.rows, self._fine[int(self._is_local(fault))]
        slow = np.union1d(
            *(
                end[~fine[end]]
                for end, fine in zip((self._seen.src[rows], self._seen.dst[rows]), sides, strict=True)
            )
        )
        return np.setdiff1d(endpoints, slow)

    @cached_property
    def _fine(self) -> Bools:
        """Tell, by medium, direction and endpoint, whether any flow was fine."""
        seen, size = self._seen, self._fabric.n_endpoints
        return np.array([seen.sides(~seen.under & (seen.local == local), size) for local in (False, True)])

    def _evidence(self, fault: Fault) -> list[str]:
        seen, rows = self._seen, fault.rows
        rates = seen.rate[rows]
        line = f"{counted(len(rows), 'flow')} in {counted(len(np.unique(seen.round[rows])), 'round')}"
        if retests := int(seen.retest[rows].sum()):
            line += f" ({retests} of them retested on new connections)"
        read = " to ".join(dict.fromkeys(map(format_speed, (rates.min(), rates.max()))))
        lines = [f"{line} read {read}." if rates.max() > 0 else f"{line} never finished."]
        if fault.cause and fault.cause.best.from_totals:
            return [
                *lines,
                "Each could have collided, but together they carried less than collisions explain.",
            ]
        if fault.kind in ("endpoint", "node"):
            partners = self._doing_better(
                fault, np.setdiff1d(np.r_[seen.src[rows], seen.dst[rows]], fault.endpoints)
            )
            names = abridge((end_name(self._fabric, seen, rows[0], end) for end in partners.tolist()), 4)
            lines += [f"Its partners do better with others: {names}."] if names else []
        worst = rows[np.argsort(seen.level[rows], kind="stable")[:_EXAMPLES]]
        return lines + [self._example(row) for row in np.sort(worst).tolist()]

    def _example(self, row: int) -> str:
        seen = self._seen
        ending = _ENDINGS.get(Status(seen.status[row]), "never finished")
        outcome = format_speed(seen.rate[row]) if seen.rate[row] else ending
        detail = self._details.get(row)
        route = " to ".join(end_name(self._fabric, seen, row, end[row]) for end in (seen.src, seen.dst))
        return f"Round {seen.round[row]}, {route}: {outcome}{f' ({detail})' if detail else ''}."
