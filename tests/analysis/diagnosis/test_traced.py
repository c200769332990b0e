"""Steered diagnoses of modelled fabrics, whose switches hash and answer probes in all the ways that occur."""

import json
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.traced.trial import accusations, fabrics_of, run_trial
from topodiag.analysis.analyze import analyze
from topodiag.journal.codec import decode, encode
from topodiag.journal.reader import open_run
from topodiag.journal.records import STEERED, End, Key, PairRound, Run, StepEnd
from topodiag.journal.writer import save_run
from topodiag.runner.steered_plan import simulate_steered
from topodiag.runner.steps import simulate_diagnosis
from topodiag.simulate.faults import parse_fault
from topodiag.simulate.shapes import Shape, shape_for
from topodiag.simulate.simulator import EXACT, Simulator
from topodiag.topology.fabric import cable_name
from topodiag.topology.traceroutes import SILENT
from topodiag.transport.tracing import BURST, Pace

TWO_TIERS = Shape(8, 4, nodes_per_leaf=8, spines=8, links_per_spine=1)
PARALLEL = replace(TWO_TIERS, spines=4, links_per_spine=2)
THREE_TIERS = Shape(24, 2, nodes_per_leaf=4, spines=4, links_per_spine=1, leaves_per_pod=4, cores_per_spine=4)
CABLE = "cable:leaf1:12"
"""The fourth uplink of leaf1 in two tiers. Its upper end has the address 10.0.0.87."""


def trial(*faults, shape=TWO_TIERS, file="addresses", **how):
    real, given = fabrics_of(shape.build(), file)
    run, result, _ = run_trial(real, given, list(map(parse_fault, faults)), 1, **how)
    return run, result


def found(result):
    return [(f.id, f.direction, f.confirmed) for f in accusations(result)]


def rounds_of(run):
    return [record for record in run.records() if isinstance(record, PairRound)]


def was_hashed_too(run):
    return any(round_.role == "spine" and round_.source_ports is None for round_ in rounds_of(run))


@pytest.mark.parametrize("answering", ["entry", "exit", "loopback"])
@pytest.mark.parametrize("file", ["addresses", "cables"])
def test_a_healthy_fabric_is_verified_whole(file, answering):
    run, result = trial(file=file, answering=answering)
    assert (result.verdict, found(result), result.coverage.not_verified) == ("pass", [], ())
    assert not was_hashed_too(run)


@pytest.mark.parametrize("routing", ["ecmp", "ecmp-pair"])
@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (f"{CABLE}=80%", ("cable:leaf1:12 spine3:2", "both", True)),
        (f"{CABLE}=50%,rx", ("cable:leaf1:12 spine3:2", "rx", True)),
        (f"{CABLE}=dead", ("cable:leaf1:12 spine3:2", "both", True)),
        ("switch:spine1=50%", ("switch:spine1", None, True)),
        ("switch:spine1=dead", ("switch:spine1", None, True)),
        ("endpoint:gpu002/mlx5_1=50%,tx", ("endpoint:gpu002/mlx5_1", "tx", True)),
        ("endpoint:gpu002/mlx5_1=dead", ("endpoint:gpu002/mlx5_1", "both", True)),
    ],
)
def test_the_faulty_part_is_named_and_nothing_else(fault, finding, routing):
    assert found(trial(fault, routing=routing, answering="exit")[1]) == [finding]


@pytest.mark.parametrize("fault", ["cable:leaf5:7=dead", "cable:spine6:6=70%", "switch:spine1=50%"])
def test_in_three_tiers_too(fault):
    ((name, _, confirmed),) = found(trial(fault, shape=THREE_TIERS)[1])
    assert name.startswith(fault.partition("=")[0]) and confirmed


