"""What hashing leaves a flow, and how the number of queue pairs is found."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from tests.analysis.diagnosis.fabrics import RACKS, RAILS, STEADY, build, judge, measure, named, simulate
from topodiag.analysis.diagnosis.collisions import trunk_limit
from topodiag.analysis.diagnosis.diagnose import diagnose
from topodiag.analysis.diagnosis.flows import gather

QUEUE_PAIRS = [1, 2, 4, 8, 16]


def unstated(round_):
    return replace(round_, queue_pairs=None)


def observed(simulator, **options):
    fabric, launch, rounds = measure(simulator, retests=False, **options)
    seen = diagnose(fabric, launch, [gather(fabric.topology, rounds)]).seen
    return seen, seen.crowded


@pytest.mark.parametrize(("n_flows", "cables", "queue_pairs"), [(2, 2, 1), (3, 3, 2), (2, 2, 4)])
def test_the_limit_of_a_trunk_is_that_of_all_the_ways_to_hash_it(n_flows, cables, queue_pairs):
    limits = []
    for taken in product(range(cables), repeat=n_flows * queue_pairs):
        limits.append(queue_pairs / max(taken.count(cable) for cable in taken[:queue_pairs]))
    limit = trunk_limit(n_flows, cables, 1.0, queue_pairs)
    assert limit.mean_share(limit, 0) == pytest.approx(np.minimum(limits, 1).mean(), abs=0.01)
    assert limit.scatter == pytest.approx(np.log(limits).std(), abs=0.01)


@pytest.mark.parametrize("queue_pairs", QUEUE_PAIRS)
def test_the_model_predicts_what_the_simulator_gives(queue_pairs):
    seen, crowded = observed(simulate(build(RAILS, "ecmp"), queue_pairs=queue_pairs))
    assert seen.rate[crowded].mean() == pytest.approx(seen.likely[crowded].mean(), rel=0.08)


@pytest.mark.parametrize("queue_pairs", QUEUE_PAIRS)
def test_queue_pairs_that_the_source_does_not_state_are_estimated_to_a_factor_of_two(queue_pairs):
    seen, crowded = observed(simulate(build(RAILS, "ecmp"), queue_pairs=queue_pairs), tamper=unstated)
    (estimate,) = set(seen.queue_pairs[crowded])
    assert estimate in (queue_pairs, 2 * queue_pairs) and (estimate == 1) == (queue_pairs == 1)


@pytest.mark.parametrize("routing", ["ecmp-pair", "static", "adaptive"])
def test_stated_queue_pairs_count_as_one_where_the_switches_keep_them_together(routing):
    topology = build(RAILS, "ecmp" if routing == "ecmp-pair" else "unknown")
    seen, crowded = observed(simulate(topology, routing=routing, queue_pairs=8))
    assert set(seen.queue_pairs[crowded]) == {1} and not seen.spread.any()


@pytest.mark.parametrize(("routing", "anew"), [("ecmp", True), ("ecmp-pair", False)])
def test_a_repeated_round_shows_whether_connections_are_hashed_anew(routing, anew):
    simulator = simulate(build(RAILS, "ecmp"), routing=routing)
    fabric, launch, rounds = measure(simulator, retests=False)
    again = measure(replace_keys(simulator), retests=False)[2]
    seen = diagnose(fabric, launch, [gather(fabric.topology, rounds + again)]).seen
    assert seen.rehashed.any() == anew


def replace_keys(simulator):
    """Make each round one of a later cycle, so that it runs on new connections."""
    first = simulator.measure
    simulator.measure = lambda round_, key: first(round_, key._replace(cycle=1))
    return simulator


@pytest.mark.parametrize("stated", [True, False], ids=["stated", "unstated"])
@pytest.mark.parametrize("pairing", ["auto", None], ids=["bisection", "diagnose"])
@pytest.mark.parametrize("queue_pairs", QUEUE_PAIRS)
@pytest.mark.parametrize("shape", [RAILS, RACKS], ids=["rails", "racks"])
def test_a_healthy_hashed_fabric_has_no_finding(shape, queue_pairs, pairing, stated):
    simulator = simulate(build(shape, "ecmp"), queue_pairs=queue_pairs)
    judgement = judge(simulator, pairing=pairing, tamper=None if stated else unstated)
    assert (named(judgement), list(judgement.incomplete)) == ({}, [])


@pytest.mark.parametrize("seed", range(6))
def test_pairs_within_the_scatter_of_a_noisy_run_get_no_warning(seed):
    shape, noisy = (
        replace(RAILS, nodes=4, rails=2, nodes_per_leaf=4),
        replace(STEADY, noise=0.05, quantiles=((0, 0.85), (1, 0.85))),
    )
    assert named(judge(simulate(build(shape, "ecmp"), world=noisy, seed=seed, queue_pairs=2))) == {}
