"""Moved."""

from topodiag.runner.session import run_to_end as run_to_end
