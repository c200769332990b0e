"""Moved."""

from topodiag.importers.counters.reading import LinkEnd as End
from topodiag.importers.counters.reading import Ports as Ports

__all__ = ["End", "Ports"]
