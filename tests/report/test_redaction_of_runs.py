"""Whatever its machines are called, no kind of run names one in any redacted format."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import topodiag
from tests.report.examples import bisection_of, collective, pod, run_of
from topodiag.analysis.audit.run import audit
from topodiag.hostrange import abridge
from topodiag.journal.records import (
    CollectiveRound,
    End,
    Key,
    Launch,
    Notice,
    Notices,
    PairRound,
    Run,
    Status,
    StepEnd,
)
from topodiag.report.formats import RENDERERS, render
from topodiag.report.redaction import is_safe
from topodiag.report.spec import make_view

# Each name has a telling stem, which no English word holds. The first six are the cluster's hosts, the next
# two its leaves, and the last four are in no topology.
STEMS = st.lists(st.from_regex("[qxz]{2}[a-z]{4}", fullmatch=True), min_size=12, max_size=12, unique=True)
FORMS = st.lists(
    st.sampled_from(["{}", "{}07", "{}-a1", "gpu-{}", "{}_b", "{}.corp.example", "R2{}"]),
    min_size=12,
    max_size=12,
)
BIRDS = "falcon osprey kestrel merlin harrier condor buzzard goshawk ubuntu debian petrel shrike"
ENGLISH = ["storage", "archive", "console", "copper", "relay", "router"]
ENGLISH += ["station", "speaker", "master", "library", "cabinet", "governor"]
STORED = sorted(path.parent for path in (Path(__file__).parents[1] / "stored").glob("*/*/journal.jsonl"))


def cluster(names):
    topology, leaves = pod(names[:6]), {"leaf0": names[6], "leaf1": names[7]}
    return replace(
        topology,
        switches=tuple(replace(s, name=leaves.get(s.name, s.name)) for s in topology.switches),
        cables=tuple(replace(c, a=leaves.get(c.a, c.a), b=leaves.get(c.b, c.b)) for c in topology.cables),
    )


def complaint(names):
    """Return what a library might say, of hosts in the cluster and outside it."""
    return f"{names[1]}: NCCL WARN connect to {names[8]}<4000> failed, via {abridge(names[9:])}"


def with_records(topology, command, records):
    everyone = tuple(range(len(topology.endpoints)))
    launch = Launch(1.8e9, command, "nccl", everyone, ranks=everyone, settings={"hosts": topology.labels[:2]})
    return Run(topology, lambda: [launch, *records, End(launch.time)])


def diagnosis(names, _):
    return run_of(cluster(names), {f"{names[0]}/mlx5_1": 0.5, f"{names[3]}/mlx5_0": 0})


def bisection(names, _):
    return bisection_of(cluster(names), {f"{names[0]}/mlx5_1": 0.5})


def burn_in(names, _):
    records, healthy = [], run_of(cluster(names))
    for cycle, run in enumerate([healthy, run_of(healthy.topology, {f"{names[0]}/mlx5_1": 0.5}), healthy]):
        time = 1.8e9 + 600 * cycle
        rounds = (record for record in run.records() if isinstance(record, PairRound))
        records += [replace(r, key=r.key._replace(cycle=cycle), time=time) for r in rounds]
        records += [StepEnd(cycle, 0, time), Notices(time, (Notice("note", "log", "", complaint(names)),))]
    return with_records(healthy.topology, "burnin", records)


def collectives(names, _):
    rows = (
        collective(f"node:{names[0]}", status=Status.FAILED, detail=complaint(names), variant=names[9]),
        collective(f"leaf:{names[6]}", endpoints=(0, 2), wrong=3, wrong_endpoints=(2,)),
    )
    return with_records(cluster(names), "collectives", [CollectiveRound(Key(), 0, rows), StepEnd(0, 0, 0)])


def preflight(names, _):
    notices = [
        Notice(level, kind, target, complaint(names), f"ask {names[10]}")
        for level, kind, target in (
            ("fail", "degraded", f"{names[0]}/mlx5_0"),
            ("warn", "drift", names[11]),
            ("incomplete", "placement", names[8]),
            ("note", "surplus", ""),
        )
    ]
    return with_records(cluster(names), "preflight", [Notices(0, tuple(notices))])


def saved(path, lines):
    path.write_text("\n".join(lines) + "\n")
    return path


def audit_against_a_plan(names, folder):
    """The plan has an absent host, and an absent switch with hosts of its own. Labels hold hosts' names."""
    head = "Label,Host,NIC,Switch,Port"
    rows = [f"{h}p{k},{h},mlx5_{k},{names[6 + k]},{i + 1}" for i, h in enumerate(names[:6]) for k in range(2)]
    absent = [f"x,{host},mlx5_0,{names[8]},{i + 1}" for i, host in enumerate(names[9:])]
    built = saved(folder / "built.csv", [head, *rows[:-2]])
    plan = saved(folder / f"{names[9]}.csv", [head, *rows, *absent])
    return audit(topodiag.load_topology(built), topodiag.load_topology(plan))


