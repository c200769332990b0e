"""Moved."""

from topodiag.arrays import mix as mix
