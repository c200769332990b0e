"""Keep the forwarding tables that are read while a job runs."""

from dataclasses import replace
from pathlib import Path

from topodiag.errors import InputError
from topodiag.importers.forwarding_tables import read_tables, with_tables
from topodiag.topology.model import Topology
from topodiag.topology.routes.tables import load_tables, save_tables


def keep_reading(folder: Path, topology: Topology, dump: Path) -> Topology:
    """Store a run's first tables, or mark the stored ones if these differ; return the topology with them.

    Only a first reading raises InputError. A later one that fails leaves the stored tables unproven.
    """
    stored = load_tables(folder)
    if stored is None:
        topology = with_tables(topology, read_tables(dump, topology))
    else:
        try:
            tables = stored.beside(read_tables(dump, topology))
        except InputError as error:
            tables = replace(stored, flaw=f"they could not be read again after the run ({error.problem})")
        topology = replace(topology, tables=tables)
    save_tables(topology.tables, folder)
    return topology
