"""A burn-in suite: commands with their flags, and how long to repeat them.

On hosts that are measured without NCCL, the steps that need it are left out with a note.
"""

import argparse
import difflib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from topodiag.capabilities import AUTO, parse_transport, transport_choices
from topodiag.errors import InputError
from topodiag.journal.records import CollectiveRound, Key, Notice
from topodiag.probe.hosts import GPU_TRANSPORT
from topodiag.runner.session import Position, Session, Step
from topodiag.runner.startup import Started
from topodiag.shipped import find_file
from topodiag.units import parse_duration
from topodiag.yamlfile import ONE_OR_MANY, Document, FileModel, load_yaml, parsed_by, plain_key

VERSION = 1
SHIPPED = ("smoke", "acceptance", "soak")
MOST_STEPS = 1_000
LONGEST_S = 366 * 86400
WHOLE_JOB = (
    "topology",
    "transport",
    "out",
    "json",
    "require_all",
    "share_gpu",
    "nccl_env",
    "verbose",
    "waivers",
    "baseline",
    "collect",
)
"""The flags that hold for a job, and cannot change from step to step."""
_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_EXAMPLE = "write a step as `- bisection: {agg_iters: 8}`"
ParseStep = Callable[[Sequence[str]], argparse.Namespace]

LEFT_OUT = "left-out"
"""The kind of the note about a step that the transport cannot run."""


class StepCommand(NamedTuple):
    """A command as a step. Both functions raise InputError for bad flags."""

    parse: ParseStep
    make: Callable[[argparse.Namespace], Step]


@dataclass(frozen=True)
class SuiteStep:
    """A command, with its flags as written."""

    command: str
    flags: Mapping[str, str]
    work: Step


@dataclass(frozen=True)
class Suite:
    """What to repeat, and until when. With both limits, the first one reached ends the run."""

    steps: tuple[SuiteStep, ...]
    topology: Path | None
    transport: str
    duration_s: float | None
    cycles: int | None
    reports: tuple[str, ...]
    document: Document[Any]
    """For placing later errors at their lines."""
    collect: bool = False

    @property
    def terms(self) -> dict[str, Any]:
        """Return what is run and for how long, as plain data."""
        duration = self.duration_s and f"{self.duration_s:.10g}s"
        steps = [{"command": step.command, "flags": dict(step.flags)} for step in self.steps]
        return {"duration": duration, "cycles": self.cycles, "steps": steps}


@dataclass
class OptionalStep:
    """A step that, on a transport which cannot run it, journals a note and measures nothing."""

    step: Step
    name: str
    suite: Sequence["OptionalStep"]
    """All the suite's steps, which are checked in order."""
    obstacle: InputError | None = None

    def check(self, started: Started) -> None:
        """Raise InputError if NCCL could not run the step either, or if no step of the suite can run."""
        try:
            self.step.check(started)
        except InputError as error:
            self.step.check(replace(started, launch=replace(started.launch, transport=GPU_TRANSPORT)))
            self.obstacle = error
            if all(step.obstacle for step in self.suite):
                raise

    def run(self, session: Session, position: Position) -> None:
        """Run the step, or else journal an empty round, so that the journal has no gap."""
        key = Key(position.cycle, position.step)
        if self.obstacle is None:
            self.step.run(session, position)
        elif key not in position.finished:
            message = f"left out {self.name}: {self.obstacle.problem}"
            notice = Notice("note", LEFT_OUT, "", message, "run the suite again over nccl")
            session.record(CollectiveRound(key, time.time(), (), (notice,)))
            if not position.cycle:
                session.say(message)


def parse_run_length(text: str) -> float:
    """Return the seconds that a burn-in is to last."""
    if text.strip().replace(".", "").isdigit():
        raise InputError(f"{text[:40]!r} has no unit", f"write {text[:40]}h, {text[:40]}m or {text[:40]}s")
    seconds = parse_duration(text)
    if not 0 < seconds <= LONGEST_S:
        raise InputError(f"{text[:40]!r} is not between 0 and a year", "write a length such as 24h")
    return seconds


