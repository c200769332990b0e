"""A copy of a result that can leave the site."""

from __future__ import annotations

import ast
import errno
import ipaddress
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from topodiag.analysis.result import Result
from topodiag.errors import InputError
from topodiag.hostrange import compress, escape, expand
from topodiag.report.view import View
from topodiag.topology.model import Port
from topodiag.topology.repairs import RestoreSwitch

FOLDER = Path("/path/to/run")
"""Absolute, or the retest command would put the working folder before it."""
_KEYWORDS = {"kind", "severity", "direction", "crosses", "command", "transport", "routing", "op", "redop"}
_KEYWORDS |= {"groups", "state", "verdict"}
"""Fields that hold one of our own keywords, which must stay even if a host is called `node`."""
_DROPPED = {"description", "tables"}
"""Whatever an administrator typed, and the forwarding tables, which hold every name."""
_KEYED_BY_KEYWORDS = {"settings", "versions", "nccl_settings", "smallest_loss", "graphs"}


def redact(view: View) -> View:
    """Return the view with its hosts, switches, addresses and GUIDs replaced, free text included."""
    results = [view.result, *(view.sources if view.signoff else ())]
    if view.signoff:  # a host that is named only by a finding that was cleared is a host all the same
        results.append(replace(view.result, findings=tuple(each.finding for each in view.signoff.cleared)))
    switches = dict.fromkeys(switch for result in results for switch in _switches(result))
    hosts = (host for result in results for host in _hosts(result) if host not in switches)
    names = Pseudonyms(hosts, switches, _kept(view))
    result, title, signoff = _scrubbed((view.result, view.title, view.signoff), names)
    return replace(view, result=result, title=title, signoff=signoff, redaction_key=names.key)


def _switches(result: Result) -> Iterator[str]:
    """Yield the topology's switches, then those that a finding misses."""
    yield from (switch.name for switch in result.topology.switches if not switch.assumed)
    nodes = {node.name for node in result.topology.nodes}
    for finding in result.findings:
        name, colon, _ = finding.target.partition(":")
        if isinstance(finding.repair, RestoreSwitch):
            yield finding.repair.switch
        elif finding.kind == "missing" and colon and "/" not in name and name not in nodes:
            yield name


def _hosts(result: Result) -> Iterator[str]:
    """Yield the topology's nodes, then the hosts that only a finding or a node description names."""
    topology = result.topology
    yield from (node.name for node in topology.nodes)
    for finding in result.findings:
        if finding.kind == "node":
            yield finding.target
        elif finding.kind == "missing" and "/" not in finding.target:
            yield finding.target.partition(":")[0]
        elif finding.kind not in ("path", "cluster", "rail", "group", "cable") and "/" in finding.target:
            yield finding.target.partition("/")[0]
    for endpoint in topology.endpoints:  # machines that share a name are imported as NAME-GUID
        name = (endpoint.description or "").partition(" ")[0]
        if name and endpoint.node.startswith(f"{name}-"):
            yield name
    # A word before one of our rails is a host, even if it is also a word of our own, such as `storage`.
    at_rail = re.compile(rf"(?<![\w./-])([\w.-]+)/(?:{'|'.join(map(re.escape, topology.rails))})(?![\w/-])")
    said = (text for f in result.findings for text in (f.summary, f.action, *f.evidence))
    for text in (*said, *result.notes, *result.incomplete):
        yield from at_rail.findall(text)


def _kept(view: View) -> Iterator[str]:
    """Yield the site's own words that a reader needs, and that name no machine."""
    topology = view.result.topology
    yield from (topology.name, view.title or "", *topology.rails)
    yield from (part.rack or "" for part in topology.nodes)
    yield from (part.rack or "" for part in topology.switches)
    yield from (switch.name for switch in topology.switches if switch.assumed)
    yield from (name for endpoint in topology.endpoints for name in (*endpoint.nics, *endpoint.gpus))
    yield from (port or "" for cable in topology.cables for port in (cable.a_port, cable.b_port))


