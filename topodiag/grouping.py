"""Moved."""

from topodiag.arrays import Ranked as Ranked
from topodiag.arrays import combine as combine
from topodiag.arrays import dense as dense
from topodiag.arrays import distinct as distinct
from topodiag.arrays import highest as highest
from topodiag.arrays import in_order as in_order
from topodiag.arrays import lowest as lowest
from topodiag.arrays import quantile_of as quantile_of
from topodiag.arrays import quantiles as quantiles
from topodiag.arrays import row_of_highest as row_of_highest
from topodiag.arrays import running as running
from topodiag.arrays import split as split
from topodiag.arrays import total as total
