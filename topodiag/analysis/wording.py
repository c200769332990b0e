"""The last stage of a finding: write into it what the merge folded into it.

An analyzer describes what it saw itself. The merge then works on facts alone, and records in a `Draft` which
other findings it folded into each, and why. Only `worded` joins their sentences.

The phrases that all analyzers share are here too.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime
from enum import Enum, auto
from typing import NamedTuple

from topodiag.core.findings import Finding
from topodiag.hostrange import abridge, natural_key
from topodiag.messages import counted
from topodiag.topology.model import Topology

MOST_LISTED = 6
CUT_OFF = "this has not been tested again, so it is only a warning"
_MORE_THAN_ITS_SHARE = (
    "More was lost than this cable's share of the uplinks: retest them all after the repair."
)


class Relation(Enum):
    """What a folded finding is to the one that it was folded into."""

    SAME_PART = auto()
    """Traffic showed the same part in another way, such as by a decline over the run."""
    OTHER_STEPS = auto()
    """Other steps saw the same fault as narrower parts."""
    ALSO_SEEN = auto()
    """Another source saw a fault in this part."""
    LOSS_AT_PORT = auto()
    """The slow traffic that this link's fault explains."""
    LOSS_AT_HOST = auto()
    """The slow traffic that this host's report explains."""


class Folded(NamedTuple):
    """Findings that were folded into another for one reason, the gravest first."""

    relation: Relation
    findings: tuple["Draft", ...]


class Recurrence(NamedTuple):
    """In how many cycles a finding was seen, of those that could have seen it."""

    seen: int
    tested: int
    since: float | None
    """When it began, if it never went away."""


@dataclass(frozen=True)
class Draft(Finding):
    """A finding on its way through the merge. Its text is still only its own analyzer's."""

    folded: tuple[Folded, ...] = ()
    recurrence: Recurrence | None = None
    cut_off: bool = False
    """It would fail, but the run ended before its retests."""
    exceeds_its_share: bool = False
    """Its leaf's uplinks lost more than this one cable carries."""
    clues: tuple[str, ...] = ()
    """What else was seen that bears on its cause."""

    @classmethod
    def of(cls, finding: Finding) -> "Draft":
        """Return a draft with nothing folded into it yet."""
        return cls(**vars(finding))

    def folding(self, relation: Relation, *others: "Draft") -> "Draft":
        """Return it with other findings folded in."""
        return replace(self, folded=(*self.folded, Folded(relation, others)))


def worded(draft: Draft, more_evidence: Sequence[str] = ()) -> Finding:
    """Return the finding as it is reported. What explains it leads its evidence, and its symptoms follow."""
    summary, before, after = draft.summary, list[str](), list[str]()
    if draft.cut_off:
        after.append(CUT_OFF)
    if draft.recurrence:
        before.append(_recurrence(draft.recurrence))
    for relation, others in draft.folded:
        first, names = worded(others[0]), [other.id for other in others]
        same = first.id == draft.id
        match relation:
            case Relation.SAME_PART:
                after.append(first.summary)
            case Relation.OTHER_STEPS:
                after.append(f"other steps saw it as {listed(names, 3)}")
            case Relation.ALSO_SEEN:
                said = first.summary if same else f"{first.kind} {first.target}: {first.summary}"
                before = [
                    *([] if first.summary == draft.cause_evidence else [said]),
                    *first.evidence,
                    *before,
                ]
            case Relation.LOSS_AT_PORT:
                where = "" if same else f"{first.kind.capitalize()} {first.target}: "
                summary += f" {where}{first.summary}"
                after += first.evidence
                if names[1:]:
                    after.append(f"It also explains {listed(names[1:], 3)}.")
            case Relation.LOSS_AT_HOST:
                losses = f"{counted(len(others), 'finding')} of low bandwidth"
                before.insert(0, f"it explains {losses}, such as {first.id}: {first.summary}")
    if draft.exceeds_its_share:
        after.append(_MORE_THAN_ITS_SHARE)
    evidence = [*filter(None, [draft.cause_evidence]), *draft.clues, *before, *draft.evidence, *after]
    if draft.folded:  # two sources may quote the same reading
        evidence = list(dict.fromkeys(evidence))
    finding = Finding(**{field.name: getattr(draft, field.name) for field in fields(Finding)})
    return replace(finding, summary=summary, evidence=(*evidence, *more_evidence))


def _recurrence(cycles: Recurrence) -> str:
    text = f"seen in {cycles.seen:,} of the {counted(cycles.tested, 'cycle')} that tested it"
    return text if cycles.since is None else f"{text}, from {utc_time(cycles.since)} on"


def listed(items: Sequence[str], most: int = MOST_LISTED) -> str:
    """Join the first few items, and count the rest."""
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def utc_time(time: float) -> str:
    """Write a moment the same way on every machine."""
    try:
        return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    except (OverflowError, OSError, ValueError):
        return "an unknown time"


def name_endpoints(topology: Topology, endpoints: Iterable[int]) -> str:
    """Name whole nodes as a host range, and the other endpoints by rail."""
    chosen = [topology.endpoints[i] for i in sorted(set(map(int, endpoints)))]
    present, size = Counter(e.node for e in chosen), Counter(e.node for e in topology.endpoints)
    whole = [node for node, count in present.items() if count == size[node] and len(chosen) > 1]
    named = set(whole)
    others = sorted((e for e in chosen if e.node not in named), key=lambda e: natural_key(e.rail))
    return abridge([*whole, *(endpoint.label for endpoint in others)], MOST_LISTED)
