import json
import re
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.report import safe_words
from tests.report.examples import (
    SLOW,
    audit_of,
    collective,
    pod,
    quantum_2,
    result_of,
    swapped,
    unplugged,
    with_everything,
)
from topodiag.analysis.result import Waiver
from topodiag.core.findings import Finding
from topodiag.report.formats import RENDERERS, render
from topodiag.report.redaction import Pseudonyms, is_safe, redact
from topodiag.report.spec import make_signoff_view, make_view
from topodiag.report.view import View
from topodiag.topology.layout import assume_wiring
from topodiag.topology.model import Cable, ConnectUplinks, Endpoint, Port, RestoreSwitch, Swap, Switch

SECRETS = (
    "gpu0",
    "leaf1",
    "spine0",
    "10.20.30.40",
    "a088c2",
    "corp.example",
    "alice",
    "apollo",
    "login7",
    "ghost9",
    "Row 9",
    str(Path.cwd()),
)


def names():
    return Pseudonyms(["gpu001", "gpu002", "gpu0011", "cn-7.corp.example", "odd name"], ["leaf1"])


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("gpu001/mlx5_0 and gpu0011, on leaf1:7.", "host-0001/mlx5_0 and host-0003, on switch-0001:7."),
        ("GPU002.corp.example failed", "host-0002 failed"),
        ("cn-7 and odd name", "host-0004 and host-0005"),
        ("drain gpu[001-002].", "drain host-[0001-0002]."),
        ("gpu[001,003,0...", "[names]"),
        ("nccl_N2_gpu001_gpu002", "name-0001_host-0001_host-0002"),
        (
            "10.1.2.3<4000> then 10.1.2.3:80, 10.1.2.4",
            "address-0001<4000> then address-0001:80, address-0002",
        ),
        ("fe80::1%ib0 is fe80:0:0:0:0:0:0:1", "address-0001%ib0 is address-0001"),
        ("GID ::ffff:10.1.2.3", "GID address-0001"),
        (
            "localGid fe80::946d:0:0 remoteGidsfe80::946d:2:100",
            "localGid address-0001 remoteGidsaddress-0002",
        ),
        ("MAC 0C:42:A1:00:11:22", "MAC address-0001"),
        ("0x0002c90300a1b2c3, H-0002C90300A1B2C3", "guid-0001, H-guid-0001"),
        ("0002:c903:00a1:b2c3 or 0x2c90300a1b2c3", "guid-0001 or guid-0001"),
        ("from login.corp.example", "from host-0006"),
        ("gpu099 and leaf7 are not in the file", "host-0006 and switch-0002 are not in the file"),
        ("gpu[002-003]", "host-[0002,0006]"),
        ("read /home/alice/pod.yaml", "read .../name-0001"),
        ("falcon, login-1, storage-a and 10-0-0-7", "name-0001, name-0002, name-0003 and name-0004"),
        ("from kite[1-3]", "from name-[0001-0003]"),
    ],
)
def test_identifiers_are_replaced_consistently(text, redacted):
    assert names().scrub(text) == redacted


@pytest.mark.parametrize(
    "text",
    [
        "24.1 GB/s at 12:30:05",
        "NCCL 2.28.9 on 0000:3b:00.0",
        "via NET/IB/GDRDMA",
        "mlx5_[0-3]",
        "libnccl.so.2",
        "port_rcv_errors rose by 12 on a 400G link at x8; set NCCL_IB_HCA",
        "Got completion from peer with error 12, opcode 0, len 0, vendor err 129",
        "unhandled system error: Connection refused",
    ],
)
def test_evidence_is_left_alone(text):
    assert names().scrub(text) == text


def test_a_name_with_brackets_is_not_taken_for_a_range():
    names = Pseudonyms(["Lab[1]", "a,b"], [])
    assert names.scrub(r"Lab[1]/ib0, and Lab\[1\],a\,b") == "host-0001/ib0, and host-0001,host-0002"


