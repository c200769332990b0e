"""Damaged input gives a result or one clear message, never a traceback."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.importers.measurements.outputs import json_log, measurement_csv, nccl_lines, text_log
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
