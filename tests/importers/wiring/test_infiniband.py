"""Wiring from ibnetdiscover and iblinkinfo."""

import pytest

from tests.importers.wiring import exports
from tests.importers.wiring.exports import fabric, parse
from topodiag.topology.model import Cable

UNNAMED = "MT4129 ConnectX7   Mellanox Technologies"


def leaf_of(topology):
    return {cable.a: cable.b for cable in topology.cables if "/" in cable.a}


@pytest.mark.parametrize("export", exports.INFINIBAND)
def test_rails_are_inferred_where_names_disagree(export):
    original = fabric(12, 2, 4)
    names = {f"gpu{n:03}/mlx5_{r}": f"gpu{n:03} ibp{9 + r}s0" for n in range(9, 13) for r in range(2)}
    names |= {"gpu002/mlx5_0": "gpu002 ibs7", "gpu002/mlx5_1": "gpu002 ibs3", "gpu003/mlx5_1": "gpu003"}
    imported = parse(export(original, names))
    assert leaf_of(imported) == leaf_of(original)
    assert imported.endpoints[2].nics == ("ibs7",)
    assert "Inferred: ibp10s0 is rail mlx5_1 on gpu[009-012]." in imported.notes


@pytest.mark.parametrize("export", exports.INFINIBAND)
def test_unnamed_adapters_and_machines_with_one_name_stay_apart(export):
    names = {"gpu001/mlx5_0": UNNAMED, "gpu001/mlx5_1": UNNAMED, "gpu002/mlx5_0": "localhost mlx5_0"}
    names |= {
        "gpu003/mlx5_1": "localhost mlx5_1",
        "gpu004/mlx5_0": "twin mlx5_0",
        "gpu005/mlx5_0": "twin mlx5_0",
    }
    names |= dict.fromkeys(["leaf0", "leaf1"], "Quantum-2 Mellanox Technologies")
    imported = parse(export(fabric(8, 2, 8), names))
    assert (len(imported.nodes), len(imported.endpoints), len(imported.switches)) == (13, 16, 4)
    assert [e.rail for e in imported.endpoints if e.description == UNNAMED] == ["mlx5_0", "mlx5_1"]


def test_ibnetdiscover_with_chassis_routers_and_two_ports():
    topology = parse(
        """
        Chassis 1 (guid 0x10)
        Switch 24 "S-0000000000000010" # "MF0;big:CS8500/L01/U1" base port 0 lid 1 lmc 0
        [1][ext 7] "H-0000000000000020"[1](21) # "n1 mlx4_0" lid 2 4xFDR10 s=4 w=2 v=4
        [2][ext 8] "H-0000000000000020"[2](22) # "n1 mlx4_0" lid 3 4x???
        [3] "R-0000000000000030"[1](31) # "gateway" lid 4 4xQDR
        Ca 2 "H-0000000000000020" # "n1 mlx4_0"
        [1](21) "S-0000000000000010"[1][ext 7] # lid 2 lmc 0 "MF0;big:CS8500/L01/U1" lid 1 4xFDR10
        [2](22) "S-0000000000000010"[2][ext 8] # lid 3 lmc 0 "MF0;big:CS8500/L01/U1" lid 1 4x???
        Rt 1 "R-0000000000000030" # "gateway"
        [1](31) "S-0000000000000010"[3] # lid 4 lmc 0 "MF0;big:CS8500/L01/U1" lid 1 4xQDR
        """
    )
    assert topology.cables == (
        Cable("n1/mlx4_0", "big-L01", 5.0, None, "1", 4),
        Cable("n1/mlx4_0:2", "big-L01", None, "2", "2", 4),
    )
    assert [endpoint.guid[-2:] for endpoint in topology.endpoints] == ["21", "22"]
    assert topology.switches[0].description == "MF0;big:CS8500/L01/U1"
    assert "Left out: 1 router." in topology.notes


def test_iblinkinfo_of_switches_only_still_gives_the_hosts():
    topology = parse(
        """
        Switch: 0x0000000000000010 leaf:
          1 1[ 7] ==( 4X 10.0 Gbps (FDR10) Active/ LinkUp) (HOQ:16 VL_Stall:7)==> 2 1[  ] "n1 HCA-1" ( )
          1 2[  ] ==( 2X 212.5 Gbps Active/ LinkUp)==> 3 1[  ] "n2 HCA-1" ( )
          1 3[  ] ==( 4X 10.0 Gbps Initialize/ LinkUp)==>      "Port not available"
        """
    )
    assert [(c.a, c.gbytes_per_s) for c in topology.cables] == [("n1/HCA-1", 5), ("n2/HCA-1", 50)]


def test_old_releases_do_not_quote_a_switch_with_an_empty_port():
    text = exports.ibnetdiscover_ports(fabric(2, 1, 2, 0))
    assert parse(text + "SW     1 22 0x0002c90300000010 4x QDR     MF0;leaf0:MQM9700/U1\n") == parse(text)
