"""`ethtool -S`, `rdma statistic` and SONiC's tables, as they are saved and pasted."""

import json
import random
from contextlib import suppress
from pathlib import Path

import pytest

from tests.importers.wiring.exports import mutate
from topodiag.errors import InputError
from topodiag.importers.counters.files import parse_readings
from topodiag.probe.counter_kinds import Kind, kind_of

WIRED = """
version: 1
nodes: n[1-4]
rails: [mlx5_0]
speed: 400G
fabric:
  links:
    - {a: "n[1-2]/mlx5_0", b: leaf1, b_port: "Ethernet[0,8]"}
    - {a: "n[3-4]/mlx5_0", b: leaf2, b_port: "Ethernet[0,8]"}
    - {a: leaf1, a_port: Ethernet64, b: spine1, b_port: Ethernet0}
    - {a: leaf2, a_port: Ethernet64, b: spine1, b_port: Ethernet8}
"""
UPLINK = "cable:leaf1:Ethernet64 spine1:Ethernet0"


def ethtool(**counters):
    rows = {"rx_packets": 700, "[0]: rx_discards": 5, "rx3_bytes": 1} | counters
    return "NIC statistics:\n" + "".join(f"     {name}: {count}\n" for name, count in rows.items())


def rdma(timeouts, form="line"):
    links = [
        {"ifname": nic, "port": 1, "rx_write_requests": 8, "local_ack_timeout_err": count, "np_cnp_sent": 0}
        for nic, count in (("mlx5_0", timeouts), ("mlx5_9", 0))
    ]
    if form.startswith("json"):
        return json.dumps(links, indent=4 if form == "json -p" else None, sort_keys=form == "json") + "\n"
    gap = " " if form == "line" else "\n    "
    return "".join(
        f"link {link.pop('ifname')}/{link.pop('port')} {gap.join(f'{k} {v}' for k, v in link.items())} \n"
        for link in links
    )


def table(header, *rows):
    lines = header, ["-" * 12] * len(header), *rows
    return "".join("  ".join(f"{cell:>12}" for cell in line) + "\n" for line in lines)


def port_counters(errors=0, state="U", drops=17):
    header = "IFACE", "STATE", "RX_OK", "RX_BPS", "RX_UTIL", "RX_ERR", "RX_DRP", "RX_OVR", "TX_DRP"
    return table(
        header,
        ("Ethernet0", "U", "9,100,200", "41.20 MB/s", "0.08%", 0, f"{drops:,}", "N/A", 0),
        ("Ethernet56", "D", 0, "0.00 B/s", "0.00%", 0, 0, "N/A", 0),
        ("Ethernet64", state, "7,000", "N/A", "N/A", f"{errors:,}", f"{drops:,}", "N/A", 0),
    )


def fec(uncorrected=0, corrected=0, ber="2.10e-09"):
    header = "IFACE", "STATE", "FEC_CORR", "FEC_UNCORR", "FEC_SYMBOL_ERR", "FEC_PRE_BER", "FLR(P) (Accuracy)"
    counts = (f"{count:,}" for count in (corrected, uncorrected, corrected))
    return table(header, ("Ethernet64", "U", *counts, ber, "1.00e-10 (90%)"))


def pfc(pauses):
    row = "Ethernet0", 0, 0, 0, f"{pauses:,}", 0, 0, 0, 0
    return "\n".join(table([f"Port {way}", *(f"PFC{n}" for n in range(8))], row) for way in ("Rx", "Tx"))


@pytest.fixture
def audited(cli, write):
    """Audit the fabric with files of counters, each a name and a text, and return the result or the error."""

    def run(*files, more=()):
        flags = [flag for name, text in files for flag in ("--counters", write(name, text))]
        status, out, err = cli("topology", "audit", write("pod.yaml", WIRED), *flags, "--json", *more)
        return err if status == 2 else json.loads(out)

    return run


def found(result):
    return [(finding["id"], finding["severity"], finding["cause"]) for finding in result["findings"]]


def around(name, before, after):
    return (f"{name}.before.txt", before), (f"{name}.after.txt", after)


def test_ethtool_gives_the_finding_that_the_same_figures_give_as_a_csv(audited):
    before = {"rx_crc_errors_phy": 2, "link_down_events_phy": 5}
    after = {"rx_crc_errors_phy": 40_002, "link_down_events_phy": 8}
    rows = (
        f"{time},n2,mlx5_0,{name},{count}\n"
        for time, counters in enumerate((before, after))
        for name, count in counters.items()
    )
    result = audited(*around("n2_mlx5_0", ethtool(**before), ethtool(**after)))
    assert (
        result["findings"]
        == audited(("a.csv", "time,device,port,counter,value\n" + "".join(rows)))["findings"]
    )
    assert found(result) == [("endpoint:n2/mlx5_0", "fail", "cable")]
    assert "went down 3 times" in str(result["findings"]) and "+40,000" in str(result["findings"])


