"""Compare a fabric with its plan, cable by cable. The two may spell their names differently."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from topodiag.analysis.audit.cabling import (
    ANY_SWITCH,
    Cabling,
    Link,
    Move,
    degraded,
    too_few_uplinks,
    upward_links,
)
from topodiag.core.findings import Finding
from topodiag.core.parts import is_endpoint
from topodiag.hostrange import abridge, match_hosts, natural_key
from topodiag.importers.wiring.survey import in_full, is_anonymous
from topodiag.topology.model import ConnectUplinks, Endpoint, Port, RestoreSwitch, Switch

_SLOW = 0.95
"""FDR is planned as 56G and carries 54.5."""


class _Pair(NamedTuple):
    planned: Link
    found: Link


class PlanComparison:
    """The differences between a fabric and its plan. Planned links are restated in the fabric's names."""

    def __init__(self, fabric: Cabling, plan: Cabling) -> None:
        self.fabric, self.plan = fabric, plan
        self.notes: list[str] = []
        self.endpoints = match_endpoints(fabric, plan, self.notes)
        self.names = self.endpoints | match_switches(fabric, plan, self.endpoints, self.notes)
        self.names |= match_unnamed(fabric, plan, self.names, self.notes)
        self._match_remaining_switches()
        present = [k for k in upward_links(plan) if k.near in self.names and k.far in self.names]
        self._planned = [k._replace(near=self.names[k.near], far=self.names[k.far]) for k in present]
        self._free = {link.cable for links in fabric.links.values() for link in links}
        self._ports_agree = True
        self.pairs = self._pair_cables()

    def _match_remaining_switches(self) -> None:
        """Pool the switches that have no match. Those that the plan has too many of are absent."""
        matched = set(self.names.values())
        self._unmatched = {name for name in self.fabric.switches if name not in matched}
        spare = Counter(self.fabric.tier[name] for name in self._unmatched)
        self.absent = []
        for name in sorted(set(self.plan.switches) - self.names.keys(), key=natural_key):
            if spare[self.plan.tier[name]] and self.plan.tier[name] > 1:
                spare[self.plan.tier[name]] -= 1
                self.names[name] = ANY_SWITCH
            else:
                self.absent.append(name)
        self._pooled = ANY_SWITCH in self.names.values()
        if self._pooled:
            self.notes.append(
                "Spines have other names than in the plan, so only their cables' counts were compared."
            )

    def _seen_as(self, name: str) -> str:
        return ANY_SWITCH if self._pooled and name in self._unmatched else name

    def _pair_cables(self) -> list[_Pair]:
        """Give each planned cable a real one: the closest match first."""
        pairs = self._pair_by(lambda k, near, far: (near, far, port(k.near_port), port(k.far_port)))
        pairs += self._pair_by(lambda k, near, far: k.near_port and (near, far, port(k.near_port)))
        pairs += self._pair_by(lambda k, near, far: k.far_port and (near, far, port(k.far_port)))
        pairs += self._pair_by(lambda k, near, far: (near, far))
        with_ports = [pair for pair in pairs if pair.planned.far_port and pair.found.far_port]
        same = sum(port(pair.planned.far_port) == port(pair.found.far_port) for pair in with_ports)
        if len(with_ports) > 4 and 2 * same < len(with_ports):
            self._ports_agree = False
            self.notes.append(
                "The plan numbers ports differently from the fabric, so ports were not compared."
            )
        if self._ports_agree:
            pairs += self._pair_by(lambda k, near, far: k.near_port and (near, port(k.near_port)))
        return pairs + self._pair_by(lambda k, near, far: (near, is_endpoint(far)))

    def _pair_by(self, key: Callable[[Link, str, str], Hashable]) -> list[_Pair]:
        waiting: dict[Hashable, deque[Link]] = defaultdict(deque)
        for link in self._planned:
            waiting[key(link, link.near, link.far)].append(link)
        waiting.pop(None, None)
        if not waiting:
            return []
        pairs = []
        for links in self.fabric.links.values():
            for link in (link for link in links if link.cable in self._free):
                if queue := waiting.get(key(link, self._seen_as(link.near), self._seen_as(link.far))):
                    pairs.append(_Pair(queue.popleft(), link))
                    self._free.remove(link.cable)
        done = {pair.planned.cable for pair in pairs}
        self._planned = [link for link in self._planned if link.cable not in done]
        return pairs

    def faults(self) -> Iterator[Finding | Move]:
        """Yield every difference that needs work."""
        for planned, found in self.pairs:
            yield from self._misplaced(planned, found)
            wanted, actual = self.plan.cable(planned), self.fabric.cable(found)
            if (
                wanted.gbytes_per_s
                and actual.gbytes_per_s
                and actual.gbytes_per_s < _SLOW * wanted.gbytes_per_s
            ):
                yield degraded(self.fabric, found, wanted.gbytes_per_s, wanted.lanes, "the plan has", "fail")
        yield from map(self._absent_switch, self.absent)
        yield from self._absent_endpoints()
        yield from self._absent_cables()

    def unplanned_speeds(self) -> set[int]:
        """Return the fabric's cables for which the plan gives no speed."""
        return self._free | {
            found.cable for planned, found in self.pairs if not self.plan.cable(planned).gbytes_per_s
        }

    def _misplaced(self, planned: Link, found: Link) -> Iterator[Move]:
        reason = f"the plan has {planned.far_place}"
        to_port = planned.far_port if self._ports_agree else None
        if planned.far != self._seen_as(found.far):
            yield Move(found, planned.far, to_port, reason)
        elif self._ports_agree and _on_other_port(planned, found):
            yield Move(found, planned.far, to_port, reason, "warn")  # the right switch: it costs no bandwidth
        elif (
            self._ports_agree
            and not is_endpoint(found.near)
            and _on_other_port(planned.reversed(), found.reversed())
        ):
            reason = f"the plan has {planned.reversed().far_place}"
            yield Move(found.reversed(), planned.near, planned.near_port, reason, "warn")

    def _absent_switch(self, name: str) -> Finding:
        hosts = [link.far for link in self.plan.links[name] if is_endpoint(link.far)]
        cables = len(self.plan.links[name])
        summary = f"the plan's switch {name} is absent from the fabric, with its {cables} cables"
        if hosts:
            summary += f", among them those of {abridge(hosts)}"
        elif self._pooled:
            summary = f"the fabric has fewer switches than the plan in the tier of {name}"
        members = self.fabric.endpoints(self.names.get(host, "") for host in hosts)
        return Finding(
            "missing",
            name,
            "fail",
            summary,
            "check the switch's power and uplinks",
            endpoints=members,
            repair=RestoreSwitch(name),
        )

    def _absent_endpoints(self) -> Iterator[Finding]:
        absent = set(self.absent)
        for node, rails in self.plan.rails_of.items():
            lost = [label for rail in rails if not self._has_link(label := f"{node}/{rail}")]
            lost = [label for label in lost if not self._on_only(label, absent)]
            if len(lost) == len(rails) and len(rails) > (0 if self.plan.topology.lacks_rails else 1):
                summary = f"{node} is in the plan, but has no link on any rail"
                action = "power the node on and connect its cables" + self._unnamed_hint()
                yield Finding("missing", node, "fail", summary, action, endpoints=self._indices(lost))
                continue
            for label in lost:
                places = " and ".join(self._restated(link).far_place for link in self.plan.links[label][:4])
                action = f"connect it to {places or 'its leaf'}; if the cable is in, check it and the NIC"
                summary = f"{label} is in the plan, but has no link"
                action += self._unnamed_hint()
                yield Finding("missing", label, "fail", summary, action, endpoints=self._indices([label]))

    def _has_link(self, label: str) -> bool:
        return label in self.names and bool(
            self.fabric.links[self.names[label]] or not self.plan.links[label]
        )

    def _on_only(self, label: str, switches: set[str]) -> bool:
        return bool(self.plan.links[label]) and all(link.far in switches for link in self.plan.links[label])

    def _restated(self, link: Link) -> Link:
        return link._replace(far=self.names.get(link.far, link.far))

    def _indices(self, labels: Sequence[str]) -> tuple[int, ...]:
        return self.fabric.endpoints(self.names.get(label, "") for label in labels)

    def _unnamed_hint(self) -> str:
        last = self.fabric.topology.nodes[-1].name  # imports put unidentified adapters last
        return ". A host that has not set its name shows as hca-GUID" if is_anonymous(last) else ""

    def _absent_cables(self) -> Iterator[Finding]:
        by_near = defaultdict(list)
        for link in self._planned:
            by_near[link.near].append(link)
        for near, links in by_near.items():
            if near in self.fabric.links and not self.fabric.links[near] and is_endpoint(near):
                continue  # reported as an absent endpoint
            if self.fabric.tier[near] == 1 and all(self.fabric.tier[k.far] != 1 for k in links):
                repair = ConnectUplinks(len(links), tuple(map(_ports_of, links)), planned=True)
                yield too_few_uplinks(self.fabric, near, len(self.fabric.uplinks(near)), repair, "fail")
                continue
            for target, group in _by_place(links).items():
                places = abridge(dict.fromkeys(link.far_place for link in group))
                summary = f"{target} lacks {len(group)} of its planned cables, to {places}"
                members = self.fabric.endpoints([near])
                action = "connect or reseat it, and check that both its ports are enabled"
                yield Finding("missing", target, "fail", summary, action, endpoints=members)

    def all_notes(self) -> Iterator[str]:
        """Yield how the two were matched, and what the fabric has beyond the plan."""
        yield from self.notes
        matched = set(self.names.values())
        if extra := [label for label in self.fabric.topology.labels if label not in matched]:
            extra.sort(key=lambda label: natural_key(self.fabric.rail_of[label]))
            yield f"Not in the plan: {abridge(extra)}."
        if self._unmatched and not self._pooled:
            yield f"Switches that are not in the plan: {abridge(sorted(self._unmatched, key=natural_key))}."
        cables = (self.fabric.topology.cables[i] for i in sorted(self._free))
        if more := [f"{c.a} to {c.b}" for c in cables if c.a in matched and c.b in matched]:
            yield f"Cables beyond the plan's ({len(more)}): {abridge(dict.fromkeys(more), 3)}."


