"""Text that was copied from a terminal, split into the output of each command on each machine.

The machine is named by a prompt, by `ssh`, by the prefix that `pdsh` and `clush` put on each line, or by a
title such as `==> leaf1 <==`.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from topodiag.importers.wiring.survey import MAX_LINE_LENGTH

_PAGER = re.compile(
    r"(?:--More--(?:\(\d+%\))?|---\(more[^()\n]{0,9}\)---|(?:  )?---- More ----|\(END\))"
    r"(?:[ \x08]{0,300}\x08|(?: {0,200}\x1b\[\d+D)+| *)"
)
_ESCAPE = re.compile(r"\x1b\][^\x07\n]{0,200}\x07|\x1b\[[?\d;]{0,20}[A-Za-z]| ?\x08+(?: +\x08+)?")
_NAME = r"[A-Za-z0-9][\w.-]*+"
_PROMPTS = (
    rf"(?:\([\w.-]++\) )?[\w.-]++@({_NAME})(?::[^\s$#]*+| [~/]\S*+ )?[$#>%]",  # Linux, Junos
    rf"(?:\([\w.-]++\) )?\[[\w.-]++@({_NAME})[^\]]*+\][$#]",  # Red Hat
    rf"(?:\S+:)?({_NAME})(?::[~/]\S* |\([\w/-]++\)| \[[^\]]++\](?: \(config\))? )?[#>]",  # most switches
    rf"<({_NAME})>",  # Huawei, H3C
    rf"\[[~*]?({_NAME})\](?= ?dis)",
    r"()[$#](?= (?:sudo|for|ssh|pdsh|clush|ethtool|rdma|show|net|nv|cat) )",
)
_PROMPT = re.compile(rf"(?:{'|'.join(_PROMPTS)})(?P<command>.*)")
_SSH = re.compile(rf"\bssh(?: ++-[bcEFiJlop] *+\S++| ++-\w++)*+ ++(?:\S+@)?({_NAME}(?=\s))?")
_FAN_OUT = re.compile(r"\b(?:ssh|pdsh|clush|ansible|srun)\b")
_TITLE = re.compile(
    r"(?:==+>?|--+|##+|\*\*+) *+(\w[\w./:-]*?(?: \w[\w./:-]*?)?) *+(?:<?==+|--+|##+|\*\*+)"
    rf"|({_NAME}) \| \w+ \| rc=0 >>"
)
_FRAMED = re.compile(rf"^-{{15,16}}\n({_NAME})\n-{{15,16}}$", re.M)
"""The title of `clush -b` and of `dshbak`."""
_TIDYING = (
    (("More", "(more", "(END)"), _PAGER, ""),
    (("\x1b", "\x08"), _ESCAPE, ""),
    (("-" * 15,), _FRAMED, r"\n== \1 ==\n"),
)
_MAY_NAME = re.compile(r"[$#>%=*]|--|\] ?dis")
"""Every title and prompt has this."""
_PREFIXED = re.compile(rf"({_NAME}):(?: (?! *+\d++$)(.*))?")
_NEARLY_ALL = 0.8


class Output(NamedTuple):
    """What one command printed on one machine."""

    machine: str
    """Empty if nothing names it. A title may name a port too, as in `gpu1 eth0`."""
    command: str
    lines: list[tuple[int, str]]
    """Those that are not blank, with their numbers in the file."""


def outputs(text: str) -> Iterator[Output]:
    """Yield each output that has a line, without what pagers and the terminal left in it."""
    for marks, pattern, replacement in _TIDYING:
        if any(mark in text for mark in marks):  # far quicker than the pattern
            text = pattern.sub(replacement, text)
    for output in _by_prompt(text):
        if output.lines:
            yield from _by_prefix(output)


def _by_prompt(text: str) -> Iterator[Output]:
    output, prompted = Output("", "", []), ""
    for number, whole in enumerate(text.split("\n"), 1):
        line = whole.rstrip()
        start = line[:MAX_LINE_LENGTH].lstrip() if _MAY_NAME.search(line) else ""
        if start and (title := _TITLE.fullmatch(start)):
            yield output
            loops_here = "$" in output.command and not _FAN_OUT.search(output.command)
            machine = f"{prompted if loops_here else ''} {title[1] or title[2]}".strip()
            output = Output(machine, output.command, [])
        elif start and (prompt := _PROMPT.fullmatch(start)):
            yield output
            *names, command = prompt.groups()
            prompted, remote = "".join(filter(None, names)), _SSH.search(command)
            here = "" if _FAN_OUT.search(command) else prompted
            # A prompt that names no machine leaves in force the title just above it.
            titled = output.machine if not (prompted or output.lines) else ""
            output = Output((remote and remote[1]) or here or titled, command.strip(), [])
        elif line:
            output.lines.append((number, line))
    yield output


def _by_prefix(output: Output) -> Iterator[Output]:
    """Sort the lines of `pdsh` by host. They come mixed, and with the errors of hosts that did not answer."""
    by_host = defaultdict(list)
    found = [(number, line) for number, text in output.lines if (line := _PREFIXED.fullmatch(text))]
    if len(found) < _NEARLY_ALL * len(output.lines):
        yield output
        return
    for number, line in found:
        if line[2]:
            by_host[line[1]].append((number, line[2]))
    yield from (Output(host, output.command, lines) for host, lines in by_host.items())
