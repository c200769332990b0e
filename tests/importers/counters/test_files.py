"""Each tool's readings, through `topology audit`."""

import gzip
import json
import os
import random
import re
from contextlib import suppress

import pytest

from tests.importers.wiring.exports import mutate
from topodiag.analysis.analyze import analyze
from topodiag.analysis.audit.run import audit
from topodiag.errors import InputError
from topodiag.importers.counters import files
from topodiag.importers.counters.reading import Format, Port, Reading
from topodiag.importers.topology import parse_topology
from topodiag.journal.records import Run

DUMP = """
Switch 40 "S-00000000000000a1" # "MF0;leaf1:MQM9700/U1" enhanced port 0 lid 7 lmc 0
[1] "H-00000000000000b1"[1](b1) # "gpu1 mlx5_0" lid 11 4xNDR
[2] "H-00000000000000b2"[1](b2) # "gpu1 mlx5_1" lid 12 4xNDR
[31] "S-00000000000000a2"[4] # "MF0;spine1:MQM9700/U1" lid 8 4xNDR
Switch 40 "S-00000000000000a2" # "MF0;spine1:MQM9700/U1" enhanced port 0 lid 8 lmc 0
[4] "S-00000000000000a1"[31] # "MF0;leaf1:MQM9700/U1" lid 7 4xNDR
Ca 1 "H-00000000000000b1" # "gpu1 mlx5_0"
[1](b1) "S-00000000000000a1"[1] # lid 11 lmc 0 "MF0;leaf1:MQM9700/U1" lid 7 4xNDR
Ca 1 "H-00000000000000b2" # "gpu1 mlx5_1"
[1](b2) "S-00000000000000a1"[2] # lid 12 lmc 0 "MF0;leaf1:MQM9700/U1" lid 7 4xNDR
"""
CABLE, HOST = ("cable:leaf1:31 spine1:4", "fail"), ("endpoint:gpu1/mlx5_1", "fail")


def sweep(counters="", heading='0xa1 "MF0;leaf1:MQM9700/U1"', port="0xa1 port 31", ports=6, more=""):
    listed = f"Errors for {heading}\n   GUID 0xa1 port ALL: {counters}\n   GUID {port}: {counters}\n"
    return (
        f"{listed * bool(counters)}\n## Summary: 4 nodes checked, 1 bad nodes found\n"
        f"##          {ports} ports checked, 1 ports have errors beyond threshold\n"
        f"{more or '## Thresholds: '}\n## Suppressed:\n"
    )


def perfquery(errors, lid=7, port=31):
    return (
        f"# Port extended counters: Lid {lid} port {port} (CapMask: 0x5A00 CapMask2: 0x0000000)\n"
        f"PortSelect:......................{port}\nCounterSelect:...................0x0000\n"
        f"SymbolErrorCounter:..............{errors}\nPortXmitWait:....................0\n"
    )


def mlxlink(as_json=False, **changes):
    sections = {
        "Operational Info": {
            "State": changes.get("state", "Active"),
            "Speed": changes.get("speed", "IB-NDR"),
            "Width": changes.get("width", "4x"),
        },
        "Physical Counters and BER Info": {
            "Effective Physical BER": changes.get("effective", "15E-255"),
            "Raw Physical BER": changes.get("raw", "5E-10"),
            "Link Down Counter": "3",
        },
        "Module Info": {
            "Cable Type": changes.get("cable", "Optical Module (separated)"),
            "Rx Power Current [dBm]": f"{changes.get('power', '1.5,1.6,2,1.7')} [-9.914..6.999]",
        },
    }
    if as_json:
        return json.dumps({"result": {"output": sections}, "status": {"code": 0}}, indent=1)
    return "".join(
        f"{title}\n-----\n" + "".join(f"{name:<32}: {value}\n" for name, value in fields.items())
        for title, fields in sections.items()
    )


def table(*rows, header="time,device,port,counter,value"):
    return "\n".join([header, *rows])


