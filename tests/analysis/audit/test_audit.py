"""`topology audit`, on fabrics with planted cabling faults."""

import json
import random
from dataclasses import replace

import pytest

from tests.importers.wiring import exports
from tests.importers.wiring.exports import fabric, wired
from topodiag.topology.model import Port, Swap
from topodiag.topology.write import dump_topology

POD = fabric(nodes=16, rails=4, nodes_per_leaf=4, spines=3)
RACKS = fabric(nodes=16, rails=4, nodes_per_leaf=4, spines=3, arrangement="top-of-rack")


def find(topology, a, b=None):
    return next(i for i, cable in enumerate(topology.cables) if cable.a == a and b in (None, cable.b))


def change(topology, i, **fields):
    cables = list(topology.cables)
    cables[i] = replace(cables[i], **fields)
    return replace(topology, cables=tuple(cables))


def swap(topology, i, j):
    one, other = topology.cables[i], topology.cables[j]
    return change(change(topology, i, b=other.b, b_port=other.b_port), j, b=one.b, b_port=one.b_port)


def without(topology, lost):
    return replace(topology, cables=tuple(cable for cable in topology.cables if not lost(cable)))


@pytest.fixture(params=["pattern", "cut sheet", "layout"])
def either(request, audit):
    """Audit against the fabric's own pattern, a plan with ports, or a plan with none."""

    def run(faulty, healthy=POD, **more):
        plain = [replace(c, a_port=None, b_port=None, lanes=None) for c in healthy.cables]
        plans = {
            "cut sheet": exports.cut_sheet(healthy),
            "layout": dump_topology(replace(healthy, cables=tuple(plain))),
        }
        return audit(faulty, plans.get(request.param), **more)

    return run


@pytest.mark.parametrize("seed", range(10))
def test_a_healthy_fabric_of_any_shape_has_no_findings(either, seed):
    rng = random.Random(seed)
    shape = rng.randint(2, 19), rng.randint(1, 4), rng.randint(1, 8), rng.randint(0, 3), rng.randint(1, 2)
    healthy = fabric(*shape, rng.choice(["rail-optimized", "top-of-rack"]))
    assert either(healthy, healthy) == {}


@pytest.mark.parametrize(
    ("healthy", "one", "other"),
    [
        (POD, "gpu002/mlx5_0", "gpu002/mlx5_3"),
        (POD, "gpu004/mlx5_1", "gpu005/mlx5_1"),
        (RACKS, "gpu004/mlx5_1", "gpu009/mlx5_2"),
        (fabric(4, 2), "gpu001/mlx5_0", "gpu001/mlx5_1"),
        (fabric(8, 2), "gpu004/mlx5_0", "gpu005/mlx5_0"),
        (fabric(16, 2, 4, arrangement="top-of-rack"), "gpu002/mlx5_1", "gpu014/mlx5_0"),
        (fabric(3, 2, 3), "gpu002/mlx5_1", "gpu003/mlx5_0"),
        (fabric(8, 2, 4, arrangement="top-of-rack"), "gpu001/mlx5_1", "gpu005/mlx5_1"),
        (fabric(8, 2, 4, arrangement="top-of-rack"), "gpu004/mlx5_1", "gpu008/mlx5_0"),
        (fabric(3, 8), "gpu001/mlx5_4", "gpu003/mlx5_2"),
        (fabric(8, 4, 2, arrangement="top-of-rack"), "gpu001/mlx5_0", "gpu008/mlx5_0"),
    ],
)
def test_two_swapped_cables_name_each_other(either, healthy, one, other):
    found = either(swap(healthy, find(healthy, one), find(healthy, other)), healthy)
    assert found.keys() == {f"miswired:{one}", f"miswired:{other}"}
    assert found[f"miswired:{one}"]["repair"] == Swap(Port(one), Port(other))
    assert found[f"miswired:{other}"]["repair"] == Swap(Port(other), Port(one))
    assert other in found[f"miswired:{one}"]["summary"]
    assert found[f"miswired:{one}"]["action"].startswith("swap")


def test_a_misplaced_cable_is_told_where_to_go(either):
    found = either(change(POD, find(POD, "gpu006/mlx5_2"), b="leaf0", b_port="40"))
    assert found.keys() == {"miswired:gpu006/mlx5_2"}
    assert "from leaf0 port 40 to leaf6" in found["miswired:gpu006/mlx5_2"]["action"]


