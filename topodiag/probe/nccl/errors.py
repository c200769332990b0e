"""Tell from NCCL's warnings whether software or the path made a transfer fail, and pass on its remarks."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from topodiag.journal.notice import Notice

_LONGEST_QUOTE = 300
_MEMLOCK = (
    "Raise the limit on locked memory (ulimit -l unlimited) in the job; if it is, reload nvidia-peermem."
)
_GID = "Set NCCL_IB_GID_INDEX to the port's RoCE v2 address (show_gids lists them), or unset it."
_ACCESS = (
    "Check that ACS and the IOMMU are off between GPU and NIC; NCCL_NET_GDR_LEVEL=LOC shows if it is that."
)
_HCA_LIST = "Have NCCL_IB_HCA name NICs of one link layer, the same on every host."
_PLUGIN = "Check NCCL_NET and NCCL_NET_PLUGIN, and that the plugin and libibverbs load on this host."
_GPU = "Check that the GPU has free memory, that its driver is new enough for NCCL, and dmesg for an Xid."
_SHARED_MEMORY = "Give the job a larger /dev/shm (in Docker, --shm-size)."
_FILES = "Raise the limit on open files (ulimit -n) in the job."
BOOTSTRAP = "Set NCCL_SOCKET_IFNAME to an interface over which all hosts reach each other, with no firewall."

_COMPLETION = r"Got completion .*(?:status=|with error )(?:\w+\()?"
_NO_ANSWER = "(?:Connection timed out|No route to host|Network is unreachable)"
_RDMA_LOSS = re.compile(
    # Status 12 is IBV_WC_RETRY_EXC_ERR. A RoCE queue pair cannot be set up if its peer does not answer ARP.
    rf"{_COMPLETION}12\b|ibv_modify_qp failed.*{_NO_ANSWER}|[Uu]nresponsive receiver|[Uu]nreachable remote"
)
_SOCKET_LOSS = re.compile(rf"[Ss]ocket.*{_NO_ANSWER}")
_SOFTWARE = tuple(
    (re.compile(pattern), fix)
    for pattern, fix in (
        (r"Too many open files", _FILES),
        (r"Call to ibv_(?:reg_\w*mr|create_cq|create_qp)\w* failed", _MEMLOCK),
        (rf"Call to ibv_modify_qp failed(?!.*{_NO_ANSWER})|Call to ibv_query_gid failed", _GID),
        (rf"{_COMPLETION}(?:4|10|11)\b", _ACCESS),  # protection and access errors
        (r"incompatible (?:devices|with the local)", _HCA_LIST),
        (r"Failed to initialize any NET plugin|network \S+ not found", _PLUGIN),
        (r"[Nn]o socket interface found|No IP interface found|[Ss]ocket.*Connection refused", BOOTSTRAP),
        (r"Cuda failure|Failed to CUDA", _GPU),
        (r"/dev/shm/nccl", _SHARED_MEMORY),
    )
)
_CONSEQUENCES = re.compile(r"non-fatal async event|\[Proxy Service|\[Service thread\]|closed by remote peer")
_ABOUT_SETTINGS = re.compile(r"network plugin|NET plugin|Invalid value|NET/Socket :")
_ABOUT_THE_HOST = re.compile(r"DEGRADED_BANDWIDTH")


class Explanation(NamedTuple):
    """NCCL's own words for a failure, and what they point to."""

    words: str
    fix: str | None = None
    """For a fault of software that we know."""
    lost_packets: bool = False


def explain_failure(warnings: Sequence[str], over_sockets: bool) -> Explanation | None:
    """Choose the warning that names the cause. Unless `over_sockets`, sockets only set connections up."""
    for warning in warnings:
        words = warning[:_LONGEST_QUOTE]
        if _RDMA_LOSS.search(warning):
            return Explanation(words, lost_packets=True)
        if _SOCKET_LOSS.search(warning):
            return Explanation(words, lost_packets=True) if over_sockets else Explanation(words, BOOTSTRAP)
        if fix := next((fix for pattern, fix in _SOFTWARE if pattern.search(warning)), None):
            return Explanation(words, fix)
    causes = [warning for warning in warnings if not _CONSEQUENCES.search(warning)] or warnings
    return Explanation(causes[-1][:_LONGEST_QUOTE]) if causes else None


def quote_attentions(attentions: Sequence[str], host: str) -> list[Notice]:
    """Return a note for each remark of NCCL's that bears on speed. Most are about its own housekeeping."""
    notes = []
    for remark in dict.fromkeys(attentions):
        words = remark[:_LONGEST_QUOTE]
        if _ABOUT_THE_HOST.search(remark):
            notes.append(Notice("note", "nccl-attention", host, f'NCCL on {host} said: "{words}"'))
        elif _ABOUT_SETTINGS.search(remark):  # every host says the same, and one note will do
            notes.append(Notice("note", "nccl-attention", "", f'NCCL said: "{words}"'))
    return notes
