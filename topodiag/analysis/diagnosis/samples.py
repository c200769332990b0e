"""The rounds of a step as one table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from topodiag.arrays import Bools, Floats, Ints, combine, dense
from topodiag.journal.records import PairRound, Status
from topodiag.schedule.rounds import EXCHANGE, LOCAL, SITE
from topodiag.topology.model import Topology


@dataclass(frozen=True)
class Samples:
    """A row for each measured direction, in the order of the rounds."""

    round: Ints
    src: Ints
    dst: Ints
    rate: Floats
    """GB/s; 0 where the transfer never finished."""
    status: Ints
    queue_pairs: Ints
    """0 where the source does not say."""
    retest: Bools
    exchange: Bools
    saturating: Bools
    local_profile: Bools
    site_profile: Bools
    method: Ints
    """The same number for rows that were measured in the same way."""
    host_memory: Bools
    """It went over RDMA without GPUDirect, which is slower by design."""
    strayed: Bools
    """It finished over another path than the one intended, so its rate says nothing of that one."""

    def __len__(self) -> int:
        return len(self.src)

    @property
    def ways(self) -> Ints:
        """Return how many directions each row may have waited for: an exchange ends with its slower one."""
        return np.where(self.exchange, 2, 1)


def gather(topology: Topology, rounds: Sequence[PairRound]) -> Samples:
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
        round=number,
        src=joined([round_.src for round_ in rounds], np.int64),
        dst=joined([round_.dst for round_ in rounds], np.int64),
        rate=np.where(finished, rate, 0),
        status=status,
        queue_pairs=joined([0 * r.src if r.queue_pairs is None else r.queue_pairs for r in rounds], np.int64),
        retest=spread([round_.key.attempt > 0 for round_ in rounds]),
        exchange=spread([round_.op == EXCHANGE for round_ in rounds]),
        saturating=spread([round_.saturating for round_ in rounds]),
        local_profile=spread([round_.profile == LOCAL for round_ in rounds]),
        site_profile=spread([round_.profile == SITE for round_ in rounds]),
        method=spread([methods.setdefault(way, len(methods)) for way in ways], int),
        host_memory=joined(list(map(_through_host_memory, rounds)), bool),
        strayed=finished & joined([off_path(topology, round_) for round_ in rounds], bool),
    )


def _through_host_memory(round_: PairRound) -> Bools:
    staged = np.zeros(len(round_.src), bool)
    for path, rows in round_.paths.items():
        ends = path.split(" / ")
        if any(end.startswith("NET/") and "GDRDMA" not in end and "NET/Socket" not in end for end in ends):
            staged[rows[(rows >= 0) & (rows < len(staged))]] = True
    return staged


def off_path(topology: Topology, round_: PairRound) -> Bools:
    """Tell which rows have an end whose path check failed in this round."""
    targets = {notice.target for notice in round_.notices if notice.level == "incomplete"}
    ends = [topology.index[target] for target in targets if target in topology.index]
    return np.isin(round_.src, ends) | np.isin(round_.dst, ends) if ends else np.zeros(len(round_.src), bool)


def pair_keys(src: Ints, dst: Ints) -> Ints:
    """Return a key for each pair, whichever way it ran."""
    return combine(np.minimum(src, dst), np.maximum(src, dst))


def count_pairs(src: Ints, dst: Ints) -> int:
    """Return the number of different pairs."""
    return dense(pair_keys(src, dst))[1]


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
