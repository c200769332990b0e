"""The technician's work list: findings as jobs, each with its retest, in CSV and as tables to read.

A job is done once: a swap is one, a slow host is one, and each missing uplink is one.
"""

import csv
import io
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from topodiag.analysis.audit.cabling import Cabling
from topodiag.analysis.repair import audit_command, retest_command
from topodiag.analysis.requirement import rows_behind
from topodiag.analysis.result import Result
from topodiag.analysis.wording import listed
from topodiag.core.causes import CAUSES
from topodiag.core.findings import Finding
from topodiag.hostrange import natural_key
from topodiag.messages import printable
from topodiag.report.headline import MOST_CANDIDATES, finding_status, swaps
from topodiag.report.layout import Section, Table, known, percent, three_digits
from topodiag.report.locations import Ends, Location, MissingUplink, common_spine, missing_uplinks
from topodiag.report.view import View, cables_of, group_of, switch_of
from topodiag.topology.model import ConnectUplinks, RootCause

NOWHERE = Location()
FORMULA_STARTS = tuple("=+-@")
COLUMNS = (
    *("finding", "severity", "confirmed", "direction", "a", "a_rack", "a_port", "b", "b_rack", "b_port"),
    *("label", "measured_gbytes_per_s", "expected_gbytes_per_s", "action", "retest", "simulated"),
    *("a_nic", "b_nic", "a_cage", "b_cage", "inferred", "cables", "ratio", "candidates", "waived", "cause"),
)
"""Scripts may read these by position: add new ones at the end."""
HEADERS = ("finding", "end A", "end B", "result", "cause", "action", "retest")


@dataclass(frozen=True)
class Job:
    """One thing to do, and where."""

    findings: tuple[Finding, ...]
    """Those that it answers, the most severe first and the waived ones last."""
    actions: tuple[str, ...]
    """What each of them calls for, without repeats."""
    a: Location
    b: Location = NOWHERE
    cables: tuple[int, ...] = ()
    """Those of the topology that run from `a` to `b`. Several share the finding's measurement."""
    measured: float | None = None
    expected: float | None = None
    """GB/s of this one cable, NIC or pair; never of a pool."""
    ratio: float | None = None
    """Measured over expected, of all that the job covers."""
    inferred: bool = False
    """Its ends come from the fabric's pattern."""
    absent: bool = False
    """It is an uplink that an audit did not find."""
    label: str = ""
    """What is written on its cables."""

    @property
    def action(self) -> str:
        """Return all that is to be done."""
        return " ".join(self.actions)

    @property
    def causes(self) -> list[RootCause]:
        """Return the known causes of its findings."""
        return list(dict.fromkeys(finding.cause for finding in self.findings if finding.cause))


class WorkList:
    """The jobs that a view's findings call for. In a sign-off, each comes from the run that found it."""

    def __init__(self, view: View) -> None:
        self._runs = [_RunWork(view)]
        if view.signoff:
            shown = {finding.id for finding in view.findings}
            self._runs = [
                _RunWork(View(result, group_by=view.group_by, only_findings=rows))
                for result in view.sources
                if (rows := tuple(i for i, finding in enumerate(result.findings) if finding.id in shown))
            ]
        self._run_of = {id(job): run for run in self._runs for job in run.jobs}
        jobs = (job for run in self._runs for job in run.jobs)
        self.jobs = sorted(jobs, key=lambda job: (job.findings[0].waived, job.findings[0].severity != "fail"))
        """Failures first, and what is waived last."""

    def by_group(self) -> dict[str, list[Job]]:
        """Return the jobs under the name of each group; without grouping that is ''."""
        groups = defaultdict(list)
        for job in self.jobs:
            groups[self._run_of[id(job)].group(job)].append(job)
        return {name: groups[name] for name in sorted(groups, key=natural_key)}

    def retest(self, job: Job) -> str:
        """Return the command that shows whether a job has worked."""
        return self._run_of[id(job)].retests.of(*job.findings)

    @property
    def first_look(self) -> str | None:
        """Say which spine to look at first, where many of the missing uplinks lead to one."""
        return next(filter(None, (run.first_look for run in self._runs)), None)


