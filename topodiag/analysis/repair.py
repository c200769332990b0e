"""The commands of the repair loop: drain the bad nodes, retest them, and resume those that passed.

They are printed for a person to run, and topodiag never runs them.
"""

import math
import re
import shlex
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from topodiag.analysis.analyze import analyze
from topodiag.analysis.clearing import Gap, LaterRun
from topodiag.analysis.compare import Change, follow_up
from topodiag.analysis.contract import BISECTION
from topodiag.analysis.requirement import Reach, Requirement, load_of, rows_behind, time_to_clear
from topodiag.analysis.result import LinkStatus, Result
from topodiag.analysis.slurm_job import SlurmJob, slurm_job_of
from topodiag.analysis.verified import good_nodes
from topodiag.analysis.waivers import as_first_seen, waive, without_waived
from topodiag.capabilities import capabilities
from topodiag.core.findings import Finding
from topodiag.errors import InputError
from topodiag.hostrange import abridge, compress
from topodiag.journal.codec import TOPOLOGY_FILE
from topodiag.journal.reader import open_run
from topodiag.journal.records import Launch
from topodiag.messages import printable
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Topology

RETEST_OF = "TOPODIAG_RETEST_OF"
"""The printed retest names in it the drained nodes that a pass returns to service."""
FOUND_IN = "TOPODIAG_FOUND_IN"
"""And in this one the folder of the run that drained them."""
# Quotes hold off the shell, but Slurm and MPI would still read `a,b`, `n[1-9]`, `n:4` or `ALL` as more.
_ONE_HOST = re.compile(r"(?!all\Z)\w[\w.-]*", re.ASCII | re.IGNORECASE)
_COLLECTIVE_FLAGS = (
    *("ops", "groups", "dtypes", "redops", "root", "in_place", "sweep", "compare_graphs", "nccl_variants"),
    *("size", "min_size", "max_size", "step_factor", "iters", "agg_iters", "graph_launches"),
)
"""Those that choose the cases. Wrong elements may come in only one of them."""
_DEFAULTS = {"step_factor": 2, "agg_iters": 1, "graph_launches": 0}
_GOOD_PARTNERS = 3
"""Healthy nodes wanted beside a suspect, so that none of them can be mistaken for it."""
_MOST_REASON_CHARS = 200


# Drain


def drain_commands(result: Result) -> list[str]:
    """Return a `scontrol` line for each node with a confirmed fault of its own."""
    return [_drain(result, node, findings) for node, findings in _faulty_nodes(result).items()]


def exclude_list(result: Result) -> str:
    """Return the nodes that failures name, as a host range for `sbatch --exclude`; empty if there are none.

    To avoid a node costs little, so this takes in those that are not drained for want of proof.
    """
    topology, named = result.topology, list[int]()
    for finding in () if result.launch.simulated else result.findings:
        if finding.severity == "fail" and not finding.waived and _lies_in_nodes(topology, finding):
            named += finding.endpoints
    names = map(slurm_job_of(result.launch).name_of, (topology.endpoints[end].node for end in sorted(named)))
    return compress(name for name in dict.fromkeys(names) if _ONE_HOST.fullmatch(name))


def _lies_in_nodes(topology: Topology, finding: Finding) -> bool:
    """Tell whether a finding is of one node, or of a path between two."""
    nodes, part = {topology.endpoints[end].node for end in finding.endpoints}, finding.traits.part
    return part in (None, "endpoint", "node", "group", "path") and len(nodes) <= 1 + (part == "path")


def _faulty_nodes(result: Result) -> dict[str, list[Finding]]:
    """Return, in the topology's order, the nodes that are surely at fault themselves."""
    nodes: dict[str, list[Finding]] = {}
    findings = [
        f for f in result.findings if f.traits.drains_node and not (f.waived or result.launch.simulated)
    ]
    job = slurm_job_of(result.launch)
    for finding in sorted(findings, key=lambda finding: finding.endpoints[:1]):
        where = {result.topology.endpoints[i].node for i in finding.endpoints}
        certain = finding.severity == "fail" and finding.confirmed and len(finding.candidates) < 2
        if certain and len(where) == 1:
            nodes.setdefault(where.pop(), []).append(finding)
    return {node: own for node, own in nodes.items() if _ONE_HOST.fullmatch(job.name_of(node))}


