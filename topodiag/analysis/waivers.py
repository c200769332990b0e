"""Waivers: findings that someone has accepted, for a reason and until a date.

A waived finding stays in the result and no longer decides the verdict. Waivers know nothing of the reasons
for `incomplete`, so they cannot turn that into a pass.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, date, datetime
from os import PathLike
from typing import Annotated, Literal

from pydantic import Field

from topodiag.analysis.result import Result, Waiver
from topodiag.core.findings import Finding
from topodiag.errors import InputError
from topodiag.units import parse_share
from topodiag.yamlfile import ONE_OR_MANY, FileModel, load_yaml, parsed_by

_LEEWAY = 0.9
"""A fault has grown if the part has less than this share of its speed left."""
_LATENCY_LEEWAY = 1.5


def _version(text: str) -> int:
    if text.removesuffix(".0") != "1":
        raise InputError(f"this topodiag reads version 1, not {text[:20]!r}", "upgrade, or write 1")
    return 1


def _finding_id(text: str) -> str:
    kind, _, target = (part.strip() for part in text.partition(":"))
    if not target or not kind.replace("-", "").replace("_", "").isalpha():
        remedy = "write its kind and its target, such as endpoint:gpu007/mlx5_3"
        raise InputError(f"{text[:60]!r} is not a finding's id", remedy)
    return f"{kind.lower()}:{' '.join(target.split())}"


def _reason(text: str) -> str:
    if not text.strip():
        raise InputError("it is empty", "say why the finding is accepted")
    return " ".join(text.split())


def _day(text: str) -> date:
    """Take the year first and nothing else: 01/02/2027 is two different days."""
    with suppress(ValueError):
        return datetime.strptime(text.strip().replace("/", "-"), "%Y-%m-%d").date()
    raise InputError(f"{text[:40]!r} is not a date", "write year-month-day, such as 2027-02-01")


class _WaiverEntry(FileModel):
    finding: Annotated[str, parsed_by(_finding_id)]
    reason: Annotated[str, parsed_by(_reason)]
    until: Annotated[date | None, parsed_by(_day)] = None
    min_ratio: Annotated[float | None, parsed_by(parse_share)] = None


class _WaiverFile(FileModel):
    version: Annotated[Literal[1], parsed_by(_version)] = 1
    waivers: Annotated[list[_WaiverEntry], ONE_OR_MANY] = Field(default_factory=list)


def load_waivers(path: str | PathLike[str]) -> tuple[Waiver, ...]:
    """Read a file of waivers."""
    entries = load_yaml(path, _WaiverFile).value.waivers
    return tuple(Waiver(e.finding, e.reason, e.until, min_ratio=e.min_ratio) for e in entries)


def waivers_text(findings: Iterable[Finding]) -> str:
    """Return a file that accepts some findings as they are now, with the reasons left to fill in."""
    lines = ["waivers:"]
    for finding in findings:
        percent = int(100 * _LEEWAY * (finding.ratio or 0))
        floor = f", min_ratio: {percent}%" if percent else ""
        lines.append(f"  - {{finding: {json.dumps(finding.id)}{floor}, reason: WHY}}")
    return "\n".join(lines)


def as_first_seen(waivers: Sequence[Waiver], findings: Iterable[Finding]) -> tuple[Waiver, ...]:
    """Mark the waivers whose fault has outgrown them over several runs. `findings` has the earliest first."""
    seen: dict[tuple[str, ...], list[Finding]] = {}
    for finding in findings:
        seen.setdefault(_key(finding.id), []).append(finding)
    return tuple(
        replace(w, outgrown=True)
        if (its := seen.get(_key(w.finding))) and _outgrew(w, its[0], its[-1])
        else w
        for w in waivers
    )


def _outgrew(waiver: Waiver, was: Finding, now: Finding) -> bool:
    """Tell whether a fault is under a waiver's floor or, where there is none, clearly worse than it was."""
    if waiver.min_ratio is not None:
        return (now.ratio or 0) < waiver.min_ratio  # with no ratio it is not shown to be above it
    if now.ratio is not None:
        return now.ratio < _LEEWAY * (1.0 if was.ratio is None else was.ratio)
    if now.latency_us is not None:
        return now.latency_us > _LATENCY_LEEWAY * (was.latency_us or 0)
    return bool(was.ratio or was.latency_us)  # it was only slow, and now has errors or flaps


def waive(result: Result, waivers: Sequence[Waiver], today: date | None = None) -> Result:
    """Return the result under these waivers alone. Each holds to the end of its last day, in UTC."""
    if not waivers and not result.waivers:
        return result
    today = today or datetime.now(UTC).date()
    found = {_key(finding.id): finding for finding in result.findings}
    checked = tuple(_checked(waiver, found.get(_key(waiver.finding)), today) for waiver in waivers)
    accepted = {_key(waiver.finding) for waiver in checked if not (waiver.expired or waiver.outgrown)}
    findings = [replace(finding, waived=_key(finding.id) in accepted) for finding in result.findings]
    findings.sort(key=lambda finding: finding.waived)
    return replace(result, findings=tuple(findings), waivers=checked)


def in_force(waivers: Sequence[Waiver], finding: Finding) -> bool:
    """Tell whether one of some waivers accepts a finding today."""
    today = datetime.now(UTC).date()
    own = (_checked(waiver, finding, today) for waiver in waivers if _key(waiver.finding) == _key(finding.id))
    return any(not (waiver.expired or waiver.outgrown) for waiver in own)


def _checked(waiver: Waiver, finding: Finding | None, today: date) -> Waiver:
    return replace(
        waiver,
        expired=waiver.until is not None and waiver.until < today,
        matched=finding is not None,
        outgrown=finding is not None and (waiver.outgrown or _outgrew(waiver, finding, finding)),
    )


def waivers_of(result: Result, finding: Finding) -> list[Waiver]:
    """Return the waivers that name a finding, those in force first."""
    own = (waiver for waiver in result.waivers if _key(waiver.finding) == _key(finding.id))
    return sorted(own, key=lambda waiver: waiver.expired or waiver.outgrown)


def without_waived(result: Result) -> Result:
    """Return the result with only the findings that still call for work."""
    if not any(finding.waived for finding in result.findings):
        return result
    return replace(result, findings=tuple(finding for finding in result.findings if not finding.waived))


def _key(finding_id: str) -> tuple[str, ...]:
    """Return what two spellings of an id share: host names have no case, and a cable has no first end."""
    kind, _, target = finding_id.casefold().partition(":")
    words = target.split()
    return kind, *(sorted(words) if kind == "cable" else words)
