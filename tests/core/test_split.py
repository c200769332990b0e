"""From the figures of a split path to its cause."""

from dataclasses import replace

import pytest

from topodiag.core.split import Leg, LoadedLink, Packets, Split, cause_of, clue_of

FULL = LoadedLink("0000:1a:00.0", 32, 16, 32, 16, 63.0)
NARROW = replace(FULL, lanes=8, gbytes_per_s=31.5)
BRIDGE = replace(NARROW, bus_id="0000:16:00.0")
SOUND, SLOW, FAILED = Leg(45, control_gbytes_per_s=46), Leg(25, control_gbytes_per_s=46), Leg(problem="no")
CABLE = Split(0, 24, 46, 1, loopback=SOUND, gpu_copy=SOUND, host_pair=Leg(24.5), pair_is_its_own=True)


def over(*links, leg=SLOW):
    return replace(leg, links=links)


CASES = {
    "only the wire is slow": ({}, "cable"),
    "the same with no GPU": ({"gpu_copy": None}, "cable"),
    "the NIC is slow by itself": ({"loopback": over(FULL)}, "nic"),
    "the NIC's link is narrow": ({"loopback": over(NARROW)}, "pcie"),
    "a bridge above the NIC is narrow": ({"loopback": over(FULL, BRIDGE), "gpu_copy": None}, "pcie"),
    "the GPU's link is narrow": ({"gpu_copy": over(NARROW), "host_pair": Leg(45)}, "pcie"),
    "the GPU copies slowly": ({"gpu_copy": SLOW, "host_pair": Leg(45)}, "pcie"),
    "the GPU is throttled": (
        {"gpu_copy": replace(SLOW, slowdown="HW Slowdown"), "host_pair": Leg(45)},
        "gpu",
    ),
    "every leg is fast": ({"host_pair": Leg(45)}, "gpudirect"),
    "every leg is fast, and GPUDirect was not in use": ({"host_pair": Leg(45), "gpudirect": False}, None),
    "only GPUDirect hangs": ({"slow_gbytes_per_s": 0, "host_pair": Leg(45)}, "gpudirect"),
    "full packets are lost": ({"packets": Packets(1280, 9000, 1, 0)}, "mtu"),
    "another rail gets its packets": ({"packets": Packets(1280, 9000, 1, 1, "rail0")}, "arp"),
    "a dirty cable loses both sizes": ({"packets": Packets(1280, 9000, 0.8, 0)}, "cable"),
    "a narrow link that is wide enough": (
        {
            "usual_gbytes_per_s": 24,
            "slow_gbytes_per_s": 20,
            "loopback": over(NARROW, leg=SOUND),
            "host_pair": Leg(20),
        },
        "cable",
    ),
    "a Grace GPU's one lane, which its bytes do not take": (
        {"gpu_copy": over(LoadedLink("0008:06:00.0", 2.5, 1, 16, 1, 0.25), leg=SOUND)},
        "cable",
    ),
    "a narrow bridge above both, which GPUDirect does not cross": (
        {"loopback": over(FULL, BRIDGE), "gpu_copy": over(BRIDGE)},
        None,
    ),
    "host memory is slow for both": ({"loopback": SLOW, "gpu_copy": SLOW}, None),
    "a slot that holds host buffers to half of every such NIC's rate": (
        {"loopback": Leg(25, control_gbytes_per_s=25)},
        None,
    ),
    "a slow loopback with nothing to compare": ({"loopback": Leg(25)}, None),
    "the loopback failed": ({"loopback": FAILED}, None),
    "the pair failed": ({"host_pair": FAILED}, None),
    "the GPU could not be measured": ({"gpu_copy": FAILED, "host_pair": Leg(45)}, None),
    "the pair crossed an uplink": ({"pair_is_its_own": False}, None),
    "the pair is neither slow nor fast": ({"host_pair": Leg(32)}, None),
    "a dead path may be a route or a VLAN": ({"slow_gbytes_per_s": 0, "host_pair": Leg(0)}, None),
}


@pytest.mark.parametrize("name", CASES)
def test_the_figures_tell_the_cause_or_none(name):
    changes, cause = CASES[name]
    assert cause_of(replace(CABLE, **changes)) == cause


def test_a_clue_gives_the_figures_and_says_which_card_to_reseat():
    clue = clue_of(replace(CABLE, gpu_copy=over(NARROW), host_pair=Leg(45)))
    assert "0000:1a:00.0, on the way to the GPU, ran at 32 GT/s x8, not 32 GT/s x16" in clue.seen
    assert "the GPU against host memory 25 GB/s (a healthy one 46)" in clue.seen
    assert clue.action.startswith("Reseat the GPU")


def test_a_split_in_which_everything_failed_says_nothing():
    assert clue_of(Split(0, 24, 46, 1, FAILED, FAILED, FAILED)) is None
