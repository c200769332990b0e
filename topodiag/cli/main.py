"""The entry point: the table of commands, their parser, and the exit status for each kind of error.

Every rank imports this module, so a command's own module is imported only when that command is chosen.
"""

import argparse
import atexit
import gc
import importlib
import logging
import os
import sys
import traceback
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from topodiag import log, streams
from topodiag.control.launcher import launcher_rank
from topodiag.errors import DISK_FULL, Exit, InputError
from topodiag.messages import printable
from topodiag.version import __version__

_log = logging.getLogger(__name__)


class Command(NamedTuple):
    """A command NAME, whose module in this package has two functions.

    `configure_NAME` adds its flags to a parser. `run_NAME` takes the flags, and returns the exit status.
    """

    module: str
    summary: str


_FLAGS_APART = {"measure": "measure_flags"}
"""The modules whose `configure_NAME` is in another, which is quick to import."""


# These run under a launcher. Their `run_NAME` is called on rank 0 alone, and also takes the coordinator.
MEASURING = {
    "bisection": Command("measure", "measure all pairs of one pairing at once"),
    "diagnose": Command("measure", "name the faulty part in a fixed number of rounds"),
    "gate": Command("gate", "check a job's nodes in a minute, and list the good ones"),
    "latency": Command("measure", "time small messages, and name the part that delays them"),
    "preflight": Command("measure", "check that this launch is fit to measure"),
    "burnin": Command("burnin", "repeat a suite of steps for hours"),
    "collectives": Command("measure", "run and check collectives by node, rail and more"),
}
OFFLINE = {
    "plan": Command("plan", "print the rounds that a command would run"),
    "simulate": Command("simulate", "diagnose a modelled fabric with chosen faults"),
    "analyze": Command("analyze", "give the verdict for a run folder, a CSV or other tools' logs"),
    "report": Command("report", "write a run as HTML, Markdown, JSON and more"),
    "compare": Command("analyze", "show what was fixed between two runs"),
    "history": Command("history", "say when each part was last verified, and its trend"),
    "accept": Command("accept", "run a whole acceptance, from the audit to the page to sign"),
    "supervise": Command("burnin", "run a burn-in, and restart it when it loses a rank or a node"),
    "status": Command("status", "say how far a run has come, and what it has found"),
    "topology": Command("topology", "show, import or audit a topology"),
    "completion": Command("main", "print a script for your shell's tab completion"),
}
_TASKS = {
    "Find a fault": ("bisection", "diagnose", "latency", "collectives", "preflight"),
    "Accept a cluster": ("accept", "burnin", "supervise", "status", "compare"),
    "Keep it healthy": ("gate", "history"),
    "Read the results": ("analyze", "report"),
    "Prepare": ("topology", "plan", "simulate", "completion"),
}
"""The commands as `--help` lists them."""
_NODE_CHECK = Command("preflight_node", "check every GPU and rail of this host, with no launcher and no MPI")


@log.recording()
def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    streams.protect()
    try:
        alone = bool(argv) and (argv[0] in OFFLINE or _is_node_check(argv))
        if argv and argv[0] in MEASURING and not alone and not {"-h", "--help"} & set(argv):
            if launcher_rank():  # NumPy would start a thread for each core, in as many ranks as cores
                os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
            from topodiag.runner.job import run_job

            return run_job(argv, _begin, explain)
        if launcher_rank() and not alone:
            return Exit.PASS  # help and misspelt commands are rank 0's to answer
        atexit.register(gc.freeze)  # or Python would take every object apart before it exits
        args = _begin(argv)
        with log.timed(_log, args.command):
            status: int = args.run(args)
        sys.stdout.flush()
        return status
    except (Exception, KeyboardInterrupt) as error:
        return explain(error)


def explain(error: BaseException) -> int:
    """Tell the user of an error, and return the exit status for it."""
    if isinstance(error, KeyboardInterrupt):
        print("topodiag: interrupted", file=sys.stderr)
        return Exit.INCOMPLETE
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        error = InputError(f"the disk is full ({error.strerror})", "free some space", error.filename)
    if isinstance(error, OSError) and error.filename:
        error = InputError(error.strerror or "cannot be used", "check the path", error.filename)
    if isinstance(error, InputError):
        print(f"topodiag: error: {printable(str(error))}", file=sys.stderr, flush=True)
        return Exit.USAGE
    traceback.print_exception(error)
    print("topodiag: this is an error of our own, not a verdict on the cluster", file=sys.stderr, flush=True)
    _log.info("an error of our own", exc_info=error)
    log.save()
    return Exit.INTERNAL


