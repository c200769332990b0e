"""Delay one cable of the lab, on kernels with or without netem.

The IP packets that reach one end of the cable are redirected to a TAP device. A process reads them there,
and writes each back when its time is up, for the switch to route. The cable keeps its rate and its counters.
"""

import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import contextmanager

_TUNSETIFF, _IFF_TAP, _IFF_NO_PI = 0x400454CA, 0x0002, 0x1000


@contextmanager
def delayed(lab, lower, switch, seconds):
    """Hold each packet from `lower` to `switch` for `seconds`, which adds half of that to a latency."""
    cable = next(b for a, b, _ in lab.shape.cables() if (a.label, b.label) == (lower, switch))
    command = lab.inside(cable.namespace, [sys.executable, __file__, cable.device, seconds])
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as line:
        assert line.stdout.readline() == b"ready\n"
        yield


def _run(line):
    return subprocess.run(line.split(), check=True, capture_output=True, text=True).stdout


def _relay(tap, seconds):
    """Write frames back after `seconds`, until standard input closes."""
    held = deque()
    while True:
        wait_s = max(held[0][0] - time.monotonic(), 0) if held else None
        ready = select.select([tap, 0], [], [], wait_s)[0]
        if 0 in ready:
            return
        if ready:
            held.append((time.monotonic() + seconds, os.read(tap, 2**16)))
        while held and held[0][0] <= time.monotonic():
            os.write(tap, held.popleft()[1])


def main(device, seconds):
    tap, name = os.open("/dev/net/tun", os.O_RDWR), f"d-{device}"
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TAP | _IFF_NO_PI))
    address = _run(f"ip -brief link show {device}").split()[2]
    _run(f"ip link set {name} address {address} mtu 9000 txqueuelen 10000 up")
    _run(f"tc qdisc add dev {device} ingress")
    redirect = f"u32 match u32 0 0 action mirred egress redirect dev {name}"
    _run(f"tc filter add dev {device} parent ffff: protocol ip {redirect}")
    print("ready", flush=True)
    _relay(tap, float(seconds))
    _run(f"tc qdisc del dev {device} ingress")


if __name__ == "__main__":
    main(*sys.argv[1:])
