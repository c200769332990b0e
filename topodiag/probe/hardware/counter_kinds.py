"""Moved."""

from topodiag.probe.counter_kinds import AT_MAXIMUM as AT_MAXIMUM
from topodiag.probe.counter_kinds import Kind as Kind
from topodiag.probe.counter_kinds import gauge_of as gauge_of
from topodiag.probe.counter_kinds import is_at_maximum as is_at_maximum
from topodiag.probe.counter_kinds import kind_of as kind_of
from topodiag.probe.counter_kinds import rise as rise
from topodiag.probe.counter_kinds import unit_of as unit_of
