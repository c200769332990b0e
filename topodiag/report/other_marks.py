"""Judge a run's samples again, by marks that are not its own."""

from dataclasses import replace

from topodiag.analysis.analyze import analyze
from topodiag.analysis.history.steps import Step, in_steps
from topodiag.analysis.result import Result
from topodiag.analysis.retests import plan_retests
from topodiag.journal.records import Run
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Marks, Topology

UNSETTLED = (
    "this report's marks call for retests that the run did not make;"
    " put them under `marks` in the topology, and measure again"
)


def judge_by(run: Run, marks: Marks) -> Result:
    """Return the result by other marks. A pair that only they find slow was not retested: no pass."""
    own, topology = run.topology.marks, replace(run.topology, marks=marks)
    result = analyze(replace(run, topology=topology))
    stricter = marks.peer_fail > own.peer_fail or marks.line_fail > own.line_fail
    # Also beside a failure, which a waiver or a later run may yet set aside.
    if stricter and not result.incomplete and _wants_more_retests(run, topology):
        return replace(result, incomplete=(UNSETTLED,))
    return result


def _wants_more_retests(run: Run, topology: Topology) -> bool:
    fabrics = Fabric(run.topology), Fabric(topology)
    for step in (item for item in in_steps(run.topology, run.records()) if isinstance(item, Step)):
        for rounds in step.turns.values():
            fixed = [round_ for round_ in rounds if not round_.key.attempt and round_.role != "imported"]
            plans = (plan_retests(fabric, step.launch, fixed) for fabric in fabrics)
            made, wanted = (sum(len(round_.groups) for round_ in plan) for plan in plans)
            if wanted > made:
                return True
    return False
