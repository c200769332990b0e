"""What mlxlink says of a link's state, speed and bit errors, at either end of its cable."""

import json

import pytest

from tests.importers.outputs import measurement_csv, text_log, write_pairwise

POD = "nodes: gpu[1-4]\nrails: [mlx5_0, mlx5_1]\nspeed: 400G\n"
WIRED = f"""{POD}fabric:
  links:
    - {{a: "gpu[1-4]/mlx5_0", b: leaf1, b_port: "[1-4]"}}
    - {{a: "gpu[1-4]/mlx5_1", b: leaf2, b_port: "[1-4]"}}
    - {{a: leaf1, a_port: "[17-18]", b: spine1, b_port: "[1-2]", count: 2}}
    - {{a: leaf2, a_port: "[17-18]", b: spine1, b_port: "[3-4]", count: 2}}
"""
HOST, UPLINK = "endpoint:gpu3/mlx5_1", "cable:leaf1:17 spine1:1"
AT_HOST, MST = "root@gpu3:~# mlxlink -d mlx5_1 -c", "/dev/mst/mt4129_pciconf0"
KP4, PLR = "Standard_RS-FEC - (544,514)", "Ethernet_Consortium_LL_50G_RS_FEC_PLR -(272,257+1)"
DOWN, SLOW = {"State": "Polling", "Speed": "N/A", "Width": "N/A"}, {"Speed": "100G"}
EFFECTIVE, SYMBOL, RAW = "Effective Physical BER", "Symbol BER", "Raw Physical BER"
MINUTES = "Time Since Last Clear [Min]"


def output(command="", changes=(), as_json=False):
    fields = {"State": "Active", "Speed": "400G", "Width": "4x", "FEC": KP4, MINUTES: "900.0", RAW: "3E-10"}
    fields.update(changes)
    if as_json:
        return f"{command}\n{json.dumps({'result': {'output': {'Operational Info': fields}}})}"
    return f"{command}\nOperational Info\n" + "".join(f"{name:<35}: {v}\n" for name, v in fields.items())


def graded(out):
    return {finding["id"]: finding["severity"] for finding in json.loads(out)["findings"]}


@pytest.fixture
def audited(cli, saved, tmp_path):
    """Return the findings on one reading, once its run folder is seen to give the same."""

    def audit(text, name="reading.txt", topology=WIRED):
        flags = "--counters", saved(text, name), "--out", tmp_path / "run", "--json"
        status, out, error = cli("topology", "audit", saved(topology, "pod.yaml"), *flags)
        if status == 2:
            return error
        assert graded(cli("report", tmp_path / "run", "--json")[1]) == graded(out)
        return graded(out)

    return audit


@pytest.mark.parametrize("as_json", [False, True], ids=["text", "JSON"])
@pytest.mark.parametrize("command", [AT_HOST, f"admin@leaf2:~$ sudo mlxlink -d {MST} -p 3"])
@pytest.mark.parametrize("changes", [DOWN, SLOW, {}], ids=["down", "slow", "healthy"])
def test_a_hosts_link_is_analyzed_alike_at_either_end(audited, command, changes, as_json):
    assert audited(output(command, changes, as_json)) == ({HOST: "fail"} if changes else {})


@pytest.mark.parametrize(
    "topology, changes, fails",
    [(POD, DOWN, True), (POD, SLOW, True), (None, DOWN, True), (None, SLOW, False)],
)
def test_analyze_checks_a_hosts_port_with_no_switches_described(cli, saved, topology, changes, fails):
    flags = ("--topology", saved(topology, "pod.yaml")) if topology else ()
    reading = saved(output(AT_HOST, changes), "reading.txt")
    out = cli("analyze", saved(measurement_csv(4), "m.csv"), *flags, "--counters", reading, "--json")[1]
    assert graded(out) == ({HOST: "fail"} if fails else {})


@pytest.mark.parametrize("changes", [DOWN, SLOW, {}], ids=["down", "slow", "healthy"])
def test_a_nic_is_found_where_logs_make_its_host_one_endpoint(cli, saved, tmp_path, changes):
    (tmp_path / "logs").mkdir()
    flags = "--topology", saved(WIRED, "pod.yaml"), "--counters", saved(output(AT_HOST, changes), "reading")
    logs = write_pairwise(tmp_path / "logs", 4, text_log)
    out = cli("analyze", logs, *flags, "--out", tmp_path / "run", "--json")[1]
    assert graded(out) == ({"endpoint:gpu3/any": "fail"} if changes else {})
    assert graded(cli("analyze", tmp_path / "run", "--json")[1]) == graded(out)


@pytest.mark.parametrize("speed, fails", [("200G", False), ("100G", True)])
@pytest.mark.parametrize(
    "rail, nic, more",
    [("mlx5_bond_0", "mlx5_bond_0", ""), ("both", "mlx5_1", ', nics: "mlx5_[0-1]"')],
    ids=["bond", "two NICs"],
)
def test_one_port_of_an_endpoint_is_held_to_its_share_of_the_speed(audited, rail, nic, more, speed, fails):
    links = f'[{{a: "gpu[1-4]/{rail}", b: leaf1}}]'
    topology = f"nodes: gpu[1-4]\nrails: [{{name: {rail}{more}}}]\nspeed: 400G\nfabric: {{links: {links}}}"
    found = audited(output(f"root@gpu3:~# mlxlink -d {nic}", {"Speed": speed}), topology=topology)
    assert found == ({f"endpoint:gpu3/{rail}": "fail"} if fails else {})