def _on_other_port(planned: Link, found: Link) -> bool:
    known = planned.far_port and found.far_port and planned.far != ANY_SWITCH
    return bool(known) and port(planned.far_port) != port(found.far_port)


def _ports_of(link: Link) -> tuple[Port, Port]:
    return Port(link.near, link.near_port), Port("" if link.far == ANY_SWITCH else link.far, link.far_port)


def _by_place(links: Sequence[Link]) -> dict[str, list[Link]]:
    groups = defaultdict(list)
    for link in links:
        groups[link.near_place].append(link)
    return groups


def match_endpoints(fabric: Cabling, plan: Cabling, notes: list[str]) -> dict[str, str]:
    """Return the fabric's label for each of the plan's endpoints that it has."""
    nodes = match_hosts(plan.rails_of, fabric.rails_of)
    by_guid = {e.guid.lower(): e.label for e in fabric.topology.endpoints if e.guid}
    by_name = {(e.node, name): e.label for e in fabric.topology.endpoints for name in _own_names(e)}
    by_rail = {(e.node, e.rail.lower()): e.label for e in fabric.topology.endpoints}
    rails = _match_rails(fabric, plan, notes)
    matched: dict[str, str] = {}
    taken: set[str] = set()

    def by_own_name(e: Endpoint) -> str | None:
        return next(filter(None, (by_name.get((nodes.get(e.node, ""), n)) for n in _own_names(e))), None)

    for find in (
        by_own_name,
        lambda e: by_rail.get((nodes.get(e.node, ""), rails.get(e.rail, e.rail).lower())),
        lambda e: by_guid.get((e.guid or "").lower()),
    ):
        for endpoint in plan.topology.endpoints:
            if endpoint.label not in matched and (label := find(endpoint)) and label not in taken:
                matched[endpoint.label] = label
                taken.add(label)
    return matched