def _drain(result: Result, node: str, findings: Sequence[Finding]) -> str:
    job = slurm_job_of(result.launch)
    if job.id:
        reason = f"{', '.join(_fault(f, result.topology) for f in findings)} (topodiag)"
    else:
        reason = f"topodiag: {', '.join(f.id for f in findings)}"
    settings = (
        f"NodeName={job.name_of(node)}",
        "State=DRAIN",
        f"Reason={printable(reason)[:_MOST_REASON_CHARS]}",
    )
    return shlex.join(("scontrol", "update", *settings))


def _fault(finding: Finding, topology: Topology) -> str:
    """Return a fault in a few words: `sinfo -R` shows only the first 20 characters of a drain reason."""
    if finding.kind == "stall":
        return "lost in burn-in"
    part = finding.part(topology).rail or "node"
    if finding.traits.cabling:
        return f"{part} {finding.kind}"
    if finding.direction in ("tx", "rx") and finding.ratio != 0:
        part += f" {finding.direction}"
    if finding.intermittent:
        return f"{part} flaps"
    if finding.ratio is None:
        return f"{part} faulty" if finding.latency_us is None else f"{part} latency"
    return f"{part} at {finding.ratio:.0%}" if finding.ratio else f"{part} dead"


# Retest


def retest_command(result: Result, findings: Sequence[Finding] | None = None) -> str | None:
    """Return `retest_commands` as one line of shell, or one for each torchrun; None if there are none."""
    lines = [line.replace("\n", " ") for line in retest_commands(result, findings)]
    ends_in_a_comment = _by_torchrun(result.launch) and not slurm_job_of(result.launch).id
    return ("\n" if ends_in_a_comment else "; ").join(lines) or None


def retest_commands(result: Result, findings: Sequence[Finding] | None = None) -> list[str]:
    """Return the lines that test the findings again, on their nodes and a few healthy ones.

    There are none for a simulation, or for an audit of files.
    """
    launch = result.launch
    findings = result.findings if findings is None else findings
    if launch.simulated or launch.command == "audit" or not findings:
        return []
    if launch.settings.get("node") is True:
        return ["topodiag preflight --node"]
    parts = [finding for finding in findings if finding.kind != "contract"]
    retests = {tuple(_contract_command(result, f)): [f] for f in findings if f.kind == "contract"}
    if parts:
        command = tuple(_command(result, parts))
        retests = {command: [*parts, *retests.pop(command, ())], **retests}
    return [line for command, own in retests.items() for line in _launch_lines(result, own, command)]


def audit_command(result: Result, findings: Sequence[Finding]) -> str:
    """Return the audit that could clear an audit's findings. A run does not record the names of its files."""
    flags = " --against PLAN" if result.launch.settings.get("against") else ""
    if any(finding.from_readings for finding in findings):
        flags += " --counters NEW_READING --counters LATER_READING"
    if any(switch.guid for switch in result.topology.switches):
        return f"ibnetdiscover > after.txt && topodiag topology audit after.txt{flags}"
    return f"topodiag topology audit NEW_CABLING{flags}"


def _launch_lines(result: Result, findings: Sequence[Finding], words: Sequence[str]) -> list[str]:
    """Return the lines that launch one command on all the hosts that it takes to clear some findings."""
    launch, where = result.launch, list(findings)
    if any(finding.kind == "contract" for finding in findings):
        everywhere = tuple(range(len(result.topology.endpoints)))
        where.append(replace(where[0], kind="cluster", endpoints=everywhere))
    elif _in_groups(result, findings) or any(_takes_every_node(result.topology, f) for f in findings):
        where.append(replace(where[0], kind="cluster", endpoints=launch.endpoints))
    hosts = _hosts(result).for_retest(where)
    job = slurm_job_of(launch)
    if not all(_ONE_HOST.fullmatch(job.name_of(host)) for host in hosts):
        return []
    command = ["topodiag", *words, *_job_flags(result, words[0])]
    if any(finding.from_readings or finding.traits.needs_switch_data for finding in findings):
        command.append("--collect")  # only the switches' counters and tables can clear those
    if job.id:
        faulty = {node: own for node, own in _faulty_nodes(result).items() if node in hosts}
        drained = {node: _drain(result, node, own) for node, own in faulty.items()}
        lost = [node for node, own in faulty.items() if any(finding.kind == "stall" for finding in own)]
        nodes = _SlurmNodes(job, hosts, _hosts(result).stand_ins(where, hosts))
        return _slurm_retest(nodes, drained, lost, result, command)
    if _by_torchrun(launch):
        line = _line((*_torchrun(str(len(hosts)), hosts), *command))
        return [f"{line}  # on each of {compress(hosts)}"]
    places = ",".join(f"{host}:{ranks}" for host, ranks in hosts.items())
    return [_line(("mpirun", "-n", str(sum(hosts.values())), "-host", places, *command))]


