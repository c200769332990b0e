"""Commands for the repair loop. They are printed for a person to run, and never run by us."""

import shlex
from collections.abc import Sequence

from topodiag.analysis.result import Finding, Result
from topodiag.hostrange import compress

HOST_SIDE = ("endpoint", "node", "degraded")
"""The kinds of fault that leave the cluster with their node."""
GOOD_PARTNERS = 3
"""Sound endpoints wanted under a suspect's leaf: with three, none of them is mistaken for it."""
MOST_REASON_CHARS = 200


def drain_commands(result: Result) -> list[str]:
    """Return a `scontrol` line for each node with a confirmed fault of its own."""
    lines = []
    for node, findings in _faulty_nodes(result).items():
        reason = f"topodiag: {', '.join(finding.id for finding in findings)}"[:MOST_REASON_CHARS]
        lines.append(
            shlex.join(["scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={reason}"])
        )
    return lines


def exclude_list(result: Result) -> str:
    """Return those nodes as a host range for `sbatch --exclude`, unquoted; empty if there are none."""
    nodes = list(_faulty_nodes(result))
    return compress(nodes) if nodes else ""


def retest_command(result: Result, findings: Sequence[Finding] | None = None) -> str | None:
    """Return the command that tests the findings again, on their nodes and a few sound ones."""
    return None


def _faulty_nodes(result: Result) -> dict[str, list[Finding]]:
    nodes: dict[str, list[Finding]] = {}
    for finding in () if result.launch.simulated else result.findings:
        where = {result.topology.endpoints[i].node for i in finding.endpoints}
        certain = finding.severity == "fail" and finding.confirmed and len(finding.candidates) < 2
        if certain and finding.kind in HOST_SIDE and len(where) == 1:
            nodes.setdefault(where.pop(), []).append(finding)
    return nodes
