"""How hard the rounds drove each cable that the forwarding tables use."""

from collections.abc import Iterator

import numpy as np

from topodiag.analysis.diagnosis.diagnose import Diagnosis
from topodiag.analysis.diagnosis.tuning import NOMINAL
from topodiag.arrays import Floats, Ints, highest
from topodiag.messages import counted
from topodiag.topology.routes.cable_names import cable_name
from topodiag.topology.routes.links import links_of
from topodiag.topology.routes.survey import survey_of


def _fullest(diagnosis: Diagnosis, load: Floats) -> tuple[Ints, Floats]:
    """Return the routed cables, and for each its highest load in the direction that had less."""
    fabric, links = diagnosis.fabric, links_of(diagnosis.fabric)
    routed = survey_of(fabric, diagnosis.launch.endpoints).routed.reshape(2, -1)
    by_link = np.maximum(highest(diagnosis.loads.link, load, links.size), 0)
    cables = np.flatnonzero(routed.any(axis=0))
    return cables, np.where(routed, by_link[links.trunk_of_hop].reshape(2, -1), np.inf).min(axis=0)[cables]


def least_load(diagnosis: Diagnosis) -> float:
    """Return the share of its line rate that sound hosts asked of the least tested cable; 0 if unknown."""
    if not (diagnosis.tables and diagnosis.tables.borne_out and diagnosis.fabric.forwarding):
        return 0
    loads = diagnosis.loads
    asked = np.nan_to_num(loads.likely / links_of(diagnosis.fabric).gbytes_per_s[loads.link])
    return float(_fullest(diagnosis, asked)[1].min(initial=1))


def unfilled_cables(diagnosis: Diagnosis) -> Iterator[str]:
    """Name the routed cables that were not filled in both directions."""
    if not diagnosis.fabric.forwarding:
        return
    cables, load = _fullest(diagnosis, np.nan_to_num(diagnosis.loads.offered, nan=1))
    if len(short := cables[load < NOMINAL]):
        yield (
            f"The rounds did not fill {len(short):,} of the {counted(len(cables), 'routed cable')} between "
            f"switches both ways, such as {cable_name(diagnosis.fabric, int(short[0]))}."
        )