@pytest.mark.parametrize(
    "counter, fails",
    [
        *((name, True) for name in ("rx_fcs_err_frames", "rx_fec_uncorrectable_blocks", "link_down_events")),
        *((name, True) for name in ("rx_crc_errors.nic", "port.rx_crc_errors", "frames_rx_bad_fcs")),
        ("eth-mac-FrameCheckSequenceErrors", True),
        *(
            (name, False)
            for name in ("rx_corrected_bits_phy", "rx_err_lane_0_phy", "rx_fec_corrected_blocks")
        ),
        *((name, False) for name in ("[1]: rx_errors", "rx_pfc_ena_frames_pri3", "rx_discards_phy")),
    ],
)
def test_each_drivers_wire_errors_fail_and_nothing_else_does(audited, counter, fails):
    result = audited(*around("n2_mlx5_0", ethtool(**{counter: 0}), ethtool(**{counter: 10**6})))
    assert found(result) == ([("endpoint:n2/mlx5_0", "fail", "cable")] if fails else [])


def prefixed(host, text):
    return [f"{host}: {line}\n" for line in text.splitlines()]


PASTES = {
    "prompts": lambda good, bad: (
        f"root@n1:~# rdma stat show\n{good}[me@n2.site ~]$ sudo rdma stat\n{bad}$ \n"
    ),
    "ssh": lambda good, bad: f"me@n3:~$ ssh n1 rdma stat\n{good}me@n3:~$ ssh -l root n2 rdma stat\n{bad}",
    "pdsh": lambda good, bad: (
        "me@n3:~$ pdsh -w n[1-2] rdma stat\n"
        + "".join(a + b for a, b in zip(prefixed("n1", good), prefixed("n2", bad), strict=True))
    ),
    "clush -b": lambda good, bad: "".join(
        f"{'-' * 15}\n{host}\n{'-' * 15}\n{text}" for host, text in (("n1", good), ("n2", bad))
    ),
    "tail": lambda good, bad: f"==> out/n1.txt <==\n{good}\n==> out/n2.txt <==\n{bad}",
    "ansible": lambda good, bad: f"n1 | CHANGED | rc=0 >>\n{good}n2 | CHANGED | rc=0 >>\n{bad}",
}


@pytest.mark.parametrize(
    "form, paste",
    [*(("-p", paste) for paste in PASTES), ("line", "pdsh"), ("json", "pdsh"), ("json -p", "prompts")],
)
def test_several_hosts_in_one_file_are_told_apart(audited, form, paste):
    texts = (PASTES[paste](rdma(3, form), rdma(count, form)).replace("\n", "\r\n") for count in (3, 50_003))
    result = audited(*around("all", *texts))
    assert found(result) == [("endpoint:n2/mlx5_0", "fail", None)]
    assert "local_ack_timeout_err +50,000" in result["findings"][0]["summary"]


def test_a_file_names_the_host_of_rdma_statistic_and_the_run_folder_keeps_that(audited, analyze, tmp_path):
    result = audited(*around("n4", rdma(0), rdma(9000)), more=("--out", tmp_path / "run"))
    assert found(result) == found(analyze(tmp_path / "run")) == [("endpoint:n4/mlx5_0", "fail", None)]
    assert "name the file after its host" in audited(*around("host", rdma(0), rdma(9000)))


def test_only_the_files_name_says_which_rail_an_interface_is(audited):
    both = "".join(f"root@n2:~# ethtool -S ens1np0\n{ethtool(rx_crc_errors_phy=n)}" for n in (0, 900))
    assert found(audited(("n2_mlx5_0.txt", both))) == [("endpoint:n2/mlx5_0", "fail", "cable")]
    for name in "n2.txt", "n3_mlx5_0.txt":
        assert "name the file after a port" in audited((name, both))


@pytest.mark.parametrize(
    "before", ["", "Operational Info\nState : Active\nSpeed : 400G\n"], ids=["", "mlxlink"]
)
def test_no_tool_in_a_file_hides_another(audited, before):
    texts = (before + rdma(0) + ethtool(rx_crc_errors_phy=count) for count in (0, 900))
    assert found(audited(*around("n2_mlx5_0", *texts))) == [("endpoint:n2/mlx5_0", "fail", "cable")]


