"""Host ranges in Slurm's notation, such as `gpu[001-064,070]`, kept in order and bounded in size."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from topodiag.errors import InputError

MAX_NAMES = 1_000_000
MAX_NAME_LENGTH = 255

_TOKEN = re.compile(r"\\(.)|\[([^\[\]]*)\]|(,)|([^\\\[\],]+)|(.)", re.S)
_SPAN = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")
_WORD = re.compile(r"[^\W_]+")
_DIGITS = re.compile(r"([0-9]{1,18})")
_SPECIAL = re.compile(r"[\\\[\],]|^\s|\s\Z|(?<=\.)\.")
_BRACES = re.compile(r"\{([0-9]{1,18}\.\.[0-9]{1,18}|[0-9]{1,18}(?:,[0-9]{1,18})++)\}")
_DOTS = re.compile(r"\w\.\.++\w")
_EXAMPLE = "write a range such as gpu[001-064,070]"

_Spans = list[tuple[range, int]]
"""The numbers in one pair of brackets, each run with the width it is padded to."""


def expand(text: str) -> list[str]:
    """Return the names in a comma-separated list of names and ranges. A backslash escapes a character."""
    patterns = list(_patterns(text))
    _checked_count(patterns, text)
    if any(sum(map(_width, pattern)) > MAX_NAME_LENGTH for pattern in patterns):
        raise InputError(f"{text[:60]!r} has a name of over {MAX_NAME_LENGTH} characters", "shorten it")
    return ["".join(parts) for pattern in patterns for parts in itertools.product(*map(_texts, pattern))]


def count_names(text: str) -> int:
    """Return how many names `expand` would give, without making them."""
    return _checked_count(_patterns(text), text)


def _checked_count(patterns: Iterable[list[str | _Spans]], text: str) -> int:
    total = sum(math.prod(map(_count, pattern)) for pattern in patterns)
    if total > MAX_NAMES:
        raise InputError(f"{text[:60]!r} holds more than {MAX_NAMES:,} names", "check the range for a typo")
    return total


def _patterns(text: str) -> Iterator[list[str | _Spans]]:
    """Yield each name of the list as its literal and bracketed parts."""
    if "{" in text:  # as a shell writes ranges: gpu{01..04}
        text = _BRACES.sub(lambda match: f"[{match[1].replace('..', '-')}]", text)
    if ".." in text and _DOTS.search(text):
        raise InputError(f"{text[:60]!r} looks like a range, but is not written as one", _EXAMPLE)
    pattern: list[str | _Spans] = []
    for token in _TOKEN.finditer(text):
        escaped, spans, comma, literal, stray = token.groups()
        if stray:
            raise InputError(f"{text[:60]!r} has an unmatched {stray!r}", _EXAMPLE)
        if spans is not None:
            pattern.append([_span(span, text) for span in spans.split(",")])
        elif escaped:
            pattern.append(escaped)
        elif literal:
            literal = literal if pattern else literal.lstrip()
            literal = literal.rstrip() if text[token.end() : token.end() + 1] in ("", ",") else literal
            pattern.extend([literal] if literal else [])
        if len(pattern) > MAX_NAME_LENGTH:
            raise InputError(f"{text[:60]!r} has a name of over {MAX_NAME_LENGTH} characters", "shorten it")
        if comma and pattern:
            yield pattern
            pattern = []
    if pattern:
        yield pattern


def _span(span: str, text: str) -> tuple[range, int]:
    match = _SPAN.fullmatch(span)
    if not match:
        raise InputError(f"{span[:20]!r} in {text[:60]!r} is not a number or a span of numbers", _EXAMPLE)
    first, last = int(match[1]), int(match[2] or match[1])
    if last < first:
        raise InputError(f"{span.strip()} in {text[:60]!r} runs backwards", "put the lower number first")
    return range(first, last + 1), len(match[1])


def _count(part: str | _Spans) -> int:
    return 1 if isinstance(part, str) else sum(len(numbers) for numbers, _ in part)


def _width(part: str | _Spans) -> int:
    return len(part) if isinstance(part, str) else max(width for _, width in part)


def _texts(part: str | _Spans) -> list[str]:
    return [part] if isinstance(part, str) else [str(n).zfill(width) for run, width in part for n in run]


def escape(name: str) -> str:
    """Return the text that expands to just this name."""
    return _SPECIAL.sub(lambda match: "\\" + match[0], name)


def compress(names: Iterable[str]) -> str:
    """Return a list that expands to the names, in their order, and that any Slurm version accepts."""
    return ",".join(text for text, _ in fold(list(names)))


def fold(names: Sequence[str], inner: bool = False) -> Iterator[tuple[str, int]]:
    """Yield ranges and the count of names in each. With `inner`, text may follow the brackets."""
    start = 0
    while start < len(names):
        around = _differing_number(*names[start : start + 2]) if start + 1 < len(names) else None
        if around is None or (around[1] and not inner):
            yield escape(names[start]), 1
            start += 1
            continue
        prefix, suffix = around
        numbers = []
        while start < len(names) and (number := _between(names[start], prefix, suffix)):
            numbers.append(number)
            start += 1
        yield f"{escape(prefix)}[{_join_numbers(numbers)}]{escape(suffix)}", len(numbers)


def _differing_number(one: str, other: str) -> tuple[str, str] | None:
    """Return the text before and after the one number in which two names differ."""
    ours, theirs = _DIGITS.split(one), _DIGITS.split(other)
    if ours[::2] != theirs[::2]:
        return None
    places = [i for i in range(1, len(ours), 2) if ours[i] != theirs[i]]
    return ("".join(ours[: places[0]]), "".join(ours[places[0] + 1 :])) if len(places) == 1 else None


def _between(name: str, prefix: str, suffix: str) -> str | None:
    middle = name[len(prefix) : len(name) - len(suffix)]
    return middle if name == prefix + middle + suffix and _DIGITS.fullmatch(middle) else None


def _join_numbers(numbers: Sequence[str]) -> str:
    spans: list[list[str]] = []
    for number in numbers:
        if spans and str(int(spans[-1][1]) + 1).zfill(len(spans[-1][0])) == number:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in spans)


def abridge(names: Iterable[str], limit: int = 6) -> str:
    """Return names for a message: as ranges, and cut short after `limit` of them."""
    ranges = list(fold(list(names), inner=True))
    rest = sum(count for _, count in ranges[limit:])
    shown = ", ".join(text if len(text) <= 120 else text[:117] + "..." for text, _ in ranges[:limit])
    return shown + (f" and {rest} more" if rest else "")


def abridge_set(names: Iterable[str], limit: int = 6) -> str:
    """Return names that have no order of their own for a message, each once and in natural order."""
    return abridge(sorted(set(names), key=natural_key), limit)


def natural_key(name: str) -> tuple[str | int, ...]:
    """Return a sort key that puts `gpu2` before `gpu10`."""
    parts = _DIGITS.split(name.lower())
    return (*(int(part) if i % 2 else part for i, part in enumerate(parts)), -1, name)


def match_hosts(hosts: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Return each host's known name. Either may be short or fully qualified; ambiguous ones are left out."""
    exact = dict.fromkeys(known)
    by_short: dict[str, list[str]] = {}
    for name in exact:
        by_short.setdefault(_labels(name)[0], []).append(name)
    matched = {}
    for host in hosts:
        if host in exact:
            matched[host] = host
            continue
        labels = _labels(host)
        fits = [name for name in by_short.get(labels[0], ()) if _same_host(labels, _labels(name))]
        if len(fits) == 1:
            matched[host] = fits[0]
    # `n1.east` and `n1.west` both fit `n1`, but they are two machines.
    claims = Counter(name for _, name in {(_labels(h), n) for h, n in matched.items() if "." in h})
    return {host: name for host, name in matched.items() if host == name or claims[name] < 2}


def _labels(name: str) -> tuple[str, ...]:
    """Return a name's dotted parts. An IPv4 address has no short form."""
    name = name.lower().rstrip(".")
    return (name,) if name.replace(".", "").isdigit() else tuple(name.split("."))


def _same_host(one: tuple[str, ...], other: tuple[str, ...]) -> bool:
    return one[: len(other)] == other[: len(one)]


def hosts_named_in(file_name: str, hosts: Collection[str]) -> list[str]:
    """Return the hosts that occur as whole words in a file's name."""
    words = list(_WORD.finditer(file_name))
    spans = [(word.start(), word.end()) for word in words]
    spans += [(first.start(), last.end()) for first, last in itertools.combinations(words, 2)]
    found = [(start, end) for start, end in sorted(spans) if file_name[start:end] in hosts]
    # `gpu-1` inside `gpu-1-2` is not another host.
    outer = [s for s in found if not any(o != s and o[0] <= s[0] and s[1] <= o[1] for o in found)]
    return list(dict.fromkeys(file_name[start:end] for start, end in outer))
