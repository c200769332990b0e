"""Whether a run could have seen again what another run's switch counters showed."""

from topodiag.analysis.result import Finding, Result
from topodiag.topology.model import Cable


def was_watched(finding: Finding, before: Result, after: Result) -> bool:
    """Tell whether the later run read the ports of a finding, if it rests on readings of them."""
    if not finding.from_readings:
        return True
    if after.watched_cables is None:
        return False
    watched = {
        _ends(cable) for cable, was in zip(after.topology.cables, after.watched_cables, strict=True) if was
    }
    return all(_ends(before.topology.cables[cable]) in watched for cable in finding.cables)


def _ends(cable: Cable) -> frozenset[tuple[str, str | None]]:
    return frozenset(((cable.a, cable.a_port), (cable.b, cable.b_port)))
