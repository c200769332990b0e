"""Report definitions: YAML that says what a report holds and where it goes."""

import os
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from topodiag.analysis.signoff.model import STAGES, StageName
from topodiag.errors import InputError
from topodiag.hostrange import expand
from topodiag.report.formats import Format
from topodiag.report.view import DEFAULT_SECTIONS, Grouping, SectionName
from topodiag.topology.model import Marks
from topodiag.topology.schema import MarksEntry
from topodiag.yamlfile import ANY_CASE, ONE_OR_MANY, Document, FileModel, load_yaml, parsed_by

SHIPPED = ("acceptance", "worklist", "vendor")

Names = Annotated[list[Annotated[list[str], parsed_by(expand)]], ONE_OR_MANY]
Kind = Literal[
    "endpoint",
    "node",
    "switch",
    "uplinks",
    "cable",
    "rail",
    "cluster",
    "path",
    "stall",
    "corruption",
    "miswired",
    "degraded",
    "missing",
    "group",
    "drift",
    "placement",
    "contract",
    "routing",
]


def _stage(text: str) -> str:
    """Take a stage's command for the stage."""
    return {"diagnose": "diagnosis", "burnin": "burn-in"}.get(text.lower(), text.lower())


class Filter(FileModel):
    """What a report lists. Every key that is given must match."""

    nodes: Names = Field(default=[])
    rails: Names = Field(default=[])
    racks: Names = Field(default=[])
    leaves: Names = Field(default=[])
    kinds: Annotated[list[Annotated[Kind, ANY_CASE]], ONE_OR_MANY] = Field(default=[])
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

    def marks(self, own: Marks) -> Marks:
        """Return a run's marks with this definition's laid over them."""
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
    path = (beside or Path()) / name_or_path
    if os.fspath(name_or_path) in SHIPPED and not path.is_file():
        path = _shipped_folder() / f"{name_or_path}.yaml"
    elif not path.exists():
        remedy = f"give a YAML file or one of {', '.join(SHIPPED)}"
        raise InputError(f"there is no report definition {str(path)!r}", remedy)
    document = load_yaml(path, Definition)
    _refuse_repeats(document, "sections", list(document.value.sections))
    _refuse_repeats(document, "outputs", [os.path.normpath(output.file) for output in document.value.outputs])
    spec = Spec(document)
    spec.marks(Marks(peer_warn=1, peer_fail=0, line_warn=1, line_fail=0))  # wrong whatever the run's are
    return spec


def _shipped_folder() -> Path:
    """Return where the wheel puts reports/*.yaml or, in a checkout, reports/ itself."""
    here = Path(__file__).resolve().parent
    return here / "definitions" if (here / "definitions").is_dir() else here.parents[1] / "reports"


def _refuse_repeats(document: Document[Definition], key: str, values: list[str]) -> None:
    seen = set()
    for index, value in enumerate(values):
        if value in seen:
            raise document.error(f"{key} has {value!r} twice", "keep one", key, index)
        seen.add(value)
