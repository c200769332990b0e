"""Describe what pairs showed as findings: what was seen, the evidence, and what to do next.

`findings_of` describes the faults of a diagnosis. Two faults show in no comparison between pairs, and are
found here: every pair's bandwidth falls as messages grow (`collapse_notices`), and the forwarding tables
spread the routes unevenly (`Routing`).
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from topodiag.analysis.diagnosis.diagnose import Diagnosis
from topodiag.analysis.diagnosis.faults import Fault, WarnReason, end_name, lies_between_switches
from topodiag.analysis.diagnosis.flows import count_pairs, off_path
from topodiag.analysis.diagnosis.tables_fit import TablesFit
from topodiag.analysis.diagnosis.tuning import MOST, PROOF
from topodiag.analysis.wording import name_endpoints
from topodiag.arrays import Bools, Floats, Ints
from topodiag.capabilities import capabilities
from topodiag.core.findings import Finding
from topodiag.core.parts import Part
from topodiag.hostrange import abridge, natural_key
from topodiag.journal.records import Launch, Notice, PairRound, Status
from topodiag.messages import counted
from topodiag.schedule.rounds import LOCAL, SITE
from topodiag.topology.fabric import Fabric, cable_name, why_unusable
from topodiag.topology.routes import Balance, balance_of, links_of
from topodiag.units import format_size, format_speed

_CHECK_THE_NIC = (
    "Check this NIC's link rate, error counters and PCIe link; `topodiag preflight --node --load` on its "
    "host tests the NIC and the PCIe link without the cable"
)
_ONLY_ON_ERRORS = "Touch the cable only if a port counts errors or has trained low."
_DEAD_NIC_ACTION = (
    "Run `topodiag preflight --node` on its host, which reads the port's state, address and MTU; then "
    "check its port on the switch."
)
_CHECK_THE_PORTS = "Read the link rate and error counters of both ports"
_EXAMPLES = 3
_ACTIONS = {
    "endpoint": f"{_CHECK_THE_NIC}. {_ONLY_ON_ERRORS}",
    "node": "Look at the host, not its cables: PCIe and ACS settings, GPUDirect, NIC firmware and CPU load.",
    "switch": "Check this switch's port speeds, configuration, firmware and logs.",
    "rail": "Compare this NIC's firmware, settings and PCIe slot with the other rails'.",
    "uplinks": "Read the link state and error counters of its uplinks to see which are down or degraded.",
    "cluster": "Run `topodiag preflight`; check the speed in the topology, and what all hosts share: "
    "GPUDirect, PCIe settings, MTU and firmware.",
    "path": "Run `topodiag diagnose` with other nodes as partners, to see which of the candidates it is.",
}
_TRUNK_ACTIONS = {
    "cable": f"{_CHECK_THE_PORTS}, as with `mlxlink -m -c`. {_ONLY_ON_ERRORS}",
    "uplinks": _ACTIONS["uplinks"],
    "switch": "Read the link state, error counters and logs of these switches.",
    "path": "Read the link state and error counters of the links between the candidates.",
    "cluster": "Rule out other traffic; then check the spines' links, the routing and its congestion "
    "control, and the topology's uplinks.",
}
_LOCAL_ACTION = "Check `nvidia-smi nvlink -s`, the GPUs' PCIe links and the fabric manager's log."
_UNSURE_ACTION = "Check the link rate and error counters of each candidate, and replace nothing yet."
_DOUBTS = {
    WarnReason.BRIEF: (
        "It was over within a few rounds, as on a host that is briefly busy.",
        "Run a burn-in to see whether it comes back; change nothing unless it does.",
    ),
    WarnReason.FEW_FLOWS: (
        "It was slow whenever it was tested, but its flows are too few to rule out chance.",
        "Measure it again with other partners; `topodiag plan retest` gives the pairs.",
    ),
    WarnReason.UNDER_LOAD: (
        "Its NICs were slow together and fine one at a time: they share a limit, or are cabled to another "
        "leaf than the topology says.",
        "Check its cabling with `topodiag topology audit`, then what its NICs share, such as PCIe switches.",
    ),
    WarnReason.FINE_ALONE: (
        "It was slow beside flows that should not touch it, and fine alone: its ends may be cabled otherwise "
        "than the topology says, or its fault comes and goes.",
        "Check its cabling with `topodiag topology audit`, then run a burn-in.",
    ),
    WarnReason.OTHER_TRAFFIC: (
        "Its level changed from round to round, which a broken part's seldom does: other traffic is the "
        "likely cause.",
        "Run again while no other job uses the fabric; if none did, check `routing` in the topology.",
    ),
}
_ENDINGS = {Status.NO_CONNECTION: "never connected", Status.FAILED: "failed"}
_SITE_PATH = "NCCL chose the path, so the traffic may have used another NIC of the same node."
_WAYS: dict[str | None, str] = {"tx": "out of", "rx": "into"}
_UPLINK_WAYS: dict[str | None, str] = {"tx": "leaving by", "rx": "arriving by"}
_COLLAPSED = 0.5
"""A flow collapsed if it kept less than this share of its peak. A change of NCCL's algorithm costs less."""
_COLLAPSED_IN_HOST_MEMORY = 0.25
"""The same for MPI and TCP, whose smaller messages gain from caches and buffers."""
_COLLAPSE_ACTION = (
    "Long bursts lose packets where flow control fails: on RoCE, check PFC and ECN on the NICs and the "
    "switches, and that the traffic class is the lossless one. On any fabric, check the IOMMU and ACS."
)
_NAMED = 6
_NO_LOSS = 0.98
_ROUTING_ACTION = (
    "This is a matter for the subnet manager, so replace nothing: check its routing engine and root GUIDs "
    "(`ftree` spreads a fat tree's routes evenly)."
)
_UNUSED_ACTION = (
    " A link that is down also gets no route; `topodiag topology audit` on a new dump finds those."
)


