"""`topodiag plan`, and `plan retest`, where another tool measures and we say what to measure next."""

import json

import pytest

from topodiag.journal.records import Key
from topodiag.schedule.rounds import Round
from topodiag.simulate.faults import parse_fault
from topodiag.simulate.shapes import Shape
from topodiag.simulate.simulator import EXACT, Simulator
from topodiag.topology.fabric import Fabric
from topodiag.topology.write import dump_topology


@pytest.fixture
def pod(tmp_path):
    def write(nodes=4, spines=2):
        path = tmp_path / "pod.yaml"
        hosts = f"nodes: n[1-{nodes}]\nrails: [a, b]\nspeed: 400G"
        path.write_text(f"version: 1\nname: pod\n{hosts}\nfabric: {{spines: {spines}}}\n")
        return path

    return write


def rounds(cli, *argv):
    status, out, _ = cli("plan", *argv, "--json")
    assert status == 0
    return json.loads(out)["rounds"]


def test_with_ranks_the_members_are_numbers(cli):
    (only,) = rounds(cli, "bisection", "--ranks", 8)
    assert (only["mode"], only["pairs"]) == ("exchange", [[0, 5], [1, 4], [2, 7], [3, 6]])


@pytest.mark.parametrize(("spines", "partner", "crosses"), [(2, "n3/b", "spine"), (0, "n3/a", "leaf")])
def test_each_pair_says_what_it_crosses(cli, pod, spines, partner, crosses):
    (only,) = rounds(cli, "bisection", "--topology", pod(spines=spines))
    assert only["pairs"][0] == ["n1/a", partner]
    assert only["crosses"] == [crosses] * 4


def test_a_diagnosis_has_every_endpoint_send_and_receive(cli, pod):
    one_way = [
        pair
        for r in rounds(cli, "diagnose", "--topology", pod())
        if r["mode"] == "one-way"
        for pair in r["pairs"]
    ]
    assert (
        {src for src, _ in one_way}
        == {dst for _, dst in one_way}
        == {f"n{n}/{r}" for n in "1234" for r in "ab"}
    )


def test_a_small_plan_is_printed_whole(cli):
    _, out, _ = cli("plan", "bisection", "--ranks", 7)
    assert "7 of 7 endpoints" in out
    assert out.count("<->") == 4
    assert "not in the bisection bandwidth" in out


@pytest.mark.parametrize("flags", ["diagnose --ranks 8192", "bisection --ranks 200 --pairing all-pairs"])
def test_a_large_plan_is_cut_short_and_says_so(cli, flags):
    _, out, _ = cli("plan", *flags.split())
    assert len(out.splitlines()) < 200
    assert "--all or --json" in out


def test_all_lists_every_pair(cli):
    assert cli("plan", "bisection", "--ranks", 40, "--pairing", "all-pairs", "--all")[1].count("<->") == 780


def test_one_rank_has_no_partner(cli):
    assert "No partner for: 0" in cli("plan", "bisection", "--ranks", 1)[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("bisection", "give --topology FILE or --ranks N"),
        ("bisection --ranks 6 --pairing cross-rail", "multiple of 4"),
        ("bisection --ranks 8 --rounds 3", "--pairing random"),
        ("diagnose --ranks 8 --pairing halves", "leave out --pairing"),
        ("diagnose --ranks 0", "whole number"),
    ],
)
def test_a_mistake_gets_one_line_with_a_remedy(cli, flags, message):
    status, out, err = cli("plan", *flags.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


PODS = Shape(64, 2, "top-of-rack", 8, 4, 4, leaves_per_pod=2, links_per_core=4).build()


@pytest.mark.parametrize(("faults", "batches"), [([], 1), (["uplinks:leaf4=70%"], 2)])
def test_a_tool_that_follows_the_plans_drives_a_whole_diagnosis(cli, tmp_path, faults, batches):
    topology, csv = tmp_path / "pods.yaml", tmp_path / "m.csv"
    topology.write_text(dump_topology(PODS))
    tool, rows = Simulator(Fabric(PODS), list(map(parse_fault, faults)), EXACT), ["round,batch,src,dst,GB/s"]
    planned, batch, number = json.loads(cli("plan", "diagnose", "--topology", topology, "--json")[1]), 0, 0
    while planned["rounds"]:
        for round_ in planned["rounds"]:
            pairs = tuple((PODS.index[a], PODS.index[b]) for a, b in round_["pairs"])
            done = tool.measure(Round(round_["mode"], pairs, "imported"), Key(round=number))
            flows = zip(done.src, done.dst, done.gbytes_per_s, strict=True)
            rows += [f"{number},{batch},{PODS.labels[a]},{PODS.labels[b]},{rate:.3f}" for a, b, rate in flows]
            number += 1
        csv.write_text("\n".join(rows) + "\n")
        planned, batch = (
            json.loads(cli("plan", "retest", csv, "--topology", topology, "--json")[1]),
            batch + 1,
        )
    result = json.loads(cli("analyze", csv, "--topology", topology, "--json")[1])
    assert ([finding["id"] for finding in result["findings"]], batch) == (
        [f.partition("=")[0] for f in faults],
        batches,
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["retest"], "follow from measurements"),
        (["diagnose", "m.csv"], "takes no measurements"),
        (["retest", "m.csv", "--ranks", "4"], "leave out"),
    ],
)
def test_a_mistaken_line_says_what_to_give(cli, words, message):
    status, _, err = cli("plan", *words)
    assert status == 2 and message in err
