"""The rounds of a gate: those of a diagnosis, in the order in which they verify the most."""

from collections import Counter
from collections.abc import Sequence

from topodiag.schedule.diagnose import PAIRINGS_OF_EACH_KIND, diagnosis_rounds
from topodiag.schedule.rounds import Round
from topodiag.topology.fabric import Fabric


def gate_rounds(fabric: Fabric, endpoints: Sequence[int], seed: int = 0, local: bool = True) -> list[Round]:
    """Plan rounds inside the leaves, then inside the nodes if `local`, and last across the spines.

    The first two verify nearly every endpoint. The next six give each endpoint other partners, which clears
    the healthy partner of a faulty one.
    """
    rounds = diagnosis_rounds(fabric, endpoints, seed)
    leaf = _repeats_last([round_ for round_ in rounds if round_.role == "leaf"])
    inside_nodes = [round_ for round_ in rounds if round_.role == "local" and local]
    spine = [round_ for round_ in rounds if round_.role == "spine"]
    return [*leaf[: 2 * PAIRINGS_OF_EACH_KIND], *inside_nodes, *spine]


def _repeats_last(rounds: Sequence[Round]) -> list[Round]:
    seen, earlier = Counter[frozenset[tuple[int, ...]]](), []
    for round_ in rounds:
        pairs = frozenset(round_.groups)
        earlier.append(seen[pairs])
        seen[pairs] += 1
    return [rounds[i] for i in sorted(range(len(rounds)), key=earlier.__getitem__)]
