"""The data of a collective: each member's input, its layout in memory, and the check of every result.

The right result is worked out in integers, and every value and partial sum is exact in its data type. So
it does not depend on the order of the reduction, and is compared bit for bit.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Protocol

import numpy as np

from topodiag.arrays import Bytes, Ints
from topodiag.schedule.collectives import ALL_GATHER, BROADCAST, REDUCE_SCATTER, Case
from topodiag.transport.protocol import Member, Work

_SLOT_ALIGNMENT_BYTES = 256
_SLOT_SHIFT = 61
"""Each slot's data begins this much further on in the period."""

PERIOD = 4_099
"""Inputs repeat after this many elements. It is a prime, so a block in the wrong place cannot pass."""
POISON = 0x7F
"""Repeated through an element of any type, it gives NaN or a number beyond any result."""
_LARGEST_EXACT = {"float32": 2**24, "float64": 2**53, "int32": 2**30, "float16": 2**11, "bfloat16": 2**8}
_FEWEST_MAGNITUDES = 4
_MOST_CONTENDERS = 8
"""With more members than this contending for a minimum, most of them would never decide one."""
_REDUCTIONS = {"sum": np.add, "min": np.minimum, "max": np.maximum}


class Buffer(Protocol):
    """Memory that can be set, filled and read without running a kernel."""

    def reserve(self, length: int) -> None:
        """Make room for `length` bytes; what it held may be lost."""

    def set(self, value: int, length: int, offset: int = 0) -> None:
        """Set bytes to one value."""

    def repeat(self, tile: Bytes, length: int, offset: int = 0) -> None:
        """Fill `length` bytes with copies of the tile."""

    def read(self, into: Bytes, offset: int = 0) -> Bytes:
        """Copy bytes to the host."""


