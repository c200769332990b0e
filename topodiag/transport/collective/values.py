"""Each member's input, and what an operation should make of them all, worked out in integers.

Every value and every partial sum is exact in its data type. So the result does not depend on the order
of the reduction, and is compared bit for bit.
"""

from functools import reduce

import numpy as np

from topodiag.arrays import Bytes, Ints
from topodiag.schedule.cases import Case

PERIOD = 4_099
"""Inputs repeat after this many elements. It is a prime, so a block in the wrong place cannot pass."""
POISON = 0x7F
"""Repeated through an element of any type, it gives NaN or a number beyond any result."""

_LARGEST_EXACT = {"float32": 2**24, "float64": 2**53, "int32": 2**30, "float16": 2**11, "bfloat16": 2**8}
_FEWEST_MAGNITUDES = 4
_MOST_RIVALS = 8
"""With more members than this contending for a minimum, most of them would never decide one."""
_REDUCTIONS = {"sum": np.add, "min": np.minimum, "max": np.maximum}


class Values:
    """One period of the inputs of a group, and of their reduction."""

    def __init__(self, case: Case, n_members: int, salt: int) -> None:
        self._case, self._n_members, self._salt = case, n_members, salt
        largest = _LARGEST_EXACT[case.dtype]
        most = {None: n_members, "sum": largest // _FEWEST_MAGNITUDES}.get(case.redop, _MOST_RIVALS)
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


def spell(element: Bytes, dtype: str) -> str:
    """Write one element as a number."""
    if (element == POISON).all():
        return "nothing (it was never written)"
    if dtype == "bfloat16":
        element, dtype = (element.view(np.uint16).astype(np.uint32) << 16).view(np.uint8), "float32"
    return f"{element.view(dtype)[0].item():.17g}"