def test_probes_lost_below_a_spine_are_not_put_down_to_a_dead_cable_above_it():
    result = trial("cable:leaf5:7=dead", "cable:spine6:6=dead", shape=THREE_TIERS)[1]
    assert sorted(found(result)) == [
        ("cable:leaf5:7 spine6:2", "both", True),
        ("cable:spine6:6 core9:2", "both", True),
    ]


def test_several_dead_cables_are_no_outage_of_the_whole():
    result = trial(*(f"cable:{end}=dead" for end in ("leaf0:9", "leaf1:10", "leaf2:11", "leaf2:12")))[1]
    assert sorted(name.split()[0] for name, *_ in found(result)) == [
        f"cable:{end}" for end in ("leaf0:9", "leaf1:10", "leaf2:11", "leaf2:12")
    ]


SIXTEEN_LEAVES = replace(TWO_TIERS, nodes=32)


def test_many_half_rate_cables_that_could_pass_for_collisions_are_all_confirmed():
    faults = [f"cable:leaf{leaf}:{9 + (leaf + n) % 8}=50%,rx" for leaf in range(12) for n in range(3)]
    result = trial(*faults, shape=SIXTEEN_LEAVES)[1]
    assert [confirmed for *_, confirmed in found(result)] == [True] * 36


def test_one_flaky_cable_takes_the_confirmation_from_none_of_many_steady_ones():
    steady = [f"cable:leaf{leaf}:{9 + leaf % 8}=50%,tx" for leaf in range(16)]
    result = trial(*steady, "cable:leaf0:13=20%@50%", shape=SIXTEEN_LEAVES)[1]
    assert len(found(result)) == 17
    assert [name.split()[0] for name, _, confirmed in found(result) if not confirmed] == ["cable:leaf0:13"]


def test_no_two_flows_share_a_link_in_as_many_rounds_at_any_size():
    for gpus in (64, 512):
        real, given = fabrics_of(shape_for(gpus).build(), "addresses")
        run = simulate_steered(Simulator(real, world=EXACT), given)
        planned = [round_ for round_ in rounds_of(run) if round_.role in ("leaf", "spine")]
        assert len(planned) == 16
        assert all(np.allclose(round_.gbytes_per_s, 50) for round_ in planned)
        assert analyze(run).coverage.not_verified == ()


@pytest.mark.parametrize(
    ("file", "answering", "name"),
    [
        ("cables", "entry", "leaf1 10.0.0.87"),
        ("cables", "exit", "leaf1 10.0.0.87"),
        ("cables", "loopback", "leaf1 172.16.0.7"),
        ("hosts", "entry", "10.0.0.86 10.0.0.87"),
    ],
)
def test_a_hop_with_no_name_goes_by_its_address_and_marks_no_cable_as_weak(file, answering, name):
    result = trial(f"{CABLE}=50%", file=file, answering=answering)[1]
    assert found(result) == [(f"cable:{name}", "both", True)]
    assert all(tally.failed == 0 for tally in result.coverage.tallies)
    suspect = {
        c.a for c, status in zip(result.topology.cables, result.links.status, strict=True) if status > 1
    }
    assert suspect == ({"leaf1"} if file == "cables" else set())


def test_a_dead_spine_that_no_trace_names_confirms_no_leaf():
    result = trial("switch:spine1=dead", file="cables")[1]
    assert result.verdict == "fail" and not any(finding.confirmed for finding in result.findings)
    assert all(result.topology.name in (f.target, *f.candidates) for f in accusations(result))


def test_a_way_down_that_was_only_guessed_is_not_confirmed():
    result = trial(f"{CABLE}=50%,rx", file="cables", answering="exit")[1]
    assert found(result) == [("cable:leaf1 10.0.0.87", "rx", False)]


