"""Before the whole cluster is blamed, find out whether a setting, or our own pinning, is at fault.

This holds until traffic has once crossed the network as it should. What fails after that was working.
"""

import logging
import statistics
from collections.abc import Callable, Collection, Sequence

from topodiag.capabilities import capabilities
from topodiag.hostrange import abridge
from topodiag.journal.records import Launch, Notice
from topodiag.probe.path_check import FELL_BACK
from topodiag.runner.communicators import Group, Workers
from topodiag.runner.pair_round import PairMeasurement
from topodiag.runner.sizing import Settings
from topodiag.schedule.diagnose import Planner
from topodiag.schedule.rounds import ONE_WAY, PINNED, SITE, Round
from topodiag.topology.fabric import Fabric

_log = logging.getLogger(__name__)
NO_TRAFFIC, PINNING = "no-traffic", "pinning"
"""The kinds of notice after which more rounds across the network would show nothing."""
LARGER_CHUNKS = "larger-chunks"
"""The kind of notice after which the round is to be measured again."""
_CHUNK_VARIABLE = "NCCL_P2P_NET_CHUNKSIZE"
_LARGE_CHUNK_BYTES = 2**19
"""The most that NCCL's default buffer allows. NCCL_CHUNK_SIZE is no way round that: it corrupts data."""
_FEW_PAIRS = 4
_PAIRINGS = 3
_MOST_PAIRINGS_TRIED = 2
_CLEARLY_FASTER = 1.2
_GO_ON = (
    "Go on with --nccl-env site, which names no single NIC. `topodiag preflight` shows the NIC that each GPU "
    "was given, and the run folder's topodiag.log the variables that were overridden."
)
_RDMA_FIX = (
    "On RoCE, set NCCL_IB_GID_INDEX to the ports' RoCE v2 address (show_gids lists them) or unset it, and "
    "compare the MTU with the switches'. On InfiniBand, check NCCL_IB_PKEY. If those are right, the switches "
    "pass nothing."
)
_SOCKET_FIX = (
    "Check the hosts' firewalls and routes with ping. If those are right, the switches pass nothing."
)
Ends = tuple[int, ...]


