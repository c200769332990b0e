"""Moved."""

from topodiag.probe.launch_checks import check_settings as check_settings
from topodiag.probe.launch_checks import check_versions as check_versions
