"""How a command gives its verdict: on standard output, as an exit status, and in the run folder."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from topodiag.analysis.repair import still_drained
from topodiag.analysis.result import Result
from topodiag.errors import Exit, InputError
from topodiag.messages import printable
from topodiag.report.formats import write_whole
from topodiag.report.json_format import to_document
from topodiag.report.terminal import render_text
from topodiag.streams import is_terminal

JOB_FILES = ("result.json", "result.txt", "nccl.log")
"""What a job leaves beside its journal."""


def conclude(result: Result, as_json: bool, **more_json: object) -> int:
    """Print the result to standard output; return the exit status of its verdict."""
    if as_json:
        print(json.dumps(to_document(result) | more_json, allow_nan=False), flush=True)
    else:
        colour = is_terminal() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        print(render_text(result, colour).rstrip("\n"), flush=True)
    for line in still_drained(result):
        print(printable(f"topodiag: {line}"), file=sys.stderr)
    return Exit[result.verdict.upper()]


def result_files(result: Result) -> dict[str, str]:
    """Return the text of the files that a job leaves beside its journal, by name."""
    return {
        "result.json": json.dumps(to_document(result), allow_nan=False) + "\n",
        "result.txt": render_text(result, False),
    }


def leave_files(folder: Path, files: Mapping[str, str | None]) -> None:
    """Write files that the verdict does not depend on, so a full disk is only reported."""
    try:
        for name, text in files.items():
            if text:
                write_whole(folder / name, text)
    except InputError as error:
        print(printable(f"topodiag: {folder / name} {error.problem}"), file=sys.stderr)