def test_the_key_cannot_take_the_place_of_a_report(cli, folder, tmp_path):
    for flags in (("-o", tmp_path / "vendor.json"), ("--spec", "vendor", "-o", tmp_path)):
        status, _, err = cli("report", folder, *flags, "--redaction-key", tmp_path / "vendor.json")
        assert (status, "the key" in err, (tmp_path / "vendor.json").exists()) == (2, True, False)


def test_the_key_is_for_its_owner_alone(cli, folder, tmp_path):
    (tmp_path / "empty.json").touch(0o644)
    for key in tmp_path / "new.json", tmp_path / "empty.json":
        status, _, err = cli("report", folder, "--spec", "vendor", "--redaction-key", key)
        assert (status, key.stat().st_mode & 0o777, f"Wrote the key {key}" in err) == (0, 0o600, True)


def test_a_key_is_never_lost(cli, folder, tmp_path):
    key, page = tmp_path / "key.json", tmp_path / "outside.html"
    key.write_text("an earlier key")
    assert cli("report", folder, "--redaction-key", key, "-o", page)[0] == 2
    assert (key.read_text(), page.exists()) == ("an earlier key", False)
    key.unlink()
    assert [cli("report", folder, "--redaction-key", key, "-o", page)[0] for _ in range(2)] == [0, 0]
    written = key.read_text()
    status, _, err = cli("report", folder, "-o", key)
    assert (status, "is the key" in err, key.read_text()) == (2, True, written)


def test_racks_keep_their_members_but_not_their_names(faulty):
    view = redact(View(in_racks(faulty, "berlin-r7", "Hall 2 Q9", "A", "7"), group_by="rack"))
    racks = [node.rack for node in view.result.topology.nodes]
    assert [view.redaction_key[rack] for rack in racks[:5]] == [
        "berlin-r7",
        "Hall 2 Q9",
        "A",
        "7",
        "berlin-r7",
    ]
    assert re.findall("berlin|hall 2|q9", every_format(view)) == []
    assert "rack-" not in view.result.findings[0].summary + view.result.findings[0].action


def test_a_title_loses_the_site(faulty):
    assert redact(View(faulty, title="Acme fault evidence")).title == "name-0001 fault evidence"


def test_a_waiver_and_a_dump_leave_no_name_in_the_vendor_s_files(cli, saved, tmp_path):
    hosts = "gpu1", "gpu2", "storage", "login"
    rows = ["A Device,A Rack,A Port,B Device,B Port"]
    rows += [f"{host},berlin-r7,mlx5_0,leaf1,{port}" for port, host in enumerate(hosts, 1)]
    built, plan = saved("\n".join(rows[:-1]), "acme-hall2.csv"), saved("\n".join(rows), "acme-plan.csv")
    waivers = saved('waivers: [{finding: "node:storage", reason: "storage and master are on loan"}]')
    cli("topology", "audit", built, "--against", plan, "--out", tmp_path / "run")
    cli("report", tmp_path / "run", "--spec", "vendor", "--waivers", waivers)
    text = "".join((tmp_path / "run" / name).read_text() for name in ("vendor.html", "vendor.json"))
    assert re.findall(rf"\b(?:acme|berlin|master|{'|'.join(hosts)})\b", text) == []


def test_a_kept_word_goes_if_it_holds_a_name():
    names = Pseudonyms(["falcon"], [], kept=["hall-b", "falconrack"])
    assert names.scrub("hall-b falconrack") == "hall-b name-0001"


def test_a_stand_in_is_never_a_real_name():
    assert Pseudonyms(["b", "host-0001"], []).scrub("b host-0001") == "host-0002 host-0003"


@given(st.text("[]/:.,- 01afx", max_size=20), st.text("[]/:.,- 01afx", max_size=20))
def test_a_name_is_gone_whatever_surrounds_it(before, after):
    assert "gpu001" not in names().scrub(f"{before} gpu001 {after}")


