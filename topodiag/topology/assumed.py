"""Topologies for endpoints whose wiring nobody described."""

from collections.abc import Sequence

from topodiag.topology.model import Cable, Endpoint, Node, Switch, Topology


def assume_wiring(
    name: str, endpoints: Sequence[Endpoint], gbytes_per_s: float | None = None, rails_joined: bool = True
) -> Topology:
    """Join endpoints, ordered by node and then rail, through one assumed switch or one for each rail."""

    def switch_of(endpoint: Endpoint) -> str:
        return "fabric" if rails_joined else f"fabric-{endpoint.rail.replace('/', '-')}"

    return Topology(
        name=name,
        nodes=tuple(map(Node, dict.fromkeys(endpoint.node for endpoint in endpoints))),
        endpoints=tuple(endpoints),
        switches=tuple(Switch(switch, assumed=True) for switch in dict.fromkeys(map(switch_of, endpoints))),
        cables=tuple(Cable(endpoint.label, switch_of(endpoint), gbytes_per_s) for endpoint in endpoints),
    )
