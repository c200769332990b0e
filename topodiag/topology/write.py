"""Write a topology as short YAML that loads back equal.

Names are folded into ranges, and a regular fabric is written as its layout.
"""

import itertools
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from topodiag.errors import InputError
from topodiag.hostrange import escape, fold
from topodiag.messages import printable
from topodiag.textfile import collector_paused
from topodiag.topology.layout import Arrangement, Layout, wire_layout, wire_undescribed
from topodiag.topology.load import VERSION, literal
from topodiag.topology.model import Cable, Contract, Endpoint, LinkLimits, Marks, Switch, Topology
from topodiag.units import format_line_rate

_Devices = tuple[tuple[str, ...], tuple[str, ...]]


# Text that no YAML reader takes for a number, a date, a Boolean or a null.
_PLAIN = re.compile(r"[A-Za-z_][A-Za-z0-9_./-]*|0|[1-9][0-9]{0,17}|[0-9][0-9.]*[GM]")
_RESERVED = frozenset(("null", "true", "false", "yes", "no", "on", "off", "y", "n"))


@collector_paused()
def dump_topology(topology: Topology) -> str:
    """Return the YAML for a topology, with its notes as comments."""
    addresses = {switch.name: list(switch.addresses) for switch in topology.switches if switch.addresses}
    topology = replace(topology, switches=tuple(replace(each, addresses=()) for each in topology.switches))
    layout = _find_layout(topology)
    speed = layout.gbytes_per_s if layout else _usual_speed(topology)
    nvlink = topology.nvlink_gbytes_per_s
    devices = _usual_devices(topology.endpoints)
    fabric = [
        *_key("routing", None if topology.routing == "unknown" else topology.routing),
        *(_layout_lines(layout) if layout else _wiring_lines(topology, speed)),
        *(["addresses:"] if addresses else []),
        *(f"  {_flow(name)}: {_flow(own)}" for name, own in addresses.items()),
    ]
    lines = [
        *(f"# {line}" for note in topology.notes for line in textwrap.wrap(printable(note), 108)),
        *_key("version", VERSION),
        *_key("name", topology.name),
        *_host_lines(topology, devices),
        *_key("speed", speed and format_line_rate(speed)),
        *_key("nvlink_speed", nvlink and f"{nvlink!r} GB/s"),
        *_key("marks", _changed(topology.marks)),
        *_key("link_health", _changed(topology.link_health)),
        *_key("contract", _contract_entry(topology.contract)),
        *(["fabric:", *(f"  {line}" for line in fabric)] if fabric else []),
        *_items("endpoints", _endpoint_entries(topology.endpoints, devices)),
    ]
    return "\n".join(lines) + "\n"


def _key(key: str, value: object) -> list[str]:
    return [] if value is None else [f"{key}: {_flow(value)}"]


def _items(key: str, items: Iterable[object]) -> list[str]:
    lines = [f"  - {_flow(item)}" for item in items]
    return [f"{key}:", *lines] if lines else []


def _entry(name: str, **details: object) -> object:
    """Return just the name, unless there is more to say."""
    return {"name": name, **details} if any(value is not None for value in details.values()) else name


def _changed(thresholds: Marks | LinkLimits) -> dict[str, float] | None:
    """Return the thresholds that differ from the defaults, if any do."""
    defaults = asdict(type(thresholds)())
    return {key: value for key, value in asdict(thresholds).items() if value != defaults[key]} or None


def _contract_entry(contract: Contract) -> dict[str, Any] | None:
    """Return what a file holds under `contract`; None if the contract names nothing."""
    if contract == Contract():
        return None
    collectives = [
        {"op": c.op, "groups": c.groups, "busbw": f"{c.gbytes_per_s!r} GB/s", "size": c.size_bytes}
        for c in contract.min_busbw
    ]
    return {
        "min_bisection": contract.min_bisection and f"{contract.min_bisection!r} GB/s",
        "min_busbw": collectives or None,
        "max_latency_us": contract.max_latency_us,
        "min_burn_in": None if contract.min_burn_in_s is None else f"{contract.min_burn_in_s!r}s",
        "min_line_share": contract.min_line_share,
        "transport": contract.transport,
    }


def _usual_speed(topology: Topology) -> float | None:
    speeds = Counter(cable.gbytes_per_s for cable in topology.cables)
    return speeds.most_common(1)[0][0] if speeds else None


def _usual_devices(endpoints: Sequence[Endpoint]) -> dict[str, _Devices]:
    """Return the NICs and GPUs that each rail has on most nodes."""
    counts = Counter((endpoint.rail, (endpoint.nics, endpoint.gpus)) for endpoint in endpoints)
    return dict(key for key, _ in reversed(counts.most_common()))


