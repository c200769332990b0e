"""The audit with no plan, on fabrics that grew: it fails only what a clear pattern shows."""

import pytest

from tests.importers.wiring.exports import wired
from topodiag.topology.model import ConnectUplinks, Port
from topodiag.topology.summary import summarise

OLD = 12.5
HOSTS = [(f"gpu{leaf}{n}/mlx5_0", f"leaf{leaf}") for leaf in range(6) for n in range(4)]
UPLINKS = [(f"leaf{leaf}", f"spine{spine}") for leaf in range(6) for spine in range(3) for _ in range(2)]
CLOS = HOSTS + UPLINKS
ANNEX = [("admin1/mlx5_0", "annex1", OLD), *[("annex2", "annex1", OLD)] * 2]
ANNEX += [(f"old{n}/mlx5_0", "annex2", OLD) for n in range(6)]
GROWTH = {
    "an older annex on half of the leaves": ANNEX + [(f"leaf{n}", "annex1", OLD) for n in range(3)],
    "an older annex on most leaves": ANNEX + [(f"leaf{n}", "annex1", OLD) for n in range(5)],
    "a side switch": [(f"leaf{n}", "side") for n in range(3)],
    "empty border leaves with few uplinks": [(f"border{b}", f"spine{s}") for b in range(2) for s in range(3)],
    "empty border leaves with many": [(f"border{b}", f"spine{s}") for b in range(3) for s in range(3)] * 3,
    "an empty leaf": [("leaf6", f"spine{s}") for s in range(3)] * 2,
    "an older leaf": [(f"old{n}/mlx5_0", "leaf7", 25.0) for n in range(4)] + [("leaf7", "spine0", 25.0)],
    "a leaf on a pattern of its own": [(f"gpu9{n}/mlx5_0", "mgmt1") for n in range(4)]
    + [("mgmt1", "spine0")] * 6,
}


def severities(findings):
    return {name: finding["severity"] for name, finding in findings.items()}


def one_uplink(lower, upper):
    return ConnectUplinks(1, ((Port(lower), Port(upper)),), planned=False)


def less(cables, *lost):
    rest = list(cables)
    for cable in lost:
        rest.remove(cable)
    return rest


@pytest.mark.parametrize("growth", GROWTH)
def test_what_was_added_is_no_fault_and_hides_none(audit, growth):
    assert audit(wired(CLOS + GROWTH[growth])) == {}
    found = audit(wired(less(CLOS, ("leaf1", "spine2")) + GROWTH[growth]))
    assert severities(found) == {"uplinks:leaf1": "fail"}
    assert found["uplinks:leaf1"]["repair"] == one_uplink("leaf1", "spine2")


def test_a_slow_link_in_an_older_island_is_still_found(audit):
    island = [(f"old{n}/mlx5_0", "leaf7", 25.0 if n else OLD) for n in range(5)] + [("leaf7", "spine0", 25.0)]
    assert audit(wired(CLOS + island)).keys() == {"degraded:old0/mlx5_0"}


def test_slow_uplinks_do_not_make_a_leaf_an_older_one(audit):
    cables = [(*c, 25.0) for c in HOSTS] + [(*c, 25.0 if c[0] == "leaf2" else 50.0) for c in UPLINKS]
    assert list(severities(audit(wired(cables))).values()) == ["fail"] * 6


@pytest.mark.parametrize(
    "cables",
    [
        CLOS + [(f"leaf{n}", "spine3") for n in range(3)],
        less(CLOS, *(("leaf1", f"spine{s}") for s in range(3))),
        [(*cable, 25.0 if cable[1] == "spine1" else 50.0) for cable in CLOS],
    ],
    ids=["a spine half cabled", "half as many to every spine", "a spine that is slower throughout"],
)
def test_what_may_be_a_design_only_warns(audit, cables):
    assert set(severities(audit(wired(cables))).values()) == {"warn"}


@pytest.mark.parametrize(
    ("name", "nics", "speed"), [("big1", 4, 25.0), ("big1", 4, OLD), ("k4", 2, 25.0), ("k4", 4, 25.0)]
)
def test_a_host_with_no_peers_keeps_its_own_switch(audit, name, nics, speed):
    cables = [(f"k{n}/HCA-{r}", "edge1", OLD) for n in (1, 2, 3) for r in (1, 2)] + [("edge1", "edge2", OLD)]
    cables += [(f"{name}/HCA-{r}", "edge2", speed) for r in (1, 2)]
    cables += [(f"{name}/HCA-{r}", "edge1", OLD) for r in range(3, nics + 1)]
    assert audit(wired(cables)) == {}


def three_tiers(empty):
    edges = [f"edge{pod}{n}" for pod in "abc" for n in (1, 2)]
    cables = [(f"{edge}n{n}/mlx5_0", edge) for edge in edges if edge not in empty for n in (1, 2)]
    cables += [(edge, f"mid{edge[4]}{m}") for edge in edges for m in (1, 2)]
    return cables + [(f"mid{pod}{m}", f"top{m}{n}") for pod in "abc" for m in (1, 2) for n in (1, 2, 3)]


@pytest.mark.parametrize("empty", [[], ["edgec2"], ["edgeb1", "edgeb2"]])
def test_switches_with_no_hosts_keep_their_tier_and_hide_no_lost_cable(audit, empty):
    assert audit(wired(three_tiers(empty))) == {}
    faulty = wired(less(three_tiers(empty), ("midc1", "top13")))
    assert summarise(faulty)["switches_by_tier"] == [6, 6, 6]
    found = audit(faulty)
    assert severities(found) == {"uplinks:midc1": "warn"}
    assert found["uplinks:midc1"]["repair"] == one_uplink("midc1", "top13")


def test_the_core_over_one_pod_is_no_empty_leaf():
    cores = [(f"spine{s}", f"core{c}") for s in range(3) for c in range(2)]
    assert summarise(wired(CLOS + cores))["switches_by_tier"] == [6, 3, 2]
