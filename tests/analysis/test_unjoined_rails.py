"""Another tool's flows between rails that nothing joins."""

import json

import pytest

NO_SPINES = "fabric: {layout: rail-optimized, spines: 0}\n"


@pytest.fixture
def verdict(cli, tmp_path):
    """Analyze rounds along each rail, and then from each rail to the next. Those never arrive, by default."""

    def of(n_rails, fabric="", rate_of=lambda src, dst: 48.4 if src[-1] == dst[-1] else 0):
        shifts = [(step, turn) for turn in (0, 1) for step in (1, 2, 3)]
        flows = [
            (number, f"n{node}/mlx5_{rail}", f"n{(node + step) % 4}/mlx5_{(rail + turn) % n_rails}")
            for number, (step, turn) in enumerate(shifts)
            for node in range(4)
            for rail in range(n_rails)
        ]
        rows = "".join(f"{number},{src},{dst},{rate_of(src, dst)}\n" for number, src, dst in flows)
        (tmp_path / "flows.csv").write_text(f"round,src,dst,GB/s\n{rows}")
        rails = ", ".join(f"mlx5_{rail}" for rail in range(n_rails))
        (tmp_path / "pod.yaml").write_text(f"nodes: n[0-3]\nrails: [{rails}]\nspeed: 400G\n{fabric}")
        return json.loads(
            cli("analyze", tmp_path / "flows.csv", "--topology", tmp_path / "pod.yaml", "--json")[1]
        )

    return of


@pytest.mark.parametrize("n_rails", [2, 8])
def test_rails_that_nothing_passes_between_are_said_not_to_be_joined(verdict, n_rails):
    result = verdict(n_rails)
    (finding,) = result["findings"]
    assert (result["verdict"], finding["cause"], result["repair"]["drain"]) == ("fail", None, [])
    assert "are not joined" in finding["summary"]
    assert "spines: 0" in finding["action"] and "NCCL_CROSS_NIC=0" in finding["action"]


@pytest.mark.parametrize("n_rails", [2, 8])
def test_with_no_spines_they_are_no_fault(verdict, n_rails):
    result = verdict(n_rails, NO_SPINES)
    assert (result["verdict"], result["findings"]) == ("pass", [])
    assert any("NCCL_CROSS_NIC=0" in note for note in result["notes"])


@pytest.mark.parametrize("fabric", ["", NO_SPINES])
def test_a_dead_nic_is_still_found_and_is_not_put_down_to_the_rails(verdict, fabric):
    result = verdict(
        2, fabric, lambda src, dst: 48.4 if src[-1] == dst[-1] and "n2/mlx5_1" not in (src, dst) else 0
    )
    (dead,) = (finding for finding in result["findings"] if finding["id"] == "endpoint:n2/mlx5_1")
    assert dead["severity"] == "fail" and "spines" not in dead["action"]


def test_spines_that_carry_nothing_are_a_fault(verdict):
    result = verdict(2, "fabric: {layout: rail-optimized, spines: 2}\n")
    assert result["verdict"] == "fail" and "spines: 0" not in json.dumps(result["findings"])


def test_flows_that_were_all_between_such_rails_show_nothing(cli, tmp_path):
    (tmp_path / "pod.yaml").write_text(f"nodes: n[0-1]\nrails: [a, b]\nspeed: 400G\n{NO_SPINES}")
    (tmp_path / "flows.csv").write_text("round,src,dst,GB/s\n0,n0/a,n1/b,0\n0,n1/a,n0/b,0\n")
    assert cli("analyze", tmp_path / "flows.csv", "--topology", tmp_path / "pod.yaml")[0] == 3
