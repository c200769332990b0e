"""The choice of a GID, and the site's classes of traffic."""

import pytest

from tests.lab.instant_verbs import usual_gids, write_port
from topodiag.probe.rdma_ports import UnusablePort, read_nccl_gid, read_rdma_port

USUAL = usual_gids("10.1.0.2")
WITH_MORE = [*USUAL, ("10.2.0.2", 1), ("10.2.0.2", 2), ("fd00::2", 1), ("fd00::2", 2)]


def read(root, gids, **site):
    write_port(root, "mlx5_0", gids)
    return read_rdma_port("mlx5_0", root, site)


@pytest.mark.parametrize(
    ("gids", "site", "entry", "address"),
    [
        (USUAL, {}, 3, "10.1.0.2"),
        (USUAL, {"NCCL_IB_GID_INDEX": "-1"}, 3, "10.1.0.2"),
        (USUAL, {"NCCL_IB_GID_INDEX": "2"}, 2, None),
        (USUAL, {"NCCL_IB_ROCE_VERSION_NUM": "1"}, 2, None),
        (USUAL[:2], {}, 1, None),
        ([*USUAL[:2], ("fd00::2", 1), ("fd00::2", 2)], {}, 3, "fd00::2"),
        ([*[None] * 10, *USUAL], {}, 13, "10.1.0.2"),
        (WITH_MORE, {}, 3, "10.1.0.2"),
        (WITH_MORE, {"NCCL_IB_ADDR_RANGE": "10.2.0.0/16"}, 5, "10.2.0.2"),
        (WITH_MORE, {"NCCL_IB_ADDR_RANGE": "nonsense"}, 3, "10.1.0.2"),
        (WITH_MORE, {"NCCL_IB_ADDR_FAMILY": "AF_INET6"}, 7, "fd00::2"),
    ],
)
def test_the_gid_is_the_sites_or_else_a_routable_one(tmp_path, gids, site, entry, address):
    port = read(tmp_path, gids, **site)
    assert (port.gid.entry, port.source_address, port.interface) == (entry, address, f"eth{entry}")


@pytest.mark.parametrize(
    ("gids", "site", "entry"),
    [
        (WITH_MORE, {}, 3),
        (WITH_MORE, {"NCCL_IB_GID_INDEX": "6"}, 6),
        (WITH_MORE, {"NCCL_IB_ROCE_VERSION_NUM": "1"}, 2),
        (WITH_MORE, {"NCCL_IB_ADDR_RANGE": "10.2.0.0/16"}, 5),
        (WITH_MORE, {"NCCL_IB_ADDR_RANGE": "10.9.0.0/16"}, 0),
        (WITH_MORE, {"NCCL_IB_ADDR_RANGE": "fd00::/8"}, 3),
        (WITH_MORE, {"NCCL_IB_ADDR_FAMILY": "AF_INET6"}, 7),
        (USUAL, {"NCCL_IB_ADDR_FAMILY": "AF_INET6"}, 0),
        (USUAL[:3], {}, 2),
        (USUAL[:2], {}, 0),
        ([*USUAL[:2], *WITH_MORE[6:]], {}, 0),
    ],
)
def test_nccl_leaves_the_first_gid_only_for_an_address_of_its_family(tmp_path, gids, site, entry):
    write_port(tmp_path, "mlx5_0", gids)
    assert read_nccl_gid("mlx5_0", tmp_path, site).entry == entry


@pytest.mark.parametrize("text", ["106", "0x6a", "0152", " 106 "])
def test_the_traffic_class_may_be_in_nccls_file_and_in_any_of_cs_notations(tmp_path, text):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/nccl.conf").write_text(f"NCCL_IB_TC={text}\n")
    assert read(tmp_path, USUAL).traffic_class == 106


@pytest.mark.parametrize(
    ("gids", "site", "problem", "cause"),
    [
        ([*USUAL, None], {"NCCL_IB_GID_INDEX": "4"}, "no such GID", "gid"),
        (USUAL, {"NCCL_IB_GID_INDEX": "three"}, "NCCL_IB_GID_INDEX is 'three'", "gid"),
        ([None], {}, "has no GID", "gid"),
        (USUAL, {"NCCL_IB_SL": "16"}, "NCCL_IB_SL is '16'", "software"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_with_its_cause(tmp_path, gids, site, problem, cause):
    with pytest.raises(UnusablePort, match=problem) as caught:
        read(tmp_path, gids, **site)
    assert caught.value.cause == cause


def test_iwarp_is_refused_by_name(tmp_path):
    write_port(tmp_path, "mlx5_0", USUAL)
    (tmp_path / "sys/class/infiniband/mlx5_0/node_type").write_text("4: RNIC\n")
    with pytest.raises(UnusablePort, match="iWARP"):
        read_rdma_port("mlx5_0", tmp_path, {})
