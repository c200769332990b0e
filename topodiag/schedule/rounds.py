"""A round: an operation, the groups that run it at the same time, and a profile."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Role = Literal["bisection", "extra", "leaf", "spine", "local", "retest", "collective", "imported", "trace"]
"""Why a round is run.

bisection: counts towards the bisection bandwidth. extra: tests those who sat out, or all pairs.
leaf, spine: a diagnosis's rounds inside leaves and across them. local: inside a node or an NVLink domain.
retest: chosen from earlier samples. imported: measured by another tool. trace: probes, and no flows.
"""

EXCHANGE = "exchange"
ONE_WAY = "one-way"

PAIRINGS = ("auto", "halves", "cross-rail", "all-pairs", "random")
"""The ways to choose the pairs of a bisection's rounds."""

PINNED = "pinned"
"""The profile that holds traffic to the endpoint's own NIC."""
LOCAL = "local"
"""The profile for pairs that NVLink, PCIe or shared memory joins."""
SITE = "site"
"""The profile that leaves the path to the site's own NCCL settings."""


SourcePorts = Mapping[tuple[int, ...], tuple[int, int]]
"""By pair, the ports that its two ends send from."""


@dataclass(frozen=True)
class Round:
    """Groups of endpoint indices; no endpoint is in two. In a one-way pair the first sends."""

    op: str
    groups: tuple[tuple[int, ...], ...]
    role: Role
    profile: str = PINNED
    source_ports: SourcePorts | None = field(default=None, hash=False)
    """In a round that is steered over traced routes."""
    likely_lost: bool = False
    """Some of its routes have swallowed their probes already, so its pairs get less time to connect."""
