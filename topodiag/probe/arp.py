"""Which interfaces answer ARP for another's address, as Linux by default lets all on its subnet do."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from topodiag.probe.sysfs import read_int

_ANSWERS_FOR_ITSELF = (1, 2, 8)
"""Values of `arp_ignore`."""
_STRICT = 1
_NO_ADDRESS, _ONE_HOST = "00000000", "FFFFFFFF"
_LINK_LOCAL_NETWORK = "0000FEA9"
"""169.254.0.0, as /proc/net/route spells it."""


def find_arp_rivals(root: Path, routes: Iterable[Sequence[str]]) -> dict[str, tuple[str, ...]]:
    """Return, for each interface, the others on its subnet that answer ARP requests for its address.

    `routes` are the rows of /proc/net/route. It lists no interface of a VRF, and those do not answer.
    """
    subnets: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for name, network, gateway, *_, mask in (row[:8] for row in routes if len(row) > 7):
        if gateway == _NO_ADDRESS and mask not in (_NO_ADDRESS, _ONE_HOST) and network != _LINK_LOCAL_NETWORK:
            subnets[network, mask][name] = None
    rivals: dict[str, tuple[str, ...]] = {}
    for names in (names for names in subnets.values() if len(names) > 1):
        eager = [n for n in names if _setting(root, n, "arp_ignore") not in (None, *_ANSWERS_FOR_ITSELF)]
        rivals |= {name: others for name in names if (others := tuple(n for n in eager if n != name))}
    return rivals


def filters_arp(root: Path, interface: str) -> bool:
    """Tell whether an interface answers only where the routes would send the reply through it."""
    return bool(_setting(root, interface, "arp_filter")) or _setting(root, interface, "rp_filter") == _STRICT


def _setting(root: Path, interface: str, name: str) -> int | None:
    """Return the value in force, which is the higher of the interface's own and that of `all`."""
    values = (read_int(root / "proc/sys/net/ipv4/conf" / scope / name) for scope in ("all", interface))
    return max((value for value in values if value is not None), default=None)