def _in_groups(result: Result, findings: Sequence[Finding]) -> bool:
    """Tell whether collectives showed some of the findings. Groups are the same only among the same ranks."""
    command = result.launch.command
    return command == "collectives" or (command == "burnin" and any(rows_behind(result, f) for f in findings))


def _takes_every_node(topology: Topology, finding: Finding) -> bool:
    """Tell whether a few nodes' routes might avoid the fault, or collide so as to hide it."""
    collides = finding.traits.part in ("uplinks", "switch") and topology.routing != "adaptive"
    return not finding.endpoints or finding.kind in ("cable", "routing") or collides


def _command(result: Result, findings: Sequence[Finding]) -> list[str]:
    """Return the command that could show the findings again, with its own flags."""
    command, settings = result.launch.command, result.launch.settings
    if "suite_file" in settings:
        suite = ["burnin", str(settings["suite_file"])]
        if lengths := [length for finding in findings if (length := time_to_clear(result, finding))]:
            return [*suite, f"--duration={max(math.ceil(max(each.seconds for each in lengths)), 1)}s"]
        if _in_groups(result, findings) or len({finding.latency_us is None for finding in findings}) > 1:
            return [*suite, "--cycles=1"]
    if command == "collectives":
        return [command, *_given(settings, _COLLECTIVE_FLAGS)]
    if findings[0].latency_us is not None:  # a test of bandwidth would pass it
        return ["latency", *_given(settings, ["size", "iters"])]
    if command == "preflight":
        return [command]
    load = {} if command == "latency" else load_of(result.launch)
    return ["diagnose", *_given(load, load)]


def _contract_command(result: Result, breach: Finding) -> list[str]:
    """Return the command that measures the term of the contract that a run fell short of."""
    launch = result.launch
    term = next((term for term in result.topology.contract.min_busbw if term.name == breach.target), None)
    if term is None:
        load = load_of(launch)
        return [BISECTION if breach.target == BISECTION else "diagnose", *_given(load, load)]
    if launch.command == "collectives":
        return _command(result, [breach])
    flags = {"ops": term.op, "groups": term.groups, "size": term.size_bytes}
    return ["collectives", *_given(flags, flags)]


def _given(settings: Mapping[str, Any], names: Iterable[str]) -> Iterator[str]:
    """Yield the flags that a run was given, as they would be typed."""
    for name in names:
        value, flag = settings.get(name), f"--{name.replace('_', '-')}"
        if isinstance(value, list | tuple):
            value = ",".join(map(str, value)) or None
        if value is True:
            yield flag
        elif value is not False and value not in (None, _DEFAULTS.get(name)):
            yield f"{flag}={value}"


def _job_flags(result: Result, command: str) -> Iterator[str]:
    launch, settings = result.launch, result.launch.settings
    # A topology that was made from the hosts is made again: as a file it would be compared with them.
    if result.folder and result.has_topology_file:
        yield from ("--topology", str(result.folder.absolute() / TOPOLOGY_FILE))
    if capabilities(launch.transport).runnable:
        yield from ("--transport", launch.transport)
    if baseline := settings.get("baseline"):
        yield from ("--baseline", str(baseline))
    if settings.get("share_gpu"):
        yield "--share-gpu"
    if settings.get("nccl_env") == "site" and command != "collectives":
        yield from ("--nccl-env", "site")


