"""The environment that an NCCL worker starts with. NCCL reads most of it only once.

`site_variables` reads the site's settings, from the environment and NCCL's own files. `worker_profile`
overrides those that choose the path.
"""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from topodiag.probe.binding import Binding
from topodiag.probe.nics import Nic
from topodiag.probe.sysfs import REAL_ROOT, find_root, read_text
from topodiag.schedule.rounds import LOCAL, PINNED, SITE

LOOPBACK = "lo"
UNSET = "(unset)"
"""Stands in `Profile.overridden` for a variable that the worker does not get."""

CHANNEL_GBYTES_PER_S = 14.0
"""What NCCL budgets for one channel to a network peer."""
QUEUE_PAIRS_FOR_A_BOND = 8
"""A bond puts each queue pair on one member. With only a few, chance would load the members unevenly."""
_MOST_CHANNELS = 32
_CHANNEL_LIMITS = ("NCCL_MAX_P2P_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_MAX_CTAS")
_DIAGNOSTICS = ("NCCL_RUN_DIAGNOSTICS", "NCCL_RUN_RAS_DIAGNOSTICS")

_Changes = dict[str, str | None]

_PREFIXES = ("NCCL_", "OFI_NCCL_", "FI_")
# InfiniBand's partition key is an address, not a secret.
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASS|CRED|AUTH|MAGIC|COOKIE|HEADER|(?<!_P)KEY", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"://|\S:\S*@|(token|secret|password|key)\s*[=:]", re.IGNORECASE)
_LONGEST_VALUE = 512
WITHHELD = "(withheld)"


@dataclass(frozen=True)
class Profile:
    """How to start one worker."""

    environment: Mapping[str, str]
    """All of it."""
    overridden: Mapping[str, tuple[str, str]]
    """The site's value and ours, for each of its NCCL settings that we changed."""
    cpus: tuple[int, ...]
    """Those near the GPU; none where that is unknown. The job's cpuset may exclude them."""


def channels_for(nics: Sequence[Nic], gbytes_per_s: float | None) -> int:
    """Return a power of two that gives a link twice NCCL's budget, so that the link is the limit."""
    if gbytes_per_s is None:
        needed = 8 if any(nic.kind != "ethernet" for nic in nics) else 2
    else:
        needed = math.ceil(2 * gbytes_per_s / CHANNEL_GBYTES_PER_S)
    return min(1 << (max(needed, len(nics), 2) - 1).bit_length(), _MOST_CHANNELS)


def worker_profile(binding: Binding, profile: str, environ: Mapping[str, str]) -> Profile:
    """Override what chooses the path, and inherit what makes it work."""
    site = site_variables(environ)
    # NCCL_COMM_ID would send every pair to one bootstrap address.
    changes: _Changes = {"NCCL_COMM_ID": None} | _without_diagnostics(site)
    # From 2.28, NCCL unloads its plugin with the last communicator, and some cannot be loaded again.
    if site.get("NCCL_NET_PLUGIN_REF_COUNT", "0") == "0":
        changes["NCCL_NET_PLUGIN_REF_COUNT"] = "1"
    if binding.gpu_uuid:
        changes["CUDA_VISIBLE_DEVICES"] = binding.gpu_uuid
    if profile != SITE:
        changes |= _for_a_small_job(site)
    if profile in (PINNED, LOCAL):
        changes |= _for_send_and_receive(site)
    if profile in (PINNED, LOCAL) and binding.bootstrap_interface and "NCCL_SOCKET_IFNAME" not in site:
        # NCCL would take the first rail, whose dead cable would then cut off all the host's endpoints.
        changes["NCCL_SOCKET_IFNAME"] = f"={binding.bootstrap_interface}"
    if profile == LOCAL:
        changes["NCCL_NET_DISABLE_INTRA"] = "1"  # or GPUs without NVLink may prefer their NICs
    if profile == PINNED:
        changes |= _pin_to_rail(binding, site) | _widen(binding, site)
    if binding.shares_gpu:
        changes |= _pose_as_a_host(binding, profile, site)
    overridden = {
        name: (site[name], UNSET if value is None else value)
        for name, value in changes.items()
        # Leaving a variable out does not undo NCCL's own files.
        if site.get(name, value) != value and (value is not None or name in environ)
    }
    return Profile(_apply(changes, environ), overridden, binding.cpus)


