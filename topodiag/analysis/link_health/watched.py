"""Whether a run could have seen again what another run's switch counters showed."""

from topodiag.analysis.result import Finding, Result
from topodiag.probe.counter_kinds import Kind, gauge_of, kind_of
from topodiag.topology.model import Cable

TRAFFIC_READ = "traffic"
_SUBJECTS = {
    Kind.LINK_DOWNS: "link-downs",
    Kind.LINK_RECOVERIES: "link recoveries",
    Kind.INTEGRITY_ERRORS: "link recoveries",
    Kind.BUFFER_OVERRUNS: "buffer overruns",
    Kind.SYMBOL_ERRORS: "symbol errors",
    Kind.RECEIVE_ERRORS: "receive errors",
    Kind.BAD_PACKETS: "receive errors",
    Kind.INPUT_ERRORS: "receive errors",
    Kind.SENT: TRAFFIC_READ,
    Kind.RECEIVED: TRAFFIC_READ,
    None: "",
}


def subject_of(counter: str) -> str:
    """Return what a counter or a gauge tells of a link; empty if no finding rests on it."""
    if gauge := gauge_of(counter):
        return "optical power" if "power" in gauge else "bit error rate" if "ber" in gauge else "speed"
    return _SUBJECTS.get(kind_of(counter), "")


def unwatched(finding: Finding, before: Result, after: Result) -> list[str]:
    """Return the subjects on which a finding rests, and which the later run did not read at all its ports."""
    own = {_ends(before.topology.cables[cable]) for cable in finding.cables}

    def was_read(subject: str) -> bool:
        cables = zip(after.topology.cables, after.watched_cables.get(subject, ()), strict=False)
        return subject in after.watched_cables and own <= {_ends(cable) for cable, read in cables if read}

    return [subject for subject in finding.from_readings if not was_read(subject)]


def _ends(cable: Cable) -> frozenset[tuple[str, str | None]]:
    return frozenset(((cable.a, cable.a_port), (cable.b, cable.b_port)))
