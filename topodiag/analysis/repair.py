"""Commands for the repair loop. They are printed for a person to run, and never run by us."""

import shlex
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from topodiag.analysis.group_retests import rows_behind
from topodiag.analysis.result import Finding, LinkStatus, Result
from topodiag.analysis.slurm_commands import ONE_HOST, resume_lines, retest_lines, short_reason, slurm_job_of
from topodiag.hostrange import compress
from topodiag.journal.codec import TOPOLOGY_FILE
from topodiag.messages import printable
from topodiag.topology.fabric import Fabric

HOST_SIDE = ("endpoint", "node", "degraded", "missing", "stall")
"""The kinds of fault that leave the cluster with their node."""
OUR_TRANSPORTS = ("nccl", "mpi", "tcp")
COLLECTIVE_FLAGS = (
    *("ops", "groups", "dtypes", "redops", "root", "in_place", "sweep", "compare_graphs", "nccl_variants"),
    *("size", "min_size", "max_size", "step_factor", "iters", "agg_iters", "graph_launches"),
)
"""Those that choose the cases. Wrong elements may come in only one of them."""
_USUAL = {"step_factor": 2, "agg_iters": 1, "graph_launches": 0}
GOOD_PARTNERS = 3
"""Sound nodes wanted beside a suspect, so that none of them can be mistaken for it."""
MOST_REASON_CHARS = 200


def drain_commands(result: Result) -> list[str]:
    """Return a `scontrol` line for each node with a confirmed fault of its own."""
    return [_drain(result, node, findings) for node, findings in _faulty_nodes(result).items()]


def exclude_list(result: Result) -> str:
    """Return those nodes as a host range for `sbatch --exclude`, unquoted; empty if there are none."""
    return compress(map(slurm_job_of(result.launch).name_of, _faulty_nodes(result)))


def retest_command(result: Result, findings: Sequence[Finding] | None = None) -> str | None:
    """Return `retest_commands` as one line of shell; None if there are none."""
    return "; ".join(retest_commands(result, findings)).replace("\n", " ") or None


def retest_commands(result: Result, findings: Sequence[Finding] | None = None) -> list[str]:
    """Return the lines that test the findings again, on their nodes and a few sound ones.

    There are none for a simulation, for an audit of files, or for findings that lie on no host.
    """
    launch = result.launch
    findings = [f for f in (result.findings if findings is None else findings) if f.endpoints]
    if launch.simulated or launch.command == "audit" or not findings:
        return []
    if launch.settings.get("node") is True:
        return ["topodiag preflight --node"]
    in_groups = launch.command == "collectives" or (
        launch.command == "burnin" and any(rows_behind(result, finding) for finding in findings)
    )
    # Groups are the same only among the same ranks.
    everywhere = [replace(findings[0], kind="cluster", endpoints=launch.endpoints)]
    hosts = _hosts(result).for_retest([*findings, *everywhere] if in_groups else findings)
    job = slurm_job_of(launch)
    if not all(ONE_HOST.fullmatch(job.name_of(host)) for host in hosts):
        return []
    command = ["topodiag", *_command(result, findings, in_groups), *_job_flags(result)]
    if any(finding.from_readings or finding.kind in ("cable", "routing") for finding in findings):
        command.append("--collect")  # only the switches' counters and tables can clear those
    if job.id:
        faulty = {node: own for node, own in _faulty_nodes(result).items() if node in hosts}
        drained = {node: _drain(result, node, own) for node, own in faulty.items()}
        lost = [node for node, own in faulty.items() if any(finding.kind == "stall" for finding in own)]
        return retest_lines(job, hosts, drained, lost, command)
    places = ",".join(f"{host}:{ranks}" for host, ranks in hosts.items())
    words = ("mpirun", "-n", str(sum(hosts.values())), "-host", places, *command)
    return [shlex.join(map(printable, words))]


def resume_commands(result: Result) -> list[str]:
    """Return the line that puts drained nodes back in service, if this is their retest and they passed it."""
    job, endpoints = slurm_job_of(result.launch), result.topology.endpoints
    if not job.retest_of or result.verdict != "pass":
        return []
    tested = result.coverage.launched if result.launch.command == "preflight" else result.coverage.measured
    doubtful = {
        *np.flatnonzero(~tested),
        *(end for f in result.findings if not f.waived for end in f.endpoints),
    }
    sound = {end.node for end in endpoints} - {endpoints[end].node for end in doubtful}
    return resume_lines(job, sound)


def _drain(result: Result, node: str, findings: Sequence[Finding]) -> str:
    job = slurm_job_of(result.launch)
    reason = short_reason(findings) if job.id else f"topodiag: {', '.join(f.id for f in findings)}"
    settings = (
        f"NodeName={job.name_of(node)}",
        "State=DRAIN",
        f"Reason={printable(reason)[:MOST_REASON_CHARS]}",
    )
    return shlex.join(("scontrol", "update", *settings))


def _command(result: Result, findings: Sequence[Finding], in_groups: bool) -> list[str]:
    """Return the command that could show the findings again, with its own flags."""
    command, settings = result.launch.command, result.launch.settings
    if "suite_file" in settings:
        suite = ["burnin", str(settings["suite_file"])]
        if any(finding.intermittent for finding in findings):  # one short run could not clear it
            duration = [f"--duration={settings['duration']:.10g}s"] if "duration" in settings else []
            return [*suite, *duration, *_given(settings, ["cycles"])]
        if in_groups or len({finding.latency_us is None for finding in findings}) > 1:
            return [*suite, "--cycles=1"]
    if command == "collectives":
        return [command, *_given(settings, COLLECTIVE_FLAGS)]
    if findings[0].latency_us is not None:  # a test of bandwidth would pass it
        return ["latency", *_given(settings, ["size", "iters"])]
    return [command if command == "preflight" else "diagnose"]


