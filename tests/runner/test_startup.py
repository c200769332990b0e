"""Turns of GPUs and of planes, and which rails reach each other."""

from types import SimpleNamespace

import pytest

from topodiag.journal.records import Status
from topodiag.probe.binding import Binding
from topodiag.runner import startup
from topodiag.runner.communicators import Workers
from topodiag.runner.startup import list_turns
from topodiag.transport.protocol import Readiness


def binding(rank, endpoint, turn=0, plane=0):
    return Binding(rank, "host", endpoint, f"host/{endpoint}", turn, plane=plane)


def test_the_gpus_of_a_plane_take_their_turns_before_the_next_plane():
    bindings = [binding(0, 0), binding(1, 0, turn=1), binding(0, 1, plane=1), binding(2, 2)]
    ranks = [{endpoint: own.rank for endpoint, own in turn.items()} for turn in list_turns(bindings)]
    assert ranks == [{0: 0, 2: 2}, {0: 1, 2: 2}, {1: 0}]


def test_a_rank_is_bound_anew_and_loses_its_workers_only_when_it_changes_plane():
    told = []
    workers = Workers(SimpleNamespace(call=lambda method, orders, _: told.append(sorted(orders))), "nccl")
    workers.bind([binding(0, 0), binding(1, 2)])
    workers.ready = {(rank, "pinned"): Readiness(0) for rank in (0, 1)}
    workers.bind([binding(0, 1, plane=1), binding(1, 2)])
    assert (told, list(workers.ready)) == ([[0, 1], [0]], [(1, "pinned")])


@pytest.mark.parametrize("islands", [["abcdef"], ["ad", "be", "cf"], ["abef", "cd"], [*"abcdef"]])
def test_rails_that_reach_each_other_form_one_island(monkeypatch, islands):
    rails = "abcdef"

    def communicators(workers, op, pairs, timeout_s):
        for pair in pairs:
            ends = {rails[rank % 6] for rank in pair.ranks}
            pair.status = Status.OK if any(ends <= set(own) for own in islands) else Status.NO_CONNECTION
        return SimpleNamespace(connect=lambda: None, close=lambda: None)

    monkeypatch.setattr(startup, "Communicators", communicators)
    nodes = [{rail: binding(rank, rank) for rank, rail in enumerate(rails, first)} for first in (0, 6)]
    assert startup._find_islands(None, nodes, rails, 1) == list(map(list, islands))
