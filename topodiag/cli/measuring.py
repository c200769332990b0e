"""What the measuring commands share: start the job, do the work, report."""

import argparse
import json
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from topodiag import log
from topodiag.analysis.analyze import analyze
from topodiag.analysis.result import Result, Waiver
from topodiag.analysis.waivers import waive
from topodiag.cli.measuring_flags import launch_options
from topodiag.cli.routes import routed, say_if_set_aside
from topodiag.cli.verdict import conclude
from topodiag.importers.forwarding_tables import check_readings
from topodiag.importers.topology import load_topology
from topodiag.journal.reader import open_run
from topodiag.journal.writer import Journal, new_folder
from topodiag.messages import printable
from topodiag.report.json_format import to_document
from topodiag.report.terminal import render_text
from topodiag.runner.coordinator.dispatch import Coordinator
from topodiag.runner.coordinator.session import Position, Session, Step
from topodiag.runner.coordinator.shutdown import run_to_end
from topodiag.runner.coordinator.startup import LaunchOptions, Started, start
from topodiag.runner.table_readings import keep_reading

_log = logging.getLogger(__name__)


def run_one_step(
    args: argparse.Namespace, coordinator: Coordinator, step: Step, options: LaunchOptions | None = None
) -> int:
    """Run a command that is a single step, and return its exit status."""
    routes: list[Path] = getattr(args, "routes", [])
    check_readings(routes)
    started = start_job(args, coordinator, options)
    if routes:
        started = replace(
            started, topology=coordinator.while_busy(lambda: routed(started.topology, routes[:1]))
        )
        say_if_set_aside(started.topology)
    coordinator.while_busy(lambda: step.check(started))

    def work(session: Session) -> None:
        session.run_step(step, Position())
        if routes[1:]:
            coordinator.while_busy(lambda: keep_reading(session.journal.folder, started.topology, routes[1]))

    with new_journal(args, started) as journal:
        result = measure(started, journal, work, args.waivers)
    return coordinator.while_busy(lambda: conclude(result, args.json))


def start_job(
    args: argparse.Namespace, coordinator: Coordinator, options: LaunchOptions | None = None
) -> Started:
    """Load the topology that the flags name, if any, and start the ranks on it."""
    with coordinator.signals.interruptible():
        topology = (
            None if args.topology is None else coordinator.while_busy(lambda: load_topology(args.topology))
        )
        return start(coordinator, topology, options or launch_options(args), given_flags(args))


def given_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Return the flags that say how a run measured, for its launch record."""
    no_settings = ("command", "json", "out", "waivers")
    flags = {name: value for name, value in vars(args).items() if name not in no_settings}
    # A file's name says which was used, without the user's folders.
    flags |= {name: value.name for name, value in flags.items() if isinstance(value, Path)}
    flags["routes"] = [path.name for path in flags.get("routes", ())] or None
    return {
        name: value for name, value in flags.items() if isinstance(value, int | float | str | list | tuple)
    }


def new_journal(args: argparse.Namespace, started: Started) -> Journal:
    """Create the run folder."""
    return started.workers.coordinator.while_busy(
        lambda: Journal.create(new_folder(args.out), started.topology)
    )


def measure(
    started: Started, journal: Journal, work: Callable[[Session], None], waivers: Sequence[Waiver] = ()
) -> Result:
    """Do the work, however it ends; analyse the journal, and leave the result beside it."""
    session, launch = Session(started, journal), started.launch
    count = f"{len(launch.endpoints)} of {len(started.topology.endpoints)} endpoints"
    session.say(f"{launch.command} over {launch.transport} on {count}; run folder {journal.folder}")
    run_to_end(session, work)

    def finish() -> Result:
        with log.timed(_log, "the analysis"):
            result = waive(analyze(open_run(journal.folder)), waivers)
        _log.info("the verdict is %s", result.verdict)
        files = {
            "result.json": json.dumps(to_document(result), allow_nan=False) + "\n",
            "result.txt": render_text(result, False),
            "nccl.log": started.workers.first_log or "",
        }
        _leave(journal.folder, files)
        log.save()
        return result

    return session.coordinator.while_busy(finish)


def _leave(folder: Path, files: Mapping[str, str]) -> None:
    """Write files that the verdict does not depend on, so a full disk only earns a remark."""
    try:
        for name, text in files.items():
            if text:
                (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        print(printable(f"topodiag: cannot write the result to {folder}: {error.strerror}"), file=sys.stderr)
