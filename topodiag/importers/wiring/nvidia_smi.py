"""`nvidia-smi topo -m`: how near each NIC is to each GPU."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from topodiag.errors import InputError
from topodiag.hostrange import abridge
from topodiag.importers.wiring.survey import MAX_LINE_LENGTH, numbered_lines
from topodiag.topology.layout import assume_wiring, with_rails
from topodiag.topology.model import Endpoint, Topology

SIGN = re.compile(r"^[ \t]*+GPU0[ \t]*+X\b", re.I | re.M)

# Nearest first. C2C is a Grace CPU's link to its GPU; SOC is an old name for SYS.
_DISTANCES = {"PIX": 0, "PXB": 1, "PHB": 2, "C2C": 2, "NODE": 3, "SYS": 4, "SOC": 4}
_BARE_COLOUR = re.compile(r"(?:\x1b|\^\[|\\e|\\x1b|\\033|\ufffd|\u241b)?\[\d{1,2}m")
# Where a terminal's log has lost the tabs, as in `GPU1NV18 X PIXSYS0-55`.
_LOST_TAB = re.compile(
    r"(?<=[\dA-Z])(?=GPU\d|NIC\d|mlx\d_|NV\d|PIX|PXB|PHB|NODE|SYS|CPU Aff)"
    r"|(?:(?<=PIX|PXB|PHB|SYS)|(?<=NODE))(?=\S)"
)

Distances = Mapping[str, Mapping[str, int]]
"""By a GPU's index, how far each NIC is."""


def read_distances(text: str, file: str | PathLike[str]) -> Distances:
    """Read the matrix, whether or not its tabs survived."""
    rows = [(n, _LOST_TAB.sub(" ", _BARE_COLOUR.sub("", line)).split()) for n, line in numbered_lines(text)]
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
    if len(header) == len(gpus):
        return _from_nic_rows([cells for _, cells in rows[start + 1 :]], gpus, text, file)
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


def _from_nic_rows(rows: list[list[str]], gpus: list[str], text: str, file: str | PathLike[str]) -> Distances:
    """Read a matrix whose NIC columns were cut away: each NIC's row says the same."""
    by_nic = {}
    for first, *cells in filter(None, rows):
        far = [_DISTANCES.get(cell.upper(), -1) for cell in cells[: len(gpus)]]
        if first.upper() not in gpus and far and far[0] >= 0:
            if len(far) < len(gpus) or -1 in far:
                raise InputError(f"the row of {first} is cut short", "paste the matrix unwrapped", file)
            by_nic[first] = far
    if not by_nic and re.search(r"(?im)^[ \t]*+NIC\d++:", text):
        raise InputError("the NICs' columns and rows are lost", "give all of `nvidia-smi topo -m`", file)
    nics = dict(zip(_nic_names(list(by_nic), text, file), by_nic.values(), strict=True))
    return {gpu[3:]: {nic: far[i] for nic, far in nics.items()} for i, gpu in enumerate(gpus)}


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
    """Give each GPU one of its nearest NICs. GPUs with the same choice spread over it, InfiniBand first."""
    choosers = defaultdict(list)
    for gpu, row in distances.items():
        usable = {nic: far for nic, far in row.items() if among is None or nic in among}
        choosers[tuple(nic for nic, far in usable.items() if far == min(usable.values()))].append(gpu)
    owners: dict[str, tuple[str, ...]] = {}
    for nearest, gpus in choosers.items():
        infiniband = [nic for nic in nearest if nic.startswith("ib")]
        nics = infiniband if len(infiniband) >= len(gpus) else nearest
        if not nics:
            continue
        for i, gpu in enumerate(gpus):
            nic = nics[i * len(nics) // len(gpus)]
            owners[nic] = (*owners.get(nic, ()), gpu)
    return owners


def read(text: str, file: str | PathLike[str], rails: Sequence[str] | None = None) -> Topology:
    """Read the matrix as a topology of one node, with the given NICs or else each GPU's nearest."""
    distances = read_distances(text, file)
    nics = next(iter(distances.values()))
    if strangers := [rail for rail in rails or () if rail not in nics]:
        raise InputError(
            f"the matrix has no NIC {abridge(strangers)}", f"choose among {abridge(nics, 32)}", file
        )
    owners = gpus_by_nic(distances, rails)
    notes = ["Unknown: the host's name, the speeds and the switches. The node is called `node`."]
    notes += () if rails else _left_out(distances, owners)
    endpoints = [Endpoint("node", nic, gpus=owners.get(nic, ())) for nic in rails or owners]
    return replace(assume_wiring(Path(file).stem, endpoints), notes=tuple(notes))


def _left_out(distances: Distances, chosen: Collection[str]) -> list[str]:
    """Say which NICs were not chosen, and where the matrix gave no ground for that."""
    idle = [nic for nic in next(iter(distances.values())) if nic not in chosen]
    tied = [nic for nic in idle if any(row[nic] == min(row.values()) for row in distances.values())]
    notes = []
    if tied:
        notes.append(
            f"The matrix shows no nearest NIC for some GPUs, so choosing {', '.join(chosen)} is a guess: "
            f"{', '.join(tied)} would be as near. `topology import --rails` names the fabric's NICs."
        )
    if farther := [nic for nic in idle if nic not in tied]:
        notes.append(f"Left out: {', '.join(farther)}, since every GPU has a nearer NIC.")
    return notes


def with_gpus(topology: Topology, distances: Distances) -> Topology:
    """Say which GPUs use each rail, taking every node to be like the one that was described."""
    if topology.lacks_rails:
        chosen = list(gpus_by_nic(distances))
        topology = with_rails(topology, chosen)
        topology = replace(topology, notes=(*topology.notes, *_left_out(distances, chosen)))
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
