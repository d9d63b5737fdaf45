"""A model fitted on float64 rows keeps them in their leaves in float32, or rejects float32 rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxcart import fit_trees

N_ROWS = 200
STEP = np.repeat([0.0, 1.0], N_ROWS // 2)


def make_column(first_merged_row):
    """Return ascending decimals, of which that of `first_merged_row` and the next are merged."""
    X = (np.arange(N_ROWS)[:, None] + 0.5) / 10
    X[first_merged_row + 1] = X[first_merged_row] + 1e-12
    return X


def test_split_between_merged_values_rejects_float32_rows():
    X = make_column(N_ROWS // 2 - 1)
    model = fit_trees(X, STEP, max_depth=1)
    assert_array_equal(model(X), STEP)
    with pytest.raises(ValueError, match="float32"):
        model(jnp.asarray(X))


def test_merged_values_within_one_leaf_accept_float32_rows():
    X = make_column(3)
    assert_array_equal(fit_trees(X, STEP, max_depth=1)(jnp.asarray(X)), STEP)


@pytest.mark.slow
@pytest.mark.parametrize("reaches_split", [False, True])
def test_merged_zero_weight_rows_reject_float32_only_if_moved(reaches_split):
    """The root splits feature 0 at 5, and its left child feature 1 between the last two rows."""
    training_rows = [[0, 0.1], [0, 0.3], [10, 0.1], [10, 0.3]]
    first_feature = 0 if reaches_split else 10
    X = np.array([*training_rows, [first_feature, 0.2 - 1e-12], [first_feature, 0.2 + 1e-12]])
    model = fit_trees(X, [0, 1, 9, 9, 0, 0], sample_weight=[1, 1, 1, 1, 0, 0])
    if reaches_split:
        with pytest.raises(ValueError, match="float32"):
            model(jnp.asarray(X))
    else:
        assert_array_equal(model.apply(jnp.asarray(X)), model.apply(X))


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_zero_weight_rows_on_thresholds_keep_leaves(transform):
    """Each odd row is a decimal at the midpoint of its neighbours, and rounds either way."""
    X, weight = np.arange(41)[:, None] / 10, np.arange(41) % 2 == 0
    X[0] = np.nan
    model = transform(lambda y: fit_trees(X, y, sample_weight=weight))(jnp.arange(41.0))
    assert_array_equal(model.apply(jnp.asarray(X)), model.apply(X))


def test_merged_values_under_jit_reject_float32_rows():
    X = make_column(N_ROWS // 2 - 1)
    with pytest.raises(ValueError, match="float32"):
        jax.eval_shape(lambda y: fit_trees(X, y, max_depth=1)(jnp.asarray(X)), STEP)
