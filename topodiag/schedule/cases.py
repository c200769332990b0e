"""The cases of a collective, with sizes and bandwidths as nccl-tests defines them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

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
