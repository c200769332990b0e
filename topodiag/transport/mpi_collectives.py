"""Moved."""

from topodiag.transport.mpi import MpiCollectives as MpiCollectives
