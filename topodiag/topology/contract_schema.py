"""The `contract` key of a topology file, read and written."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from topodiag.errors import InputError
from topodiag.topology.contract import BusBandwidth, Contract
from topodiag.units import parse_size, parse_speed
from topodiag.yamlfile import ANY_CASE, ONE_OR_MANY, FileModel, mistake, parsed_by

Op = Literal["all_reduce", "all_gather", "broadcast", "reduce_scatter", "all_to_all"]
_MICROSECONDS = re.compile(r"([0-9]{1,9}(?:\.[0-9]*)?(?:e-?[0-9]{1,2})?|\.[0-9]+)\s*(?:[uµμ]s(?:ec)?)?")


def _bandwidth(text: str) -> float:
    """Refuse `370G`: cables are sold in bits and nccl-tests reports bytes, so it could be either."""
    if not text.lower().endswith(("/s", "/sec", "ps")):
        raise InputError(f"{text[:40]!r} lacks its unit", "write such as 370 GB/s or 2960 Gb/s")
    return parse_speed(text)


def _microseconds(text: str) -> float:
    match = _MICROSECONDS.fullmatch(text.strip())
    if not match or not float(match[1]):
        raise InputError(f"{text[:40]!r} is not a time in microseconds", "write a number such as 5 or 2.5")
    return float(match[1])


class BusBandwidthEntry(FileModel):
    """One collective's threshold."""

    op: Annotated[Op, parsed_by(lambda text: text.lower().replace("-", "_"))]
    groups: Annotated[Literal["world", "node", "rail", "leaf"], ANY_CASE] = "world"
    busbw: Annotated[float, parsed_by(_bandwidth)]
    size: Annotated[int | None, parsed_by(parse_size)] = None


class ContractEntry(FileModel):
    """The thresholds that a contract names."""

    min_bisection: Annotated[float | None, parsed_by(_bandwidth)] = None
    min_busbw: Annotated[list[BusBandwidthEntry], ONE_OR_MANY] = Field(default_factory=list)
    max_latency_us: Annotated[float | None, parsed_by(_microseconds)] = None

    @field_validator("min_busbw")
    @classmethod
    def _each_once(cls, entries: list[BusBandwidthEntry]) -> list[BusBandwidthEntry]:
        if len({(entry.op, entry.groups) for entry in entries}) < len(entries):
            raise mistake("one op is given twice for the same groups", "keep one")
        return entries

    def build(self) -> Contract:
        """Return the contract."""
        collectives = (BusBandwidth(e.op, e.groups, e.busbw, e.size) for e in self.min_busbw)
        return Contract(self.min_bisection, tuple(collectives), self.max_latency_us)


def contract_entry(contract: Contract) -> dict[str, Any] | None:
    """Return what a file holds under `contract`; None if the contract names nothing."""
    if contract == Contract():
        return None
    collectives = [
        {"op": c.op, "groups": c.groups, "busbw": f"{c.gbytes_per_s!r} GB/s", "size": c.size_bytes}
        for c in contract.min_busbw
    ]
    return {
        "min_bisection": contract.min_bisection and f"{contract.min_bisection!r} GB/s",
        "min_busbw": collectives or None,
        "max_latency_us": contract.max_latency_us,
    }
