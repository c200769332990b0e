"""Which slow endpoints have their paths split, beside whom, and that no leg can hold a job up or spoil it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.probe.machines import topology_of
from topodiag.core.split import Leg, cause_of
from topodiag.journal.records import Key, Launch, PairRound
from topodiag.probe.binding import Binding
from topodiag.runner import split
from topodiag.runner.legs import Legs
from topodiag.runner.messages import CODEC, Failure
from topodiag.runner.split import Splitter, measure, notices_of
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Switch
from topodiag.transport import meter


def after_a_step(n_nodes, rate_of, described=True):
    """Return a splitter that has seen each of two rails send to the next three nodes."""
    topology = topology_of([f"n{i}" for i in range(n_nodes)], ["mlx5_0", "mlx5_1"])
    topology = replace(topology, switches=(Switch("leaf", assumed=not described),))
    devices = {"nic_kind": "rdma", "gbytes_per_s": 50, "gpu_uuid": "GPU-0", "gpu_bus_id": "0000:01:00.0"}
    turn = {
        i: Binding(i, e.node, i, e.label, nics=(e.rail,), **devices) for i, e in enumerate(topology.endpoints)
    }
    splitter, src = (
        Splitter(Fabric(topology), Launch(0, "diagnose", "nccl", tuple(turn)), [turn]),
        np.array([*turn]),
    )
    for shift in range(1, 4):
        dst = (src + 2 * shift) % len(src)
        rates = np.array(list(map(rate_of, src, dst)), float)
        splitter.see(PairRound(Key(round=shift), 0, "one-way", "leaf", src, dst, rates, np.zeros_like(src)))
    return splitter


def slow(*ends):
    return lambda src, dst: 23 if {src, dst} & {*ends} else 46


def test_a_healthy_step_splits_nothing_though_some_flows_collided():
    assert after_a_step(8, lambda src, dst: 23 if (src + dst) % 6 == 0 else 46).take_cases() == ([], [])


def test_a_slow_endpoint_gets_a_healthy_partner_on_its_rail_and_is_split_in_its_slow_direction():
    (case,), others = after_a_step(8, lambda src, dst: 23 if dst == 5 else 46).take_cases()
    assert (case.binding.label, case.partner.label, case.sends, others) == (
        "n2/mlx5_1",
        "n0/mlx5_1",
        False,
        [],
    )
    assert (case.slow_gbytes_per_s, case.usual_gbytes_per_s, case.partner_is_healthy) == (23, 46, True)


def test_an_endpoint_that_loses_most_flows_has_only_its_packets_counted():
    cases, _ = after_a_step(8, lambda src, dst: 0 if src == 5 and dst != 7 else 46).take_cases()
    (figures,) = measure(cases, answering(nic=45, gpu=50, pair=45))
    assert (figures.endpoint, figures.loopback, cause_of(figures)) == (5, None, None)


def answering(nic, gpu, pair, orders=None):
    """Return ranks whose every leg has one rate. What travels must pass torchrun's codec."""

    def reply(order, seconds, *args):
        if order == "measure":
            return Leg({"nic": nic, "gpu": gpu}[args[0]])
        return (pair if args[0] == "transfer" else True) if order == "pair" else None

    def call(args):
        (orders if orders is not None else []).append(args)
        return {
            rank: CODEC.decode(CODEC.encode(reply(*CODEC.decode(CODEC.encode(a)))))
            for rank, a in args.items()
        }

    return call


def test_a_cluster_that_is_slow_everywhere_takes_no_more_orders_than_one_endpoint():
    counts = []
    for rate_of in (slow(5), lambda src, dst: 23):
        (cases, others), orders = after_a_step(200, rate_of).take_cases(), []
        splits = measure(cases, answering(nic=45, gpu=50, pair=45, orders=orders))
        counts.append(len(orders))
    assert (counts[0], len(splits), len(others)) == (counts[1], 64, 336)
    notices = list(notices_of(splits, others))
    assert {notice.cause for notice in notices} == {"gpudirect"}
    assert sorted(end for notice in notices for end in notice.endpoints) == list(range(400))


def test_a_fast_pair_does_not_blame_gpudirect_for_flows_that_may_have_shared_uplinks():
    cases, _ = after_a_step(8, lambda src, dst: 23, described=False).take_cases()
    assert set(map(cause_of, measure(cases, answering(nic=45, gpu=50, pair=45)))) == {None}


def test_two_slow_partners_cannot_show_whose_cable_it_is():
    cases, _ = after_a_step(4, lambda src, dst: 23).take_cases()
    assert set(map(cause_of, measure(cases, answering(nic=45, gpu=50, pair=23)))) == {None}


def test_ranks_that_fail_every_order_leave_no_notice():
    cases, others = after_a_step(8, slow(5)).take_cases()
    splits = measure(cases, lambda args: dict.fromkeys(args, Failure("no")))
    assert list(notices_of(splits, others)) == []


def test_a_reply_that_makes_no_sense_costs_only_the_split():
    coordinator = SimpleNamespace(
        while_busy=lambda work: work(), call=lambda _, args, __: dict.fromkeys(args, 7)
    )
    assert after_a_step(8, slow(5)).run(SimpleNamespace(coordinator=coordinator, timeout_s=30)) is None


def test_a_short_deadline_does_not_make_a_stall_of_a_leg_that_hangs():
    waits = []
    coordinator = SimpleNamespace(
        while_busy=lambda work: work(), call=lambda *args: waits.append(args[2]) or {}
    )
    after_a_step(8, slow(5)).run(SimpleNamespace(coordinator=coordinator, timeout_s=0.1))
    assert min(waits) >= split.BUDGET_S


ENGINES = """
import time
class Hangs:
    measure = lambda *_: time.sleep(600)
class Crashes:
    measure = lambda *_: 1 / 0
"""


@pytest.mark.parametrize("engine", ["engines:Absent", "engines:Crashes", "engines:Hangs"])
def test_workers_that_fail_or_hang_cost_no_more_than_the_budget_and_say_nothing(
    monkeypatch, tmp_path, engine
):
    (tmp_path / "engines.py").write_text(ENGINES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    for name in ("NIC_ENGINE", "GPU_ENGINE"):
        monkeypatch.setattr(meter, name, engine)
    monkeypatch.setattr(split, "BUDGET_S", 2)
    (cases, others), ranks, given = after_a_step(8, slow(5)).take_cases(), {1: Legs(), 5: Legs()}, []

    def call(args):
        given.extend(seconds for order, seconds, *_ in args.values() if order == "measure")
        return dict(zip(args, pool.map(lambda rank: ranks[rank].run(*args[rank]), args), strict=True))

    with ThreadPoolExecutor(2) as pool:
        (figures,) = measure(cases, call)
    assert figures.loopback.problem and figures.gpu_copy.problem and max(given) <= 2
    assert list(notices_of([figures], others)) == []
