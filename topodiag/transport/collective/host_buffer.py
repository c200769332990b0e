"""Host memory with the calls of a GPU's buffer."""

import numpy as np

from topodiag.arrays import Bytes
from topodiag.transport.host_buffers import require_host_memory


class HostBuffer:
    """Memory that grows as needed."""

    def __init__(self) -> None:
        self.bytes: Bytes = np.empty(0, np.uint8)

    def reserve(self, length: int) -> None:
        """Make room for `length` bytes; what it held may be lost."""
        if length > len(self.bytes):
            require_host_memory(2 * length)
            self.bytes = np.empty(length, np.uint8)

    def set(self, value: int, length: int, offset: int = 0) -> None:
        """Set bytes to one value."""
        self.bytes[offset : offset + length] = value

    def repeat(self, tile: Bytes, length: int, offset: int = 0) -> None:
        """Fill `length` bytes with copies of the tile."""
        rest = length % len(tile)
        end = offset + length - rest
        self.bytes[offset:end].reshape(-1, len(tile))[:] = tile
        self.bytes[end : end + rest] = tile[:rest]

    def read(self, into: Bytes, offset: int = 0) -> Bytes:
        """Return as many bytes as `into` holds; they need no copying."""
        return self.bytes[offset : offset + len(into)]
