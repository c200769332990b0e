"""A copy of a result that can leave the site. Every format is then made from the copy.

`_Redactor` visits every field of every record, and treats its text in one of three ways:

    a name      is replaced by a pseudonym, even if it is an English word. This is the default, so a field
                that is added later may come out garbled, but cannot leak
    a keyword   such as a finding's kind, stays, even if a host has the same name
    free text   loses the known names, all that has the shape of an address or a path, and every word that is
                not in safe_words.txt

`Pseudonyms` does the replacing. Nothing here depends on what a sentence says.
"""

import errno
import ipaddress
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from datetime import date
from enum import Enum
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import numpy as np

from topodiag.analysis.contract import Reading
from topodiag.analysis.result import Result, Waiver
from topodiag.analysis.slurm_job import slurm_job_of
from topodiag.analysis.stages import STAGES
from topodiag.capabilities import capabilities
from topodiag.core.findings import KINDS, Finding, traits_of
from topodiag.core.parts import Part
from topodiag.errors import InputError
from topodiag.hostrange import compress, escape, expand
from topodiag.report.view import View
from topodiag.topology.model import ANY_RAIL, Port, RestoreSwitch, Topology

FOLDER = Path("/path/to/run")
"""Absolute, or the retest command would put the working folder before it."""
REDACTED = "(redacted)"

# Records' fields, by name. Any other that holds text holds names, unless its type is a Literal or an Enum.
_FREE_TEXT = {
    "summary",
    "action",
    "evidence",
    "cause_evidence",
    "notes",
    "incomplete",
    "remarks",
    "detail",
    "shortfall",
    "left_out",
    "variant",
}
_KEYWORDS = {"kind", "command", "transport", "crosses", "op", "redop", "dtype", "groups", "from_readings"}
_KEYED_BY_KEYWORDS = {"smallest_loss", "graphs", "watched_cables"}
_FINDING_IDS = {"finding", "findings", "not_verified"}
_PLACES = {"rail", "a_port", "b_port", "nics", "gpus"}
"""Names too, but a `1` in one of them is not the host that is called `1`."""
_DROPPED = {"description", "tables"}
"""Whatever an administrator typed, and the forwarding tables, which hold every name."""

# A launch's settings, by key. Any other holds names or paths.
_CHOICES = {"command", "transport", "nccl_env", "--nccl-env", "a topology file", "pairing", "in_place"}
_CHOICES |= {"ops", "groups", "dtypes", "redops"}
_ADDRESS_VARIABLES = ("_COMM_ID", "_HOSTID", "_ADDR")
_NAME_VARIABLES = ("_FILE", "_PATH", "_DIR", "_IFNAME", "_HCA", "_PLUGIN", "_NAME")

_GENERIC_NAME = re.compile(
    rf"""
      cluster | topology | fabric | plan | root | run | before | after | {ANY_RAIL} | \w{{1,2}} | \d+
    | {"|".join(STAGES)} | diagnose | burnin | bisection | latency | preflight
    | (?:rail|plane|gpu|nic|hca|ib|en|eth|roce|rdma|irdma|bond|mlx|hfi|bnxt_re|ionic|efa|cxi)
      [_-]? [a-z]? \d+ (?:_bond)? (?:(?:[a-z_]|np)\d+)*                    # rail0, mlx5_bond_0, enp24s0np0
    """,
    re.I | re.X,
)
"""A name of a cluster, a rail, a user or a run that says nothing about the site, and so may stay."""
_MADE_UP_SWITCH = re.compile(r"(?:fabric|leaves|spines)\d*|fabric-.*")
"""Our own names for wiring that nobody described."""

