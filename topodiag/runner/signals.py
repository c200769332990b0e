"""Moved."""

from topodiag.control.launcher import Signals as Signals
