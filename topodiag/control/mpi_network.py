"""Hold MPI's own messages to the management network, where no dead rail can hang them.

No launcher has one flag for this, and each MPI reads other variables. They are set only while MPI starts,
because NCCL's network plugins read some of the same ones.
"""

import os
import re
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from topodiag.control import slurm

INTERFACE = "TOPODIAG_MPI_INTERFACE"
LEAVE_ALONE = "site"
_OPEN_MPI_INTERFACE = "OMPI_MCA_btl_tcp_if_include"
_ROUTES = Path("/proc/net/route")


def choose_interface(words: Sequence[str]) -> str | None:
    """Return the interface to hold MPI to, for a command line; None to leave MPI as it is set up."""
    asked = os.environ.get(INTERFACE)
    transport = words[words.index("--transport") + 1] if "--transport" in words[:-1] else "auto"
    if asked == LEAVE_ALONE or transport == "mpi":
        return None
    # With no GPUs, `auto` measures MPI's own path.
    has_gpus = "SLURM_GPUS_ON_NODE" in os.environ or Path("/dev/nvidiactl").exists()
    if asked or not slurm.under_srun() or (transport == "auto" and not has_gpus):
        return asked or None
    try:
        return interface_towards(os.environ.get("SLURM_LAUNCH_NODE_IPADDR", ""), _ROUTES.read_text())
    except OSError:  # such as an IPv6 address
        return None


def interface_towards(address: str, routes: str) -> str | None:
    """Return the interface of the longest route to an IPv4 address, from the text of /proc/net/route."""
    wanted = int.from_bytes(socket.inet_aton(address), sys.byteorder)
    fitting = [
        (-int(mask, 16).bit_count(), int(metric), interface)
        for interface, network, _, _, _, _, metric, mask, *_ in map(str.split, routes.splitlines()[1:])
        if wanted & int(mask, 16) == int(network, 16) and interface != "*"
    ]
    return min(fitting)[2] if fitting else None


def mpi_variables(library: str, interface: str | None) -> dict[str, str | None]:
    """Return the variables to set, or with None to unset, for the MPI that gave this version text."""
    variables: dict[str, str | None] = {}
    has_ofi = re.search(r"^MPICH Device:.*ofi", library, re.MULTILINE)
    if has_ofi and slurm.under_srun() and "MPIR_CVAR_CH4_NETMOD" not in os.environ:
        # Over UCX, MPICH publishes 4 KiB of addresses and unset padding, in lines that fit the 1,024 bytes of
        # Slurm's pmi2 plugin only while the padding happens to be zeros. A longer line hangs MPI_Init.
        variables["MPIR_CVAR_CH4_NETMOD"] = "ofi"
    if interface is None:
        return variables
    if "Open MPI" in library:
        given = None if os.environ.get(INTERFACE) else os.environ.get(_OPEN_MPI_INTERFACE)
        return {
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "tcp,self",
            _OPEN_MPI_INTERFACE: given or interface,
            "OMPI_MCA_btl_tcp_if_exclude": None,
            "OMPI_MCA_coll": "^hcoll,ucc",
            "OMPI_MCA_osc": "^ucx",
        }
    return variables | {
        "UCX_TLS": "tcp,self",
        "UCX_NET_DEVICES": interface,
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": interface,
    }


@contextmanager
def variables_set(variables: dict[str, str | None]) -> Iterator[None]:
    """Change the environment for the length of the block."""
    before = {name: os.environ.get(name) for name in variables}
    _assign(variables)
    try:
        yield
    finally:
        _assign(before)


def remedy(library: str, interface: str | None = None) -> str:
    """Say how to get an MPI's messages through, under this launcher."""
    if interface:
        return f"check {interface}, to which MPI was held, or name another interface in {INTERFACE}"
    if slurm.under_srun():
        return f"unless you measure with --transport mpi, name the management interface in {INTERFACE}"
    if "Open MPI" in library:
        flags = f"--mca oob_tcp_if_include eth0 -x {INTERFACE}=eth0"
    else:
        flags = f"-iface eth0 -genv {INTERFACE} eth0"
    return f"keep MPI on the management network, with {flags}"


def _assign(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
