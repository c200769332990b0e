"""Moved."""

from topodiag.runner.startup import LaunchOptions as LaunchOptions
from topodiag.runner.startup import Started as Started
from topodiag.runner.startup import start as start