@pytest.fixture(scope="module")
def revealing(faulty):
    """A result with a secret in every place that can hold one."""
    leak = "gpu[001-004] and GPU007.corp.example at 10.20.30.40, 0xa088c20300112233, on leaf1"
    topology = faulty.topology
    guid = {"guid": "0xa088c20300112233", "description": "Row 9"}
    findings = (
        replace(faulty.findings[0], summary=leak, action=leak, evidence=(leak,), candidates=(SLOW,)),
        Finding("missing", "ghost9/mlx5_0", "warn", "ghost9 is not there"),
    )
    return replace(
        with_everything(faulty),
        topology=replace(
            topology,
            endpoints=tuple(replace(endpoint, **guid) for endpoint in topology.endpoints),
            switches=tuple(replace(switch, **guid) for switch in topology.switches),
            cables=tuple(replace(cable, label=f"{cable.a} to {cable.b}") for cable in topology.cables),
        ),
        launch=replace(
            faulty.launch,
            settings={"suite_file": "/home/alice/o'brien, apollo/soak.yaml", "hosts": {"gpu001": [leak]}},
            versions={"nccl": "2.28.9 from /home/alice/lib/libnccl.so.2"},
            nccl_settings={"NCCL_COMM_ID": "login7:1234", "NCCL_TOPO_FILE": "apollo/topo.xml"},
        ),
        coverage=replace(faulty.coverage, remarks=(leak,)),
        findings=findings,
        collectives=(collective("hosts:gpu[001-002]", detail=leak),),
        notes=(leak,),
        incomplete=(leak,),
        folder=Path("/home/alice/run"),
    )


@pytest.mark.parametrize("format", RENDERERS)
def test_no_format_leaks(revealing, format):
    def leaked(view):
        text = render(view, format).lower()
        return [secret for secret in SECRETS if secret.lower() in text]

    assert leaked(View(revealing))
    assert leaked(redact(View(revealing))) == []


def test_the_key_leads_back_from_a_redacted_finding(cli, folder, tmp_path):
    _, out, _ = cli("report", folder, "--json", "--redaction-key", tmp_path / "key.json")
    document, key = json.loads(out), json.loads((tmp_path / "key.json").read_text())
    (link,) = (link for link in document["links"] if link["status"] == "weak")
    assert document["findings"][0]["target"] == link["a"] == "host-0007/mlx5_1"
    assert (key["host-0007"], key[link["b"]]) == ("gpu007", "leaf1")


def test_the_audit_of_a_real_fabric_leaks_no_name(cli, samples, tmp_path):
    cli("topology", "audit", samples / "ibnetdiscover" / "topograph-dgx-ndr.out", "--out", tmp_path / "run")
    for format in RENDERERS:
        out = cli("report", tmp_path / "run", "--format", format, "--redact")[1]
        assert "host-0" in out
        assert re.findall(r"(?i)-p1-|ubuntu|localhost|ibleaf|ibspine|[0-9a-f]{6}0300[0-9a-f]{6}", out) == []


def test_the_hosts_of_a_plans_absent_switch_are_replaced(cli, samples, tmp_path):
    built, plan = (samples.parent / "cases" / "reports" / name for name in ("built.csv", "plan.csv"))
    cli("topology", "audit", built, "--against", plan, "--out", tmp_path / "run")
    text = "".join(cli("report", tmp_path / "run", "--format", f, "--redact")[1] for f in RENDERERS)
    assert "missing:switch-0005" in text
    assert re.findall("goshawk|buzzard|harrier|condor|osprey|falcon|tor-", text) == []


def test_a_host_that_is_named_like_one_of_our_words_goes_and_the_keywords_stay():
    result = result_of(pod(("node", "fail", "leaf", "storage", "n5", "n6")), {"storage/mlx5_0": 0.5})
    result = replace(result, notes=("the plan has partner/mlx5_1",))
    redacted = redact(View(result)).result
    assert [(f.id, f.severity) for f in redacted.findings] == [("endpoint:host-0004/mlx5_0", "fail")]
    assert redacted.notes == ("the plan has host-0007/mlx5_1",)


def test_redaction_leaves_the_analysis_sentences_whole(faulty):
    (finding,) = redact(View(faulty)).result.findings
    assert "name-" not in " ".join((finding.summary, finding.action, *finding.evidence))


