"""The stages of `topodiag accept`, and which of them the runs so far leave to do.

Nothing is remembered but the runs, and nothing is decided here: the sign-off says which failures are open and
what is not covered. This module says which stage's command would put that right.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from topodiag.analysis.clearing import known_start
from topodiag.analysis.contract import BISECTION, LATENCY, LINE_SHARE, is_over
from topodiag.analysis.result import Result
from topodiag.analysis.sign_off import SignedRun, SignOff
from topodiag.analysis.stages import StageName, not_recent
from topodiag.core.findings import Finding
from topodiag.runner.burnin.resume import topology_changes
from topodiag.topology.model import Topology

COMMANDS = ("audit", "preflight", "diagnose", "bisection", "latency", "collectives", "burnin")
"""A stage is known by its command. The quick ones, and those that name a part, come first."""
_FOUNDATIONS = ("preflight", "diagnose")
"""If one of these is incomplete, so would every later job be."""
_SIGNED_AS: Mapping[str, StageName] = {
    "audit": "audit",
    "diagnose": "diagnosis",
    "collectives": "collectives",
    "burnin": "burn-in",
}
_MEASURED_BY = {BISECTION: "bisection", LATENCY: "latency", LINE_SHARE: "diagnose"}


@dataclass(frozen=True)
class Standing:
    """Where one stage stands."""

    runs: tuple[SignedRun, ...] = ()
    """Those that are recent, the earliest first."""
    failures: tuple[Finding, ...] = ()
    """Open, and not waived."""
    incomplete: tuple[str, ...] = ()
    lacking: tuple[str, ...] = ()
    """Why the sign-off needs more of it, though its runs may have passed."""
    close_call: bool = False
    """One more run would help to settle a term of the contract."""
    blocks: bool = False
    """Something must be put right before later stages are worth their time."""

    @property
    def done(self) -> bool:
        """Tell whether the sign-off needs no more of it."""
        return bool(self.runs) and not (self.failures or self.incomplete or self.lacking)


def standing(command: str, signoff: SignOff | None) -> Standing:
    """Return where a stage stands in the sign-off of the runs so far, if there are any."""
    if signoff is None:
        return Standing()
    old = not_recent({run.name: run.result for run in signoff.runs})
    own = [run for run in signoff.runs if run.result.launch.command == command]
    # A term of the contract is settled by its own command, whichever run fell short of it.
    found = [f for run in own for f in run.result.findings if f.kind != "contract"]
    found += (f for f in signoff.result.findings if f.kind == "contract" and _measures(command, f.target))
    terms = [term for term in signoff.contract if term.met is None and _measures(command, term.name)]
    lacking = [each.shortfall for each in signoff.stages if each.name == _SIGNED_AS.get(command)]
    lacking += (f"the contract's {term.name} is not settled: {term.shortfall}" for term in terms)
    failures = tuple(finding for finding in found if finding.severity == "fail" and not finding.waived)
    incomplete = [f"{run.name}: {why}" for run in own if not run.replaced_by for why in run.result.incomplete]
    return Standing(
        tuple(run for run in own if run.name not in old),
        failures,
        tuple(incomplete),
        tuple(filter(None, lacking)),
        any(term.close_call for term in terms),
        bool(failures) or (bool(incomplete) and command in _FOUNDATIONS),
    )


def _measures(command: str, term: str) -> bool:
    return command == _MEASURED_BY.get(term, "collectives")


def reasons_to_repeat(
    command: str, latest: Result, signoff: SignOff, topology: Topology, transport: str | None
) -> Iterator[str]:
    """Yield why a stage that is done should run again, given its `latest` run and what is asked for now."""
    if not is_over(latest, transport):
        yield f"it used {latest.launch.transport}"
    # These two bring a new contract or new thresholds into the sign-off, which then asks for the rest.
    if command in _FOUNDATIONS and (change := next(topology_changes(latest.topology, topology), "")):
        yield f"the topology has changed: {change}"
    if command == "diagnose":  # it shows in minutes whether a repair has worked, and names the part if not
        for later in "bisection", "burnin":
            stage = standing(later, signoff)
            if stage.failures and any(_failed_since(run, latest) for run in stage.runs):
                yield f"{later} has failed since"


def _failed_since(run: SignedRun, earlier: Result) -> bool:
    return run.result.verdict == "fail" and known_start(run.result) > earlier.launch.time
