"""Sets of NCCL variables to compare. Each is a profile of its own, as NCCL reads most of them only once."""

import re
from dataclasses import dataclass

from topodiag.errors import InputError
from topodiag.schedule.rounds import SITE

_NAME = r"[\w.-]{1,40}"
_VARIABLE = r"[A-Z][A-Z0-9]*_[A-Z0-9_]+"
# Values hold commas and semicolons too, so only what precedes another variable divides anything.
_BETWEEN_SETS = re.compile(rf"[,;]\s*(?=(?:{_NAME}:)?{_VARIABLE}=)")
_BETWEEN_VARIABLES = re.compile(rf"[+ ]+(?={_VARIABLE}=)")
_SET = re.compile(rf"(?:({_NAME}):)?({_VARIABLE}=.*)")
_EXAMPLE = "write sets like NCCL_ALGO=Ring,tree:NCCL_ALGO=Tree+NCCL_PROTO=Simple"
_LONGEST_TEXT = 4096


@dataclass(frozen=True)
class Variant:
    """Variables laid over the site's own settings."""

    name: str
    variables: tuple[tuple[str, str], ...]

    @property
    def profile(self) -> str:
        """Return a profile that carries the variables to the ranks."""
        return "\n".join((SITE, *map("=".join, self.variables)))


def split_profile(profile: str) -> tuple[str, dict[str, str]]:
    """Return the plain profile that another is made from, and the variables that it adds."""
    base, *assignments = profile.split("\n")
    return base, dict(assignment.split("=", 1) for assignment in assignments)


def parse_variants(text: str) -> list[Variant]:
    """Read sets divided by commas, each `[NAME:]VARIABLE=VALUE[+VARIABLE=VALUE...]`."""
    if len(text) > _LONGEST_TEXT or not text.isprintable():
        raise InputError("the sets of variables are too long, or are not one line of text", _EXAMPLE)
    return [_variant(part.strip()) for part in _BETWEEN_SETS.split(text)]


def _variant(text: str) -> Variant:
    if not (found := _SET.fullmatch(text)):
        raise InputError(f"{text[:60]!r} is not a set of NCCL variables", _EXAMPLE)
    variables: dict[str, str] = {}
    for assignment in _BETWEEN_VARIABLES.split(found[2]):
        name, _, value = assignment.partition("=")
        if not name.startswith("NCCL_") or name.startswith("NCCL_DEBUG"):
            problem = f"NCCL's log could not show that {name[:60]} took effect"
            raise InputError(problem, "export it for a whole run, and `topodiag compare` two runs")
        if not value or name in variables:
            raise InputError(f"{name[:60]} needs one value in each set", _EXAMPLE)
        variables[name] = value
    if found[1] == SITE:
        raise InputError(f"the name {SITE!r} stands for the site's own settings", "choose another")
    return Variant(found[1] or found[2], tuple(variables.items()))
