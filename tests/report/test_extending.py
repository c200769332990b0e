"""A new kind of finding or transport shows in every format, with no change to the reports."""

import csv
import io
import json
from dataclasses import replace

import jsonschema
import pytest

from tests.report.examples import SLOW, simulated
from tests.report.test_json_format import SCHEMA
from topodiag import capabilities
from topodiag.capabilities import Capabilities, Layer
from topodiag.report.formats import RENDERERS, render
from topodiag.report.spec import load_spec, make_signoff_view, make_view
from topodiag.report.view import View


def on(transport, result):
    return replace(result, launch=replace(result.launch, transport=transport))


@pytest.mark.parametrize("redacted", [False, True])
@pytest.mark.parametrize("format", RENDERERS)
def test_every_format_shows_a_new_kind_and_transport(extended, format, redacted):
    text = render(make_view(extended, redacted=redacted), format)
    assert ("scorched" in text, "fanless" in text) == (True, True)
    assert "warp" in text or format == "prometheus"
    if format == "json":
        jsonschema.validate(json.loads(text), SCHEMA)


def test_a_new_kind_is_placed_by_its_row_and_retested_on_the_new_transport(extended):
    nic, switch = csv.DictReader(io.StringIO(render(View(extended), "csv")))
    assert (nic["a"], nic["b"], nic["b_port"], switch["a"]) == (SLOW, "leaf1", "7", "spine1")
    assert all("--transport warp" in row["retest"] for row in (nic, switch))


def test_a_definition_can_filter_by_a_new_kind(extended, tmp_path):
    (tmp_path / "fans.yaml").write_text("filter: {kinds: Fanless}")
    assert make_view(extended, load_spec(tmp_path / "fans.yaml")).findings == extended.findings[1:]


@pytest.mark.parametrize(
    ("transport", "untested"),
    [
        ("nccl", None),
        ("nccl-tests", None),
        ("tcp", "NCCL and the GPUs"),
        ("mpi", "NCCL and the GPUs"),
        ("perftest", "NCCL and the GPUs"),
        ("from-a-later-release", "NCCL and the GPUs"),
        ("gpudirect", "NCCL"),
    ],
)
def test_a_sign_off_says_what_the_transport_did_not_test(monkeypatch, healthy, transport, untested):
    monkeypatch.setitem(capabilities._REGISTRY, "gpudirect", Capabilities("gpudirect", ~Layer.NCCL))
    text = render(View(on(transport, healthy), sections=("signoff",)), "markdown")
    assert f"so {untested} w" in text if untested else "carried traffic" not in text


def test_a_simulation_does_not_count_as_a_test_of_nccl(healthy):
    model = replace(healthy, launch=replace(simulated(16).launch, endpoints=healthy.launch.endpoints))
    view = make_signoff_view({"real": on("tcp", healthy), "model": model})
    assert "Only tcp carried traffic" in render(view, "markdown")