def findings_of(diagnosis: Diagnosis, rounds: Sequence[PairRound]) -> tuple[Finding, ...]:
    """Return one finding for each part, the worst first. A part may have a fault in each direction."""
    starts = accumulate((len(round_.src) for round_ in rounds), initial=0)
    details = {
        int(diagnosis.seen.same_as[start + row]): detail
        for start, round_ in zip(starts, rounds, strict=False)
        for row, detail in round_.details.items()
        if 0 <= row < len(round_.src)
    }
    found = list(map(_FaultWording(diagnosis, details).finding, diagnosis.faults))
    found.sort(key=lambda f: (f.severity != "fail", f.kind == "path", not f.confirmed, f.ratio))
    by_id: dict[str, Finding] = {}
    for finding in found:
        worst = by_id.setdefault(finding.id, finding)
        if worst is not finding:
            direction = worst.direction if worst.direction == finding.direction else "both"
            by_id[finding.id] = replace(
                worst, direction=direction, evidence=(*worst.evidence, finding.summary)
            )
    return tuple(by_id.values())


def reason_for(fault: Fault) -> str | None:
    """Return why a warning that is deep enough to fail keeps the run from passing."""
    if fault.warn_reason in (None, WarnReason.BRIEF):
        return None
    assert fault.warn_reason
    return " ".join(
        (
            f"{fault.kind} {fault.target} ran at {fault.ratio:.0%} of what is expected.",
            *_DOUBTS[fault.warn_reason],
        )
    )


