"""Which findings only collectives showed, and what it takes for a later run to clear them."""

from collections.abc import Iterator, Sequence

import numpy as np

from topodiag.analysis.group_speeds import family
from topodiag.analysis.history.causes import WIDTH, is_of_a_group
from topodiag.analysis.result import Finding, Result
from topodiag.arrays import Ints
from topodiag.journal.records import CollectiveRow


def weak_crossings(result: Result, finding: Finding) -> Ints:
    """Return what each of a run's weak flows at a finding crossed."""
    flows = result.flows
    weak = np.flatnonzero(flows.weak)
    own = np.isin(flows.src[weak], finding.endpoints) | np.isin(flows.dst[weak], finding.endpoints)
    return flows.crosses[weak[own]]


def rows_behind(result: Result, finding: Finding) -> list[CollectiveRow]:
    """Return the collectives that showed a finding; none if pairs or the hosts did."""
    ends = set(finding.endpoints)
    if finding.kind == "corruption":
        return [row for row in result.collectives if ends.intersection(row.wrong_endpoints)]
    if not result.collectives or finding.ratio is None:
        return []
    if not is_of_a_group(finding) and (finding.kind not in WIDTH or len(weak_crossings(result, finding))):
        return []
    near = [row for row in result.collectives if row.variant is None and ends.intersection(row.endpoints)]
    return [row for row in near if set(row.endpoints) == ends] or near


def group_gaps(
    finding: Finding, rows: Sequence[CollectiveRow], ends: Sequence[int], later: Sequence[CollectiveRow]
) -> Iterator[str]:
    """Yield what later collectives lack of the rows behind a finding, whose endpoints are `ends` there."""
    alike: dict[tuple[object, ...], list[CollectiveRow]] = {}
    for row in later:
        if finding.kind != "corruption" or row.wrong is not None:
            alike.setdefault(_case(row), []).append(row)
    for case, row in {_case(row): row for row in rows}.items():
        again = alike.get(case, ())
        what = f"{row.op} of {row.dtype} over {family(row)} groups"
        if not {end for other in again for end in other.endpoints}.issuperset(ends):
            yield f"it showed in collectives, and the later run did not repeat {what} on its endpoints"
        elif finding.ratio and set(row.endpoints) == set(finding.endpoints) and _one_group(again):
            yield f"the later run had no like group to compare its {row.op} with"


def _case(row: CollectiveRow) -> tuple[object, ...]:
    """Leave out the size, which a run may choose for itself."""
    return family(row), row.op, row.dtype, row.redop, row.in_place, row.variant


def _one_group(rows: Sequence[CollectiveRow]) -> bool:
    return len({row.group for row in rows}) < 2
