"""Moved."""

from topodiag.control.launcher import absent_hosts as absent_hosts
from topodiag.control.launcher import describe_absent as describe_absent
