"""Moved."""

from topodiag.analysis.analyzers.bandwidth import WindowAnalysis as Judgement
from topodiag.analysis.analyzers.bandwidth import analyze_step as judge_step
from topodiag.analysis.analyzers.bandwidth import analyze_steps as judge_steps

__all__ = ["Judgement", "judge_step", "judge_steps"]
