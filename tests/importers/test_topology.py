"""What holds for a topology in every format, however the file was saved or damaged."""

import codecs
import gzip
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.importers.wiring import exports
from tests.importers.wiring.exports import fabric, mutate, parse, wiring
from topodiag.analysis.audit.run import audit
from topodiag.errors import InputError
from topodiag.hostrange import escape, expand
from topodiag.importers.topology import load_topology, parse_topology
from topodiag.topology.summary import summarise
from topodiag.topology.write import dump_topology

FABRICS = st.builds(
    fabric,
    nodes=st.integers(2, 12),
    rails=st.integers(1, 4),
    nodes_per_leaf=st.integers(2, 6),
    spines=st.integers(0, 3),
    links=st.integers(1, 3),
    arrangement=st.sampled_from(["rail-optimized", "top-of-rack"]),
)


@pytest.mark.parametrize("export", exports.CABLE_LISTS)
@settings(max_examples=10)
@given(FABRICS)
def test_an_exported_fabric_is_imported_as_it_was(export, original):
    imported = parse(export(original))
    assert imported.labels == original.labels
    assert wiring(imported) == wiring(original)
    assert parse(dump_topology(imported)) == imported


@pytest.mark.parametrize("export", [exports.slurm_conf, exports.slurm_yaml])
@settings(max_examples=10)
@given(FABRICS)
def test_slurm_keeps_which_node_is_under_which_switch(export, original):
    def tree(topology):
        return {(cable.a.partition("/")[0], cable.b) for cable in topology.cables}

    imported = parse(export(original))
    assert tree(imported) == tree(original)
    assert {cable.gbytes_per_s for cable in imported.cables} == {None}
    assert parse(dump_topology(imported)) == imported


SAVES = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: "\n\n" + text.replace("\n", " \n\n"),
    "fenced": lambda text: f"```text\n{text}```\n",
    "no last newline": str.rstrip,
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode("cp1252"),
    "pasted": lambda text: "".join(f"    {line}\n" for line in text.expandtabs().splitlines()),
}


@pytest.mark.parametrize("export", [*exports.ALL, dump_topology, lambda _: exports.NVIDIA_SMI])
@pytest.mark.parametrize("save", SAVES)
def test_how_a_file_was_saved_makes_no_difference(saved, export, save):
    text = export(fabric(4, 2, 2))
    assert load_topology(saved(SAVES[save](text))) == parse(text)


@pytest.mark.parametrize("export", [*exports.CABLE_LISTS, exports.slurm_conf])
def test_a_title_or_a_prompt_above_makes_no_difference(export):
    text = export(fabric(4, 2, 2))
    assert parse(f"Fabric: hall 2, as built\nadmin@head:~$ cat pod\n{text}admin@head:~$ \n") == parse(text)


def test_keys_and_headings_may_be_in_any_case():
    assert parse("NODES: n1\nRails: 2\nFabric: {Routing: ECMP}") == parse(
        "nodes: n1\nrails: 2\nfabric: {routing: ecmp}"
    )
    assert parse("SWITCHNAME=s NODES=n[1-2]") == parse("SwitchName=s Nodes=n[1-2]")


