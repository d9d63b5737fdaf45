"""Each code path of the host sort gives keys that order and tie exactly as the values do."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxcart.growth.features import host_sort
from jaxcart.kernels.primitives.sort_keys import MISSING_FIRST_RANK, MISSING_LAST_RANK

VALUES = {
    "codes": [0, -0.0, 1, 2, 300],
    "int16 limits": [-32768, -1, 0, 32766, np.nan],
    "beyond int16 limits": [-32768, 32766, 32767, np.nan],
    "int16 overflow": [1, 65537, -65535],
    "halves": [0, 0.5, 1, np.nan],
    "infinite": [0, np.inf, -np.inf, np.nan],
    "53 bits": [1, 1 + 2**-52, 5e-324, 0],
    "only missing": [np.nan],
}


@pytest.mark.parametrize("n_rows", [40, 1025])
@pytest.mark.parametrize("names", [[name] for name in VALUES] + [list(VALUES)], ids=str)
def test_sorted_keys_match_stable_argsort(names, n_rows):
    rng = np.random.default_rng(0)
    values = np.array([rng.choice(VALUES[name], n_rows) for name in names], float)
    columns = values.copy().view(np.uint64)
    host_sort.sort_columns(columns)
    for column, keys in zip(values, columns):
        ranks, rows = np.divmod(keys, 2**32)
        assert_array_equal(rows, column.argsort(kind="stable"))
        dense_ranks = np.unique(column[rows], return_inverse=True)[1]
        assert_array_equal(np.unique(ranks, return_inverse=True)[1], dense_ranks)
        assert_array_equal(ranks == MISSING_LAST_RANK, np.isnan(column[rows]))
        assert MISSING_FIRST_RANK not in ranks
