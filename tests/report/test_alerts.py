"""configs/alerts.yaml under promtool, on what `report` and `history` really write."""

import shutil
import subprocess

import pytest
import yaml

from tests.analysis.history.nights import DAY_S, night
from tests.analysis.runs import BAD, HALF, START
from tests.launching import CHECKOUT
from tests.needs import unavailable

RULES = CHECKOUT / "configs/alerts.yaml"
SLOW = {'{node="gpu003",rail="mlx5_1"}': 9e-6, '{node="gpu004",rail="mlx5_1"}': 3e-6}


def promtool(*words, text=None):
    if not shutil.which("promtool"):
        unavailable("promtool is not installed; install prometheus")
    done = subprocess.run(["promtool", *words], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def assert_firing(cli, tmp_path):
    """Check how many alerts of each name fire on a day, given the history and the latest run."""

    def check(day, expected, more=()):
        latest = max(tmp_path.glob("0*"))
        texts = [
            cli(*words, "--format", "prometheus")[1] for words in (("history", tmp_path), ("report", latest))
        ]
        promtool("check", "metrics", text="".join(texts))
        rows = [line.rpartition(" ")[::2] for line in "".join(texts).splitlines() if line[0] != "#"]
        # promtool's clock starts at 0, so the dates are moved to end there.
        now = START + day * DAY_S
        series = [
            {"series": name, "values": f"{float(value) - now * ('timestamp' in name):f}"}
            for name, value in (*rows, *more)
        ]
        samples = [{"labels": f'{{alertname="Topodiag{name}"}}', "value": n} for name, n in expected.items()]
        query = {"expr": "count by (alertname) (ALERTS)", "eval_time": "0m", "exp_samples": samples}
        test = {"interval": "1m", "input_series": series, "promql_expr_test": [query]}
        (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]}))
        promtool("test", "rules", tmp_path / "test.yaml")

    return check


def test_a_healthy_cluster_is_silent_until_its_runs_stop(assert_firing, tmp_path):
    night(tmp_path, 0)
    assert_firing(1, {})
    assert_firing(3, {"NoRecentRun": 1})
    assert_firing(8, {"NoRecentRun": 1, "PartsNotVerified": 2})


def test_a_slow_nic_fires_until_it_is_repaired(assert_firing, tmp_path):
    night(tmp_path, 0, HALF)
    assert_firing(0, {"PartFailed": 1, "RunFailed": 1, "EndpointUnderLineRate": 1})
    night(tmp_path, 1)
    assert_firing(1, {})


def test_a_sinking_nic_an_incomplete_run_and_a_high_latency_fire(assert_firing, tmp_path):
    night(tmp_path, 0)
    night(tmp_path, 1, f"endpoint:{BAD}=92%")
    night(tmp_path, 2, nodes=range(9, 17), require_all=True)
    latencies = [(f"topodiag_endpoint_latency_seconds{labels}", s) for labels, s in SLOW.items()]
    latencies += [(f"topodiag_endpoint_expected_latency_seconds{labels}", 3e-6) for labels in SLOW]
    assert_firing(2, {"EndpointSinking": 1, "RunIncomplete": 1, "EndpointLatencyHigh": 1}, latencies)


def test_a_fall_of_the_whole_cluster_fires_though_the_run_passed(assert_firing, tmp_path):
    night(tmp_path, 0)
    night(tmp_path, 1, "cluster=88%")
    assert_firing(1, {"FailureOfNoOnePart": 1})


def test_a_simulation_pages_nobody(assert_firing, tmp_path):
    night(tmp_path, 0, HALF, simulated=True)
    assert_firing(9, {})
