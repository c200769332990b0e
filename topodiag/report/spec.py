"""Report definitions: YAML that says what a report holds and where it goes.

`load_spec` reads one. `make_view` applies it to a run: first its thresholds, then its filter, then redaction.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Literal, get_args

import numpy as np
from pydantic import Field

from topodiag.analysis.analyze import analyze
from topodiag.analysis.analyzer import Step, in_steps
from topodiag.analysis.result import Result, Waiver
from topodiag.analysis.retests.batch import plan_retests
from topodiag.analysis.sign_off import sign_off
from topodiag.analysis.stages import STAGES, StageName
from topodiag.analysis.waivers import waive
from topodiag.arrays import Bools
from topodiag.core.findings import KINDS, Finding
from topodiag.errors import InputError
from topodiag.hostrange import abridge, expand, match_hosts
from topodiag.journal.reader import open_run
from topodiag.journal.records import Run
from topodiag.report.formats import Format, render, write_whole
from topodiag.report.redaction import redact
from topodiag.report.view import DEFAULT_SECTIONS, Grouping, Original, SectionName, View, group_of
from topodiag.shipped import find_file
from topodiag.topology.fabric import Fabric
from topodiag.topology.load import MarksEntry
from topodiag.topology.model import Marks, Topology
from topodiag.yamlfile import ANY_CASE, ONE_OR_MANY, Document, FileModel, load_yaml, parsed_by

SHIPPED = ("acceptance", "worklist", "vendor")
PLACES: dict[str, Grouping] = {"nodes": "node", "rails": "rail", "racks": "rack", "leaves": "leaf"}
UNSETTLED = (
    "this report's thresholds call for retests that the run did not make;"
    " put them under `marks` in the topology, and measure again"
)
Names = Annotated[list[Annotated[list[str], parsed_by(expand)]], ONE_OR_MANY]


def _kind(text: str) -> str:
    if text.lower() not in KINDS:
        raise InputError(f"{text[:60]!r} is no kind of finding", f"choose from {', '.join(KINDS)}")
    return text.lower()


def _stage(text: str) -> str:
    """Take a stage's command for the stage."""
    return {"diagnose": "diagnosis", "burnin": "burn-in"}.get(text.lower(), text.lower())


class Filter(FileModel):
    """What a report lists. Every key that is given must match."""

    nodes: Names = Field(default=[])
    rails: Names = Field(default=[])
    racks: Names = Field(default=[])
    leaves: Names = Field(default=[])
    kinds: Annotated[list[Annotated[str, parsed_by(_kind)]], ONE_OR_MANY] = Field(default=[])
    severity: Annotated[Literal["fail", "warn"], ANY_CASE] | None = None


class Output(FileModel):
    """A file to write, relative to the report's folder."""

    format: Annotated[Format, ANY_CASE]
    file: Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]


class Definition(FileModel):
    """A report definition as it is written."""

    version: Literal["1"] = "1"
    title: str | None = None
    sections: Annotated[tuple[Annotated[SectionName, ANY_CASE], ...], ONE_OR_MANY] = DEFAULT_SECTIONS
    filter: Filter = Filter()
    group_by: Annotated[Grouping, ANY_CASE] | None = None
    marks: MarksEntry = MarksEntry()
    requires: Annotated[tuple[Annotated[StageName, parsed_by(_stage)], ...], ONE_OR_MANY] = STAGES
    redact: bool = False
    outputs: Annotated[list[Output], ONE_OR_MANY] = Field(default=[])


