"""Tell whether a GPU cluster's network is healthy and, if not, which part to fix.

    result = topodiag.analyze("topodiag-runs/first")
    print(result.verdict, [finding.id for finding in result.findings])
    graph = topodiag.to_graph(result)

Every rank of a job imports this package, so the API's libraries load only when one of its names is used.
"""

from typing import TYPE_CHECKING

from topodiag.errors import InputError
from topodiag.version import __version__

__all__ = [
    "Finding",
    "InputError",
    "Result",
    "Run",
    "Topology",
    "__version__",
    "analyze",
    "load_run",
    "load_topology",
    "render_report",
    "to_dict",
    "to_graph",
]

if TYPE_CHECKING:
    from topodiag.analysis.result import Result
    from topodiag.api import analyze, load_run, load_topology, render_report, to_dict, to_graph
    from topodiag.core.findings import Finding
    from topodiag.journal.records import Run
    from topodiag.topology.model import Topology
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'topodiag' has no attribute {name!r}")
        from topodiag import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
