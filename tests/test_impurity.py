import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxcart import entropy, gini
from tests import oracle

for_each_impurity = pytest.mark.parametrize("impurity", [gini, entropy])
counts = st.lists(st.integers(0, 1000) | st.floats(1e-30, 1e30), min_size=1, max_size=8).filter(any)


def test_impurities_match_reference_values():
    assert round(gini([49, 5]), 3) == 0.168
    assert round(entropy([49, 5]), 3) == 0.445
    assert (gini([3, 3, 3, 3]), entropy([3, 3, 3, 3])) == (0.75, 2)


@for_each_impurity
@given(counts=counts)
def test_imbalanced_counts_match_exact_value(impurity, counts):
    weights = [Fraction(count) for count in counts if count]
    cost = oracle.COST_FUNCTIONS[impurity.__name__](range(len(weights)), weights)
    assert impurity(counts) == pytest.approx(float(cost / sum(weights)), rel=1e-14, abs=0)


@given(counts=counts)
def test_impurities_stay_within_bounds(counts):
    assert 0 <= gini(counts) < 1
    assert 0 <= entropy(counts) <= math.log2(len(counts))


@pytest.mark.parametrize("n_classes", range(1, 40))
def test_equal_counts_give_max_entropy(n_classes):
    assert np.log2(n_classes) * (1 - 1e-15) <= entropy([7] * n_classes) <= np.log2(n_classes)


@for_each_impurity
@given(counts=counts, data=st.data())
def test_class_order_does_not_change_result(impurity, counts, data):
    assert impurity(data.draw(st.permutations(counts))) == impurity(counts)


@for_each_impurity
@pytest.mark.parametrize("scale", [2.0**-1070, 2.0**1021])
def test_extreme_scale_does_not_change_result(impurity, scale):
    assert impurity(np.array([7, 3, 6]) * scale) == impurity([7, 3, 6])


@for_each_impurity
def test_pure_and_empty_counts_give_zero(impurity):
    result = impurity([[0, 9, 0], [0, 0, 0]])
    assert_array_equal(result, [0, 0])
    assert not np.signbit(result).any()


@for_each_impurity
def test_leading_axes_are_batched(impurity):
    batch = np.random.default_rng(0).integers(0, 9, (2, 3, 4))
    result = impurity(batch)
    assert type(result) is np.ndarray and result.dtype == np.float64
    assert_array_equal(result, [[impurity(row) for row in block] for block in batch])


@for_each_impurity
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit, jax.vmap])
def test_jax_input_gives_jax_result(impurity, transform):
    batch = np.array([[49, 5, 0], [2**24 + 1, 1, 1]])
    result = transform(impurity)(jnp.asarray(batch))
    assert isinstance(result, jax.Array) and result.dtype == np.float32
    assert_allclose(result, impurity(batch), rtol=2e-7)


@for_each_impurity
@pytest.mark.parametrize(
    "invalid_counts", [3, [], [1, -1], [1, np.nan], [1, np.inf], ["a"], [[1], [1, 2]]]
)
def test_invalid_counts_raise(impurity, invalid_counts):
    with pytest.raises(ValueError, match="counts"):
        impurity(invalid_counts)


@for_each_impurity
def test_invalid_counts_under_jit_give_nan(impurity):
    assert_array_equal(np.isnan(jax.jit(impurity)(jnp.array([[1, -1], [1, 1]]))), [True, False])
