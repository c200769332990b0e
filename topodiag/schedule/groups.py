"""Moved."""

from topodiag.schedule.collectives import Grouping as Grouping
from topodiag.schedule.collectives import every_size as every_size
from topodiag.schedule.collectives import groups_of as groups_of
from topodiag.schedule.collectives import parse_grouping as parse_grouping
