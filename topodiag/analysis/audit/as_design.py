"""Warn when cabling that has faults is about to become the design that later runs are compared with."""

from dataclasses import replace

from topodiag.analysis.analyze import analyze
from topodiag.analysis.audit.run import audit
from topodiag.analysis.wording import listed
from topodiag.errors import InputError
from topodiag.messages import counted
from topodiag.topology.model import Topology


def with_cabling_warning(topology: Topology) -> Topology:
    """Return the topology, with a first note that names its cabling faults if an audit finds any."""
    try:
        faults = [finding.id for finding in analyze(audit(topology)).findings]
    except InputError:  # it lists no cables, as a host file does
        return topology
    if not faults:
        return topology
    warning = (
        f"Warning: this cabling has {counted(len(faults), 'fault')}: {listed(faults)}. As a design it makes "
        "them look intended, so a slow or missing cable would pass. `topodiag topology audit` on the same "
        "file says what to repair; then dump and import it again."
    )
    return replace(topology, notes=(warning, *topology.notes))
