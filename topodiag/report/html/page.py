"""Fill the page's template, and inline its style, its scripts and its data."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from topodiag.messages import counted, printable
from topodiag.report import claims, figures, headline
from topodiag.report.html.data import page_data
from topodiag.report.html.findings import MAX_FINDINGS
from topodiag.report.layout import Section
from topodiag.report.markdown import SECTIONS
from topodiag.report.record import record_section
from topodiag.report.view import SectionName, View
from topodiag.report.worklist.jobs import WorkList
from topodiag.report.worklist.swaps import next_steps
from topodiag.report.worklist.tables import worklist_section
from topodiag.version import __version__

STYLES = ("page", "plots", "print")
SCRIPTS = (
    "data",
    "plot",
    "pins",
    "places",
    "tables",
    "closeup",
    "fabric",
    "heatmap",
    "matrix",
    "charts",
    "search",
    "main",
)
"""In the order that they need each other."""


def render_html(view: View) -> str:
    """Return the page."""
    script = f'(() => {{\n"use strict";\n{_assets(SCRIPTS, "js")}}})();'
    work = WorkList(view)
    sections = {name: each for name in view.sections if (each := _section(view, name, work)) is not None}
    return _template().render(
        view=view,
        result=view.result,
        headline=headline,
        figures=figures,
        claims=claims,
        version=__version__,
        findings=view.findings[:MAX_FINDINGS],
        actions=next_steps(view.findings[:MAX_FINDINGS]),
        sections=sections,
        data=page_data(view, work),
        record=record_section(view),
        style=Markup(_assets(STYLES, "css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals["counted"] = counted  # imported macros see only globals
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template("page.html")


@cache
def _assets(names: tuple[str, ...], suffix: str) -> str:
    folder = files(__package__) / "assets"
    return "\n".join((folder / f"{name}.{suffix}").read_text("utf-8") for name in names)


def _section(view: View, name: SectionName, work: WorkList) -> Section | None:
    """Return a section's words, or None if the run gives it nothing to show. Scripts draw the pictures."""
    result = view.result
    measured = bool(view.shown_flows.any())
    pictures = {
        "findings": (f"Findings ({len(view.findings)})", bool(result.findings)),
        "fabric": ("Fabric", bool(view.shown.any())),
        "heatmap": ("Nodes and rails", bool(view.shown.any())),
        "matrix": ("Pair matrix", measured),
        "spread": ("Spread of bandwidth", measured),
    }
    if name in pictures:
        title, present = pictures[name]
        return Section(title) if present else None
    if name == "worklist":
        return worklist_section(view, view.max_rows, work) if result.findings else None
    return SECTIONS[name](view) or None
