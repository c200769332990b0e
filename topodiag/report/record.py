"""Moved."""

from topodiag.report.signoff import waiver_line as waiver_line
