"""Judge one step: its fixed rounds and their retests."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from topodiag.analysis.result import Bisection, Coverage, Finding, Flows, Parts
from topodiag.journal.records import Launch, PairRound
from topodiag.topology.fabric import Fabric


@dataclass(frozen=True)
class Judgement:
    """What one step of one cycle and turn shows."""

    flows: Flows
    """The rounds' rows in the order given; `round` is the place in that sequence."""
    findings: tuple[Finding, ...]
    links: Parts
    endpoints: Parts
    coverage: Coverage
    bisection: Bisection | None = None
    notes: tuple[str, ...] = ()
    incomplete: tuple[str, ...] = ()


def judge_step(fabric: Fabric, launch: Launch, rounds: Sequence[PairRound]) -> Judgement:
    """Judge the rounds of one step of one cycle and turn, retests included."""

    def column(name: str, dtype: type) -> np.ndarray:
        return np.concatenate([np.zeros(0, dtype), *(getattr(r, name) for r in rounds)]).astype(dtype)

    def untested(n: int) -> Parts:
        return Parts(np.full(n, np.nan), np.full(n, np.nan), np.zeros(n, np.uint8))

    src, dst, rate = column("src", np.int32), column("dst", np.int32), column("gbytes_per_s", float)
    number = np.repeat(np.arange(len(rounds)), [len(r.src) for r in rounds])
    retest = np.array([r.key.attempt > 0 for r in rounds], bool)[number]
    expected = np.full(len(src), np.median(rate) if len(src) else np.nan)
    flows = Flows(
        number,
        src,
        dst,
        rate,
        expected,
        fabric.crosses(src, dst),
        column("status", np.uint8),
        rate < 0.8 * expected,
        retest,
    )
    everyone = np.arange(fabric.n_endpoints)
    coverage = Coverage(np.isin(everyone, launch.endpoints), np.isin(everyone, np.r_[src, dst]))
    return Judgement(flows, (), untested(len(fabric.cable_a)), untested(fabric.n_endpoints), coverage)
