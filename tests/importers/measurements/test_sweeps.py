"""Other tools' sweeps of message sizes, whose bandwidth may collapse."""

import json
from itertools import combinations

import pytest

from tests.importers.measurements.outputs import json_log, perftest_log, text_log

SIZES = 2**22, 2**24, 2**26, 2**30
HEALTHY, DIP, COLLAPSED = (31, 42, 46, 47), (31, 42, 4, 47), (31, 42, 19, 2.3)


def text_sweep(pair, curve):
    runs = [text_log(pair, rate, sizes=(size,)).split("\n") for size, rate in zip(SIZES, curve, strict=True)]
    return "\n".join([*runs[-1][:-5], *(run[-5] for run in runs), *runs[-1][-4:]])


def json_sweep(pair, curve):
    runs = [json.loads(json_log(pair, rate, sizes=(size,))) for size, rate in zip(SIZES, curve, strict=True)]
    return json.dumps(runs[0] | {"results": [run["results"][0] for run in runs]})


def perftest_sweep(pair, curve):
    runs = [perftest_log(*pair, r, sizes=(size,)).split("\n") for size, r in zip(SIZES, curve, strict=True)]
    return "\n".join([*runs[0][:-3], *(run[-3] for run in runs), *runs[0][-2:]])


@pytest.fixture(params=[False, True], ids=["alone", "with-topology"])
def judged(request, analyze, write):
    def judge(sweep, curve_of, n_hosts=4):
        pairs = combinations([f"gpu{i + 1}" for i in range(n_hosts)], 2)
        files = [write("_".join(pair), sweep(pair, curve_of(pair))) for pair in pairs]
        pod = write("pod.yaml", f"nodes: gpu[1-{n_hosts}]\nrails: [mlx5_0]\nspeed: 400G")
        return analyze(*files, *(("--topology", pod) if request.param else ()))

    return judge


@pytest.mark.parametrize("n_hosts", [2, 5])
@pytest.mark.parametrize("sweep", [text_sweep, json_sweep, perftest_sweep])
def test_a_collapse_of_every_pair_fails_and_points_to_flow_control(judged, sweep, n_hosts):
    (finding,) = judged(sweep, lambda _: COLLAPSED, n_hosts)["findings"]
    assert (finding["kind"], finding["severity"]) == ("cluster", "fail")
    assert "PFC and ECN" in finding["action"]


def test_a_dip_that_recovers_passes(judged):
    assert judged(text_sweep, lambda _: DIP)["verdict"] == "pass"


def test_one_hosts_collapse_is_that_hosts(judged):
    result = judged(text_sweep, lambda pair: COLLAPSED if "gpu2" in pair else HEALTHY)
    assert [finding["target"].partition("/")[0] for finding in result["findings"]] == ["gpu2"]
    assert any("PFC and ECN" in note for note in result["notes"])
