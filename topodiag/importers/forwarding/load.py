"""Match forwarding tables to a topology.

A table belongs to the switch with its GUID, or else with its name. A LID belongs to the endpoint on the port
to which that endpoint's own leaf sends it, so the formats that name no destination need no second file.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from topodiag.arrays import Bytes
from topodiag.errors import InputError
from topodiag.hostrange import abridge, natural_key
from topodiag.importers.forwarding.text import SwitchTable, read_switch_tables
from topodiag.importers.wiring.infiniband import switch_name
from topodiag.plurals import counted
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Topology
from topodiag.topology.routes.forwarding import NO_HOP, hops_by_port
from topodiag.topology.routes.survey import survey_of
from topodiag.topology.routes.tables import NO_ROUTE, Tables

_OWN_DUMP = "give --topology the same subnet's `ibnetdiscover` output, or a topology imported from it"


def with_routes(topology: Topology, paths: Sequence[Path]) -> Topology:
    """Return a topology with the tables that `--routes` names: one reading, or one before and one after."""
    check_readings(paths)
    if not paths:
        return topology
    before, *after = (read_tables(path, topology) for path in paths)
    return with_tables(topology, before.beside(after[0]) if after else before)


def check_readings(paths: Sequence[Path]) -> None:
    """Refuse more readings than one before a run and one after it."""
    if len(paths) > 2:
        remedy = (
            "give it once, or twice for before and after the run; a folder can hold a file for each switch"
        )
        raise InputError(f"--routes is given {len(paths)} times", remedy)


def with_tables(topology: Topology, tables: Tables | None) -> Topology:
    """Return a topology with tables, which are flawed if their routes do not arrive over its cables."""
    fabric = Fabric(replace(topology, tables=tables))
    if tables and fabric.forwarding and (survey := survey_of(fabric)).n_broken:
        switch, endpoint = survey.broken
        port = tables.ports[switch, endpoint]
        does = "has no route" if port == NO_ROUTE else f"gives port {port}"
        flaw = (
            f"{counted(survey.n_broken, 'route')} cannot be followed over the topology's cables; for one, "
            f"{tables.switches[switch]} {does} for {tables.endpoints[endpoint]}"
        )
        return replace(topology, tables=replace(tables, flaw=flaw))
    return fabric.topology


def read_tables(path: Path, topology: Topology) -> Tables:
    """Read one dump, or a folder with one for each switch."""
    matcher, n_tables = _Matcher(Fabric(topology)), 0
    for table in _tables_in(path):
        matcher.add(table)
        n_tables += 1
    if not n_tables:
        remedy = "give the output of `dump_fts` or `ibroute`, opensm-lfts.dump, or a .fdbs file"
        raise InputError("holds no unicast forwarding table", remedy, path)
    if not matcher.by_lid:
        problem = f"none of its switches has the GUID or the name of one in the topology {topology.name!r}"
        raise InputError(problem, _OWN_DUMP, path)
    if not (matcher.endpoint_at >= 0).any():
        raise InputError(f"the topology {topology.name!r} lacks its switches' port numbers", _OWN_DUMP, path)
    return matcher.tables()


def _tables_in(path: Path) -> Iterator[SwitchTable]:
    files = (file for file in path.glob("[!.]*") if file.is_file()) if path.is_dir() else [path]
    for file in sorted(files, key=lambda file: natural_key(file.name)):
        yield from read_switch_tables(file)


def _guid(text: str | None) -> int | None:
    try:
        return int((text or "").replace(":", ""), 16)
    except ValueError:
        return None


class _Matcher:
    """The tables read so far, by the topology's switches."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric, topology = fabric, fabric.topology
        self._switches = tuple(switch.name for switch in topology.switches)
        self._by_guid = {_guid(switch.guid): i for i, switch in enumerate(topology.switches)}
        self._by_name = {s.name.casefold(): i for i, s in enumerate(topology.switches) if not _guid(s.guid)}
        self._endpoint_by_guid = {_guid(endpoint.guid): i for i, endpoint in enumerate(topology.endpoints)}
        hops = hops_by_port(fabric)
        far = np.r_[fabric.cable_b, fabric.cable_a, -1][hops]
        self.endpoint_at = np.where((hops != NO_HOP) & (far < fabric.n_endpoints), far, -1)
        """A matrix of switches by port numbers."""
        self.by_lid: dict[int, Bytes] = {}
        self._flaws: list[str] = []

    def add(self, table: SwitchTable) -> None:
        """Take a table, unless its switch is not the topology's."""
        switch = self._by_guid.get(table.guid, self._by_name.get(switch_name(table.description).casefold()))
        if switch is None:
            return
        ports, topology = table.ports(), self._fabric.topology
        if not np.array_equal(self.by_lid.setdefault(switch, ports), ports):
            self._flaws.append(f"they hold two different tables for {self._switches[switch]}")
        for port, guid, description in table.destinations(self.endpoint_at[switch] >= 0):
            listed = self.endpoint_at[switch, port]
            found = self._endpoint_by_guid.get(
                guid, topology.index.get("/".join(description.split()), listed)
            )
            if found != listed and not self._flaws:
                self._flaws.append(
                    f"they have {topology.labels[found]} on port {port} of {self._switches[switch]}, where "
                    f"the topology has {topology.labels[listed]}"
                )

    def tables(self) -> Tables:
        """Return the tables by endpoint. Of an endpoint's several LIDs, traffic goes to the lowest."""
        fabric, labels = self._fabric, self._fabric.topology.labels
        size = 1 + max(map(len, self.by_lid.values()))
        lid_of = np.full(fabric.n_endpoints, size - 1)
        for switch, ports in self.by_lid.items():
            lids = np.flatnonzero(self.endpoint_at[switch, ports] >= 0)
            np.minimum.at(lid_of, self.endpoint_at[switch, ports[lids]], lids)
        by_endpoint = np.full((len(self._switches), fabric.n_endpoints), NO_ROUTE, np.uint8)
        for switch, ports in self.by_lid.items():
            by_endpoint[switch] = np.pad(ports, (0, size - len(ports)), constant_values=NO_ROUTE)[lid_of]
        leaves = np.unique(fabric.leaf_of[fabric.leaf_of >= 0]) - fabric.n_endpoints
        if absent := [self._switches[leaf] for leaf in leaves.tolist() if leaf not in self.by_lid]:
            self._flaws.append(f"they hold no table for {abridge(absent)}")
        cables = np.bincount(np.r_[fabric.cable_a, fabric.cable_b])[: fabric.n_endpoints]
        if len(several := np.flatnonzero(cables > 1)):
            self._flaws.append(f"{labels[several[0]]} has several cables, and so no single route")
        return Tables(self._switches, labels, by_endpoint, next(iter(self._flaws), ""))