def test_parallel_cables_are_told_apart_only_by_the_port_of_entry():
    assert found(trial(f"{CABLE}=50%", shape=PARALLEL)[1]) == [("cable:leaf1:12 spine1:4", "both", True)]
    run, result = trial(f"{CABLE}=50%", shape=PARALLEL, answering="exit")
    (finding,) = accusations(result)
    assert {"leaf1:11 spine1:3", "leaf1:12 spine1:4"} <= set(finding.candidates) and not finding.confirmed
    assert was_hashed_too(run) and "look alike" in str(result.notes)
    assert not result.coverage.verified.cables.any()


@pytest.mark.parametrize(
    ("how", "note"),
    [
        ({"answering": "never"}, "silent, bridge or tunnel"),
        ({"routing": "adaptive"}, "traces were set aside"),
    ],
)
def test_useless_traces_leave_the_hashed_diagnosis_and_verify_no_cable(how, note):
    run, result = trial("endpoint:gpu002/mlx5_1=50%", **how)
    assert found(result) == [("endpoint:gpu002/mlx5_1", "both", True)]
    assert was_hashed_too(run) and note in str(result.notes)
    assert not result.coverage.verified.cables.any()


@pytest.mark.parametrize(("scatter", "confirmed"), [(0.04, True), (0.2, False)])
def test_a_slow_cable_whose_rate_varies_is_not_other_traffic(scatter, confirmed):
    class Lossy(Simulator):
        def measure(self, round_, key, time=0):
            record = super().measure(round_, key, time)
            rates = record.gbytes_per_s
            factors = np.exp(np.random.default_rng(key).normal(0, scatter, len(rates)))
            return replace(record, gbytes_per_s=np.where(rates < 20, rates * factors, rates))

    real, given = fabrics_of(TWO_TIERS.build(), "addresses")
    result = analyze(simulate_steered(Lossy(real, [parse_fault(f"{CABLE}=35%")]), given))
    assert (result.verdict, found(result)) == ("fail", [("cable:leaf1:12 spine3:2", "both", confirmed)])


class OtherHash(Simulator):
    """The switches also hash something that probes lack, such as the number of the queue pair."""

    def trace(self, routes):
        return replace(super().trace(replace(routes, port=routes.port - 1)), port=routes.port)


class Rerouting(OtherHash):
    """The switches hash anew after the first round."""

    measured = False

    def trace(self, routes):
        return super().trace(routes) if self.measured else Simulator.trace(self, routes)

    def measure(self, round_, key, time=0):
        self.measured = True
        return super().measure(round_, key, time)


class Spraying(Simulator):
    def trace(self, routes):
        return replace(super().trace(replace(routes, port=np.arange(len(routes)))), port=routes.port)


@pytest.mark.parametrize(
    ("switches", "note"), [(OtherHash, "otherwise than probes"), (Rerouting, "changed"), (Spraying, "spray")]
)
def test_traces_that_mislead_name_no_cable(switches, note):
    real, given = fabrics_of(TWO_TIERS.build(), "addresses")
    result = analyze(simulate_steered(switches(real, [parse_fault(f"{CABLE}=25%")]), given))
    assert {finding.id for finding in accusations(result)} <= {"uplinks:leaf1"}
    assert note in str(result.notes) and not result.coverage.verified.cables.any()


def test_a_host_under_another_leaf_than_the_file_says_is_not_steered():
    real, given = fabrics_of(TWO_TIERS.build(), "addresses")
    first, second, *rest = given.topology.cables
    swapped = replace(given.topology, cables=(replace(first, b=second.b), replace(second, b=first.b), *rest))
    result = analyze(simulate_steered(Simulator(real), type(given)(swapped)))
    assert "under another leaf" in str(result.notes)
    assert not any(finding.kind == "cable" for finding in result.findings)


@pytest.mark.parametrize(
    ("fault", "file", "name", "severity"),
    [
        (CABLE, "addresses", "uplinks:leaf1", "warn"),
        (CABLE, "cables", "uplinks:leaf1", "warn"),
        ("switch:spine1", "addresses", "switch:spine1", "fail"),
    ],
)
def test_uplinks_that_are_routed_around_are_reported(fault, file, name, severity):
    (finding,) = accusations(trial(f"{fault}=down", file=file)[1])
    assert (finding.id, finding.severity) == (name, severity)