MANY = "[SymbolErrorCounter == 1200 (1.172K)]"
CASES = {
    "ibqueryerrors": ([sweep(), sweep(MANY)], [CABLE]),
    "both in one file": ([sweep() + "$ ibqueryerrors\n" + sweep(MANY)], [CABLE]),
    "an adapter": ([sweep(), sweep(MANY, '"gpu1 mlx5_1"', "0xb2 port 1")], [HOST]),
    "no rise": ([sweep(MANY), sweep(MANY)], []),
    "one reading": ([sweep(MANY)], []),
    "unread in between": ([sweep(MANY), sweep(), sweep(MANY)], []),
    "unread before": ([sweep(ports=2), sweep(MANY)], [(CABLE[0], "warn")]),
    "a failed query before": ([sweep(more="##   1 PMA query failures"), sweep(MANY)], [(CABLE[0], "warn")]),
    "under the tool's threshold": (
        [sweep(more="## Thresholds: [SymbolErrorCounter = 1190]"), sweep(MANY)],
        [],
    ),
    "perfquery": ([perfquery(5), perfquery(900)], [CABLE]),
    "perfquery of a host": ([perfquery(5, 12, 1), perfquery(900, 12, 1)], [HOST]),
    "perfquery named by its file": (
        {"0xa1.before": perfquery(5, 99), "leaf1.after": perfquery(900, 99)},
        [CABLE],
    ),
    "mlxlink, healthy": ({"leaf1_31.txt": mlxlink()}, []),
    "mlxlink, raw": ({"leaf1-p31.txt": mlxlink(raw="2E-4")}, [CABLE]),
    "mlxlink, copper": ({"leaf1:31": mlxlink(raw="2E-6", cable="Passive copper cable")}, [CABLE]),
    "mlxlink, JSON": ({"mlxlink_gpu1_mlx5_1.json": mlxlink(True, effective="3E-9")}, [HOST]),
    "mlxlink, dim": (["# mlxlink -d lid-7 -p 16/1 -m -c\n" + mlxlink(power="1,-12.5,1,1")], [CABLE]),
    "mlxlink, unused lanes": ({"leaf1_31": mlxlink(power="1,1,-40,-40", width="2x", speed="IB-XDR")}, []),
    "mlxlink, one lane": ({"leaf1_31": mlxlink(width="1x")}, [CABLE]),
    "mlxlink, slow Ethernet": ({"leaf1_31": mlxlink(speed="100GbE")}, [CABLE]),
    "mlxlink, no link": ({"leaf1_31": mlxlink(state="Polling", speed="N/A", width="N/A")}, [CABLE]),
    "mlxlink, on a host": (
        ["root@gpu1:~# mlxlink -d mlx5_1 -c --json\n" + mlxlink(True, raw="1E-3")],
        [HOST],
    ),
    "CSV": (
        [table("2027-01-05T10:09:00Z,leaf1,31,CRC errors,900", "2027-01-05 10:00,LEAF1,31,CRC errors,5")],
        [CABLE],
    ),
    "CSV, a week apart": (
        [table("0,leaf1,31,symbol_error,0"), table("604800,leaf1,31,symbol_error,900")],
        [],
    ),
    "CSV, by a spreadsheet": (
        [
            "Time;Device;Port;Counter;Value\nbefore;gpu1;mlx5_1;symbol_error;5\nafter;gpu1;mlx5_1;symbol_error;1.200"
        ],
        [HOST],
    ),
}


def save_all(saved, files):
    named = files if isinstance(files, dict) else {f"reading{i}": text for i, text in enumerate(files)}
    return [saved(text, name) for name, text in named.items()]


@pytest.mark.parametrize("files, expected", CASES.values(), ids=CASES)
def test_readings_name_their_link_and_the_run_folder_keeps_them(cli, saved, tmp_path, files, expected):
    flags = [word for file in save_all(saved, files) for word in ("--counters", file)]
    audited = cli("topology", "audit", saved(DUMP), *flags, "--out", tmp_path / "run", "--json")
    for file in flags[1::2]:
        file.unlink()
    for _, out, _ in audited, cli("report", tmp_path / "run", "--json"):
        assert [(finding["id"], finding["severity"]) for finding in json.loads(out)["findings"]] == expected


