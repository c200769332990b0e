"""Which stages `topodiag accept` runs, and its verdict. Here a model measures in place of each job."""

import json
import time
from dataclasses import replace
from pathlib import Path

import pytest

from tests.analysis.acceptance_runs import collective_run, run_of
from tests.analysis.runs import BAD, FABRIC, HALF, START, burn_in, launch_of, one_step
from topodiag.cli import accept as module
from topodiag.cli.burnin import read_suite
from topodiag.cli.inputs import given_baseline, held_to
from topodiag.cli.main import main, parse
from topodiag.journal.records import End, Run
from topodiag.journal.writer import save_run
from topodiag.runner.burnin.resume import TERMS
from topodiag.topology.load import load_yaml_topology
from topodiag.topology.write import dump_topology

ALL = ["audit", "preflight", "diagnose", "bisection", "latency", "collectives", "burnin"]
CONTRACT = "contract: {min_burn_in: 1s}\n"


class Site:
    """A cluster whose faults a test sets for each command, and the lines that were run on it."""

    def __init__(self, cli):
        self._cli, self.faults, self.lines, self.dies, self.cut_off = cli, {}, {}, None, None
        rows = (
            f"{c.a.replace('/', ',')}{'' if '/' in c.a else ','},{c.b},,400G" for c in FABRIC.topology.cables
        )
        Path("dump.csv").write_text("\n".join(("A Device,A Port,B Device,B Port,Speed", *rows)))
        Path("pod.yaml").write_text(dump_topology(FABRIC.topology) + CONTRACT)

    def accept(self, *flags, dump=("--dump", "dump.csv"), launcher=("true",)):
        """Return the exit status, and the stages that ran."""
        self.lines = {}
        line = "accept", "--topology", "pod.yaml", "--out", "pod", *dump, *flags, "--", *launcher
        status, self.out, self.err = self._cli(*line)
        return status, list(self.lines)

    def call(self, line):
        words = line[len(line) - line[::-1].index("topodiag") :]
        args = parse(words)
        command = "audit" if args.command == "topology" else args.command
        self.lines[command] = " ".join(line)
        if command == "audit":
            return main(words)
        if command == self.dies:
            return 139
        transport = "nccl" if args.transport == "auto" else args.transport
        settings = {name: getattr(args, name, None) for name in ("share_gpu", "nccl_env", "collect")}
        if command == "burnin":  # the model runs one step
            terms = read_suite(args).terms
            settings[TERMS] = terms | {"steps": terms["steps"][:1]}
        launch = launch_of(command=command, transport=transport, settings=settings)
        faults = self.faults.get(command, ())
        if command == "collectives":
            records = [launch, *list(collective_run().records())[1:]]
        elif command == "preflight":
            records = [launch, End(START)]
        else:
            step, cycles = command if command == "bisection" else "diagnose", 1 + (command == "burnin")
            records = burn_in(lambda _: faults, cycles, (step,), launch)
        if command == self.cut_off:
            records.pop()
        now = time.time()
        records = [replace(each, time=now + (each.time - START) / 1e6) for each in records]
        stored = save_run(Run(load_yaml_topology(args.topology), lambda: records), args.out)
        held_to(stored, given_baseline(args), args.out)
        return 0


