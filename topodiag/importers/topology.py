"""Load a topology in any format, recognised by its content."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from topodiag.errors import InputError
from topodiag.hostrange import abridge
from topodiag.importers.wiring import cutsheet, dot, host_lists, infiniband, lldp, lldp_tables, nvidia_smi
from topodiag.importers.wiring.cutsheet import find_sheet, is_workbook, read_sheets
from topodiag.textfile import collector_paused, read_text
from topodiag.topology.layout import with_rails, with_speed
from topodiag.topology.load import parse_yaml_topology
from topodiag.topology.model import Topology

_OUR_KEY = r"""["']?(?:version|nodes|rails|fabric)["']?[ \t]*+:"""
_OURS = re.compile(rf"^[ \t]*+(?:\{{[^\n]{{0,200}}?)?{_OUR_KEY}", re.I | re.M)
_PROMPT = re.compile(
    r"^(?:[\w.-]++@[\w.-]++:[~/][/\w.-]*+[$#]|\[[\w.-]++@[\w.-]++ [~/\w.-]++\][$#]|\$)(?: .*)?$", re.M
)
_ANY_KEY = re.compile(r"^[ \t-]*+\w++:(?:\s|$)", re.M)

_READERS: tuple[tuple[re.Pattern[str], Callable[[str, str | PathLike[str]], Topology]], ...] = (
    (infiniband.IBNETDISCOVER, infiniband.read_ibnetdiscover),
    (infiniband.IBNETDISCOVER_PORTS, infiniband.read_ibnetdiscover_ports),
    (infiniband.IBLINKINFO, infiniband.read_iblinkinfo),
    (infiniband.LST, infiniband.read_lst),
    (host_lists.SLURM_CONF, host_lists.read_slurm_conf),
    (host_lists.SLURM_YAML, host_lists.read_slurm_yaml),
    (dot.SIGN, dot.read),
    (nvidia_smi.SIGN, nvidia_smi.read),
)
_COLUMNS = "columns such as `A Device, A Port, B Device, B Port`"
_SNIFFED = 2**18
"""How many characters at a file's start decide its format."""


def load_topology(path: str | PathLike[str]) -> Topology:
    """Read our YAML, or any file that `topology import` reads."""
    return _load(path, needs_hosts=True)


def load_plan(path: str | PathLike[str]) -> Topology:
    """Read a topology, or a cut sheet that has only the cables between switches, and so no endpoints."""
    return _load(path, needs_hosts=False)


def _load(path: str | PathLike[str], needs_hosts: bool) -> Topology:
    if Path(path).is_dir():
        return lldp.read_files([Path(path)], needs_hosts=needs_hosts)
    if is_workbook(Path(path)):
        return _read_workbook(Path(path), needs_hosts)
    return parse_topology(read_text(path), path, needs_hosts)


def load_with_rails(path: Path, rails: Sequence[str], gbytes_per_s: float | None) -> Topology:
    """Read a file that does not say which NICs are the fabric's, and give it these."""
    if is_workbook(path):
        return with_rails(load_topology(path), rails)
    text = read_text(path)
    # These two list other NICs too.
    choosers = (nvidia_smi.SIGN.search(text[:_SNIFFED]), nvidia_smi.read), (_is_lldp(text, path), lldp.read)
    choose = next((read for fits, read in choosers if fits), None)
    topology = choose(text, path, rails) if choose else parse_topology(text, path)
    # The speed comes first: once rails are named, nothing shows that one cable stands for several.
    topology = with_speed(topology, gbytes_per_s) if gbytes_per_s else topology
    return topology if choose else with_rails(topology, rails)


@collector_paused()
def _read_workbook(path: Path, needs_hosts: bool) -> Topology:
    """Read every sheet that lists cables: plans often have one for each tier."""
    sheets = read_sheets(path)
    found = ((s.name, find_sheet(s.text, f"{path}[{s.name}]")) for s in sheets if not s.hidden)
    tables = {name: table for name, table in found if table}
    if not tables:
        raise InputError("no visible sheet lists cables", f"head one with {_COLUMNS}", path)
    notes = [f"Read the sheets {abridge(tables)}."] if len(sheets) > 1 else []
    if others := [sheet.name for sheet in sheets if sheet.name not in tables and sheet.text.strip(',"\n')]:
        notes.append(f"Left out, as hidden or with no header of cables: the sheets {abridge(others)}.")
    return cutsheet.read(list(tables.values()), path, needs_hosts, notes)


@collector_paused()
def parse_topology(text: str, file: str | PathLike[str], needs_hosts: bool = True) -> Topology:
    """Read a topology from a file's text."""
    try:
        if _is_lldp(text, file):  # its prompts name the switches
            return lldp.read(text, file, needs_hosts=needs_hosts)
        return _parse(_without_prompts(text), file, needs_hosts)
    except InputError as error:
        raise error if error.file else error.at(file) from None


def _is_lldp(text: str, file: str | PathLike[str]) -> bool:
    """Tell LLDP's output. A cut sheet may have a table's headings, but it names both devices of a cable."""
    start = text[:_SNIFFED]
    is_table = lldp_tables.has_table(start) and not _OURS.search(start) and not find_sheet(text, file)
    return bool(is_table or lldp.SIGN.search(start))


def _without_prompts(text: str) -> str:
    """Blank the shell prompts of pasted text, keeping the other lines' numbers."""
    return _PROMPT.sub("", text) if "@" in text or "$" in text else text


def _one_line_of_hosts(text: str) -> bool:
    """Tell `node1,node2` from the header of a sheet whose two sides are called that."""
    return bool(re.fullmatch(r"(?:[\w.-]*\d,)+[\w.-]*\d", text[:_SNIFFED].strip()))


def _parse(text: str, file: str | PathLike[str], needs_hosts: bool) -> Topology:
    start = text[:_SNIFFED]
    for sign, read in _READERS:
        if sign.search(start):
            return replace(read(text, file), is_design=read is dot.read)
    ours = _OURS.search(start) or Path(file).suffix.lower() in (".yaml", ".yml")
    table = find_sheet(text, file)
    # A sheet's title may look like a key of ours, and `{a: host, b: switch}` like a sheet's header.
    if table and not (ours and re.search(r"^#|:", "".join(table.headings))) and not _one_line_of_hosts(text):
        return cutsheet.read([table], file, needs_hosts)
    if ours:
        return parse_yaml_topology(text, file)
    if host_lists.is_host_file(start):
        return host_lists.read_host_file(text, file)
    if _ANY_KEY.match(start) or not text.strip():
        return parse_yaml_topology(text, file)
    raise InputError(
        "this is not a topology in any known format, or it is cut short",
        "give topodiag's YAML, the output of ibnetdiscover, iblinkinfo or lldpctl, a switch's LLDP table, "
        f"ibdiagnet's .lst, a Slurm topology, a DOT plan, a host file, or a CSV or workbook with {_COLUMNS}",
    )