def _by_torchrun(launch: Launch) -> bool:
    return launch.versions.get("control", "").startswith("torchrun")


def _torchrun(n_nodes: str, ranks: Mapping[str, int]) -> list[str]:
    """Return the words before `topodiag`. The ranks meet at the first of the hosts."""
    size = ("--nnodes", n_nodes, "--nproc-per-node", str(max(ranks.values())))
    return [
        "torchrun",
        *size,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        f"{next(iter(ranks))}:29400",
        "-m",
    ]


class _Shell(str):
    """A word that is quoted already, and that the shell is to expand."""


class _SlurmNodes:
    """The nodes of a retest. Where any verified node can be a partner, the shell chooses idle ones."""

    def __init__(self, job: SlurmJob, ranks: Mapping[str, int], stand_ins: Sequence[Sequence[str]]) -> None:
        self.job, self._stand_ins = job, stand_ins
        partners = set(stand_ins[0] if stand_ins else ())
        self.ranks = {node: count for node, count in ranks.items() if node not in partners}
        """Those that it cannot do without."""
        self._n_partners = len(partners)

    def names(self, nodes: Iterable[str]) -> str:
        """Return some nodes as a range of Slurm's names."""
        return compress(name for name in map(self.job.name_of, nodes) if _ONE_HOST.fullmatch(name))

    def choice(self) -> list[str]:
        """Return the line that sets `partners`. `sinfo -t idle` would also list those that are drained."""
        if not self._stand_ins:
            return []
        pools = _line([*filter(None, dict.fromkeys(map(self.names, self._stand_ins)))])
        partition = _line(["-p", self.job.partition]) + " " if self.job.partition else ""
        first = f'$2 == "idle" && !seen[$1]++ && n++ < {self._n_partners} {{printf ",%s", $1}}'
        states = f"sinfo -hN {partition}-n \"$pool\" -o '%N %t'"
        return [f"partners=$(for pool in {pools}; do {states}; done | awk '{first}')"]

    def word(self, flag: str) -> str:
        """Return a flag with all the nodes for its value."""
        word = f"{flag}={self.names(self.ranks)}"
        return _Shell(_line([word]) + '"${partners:?no verified node is idle}"') if self._stand_ins else word

    def count(self) -> str:
        """Return how many nodes there are."""
        if not self._stand_ins:
            return str(len(self.ranks))
        return _Shell(f'"$(({len(self.ranks)} + $(printf %s "$partners" | tr -cd , | wc -c)))"')


def _slurm_retest(
    nodes: _SlurmNodes,
    drains: Mapping[str, str],
    lost: Collection[str],
    result: Result,
    command: Sequence[str],
) -> list[str]:
    """Return the lines that run a command on some nodes, and leave all as it was.

    Slurm starts nothing on a drained node. So those in `drains` are opened inside a reservation, which keeps
    other jobs off them, and are drained again by their own lines before it ends. `lost` ones may be DOWN too.
    """
    job, names, by_torchrun = nodes.job, nodes.names, _by_torchrun(result.launch)
    name = f"topodiag-{job.id}"
    reserve = ("scontrol", "create", "reservation", f"ReservationName={name}", nodes.word("Nodes"))
    terms = (f"Users={job.user or 'root'}", "StartTime=now", "Duration=UNLIMITED", "Flags=MAINT,IGNORE_JOBS")
    states = {"UNDRAIN": [node for node in drains if node not in lost], "RESUME": list(lost)}
    opening = [
        ("scontrol", "update", f"NodeName={names(own)}", f"State={state}")
        for state, own in states.items()
        if own
    ]
    flags = {
        "reservation": name,
        "partition": job.partition,
        "account": job.account,
        "ntasks-per-node": 1 if by_torchrun else max(nodes.ranks.values()),
        "gpus-per-node": job.gpus_per_node,
    }
    # Given to srun itself, --exclusive would leave each task one CPU.
    salloc = ["salloc", *(f"--{flag}={value}" for flag, value in flags.items() if value), "--exclusive"]
    salloc += [nodes.word("--nodelist"), _Shell(f"--nodes={nodes.count()}")]
    variables = ["env", f"{RETEST_OF}={names(drains)}"] if drains else []
    if drains and result.folder:
        variables.append(f"{FOUND_IN}={result.folder.absolute()}")
    unbound = "--cpu-bind=none", "--wait=30"
    if by_torchrun:
        by_slurms_names = {job.name_of(node): count for node, count in nodes.ranks.items()}
        launcher = ["srun", *unbound, *variables, *_torchrun(nodes.count(), by_slurms_names)]
    elif job.mpi:
        launcher = ["srun", f"--mpi={job.mpi}", *unbound, *variables]
    else:
        launcher = [*variables, "mpirun"]
    # A job would wait for ever for a node that stays drained, and with no reservation others could use it.
    steps = map(_line, ((*reserve, *terms), *opening, (*salloc, *launcher, *command)))
    retest = " &&\n".join((*nodes.choice(), *steps))
    return [retest, *drains.values(), _line(("scontrol", "delete", f"ReservationName={name}"))]


