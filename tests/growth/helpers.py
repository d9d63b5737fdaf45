"""Helpers for the tests of growth strategies."""

import numpy as np
import pytest

from tests.oracle import assert_same_tree

IS_CPU_ONLY = pytest.mark.skipif("config.getoption('--platform') != 'cpu'", reason="needs a CPU")


def assert_same_splits(actual, expected):
    """Compare two trees, allowing for a compiler that fuses either product of a gain."""
    assert_same_tree(actual, expected, ignored_fields=["impurity_decrease"])
    tolerances = {"rtol": 1e-13, "atol": 1e-14 * expected.impurity[0]}
    np.testing.assert_allclose(actual.impurity_decrease, expected.impurity_decrease, **tolerances)
