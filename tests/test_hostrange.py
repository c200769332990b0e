"""Host ranges, the order of names, and short names against qualified ones."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from topodiag import hostrange
from topodiag.errors import InputError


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
