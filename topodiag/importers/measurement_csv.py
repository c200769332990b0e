"""Read `round,src,dst,GB/s`, the form in which any tool's measurements can be handed over."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from statistics import median

import numpy as np

from topodiag.arrays import Ints
from topodiag.csvfile import Table, find_table, parse_number
from topodiag.errors import InputError
from topodiag.hostrange import natural_key
from topodiag.importers.imported_run import Mention, assume_endpoints, build_run, find_endpoints, host_view
from topodiag.journal.records import Key, Notice, PairRound, Run, Status
from topodiag.schedule.rounds import EXCHANGE, ONE_WAY, Role
from topodiag.topology.model import Topology

HEADER = "round,src,dst,GB/s"
_MOST_GBYTES_PER_S = 100_000
_COLUMNS = {
    "round": ("round",),
    "src": ("src", "source", "sender", "from"),
    "dst": ("dst", "dest", "destination", "receiver", "to"),
    "GB/s": ("gbs", "gbytespers", "gbytess", "bandwidthgbs"),
    "batch": ("batch",),
    "queue_pairs": ("queuepairs", "qps"),
}
_REQUIRED = ("round", "src", "dst", "GB/s")
_MOST_BATCHES = 9999
_MOST_QUEUE_PAIRS = 4096

_MOST_NAMES = 2**31
_Place = tuple[Table, int]


@dataclass
class _Round:
    """Flows go by `src * _MOST_NAMES + dst`: one number, as a file may have millions of rows."""

    gbytes_per_s: dict[int, float] = field(default_factory=dict)
    queue_pairs: dict[int, int] = field(default_factory=dict)


@dataclass
class _Samples:
    rounds: list[tuple[int, _Round]] = field(default_factory=list)
    """Each with its batch: 0 for the fixed rounds, then one number for each batch of retests."""
    first_use: dict[str, _Place] = field(default_factory=dict)
    """By endpoint's name, for errors."""
    _numbers: dict[str, int] = field(default_factory=dict)

    def number(self, name: str, table: Table, line: int) -> int:
        """Return a name's place in `first_use`."""
        if name not in self._numbers:
            self._numbers[name], self.first_use[name] = len(self._numbers), (table, line)
        return self._numbers[name]


def find_measurements(text: str, file: Path) -> Table | None:
    """Return a file's table of measurements, if it has the header of one."""
    return find_table(text, file, _COLUMNS, _REQUIRED)


def explain_header(text: str, file: Path) -> InputError | None:
    """Return what is wrong with a header that is nearly that of a measurement CSV."""
    table = find_table(text, file, _COLUMNS, ("src", "dst"))
    if table is None:
        return None
    lacking = " or ".join(repr(name) for name in _REQUIRED if name not in table.places)
    remedy = f"write {HEADER}, with bandwidth in 10⁹ bytes a second"
    return InputError(f"the header has no column {lacking}", remedy, file, table.header_line)


def csv_run(tables: Sequence[Table], topology: Topology | None, notices: Sequence[Notice]) -> Run:
    """Return the run that some tables make together, with notices about their files.

    Each file's rounds are its own.
    """
    samples = _Samples()
    for table in tables:
        _read(table, samples)
    hosts_only = not any("/" in name for name in samples.first_use)
    if hosts_only:
        view, index = host_view(samples.first_use, topology)
    elif topology:
        view, index = topology, find_endpoints(_mentions(samples.first_use), topology)
    else:
        view, index = assume_endpoints(_mentions(samples.first_use))
    # A host's name says neither which of its NICs made a measurement, nor how many.
    exact = not hosts_only or view is topology
    endpoints = np.array([index[name] for name in samples.first_use], np.int32)
    in_order = sorted(samples.rounds, key=itemgetter(0))
    has_fixed_rounds = in_order[0][0] == 0  # if not, nothing was measured that the others could repeat
    rounds = [
        _pair_round(Key(attempt=batch if has_fixed_rounds else 0, round=number), flows, endpoints)
        for number, (batch, flows) in enumerate(in_order)
    ]
    return build_run(
        "csv", view, index.values(), rounds, notices, rails_chosen=exact, held_to_line_rate=exact
    )


