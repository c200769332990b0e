"""How large a topology may be: far above any real cluster, and below what would exhaust a login node."""

from topodiag.errors import InputError

LIMITS = {"nodes": 1_000_000, "endpoints": 2_000_000, "switches": 1_000_000, "cables": 5_000_000}


def check_count(count: int, parts: str) -> None:
    """Refuse a count of nodes, endpoints, switches or cables, before they are built."""
    if count > LIMITS[parts]:
        raise InputError(f"this makes more than {LIMITS[parts]:,} {parts}", "check the ranges and counts")