def _begin(argv: Sequence[str]) -> argparse.Namespace:
    """Parse a command line, and act on --verbose, which is no setting of the command."""
    args = parse(argv)
    if vars(args).pop("verbose", False):
        log.show()
    _log.info("topodiag %s: %s", __version__, args.command)
    return args


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse a command line; `args.run` is then the command's function."""
    if _is_node_check(argv):
        parser = _CommandParser(prog="topodiag preflight", description=_NODE_CHECK.summary)
        parser.set_defaults(command="preflight")
        _add_flags("preflight", _NODE_CHECK, parser)
        args, command = parser.parse_args(argv[1:]), _NODE_CHECK
    else:
        args = _make_parser(argv[:1]).parse_args(argv)
        command = (MEASURING | OFFLINE)[args.command]
    args.run = _function(command.module, f"run_{args.command}")
    return args


def _is_node_check(argv: Sequence[str]) -> bool:
    return "preflight" in argv[:1] and "--node" in argv


class Parser(argparse.ArgumentParser):
    """A parser whose mistakes are one line, like every other."""

    def error(self, message: str) -> NoReturn:
        raise InputError(message, f"see `{self.prog} --help`")


class _MainParser(Parser):
    """The parser of the program itself, whose help lists the commands by what a person wants to do."""

    def format_help(self) -> str:
        lines, commands = [self.format_usage(), self.description or ""], MEASURING | OFFLINE
        for task, names in _TASKS.items():
            lines += ["", f"{task}:"]
            lines += [f"  {name + '*' * (name in MEASURING):13} {commands[name].summary}" for name in names]
        lines += ["", "* Start it under mpirun, srun or torchrun. COMMAND --help lists its flags."]
        return "\n".join(lines) + "\n"


class _CommandParser(Parser):
    """The parser of a command, or of one of its actions. Each takes --verbose."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        about = "print the log: what was chosen and why, and how long each phase took"
        self.add_argument("-v", "--verbose", action="store_true", default=argparse.SUPPRESS, help=about)


def _make_parser(loaded: Container[str]) -> Parser:
    """Return a parser of all commands, in which the `loaded` ones have their flags."""
    parser = _MainParser(prog="topodiag", description="Find the faulty part of a GPU cluster's network.")
    parser.add_argument("--version", action="version", version=f"topodiag {__version__}")
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", parser_class=_CommandParser
    )
    for name, command in (MEASURING | OFFLINE).items():
        summary = command.summary + (" (under mpirun, srun or torchrun)" if name in MEASURING else "")
        its_parser = commands.add_parser(name, help=summary, description=summary)
        if name in loaded:
            _add_flags(name, command, its_parser)
    return parser


def _add_flags(name: str, command: Command, parser: argparse.ArgumentParser) -> None:
    _function(_FLAGS_APART.get(command.module, command.module), f"configure_{name}")(parser)


def _function(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"topodiag.cli.{module}"), name)


def configure_completion(parser: argparse.ArgumentParser) -> None:
    """Add the command's argument."""
    parser.add_argument("shell", choices=("bash", "zsh", "tcsh"), help="the shell that will read it")


def run_completion(args: argparse.Namespace) -> int:
    """Print a script with which a shell completes commands, flags and paths."""
    import shtab

    whole = _make_parser(MEASURING | OFFLINE)
    parsers: list[argparse.ArgumentParser] = [whole]
    while parsers:
        for action in parsers.pop()._actions:  # argparse has no public list of them
            if action.type is Path:
                vars(action)["complete"] = shtab.DIRECTORY if action.metavar == "DIR" else shtab.FILE
            elif isinstance(action, argparse._SubParsersAction):
                parsers += action.choices.values()
    print(shtab.complete(whole, args.shell))
    return Exit.PASS
