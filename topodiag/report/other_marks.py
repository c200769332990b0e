"""Moved."""

from topodiag.report.spec import judge_by as judge_by
