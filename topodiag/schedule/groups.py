"""Ways to divide the ranks into groups, each of which runs its own collective."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from topodiag.errors import InputError
from topodiag.topology.fabric import Fabric

_FORMS = "world, node, rail, leaf, rows:K, columns:K or ranks:0+2+5"
_NUMBER = "[0-9]{1,9}"
_GROUPING = re.compile(rf"world|node|rail|leaf|(rows|columns):{_NUMBER}|ranks:{_NUMBER}(\+{_NUMBER})*")
_EVERY_SIZE_UP_TO = 16


@dataclass(frozen=True)
class Grouping:
    """One item of --groups. Its groups share no rank, and run at the same time."""

    kind: str
    numbers: tuple[int, ...] = ()
    """K for `rows` and `columns`; the members for `ranks`."""

    def __str__(self) -> str:
        return f"{self.kind}:{'+'.join(map(str, self.numbers))}" if self.numbers else self.kind


def parse_grouping(text: str) -> Grouping:
    """Read such as `rail` or `rows:2`."""
    if not _GROUPING.fullmatch(text):
        raise InputError(f"{text[:40]!r} is not a way to group ranks", f"give {_FORMS}")
    kind, _, rest = text.partition(":")
    numbers = tuple(int(number) for number in rest.split("+") if number)
    if kind == "ranks" and not 2 <= len(set(numbers)) == len(numbers):
        raise InputError(f"{text[:40]} is not a group", "list two or more ranks, each once")
    if kind != "ranks" and 0 in numbers:
        raise InputError(f"{text} is not a grid", "give a K of 1 or more")
    return Grouping(kind, numbers)


def every_size(n_ranks: int) -> list[Grouping]:
    """Return rows of each size from 2 to all ranks; past 16, only the powers of two and all ranks."""
    sizes = (k for k in range(2, n_ranks + 1) if k <= _EVERY_SIZE_UP_TO or k.bit_count() == 1 or k == n_ranks)
    return [Grouping("rows", (size,)) for size in sizes]


def groups_of(
    grouping: Grouping, fabric: Fabric, endpoint_of: Mapping[int, int]
) -> dict[str, tuple[int, ...]]:
    """Return each group's ranks, by its name, given the active ranks' endpoints. One rank is no group."""
    if grouping.kind == "ranks":
        if absent := [rank for rank in grouping.numbers if rank not in endpoint_of]:
            problem = f"--groups {str(grouping)[:60]} names rank {absent[0]}, which is not active in this job"
            raise InputError(problem, "`topodiag preflight` lists the ranks that are")
        return {str(grouping): grouping.numbers}
    groups = defaultdict(list)
    for place, rank in enumerate(sorted(endpoint_of)):
        if name := _group_name(grouping, fabric, place, endpoint_of[rank]):
            groups[name].append(rank)
    return {name: tuple(ranks) for name, ranks in groups.items() if len(ranks) > 1}


def _group_name(grouping: Grouping, fabric: Fabric, place: int, endpoint: int) -> str | None:
    match grouping.kind:
        case "node":
            return f"node:{fabric.topology.endpoints[endpoint].node}"
        case "rail":
            return f"rail:{fabric.topology.endpoints[endpoint].rail}"
        case "leaf":
            leaf = fabric.leaf_of[endpoint]
            return None if leaf < 0 or fabric.assumed[leaf] else f"leaf:{fabric.names[leaf]}"
        case "rows":
            return f"{grouping}[{place // grouping.numbers[0]}]"
        case "columns":
            return f"{grouping}[{place % grouping.numbers[0]}]"
    return "world"
