"""Pair the two findings of a swap. Done once for each, the swap would be undone."""

from collections.abc import Iterable, Sequence

from topodiag.analysis.result import Finding
from topodiag.topology.repair import Swap


def swaps(findings: Iterable[Finding]) -> dict[str, Finding]:
    """Return, by id, the other half of each swap whose halves are both among the findings."""
    halves = {finding.repair: finding for finding in findings if isinstance(finding.repair, Swap)}
    return {
        finding.id: other
        for swap, finding in halves.items()
        if swap.this != swap.other and (other := halves.get(Swap(swap.other, swap.this)))
    }


def next_steps(findings: Sequence[Finding]) -> list[str]:
    """Return each finding's action, but of a swap only the first half's: the second points to it."""
    other_half, seen, actions = swaps(findings), set(), []
    for finding in findings:
        other = other_half.get(finding.id)
        if other and other.id in seen:
            actions.append(f"nothing more: the one swap for {other.target} fixes both cables")
        else:
            actions.append(finding.action)
        seen.add(finding.id)
    return actions