WORD = re.compile(r"[^\W_]+(?:[._-]+[^\W_]+)*")
"""Punctuation inside it is part of a word, so that `login-1` is not taken for two harmless ones."""
TOKEN = re.compile(r"[\w.~@/-]+(?=(?P<port>[<:]\d)?)")
"""Words, with whatever joins them into a path, a login or an address: `a/b`, `~a`, `a@b`, `a:22`, `a<22>`."""
_ATOM = re.compile(r"[^\W_]+|.", re.S)
_DIGITS = re.compile(r"\d+")
_DOMAIN = re.compile(r"(?:\.[a-z0-9][a-z0-9-]{0,62})*", re.I)
_QUALIFIED = re.compile(r"(?:[a-z0-9-]+\.){2,}[a-z]{2,}")
_DIRECTORY = re.compile(r"(?<![\w/.\]-])~?(?:/[^\s/'\":,;]+)+/(?=[^\s/])")
_NCCL_PATH = re.compile(r"(?:NET|P2P|SHM|NVLS|COLLNET)/.*")
_IDENTIFIER = re.compile(
    r"""
      (?P<range>(?<![\w.-])[\w.-]{0,253}(?:\[\d[\d,\ -]*(?:\]|\.\.\.)[\w.-]{0,253})+)
    | (?:(?<![^\W_])|(?<=Gids))(?:                                  # NCCL writes remoteGidsfe80::1
        (?P<guid>[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}
          | (?:0x)?[0-9a-f]{16,32} | 0x[0-9a-f]{11,15} | [0-9a-f]{4}(?::[0-9a-f]{4}){3}(?!:[0-9a-f:]))
      | (?P<mac>[0-9a-f]{2}(?:[:-][0-9a-f]{2}){5,19})
      | (?P<ip>\d{1,3}(?:\.\d{1,3}){3} | (?:[0-9a-f]{0,4}:){2,7}(?:\d{1,3}(?:\.\d{1,3}){3}|[0-9a-f]{0,4}))
      )(?![^\W_])
    """,
    re.I | re.X,
)
_TECHNICAL = re.compile(
    r"""
      \d+(?:\.\d+)*(?:-\d+|e-?\d+)?(?:[KMGT]i?B?|[KMG]b|GT|[mun]?s|min|[hmdBCx])?  # 24.1, 400G, 1-18, 4x
    | \d{4}-\d\d-\d\d | \d+\.\d+\.\d+-[\w.-]+                                    # a date; a kernel's release
    | x\d{1,2} | [Gg]en\d | P2P | IPv[46] | v\d+(?:\.\d+)+ | LL128
    | (?:b?float|u?int)\d{1,2}
    | (?:mlx\d|hfi\d)(?:_bond)?(?:_\d+)? | (?:bnxt_re|ib|eth)\d+                  # device names
    | [0-9a-f]{2}\.[0-7] | \d[a-f]                                              # parts of a PCI bus id
    | rows | columns | ranks                                                    # groups, as in rows:2
    | (?:NCCL|CUDA|UCX|FI|IBV)(?:_[A-Z0-9]+)+
    | G?[HB][1-3]00 | A100 | L40S?
    | lib(?:nccl|cuda|ibverbs)\.so[.\d]*
    """,
    re.X,
)
"""What may stay anywhere, even among names."""
_SHORTEST_SUBSTRING = 3
"""A name of fewer characters turns up inside other words by chance."""


def redact(view: View) -> View:
    """Return the view with the site's names, addresses, paths and GUIDs replaced, free text included."""
    names = _pseudonyms(view)
    redactor = _Redactor(names, view.result.topology)
    return replace(
        view,
        result=redactor.copy(view.result),
        title=view.title and names.scrub(view.title),
        signoff=redactor.copy(view.signoff),
        redaction_key=names.key,
    )


def _pseudonyms(view: View) -> "Pseudonyms":
    """Gather every name that a view's fields give, so that each is also found in free text."""
    results, runs = [view.result], []
    if view.signoff:  # a host that is named only by a finding that was cleared is a host all the same
        cleared = tuple(each.finding for each in view.signoff.cleared)
        results += [*view.sources, replace(view.result, findings=cleared)]
        runs = [run.name for run in view.signoff.runs]
    switches = dict.fromkeys(switch for result in results for switch in _switches(result))
    hosts = (host for result in results for host in _hosts(result) if host not in switches)
    plans = [result.launch.settings.get("against") for result in results]
    others = {
        "cluster": [*(result.topology.name for result in results), *map(str, filter(None, plans))],
        "rack": [rack for result in results for rack in _racks(result.topology)],
        "rail": [rail for result in results for rail in result.topology.rails],
        "user": [user for result in results if (user := slurm_job_of(result.launch).user)],
        "run": runs,
    }
    generic = {name for names in others.values() for name in names if _GENERIC_NAME.fullmatch(name)}
    kept = [*(generic - set(others["rack"])), *(p for result in results for p in _places(result.topology))]
    replaced = {kind: [name for name in names if name not in generic] for kind, names in others.items()}
    return Pseudonyms(hosts, switches, kept, replaced)