def test_a_repair_names_only_stand_ins():
    fabric = quantum_2()
    plan = replace(
        fabric, switches=(*fabric.switches, Switch("annex")), cables=(*fabric.cables, Cable("leaf0", "annex"))
    )
    result = audit_of(unplugged(swapped(fabric, "dgx01/rail0", "dgx01/rail1"), "leaf2:34"), plan)
    wordless = tuple(replace(finding, summary="", action="") for finding in result.findings)
    view = redact(View(replace(result, findings=wordless)))
    alias = {name: stand_in for stand_in, name in view.redaction_key.items()}
    a, b = (Port(f"{alias['dgx01']}/rail{rail}") for rail in range(2))
    uplink = Port(alias["leaf2"], "34"), Port(alias["spine0"], "6")
    assert {finding.repair for finding in view.result.findings} == {
        Swap(a, b),
        Swap(b, a),
        ConnectUplinks(1, (uplink,), planned=True),
        RestoreSwitch(alias["annex"]),
    }
    assert alias["annex"].startswith("switch-")


def test_the_list_has_every_word_of_our_messages():
    assert safe_words.words_of_messages() - safe_words.listed()[1] == set(), (
        "run `python -m tests.report.safe_words`, or these come out as name-0001 in redacted reports"
    )


def test_the_list_has_no_word_with_a_digit():
    assert [word for word in safe_words.listed()[1] if re.search(r"\d", word)] == []


def every_format(view):
    text = "".join(render(view, format) for format in RENDERERS)
    return re.sub(r'"base64":"[^"]*"|sha256-[\w+/]+=', "", text).lower()  # these may spell any short word


def with_settings(result, settings=None, **fields):
    return replace(result, launch=replace(result.launch, settings=settings or {}, **fields))


def with_finding(result, kind, target, **fields):
    return replace(result, findings=(Finding(kind, target, "fail", f"{target} is faulty", **fields),))


def with_topology(result, **fields):
    return replace(result, topology=replace(result.topology, **fields))


def in_racks(result, *racks):
    nodes, switches = (
        tuple(replace(each, rack=rack) for each, rack in zip(devices, cycle(racks)))
        for devices in (result.topology.nodes, result.topology.switches)
    )
    return with_topology(result, nodes=nodes, switches=switches)


def on_rails(*rails):
    endpoints = [Endpoint(f"n{i}", rail) for i in range(6) for rail in rails]
    return result_of(assume_wiring("pod", endpoints, 50.0, rails_joined=False), {f"n1/{rails[0]}": 0.5})


@dataclass(frozen=True)
class LaterRecord:
    owner: str


PLACES_OF_A_NAME = {
    "cluster": lambda r, name: with_finding(with_topology(r, name=name), "cluster", name),
    "rail": lambda _, name: with_finding(on_rails(name, "mlx5_1"), "rail", name),
    "rack": lambda r, name: replace(in_racks(r, name), notes=(f"it is in {name}",)),
    "absent host": lambda r, name: with_finding(r, "missing", name),
    "absent endpoint": lambda r, name: with_finding(r, "missing", f"{name}/ib9"),
    "absent switch's port": lambda r, name: with_finding(r, "degraded", f"{name}:3"),
    "absent cable's far end": lambda r, name: with_finding(r, "cable", f"leaf0:1 {name}:3"),
    "candidate": lambda r, name: with_finding(r, "switch", "leaf0", candidates=(name,)),
    "chassis": lambda r, name: with_topology(
        r, switches=(*r.topology.switches, Switch(f"{name}-backplane", assumed=True))
    ),
    "NVLink domain": lambda r, name: with_topology(
        r, nodes=tuple(replace(node, nvlink_domain=name) for node in r.topology.nodes)
    ),
    "group": lambda r, name: replace(r, collectives=(collective(f"leaf:{name}"),)),
    "user": lambda r, name: replace(with_settings(r, {"slurm": {"user": name}}), notes=(f"{name} ran it",)),
    "Slurm's node": lambda r, name: replace(
        with_settings(r, {"slurm": {"nodes": {"gpu001": name}}}), notes=(f"{name} is down",)
    ),
    "plan": lambda r, name: replace(with_settings(r, {"against": name}), notes=(f"the plan is {name}",)),
    "file": lambda r, name: with_settings(r, {"topology": name, "routes": [name]}),
    "home": lambda r, name: with_settings(r, {"suite_file": f"/home/{name}"}),
    "interface": lambda r, name: with_settings(r, nccl_settings={"NCCL_SOCKET_IFNAME": name}),
    "run folder": lambda r, name: replace(r, folder=Path("/home", name)),
    "waived finding": lambda r, name: replace(r, waivers=(Waiver(f"missing:{name}", "late"),)),
    "mistyped waiver": lambda r, name: replace(
        r, waivers=(Waiver(f"contract:{name}", "late"), Waiver(f"{name}:mlx5_0", "late"))
    ),
    "waiver's reason": lambda r, name: replace(r, waivers=(Waiver("node:gpu001", f"ask {name}"),)),
}