@dataclass(frozen=True)
class Spec:
    """A definition, and its file, in which a mistake that only a run reveals can still be placed."""

    document: Document[Definition]

    @property
    def outputs(self) -> list[Output]:
        """Return the files to write: by default, HTML named after the definition."""
        return self.document.value.outputs or [
            Output(format="html", file=f"{Path(self.document.file).stem}.html")
        ]

    @property
    def signs_off(self) -> bool:
        """Tell whether it names the stages of an acceptance, which a single run is then held to as well."""
        return "requires" in self.document.value.model_fields_set

    def thresholds(self, own: Marks) -> Marks:
        """Return a run's thresholds with this definition's laid over them."""
        given = self.document.value.marks.model_dump(exclude_none=True)
        marks = replace(own, **given)
        for row in ("peer", "line"):
            warn, fail = getattr(marks, f"{row}_warn"), getattr(marks, f"{row}_fail")
            if warn < fail and f"{row}_warn" not in given:
                marks = replace(marks, **{f"{row}_warn": fail})
            elif warn < fail:
                problem = f"{row}_warn ({warn:g}) is under {row}_fail ({fail:g})"
                raise self.document.error(problem, f"raise it, or lower {row}_fail", "marks", f"{row}_warn")
        return marks


def load_spec(name_or_path: str | PathLike[str], beside: Path | None = None) -> Spec:
    """Read a definition: a file, relative to the folder `beside`, or the name of one that is shipped."""
    path = find_file(name_or_path, "report definition", "reports", SHIPPED, beside or Path())
    document = load_yaml(path, Definition)
    _refuse_repeats(document, "sections", list(document.value.sections))
    _refuse_repeats(document, "outputs", [os.path.normpath(output.file) for output in document.value.outputs])
    spec = Spec(document)
    spec.thresholds(Marks(peer_warn=1, peer_fail=0, line_warn=1, line_fail=0))  # wrong whatever the run's are
    return spec


def _refuse_repeats(document: Document[Definition], key: str, values: list[str]) -> None:
    seen = set()
    for index, value in enumerate(values):
        if value in seen:
            raise document.error(f"{key} has {value!r} twice", "keep one", key, index)
        seen.add(value)


def check_spec(spec: Spec, topology: Topology) -> None:
    """Refuse, before a long run, a definition whose thresholds or filter do not fit its topology."""
    spec.thresholds(topology.marks)
    _masks(Fabric(topology), spec)


def write_reports(source: Run | Result, spec: Spec, folder: Path) -> list[Path]:
    """Write each output of a definition under a folder, and return their paths."""
    view = make_view(source, spec)
    paths = [folder / output.file for output in spec.outputs]
    for path, output in zip(paths, spec.outputs, strict=True):
        write_whole(path, render(view, output.format))
    return paths


def make_view(
    source: Run | Result, spec: Spec | None = None, redacted: bool = False, waivers: Sequence[Waiver] = ()
) -> View:
    """Return what a report shows of a run. A result keeps its own waivers unless others are given."""
    if spec and spec.signs_off:
        name = source.folder.resolve().name if source.folder else "run"
        kept = source.waivers if isinstance(source, Result) else ()
        return make_signoff_view({name: source}, spec, redacted, waivers or kept)
    own = source if isinstance(source, Result) else analyze(source)
    waivers = waivers or own.waivers
    analyzed, own = waive(_with_thresholds(own, source, spec), waivers), waive(own, waivers)
    return defined(View(analyzed, original=_original(own, analyzed)), spec, redacted)


def make_signoff_view(
    sources: Mapping[str, Run | Result],
    spec: Spec | None = None,
    redacted: bool = False,
    waivers: Sequence[Waiver] = (),
) -> View:
    """Return what one report shows of several runs of a cluster, which are given by name."""
    required = spec.document.value.requires if spec else STAGES
    own = {name: run if isinstance(run, Result) else analyze(run) for name, run in sources.items()}
    signoff = by_own_thresholds = sign_off(own, waivers, required)
    analyzed = {name: _with_thresholds(result, sources[name], spec) for name, result in own.items()}
    if any(analyzed[name] is not own[name] for name in own):
        signoff = sign_off(analyzed, waivers, required)
    original = _original(by_own_thresholds.result, signoff.result)
    view = View(signoff.result, sections=get_args(SectionName), original=original, signoff=signoff)
    return defined(view, spec, redacted)


