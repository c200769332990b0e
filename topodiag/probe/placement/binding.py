"""Moved."""

from topodiag.probe.binding import Binding as Binding
from topodiag.probe.binding import NicKind as NicKind