def test_a_swap_shows_on_hosts_that_name_their_nics_differently(either):
    names = {f"gpu{n:03}/mlx5_{r}": f"gpu{n:03} HCA-{r + 1}" for n in range(1, 5) for r in range(4)}
    found = either(swap(POD, 0, 1), describe=names)
    assert found.keys() == {"miswired:gpu001/mlx5_0", "miswired:gpu001/mlx5_1"}
    found = either(swap(POD, 0, find(POD, "gpu009/mlx5_2")), describe=names)
    assert found.keys() == {"miswired:gpu001/mlx5_0", "miswired:gpu009/mlx5_2"}


def test_narrow_and_slow_links_are_degraded(either):
    faulty = change(POD, find(POD, "gpu003/mlx5_1"), gbytes_per_s=25.0, lanes=2)
    found = either(change(faulty, find(POD, "leaf2", "spine1"), gbytes_per_s=12.5))
    assert {key: f["ratio"] for key, f in found.items()} == {
        "degraded:gpu003/mlx5_1": 0.5,
        "degraded:leaf2:7": 0.25,
    }


def test_absent_cables_and_switches_are_each_one_finding(either):
    lost = {find(POD, "gpu003/mlx5_1"), find(POD, "leaf9", "spine1")}
    cables = tuple(cable for i, cable in enumerate(POD.cables) if i not in lost)
    found = either(without(replace(POD, cables=cables), lambda cable: "leaf14" in (cable.a, cable.b)))
    assert sorted(key.partition(":")[0] for key in found) == ["missing", "missing", "uplinks"]
    assert "leaf1" in found["missing:gpu003/mlx5_1"]["action"]
    assert [upper.device for _, upper in found["uplinks:leaf9"]["repair"].cables] == ["spine1"]
    assert "spine1" in found["uplinks:leaf9"]["action"]


def test_an_uplink_on_the_wrong_spine_is_miswired(either):
    found = either(change(POD, find(POD, "leaf2", "spine1") + 1, b="spine2", b_port="60"))
    assert [(f["kind"], f["target"].partition(":")[0]) for f in found.values()] == [("miswired", "leaf2")]
    assert "to spine1" in next(iter(found.values()))["action"]


def test_a_leaf_with_no_uplinks_at_all_is_found(either):
    assert either(without(POD, lambda cable: cable.a == "leaf5")).keys() == {"uplinks:leaf5"}


def test_unplugged_endpoints_of_a_yaml_file_are_missing(either):
    found = either(without(POD, lambda cable: cable.a == "gpu007/mlx5_3"), export=dump_topology)
    assert found.keys() == {"missing:gpu007/mlx5_3"}


def test_designs_that_only_look_like_faults_pass(audit):
    def at(speed, chosen):
        return replace(
            POD, cables=tuple(replace(c, gbytes_per_s=speed) if chosen(c) else c for c in POD.cables)
        )

    older_unit = {"leaf0", "leaf1", "leaf2", "leaf3"}
    assert audit(at(25.0, lambda cable: "/" in cable.a)) == {}
    assert audit(at(25.0, lambda cable: "/" not in cable.a)) == {}
    assert audit(at(25.0, lambda cable: cable.a.endswith("mlx5_3"))) == {}
    assert audit(at(25.0, lambda cable: {cable.a, cable.b} & older_unit)) == {}


PLAIN = [(cable.a, cable.b) for cable in POD.cables]
STORAGE = [(f"oss{n}/mlx5_0", "store") for n in range(8)] + [("store", f"spine{s}") for s in range(3)]
SAME_NAMES = [(f"gpu{n}/mlx5_0", f"leaf{n % 4}") for n in range(100, 105)]
PORT_BY_PORT = [(f"n{n:02}/mlx5_{r}", f"leaf{(4 * n + r) // 18}") for n in range(18) for r in range(4)]
UNEVEN = [(f"n{n}/mlx5_0", f"leaf{n}") for n in range(8)]
UNEVEN += [(f"leaf{n}", f"spine{(n // 6 + u) % 2}") for n in range(8) for u in range(3)]
EITHER_NIC = [(f"n{n}/{nic}", "leaf") for n, nic in [(1, "ib0"), (2, "ib0"), (3, "ib1"), (4, "ib1")]]
EITHER_NIC += [("n5/ib0", "leaf"), ("n5/ib1", "leaf")]


