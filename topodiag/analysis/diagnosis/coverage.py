"""What some rounds could and could not have seen."""

from collections.abc import Iterator

import numpy as np

from topodiag.analysis.diagnosis.cable_coverage import unfilled_cables
from topodiag.analysis.diagnosis.diagnose import Diagnosis
from topodiag.analysis.diagnosis.edges import Sides
from topodiag.analysis.diagnosis.sensitivity import smallest_losses
from topodiag.analysis.diagnosis.tuning import NOMINAL
from topodiag.analysis.result import Coverage
from topodiag.arrays import Bools, Floats, combine, dense, highest, total
from topodiag.hostrange import abridge
from topodiag.messages import counted
from topodiag.topology.routes.links import links_of
from topodiag.units import format_line_rate

_BY_NODE = "This transport chooses its own NICs, so it tested nodes, and not each of their rails."
_WORTH_A_NOTE = 3.0
"""The score from which a trunk's low total is mentioned, short of proof."""


def coverage_of(diagnosis: Diagnosis, sides: Sides, measured: Bools) -> Coverage:
    """Say which endpoints took part, how hard the uplinks were driven and what loss would have shown."""
    fabric, seen = diagnosis.fabric, diagnosis.seen
    launched = np.zeros(fabric.n_endpoints, bool)
    launched[list(diagnosis.launch.endpoints)] = True
    if seen.local.all():
        return Coverage(launched, measured)
    load, remarks = ({}, [_BY_NODE]) if seen.by_node.any() else _uplink_load(diagnosis)
    remarks += [*unfilled_cables(diagnosis), *shortfalls(diagnosis, sides)]
    return Coverage(launched, measured, smallest_losses(diagnosis, sides), load, tuple(remarks))


def shortfalls(diagnosis: Diagnosis, sides: Sides) -> Iterator[str]:
    """Name the endpoints that took part, but in only one direction or with only slower partners."""
    fabric = diagnosis.fabric
    took_part = np.bincount(sides.side // 2, minlength=fabric.n_endpoints) > 0
    of_line = sides.best(sides.of_line)
    if len(one_way := np.flatnonzero(took_part & np.isinf(of_line))):
        names = abridge(fabric.names[end] for end in one_way)
        yield f"Tested in one direction only: {names}; measure the pairs the other way too."
    if len(held := np.flatnonzero(np.isfinite(of_line) & (of_line < NOMINAL))):
        reached = format_line_rate(float((of_line[held] * fabric.line_gbytes_per_s[held]).min()))
        names = abridge(fabric.names[end] for end in held)
        yield f"Tested only to {reached}, the speed of slower partners: {names}; pair each with an equal."


def _uplink_load(diagnosis: Diagnosis) -> tuple[dict[str, float], list[str]]:
    fabric, links, loads = diagnosis.fabric, links_of(diagnosis.fabric), diagnosis.loads
    name = dict(zip(links.group_of.tolist(), fabric.names[fabric.n_endpoints :], strict=True))
    ends = np.array([links.tail, links.head])
    capacity = total(links.tail, links.gbytes_per_s[links.trunks], links.n_groups)
    group = ends[:, loads.link - links.first_trunk].ravel()
    slot, size = dense(combine(np.tile(loads.round, 2), 2 * group + np.repeat([0, 1], len(loads.link))))

    def peak(gbytes_per_s: Floats) -> Floats:
        most = highest(group, total(slot, np.tile(gbytes_per_s, 2), size)[slot], links.n_groups)
        return np.asarray(most / np.where(capacity > 0, capacity, np.nan))

    seen = diagnosis.seen
    used = np.zeros(links.n_groups, bool)
    used[links.port_leaf[np.isin(links.port_endpoint, np.r_[seen.src, seen.dst], kind="table")]] = True
    carried, offered = peak(loads.carried), peak(loads.offered * links.gbytes_per_s[loads.link])
    remarks = []
    if len(
        idle := np.flatnonzero(
            used & (np.bincount(links.tail, minlength=len(used)) > 0) & ~np.isin(np.arange(len(used)), group)
        )
    ):
        remarks.append(
            f"No flow crossed the uplinks of {abridge(name[leaf] for leaf in idle)}, so they are untested."
        )
    if len(spare := offered[used & np.isfinite(offered) & (offered < NOMINAL)]):
        remarks.append(
            f"The hosts could not fill the uplinks of {len(spare)} of the leaves: those are tested "
            f"only up to the load they carried, as little as {spare.min():.0%} of their line rate."
        )
    if (used & links.assumed).any():
        remarks.append("The switches are not described, so none of them, and no uplink, can be named.")
    return {name[leaf]: float(carried[leaf]) for leaf in np.flatnonzero(used & np.isfinite(carried))}, remarks


def notes_on(diagnosis: Diagnosis, sides: Sides) -> Iterator[str]:
    """Say what the figures do not."""
    seen, parts, flow = diagnosis.seen, diagnosis.scorer.parts, sides.flow
    reached = np.where(
        seen.may_have_collided[flow] & seen.under[flow],
        (seen.rate / seen.healthy)[flow],
        sides.offered / sides.of_line,
    )
    reached = sides.best(np.where((diagnosis.weak | ~diagnosis.unexplained[seen.same_as])[flow], 1, reached))
    if len(held := reached[np.isfinite(reached) & (reached < NOMINAL)]):
        yield (
            f"Shared or oversubscribed uplinks held {len(held):,} endpoints under their line rate, which "
            f"would hide a NIC with as little as {NOMINAL * held.min():.0%} of its rate; `topodiag diagnose` "
            "tests each inside its leaf."
        )
    trailing = [c.best for c in diagnosis.suspects if c.best.from_totals and c.best.score > _WORTH_A_NOTE]
    if trailing:
        names = abridge(name for hypothesis in trailing for name in parts.names(hypothesis.part))
        yield (
            f"The links of {names} carried less than they should, though chance could still explain it; "
            "`topodiag topology audit` shows whether any are down."
        )
    if count := diagnosis.pairs.recovered:
        yield (
            f"{counted(count, 'slow pair')} {'was' if count == 1 else 'were'} fine when repeated alone: "
            "congestion or a passing dip."
        )
    if unlisted := diagnosis.pairs.unlisted:
        yield f"{unlisted:,} more weak pairs are marked among the pairs, with no finding of their own."
    if len(flow) and np.isnan(seen.line[flow]).all() and np.isfinite(seen.healthy[flow]).any():
        known = np.isfinite(diagnosis.fabric.line_gbytes_per_s[sides.side // 2]).any()
        reason = "This transport is not held to the line rate" if known else "There is no line rate to go by"
        yield f"{reason}, so pairs were compared only with their like."
