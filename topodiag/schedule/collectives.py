"""What `topodiag collectives` runs: the cases, the groups of ranks, and sets of NCCL variables.

Sizes and bandwidths are defined as in nccl-tests. Every rank imports this module, so it loads no NumPy.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING

from topodiag.errors import InputError
from topodiag.schedule.rounds import SITE

if TYPE_CHECKING:
    from topodiag.topology.fabric import Fabric

COLLECTIVE = "collective"
"""The operation of a round of groups, which may run many cases."""
ALL_REDUCE = "all_reduce"
ALL_GATHER = "all_gather"
BROADCAST = "broadcast"
REDUCE_SCATTER = "reduce_scatter"
ALL_TO_ALL = "all_to_all"
OPS = (ALL_REDUCE, ALL_GATHER, BROADCAST, REDUCE_SCATTER, ALL_TO_ALL)
REDOPS = ("sum", "min", "max")
ELEMENT_BYTES = {"float32": 4, "float64": 8, "int32": 4, "float16": 2, "bfloat16": 2}
DTYPES = tuple(ELEMENT_BYTES)
MPI_DTYPES = ("float32", "float64", "int32")

_BLOCK_ALIGNMENT_BYTES = 16

_FORMS = "world, node, rail, leaf, rows:K, columns:K or ranks:0+2+5"
_NUMBER = "[0-9]{1,9}"
_GROUPING = re.compile(rf"world|node|rail|leaf|(rows|columns):{_NUMBER}|ranks:{_NUMBER}(\+{_NUMBER})*")
_EVERY_SIZE_UP_TO = 16

_NAME = r"[\w.-]{1,40}"
_VARIABLE = r"[A-Z][A-Z0-9]*_[A-Z0-9_]+"
# Values hold commas and semicolons too, so only what precedes another variable divides anything.
_BETWEEN_SETS = re.compile(rf"[,;]\s*(?=(?:{_NAME}:)?{_VARIABLE}=)")
_BETWEEN_VARIABLES = re.compile(rf"[+ ]+(?={_VARIABLE}=)")
_SET = re.compile(rf"(?:({_NAME}):)?({_VARIABLE}=.*)")
_EXAMPLE = "write sets like NCCL_ALGO=Ring,tree:NCCL_ALGO=Tree+NCCL_PROTO=Simple"
_LONGEST_TEXT = 4096


@dataclass(frozen=True)
class Case:
    """An operation on one kind of data. Its buffers hold one block, or one for each member."""

    op: str
    dtype: str = "float32"
    redop: str | None = None
    in_place: bool = False
    root: int | None = None
    """A place within the group."""

    @property
    def element_bytes(self) -> int:
        """Return the size of one element."""
        return ELEMENT_BYTES[self.dtype]

    def blocks(self, n_members: int) -> tuple[int, int]:
        """Return how many blocks a member's input and its output hold."""
        scatters, gathers = self.op in (REDUCE_SCATTER, ALL_TO_ALL), self.op in (ALL_GATHER, ALL_TO_ALL)
        return n_members if scatters else 1, n_members if gathers else 1

    def block_elements(self, size_bytes: int, n_members: int) -> int:
        """Return the length of a block, for a size that counts the larger buffer. It is never 0."""
        blocks = max(self.blocks(n_members))
        block_bytes = size_bytes // blocks
        if blocks > 1 and block_bytes > _BLOCK_ALIGNMENT_BYTES:
            block_bytes -= block_bytes % _BLOCK_ALIGNMENT_BYTES
        return max(1, block_bytes // self.element_bytes)

    def real_bytes(self, size_bytes: int, n_members: int) -> int:
        """Return a size once it is rounded to whole blocks."""
        return self.block_elements(size_bytes, n_members) * max(self.blocks(n_members)) * self.element_bytes

    def bus_factor(self, n_members: int) -> float:
        """Return bus bandwidth over algorithm bandwidth."""
        if self.op == BROADCAST:
            return 1.0
        return (2 if self.op == ALL_REDUCE else 1) * (n_members - 1) / n_members


def all_cases(
    ops: Sequence[str], dtypes: Sequence[str], redops: Sequence[str], in_place: Sequence[bool], root: int
) -> Iterator[Case]:
    """Yield every combination that means something. NCCL has no all-to-all in place."""
    for op, dtype, placed in product(ops, dtypes, in_place):
        if op in (ALL_REDUCE, REDUCE_SCATTER):
            yield from (Case(op, dtype, redop, placed) for redop in redops)
        elif not (op == ALL_TO_ALL and placed):
            yield Case(op, dtype, None, placed, root if op == BROADCAST else None)


# Groups of ranks, each of which runs its own collective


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
    grouping: Grouping, fabric: "Fabric", endpoint_of: Mapping[int, int]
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


def _group_name(grouping: Grouping, fabric: "Fabric", place: int, endpoint: int) -> str | None:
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


# Sets of NCCL variables. Each is a profile of its own, as NCCL reads most of them only once


@dataclass(frozen=True)
class Variant:
    """Variables laid over the site's own settings."""

    name: str
    variables: tuple[tuple[str, str], ...]

    @property
    def profile(self) -> str:
        """Return a profile that carries the variables to the ranks."""
        return "\n".join((SITE, *map("=".join, self.variables)))


def split_profile(profile: str) -> tuple[str, dict[str, str]]:
    """Return the plain profile that another is made from, and the variables that it adds."""
    base, *assignments = profile.split("\n")
    return base, dict(assignment.split("=", 1) for assignment in assignments)


def parse_variants(text: str) -> list[Variant]:
    """Read sets divided by commas, each `[NAME:]VARIABLE=VALUE[+VARIABLE=VALUE...]`."""
    if len(text) > _LONGEST_TEXT or not text.isprintable():
        raise InputError("the sets of variables are too long, or are not one line of text", _EXAMPLE)
    return [_variant(part.strip()) for part in _BETWEEN_SETS.split(text)]


def _variant(text: str) -> Variant:
    if not (found := _SET.fullmatch(text)):
        raise InputError(f"{text[:60]!r} is not a set of NCCL variables", _EXAMPLE)
    variables: dict[str, str] = {}
    for assignment in _BETWEEN_VARIABLES.split(found[2]):
        name, _, value = assignment.partition("=")
        if not name.startswith("NCCL_") or name.startswith("NCCL_DEBUG"):
            problem = f"NCCL's log could not show that {name[:60]} took effect"
            raise InputError(problem, "export it for a whole run, and `topodiag compare` two runs")
        if not value or name in variables:
            raise InputError(f"{name[:60]} needs one value in each set", _EXAMPLE)
        variables[name] = value
    if found[1] == SITE:
        raise InputError(f"the name {SITE!r} stands for the site's own settings", "choose another")
    return Variant(found[1] or found[2], tuple(variables.items()))
