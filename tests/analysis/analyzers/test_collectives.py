"""Findings from groups' bandwidths. A model stands in for the ranks; the repeats are the real planner's."""

import numpy as np
import pytest

from topodiag.analysis.analyze import analyze
from topodiag.analysis.analyzers.collectives import plan_repeats
from topodiag.analysis.repair import drain_commands
from topodiag.journal.records import CollectiveRound, CollectiveRow, End, Key, Launch, Notice, Run, Status
from topodiag.runner.collectives import check_variant
from topodiag.runner.path_evidence import Teardown
from topodiag.schedule.collectives import groups_of, parse_grouping, parse_variants
from topodiag.topology.fabric import Fabric
from topodiag.topology.load import parse_yaml_topology

TOPOLOGY = parse_yaml_topology(
    "version: 1\nname: pod\nnodes: n[0-7]\nrails: [a, b, c, d]\nspeed: 400G\n"
    "fabric: {nodes_per_leaf: 4, spines: 2}\n",
    "pod.yaml",
)
FABRIC = Fabric(TOPOLOGY)


def row(name, ranks, share=1.0, **fields):
    """A share of 0 is a group that never finished."""
    if not share:
        fields = {"status": Status.TIMED_OUT, "detail": "not done after 30 s", **fields}
    fields = {"size_bytes": 2**27, "wrong": 0, "judged": bool(share), **fields}
    speeds = {"time_us": share and 5_000 / share, "algbw": 25 * share, "busbw": 40 * share}
    return CollectiveRow("all_reduce", name, ranks, ranks, **speeds, **fields)


def result_of(rounds, transport="nccl"):
    launch = Launch(0.0, "collectives", transport, tuple(range(32)))
    return analyze(Run(TOPOLOGY, lambda: [launch, *rounds, End(1.0)]))


def measure(share, groupings="node,rail,world", transport="nccl", attempts=9, **fields):
    """Run a step in which `share(name, labels, attempt)` is a group's speed."""
    launch = Launch(0.0, "collectives", transport, tuple(range(32)))
    plan = [groups_of(parse_grouping(g), FABRIC, {r: r for r in range(32)}) for g in groupings.split(",")]
    ranks = {name: members for groups in plan for name, members in groups.items()}
    rounds, attempt = [], 0
    while plan and attempt < attempts:
        for number, names in enumerate(plan):
            shares = {n: share(n, {TOPOLOGY.labels[r] for r in ranks[n]}, attempt) for n in names}
            rows = tuple(row(name, ranks[name], shares[name], **fields) for name in names)
            rounds.append(CollectiveRound(Key(attempt=attempt, round=number), 0.0, rows))
        attempt += 1
        plan = [repeat.groups for repeat in plan_repeats(FABRIC, launch, rounds, attempt)]
    return result_of(rounds, transport)


def only(*slow, share=0.5):
    return lambda name, labels, attempt: share if name in slow or labels & set(slow) else 1.0


def named(result):
    return [(finding.id, finding.severity) for finding in result.findings]


def test_a_slow_rail_is_named_but_nothing_is_drained():
    result = measure(only("rail:b"))
    assert named(result) == [("rail:b", "fail")]
    assert result.findings[0].ratio == 0.5
    assert drain_commands(result) == []
    assert len(result.collectives) == 8 + 4 + 1


def test_a_slow_node_is_named_and_a_slightly_slow_one_warns():
    assert named(measure(only("node:n3"))) == [("node:n3", "fail")]
    assert named(measure(only("node:n3", share=0.85))) == [("node:n3", "warn")]


@pytest.mark.parametrize("groupings", ["node,rail,leaf,world", "rows:4,columns:4"])
@pytest.mark.parametrize("share", [0.5, 0])
def test_a_bad_node_and_a_bad_rail_are_their_endpoint(groupings, share):
    assert named(measure(only("n5/c", share=share), groupings)) == [("endpoint:n5/c", "fail")]


def test_two_slow_nodes_and_two_slow_rails_accuse_no_endpoint():
    found = {name for name, _ in named(measure(only("n1/a", "n5/c")))}
    assert found == {"node:n1", "node:n5", "rail:a", "rail:c"}


def test_a_dead_node_is_one_finding():
    result = measure(only("n2/a", "n2/b", "n2/c", "n2/d", share=0), "node,rail,leaf,world")
    assert named(result) == [("node:n2", "fail")]