class _Hosts:
    """A result's nodes under each leaf, those that it showed to be healthy first."""

    def __init__(self, result: Result) -> None:
        topology, fabric = result.topology, Fabric(result.topology)
        self._names = [node.name for node in topology.nodes]
        self._node_of, self._leaf_of = fabric.node_of.tolist(), fabric.leaf_of.tolist()
        self._island_of = fabric.island_of.tolist()
        launched = result.coverage.launched
        self._ranks = Counter[int]()
        for node, endpoint in zip(self._node_of, topology.endpoints, strict=True):
            self._ranks[node] += max(len(endpoint.gpus), 1)
        unhealthy = (result.endpoints.status != LinkStatus.OK) & launched
        unhealthy[[end for finding in result.findings for end in finding.endpoints]] = True
        self._unhealthy = np.bincount(fabric.node_of, unhealthy, len(self._names))
        self._verified = dict.fromkeys(good_nodes(result))
        self._by_leaf: dict[int, dict[int, None]] = {}
        self._leaves: dict[int, dict[int, None]] = {}
        for end in sorted(np.flatnonzero(launched).tolist(), key=lambda i: self._unhealthy[self._node_of[i]]):
            self._by_leaf.setdefault(self._leaf_of[end], {})[self._node_of[end]] = None
            self._leaves.setdefault(self._island_of[end], {})[self._leaf_of[end]] = None

    def for_retest(self, findings: Sequence[Finding]) -> dict[str, int]:
        """Return the hosts to launch on, each with its number of ranks."""
        suspects = {self._node_of[end] for finding in findings for end in finding.endpoints}
        nodes = set(suspects)
        for finding in findings:
            for leaf, end in {self._leaf_of[end]: end for end in finding.endpoints}.items():
                others = (n for other in self._leaves_near(end) for n in self._by_leaf[other])
                partners = _first((n for n in others if n not in suspects), _GOOD_PARTNERS)
                nodes.update(partners)
                if finding.traits.part in ("uplinks", "switch"):  # only full load shows them, beside a peer
                    peer = [other for other in self._leaves_near(end) if other != leaf][:1]
                    nodes.update(node for each in (leaf, *peer) for node in self._by_leaf.get(each, ()))
        return {self._names[node]: self._ranks[node] for node in sorted(nodes)}

    def stand_ins(self, findings: Sequence[Finding], hosts: Iterable[str]) -> list[list[str]]:
        """Return a retest's partners, the verified nodes under the same leaves, and all verified nodes.

        There are none where it takes just those partners, as to load a leaf's uplinks.
        """
        ends = [end for finding in findings for end in finding.endpoints]
        suspects = {self._names[self._node_of[end]] for end in ends}
        partners = [host for host in hosts if host not in suspects]
        if any(finding.traits.part in ("uplinks", "switch") for finding in findings):
            return []
        if not partners or not self._verified.keys() >= set(partners):
            return []
        leaves = dict.fromkeys(self._leaf_of[end] for end in ends)
        near = dict.fromkeys(self._names[node] for leaf in leaves for node in self._by_leaf.get(leaf, ()))
        pools = (
            [n for n in pool if n in self._verified and n not in suspects] for pool in (near, self._verified)
        )
        return [partners, *pools]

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


