"""What a sign-off knows beyond its joined result."""

from dataclasses import dataclass
from typing import Literal, get_args

from topodiag.analysis.contract import Reading
from topodiag.analysis.result import Finding, Result, Verdict

StageName = Literal["audit", "diagnosis", "collectives", "burn-in"]
STAGES: tuple[StageName, ...] = get_args(StageName)
State = Literal["done", "partial", "simulated", "missing"]


@dataclass(frozen=True)
class SignedRun:
    """One of a sign-off's runs."""

    name: str
    result: Result
    """With only those of its findings that still stand."""
    verdict: Verdict
    """Its own, with no waiver and no later run."""
    stages: tuple[StageName, ...]
    replaced_by: str | None = None
    """The later run that did the whole of its work again, if it was incomplete."""


@dataclass(frozen=True)
class Stage:
    """One of the four parts of an acceptance, and how much of the cluster has been through it."""

    name: StageName
    state: State
    runs: tuple[str, ...]
    required: bool


@dataclass(frozen=True)
class Cleared:
    """A finding that a later run could have seen, and did not."""

    finding: Finding
    found_by: str
    cleared_by: str


@dataclass(frozen=True)
class SignOff:
    """One verdict on several runs."""

    result: Result
    """The findings that still stand, every reason for `incomplete`, and each part's latest figures."""
    runs: tuple[SignedRun, ...]
    """The earliest first."""
    stages: tuple[Stage, ...]
    cleared: tuple[Cleared, ...]
    contract: tuple[Reading, ...]

    @property
    def missing(self) -> tuple[StageName, ...]:
        """Return the stages that no real run did."""
        return tuple(stage.name for stage in self.stages if stage.state in ("missing", "simulated"))