@pytest.fixture
def site(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("topodiag.analysis.stages.least_burn_in_s", lambda contract: 1e-9)
    made = Site(cli)
    monkeypatch.setattr(module._Acceptance, "_call", lambda _, line: made.call(line))
    return made


def test_a_sound_cluster_passes_once_and_nothing_is_repeated(site):
    assert site.accept() == (0, ALL), site.out + site.err
    assert site.accept("--json") == (0, [])
    assert json.loads(site.out)["verdict"] == "pass"


def test_a_failed_burn_in_is_followed_by_a_diagnosis_and_only_then_by_another(site):
    site.faults = {"burnin": [HALF]}
    assert site.accept() == (1, ALL) and f"endpoint:{BAD}" in site.out
    site.faults["diagnose"] = [HALF]
    assert site.accept() == (1, ["diagnose"])
    site.faults = {}
    assert site.accept() == (0, ["diagnose", "burnin"]), site.out


def test_a_waiver_lets_it_go_on_without_repeating_the_stage(site, saved):
    site.faults = dict.fromkeys(ALL, (HALF,))
    assert site.accept() == (1, ALL[:3])
    waivers = saved(f'waivers: [{{finding: "endpoint:{BAD}", reason: RMA}}]', "waivers")
    assert site.accept("--waivers", waivers) == (0, ALL[3:]), site.out
    assert site.accept() == (1, ["diagnose"])


def test_with_no_dump_it_measures_all_and_is_incomplete_until_given_one(site):
    assert site.accept(dump=()) == (3, ALL[1:])
    assert "add --dump" in site.err.splitlines()[0] and "no run did the audit" in site.out
    assert site.accept() == (0, ["audit"])
    Path("dump.csv").write_text(Path("dump.csv").read_text().replace("400G", "200G", 1))
    time.sleep(0.02)  # a file's time is coarser than the clock
    Path("dump.csv").touch()
    assert site.accept() == (1, ["audit"])


def test_a_stricter_contract_is_not_met_by_the_earlier_pass(site):
    assert site.accept()[0] == 0
    Path("pod.yaml").write_text(Path("pod.yaml").read_text().replace("1s}", "1s, min_line_share: 99%}"))
    assert site.accept() == (1, ["preflight", "diagnose"]) and "contract:line share" in site.out


def test_another_dump_is_audited_though_its_file_is_older_than_the_last_audit(site):
    Path("other.csv").write_text(Path("dump.csv").read_text().replace("400G", "200G", 1))
    assert site.accept()[0] == 0
    assert site.accept(dump=("--dump", "other.csv")) == (1, ["audit"])


def test_a_stage_runs_again_if_more_is_asked_of_it(site):
    assert site.accept("--share-gpu") == (0, ALL)
    assert site.accept() == (0, ALL[1:])
    assert site.accept("--collect", "--burn-in", "1h") == (0, ["diagnose", "burnin"])
    assert site.accept("--collect", "--burn-in", "30m") == (0, [])
    Path("suite.yaml").write_text("steps:\n  - diagnose: {iters: 3}\n")
    assert site.accept("--suite", "suite.yaml") == (0, ["burnin"]), site.err
    Path("pod.yaml").write_text(Path("pod.yaml").read_text() + "link_health: {symbol_errors: 1}\n")
    assert site.accept("--suite", "suite.yaml") == (0, ["preflight", "diagnose"])


def test_the_diagnosis_alone_is_held_to_a_baseline(site, cli):
    earlier = save_run(run_of(one_step()), Path("earlier")).folder
    site.faults = {"diagnose": ["cluster=82%"]}
    assert site.accept("--baseline", earlier) == (1, ALL[:3])
    site.faults = {}
    assert site.accept("--baseline", earlier) == (0, ALL[2:]), site.out
    report = "report", "--spec", "acceptance", "--exit-status", "--baseline", earlier
    runs = sorted(Path("pod/runs").iterdir())
    assert (cli(*report, *runs[:3])[0], cli(*report, *runs)[0]) == (1, 0)


@pytest.mark.parametrize("measured_before", [False, True])
def test_a_baseline_holds_in_later_calls_that_do_not_name_it(site, cli, measured_before):
    earlier = save_run(run_of(one_step()), Path("earlier")).folder
    site.faults = {"diagnose": ["cluster=88%"]}
    if measured_before:
        assert site.accept() == (0, ALL)
    assert site.accept("--baseline", earlier)[0] == 1
    earlier.rename("moved")
    assert site.accept() == (1, ["diagnose"]) and "baseline.json" in site.err.splitlines()[0]
    assert cli("report", "--spec", "acceptance", "--exit-status", *Path("pod/runs").iterdir())[0] == 1
    site.faults = {}
    assert site.accept()[0] == 0, site.out


def test_a_file_in_the_place_of_the_kept_baseline_is_not_replaced(site):
    earlier = save_run(run_of(one_step()), Path("earlier")).folder
    Path("pod").mkdir()
    Path("pod/baseline.json").write_text("mine")
    assert site.accept("--baseline", earlier) == (2, [])
    assert Path("pod/baseline.json").read_text() == "mine"


def test_another_clusters_topology_is_refused_and_spoils_no_folder(site):
    site.dies = "bisection"
    site.accept()
    Path("pod.yaml").write_text(dump_topology(replace(FABRIC.topology, name="pod-b")) + CONTRACT)
    assert site.accept() == (2, []) and "another cluster" in site.err


@pytest.mark.parametrize("transport", ["tcp", "rdma"])
def test_mpi_runs_the_collectives_of_a_transport_that_has_none_and_nccl_repeats_all(site, transport):
    assert site.accept("--transport", transport) == (0, ALL), site.out
    used = [line.split("--transport ")[1].split()[0] for line in list(site.lines.values())[1:]]
    assert used == [transport] * 4 + ["mpi", transport]
    site.dies = "preflight"
    assert site.accept("--transport", "nccl") == (3, ["preflight"]) and "PASS" not in site.out
    assert not Path("pod/acceptance.html").exists()
    site.dies = None
    assert site.accept("--transport", "nccl") == (0, ALL[1:])


def test_a_job_that_leaves_no_run_stops_it_there(site):
    site.dies = "latency"
    assert site.accept() == (3, ALL[:5]) and "status 139" in site.err
    site.dies = None
    assert site.accept() == (0, ALL[4:])


def test_an_incomplete_diagnosis_stops_it_and_incomplete_collectives_do_not(site):
    site.cut_off = "diagnose"
    assert site.accept() == (3, ALL[:3]) and "Stopped at diagnose" in site.out
    site.cut_off = "collectives"
    assert site.accept() == (3, ALL[2:])
    site.cut_off = None
    assert site.accept() == (0, ["collectives"])


def test_the_contracts_collectives_are_measured(site):
    term = "min_busbw: [{op: all_to_all, groups: leaf, busbw: 10 GB/s, size: 1G}]"
    Path("pod.yaml").write_text(Path("pod.yaml").read_text().replace("1s}", f"1s, {term}}}"))
    assert site.accept() == (3, ALL), site.err
    args = parse(site.lines["collectives"].partition("-m topodiag ")[2].split())
    assert ("all_to_all" in args.ops, "leaf" in args.groups, args.size) == (True, True, 2**30)


@pytest.mark.parametrize(
    ("flags", "launcher", "said"),
    [
        ((), ("no-such-launcher",), "not on PATH"),
        ((), ("true", "topodiag"), "has no program"),
        (("--suite", "nightly"), ("true",), "smoke, acceptance, soak"),
        (("--burn-in", "8"), ("true",), "has no unit"),
        (("--dump", "gone.txt"), ("true",), "gone.txt"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(site, flags, launcher, said):
    assert site.accept(*flags, launcher=launcher) == (2, []) and said in site.err
    assert not Path("pod").exists()