@pytest.mark.parametrize(
    "state",
    [
        *("Disable", "Port PLL Down", "Polling", "Close port", "Physical LinkUp", "Sleep", "Rx disable"),
        *("Signal detect", "Receiver detect", "Sync peer", "Negotiation", "Training", "SubFSM active"),
    ],
)
def test_only_an_active_link_works(audited, state):
    assert audited(output("", {"State": state}), "leaf1_17.txt") == {UPLINK: "fail"}


@pytest.mark.parametrize(
    "command, name, link",
    [
        (f"root@leaf1:~# mlxlink -d {MST} -p 17", "reading.txt", UPLINK),
        (f"root@leaf1.dc.example:~# mlxlink -d {MST} --port 17", "reading.txt", UPLINK),
        (f"# mlxlink -d {MST} -p 17", "leaf1.txt", UPLINK),
        (f"root@sonic:~# mlxlink -d {MST} -p 17", "leaf1_18.txt", UPLINK),
        (f"root@gpu3:~# mlxlink -d {MST}.1", "gpu3_mlx5_1.txt", HOST),
        ("[root@gpu3 ~]# mlxlink -d 0000:19:00.0 -p 1", "gpu3-mlx5_1.txt", HOST),
        ("$ mlxlink -d mlx5_1", "gpu3.txt", HOST),
        ("root@gpu1:~# ssh -t root@gpu3 sudo mlxlink -d mlx5_1", "reading.txt", HOST),
    ],
)
def test_the_command_line_and_the_files_name_together_name_the_port(audited, command, name, link):
    assert audited(output(command, SLOW), name) == {link: "fail"}


@pytest.mark.parametrize(
    "commands, name",
    [
        ([f"root@gpu3:~# mlxlink -d {MST}"], "reading.txt"),
        ([f"root@gpu2:~# mlxlink -d {MST}"], "gpu3_mlx5_1.txt"),
        ([f"root@leaf1:~# mlxlink -d {MST} -p 40"], "leaf1_17.txt"),
        ([f"root@gpu3:~# mlxlink -d {MST}{end}" for end in ("", ".1")], "gpu3_mlx5_1.txt"),
    ],
    ids=["no name", "another host", "another port", "two devices"],
)
def test_a_port_that_nothing_names_for_sure_is_refused(audited, commands, name):
    assert "does not say which port" in audited("".join(output(c, SLOW) for c in commands), name)


def test_a_state_that_mlxlink_does_not_have_is_refused(audited):
    assert "'Acti' is not one of" in audited(output(AT_HOST, {"State": "Acti"}))


NDR, HDR, EDR = ({"Speed": f"IB-{generation}"} for generation in ("NDR", "HDR", "EDR"))
COPPER = {"Cable Type": "Passive copper cable"}
BIT_ERRORS = {
    "HDR after FEC": (HDR | {EFFECTIVE: "2E-12"}, "fail"),
    "NDR after FEC": (NDR | {EFFECTIVE: "2E-12"}, "fail"),
    "NDR after FEC, which PLR corrects": (NDR | {"FEC": PLR, EFFECTIVE: "2E-12"}, None),
    "NDR with an unknown FEC": (NDR | {"FEC": "N/A", EFFECTIVE: "2E-12", SYMBOL: "4E-14"}, None),
    "NDR's symbols": (NDR | {SYMBOL: "2E-14"}, None),
    "NDR's symbols after PLR": (NDR | {"FEC": PLR, SYMBOL: "2E-14"}, "fail"),
    "near the limit": (NDR | {"FEC": PLR, SYMBOL: "8E-15"}, "warn"),
    "one error after a clear": (NDR | {"FEC": PLR, SYMBOL: "2E-14", MINUTES: "2.0"}, "warn"),
    "one counted error": (NDR | {"FEC": PLR, SYMBOL: "1E-10", "Symbol Errors": "1"}, "warn"),
    "one error, under the limit": (NDR | {"FEC": PLR, SYMBOL: "8E-15", MINUTES: "5.0"}, None),
    "many errors after a clear": (NDR | {"FEC": PLR, SYMBOL: "2E-12", MINUTES: "2.0"}, "fail"),
    "NDR on copper": (NDR | COPPER | {RAW: "3E-7"}, "fail"),
    "NDR on copper with PLR": (NDR | COPPER | {"FEC": PLR, RAW: "3E-7"}, None),
    "EDR before FEC": (EDR | {"FEC": "Standard LL RS-FEC - RS(271,257)", RAW: "3E-10"}, "fail"),
    "EDR before a stronger FEC": (EDR | {"FEC": "Standard RS-FEC - RS(528,514)", RAW: "3E-10"}, None),
    "400G Ethernet": ({EFFECTIVE: "4E-13"}, "fail"),
    "100G Ethernet": ({"Speed": "100G", EFFECTIVE: "4E-13"}, None),
}


@pytest.mark.parametrize("changes, severity", BIT_ERRORS.values(), ids=BIT_ERRORS)
def test_bit_error_rates_go_by_the_link_and_by_how_many_errors_were_seen(audited, changes, severity):
    found = audited(output(AT_HOST, changes), topology=WIRED.replace("speed: 400G\n", ""))
    assert found == ({HOST: severity} if severity else {})


def test_a_topologys_own_limits_stand_for_every_link(audited):
    limits = "link_health: {raw_ber: 1e-5, raw_ber_copper: 1e-6, effective_ber: 1e-11, symbol_ber: 1e-14}"
    readings = (
        output(AT_HOST, {EFFECTIVE: "2E-12"}),
        output("a@leaf1:~$ mlxlink -d /dev/x -p 17", {SYMBOL: "4E-14"}),
    )
    assert audited("".join(readings), topology=WIRED + limits) == {UPLINK: "fail"}