def _own_names(endpoint: Endpoint) -> list[str]:
    """Return what the host calls an endpoint's NIC. An unidentified adapter is known by its GUID alone."""
    return [] if is_anonymous(endpoint.node) else [name.lower() for name in endpoint.nics or (endpoint.rail,)]


def _match_rails(fabric: Cabling, plan: Cabling, notes: list[str]) -> dict[str, str]:
    """Return the fabric's rail for each of the plan's that it spells differently."""
    ours = {rail.lower() for rail in fabric.topology.rails}
    aliases = Counter((nic, e.rail) for e in fabric.topology.endpoints for nic in e.nics)
    alias = {nic: rail for (nic, rail), _ in reversed(aliases.most_common())}
    strange = [rail for rail in plan.topology.rails if rail.lower() not in ours]
    rails = {rail: alias[rail] for rail in strange if rail in alias}
    if len(strange) == len(plan.topology.rails) and not rails:
        usual = sorted(fabric.usual_rails, key=natural_key)
        if len(strange) in (1, len(usual)):
            rails = dict(zip(sorted(strange, key=natural_key), usual, strict=False))
    if rails:
        pairs = ", ".join(f"{theirs} is {rail}" for theirs, rail in list(rails.items())[:16])
        notes.append(f"The plan names its rails differently. It was assumed that {pairs}.")
    return rails


