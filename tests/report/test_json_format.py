"""The JSON document, against its schema."""

import json
from importlib.resources import files

import jsonschema
import pytest

from tests.report.examples import SLOW, pod, result_of
from topodiag.report import json_format
from topodiag.report.formats import render
from topodiag.report.view import View

SCHEMA = json.loads((files("topodiag.report") / "result.schema.json").read_text())


def strict_json(result):
    return json.loads(render(View(result), "json"), parse_constant=pytest.fail)


def test_json_fits_its_schema_and_the_schema_names_every_key(hostile):
    document = strict_json(hostile)
    jsonschema.validate(document, SCHEMA)
    assert set(document) <= set(SCHEMA["properties"])
    for key, row in (
        ("pairs", "pair"),
        ("links", "link"),
        ("findings", "finding"),
        ("collectives", "collective"),
    ):
        assert set(document[key][0]) <= set(SCHEMA["$defs"][row]["properties"])
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document | {"verdict": "fine"}, SCHEMA)


def test_json_names_the_fault_its_pairs_and_its_link(faulty):
    document = strict_json(faulty)
    (finding,) = document["findings"]
    assert (document["format"], document["verdict"], finding["id"]) == (1, "fail", f"endpoint:{SLOW}")
    assert finding["ratio"] == pytest.approx(0.5, abs=0.03)
    assert {SLOW in (pair["src"], pair["dst"]) for pair in document["pairs"] if pair["weak"]} == {True}
    assert [(link["a"], link["b"]) for link in document["links"] if link["status"] == "weak"] == [
        (SLOW, "leaf1")
    ]


def test_json_has_null_for_what_is_unknown():
    document = strict_json(result_of(pod(gbytes_per_s=None), endpoints=range(12)))
    jsonschema.validate(document, SCHEMA)
    assert (document["links"][15]["measured"], document["links"][15]["status"]) == (None, "untested")
    assert (document["endpoints"]["measured"], document["endpoints"]["total"]) == (12, 16)


def test_past_the_row_limit_json_lists_only_the_weak(faulty, monkeypatch):
    monkeypatch.setattr(json_format, "MAX_ROWS", 31)
    document = strict_json(faulty)
    assert len(document["pairs"]) == faulty.flows.weak.sum() > 0
    assert [link["a"] for link in document["links"]] == [SLOW]
    assert document["omitted"]["links"] == 31
