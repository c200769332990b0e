"""Load a YAML file into a pydantic model, with a file, a line and a remedy for every mistake."""

import difflib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from typing import Any, Generic, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from topodiag.errors import InputError
from topodiag.textfile import read_text

MAX_BYTES = 64 * 2**20

Model = TypeVar("Model", bound=BaseModel)
ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
"""Annotates a list whose only item may be written without brackets."""

MAX_DEPTH = 32
MAX_ALIASED_VALUES = 1_000_000
"""How many values all the aliases in a file may stand for."""

_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_BARE_RANGE = re.compile(r"""[\[{,:]\s*([^\s"'\[\]{},:]{1,255}\[\d[\d,-]*\][^\s,\]}]*)""")


class FileModel(BaseModel):
    """A mapping in a user's file. Keys may be in any case; one with no value counts as left out."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = cls.model_fields
        tidy = {}
        for key, value in data.items():
            name = key if key in known else plain_key(key)
            if name not in known:
                close = difflib.get_close_matches(name[:60], known, 1)
                remedy = f"did you mean {close[0]!r}?" if close else f"the keys here are {', '.join(known)}"
                raise mistake(f"unknown key {key[:60]!r}", remedy, key)
            if name in tidy:
                raise mistake(f"the key {key!r} is given twice", "keep one", key)
            if value is not None:
                tidy[name] = value
        return tidy


def mistake(problem: str, remedy: str, key: str | None = None) -> PydanticCustomError:
    """Return what a validator raises, so that the message gets the value's line."""
    return PydanticCustomError("input", "{problem}", {"problem": problem, "remedy": remedy, "key": key})


def parsed_by(parse: Any) -> BeforeValidator:
    """Return an annotation that reads a scalar with a function of text, such as `parse_size`."""

    def validate(value: Any) -> Any:
        if isinstance(value, list | dict) or value is None:
            raise mistake("expected a single value", "write one, not a list or a mapping")
        try:
            return parse(str(value))
        except InputError as error:
            raise mistake(error.problem, error.remedy) from None

    return BeforeValidator(validate)


ANY_CASE = parsed_by(str.lower)
"""Annotates a `Literal` of lower-case words."""


@dataclass(frozen=True)
class Document(Generic[Model]):
    """A validated file, which can still place a later error. A path is keys and list positions."""

    value: Model
    file: str | PathLike[str]
    text: str

    def line(self, *path: str | int) -> int:
        """Return the line of a key or an item. It parses the file again, so keep it for errors."""
        return line_of(self.text, path)

    def error(self, problem: str, remedy: str, *path: str | int) -> InputError:
        """Return an error placed at a key or an item."""
        return InputError(problem, remedy, self.file, self.line(*path))

    @contextmanager
    def at(self, *path: str | int) -> Iterator[None]:
        """Place any error that has no file yet at a key or an item."""
        try:
            yield
        except InputError as error:
            raise error if error.file else error.at(self.file, self.line(*path)) from None


def load_yaml(path: str | PathLike[str], model: type[Model]) -> Document[Model]:
    """Read and validate a file."""
    return validate_yaml(read_text(path, MAX_BYTES), path, model)


def validate_yaml(text: str, file: str | PathLike[str], model: type[Model]) -> Document[Model]:
    """Validate a file's text."""
    if len(text) > MAX_BYTES:
        raise InputError(f"the YAML is over {MAX_BYTES // 2**20} MiB", "use host ranges and `count`", file)
    data = parse_yaml(text, file)
    if data is None:
        raise InputError("the file is empty", "check the path", file)
    try:
        return Document(model.model_validate(data), file, text)
    except ValidationError as error:
        # A misspelt key also leaves one missing, and the spelling is the cause.
        first = min(error.errors(include_url=False), key=lambda details: details["type"] == "missing")
        raise _explain(first, text, file) from None


def _explain(details: ErrorDetails, text: str, file: str | PathLike[str]) -> InputError:
    path, context = details["loc"], details.get("ctx", {})
    key = next((step for step in reversed(path) if isinstance(step, str)), "the file")
    if details["type"] == "input" and context["key"] is not None:
        return InputError(context["problem"], context["remedy"], file, line_of(text, (*path, context["key"])))
    if details["type"] == "input":
        problem, remedy = f"{key}: {context['problem']}", context["remedy"]
    elif details["type"] == "missing":
        problem, remedy = f"the key {key!r} is missing", "add it"
    elif details["type"] == "extra_forbidden":
        problem, remedy = f"unknown key {key[:60]!r}", "check its spelling and indentation"
    else:
        problem, remedy = f"{key} cannot be {_describe(details['input'])}", _wanted(details)
    return InputError(problem, remedy, file, line_of(text, path))


def _describe(value: Any) -> str:
    if isinstance(value, list | dict):
        return f"{'a' if value else 'an empty'} {'list' if isinstance(value, list) else 'mapping'}"
    return "empty" if value is None else repr(str(value)[:60])


