"""Slurm's side of the repair loop, for a run that was a Slurm job."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

from pydantic import TypeAdapter

from topodiag.analysis.result import Finding
from topodiag.errors import InputError
from topodiag.hostrange import compress, expand
from topodiag.journal.records import Launch
from topodiag.messages import printable

RETEST_OF = "TOPODIAG_RETEST_OF"
"""The printed retest names in it the drained nodes that a pass returns to service."""
# Quotes hold off the shell, but Slurm and MPI would still read `a,b`, `n[1-9]`, `n:4` or `ALL` as more.
ONE_HOST = re.compile(r"(?!all\Z)\w[\w.-]*", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class SlurmJob:
    """A launch record's `slurm` setting. A run outside Slurm has one with no `id`."""

    id: str = ""
    user: str = ""
    account: str = ""
    partition: str = ""
    gpus_per_node: str = ""
    mpi: str = ""
    retest_of: str = ""
    nodes: Mapping[str, str] = field(default_factory=dict)
    """Slurm's names, for the nodes that the topology calls otherwise."""

    def name_of(self, node: str) -> str:
        """Return Slurm's name for a node of the topology."""
        return self.nodes.get(node, node)


def slurm_job_of(launch: Launch) -> SlurmJob:
    """Return the Slurm job that a launch was part of."""
    try:
        return _reader().validate_python(launch.settings.get("slurm") or {})
    except ValueError:
        return SlurmJob()


@cache
def _reader() -> TypeAdapter[SlurmJob]:
    return TypeAdapter(SlurmJob)


def short_reason(findings: Sequence[Finding]) -> str:
    """Return a drain reason that leads with the fault: `sinfo -R` shows only its first 20 characters."""
    return f"{', '.join(map(_fault, findings))} (topodiag)"


def _fault(finding: Finding) -> str:
    if finding.kind == "stall":
        return "lost in burn-in"
    part = finding.target.partition("/")[2] or "node"
    if finding.kind in ("degraded", "missing"):
        return f"{part} {finding.kind}"
    direction = f" {finding.direction}" if finding.direction in ("tx", "rx") and finding.ratio != 0 else ""
    if finding.ratio is None and not finding.intermittent:
        return f"{part}{direction} {'faulty' if finding.latency_us is None else 'latency'}"
    level = f"at {finding.ratio:.0%}" if finding.ratio else "dead"
    return f"{part}{direction} {'flaps' if finding.intermittent else level}"


def retest_lines(
    job: SlurmJob,
    ranks: Mapping[str, int],
    drains: Mapping[str, str],
    lost: Collection[str],
    command: Sequence[str],
) -> list[str]:
    """Return the lines that run a command on some nodes, each with its ranks, and leave all as it was.

    Slurm starts nothing on a drained node. So those in `drains` are opened inside a reservation, which keeps
    other jobs off them, and are drained again by their own lines before it ends. `lost` ones may be DOWN too.
    """

    def names(nodes: Collection[str]) -> str:
        return compress(map(job.name_of, nodes))

    name = f"topodiag-{job.id}"
    reserve = ("scontrol", "create", "reservation", f"ReservationName={name}", f"Nodes={names(ranks)}")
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
        "nodelist": names(ranks),
        "nodes": len(ranks),
        "ntasks-per-node": max(ranks.values()),
        "gpus-per-node": job.gpus_per_node,
    }
    # Given to srun itself, --exclusive would leave each task one CPU.
    salloc = ["salloc", *(f"--{flag}={value}" for flag, value in flags.items() if value), "--exclusive"]
    srun = ["srun", *([f"--mpi={job.mpi}"] if job.mpi else []), "--cpu-bind=none", "--wait=30"]
    srun += ["env", f"{RETEST_OF}={names(drains)}"] if drains else []
    # A job would wait for ever for a node that stays drained, and with no reservation others could use it.
    retest = " &&\n".join(map(_line, ((*reserve, *terms), *opening, (*salloc, *srun, *command))))
    return [retest, *drains.values(), _line(("scontrol", "delete", f"ReservationName={name}"))]


def resume_lines(job: SlurmJob, sound: Collection[str]) -> list[str]:
    """Return the line that resumes those of the job's drained nodes that are among the sound ones."""
    with suppress(InputError):
        passed = set(map(job.name_of, sound))
        if nodes := [node for node in expand(job.retest_of) if node in passed and ONE_HOST.fullmatch(node)]:
            return [_line(("scontrol", "update", f"NodeName={compress(nodes)}", "State=RESUME"))]
    return []


def _line(words: Sequence[str]) -> str:
    return shlex.join(map(printable, words))
