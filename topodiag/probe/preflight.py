"""Is this launch fit to measure? Every check reads only the inventories, so all of them are quick."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from tabulate import tabulate

from topodiag.journal.notice import Notice
from topodiag.probe.checks.software import check_settings, check_versions
from topodiag.probe.hardware_checks import check_pcie, check_rates
from topodiag.probe.inventory import Inventory
from topodiag.probe.launch_checks import (
    check_affinity,
    check_cpus,
    check_excluded,
    check_gpudirect,
    check_gpus,
    check_memlock,
    check_network,
    check_own_nics,
    check_passed_over,
    check_ranks,
    check_second_ports,
)
from topodiag.probe.notices import merge_findings
from topodiag.probe.place import Placement
from topodiag.terminal import printable

State = Literal["ok", "warn", "fail", "unknown"]

_NOTES_THAT_WARN = (
    *("no-rank", "far-nic", "faster-port", "fenced", "few-cpus", "passed-over"),
    *("tcp-sockets", "host-memory", "memlock"),
)
_MOST_MESSAGES = 2


class Row(NamedTuple):
    """One check, for people to read."""

    check: str
    state: State
    detail: str


class _Check(NamedTuple):
    name: str
    run: Callable[[Placement], Iterable[Notice]]
    applies: Callable[[Placement], bool]
    when_sound: str


def _has_gpus(placement: Placement) -> bool:
    return placement.transport == "nccl"


def _has_nics(placement: Placement) -> bool:
    return any(binding.nics for binding in placement.bindings)


def _has_pci(placement: Placement) -> bool:
    return any(gpu or any(nic.pci for nic in port.nics) for port, gpu, *_ in placement.active_ranks)


def _has_gpu_rdma(placement: Placement) -> bool:
    return placement.uses_rails and any(
        b.gpu_uuid and b.nic_kind in ("rdma", "efa") for b in placement.bindings
    )


def _asked_nccl(placement: Placement) -> bool:
    return placement.uses_rails and any(host.views for host in placement.hosts)


def _has_peers(placement: Placement) -> bool:
    return len(placement.hosts) > 1


_PORT_STATE = _Check("port state", lambda placement: placement.outages, _has_nics, "every port is up")
_CHECKS = (
    _Check("ranks", check_ranks, lambda _: True, "{active} of {ranks} ranks active, on {hosts}"),
    _Check("GPUs", check_gpus, _has_gpus, "one for each active rank"),
    _Check("CPUs", check_cpus, lambda p: _has_gpus(p) and not p.share_gpu, "enough for every GPU"),
    _Check("NCCL's network", check_network, _asked_nccl, "{networks}"),
    _Check("other NICs", check_passed_over, lambda _: False, ""),
    _Check("second ports", check_second_ports, lambda _: False, ""),
    _Check("the site's NICs", check_excluded, lambda _: False, ""),
    _Check("NICs", check_own_nics, lambda p: p.uses_rails, "each endpoint has its own"),
    _Check("GPU to NIC", check_affinity, _has_gpu_rdma, "each on its nearest"),
    _PORT_STATE,
    _Check("port rate and width", check_rates, _has_nics, "none under its expected rate"),
    _Check("PCIe", check_pcie, _has_pci, "every link at its maximum"),
    _Check("GPUDirect", check_gpudirect, _has_gpu_rdma, "the kernel and driver support it"),
    _Check("locked memory", check_memlock, _has_gpu_rdma, "no low limit"),
    _Check("drivers and firmware", check_versions, _has_peers, "the same on every host"),
    _Check(
        "NCCL settings", check_settings, lambda p: _has_gpus(p) and _has_peers(p), "the same on every host"
    ),
)


def check_launch(inventories: Sequence[Inventory], placement: Placement) -> list[Notice]:
    """Return what the checks found, less the ports that are down, which `placement.notices` holds."""
    checks = (check for check in _CHECKS if check is not _PORT_STATE)
    return merge_findings(notice for check in checks for notice in check.run(placement))


def describe_checks(inventories: Sequence[Inventory], placement: Placement) -> list[Row]:
    """Return a row for each check that has something to look at in this launch."""
    hosts = f"{len(placement.hosts)} hosts" if _has_peers(placement) else placement.hosts[0].name
    networks = ", ".join(sorted({view.network for host in placement.hosts for view in host.views}))
    active = len({binding.rank for binding in placement.bindings})
    counts = {"active": active, "ranks": len(inventories), "hosts": hosts, "networks": networks}
    rows = []
    for check in _CHECKS:
        if notices := list(check.run(placement)):
            rows.append(summarise(check.name, notices))
        elif check.applies(placement):
            rows.append(Row(check.name, "ok", check.when_sound.format_map(counts)))
    return rows


def as_table(rows: Iterable[Row]) -> str:
    """Return the checks as aligned text."""
    cells = [(row.check, row.state, printable(row.detail)) for row in rows]
    return tabulate(cells, Row._fields, disable_numparse=True)


def _state_of(notice: Notice) -> State:
    if notice.level in ("fail", "incomplete"):
        return "fail"
    if notice.level == "warn" or notice.kind in _NOTES_THAT_WARN:
        return "warn"
    return "unknown" if notice.kind == "unknown" else "ok"


def summarise(name: str, notices: Sequence[Notice]) -> Row:
    """Return the row of a check that found something."""
    worst_first = sorted(
        notices, key=lambda notice: ("fail", "warn", "unknown", "ok").index(_state_of(notice))
    )
    shown = [
        notice.message if notice.target in notice.message else f"{notice.target}: {notice.message}"
        for notice in worst_first[:_MOST_MESSAGES]
    ]
    more = [f"And {len(notices) - len(shown)} more."] if len(notices) > len(shown) else []
    return Row(name, _state_of(worst_first[0]), " ".join(shown + more))
