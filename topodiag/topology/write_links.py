"""Fold cables into few `links` entries that expand to the same cables, in the same order."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from topodiag.hostrange import fold
from topodiag.topology.load import literal
from topodiag.topology.model import Cable
from topodiag.units import format_line_rate


class _Fan(NamedTuple):
    """Consecutive cables from one name to a range of names, equally many to each."""

    b: str
    count_each: int
    cables: Sequence[Cable]


def link_entries(cables: Sequence[Cable], default_speed: float | None) -> Iterator[dict[str, object]]:
    """Yield the entries for these cables."""
    for (speed, lanes, *_), alike in itertools.groupby(cables, _kind):
        rate = None if speed == default_speed else "unknown" if speed is None else format_line_rate(speed)
        for (b, count), group in itertools.groupby(_fans(list(alike)), lambda fan: fan[:2]):
            fans = list(group)
            for a, start, stop in ranges([fan.cables[0].a for fan in fans]):
                block = [cable for fan in fans[start:stop] for cable in fan.cables]
                for entry in _block_entries(a, b, count, block):
                    yield entry | {"speed": rate, "lanes": lanes}


def ranges(names: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Yield text that `names_in` reads, with the slice of the names that it stands for."""
    if len(names) == 1:
        yield literal(names[0]), 0, 1
        return
    start = 0
    for text, count in fold(names, inner=True):
        yield (text if count > 1 else literal(names[start])), start, start + count
        start += count


def _kind(cable: Cable) -> tuple[float | None, int | None, bool, bool, bool]:
    return cable.gbytes_per_s, cable.lanes, cable.a_port is None, cable.b_port is None, cable.label is None


def _fans(cables: Sequence[Cable]) -> Iterator[_Fan]:
    bundles = (list(bundle) for _, bundle in itertools.groupby(cables, lambda cable: (cable.a, cable.b)))
    for (_, count), group in itertools.groupby(bundles, lambda bundle: (bundle[0].a, len(bundle))):
        same = list(group)
        if same[0][0].b_port is not None:  # ports on many switches in one range are hard to read and edit
            yield from (_Fan(literal(bundle[0].b), count, bundle) for bundle in same)
            continue
        for b, start, stop in ranges([bundle[0].b for bundle in same]):
            yield _Fan(b, count, [cable for bundle in same[start:stop] for cable in bundle])


def _block_entries(a: str, b: str, count: int, block: Sequence[Cable]) -> Iterator[dict[str, object]]:
    """Yield one entry for a block, or one for each cable if its ports or labels form no range."""
    details = {}
    for key in "a_port", "b_port", "label":
        values = [getattr(cable, key) for cable in block]
        if values[0] is None:
            continue
        text, _, stop = next(ranges(values[:1] if len(set(values)) == 1 else values))
        if stop < len(values) and len(set(values)) > 1:
            for cable in block:
                yield from _block_entries(literal(cable.a), literal(cable.b), 1, [cable])
            return
        details[key] = text
    yield {"a": a, "b": b, "count": count if count > 1 else None, **details}
