"""The suites and report definitions that come with topodiag, by name."""

import os
from collections.abc import Collection
from pathlib import Path

from topodiag.errors import InputError


def find_file(
    given: str | os.PathLike[str], what: str, folder: str, names: Collection[str], beside: Path
) -> Path:
    """Return a file, relative to `beside`, or else the shipped one with that name.

    `folder` is where a checkout has those. The wheel has the same folders, under `topodiag/data`.
    """
    path, package = beside / given, Path(__file__).resolve().parent
    if os.fspath(given) in names and not path.is_file():
        root = package / "data" if (package / "data").is_dir() else package.parent
        return root / folder / f"{given}.yaml"
    if not path.exists():
        raise InputError(
            f"there is no {what} {str(path)!r}", f"give a YAML file or one of {', '.join(names)}"
        )
    return path