def match_switches(
    fabric: Cabling, plan: Cabling, endpoints: Mapping[str, str], notes: list[str]
) -> dict[str, str]:
    """Return the fabric's name for the plan's switches: by name or GUID, and leaves also by their hosts."""
    ours = [switch for switch in fabric.topology.switches if not switch.assumed]
    keys = {key: switch.name for switch in reversed(ours) for key in _keys(switch)}
    # A layout's names are made up, so a site's own `leaf1` is not the layout's `leaf1`.
    made_up = "leaf0" in plan.links and "leaf0" not in keys and not set(fabric.switches) <= set(plan.switches)
    matched = {} if made_up else match_hosts(plan.switches, fabric.switches)
    taken = set(matched.values())
    named = () if made_up else plan.topology.switches
    for switch in named:
        name = next((keys[key] for key in _keys(switch) if key in keys and keys[key] not in taken), None)
        if name and switch.name not in matched and not switch.assumed:
            matched[switch.name] = name
            taken.add(name)
    votes = Counter(
        (planned.far, found.far)
        for label, ours_label in endpoints.items()
        for planned in plan.links[label]
        for found in fabric.links[ours_label]
        if not (is_endpoint(planned.far) or is_endpoint(found.far))
        and planned.far not in matched
        and found.far not in taken
    )
    for (planned, found), _ in votes.most_common():
        if planned not in matched and found not in taken:
            matched[planned] = found
            taken.add(found)
    if votes:
        notes.append("The plan names its switches differently, so leaves were matched by their hosts.")
    return matched


def _keys(switch: Switch) -> Sequence[str]:
    return [key.lower() for key in (switch.name, switch.guid, switch.description) if key]


def match_unnamed(
    fabric: Cabling, plan: Cabling, names: Mapping[str, str], notes: list[str]
) -> dict[str, str]:
    """Take an adapter of an unidentified host for the endpoint that is planned on its port."""
    taken = set(names.values())
    on_port = {
        (link.far, port(link.far_port)): link.near
        for endpoint in fabric.topology.endpoints
        if is_anonymous(endpoint.node) and endpoint.label not in taken
        for link in fabric.links[endpoint.label][:1]
        if link.far_port
    }
    matched = {}
    for label in (label for label in plan.topology.labels if label not in names):
        for link in plan.links[label][:1]:
            if found := on_port.pop((names.get(link.far, ""), port(link.far_port)), None):
                matched[label] = found
    if matched:
        notes.append(
            f"Adapters with no host name are on the ports of {abridge(matched)}, and were taken for them."
        )
    return matched


def port(name: str | None) -> str | None:
    """Return a port's name in one spelling: `P07`, `port 7` and `7` are the same."""
    if name is None:
        return None
    number = name.lower().removeprefix("port").removeprefix("p").strip()
    return number.lstrip("0") if number.isdigit() else in_full(name).lower()