def test_steered_rounds_beside_hashed_ones_name_the_cable_and_what_it_cost():
    real, given = fabrics_of(TWO_TIERS.build(), "addresses")
    simulator = Simulator(real, [parse_fault(f"{CABLE}=10%")], queue_pairs=8)
    hashed, steered = simulate_diagnosis(simulator), rounds_of(simulate_steered(simulator, given))
    assert [finding.id for finding in accusations(analyze(hashed))] == ["uplinks:leaf1"]

    def with_rounds(more):
        records = [next(iter(hashed.records())), *rounds_of(hashed), *more, StepEnd(0, 0, 0), End(0)]
        return analyze(Run(given.topology, lambda: records))

    result = with_rounds(steered)
    assert found(result) == [("cable:leaf1:12 spine3:2", "both", True)]
    evidence = " ".join(accusations(result)[0].evidence)
    assert "that could cross it got" in evidence and "It explains uplinks leaf1" in evidence
    weak = [cable_name(given, cable) for cable in np.flatnonzero(result.links.status > 1)]
    assert weak == ["leaf1:12 spine3:2"]
    assert with_rounds(steered[:5]).findings == analyze(hashed).findings  # they did not run to their end


@pytest.mark.parametrize("file", ["addresses", "cables", "hosts"])
def test_the_journal_rebuilds_the_verdict_and_only_a_traced_run_clears_it(file, cli, tmp_path):
    real, given = fabrics_of(TWO_TIERS.build(), file)
    run = simulate_steered(Simulator(real, [parse_fault(f"{CABLE}=50%")]), given, time=1e9)
    save_run(run, tmp_path / "bad")
    (finding,) = accusations(analyze(open_run(tmp_path / "bad")))
    assert found(analyze(run)) == [(finding.id, "both", True)]
    save_run(simulate_steered(Simulator(real), given, time=2e9), tmp_path / "traced")
    save_run(simulate_steered(Simulator(real, answering="never"), given, time=2e9), tmp_path / "hashed")
    for later, fixed in (("traced", [finding.id]), ("hashed", [])):
        compared = json.loads(cli("compare", tmp_path / "bad", tmp_path / later, "--json")[1])
        assert [each["id"] for each in compared["fixed"] if each["kind"] == "cable"] == fixed
    for name in ("report.html", "report.json", "worklist.csv"):
        assert cli("report", tmp_path / "bad", "--redact", "--out", tmp_path / name)[0] == 0
        assert "10.0.0." not in (tmp_path / name).read_text()


@pytest.mark.parametrize(
    "damage", [{"format": 2}, {"addresses": ["spine"]}, {"addresses": []}, {"src": [99]}]
)
def test_damaged_traces_are_a_damaged_line(damage):
    record = rounds_of(trial()[0])[0]
    assert record.key == Key(turn=STEERED) and (record.traces.answers != SILENT).all()
    stored = json.loads(encode(record))
    assert np.array_equal(decode(encode(record), 32).traces.answers, record.traces.answers)
    stored["traces"] |= damage
    with pytest.raises(ValueError):
        decode(json.dumps(stored).encode(), 32)


def test_probes_keep_within_what_a_linux_switch_answers():
    pace, tokens, before = Pace(), BURST, 0.0
    for now in (pace.take(0) for _ in range(30)):
        tokens, before = min(tokens + now - before, BURST) - 1, now
        assert tokens >= 0
    assert before < 26


def test_simulate_traces_on_request(cli):
    status, out, _ = cli("simulate", "--gpus", 64, "--trace", "--fault", "cable:leaf1:9=50%", "--json")
    assert status == 1 and json.loads(out)["findings"][0]["id"].startswith("cable:leaf1:9 ")
