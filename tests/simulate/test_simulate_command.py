"""`topodiag simulate`, as a user runs it."""

import json

import pytest

from topodiag.simulate.faults import Fault, choose_targets, parse_fault
from topodiag.simulate.shapes import Shape
from topodiag.topology.fabric import Fabric

POD = """\
version: 1
name: pod-a
nodes: gpu[001-016]
rails: [mlx5_0, mlx5_3]
speed: 400G
fabric: {routing: static, nodes_per_leaf: 8, spines: 4, links_per_spine: 2}
"""


def named(output):
    findings = json.loads(output)["findings"]
    return {finding["id"]: finding for finding in findings if finding["kind"] != "path"}


def test_with_no_arguments_a_healthy_cluster_passes_and_is_called_simulated(cli):
    status, out, _ = cli("simulate")
    assert status == 0
    assert out.startswith("Simulated")
    assert "1024 of 1024 endpoints" in out.replace(",", "")


def test_faults_are_named_with_their_direction_and_share(cli):
    faults = ["--fault", "endpoint:gpu007/mlx5_3=50%,tx", "--fault", "uplinks:leaf9=0.6"]
    status, out, _ = cli("simulate", "--gpus", 512, "--json", *faults)
    findings = named(out)
    assert status == 1
    assert json.loads(out)["transport"] == "simulated"
    assert set(findings) == {"endpoint:gpu007/mlx5_3", "uplinks:leaf9"}
    assert findings["endpoint:gpu007/mlx5_3"]["direction"] == "tx"
    assert findings["endpoint:gpu007/mlx5_3"]["ratio"] == pytest.approx(0.5, abs=0.03)


def test_a_fault_with_no_target_is_placed_by_the_seed_and_announced(cli):
    runs = [cli("simulate", "--gpus", 128, "--fault", "node", "--seed", seed, "--json") for seed in (1, 1, 2)]
    first, again, other = (next(iter(named(out))) for _, out, _ in runs)
    assert first == again != other
    assert f"{first}=50%" in runs[0][2]


@pytest.mark.parametrize(
    ("typed", "same_as"),
    [
        ("nic", "endpoint"),
        ("NIC:gpu007/mlx5_3=30%,tx", "endpoint:gpu007/mlx5_3=30%,tx"),
        ("host", "node"),
        ("host:gpu003", "node:gpu003"),
        ("leaf", "switch"),
        ("leaf:leaf2", "switch:leaf2"),
        ("spine:spine1=dead", "switch:spine1=dead"),
    ],
)
def test_a_fault_takes_the_names_that_people_type(cli, typed, same_as):
    one, other = (named(cli("simulate", "--gpus", 128, "--fault", f, "--json")[1]) for f in (typed, same_as))
    assert one
    assert one == other


@pytest.mark.parametrize("kind", ["leaf", "spine"])
def test_a_leaf_or_a_spine_is_chosen_in_its_own_tier(kind):
    fabric = Fabric(Shape(nodes=64, leaves_per_pod=4).build())
    assert "core0" in fabric.names
    chosen = {choose_targets(fabric, [parse_fault(kind)], seed)[0].target for seed in range(30)}
    assert len(chosen) > 1
    assert all(name.startswith(kind) for name in chosen)


def test_the_run_folder_gives_the_same_findings_and_holds_nothing_of_the_faults(cli, tmp_path):
    (tmp_path / "pod.yaml").write_text(POD)
    flags = ["--topology", tmp_path / "pod.yaml", "--fault", "node:gpu003", "--out", tmp_path / "run"]
    _, simulated, _ = cli("simulate", *flags, "--json")
    status, analysed, _ = cli("analyze", tmp_path / "run", "--json")
    assert status == 1
    assert named(analysed) == named(simulated)
    assert set(named(analysed)) == {"node:gpu003"}
    assert "gpu003" not in (tmp_path / "run" / "journal.jsonl").read_text()
    assert "simulated" in cli("analyze", tmp_path / "run")[1].lower()


@pytest.mark.parametrize(
    "fault",
    [
        Fault("rail"),
        Fault("node", "a:b", 0.125),
        Fault("endpoint", "n/0", 0, "rx"),
        Fault("uplink", "s", 0, down=True),
    ],
    ids=str,
)
def test_a_printed_fault_reads_back(fault):
    assert parse_fault(str(fault)) == fault


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fault gremlin", "choose from endpoint"),
        ("--fault node=50", "write 0.5, 50%"),
        ("--fault node=nan", "write 0.5, 50%"),
        ("--fault node=0.5,up", "KIND[:TARGET]"),
        ("--fault node=down,tx", "use =dead,tx"),
        ("--fault node:gpu07", "such as gpu"),
        ("--fault cluster:other", "such as simulated"),
        ("--fault uplinks:spine0", "such as leaf"),
        ("--fault spine:leaf0", "such as spine"),
        ("--fault leaf:spine0", "such as leaf"),
        ("--gpus 16 --layout top-of-rack --fault spine", "has no spine"),
        ("--gpus 16 --layout top-of-rack --fault uplink", "has no uplink"),
        ("--gpus 100", "do not fill nodes of 8"),
        ("--gpus 9999999", "to 262,144"),
        ("--gpus 8 --topology pod.yaml", "give only one"),
    ],
)
def test_a_mistake_gets_one_line_with_a_remedy(cli, flags, message):
    status, out, err = cli("simulate", *flags.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
