"""Faults to put into a modelled fabric, and what they leave of each cable."""

import difflib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from topodiag.arrays import Bools, Floats, Ints
from topodiag.errors import InputError
from topodiag.topology.fabric import Fabric, cable_ends, cable_name

_AT_HOSTS = ("endpoint", "node", "nvlink", "rail", "cluster")
_AT_SWITCHES = ("switch", "leaf", "spine", "uplinks", "uplink", "cable", "trunk")
_OTHER_NAMES = {"nic": "endpoint", "host": "node"}
KINDS = (*_AT_HOSTS, *_AT_SWITCHES, *_OTHER_NAMES)
_CHOSEN_TIER = {"switch": 1, "spine": 2}
"""Where a fault that names no switch goes. At most loads, one in a higher tier has no effect."""
_FORM = re.compile(
    r"(?P<kind>\w+)(?::(?P<target>.+?))?(?:=(?P<share>[^=,@]*)(?:@(?P<duty>[^=,]*))?)?(?:,(?P<way>tx|rx|both))?"
)
_EXAMPLE = "write KIND[:TARGET][=SHARE][,tx|rx], such as endpoint:gpu007/mlx5_3=50%,tx"


@dataclass(frozen=True)
class Fault:
    """A part that has `share` of its bandwidth left.

    `leaf` is a switch of the first tier, and `spine` any above it.
    `uplinks` is all of a leaf's, and `uplink` one of them: the next one each time it is repeated.
    `nvlink` is that of a node, or of one endpoint's GPU. `trunk` is all the cables between two switches,
    named as `leaf0+spine1`. `cable` is one between switches, named as in a finding or by one end: `leaf0:33`.
    """

    kind: str
    target: str | None = None
    """None leaves the choice to `choose_targets`."""
    share: float = 0.5
    """0 drops all traffic silently."""
    direction: str = "both"
    """`tx` is traffic that leaves the part."""
    down: bool = False
    """Its cables have no link, so that switches route around them."""
    duty: float = 1
    """The chance that it is there in any one round."""

    def __str__(self) -> str:
        share = "down" if self.down else f"{100 * self.share:.4g}%" if self.share else "dead"
        share += f"@{100 * self.duty:.4g}%" if self.duty < 1 else ""
        target = "" if self.target is None else f":{self.target}"
        return f"{self.kind}{target}={share}{'' if self.direction == 'both' else ',' + self.direction}"


class Health(NamedTuple):
    """The share of its line rate that each link has left."""

    a_to_b: Floats
    b_to_a: Floats
    linked: Bools
    """These three are by cable, and the others by endpoint."""
    nvlink_tx: Floats
    nvlink_rx: Floats


def parse_fault(text: str) -> Fault:
    """Read `KIND[:TARGET][=SHARE[@OFTEN]][,tx|rx]`."""
    found = _FORM.fullmatch(text) if len(text) < 1000 else None
    if not found:
        raise InputError(f"{text[:80]!r} is not a fault", _EXAMPLE)
    kind = found["kind"].lower()
    if kind not in KINDS:
        raise InputError(f"unknown kind of fault {found['kind']!r}", f"choose from {', '.join(KINDS)}")
    word = "0.5" if found["share"] is None else found["share"]
    if word == "down" and found["way"] in ("tx", "rx"):
        raise InputError("a link is down in both directions or in none", f"use =dead,{found['way']}")
    duty = _share(found["duty"]) if found["duty"] is not None else 1
    kind = _OTHER_NAMES.get(kind, kind)
    return Fault(kind, found["target"], _share(word), found["way"] or "both", word == "down", duty)


def _share(word: str) -> float:
    if word in ("dead", "down"):
        return 0
    if re.fullmatch(r"(\d+\.?\d*|\.\d+)%?", word):
        share = float(word[:-1]) / 100 if word.endswith("%") else float(word)
        if share <= 1:
            return share
    raise InputError(f"{word!r} is not a share of bandwidth left", "write 0.5, 50%, dead or down")


def targets_of(fabric: Fabric, kind: str) -> Sequence[str]:
    """Return the names of all the parts that can have this kind of fault."""
    topology = fabric.topology
    if kind in ("node", "nvlink"):
        return list(dict.fromkeys(endpoint.node for endpoint in topology.endpoints))
    if kind in ("endpoint", "rail", "cluster"):
        return {"endpoint": topology.labels, "rail": topology.rails, "cluster": [topology.name]}[kind]
    if kind == "switch":
        return [switch.name for switch in topology.switches]
    if kind in ("leaf", "spine"):
        own = fabric.tier == 1 if kind == "leaf" else fabric.tier > 1
        return [fabric.names[vertex] for vertex in np.flatnonzero(own)]
    if kind == "cable":
        return [cable_name(fabric, cable) for cable in np.flatnonzero(fabric.between_switches).tolist()]
    if kind == "trunk":
        return list(dict.fromkeys(_trunk_names(fabric)[fabric.between_switches].tolist()))
    ends = np.r_[fabric.cable_a, fabric.cable_b][np.tile(fabric.between_switches, 2)]
    return [fabric.names[vertex] for vertex in np.unique(ends[fabric.tier[ends] == 1])]