def defined(view: View, spec: Spec | None, redacted: bool = False) -> View:
    """Return a view with a definition's filter, title, sections and redaction."""
    if spec:
        definition = spec.document.value
        view = _filtered(view, spec)
        view = replace(
            view, title=definition.title, sections=definition.sections, group_by=definition.group_by
        )
        redacted = redacted or definition.redact
    return redact(view) if redacted else view


def _with_thresholds(result: Result, source: Run | Result, spec: Spec | None) -> Result:
    """Analyze the same samples again, if the definition's thresholds are not the run's."""
    own = result.topology.marks
    if spec is None or (marks := spec.thresholds(own)) == own:
        return result
    if isinstance(source, Result):
        if source.folder is None:
            problem = "other thresholds need the run's samples, and this result has no run folder"
            raise spec.document.error(problem, "save the run, or leave `marks` out", "marks")
        source = open_run(source.folder)
    return analyze_with(source, marks)


def analyze_with(run: Run, marks: Marks) -> Result:
    """Analyze a run with other thresholds. It cannot pass if they find a pair slow that was not retested."""
    own, topology = run.topology.marks, replace(run.topology, marks=marks)
    result = analyze(replace(run, topology=topology))
    stricter = marks.peer_fail > own.peer_fail or marks.line_fail > own.line_fail
    # Also beside a failure, which a waiver or a later run may yet set aside.
    if stricter and not result.incomplete and _wants_more_retests(run, topology):
        return replace(result, incomplete=(UNSETTLED,))
    return result


def _wants_more_retests(run: Run, topology: Topology) -> bool:
    fabrics = Fabric(run.topology), Fabric(topology)
    for step in (item for item in in_steps(run.topology, run.records()) if isinstance(item, Step)):
        for rounds in step.turns.values():
            fixed = [round_ for round_ in rounds if not round_.key.attempt and round_.role != "imported"]
            plans = (plan_retests(fabric, step.launch, fixed) for fabric in fabrics)
            made, wanted = (sum(len(round_.groups) for round_ in plan) for plan in plans)
            if wanted > made:
                return True
    return False


def _original(own: Result, analyzed: Result) -> Original | None:
    return (
        None if own.topology.marks == analyzed.topology.marks else Original(own.topology.marks, own.verdict)
    )


def _filtered(view: View, spec: Spec) -> View:
    wanted = spec.document.value.filter
    masks = _masks(view.fabric, spec)
    if not (masks or wanted.kinds or wanted.severity):
        return view
    shown = np.logical_and.reduce(masks) if masks else None
    findings = tuple(
        index
        for index, finding in enumerate(view.result.findings)
        if (not wanted.kinds or finding.kind in wanted.kinds)
        and wanted.severity in (None, finding.severity)
        and (shown is None or _touches(finding, shown))
    )
    return replace(view, only_endpoints=shown, only_findings=findings)


def _masks(fabric: Fabric, spec: Spec) -> list[Bools]:
    return [_matching(fabric, spec, key) for key in PLACES if getattr(spec.document.value.filter, key)]


def _touches(finding: Finding, shown: Bools) -> bool:
    """A finding that has no endpoints, such as a spine's, may concern any of them."""
    return not finding.endpoints or bool(shown[list(finding.endpoints)].any())


def _matching(fabric: Fabric, spec: Spec, key: str) -> Bools:
    """Return the endpoints that one key of the filter lets through. A misspelt name must not hide a fault."""
    grouping = PLACES[key]
    places = [group_of(fabric, endpoint, grouping) for endpoint in range(fabric.n_endpoints)]
    known = dict.fromkeys(places)
    chosen: set[str] = set()
    for index, names in enumerate(getattr(spec.document.value.filter, key)):
        found = _known_names(names, known, grouping)
        if not found:
            problem = f"the run has no {grouping} {abridge(names)}"
            raise spec.document.error(problem, f"it has {abridge(known)}", "filter", key, index)
        chosen |= found
    return np.array([place in chosen for place in places], bool)


def _known_names(names: list[str], known: Collection[str], grouping: Grouping) -> set[str]:
    return set(match_hosts(names, known).values()) if grouping == "node" else set(names).intersection(known)
