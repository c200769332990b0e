"""Load a topology in any format, recognised by its content."""

from os import PathLike

from topodiag.topology.load import load_yaml_topology
from topodiag.topology.model import Topology


def load_topology(path: str | PathLike[str]) -> Topology:
    """Read a topology from our YAML."""
    return load_yaml_topology(path)
