"""Algebraic identities of R² and its sums of squares."""

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose

from jaxcart import DecisionTreeRegressor, R2Accumulator, batched_r2, r2_score, sums_of_squares

# Multiples of 1/64, so that the affine maps below are exact.
VALUES = st.integers(-(10**5), 10**5).map(lambda k: k / 64)
WEIGHTS = st.just(0.0) | st.floats(0.01, 100)


@st.composite
def draw_samples(draw):
    """Draw targets, the predictions of three models, and weights."""
    n_rows = draw(st.integers(2, 30))
    weight = draw(arrays(float, n_rows, elements=WEIGHTS).filter(np.any))
    y, predictions = (
        draw(arrays(float, shape, elements=VALUES)) for shape in (n_rows, (3, n_rows))
    )
    return y, predictions, weight


def is_within_rounding(actual, expected, sums):
    return np.all(abs(actual - expected) <= 1e-12 * np.maximum(sums.sst, sums.ssr))


@given(draw_samples())
def test_explained_plus_residual_equals_total(sample):
    y, predictions, weight = sample
    sums = sums_of_squares(y, predictions, sample_weight=weight)
    assert is_within_rounding(sums.sse + sums.ssr, sums.sst, sums)
    assert np.all(sums.r2 <= 1)
    assert np.min([sums.sst, sums.ssr, sums.sse_direct]) >= 0


@given(draw_samples())
def test_decomposition_error_equals_cross_term(sample):
    y, predictions, weight = sample
    sums = sums_of_squares(y, predictions, sample_weight=weight)
    origin = y[weight.argmax()]
    explained = predictions - origin - np.average(y - origin, weights=weight)
    cross = 2 * (weight * (y - predictions) * explained).sum(axis=1)
    assert is_within_rounding(sums.sst - sums.sse_direct - sums.ssr, cross, sums)


@given(draw_samples(), st.none() | st.integers(1, 4), st.floats(0, 0.3))
def test_squared_error_tree_has_zero_cross_term(sample, max_depth, relative_alpha):
    y, features, weight = sample
    assume(np.ptp(y[weight > 0]) > 0)
    model = DecisionTreeRegressor(max_depth=max_depth, ccp_alpha=relative_alpha * y.var())
    fitted = model.fit(features.T, y, sample_weight=weight).predict(features.T)
    sums = sums_of_squares(y, fitted, sample_weight=weight)
    assert_allclose(sums.sse_direct + sums.ssr, sums.sst, rtol=1e-9)


@given(draw_samples(), st.integers(-(2**30), 2**30), st.integers(-99, 99), st.integers(-900, 900))
def test_common_affine_map_keeps_r2(sample, shift, factor, exponent):
    y, predictions, weight = sample
    assume(factor != 0)
    mapped = ((factor * array + shift) * 2.0**exponent for array in (y, predictions))
    expected = batched_r2(y, predictions, sample_weight=weight)
    assume(np.any(y[weight > 0] != y[weight.argmax()]))
    assert_allclose(1 - batched_r2(*mapped, sample_weight=weight), 1 - expected, 1e-12, 1e-15)


@given(draw_samples())
def test_batched_r2_matches_loop(sample):
    y, predictions, weight = sample
    looped = [r2_score(y, prediction, sample_weight=weight) for prediction in predictions]
    assert_allclose(batched_r2(y, predictions, sample_weight=weight), looped, 1e-13, 1e-13)


@given(draw_samples(), st.data())
def test_accumulator_matches_single_call(sample, data):
    y, predictions, weight = sample
    boundaries = sorted(data.draw(st.sets(st.integers(1, len(y) - 1))))
    accumulator = R2Accumulator()
    for rows in np.split(np.arange(len(y)), boundaries):
        accumulator.update(y[rows], predictions[:, rows], sample_weight=weight[rows])
    sums, merged = sums_of_squares(y, predictions, sample_weight=weight), accumulator.result()
    for name in ("sst", "sse", "ssr", "sse_direct"):
        assert is_within_rounding(getattr(merged, name), getattr(sums, name), sums)
