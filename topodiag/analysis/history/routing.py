"""Whether a run's forwarding tables were used, and what they leave for the subnet manager to mend."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from topodiag.analysis.diagnosis.edges import lies_in_trunks
from topodiag.analysis.diagnosis.tables_fit import TablesFit
from topodiag.analysis.diagnosis.tuning import MOST
from topodiag.analysis.result import Finding
from topodiag.arrays import Bools
from topodiag.hostrange import abridge, natural_key
from topodiag.messages import counted
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes.balance import Balance, balance_of
from topodiag.topology.routes.cable_names import cable_name
from topodiag.topology.routes.forwarding import why_unusable

_NAMED = 6
_NO_LOSS = 0.98
_ACTION = (
    "This is a matter for the subnet manager, so replace nothing: check its routing engine and root GUIDs "
    "(`ftree` spreads a fat tree's routes evenly)."
)
_UNUSED_ACTION = (
    " A link that is down also gets no route; `topodiag topology audit` on a new dump finds those."
)


def set_aside(why: str) -> str:
    """Return the message for tables that are not used."""
    return (
        f"The forwarding tables were set aside, and confirm nothing: {why}. Under fixed routes, read the "
        "topology and the tables again; under adaptive routing, the switches' counters can name a cable."
    )


class Routing:
    """How the tables fitted the windows of a run so far."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        self._misfit = why_unusable(fabric.topology) if fabric.topology.tables else ""
        self._measured = self._borne_out = False

    def add(self, fit: TablesFit | None) -> None:
        """Take in one window."""
        if fit:
            self._misfit = self._misfit or fit.misfit
            self._measured, self._borne_out = True, self._borne_out or fit.borne_out

    @cached_property
    def _balance(self) -> Balance | None:
        return balance_of(self._fabric) if self._fabric.forwarding and not self._misfit else None

    def with_findings(self, findings: Sequence[Finding], launched: Bools) -> list[Finding]:
        """Add the finding on uneven routes. Tables that misfit in one window confirm nothing in any."""
        if self._misfit:
            return [replace(f, confirmed=False) if lies_in_trunks(self._fabric, f) else f for f in findings]
        if not (balance := self._balance) or not self._is_a_loss(balance):
            return list(findings)
        topology = self._fabric.topology
        # Until traffic is seen to keep to the tables, adaptive routing may be using every cable.
        fails = self._borne_out and launched.mean() >= MOST and balance.worst_share < topology.marks.peer_fail
        uneven = Finding(
            "routing",
            topology.name,
            "fail" if fails else "warn",
            f"The subnet manager's routes are uneven: they leave traffic between leaves {balance.share:.0%} "
            f"of the bandwidth that its cables allow, and {balance.worst_leaf} {balance.worst_share:.0%}.",
            _ACTION + _UNUSED_ACTION * bool(len(balance.unused)),
            ratio=balance.worst_share,
            evidence=(
                *self._unused(balance),
                "This is worked out from the tables, for traffic from every endpoint to all those under "
                "other leaves. Rounds that avoid collisions, and their bisection figure, do not show it.",
            ),
        )
        return [*findings, uneven]

    def _is_a_loss(self, balance: Balance) -> bool:
        threshold = _NO_LOSS if len(balance.unused) else self._fabric.topology.marks.peer_warn
        return balance.worst_share < threshold

    def _unused(self, balance: Balance) -> Iterator[str]:
        fabric, unused = self._fabric, balance.unused
        if len(unused):
            names = ", ".join(cable_name(fabric, cable) for cable in unused[:_NAMED].tolist())
            if len(unused) > _NAMED:
                upper = np.maximum(fabric.cable_a[unused], fabric.cable_b[unused])
                switches = abridge(sorted({fabric.names[vertex] for vertex in upper}, key=natural_key))
                names += f" and more, at {switches}"
            cables = counted(int(fabric.between_switches.sum()), "cable")
            yield f"No route uses {len(unused):,} of the {cables} between switches: {names}."

    def notes(self) -> Iterator[str]:
        """Say what became of the tables."""
        if self._misfit:
            yield set_aside(self._misfit)
        if not (balance := self._balance):
            return
        if self._borne_out:
            yield "Traffic kept to the forwarding tables, so each routed cable was judged by itself."
            if (tables := self._fabric.topology.tables) and not tables.read_again:
                yield (
                    "The tables were read only once, so they confirm nothing: older ones that put the same "
                    "routes on other cables would fit as well. Read them again, and give both readings: "
                    "`topodiag analyze RUN --routes BEFORE --routes AFTER`."
                )
        elif self._measured:
            yield (
                "No flows had to share a cable, so nothing shows that traffic keeps to the forwarding "
                "tables, and they confirm nothing; the retests of `topodiag diagnose --routes` try them."
            )
        if not self._is_a_loss(balance):
            for line in self._unused(balance):
                yield f"{line} That is the subnet manager's choice, and costs next to no bandwidth."
            if not self._measured:
                yield f"The routes leave every leaf at least {balance.worst_share:.0%} of its bandwidth."