def _scrubbed(value: Any, names: Pseudonyms) -> Any:
    if isinstance(value, str | Path):
        return names.name(str(value))
    if isinstance(value, Mapping):
        return {_scrubbed(key, names): _scrubbed(item, names) for key, item in value.items()}
    if isinstance(value, Port):
        return Port(*(_scrubbed(item, names) for item in value))
    if isinstance(value, list | tuple):
        return tuple(_scrubbed(item, names) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{f.name: _field(f.name, getattr(value, f.name), names) for f in fields(value)}
        )
    return value


def _field(field: str, value: Any, names: Pseudonyms) -> Any:
    if value is None or field in _DROPPED:
        return None
    if field in _KEYWORDS and isinstance(value, str):
        return _keyword(value, names)
    if field in _KEYED_BY_KEYWORDS:
        return {_keyword(key, names): _setting(key, item, names) for key, item in value.items()}
    match field:
        case "folder":
            return FOLDER
        case "guid":
            return names.guid(value)
        case "label":
            return names.label(value)
        case "group" if ":" in value:
            kind, _, name = value.partition(":")
            return f"{_keyword(kind, names)}:{names.name(name)}"
    return _scrubbed(value, names)


def _keyword(word: str, names: Pseudonyms) -> str:
    return word if is_safe(word) else names.name(word)


def _setting(key: str, value: Any, names: Pseudonyms) -> Any:
    """Drop the settings that hold an address, and a path's folders, however they are spelt."""
    if key.endswith(("_COMM_ID", "_HOSTID", "_ADDR")):
        return "(redacted)"
    if key == "slurm":  # the job, its user and account, and Slurm's own names for the nodes
        return None
    if isinstance(value, str) and "/" in value and (value.startswith("/") or key.lower().endswith("_file")):
        value = f".../{Path(value).name}"
    return _scrubbed(value, names)


_ATOM = re.compile(r"[^\W_]+|.", re.S)
_DOMAIN = re.compile(r"(?:\.[a-z0-9][a-z0-9-]{0,62})*", re.I)
_IDENTIFIER = re.compile(
    r"""
      (?P<range>(?<![\w.-])[\w.-]{0,253}(?:\[\d[\d,\ -]*(?:\]|\.\.\.)[\w.-]{0,253})+)
    | (?<![^\W_])(?:
        (?P<guid>[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}
          | (?:0x)?[0-9a-f]{16,32} | 0x[0-9a-f]{11,15} | [0-9a-f]{4}(?::[0-9a-f]{4}){3}(?!:[0-9a-f:]))
      | (?P<mac>[0-9a-f]{2}(?:[:-][0-9a-f]{2}){5,19})
      | (?P<ip>\d{1,3}(?:\.\d{1,3}){3} | (?:[0-9a-f]{0,4}:){2,7}(?:\d{1,3}(?:\.\d{1,3}){3}|[0-9a-f]{0,4}))
      )(?![^\W_])
    """,
    re.I | re.X,
)
_DIGITS = re.compile(r"\d+")
_SHORTEST_TELLING = 3
"""A name of fewer characters turns up inside other words by chance."""
_QUALIFIED = re.compile(r"(?:[a-z0-9-]+\.){2,}[a-z]{2,}")
_DIRECTORY = re.compile(r"(?<![\w/.\]-])~?(?:/[^\s/'\":,;]+)+/(?=[^\s/])")


