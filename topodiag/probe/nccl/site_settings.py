"""The NCCL settings that a site has made, in the environment and in NCCL's own files."""

import re
from collections.abc import Mapping
from pathlib import Path

from topodiag.probe.sysfs import REAL_ROOT, find_root, read_text

_PREFIXES = ("NCCL_", "OFI_NCCL_", "FI_")
# InfiniBand's partition key is an address, not a secret.
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASS|CRED|AUTH|MAGIC|COOKIE|HEADER|(?<!_P)KEY", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"://|\S:\S*@|(token|secret|password|key)\s*[=:]", re.IGNORECASE)
_LONGEST_VALUE = 512
WITHHELD = "(withheld)"


def site_variables(environ: Mapping[str, str], root: Path = REAL_ROOT) -> dict[str, str]:
    """Return what NCCL would see: the environment over the user's file, and that over /etc/nccl.conf."""
    own = environ.get("NCCL_CONF_FILE") or (environ.get("HOME") and f"{environ['HOME']}/.nccl.conf")
    variables = dict(environ)
    for path in (*([Path(own)] if own else []), find_root(root, environ) / "etc/nccl.conf"):
        for line in (read_text(path) or "").splitlines():
            name, equals, value = line.partition("=")
            if equals:
                variables.setdefault(name, value)
    return {name: value for name, value in sorted(variables.items()) if name.startswith(_PREFIXES)}


def nccl_settings(environ: Mapping[str, str], root: Path = REAL_ROOT) -> dict[str, str]:
    """Return the settings of NCCL and its network plugins that are safe to write down."""
    return {
        name: WITHHELD if _SECRET_NAME.search(name) or _SECRET_VALUE.search(value) else value
        for name, whole in site_variables(environ, root).items()
        for value in [whole[:_LONGEST_VALUE]]
    }


def turns_rdma_off(settings: Mapping[str, str]) -> bool:
    """Tell whether the settings hold NCCL to sockets, unless a plugin takes no notice of them."""
    return settings.get("NCCL_IB_DISABLE") == "1" or settings.get("NCCL_NET", "").lower() == "socket"


def list_allows(names: str | None, nic: str) -> bool:
    """Match a NIC, `device` or `device:port`, as NCCL does with NCCL_IB_HCA and NCCL_SOCKET_IFNAME."""
    text = names or ""
    negated, text = text.startswith("^"), text.removeprefix("^")
    exact, text = text.startswith("="), text.removeprefix("=")
    device, _, port = nic.partition(":")
    entries = [[*entry.split(":"), ""] for entry in text.split(",") if entry.partition(":")[0]]
    matched = any(
        (device == name if exact else device.startswith(name)) and its_port in ("", port or "1")
        for name, its_port, *_ in entries
    )
    return (matched or not entries) != negated
