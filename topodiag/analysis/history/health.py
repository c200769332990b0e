"""Error counters and GPU temperatures: evidence for a finding, and never a finding themselves."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from topodiag.analysis.history.wording import listed
from topodiag.analysis.result import Finding
from topodiag.journal.records import StepEnd
from topodiag.topology.model import Topology

MOST_SHOWN = 3


class Health:
    """What the hosts counted over a run."""

    def __init__(self, topology: Topology) -> None:
        self._labels = topology.labels
        self._errors: dict[int, Counter[str]] = {}
        self._celsius = np.full(len(self._labels), np.nan)

    def add(self, end: StepEnd) -> None:
        """Take in what was counted during a step."""
        for endpoint, rises in end.counters.items():
            if any(rises.values()):
                self._errors.setdefault(endpoint, Counter()).update(rises)
        warm = list(end.gpu_celsius)
        self._celsius[warm] = np.fmax(self._celsius[warm], list(end.gpu_celsius.values()))

    def with_evidence(self, findings: Iterable[Finding]) -> list[Finding]:
        """Add to each finding what its own endpoints counted."""
        known = self._celsius[np.isfinite(self._celsius)]
        usual = float(np.median(known)) if len(known) else np.nan
        return [
            replace(f, evidence=(*f.evidence, *self._rises(f.endpoints), *self._heat(f.endpoints, usual)))
            for f in findings
        ]

    def notes(self, findings: Iterable[Finding]) -> list[str]:
        """Remark on the counters that rose where no finding lies."""
        accused = {endpoint for finding in findings for endpoint in finding.endpoints}
        return [f"with no finding there, {text}" for text in self._rises(self._errors.keys() - accused)]

    def _rises(self, endpoints: Collection[int]) -> list[str]:
        noisy = sorted(
            (i for i in endpoints if i in self._errors), key=lambda i: (-self._errors[i].total(), i)
        )
        each = [f"{self._labels[i]} ({_counts(self._errors[i])})" for i in noisy]
        return [f"error counters rose on {listed(each, MOST_SHOWN)}"] if each else []

    def _heat(self, endpoints: Collection[int], usual: float) -> list[str]:
        known = [i for i in endpoints if np.isfinite(self._celsius[i])]
        if not known:
            return []
        hottest = max(known, key=lambda i: self._celsius[i])
        peak = f"{self._celsius[hottest]:.0f} °C"
        return [f"the GPU of {self._labels[hottest]} peaked at {peak}, and the median GPU at {usual:.0f} °C"]


def _counts(rises: Counter[str]) -> str:
    return listed([f"{name} +{rise:,}" for name, rise in rises.most_common() if rise], MOST_SHOWN)
