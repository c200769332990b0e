"""Moved."""

from topodiag.runner.burnin.launchers import Launcher as Launcher
from topodiag.runner.burnin.launchers import PingResult as PingResult
from topodiag.runner.burnin.launchers import end_launcher as end_launcher
from topodiag.runner.burnin.launchers import ping_hosts as ping_hosts
from topodiag.runner.burnin.launchers import start_launcher as start_launcher