def _wanted(details: ErrorDetails) -> str:
    """Return pydantic's complaint as a remedy, in a user's words."""
    by_kind = {
        "model": "write `key: value` pairs",
        "dict": "write `key: value` pairs",
        "list": "write a list",
        "tuple": "write a list",
        "int": "write a whole number",
        "float": "write a number",
        "bool": "write true or false",
    }
    if details["input"] is None:
        return 'write a value, or remove the entry; a name such as "null" needs quotes'
    if details["type"] == "string_type":
        return "write text, in quotes if it starts with a bracket"
    message = details["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return by_kind.get(details["type"].split("_")[0], message)


# YAML as dicts, lists and strings, within limits. `safe_load` would turn `0012` into 10.


def parse_yaml(text: str, file: str | PathLike[str]) -> Any:
    """Return the one document in a text; None if it is empty."""
    try:
        return _Builder(text, file).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, file) from None
    except yaml.YAMLError:
        odd = re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]", text)
        line = text.count("\n", 0, odd.start()) + 1 if odd else None
        raise InputError("YAML cannot hold this control character", "delete it", file, line) from None


class _Builder:
    """Builds values from the parser's events, so that limits apply before anything has grown."""

    def __init__(self, text: str, file: str | PathLike[str]) -> None:
        self.next_event = _Loader(text).get_event
        self.file = file
        self.anchors: dict[str, tuple[Any, int]] = {}
        self.values = self.aliased = 0

    def document(self) -> Any:
        documents: list[Any] = []
        while not isinstance(event := self.next_event(), yaml.StreamEndEvent):
            if isinstance(event, yaml.DocumentStartEvent):
                value = self.value(self.next_event(), 0)
                if documents and value is not None:
                    raise self.error(event, "a second YAML document starts here", "keep one to a file")
                documents += [] if value is None else [value]
        return documents[0] if documents else None

    def value(self, event: Any, depth: int) -> Any:
        kind, before = type(event), self.values
        self.values += 1
        value: Any
        if kind is yaml.ScalarEvent:
            value = None if not event.style and event.value in _NULLS else event.value
        elif kind is yaml.AliasEvent:
            return self.alias(event)
        elif depth >= MAX_DEPTH:
            raise self.error(event, f"nested more than {MAX_DEPTH} deep", "check the brackets")
        elif kind is yaml.MappingStartEvent:
            value = self.mapping(depth + 1)
        else:
            value = []
            while type(item := self.next_event()) is not yaml.SequenceEndEvent:
                value.append(self.value(item, depth + 1))
        if event.anchor:
            self.anchors[event.anchor] = value, self.values - before
        return value

    def alias(self, event: Any) -> Any:
        if event.anchor not in self.anchors:
            raise self.error(event, f"*{event.anchor} names no anchor above it", "define it, or quote it")
        value, size = self.anchors[event.anchor]
        self.values += size
        self.aliased += size
        if self.aliased > MAX_ALIASED_VALUES:
            problem = f"aliases stand for more than {MAX_ALIASED_VALUES:,} values"
            raise self.error(event, problem, "use host ranges instead")
        return value

    def mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while type(event := self.next_event()) is not yaml.MappingEndEvent:
            if type(event) is not yaml.ScalarEvent:
                raise self.error(event, "a key must be plain text", "quote it, or check the brackets")
            key, value = event.value, self.value(self.next_event(), depth)
            if key in own:
                raise self.error(event, f"the key {key[:60]!r} is given twice", "keep one")
            if key != "<<":
                own[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise self.error(event, "<< can only merge mappings", "give it a mapping's alias")
                merged = source | merged
        return merged | own if merged else own

    def error(self, event: Any, problem: str, remedy: str) -> InputError:
        return InputError(problem, remedy, self.file, event.start_mark.line + 1)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file: str | PathLike[str]) -> InputError:
    lines = text.rstrip().split("\n")
    row = error.problem_mark.line if error.problem_mark else 0
    ended = row >= len(lines) or "end of stream" in str(error.problem)
    unclosed = ended or "simple key" in str(error.context)
    row = min(error.context_mark.line if unclosed and error.context_mark else row, len(lines) - 1)
    line = lines[row][:2000]
    if "\t" in line[: len(line) - len(line.lstrip())]:
        remedy = "indent with spaces, not tabs"
    elif "flow" in str(error.context) and (bare := _BARE_RANGE.search(line)):
        remedy = f'inside [ ] or {{ }} a host range needs quotes: "{bare[1]}"'
    elif ended:
        remedy = "a bracket or quote is never closed, or the file is cut short"
    else:
        remedy = "check the indentation, colons, brackets and quotes here and on the line before"
    return InputError(f"bad YAML ({error.problem})", remedy, file, row + 1)


def plain_key(key: str) -> str:
    """Return a key as our files spell it: in lower case, with underscores."""
    return key.lower().replace("-", "_")


def line_of(text: str, path: Sequence[str | int]) -> int:
    """Return the line of the deepest part of a path that a valid document has."""
    next_event = _Loader(text).get_event
    while not isinstance(event := next_event(), yaml.NodeEvent | yaml.StreamEndEvent):
        pass
    line: int = event.start_mark.line if event.start_mark else 0
    for step in path:
        if not isinstance(event, yaml.CollectionStartEvent):
            break
        in_mapping, position = isinstance(event, yaml.MappingStartEvent), 0
        while not isinstance(first := next_event(), yaml.CollectionEndEvent):
            event = next_event() if in_mapping else first
            if plain_key(first.value) == plain_key(str(step)) if in_mapping else position == step:
                line = first.start_mark.line
                break
            position += 1
            depth = int(isinstance(event, yaml.CollectionStartEvent))
            while depth:
                inner = next_event()
                depth += isinstance(inner, yaml.CollectionStartEvent)
                depth -= isinstance(inner, yaml.CollectionEndEvent)
        else:
            break
    return line + 1
