"""Moved."""

from topodiag.probe.path_check import check_collective_path as check_collective_path
from topodiag.probe.path_check import check_mpi_path as check_mpi_path
from topodiag.probe.path_check import check_own_rail as check_own_rail
