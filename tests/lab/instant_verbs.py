"""A libibverbs whose writes complete at once, and a sysfs for its two devices. `instant_verbs.c` has it."""

import ctypes
import ipaddress
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from topodiag.probe.sysfs import ROOT_VARIABLE
from topodiag.transport.verbs import abi

DEVICES = ("mlx5_0", "mlx5_1")


def build_library(folder):
    """Compile it; return its path."""
    library = folder / "libinstant.so"
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["gcc", "-O2", "-Wall", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


def write_port(root, device, gids, link_layer="Ethernet"):
    """Make a port in sysfs. Each GID is an address and a version of RoCE, or None for an empty entry."""
    files = {"link_layer": link_layer}
    for entry, gid in enumerate(gids):
        address, version = gid or ("::", 0)
        value = ipaddress.IPv6Address(address if ":" in address else f"::ffff:{address}")
        files[f"gids/{entry}"] = value.packed.hex(":", 2)
        if version:
            files[f"gid_attrs/types/{entry}"] = "RoCE v2" if version == 2 else "IB/RoCE v1"
            files[f"gid_attrs/ndevs/{entry}"] = f"eth{entry}"
    for name, text in files.items():
        path = root / "sys/class/infiniband" / device / "ports/1" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


def usual_gids(address):
    """Return the table of a RoCE port with one IPv4 address."""
    return [("fe80::1", 1), ("fe80::1", 2), (address, 1), (address, 2)]


@contextmanager
def in_place_of_libibverbs(library, root, **settings):
    """Have topodiag load it, with the C variables in `settings` set; yield it."""
    for number, device in enumerate(DEVICES):
        write_port(root, device, usual_gids(f"10.0.{number}.2"))
    copy = root / library.name  # a file of its own, so that the library starts afresh
    copy.write_bytes(library.read_bytes())
    abi.load.cache_clear()
    try:
        with patch.object(abi, "LIBRARY", str(copy)), patch.dict(os.environ, {ROOT_VARIABLE: str(root)}):
            for name, value in settings.items():
                ctypes.c_int.in_dll(abi.load(), name).value = value
            yield abi.load()
    finally:
        abi.load.cache_clear()
