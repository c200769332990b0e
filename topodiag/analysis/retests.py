"""Choose the next batch of retests from the samples so far."""

from collections.abc import Sequence

from topodiag.journal.records import Launch, PairRound
from topodiag.schedule.rounds import Round
from topodiag.topology.fabric import Fabric


def plan_retests(fabric: Fabric, launch: Launch, rounds: Sequence[PairRound]) -> list[Round]:
    """Return the next batch of retests, or none when the evidence is in."""
    return []
