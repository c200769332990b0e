"""Moved."""

from topodiag.control.mpi import INTERFACE as INTERFACE
from topodiag.control.mpi import LEAVE_ALONE as LEAVE_ALONE
from topodiag.control.mpi import choose_interface as choose_interface
from topodiag.control.mpi import interface_towards as interface_towards
from topodiag.control.mpi import mpi_variables as mpi_variables
from topodiag.control.mpi import remedy as remedy
from topodiag.control.mpi import variables_set as variables_set
