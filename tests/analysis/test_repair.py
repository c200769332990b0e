"""Drain lines, the exclude list and the retest command."""

import shlex
import shutil
import subprocess
from dataclasses import replace

import pytest

from tests.analysis.runs import (
    BAD,
    FABRIC,
    HALF,
    ONE_PAIRING,
    START,
    burn_in,
    endpoints_of,
    launch_of,
    one_step,
    result_of,
)
from topodiag.analysis.compare import compare
from topodiag.analysis.repair import (
    drain_commands,
    exclude_list,
    resume_commands,
    retest_command,
    retest_commands,
    still_drained,
)
from topodiag.analysis.result import Waiver
from topodiag.analysis.waivers import waive
from topodiag.cli.job import given_flags
from topodiag.cli.main import parse
from topodiag.cli.measure import STEPS
from topodiag.core.findings import Finding
from topodiag.hostrange import expand
from topodiag.journal.records import End, Notice, Notices, Run
from topodiag.journal.writer import save_run
from topodiag.topology.fabric import Fabric
from topodiag.topology.layout import assume_wiring
from topodiag.topology.model import Endpoint


def hosts_of(command):
    words = shlex.split(command)
    return dict(host.split(":") for host in words[words.index("-host") + 1].split(","))


def degraded(node, rail):
    fabric = Fabric(assume_wiring("x", [Endpoint(node, rail), Endpoint("other", rail)]))
    notice = Notice("fail", "degraded", f"{node}/{rail}", "x1")
    return result_of([launch_of(fabric, command="preflight"), Notices(START, (notice,)), End(START)], fabric)


def test_each_node_with_a_confirmed_fault_of_its_own_is_drained_once():
    result = result_of(one_step(HALF, "node:gpu004=50%"))
    assert drain_commands(result) == [
        f"scontrol update NodeName=gpu003 State=DRAIN 'Reason=topodiag: endpoint:{BAD}'",
        "scontrol update NodeName=gpu004 State=DRAIN 'Reason=topodiag: node:gpu004'",
    ]
    assert exclude_list(result) == "gpu[003-004]"


@pytest.mark.parametrize(
    "fault, step",
    [(HALF, ONE_PAIRING), (f"endpoint:{BAD}=86%", "diagnose")]
    + [(f"{part}=40%", "diagnose") for part in ("switch:leaf1", "uplinks:leaf1", "rail:mlx5_0", "cluster")],
)
def test_no_node_is_drained_for_a_doubt_a_warning_or_a_fault_of_the_fabric(fault, step):
    result = result_of(one_step(fault, step=step))
    assert result.findings
    assert drain_commands(result) == []
    assert exclude_list(result) == ("gpu[003,011]" if step == ONE_PAIRING else "")


@pytest.mark.parametrize(
    "how, reason",
    [
        ({"ratio": 0.5, "direction": "tx"}, "mlx5_3 tx at 50%"),
        ({"ratio": 0.0, "direction": "rx"}, "mlx5_3 dead"),
        ({"ratio": 0.3, "intermittent": True}, "mlx5_3 flaps"),
        ({"intermittent": True}, "mlx5_3 flaps"),
        ({"latency_us": 90.0}, "mlx5_3 latency"),
    ],
)
def test_slurms_reason_leads_with_the_fault(how, reason):
    finding = Finding("endpoint", "gpu007/mlx5_3", "fail", "", confirmed=True, endpoints=(0,), **how)
    result = degraded("gpu007", "mlx5_3")
    launch = replace(result.launch, settings={"slurm": {"id": "7"}})
    (line,) = drain_commands(replace(result, launch=launch, findings=(finding,)))
    assert shlex.split(line)[-1] == f"Reason={reason} (topodiag)"


def test_a_simulation_gives_no_commands():
    result = result_of(one_step(HALF, simulated=True))
    assert (result.verdict, drain_commands(result), retest_command(result)) == ("fail", [], None)


def test_a_shell_reads_an_odd_name_as_text():
    rail = 'it\'s $(echo one) `echo two`; "x"'
    (line,) = drain_commands(degraded("gpu1", rail))
    shown = subprocess.run(["sh", "-c", f"printf '%s\\n' {line}"], capture_output=True, text=True).stdout
    assert shown.splitlines()[2:] == [
        "NodeName=gpu1",
        "State=DRAIN",
        f"Reason=topodiag: degraded:gpu1/{rail}",
    ]


@pytest.mark.parametrize("node", ["ALL", "gpu1,gpu2", "gpu[1-9]", "-x", "two words"])
def test_a_name_that_slurm_would_read_as_other_nodes_gets_no_command(node):
    result = degraded(node, "mlx5_0")
    assert (drain_commands(result), exclude_list(result), retest_command(result)) == ([], "", None)


