"""Turn planned rounds into the samples that a fabric with chosen faults would give."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from topodiag.arrays import Floats, Ints, mix
from topodiag.errors import InputError
from topodiag.journal.records import Key, Launch, PairRound, Status
from topodiag.probe.nccl_environment import channels_for
from topodiag.schedule.rounds import EXCHANGE, PINNED, Round
from topodiag.simulate.faults import Fault, Health, choose_targets, health_with
from topodiag.simulate.network import DEFAULT_GBYTES_PER_S, Network
from topodiag.simulate.routing import ROUTINGS, TABLES
from topodiag.simulate.tables import TableNetwork
from topodiag.simulate.worlds import TIGHT, World
from topodiag.topology.fabric import Fabric
from topodiag.version import __version__

DEFAULT_NVLINK_GBYTES_PER_S = 400.0


class Simulator:
    """A modelled fabric. `routing` is what its switches do, whatever the topology says of them.

    Each flow has `queue_pairs`; None is as many as our own NCCL rounds use at its line rate.
    """

    def __init__(
        self,
        fabric: Fabric,
        faults: Sequence[Fault] = (),
        world: World = TIGHT,
        seed: int = 0,
        routing: str | None = None,
        queue_pairs: int | None = 1,
    ) -> None:
        self.fabric, self.world = fabric, world
        speeds, speed = np.unique(
            np.nan_to_num(fabric.line_gbytes_per_s, nan=DEFAULT_GBYTES_PER_S), return_inverse=True
        )
        self._queue_pairs = np.array([queue_pairs or channels_for((), rate) for rate in speeds], int)[speed]
        described = TABLES if fabric.forwarding else fabric.topology.routing.replace("unknown", "ecmp")
        self.routing = routing or described
        if self.routing not in (*ROUTINGS, TABLES):
            raise InputError(f"unknown routing {routing!r}", f"choose from {', '.join(ROUTINGS)}")
        self._seed = seed % 2**62
        self.faults = choose_targets(fabric, faults, self._seed)
        self._with = lru_cache(maxsize=8)(self._build)
        self._with(tuple(self.faults))  # a fault that fits no part is refused here

    def _build(self, faults: tuple[Fault, ...]) -> tuple[Health, Network | TableNetwork]:
        health, tables = health_with(self.fabric, faults), self.fabric.topology.tables
        if self.routing == TABLES:
            assert tables, "the topology must have the tables to follow"
            return health, TableNetwork(self.fabric, health, tables)
        return health, Network(self.fabric, health, self.routing)

    def launch(
        self, endpoints: Sequence[int] | None = None, command: str = "diagnose", time: float = 0
    ) -> Launch:
        """Return the record that starts a simulated run. It says nothing of the faults."""
        launched = tuple(range(self.fabric.n_endpoints) if endpoints is None else map(int, endpoints))
        ranks, versions = tuple(range(len(launched))), {"topodiag": __version__}
        return Launch(time, command, "simulated", launched, simulated=True, ranks=ranks, versions=versions)

    def measure(self, round_: Round, key: Key, time: float = 0) -> PairRound:
        """Run a round on new connections. The same seed and key give the same samples."""
        rng = np.random.default_rng([self._seed, *key])
        pairs = np.array(round_.groups, np.int32).reshape(-1, 2)
        shares = self.world.shares(pairs[:, 0], pairs[:, 1], self._seed, rng)
        leaves = self.fabric.leaf_of[pairs]
        if round_.profile == PINNED:
            shares = shares * self.world.of_leaves(leaves[:, 0], leaves[:, 1], self._seed)
        exchange = round_.op == EXCHANGE
        src, dst = (pairs.ravel(), pairs[:, ::-1].ravel()) if exchange else (pairs[:, 0], pairs[:, 1])
        queue_pairs = np.minimum(self._queue_pairs[src], self._queue_pairs[dst])
        rates, status = self._rates(src, dst, queue_pairs, round_.profile, rng)
        rates = np.repeat(rates.reshape(-1, 2).min(axis=1) * shares, 2) if exchange else rates * shares
        status[(rates == 0) & (status == Status.OK)] = Status.TIMED_OUT
        measured = src, dst, rates, status
        return PairRound(
            key, time, round_.op, round_.role, *measured, round_.profile, queue_pairs=queue_pairs
        )

    def _rates(
        self, src: Ints, dst: Ints, queue_pairs: Ints, profile: str, rng: np.random.Generator
    ) -> tuple[Floats, Ints]:
        """Return each flow's fair rate, over NVLink or the network, and its status."""
        health, network = self._with(tuple(f for f in self.faults if f.duty == 1 or rng.random() < f.duty))
        home = self.fabric.node_of if profile == PINNED else self.fabric.domain_of
        remote = np.flatnonzero(home[src] != home[dst])
        nvlink = self.fabric.topology.nvlink_gbytes_per_s or DEFAULT_NVLINK_GBYTES_PER_S
        rates = nvlink * np.minimum(health.nvlink_tx[src], health.nvlink_rx[dst])
        salt = self._seed if self.routing == "ecmp-pair" else int(rng.integers(2**62))
        hashes = mix(mix(src[remote], salt), dst[remote])
        most = self.world.other_traffic
        free = 1 - most * (rng.random() + rng.random(network.n_trunks)) / 2 if most else 1
        if isinstance(network, Network) and self.routing == "ecmp":
            flows = src[remote], dst[remote], queue_pairs[remote]
            rates[remote], joined = network.rates_over_queue_pairs(*flows, hashes, free)
        else:  # the switches treat all the queue pairs of a flow alike
            rates[remote], joined = network.rates(src[remote], dst[remote], hashes, free)
        status = np.full(len(src), Status.OK, np.uint8)
        status[remote[~joined]] = Status.NO_CONNECTION
        return rates, status