def test_a_slow_leaf_group_does_not_accuse_its_switch():
    assert named(measure(only("leaf:leaf2"), "leaf")) == [("group:leaf:leaf2", "fail")]


@pytest.mark.parametrize(("last_slow", "note"), [(0, "slow once"), (2, "only while the other groups ran")])
def test_a_group_that_recovers_gets_only_a_note(last_slow, note):
    result = measure(lambda name, _, attempt: 0.5 if name == "rail:b" and attempt <= last_slow else 1.0)
    assert result.verdict == "pass" and not result.findings
    assert any(note in line and "rail:b" in line for line in result.notes)


def test_a_slow_group_that_was_not_repeated_is_not_accused():
    assert named(measure(only("rail:b"), attempts=2)) == []


def test_noise_accuses_nobody():
    random = np.random.default_rng(0)
    for _ in range(40):
        result = measure(lambda *_: random.uniform(0.87, 1) * (0.5 if random.random() < 0.05 else 1))
        assert result.verdict == "pass"


def test_mpi_blames_no_rail_no_endpoint_and_no_hosts_memory():
    assert named(measure(only("n5/c"), transport="mpi")) == []
    assert named(measure(only("rail:b", share=0), transport="mpi")) == [("group:n[0-7]", "fail")]
    whole_node = only("n5/a", "n5/b", "n5/c", "n5/d", share=0)
    assert named(measure(whole_node, "leaf", "mpi")) == [("group:n[4-7]", "fail")]
    assert named(measure(only("n5/c"), "rows:8", "mpi")) == [("group:rows:8[2]", "fail")]


def test_groups_of_other_shapes_and_tiny_sizes_are_not_compared():
    assert named(measure(only("rows:12[2]"), "rows:12")) == []
    tiny = measure(only("rail:b"), size_bytes=1024)
    assert named(tiny) == []
    assert any("raise --size" in note for note in tiny.notes)


def test_wrong_elements_on_many_members_are_one_finding_that_suspects_them_all():
    spoilt = {"wrong": 4, "status": Status.CORRUPT, "detail": "rank 4, index 9: expected 1, found 2"}
    rows = (
        row("node:n1", (4, 5, 6, 7), wrong_endpoints=(4, 5, 6, 7), **spoilt),
        row("world", tuple(range(32)), wrong_endpoints=tuple(range(32)), **spoilt),
    )
    (finding,) = result_of([CollectiveRound(Key(), 0.0, rows)]).findings
    assert (finding.id, finding.confirmed) == ("corruption:n1/a", False)
    assert finding.candidates == ("n1/a", "n1/b", "n1/c", "n1/d")


def test_a_group_held_up_by_a_stopped_worker_adds_no_finding():
    stall = Notice("fail", "stall", "n1/a", "rank 4 stalled")
    rounds = [CollectiveRound(Key(), 0.0, (row("world", tuple(range(32)), 0),), (stall,))]
    assert named(result_of(rounds)) == [("stall:n1/a", "fail")]


def test_a_variant_that_nccl_refuses_is_no_fault_of_the_fabric():
    world = tuple(range(32))
    rows = (row("world", world), row("world", world, 0, variant="nvls"))
    result = result_of([CollectiveRound(Key(), 0.0, rows)])
    assert result.verdict == "incomplete"
    assert "variant nvls" in result.incomplete[0]


@pytest.mark.parametrize(
    ("logged", "level"),
    [
        ([{"NCCL_ALGO": "ring", "NCCL_BUFFSIZE": "16"}, {"NCCL_ALGO": "Ring"}], "note"),
        ([{"NCCL_ALGO": "Ring"}, {"NCCL_ALGO": "Ring"}], "incomplete"),
        ([{"NCCL_ALGO": "Ring", "NCCL_BUFFSIZE": "16"}, {"NCCL_ALGO": "Tree"}], "incomplete"),
    ],
)
def test_a_variant_is_proved_only_by_what_nccl_logged(logged, level):
    (variant,) = parse_variants("NCCL_ALGO=Ring+NCCL_BUFFSIZE=0x10")
    (notice,) = check_variant(variant, [[Teardown(True, variables=each) for each in logged]])
    assert notice.level == level