def folder_of(tmp_path, **files):
    """Make a folder of readings, each given as its text and the minute at which it was saved."""
    (folder := tmp_path / "readings").mkdir()
    for name, (text, minute) in files.items():
        (folder / name).write_text(text)
        os.utime(folder / name, (1.8e9 + 60 * minute,) * 2)
    return folder


EARLY, LATE = (table(f"2027-01-05T10:0{m}:00Z,leaf1,31,CRC errors,{n}") for m, n in ((0, 5), (9, 900)))


@pytest.mark.parametrize(
    "files",
    [
        {"before": (sweep(), 0), "after": (sweep(MANY), 9)},
        {"before": (perfquery(5), 0), "after": (perfquery(900), 9), "host": (perfquery(0, 12, 1), 9)},
        {"before": (EARLY, 9), "after": (LATE, 0)},
    ],
)
def test_a_folder_s_readings_are_ordered_by_their_times_and_stored_so(cli, saved, tmp_path, files):
    line = "topology", "audit", saved(DUMP), "--counters", folder_of(tmp_path, **files), "--json"
    outputs = cli(*line), cli(*line, "--out", tmp_path / "run"), cli("analyze", tmp_path / "run", "--json")
    for _, out, _ in outputs:
        assert [(finding["id"], finding["severity"]) for finding in json.loads(out)["findings"]] == [CABLE]


@pytest.mark.parametrize(
    "files, said",
    [
        ({"before": (sweep(), 0), "after": (sweep(MANY), 0)}, "saved at the same moment"),
        ({"before": (perfquery(5), 0), "after": (perfquery(900), 0)}, "saved at the same moment"),
        ({"before": (sweep(), 9), "after": (sweep(MANY), 0)}, "has lower counts"),
        ({"before": (EARLY, 0), "copy": (EARLY, 9)}, "given twice"),
    ],
)
def test_a_folder_whose_order_cannot_be_known_is_refused(cli, saved, tmp_path, files, said):
    status, _, error = cli("topology", "audit", saved(DUMP), "--counters", folder_of(tmp_path, **files))
    assert (status, said in error) == (2, True)


def test_the_sweeps_of_two_subnets_need_no_order(cli, saved, tmp_path):
    folder = folder_of(tmp_path, a=(sweep(MANY, ports=3), 0), b=(sweep(ports=3), 0))
    assert cli("topology", "audit", saved(DUMP), "--counters", folder)[0] == 0


@pytest.mark.parametrize("again", ["readings/only", "readings/../readings/only", "readings", "link"])
def test_one_file_is_refused_as_two_readings(cli, saved, tmp_path, again):
    file = folder_of(tmp_path, only=(sweep(MANY), 0)) / "only"
    (tmp_path / "link").symlink_to(file)
    flags = "--counters", file, "--counters", tmp_path / again, "--out", tmp_path / "run"
    status, _, error = cli("topology", "audit", saved(DUMP), *flags)
    assert (status, "given twice" in error, (tmp_path / "run").exists()) == (2, True, False)


def swept(saved, *texts):
    run = audit(parse_topology(DUMP, "pod"))
    return analyze(Run(run.topology, run.records, counters=tuple(save_all(saved, texts))))


def test_sweeps_in_the_wrong_order_are_said_to_be(saved):
    assert any("not in the order taken" in note for note in swept(saved, sweep(MANY), sweep()).notes)


def test_the_sweeps_of_another_fabric_watch_no_cable(saved):
    foreign = sweep(MANY, heading='0xf1 "MF0;edge9:MQM9700/U1"', port="0xf1 port 31")
    assert swept(saved, sweep(), sweep()).watched_cables["link-downs"].all()
    assert swept(saved, sweep(), foreign).watched_cables == {}


