"""Turn a file's `links` into cables."""

import re
from collections.abc import Sequence

from topodiag.errors import InputError
from topodiag.hostrange import MAX_NAME_LENGTH, count_names, escape, expand
from topodiag.topology.limits import check_count
from topodiag.topology.model import Cable
from topodiag.topology.schema import LinkEntry, TopologyFile
from topodiag.yamlfile import Document

_RANGE = re.compile(r"\[[0-9]")


def names_in(text: str) -> list[str]:
    """Return what a range stands for. Text with no bracketed number is one name, commas and all."""
    if "[" in text and _RANGE.search(text):
        return expand(text)
    if not 0 < len(text) <= 2 * MAX_NAME_LENGTH:
        raise InputError("a name is empty or far too long", f"use 1 to {MAX_NAME_LENGTH} characters")
    return [text]


def literal(name: str) -> str:
    """Return the text that `names_in` reads as just this name."""
    return escape(name) if _RANGE.search(name) else name


def read_links(document: Document[TopologyFile]) -> tuple[list[Cable], dict[str, int]]:
    """Return the cables, and for each name at their ends the position of the first link that has it."""
    _check_size(document)
    cables: list[Cable] = []
    first_use: dict[str, int] = {}
    ports: dict[tuple[str, str], int] = {}
    for i, link in enumerate(document.value.fabric.links or ()):
        try:
            made = _cables(link, document.value.speed)
        except InputError as error:
            raise error.at(document.file, document.line("fabric", "links", i)) from None
        for cable in made:
            for name, port in (cable.a, cable.a_port), (cable.b, cable.b_port):
                first_use.setdefault(name, i)
                if port is None:
                    continue
                if (name, port) in ports:
                    other = document.line("fabric", "links", ports[name, port])
                    problem = f"port {port} of {name} already has a cable, from line {other}"
                    remedy = 'list each cable once, with a port of its own; "[1-4]" is a range of ports'
                    raise document.error(problem, remedy, "fabric", "links", i)
                ports[name, port] = i
        cables += made
    return cables, first_use


def _check_size(document: Document[TopologyFile]) -> None:
    """Refuse too many cables before making any."""
    total = 0
    for i, link in enumerate(document.value.fabric.links or ()):
        try:
            near, far = (count_names(end) if _RANGE.search(end) else 1 for end in (link.a, link.b))
            check_count(total := total + near * far * link.count, "cables")
        except InputError as error:
            raise error.at(document.file, document.line("fabric", "links", i)) from None


def _cables(link: LinkEntry, default_speed: float | None) -> Sequence[Cable]:
    near, far = names_in(link.a), names_in(link.b)
    total = len(near) * len(far) * link.count
    is_loopback = link.a_port and link.b_port
    if not is_loopback and (both := set(near).intersection(far)):
        raise InputError(f"{min(both)} is linked to itself", "correct one end")
    speed = link.speed if "speed" in link.model_fields_set else default_speed
    ends = [(a, b) for a in near for b in far for _ in range(link.count)]
    details = (_each(text, total) for text in (link.a_port, link.b_port, link.label))
    return [
        Cable(a, b, speed, a_port, b_port, link.lanes, label)
        for (a, b), a_port, b_port, label in zip(ends, *details, strict=True)
    ]


def _each(text: str | None, total: int) -> Sequence[str | None]:
    """Return a port or label for each cable, from one for all or a range with one for each."""
    values: Sequence[str | None] = names_in(text) if text else [text]
    if len(values) not in (1, total):
        raise InputError(f"{text!r} has {len(values)} values for {total} cables", "give one for each cable")
    return values if len(values) == total else list(values) * total
