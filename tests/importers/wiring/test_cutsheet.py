"""Cabling plans as UFM, Arista AVD and spreadsheets export them."""

import datetime
import json
import tracemalloc
import zipfile

import openpyxl
import pytest

from tests.importers.wiring import exports
from tests.importers.wiring.exports import fabric, parse, wired, wiring
from topodiag.errors import InputError
from topodiag.importers.topology import load_topology
from topodiag.topology.model import Cable

NDT = "#StartDevice,StartPort,EndDevice,EndPort,LinkType\n"
PORTS = "System,Port,Peer Node,Peer Port\n"
AVD = "Node Type,Node,Node Interface,Peer Type,Peer Node,Peer Interface,Node Interface Enabled\n"


def test_an_ndt_plan_repeats_the_host_in_its_port():
    plugs = [(f"ZX5{n}", nic, f"ZX-0{n // 2}IB0") for n in range(4) for nic in ("ibp26s0f0", "ibp60s0f0")]
    plugs.append(("ZX59", "ibp60s0f0", "ZX-01IB0"))
    topology = parse(
        NDT + "".join(f"{h},{h} {n},{s},Port {i + 1}, Data\n" for i, (h, n, s) in enumerate(plugs))
    )
    assert (len(topology.nodes), len(topology.switches), topology.rails) == (5, 2, ("ibp26s0f0", "ibp60s0f0"))
    assert topology.cables[0] == Cable("ZX50/ibp26s0f0", "ZX-00IB0", None, None, "1")


@pytest.mark.parametrize(
    "sheet",
    [
        "#Fields:StartDevice,StartPort,EndDevice,EndPort\nk1,mlx5_0,leaf1,7\nleaf1,33,spine1,1\n",
        ",rack #,U height,#Fields:StartDevice,StartPort,EndDevice,EndPort,U height,LinkType,State\n"
        ",,,leaf1,Port 7,k1 mlx5_0,Port 1,,Data,Active\n,,,leaf1,Port 33,spine1,Port 1,,Data,Active\n"
        ",,,leaf1,Port 8,k2 mlx5_0,Port 1,,Data,Disabled\n,,,leaf1,Port 0,k1,eth0,,Mgmt,Active\n",
        PORTS + "k1,mlx5_0,leaf1,7\nleaf1,33,spine1,1\n",
        PORTS + "k1,mlx5_0/1,leaf1,7\nleaf1,7,k1 mlx5_0,1\nleaf1,33,spine1,1\nleaf1,34,N/A,N/A\n",
        PORTS + "MF0;leaf1:MQM9700/U1,7,k1 mlx5_0,1\nMF0;leaf1:MQM9700/U1,33,MF0;spine1:MQM9700/U1,1\n"
        "MF0;leaf1:MQM9700/U1,65,Mellanox Technologies Aggregation Node,1\n",
        "Hostname,Interface,Peer Hostname,Peer Interface\nleaf1,7,k1,mlx5_0\nleaf1,33,spine1,1\n",
        "Peer Port,Peer Node,Port,System\n7,leaf1,mlx5_0,k1\n1,spine1,33,leaf1\n",
        "Source,,,,Destination\nHostname,Slot,Port,Label,Hostname,Slot,Port,Label\n"
        "k1,s1,mlx5_0,,leaf1,,7,x\nk1,bmc,1,,leaf1,,8,y\nleaf1,,33,,spine1,,1,z\n",
    ],
    ids=range(8),
)
def test_ufm_s_spellings_give_the_same_cables(sheet):
    right = Cable("k1/mlx5_0", "leaf1", None, None, "7"), Cable("leaf1", "spine1", None, "33", "1")
    assert parse(sheet).cables == right


def test_a_width_beside_a_generation_sets_the_speed():
    sheet = (
        "System,Port,Speed,Width,Peer Node,Peer Port\nk1,mlx5_0,NDR,2x,leaf1,1\nk2,mlx5_0,NDR,4X,leaf1,2\n"
    )
    assert [cable.gbytes_per_s for cable in parse(sheet).cables] == [25, 50]


def test_blades_are_the_chips_that_the_fabric_shows(cli, saved):
    plan = NDT + "".join(
        f"H{n},H{n} ibp1s0,T{n}IB0,Port 1,Data\nT{n}IB0,Port 2,BIG,Blade {n}_Port {n}/1,Data\n"
        for n in (1, 2)
    )
    assert json.loads(cli("topology", "show", saved(plan), "--json")[1])["islands"] == 1
    built = [(f"H{n}/ibp1s0", f"t{n}ib0") for n in (1, 2)] + [(f"t{n}ib0", f"chip{n}") for n in (1, 2)]
    built += [("chip1", "inner"), ("chip2", "inner")]
    names = {f"chip{n}": f"MF0;big:MCS8500/L0{n}/U{n}" for n in (1, 2)} | {"inner": "MF0;big:MCS8500/S01/U1"}
    dump = exports.ibnetdiscover(wired(built), names)
    status, out, _ = cli("topology", "audit", saved(dump), "--against", saved(plan, "plan"), "--json")
    assert (status, json.loads(out)["findings"]) == (0, [])
    assert [switch.name for switch in parse(plan).switches][2:4] == ["BIG-L01", "BIG-L02-U2"]


