"""Units and host ranges."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from topodiag import hostrange, units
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


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gpu[008-010,3]", "gpu008 gpu009 gpu010 gpu3"),
        ("n[9-10], b ,a", "n9 n10 b a"),
        ("r[1-2]n[01-02]-ib", "r1n01-ib r1n02-ib r2n01-ib r2n02-ib"),
        ("a,a", "a a"),
    ],
)
def test_ranges_keep_their_order_and_padding(text, names):
    assert hostrange.expand(text) == names.split()


@pytest.mark.parametrize(
    "text", ["n[1-", "n1]", "n[5-1]", "n[a-c]", "n[]", "n[1-999999999999]", "[0-99]" * 9]
)
def test_a_bad_or_huge_range_is_refused(text):
    with pytest.raises(InputError):
        hostrange.expand(text)


@given(st.lists(st.text("ab019-[], \\", min_size=1, max_size=4)), st.booleans())
def test_folded_names_expand_to_themselves(names, inner):
    assert hostrange.expand(",".join(text for text, _ in hostrange.fold(names, inner))) == names


def test_compressed_names_have_brackets_only_at_the_end():
    assert hostrange.compress(["n09", "n10", "n12", "r1-ib", "r2-ib"]) == "n[09-10,12],r1-ib,r2-ib"


def test_numbers_in_names_sort_as_numbers():
    assert sorted(["n10", "N3", "n2", "n", "1"], key=hostrange.natural_key) == ["1", "n", "n2", "N3", "n10"]


def test_short_and_qualified_names_match_unless_in_doubt():
    known = ["a", "b.site", "c.east", "c.west", "d", "e.east", "10.0.0.1"]
    hosts = ["A.site.org", "b", "c", "d.east", "d.west", "e.west", "10.0.0.2", "10"]
    assert hostrange.match_hosts(hosts, known) == {"A.site.org": "a", "b": "b.site"}
