"""What steered rounds showed, in the terms of the given topology, and beside what hashed rounds lost.

The diagnosis works on a `TracedFabric`, whose cables need not be the topology's one for one. A finding keeps
its own name, which may be an address. It marks as weak only the cables that it surely lies in.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from topodiag.analysis.diagnosis.tables_fit import TablesFit
from topodiag.analysis.result import BandwidthTable, Flows, LinkStatus, PartSet
from topodiag.arrays import Bools, Ints, highest, lowest, row_of_highest, total
from topodiag.core.findings import Finding, lies_in_trunks
from topodiag.hostrange import abridge
from topodiag.messages import counted
from topodiag.topology.fabric import Crosses, Fabric, cable_name, cable_names
from topodiag.topology.traced import TracedFabric

_NAMED = 6
_AS_DEEP = 0.15
"""A loss that hashed flows show may be this much deeper than that of the part behind it."""


def _may_be(fabric: TracedFabric, cables: Sequence[int]) -> Ints:
    """Return the given cables that some of the traced ones could be."""
    kin = fabric.wiring.kin[list(cables)]
    return np.flatnonzero(np.isin(fabric.wiring.given_kin, kin[kin >= 0]))


def reach_of(fabric: TracedFabric, finding: Finding) -> Finding:
    """Return a finding with all the given cables that it could lie in."""
    return replace(finding, cables=tuple(_may_be(fabric, finding.cables).tolist()))


def given_finding(fabric: TracedFabric, finding: Finding) -> Finding:
    """Return a finding with the given cables in place of the traced ones; with none if they are not known."""
    wiring, own, given = fabric.wiring, list(finding.cables), reach_of(fabric, finding)
    if not lies_in_trunks(fabric, finding):
        return given
    kin = wiring.kin[own]
    if kin.min() < 0 or np.count_nonzero(np.isin(wiring.kin, kin)) > len(own):
        line = "The topology does not have this address. `ip route` or the switches' configurations place it."
        return replace(finding, cables=(), endpoints=(), evidence=(*finding.evidence, line))
    if finding.kind == "cable" and len(given.cables) > 1:
        names = dict.fromkeys((*finding.candidates, *cable_names(fabric.given, np.array(given.cables))))
        return replace(given, candidates=tuple(names), confirmed=False)
    return given


def given_links(fabric: TracedFabric, links: BandwidthTable) -> BandwidthTable:
    """Give each given cable the worst reading of those that it could be."""
    kin, given_kin = fabric.wiring.kin + 1, fabric.wiring.given_kin + 1
    size = int(given_kin.max(initial=0)) + 1
    share = np.nan_to_num(links.measured / links.expected, nan=-1)
    row = np.where(given_kin > 0, row_of_highest(kin, -share, size)[given_kin], -1)
    worst, least = (extreme(kin, links.status, size)[given_kin] for extreme in (highest, lowest))
    several = total(given_kin, None, size)[given_kin] > 1
    status = np.where(
        worst > LinkStatus.OK, np.where(several & (least < worst), LinkStatus.SUSPECT, worst), least
    )
    status = np.where(
        several & _any(fabric, fabric.wiring.bundled), status.clip(max=LinkStatus.SUSPECT), status
    )
    measured, expected = (np.append(column, np.nan)[row] for column in (links.measured, links.expected))
    return BandwidthTable(measured, expected, np.where(row >= 0, status, 0).astype(np.uint8))


def _any(fabric: TracedFabric, chosen: Bools) -> Bools:
    return np.isin(fabric.wiring.given_kin, fabric.wiring.kin[chosen])


def given_parts(fabric: TracedFabric, verified: PartSet) -> PartSet:
    """Return the given parts that are verified, whichever of the traced ones they are."""
    given, n = fabric.given, fabric.n_endpoints
    cables = fabric.given_with_all(verified.cables) & given.between_switches
    place = {name: i for i, name in enumerate(fabric.names[n:])}
    own = np.array([place.get(name, -1) for name in given.names[n:]], int)
    switches = np.r_[verified.endpoints, np.append(verified.switches, False)[own]]
    switches[given.cable_a[cables]] = switches[given.cable_b[cables]] = True
    leaves = given.tiers[0]
    uplinks = total(leaves.near, ~cables[leaves.cable], len(switches)) == 0
    described = ~given.assumed[n:]
    return PartSet(verified.endpoints, switches[n:] & described, uplinks[n:] & described, cables)


def unused_uplinks(fabric: TracedFabric) -> list[Finding]:
    """Return the findings on uplinks that the switches route around: one for each leaf, or one for all."""
    given, n_unused, leaves = fabric.given, fabric.n_unused, fabric.given.tiers[0]
    n_uplinks, short = np.bincount(leaves.near, minlength=len(n_unused)), np.flatnonzero(n_unused)
    unreached = np.isin(leaves.cable, fabric.unreached)

    def finding(kind: str, target: str, own: Ints) -> Finding:
        cables = leaves.cable[unreached & np.isin(leaves.near, own)]
        count, size = int(n_unused[own].sum()), int(n_uplinks[own].sum())
        names = tuple(dict.fromkeys(cable_names(given, cables[:_NAMED])))
        which = "among " * (len(cables) > count) + ", ".join(names) + " and more" * (len(cables) > _NAMED)
        return Finding(
            kind,
            target,
            "fail" if kind == "switch" or count > (1 - given.topology.marks.peer_fail) * size else "warn",
            f"No traced route takes {count:,} of the {counted(size, 'uplink')} of "
            f"{abridge(given.names[leaf] for leaf in own)}, so they carry nothing.",
            "Read their link state and routing sessions, and the switches' limit on equal-cost paths.",
            ratio=0 if kind == "switch" else 1 - count / size,
            evidence=(f"They are {which}.",),
            candidates=names if len(cables) > count else (),
            endpoints=tuple(np.flatnonzero(np.isin(given.leaf_of, own)).tolist()),
            cables=tuple(cables.tolist()),
        )

    tested, spines = np.unique(given.leaf_of[fabric.traces.src]), np.unique(leaves.far[unreached])
    if (
        len(short) > 1
        and len(spines) == 1
        and unreached[(leaves.far == spines[0]) & np.isin(leaves.near, tested)].all()
    ):
        return [finding("switch", given.names[spines[0]], short)]
    if 2 * len(short) > max(len(tested), 2):
        return [finding("cluster", given.topology.name, short)]
    return [finding("uplinks", given.names[leaf], np.array([leaf])) for leaf in short.tolist()]


def explains(fabric: Fabric, steered: Finding, hashed: Finding) -> bool:
    """Tell whether a fault between switches, with its `reach_of`, is behind what hashed flows showed."""
    if (
        steered.ratio is None
        or hashed.ratio is None
        or (steered.severity, hashed.severity) == ("warn", "fail")
    ):
        return False
    # Hashed flows may have shared the slow cable with another.
    deep = steered.ratio <= (1 if hashed.confirmed else 2) * hashed.ratio * (1 + _AS_DEEP)
    if lies_in_trunks(fabric, hashed):
        return deep and not set(steered.cables).isdisjoint(hashed.cables)
    leaves = fabric.leaf_of[list(hashed.endpoints)]
    across = hashed.kind == "path" and (np.ptp(leaves) > 0 or fabric.assumed[leaves].all())
    return bool(across and deep and not set(steered.endpoints).isdisjoint(hashed.endpoints))


def cost_to(flows: Flows, finding: Finding, transport: str) -> Iterator[str]:
    """Say what the hashed flows that could cross a faulty part got, and what the others did."""
    across = ~flows.retest & np.isin(flows.crosses, (Crosses.SPINE, Crosses.NETWORK)) & (flows.expected > 0)
    out, into = (np.isin(end, finding.endpoints) for end in (flows.src, flows.dst))
    ways = {"tx": out & ~into, "rx": into & ~out}
    near = ways.get(finding.direction or "", out ^ into) if finding.kind != "switch" else out | into
    if (own := across & near).any():
        shares = (
            flows.gbytes_per_s[rows].sum() / flows.expected[rows].sum() for rows in (own, across & ~near)
        )
        line = (
            f"Left to the hash over {transport}, the {counted(int(own.sum()), 'flow')} that could cross it "
        )
        line += f"got {next(shares):.0%} of what was expected"
        yield line + (f", and the others {next(shares):.0%}." if (across & ~near).any() else ".")


def notes_on_traces(fabric: Fabric, fit: TablesFit, transport: str) -> Iterator[str]:
    """Say what became of the traces. `fabric` is the one that the flows were analyzed on."""
    if not isinstance(fabric, TracedFabric):
        yield f"The traces were set aside, and test no single cable between switches: {fit.misfit}."
        return
    if fit.borne_out:
        yield f"Flows over {transport} kept to their traced routes, so each cable was tested by itself."
    else:
        yield (
            f"Flows over {transport} were steered by traces, but none could be shown to share a cable as "
            "those say, so they confirm nothing."
        )
    if fabric.wiring.bundled.any():
        yield (
            "Parallel cables look alike, since the switches do not answer from the port of entry, so none of "
            "them is verified. On Linux, set net.ipv4.icmp_errors_use_inbound_ifaddr to 1."
        )
    elif len(unreached := fabric.unreached):
        yield (
            f"The traces leave {counted(len(unreached), 'cable')} between switches not verified, such as "
            f"{cable_name(fabric.given, int(unreached[0]))}: some are down, silent or never chosen."
        )
    if fabric.unnamed:
        yield (
            f"{len(fabric.unnamed):,} of the switches go by an address that the topology does not have. Give "
            "it `a_address` and `b_address` to see your own names."
        )