def test_servers_that_are_numbered_within_each_rack_stay_apart():
    rows = [f"R{r},Server 1 IB Port {p},IB Port {p},T{r}IB0,Port {p}\n" for r in (1, 2) for p in (1, 2)]
    topology = parse("rack #,StartDevice,StartPort,EndDevice,EndPort\n" + "".join(rows))
    assert [node.name for node in topology.nodes] == ["R1-Server 1", "R2-Server 1"]
    assert len(topology.rails) == 2


def test_ports_that_repeat_from_slot_to_slot_are_told_apart():
    topology = parse("Source,Slot,Port,Destination,Port\nnode1,s1,1,leaf1,1\nnode1,s2,1,leaf1,2\n")
    assert topology.rails == ("s1-1", "s2-1")


def test_an_avd_topology():
    topology = parse(
        AVD + "l3leaf,a1,Ethernet1,spine,b1,Ethernet1/1,True\n"
        "l3leaf,a1,Ethernet1.100,spine,b1,Ethernet1/1.100,True\n"
        "l3leaf,a1,Ethernet5,server,a1-box,PCI1,True\n"
        "l3leaf,a1,Ethernet6,server,a1-box,iLO,True\n"
        "l3leaf,a1,Ethernet7,server,off,PCI1,False\n"
        "l3leaf,a1,Ethernet9,firewall,fw1,Eth1,True\n"
        "l3leaf,a1,Ethernet8,network_port,,,True\n"
        "spine,b1,Ethernet1/1,l3leaf,a1,Ethernet1,True\n"
    )
    assert topology.cables == (
        Cable("a1-box/PCI1", "a1", None, None, "Ethernet5"),
        Cable("a1", "b1", None, "Ethernet1", "Ethernet1/1"),
    )
    assert "Left out: 1 row whose port is disabled." in topology.notes


OPAQUE = "".join(f"Q{n},x{p},T1,{2 * n + p}\n" for n in range(8) for p in (1, 2)) + "Q9,x1,T1,30\n"
NO_HOSTS = "".join(f"T{n}IB0,Port {21 + s},spine{s},Port {n + 1}\n" for n in range(4) for s in range(2))


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (OPAQUE, r"1 host and 9 switches, which is implausible: nothing tells whether Q\[0-7\] are hosts"),
        (NO_HOSTS, "there are only switches"),
        ("k1,mlx5_0,leaf1,2-Jan\n", "pod:2: the port '2-Jan' is a date"),
    ],
    ids=["hosts for spines", "leaves for hosts", "a date for a port"],
)
def test_an_implausible_reading_is_refused(rows, words):
    with pytest.raises(InputError, match=words):
        parse(PORTS + rows)


def test_hosts_with_no_sign_are_not_shown_as_a_fabric_of_switches(cli, saved):
    status, _, error = cli("topology", "show", saved(PORTS + OPAQUE.removesuffix("Q9,x1,T1,30\n")))
    assert status == 2
    assert "nothing tells which devices are hosts" in error


def workbook(sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def test_a_workbook_s_sheets_make_one_fabric(tmp_path):
    original = fabric(4, 2, 2)
    header, *rows = [line.split(",") for line in exports.cut_sheet(original).splitlines()]
    rows = [[int(cell) if cell.isdecimal() else cell for cell in row] for row in rows]
    hosts = sorted(row for row in rows if row[0].startswith("gpu"))
    book = workbook(
        {
            "Cover": [["Hall 2"]],
            "Hosts": [["As planned"], [], ["A\nDevice", *header[1:]], *hosts],
            "Uplinks": [header, *(row for row in rows if row not in hosts)],
            "Draft": [header, ["gpu999", "mlx5_0", "leaf0", 1, "400G"]],
        }
    )
    book["Draft"].sheet_state = "hidden"
    book["Hosts"].merge_cells("A1:E1")
    book["Hosts"].merge_cells("A4:A5")
    book.save(tmp_path / "plan")
    imported = load_topology(tmp_path / "plan")
    assert wiring(imported) == wiring(original)
    assert "Left out, as hidden or with no header of cables: the sheets Cover, Draft." in imported.notes


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([["hello"]], "no visible sheet lists cables"),
        (
            [PORTS.strip().split(","), [], ["k1", "ib0", "leaf1", datetime.datetime(2026, 1, 2)]],
            r"plan.xlsx\[Hosts\]:3: the port .* is a date",
        ),
    ],
)
def test_a_bad_workbook_gets_its_sheet_and_row(tmp_path, rows, words):
    workbook({"Hosts": rows}).save(tmp_path / "plan.xlsx")
    with pytest.raises(InputError, match=words):
        load_topology(tmp_path / "plan.xlsx")


