"""The table of sections that Markdown and HTML share, and three of them: repair, coverage and settings.

The others are in `measurements`, `worklist` and `signoff`.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from topodiag.analysis.repair import (
    drain_commands,
    exclude_list,
    resume_commands,
    retest_command,
    retest_commands,
)
from topodiag.analysis.result import Result
from topodiag.analysis.waivers import waivers_text, without_waived
from topodiag.hostrange import abridge
from topodiag.messages import counted
from topodiag.report.headline import is_inspection
from topodiag.report.layout import (
    UNKNOWN,
    Section,
    first_rows,
    known,
    name_range,
    percent,
)
from topodiag.report.measurements import (
    collectives_section,
    curves_section,
    groups_section,
    latency_section,
    map_section,
    pairs_section,
    timeline_section,
)
from topodiag.report.signoff import signoff_section, verified_line
from topodiag.report.view import SectionName, View
from topodiag.report.worklist import worklist_section
from topodiag.topology.fabric import Crosses

PART_WORDS = {"uplinks": "one leaf's uplinks", "spine": "the spines", "cable": "one cable between switches"}
"""For the keys of `Coverage.smallest_loss` that do not explain themselves."""
_MOST_WAIVERS = 8
"""Nobody should accept more failures than this by pasting."""


def repair_section(view: View) -> Section:
    """Give the commands that drain, exclude, retest and resume. They are never run."""
    lines = repair_lines(view.sources)
    retests = dict.fromkeys("\n".join(retest_commands(without_waived(result))) for result in view.sources)
    commands = (
        ("Drain the nodes with confirmed faults", "\n".join(lines["drain"])),
        ("Keep jobs off the nodes that the failures name, with --exclude", lines["exclude"]),
        ("Retest after the repair", "\n".join(filter(None, retests))),
        (
            "To accept the failures as they are, put this in a file for --waivers",
            _waivers_to_paste(view.result),
        ),
        ("Return the nodes that passed to service", "\n".join(lines["resume"])),
    )
    return Section("Repair", commands=[(purpose, text) for purpose, text in commands if text])


def _waivers_to_paste(result: Result) -> str:
    failures = [finding for finding in result.findings if finding.severity == "fail" and not finding.waived]
    return waivers_text(failures) if 0 < len(failures) <= _MOST_WAIVERS else ""


def repair_lines(results: Sequence[Result]) -> dict[str, Any]:
    """Return the JSON's `repair`. Each run's findings have a retest of their own, on a line of its own."""
    results = [without_waived(result) for result in results]
    return {
        "drain": list(dict.fromkeys(line for result in results for line in drain_commands(result))),
        "exclude": ",".join(dict.fromkeys(filter(None, map(exclude_list, results)))),
        "retest": "\n".join(dict.fromkeys(filter(None, map(retest_command, results)))) or None,
        "resume": list(dict.fromkeys(line for result in results for line in resume_commands(result))),
    }


def coverage_section(view: View) -> Section:
    """Say what was verified, what was not, and the smallest loss that would have shown."""
    result, coverage = view.result, view.result.coverage
    lines = [verified_line(view), *_not_verified(view)]
    if not is_inspection(result) and (missed := np.flatnonzero(~coverage.measured).tolist()):
        lines.append(f"Not measured: {_on_nodes([result.topology.labels[end] for end in missed])}.")
    lines += _smallest_losses(view)
    if loads := coverage.uplink_load:
        least = min(loads, key=loads.__getitem__)
        low, high = percent(loads[least]), percent(max(loads.values()))
        span = low if low == high else f"{low} ({least}) to {high}"
        lines.append(f"Uplinks were loaded to {span} of their line rate, and are tested only that far.")
    return Section("Coverage", [*lines, *coverage.remarks])


def _not_verified(view: View) -> list[str]:
    """Name the parts that are not verified, and say what would verify those between switches."""
    result, names = view.result, defaultdict(list)
    if not len(result.flows.src):  # the verdict's line says all there is to say
        return []
    for part in result.coverage.not_verified:
        kind, _, name = part.partition(":")
        names[kind].append(name)
    cables = sum(tally.not_verified for tally in result.coverage.tallies if tally.kind == "cables")
    phrases = (
        names["endpoint"] and _on_nodes(names["endpoint"]),
        names["switch"] and abridge(names["switch"]),
        names["uplinks"] and f"the uplinks of {abridge(names['uplinks'])}",
        cables and f"{counted(cables, 'cable')} between switches",
    )
    lines = [f"Not verified: {'; '.join(phrase for phrase in phrases if phrase)}."] if any(phrases) else []
    if names["cable"]:
        lines.append(
            "Traffic verifies a cable between switches only if it is known to have loaded it. "
            "`topodiag topology audit` on a dump of the fabric shows any that is down or trained low."
        )
    return lines


def _on_nodes(labels: Sequence[str]) -> str:
    nodes = list(dict.fromkeys(label.partition("/")[0] for label in labels))
    return f"{counted(len(labels), 'endpoint')}, on {name_range(nodes, 'node', 200)}"


def _smallest_losses(view: View) -> list[str]:
    """Say how small a loss would have shown in each kind of part, and in which kinds none would."""
    result = view.result
    seen = {kind: loss for kind, loss in result.coverage.smallest_loss.items() if known(loss) is not None}
    losses = ", ".join(f"{PART_WORDS.get(kind, kind)} {percent(loss)}" for kind, loss in seen.items())
    lines = [f"Smallest loss that this run could have seen: {losses}."] if seen else []
    if not (result.flows.crosses != Crosses.NODE).any():
        return lines
    kinds = [
        "endpoint",
        *(("uplinks", "spine") if (view.fabric.described & view.fabric.between_switches).any() else ()),
    ]
    if blind := [PART_WORDS.get(kind, "one endpoint") for kind in kinds if kind not in seen]:
        lines.append(f"This run could have missed a loss of any size in: {', '.join(blind)}.")
    return lines


def settings_section(view: View) -> Section:
    """List what a vendor would need to repeat the run."""
    launch = view.result.launch
    groups = {"Settings": launch.settings, "NCCL settings": launch.nccl_settings, "Versions": launch.versions}
    tables = [
        first_rows(
            caption, ("name", "value"), "ll", [(k, _setting(v)) for k, v in values.items()], view.max_rows
        )
        for caption, values in groups.items()
        if values
    ]
    return Section("Settings and versions", [f"Routing: {view.result.topology.routing}."], tables)


def _setting(value: object) -> str:
    if value is None:
        return UNKNOWN
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


SECTIONS: Mapping[SectionName, Callable[[View], Section]] = {
    "heatmap": map_section,
    "summary": groups_section,
    "pairs": pairs_section,
    "curves": curves_section,
    "timeline": timeline_section,
    "collectives": collectives_section,
    "latency": latency_section,
    "worklist": worklist_section,
    "repair": repair_section,
    "coverage": coverage_section,
    "settings": settings_section,
    "signoff": signoff_section,
}
"""The sections that words and tables can carry. The rest are pictures."""
