"""Load a YAML file into a pydantic model, with a file, a line and a remedy for every mistake."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from topodiag.errors import InputError
from topodiag.textfile import read_text
from topodiag.yamltree import line_of, parse_yaml, plain_key

MAX_BYTES = 64 * 2**20

Model = TypeVar("Model", bound=BaseModel)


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
ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
"""Annotates a list whose only item may be written without brackets."""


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
