"""The command that shows whether a job has worked, for every kind of run."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from topodiag.analysis.contract import BISECTION
from topodiag.analysis.repair import OUR_TRANSPORTS, retest_command
from topodiag.analysis.result import Finding, Result
from topodiag.journal.codec import TOPOLOGY_FILE
from topodiag.terminal import printable


class Retests:
    """Gives each finding of a result its retest. A simulation's are comments, since its hosts are made up."""

    def __init__(self, result: Result) -> None:
        self._prefix = "# simulated: " if result.launch.simulated else ""
        self._result = replace(result, launch=replace(result.launch, simulated=False))

    def of(self, *findings: Finding) -> str:
        """Return the command for one job's findings."""
        if self._result.launch.command == "audit":
            return self._audit_again()
        return self._prefix + (retest_command(self._result, findings) or self._on_every_node(findings))

    def _audit_again(self) -> str:
        """A run does not record its input files, so capitals stand for them."""
        result = self._result
        against = " --against PLAN" if result.launch.settings.get("against") else ""
        if any(switch.guid for switch in result.topology.switches):
            return f"ibnetdiscover > after.txt && topodiag topology audit after.txt{against}"
        return f"topodiag topology audit NEW_CABLING{against}"

    def _on_every_node(self, findings: Sequence[Finding]) -> str:
        """Return the retest of a part that lies on no few hosts, such as a spine."""
        result, launch = self._result, self._result.launch
        words = ["mpirun", "topodiag", *_command(findings[0], launch.command)]
        if result.folder and not all(switch.assumed for switch in result.topology.switches):
            words += ["--topology", str(result.folder.absolute() / TOPOLOGY_FILE)]
        if launch.transport in OUR_TRANSPORTS:
            words += ["--transport", launch.transport]
        return f"{shlex.join(map(printable, words))}  # on every node"


def _command(finding: Finding, found_by: str) -> list[str]:
    """Return the command, with its own flags, that could show a finding again."""
    if finding.kind == "contract":
        op, _, groups = finding.target.partition(" ")
        return [BISECTION] if op == BISECTION else ["collectives", "--ops", op, "--groups", groups]
    if finding.latency_us is not None:
        return ["latency"]
    return ["preflight" if found_by == "preflight" else "diagnose"]
