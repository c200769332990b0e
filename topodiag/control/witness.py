"""Moved."""

from topodiag.control.exit_monitor import DIED as DIED
from topodiag.control.exit_monitor import FOLDER as FOLDER
from topodiag.control.exit_monitor import OUTLIVED as OUTLIVED
from topodiag.control.exit_monitor import SILENCE as SILENCE
from topodiag.control.exit_monitor import UNFIT as UNFIT
from topodiag.control.exit_monitor import WATCHING as WATCHING
from topodiag.control.exit_monitor import dismiss as dismiss
from topodiag.control.exit_monitor import note_silence as note_silence
from topodiag.control.exit_monitor import note_unfit as note_unfit
from topodiag.control.exit_monitor import watch as watch
