"""Moved."""

import sys

from topodiag.probe import gpus
from topodiag.probe.gpus import Unavailable as Unavailable
from topodiag.probe.gpus import library as library

sys.modules[__name__] = gpus  # a test patches it
