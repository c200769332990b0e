"""Moved."""

from topodiag.probe.telemetry import read_errors as read_errors
from topodiag.probe.telemetry import read_gpu_celsius as read_gpu_celsius
from topodiag.probe.telemetry import read_traffic as read_traffic
from topodiag.probe.telemetry import rises as rises
