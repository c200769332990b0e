"""NCCL's view of a host. `captured` is from NCCL 2.28.9 and 2.32.7, on an H100 with software HCAs."""

from pathlib import Path

import pytest

from topodiag.probe.nccl_environment import list_allows
from topodiag.probe.nccl_view import Device, favouring, read_view

CAPTURED = Path(__file__).with_name("captured")


def captured(name):
    return (CAPTURED / f"{name}.txt").read_text(), (CAPTURED / f"{name}.xml").read_text()


def test_each_device_has_its_place_speed_and_path():
    view = read_view("GPU-a", *captured("switch"), {})
    assert (view.network, view.sockets, view.problem) == ("IB", False, None)
    assert view.devices == (
        Device("mlx5_1", ("00aa:01:00.0",), 50, True, "PHB"),
        Device("mlx5_0", ("00aa:03:00.0",), 12.5, True, "PHB"),
        Device("mlx5_10", ("00aa:02:00.0",), 50, True, "PIX", direct=True, preferred=True),
    )


def test_2_32_lists_each_nic_three_times_and_it_is_one_device():
    view = read_view("GPU-a", *captured("2.32"), {})
    assert (view.version, view.is_too_old_for_paths, view.network) == ("2.32.7", False, "IB")
    assert view.devices == (
        Device("mlx5_1", ("00aa:01:00.0",), 50, True, "PHB", preferred=True),
        Device("mlx5_10", ("00aa:02:00.0",), 50, True, "PHB", preferred=True),
    )


def test_ports_that_nccl_fuses_are_read_apart():
    view = read_view("GPU-a", *captured("merged"), {})
    assert [(d.name, d.gbytes_per_s, d.path) for d in view.devices] == [
        ("mlx5_1", 50, "PHB"),
        ("mlx5_10", 50, "PHB"),
    ]
    assert view.hca_list == "mlx5_1"


@pytest.mark.parametrize(("level", "direct"), [("SYS", True), ("PHB", True), ("5", True), ("PXB", False)])
def test_the_sites_level_says_how_far_gpudirect_goes(level, direct):
    view = read_view("GPU-a", *captured("merged"), {"NCCL_NET_GDR_LEVEL": level})
    assert {device.direct for device in view.devices} == {direct}


def test_sockets_are_known_as_such():
    view = read_view("GPU-a", *captured("socket"), {})
    assert (view.sockets, view.devices[0].name, view.devices[0].gpudirect) == (True, "mgmt0", False)


def test_a_log_without_paths_still_gives_the_devices():
    log, dump = captured("switch")
    view = read_view("GPU-a", log.partition("=== System")[0], dump, {})
    assert [device.path for device in view.devices] == [None] * 3


@pytest.mark.parametrize("damage", [lambda log, dump: (log, dump[:200]), lambda log, dump: ("", dump)])
def test_half_an_answer_is_no_answer(damage):
    view = read_view("GPU-a", *damage(*captured("switch")), {})
    assert view.problem and not view.devices


def test_a_topology_that_favours_one_device_changes_only_the_others_speeds():
    _, dump = captured("switch")
    expected = dump.replace('speed="400000"', 'speed="1000"', 1).replace('speed="100000"', 'speed="1000"')
    assert favouring(dump, ["mlx5_10"]) == expected.strip()


@pytest.mark.parametrize(
    ("names", "allowed"),
    [
        (None, "mlx5_1 mlx5_10 mlx4_0:2"),
        ("", "mlx5_1 mlx5_10 mlx4_0:2"),
        ("mlx5_1", "mlx5_1 mlx5_10"),
        ("=mlx5_1:1,", "mlx5_1"),
        ("^mlx5_1", "mlx4_0:2"),
        ("^=mlx5_1", "mlx5_10 mlx4_0:2"),
        ("mlx4_0:1,=mlx5_1", ""),
        ("mlx4:2", "mlx4_0:2"),
        ("=mlx5_10::0:1", "mlx5_10"),
    ],
)
def test_the_sites_list_is_matched_as_nccl_does(names, allowed):
    assert [nic for nic in ("mlx5_1", "mlx5_10", "mlx4_0:2") if list_allows(names, nic)] == allowed.split()
