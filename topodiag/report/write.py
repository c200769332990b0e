"""Write reports to files."""

import os
from pathlib import Path

from topodiag.analysis.result import Result
from topodiag.errors import InputError
from topodiag.journal.reader import is_run_folder
from topodiag.journal.records import Run
from topodiag.report.formats import render
from topodiag.report.selection import make_view
from topodiag.report.spec import Spec

RUN_FILES = ("journal.jsonl", "topology.yaml")


def write_reports(source: Run | Result, spec: Spec, folder: Path) -> list[Path]:
    """Write each output of a definition under a folder, and return their paths."""
    view = make_view(source, spec)
    paths = [folder / output.file for output in spec.outputs]
    for path, output in zip(paths, spec.outputs, strict=True):
        write_whole(path, render(view, output.format))
    return paths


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