def choose_targets(fabric: Fabric, faults: Sequence[Fault], seed: int) -> list[Fault]:
    """Give each fault that names no part one at random, and no part twice while others are left."""
    rng = np.random.default_rng(seed)
    chosen = list(faults)
    for i, fault in enumerate(faults):
        if fault.target is None:
            names = targets_of(fabric, fault.kind)
            if tier := _CHOSEN_TIER.get(fault.kind):
                names = [fabric.names[vertex] for vertex in np.flatnonzero(fabric.tier == tier)]
            if not names:
                raise InputError(f"this fabric has no {fault.kind}", "choose another fault or fabric")
            taken = {other.target for other in chosen}
            free = [name for name in names if name not in taken] or names
            chosen[i] = replace(fault, target=free[int(rng.integers(len(free)))])
    return chosen


def health_with(fabric: Fabric, faults: Sequence[Fault]) -> Health:
    """Apply faults that all have a target. Where two meet on one link, their shares multiply."""
    cables, endpoints = len(fabric.cable_a), fabric.n_endpoints
    health = Health(
        np.ones(cables), np.ones(cables), np.ones(cables, bool), np.ones(endpoints), np.ones(endpoints)
    )
    uplinks_taken: Counter[str | None] = Counter()
    for fault in faults:
        inside = np.zeros(len(fabric.names), bool)
        cable, end = _cable(fabric, fault.target or "") if fault.kind == "cable" else (None, None)
        inside[_vertices(fabric, fault) if cable is None else end] = True
        tx = fault.share if fault.direction != "rx" else 1
        rx = fault.share if fault.direction != "tx" else 1
        if fault.kind == "nvlink":
            health.nvlink_tx[inside[:endpoints]] *= tx
            health.nvlink_rx[inside[:endpoints]] *= rx
            continue
        hit: Ints = np.flatnonzero(inside[fabric.cable_a] | inside[fabric.cable_b])
        if fault.kind in ("uplinks", "uplink"):
            hit = hit[fabric.between_switches[hit]]
        if fault.kind == "trunk":
            hit = np.flatnonzero(_trunk_names(fabric) == fault.target)
        if cable is not None:
            hit = np.array([cable])
        if fault.kind == "uplink":
            hit = hit[[uplinks_taken[fault.target] % len(hit)]]
            uplinks_taken[fault.target] += 1
        at_a, at_b = inside[fabric.cable_a[hit]], inside[fabric.cable_b[hit]]
        health.a_to_b[hit] *= np.minimum(np.where(at_a, tx, 1), np.where(at_b, rx, 1))
        health.b_to_a[hit] *= np.minimum(np.where(at_b, tx, 1), np.where(at_a, rx, 1))
        health.linked[hit] &= not fault.down
    return health


def _cable(fabric: Fabric, target: str) -> tuple[int, int]:
    """Return the cable that has the ends named, and the switch that is named first."""
    named, between = target.replace("+", " ").split(), np.flatnonzero(fabric.between_switches)
    first = named[0].rpartition(":")[0] or named[0] if named else ""
    vertex = fabric.names.index(first) if first in fabric.names else -1
    own = between[(fabric.cable_a[between] == vertex) | (fabric.cable_b[between] == vertex)].tolist()
    for cable in own:
        if set(named) <= set(cable_ends(fabric, cable)):
            return cable, vertex
    if not len(between):
        raise InputError("this fabric has no cable between switches", "choose another fault or fabric")
    example = cable_ends(fabric, own[0] if own else int(between[0]))[0]
    raise InputError(f"{target!r} is no cable between switches", f"name one by an end, such as {example}")


def _trunk_names(fabric: Fabric) -> NDArray[np.str_]:
    return np.array([f"{cable.a}+{cable.b}" for cable in fabric.topology.cables], str)


def _vertices(fabric: Fabric, fault: Fault) -> Ints:
    """Return the endpoints or the switch that a fault lies in."""
    topology, kind, target = fabric.topology, fault.kind, fault.target or ""
    if kind in ("endpoint", "nvlink") and target in topology.index:
        return np.array([topology.index[target]])
    names = targets_of(fabric, kind)
    if not names:
        raise InputError(f"this fabric has no {kind}", "choose another fault or fabric")
    if target not in names:
        near = difflib.get_close_matches(target, names[:5000], 1) or names
        raise InputError(f"{target!r} cannot have a fault of kind {kind}", f"name a part such as {near[0]}")
    if kind == "trunk":
        return np.asarray(fabric.cable_a[_trunk_names(fabric) == target][:1])
    if kind == "cluster":
        return np.arange(len(fabric.names))
    if kind == "rail":
        return np.flatnonzero(fabric.rail_of == topology.rails.index(target))
    if kind in ("node", "nvlink"):
        return np.flatnonzero(fabric.node_of == [node.name for node in topology.nodes].index(target))
    return np.array([fabric.names.index(target)])
