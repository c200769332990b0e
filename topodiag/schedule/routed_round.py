"""Moved."""

from topodiag.schedule.routed import RoutedRound as RoutedRound
