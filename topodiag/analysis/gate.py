"""A gate's answer: whether enough of its nodes are good."""

from dataclasses import replace

import numpy as np

from topodiag.analysis.contract import line_shares
from topodiag.analysis.result import Result
from topodiag.analysis.verified import good_nodes, verified_nodes, with_verified
from topodiag.analysis.wording import name_endpoints
from topodiag.errors import Exit
from topodiag.hostrange import abridge
from topodiag.topology.fabric import Fabric


def gate_status(result: Result) -> Exit:
    """Return PASS if enough nodes are good, whatever ails the others; or else the verdict's status."""
    if len(good_nodes(result)) >= result.launch.settings["need"]:
        return Exit.PASS
    return Exit.FAIL if result.verdict == "fail" else Exit.INCOMPLETE


def hold_to_need(result: Result) -> Result:
    """Return a gate's result, incomplete if it neither verified nor failed some node, or has too few."""
    topology, need = result.topology, result.launch.settings.get("need", 0)
    verified = set(verified_nodes(result))
    result = _held_to_line_share(result)
    launched = dict.fromkeys(topology.endpoints[end].node for end in np.flatnonzero(result.coverage.launched))
    failures = (f for f in result.findings if f.severity == "fail" and not f.traits.above_leaves)
    failed = {topology.endpoints[end].node for finding in failures for end in finding.endpoints}
    reasons = []
    if open_nodes := [node for node in launched if node not in verified and node not in failed]:
        reasons.append(
            f"not verified, and so not good: {abridge(open_nodes)}; {_remedy(result, len(launched))}"
        )
    if len(launched) < need and result.verdict != "fail":
        reasons.append(f"the gate needs {need:,} good nodes, and ran on only {len(launched):,}")
    return replace(result, incomplete=(*result.incomplete, *reasons))


def _held_to_line_share(result: Result) -> Result:
    """Verify no endpoint that is not shown to meet the contract. None fails, as a partner may be why."""
    least, shown = result.topology.contract.min_line_share, result.coverage.verified
    if not (least and shown):
        return result
    fabric = Fabric(result.topology)
    shares = line_shares(result, fabric)
    short = shown.endpoints & ~(shares >= least)
    if not short.any():
        return result
    names = name_endpoints(result.topology, np.flatnonzero(short))
    remedy = "`topodiag diagnose` tells which are at fault"
    if np.isnan(shares[short]).all():
        remedy = "give the topology their speed"
    reason = f"not shown to have the contract's min_line_share of {100 * least:g}%, and so not good: {names}"
    result = with_verified(result, fabric, replace(shown, endpoints=shown.endpoints & ~short))
    return replace(result, incomplete=(*result.incomplete, f"{reason}; {remedy}"))


def _remedy(result: Result, n_nodes: int) -> str:
    if not result.launch.rails_chosen:
        return (
            "only a run that chooses its rails verifies each NIC of a node: use --transport nccl, rdma or tcp"
        )
    if n_nodes < 3:
        return "two nodes are verified only near the line rate, and one alone never: add a third"
    return "`topodiag diagnose` tests them with no limit of time"
