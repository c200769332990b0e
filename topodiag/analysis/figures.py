"""The figures of a run that later ones are held to, and the file in which such a later run keeps them."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import TypeAdapter

from topodiag.analysis.drift import bus_bandwidths, local_figures, own_bandwidths
from topodiag.analysis.requirement import load_of
from topodiag.analysis.result import LinkStatus, Result, Verdict
from topodiag.errors import InputError
from topodiag.journal.records import Launch, Run
from topodiag.topology.fabric import Fabric

BASELINE_FILE = "baseline.json"


class EndpointFigures(NamedTuple):
    """GB/s; 0 where it is not known, or where the endpoint was not healthy."""

    line: float
    measured: float
    expected: float
    inside_node: float


class GroupFigure(NamedTuple):
    """A group's bus bandwidth in one case of a collective."""

    case: str
    group: str
    endpoints: Sequence[str]
    busbw: float


@dataclass(frozen=True)
class Baseline:
    """What a run measured, and how."""

    format: Literal[1]
    source: str
    """Where it was read from."""
    verdict: Verdict
    simulated: bool
    method: Mapping[str, str]
    """What `method_of` says of the run."""
    exchanges: bool
    peer_warn: float
    endpoints: Mapping[str, EndpointFigures]
    bisections: Mapping[str, float]
    """By what `bisections_of` calls them."""
    groups: Sequence[GroupFigure]
    latencies_us: Mapping[int, float]
    """The median, by the number of switches crossed."""


@dataclass(frozen=True)
class HeldRun(Run):
    """A run with a baseline that takes the place of any in its folder."""

    baseline: Baseline | None = None

    @classmethod
    def of(cls, run: Run, baseline: Baseline) -> Self:
        """Return the run with that baseline."""
        return cls(**{field.name: getattr(run, field.name) for field in fields(Run)}, baseline=baseline)


def figures_of(result: Result, source: Path) -> Baseline:
    """Return a result's figures. A part that it did not find healthy has none."""
    healthy, topology = result.endpoints.status <= LinkStatus.OK, result.topology
    measured = own_bandwidths(result), result.endpoints.expected, local_figures(result)
    columns = Fabric(topology).line_gbytes_per_s, *(np.where(healthy, column, 0) for column in measured)
    rows = np.nan_to_num(np.column_stack(columns), posinf=0).tolist()
    return Baseline(
        1,
        str(source.absolute()),
        result.verdict,
        result.launch.simulated,
        method_of(result.launch),
        ran_exchanges(result),
        topology.marks.peer_warn,
        {label: EndpointFigures(*row) for label, row in zip(topology.labels, rows, strict=True)},
        bisections_of(result),
        groups_of(result),
        latencies_of(result),
    )


def method_of(launch: Launch) -> dict[str, str]:
    """Return, by flag, the choices that change what a healthy part reads."""
    method = {"--transport": launch.transport}
    method |= {f"--{name.replace('_', '-')}": str(value) for name, value in load_of(launch).items()}
    if launch.settings.get("share_gpu"):
        method["--share-gpu"] = "on"
    if launch.settings.get("nccl_env") == "site" and launch.command != "collectives":
        method["--nccl-env"] = "site"
    return method


def ran_exchanges(result: Result) -> bool:
    """Tell whether a run's pairs loaded both directions at once, which can only lower their bandwidth."""
    return "bisection" in result.commands and "diagnose" not in result.commands


def bisections_of(result: Result) -> dict[str, float]:
    """Return a run's bisection bandwidth, under a name that only the same endpoints and pairing get."""
    if not result.bisection:
        return {}
    labels = sorted(result.topology.labels[end] for end in np.flatnonzero(result.coverage.launched))
    name = result.launch.settings.get("pairing", "auto"), result.bisection.crosses, len(labels)
    return {f"{' '.join(map(str, name))} {zlib.crc32(ascii(labels).encode()):08x}": result.bisection.measured}


def groups_of(result: Result) -> list[GroupFigure]:
    """Return the bus bandwidth of each group, in each case that was timed."""
    return [
        GroupFigure(" ".join(map(str, case)), name, sorted(members), busbw)
        for case, groups in bus_bandwidths(result).items()
        for (name, members), busbw in groups.items()
    ]


def latencies_of(result: Result) -> dict[int, float]:
    """Return the median latency for each number of switches crossed."""
    if (table := result.latencies) is None:
        return {}
    table = table.rows(table.latency_us > 0)
    return {n: float(np.median(table.latency_us[table.hops == n])) for n in np.unique(table.hops).tolist()}


def dump_baseline(baseline: Baseline) -> str:
    """Return the text of `BASELINE_FILE`."""
    return _adapter().dump_json(baseline).decode() + "\n"


def load_baseline(path: Path) -> Baseline:
    """Read what `dump_baseline` wrote."""
    try:
        return _adapter().validate_json(path.read_bytes())
    except ValueError:
        problem = "is no baseline that this topodiag can read"
        raise InputError(problem, "give --baseline the folder of an accepted run", path) from None


@cache
def _adapter() -> TypeAdapter[Baseline]:
    return TypeAdapter(Baseline)
