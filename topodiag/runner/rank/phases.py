"""Moved."""

from topodiag.runner.phases import Phases as Phases
from topodiag.runner.phases import is_beyond_the_gpus as is_beyond_the_gpus
from topodiag.runner.phases import make_transport as make_transport
