"""Pair the two findings of a swap. Done once for each, the swap would be undone."""

import re
from collections.abc import Iterable, Sequence

from topodiag.analysis.result import Finding

_PARTNER = re.compile(r"swapped with (.+?)(?: \([^()]*\))?\.?$")


def swaps(findings: Iterable[Finding]) -> dict[str, Finding]:
    """Return, by id, the other half of each swap. An audit's two findings name each other."""
    miswired = [finding for finding in findings if finding.kind == "miswired" and len(finding.cables) == 1]
    by_name = {_as_named(finding.target): finding for finding in miswired}
    named = {
        finding.id: by_name[match[1]]
        for finding in miswired
        if (match := _PARTNER.search(finding.summary)) and match[1] in by_name
    }
    return {
        one: other
        for one, other in named.items()
        if other.id != one and other.id in named and named[other.id].id == one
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


def _as_named(target: str) -> str:
    return target if "/" in target.partition(":")[0] else target.replace(":", " port ")
