"""The main loop of every rank but rank 0: wait for an order, carry it out, and reply."""

import sys
import time
from collections import deque

from topodiag.control import exit_monitor
from topodiag.control.deadline import Deadline
from topodiag.control.protocol import Control, abort_after_output
from topodiag.errors import Exit
from topodiag.runner.deadlines import order_timeout_s
from topodiag.runner.messages import CALL_OFF, LEAVE, SIT_OUT, WAIT, Order, Reply
from topodiag.runner.rank.phases import Phases
from topodiag.runner.relay import Spoke
from topodiag.runner.signals import Signals
from topodiag.transport.nccl import NcclQueries
from topodiag.transport.worker import Worker

_REPORTER_HEAD_START_S = 5.0


class RankLoop:
    """A rank that takes its orders from rank 0, and ends the job if they stop coming."""

    def __init__(
        self, control: Control, signals: Signals, timeout_s: float, spare: Worker | None, queries: NcclQueries
    ) -> None:
        self._control, self._signals, self._timeout_s = control, signals, timeout_s
        self._phases = Phases(control.rank, spare, self._is_called_off, queries)
        self._spoke = Spoke(control)
        self._orders: deque[Order] = deque()
        self._leader = "rank 0"
        self._reports_stall = control.rank == 1

    def serve(self) -> None:
        """Carry out orders until told to leave."""
        phase = "start-up"
        while (order := self._next_order(phase)).method != LEAVE:
            self._timeout_s = order.timeout_s
            if order.method == SIT_OUT:
                self._sit_out()
            elif order.method == WAIT:
                self._leader, self._reports_stall = order.args or (self._leader, self._reports_stall)
            elif order.method != CALL_OFF:
                phase = order.method
                self._spoke.reply(Reply(self._phases.execute(order), self._signals.received))
                Deadline(order.timeout_s).wait_for(self._control.flushed)
        self._phases.close()

    def _has_order(self) -> bool:
        if (order := self._spoke.poll()) is not None:
            self._orders.append(order)
        return bool(self._orders)

    def _is_called_off(self) -> bool:
        return self._has_order() and any(order.method == CALL_OFF for order in self._orders)

    def _next_order(self, phase: str) -> Order:
        # One rank speaks for all. The others act only if it has stopped too.
        head_start_s = 0 if self._reports_stall else _REPORTER_HEAD_START_S
        deadline = Deadline(order_timeout_s(self._timeout_s) + head_start_s)
        self._phases.keep_padding(lambda: self._has_order() or deadline.passed())
        deadline.wait_for(self._has_order)
        if not self._orders:
            exit_monitor.note_silence()
            if self._reports_stall:
                silence = f"{self._leader} has been silent for {deadline.seconds:.0f} s since phase `{phase}`"
                advice = "`topodiag analyze` reads the rounds that were finished"
                print(f"topodiag: incomplete: stall: {silence}; {advice}", file=sys.stderr, flush=True)
            abort_after_output(self._control, Exit.INCOMPLETE)
        return self._orders.popleft()

    def _sit_out(self) -> None:
        """Sleep to the end of the job; the active ranks keep watch on rank 0."""
        self._phases.close()
        while not self._has_order():
            time.sleep(0.1)
