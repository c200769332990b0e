"""Burn-in and repair with real packets."""

import json
import random
import re
import shlex
import time

import pytest

from tests.launching import TOPODIAG
from tests.measuring import command, failures, verdict
from topodiag.analysis.analyze import analyze
from topodiag.analysis.repair import retest_command
from topodiag.journal.reader import open_run
from topodiag.journal.records import End, Key, Launch, PairRound, StepEnd
from topodiag.runner.steps import run_plan
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.schedule.pairings import bisection_rounds
from topodiag.topology.fabric import Fabric

LOAD = "size: 2M, iters: 2"
BAD = "node1/rail1"


def burnin(fabric, cycles, *steps, described=True):
    """Write a suite beside the fabric's topology; return the command that runs it into `run`."""
    suite = fabric.folder / "suite.yaml"
    lines = [f"topology: {fabric.topology}" * described, f"cycles: {cycles}", "steps:"]
    suite.write_text("\n".join(lines + [f"  - {step}: {{{LOAD}}}" for step in steps]))
    return command("burnin", "tcp", suite, "--out", fabric.folder / "run")


def journal(fabric):
    """Return the whole lines written so far."""
    path = fabric.folder / "run" / "journal.jsonl"
    return path.read_text().rpartition("\n")[0] if path.exists() else ""


def wait_for(job, fabric, record, count):
    job.wait_until(lambda: journal(fabric).count(f'"record":"{record}"') >= count, timeout=120)


def test_a_flapping_link_is_reported_as_intermittent(lab):
    fabric = lab(nodes=4, rails=2, spines=2, uplink_mbit=400)
    job = fabric.start(burnin(fabric, 5, "diagnose"))
    wait_for(job, fabric, "step-end", 1)
    began = time.time()
    fabric.set_rate(BAD, "leaf1", 50)
    wait_for(job, fabric, "step-end", 2)
    fabric.set_rate(BAD, "leaf1", 100)
    ended = time.time()
    result = verdict(job.finish(), 1)
    assert failures(result) == [("endpoint", BAD)]
    assert result["findings"][0]["intermittent"] is True
    finding = analyze(open_run(fabric.folder / "run")).findings[0]
    assert all(began - 1 < seen < ended + 1 for seen in finding.times) and finding.times


def test_a_link_repaired_and_retested_with_the_printed_command_shows_as_fixed(lab, cli):
    fabric = lab(nodes=6, rails=2, spines=2, uplink_mbit=400)
    before, unrepaired, after = (fabric.folder / name for name in ("before", "unrepaired", "after"))
    load = ("--size", "2M", "--iters", "2")
    fabric.set_rate(BAD, "leaf1", 50)
    verdict(fabric.run(command("diagnose", "tcp", "--topology", fabric.topology, "--out", before, *load)), 1)
    _, _, ranks, _, hosts, _, *arguments = shlex.split(retest_command(analyze(open_run(before))))
    nodes = [int(host.partition(":")[0].removeprefix("node")) for host in hosts.split(",")]
    assert (ranks, len(nodes), 1 in nodes) == ("8", 4, True)

    def retest(folder):
        fabric.run([*TOPODIAG, *arguments, "--out", folder], nodes=nodes)
        status, out, _ = cli("compare", before, folder, "--json")
        document = json.loads(out)
        return status, [
            key for key in ("fixed", "still_bad") for row in document[key] if row["target"] == BAD
        ]

    assert retest(unrepaired) == (1, ["still_bad"])
    fabric.set_rate(BAD, "leaf1", 100)
    assert retest(after) == (0, ["fixed"])


def test_a_burn_in_killed_at_20_random_moments_ends_with_every_round_exactly_once(lab):
    fabric, rng, cycles = lab(nodes=4, rails=1, spines=1), random.Random(4), 3
    fabric.set_rate("node1/rail0", "leaf0", 50)  # so that kills also fall among retests
    line = [*burnin(fabric, cycles, "diagnose", "bisection"), "--resume"]
    (fabric.folder / "run").mkdir()
    for kill in range(20):
        kept = journal(fabric)
        job = fabric.start(line)
        if kill % 4:  # the others fall while the job starts
            wait_for(job, fabric, "launch", kept.count('"record":"launch"') + 1)
        if kill == 1:  # one surely in the middle of a step, and one among retests
            wait_for(job, fabric, "pairs", 2)
        elif kill == 2:
            job.wait_until(lambda: re.search(r'"key":\[\d+,\d+,0,1,0\]', journal(fabric)), timeout=120)
        else:
            time.sleep(rng.uniform(0, 1.2))
        assert job.poll() is None, job.output()
        job.kill_all()
        assert journal(fabric).startswith(kept)
    kept = journal(fabric)
    assert failures(verdict(fabric.run(line), 1)) == [("endpoint", "node1/rail0")]
    assert journal(fabric).startswith(kept)

    run = open_run(fabric.folder / "run")
    records = list(run.records())
    rounds = [record for record in records if isinstance(record, PairRound)]
    assert [round_.key for round_ in rounds] == planned_keys(run, records[0], rounds, cycles)
    ends = [(record.cycle, record.step) for record in records if isinstance(record, StepEnd)]
    assert ends == [(cycle, step) for cycle in range(cycles) for step in (0, 1)]
    assert [isinstance(record, End) for record in records] == [False] * (len(records) - 1) + [True]
    first_after = [
        next((later for later in records[at:] if isinstance(later, PairRound)), None)
        for at, record in enumerate(records)
        if isinstance(record, Launch)
    ]
    assert {bool(r.key.attempt) for r in first_after if r and r.key[3:] != (0, 0)} == {False, True}


def planned_keys(run, launch, rounds, cycles):
    """Return the keys of a run that was never interrupted and got the same samples."""
    fabric, by_key, keys = Fabric(run.topology), {round_.key: round_ for round_ in rounds}, []

    def measure(round_, key):
        keys.append(key)
        measured = by_key[key]
        assert set(map(frozenset, zip(measured.src, measured.dst, strict=True))) == set(
            map(frozenset, round_.groups)
        )
        return measured

    for cycle in range(cycles):
        plans = (
            diagnosis_rounds(fabric, launch.endpoints, cycle),
            bisection_rounds(fabric, launch.endpoints, seed=cycle),
        )
        for step, plan in enumerate(plans):
            run_plan(plan, fabric, launch, measure, Key(cycle, step))
    return keys


@pytest.mark.parametrize("described", [True, False])
def test_a_node_dropped_in_the_middle_of_a_step_is_untested_from_then_on(lab, described):
    fabric = lab(nodes=5, rails=1, spines=1)
    line = burnin(fabric, 2, "diagnose", described=described)
    job = fabric.start(line)
    wait_for(job, fabric, "pairs", 2)
    job.kill_all()
    result = verdict(fabric.run([*line, "--resume"], nodes=[0, 1, 3, 4]), 0)
    assert any("node2" in note and "untested since" in note for note in result["notes"])
    assert [link["a"] for link in result["links"] if link["status"] == "untested" and "/" in link["a"]] == [
        "node2/rail0"
    ]