def _racks(topology: Topology) -> Iterator[str]:
    yield from (node.rack for node in topology.nodes if node.rack)
    yield from (switch.rack for switch in topology.switches if switch.rack)


def _switches(result: Result) -> Iterator[str]:
    """Yield the topology's switches, then those that only a finding names."""
    topology = result.topology
    yield from (s.name for s in topology.switches if not (s.assumed and _MADE_UP_SWITCH.fullmatch(s.name)))
    nodes = {node.name for node in topology.nodes}
    for finding in result.findings:
        part = finding.part(topology)
        if isinstance(finding.repair, RestoreSwitch):
            yield finding.repair.switch
        elif part.kind in ("port", "cable", "switch", "uplinks"):
            devices = (Part.parse(port.device, topology) for port in part.ports if port.device not in nodes)
            yield from (device.name for device in devices if device.kind == "unknown")


def _hosts(result: Result) -> Iterator[str]:
    """Yield the topology's nodes, then the hosts that only a finding, a description or Slurm names."""
    topology = result.topology
    yield from (node.name for node in topology.nodes)
    for finding in result.findings:
        part = finding.part(topology)
        if host := part.name if part.kind == "unknown" else part.node:
            yield host
    for endpoint in topology.endpoints:  # machines that share a name are imported as NAME-GUID
        name = (endpoint.description or "").partition(" ")[0]
        if name and endpoint.node.startswith(f"{name}-"):
            yield name
    yield from slurm_job_of(result.launch).nodes.values()
    # In free text, a word before one of our rails or before a port, as NCCL writes one, is a host.
    rails = "|".join(map(re.escape, topology.rails))
    host_shape = re.compile(rf"(?<![\w./-])([^\W\d][\w.-]*)(?:/(?:{rails})(?![\w/-])|<\d+>|:\d+:\d+ \[)")
    texts = [text for f in result.findings for text in (f.summary, f.action, *f.evidence)]
    for text in (*texts, *result.notes, *result.incomplete, *(row.detail for row in result.collectives)):
        yield from host_shape.findall(text)


def _places(topology: Topology) -> Iterator[str]:
    """Yield the site's own words that a reader needs in order to find a part, and that name no machine."""
    yield from (switch.name for switch in topology.switches if _MADE_UP_SWITCH.fullmatch(switch.name))
    yield from (name for endpoint in topology.endpoints for name in (*endpoint.nics, *endpoint.gpus))
    yield from (port or "" for cable in topology.cables for port in (cable.a_port, cable.b_port))