def audit_of_a_dump(names, folder):
    """Two machines share each of the last names, so the import renames them and says so in a note."""
    hosts = [*names[:6], *names[8:], *names[8:]]
    lines = []
    for i, host in enumerate(hosts):
        ca, sw = f"CA {i + 2} 1 0xaa{i + 1:014x}", f"SW 1 {i + 1} 0xbb00000000000001"
        lines += [
            f"{ca} 4x HDR - {sw} ( '{host} mlx5_0' - '{names[6]}' )",
            f"{sw} 4x HDR - {ca} ( '{names[6]}' - '{host} mlx5_0' )",
        ]
    return audit(topodiag.load_topology(saved(folder / "dump.txt", lines)))


def measurement_csv(names, folder):
    pairs = [(a, b) for a in names[:6] for b in names[:6] if a != b]
    rows = [f"{i},{a},{b},{5 if a == names[0] else 45}" for i, (a, b) in enumerate(pairs)]
    return topodiag.load_run(saved(folder / "rates.csv", ["round,src,dst,GB/s", *rows]))


def nccl_tests_log(names, folder):
    lines = [
        "# nThread 1 nGpus 1 minBytes 8 maxBytes 8 step: 2(factor) warmup iters: 5 iters: 20 validation: 1",
        "# Using devices",
        *(f"#  Rank  {i} Group  0 Pid 4100 on {names[i]} device  0 [0x18] NVIDIA H100" for i in range(2)),
        f"{names[1]}:4100:4200 [0] NCCL WARN connect to {names[8]}<4000> failed",
        f"{names[1]}: Test NCCL failure common.cu:1001 'remote process exited on {names[9]}'",
    ]
    return topodiag.load_run(saved(folder / f"sendrecv_{names[0]}_from_{names[10]}.log", lines))


RUNS = (diagnosis, bisection, burn_in, collectives, preflight)
RUNS += (audit_against_a_plan, audit_of_a_dump, measurement_csv, nccl_tests_log)


def named(view, format, names):
    text = re.sub(r'"base64":"[^"]*"', "", render(view, format)).lower()
    return [name for name in names if name in text]


def assert_redacted(plain, redacted, names):
    """The names are in the plain report and in no redacted one, which has the same findings."""
    assert named(plain, "json", names)
    leaks = {format: named(redacted, format, names) for format in RENDERERS}
    assert leaks == {format: [] for format in RENDERERS}
    assert [(f.kind, f.severity) for f in redacted.result.findings] == [
        (f.kind, f.severity) for f in plain.result.findings
    ]


@pytest.mark.parametrize("make_run", RUNS)
@settings(max_examples=6)
@given(stems=STEMS, forms=FORMS)
@example(stems=BIRDS.split(), forms=12 * ["{}"])
def test_no_name_is_left(make_run, stems, forms):
    with tempfile.TemporaryDirectory() as folder:
        run = make_run([form.format(stem) for form, stem in zip(forms, stems, strict=True)], Path(folder))
    plain = make_view(run)
    assert_redacted(plain, make_view(plain.result, redacted=True), (*stems, "corp.example"))


def test_the_english_names_are_words_that_free_text_may_keep():
    assert all(map(is_safe, ENGLISH))


@pytest.mark.parametrize("make_run", RUNS)
def test_no_name_is_left_that_is_also_an_english_word(make_run, tmp_path):
    # Nothing shows that the last three are names where only a library's error has them, in running text.
    only_quoted = make_run in (burn_in, collectives, preflight, nccl_tests_log)
    names = [*ENGLISH[:9], *BIRDS.split()[9:]] if only_quoted else ENGLISH
    plain = make_view(make_run(names, tmp_path))
    assert_redacted(plain, make_view(plain.result, redacted=True), names)


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_a_stored_run_loses_its_names_and_none_of_its_words(folder, tmp_path):
    """Its cluster, its last rail, two hosts and two switches are given English names."""
    topology = topodiag.load_topology(folder / "topology.yaml")
    switches = [switch.name for switch in topology.switches if not switch.assumed]
    old = [topology.name, topology.rails[-1], *(node.name for node in topology.nodes[:2]), *switches[:2]]
    old = [name for name in old if not name.isdigit()]
    new = dict(zip(old, ENGLISH, strict=False))
    pattern = re.compile(rf"\b(?:{'|'.join(map(re.escape, old))})\b")

    def renamed(text):
        return pattern.sub(lambda name: new[name[0]], text)

    (tmp_path / "topology.yaml").write_text((folder / "topology.yaml").read_text())
    (tmp_path / "journal.jsonl").write_text(renamed((folder / "journal.jsonl").read_text()))
    topology = replace(
        topology,
        name=new[topology.name],
        nodes=tuple(replace(node, name=renamed(node.name)) for node in topology.nodes),
        endpoints=tuple(replace(e, node=renamed(e.node), rail=renamed(e.rail)) for e in topology.endpoints),
        switches=tuple(replace(switch, name=renamed(switch.name)) for switch in topology.switches),
        cables=tuple(replace(c, a=renamed(c.a), b=renamed(c.b)) for c in topology.cables),
    )
    plain = make_view(replace(topodiag.load_run(tmp_path), topology=topology))
    redacted = make_view(plain.result, redacted=True)
    assert_redacted(plain, redacted, new.values())
    said = [text for f in redacted.result.findings for text in (f.id, f.summary, f.action, *f.evidence)]
    assert [text for text in (*said, *redacted.result.notes) if "name-" in text] == []
