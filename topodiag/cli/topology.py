"""`topodiag topology show`, `import` and `audit`."""

import argparse
import json
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from topodiag.analysis.analyze import analyze
from topodiag.analysis.audit.run import audit, with_cabling_warning
from topodiag.cli.flags import (
    add_baseline,
    add_counters,
    add_json,
    add_out,
    add_routes,
    add_waivers,
    parsed_by,
)
from topodiag.cli.inputs import routed, with_counters
from topodiag.cli.verdict import conclude
from topodiag.errors import Exit, InputError
from topodiag.hostrange import abridge, expand, natural_key
from topodiag.importers.topology import load_plan, load_topology, load_with_rails
from topodiag.importers.wiring import lldp
from topodiag.importers.wiring.nvidia_smi import read_distances, with_gpus
from topodiag.messages import printable
from topodiag.streams import is_terminal
from topodiag.textfile import read_text
from topodiag.topology.layout import with_speed
from topodiag.topology.model import Topology
from topodiag.topology.summary import summarise
from topodiag.topology.write import dump_topology
from topodiag.units import format_line_rate, format_speed, parse_speed

_FORMATS = (
    "topodiag's YAML, ibnetdiscover, iblinkinfo, ibdiagnet's .lst, Slurm's topology, a cut sheet (CSV or "
    ".xlsx), DOT or a host file; or lldpctl's output and switches' LLDP tables, as a folder or several "
    "files, each named after its machine"
)


def configure_topology(parser: argparse.ArgumentParser) -> None:
    """Add the three actions and their flags."""
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def add(name: str, about: str) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=about, description=about)
        action.add_argument("files", nargs="+", type=Path, metavar="FILE", help=_FORMATS)
        return action

    add_json(add("show", "summarise a topology, with its theoretical bisection bandwidth"))
    convert = add("import", "write a topology as YAML on standard output")
    convert.add_argument("--gpus", type=Path, metavar="FILE", help="a node's `nvidia-smi topo -m`")
    convert.add_argument("--rails", type=parsed_by(_rails), metavar="NAMES", help="the fabric's NICs")
    convert.add_argument("--speed", type=parsed_by(parse_speed), help="of cables for which FILE gives none")
    check = add("audit", "find swapped, slow and missing cables")
    about = "the intended cabling, in any of those formats (default: the fabric's own prevailing pattern)"
    check.add_argument("--against", type=Path, metavar="PLAN", help=about)
    add_routes(check)
    add_counters(check)
    add_json(check)
    add_waivers(check)
    add_baseline(check)
    add_out(check, "write a run folder, for `report` and `compare`")


def _rails(text: str) -> list[str]:
    names = expand(f"[0-{int(text) - 1}]" if text.isdecimal() and len(text) < 7 and int(text) else text)
    if not names or len(set(names)) < len(names):
        raise InputError(f"{text[:60]!r} is empty or repeats a name", "write names such as mlx5_[0-7]")
    return names


def run_topology(args: argparse.Namespace) -> int:
    """Run the action."""
    return {"show": _show, "import": _import, "audit": _audit}[args.action](args)


def _by_host(files: Sequence[Path]) -> bool:
    """Tell whether these can only be LLDP's, the one format that comes as a file for each machine."""
    return len(files) > 1 or files[0].is_dir()


def _load(files: Sequence[Path], load: Callable[[Path], Topology], rails: Sequence[str] = ()) -> Topology:
    return lldp.read_files(files, rails, load is not load_plan) if _by_host(files) else load(files[0])


def _show(args: argparse.Namespace) -> int:
    summary = summarise(_load(args.files, load_plan))
    if args.json:
        print(json.dumps(summary))
        return Exit.PASS
    for heading, text in _describe(summary):
        print(
            textwrap.fill(printable(text), 110, initial_indent=f"{heading:<11}", subsequent_indent=" " * 11)
        )
    return Exit.PASS


def _describe(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    def cables(key: str) -> str:
        speeds = ((row["count"], row["gbytes_per_s"]) for row in summary[key])
        return ", ".join(f"{n:,} at {format_line_rate(s) if s else 'unknown speed'}" for n, s in speeds)

    yield "Topology", summary["name"] or "unnamed"
    yield "Nodes", f"{summary['nodes']:,}"
    rails = abridge(sorted(summary["rails"], key=natural_key), 16)
    yield "Endpoints", f"{summary['endpoints']:,}, on rails {rails}" if rails else "0"
    tiers = " + ".join(f"{count:,}" for count in summary["switches_by_tier"])
    by_tier = f" ({tiers}, from the leaves up)" if "+" in tiers else ""
    yield "Switches", f"{summary['switches']:,}{by_tier}" if summary["switches"] else "not described"
    yield "Cables", f"{summary['cables']:,}" if summary["cables"] else "not described"
    for key, where in ("host_cables", "at hosts"), ("switch_cables", "between switches"):
        if summary[key]:
            yield "", f"{where}: {cables(key)}"
    if ratio := summary["oversubscription"]:
        yield "Uplinks", f"oversubscribed {ratio:.3g}:1 at the worst leaf" if ratio > 1 else "non-blocking"
    yield "Routing", summary["routing"]
    if (width := summary["bisection_gbytes_per_s"]) is not None:
        yield "Bisection", f"{format_speed(width)} in each direction, at line rate"
    elif summary["nodes"]:
        yield "Bisection", "none, with one node" if summary["nodes"] == 1 else "unknown, for want of speeds"
    if summary["wiring_assumed"] and summary["nodes"] > 1:
        yield "Note", "Wiring that is not described is assumed to join the nodes, and may be narrower."
    if summary["islands"] > 1:
        yield "Note", f"The fabric has {summary['islands']:,} parts with no path between them."
    if summary["uncabled"]:
        yield "Note", f"No cable: {abridge(summary['uncabled'])}."
    yield from (("Note", note) for note in summary["notes"])


def _import(args: argparse.Namespace) -> int:
    if args.rails and not _by_host(args.files):
        topology = load_with_rails(args.files[0], args.rails, args.speed)
    else:
        topology = _load(args.files, load_topology, args.rails or ())
        topology = with_speed(topology, args.speed) if args.speed else topology
    if args.gpus:
        distances = read_distances(read_text(args.gpus), args.gpus)
        try:
            topology = with_gpus(topology, distances)
        except InputError as error:
            raise error.at(args.gpus) from None
    topology = with_cabling_warning(topology)
    print(dump_topology(topology), end="")
    if not is_terminal():  # on a terminal, the YAML's own comments have just said it
        for note in topology.notes:
            print(f"topodiag: {printable(note)}", file=sys.stderr)
    return Exit.PASS


def _audit(args: argparse.Namespace) -> int:
    fabric = routed(_load(args.files, load_topology), args.routes)
    plan = load_plan(args.against) if args.against else None
    is_itself = plan and args.against.samefile(args.files[0])
    findings = audit(fabric, fabric if is_itself else plan, has_counters=bool(args.counters))
    return conclude(analyze(with_counters(findings, args), args.waivers), args.json)
