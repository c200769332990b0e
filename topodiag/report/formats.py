"""Render a report in any format, and write it to a file. A format is imported only when it is asked for."""

import os
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from topodiag.errors import InputError
from topodiag.journal.reader import is_run_folder
from topodiag.report.view import View

Format = Literal["html", "markdown", "json", "csv", "junit", "prometheus", "graphml"]
RENDERERS: dict[Format, str] = {
    "html": "html:render_html",
    "markdown": "markdown:render_markdown",
    "json": "json_format:render_json",
    "csv": "worklist:render_csv",
    "junit": "junit:render_junit",
    "prometheus": "prometheus:render_prometheus",
    "graphml": "graphml:render_graphml",
}
BY_SUFFIX: dict[str, Format] = {
    ".html": "html",
    ".htm": "html",
    ".md": "markdown",
    ".json": "json",
    ".csv": "csv",
    ".xml": "junit",
    ".prom": "prometheus",
    ".graphml": "graphml",
}
FOR_PEOPLE: tuple[Format, ...] = ("html", "markdown", "csv")
RUN_FILES = ("journal.jsonl", "topology.yaml")


def render(view: View, format: Format) -> str:
    """Return a report's text. What machines read is never filtered: a pipeline must see every failure."""
    renderer: Callable[[View], str] = pkgutil.resolve_name(f"topodiag.report.{RENDERERS[format]}")
    return renderer(view if format in FOR_PEOPLE else view.unfiltered())


def write_whole(path: Path, text: str) -> None:
    """Replace a file in one step, so that no reader, such as Prometheus, ever sees half of it."""
    data = text.encode(errors="backslashreplace")
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_bytes(data)
        return
    target = path.resolve()
    if target.name in RUN_FILES and is_run_folder(target.parent):
        raise InputError("this file is part of a run", "write the report under another name", path)
    draft = target.with_name(f".topodiag-{os.urandom(8).hex()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # or a crash of this host could leave the new name on an empty file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot be written: {error.strerror}", "choose another place with -o", path
        ) from None
