"""Moved."""

from topodiag.importers.wiring.survey import is_anonymous as is_anonymous
