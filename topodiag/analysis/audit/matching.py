"""Find a plan's endpoints and switches in the fabric, which may spell them differently."""

from collections import Counter
from collections.abc import Mapping, Sequence

from topodiag.analysis.audit.cabling import Cabling
from topodiag.hostrange import abridge, match_hosts, natural_key
from topodiag.importers.wiring.assemble import is_anonymous
from topodiag.topology.model import Endpoint, Switch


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
    for switch in plan.topology.switches if not made_up else ():
        name = next((keys[key] for key in _keys(switch) if key in keys and keys[key] not in taken), None)
        if name and switch.name not in matched and not switch.assumed:
            matched[switch.name] = name
            taken.add(name)
    votes = Counter(
        (planned.far, found.far)
        for label, ours_label in endpoints.items()
        for planned in plan.links[label]
        for found in fabric.links[ours_label]
        if "/" not in planned.far + found.far and planned.far not in matched and found.far not in taken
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
    return number.lstrip("0") if number.isdigit() else name.lower()
