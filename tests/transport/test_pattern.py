import numpy as np
import pytest

from topodiag.transport import pattern

LENGTH = 2 * pattern.PIECE_BYTES + 5


def filled(sender=3, serial=7):
    buffer = np.empty(LENGTH, np.uint8)
    pattern.fill(buffer, pattern.make_tile(sender, serial))
    return buffer


def damage(buffer):
    pieces = np.split(buffer, range(pattern.PIECE_BYTES, LENGTH, pattern.PIECE_BYTES))
    return pattern.describe_damage(pieces, pattern.make_tile(3, 7))


def test_the_right_bytes_pass():
    assert damage(filled()) is None


@pytest.mark.parametrize("offset", [0, pattern.PIECE_BYTES - 1, pattern.PIECE_BYTES, LENGTH - 1])
def test_one_wrong_bit_is_found_wherever_it_is(offset):
    buffer = filled()
    buffer[offset] ^= 0x80
    assert damage(buffer).startswith(f"1 of {LENGTH} bytes wrong: byte {offset} is")


def test_every_byte_left_unwritten_is_wrong():
    assert damage(np.full(LENGTH, pattern.POISON, np.uint8)).startswith(f"{LENGTH} of {LENGTH}")


@pytest.mark.parametrize("other", [{"sender": 4}, {"serial": 8}])
def test_bytes_of_another_sender_or_round_are_wrong(other):
    assert damage(filled(**other))


def test_a_block_in_the_wrong_place_is_wrong():
    buffer = filled()
    buffer[: 2**16] = buffer[2**20 : 2**20 + 2**16]
    assert damage(buffer)
