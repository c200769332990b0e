"""The bytes that are sent, and the check of those received."""

from collections.abc import Iterable

import numpy as np

from topodiag.arrays import Bytes

POISON = 0xFF
"""No pattern holds this byte, so one that was never written cannot pass."""
PERIOD = 65_521
"""A prime: a block that lands in the wrong place cannot pass either."""
PIECE_BYTES = 64 * PERIOD


def make_tile(sender: int, serial: int) -> Bytes:
    """Return the block that a sender's buffer repeats in one round."""
    return np.random.default_rng([sender, serial]).integers(0, POISON, PERIOD, np.uint8)


def fill(buffer: Bytes, tile: Bytes) -> None:
    """Repeat the tile through the buffer."""
    whole = len(buffer) - len(buffer) % len(tile)
    buffer[:whole].reshape(-1, len(tile))[:] = tile
    buffer[whole:] = tile[: len(buffer) - whole]


def wrong_byte(tile: Bytes, length: int) -> tuple[int, int]:
    """Return an offset and a value that spoil a buffer, to show that the check can fail."""
    offset = length // 2
    return offset, int(tile[offset % PERIOD]) ^ 1


def describe_damage(pieces: Iterable[Bytes], tile: Bytes) -> str | None:
    """Compare a buffer, given in pieces of PIECE_BYTES, with the pattern."""
    expected = np.tile(tile, PIECE_BYTES // PERIOD)
    first, n_wrong, length = "", 0, 0
    for piece in pieces:
        words = len(piece) // 8 * 8  # comparing eight bytes at a time is several times faster
        same = np.array_equal(piece[:words].view(np.uint64), expected[:words].view(np.uint64))
        if not (same and np.array_equal(piece[words:], expected[words : len(piece)])):
            differs = piece != expected[: len(piece)]
            at = int(differs.argmax())
            first = first or f"byte {length + at} is 0x{piece[at]:02x}, not 0x{expected[at]:02x}"
            n_wrong += int(np.count_nonzero(differs))
        length += len(piece)
    return f"{n_wrong} of {length} bytes wrong: {first}" if n_wrong else None
