"""Moved."""

from topodiag.runner.switch_readings import keep_reading as keep_reading
