"""A placement as the log gives it."""

from tests.probe.machines import launch
from topodiag.probe.place import describe_placement, place


def test_each_rank_has_its_devices_and_the_storage_nics_are_named_as_passed_over(build):
    rule, *lines = describe_placement(place(launch(build(), 8), None, "auto", False))
    assert rule.startswith("no topology names the NICs")
    assert lines[1].startswith("rank 1 is gpu1/mlx5_3: NIC mlx5_3 (rdma, up, 50 GB/s); GPU ")
    assert all("behind the NIC's PCIe switch" in line for line in lines[:16])
    passed_over = {line.split()[4] for line in lines[16:] if line.startswith("passed over on gpu[1-2]:")}
    assert "mlx5_1" in passed_over and "mlx5_3" not in passed_over
