"""The switches' forwarding tables, by the topology's names, and their file in a run folder.

`importers.forwarding_tables` reads them from the tools' dumps, and `Fabric.forwarding` follows them.
"""

import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from topodiag.arrays import Bytes
from topodiag.errors import InputError
from topodiag.hostrange import abridge

NO_ROUTE = 255
"""InfiniBand's own value for a destination that a switch cannot reach."""
TABLES_FILE = "routes.npz"
_FORMAT = 1
_MAX_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class Tables:
    """The port by which each switch sends to each endpoint. LIDs are not kept, since they change."""

    switches: tuple[str, ...]
    endpoints: tuple[str, ...]
    ports: Bytes
    """A row for each switch, and a column for each endpoint."""
    flaw: str = ""
    """Why they must not be used, if that is known without measuring."""
    read_again: bool = False
    """A reading after the run was the same."""

    def beside(self, later: "Tables") -> "Tables":
        """Return these tables, flawed if a later reading for the same topology differs."""
        if self.flaw:
            return self
        if later.flaw:
            return replace(self, flaw=f"on the second reading {later.flaw}")
        # An endpoint that went down or came up moves no other's route.
        in_both = (self.ports != NO_ROUTE).any(axis=0) & (later.ports != NO_ROUTE).any(axis=0)
        changed = (self.ports != later.ports) & in_both
        if not changed.any():
            return replace(self, read_again=True)
        where = abridge(self.switches[row] for row in np.flatnonzero(changed.any(axis=1)))
        return replace(self, flaw=f"they changed during the run, on {where}")


def save_tables(tables: Tables | None, folder: Path) -> None:
    """Keep a run's tables in its folder, in place of any that are there."""
    path = folder / TABLES_FILE
    if tables is None:
        path.unlink(missing_ok=True)
        return
    draft = path.with_suffix(".part")
    with draft.open("wb") as file:
        np.savez_compressed(
            file,
            format=_FORMAT,
            switches=np.array(tables.switches, str),
            endpoints=np.array(tables.endpoints, str),
            ports=tables.ports,
            flaw=tables.flaw,
            read_again=tables.read_again,
        )
    draft.replace(path)


def load_tables(folder: Path) -> Tables | None:
    """Return the tables in a run folder, if it has any."""
    path = folder / TABLES_FILE
    if not path.exists():
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
                raise ValueError("too large")
        with np.load(path, allow_pickle=False) as stored:
            if (version := int(stored["format"])) != _FORMAT:
                problem = f"has format {version}, and this topodiag reads format {_FORMAT}"
                raise InputError(problem, "upgrade topodiag", path)
            switches, endpoints = (tuple(map(str, stored[name])) for name in ("switches", "endpoints"))
            ports = stored["ports"].astype(np.uint8).reshape(len(switches), len(endpoints))
            return Tables(switches, endpoints, ports, str(stored["flaw"]), bool(stored["read_again"]))
    except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError("is damaged", "delete it, and give the tables again with --routes", path) from None