class FirstContact:
    """Looks into a first round in which nothing got through, or everything was slow."""

    def __init__(
        self, workers: Workers, fabric: Fabric, launch: Launch, make_pair: Callable[[Ends, str], Group]
    ) -> None:
        self._workers, self._fabric, self._launch, self._make_pair = workers, fabric, launch, make_pair
        self._uses_nccl = capabilities(launch.transport).uses_nccl
        self._has_crossed = False
        self.pinned_profile = PINNED
        """For pinned pairs from here on. It takes larger chunks once they have proved faster."""

    def review_pairs(self, measurement: PairMeasurement, settings: Settings) -> Notice | None:
        """Return why the round's pairs across the network are no evidence, if they are not."""
        pairs = [] if self._has_crossed else [pair for pair in measurement.pairs if pair.crosses_network]
        if not pairs:
            return None
        rates = measurement.gbytes_per_s()
        if not any(pair in rates for pair in pairs):
            return self.review_failure(pairs, settings)
        shares = self._shares_of_line_rate(measurement)
        slow = bool(shares) and _usual(shares) < self._fabric.topology.marks.line_warn
        can_fill = self._launch.held_to_line_rate and measurement.saturating
        notice = self._explain_slowness(settings) if slow and can_fill and self._is_pinned(pairs) else None
        self._has_crossed = notice is None
        return notice

    def review_failure(self, groups: Sequence[Group], settings: Settings) -> Notice | None:
        """Given groups that all failed, return why that is no evidence, unless nearer pairs get through."""
        # Sockets have no setting that could make the one cable between two hosts look dead.
        has_settings = self._uses_nccl or capabilities(self._launch.transport).uses_verbs
        if self._has_crossed or (not has_settings and len(self._launch.endpoints) <= 2):
            return None
        if any(group.port_down for group in groups) and all(g.port_down or g.left_out for g in groups):
            return None
        tried = {frozenset(binding.endpoint for binding in group.bindings) for group in groups}
        pairings = self._near_pairings(tried)
        for pairing in pairings:
            if self._probe(pairing, groups[0].profile, settings).gbytes_per_s():
                self._has_crossed = True
                return None
        troubles = [trouble for group in groups for trouble in group.troubles]
        first = next((trouble for trouble in troubles if trouble.from_nccl), troubles[0]).text
        also = ""
        if pairings and self._is_pinned(groups):
            site = self._probe(self._few(pairings[0]), SITE, settings)
            if site.gbytes_per_s() and all(notice.kind != FELL_BACK for notice in site.notices):
                return _pinning(f"Every pair failed ({first}), but some worked", site)
            also = ", under the site's own settings too"
        message = (
            f"Nothing got through between any two nodes{also}, which is more often a setting than a part, "
            f"so none is blamed. The first failure: {first}."
        )
        if all(group.left_out for group in groups):  # their own notices have the fix
            return Notice("incomplete", NO_TRAFFIC, "", message)
        rdma = not capabilities(self._launch.transport).uses_mpi and groups[0].bindings[0].nic_kind == "rdma"
        return Notice("incomplete", NO_TRAFFIC, "", message, _RDMA_FIX if rdma else _SOCKET_FIX)

    def note_success(self) -> None:
        """Take in that a group has crossed the network."""
        self._has_crossed = self._has_crossed or not self._launch.rails_chosen

    def _explain_slowness(self, settings: Settings) -> Notice | None:
        threshold = self._fabric.topology.marks.line_warn
        few = self._few(next(iter(self._near_pairings(())), ()))
        # Under full load, uplinks can hold every pair back. These few are alone, and under one leaf each.
        ours = _usual(self._shares_of_line_rate(self._probe(few, self.pinned_profile, settings)) or [1.0])
        if ours >= threshold:
            return None
        if notice := self._try_larger_chunks(few, ours, settings):
            return notice
        site = self._probe(few, SITE, settings)
        theirs = _usual(self._shares_of_line_rate(site) or [0.0])
        if theirs < max(threshold, _CLEARLY_FASTER * ours):
            return None
        return _pinning(f"Pairs reached {ours:.0%} of the line rate, but {theirs:.0%}", site)

    def _try_larger_chunks(self, few: Sequence[Ends], share: float, settings: Settings) -> Notice | None:
        """Take to larger chunks if they are clearly faster than `share` of the line rate, and say so."""
        present = self._launch.nccl_settings.get(_CHUNK_VARIABLE, "")
        if self.pinned_profile != PINNED or (present.isdecimal() and int(present) >= _LARGE_CHUNK_BYTES):
            return None
        setting = f"{_CHUNK_VARIABLE}={_LARGE_CHUNK_BYTES}"
        profile = f"{PINNED}\n{setting}"  # as `split_profile` reads it
        larger = _usual(self._shares_of_line_rate(self._probe(few, profile, settings)) or [0.0])
        if larger < _CLEARLY_FASTER * share:
            return None
        self.pinned_profile = profile
        message = (
            f"Pairs reached {share:.0%} of the line rate, but {larger:.0%} with {setting}, "
            "so the network was measured with that."
        )
        return Notice("note", LARGER_CHUNKS, "", message, f"Try {setting} in jobs that send between hosts.")

    def _shares_of_line_rate(self, measurement: PairMeasurement) -> list[float]:
        """Return what each pair got through one NIC: left to itself, NCCL may use several."""
        shares = []
        astray = {notice.target for notice in measurement.notices if notice.kind == FELL_BACK}
        for pair, rate in measurement.gbytes_per_s().items():
            line = min(binding.gbytes_per_s or 0.0 for binding in pair.bindings)
            if line and pair.crosses_network and astray.isdisjoint(b.label for b in pair.bindings):
                width = max(
                    len(measurement.teardowns[b.rank].nics) / max(1, len(b.nics)) for b in pair.bindings
                )
                shares.append(rate / line / max(1.0, width))
        return shares

    def _is_pinned(self, groups: Sequence[Group]) -> bool:
        return self._uses_nccl and groups[0].profile == self.pinned_profile

    def _near_pairings(self, tried: Collection[frozenset[int]]) -> Sequence[Sequence[Ends]]:
        """Return pairings under the leaves: new pairs, or where there are none, the same again."""

        def plan() -> list[tuple[Ends, ...]]:
            planner = Planner(self._fabric, self._launch.endpoints, 0)
            return [tuple(planner.inside_leaves(turn, lend=False)) for turn in range(_PAIRINGS)]

        every = self._workers.coordinator.while_busy(plan)
        new = dict.fromkeys(tuple(p for p in pairs if frozenset(p) not in tried) for pairs in every)
        return [*filter(None, new)][:_MOST_PAIRINGS_TRIED] or [*filter(None, every)][:1]

    def _few(self, pairing: Sequence[Ends]) -> list[Ends]:
        """Choose pairs with no node in common, since the site's settings may give a node's ranks one NIC."""
        few: list[Ends] = []
        nodes: set[int] = set()
        for ends in pairing:
            if len(few) < _FEW_PAIRS and nodes.isdisjoint(own := self._fabric.node_of[list(ends)].tolist()):
                few.append(ends)
                nodes.update(own)
        return few

    def _probe(self, pairing: Sequence[Ends], profile: str, settings: Settings) -> PairMeasurement:
        plain = Settings(timeout_s=settings.timeout_s, check=False)
        pairs = [self._make_pair(ends, profile) for ends in pairing]
        measurement = PairMeasurement(self._workers, Round(ONE_WAY, (), "retest", profile), pairs, plain)
        measurement.run({})
        rates = ", ".join(f"{rate:.3g}" for rate in list(measurement.gbytes_per_s().values())[:_FEW_PAIRS])
        _log.info("tried %d near pairs under the profile %r: GB/s %s", len(pairs), profile, rates or "none")
        return measurement


def _usual(shares: Sequence[float]) -> float:
    """Return the pairs' median share. Of two it takes the faster: a setting would have slowed both."""
    return max(shares) if len(shares) == 2 else statistics.median(shares)


def _pinning(contrast: str, site: PairMeasurement) -> Notice:
    nics = sorted({nic for teardown in site.teardowns.values() for nic in teardown.nics})
    where = f" (over {abridge(nics)})" if nics else ""
    message = (
        f"{contrast} under the site's own NCCL settings{where}. The fault is in how topodiag pins each rank "
        "to a NIC, so no part of the cluster is blamed."
    )
    return Notice("incomplete", PINNING, "", message, _GO_ON)
