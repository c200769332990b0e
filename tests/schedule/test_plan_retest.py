"""`topodiag plan retest`: another tool measures, and we say what to measure next."""

import json

import pytest

from topodiag.journal.records import Key
from topodiag.schedule.rounds import Round
from topodiag.simulate.faults import parse_fault
from topodiag.simulate.shapes import Shape
from topodiag.simulate.simulator import EXACT, Simulator
from topodiag.topology.fabric import Fabric
from topodiag.topology.write import dump_topology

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
