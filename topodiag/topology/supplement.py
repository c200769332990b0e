"""Moved."""

from topodiag.topology.layout import NO_RAILS as NO_RAILS
from topodiag.topology.layout import NO_SPEED as NO_SPEED
from topodiag.topology.layout import RAIL_PER_LEAF as RAIL_PER_LEAF
from topodiag.topology.layout import lacks_rails as lacks_rails
from topodiag.topology.layout import with_rails as with_rails
from topodiag.topology.layout import with_speed as with_speed
