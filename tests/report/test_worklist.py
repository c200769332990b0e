"""One row of the work list is one job, with all that is needed to do it."""

import csv
import io
from dataclasses import replace

import pytest

from tests.importers.wiring.exports import wired
from tests.report.examples import SLOW, audit_of, pod, quantum_2, result_of, simulated, swapped, unplugged
from topodiag.analysis.analyze import analyze
from topodiag.analysis.audit.run import audit
from topodiag.analysis.result import Waiver
from topodiag.analysis.waivers import waive
from topodiag.core.findings import Finding
from topodiag.report.formats import render
from topodiag.report.redaction import redact
from topodiag.report.terminal import render_text
from topodiag.report.view import View
from topodiag.report.worklist import WorkList
from topodiag.topology.layout import assume_wiring
from topodiag.topology.model import BusBandwidth, Contract, Switch

FABRIC = quantum_2()


def rows_of(result, **choices):
    view = result if isinstance(result, View) else View(result, **choices)
    return list(csv.DictReader(io.StringIO(render(view, "csv"))))


def columns(result, *keys):
    return [tuple(row[key] for key in keys) for row in rows_of(result)]


def ends(result):
    return columns(result, "a", "a_port", "b", "b_port", "inferred")


def test_a_row_has_both_ends_of_the_cable_its_bandwidth_and_its_retest(faulty):
    (row,) = rows_of(faulty)
    places = [row[key] for key in ("a", "a_nic", "a_rack", "a_port", "b", "b_rack", "b_port")]
    assert places == [SLOW, "mlx5_1", "r2", "1", "leaf1", "net", "7"]
    assert (row["measured_gbytes_per_s"], row["action"]) == ("25.0", faulty.findings[0].action)
    assert "gpu007" in row["retest"]


def test_the_released_columns_keep_their_places(faulty):
    assert render(View(faulty), "csv").startswith(
        "finding,severity,confirmed,direction,a,a_rack,a_port,b,b_rack,b_port,label,"
        "measured_gbytes_per_s,expected_gbytes_per_s,action,retest,simulated,"
    )


def test_a_host_is_one_job_a_cable_is_listed_once_and_no_finding_is_dropped(healthy):
    findings = (
        Finding("node", "gpu001", "fail", "Slow.", "Reboot.", endpoints=(0, 1), cables=(0, 1)),
        Finding("endpoint", "gpu002/mlx5_0", "fail", "Slow.", "Clean.", endpoints=(2,), cables=(2,)),
        Finding("degraded", "gpu002/mlx5_0", "warn", "Narrow.", "Reseat.", endpoints=(2,)),
        Finding("missing", "leaf9:1", "fail", "Absent.", "Plug it in."),
    )
    assert columns(replace(healthy, findings=findings), "a", "a_port", "a_nic", "action") == [
        ("gpu001", "", "mlx5_0 mlx5_1", "Reboot."),
        ("gpu002/mlx5_0", "1", "mlx5_0", "Clean. Reseat."),
        ("leaf9", "1", "", "Plug it in."),
    ]


def test_a_fault_on_nvlink_sends_nobody_to_a_cable():
    result = simulated(64, "nvlink:gpu003/mlx5_2=0.4")
    assert columns(result, "a", "b", "cables") == [("gpu003/mlx5_2", "", "")]


@pytest.mark.parametrize(("kind", "cables"), [("uplinks", "32"), ("switch", "")])
def test_a_pooled_bandwidth_is_no_cables_own(kind, cables):
    result = simulated(256, f"{kind}:leaf3=0.5")
    (row,) = rows_of(result)
    assert (row["a"], row["cables"], row["measured_gbytes_per_s"]) == ("leaf3", cables, "")
    assert float(row["ratio"]) == pytest.approx(0.5, abs=0.05)
    assert row["retest"].startswith("# simulated: mpirun")


