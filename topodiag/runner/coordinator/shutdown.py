"""Run a session's work, and leave in the journal how it ended."""

import time
from collections.abc import Callable
from contextlib import suppress

from topodiag.hostrange import abridge
from topodiag.journal.heartbeat import JOB, beating
from topodiag.journal.notice import Notice
from topodiag.journal.records import End, Notices
from topodiag.journal.writer import JournalError
from topodiag.runner.coordinator.communicators import stall_notice
from topodiag.runner.coordinator.dispatch import Stall
from topodiag.runner.coordinator.session import Session


def run_to_end(session: Session, work: Callable[[Session], None]) -> None:
    """Do the work. A stall, a signal or a full disk ends it early, with no End, but raises nothing."""
    with beating(session.journal.folder, JOB, session.coordinator.overdue):
        _run_to_end(session, work)


def _run_to_end(session: Session, work: Callable[[Session], None]) -> None:
    try:
        if session.early_stall:
            raise session.early_stall
        with session.coordinator.signals.interruptible(), session.between_readings():
            work(session)
        session.record(End(time.time()))
        return
    except Stall as stall:
        notices = _stalled(session, stall)
    except KeyboardInterrupt:
        notices = [Notice("incomplete", "interrupted", "", "the job was told to stop by a signal")]
    except JournalError as error:
        session.say(str(error))
        return
    with suppress(JournalError):
        session.record(Notices(time.time(), tuple(notices)))


def _stalled(session: Session, stall: Stall) -> list[Notice]:
    bindings = {binding.rank: binding for binding in reversed(session.bindings)}
    silent = [bindings[rank] for rank in stall.ranks]
    how = f"no reply for {stall.waited_s:.0f} s"
    hosts = dict.fromkeys(bindings[rank].host for rank in (*stall.ranks, *stall.unheard) if rank in bindings)
    heard = {binding.host for binding in bindings.values()} - hosts.keys()
    if len(hosts) > 1 and len(hosts) > len(heard):
        # When most hosts fall silent at once, the one listening is the likelier fault.
        message = f"rank 0 had {how} from {abridge(hosts)}, in phase `{stall.phase}`"
        return [
            Notice("incomplete", "control", "", message, "check the management network, from rank 0's host")
        ]
    return [stall_notice(binding, stall.phase, how) for binding in silent]
