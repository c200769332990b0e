"""Moved."""

from topodiag.runner.collectives import check_variant as check_variant
