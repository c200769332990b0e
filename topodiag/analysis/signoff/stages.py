"""Moved."""

from topodiag.analysis.sign_off import stages_of as stages_of
