"""Judge one step of latency: its fixed rounds and their retests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from topodiag.analysis.diagnosis.faults import Doubt
from topodiag.analysis.latency.findings import Excuse, Findings, microseconds
from topodiag.analysis.latency.locate import Located, locate
from topodiag.analysis.latency.observations import Delays, observe_delays
from topodiag.analysis.latency.table import Latencies
from topodiag.analysis.result import Finding
from topodiag.journal.records import Launch, PairRound
from topodiag.messages import counted
from topodiag.topology.fabric import Crosses, Fabric


@dataclass(frozen=True)
class LatencyJudgement:
    """What a step's latencies show."""

    rows: Latencies
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    incomplete: tuple[str, ...]


def judge_latency(fabric: Fabric, launch: Launch, rounds: Sequence[PairRound]) -> LatencyJudgement:
    """Judge the rounds of one step of one cycle and turn, of which at least one has a pair."""
    delays = observe_delays(fabric, launch, rounds)
    seen, found = delays.seen, locate(fabric, delays)
    words = Findings(fabric, delays, found.always_over)
    findings, reasons = [], []
    for fault in found.faults:
        findings.append(finding := words.finding(fault))
        # The delay of a busy host can hide that of a link, so it is no pass either.
        hidden = fault.fails and words.excuse(fault) in (Excuse.BUSY, Excuse.UNEVEN)
        too_few = fault.doubt is Doubt.FEW_FLOWS and fault.ratio < seen.fail[fault.rows[0]]
        if finding.severity == "warn" and (hidden or too_few):
            reasons.append(f"the latency of {fault.kind} {fault.target} is in doubt. {finding.action}")
    findings += (words.finding(fault, by_peers=False) for fault in found.beyond_limit)
    findings.sort(key=lambda finding: (finding.severity == "fail", finding.confirmed))
    rows = Latencies(
        seen.round,
        delays.src,
        delays.dst,
        delays.latency_us,
        delays.expected_us,
        delays.hops,
        np.where(seen.local, np.uint8(Crosses.NODE), fabric.crosses(delays.src, delays.dst)),
        seen.status,
        found.weak,
        seen.retest,
    )
    gravest = {finding.id: finding for finding in findings}
    network = np.isfinite(delays.latency_us) & ~seen.local
    if network.any() and np.isnan(delays.expected_us[network]).all() and not delays.limited.any():
        reasons.append(
            "the latency had nothing to be compared with; add nodes, or a contract's `max_latency_us`"
        )
    return LatencyJudgement(rows, tuple(gravest.values()), tuple(_notes(delays, found)), tuple(reasons))


def _notes(delays: Delays, found: Located) -> Iterator[str]:
    seen = delays.seen
    if len(allowed := delays.allowed_us[seen.counts & ~seen.local & ~seen.dead]):
        yield (
            f"latency: a part that adds under {microseconds(float(allowed.max()))} one way would have passed "
            "beside its peers; one that adds twice that fails"
        )
    if (late := seen.counts & seen.under & delays.busy & found.unexplained).any():
        pairs = counted(len(np.unique(seen.pair[late])), "pair")
        yield f"latency: {pairs} read late while the ranks waited for a CPU or a shared GPU: no fault"
