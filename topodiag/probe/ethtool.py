"""An interface's statistics, as `ethtool -S` prints them. The kernel gives them to any user."""

import fcntl
import os
import socket
import struct
from array import array

_SIOCETHTOOL = 0x8946
_GSTRINGS, _GSTATS, _GSSET_INFO = 0x1B, 0x1D, 0x37
_STATISTICS = 1
"""`ETH_SS_STATS`, among the sets of strings."""
_NAME_BYTES, _COUNT_BYTES = 32, 8
_SPARE = 4096
"""The kernel writes as many as there are by then, whatever the buffer's size, and new queues add some."""


def read_statistics(interface: str) -> dict[str, int]:
    """Return the driver's counters by name; none if it has none, or if the interface is not there."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:

            def ask(header: bytes, room: int) -> bytes:
                buffer = array("B", header + bytes(room))
                request = struct.pack("16sP16x", os.fsencode(interface), buffer.buffer_info()[0])
                fcntl.ioctl(any_socket, _SIOCETHTOOL, request)
                return buffer.tobytes()

            sets = ask(struct.pack("IIQ", _GSSET_INFO, 0, 1 << _STATISTICS), 4)
            room = struct.unpack_from("I", sets, 16)[0] + _SPARE
            names = ask(struct.pack("III", _GSTRINGS, _STATISTICS, 0), room * _NAME_BYTES)
            counts = ask(struct.pack("II", _GSTATS, 0), room * _COUNT_BYTES)
    except OSError:
        return {}
    (n_names,), (n_counts,) = struct.unpack_from("I", names, 8), struct.unpack_from("I", counts, 4)
    if n_names != n_counts:
        return {}
    padded = struct.unpack_from(f"{_NAME_BYTES}s" * n_names, names, 12)
    keys = (name.partition(b"\0")[0].decode(errors="replace") for name in padded)
    return dict(zip(keys, struct.unpack_from(f"{n_counts}Q", counts, 8), strict=True))
