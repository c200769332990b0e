"""Send and receive buffers in host memory."""

import os

import numpy as np

from topodiag.arrays import Bytes
from topodiag.errors import InputError
from topodiag.transport import pattern
from topodiag.transport.protocol import Load, Part
from topodiag.units import format_size

RING_LIMIT_BYTES = 32 * 2**20


def require_host_memory(needed_bytes: int) -> None:
    """Refuse buffers that would have the kernel kill the rank."""
    if needed_bytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2:
        raise InputError(f"{format_size(needed_bytes)} of buffers do not fit in memory", "lower --size")


class HostBuffers:
    """The rings of one staged load. A direction that is not used has an empty one."""

    def __init__(self, part: Part, load: Load) -> None:
        length = load.ring_bytes(RING_LIMIT_BYTES)
        require_host_memory(2 * length)
        self._part = part
        self.outgoing: Bytes = np.empty(length * part.sends, np.uint8)
        self.incoming: Bytes = np.full(length * part.receives, pattern.POISON, np.uint8)
        tile = pattern.make_tile(part.rank, part.serial)
        pattern.fill(self.outgoing, tile)
        if load.plant_wrong_byte and part.sends:
            offset, value = pattern.wrong_byte(tile, length)
            self.outgoing[offset] = value

    def verify(self) -> str | None:
        """Describe the wrong bytes received, if there are any."""
        step = pattern.PIECE_BYTES
        pieces = (self.incoming[start : start + step] for start in range(0, len(self.incoming), step))
        return pattern.describe_damage(pieces, pattern.make_tile(self._part.peer, self._part.serial))