class Pseudonyms:
    """Gives each name one stand-in. A topology's follow its order, so they are the same in every run."""

    def __init__(self, hosts: Iterable[str], switches: Iterable[str], kept: Iterable[str] = ()) -> None:
        """`kept` is the site's text that may stay, such as rails, wherever it holds no host or switch."""
        named = {"host": list(hosts), "switch": list(switches)}
        self._real = {name.lower() for names in named.values() for name in names}
        self._numbers: Counter[str] = Counter()
        self._exact = {
            name: self._next(kind) for kind, names in named.items() for name in dict.fromkeys(names)
        }
        self._others: dict[str, str] = {}
        # A bare number tells nothing, and in a sentence it is far more often a figure than a name.
        self._spellings = {name.lower(): alias for name, alias in self._exact.items() if not name.isdigit()}
        for name, alias in self._exact.items():
            if not name.replace(".", "").isdigit():
                self._spellings.setdefault(name.lower().partition(".")[0], alias)
        self._spellings |= {escape(name): alias for name, alias in self._spellings.items()}
        self._bracketed = [name for name in self._spellings if "[" in name]
        self._patterns = {_DIGITS.sub("#", name): alias for name, alias in self._spellings.items()}
        self._starts = {_ATOM.findall(name)[0] for name in self._spellings if name}
        self._most_atoms = max((len(_ATOM.findall(name)) for name in self._spellings), default=0)
        self._kept = {word for text in set(kept) for word in WORD.findall(text) if not self._holds_name(word)}
        self.scrub = cache(self._scrub)

    @property
    def key(self) -> Mapping[str, str]:
        """Return what each stand-in stands for."""
        return {alias: name for name, alias in (self._exact | self._others).items()}

    def name(self, name: str) -> str:
        """Return the stand-in for a host, a switch or `node/rail`."""
        if name in self._exact:
            return self._exact[name]
        node, slash, rail = name.partition("/")
        return (
            f"{self._exact[node]}/{self.scrub(rail)}" if slash and node in self._exact else self.scrub(name)
        )

    def guid(self, guid: str) -> str:
        """Return the stand-in for a GUID, however it is spelt."""
        return self._other("guid", re.sub(r"^0x|[:-]", "", guid.lower()).zfill(16))

    def label(self, label: str) -> str:
        """Return the stand-in for a cable's label, which is often made from its host's name."""
        return self._other("cable", label)

    def _holds_name(self, word: str) -> bool:
        word = word.lower()
        spans = ((i, j) for i in range(len(word)) for j in range(i + _SHORTEST_TELLING, len(word) + 1))
        return any(word[i:j] in self._spellings for i, j in spans)

    def _next(self, kind: str) -> str:
        while True:
            self._numbers[kind] += 1
            if (alias := f"{kind}-{self._numbers[kind]:04}") not in self._real:
                return alias

    def _other(self, kind: str, value: str) -> str:
        if value not in self._others:
            self._others[value] = self._next(kind)
        return self._others[value]

    def _scrub(self, text: str) -> str:
        """Replace known names, and then whatever between them has the shape of an identifier."""
        text = _DIRECTORY.sub(".../", text)  # paths name users and projects
        for name in self._bracketed:  # it would be taken for a range of other names
            if name in text.lower() and len(around := re.split(f"(?i){re.escape(name)}", text)) > 1:
                return self._spellings[name].join(map(self.scrub, around))
        pieces, start = [], 0
        for match in _IDENTIFIER.finditer(text):
            if match["range"]:
                pieces += [self._names(text[start : match.start()]), self._range(match[0])]
                start = match.end()
        return "".join([*pieces, self._names(text[start:])])

    def _range(self, text: str) -> str:
        body = text.rstrip(".-")
        with suppress(InputError):
            names = expand(body)
            if all(self.name(name) == name for name in names):
                return text
            return compress(map(self.name, names)) + text[len(body) :]
        return "[names]"  # a range that was cut short still shows how hosts are named

    def _names(self, text: str) -> str:
        atoms = _ATOM.findall(text)
        pieces, copied, offset = [], 0, 0
        for index, atom in enumerate(atoms):
            if offset >= copied and atom.lower() in self._starts:
                for end in range(min(len(atoms), index + self._most_atoms), index, -1):
                    name = "".join(atoms[index:end])
                    if alias := self._spellings.get(name.lower()):
                        pieces += [self._shapes(text[copied:offset]), self._exact.get(name, alias)]
                        domain = _DOMAIN.match(text, offset + len(name))
                        copied = domain.end() if domain else offset + len(name)
                        break
            offset += len(atom)
        return "".join([*pieces, self._shapes(text[copied:])])

    def _shapes(self, text: str) -> str:
        pieces, copied = [], 0
        for match in _IDENTIFIER.finditer(text):
            if (alias := self._identifier(match)) != match[0]:
                pieces += [WORD.sub(self._stranger, text[copied : match.start()]), alias]
                copied = match.end()
        return "".join([*pieces, WORD.sub(self._stranger, text[copied:])])

    def _stranger(self, match: re.Match[str]) -> str:
        """Replace a word that may be a name which we were not told of."""
        word = match[0].lower()
        if match[0] in self._kept:
            return match[0]
        if same_tier := self._patterns.get(_DIGITS.sub("#", word.partition(".")[0])):
            return self._other(same_tier.partition("-")[0], word.partition(".")[0])
        if _QUALIFIED.fullmatch(word):
            return self._other("host", word)
        return match[0] if is_safe(match[0]) else self._other("name", match[0])

    def _identifier(self, match: re.Match[str]) -> str:
        if match["guid"]:
            return self.guid(match[0])
        if match["mac"]:
            return self._other("address", match[0].lower().replace("-", ":"))
        with suppress(ValueError):  # a time of day or a PCI bus id is no address
            return self._other("address", str(ipaddress.ip_address(match[0])))
        return match[0]


