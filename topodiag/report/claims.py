"""What a run did not do, in the words that stand over its signatures."""

import numpy as np

from topodiag.analysis.result import Result
from topodiag.analysis.signoff.model import STAGES
from topodiag.analysis.signoff.stages import stages_of
from topodiag.report.headline import is_inspection
from topodiag.report.view import View
from topodiag.topology.fabric import Crosses


def what_was_not_measured(result: Result) -> str | None:
    """Say so if the run sent no traffic, or none over the network."""
    if is_inspection(result):
        looked_at = "the cabling as its file lists it" if "audit" in result.launch.command else "the hosts"
        return f"No traffic was sent, so no network link was measured. Only {looked_at} could be checked."
    if result.launch.simulated:
        return "No traffic was sent, so no network link was measured."
    if not (len(result.flows.src) or result.collectives):
        if result.latencies:
            return "Only latency was measured, so the bandwidth of no link was."
        return "No traffic was measured, so no network link was measured."
    if not _crossed_the_network(result):
        return "No network link was measured: all the traffic stayed inside its node."
    return None


def limits(result: Result) -> list[str]:
    """Return all that someone who signs for the network must know was left undone."""
    lines = [f"Incomplete: {reason}" for reason in result.incomplete]
    if unmeasured := what_was_not_measured(result):
        return [unmeasured, *lines]
    if any(switch.assumed for switch in result.topology.switches):
        lines.append("Wiring that the topology does not describe was not tested cable by cable.")
    network = result.flows.crosses != Crosses.NODE
    if network.any() and np.isnan(result.flows.expected[network]).all():
        lines.append("The network's figures had nothing to be compared with.")
    elif network.any() and not result.launch.held_to_line_rate:
        lines.append("Parts were compared with each other, and none was failed against a line rate.")
    return lines


def stages_left_out(view: View) -> list[str]:
    """Say which stages of an acceptance the verdict does without, and on which transports it rests."""
    if view.signoff:
        lacking = [
            stage.name for stage in view.signoff.stages if not stage.required and stage.state != "done"
        ]
        lines = [f"Not required for this verdict, and not done: {', '.join(lacking)}."] * bool(lacking)
    else:
        lacking = [stage for stage in STAGES if stage not in stages_of(view.result)]
        lines = [f"This verdict is that of one run, and does not include: {', '.join(lacking)}."] * bool(
            lacking
        )
    transports = {source.launch.transport for source in view.sources if not is_inspection(source)}
    if transports and transports <= {"mpi", "tcp"}:
        lines.append(
            f"Only {' and '.join(sorted(transports))} carried traffic, so NCCL and the GPUs were not tested."
        )
    return lines


def _crossed_the_network(result: Result) -> bool:
    if not np.isin(result.flows.crosses, (Crosses.NODE, Crosses.NO_PATH)).all():
        return True
    endpoints = result.topology.endpoints
    groups = {row.endpoints for row in result.collectives}
    return any(len({endpoints[i].node for i in group}) > 1 for group in groups)
