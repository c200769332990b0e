"""--collect, with the real tools on ibsim, and with stand-ins for tools that fail."""

import json
import os

import pytest

from tests.lab.ibsim import Subnet, two_tiers, why_no_ibsim
from tests.measuring import command, failures, verdict, with_patch
from tests.needs import unavailable
from topodiag.errors import InputError
from topodiag.importers.forwarding_tables import read_tables
from topodiag.importers.topology import parse_topology
from topodiag.probe.binding import Binding
from topodiag.runner.switch_readings import Collector, subnet_flags, tables_deadline_s
from topodiag.topology.fabric import Fabric
from topodiag.topology.tables import load_tables

LINEAR_FORWARDING_TABLE = 0x19
POD = "nodes: n[1-2]\nrails: [mlx5_0, mlx5_1]\nfabric: {spines: %d}"


def install(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


@pytest.mark.untimed
def test_a_suite_collects_with_the_real_tools_and_errors_on_one_port_name_that_cable(lab, cli, tmp_path):
    if reason := why_no_ibsim():
        unavailable(reason)
    fabric = lab(nodes=2, rails=2, spines=2, uplink_mbit=400)
    hosts = [(f"node{node} rail{rail}", f"leaf{rail}") for node in (0, 1) for rail in (0, 1)]
    with Subnet([*hosts, *two_tiers(leaves=2, hosts=0, parallel=1)]) as subnet:
        subnet.route("minhop")
        subnet.set_counter("leaf0", 3, "PortCounters.SymbolErrorCounter", 5000)  # from before the run
        # ibsim's socket is in this network namespace, and only the tools may be sent to it.
        variables = " ".join(f"{name}='{value}'" for name, value in subnet.env.items())
        for tool in "ibqueryerrors", "dump_fts":
            enter = f"nsenter --net=/proc/{os.getpid()}/ns/net env {variables}"
            install(
                tmp_path,
                tool,
                f'echo {tool} "$@" >>{tmp_path}/calls; cd {subnet.folder}; exec {enter} {tool} "$@"',
            )
        topology = tmp_path / "pod.yaml"
        topology.write_text(
            cli("topology", "import", subnet.save("ibnetdiscover"))[1].replace("200G", "100M")
        )
        suite, run = tmp_path / "suite.yaml", tmp_path / "run"
        suite.write_text(
            f"topology: {topology}\ncollect: true\ncycles: 1\nsteps: [{{diagnose: {{size: 1M, iters: 2}}}}]"
        )
        job = fabric.start(
            command("burnin", "tcp", suite, "--out", run), env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        )
        job.wait_until(lambda: "cycle 1" in job.output()[1], timeout=120)
        subnet.set_counter("leaf1", 4, "PortCounters.SymbolErrorCounter", 1200)
        result = verdict(job.finish(), 1)
        assert "[SymbolErrorCounter == 1200]" in subnet.run("ibqueryerrors", "--skip-sl")
    assert ("cable", "leaf1:4 spine1:2") in failures(result)
    assert not any("leaf0:3" in finding["target"] for finding in result["findings"])
    calls = ["ibqueryerrors --skip-sl", "ibqueryerrors --skip-sl --counters --switch", "dump_fts"]
    assert (tmp_path / "calls").read_text().splitlines() == 2 * calls
    assert load_tables(run) and len(list((run / "forwarding").iterdir())) == 2
    for again in "analyze", "report":
        assert json.loads(cli(again, run, "--json")[1])["findings"] == result["findings"]


@pytest.mark.parametrize(
    "script, said",
    [
        (None, "is not on rank 0's PATH"),
        ("echo 'iberror: failed: Failed to open port' >&2; exit 255", "Failed to open port"),
        ("/bin/sleep 60", "did not end in 0.3 s"),
    ],
)
def test_a_tool_that_is_missing_refused_or_stuck_is_one_note(tmp_path, monkeypatch, script, said):
    monkeypatch.setenv("PATH", str(tmp_path))
    for tool in ("ibqueryerrors", "dump_fts") if script else ():
        install(tmp_path, tool, script)
    (tmp_path / "run").mkdir()
    collector, topology = Collector(tmp_path / "run", [()], 0.3), parse_topology(POD % 2, "pod")
    for _ in "before", "after":
        collector.read_counters()
        assert collector.read_tables(topology) is topology
    assert [(note.level, said in note.message) for note in collector.take_notes()] == [("note", True)] * 2
    assert list((tmp_path / "run").iterdir()) == []


@pytest.mark.parametrize("spines, nics", [(2, ["mlx5_0"]), (0, ["mlx5_0", "mlx5_1"])])
def test_each_subnet_is_read_through_one_of_the_jobs_own_nics(spines, nics):
    topology = parse_topology(POD % spines, "pod")
    bindings = [
        Binding(i, e.node, i, e.label, nics=(e.rail,), nic_kind="rdma")
        for i, e in enumerate(topology.endpoints)
    ]
    assert subnet_flags(Fabric(topology), bindings) == [("-C", nic) for nic in nics]


@pytest.mark.parametrize("fails", ["before", "after"])
def test_tables_that_dump_fts_could_not_read_are_not_used(tmp_path, monkeypatch, fails):
    if reason := why_no_ibsim():
        unavailable(reason)
    with Subnet(two_tiers()) as subnet:
        subnet.route("minhop")
        topology = parse_topology(subnet.run("ibnetdiscover"), "pod")
        variables = " ".join(f"{name}='{value}'" for name, value in subnet.env.items())
        install(tmp_path, "dump_fts", f"cd {subnet.folder}; exec env {variables} dump_fts")
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        collector = Collector(tmp_path, [()], None)
        if fails == "after":
            assert collector.read_tables(topology).tables.flaw == ""
        subnet.console(f'Error "S-{subnet.guids["spine1"]:016x}" 100 {LINEAR_FORWARDING_TABLE}')
        tables = collector.read_tables(topology).tables
    said = tables.flaw if fails == "after" else collector.take_notes()[0].message
    assert "could not read all the table of MF0;spine1" in said
    assert (tables is None) == (fails == "before")
    with pytest.raises(InputError, match="could not read all the table"):
        read_tables(max((tmp_path / "forwarding").iterdir()), topology)


def test_dump_fts_gets_longer_on_a_large_fabric():
    small = parse_topology(POD % 2, "pod")
    large = parse_topology("nodes: n[1-1024]\nrails: 8\nfabric: {nodes_per_leaf: 32, spines: 32}", "pod")
    n_queries = len(large.switches) * len(large.endpoints) / 64
    assert tables_deadline_s(small) == pytest.approx(120, abs=1)
    assert tables_deadline_s(large) > 120 + 0.002 * n_queries > 180


@pytest.mark.untimed
def test_ctrl_c_during_the_reading_after_a_stall_keeps_the_stall(mpirun):
    patch = """
import signal
from topodiag.runner.dispatch import Stall
from topodiag.runner.session import Session
def stall(self, *_):
    Session._collect = lambda *_, **__: signal.raise_signal(signal.SIGINT)
    raise Stall([1], "run", 5.0)
Session.run_step = stall"""
    result = verdict(mpirun(2, *with_patch(patch, "bisection", "--json", "--transport", "tcp")), 1)
    assert [kind for kind, _ in failures(result)] == ["stall"]