class _Redactor:
    """Copies records field by field, with the text of each replaced as its field requires."""

    def __init__(self, names: "Pseudonyms", topology: Topology) -> None:
        self._names, self._topology = names, topology

    def copy(self, value: Any, field: str = "", literals: Collection[str] = ()) -> Any:
        """Return the redacted value of a field. `literals` are the words that the field's type allows."""
        if field in _DROPPED:
            return None
        if value is None or isinstance(value, int | float | date | Enum):
            return value
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return value
        if isinstance(value, str | Path):
            return value if value in literals else self._text(str(value), field)
        if isinstance(value, Port):
            return Port(self._names.name(value.device), value.name and self._names.words(value.name))
        if is_dataclass(value) and not isinstance(value, type):
            return self._record(value)
        if isinstance(value, Mapping):
            return self._mapping(value, field)
        if isinstance(value, list | tuple | set | frozenset):
            items = (self.copy(item, field, literals) for item in value)
            return getattr(value, "_make", type(value))(items)  # a named tuple is built by `_make`
        raise TypeError(f"redaction has no rule for the {type(value).__name__} in the field {field!r}")

    def _record(self, record: Any) -> Any:
        named = _literals_by_field(record.__class__).items()
        copies = {name: self.copy(getattr(record, name), name, literals) for name, literals in named}
        if isinstance(record, Finding):
            copies["target"] = self._target(record.kind, record.target)
        elif isinstance(record, Reading):  # named like the contract's finding
            copies["name"] = self._group(record.name)
        elif isinstance(record, Waiver) and not record.matched:  # a person may have typed anything
            kind, colon, target = record.finding.partition(":")
            kind = kind if kind in KINDS else self._names.name(kind)
            copies["finding"] = f"{kind}{colon}{self._names.name(target)}"
        return replace(record, **copies)

    def _text(self, text: str, field: str) -> str | Path:
        names = self._names
        if field in _FREE_TEXT or (field == "candidates" and " " in text and not names.is_known(text)):
            return names.scrub(text)
        if field in _KEYWORDS:
            return self._keyword(text)
        if field in _PLACES:
            return names.words(text)
        if field in _FINDING_IDS:
            kind, colon, target = text.partition(":")
            return f"{self._keyword(kind)}:{self._target(kind, target)}" if colon else names.name(text)
        match field:
            case "folder":
                return FOLDER
            case "reason":  # a waiver's, which a person typed
                return REDACTED
            case "guid":
                return names.guid(text)
            case "rack":
                return names.rack(text)
            case "label":
                return names.label(text)
            case "group":
                return self._group(text)
            case "target":  # `_record` replaces it, since it depends on the kind
                return ""
        return names.name(text)

    def _keyword(self, text: str) -> str:
        """Keep one of our own words. A journal may hold anything in its place, and that is a name."""
        ours = text in KINDS or capabilities(text).tests or all(map(is_safe, WORD.findall(text)))
        return text if ours else self._names.name(text)

    def _target(self, kind: str, target: str) -> str:
        """Return the name that a finding's part has in the redacted topology."""
        part = Part.parse(target, self._topology, traits_of(kind).part)
        if part.kind == "group":
            return self._group(target)
        if part.kind == "rail":
            return self._names.words(target)
        if not part.ports:
            return self._names.name(target)
        return " ".join(":".join(filter(None, self.copy(port))) for port in part.ports)

    def _group(self, group: str) -> str:
        """Redact a group of ranks, such as `node:gpu007`, or a term of the contract."""
        family, colon, members = group.partition(":")
        if not colon:
            return self._names.scrub(group) if self._names.is_known(group) else self._keyword(group)
        rename = self._names.rack if family == "rack" else self._names.name
        return f"{self._keyword(family)}:{rename(members)}"

    def _mapping(self, mapping: Mapping[Any, Any], field: str) -> dict[Any, Any]:
        if field in ("settings", "nccl_settings"):
            return {self._keyword(key): self._setting(key, value) for key, value in mapping.items()}
        if field == "versions":
            return {self._keyword(key): self._names.scrub(value) for key, value in mapping.items()}
        key_field = "kind" if field in _KEYED_BY_KEYWORDS else ""
        return {self.copy(key, key_field): self.copy(value) for key, value in mapping.items()}

    def _setting(self, key: str, value: Any) -> Any:
        """Redact a flag's value, a suite's terms, or one of NCCL's variables."""
        if key.endswith(_ADDRESS_VARIABLES):
            return REDACTED
        if key == "slurm":  # the job, its user and account, and Slurm's own names for the nodes
            return None
        if isinstance(value, Mapping):
            return {self._names.scrub(str(k)): self._setting(str(k), item) for k, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._setting(key, item) for item in value]
        if not isinstance(value, str):
            return self.copy(value)
        if key in _CHOICES:
            return self._keyword(value)
        if "/" in value and not self._names.is_known(value):
            return f".../{self._names.name(Path(value).name)}"
        holds_choices = key == "nccl_variants" or (key.isupper() and not key.endswith(_NAME_VARIABLES))
        return self._names.scrub(value) if holds_choices else self._names.words(value)


@cache
def _literals_by_field(record_type: Any) -> Mapping[str, Collection[str]]:
    return {field.name: set(_literals(field.type)) for field in fields(record_type)}


def _literals(annotation: Any) -> Iterator[str]:
    for argument in get_args(annotation):
        yield from [argument] if get_origin(annotation) is Literal else _literals(argument)


