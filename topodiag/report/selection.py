"""Apply a report definition to a run: its marks, its filter, and redaction."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from topodiag.analysis.analyze import analyze
from topodiag.analysis.result import Finding, Result, Waiver
from topodiag.analysis.signoff.join import sign_off
from topodiag.analysis.signoff.model import STAGES
from topodiag.analysis.waivers import waive
from topodiag.arrays import Bools
from topodiag.hostrange import abridge, match_hosts
from topodiag.journal.reader import open_run
from topodiag.journal.records import Run
from topodiag.report.other_marks import judge_by
from topodiag.report.redaction.redact import redact
from topodiag.report.spec import Spec
from topodiag.report.view import Grouping, Original, SectionName, View, group_of
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Topology

PLACES: dict[str, Grouping] = {"nodes": "node", "rails": "rail", "racks": "rack", "leaves": "leaf"}


def make_view(
    source: Run | Result, spec: Spec | None = None, redacted: bool = False, waivers: Sequence[Waiver] = ()
) -> View:
    """Return what a report shows of a run. A result keeps its own waivers unless others are given."""
    own = source if isinstance(source, Result) else analyze(source)
    waivers = waivers or own.waivers
    judged, own = waive(_by_marks(own, source, spec), waivers), waive(own, waivers)
    return _defined(View(judged, original=_original(own, judged)), spec, redacted)


def make_signoff_view(
    sources: Mapping[str, Run | Result],
    spec: Spec | None = None,
    redacted: bool = False,
    waivers: Sequence[Waiver] = (),
) -> View:
    """Return what one report shows of several runs of a cluster, which are given by name."""
    required = spec.document.value.requires if spec else STAGES
    own = {name: run if isinstance(run, Result) else analyze(run) for name, run in sources.items()}
    signoff = by_own_marks = sign_off(own, waivers, required)
    judged = {name: _by_marks(result, sources[name], spec) for name, result in own.items()}
    if any(judged[name] is not own[name] for name in own):
        signoff = sign_off(judged, waivers, required)
    original = _original(by_own_marks.result, signoff.result)
    view = View(signoff.result, sections=get_args(SectionName), original=original, signoff=signoff)
    return _defined(view, spec, redacted)


def _defined(view: View, spec: Spec | None, redacted: bool) -> View:
    if spec:
        definition = spec.document.value
        view = _filtered(view, spec)
        view = replace(
            view, title=definition.title, sections=definition.sections, group_by=definition.group_by
        )
        redacted = redacted or definition.redact
    return redact(view) if redacted else view


def check_spec(spec: Spec, topology: Topology) -> None:
    """Refuse, before a long run, a definition whose marks or filter do not fit its topology."""
    spec.marks(topology.marks)
    _masks(Fabric(topology), spec)


def _by_marks(result: Result, source: Run | Result, spec: Spec | None) -> Result:
    """Judge the same samples again, if the definition's marks are not the run's."""
    own = result.topology.marks
    if spec is None or (marks := spec.marks(own)) == own:
        return result
    if isinstance(source, Result):
        if source.folder is None:
            problem = "other marks need the run's samples, and this result has no run folder"
            raise spec.document.error(problem, "save the run, or leave `marks` out", "marks")
        source = open_run(source.folder)
    return judge_by(source, marks)


def _original(own: Result, judged: Result) -> Original | None:
    return None if own.topology.marks == judged.topology.marks else Original(own.topology.marks, own.verdict)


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
