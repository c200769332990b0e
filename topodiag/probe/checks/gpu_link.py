"""Moved."""

from topodiag.probe.telemetry import RESEAT_CARD as RESEAT_CARD
from topodiag.probe.telemetry import LoadedGpuLink as LoadedGpuLink
from topodiag.probe.telemetry import describe_link as describe_link