def test_the_retest_takes_the_suspect_and_three_healthy_nodes_under_its_leaf(tmp_path):
    result = result_of(
        one_step(HALF, "node:gpu001=50%", settings={"share_gpu": True}), folder=tmp_path / "a run"
    )
    command = retest_command(result, [finding for finding in result.findings if finding.target == BAD])
    assert hosts_of(command) == dict.fromkeys(("gpu002", "gpu003", "gpu004", "gpu005"), "2")
    words = shlex.split(command)
    args = parse(words[words.index("topodiag") + 1 :])
    assert words[:3] == ["mpirun", "-n", "8"]
    assert (args.command, args.transport, args.share_gpu) == ("diagnose", "nccl", True)
    assert args.topology == tmp_path / "a run" / "topology.yaml"


@pytest.mark.parametrize(
    "fault, step",
    [(HALF, "bisection"), (f"endpoint:{BAD}=0", "diagnose")]
    + [
        (f"{part}=50%", "diagnose")
        for part in (f"endpoint:{BAD}", "node:gpu012", "switch:leaf1", "uplinks:leaf1")
    ],
)
def test_the_retest_is_enough_to_tell_a_repair_from_none(fault, step):
    before = result_of(one_step(fault, step=step))
    nodes = [node.name for node in FABRIC.topology.nodes]
    part = endpoints_of(*(nodes.index(host) + 1 for host in hosts_of(retest_command(before))))
    for faults, outcome in (((), "fixed"), ((fault,), "still bad")):
        changes = compare(before, result_of(one_step(*faults, endpoints=part))).changes
        assert [change.outcome for change in changes] == [outcome]


def test_collectives_are_retested_in_the_same_groups():
    launch = launch_of(command="collectives", settings={"groups": ["rows:2", "leaf"], "ops": ["broadcast"]})
    wrong = Notices(START, (Notice("fail", "corruption", BAD, "wrong"),))
    words = shlex.split(retest_command(result_of([launch, wrong, End(START)])))
    args = parse(words[words.index("topodiag") + 1 :])
    assert (words[2], args.command, args.groups, args.ops) == (
        "32",
        "collectives",
        ("rows:2", "leaf"),
        ("broadcast",),
    )


def test_an_intermittent_fault_is_retested_by_its_suite():
    launch = replace(launch_of(), settings={"suite_file": "/suites/soak.yaml"})
    result = result_of(burn_in(lambda cycle: [HALF] * (cycle == 1), cycles=3, launch=launch))
    assert "topodiag burnin /suites/soak.yaml" in retest_command(result)


@pytest.mark.parametrize(
    "flags",
    [
        "--sweep --root 0 --in-place no",
        "-b 1K -e 1M -f 4 -m 8 -G 2 --compare-graphs --nccl-variants NCCL_ALGO=Ring t:NCCL_ALGO=Tree",
    ],
)
def test_collectives_are_retested_in_the_same_cases(flags):
    first = parse(["collectives", *flags.split()])
    launch = launch_of(command="collectives", settings=given_flags(first))
    wrong = Notices(START, (Notice("fail", "corruption", BAD, "wrong"),))
    words = shlex.split(retest_command(result_of([launch, wrong, End(START)])))
    make_step = STEPS["collectives"].make_step
    assert make_step(parse(words[words.index("topodiag") + 1 :])) == make_step(first)


def test_a_suite_is_repeated_for_as_long_as_its_fault_took_to_appear():
    launch = replace(launch_of(), settings={"suite_file": "/soak.yaml", "duration": 7200.0})
    result = result_of(burn_in(lambda cycle: [HALF] * (cycle >= 3), cycles=6, launch=launch))
    assert "burnin /soak.yaml --duration=180s" in retest_command(result)


RESUME = ["scontrol update NodeName=gpu003 State=RESUME"]


def drained_for(fault, folder):
    """Store a Slurm job that found a fault; return the `slurm` setting that its printed retest would have."""
    records = one_step(fault, settings={"slurm": {"id": "7"}})
    save_run(Run(FABRIC.topology, lambda: records), folder)
    words = shlex.split(retest_command(result_of(records, folder=folder)))
    given = dict(word.split("=", 1) for word in words if word.startswith("TOPODIAG_"))
    return {"id": "8", "retest_of": given["TOPODIAG_RETEST_OF"], "found_in": given["TOPODIAG_FOUND_IN"]}


@pytest.mark.parametrize(
    "faults, launch, resumed",
    [
        ((), {}, True),
        ((), {"endpoints": endpoints_of(1, 2, 3, 4)}, True),
        ((), {"endpoints": endpoints_of(5, 6, 7, 8)}, False),
        ((), {"transport": "tcp"}, False),
        ((), {"rails_chosen": False}, False),
        (("cluster=76%",), {"held_to_line_rate": False}, False),
        ((f"endpoint:{BAD}=86%",), {}, False),
    ],
)
def test_a_node_is_resumed_only_if_its_fault_is_fixed(tmp_path, faults, launch, resumed):
    job = drained_for(f"endpoint:{BAD}=76%", tmp_path / "a run")
    retest = result_of(one_step(*faults, settings={"slurm": job}, **launch))
    assert retest.verdict == "pass"
    assert resume_commands(retest) == (RESUME if resumed else [])
    assert ["gpu003" in line and BAD in line for line in still_drained(retest)] == ([] if resumed else [True])


