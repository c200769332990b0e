"""Where every rank of a measuring command starts, and how the job ends whatever happens."""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from topodiag.capabilities import transports
from topodiag.control import exit_monitor
from topodiag.control.launcher import Signals, absent_hosts, describe_absent, is_on_one_host, launcher_rank
from topodiag.control.mpi import choose_interface
from topodiag.control.protocol import abort_after_output, connect
from topodiag.errors import Exit, InputError, UnfitHosts
from topodiag.hostrange import abridge
from topodiag.messages import printable
from topodiag.runner.budget import begin_gate
from topodiag.runner.dispatch import BackgroundThread, Coordinator, OutOfTime, Stall
from topodiag.runner.messages import CODEC
from topodiag.runner.phases import RankLoop, is_beyond_the_gpus
from topodiag.runner.sizing import flag_words, startup_timeout_s
from topodiag.streams import reserve_standard_output
from topodiag.transport.nccl import NcclQueries, start_spare_worker

Parse = Callable[[Sequence[str]], argparse.Namespace]
Explain = Callable[[BaseException], int]
_SHARE_TO_CONNECT = 0.8
"""Of a gate's budget. The rest is for saying which ranks did not start."""


def run_job(argv: Sequence[str], parse: Parse, explain: Explain) -> int:
    """Run a command on rank 0 while the others serve it. Only rank 0 parses, speaks and fails."""
    reserve_standard_output()
    budget = begin_gate(argv) if argv[0] == "gate" else None
    startup_s = startup_timeout_s(argv)
    words = flag_words(argv)
    without_nccl = any(transport.name in words for transport in transports() if not transport.uses_nccl)
    every_rank = without_nccl or "--share-gpu" in words
    no_worker = without_nccl or (is_beyond_the_gpus() and not every_rank)
    spare = None if no_worker else start_spare_worker()
    queries = NcclQueries(early=spare is not None and not is_on_one_host())
    # Rank 0 parses while the ranks connect, since the commands' imports take a second.
    parsing = None if launcher_rank() else BackgroundThread().submit(lambda: parse(argv))
    blame = partial(_blame, words)
    connect_s = min(startup_s, max(1, int(_SHARE_TO_CONNECT * budget.left_s))) if budget else startup_s
    try:
        control = connect(connect_s, CODEC, choose_interface(words), blame)
    except InputError:
        if parsing is None:
            return Exit.PASS
        parsing.result()  # a mistake in the flags is the nearer one
        raise
    signals = Signals()
    if budget:
        budget.control = control
    if control.rank:
        try:
            RankLoop(control, signals, startup_s, spare, queries).serve()
        except Exception as error:
            abort_after_output(control, explain(error))
        exit_monitor.dismiss()
        if budget:
            budget.status = Exit.PASS
        # Rank 0 has the status. It must be the first to give up on a rank that never leaves.
        control.close(Exit.PASS, 4 * startup_s)
        return Exit.PASS
    coordinator = Coordinator(control, signals, startup_s, spare, queries, budget)
    try:
        coordinator.gather_inventories(every_rank)
        if spare:  # NCCL then works while rank 0 reads the flags and the topology
            coordinator.start_nccl_queries()
        args = coordinator.while_busy(parsing.result if parsing else lambda: parse(argv))
        status = int(args.run(args, coordinator))
    except Stall as stall:
        hosts, who = _who_stalled(coordinator, stall)
        silence = f"no reply from {who} for {stall.waited_s:.0f} s in phase `{stall.phase}`"
        remedy = f"check those hosts or leave them out, and {control.remedy}"
        message = f"topodiag: incomplete: stall: {silence}; nothing was measured; {remedy}"
        print(printable(message), file=sys.stderr, flush=True)
        blame(hosts, f"its ranks did not reply in phase `{stall.phase}`")
        status = Exit.INCOMPLETE
    except OutOfTime as cut:
        message = f"topodiag: incomplete: the budget ran out {cut}; nothing was measured, so no node is good"
        print(printable(message), file=sys.stderr, flush=True)
        status = Exit.INCOMPLETE
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, UnfitHosts):
            blame(error.hosts, error.problem)
        status = explain(error)
    exit_monitor.dismiss()
    coordinator.end_job(status)
    return status


def _who_stalled(coordinator: Coordinator, stall: Stall) -> tuple[list[str], str]:
    """Return the hosts of ranks that stalled during start-up, where they are known, and words for them."""
    if coordinator.inventories:
        hosts = list(dict.fromkeys(coordinator.inventories[rank].host for rank in stall.ranks))
        return hosts, f"{abridge(f'rank{rank}' for rank in stall.ranks)} on {abridge(hosts)}"
    present = {rank: reply.host for rank, reply in stall.replies.items()}
    return absent_hosts(present, coordinator.size), describe_absent(present, coordinator.size)


def _blame(words: Sequence[str], hosts: Sequence[str], reason: str) -> None:
    """Tell a supervisor, if there is one, which hosts kept the job from starting."""
    if "--supervised" in words and "--out" in words[:-1]:
        for host in hosts:
            exit_monitor.note_unfit(Path(words[words.index("--out") + 1]), host, reason)