class Operands:
    """A ring of slots that operations rotate through. Those of one group never share a slot."""

    def __init__(
        self, member: Member, work: Work, ring_limit_bytes: int, scatters_to_start: bool = False
    ) -> None:
        """In place, NCCL leaves a reduce-scatter's result at the member's own block, and MPI at the start."""
        case, n_members = work.case, len(member.group)
        self._member, self._work, self._values = member, work, Values(case, n_members, work.salt)
        self.block_elements = case.block_elements(work.size_bytes, n_members)
        self.block_bytes = self.block_elements * case.element_bytes
        self.input_bytes, self.output_bytes = (blocks * self.block_bytes for blocks in case.blocks(n_members))
        longer = max(self.input_bytes, self.output_bytes)
        self._slot_bytes = -(-longer // _SLOT_ALIGNMENT_BYTES) * _SLOT_ALIGNMENT_BYTES
        groups = min(work.iters, max(1, ring_limit_bytes // (self._slot_bytes * work.agg_iters)))
        # A graph of one iteration cannot rotate, so neither do the plain launches that it is compared with.
        self._n_slots = work.agg_iters * (1 if work.stepwise else groups)
        own = member.position * self.block_bytes * case.in_place
        input_at = own if case.op == ALL_GATHER else 0
        output_at = own if case.op == REDUCE_SCATTER and not scatters_to_start else 0
        starts = range(0, self._n_slots * self._slot_bytes, self._slot_bytes)
        self.offsets = [(start + input_at, start + output_at) for start in starts]
        """Where each slot's input and output begin."""

    def fill(self, source: Buffer, target: Buffer) -> None:
        """Poison the outputs, then write the inputs. In place, the two buffers are one."""
        case, length = self._work.case, self._n_slots * self._slot_bytes
        source.reserve(length)
        target.reserve(length)
        target.set(POISON, length)
        values = self._values.of_member(self._member.position)
        if not self._work.check:
            source.repeat(encode(values, case.dtype), length)
        elif case.root in (None, self._member.position):
            for slot, (at, _) in enumerate(self.offsets):
                source.repeat(self._period(values, slot * _SLOT_SHIFT), self.input_bytes, at)

    def check(self, target: Buffer, staging: Bytes) -> tuple[int, str]:
        """Return how many elements of the outputs are wrong, and a description of the first found."""
        if not self._work.check:
            return 0, ""
        if self._work.plant_at_rank == self._member.rank:
            self._spoil(target, staging)
        dtype, width = self._work.case.dtype, self._work.case.element_bytes
        n_wrong, first = 0, ""
        for slot, start, expected in self._expected(len(staging)):
            found = target.read(staging[: len(expected)], self.offsets[slot][1] + start)
            differs = found.view(f"u{width}") != expected.view(f"u{width}")
            if not first and differs.any():
                at = int(differs.argmax()) * width
                wanted, got = (_format_element(piece[at : at + width], dtype) for piece in (expected, found))
                operation = f" of operation {slot}" if self._n_slots > 1 else ""
                first = f"index {(start + at) // width}{operation}: expected {wanted}, found {got}"
            n_wrong += int(np.count_nonzero(differs))
        return n_wrong, first

    def _period(self, values: Ints, start: int) -> Bytes:
        return encode(np.roll(values, -start), self._work.case.dtype)

    def _sources(self) -> Iterator[Ints]:
        """Yield the values that each block of the output is taken from."""
        case = self._work.case
        if case.redop:
            yield self._values.reduced()
        elif case.op == BROADCAST:
            yield self._values.of_member(case.root or 0)
        else:
            yield from map(self._values.of_member, range(len(self._member.group)))

    def _expected(self, most_bytes: int) -> Iterator[tuple[int, int, Bytes]]:
        """Yield the right outputs in pieces, each after its slot and its offset in that slot's output."""
        scattered = self.input_bytes > self.block_bytes
        skipped = self._member.position * self.block_elements * scattered
        piece_bytes = most_bytes - most_bytes % (PERIOD * self._work.case.element_bytes)
        for block, values in enumerate(self._sources()):
            for slot in range(self._n_slots):
                period = self._period(values, slot * _SLOT_SHIFT + skipped)
                piece = np.resize(period, min(piece_bytes, self.block_bytes))
                for start in range(0, self.block_bytes, piece_bytes):
                    yield slot, block * self.block_bytes + start, piece[: self.block_bytes - start]

    def _spoil(self, target: Buffer, staging: Bytes) -> None:
        """Flip the lowest bit of the last element: the least error, in the last place looked at."""
        at = self.offsets[-1][1] + self.output_bytes - self._work.case.element_bytes
        target.set(int(target.read(staging[:1], at)[0]) ^ 1, 1, at)


class Values:
    """One period of the inputs of a group, and of their reduction."""

    def __init__(self, case: Case, n_members: int, salt: int) -> None:
        self._case, self._n_members, self._salt = case, n_members, salt
        largest = _LARGEST_EXACT[case.dtype]
        most = {None: n_members, "sum": largest // _FEWEST_MAGNITUDES}.get(case.redop, _MOST_CONTENDERS)
        # Where a type has too few bits for everyone, members take turns and give 0 in between.
        self._stride = -(-n_members // most)
        self._largest = largest // min(n_members, most) if case.redop == "sum" else largest

    def of_member(self, position: int) -> Ints:
        """Return a member's input. Its own values are never 0, so leaving one out changes a sum."""
        turns = slice(position % self._stride, None, self._stride)
        values = np.zeros(PERIOD, np.int64)
        random = np.random.default_rng([self._salt, position])
        drawn = random.integers(-self._largest, self._largest, len(values[turns]))
        values[turns] = drawn + (drawn >= 0)
        return values

    def reduced(self) -> Ints:
        """Return the reduction of all members' inputs."""
        assert self._case.redop
        return reduce(_REDUCTIONS[self._case.redop], map(self.of_member, range(self._n_members)))


def encode(values: Ints, dtype: str) -> Bytes:
    """Return the bytes of values in a data type."""
    if dtype == "bfloat16":  # the upper half of a float32
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    return values.astype(dtype).view(np.uint8)


def _format_element(element: Bytes, dtype: str) -> str:
    """Write one element as a number."""
    if (element == POISON).all():
        return "nothing (it was never written)"
    if dtype == "bfloat16":
        element, dtype = (element.view(np.uint16).astype(np.uint32) << 16).view(np.uint8), "float32"
    return f"{element.view(dtype)[0].item():.17g}"