def test_no_node_is_resumed_without_the_run_that_drained_it(cli, tmp_path):
    records = one_step(settings={"slurm": drained_for(HALF, tmp_path / "first")})
    save_run(Run(FABRIC.topology, lambda: records), tmp_path / "retest")
    shutil.rmtree(tmp_path / "first")
    status, out, err = cli("analyze", tmp_path / "retest")
    assert (status, "RESUME" in out) == (0, False) and str(tmp_path / "first") in err


def test_a_stored_retest_that_names_no_earlier_run_resumes_the_nodes_that_it_measured():
    job = {"id": "8", "retest_of": "gpu[003,009]"}
    retest = result_of(one_step(settings={"slurm": job}, endpoints=endpoints_of(1, 2, 3, 4)))
    assert resume_commands(retest) == RESUME


def test_two_nodes_alone_resume_neither():
    job = {"id": "8", "retest_of": "gpu003"}
    retest = result_of(one_step(settings={"slurm": job}, endpoints=endpoints_of(3, 4)))
    assert resume_commands(retest) == [] and "two nodes" in still_drained(retest)[0]


@pytest.mark.parametrize("left, resumed", [("70%", True), ("20%", False)])
def test_a_waived_node_is_not_resumed_if_its_fault_has_grown(tmp_path, left, resumed):
    job = drained_for(f"endpoint:{BAD}=70%", tmp_path / "first")
    retest = result_of(one_step(f"endpoint:{BAD}={left}", settings={"slurm": job}))
    assert resume_commands(waive(retest, [Waiver(f"endpoint:{BAD}", "RMA")])) == (RESUME if resumed else [])


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 524288, "iters": 2, "agg_iters": 1},
        {
            "suite_file": "/soak.yaml",
            "suite": {"steps": [{"command": "diagnose", "flags": {"size": "512K", "iters": "2"}}]},
        },
    ],
)
def test_the_retest_sends_as_much_as_the_run_that_found_the_fault(settings):
    words = shlex.split(retest_command(result_of(one_step(HALF, settings=settings))))
    args = parse(words[words.index("topodiag") + 1 :])
    assert (args.command, args.size, args.iters) == ("diagnose", 524288, 2)


@pytest.mark.parametrize(
    "control, slurm, launcher",
    [
        ("torchrun 2.5", {}, "torchrun --nnodes 4 --nproc-per-node 2 "),
        ("torchrun 2.5", {"id": "7"}, " torchrun --nnodes "),
        ("Open MPI 4.1", {}, "mpirun -n 8 "),
        ("Open MPI 4.1", {"id": "7"}, " mpirun topodiag "),
        ("Open MPI 4.1", {"id": "7", "mpi": "pmix"}, " srun --mpi=pmix "),
    ],
)
def test_the_retest_is_for_the_launcher_that_ran_the_job(control, slurm, launcher):
    line = retest_command(result_of(one_step(HALF, versions={"control": control}, settings={"slurm": slurm})))
    assert launcher in line and ("mpirun" in line) == ("mpirun" in launcher)
    assert subprocess.run(["sh", "-n", "-c", line]).returncode == 0


@pytest.mark.parametrize(
    "states, nodes",
    [
        ({}, "gpu003,gpu001,gpu002,gpu004"),
        ({"gpu001": "alloc", "gpu002": "drain", "gpu006": "idle*"}, "gpu003,gpu004,gpu005,gpu007"),
        ({f"gpu{n:03}": "alloc" for n in range(1, 16)}, "gpu003,gpu016"),
        ({f"gpu{n:03}": "alloc" for n in range(1, 17)}, ""),
    ],
)
def test_slurms_retest_takes_whichever_verified_nodes_are_idle(states, nodes):
    result = result_of(one_step(HALF, settings={"slurm": {"id": "7", "mpi": "pmix"}}))
    retest = retest_commands(result)[0]
    pools = shlex.split(retest.partition(" in ")[2].partition(";")[0])
    answers = ({pool: "\\n".join(f"{n} {states.get(n, 'idle')}" for n in expand(pool))} for pool in pools)
    cases = "".join(f"'{pool}') printf '{text}\\n';; " for each in answers for pool, text in each.items())
    slurm = f'sinfo() {{ case $3 in {cases} esac; }}; scontrol() {{ :; }}; salloc() {{ echo "$@"; }}\n'
    done = subprocess.run(["sh", "-c", slurm + retest], capture_output=True, text=True)
    if nodes:
        assert f"--nodelist={nodes} --nodes={nodes.count(',') + 1} " in done.stdout
    else:
        assert not done.stdout and "no verified node is idle" in done.stderr


@pytest.mark.parametrize("kind", ["stall", "corruption"])
def test_a_node_that_a_failure_names_is_excluded_though_it_is_not_drained(kind):
    notices = Notices(START, (Notice("fail", kind, BAD, "seen once"),))
    result = result_of([launch_of(command="diagnose"), notices, End(START)])
    assert (drain_commands(result), exclude_list(result)) == ([], "gpu003")