def _listed(names: Sequence[str]) -> list[str]:
    """Return names as the items of a list that `expand` reads."""
    return [_escape_spaces(escape(name)) for name in names]


def _escape_spaces(text: str) -> str:
    """Keep a name such as `n1 n2` from being refused as a list that lacks its commas."""
    return text if "\\" in text else text.replace(" ", "\\ ")


def _host_lines(topology: Topology, devices: Mapping[str, _Devices]) -> list[str]:
    rails_of: dict[str, list[str]] = {node.name: [] for node in topology.nodes}
    for endpoint in topology.endpoints:
        rails_of[endpoint.node].append(endpoint.rail)
    usual = list(Counter(map(tuple, rails_of.values())).most_common(1)[0][0])

    def rail_entries(rails: Sequence[str]) -> list[object]:
        return [
            _entry(name, nics=_listed(devices[rail][0]) or None, gpus=_listed(devices[rail][1]) or None)
            for rail, name in zip(rails, _listed(rails), strict=True)
        ]

    nodes = []
    for (rack, domain, rails), group in itertools.groupby(
        topology.nodes, lambda node: (node.rack, node.nvlink_domain, rails_of[node.name])
    ):
        own = None if rails == usual else rail_entries(rails)
        for text, _ in fold([node.name for node in group], inner=True):
            text = _escape_spaces(text)
            nodes.append(_entry(text, rack=rack, nvlink_domain=domain, rails=own))
    shared = rail_entries(usual)
    return [
        *(
            _key("nodes", nodes[0])
            if len(nodes) == 1 and isinstance(nodes[0], str) and not nodes[0].isdigit()
            else _items("nodes", nodes)
        ),
        *(
            _key("rails", shared)
            if all(isinstance(rail, str) for rail in shared)
            else _items("rails", shared)
        ),
    ]


def _endpoint_entries(endpoints: Sequence[Endpoint], devices: Mapping[str, _Devices]) -> Iterator[object]:
    groups: dict[tuple[str, _Devices, str | None, str | None], list[str]] = {}
    for e in endpoints:
        if (e.nics, e.gpus) != devices[e.rail] or e.guid is not None or e.description is not None:
            groups.setdefault((e.rail, (e.nics, e.gpus), e.guid, e.description), []).append(e.label)
    for (rail, own, guid, description), labels in groups.items():
        nics, gpus = (None if a == b else _listed(a) for a, b in zip(own, devices[rail], strict=True))
        for text, _, _ in _ranges(labels):
            yield _entry(text, nics=nics, gpus=gpus, guid=guid, description=description)


def _wiring_lines(topology: Topology, speed: float | None) -> list[str]:
    if len(topology.switches) == 1 and topology.switches[0].assumed:
        undescribed = wire_undescribed(topology.name, topology.nodes, topology.endpoints, speed)
        if _same_wiring(undescribed, topology):
            return []
    links = _items("links", _link_entries(topology.cables, speed)) or ["links: []"]
    return [*_items("switches", _switch_entries(topology)), *links]


def _switch_entries(topology: Topology) -> Iterator[object]:
    """Yield the switches, unless the links alone give them, in this order."""
    ends = dict.fromkeys(end for cable in topology.cables for end in (cable.a, cable.b) if "/" not in end)
    hosts = {node.name for node in topology.nodes}
    if tuple(map(Switch, ends)) == topology.switches and hosts.isdisjoint(ends):
        return
    for (rack, guid, description, assumed), group in itertools.groupby(
        topology.switches, lambda switch: (switch.rack, switch.guid, switch.description, switch.assumed)
    ):
        for text, _, _ in _ranges([switch.name for switch in group]):
            yield _entry(text, rack=rack, guid=guid, description=description, assumed=assumed or None)


def _same_wiring(one: Topology, other: Topology) -> bool:
    return one.switches == other.switches and one.cables == other.cables


def _find_layout(topology: Topology) -> Layout | None:
    """Return the layout that gives exactly this wiring, if the first leaf and spine point to one."""
    if not topology.cables or topology.switches[:1] != (Switch("leaf0"),):
        return None
    on_first = {cable.a.partition("/")[0] for cable in topology.cables if cable.b == "leaf0"}
    uplinks = [cable for cable in topology.cables if (cable.a, cable.b) == ("leaf0", "spine0")]
    spines = sum(switch.name.startswith("spine") for switch in topology.switches)
    arrangements: tuple[Arrangement, ...] = "rail-optimized", "top-of-rack"
    all_uplinks = (len(topology.switches) - spines) * spines * len(uplinks)
    at_hosts = sum(max(len(endpoint.nics), 1) for endpoint in topology.endpoints)
    if not on_first or (spines and (not uplinks or at_hosts + all_uplinks != len(topology.cables))):
        return None
    for arrangement in arrangements:
        layout = Layout(
            topology.cables[0].gbytes_per_s,
            arrangement,
            len(on_first),
            None if topology.switches[-1].assumed else spines,
            len(uplinks) or 1,
            uplinks[0].gbytes_per_s if uplinks else None,
        )
        with suppress(InputError):  # the wrong arrangement may need more cables than any file can hold
            if _same_wiring(wire_layout(topology.name, topology.nodes, topology.endpoints, layout), topology):
                return layout
    return None