def test_a_bond_and_a_leafs_uplinks_are_each_one_row_with_their_ports():
    second = replace(FABRIC.cables[0], b_port="9")
    result = result_of(replace(FABRIC, cables=(*FABRIC.cables, second)))
    values = {"ratio": 0.5, "measured": 50.0, "expected": 100.0}
    findings = (
        Finding("endpoint", "dgx00/rail0", "fail", "Slow.", endpoints=(0,), **values),
        Finding("uplinks", "leaf2", "fail", "Slow.", **values),
    )
    assert columns(replace(result, findings=findings), "a_port", "b", "b_port", "measured_gbytes_per_s") == [
        ("", "leaf0", "1 9", ""),
        ("33 34 35 36 37 38 39 40", "spine[0-3]", "", ""),
    ]


def test_a_spine_and_one_cable_between_switches_have_a_retest():
    findings = (
        Finding("switch", "spine2", "fail", "Slow.", ratio=0.5, candidates=("spine2", "spine3")),
        Finding("cable", "leaf0:33 spine0:1", "fail", "Slow.", measured=25, expected=50, cables=(32,)),
    )
    spine, cable = rows_of(replace(result_of(FABRIC), findings=findings))
    assert (spine["a"], spine["candidates"]) == ("spine2", "spine2; spine3")
    assert (cable["a_cage"], cable["b"], cable["measured_gbytes_per_s"]) == ("IB1/17/1", "spine0", "25.0")
    hosts = ",".join(f"dgx{node:02}:4" for node in range(8))
    on_every_node = f"mpirun -n 32 -host {hosts} topodiag diagnose --transport nccl"
    assert (spine["retest"], cable["retest"]) == (on_every_node, f"{on_every_node} --collect")


def test_a_cable_that_was_not_measured_has_its_findings_bandwidth():
    finding = Finding(
        "degraded", "gpu008/mlx5_1", "fail", "Narrow.", measured=12.5, expected=50, endpoints=(15,)
    )
    (row,) = rows_of(replace(result_of(pod(), endpoints=range(12)), findings=(finding,)))
    assert (row["b"], row["measured_gbytes_per_s"], row["expected_gbytes_per_s"]) == ("leaf1", "12.5", "50.0")


@pytest.mark.parametrize("topology", [pod(), assume_wiring("pod", pod().endpoints)], ids=["known", "unknown"])
def test_a_slow_pair_is_one_row(topology):
    finding = Finding("path", "gpu001/mlx5_0 gpu002/mlx5_0", "fail", "Slow.", endpoints=(0, 2), cables=(0, 2))
    assert columns(replace(result_of(topology), findings=(finding,)), "a", "b") == [
        tuple(finding.target.split())
    ]


def test_real_logs_give_a_row_for_each_bad_pair_and_name_no_nic(faulty17):
    assert columns(faulty17, "a_nic", "b_nic", "cables") == 13 * [("", "", "")]
    assert all(row["b"] and row["retest"].startswith("mpirun") for row in rows_of(faulty17))


def test_no_cell_is_a_formula(hostile):
    cells = [cell for row in rows_of(hostile) for cell in row.values()]
    assert "'=1+1/mlx5_0" in cells
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@")) or not cell.isprintable()]


@pytest.mark.parametrize(
    ("one", "other", "plan"),
    [
        ("dgx01/rail0", "dgx01/rail1", None),
        ("dgx01/rail0", "dgx01/rail1", FABRIC),
        ("dgx01/rail0", "dgx06/rail3", FABRIC),
        ("leaf1:33", "leaf6:40", FABRIC),
    ],
)
def test_a_swap_is_one_job_however_it_is_reported(one, other, plan):
    result = audit_of(swapped(FABRIC, one, other), plan)
    (row,) = rows_of(result)
    assert row["finding"] == f"miswired:{one}; miswired:{other}"
    assert row["action"].startswith("Swap two cables, once")
    assert ("at the host" in row["action"]) == (one[:5] == other[:5])
    assert row["retest"].endswith("topology audit after.txt" + (" --against PLAN" if plan else ""))
    assert len(rows_of(result, only_findings=(1,))) == len(rows_of(redact(View(result)))) == 1
    for text in render_text(result), render(View(result), "markdown"):
        assert text.count("no action: the swap") == 1