@pytest.mark.parametrize("cables", [PLAIN + STORAGE, PLAIN + SAME_NAMES, PORT_BY_PORT, UNEVEN, EITHER_NIC])
def test_irregular_designs_are_not_accused(audit, cables):
    assert audit(wired(cables)) == {}


def test_one_against_one_accuses_nobody_and_is_said(cli, saved):
    status, out, _ = cli("topology", "audit", saved(exports.ibnetdiscover(swap(fabric(8, 4, 2), 0, 1))))
    assert status == 0
    assert "only a plan can say who is right" in out


@pytest.mark.parametrize("seed", range(5))
def test_hosts_cabled_in_no_order_are_not_accused(audit, seed):
    rng, jumbled = random.Random(seed), fabric(24, 4, 24)
    for first in range(0, 96, 4):
        for i in range(3):
            jumbled = swap(jumbled, first + i, first + rng.randrange(i, 4))
    assert audit(jumbled) == {}


def test_the_same_swap_on_many_hosts_is_still_found(audit):
    faulty = fabric(16, 4, 16)
    for first in range(0, 24, 4):
        faulty = swap(faulty, first, first + 1)
    assert audit(faulty).keys() == {f"miswired:gpu00{n}/mlx5_{r}" for n in range(1, 7) for r in range(2)}


def test_a_management_host_on_a_spine_is_no_fault(audit):
    extended = fabric(nodes=17, rails=4, nodes_per_leaf=17, spines=3)
    extended = without(extended, lambda cable: cable.a.startswith("gpu017") and cable.a[-1] != "0")
    extended = change(extended, find(extended, "gpu017/mlx5_0"), b="spine0", b_port="60")
    assert audit(extended, describe={"gpu017/mlx5_0": "ufm1 mlx5_0"}) == {}


def test_only_a_plan_shows_what_is_absent_or_slow_everywhere(audit):
    faulty = without(POD, lambda cable: cable.b == "spine2" or cable.a.startswith("gpu016"))
    assert audit(faulty) == {}
    assert audit(faulty, exports.dot(POD)).keys() == {"missing:spine2", "missing:gpu016"}
    slow = replace(POD, cables=tuple(replace(cable, gbytes_per_s=25.0) for cable in POD.cables))
    assert audit(change(slow, 0, lanes=1, gbytes_per_s=12.5), exports.dot(POD)).keys() == {
        "cluster:pod",
        "degraded:gpu001/mlx5_0",
    }


def test_an_unnamed_adapter_on_its_planned_port_is_not_missing(audit):
    names = {"gpu002/mlx5_0": "MT4129 ConnectX7   Mellanox Technologies", "gpu003/mlx5_1": "localhost mlx5_1"}
    assert audit(POD, exports.cut_sheet(POD), names) == {}
    assert audit(POD, exports.cut_sheet(POD), dict.fromkeys(POD.labels, names["gpu002/mlx5_0"])) == {}


def test_the_right_leaf_on_the_wrong_port_only_warns(audit):
    found = audit(swap(POD, find(POD, "gpu001/mlx5_0"), find(POD, "gpu002/mlx5_0")), exports.cut_sheet(POD))
    assert [finding["severity"] for finding in found.values()] == ["warn", "warn"]


def test_a_layout_is_matched_to_the_sites_own_switch_names(audit):
    plan = "nodes: gpu[001-016]\nrails: 4\nspeed: NDR\n"
    plan += "fabric: {nodes_per_leaf: 4, spines: 3, links_per_spine: 2}"
    names = {f"leaf{i}": f"leaf{i + 1}" for i in range(16)} | {f"spine{i}": f"core-{i}" for i in range(3)}
    assert audit(POD, plan, names) == {}
    faulty = without(swap(POD, 0, 1), lambda cable: (cable.a, cable.a_port) == ("leaf9", "5"))
    assert audit(faulty, plan, names).keys() == {
        "miswired:gpu001/mlx5_0",
        "miswired:gpu001/mlx5_1",
        "uplinks:leaf10",
    }


