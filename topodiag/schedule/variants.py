"""Moved."""

from topodiag.schedule.collectives import Variant as Variant
from topodiag.schedule.collectives import parse_variants as parse_variants
from topodiag.schedule.collectives import split_profile as split_profile
