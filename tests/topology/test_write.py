"""A topology is written as short YAML that loads back equal."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.importers.wiring.exports import fabric
from tests.topology.test_load import HOSTS, POD, parse
from topodiag.topology.layout import assume_wiring
from topodiag.topology.model import Cable, Endpoint, Marks, Node, Switch, Topology
from topodiag.topology.write import dump_topology

NAME = st.one_of(
    st.from_regex(r"[ab]0?[0-3]", fullmatch=True),
    st.text(st.characters(exclude_characters="/", exclude_categories=["Cs"]), min_size=1, max_size=5),
    st.text('ab1[]-, \\"#:', min_size=1, max_size=6),
    st.sampled_from(["null", "~", "n1 n2", "fabric", "leaf0", "7"]),
)
MAYBE = st.none() | st.sampled_from(["x", "y"]) | NAME
NAMES = st.lists(NAME, max_size=2, unique=True).map(tuple)
SPEED = st.none() | st.just(50.0) | st.floats(1e-3, 1e3)


@st.composite
def topologies(draw):
    nodes = draw(
        st.lists(st.builds(Node, NAME, MAYBE, MAYBE), min_size=1, max_size=5, unique_by=lambda n: n.name)
    )
    endpoints = [
        draw(st.builds(Endpoint, st.just(node.name), st.just(rail), NAMES, NAMES, MAYBE, MAYBE))
        for i, node in enumerate(nodes)
        for rail in draw(st.lists(NAME, min_size=int(i == 0), max_size=3, unique=True))
    ]
    switch = st.builds(Switch, NAME, MAYBE, MAYBE, MAYBE, st.booleans())
    switches = draw(st.lists(switch, min_size=1, max_size=4, unique_by=lambda s: s.name))
    names = [e.label for e in endpoints] + [s.name for s in switches]
    cables = []
    for a, b in draw(st.lists(st.permutations(names).map(lambda order: order[:2]), max_size=8)):
        cable, ported = Cable(a, b, draw(SPEED), label=draw(MAYBE)), draw(st.booleans())
        for _ in range(draw(st.integers(1, 3))):
            cables.append(replace(cable, b_port=f"p{len(cables)}" if ported else None))
    marks = Marks(peer_warn=draw(st.floats(0.8, 1)), line_fail=draw(st.floats(0, 0.7)))
    parts = map(tuple, (nodes, endpoints, switches, cables))
    return Topology(draw(NAME), *parts, "ecmp", marks, draw(SPEED), (draw(NAME),))


@settings(max_examples=60)
@given(topologies())
def test_any_topology_loads_back_equal(topology):
    assert parse(dump_topology(topology)) == topology


@pytest.mark.parametrize(
    "topology",
    [
        parse(POD),
        parse(POD + "  layout: top-of-rack\n  uplink_speed: 800G\n"),
        parse(HOSTS + "fabric: {nodes_per_leaf: 24}"),
        parse(HOSTS + "fabric: {spines: 0}"),
        assume_wiring("job", parse(POD).endpoints),
    ],
)
def test_regular_wiring_is_written_in_a_few_lines(topology):
    text = dump_topology(topology)
    assert parse(text) == topology
    assert text.count("\n") <= 12


def test_three_tiers_with_a_layouts_names_are_not_taken_for_one():
    links = '[{a: "n[1-2]/r", b: leaf0}, {a: leaf0, b: spine0, count: 9}, {a: spine0, b: "core[1-999]"}'
    topology = parse(f'fabric: {{links: {links}, {{a: core1, b: "spine[1-999]"}}]}}')
    assert parse(dump_topology(topology)) == topology


def test_ports_are_written_as_ranges():
    assert '{a: leaf0, b: spine1, count: 2, a_port: "[7-8]", b_port: "[1-2]"' in dump_topology(fabric())
