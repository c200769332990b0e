"""Ways to give endpoints partners on other nodes."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

Pair = tuple[int, int]

_SEARCH = 64
"""How far to look for a swap. It keeps the work linear where few partners fit."""


def split_by(members: Iterable[int], key: Sequence[Hashable] | Mapping[int, Hashable]) -> list[list[int]]:
    """Group members by their key, in order of first appearance."""
    groups: dict[Hashable, list[int]] = {}
    for member in members:
        groups.setdefault(key[member], []).append(member)
    return list(groups.values())


def match(senders: Sequence[int], receivers: Sequence[int], fits: Callable[[int, int], bool]) -> list[Pair]:
    """Pair two lists in order, swapping receivers where a pair does not fit; drop what still does not."""
    size = min(len(senders), len(receivers))
    chosen = list(receivers[:size])
    for i in range(size):
        if fits(senders[i], chosen[i]):
            continue
        for step in range(1, min(size, _SEARCH)):
            j = (i + (step + 1) // 2 * (1 if step % 2 else -1)) % size
            if fits(senders[i], chosen[j]) and fits(senders[j], chosen[i]):
                chosen[i], chosen[j] = chosen[j], chosen[i]
                break
    return [pair for pair in zip(senders, chosen, strict=False) if fits(*pair)]


def match_halves(members: Sequence[int], fits: Callable[[int, int], bool]) -> list[Pair]:
    """Pair the first half with the second, so that neighbours in the list never meet."""
    half = len(members) // 2
    return match(members[:half], members[len(members) - half :], fits)


def round_robin(members: Sequence[int], turn: int) -> list[Pair]:
    """Return one turn of a tournament, in which all meet before any meet again."""
    odd = len(members) % 2
    circle = deque(members if odd else members[:-1])
    if not circle:
        return []
    circle.rotate(-(turn % len(circle)))
    first, *rest = circle
    pairs = [(rest[i], rest[-1 - i]) for i in range(len(rest) // 2)]
    return pairs if odd else [(first, members[-1]), *pairs]


def unpaired(members: Iterable[int], pairs: Iterable[Pair]) -> list[int]:
    """Return the members that are in no pair."""
    paired = {member for pair in pairs for member in pair}
    return [member for member in members if member not in paired]
