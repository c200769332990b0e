"""`topodiag plan`, as a user runs it."""

import json

import pytest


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
