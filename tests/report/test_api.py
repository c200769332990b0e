import json
import subprocess
import sys

import pytest

import topodiag
from tests.report.examples import SLOW


def test_importing_the_package_loads_no_library():
    code = (
        "import sys, topodiag; print(*{'numpy', 'networkx', 'yaml', 'pydantic', 'jinja2'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_every_public_name_is_there_and_documented():
    assert all(getattr(topodiag, name).__doc__ for name in topodiag.__all__)
    assert not hasattr(topodiag, "analyse")


def test_a_run_folder_gives_the_result_and_the_annotated_graph(cli, folder):
    result = topodiag.analyze(str(folder))
    graph = topodiag.to_graph(result)
    assert [{a, b} for a, b, status in graph.edges(data="status") if status == "weak"] == [{SLOW, "leaf1"}]
    assert topodiag.to_dict(result) == json.loads(cli("report", folder, "--json")[1])
    assert "host-0007" in topodiag.render_report(result, "markdown", spec="worklist", redact=True)


def test_a_topology_gives_the_plain_graph(folder):
    graph = topodiag.to_graph(topodiag.load_topology(folder / "topology.yaml"))
    assert (graph.number_of_nodes(), graph.number_of_edges()) == (20, 32)


def test_measurements_can_be_given_a_topology(folder, tmp_path):
    (tmp_path / "m.csv").write_text("round,src,dst,GB/s\n0,gpu001/mlx5_0,gpu002/mlx5_0,48\n")
    run = topodiag.load_run(tmp_path / "m.csv", topology=folder / "topology.yaml")
    assert topodiag.to_dict(topodiag.analyze(run))["endpoints"]["total"] == 16


def test_bad_input_raises_the_public_error(tmp_path, healthy):
    with pytest.raises(topodiag.InputError):
        topodiag.analyze(tmp_path / "absent")
    with pytest.raises(topodiag.InputError, match="choose one of html"):
        topodiag.render_report(healthy, "pdf")


def test_a_run_or_its_path_can_stand_for_its_result(folder):
    result = topodiag.analyze(folder)
    assert topodiag.render_report(str(folder), "csv") == topodiag.render_report(result, "csv")
    assert topodiag.to_graph(topodiag.load_run(folder)).graph["verdict"] == "fail"
