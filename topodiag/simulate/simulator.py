"""Turn planned rounds into the samples that a fabric with chosen faults would give, noise included."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from topodiag.arrays import Floats, Ints, mix
from topodiag.errors import InputError
from topodiag.journal.records import Key, Launch, PairRound, Status
from topodiag.probe.nccl_environment import channels_for
from topodiag.schedule.rounds import EXCHANGE, PINNED, Round
from topodiag.simulate.faults import Fault, Health, choose_targets, health_with
from topodiag.simulate.network import DEFAULT_GBYTES_PER_S, ROUTINGS, TABLES, Network
from topodiag.simulate.probes import Answering, answers, crosses_dead_hop
from topodiag.simulate.tables import TableNetwork
from topodiag.topology.fabric import Fabric
from topodiag.topology.traceroutes import Traceroutes
from topodiag.version import __version__


@dataclass(frozen=True)
class World:
    """Everything that moves a measurement although nothing is broken."""

    quantiles: tuple[tuple[float, float], ...]
    """Points of the distribution of a pair's persistent share of line rate, as (quantile, share)."""
    noise: float = 0.01
    """The standard deviation of one measurement, as a share of it."""
    outlier_chance: float = 0.002
    """How often a measurement falls to between 40% and 90%, for that round alone."""

    tail: float = 0
    """The scale of a further loss with heavy tails: Student's t with three degrees of freedom, folded."""
    leaf_spread: float = 0
    """How far the flows of the slowest leaves run under those of the fastest, for good."""
    tier_loss: float = 0
    """How far flows between leaves run under those inside one, for good."""
    other_traffic: float = 0
    """The most that other jobs take of a link between switches; it changes with each round."""

    def of_leaves(self, first: Ints, last: Ints, seed: int) -> Floats:
        """Return the persistent share that flows between these leaves show."""
        slowness = (mix(first, seed) / 2**62 + mix(last, seed) / 2**62) / 2
        return np.asarray((1 - self.leaf_spread * slowness) * (1 - self.tier_loss * (first != last)))

    def shares(self, src: Ints, dst: Ints, seed: int, rng: np.random.Generator) -> Floats:
        """Return the share of its fair rate that each flow shows this time."""
        pair = mix(mix(np.minimum(src, dst), seed), np.maximum(src, dst))
        points = np.array(self.quantiles)
        persistent = np.interp(pair / 2**62, points[:, 0], points[:, 1])
        outliers = np.where(rng.random(len(src)) < self.outlier_chance, rng.uniform(0.4, 0.9, len(src)), 1)
        if self.tail:
            outliers = outliers * np.exp(-self.tail * np.abs(rng.standard_t(3, len(src))))
        return np.asarray(np.clip(persistent * rng.normal(1, self.noise, len(src)), 0, 1) * outliers)


TIGHT = World(((0, 0.97), (1, 0.97)))
# The spread of 45 healthy pairs of H100 nodes on 50 GB/s links, from the pairwise sendrecv_perf logs
# published in github.com/xxrjun/nccl-tests-cluster: most read 39-41 GB/s, and one in six about 44.
ROUGH = World(
    ((0, 0.781), (0.25, 0.788), (0.5, 0.794), (0.75, 0.807), (0.84, 0.817), (0.85, 0.871), (1, 0.884))
)
EXACT = World(((0, 1), (1, 1)), noise=0, outlier_chance=0)
WORLDS = {
    "tight": TIGHT,
    "rough": ROUGH,
    "exact": EXACT,
    "uneven": replace(TIGHT, leaf_spread=0.08, tier_loss=0.05),
    "noisy": replace(TIGHT, tail=0.02, outlier_chance=0.02),
    "busy": replace(TIGHT, other_traffic=0.5),
}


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
        answering: Answering = "entry",
    ) -> None:
        self.fabric, self.world, self._answering = fabric, world, answering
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
        ports = (
            np.array([round_.source_ports[pair] for pair in round_.groups]).T if round_.source_ports else None
        )
        if ports is not None:
            queue_pairs = np.ones_like(queue_pairs)
        rates, status = self._rates(src, dst, queue_pairs, round_.profile, rng, ports)
        rates = np.repeat(rates.reshape(-1, 2).min(axis=1) * shares, 2) if exchange else rates * shares
        status[(rates == 0) & (status == Status.OK)] = Status.TIMED_OUT
        measured = src, dst, rates, status
        record = PairRound(
            key, time, round_.op, round_.role, *measured, round_.profile, queue_pairs=queue_pairs
        )
        return record if ports is None else replace(record, source_ports=ports[0])

    def trace(self, routes: Traceroutes) -> Traceroutes:
        """Return the routes with the switches' answers. Under adaptive routing, only probes are hashed."""
        health, network = self._with(tuple(fault for fault in self.faults if fault.duty == 1))
        if not isinstance(network, Network) or self.routing == "adaptive":
            network = Network(self.fabric, health, "ecmp")
        hashes = self._hashes(routes.src, routes.dst, routes.port)
        return answers(self.fabric, health, network, routes, hashes, self._answering)

    def _hashes(self, src: Ints, dst: Ints, port: Ints) -> Ints:
        """Hash the headers of packets whose source port is chosen."""
        by_addresses = mix(mix(src, self._seed), dst)
        return by_addresses if self.routing == "ecmp-pair" else mix(by_addresses, port)

    def _rates(
        self,
        src: Ints,
        dst: Ints,
        queue_pairs: Ints,
        profile: str,
        rng: np.random.Generator,
        ports: Ints | None,
    ) -> tuple[Floats, Ints]:
        """Return each flow's fair rate, over NVLink or the network, and its status."""
        health, network = self._with(tuple(f for f in self.faults if f.duty == 1 or rng.random() < f.duty))
        home = self.fabric.node_of if profile == PINNED else self.fabric.domain_of
        remote = np.flatnonzero(home[src] != home[dst])
        nvlink = self.fabric.topology.nvlink_gbytes_per_s or DEFAULT_NVLINK_GBYTES_PER_S
        rates = nvlink * np.minimum(health.nvlink_tx[src], health.nvlink_rx[dst])
        salt = self._seed if self.routing == "ecmp-pair" else int(rng.integers(2**62))
        hashes = mix(mix(src[remote], salt), dst[remote])
        if ports is not None:
            hashes = self._hashes(src, dst, ports[0])[remote]
        most = self.world.other_traffic
        free = 1 - most * (rng.random() + rng.random(network.n_trunks)) / 2 if most else 1
        if isinstance(network, Network) and self.routing == "ecmp":
            flows = src[remote], dst[remote], queue_pairs[remote]
            rates[remote], joined = network.rates_over_queue_pairs(*flows, hashes, free)
        else:  # the switches treat all the queue pairs of a flow alike
            rates[remote], joined = network.rates(src[remote], dst[remote], hashes, free)
        if ports is not None and isinstance(network, Network) and self.routing != "adaptive":
            back = network.paths(dst, src, self._hashes(dst, src, ports[1]))[0]
            rates[crosses_dead_hop(health, back).any(axis=1)] = 0  # nothing is acknowledged
        status = np.full(len(src), Status.OK, np.uint8)
        status[remote[~joined]] = Status.NO_CONNECTION
        return rates, status