WORD = re.compile(r"[^\W_]+(?:[._-]+[^\W_]+)*")
"""Punctuation inside it is part of a word, so that `login-1` is not taken for two harmless ones."""
_PACKAGE = Path(__file__).resolve().parents[1]
_LIBRARIES_WORDS = """
    aborted abnormally argument async buffer call closed completion connect cq cuda err error exceeded
    exited failure gdrdma gid ib illegal initialization internal invalid len mismatch nccl net nvls opcode
    progress proxy qp recv refused remote reqsize retry roce shm socket status system truncated unable
    unhandled usage vendor warn libnccl.so libibverbs.so libcuda.so nvidia hbm pcie sxm nvl
    peer developers got issue please req type
"""
"""What NCCL, CUDA and the verbs library say in the errors and versions that findings quote."""
_TECHNICAL = re.compile(
    r"""
      \d+(?:\.\d+)*(?:-\d+|e-?\d+)?(?:[KMGT]i?B?|[KMG]b|GT|[mun]?s|min|[hmdBCx])?  # 24.1, 400G, 1-18, 4x
    | \d{4}-\d\d-\d\d | \d+\.\d+\.\d+-[\w.-]+                                    # a date; a kernel's release
    | x\d{1,2} | [Gg]en\d | P2P | IPv[46] | v\d+(?:\.\d+)+ | LL128
    | (?:b?float|u?int)\d{1,2}
    | (?:mlx\d|hfi\d)(?:_bond)?(?:_\d+)? | (?:bnxt_re|ib|eth)\d+                  # device names
    | [0-9a-f]{2}\.[0-7] | \d[a-f]                                              # parts of a PCI bus id
    | (?:NCCL|CUDA|UCX|FI|IBV)(?:_[A-Z0-9]+)+
    | G?[HB][1-3]00 | A100 | L40S?
    | lib(?:nccl|cuda|ibverbs)\.so[.\d]*
    """,
    re.X,
)


def is_safe(word: str) -> bool:
    """Tell whether a word is a figure, a technical term, or one that topodiag's own messages use."""
    known = _vocabulary()
    # No host name holds an underscore, but counters and flags do: port_rcv_errors.
    return (
        word.lower() in known
        or bool(_TECHNICAL.fullmatch(word))
        or all(part in known for part in word.lower().split("_"))
    )


@cache
def _vocabulary() -> frozenset[str]:
    """Read the words from the package's own source, so that no list can fall behind the messages.

    Words with digits are left out: in the source they are examples of names, such as gpu007.
    """
    texts = [text for file in _PACKAGE.rglob("*.py") for text in _literals(ast.parse(file.read_bytes()))]
    texts += map(os.strerror, errno.errorcode)
    words = {word for word in WORD.findall(" ".join(texts).lower()) if not re.search(r"\d", word)}
    return frozenset(word + plural for word in words for plural in ("", "s", "es"))


def _literals(node: ast.AST) -> Iterator[str]:
    """Yield the strings in some code, but for docstrings and regular expressions, which are never shown."""
    match node:
        case ast.Constant(value=str(text)):
            yield text
        case ast.Expr(value=ast.Constant()) | ast.Call(func=ast.Attribute(value=ast.Name(id="re"))):
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _literals(child)