class _FaultWording:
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
        doubts = [*_DOUBTS[fault.warn_reason][:1]] if fault.warn_reason else []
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
            evidence=(*self._evidence(fault), *doubts, *([_SITE_PATH] if site_path else [])),
            candidates=fault.candidates,
            confirmed=fault.confirmed and not site_path,
            endpoints=tuple(members.tolist()),
            cables=() if self._is_local(fault) else tuple(self._links.cables_of(links).tolist()),
            intermittent=fault.intermittent,
        )

    def _is_local(self, fault: Fault) -> bool:
        return bool(self._seen.local[fault.rows].all())

    def _is_outlier(self, fault: Fault) -> bool:
        return fault.kind == "path" and fault.score < PROOF and np.ptp(self._seen.round[fault.rows]) == 0

    def _subject(self, fault: Fault) -> str:
        n, way = len(fault.endpoints), _WAYS.get(fault.direction, "through")
        if lies_between_switches(self._fabric, fault):
            which = "one or more of these switches" if len(fault.candidates) > 1 else "this switch"
            where = {
                "cable": f"over this cable{self._from_to(fault)}",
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

    def _from_to(self, fault: Fault) -> str:
        """Return which way a cable is slow, if it is slow one way only."""
        ports = Part.parse(fault.target, self._fabric.topology, "cable").ports
        if fault.direction not in _WAYS or not ports:
            return ""
        ends = [":".join(filter(None, port)) for port in ports]
        source, destination = ends if fault.direction == "tx" else reversed(ends)
        return f" from {source} to {destination}"

    def _summary(self, fault: Fault) -> str:
        subject = self._subject(fault)
        if self._is_local(fault):
            subject += " over NVLink or PCIe"
        when = " at times" if fault.intermittent else ""
        if not fault.measured:
            return f"{subject} never arrived{when}."
        standard = "line rate" if fault.kind == "cluster" and not len(fault.links) else "expected"
        amount = f"{format_speed(fault.measured)}, {fault.ratio:.0%} of the {format_speed(fault.expected)}"
        once = ", an outlier that no other round repeats" if self._is_outlier(fault) else ""
        return f"{subject} ran{when} at {amount} {standard}{once}."

    def _action(self, fault: Fault) -> str:
        if fault.warn_reason and not fault.fails:
            return _DOUBTS[fault.warn_reason][1]
        if self._is_local(fault):
            return _LOCAL_ACTION
        if fault.kind == "cable" and not fault.confirmed:
            return _UNSURE_ACTION if fault.candidates else f"{_CHECK_THE_PORTS}."
        if lies_between_switches(self._fabric, fault):
            return _TRUNK_ACTIONS[fault.kind]
        if self._is_outlier(fault) and not fault.fails:
            return "Measure this pair again; change nothing unless it is slow again."
        if fault.kind == "path" and len(self._doing_better(fault, fault.endpoints)) == len(fault.endpoints):
            return "Both ends are fine with others: check the route between them, and both hosts' logs."
        if fault.kind == "endpoint" and fault.candidates:
            return _UNSURE_ACTION
        if fault.kind == "endpoint" and not fault.measured:
            return _DEAD_NIC_ACTION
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


def collapse_notices(fabric: Fabric, launch: Launch, rounds: Sequence[PairRound]) -> tuple[Notice, ...]:
    """Fail the cluster if most flows of a sweep ended far under their peak; if few did, only say so."""
    swept = [_peaks(fabric, launch, r) for r in rounds if r.curve and r.size_bytes and not r.key.attempt]
    if not swept:
        return ()
    flows = np.concatenate(swept, axis=1)
    share = _COLLAPSED_IN_HOST_MEMORY if capabilities(launch.transport).in_host_memory else _COLLAPSED
    ends, (last, _, peak, _) = flows[:2].astype(int), flows[2:]
    fell = last < share * peak
    if not fell.any():
        return ()
    typical = np.flatnonzero(fell)[np.argsort((last / peak)[fell])[fell.sum() // 2]]
    last, last_bytes, peak, peak_bytes = flows[2:, typical].tolist()
    fall = (
        f"from {format_speed(peak)} at {format_size(int(peak_bytes))} "
        f"to {format_speed(last)} at {format_size(int(last_bytes))}"
    )
    n_fell, n_pairs = count_pairs(*ends[:, fell]), count_pairs(*ends)
    members, nodes = np.unique(ends[:, fell]).tolist(), fabric.node_of[ends[:, fell]]
    in_all = [node for node in nodes[:, 0].tolist() if (nodes == node).any(axis=0).all()]
    message = f"Bandwidth collapses as messages grow, on {n_fell:,} of {counted(n_pairs, 'pair')}"
    if not fell.all() and (in_all or 2 * fell.sum() <= len(fell)):
        # These are slow beside the other pairs, which is how the diagnosis finds their part.
        message += f" among {name_endpoints(fabric.topology, members)}: {fall}."
        return (Notice("note", "collapse", "", message, _COLLAPSE_ACTION),)
    return (
        Notice(
            "fail",
            "cluster",
            fabric.topology.name,
            f"{message}: {fall}.",
            _COLLAPSE_ACTION,
            endpoints=tuple(members),
            ratio=last / peak,
            measured=last,
            expected=peak,
            candidates=tuple(fabric.topology.nodes[node].name for node in in_all),
        ),
    )


def _peaks(fabric: Fabric, launch: Launch, round_: PairRound) -> Floats:
    """Return a column for each flow over the network: its ends, last rate and size, peak rate and size."""
    src, dst, last = round_.src, round_.dst, round_.gbytes_per_s
    sizes = np.array([size for size, _ in round_.curve])
    rates = np.nan_to_num([rates for _, rates in round_.curve]) * (sizes < round_.size_bytes)[:, None]
    peak = rates.max(axis=0)
    if launch.rails_chosen and launch.held_to_line_rate:  # what read above the line rate was buffered
        peak = np.fmin(peak, np.minimum(fabric.line_gbytes_per_s[src], fabric.line_gbytes_per_s[dst]))
    together = fabric.domain_of if round_.profile == SITE else fabric.node_of
    network = (together[src] != together[dst]) & (round_.profile != LOCAL)
    columns = [src, dst, last, np.full(len(src), round_.size_bytes), peak, sizes[rates.argmax(axis=0)]]
    return np.array(columns, float)[:, network & (last > 0) & ~off_path(fabric.topology, round_)]


def set_aside(why: str) -> str:
    """Return the message for tables that are not used."""
    return (
        f"The forwarding tables were set aside, and confirm nothing: {why}. Under fixed routes, read the "
        "topology and the tables again; under adaptive routing, the switches' counters can name a cable."
    )


class Routing:
    """How the tables fitted the windows of a run so far."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        self.misfit = why_unusable(fabric.topology) if fabric.topology.tables else ""
        """Why the tables are not used; empty if they are."""
        self._measured = self._borne_out = False

    def add(self, fit: TablesFit | None) -> None:
        """Take in one window."""
        if fit:
            self.misfit = self.misfit or fit.misfit
            self._measured, self._borne_out = True, self._borne_out or fit.borne_out

    @cached_property
    def _balance(self) -> Balance | None:
        return balance_of(self._fabric) if self._fabric.forwarding and not self.misfit else None

    def findings(self, launched: Bools) -> list[Finding]:
        """Return the finding on uneven routes, if they are."""
        if not (balance := self._balance) or not self._is_a_loss(balance):
            return []
        topology = self._fabric.topology
        # Until traffic is seen to keep to the tables, adaptive routing may be using every cable.
        fails = self._borne_out and launched.mean() >= MOST and balance.worst_share < topology.marks.peer_fail
        uneven = Finding(
            "routing",
            topology.name,
            "fail" if fails else "warn",
            f"The subnet manager's routes are uneven: they leave traffic between leaves {balance.share:.0%} "
            f"of the bandwidth that its cables allow, and {balance.worst_leaf} {balance.worst_share:.0%}.",
            _ROUTING_ACTION + _UNUSED_ACTION if len(balance.unused) else _ROUTING_ACTION,
            ratio=balance.worst_share,
            evidence=(
                *self._unused(balance),
                "This is worked out from the tables, for traffic from every endpoint to all those under "
                "other leaves. Rounds that avoid collisions, and their bisection bandwidth, do not show it.",
            ),
        )
        return [uneven]

    def _is_a_loss(self, balance: Balance) -> bool:
        threshold = _NO_LOSS if len(balance.unused) else self._fabric.topology.marks.peer_warn
        return balance.worst_share < threshold

    def _unused(self, balance: Balance) -> Iterator[str]:
        fabric, unused = self._fabric, balance.unused
        if len(unused):
            names = ", ".join(cable_name(fabric, cable) for cable in unused[:_NAMED].tolist())
            if len(unused) > _NAMED:
                upper = np.maximum(fabric.cable_a[unused], fabric.cable_b[unused])
                switches = abridge(sorted({fabric.names[vertex] for vertex in upper}, key=natural_key))
                names += f" and more, at {switches}"
            cables = counted(int(fabric.between_switches.sum()), "cable")
            yield f"No route uses {len(unused):,} of the {cables} between switches: {names}."

    def notes(self) -> Iterator[str]:
        """Say what became of the tables."""
        if self.misfit:
            yield set_aside(self.misfit)
        if not (balance := self._balance):
            return
        if self._borne_out:
            yield "Traffic kept to the forwarding tables, so each routed cable was tested by itself."
            if (tables := self._fabric.topology.tables) and not tables.read_again:
                yield (
                    "The tables were read only once, so they confirm nothing: older ones that put the same "
                    "routes on other cables would fit as well. Read them again, and give both readings: "
                    "`topodiag analyze RUN --routes BEFORE --routes AFTER`."
                )
        elif self._measured:
            yield (
                "No flows had to share a cable, so nothing shows that traffic keeps to the forwarding "
                "tables, and they confirm nothing; the retests of `topodiag diagnose --routes` try them."
            )
        if not self._is_a_loss(balance):
            for line in self._unused(balance):
                yield f"{line} That is the subnet manager's choice, and costs next to no bandwidth."
            if not self._measured:
                yield f"The routes leave every leaf at least {balance.worst_share:.0%} of its bandwidth."