class Pseudonyms:
    """Gives each name one pseudonym. A topology's follow its order, so they are the same in every run."""

    def __init__(
        self,
        hosts: Iterable[str],
        switches: Iterable[str],
        kept: Iterable[str] = (),
        others: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """`others` are more names, by kind. `kept` is the site's text that may stay if it holds no name."""
        named = {"host": list(hosts), "switch": list(switches), **(others or {})}
        kept_words = {word for text in set(kept) for word in WORD.findall(text)}
        self._real = {name.lower() for names in (*named.values(), kept_words) for name in names}
        self._numbers: Counter[str] = Counter()
        self._exact: dict[str, str] = {}
        for kind, names in named.items():
            self._exact |= {
                name: self._next(kind) for name in dict.fromkeys(names) if name not in self._exact
            }
        self._found: dict[str, str] = {}
        """The pseudonyms of what was met on the way."""
        self._spellings = _spellings(self._exact)
        self._bracketed = [name for name in self._spellings if "[" in name]
        self._patterns = {_DIGITS.sub("#", name): alias for name, alias in self._spellings.items()}
        self._starts = {_ATOM.findall(name)[0] for name in self._spellings if name}
        self._most_atoms = max((len(_ATOM.findall(name)) for name in self._spellings), default=0)
        self._kept = {word for word in kept_words if not self._holds_name(word)}
        self._replaced = cache(self._replace)

    @property
    def key(self) -> Mapping[str, str]:
        """Return what each pseudonym stands for."""
        return {alias: name for name, alias in (*self._exact.items(), *self._found.items())}

    def is_known(self, name: str) -> bool:
        """Tell whether this is one of the names that were given, or an endpoint of such a host."""
        return name in self._exact or Part("endpoint", name).node in self._exact

    def name(self, name: str) -> str:
        """Return the pseudonym for any name, such as a host's, a switch's or `node/rail`."""
        if name in self._exact:
            return self._exact[name]
        part = Part("endpoint", name)
        if part.node in self._exact:
            return f"{self._exact[part.node]}/{self.words(part.rail or '')}"
        return self.words(name)

    def words(self, text: str) -> str:
        """Replace text in which every word may be a name. Only numbers and technical terms stay."""
        return self._replaced(text, False)

    def scrub(self, text: str) -> str:
        """Replace what may be a name in free text. The safe words stay too."""
        return self._replaced(text, True)

    def guid(self, guid: str) -> str:
        """Return the pseudonym for a GUID, however it is spelt."""
        return self._alias("guid", re.sub(r"^0x|[:-]", "", guid.lower()).zfill(16))

    def label(self, label: str) -> str:
        """Return the pseudonym for a cable's label, which is often made from its host's name."""
        return self._alias("cable", label)

    def rack(self, rack: str) -> str:
        """Return the pseudonym for a rack, even one called `A` or `7`, which free text may keep."""
        return self._alias("rack", rack) if _GENERIC_NAME.fullmatch(rack) else self.name(rack)

    def _replace(self, text: str, free: bool) -> str:
        """Replace host ranges, then known names, then addresses, and then the words that are left."""
        text = _DIRECTORY.sub(".../", text)  # paths name users and projects
        for name in self._bracketed:  # it would be taken for a range of other names
            around = re.split(f"(?i){re.escape(name)}", text) if name in text.lower() else [text]
            if len(around) > 1:
                return self._spellings[name].join(self._replaced(piece, free) for piece in around)
        pieces, start = [], 0
        for match in _IDENTIFIER.finditer(text):
            if match["range"]:
                pieces += [self._known_names(text[start : match.start()], free), self._range(match[0])]
                start = match.end()
        return "".join([*pieces, self._known_names(text[start:], free)])

    def _range(self, text: str) -> str:
        body = text.rstrip(".-")
        with suppress(InputError):
            names = expand(body)
            if all(self.name(name) == name for name in names):
                return text
            return compress(map(self.name, names)) + text[len(body) :]
        return "[names]"  # a range that was cut short still shows how hosts are named

    def _known_names(self, text: str, free: bool) -> str:
        atoms = _ATOM.findall(text)
        pieces, copied, offset = [], 0, 0
        for index, atom in enumerate(atoms):
            if offset >= copied and atom.lower() in self._starts:
                for end in range(min(len(atoms), index + self._most_atoms), index, -1):
                    name = "".join(atoms[index:end])
                    if alias := self._spellings.get(name.lower()):
                        pieces += [self._addresses(text[copied:offset], free), self._exact.get(name, alias)]
                        domain = _DOMAIN.match(text, offset + len(name))
                        copied = domain.end() if domain else offset + len(name)
                        break
            offset += len(atom)
        return "".join([*pieces, self._addresses(text[copied:], free)])

    def _addresses(self, text: str, free: bool) -> str:
        pieces, copied = [], 0
        for match in _IDENTIFIER.finditer(text):
            if (alias := self._address(match)) != match[0]:
                pieces += [self._other_words(text[copied : match.start()], free), alias]
                copied = match.end()
        return "".join([*pieces, self._other_words(text[copied:], free)])

    def _address(self, match: re.Match[str]) -> str:
        if match["guid"]:
            return self.guid(match[0])
        if match["mac"]:
            return self._alias("address", match[0].lower().replace("-", ":"))
        with suppress(ValueError):  # a time of day or a PCI bus id is no address
            return self._alias("address", str(ipaddress.ip_address(match[0])))
        return match[0]

    def _other_words(self, text: str, free: bool) -> str:
        def replace_token(token: re.Match[str]) -> str:
            may_be_prose = free and not _is_path_or_address(token)
            return WORD.sub(lambda word: self._word(word[0], may_be_prose), token[0])

        return TOKEN.sub(replace_token, text)

    def _word(self, word: str, may_be_prose: bool) -> str:
        """Replace a word that may be a name which we were not told of."""
        if word in self._kept:
            return word
        short = word.lower().partition(".")[0]
        if sibling := self._patterns.get(_DIGITS.sub("#", short)):  # gpu099, where there is a gpu001
            return self._alias(sibling.partition("-")[0], short)
        if _QUALIFIED.fullmatch(word.lower()):
            return self._alias("host", word.lower())
        stays = is_safe(word) if may_be_prose else _TECHNICAL.fullmatch(word)
        return word if stays else self._alias("name", word)

    def _holds_name(self, word: str) -> bool:
        word = word.lower()
        spans = ((i, j) for i in range(len(word)) for j in range(i + _SHORTEST_SUBSTRING, len(word) + 1))
        return any(word[i:j] in self._spellings for i, j in spans)

    def _alias(self, kind: str, value: str) -> str:
        if value not in self._found:
            self._found[value] = self._next(kind)
        return self._found[value]

    def _next(self, kind: str) -> str:
        while True:
            self._numbers[kind] += 1
            if (alias := f"{kind}-{self._numbers[kind]:04}") not in self._real:
                return alias


def _spellings(aliases: Mapping[str, str]) -> dict[str, str]:
    """Return the pseudonyms by each way to write a name: in lower case, with no domain, and escaped."""
    # A bare number tells nothing, and in a sentence it is far more often a value than a name.
    spellings = {name.lower(): alias for name, alias in reversed(list(aliases.items())) if not name.isdigit()}
    for name, alias in aliases.items():
        if not name.replace(".", "").isdigit():
            spellings.setdefault(name.lower().partition(".")[0], alias)
    return spellings | {escape(name): alias for name, alias in spellings.items()}


def _is_path_or_address(token: re.Match[str]) -> bool:
    """Tell whether even a safe word may be a name here. It is none in `GB/s` or `NET/IB`."""
    if token["port"]:
        return True
    joined = any(sign in token[0] for sign in "/@~")
    return joined and token[0].lower().strip(".") not in safe_words() and not _NCCL_PATH.fullmatch(token[0])


def is_safe(word: str) -> bool:
    """Tell whether a word of free text is a number, a technical term, or one that known messages use."""
    known, lower = safe_words(), word.lower()
    if _TECHNICAL.fullmatch(word) or lower in known or lower in KINDS or capabilities(lower).tests:
        return True
    # No host name holds an underscore, but counters and flags do: port_rcv_errors.
    return all(
        part in known or part.removesuffix("s") in known or part.removesuffix("es") in known
        for part in lower.split("_")
    )


@cache
def safe_words() -> frozenset[str]:
    """Return the words of safe_words.txt, and those of the system's own error messages."""
    lines = (files(__package__) / "safe_words.txt").read_text("utf-8").splitlines()
    system = WORD.findall(" ".join(map(os.strerror, errno.errorcode)).lower())
    listed = (line for line in lines if line and not line.startswith("#"))
    return frozenset((*listed, *(word for word in system if not _DIGITS.search(word))))
