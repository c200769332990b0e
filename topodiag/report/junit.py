"""A result as JUnit XML, for a CI system."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from topodiag.analysis.result import Result
from topodiag.analysis.verified import good_nodes
from topodiag.analysis.waivers import waivers_of
from topodiag.core.findings import Finding
from topodiag.messages import printable
from topodiag.report import headline
from topodiag.report.signoff import stage_words, waiver_line
from topodiag.report.view import View


def render_junit(view: View) -> str:
    """Return a case for the verdict, for each finding and gap, and for each node that no failure touches."""
    result = view.result
    name = f"topodiag {result.launch.command} of {result.topology.name}"
    suite = Element("testsuite", name=printable(name + (" (simulated)" if result.launch.simulated else "")))
    properties = SubElement(suite, "properties")
    for key, value in {"verdict": result.verdict, "transport": result.launch.transport}.items():
        SubElement(properties, "property", name=key, value=printable(value))
    _verdict(_case(suite, "run", "verdict"), view)
    for finding in result.findings:
        _finding(_case(suite, "findings", finding.id), finding, result)
    for number, reason in enumerate(result.incomplete, 1):
        gap = _case(suite, "run", f"incomplete {number}")
        SubElement(gap, "error", type="incomplete", message=printable(reason))
    for stage in view.stages:
        case = _case(suite, "stages", stage.name)
        if stage.state != "done":
            SubElement(case, "error" if stage.required else "skipped", message=stage_words(stage))
    for tally in result.coverage.tallies:
        if tally.not_verified:
            message = f"{tally.not_verified} of {tally.total} are not verified"
            SubElement(_case(suite, "coverage", tally.kind), "skipped", message=message)
    _nodes(suite, view)
    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    totals = {key: str(len(suite.findall(path))) for key, path in counts.items()}
    suite.attrib.update(totals, time="0")
    root = Element("testsuites", totals)
    root.append(suite)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _case(suite: Element, group: str, name: str) -> Element:
    return SubElement(suite, "testcase", classname=f"topodiag.{group}", name=printable(name), time="0")


def _text(*lines: str | None) -> str:
    """Join lines. XML has no way to write most control characters, so they are spelt out."""
    return "\n".join(printable(line) for line in lines if line)


def _verdict(case: Element, view: View) -> None:
    result = view.result
    line = headline.verdict_line(result)
    cleared = view.signoff.cleared if view.signoff else ()
    if result.verdict != "pass":
        SubElement(
            case, "failure" if result.verdict == "fail" else "error", type=result.verdict, message=line
        )
    SubElement(case, "system-out").text = _text(
        *headline.cautions(view),
        line,
        headline.bandwidth_line(result),
        headline.thresholds_line(view),
        *(f"Waiver: {waiver_line(waiver)}" for waiver in result.waivers),
        *(f"Cleared by {each.cleared_by}: {each.finding.id}" for each in cleared),
        *result.notes,
    )


def _finding(case: Element, finding: Finding, result: Result) -> None:
    cause = headline.cause_phrase(finding)
    details = (
        ", ".join(headline.finding_facts(finding)),
        cause and f"Cause: {cause}",
        *headline.finding_evidence(finding),
        finding.action,
    )
    if finding.waived:
        reasons = "; ".join(w.reason for w in waivers_of(result, finding) if not (w.expired or w.outgrown))
        SubElement(case, "skipped", message=printable(f"waived: {reasons}"))
        SubElement(case, "system-out").text = _text(finding.summary, *details)
    elif finding.severity == "fail":
        failure = SubElement(
            case, "failure", type=printable(finding.kind), message=printable(finding.summary)
        )
        failure.text = _text(*details)
    else:
        SubElement(case, "system-out").text = _text(f"Warning: {finding.summary}", *details)


def _nodes(suite: Element, view: View) -> None:
    result, node_of = view.result, view.fabric.node_of
    failures = [finding for finding in result.findings if finding.severity == "fail"]
    at_hosts = [finding for finding in failures if view.part(finding).kind != "cable"]
    failed = {int(node_of[endpoint]) for finding in at_hosts for endpoint in finding.endpoints}
    named = {view.part(finding).node for finding in failures}
    missed = np.bincount(node_of[~headline.covered(result)], minlength=len(result.topology.nodes))
    good = set(good_nodes(result))
    for index, node in enumerate(result.topology.nodes):
        if index not in failed and node.name not in named:
            case = _case(suite, "nodes", node.name)
            if missed[index]:
                SubElement(case, "skipped", message=f"{missed[index]} of its endpoints were not tested")
            elif len(result.flows.src) and node.name not in good:
                SubElement(case, "skipped", message="not verified")