@pytest.mark.parametrize(
    "text, said",
    [
        (mlxlink(), "name the file after a port"),
        (mlxlink() * 2, "several outputs"),
        (mlxlink(True)[:-40], "cut short"),
        (perfquery(5, 99), "'lid 99'"),
        (sweep(MANY).replace("K)]", "K"), "reading:2: this line of ibqueryerrors"),
        (table("0,leaf9,1,symbol_error,3"), "none of these ports"),
        (table("0,leaf1,31,symbol_error,many"), "reading:2: 'many' is not a number"),
        ("ibwarn: [7] mad_rpc_open_port: can't open UMAD port", "the tool failed"),
        (table("05/01/2027 10:00,leaf1,31,symbol_error,3"), "is not ISO 8601"),
        (table("46392.41,leaf1,31,symbol_error,3", "46392.54,leaf1,31,symbol_error,9"), "count of days"),
        (DUMP, "not a reading of counters"),
    ],
)
def test_a_bad_reading_is_refused_with_its_cause_before_anything_is_written(cli, saved, tmp_path, text, said):
    flags = "--counters", saved(text, "reading"), "--out", tmp_path / "run"
    status, _, error = cli("topology", "audit", saved(DUMP), *flags)
    assert (status, said in error, (tmp_path / "run").exists()) == (2, True, False)


@pytest.mark.parametrize(
    "case", ["both in one file", "perfquery", "mlxlink, dim", "mlxlink, on a host", "CSV"]
)
def test_a_damaged_reading_gives_a_result_or_a_clear_error(saved, case):
    run, rng, read = audit(parse_topology(DUMP, "pod")), random.Random(0), 0
    for _ in range(60):
        file = saved(mutate("".join(CASES[case][0]), rng))
        with suppress(InputError):
            result = analyze(Run(run.topology, run.records, counters=(file,)))
            assert all(len(finding.summary) < 1000 for finding in result.findings)
            read += 1
    assert 0 < read < 60


@pytest.mark.parametrize("tool", ["ibqueryerrors-report-port", "perfquery"])
def test_the_real_tools_files_name_the_cable_that_had_errors(cli, saved, samples, tool):
    dump = saved(gzip.decompress((samples / "routes/rail256-ftree/ibnetdiscover.txt.gz").read_bytes()))
    flags = [
        w for when in ("before", "after") for w in ("--counters", samples / f"counters/{tool}-{when}.txt")
    ]
    found = json.loads(cli("topology", "audit", dump, *flags, "--json")[1])["findings"]
    assert [finding["id"] for finding in found] == ["cable:leaf3r3:17 spine0:31"]


@pytest.mark.parametrize("name", ["mft-4.34.1-400g-dr4.json", "module-excerpt.txt"])
def test_healthy_ports_of_real_sites_pass_and_fail_once_dimmed(cli, saved, samples, name):
    text = (samples / "mlxlink" / name).read_text()
    for reading, status in (text, 0), (text.replace("3.253", "-13").replace("1.989", "-13"), 1):
        assert cli("topology", "audit", saved(DUMP), "--counters", saved(reading, "leaf1_31"))[0] == status


def test_a_new_format_needs_only_a_reader_and_a_line_in_the_list(cli, saved, monkeypatch):
    def read(text, file):
        counters = {name: int(value) for name, value in re.findall(r"(\w+) is (\d+)", text)}
        return [Reading(file, "portstat", {Port("", ""): counters}, named_by_file=True)]

    monkeypatch.setattr(files, "FORMATS", [Format("portstat", read, re.compile("^portstat")), *files.FORMATS])
    before = saved("portstat\nLinkDownedCounter is 1\n", "leaf1_31.before.txt")
    after = saved("portstat\nLinkDownedCounter is 4\n", "leaf1_31.after.txt")
    _, out, _ = cli("topology", "audit", saved(DUMP), "--counters", before, "--counters", after, "--json")
    assert [(finding["id"], finding["severity"]) for finding in json.loads(out)["findings"]] == [CABLE]