def _given(settings: Mapping[str, Any], names: Iterable[str]) -> Iterator[str]:
    """Yield the flags that a run was given, as they would be typed."""
    for name in names:
        value, flag = settings.get(name), f"--{name.replace('_', '-')}"
        if isinstance(value, list | tuple):
            value = ",".join(map(str, value)) or None
        if value is True:
            yield flag
        elif value is not False and value not in (None, _USUAL.get(name)):
            yield f"{flag}={value}"


def _job_flags(result: Result) -> Iterator[str]:
    launch, settings = result.launch, result.launch.settings
    # A topology that was made from the hosts is made again: as a file it would be held against them.
    from_file = "topology" in settings or not all(switch.assumed for switch in result.topology.switches)
    if result.folder and from_file:
        yield from ("--topology", str(result.folder.absolute() / TOPOLOGY_FILE))
    if launch.transport in OUR_TRANSPORTS:
        yield from ("--transport", launch.transport)
    if settings.get("share_gpu"):
        yield "--share-gpu"
    if settings.get("nccl_env") == "site" and launch.command != "collectives":
        yield from ("--nccl-env", "site")


def _faulty_nodes(result: Result) -> dict[str, list[Finding]]:
    """Return, in the topology's order, the nodes that are surely at fault themselves."""
    nodes: dict[str, list[Finding]] = {}
    findings = [
        f for f in result.findings if f.kind in HOST_SIDE and not (f.waived or result.launch.simulated)
    ]
    job = slurm_job_of(result.launch)
    for finding in sorted(findings, key=lambda finding: finding.endpoints[:1]):
        where = {result.topology.endpoints[i].node for i in finding.endpoints}
        certain = finding.severity == "fail" and finding.confirmed and len(finding.candidates) < 2
        if certain and len(where) == 1 and ONE_HOST.fullmatch(job.name_of(node := where.pop())):
            nodes.setdefault(node, []).append(finding)
    return nodes


class _Hosts:
    """A result's nodes under each leaf, those that it showed to be sound first."""

    def __init__(self, result: Result) -> None:
        topology, fabric = result.topology, Fabric(result.topology)
        self._names = [node.name for node in topology.nodes]
        self._node_of, self._leaf_of = fabric.node_of.tolist(), fabric.leaf_of.tolist()
        self._island_of = fabric.island_of.tolist()
        launched = result.coverage.launched
        self._ranks = Counter[int]()
        for node, endpoint in zip(self._node_of, topology.endpoints, strict=True):
            self._ranks[node] += max(len(endpoint.gpus), 1)
        doubts = (result.endpoints.status != LinkStatus.OK) & launched
        doubts[[end for finding in result.findings for end in finding.endpoints]] = True
        self._doubts = np.bincount(fabric.node_of, doubts, len(self._names))
        self._by_leaf: dict[int, dict[int, None]] = {}
        self._leaves: dict[int, dict[int, None]] = {}
        for end in sorted(np.flatnonzero(launched).tolist(), key=lambda i: self._doubts[self._node_of[i]]):
            self._by_leaf.setdefault(self._leaf_of[end], {})[self._node_of[end]] = None
            self._leaves.setdefault(self._island_of[end], {})[self._leaf_of[end]] = None

    def for_retest(self, findings: Sequence[Finding]) -> dict[str, int]:
        """Return the hosts to launch on, each with its number of ranks."""
        suspects = {self._node_of[end] for finding in findings for end in finding.endpoints}
        nodes = set(suspects)
        for finding in findings:
            for leaf, end in {self._leaf_of[end]: end for end in finding.endpoints}.items():
                others = (n for other in self._leaves_near(end) for n in self._by_leaf[other])
                partners = _first((n for n in others if n not in suspects), GOOD_PARTNERS)
                nodes.update(partners)
                if finding.kind in ("uplinks", "switch"):  # only its full load, beside a peer's, shows these
                    peer = [other for other in self._leaves_near(end) if other != leaf][:1]
                    nodes.update(node for each in (leaf, *peer) for node in self._by_leaf.get(each, ()))
        return {self._names[node]: self._ranks[node] for node in sorted(nodes)}

    def _leaves_near(self, end: int) -> Iterator[int]:
        """Yield an endpoint's own leaf, and then the others that it can reach."""
        own = self._leaf_of[end]
        if own in self._by_leaf:
            yield own
        yield from (leaf for leaf in self._leaves.get(self._island_of[end], ()) if leaf != own)


def _first(nodes: Iterable[int], count: int) -> set[int]:
    chosen: set[int] = set()
    for node in nodes:
        chosen.add(node)
        if len(chosen) == count:
            break
    return chosen


_latest: list[tuple[weakref.ref[Result], _Hosts]] = []


def _hosts(result: Result) -> _Hosts:
    """Index a result once, however many of its findings a work list asks about."""
    if not _latest or _latest[0][0]() is not result:
        _latest[:] = [(weakref.ref(result), _Hosts(result))]
    return _latest[0][1]
