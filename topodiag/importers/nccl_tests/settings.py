"""Each host's settings and errors in a run of nccl-tests, for `log_clues`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from topodiag.hostrange import match_hosts
from topodiag.importers import log_clues
from topodiag.importers.log_clues import UNSET, End, LoggedRun
from topodiag.importers.nccl_tests.output import Trial, bandwidth
from topodiag.probe.nccl_log import NcclLog, explain_failure
from topodiag.probe.rdma_errors import Explanation


def logged_runs(kinds: Mapping[Any, Sequence[Trial]], endpoint_of: Mapping[str, int]) -> list[LoggedRun]:
    """Describe the runs on two hosts, which are given by what makes them alike."""
    variables = {
        name for like in kinds.values() for t in like for log in t.nccl_logs for name in log.variables
    }
    listed = {name for like in kinds.values() for trial in like for name in trial.environment}
    return [
        LoggedRun(kind, 0.0 if trial.died else bandwidth(trial), _ends(trial, endpoint_of, variables, listed))
        for kind, like in kinds.items()
        for trial in like
    ]


def error_of(trial: Trial, logs: Sequence[NcclLog]) -> Explanation | None:
    """Explain the warnings of some processes of a run that died. One that names a cause takes precedence."""
    over_sockets = any(log.network == "Socket" for log in logs)
    over_nvlink = any(state.has_uuid for state in trial.fabric_states) or trial.has_rack_scale_gpus
    said = [each for log in logs if (each := explain_failure(log.warnings, over_sockets, over_nvlink))]
    return max(said, key=lambda each: (bool(each.cause), each.lost_packets, bool(each.fix)), default=None)


def _ends(
    trial: Trial, endpoint_of: Mapping[str, int], variables: Collection[str], listed: Collection[str]
) -> list[End]:
    hosts = list(dict.fromkeys(trial.hosts))
    host_of = match_hosts({log.host for log in trial.nccl_logs}, hosts) if trial.nccl_logs else {}
    ends = []
    for host in hosts:
        logs = [log for log in trial.nccl_logs if host_of.get(log.host) == host]
        settings = _settings(trial, logs, variables)
        if host == hosts[0] and trial.environment:  # the JSON lists the whole of rank 0's
            settings |= dict.fromkeys(listed, UNSET) | trial.environment
        nics = (nic for log in logs for connection in log.connections for nic in connection.nics)
        bond = next((nic for nic in nics if "bond" in nic), "")
        ends.append(
            End(
                endpoint_of[host],
                settings,
                error_of(trial, logs) if trial.died else None,
                link_local_gid=any(log.link_local_gid for log in logs),
                one_queue_pair_on=bond
                if settings.get("NCCL_IB_QPS_PER_CONNECTION") in (None, UNSET, "1")
                else "",
            )
        )
    return ends


def _settings(trial: Trial, logs: Sequence[NcclLog], variables: Collection[str]) -> dict[str, str]:
    """Return what one host's processes logged. Of several values, the lowest counts."""
    sends = [c for log in logs for c in log.connections if (c.network or "").startswith("IB")]
    shown: dict[str, set[int | None]] = {
        log_clues.MTU: {log.mtu_bytes for log in logs},
        log_clues.GID_INDEX: {log.gid_index for log in logs},
        log_clues.RELAXED_ORDERING: {log.relaxed_ordering for log in logs},
        log_clues.GPUDIRECT: {any(connection.gdrdma for connection in sends)} if sends else set(),
    }
    known = {name: [value for value in values if value is not None] for name, values in shown.items()}
    settings = {name: _text(min(values)) for name, values in known.items() if values}
    if version := next((log.version for log in logs if log.version), None):
        settings[log_clues.NCCL_VERSION] = version
    # NCCL names a variable when it first needs it, which a run that died before it sent may never have.
    sent = not trial.died or any("Got completion" in text for log in trial.nccl_logs for text in log.warnings)
    if sent and any(log.connections or log.network for log in logs):
        settings |= dict.fromkeys(variables, UNSET)
    return settings | {name: value for log in logs for name, value in log.variables.items()}


def _text(value: int) -> str:
    return ("ON" if value else "OFF") if isinstance(value, bool) else str(value)