@pytest.mark.parametrize(
    "text, problem",
    [
        (ethtool() + ethtool(), "several outputs"),
        (ethtool().partition("\n")[2] * 2, "several outputs"),
        (rdma(0) + rdma(5), "several outputs"),
        (rdma(0, "json") * 2, "several outputs"),
        (port_counters() * 2, "several outputs"),
        (ethtool(rx_crc_errors_phy=""), "cut short"),
        (rdma(0)[:-3], "cut short"),
        (rdma(0, "json")[:-9], "cut short"),
        (port_counters()[:-20], "cut short"),
        ("link mlx5_0/1 cntn 4 out_of_sequence 0\n", "single queue pairs"),
    ],
    ids=lambda value: value[:17],
)
def test_what_is_ambiguous_or_cut_is_refused(text, problem):
    with pytest.raises(InputError, match=problem):
        parse_readings(text, Path("n1.txt"))


@pytest.mark.parametrize(
    "before, after, expected",
    [
        (port_counters(), port_counters(drops=10**7), []),
        (port_counters(), port_counters(errors=5000), [(UPLINK, "fail", None)]),
        (port_counters(), port_counters(state="D"), [(UPLINK, "fail", "cable")]),
        (port_counters(), port_counters(state="X"), [(UPLINK, "fail", None)]),
        (port_counters(state="D"), port_counters(), []),
        (fec(), fec(corrected=10**9), []),
        (fec(), fec(uncorrected=1500), [(UPLINK, "fail", "cable")]),
        (fec(), fec(ber="3.00e-04"), [(UPLINK, "fail", "cable")]),
        (pfc(0), pfc(10**8), []),
    ],
    ids=["drops", "errors", "down", "disabled", "up again", "corrected", "uncorrected", "BER", "pauses"],
)
def test_sonics_tables(audited, before, after, expected):
    assert found(audited(*around("leaf1", before, after))) == expected


def test_a_session_on_two_switches_with_a_pager_and_every_table(audited):
    def session(count):
        paged = fec(count).replace(
            "\n  Ethernet64", "\n--More--" + "\b" * 8 + " " * 8 + "\b" * 8 + "  Ethernet64"
        )
        return (
            f"admin@leaf2:~$ show interfaces counters\nLast cached time was 2027-01-04\n{port_counters()}"
            f"admin@leaf2:~$ show pfc counters\n{pfc(count)}admin@leaf2:~$ logout\n"
            f"admin@leaf1:~$ show interfaces counters fec-stats\n{paged}"
        )

    result = audited(("session.log", session(0) + session(7000)))
    assert found(result) == [(UPLINK, "fail", "cable")]
    assert any("n3/mlx5_0 (PFC3_" in note and note.endswith("pause frames") for note in result["notes"])


def test_sonics_json_and_a_switch_with_its_default_name(audited):
    texts = (
        f'admin@sonic:~$ portstat -j\n{{\n "Ethernet64": {{"RX_ERR": "{count:,}", "STATE": "U"}}\n}}\n'
        for count in (0, 4000)
    )
    assert found(audited(*around("leaf1", *texts))) == [(UPLINK, "fail", None)]


@pytest.mark.parametrize(
    "text", [ethtool(), rdma(1), rdma(1, "json -p"), port_counters() + fec() + pfc(1)], ids=len
)
def test_a_damaged_file_gives_readings_or_a_clear_error(text):
    rng, read = random.Random(0), 0
    for _ in range(200):
        with suppress(InputError):
            read += bool(parse_readings(mutate(text, rng), Path("n1.txt")))
    assert 0 < read < 200


@pytest.mark.parametrize(
    "sample, n_ports, counter, value",
    [
        ("ethtool/mlx5.txt", 1, "rx_bytes_phy", 2202570777997),
        ("ethtool/bnxt.txt", 1, "rx_stat_discard", 49337),
        ("rdma-statistic/mlx5.txt", 1, "np_cnp_sent", 0),
        ("rdma-statistic/pretty.txt", 1, "packet_seq_err", 0),
        ("sonic-counters/interfaces-counters.txt", 7, "RX_DRP", 18682),
        ("sonic-counters/fec-stats.txt", 3, "FEC_PRE_BER", 1.48e-20),
    ],
)
def test_real_sites_files(samples, sample, n_ports, counter, value):
    (reading,) = parse_readings((samples / sample).read_text(), Path(sample))
    first = next(iter(reading.ports.values()))
    assert (len(reading.ports), first[counter]) == (n_ports, value)
    assert not any(count for name, count in first.items() if kind_of(name) is Kind.RECEIVE_ERRORS)
