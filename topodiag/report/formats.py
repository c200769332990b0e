"""Render a report in any format, and write it to a file. A format is imported only when it is asked for."""

import os
import pkgutil
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from topodiag.errors import DISK_FULL, InputError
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
RUN_FILES = ("journal.jsonl", "topology.yaml", "routes.npz")
_KEY_START = re.compile(rb'\{\s*"[a-z]+-\d{4}":')


def render(view: View, format: Format) -> str:
    """Return a report's text. What machines read is never filtered: a pipeline must see every failure."""
    renderer: Callable[[View], str] = pkgutil.resolve_name(f"topodiag.report.{RENDERERS[format]}")
    return renderer(view if format in FOR_PEOPLE else view.unfiltered())


def write_whole(path: Path, text: str, private: bool = False) -> bool:
    """Write a file in one step, so that no reader, such as Prometheus, ever sees half of it.

    Tell whether that replaced another. A `private` one is for its owner's eyes alone.
    """
    data = text.encode(errors="backslashreplace")
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        with suppress(BrokenPipeError):
            path.write_bytes(data)
        return False
    target = path.resolve()
    draft = target.with_name(f".topodiag-{os.urandom(8).hex()}.tmp")
    try:
        old = target.stat() if target.exists() else None
        if not private:
            check_replaceable(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.touch(0o600 if private else 0o666, exist_ok=False)
            if old and not private:
                with suppress(OSError):  # some file systems have no modes
                    draft.chmod(stat.S_IMODE(old.st_mode))
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # or a crash of this host could leave the new name on an empty file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        remedy = "free some space" if error.errno in DISK_FULL else "choose another place with -o"
        raise InputError(f"cannot be written: {error.strerror}", remedy, path) from None
    return bool(old and old.st_size)


def check_replaceable(path: Path) -> None:
    """Refuse to write a report over what cannot be made again, or is marked to be kept."""
    target, remedy = path.resolve(), "write the report under another name"
    if target.name in RUN_FILES and is_run_folder(target.parent):
        raise InputError("this file is part of a run", remedy, path)
    if not target.is_file():
        return
    if not target.stat().st_mode & 0o222:
        raise InputError("this file is read-only", remedy, path)
    with target.open("rb") as file:
        if _KEY_START.match(file.read(100)):
            raise InputError("this file is the key to a redacted report", remedy, path)
