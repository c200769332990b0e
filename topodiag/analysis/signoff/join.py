"""Moved."""

from topodiag.analysis.sign_off import sign_off as sign_off
