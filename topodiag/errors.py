"""Errors that are the user's to fix, and the exit statuses."""

import errno
from collections.abc import Iterable
from enum import IntEnum
from os import PathLike

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class Exit(IntEnum):
    """What the process returns."""

    PASS = 0
    FAIL = 1
    USAGE = 2
    INCOMPLETE = 3
    INTERNAL = 4


class InputError(Exception):
    """A bad flag, file or launch, worded as `file:line: problem; remedy`."""

    def __init__(
        self,
        problem: str,
        remedy: str = "",
        file: str | PathLike[str] | None = None,
        line: int | None = None,
    ) -> None:
        super().__init__(problem, remedy, file, line)
        self.problem, self.remedy, self.file, self.line = problem, remedy, file, line

    def at(self, file: str | PathLike[str] | None, line: int | None = None) -> "InputError":
        """Return the same error, placed in a file."""
        return InputError(self.problem, self.remedy, file, line)

    def __str__(self) -> str:
        place = "".join(f"{part}:" for part in (self.file, self.line) if part is not None)
        return f"{place} {self.problem}{'; ' if self.remedy else ''}{self.remedy}".lstrip()


class UnfitHosts(InputError):
    """Some hosts cannot take part, such as for want of a GPU. A supervised burn-in goes on without them."""

    hosts: tuple[str, ...] = ()

    def on(self, hosts: Iterable[str]) -> "UnfitHosts":
        """Say which hosts, and return the error."""
        self.hosts = tuple(hosts)
        return self
