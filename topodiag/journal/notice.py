"""Moved."""

from topodiag.journal.records import Level as Level
from topodiag.journal.records import Notice as Notice
