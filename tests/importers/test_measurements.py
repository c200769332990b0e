"""What holds for every tool's files: sweeps may collapse, and damage never gives a traceback."""

import json
from itertools import combinations

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.importers.outputs import json_log, measurement_csv, nccl_lines, perftest_log, text_log
from topodiag.probe.nccl_log import parse_nccl_log

HOSTS = ("gpu1", "gpu2")
ORIGINALS = {
    "csv": measurement_csv(3),
    "text": text_log(HOSTS, 48, nccl=nccl_lines(HOSTS)) + text_log(("gpu1", "gpu3"), 48, "alltoall"),
    "old text": text_log((*HOSTS, "gpu3"), 48, "all_reduce", style="old"),
    "json": json_log(HOSTS, 48),
}
SCRAPS = [
    *'\n ,;:"/-.[]{}0²٣\0',
    "nan",
    "inf",
    "1e999",
    "9" * 5000,
    "[" * 5000,
    "N/A",
    "null",
    "gpu2",
    "\\ud800",
]


@st.composite
def mutations(draw, text):
    random = draw(st.randoms(use_true_random=True))
    for _ in range(random.randint(1, 4)):
        start, source = (random.randint(0, len(text)) for _ in range(2))
        end = start + random.choice([0, 1, 3, 20, 200, len(text)])
        scrap = random.choice(["", random.choice(SCRAPS), text[source : source + random.choice([5, 150])]])
        text = text[:start] + scrap + text[end:]
    return text


@pytest.mark.parametrize("name", ORIGINALS)
@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_a_mutated_file_gives_a_verdict_or_a_message(cli, write, name, data):
    status, out, err = cli("analyze", write("input", data.draw(mutations(ORIGINALS[name]))), "--json")
    assert status in (0, 1, 2, 3), err
    assert (bool(out), err.count("\n")) == ((False, 1) if status == 2 else (True, 0))


@settings(max_examples=300)
@given(mutations("\n".join(nccl_lines(HOSTS, send_via="NET/IB/0(1)/GDRDMA"))))
def test_a_mutated_nccl_log_invents_no_connection(text):
    assert len(parse_nccl_log(text).connections) <= text.count(" via ")


SIZES = 2**22, 2**24, 2**26, 2**30
HEALTHY, DROP, COLLAPSED = (31, 42, 46, 47), (31, 42, 4, 47), (31, 42, 19, 2.3)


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
def analyzed(request, analyze, write):
    def run(sweep, curve_of, n_hosts=4):
        pairs = combinations([f"gpu{i + 1}" for i in range(n_hosts)], 2)
        files = [write("_".join(pair), sweep(pair, curve_of(pair))) for pair in pairs]
        pod = write("pod.yaml", f"nodes: gpu[1-{n_hosts}]\nrails: [mlx5_0]\nspeed: 400G")
        return analyze(*files, *(("--topology", pod) if request.param else ()))

    return run


@pytest.mark.parametrize("n_hosts", [2, 5])
@pytest.mark.parametrize("sweep", [text_sweep, json_sweep, perftest_sweep])
def test_a_collapse_of_every_pair_fails_and_points_to_flow_control(analyzed, sweep, n_hosts):
    (finding,) = analyzed(sweep, lambda _: COLLAPSED, n_hosts)["findings"]
    assert (finding["kind"], finding["severity"]) == ("cluster", "fail")
    assert "PFC and ECN" in finding["action"]


def test_a_drop_that_recovers_passes(analyzed):
    assert analyzed(text_sweep, lambda _: DROP)["verdict"] == "pass"


def test_one_hosts_collapse_is_that_hosts(analyzed):
    result = analyzed(text_sweep, lambda pair: COLLAPSED if "gpu2" in pair else HEALTHY)
    assert [finding["target"].partition("/")[0] for finding in result["findings"]] == ["gpu2"]
    assert any("PFC and ECN" in note for note in result["notes"])
