"""`nvidia-smi topo -m`: how near each NIC is to each GPU."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path

from topodiag.errors import InputError
from topodiag.hostrange import abridge
from topodiag.importers.wiring.survey import MAX_LINE_LENGTH, numbered_lines
from topodiag.topology.assumed import assume_wiring
from topodiag.topology.model import Endpoint, Topology
from topodiag.topology.supplement import lacks_rails, with_rails

SIGN = re.compile(r"^[ \t]*+GPU0[ \t]++X\b", re.I | re.M)

# Nearest first. C2C is a Grace CPU's link to its GPU; SOC is an old name for SYS.
_DISTANCES = {"PIX": 0, "PXB": 1, "PHB": 2, "C2C": 2, "NODE": 3, "SYS": 4, "SOC": 4}
_BARE_COLOUR = re.compile(r"(?:\x1b|\^\[|\\e|\\x1b|\\033|\ufffd|\u241b)?\[\d{1,2}m")

Distances = Mapping[str, Mapping[str, int]]
"""By a GPU's index, how far each NIC is."""


def read_distances(text: str, file: str | PathLike[str]) -> Distances:
    """Read the matrix, whether or not its tabs survived."""
    rows = [(number, _BARE_COLOUR.sub("", line).split()) for number, line in numbered_lines(text)]
    start = next(
        (
            i
            for i, (_, c) in enumerate(rows)
            if c[:1] and c[0].upper() == "GPU0" and "X" not in map(str.upper, c)
        ),
        None,
    )
    if start is None:
        raise InputError("there is no header of GPUs and NICs", "give all of `nvidia-smi topo -m`", file)
    header = rows[start][1]
    header = header[
        : next((i for i, cell in enumerate(header) if cell.upper() in ("CPU", "NUMA")), len(header))
    ]
    gpus = [cell.upper() for cell in header if re.fullmatch(r"(?i)GPU\d+", cell)]
    nics = _nic_names(header[len(gpus) :], text, file)
    distances = {}
    for number, (first, *cells) in (row for row in rows[start + 1 :] if row[1]):
        if first.upper() in gpus and first[3:] not in distances:
            far = [_DISTANCES.get(cell.upper(), -1) for cell in cells[len(gpus) : len(header)]]
            if len(far) < len(nics) or -1 in far:
                raise InputError(
                    f"the row of {first} is cut short", "paste the matrix unwrapped", file, number
                )
            distances[first[3:]] = dict(zip(nics, far, strict=True))
    if len(distances) < len(gpus):
        raise InputError("the matrix is cut short", "give all of `nvidia-smi topo -m`", file, rows[-1][0])
    return distances


def _nic_names(columns: list[str], text: str, file: str | PathLike[str]) -> list[str]:
    found = re.findall(rf"(?im)^[ \t]*+(NIC\d++):[ \t]*+(\S{{1,{MAX_LINE_LENGTH // 4}}})", text)
    legend = {column.upper(): name for column, name in found}
    names = [legend.get(column.upper(), column) for column in columns]
    if not names:
        raise InputError("the matrix has no NICs", "run it on a host with its RDMA drivers loaded", file)
    if len(set(names)) < len(names) or any(re.fullmatch(r"(?i)NIC\d+", name) for name in names):
        raise InputError("the NIC legend is missing or cut short", "give all of `nvidia-smi topo -m`", file)
    return names


def gpus_by_nic(distances: Distances, among: Collection[str] | None = None) -> dict[str, tuple[str, ...]]:
    """Give each GPU one of its nearest NICs. GPUs that have the same choice spread over it in order."""
    choosers = defaultdict(list)
    for gpu, row in distances.items():
        usable = {nic: far for nic, far in row.items() if among is None or nic in among}
        choosers[tuple(nic for nic, far in usable.items() if far == min(usable.values()))].append(gpu)
    owners: dict[str, tuple[str, ...]] = {}
    for nics, gpus in choosers.items():
        for i, gpu in enumerate(gpus if nics else ()):
            nic = nics[i * len(nics) // len(gpus)]
            owners[nic] = (*owners.get(nic, ()), gpu)
    return owners


def read(text: str, file: str | PathLike[str]) -> Topology:
    """Read the matrix as a topology of one node."""
    distances = read_distances(text, file)
    owners = gpus_by_nic(distances)
    notes = ["Unknown: the host's name, the speeds and the switches. The node is called `node`."]
    if idle := [nic for nic in next(iter(distances.values())) if nic not in owners]:
        notes.append(f"Left out: {', '.join(idle)}, since every GPU has another NIC as near or nearer.")
    endpoints = [Endpoint("node", nic, gpus=gpus) for nic, gpus in owners.items()]
    return replace(assume_wiring(Path(file).stem, endpoints), notes=tuple(notes))


def with_gpus(topology: Topology, distances: Distances) -> Topology:
    """Say which GPUs use each rail, taking every node to be like the one that was described."""
    if lacks_rails(topology):
        topology = with_rails(topology, list(gpus_by_nic(distances)))
    nics = next(iter(distances.values()))
    names = Counter((e.rail, nic) for e in topology.endpoints for nic in e.nics or (e.rail,) if nic in nics)
    nic_of = {rail: nic for (rail, nic), _ in reversed(names.most_common())}
    if not nic_of:
        problem = f"none of its NICs ({abridge(nics)}) is a rail of the fabric ({abridge(topology.rails)})"
        raise InputError(problem, "import the fabric alone, and give each rail its `nics`")
    owners = gpus_by_nic(distances, set(nic_of.values()))
    endpoints = tuple(replace(e, gpus=owners.get(nic_of.get(e.rail, ""), e.gpus)) for e in topology.endpoints)
    note = "Inferred: every node's GPUs and NICs lie as in the `nvidia-smi topo -m` that was given."
    return replace(topology, endpoints=endpoints, notes=(*topology.notes, note))
