"""How the time to read, write and audit a topology grows with its size.

    python -m benchmarks.importing [--nodes 128] [--turns 3]

Each format is read at a size and at ten times that size. The exit status is 1 if any step takes more
than twelve times as long. Times are CPU seconds, the best of several turns.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tabulate import tabulate

from tests.importers.wiring import exports
from topodiag.analysis.audit.run import audit
from topodiag.importers.topology import parse_topology
from topodiag.topology.model import Cable, Switch, Topology
from topodiag.topology.summary import bisection_gbytes_per_s
from topodiag.topology.write import dump_topology

MOST_GROWTH = 12


def seconds(work: Callable[[], object]) -> float:
    """Return the CPU time of one call."""
    start = time.process_time()
    work()
    return time.process_time() - start


def steps(topology: Topology) -> dict[str, Callable[[], object]]:
    """Return everything that is timed, ready to call."""
    texts = {export.__name__: export(topology) for export in exports.ALL} | {"YAML": dump_topology(topology)}
    return {
        **{f"read {name}": partial(parse_topology, text, "pod") for name, text in texts.items()},
        "write YAML": partial(dump_topology, topology),
        "audit": partial(audit, topology),
        "audit --against": partial(audit, topology, topology),
        "bisection width": partial(bisection_gbytes_per_s, topology),
    }


def fabric(nodes: int) -> Topology:
    """Return a non-blocking fabric of 8-rail nodes and 64-port switches. Its spines grow with it."""
    leaves = exports.fabric(nodes, rails=8, nodes_per_leaf=32, spines=0)
    spines = [Switch(f"spine{i}") for i in range(len(leaves.switches) // 2)]
    uplinks = [
        Cable(leaf.name, spines[(16 * i + j // 2) % len(spines)].name, 50.0)
        for i, leaf in enumerate(leaves.switches)
        for j in range(32)
    ]
    whole = replace(leaves, switches=(*leaves.switches, *spines), cables=(*leaves.cables, *uplinks))
    return exports.with_ports(whole)


def main() -> int:
    """Print the tables."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nodes", type=int, default=128, help="the smaller size, in 8-rail nodes")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    small, large = (steps(fabric(nodes)) for nodes in (args.nodes, 10 * args.nodes))
    rows = []
    for name in small:
        turns = [(seconds(small[name]), seconds(large[name])) for _ in range(args.turns)]
        short, long = map(min, zip(*turns, strict=True))
        rows.append((name, short, long, long / short))
    sizes = [f"{nodes * 8:,} endpoints (s)" for nodes in (args.nodes, 10 * args.nodes)]
    print(tabulate(rows, ["step", *sizes, "growth"], "github", floatfmt=("", ".3f", ".3f", ".1f")))
    return int(any(growth > MOST_GROWTH for *_, growth in rows))


if __name__ == "__main__":
    raise SystemExit(main())