def _read(table: Table, samples: _Samples) -> None:
    heading = table.headings[table.places["GB/s"]]
    if "Gb/s" in heading:
        remedy = "write GB/s, after dividing the values by 8 if they are bits"
        raise InputError(f"the heading {heading!r} says gigabits", remedy, table.file, table.header_line)
    rounds = defaultdict[tuple[int, str], _Round](_Round)
    line = table.header_line
    for line, row in table.rows():
        try:
            batch = _batch(row.pop("batch", ""))
            queue_pairs = _queue_pairs(row.pop("queue_pairs", ""))
            rate = _rate(row)
            src, dst = row["src"], row["dst"]
            pair = samples.number(src, table, line) * _MOST_NAMES + samples.number(dst, table, line)
            flows = rounds[batch, row["round"].casefold()]
            if queue_pairs:
                flows.queue_pairs[pair] = queue_pairs
            if flows.gbytes_per_s.setdefault(pair, rate) != rate:
                problem = f"round {row['round']} already has another value for {src} to {dst}"
                raise InputError(problem, "give a repeat a round of its own")
        except InputError as error:
            raise error.at(table.file, line) from None
    if not rounds:
        raise InputError(
            "there are no rows under the header", "add a row for each direction", table.file, line
        )
    _refuse_cut_number(table, line, row["GB/s"], rounds.values())
    in_order = sorted(rounds, key=lambda key: natural_key(key[1]))
    samples.rounds += [(batch, rounds[batch, name]) for batch, name in in_order]


def _batch(cell: str) -> int:
    if not cell:
        return 0
    number = parse_number(cell) if cell[0].isdecimal() else -1
    if number % 1 or not 0 <= number <= _MOST_BATCHES:
        remedy = "write 0 for the fixed rounds and 1, 2, ... for retests, or rename the column"
        raise InputError(f"{cell[:40]!r} is no batch's number", remedy)
    return int(number)


def _queue_pairs(cell: str) -> int:
    if not cell:
        return 0
    number = parse_number(cell) if cell[0].isdecimal() else 0
    if number % 1 or not 1 <= number <= _MOST_QUEUE_PAIRS:
        remedy = f"write 1 to {_MOST_QUEUE_PAIRS:,}, or leave the cell empty to have it estimated"
        raise InputError(f"{cell[:40]!r} is no number of queue pairs", remedy)
    return int(number)


def _rate(row: Mapping[str, str]) -> float:
    """Return a row's GB/s, if the row is valid."""
    for name, cell in row.items():
        if not cell:
            remedy = "write 0 if it never finished" if name == "GB/s" else "fill it in on every row"
            raise InputError(f"the row has no {name}, or the file is cut short", remedy)
    rate = parse_number(row["GB/s"])
    if not 0 <= rate <= _MOST_GBYTES_PER_S:
        raise InputError(f"{row['GB/s']} is no bandwidth in GB/s", "write 0 if the transfer never finished")
    if row["src"].casefold() == row["dst"].casefold():
        raise InputError(f"{row['src']} sends to itself", "leave out such rows: they cross no link")
    return rate


def _refuse_cut_number(table: Table, line: int, last: str, rounds: Iterable[_Round]) -> None:
    """Refuse a file that may end inside its last number: 48.2 cut to 4 would accuse a healthy link."""
    if last.isdecimal() and table.text.endswith(last):
        rates = [rate for flows in rounds for rate in flows.gbytes_per_s.values()]
        if 0 < float(last) < median(rates) / 5 and 2 * sum(rate % 1 > 0 for rate in rates) > len(rates):
            remedy = "if the number is whole, end the line with a newline"
            raise InputError(f"the file seems cut short inside the number {last}", remedy, table.file, line)


def _mentions(names: Mapping[str, _Place]) -> dict[str, Mention]:
    mentions = {}
    for name, (table, line) in names.items():
        node, slash, rail = (part.strip() for part in name.partition("/"))
        if not (node and rail):
            problem = (
                f"{name!r} {'is not' if slash else 'names only a host, while other rows name'} node/rail"
            )
            raise InputError(problem, "write an endpoint such as gpu007/mlx5_3", table.file, line)
        mentions[name] = Mention(node, rail, table.file, line)
    return mentions


def _pair_round(key: Key, flows: _Round, endpoints: Ints) -> PairRound:
    rates = flows.gbytes_per_s
    names = np.fromiter(rates, np.int64, len(rates))
    src, dst = endpoints[names // _MOST_NAMES], endpoints[names % _MOST_NAMES]
    order = np.lexsort((dst, src))  # so that the order of a file's rows changes nothing
    src, dst, rate = src[order], dst[order], np.fromiter(rates.values(), float, len(rates))[order]
    # A row taken for one-way would put the blame on a direction, so any exchange makes the round one.
    wide_src, wide_dst = src.astype(np.int64), dst.astype(np.int64)
    op = (
        EXCHANGE
        if np.isin(wide_src * _MOST_NAMES + wide_dst, wide_dst * _MOST_NAMES + wide_src).any()
        else ONE_WAY
    )
    status = np.where(rate > 0, Status.OK, Status.TIMED_OUT).astype(np.uint8)
    stated = flows.queue_pairs
    queue_pairs = np.array([stated.get(name, 0) for name in rates], np.int32)[order] if stated else None
    role: Role = "retest" if key.attempt else "imported"
    return PairRound(key, 0.0, op, role, src, dst, rate, status, queue_pairs=queue_pairs)