@pytest.mark.parametrize("place", PLACES_OF_A_NAME)
def test_a_name_that_is_an_english_word_goes_from_any_field(healthy, place):
    view = View(PLACES_OF_A_NAME[place](healthy, "storage"))
    assert is_safe("storage") and "storage" in every_format(view)
    assert "storage" not in every_format(redact(view))


@pytest.mark.parametrize(
    "text",
    [
        *("/home/storage", "/home/storage/", "~storage", "storage/pod.yaml", "./storage", "/storage"),
        *("storage@gpu001", "root@storage", "storage:22", "storage<4000>", "tcp://storage", "storage.local"),
        *("storage:41:42 [0] NCCL WARN on storage", "storage/mlx5_0, so storage"),
    ],
)
def test_an_english_word_goes_from_a_path_a_login_or_an_address(healthy, text):
    (note,) = redact(View(replace(healthy, notes=(f"cannot reach {text} at all",)))).result.notes
    assert (note.startswith("cannot reach "), "storage" in note) == (True, False)


def test_a_sign_off_names_no_run_folder_and_its_waivers_still_fit(healthy, faulty):
    waivers = [Waiver(faulty.findings[0].id, "late")]
    runs = {"storage": replace(healthy, incomplete=("cut off",)), "archive/run": faulty}
    view = make_signoff_view(runs, redacted=True, waivers=waivers)
    assert re.findall("storage|archive", every_format(view)) == []
    assert [waiver.finding for waiver in view.result.waivers] == [f.id for f in view.result.findings]
    assert [run.name for run in view.signoff.runs] == ["run-0001", "run-0002"]


def test_a_field_that_is_added_later_is_taken_for_a_name_or_refused(healthy):
    later = redact(View(with_settings(healthy, {"new": LaterRecord("storage")}))).result.launch.settings
    assert later == {"new": LaterRecord("name-0001")}
    with pytest.raises(TypeError, match="bytes"):
        redact(View(with_settings(healthy, {"new": b"storage"})))


@pytest.mark.parametrize("rail", ["mlx5_bond_0", "rail3", "ibp24s0", "enp24s0np0", "HCA-5", "a", "7", "any"])
def test_a_rail_that_is_named_after_a_device_or_a_number_stays(rail):
    assert redact(View(on_rails(rail))).result.topology.rails == (rail,)


def test_hosts_rails_and_ports_that_are_numbers_are_kept_apart():
    topology = assume_wiring(
        "pod", [Endpoint(str(node), str(rail)) for node in range(6) for rail in range(2)], 50.0
    )
    result = make_view(result_of(topology, {"1/1": 0.5}), redacted=True).result
    assert [finding.target for finding in result.findings] == [result.topology.labels[3]] == ["host-0002/1"]


def test_the_choices_among_the_settings_stay_even_if_a_host_is_named_like_one():
    settings = {"groups": ["node", "rows:2"], "ops": ["all_reduce"], "nccl_env": "site", "size": "64K"}
    result = with_settings(
        result_of(pod(("node", "site", "a", "b"))), settings, nccl_settings={"NCCL_ALGO": "Ring"}
    )
    launch = redact(View(result)).result.launch
    assert (launch.settings, launch.nccl_settings) == (settings, {"NCCL_ALGO": "Ring"})
