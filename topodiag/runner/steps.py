"""Run a plan and then its retests, on whatever makes the samples."""

from collections.abc import Callable, Sequence

from topodiag.analysis.retests import plan_retests
from topodiag.journal.records import Key, Launch, PairRound
from topodiag.schedule.rounds import Round
from topodiag.topology.fabric import Fabric

Measure = Callable[[Round, Key], PairRound]
PlanRetests = Callable[[Fabric, Launch, Sequence[PairRound]], Sequence[Round]]


def run_plan(
    rounds: Sequence[Round],
    fabric: Fabric,
    launch: Launch,
    measure: Measure,
    place: Key | None = None,
    retests: PlanRetests = plan_retests,
) -> list[PairRound]:
    """Measure the rounds, then batches of retests until none is called for.

    Keys take their cycle, step and turn from `place`. They are the same whenever the samples are,
    so a `measure` that answers from a journal continues an interrupted step.
    """
    key = place or Key()
    records: list[PairRound] = []
    while rounds:
        records += [measure(round_, key._replace(round=number)) for number, round_ in enumerate(rounds)]
        rounds = retests(fabric, launch, records)
        key = key._replace(attempt=key.attempt + 1)
    return records
