"""Which pairs a diagnosis still waits for, given made-up rounds in which some paths are dead."""

import numpy as np
import pytest

from topodiag.analysis.analyzers.bandwidth import analyze_step
from topodiag.importers.topology import load_topology
from topodiag.journal.records import Key, Launch, Notice, PairRound, Status
from topodiag.runner.pair_step import SetAside
from topodiag.runner.steps import run_plan
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.schedule.rounds import LOCAL, ONE_WAY, Round
from topodiag.topology.fabric import Fabric

DEAD = 5


@pytest.fixture
def fabric(saved):
    text = (
        "version: 1\nname: t\nnodes: n[0-7]\nrails: 2\nspeed: 400G\nfabric: {spines: 8, routing: adaptive}\n"
    )
    return Fabric(load_topology(saved(text)))


def launch_of(fabric):
    return Launch(0, "diagnose", "tcp", tuple(range(fabric.n_endpoints)))


def record_of(round_, key, lost=(), notices=()):
    src, dst = np.array(round_.groups, np.int32).reshape(-1, 2).T
    lost = np.array([ends in lost for ends in round_.groups], bool)
    status = np.where(lost, Status.NO_CONNECTION, Status.OK).astype(np.int32)
    return PairRound(
        key, 0, round_.op, round_.role, src, dst, 48.0 * ~lost, status, round_.profile, notices=notices
    )


def diagnose(fabric, is_dead, seed=0):
    """Return the records of a diagnosis, and the endpoints that it set aside."""
    launch = launch_of(fabric)
    aside, named = SetAside(fabric, launch), []

    def measure(round_, key):
        round_ = aside.adapt(round_)
        lost = [ends for ends in round_.groups if round_.profile != LOCAL and is_dead(key, *ends)]
        named.extend(aside.learn(record := record_of(round_, key, lost)))
        return record

    return run_plan(diagnosis_rounds(fabric, launch.endpoints, seed), fabric, launch, measure), named


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("from_round", [0, 5])
def test_a_dead_cable_costs_at_most_three_deadlines_and_is_still_named(fabric, seed, from_round):
    records, aside = diagnose(fabric, lambda key, *ends: DEAD in ends and key[3:] >= (0, from_round), seed)
    assert aside == [DEAD]
    assert sum((record.gbytes_per_s == 0).any() for record in records) <= 3
    findings = analyze_step(fabric, launch_of(fabric), records).findings
    assert [(finding.kind, finding.endpoints) for finding in findings] == [("endpoint", (DEAD,))]
    assert all(DEAD in (*record.src, *record.dst) for record in records if record.profile == LOCAL)


def test_endpoints_behind_dead_uplinks_are_not_set_aside(fabric):
    assert diagnose(fabric, lambda _, a, b: fabric.leaf_of[a] != fabric.leaf_of[b])[1] == []


def test_the_partners_of_ports_that_are_down_get_each_other(fabric):
    aside, round_ = SetAside(fabric, launch_of(fabric)), Round(ONE_WAY, ((0, 3), (4, 7), (8, 11)), "spine")
    down = tuple(Notice("fail", "missing", fabric.topology.labels[end], "down") for end in (0, 7))
    assert aside.learn(record_of(round_, Key(), round_.groups[:2], down)) == [0, 7]
    assert aside.adapt(round_).groups == ((8, 11), (4, 3))
    assert aside.adapt(Round(ONE_WAY, round_.groups, "retest")).groups == ((8, 11),)


def test_a_worker_gets_a_second_chance_and_no_third(fabric):
    aside, round_ = SetAside(fabric, launch_of(fabric)), Round(ONE_WAY, (), "leaf")
    crash = (Notice("incomplete", "software", fabric.topology.labels[DEAD], "killed"),)
    assert [aside.learn(record_of(round_, Key(round=n), notices=crash)) for n in range(2)] == [[], [DEAD]]
