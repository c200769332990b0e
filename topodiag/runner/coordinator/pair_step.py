"""Moved."""

from topodiag.runner.pair_step import PairStep as PairStep
