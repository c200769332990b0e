"""What verified each part of a sign-off: traffic, counters, or an audit of the fabric as built."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from topodiag.analysis.clearing import LaterRun
from topodiag.analysis.requirement import Reach, Requirement
from topodiag.analysis.result import LinkStatus, PartSet, Result
from topodiag.analysis.verified import with_states
from topodiag.arrays import Bools, Ints
from topodiag.topology.fabric import Fabric, cables_in
from topodiag.topology.model import Topology

Means = Literal["traffic", "counters", "audit"]
PartsOfAKind = Literal["endpoints", "switches", "cables between switches"]
_MEANS: tuple[Means | None, ...] = (*get_args(Means), None)
_TRAFFIC, _COUNTERS, _AUDIT, _NOTHING, _FAILED = range(5)
_ERRORS = ("symbol errors", "receive errors", "bit error rate")


@dataclass(frozen=True)
class Verified:
    """How many parts of one kind were verified by one means; by nothing, if `by` is None."""

    kind: PartsOfAKind
    by: Means | None
    count: int


def who_verified(joined: Result, runs: Sequence[Result]) -> tuple[Result, tuple[Verified, ...]]:
    """Return a sign-off's result with each part's state, and count the parts by the best evidence on each.

    The runs, the earliest first, have only their open findings. A part that has failed is not counted.
    """
    fabric = Fabric(joined.topology)
    n, near = fabric.n_endpoints, np.minimum(fabric.cable_a, fabric.cable_b)
    of_endpoint, of_cable = _best_evidence(fabric, runs)
    # A host's cable is a part of its endpoint, and a switch is verified as well as the best of its cables.
    at_host = near < n
    np.minimum.at(of_endpoint, near[at_host], np.where(of_cable == _COUNTERS, _COUNTERS, _FAILED)[at_host])
    of_cable[at_host] = of_endpoint[near[at_host]]
    of_vertex = np.full(len(fabric.names), _FAILED)
    np.minimum.at(of_vertex, np.r_[fabric.cable_a, fabric.cable_b], np.tile(of_cable, 2))
    of_switch = np.where(fabric.assumed, _FAILED, of_vertex)[n:]
    of_switch[_by_traffic(fabric, runs, "switches")] = _TRAFFIC
    of_trunk = np.where(fabric.between_switches & fabric.described, of_cable, _FAILED)

    counts = [
        Verified(kind, _MEANS[code], count)
        for kind, codes in zip(get_args(PartsOfAKind), (of_endpoint, of_switch, of_trunk), strict=True)
        for code, count in sorted(Counter(codes[codes != _FAILED].tolist()).items())
    ]
    leaves, of_uplinks = fabric.tiers[0], np.full(len(of_switch), _TRAFFIC)
    np.maximum.at(of_uplinks, leaves.near - n, of_trunk[leaves.cable])
    of_uplinks[_by_traffic(fabric, runs, "uplinks") & (of_uplinks == _NOTHING)] = _TRAFFIC
    codes = of_endpoint, of_switch, of_uplinks, of_trunk
    verified, failed = PartSet(*(of < _NOTHING for of in codes)), PartSet(*(of == _FAILED for of in codes))
    return with_states(joined, fabric, verified, failed), tuple(counts)


def _by_traffic(fabric: Fabric, runs: Sequence[Result], column: Literal["switches", "uplinks"]) -> Bools:
    """Tell which switches, or whose uplinks, traffic verified as a whole, if not cable by cable."""
    names = {
        run.topology.switches[switch].name
        for run in runs
        if run.coverage.verified and len(run.flows.src)
        for switch in np.flatnonzero(getattr(run.coverage.verified, column)).tolist()
    }
    return np.array([switch.name in names for switch in fabric.topology.switches], bool)


def _best_evidence(fabric: Fabric, runs: Sequence[Result]) -> tuple[Ints, Ints]:
    """Return the best means that verified each endpoint, and each cable."""
    cluster, n = fabric.topology, fabric.n_endpoints
    # A column for each endpoint, one for each cable, and one for all that the cluster lacks.
    shown = np.zeros((_FAILED + 1, n + len(cluster.cables) + 1), bool)
    shown[_NOTHING] = True
    for run in runs:
        own, cables = len(run.topology.endpoints), cables_in(run.topology, cluster)
        ends = np.array([cluster.index.get(label, -1) for label in run.topology.labels], int)
        place = np.r_[ends, np.where(cables < 0, -1, n + cables)]
        verified = run.coverage.verified or PartSet.empty(run.topology)
        healthy = np.r_[verified.endpoints, run.links.status == LinkStatus.OK]
        for finding in run.findings:
            named = finding.endpoints if finding.traits.part in ("endpoint", "node", "port") else ()
            parts = np.array([*named, *(own + cable for cable in finding.cables)], int)
            if finding.severity == "fail":
                shown[_FAILED, place[parts]] = True
            elif finding.ratio and not finding.candidates:  # it was measured, and is not slow enough to fail
                # Of several cables, though, it does not say which carried the traffic.
                healthy[parts if len(finding.cables) == 1 else parts[parts < own]] = True
        if run.launch.command == "audit":
            need = Requirement(cluster, tuple(range(n)), Reach.AUDIT, may_be_incomplete=True)
            shown[_AUDIT, list(LaterRun(run, cluster).verifies(need))] = True
            shown[_AUDIT, n:-1] = _as_built(cluster, run, shown[_AUDIT, n:-1])
        elif run.load_seconds.any() or len(run.flows.src):  # an idle link counts few errors
            shown[_TRAFFIC, place[healthy]] = True
            for read in (read for subject, read in run.watched_cables.items() if subject in _ERRORS):
                shown[_COUNTERS, place[own:][read]] = True
    best = np.where(shown[_FAILED], _FAILED, shown.argmax(axis=0))
    return best[:n], best[n:-1]


def _as_built(cluster: Topology, audit: Result, before: Bools) -> Bools:
    """Tell which cables between switches an audit found, as many and as fast as the cluster has them.

    A dump may have other names for its switches, and those are then only counted. Where it lists neither of a
    cable's switches, an earlier audit stands.
    """
    ours, theirs = (
        {switch.name.casefold() for switch in each.switches} for each in (cluster, audit.topology)
    )
    shared = ours & theirs
    planned, built = (_bundles(each, shared) for each in (cluster, audit.topology))
    # What an open finding says is missing or wrong at a switch is failed, and may be waived.
    at_fault = {f.part(audit.topology).device.casefold() for f in audit.findings if f.severity == "fail"}
    found = before.copy()
    for ends, cables in planned.items():
        least = min(cluster.cables[cable].gbytes_per_s or 0 for cable in cables)
        fast = sum((audit.topology.cables[cable].gbytes_per_s or least) >= least for cable in built[ends])
        enough = fast >= len(cables) or bool(ends & at_fault)
        found[cables] = enough if ends else found[cables] | enough
    return found


def _bundles(topology: Topology, known: set[str]) -> defaultdict[frozenset[str], list[int]]:
    """Return the cables between switches, by those of their switches that are `known`."""
    bundles = defaultdict(list)
    for number, cable in enumerate(topology.cables):
        if cable.a not in topology.index and cable.b not in topology.index:
            bundles[frozenset(known & {cable.a.casefold(), cable.b.casefold()})].append(number)
    return bundles
