"""Moved."""

from topodiag.schedule.collectives import ALL_GATHER as ALL_GATHER
from topodiag.schedule.collectives import ALL_REDUCE as ALL_REDUCE
from topodiag.schedule.collectives import ALL_TO_ALL as ALL_TO_ALL
from topodiag.schedule.collectives import BROADCAST as BROADCAST
from topodiag.schedule.collectives import COLLECTIVE as COLLECTIVE
from topodiag.schedule.collectives import DTYPES as DTYPES
from topodiag.schedule.collectives import ELEMENT_BYTES as ELEMENT_BYTES
from topodiag.schedule.collectives import MPI_DTYPES as MPI_DTYPES
from topodiag.schedule.collectives import OPS as OPS
from topodiag.schedule.collectives import REDOPS as REDOPS
from topodiag.schedule.collectives import REDUCE_SCATTER as REDUCE_SCATTER
from topodiag.schedule.collectives import Case as Case
from topodiag.schedule.collectives import all_cases as all_cases
