"""The Python API. `import topodiag` offers these names, and imports this module at their first use."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import networkx as nx

from topodiag.analysis import analyze as analysis
from topodiag.analysis.result import Result
from topodiag.analysis.waivers import load_waivers
from topodiag.core.findings import Finding as Finding
from topodiag.errors import InputError
from topodiag.importers import measurements
from topodiag.importers.topology import load_topology as read_topology
from topodiag.journal.records import Run
from topodiag.report import formats, json_format
from topodiag.report.graphml import annotated_graph
from topodiag.report.spec import load_spec, make_signoff_view, make_view
from topodiag.topology import graph
from topodiag.topology.model import Topology

StrPath = str | PathLike[str]


def load_topology(path: StrPath) -> Topology:
    """Read a topology YAML, or any file that `topodiag topology import` reads."""
    return read_topology(Path(path))


def load_run(path: StrPath, *more: StrPath, topology: Topology | StrPath | None = None) -> Run:
    """Open a run folder, or else measurement CSVs or other tools' logs, which may be given a topology."""
    if topology is not None and not isinstance(topology, Topology):
        topology = load_topology(topology)
    return measurements.load_run([Path(each) for each in (path, *more)], topology)


def analyze(run: Run | StrPath, *, waivers: StrPath | None = None) -> Result:
    """Return the verdict on a run, or on whatever `load_run` finds at a path."""
    accepted = load_waivers(waivers) if waivers else ()
    return analysis.analyze(run if isinstance(run, Run) else load_run(run), accepted)


def to_graph(source: Topology | Run | Result) -> nx.MultiGraph:
    """Return endpoints and switches joined by cables; a run or a result adds its measurements."""
    if isinstance(source, Topology):
        return graph.to_graph(source)
    return annotated_graph(source if isinstance(source, Result) else analyze(source))


def to_dict(result: Result) -> dict[str, Any]:
    """Return the document that `--json` prints."""
    return json_format.to_document(result)


def render_report(
    source: Run | Result | StrPath | Mapping[str, Run | Result | StrPath],
    format: formats.Format = "html",
    *,
    spec: StrPath | None = None,
    redact: bool = False,
    waivers: StrPath | None = None,
) -> str:
    """Return the text that `topodiag report --format` writes. Runs by name give one sign-off."""
    if format not in formats.RENDERERS:
        raise InputError(f"there is no format {format!r}", f"choose one of {', '.join(formats.RENDERERS)}")
    choices = load_spec(spec) if spec else None, redact, load_waivers(waivers) if waivers else ()
    if not isinstance(source, Mapping):
        return formats.render(make_view(_opened(source), *choices), format)
    if not source:
        raise InputError("there is no run to report on", "give at least one")
    runs = {name: _opened(each) for name, each in source.items()}
    return formats.render(make_signoff_view(runs, *choices), format)


def _opened(source: Run | Result | StrPath) -> Run | Result:
    return source if isinstance(source, Run | Result) else load_run(source)