def _layout_lines(layout: Layout) -> list[str]:
    lines = [
        *_key("layout", layout.arrangement),
        *_key("nodes_per_leaf", layout.nodes_per_leaf),
        *_key("spines", layout.spines),
    ]
    if layout.spines:
        lines += _key("links_per_spine", layout.links_per_spine)
        if (uplink := layout.uplink_gbytes_per_s) != layout.gbytes_per_s:
            lines += _key("uplink_speed", format_line_rate(uplink) if uplink else "unknown")
    return lines


# Cables, folded into few `links` entries that expand to the same cables in the same order


_DETAILS = "a_port", "b_port", "label", "a_address", "b_address"


class _Fan(NamedTuple):
    """Consecutive cables from one name to a range of names, equally many to each."""

    b: str
    count_each: int
    cables: Sequence[Cable]


def _link_entries(cables: Sequence[Cable], default_speed: float | None) -> Iterator[dict[str, object]]:
    """Yield the entries for these cables."""
    for (speed, lanes, *_), alike in itertools.groupby(cables, _kind):
        rate = None if speed == default_speed else "unknown" if speed is None else format_line_rate(speed)
        for (b, count), group in itertools.groupby(_fans(list(alike)), lambda fan: fan[:2]):
            fans = list(group)
            for a, start, stop in _ranges([fan.cables[0].a for fan in fans]):
                block = [cable for fan in fans[start:stop] for cable in fan.cables]
                for entry in _block_entries(a, b, count, block):
                    yield entry | {"speed": rate, "lanes": lanes}


def _ranges(names: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Yield text that `names_in` reads, with the slice of the names that it stands for."""
    if len(names) == 1:
        yield literal(names[0]), 0, 1
        return
    start = 0
    for text, count in fold(names, inner=True):
        yield (text if count > 1 else literal(names[start])), start, start + count
        start += count


def _kind(cable: Cable) -> tuple[float | None, int | None, list[bool]]:
    return cable.gbytes_per_s, cable.lanes, [getattr(cable, key) is None for key in _DETAILS]


def _fans(cables: Sequence[Cable]) -> Iterator[_Fan]:
    bundles = (list(bundle) for _, bundle in itertools.groupby(cables, lambda cable: (cable.a, cable.b)))
    for (_, count), group in itertools.groupby(bundles, lambda bundle: (bundle[0].a, len(bundle))):
        same = list(group)
        if same[0][0].b_port is not None:  # ports on many switches in one range are hard to read and edit
            yield from (_Fan(literal(bundle[0].b), count, bundle) for bundle in same)
            continue
        for b, start, stop in _ranges([bundle[0].b for bundle in same]):
            yield _Fan(b, count, [cable for bundle in same[start:stop] for cable in bundle])


def _block_entries(a: str, b: str, count: int, block: Sequence[Cable]) -> Iterator[dict[str, object]]:
    """Yield one entry for a block, or one for each cable if its details form no range."""
    details = {}
    for key in _DETAILS:
        values = [getattr(cable, key) for cable in block]
        if values[0] is None:
            continue
        text, _, stop = next(_ranges(values[:1] if len(set(values)) == 1 else values))
        if stop < len(values) and len(set(values)) > 1:
            for cable in block:
                yield from _block_entries(literal(cable.a), literal(cable.b), 1, [cable])
            return
        details[key] = text
    yield {"a": a, "b": b, "count": count if count > 1 else None, **details}


# Values as one-line YAML. PyYAML's emitter is slow on large fabrics, and wraps lines


def _flow(value: object) -> str:
    """Return text, a number, a list or a mapping as YAML. A mapping's None values are left out."""
    if isinstance(value, str):
        return value if _PLAIN.fullmatch(value) and value.lower() not in _RESERVED else _quoted(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_flow(v)}" for key, v in value.items() if v is not None) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    return str(value).lower()


def _quoted(text: str) -> str:
    text = text.replace("\\", "\\\\").replace('"', '\\"')
    if not text.isprintable():
        text = "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)
    return f'"{text}"'
