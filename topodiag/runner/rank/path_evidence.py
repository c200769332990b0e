"""Moved."""

from topodiag.runner.path_evidence import PathEvidence as PathEvidence
from topodiag.runner.path_evidence import Teardown as Teardown
