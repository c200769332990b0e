"""The quick ways to number and sort keys give what NumPy's own do."""

import numpy as np
import pytest

from topodiag.arrays import dense, in_order, stable_order


@pytest.mark.parametrize("size", [0, 1, 1000])
@pytest.mark.parametrize("under", [1, 50, 2**20, 2**53, 2**54, 2**62])
def test_keys_of_any_size_are_numbered_and_sorted(size, under):
    rng = np.random.default_rng(0)
    keys = rng.choice(rng.integers(under, size=100), size)
    distinct, numbers = np.unique(keys, return_inverse=True)
    assert np.array_equal(in_order(keys), distinct)
    assert np.array_equal(dense(keys)[0], numbers)
    assert dense(keys)[1] == len(distinct)
    assert np.array_equal(stable_order(keys), np.argsort(keys, kind="stable"))