class _RunWork:
    """The jobs of one run."""

    def __init__(self, view: View) -> None:
        self._view, self._result = view, view.result
        self._ends = Ends(view.result.topology)
        self._swaps = swaps(view.result.findings)
        self.retests = _Retests(view.result)

    @cached_property
    def jobs(self) -> list[Job]:
        """Return the jobs, failures first. Findings on the same cables are one job."""
        placed: dict[Hashable, Job] = {}
        for finding in self._view.findings:
            for key, job in self._jobs_of(finding):
                placed[key] = _joined(placed[key], job) if key in placed else job
        cables = self._result.topology.cables
        return [
            replace(job, label=" ".join(filter(None, (cables[i].label for i in job.cables))))
            for job in placed.values()
        ]

    @cached_property
    def first_look(self) -> str | None:
        """Say which spine to look at first, where many of the missing uplinks lead to one."""
        if not self._common_spine:
            return None
        (spine, count), total = self._common_spine, sum(map(len, self._missing.values()))
        return f"Look at {spine} first: {count} of the {total} missing uplinks lead to it."

    @cached_property
    def _cabling(self) -> Cabling:
        return Cabling(self._result.topology)

    @cached_property
    def _missing(self) -> Mapping[str, Sequence[MissingUplink]]:
        """Return the absent cables of each `uplinks` finding of an audit, by its id."""
        return {
            finding.id: missing_uplinks(self._cabling, finding.target, finding.repair)
            for finding in self._result.findings
            if isinstance(finding.repair, ConnectUplinks) and finding.target in self._cabling.links
        }

    @cached_property
    def _common_spine(self) -> tuple[str, int] | None:
        cables = [cable for cables in self._missing.values() for cable in cables]
        spines = {link.far for name in {c.switch for c in cables} for link in self._cabling.uplinks(name)}
        return common_spine(cables, len(spines.union(cable.spine for cable in cables if cable.spine)))

    def _jobs_of(self, finding: Finding) -> Iterator[tuple[Hashable, Job]]:
        """Yield a finding's jobs, each with what tells it from any other."""
        if finding.id in self._missing:
            for number, cable in enumerate(self._missing[finding.id]):
                yield (finding.id, number), self._uplink_job(finding, cable)
        elif other := self._swaps.get(finding.id):
            first, second = sorted((finding, other), key=lambda half: natural_key(half.id))
            yield ("swap", first.id), self._swap_job(first, second)
        else:
            job = self._plain_job(finding)
            yield frozenset(job.cables) or finding.id, job

    def _plain_job(self, finding: Finding) -> Job:
        at_cables = self._view.part(finding).kind != "switch" and finding.cause in (None, "cable")
        cables = tuple(cables_of(self._view, finding)) if at_cables else ()
        a, b = self._ends_of(finding, cables)
        job = Job((finding,), (finding.action or finding.summary,), a, b, cables, ratio=known(finding.ratio))
        if not self._has_own_bandwidth(finding, cables):
            return job
        return replace(job, measured=known(finding.measured), expected=known(finding.expected))

    def _ends_of(self, finding: Finding, cables: Sequence[int]) -> tuple[Location, Location]:
        """Return the two ends of a finding's cables or pair, or else its one place."""
        part, ends, labels = self._view.part(finding), self._ends, self._result.topology.labels
        if cables:
            return ends.of_cables(cables, part.device)
        if part.kind == "path" and len(finding.endpoints) == 2:
            return ends.at(labels[finding.endpoints[0]]), ends.at(labels[finding.endpoints[1]])
        if len(part.ports) == 2:  # a cable that the topology lacks, or a pair of hosts
            return ends.at(*part.ports[0]), ends.at(*part.ports[1])
        if finding.traits.part in ("node", "rail"):
            nics = dict.fromkeys(ends.at(labels[end]).nic for end in finding.endpoints)
            return ends.at(part.name)._replace(nic=" ".join(nics)), NOWHERE
        return ends.at(*part.ports[0]) if part.ports else Location(part.name), NOWHERE

    def _has_own_bandwidth(self, finding: Finding, cables: Sequence[int]) -> bool:
        """Tell whether a finding's GB/s are those of one cable, NIC or pair, and not of a pool or a group."""
        part = self._view.part(finding)
        if part.kind == "path":
            single = len(finding.endpoints) == 2 and not cables
        else:
            single = (finding.traits.at_nic or part.kind == "cable") and len(cables) <= 1
        return single and not rows_behind(self._result, finding)

    def _swap_job(self, first: Finding, second: Finding) -> Job:
        part, other_part = self._view.part(first), self._view.part(second)
        a, b = self._ends.of_cables(first.cables, part.device)
        other_a, other_b = self._ends.of_cables(second.cables, other_part.device)
        action = (
            f"Swap two cables, once: move this one from {b} to {other_b},"
            f" and that of {other_a} the other way."
        )
        if part.node is not None and part.node == other_part.node:
            action += " Or swap the two at the host, but not at both ends."
        halves = tuple(sorted((first, second), key=lambda half: (half.waived, half.severity != "fail")))
        return Job(halves, (action,), a, b, first.cables)

    def _uplink_job(self, finding: Finding, cable: MissingUplink) -> Job:
        action = "Connect or reseat this missing uplink, and check that both its ports are enabled."
        if not cable.port:
            action += " Its port is not known: look for one whose link is down."
        if cable.inferred:
            action += " Its ends are inferred from the fabric's pattern."
        if self._common_spine and self._common_spine[0] == cable.spine:
            action = f"{self.first_look} {action}"
        a, b = self._ends.at(cable.switch, cable.port), self._ends.at(cable.spine, cable.spine_port)
        return Job((finding,), (action,), a, b, inferred=cable.inferred, absent=True)

    def group(self, job: Job) -> str:
        """Return the name of a job's rail, node, leaf or rack."""
        view, grouping, finding = self._view, self._view.group_by, job.findings[0]
        if grouping is None:
            return ""
        switch = switch_of(view, finding) or view.switch_vertex.get(job.a.name)
        if switch is not None:
            places = {"leaf": view.fabric.names[switch], "rack": job.a.rack or "no rack"}
            return places.get(grouping, "between switches")
        names = {group_of(view.fabric, endpoint, grouping) for endpoint in finding.endpoints}
        return names.pop() if len(names) == 1 else f"no {grouping}"


