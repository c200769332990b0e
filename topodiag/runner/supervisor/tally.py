"""What a supervisor has counted, kept in the run folder for the one that follows it after a requeue."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from topodiag.journal.records import Notices

FILE = ".supervisor.json"


@dataclass
class Tally:
    """Hosts go by the launcher's names."""

    job: str | None = None
    """Slurm's number for it. Another job begins with a clean sheet, since nodes may have been repaired."""
    hosts: list[str] = field(default_factory=list)
    """Those still in use."""
    losses: dict[str, int] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    restarts: int = 0
    unwritten: list[Notices] = field(default_factory=list)
    """What was found while the run had no journal yet."""
    format: Literal[1] = 1

    def save(self, folder: Path) -> None:
        """Store it. Without it the next supervisor only tries bad nodes once more, so a failure passes."""
        with suppress(OSError):
            draft = folder / f"{FILE}.new"
            draft.write_bytes(TypeAdapter(Tally).dump_json(self))
            draft.replace(folder / FILE)


def load_tally(folder: Path, job: str | None) -> Tally:
    """Return this job's tally so far."""
    try:
        stored = TypeAdapter(Tally).validate_json((folder / FILE).read_bytes())
    except (OSError, ValueError):
        return Tally(job)
    return stored if job and stored.job == job else Tally(job, unwritten=stored.unwritten)
