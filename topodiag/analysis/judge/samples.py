"""The rounds of a step as one table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from topodiag.analysis.judge.grouping import combine, dense
from topodiag.arrays import Bools, Floats, Ints
from topodiag.journal.records import PairRound, Status
from topodiag.schedule.rounds import EXCHANGE, LOCAL, SITE


@dataclass(frozen=True)
class Samples:
    """A row for each measured direction, in the order of the rounds."""

    row: Ints
    """The place in the step's whole table, which a selection keeps."""
    round: Ints
    src: Ints
    dst: Ints
    rate: Floats
    """GB/s; 0 where the transfer never finished."""
    status: Ints
    retest: Bools
    exchange: Bools
    saturating: Bools
    local_profile: Bools
    site_profile: Bools
    method: Ints
    """The same number for rows that were measured in the same way."""

    def __len__(self) -> int:
        return len(self.row)

    def select(self, rows: Bools | Ints) -> "Samples":
        """Return some of the rows."""
        return Samples(**{name: column[rows] for name, column in vars(self).items()})


def gather(rounds: Sequence[PairRound]) -> Samples:
    """Join rounds into one table."""
    number = np.repeat(np.arange(len(rounds)), [len(round_.src) for round_ in rounds])

    def joined(columns: list[Any], dtype: type) -> Any:
        return np.concatenate([np.zeros(0, dtype), *columns]).astype(dtype, copy=False)

    def spread(values: list[Any], dtype: type = bool) -> Any:
        return np.array(values, dtype)[number]

    status = joined([round_.status for round_ in rounds], np.uint8)
    rate = joined([round_.gbytes_per_s for round_ in rounds], float)
    finished = ((status == Status.OK) | (status == Status.CORRUPT)) & np.isfinite(rate) & (rate > 0)
    methods: dict[tuple[str, str, int | None], int] = {}
    ways = [(r.op, r.profile, 0 if r.saturating else r.size_bytes) for r in rounds]
    return Samples(
        row=np.arange(len(number)),
        round=number,
        src=joined([round_.src for round_ in rounds], np.int64),
        dst=joined([round_.dst for round_ in rounds], np.int64),
        rate=np.where(finished, rate, 0),
        status=status,
        retest=spread([round_.key.attempt > 0 for round_ in rounds]),
        exchange=spread([round_.op == EXCHANGE for round_ in rounds]),
        saturating=spread([round_.saturating for round_ in rounds]),
        local_profile=spread([round_.profile == LOCAL for round_ in rounds]),
        site_profile=spread([round_.profile == SITE for round_ in rounds]),
        method=spread([methods.setdefault(way, len(methods)) for way in ways], int),
    )


def pair_keys(src: Ints, dst: Ints) -> Ints:
    """Return a key for each pair, whichever way it ran."""
    return combine(np.minimum(src, dst), np.maximum(src, dst))


def reverse_rows(samples: Samples) -> Ints:
    """Return the row of each exchange's other direction; a one-way row is its own."""
    reverse, rows = np.arange(len(samples)), np.flatnonzero(samples.exchange)
    src, dst = samples.src[rows], samples.dst[rows]
    slot, size = dense(combine(np.tile(dense(samples.round[rows])[0], 2), np.concatenate([src, dst])))
    sent_in = np.zeros(size, np.int64)
    sent_in[slot[: len(rows)]] = np.arange(len(rows))
    other = sent_in[slot[len(rows) :]]
    found = (dst[other] == src) & (other[other] == np.arange(len(rows))) & (src[other] == dst)
    reverse[rows[found]] = rows[other[found]]
    return reverse


def speed_classes(line: Floats) -> Ints:
    """Number the different line rates."""
    known = np.nan_to_num(line)
    return np.searchsorted(np.unique(known), known)