def test_a_far_cell_takes_little_memory(tmp_path):
    book = workbook({"Hosts": [["A Device", "B Device"], ["gpu1/mlx5_0", "leaf1"], ["gpu2/mlx5_0", "leaf1"]]})
    book["Hosts"]["B99999"] = "x"
    book.save(tmp_path / "plan.xlsx")
    tracemalloc.start()
    try:
        topology = load_topology(tmp_path / "plan.xlsx")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(topology.endpoints), peak_bytes < 8e6) == (2, True)


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (b"</sheetDa", "damaged"),
        (b'<row r="900000"><c r="ZZ900000"><v>1</v></c></row></sheetData>', "span more than"),
        (b'</sheetData><mergeCells><mergeCell ref="A1:Z1000000"/></mergeCells>', "merges more than"),
    ],
)
def test_a_damaged_or_vast_workbook_is_refused(tmp_path, ending, words):
    workbook({"Hosts": [["hello"]]}).save(tmp_path / "intact.xlsx")
    with (
        zipfile.ZipFile(tmp_path / "intact.xlsx") as intact,
        zipfile.ZipFile(tmp_path / "bad.xlsx", "w") as bad,
    ):
        for name in intact.namelist():
            bad.writestr(name, intact.read(name).replace(b"</sheetData>", ending))
    with pytest.raises(InputError, match=words):
        load_topology(tmp_path / "bad.xlsx")


@pytest.mark.parametrize(
    "sheet",
    [
        "Source Device,Source Port,Destination Device,Destination Port,Speed\nn1,eth1,sw1,7,2.5G",
        "sep=;\nHALL 2;;\nFROM;FROM PORT;TO;TO PORT;SPEED (GB/s)\n;;;;\nsw1;7;n1;eth1;0,3125\nsw1;8;;;",
        "StartDevice,StartPort,EndDevice,EndPort,BandWidth\nn1,eth1,sw1,7,2500\nSW1,7,N1,eth1,2500",
        "host\tnic\tswitch\tport\tspeed_gbps\nn1\teth1\tsw1\t7\t2.5",
        "side_a_device,side_a_name,side_b_device,side_b_name,rate\nn1,eth1,sw1,7,2.5 Gb/s",
        'Source,,Destination\nName,Port,Name,Port,Speed\nn1,eth1,sw1,7,"2,5G"',
        "a,a port,b,b port,speed (Mb/s)\nn1,eth1,sw1,7.0,2.5E+03",
        "Device,Port,Remote Device,Remote Port,Speed\nsw1,7,n1,eth1,2.5G (SDR)\nsw1,8,N/A,\nsw1,9,Spare,,",
        'graph { n1:eth1 -- sw1:7 [speed="2.5G"]; sw1:8 -- unconnected }',
        "a,b,speed\nn1/eth1,sw1:7,2.5G",
        'graph { n1:eth1 -- sw1:7:n [label="2.5G"] }',
        'digraph "x" {\n/* both ways */ edge [speed="2.5" + "G"]\nn1:eth1 -> sw1:7 -> n1:eth1 // once\n}',
        'strict graph { rankdir=LR; subgraph s { "n1/eth1" } -- sw1 [headport=7, speed="2500M"] }',
        'graph { subgraph s { "n1/eth1" } subgraph s {} -- sw1:7 [speed="2.5G"] }',
        'graph { subgraph s { edge [speed="2.5G"] } subgraph s { n1:eth1 -- sw1:7 } }',
    ],
)
def test_plans_in_many_styles(sheet):
    assert parse(sheet).cables == (Cable("n1/eth1", "sw1", 2.5 / 8, None, "7"),)


def test_a_row_with_a_count_is_that_many_cables():
    assert len(parse("a,b,count\nn1/eth1,leaf1,\nleaf1,spine1,4\n").cables) == 5


def test_a_sheet_keeps_racks_and_labels_and_its_own_word_on_roles():
    topology = parse(
        "Label,A Rack,A Device,A Type,A Port,B Rack,B Device,B Type,B Port,Speed\n"
        "# as built,\n#1,R1,leafy,server,1,R9,node-x,switch,1,400\n"
    )
    assert topology.cables == (Cable("leafy/1", "node-x", None, None, "1", label="#1"),)
    assert (topology.nodes[0].rack, topology.switches[0].rack) == ("R1", "R9")
    assert any("no unit" in note for note in topology.notes)


def test_ports_keep_their_addresses():
    topology = parse(
        "A Device,A Port,A IP,B Device,B Port,B IP Address\n"
        "gpu1,eth0,dhcp,leaf1,swp1,10.0.1.1/24\n"
        "spine1,swp1,10.9.0.0/31,leaf1,swp9,10.9.0.1/31\n"
    )
    assert [(c.a, c.a_address, c.b_address) for c in topology.cables] == [
        ("gpu1/eth0", None, "10.0.1.1"),
        ("leaf1", "10.9.0.1", "10.9.0.0"),
    ]
