"""Leave out what a healthy cluster shows now and then, if it is watched for long enough."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import bdtrc, pdtrc

from topodiag.analysis.history.diary import Diary
from topodiag.analysis.history.tracks import Track
from topodiag.arrays import Ints
from topodiag.topology.fabric import Fabric

CHANCE = 1e-3
"""The most often that a healthy run, however long and large, may pass one of the tests for a fault."""
LIKELY = 0.05
"""What dips bring about in this share of such runs is not worth a warning."""
COMMON = 0.1
"""What is seen in this share of the cycles that tested it needs no other proof."""
TIMES_THE_REST = 4
"""No two hosts dip equally often, and in a long run any difference is significant. It must be large too."""
FEWEST_PARTS = 10
"""A finding about one of very few parts, such as the cluster, is weighed as if there were this many."""
MOST_DOUBTED = 3
"""A few failures that may be chance remain as warnings. More, all over the cluster, are its noise."""
ONLY_A_WARNING = "it was rare enough to be dips or collisions falling together, so it is only a warning"


@dataclass(frozen=True)
class Odds:
    """How often a run's sound flows dipped, and the chances that it gave them to fall together."""

    fabric: Fabric
    diary: Diary
    dip_rate: float
    n_retests: int


def without_chance(tracks: Sequence[Track], odds: Odds) -> tuple[list[Track], int]:
    """Return the tracks that stand, and the number of sightings that do not."""
    of_kind = Counter[str]()
    for track in tracks:
        of_kind[track.finding.kind] += len(track.places)
    real_paths = _real_paths(tracks, odds)
    kept, doubted, passing = [], [], 0
    for track in tracks:
        finding = track.finding
        fails = finding.severity == "fail"
        stands = finding.id in real_paths or (fails and _is_a_failure(track, odds))
        stands = stands or track.cut_off or _comes_back(track, of_kind[finding.kind], odds)
        if stands or _is_common(track, odds.diary):
            kept.append(track)
        elif fails and finding.kind != "path" and _chance_of_dips(track, odds) < LIKELY:
            doubted.append(track)
        else:
            passing += len(track.places)
    if len(doubted) > MOST_DOUBTED:
        return kept, passing + sum(len(track.places) for track in doubted)
    return [*kept, *map(_as_a_warning, doubted)], passing


def _as_a_warning(track: Track) -> Track:
    evidence = (*track.finding.evidence, ONLY_A_WARNING)
    return replace(track, finding=replace(track.finding, severity="warn", evidence=evidence))


def _is_common(track: Track, diary: Diary) -> bool:
    tested = diary.cycles_testing(track.finding.endpoints, track.places)
    return len(diary.cycles_of(track.places)) >= COMMON * len(tested)


def _is_a_failure(track: Track, odds: Odds) -> bool:
    """Tell whether a failure is more than dips on one endpoint, or collisions on one leaf, could make."""
    topology = odds.fabric.topology
    if not track.broken and _chance_of_dips(track, odds) >= CHANCE:
        return False
    if track.finding.kind == "uplinks" and topology.routing != "adaptive" and not track.broken:
        return (track.finding.ratio or 0) < topology.marks.line_fail
    if track.broken or track.finding.kind == "path":
        return track.broken
    if track.finding.kind != "endpoint" or not track.weak_rounds:
        return track.finding.confirmed
    each = len(odds.diary.entries) * bdtrc(track.weak_rounds - 1, track.rounds, odds.dip_rate)
    return bool(odds.fabric.n_endpoints * pdtrc(len(track.places) - 1, each) < CHANCE)


def _chance_of_dips(track: Track, odds: Odds) -> float:
    """Return how often a run this long has as many dips as a finding's weak flows on some leaf at once."""
    if not track.weak_flows:
        return 0
    tries = len(odds.diary.entries) * odds.fabric.n_endpoints / len(track.finding.endpoints)
    each = tries * bdtrc(track.weak_flows - 1, track.flows, odds.dip_rate)
    return float(pdtrc(len(track.places) - 1, each))


def _real_paths(tracks: Sequence[Track], odds: Odds) -> set[str]:
    """Return the failed paths that are too many for chance on one endpoint, on one leaf, or in all.

    As partners change, a lasting fault shows as many paths, and each of them only once.
    """
    fabric, real = odds.fabric, set[str]()
    paths = [t for t in tracks if t.finding.kind == "path" and t.finding.severity == "fail"]
    levels: tuple[Ints, ...] = (np.arange(fabric.n_endpoints), fabric.leaf_of + 1, 0 * fabric.leaf_of)
    for part_of in levels:
        share = np.minimum(2 * np.bincount(part_of) / fabric.n_endpoints, 1)
        at = defaultdict(list)
        for track in (track for track in paths if track.finding.id not in real):
            for part in set(part_of[list(track.finding.endpoints)].tolist()):
                at[part].append(track)
        for part, own in at.items():
            # Whatever earned a pair its retests, a dip or a collision, it takes a dip in each to fail it.
            retests = max(float(np.median([track.weak_rounds for track in own])) - 1, 1)
            expected, seen = (
                odds.n_retests * odds.dip_rate**retests * share[part],
                sum(len(t.places) for t in own),
            )
            if seen >= TIMES_THE_REST * expected and len(share) * pdtrc(seen - 1, expected) < CHANCE:
                real.update(track.finding.id for track in own)
    return real


def _comes_back(track: Track, sightings_of_its_kind: int, odds: Odds) -> bool:
    """Tell whether one part was named more often than findings strewn at random would have it."""
    parts = max(odds.fabric.n_endpoints / max(len(track.finding.endpoints), 1), FEWEST_PARTS)
    return bool(parts * bdtrc(len(track.places) - 1, sightings_of_its_kind, 1 / parts) < CHANCE)