@pytest.mark.parametrize("export", [*exports.INFINIBAND, exports.dot])
@pytest.mark.parametrize("share", [0.1, 0.35, 0.5, 0.8, 0.95])
@pytest.mark.parametrize("whole_lines", [True, False])
def test_a_file_cut_short_says_so(export, share, whole_lines):
    text = export(fabric())
    text = text[: int(share * len(text))]
    try:
        said = " ".join(parse(text[: text.rindex("\n") + 1] if whole_lines else text).notes)
    except InputError as error:
        said = str(error)
    assert "cut short" in said


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (gzip.compress(b"nodes: n1"), "gunzip"),
        (b"PK\x03\x04", "CSV"),
        (b"\x7fELF\x02\x01\x01\0\0\0", "binary"),
        ("nodes: n1".encode("utf-16")[:-1], "cut short"),
        (b"Dear all,\nthe cluster is late.\n", "known format"),
        (b"round,src,dst,GB/s\n0,a/0,b/0,1\n", "analyze"),
        (b"SwitchName=s0 Nodes=n1\nSwitchName=top Switches=s[0-1]\n", "pod:2: s1"),
        (b"SwitchName=s0 Nodes=n1\nSwitchName=s1 Nodes=n[2-", "pod:2:"),
        (b"SwitchName=s0 Nodes=n1\nSwitchName=s0 Nodes=n2", "twice"),
        (b"SwitchName=s0 Nodes=n1\nSwtichName=s1 Nodes=n2\n", "pod:2: this line is misspelt"),
        (b"SwitchName=s0 Nodes=n1,\nn[2-3]\n", "pod:2: this line is misspelt, wrapped"),
        (b"SwitchName=s0 Level=0 Nodes=n1\nSwitchName=top Level=1 Nodes=n1\n", "pod:2: top is cut short"),
        (b"a,a port,b,b port\nn1,ib0,leaf,1\n,ib1,leaf,2\n", "merged cell"),
        (b"a,a port,b,b port,qty\nn1,ib0,leaf,1,2\n", "pod:2: this row cannot stand for 2"),
        (b"version: 2\nplanes: 4\n", "pod:1: version: this topodiag reads version 1"),
        (b"rank 0=n1 slot=0\nrank 1=n2 slot=0\n", "known format"),
        (b"- topology: t\n  flat: true\n", "no nodes"),
        (b"a,a port,b,b port\nn1,ib0,leaf,1\nn2,ib0,leaf,1\n", "pod:3: port 1 of leaf"),
        (b"a,a port,b,b port\nn1,ib0,leaf,1\nn2,ib0,le", "pod:3: the file is cut short"),
        (b"a,b\nred,green\nred,blue\ngreen,blue\n", "which devices are hosts"),
        (b"graph {" + b"{" * 5000, "nested"),
        (exports.NVIDIA_SMI[:-15].encode(), "legend"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_gets_its_cause(cli, saved, content, words):
    status, out, error = cli("topology", "import", saved(content))
    assert (status, out) == (2, "")
    assert words in error


def test_yaml_that_resembles_a_sheet_is_still_yaml():
    assert len(parse("# from, to\nfabric:\n  links:\n  - {a: n/r, b: switch}\n").cables) == 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ibnetdiscover/topograph-dgx-ndr.out", (542, 40, 1074)),
        ("iblinkinfo/iblinkinfo-default.txt", (542, 40, 1074)),
        ("iblinkinfo/iblinkinfo-line.txt", (542, 40, 1074)),
        ("ibnetdiscover/superbench-azure.txt", (10, 8, 17)),
        ("ibnetdiscover/ibtopotool-3.topo", (6, 2, 10)),
        ("ibnetdiscover-ports/treydock-test.out", (3, 4, 4)),
        ("slurm-topology-conf/topograph-tree.conf", (96, 19, 114)),
        ("slurm-topology-conf/topograph-block.conf", (96, 0, 0)),
        ("slurm-topology-conf/azure-tree.conf", (16, 6, 21)),
        ("slurm-topology-yaml/slinky.yaml", (4, 3, 6)),
        ("cabling/sonic-lab-links.csv", (1, 11, 77)),
        ("hostfile/openmpi-names", (2, 0, 0)),
        ("nvidia-smi-topo/asus-4gpu-4nic-spaces.txt", (4, 0, 0)),
        ("nvidia-smi-topo/roce-2gpu-4nic-tabs.txt", (2, 0, 0)),
        ("nvidia-smi-topo/v100-mlx5-columns.txt", (1, 0, 0)),
    ],
)
def test_public_samples_give_their_counts_and_load_back(cli, samples, name, expected):
    shown = json.loads(cli("topology", "show", samples / name, "--json")[1])
    assert (shown["endpoints"], shown["switches"], shown["cables"]) == expected
    assert parse(cli("topology", "import", samples / name)[1]) == load_topology(samples / name)


def test_the_truncated_public_sample_says_so(cli, samples):
    status, _, error = cli("topology", "show", samples / "ibnetdiscover/topograph-truncated.out")
    assert status == 2
    assert "cut short" in error


@pytest.mark.parametrize(
    "text", ["rails: 1\nnodes: gpu{08..11}", "rails: 1\nnodes: gpu{08,09,10,11}", "gpu{08..11} slots=8"]
)
def test_a_range_may_be_written_as_in_a_shell(text):
    assert [node.name for node in parse(text).nodes] == ["gpu08", "gpu09", "gpu10", "gpu11"]


@pytest.mark.parametrize("name", ["gpu01..gpu04", "gpu01...04", "rack{a..d}", "gpu{1..9..2}"])
def test_other_dotted_ranges_are_shown_the_right_form(name):
    with pytest.raises(InputError, match=r"gpu\[001-064"):
        parse(f"nodes: {name}")
    assert expand(escape(name)) == [name]


LAYOUT = (
    "nodes: [{name: 'n[1-4]', rack: A}]\nrails: 2\nspeed: NDR\nfabric:\n  spines: 2\n  nodes_per_leaf: 2\n"
)


@pytest.mark.parametrize(
    "export", [*exports.ALL, dump_topology, lambda _: exports.NVIDIA_SMI, lambda _: LAYOUT]
)
def test_whatever_is_read_can_be_shown_written_and_audited(export, cases=80):
    original, rng = exports.fabric(4, 2, 2, 2, 1), random.Random(0)
    text, refused = export(original), 0
    for _ in range(cases):
        try:
            topology = parse_topology(mutate(text, rng), "pod")
        except InputError as error:
            assert error.file == "pod"
            assert error.remedy
            assert len(str(error)) < 1000
            refused += 1
            continue
        assert parse_topology(dump_topology(topology), "pod") == topology
        assert summarise(topology)["endpoints"] > 0
        for pair in (topology, None), (topology, original), (original, topology):
            try:
                audit(*pair)
            except InputError as error:
                assert error.remedy
    assert 0 < refused < cases