@pytest.mark.parametrize("rails, waived", [([0], "no"), ([1], "no"), ([0, 1], "yes")])
def test_a_swap_is_waived_only_with_both_its_halves(rails, waived):
    result = audit_of(swapped(FABRIC, "dgx01/rail0", "dgx01/rail1"), FABRIC)
    (row,) = rows_of(waive(result, [Waiver(f"miswired:dgx01/rail{rail}", "accepted") for rail in rails]))
    assert row["waived"] == waived


def test_two_swaps_between_the_same_leaves_are_two_jobs():
    built = swapped(swapped(FABRIC, "dgx01/rail0", "dgx01/rail1"), "dgx02/rail0", "dgx02/rail1")
    assert columns(audit_of(built, FABRIC), "a", "a_nic") == [
        ("dgx01/rail0", "mlx5_0"),
        ("dgx02/rail0", "mlx5_0"),
    ]


def test_each_missing_uplink_is_a_row_on_the_ports_that_the_pattern_or_the_plan_gives():
    built = unplugged(FABRIC, "leaf2:34", "leaf2:39", "leaf2:40")
    places = [("leaf2", "34", "spine0", "6"), ("leaf2", "39", "spine3", "5"), ("leaf2", "40", "spine3", "6")]
    assert ends(audit_of(built)) == [(*place, "yes") for place in places]
    assert ends(audit_of(built, FABRIC)) == [(*place, "no") for place in places]


def test_more_missing_uplinks_than_a_finding_names_are_all_listed():
    fabric = quantum_2(spines=6)
    built = unplugged(fabric, *(f"leaf2:{port}" for port in range(33, 44)))
    for plan in None, fabric:
        assert [row[1] for row in ends(audit_of(built, plan))] == [str(port) for port in range(33, 44)]


def with_other_spine_names(topology):
    def renamed(name):
        return name.replace("spine", "core")

    switches = tuple(Switch(renamed(switch.name)) for switch in topology.switches)
    cables = tuple(replace(cable, b=renamed(cable.b)) for cable in topology.cables)
    return replace(topology, switches=switches, cables=cables)


def test_a_plan_gives_the_ports_of_any_number_of_missing_uplinks():
    plan = quantum_2(leaves=4, spines=6)
    ports = [str(port) for port in range(33, 43)]
    built = unplugged(plan, *(f"leaf{leaf}:{port}" for leaf in range(4) for port in ports))
    assert columns(audit_of(built, plan), "a_port", "inferred") == 4 * [(port, "no") for port in ports]


def test_spines_that_the_plan_names_otherwise_are_not_taken_for_one():
    result = audit_of(unplugged(FABRIC, "leaf1:39", "leaf2:37", "leaf4:35"), with_other_spine_names(FABRIC))
    assert ends(result) == [
        ("leaf1", "39", "spine3", "3", "yes"),
        ("leaf2", "37", "spine2", "5", "yes"),
        ("leaf4", "35", "spine1", "9", "yes"),
    ]
    assert WorkList(View(result)).first_look is None


@pytest.mark.parametrize("plan", [None, FABRIC], ids=["pattern", "plan"])
@pytest.mark.parametrize("words", ["", "it is swapped with dgx02/rail0", "the missing 5 cables: 5 to spine1"])
def test_rewording_a_finding_changes_no_job(plan, words):
    built = unplugged(swapped(FABRIC, "dgx01/rail0", "dgx01/rail1"), "leaf2:34", "leaf2:39")
    run = audit(built, plan)
    launch, record, end = run.records()
    notices = tuple(replace(notice, message=words, action=words) for notice in record.notices)
    reworded = replace(run, records=lambda: [launch, replace(record, notices=notices), end])
    assert len(rows_of(analyze(run))) == 3
    assert rows_of(analyze(reworded)) == rows_of(analyze(run))


