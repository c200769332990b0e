"""Sizes, speeds and durations, as people write them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from topodiag import units
from topodiag.errors import InputError


@pytest.mark.parametrize(
    ("text", "gbytes_per_s"),
    [
        *(
            (text, 50)
            for text in ("400G", "400 Gb/s", "400gbps", "400GbE", "50 GB/s", "NDR", "4x ndr", "0.4T")
        ),
        ("100M", 0.0125),
        ("NDR200", 25),
        ("2xHDR", 12.5),
        ("QDR", 4),
    ],
)
def test_speeds_are_read_as_gigabytes(text, gbytes_per_s):
    assert units.parse_speed(text) == pytest.approx(gbytes_per_s)


@pytest.mark.parametrize(
    "text", ["400", "0G", "-1G", "fast", "400 GBPS", "400GB", "nanG", "ZDR", "", "9" * 5000 + "G"]
)
def test_a_doubtful_speed_is_refused(text):
    with pytest.raises(InputError):
        units.parse_speed(text)


@given(st.floats(1e-8, 1e8))
def test_a_line_rate_parses_back_exactly(speed):
    assert units.parse_speed(units.format_line_rate(speed)) == speed


def test_sizes_are_binary():
    assert [units.parse_size(t) for t in ("16", "16B", "32M", "32 MiB", "1.5kb")] == [
        16,
        16,
        2**25,
        2**25,
        1536,
    ]
    assert [units.format_size(n) for n in (0, 1023, 2**25, 3 * 2**29)] == [
        "0 B",
        "1023 B",
        "32 MiB",
        "1.5 GiB",
    ]


def test_durations_add_up_their_parts():
    texts = "90", "1h30m", "3 days", "01:30:00", "1-00:00:01", "250ms"
    assert list(map(units.parse_duration, texts)) == [90, 5400, 259200, 5400, 86401, 0.25]
    assert list(map(units.format_duration, (0.25, 59.99, 330, 266400))) == ["0.25s", "1m", "5m30s", "3d2h"]


@pytest.mark.parametrize("text", ["", "-5", "1.5", "1x", "1h30", "inf"])
def test_other_text_is_neither_a_size_nor_a_duration(text):
    with pytest.raises(InputError):
        units.parse_size(text) + units.parse_duration(text)