def _joined(first: Job, other: Job) -> Job:
    actions = tuple(dict.fromkeys((*first.actions, *other.actions)))
    findings = {finding.id: finding for finding in (*first.findings, *other.findings)}
    return replace(first, findings=tuple(findings.values()), actions=actions)


class _Retests:
    """Gives each finding of a result its retest. A simulation's are comments, since its hosts are made up."""

    def __init__(self, result: Result) -> None:
        self._prefix = "# simulated: " if result.launch.simulated else ""
        self._result = replace(result, launch=replace(result.launch, simulated=False))

    def of(self, *findings: Finding) -> str:
        """Return the command for one job's findings."""
        if self._result.launch.command == "audit":
            return audit_command(self._result, findings)
        return self._prefix + (retest_command(self._result, findings) or "")


def render_csv(view: View) -> str:
    """Return the work list as CSV in which no cell is a formula."""
    out, work = io.StringIO(), WorkList(view)
    writer = csv.DictWriter(out, COLUMNS, lineterminator="\n")
    writer.writeheader()
    for jobs in work.by_group().values():
        writer.writerows({key: _inert(cell) for key, cell in _row(view, work, job).items()} for job in jobs)
    if view.signoff:  # a run that is lacking is work too
        simulated = _yes_or_no(view.result.launch.simulated)
        for reason in view.result.incomplete:
            writer.writerow({"severity": "incomplete", "action": _inert(reason), "simulated": simulated})
    return out.getvalue()


def _row(view: View, work: WorkList, job: Job) -> dict[str, str]:
    worst = job.findings[0]
    row = {
        "finding": "; ".join(finding.id for finding in job.findings),
        "severity": worst.severity,
        "confirmed": _yes_or_no(worst.confirmed),
        "direction": worst.direction or "",
        "label": job.label,
        "measured_gbytes_per_s": "" if job.measured is None else three_digits(job.measured),
        "expected_gbytes_per_s": "" if job.expected is None else three_digits(job.expected),
        "action": job.action,
        "retest": work.retest(job),
        "simulated": _yes_or_no(view.result.launch.simulated),
        "inferred": _yes_or_no(job.inferred),
        "cables": str(len(job.cables) or ""),
        "ratio": "" if job.ratio is None else f"{job.ratio:.2f}",
        "candidates": "; ".join(worst.candidates),
        "waived": _yes_or_no(worst.waived),
        "cause": "; ".join(job.causes),
    }
    for side, end in ("a", job.a), ("b", job.b):
        row |= {side if key == "name" else f"{side}_{key}": text for key, text in end._asdict().items()}
    return row


def _yes_or_no(fact: bool) -> str:
    return "yes" if fact else "no"


def _inert(cell: str) -> str:
    cell = printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(FORMULA_STARTS) else cell


def worklist_section(view: View, max_rows: int | None = None, work: WorkList | None = None) -> Section:
    """Lay the jobs out for reading, a table for each group."""
    work = work or WorkList(view)
    if not work.jobs:
        return Section("Work list", ["No finding calls for work."])
    room = len(work.jobs) if max_rows is None else max_rows
    tables = []
    for name, jobs in work.by_group().items():
        if room > 0:
            caption = f"{(view.group_by or '').capitalize()}: {name}" if name else ""
            rows = [_cells(work, job) for job in jobs[:room]]
            tables.append(Table(caption, HEADERS, "llllllc", rows).without_blank_columns())
        room -= len(jobs)
    lines = [work.first_look] if work.first_look else []
    if room < 0:
        lines.append(f"The first {max_rows} of {len(work.jobs):,} jobs. The CSV and the Markdown have all.")
    return Section("Work list", lines, tables)


def _cells(work: WorkList, job: Job) -> tuple[str, ...]:
    worst, label = job.findings[0], job.label
    ids = "; ".join(finding.id for finding in job.findings)
    return (
        f"{finding_status(worst).upper()} {ids}{'' if worst.confirmed else ' (not confirmed)'}",
        f"{job.a}, cable {label}" if label else str(job.a),
        str(job.b),
        _outcome(job),
        "; ".join(CAUSES[cause].name for cause in job.causes),
        f"{job.action} Could be: {listed(worst.candidates, MOST_CANDIDATES)}."
        if worst.candidates
        else job.action,
        work.retest(job),
    )


def _outcome(job: Job) -> str:
    if job.measured is not None:
        return three_digits(job.measured) + (
            f" of {three_digits(job.expected)} GB/s" if job.expected else " GB/s"
        )
    if job.ratio is None:
        return ""
    pool = f", {len(job.cables)} cables together" if len(job.cables) > 1 else ""
    return f"{percent(job.ratio)} of expected{pool}"