class _SuiteFile(FileModel):
    version: int = VERSION
    topology: str | None = None
    transport: Annotated[str, parsed_by(lambda text: parse_transport(text, transport_choices()))] = AUTO
    duration: Annotated[float, parsed_by(parse_run_length)] | None = None
    cycles: Annotated[int, Field(ge=1, le=10**9)] | None = None
    steps: Annotated[list[Any], Field(min_length=1, max_length=MOST_STEPS)]
    report: Annotated[tuple[str, ...], ONE_OR_MANY] = ()
    collect: bool = False


def load_suite(path: Path, commands: Mapping[str, StepCommand]) -> Suite:
    """Read a suite, from a file or by a shipped one's name, and have each step's command check its flags."""
    path = find_file(path, "suite", "configs/suites", SHIPPED, Path())
    document = load_yaml(path, _SuiteFile)
    file = document.value
    if file.version != VERSION:
        problem = f"this topodiag reads suites of version {VERSION}, not {file.version}"
        raise document.error(problem, "upgrade topodiag", "version")
    steps = _made_optional([_step(document, number, commands) for number in range(len(file.steps))])
    topology = path.parent / Path(file.topology).expanduser() if file.topology else None
    return Suite(
        steps, topology, file.transport, file.duration, file.cycles, file.report, document, file.collect
    )


def _made_optional(steps: Sequence[SuiteStep]) -> tuple[SuiteStep, ...]:
    works: list[OptionalStep] = []
    for number, step in enumerate(steps, 1):
        works.append(OptionalStep(step.work, f"step {number} ({step.command})", works))
    return tuple(replace(step, work=work) for step, work in zip(steps, works, strict=True))


def _step(document: Document[_SuiteFile], number: int, commands: Mapping[str, StepCommand]) -> SuiteStep:
    item = document.value.steps[number]
    item = {item: None} if isinstance(item, str) else item
    if not isinstance(item, dict) or len(item) != 1:
        raise document.error(
            "a step is one command, with its flags indented under it", _EXAMPLE, "steps", number
        )
    ((name, written),) = item.items()
    place = ("steps", number, name)
    command = plain_key(name)
    if command not in commands:
        close = difflib.get_close_matches(command[:60], commands, 1)
        remedy = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(commands)}"
        raise document.error(f"{name[:60]!r} is not a step", remedy, *place)
    if not isinstance(written or {}, dict):
        raise document.error(f"the flags of {command} are not `name: value` pairs", _EXAMPLE, *place)
    flags: dict[str, str] = {}
    argv: list[str] = []
    for key, value in (written or {}).items():
        with document.at(*place, key):
            flag = plain_key(key).lstrip("_")
            if flag in flags:
                raise InputError(f"the flag {key!r} is given twice", "keep one")
            flags[flag] = _text(flag, value)
            argv += _words(commands[command].parse, flag, flags[flag])
    with document.at(*place):
        return SuiteStep(command, flags, commands[command].make(commands[command].parse(argv)))


def _text(flag: str, value: Any) -> str:
    """Return a flag's value as it would be typed; a list has commas."""
    if flag == "help":
        raise InputError("a step has no flag 'help'", "run the step's command with --help")
    if flag in WHOLE_JOB:
        where = "at the top of the suite" if flag in _SuiteFile.model_fields else "on the command line"
        raise InputError(f"{flag} holds for the whole burn-in, not for one step", f"give it {where}")
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, str) for item in items):
        raise InputError(f"{flag} needs a value, or a list of them", "give one; a plain switch takes `true`")
    return ",".join(items)


def _words(parse: ParseStep, flag: str, text: str) -> list[str]:
    """Return a flag as command-line words, once its command has taken them on their own."""
    option = f"--{flag.replace('_', '-')}"
    if (on := _SWITCH.get(text.lower())) is not None:
        spelt = f"{option}={'yes' if on else 'no'}"
        if _accepts(parse, spelt):  # leaving such a flag out need not mean no
            return [spelt]
        if _accepts(parse, option):
            return [option] if on else []
    parse([f"{option}={text}"])
    return [f"{option}={text}"]


def _accepts(parse: ParseStep, option: str) -> bool:
    try:
        parse([option])
    except InputError:
        return False
    return True