def question_environment(dump: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the site's own environment, for a communicator of one rank that shows NCCL's view."""
    site = site_variables(environ)
    changes = {
        **_for_a_small_job(site),
        **_without_diagnostics(site),
        "NCCL_COMM_ID": None,
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "INIT,ENV,NET,GRAPH",
        "NCCL_DEBUG_FILE": "",
        "NCCL_TOPO_DUMP_FILE": str(dump),
        "NCCL_TOPO_DUMP_FILE_RANK": "0",
    }
    return _apply(changes, environ)


def _apply(changes: _Changes, environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in {**environ, **changes}.items() if value is not None}


def _for_a_small_job(site: Mapping[str, str]) -> _Changes:
    # NCCL's health service links all processes that ever met, and we end workers on purpose.
    changes: _Changes = {"NCCL_RAS_ENABLE": site.get("NCCL_RAS_ENABLE", "0")}
    if "NCCL_GRAPH_FILE" in site:
        # It holds the rings of a job of another shape. Were it only unset, NCCL's own files would refill it.
        changes["NCCL_GRAPH_FILE"] = os.devnull
    return changes


def _without_diagnostics(site: Mapping[str, str]) -> _Changes:
    """NCCL would run them for every new communicator, with traffic of their own (ib_write_bw)."""
    return {name: "0" for name in _DIAGNOSTICS if name in site}


def _for_send_and_receive(site: Mapping[str, str]) -> _Changes:
    """A pair has no use for the switches' few NVLS and SHARP groups, and must not fail for want of them."""
    changes: _Changes = {"NCCL_NVLS_ENABLE": "0"}
    if "NCCL_COLLNET_ENABLE" in site:
        changes["NCCL_COLLNET_ENABLE"] = "0"
    return changes


def _pin_to_rail(binding: Binding, site: Mapping[str, str]) -> _Changes:
    """NCCL_CROSS_NIC is left alone: some sites enforce it, and a worker with one NIC has no other to take."""
    changes: _Changes = {
        "NCCL_PXN_DISABLE": "1",  # or the bytes leave by the NIC of the peer's rail
        "NCCL_MNNVL_ENABLE": "0",  # or pairs in one rack ride NVLink
    }
    # These are set to NCCL's defaults, and only if need be, because its files would refill a gap.
    defaults = {"NCCL_NETDEVS_POLICY": "AUTO", "NCCL_NET_FORCE_MERGE": "", "NCCL_OOB_NET_ENABLE": "0"}
    changes |= {name: value for name, value in defaults.items() if name in site}
    if binding.nic_kind == "ethernet" and binding.interface:
        return changes | _use_sockets(binding.interface)
    if binding.nic_kind == "rdma":
        changes |= _use_verbs(binding, site)
    if binding.nccl_topology:
        # NCCL would give a device that it fuses the full speed of its parts.
        changes |= {"NCCL_TOPO_FILE": _as_file(binding.nccl_topology), "NCCL_NET_MERGE_LEVEL": "LOC"}
    if binding.nic_kind in ("rdma", "efa") and site.get("NCCL_NET", "").lower() == "socket":
        changes["NCCL_NET"] = "IB" if binding.nic_kind == "rdma" else None
    return changes


def _use_verbs(binding: Binding, site: Mapping[str, str]) -> _Changes:
    changes: _Changes = {"NCCL_IB_HCA": "=" + ",".join(binding.nics)}  # without "=", mlx5_1 matches mlx5_11
    if "NCCL_IB_DISABLE" in site:
        changes["NCCL_IB_DISABLE"] = "0"
    if len(binding.nics) > 1:
        # Fused, each port talks to the peer's port of the same plane. Apart, the GPUs' numbers decide.
        changes |= {"NCCL_IB_MERGE_NICS": "1", "NCCL_NET_MERGE_LEVEL": "PHB"}
    queue_pairs = site.get("NCCL_IB_QPS_PER_CONNECTION", "")
    if binding.queue_pairs > (int(queue_pairs) if queue_pairs.isdecimal() else 1):
        changes["NCCL_IB_QPS_PER_CONNECTION"] = str(binding.queue_pairs)
    return changes


@cache
def _as_file(text: str) -> str:
    """Return a path at which this process's children can read a text, for as long as it lives."""
    descriptor = os.memfd_create("nccl-topology")
    os.write(descriptor, text.encode())
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _widen(binding: Binding, site: Mapping[str, str]) -> _Changes:
    """Ask for enough channels. The first variable alone is cut down to the communicator's total."""
    too_low = [n for n in _CHANNEL_LIMITS if site.get(n, "").isdecimal() and int(site[n]) < binding.channels]
    return dict.fromkeys(
        ("NCCL_NCHANNELS_PER_NET_PEER", "NCCL_MIN_P2P_NCHANNELS", *too_low), str(binding.channels)
    )


def _use_sockets(interface: str) -> _Changes:
    return {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": f"={interface}"}


def _pose_as_a_host(binding: Binding, profile: str, site: Mapping[str, str]) -> _Changes:
    """NCCL refuses two ranks on one GPU unless it takes them for two hosts."""
    changes: _Changes = {"NCCL_HOSTID": f"{binding.host}-rank{binding.rank}", "NCCL_MNNVL_ENABLE": "0"}
    inside_a_host = profile not in (PINNED, SITE) and "NCCL_SOCKET_IFNAME" not in site
    return changes | _use_sockets(LOOPBACK) if binding.interface == LOOPBACK or inside_a_host else changes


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