def test_uplinks_to_a_side_switch_do_not_add_to_the_missing_ones():
    side = [(f"leaf{n}", "side") for n in range(3)] * 2
    hosts = [(f"gpu{leaf}{n}/mlx5_0", f"leaf{leaf}") for leaf in range(6) for n in range(4)]
    uplinks = [(f"leaf{leaf}", f"spine{spine}") for leaf in range(6) for spine in range(3)]
    uplinks.remove(("leaf1", "spine2"))
    assert columns(audit_of(wired(hosts + uplinks + side)), "a", "b") == [("leaf1", "spine2")]


def test_no_port_is_guessed_where_the_leaves_share_no_pattern():
    def moved(cable):
        return replace(cable, a_port=str(int(cable.a_port) + 8 * int(cable.a[4:])), b_port=None)

    built = unplugged(FABRIC, "leaf2:34")
    built = replace(built, cables=tuple(c if "/" in c.a else moved(c) for c in built.cables))
    assert ends(audit_of(built)) == [("leaf2", "", "spine0", "", "yes")]


def test_a_spine_is_named_first_only_if_many_missing_uplinks_lead_to_it():
    def advice(*ports):
        return [
            "Look at spine3 first" in action
            for (action,) in columns(audit_of(unplugged(FABRIC, *ports)), "action")
        ]

    assert advice("leaf1:39", "leaf2:40", "leaf4:39", "leaf5:33") == [True, True, True, False]
    assert advice("leaf1:39", "leaf1:40") == [False, False]
    assert advice("leaf1:39", "leaf2:37", "leaf4:35", "leaf5:33") == 4 * [False]


@pytest.mark.parametrize(
    ("model", "lanes", "cage"), [("MQM9700", 4, "IB1/17/2"), ("MQM8700", 4, ""), ("MQM9700", 2, "")]
)
def test_a_cage_is_given_only_where_the_model_and_its_numbering_are_certain(model, lanes, cage):
    switches = tuple(replace(s, description=f"MF0;{s.name}:{model}/U1") for s in FABRIC.switches)
    fabric = replace(FABRIC, switches=switches, cables=tuple(replace(c, lanes=lanes) for c in FABRIC.cables))
    assert columns(audit_of(unplugged(fabric, "leaf2:34")), "a_cage") == [(cage,)]


def test_the_real_fabrics_list(dgx):
    rows = rows_of(dgx)
    (swap,) = (row for row in rows if "miswired" in row["finding"])
    assert (swap["a"], swap["b_port"], swap["b_cage"]) == ("b08-p1-dgx-08-c01/HCA-5", "1", "IB1/1/1")
    assert "mlx5_4" in swap["a_nic"]
    uplinks = [row for row in rows if row["finding"].startswith("uplinks")]
    assert [row["a_port"] for row in uplinks if row["a"] == "A09-P1-IBLEAF-02-03"] == ["34", "43", "44"]
    assert [bool(row["a_port"] and row["b_port"]) and row["inferred"] for row in uplinks] == 26 * ["yes"]
    assert all(row["retest"] for row in rows)
    assert "Look at A10-P1-IBSPINE-04 first: 10 of the 26" in render(View(dgx), "markdown")


def test_a_term_of_the_contract_is_retested_by_the_command_that_measures_it(healthy):
    contract = Contract(100, (BusBandwidth("all_reduce", "rows:2", 90),))
    findings = tuple(
        Finding("contract", name, "fail", "Short.")
        for name in ("bisection", "all_reduce rows:2", "line share")
    )
    result = replace(healthy, topology=replace(healthy.topology, contract=contract), findings=findings)
    for view in View(result), redact(View(result)):
        bisection, collective, line_share = (row["retest"] for row in rows_of(view))
        assert "topodiag bisection" in bisection and "topodiag diagnose" in line_share
        assert "collectives --ops=all_reduce --groups=rows:2" in collective
