"""A setting that differs by chance on a faulty host must not excuse the fault."""

import json
from itertools import combinations

import pytest

from tests.importers.test_log_clues import (
    COMPLETION,
    HOSTS,
    POD,
    nccl_run,
    only,
    perftest_run,
    queue_pair,
    variable,
)


@pytest.fixture
def verdict(analyze, write):
    """Analyze `faulty(pair)` for the pairs with gpu4, and `healthy(pair)` for the rest."""

    def of(faulty, healthy):
        runs = ((faulty if "gpu4" in pair else healthy)(pair) for pair in combinations(HOSTS, 2))
        return analyze(write("all.log", "".join(runs)), "--topology", write("pod.yaml", POD))

    return of


@pytest.mark.parametrize(
    ("odd", "usual", "name"),
    [
        (variable("NCCL_NVLS_ENABLE", 0), [], "NCCL_NVLS_ENABLE"),
        (variable("NCCL_API_TOKEN", "secret-a"), variable("NCCL_API_TOKEN", "secret-b"), "NCCL_API_TOKEN"),
        (queue_pair(gid=5), queue_pair(), "GID index"),
    ],
)
def test_a_setting_that_slows_nothing_is_named_without_its_value(verdict, odd, usual, name):
    def run(rate):
        return lambda pair: nccl_run(pair, rate, lambda host: odd if host == "gpu4" else usual)

    result = verdict(run(22), run(47))
    finding = only(result, "gpu4/mlx5_0", None)
    assert name in finding["evidence"][0] and "link rate" in finding["action"]
    assert "secret-" not in json.dumps(result)


def test_a_gid_index_explains_lost_packets(verdict):
    def says(host):
        return queue_pair(gid=2 if host == "gpu4" else 3)

    result = verdict(
        lambda pair: nccl_run(pair, 0, says, ("gpu4", COMPLETION.format(12))),
        lambda pair: nccl_run(pair, 47, says),
    )
    assert "with GID index 3" in only(result, "gpu4/mlx5_0", "gid")["action"]


def test_relaxed_ordering_does_not_explain_a_dead_link(verdict):
    result = verdict(
        lambda pair: perftest_run(pair, 48, ["PCIe relax order: OFF"], error="Failed status 12: wr_id 0"),
        lambda pair: perftest_run(pair, 48, ["PCIe relax order: ON"]),
    )
    assert "port" in only(result, "gpu4/mlx5_0", None)["action"]


def test_a_run_that_could_not_connect_did_not_lack_the_traffic_class(verdict):
    warning = "gpu4", "Call to ibv_modify_qp failed with 110 Connection timed out"
    result = verdict(
        lambda pair: nccl_run(pair, 0, warning=warning),
        lambda pair: nccl_run(pair, 47, lambda _: variable("NCCL_IB_TC", 104)),
    )
    only(result, "gpu4/mlx5_0", None)


def test_a_run_that_lost_its_packets_did_lack_the_traffic_class(verdict):
    def says(host):
        return [] if host == "gpu4" else variable("NCCL_IB_TC", 104)

    result = verdict(
        lambda pair: nccl_run(pair, 0, says, ("gpu4", COMPLETION.format(12))),
        lambda pair: nccl_run(pair, 47, says),
    )
    only(result, "gpu4/mlx5_0", "congestion")


def test_a_dead_host_does_not_hide_the_setting_of_a_slow_one(verdict):
    def says(host):
        return queue_pair(3 if host == "gpu4" else 5) + (
            [] if host == "gpu1" else variable("NCCL_IB_TC", 104)
        )

    result = verdict(
        lambda pair: nccl_run(pair, 0, says, ("gpu4", COMPLETION.format(12))),
        lambda pair: nccl_run(pair, 22 if "gpu1" in pair else 47, says),
    )
    causes = {finding["target"]: finding["cause"] for finding in result["findings"]}
    assert causes == {"gpu4/mlx5_0": "mtu", "gpu1/mlx5_0": "congestion"}
