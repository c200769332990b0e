"""The thresholds that a run is held to: the topology's, raised where the transport is raw verbs.

The defaults leave room for NCCL, which gives 80 to 90% of the line rate. RDMA writes lose only their headers.
"""

from dataclasses import replace

from topodiag.capabilities import capabilities
from topodiag.core.causes import payload_share
from topodiag.journal.records import Launch
from topodiag.topology.model import Marks

MTU_SETTING = "rdma_mtu"
"""In `Launch.settings`: the smallest MTU of the ports, in bytes."""
_VERBS_WARN, _VERBS_FAIL = 0.90, 0.85
"""Of what headers leave of the line rate. At 400G that is 353 and 333 Gbit/s."""
_SMALLEST_USUAL_MTU_BYTES = 1024


def marks_for(marks: Marks, launch: Launch) -> Marks:
    """Return the thresholds for a launch. One that the topology sets under its default stays as it is."""
    if not capabilities(launch.transport).uses_verbs:
        return marks
    mtu_bytes = launch.settings.get(MTU_SETTING, _SMALLEST_USUAL_MTU_BYTES)
    payload, default = payload_share(mtu_bytes), Marks()

    def raised(given: float, its_default: float, share: float) -> float:
        return given if given < its_default else max(given, round(share * payload, 2))

    warn = raised(marks.line_warn, default.line_warn, _VERBS_WARN)
    fail = raised(marks.line_fail, default.line_fail, _VERBS_FAIL)
    return replace(marks, line_warn=warn, line_fail=min(fail, warn))
