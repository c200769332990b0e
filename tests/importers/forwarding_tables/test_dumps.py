"""Dumps of forwarding tables as people save them, damaged ones, and those of another fabric."""

import gzip
import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest

from tests.importers.wiring.test_mutated_topologies import mutate
from topodiag.analysis.analyze import analyze
from topodiag.analysis.audit.run import audit
from topodiag.errors import InputError
from topodiag.importers.forwarding_tables import with_routes
from topodiag.importers.topology import load_topology
from topodiag.simulate.shapes import Shape
from topodiag.simulate.tables import dump_fts, make_tables, with_port_numbers
from topodiag.topology.fabric import Fabric
from topodiag.topology.tables import TABLES_FILE, load_tables, save_tables
from topodiag.topology.write import dump_topology

POD = replace(with_port_numbers(Shape(4, 2, nodes_per_leaf=4, spines=2).build()), routing="static")
TABLES = make_tables(Fabric(POD), np.ones(len(POD.cables), bool))
DUMP = "".join(dump_fts(TABLES, POD))


@pytest.mark.parametrize(
    "content",
    [
        DUMP.replace("\n", "\r\n"),
        DUMP.encode("utf-16"),
        gzip.compress(DUMP.encode()),
        f"$ sudo dump_fts\nibwarn: [12] a warning\n{DUMP}$ ",
        re.sub(r"(?m)^", "    ", DUMP),
        re.sub(r" +", "\t", DUMP),
        DUMP + DUMP,
    ],
    ids=["CRLF", "UTF-16", "gzip", "pasted with its prompt", "indented", "tabs", "twice"],
)
def test_a_dump_reads_the_same_however_it_was_saved(saved, content):
    tables = with_routes(POD, [saved(content)]).tables
    assert not tables.flaw and np.array_equal(tables.ports, TABLES.ports)


@pytest.mark.parametrize(
    "content, said",
    [
        ("", "empty|no unicast forwarding table"),
        (dump_topology(POD), "no unicast forwarding table"),
        (DUMP[: DUMP.rindex("0x0003")], "cut short"),
        (re.sub(r"0x0003 \d+", "0x0003 ", DUMP), "cut short or damaged"),
        (gzip.compress(DUMP.encode())[:-20], "cut short or damaged"),
        (DUMP.replace("(leaf", "(edge").replace("(spine", "(top"), "none of its switches"),
    ],
    ids=["empty", "a topology", "no last rows", "a row with no port", "half an archive", "another fabric"],
)
def test_a_bad_dump_is_refused_with_its_cause_before_anything_is_written(cli, saved, tmp_path, content, said):
    flags = "--routes", saved(content, "tables"), "--out", tmp_path / "run"
    status, _, error = cli("topology", "audit", saved(dump_topology(POD)), *flags)
    assert (status, bool(re.search(said, error)), (tmp_path / "run").exists()) == (2, True, False), error


@pytest.mark.parametrize(
    "content, said",
    [
        (DUMP[DUMP.index("Unicast", 1) :], "no table for leaf0"),
        (DUMP[: DUMP.rindex("Unicast")], "cannot be followed"),
        (DUMP.replace(POD.endpoints[0].node, POD.endpoints[2].node), "where the topology has"),
    ],
    ids=["a leaf is missing", "a spine is missing", "a host has moved"],
)
def test_tables_that_do_not_fit_the_cables_are_set_aside(cli, saved, content, said):
    status, out, _ = cli(
        "topology", "audit", saved(dump_topology(POD)), "--routes", saved(content, "t"), "--json"
    )
    (note,) = (note for note in json.loads(out)["notes"] if "set aside" in note)
    assert (status, said in note) == (0, True), note


def test_a_damaged_dump_gives_a_result_or_a_clear_error(saved, cases=120):
    rng, refused = random.Random(0), 0
    for _ in range(cases):
        try:
            topology = with_routes(POD, [saved(mutate(DUMP, rng))])
        except InputError as error:
            assert error.remedy and len(str(error)) < 1000
            refused += 1
        else:
            assert not any(finding.confirmed for finding in analyze(audit(topology)).findings)
    assert 0 < refused < cases


def test_a_run_folder_keeps_the_tables_and_says_if_they_are_damaged(tmp_path):
    save_tables(TABLES, tmp_path)
    stored = load_tables(tmp_path)
    assert (stored.switches, stored.endpoints, stored.read_again) == (TABLES.switches, TABLES.endpoints, True)
    assert np.array_equal(stored.ports, TABLES.ports)
    (tmp_path / TABLES_FILE).write_bytes((tmp_path / TABLES_FILE).read_bytes()[:-30])
    with pytest.raises(InputError, match="is damaged"):
        load_tables(tmp_path)


def test_the_real_tools_files_all_hold_the_same_tables(samples, saved):
    folder = samples / "routes/rail256-ftree"
    topology = load_topology(saved(gzip.decompress((folder / "ibnetdiscover.txt.gz").read_bytes())))
    dumps = [path for path in folder.iterdir() if re.search("fts|fdbs", path.name)]
    first, *others = (with_routes(topology, [dump]).tables for dump in dumps)
    assert others and not first.flaw and all(np.array_equal(t.ports, first.ports) for t in others)
