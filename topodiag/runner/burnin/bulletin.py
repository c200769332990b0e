"""Say in a burn-in's output and log what has been found so far."""

import logging
import time
from collections.abc import Sequence

from topodiag.analysis.analyze import analyze
from topodiag.analysis.history.wording import listed
from topodiag.analysis.result import Finding, Waiver
from topodiag.analysis.waivers import waive
from topodiag.journal.reader import open_run
from topodiag.runner.coordinator.session import Session

_log = logging.getLogger(__name__)
SHARE_OF_TIME = 0.02
"""The analysis reads the whole journal while nothing is measured, so it comes less often as that grows."""
REMINDER_S = 3600.0


class Bulletin:
    """Is called after each step, and speaks when the findings have changed, or once an hour."""

    def __init__(self, waivers: Sequence[Waiver]) -> None:
        self._waivers = waivers
        self._next_look = self._next_reminder = 0.0
        self._said = ""

    def __call__(self, session: Session) -> None:
        began = time.monotonic()
        if began < self._next_look:
            return
        result = session.coordinator.while_busy(lambda: analyze(open_run(session.journal.folder)))
        now = time.monotonic()
        self._next_look = began + (now - began) / SHARE_OF_TIME
        found = [_brief(finding) for finding in waive(result, self._waivers).findings]
        line = f"found so far: {listed(found) or 'nothing'}"
        if line != self._said or now > self._next_reminder:
            self._said, self._next_reminder = line, now + REMINDER_S
            session.say(line)
            _log.info("%s", line)


def _brief(finding: Finding) -> str:
    return f"{'waived' if finding.waived else finding.severity.upper()} {finding.id}"
