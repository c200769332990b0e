"""The repair loop's commands, for one run or for all of a sign-off's. A waived finding calls for none."""

from collections.abc import Sequence
from typing import Any

from topodiag.analysis.repair import (
    drain_commands,
    exclude_list,
    resume_commands,
    retest_command,
    retest_commands,
)
from topodiag.analysis.result import Result
from topodiag.analysis.waivers import without_waived
from topodiag.report.layout import Section
from topodiag.report.view import View


def repair_lines(results: Sequence[Result]) -> dict[str, Any]:
    """Return the JSON's `repair`. Each run's findings have a retest of their own, on a line of its own."""
    results = [without_waived(result) for result in results]
    return {
        "drain": list(dict.fromkeys(line for result in results for line in drain_commands(result))),
        "exclude": ",".join(dict.fromkeys(filter(None, map(exclude_list, results)))),
        "retest": "\n".join(dict.fromkeys(filter(None, map(retest_command, results)))) or None,
        "resume": list(dict.fromkeys(line for result in results for line in resume_commands(result))),
    }


def repair_section(view: View) -> Section:
    """Give the commands that drain, exclude, retest and resume. They are never run."""
    lines = repair_lines(view.sources)
    retests = dict.fromkeys("\n".join(retest_commands(without_waived(result))) for result in view.sources)
    commands = (
        ("Drain the nodes with confirmed faults", "\n".join(lines["drain"])),
        ("Or exclude them from jobs", lines["exclude"]),
        ("Retest after the repair", "\n".join(filter(None, retests))),
        ("Return the nodes that passed to service", "\n".join(lines["resume"])),
    )
    return Section("Repair", commands=[(purpose, text) for purpose, text in commands if text])
