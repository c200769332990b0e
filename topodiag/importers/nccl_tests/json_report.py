"""Read the file that nccl-tests writes with `-J`. A run that died leaves it unclosed."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from topodiag.errors import InputError
from topodiag.importers.nccl_tests.trial import Row, Timing, Trial, version_of

_SIGNS = (("devices", "bus_bw"), ("devices", "nccl_version"), ("start_time", "args", "env"))
"""Keys that mark such a file. A run that died early has written only the last."""
_BETWEEN = re.compile(r"[\s,:]*")
_BARE_INFINITY = re.compile(r'(?<=":)-?inf\b')
_DECODER = json.JSONDecoder()

_Figure = Annotated[float, Field(ge=0, le=1e18)] | Literal["nan"]
_Count = Annotated[int, Field(ge=0, le=10**18)]


class _Timing(BaseModel):
    time: _Figure = Field(validation_alias=AliasChoices("time", "cpu_time"))
    alg_bw: _Figure
    bus_bw: _Figure
    nwrong: _Count | None = None


class _Result(BaseModel):
    size: _Count
    count: _Count
    type: str
    redop: str | None = None
    root: int | None = None
    out_of_place: _Timing | None = None
    in_place: _Timing | None = None


class _Device(BaseModel):
    hostname: str = Field(pattern=r"^[^\s/]{1,255}$")
    pid: int = 0
    group: int = 0
    device_info: str = ""


class _Config(BaseModel):
    nthreads: int = Field(1, ge=1, le=64)
    ngpus: int = Field(1, ge=1, le=64)
    devices: list[_Device] = []


class _Check(BaseModel):
    count: int


class _Report(BaseModel):
    """The parts that we use. Of the file's copy of the whole environment, only NCCL's variables are kept."""

    args: list[str] = []
    env: list[str] = []
    nccl_version: _Count | None = None
    config: _Config = _Config(nthreads=1, ngpus=1)
    results: list[_Result] = []
    out_of_bounds: _Check | None = None
    errors: list[str] = []


def is_json_report(text: str) -> bool:
    """Tell whether a text has such a file's keys, and is no printed log that happens to quote them."""
    return any(all(f'"{key}"' in text for key in keys) for keys in _SIGNS) and "# Using devices" not in text


def read_json_trials(text: str, file: Path) -> list[Trial]:
    """Return the run in a file, or the runs where several were joined."""
    trials = []
    for document in _documents(_BARE_INFINITY.sub('"nan"', text), file):
        try:
            trials.append(_trial(_Report.model_validate(document), file))
        except ValidationError as error:
            first = error.errors()[0]
            keys = [str(key) for key in first["loc"] if key != "constrained-float"]
            problem = f"{'.'.join(keys)} is {'missing' if first['type'] == 'missing' else 'not valid'}"
            raise InputError(problem, "give the file as nccl-tests -J wrote it", file) from None
    return trials


def _documents(text: str, file: Path) -> Iterator[dict[str, Any]]:
    at = 0
    while (at := text.find("{", at)) >= 0:
        try:
            document, at = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            if text.rstrip().endswith("}") and '"out_of_bounds"' in text[at:]:
                line = getattr(error, "lineno", None)
                raise InputError(
                    "the JSON is damaged", "give it as nccl-tests wrote it", file, line
                ) from None
            document, at = _salvage(text, at + 1), len(text)
        yield document


def _salvage(text: str, at: int) -> dict[str, Any]:
    """Return the whole members of an unclosed object, and the whole items of its results."""

    def take() -> Any:
        nonlocal at
        between = _BETWEEN.match(text, at)
        value, at = _DECODER.raw_decode(text, between.end() if between else at)
        return value

    document: dict[str, Any] = {}
    with suppress(ValueError, RecursionError):
        while True:
            key = str(take())
            try:
                document[key] = take()
            except ValueError:
                if key != "results":
                    raise
                document[key], at = [], text.index("[", at) + 1
                while True:
                    document[key].append(take())
    return document


def _trial(report: _Report, file: Path) -> Trial:
    config = report.config
    # Each process lists only the first of its GPUs.
    gpus = min(config.nthreads * config.ngpus, 64)
    return Trial(
        file,
        program=PurePosixPath(report.args[0]).name if report.args else None,
        hosts=[device.hostname for device in config.devices for _ in range(gpus)],
        processes={(device.hostname, device.pid) for device in config.devices},
        groups={device.group for device in config.devices},
        rows=[
            Row(r.size, r.count, r.type, r.redop, r.root, _timing(r.out_of_place), _timing(r.in_place))
            for r in report.results
        ],
        excerpt=False,
        finished=report.out_of_bounds is not None,
        failed_check=bool(report.out_of_bounds and report.out_of_bounds.count),
        error=next((error[:300] for error in report.errors if error), None),
        nccl_version=version_of(report.nccl_version) if report.nccl_version else None,
        gpu=config.devices[0].device_info if config.devices else "",
        environment=dict(entry.partition("=")[::2] for entry in report.env if entry.startswith("NCCL_")),
    )


def _timing(timing: _Timing | None) -> Timing | None:
    if timing is None or timing.time == "nan" or timing.alg_bw == "nan" or timing.bus_bw == "nan":
        return None
    return Timing(timing.time, timing.alg_bw, timing.bus_bw, timing.nwrong)
