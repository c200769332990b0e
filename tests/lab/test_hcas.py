"""The software HCAs are what the tests on NCCL take them to be. These need no GPU."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.launching import CHECKOUT

RETRIES_EXCEEDED = 12


def on_node0(fabric, *args):
    line = fabric.inside("node0", fabric.with_hcas(args))
    return subprocess.check_output(line, text=True, cwd=CHECKOUT, timeout=60)


@pytest.mark.parametrize(
    ("roce", "gid", "status"), [(False, 0, 0), (True, 3, 0), (True, 1, RETRIES_EXCEEDED)]
)
def test_a_write_arrives_and_is_counted_unless_its_gid_is_not_routed(hca_lab, roce, gid, status):
    fabric = hca_lab(nodes=1, roce=roce)
    program, library = fabric.folder / "write", fabric.folder / "lib/libibverbs.so.1"
    subprocess.run(["gcc", Path(__file__).with_name("verbs_write.c"), library, "-o", program], check=True)
    assert int(on_node0(fabric, program, gid)) == status
    words = int(fabric.port_file("node0/mlx5_10", "counters/port_rcv_data").read_text())
    assert 4 * words == (0 if status else 2**20)


def test_a_node_sees_its_hcas_beside_its_real_devices(hca_lab):
    fabric = hca_lab(nodes=1)
    fabric.set_port("node0/mlx5_10", "DOWN")
    script = """
from pathlib import Path
from topodiag.probe.nics import read_nics
print({nic.name: nic.up for nic in read_nics(Path("/"), "node0") if nic.kind == "rdma" or nic.management})"""
    assert (
        on_node0(fabric, sys.executable, "-c", script)
        == "{'mlx5_1': True, 'mlx5_10': False, 'mgmt0': True}\n"
    )
