"""Moved."""

from topodiag.report.formats import write_whole as write_whole
from topodiag.report.spec import write_reports as write_reports