@pytest.mark.parametrize("healthy", [POD, RACKS])
@pytest.mark.parametrize("export", [exports.slurm_conf, exports.host_file])
def test_a_plan_with_no_rails_shows_absent_nodes(audit, healthy, export):
    found = audit(without(healthy, lambda cable: cable.a.startswith("gpu016")), export(healthy))
    assert found.keys() == {"missing:gpu016"}


def test_rails_that_a_slurm_plan_cannot_name_are_held_to_the_pattern(audit):
    plan = "".join(f"SwitchName=su{i} Nodes=gpu[{4 * i + 1:03}-{4 * i + 4:03}]\n" for i in range(4))
    assert audit(swap(POD, 2, 3), plan).keys() == {"miswired:gpu001/mlx5_2", "miswired:gpu001/mlx5_3"}


def test_a_plan_of_switches_alone_checks_their_cables_and_the_pattern_the_rest(audit, cli, saved):
    plan = exports.cut_sheet(without(POD, lambda cable: "/" in cable.a)).upper()
    assert audit(POD, plan) == {}
    faulty = without(swap(POD, 0, 1), lambda cable: cable.b == "spine2")
    assert audit(faulty, plan).keys() == {
        "missing:SPINE2",
        "miswired:gpu001/mlx5_0",
        "miswired:gpu001/mlx5_1",
    }
    shown = json.loads(cli("topology", "show", saved(plan, "plan"), "--json")[1])
    assert (shown["nodes"], shown["switches"], shown["cables"]) == (0, 19, 96)
    other = saved(plan.replace("LEAF", "TOR"), "plan")
    assert cli("topology", "audit", saved(exports.ibnetdiscover(POD)), "--against", other)[0] == 2


def test_an_audit_says_what_it_compared_with(cli, saved):
    path = saved(exports.ibnetdiscover(POD))
    assert "prevailing pattern" in cli("topology", "audit", path)[1]
    assert "with the plan" in cli("topology", "audit", path, "--against", path)[1]


def test_nothing_to_compare_is_never_a_pass(cli, saved):
    text = exports.ibnetdiscover(POD)
    assert cli("topology", "audit", saved(exports.host_file(POD)))[0] == 2
    assert cli("topology", "audit", saved(text), "--against", saved("other1\n", "plan"))[0] == 2
    assert cli("topology", "audit", saved(text[: text.rindex("vendid")]))[0] == 3


def test_an_audit_is_a_run_like_any_other(cli, saved, tmp_path):
    path = saved(exports.iblinkinfo(change(POD, find(POD, "leaf2", "spine1"), gbytes_per_s=12.5)))
    status, out, _ = cli("topology", "audit", path, "--json", "--out", tmp_path / "run")
    again = cli("analyze", tmp_path / "run", "--json")
    assert (status, json.loads(out)["findings"]) == (again[0], json.loads(again[1])["findings"])
    assert [(k["a"], k["b"]) for k in json.loads(out)["links"] if k["status"] == "weak"] == [
        ("leaf2", "spine1")
    ]
    cli("report", tmp_path / "run", "--format", "csv", "-o", tmp_path / "work.csv")
    assert "spine1" in (tmp_path / "work.csv").read_text()


@pytest.mark.parametrize(
    ("name", "degraded"),
    [
        ("ibnetdiscover/topograph-dgx-ndr.out", []),
        ("iblinkinfo/iblinkinfo-default.txt", ["a08-p1-dgx-04-c03/HCA-6", "A09-P1-IBLEAF-04-04:35"]),
        ("iblinkinfo/iblinkinfo-line.txt", ["a08-p1-dgx-04-c03/HCA-6", "A09-P1-IBLEAF-04-04:35"]),
    ],
)
def test_the_public_dgx_fabric(cli, samples, name, degraded):
    findings = json.loads(cli("topology", "audit", samples / name, "--json")[1])["findings"]

    def targets(kind):
        return [finding["target"] for finding in findings if finding["kind"] == kind]

    assert targets("miswired") == ["b08-p1-dgx-08-c01/HCA-5", "b08-p1-dgx-08-c01/HCA-6"]
    assert targets("missing") == ["A09-P1-IBLEAF-03-01"]
    assert len(targets("uplinks")) == 12
    assert targets("degraded") == degraded