# Resume


def resume_commands(result: Result) -> list[str]:
    """Return the line that puts drained nodes back in service, if this is their retest and they passed it."""
    nodes = [node for node, obstacle in _retested_nodes(result).items() if obstacle is None]
    return [_line(("scontrol", "update", f"NodeName={compress(nodes)}", "State=RESUME"))] if nodes else []


def still_drained(result: Result) -> list[str]:
    """Say why a retest that passed does not resume some of its drained nodes."""
    nodes: dict[str, list[str]] = {}
    for node, obstacle in _retested_nodes(result).items():
        if isinstance(obstacle, Finding):
            nodes.setdefault(f"the retest found {obstacle.id}", []).append(node)
        elif isinstance(obstacle, Change):
            why = f"{obstacle.finding.id} is {obstacle.outcome}"
            nodes.setdefault(f"{why}: {obstacle.reason}" if obstacle.reason else why, []).append(node)
        elif obstacle:
            nodes.setdefault(str(obstacle), []).append(node)
    return [f"not resuming {abridge(own)}: {why}" for why, own in nodes.items()]


_Obstacle = Finding | Change | Gap | InputError


def _retested_nodes(result: Result) -> dict[str, _Obstacle | None]:
    """Return the drained nodes of a retest that passed, by Slurm's names, each with what keeps it drained."""
    job = slurm_job_of(result.launch)
    if not (drained := job.drained) or result.verdict != "pass":
        return {}
    known = {job.name_of(node.name) for node in result.topology.nodes}
    obstacles = dict(reversed(list(_obstacles(result, job))))
    return {node: obstacles.get(node) for node in drained if node in known and _ONE_HOST.fullmatch(node)}


def _obstacles(result: Result, job: SlurmJob) -> Iterator[tuple[str, _Obstacle]]:
    """Yield Slurm's name for a node, with something that keeps it out of service.

    Each fault that drained it must be fixed, as `compare` would say. All its endpoints must have been tested,
    and have no finding.
    """
    topology, transport, held = result.topology, None, set[str]()
    if job.found_in:
        earlier = _earlier_run(job.found_in, result.launch.time)
        if isinstance(earlier, InputError):
            yield from ((job.name_of(node.name), earlier) for node in topology.nodes)
            return
        waivers = as_first_seen(result.waivers, (*earlier.findings, *result.findings))
        earlier, result, transport = waive(earlier, waivers), waive(result, waivers), earlier.launch.transport
        faults = [(node, finding) for node, own in _faulty_nodes(earlier).items() for finding in own]
        changes = follow_up(replace(earlier, findings=tuple(finding for _, finding in faults)), result)
        earlier_job = slurm_job_of(earlier.launch)
        for (node, _), change in zip(faults, changes, strict=True):
            held.add(earlier_job.name_of(node))
            if change.outcome != "fixed":
                yield earlier_job.name_of(node), change
    names = [job.name_of(endpoint.node) for endpoint in topology.endpoints]
    for finding in without_waived(result).findings:
        yield from ((names[end], finding) for end in finding.endpoints)
    if len({names[end] for end in np.flatnonzero(result.coverage.measured)}) == 2:
        alone = InputError("two nodes vouch for neither, and no earlier run says what its peers had")
        yield from ((name, alone) for name in names if name not in held)
    reach = Reach.LAUNCH if result.launch.command == "preflight" else Reach.TRAFFIC
    need = Requirement(topology, tuple(range(len(names))), reach, transport=transport)
    for gap in LaterRun(result, topology).lacks(need):
        yield from ((names[end], replace(gap, endpoints=(end,))) for end in gap.endpoints or need.endpoints)


@lru_cache(maxsize=1)
def _earlier_run(folder: str, retest_time: float) -> Result | InputError:
    """Analyze the run that drained the nodes, once for all the reports of one retest."""
    try:
        return analyze(open_run(Path(folder)))
    except (InputError, OSError):
        return InputError(f"the run that drained it, {folder}, cannot be read", "use `topodiag compare`")


def _line(words: Sequence[str]) -> str:
    return " ".join(word if isinstance(word, _Shell) else shlex.quote(printable(word)) for word in words)
