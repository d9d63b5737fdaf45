"""Exported models that receive float32 rows: scikit-learn's, and JAX's with x64 off."""

from dataclasses import replace
from itertools import permutations

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from jaxcart import (
    DecisionTreeRegressor,
    GradientBoostingRegressor,
    RandomForestRegressor,
    stack_models,
)
from jaxcart.protocols import copy_with
from jaxcart.tree.float32_sides import record_float32_sides
from tests.export.models import make_chain_model, make_column, make_leaf_forest

RNG = np.random.default_rng(0)
STEPS, NOISE = RNG.integers(60, size=(200, 3)), RNG.normal(size=200)


def make_decimals(first, exponent):
    """Return the decimals ``(first + STEPS) * 10**exponent``, each correctly rounded."""
    return np.array([[float(f"{first + step}e{exponent}") for step in row] for row in STEPS])


def drop_neighbours(model):
    """Return a copy of the single tree `model` whose neighbours are unknown."""
    return copy_with(model, tree_=replace(model.tree_, neighbours=None))


def assert_float32_leaves_match(model, X, rows=None):
    """Assert that both exports of `model`, given `rows` as X, send `X` to the model's leaves."""
    leaves = model.apply(X).reshape(len(X), -1)
    assert_array_equal(model.to_sklearn(rows).apply(X).reshape(len(X), -1), leaves)
    assert_array_equal(model.to_jax(rows).apply(jnp.asarray(X)).reshape(len(X), -1), leaves)


@pytest.mark.parametrize(
    ("first", "exponent"),
    [(20, -2), (-30, -1), (999_900, -3), (-123_456, -5), (100_000, 4), (555_555, -30), (1, 25)],
)
def test_decimal_features_keep_leaves_in_and_out_of_bag(first, exponent):
    X = make_decimals(first, exponent)
    forest = RandomForestRegressor(3, random_state=0).fit(X, NOISE)
    assert_float32_leaves_match(forest, X)
    assert_float32_leaves_match(drop_neighbours(forest[0]), X, rows=X)
    forest.to_sklearn(X)


@pytest.mark.parametrize(
    "model",
    [
        GradientBoostingRegressor(n_estimators=8, subsample=0.3, random_state=0),
        DecisionTreeRegressor(splitter="random", random_state=0),
    ],
    ids=["boosting", "random"],
)
def test_subsampled_and_random_trees_keep_leaves(model):
    X = make_decimals(999_900, -3)
    assert_float32_leaves_match(model.fit(X, NOISE), X)


@pytest.mark.parametrize(
    "X",
    [make_decimals(20, -2), 1 + STEPS * 2.0**-23, 1e8 + STEPS * 8],
    ids=["decimals", "adjacent", "integers"],
)
def test_float32_features_keep_leaves(X):
    X = X.astype(np.float32)
    assert_float32_leaves_match(RandomForestRegressor(3, random_state=0).fit(X, NOISE), X)


def test_decimal_feature_with_imputed_mean_keeps_leaves():
    X = make_decimals(20, -2)
    X[::20] = X.mean(axis=0) + 1 / 3000
    assert_float32_leaves_match(RandomForestRegressor(3, random_state=0).fit(X, NOISE), X)


def test_merged_neighbours_raise_unless_allow_lossy():
    X = np.random.default_rng(1).normal(size=(200, 1))
    X[1] = X[0] * (1 + 1e-13)
    model, rows = DecisionTreeRegressor().fit(X, NOISE), jnp.asarray(X)
    for predict in (
        lambda: model.to_sklearn(),
        lambda: model.to_sklearn(X[2:]),
        lambda: model.to_jax()(rows),
        lambda: stack_models([model])(rows),
    ):
        with pytest.raises(ValueError, match=r"[fF]eature 0.*allow_lossy=True"):
            predict()
    assert (model.to_sklearn(allow_lossy=True).apply(X) != model.apply(X)).sum() == 1
    assert (model.to_jax(allow_lossy=True).apply(rows) != model.apply(X)).sum() == 1
    assert stack_models([model], allow_lossy=True).signature.needs_float64 == ()


def test_out_of_bag_rows_on_thresholds_keep_leaves():
    """Midpoints of sevenths fall on other sevenths, up to a last digit that float32 loses."""
    X = STEPS / 7 + 0.1
    assert_float32_leaves_match(RandomForestRegressor(3, random_state=0).fit(X, NOISE), X)


def fit_with_rows_near_threshold(model, offsets):
    """Fit `model` on a step, with one row of negligible weight at each of `offsets` from it."""
    x = np.concatenate([np.repeat([0.0, 2.0], 100), 1 + np.array(offsets)])
    weight = np.where(abs(x - 1) < 0.5, 1e-12, 1)  # so a bootstrap does not draw them
    X = np.tile(x[:, None], 3)
    return model.fit(X, x > 1, weight), X


@pytest.mark.parametrize("offset", [1e-12, -1e-12])
def test_rare_out_of_bag_value_near_threshold_keeps_leaf(offset):
    forest, X = fit_with_rows_near_threshold(RandomForestRegressor(3, random_state=0), [offset])
    assert forest[0].tree_.threshold[0] == 1
    assert_float32_leaves_match(forest, X)
    assert_float32_leaves_match(forest[0].prune(ccp_alpha=1e-9), X)


def test_out_of_bag_values_on_both_sides_of_threshold_raise():
    forest, X = fit_with_rows_near_threshold(RandomForestRegressor(3), [1e-12, -1e-12])
    forest.set_params(bootstrap=False)  # the fitted trees decide, and not the parameters
    for predict in forest.to_sklearn, lambda: forest.to_jax()(jnp.asarray(X)):
        with pytest.raises(ValueError, match=r"training rows as X.*allow_lossy=True"):
            predict()
    with pytest.raises(ValueError, match="crosses the threshold"):
        forest.to_sklearn(X)


def test_boosting_out_of_sample_value_near_threshold_keeps_leaf():
    X = np.tile(np.append(np.repeat([0.0, 2.0], 100), 1 + 1e-12)[:, None], 3)
    model = GradientBoostingRegressor(n_estimators=8, subsample=0.3, random_state=0)

    def check_partial_model(index, partial_model, details):
        with pytest.raises(ValueError, match="training rows as X"):
            partial_model.to_sklearn()

    model.fit(X, X[:, 0] > 1, monitor=check_partial_model)
    assert any(member.tree_.threshold[0] == 1 for member in model.estimators_.flat)
    assert_float32_leaves_match(model, X)


@given(
    centre=st.sampled_from([0.0, 1.0, -0.3, 1e-60, 3e38, 1e300]),
    seed=st.integers(0, 10**6),
    is_sparse=st.booleans(),
)
def test_float32_sides_match_comparison_with_every_value(centre, seed, is_sparse):
    generator, tree = np.random.default_rng(seed), make_chain_model(12).tree_
    pool = centre + generator.integers(-20, 20, 30) * (abs(centre) * 2.0**-26 or 1e-50)
    X = np.append(generator.choice(pool, 5), [0.1, seed % 2, np.nan, np.inf])[:, None]
    tree = replace(tree, threshold=generator.choice(pool, tree.node_count))
    (recorded,) = record_float32_sides([tree], sparse.csr_array(X) if is_sparse else X, 1)
    with np.errstate(over="ignore", under="ignore"):
        is_equal = X.astype(np.float32) == tree.threshold.astype(np.float32)
    expected = (is_equal & (tree.threshold >= X)).any(0) + 2 * (
        is_equal & (tree.threshold < X)
    ).any(0)
    assert_array_equal(recorded.float32_sides[~tree.is_leaf], expected[~tree.is_leaf])


def test_continuous_forest_converts_without_rows():
    X = np.random.default_rng(2).normal(size=(200, 3))
    assert_float32_leaves_match(RandomForestRegressor(3, random_state=0).fit(X, NOISE), X)


def test_rows_in_x_on_both_sides_of_threshold_raise():
    model = DecisionTreeRegressor().fit(pd.DataFrame({"w": [0, 0], "x": [0, 2]}), [0, 1])
    X = pd.DataFrame({"w": 0, "x": [0, 1, 1 + 1e-12]})
    assert_array_equal(model.to_sklearn(X[::2]).predict(X[::2]), [0, 1])
    with pytest.raises(ValueError, match=r"'x' is 1\.000000000001 in row 2 of X"):
        model.to_sklearn(X)


@pytest.mark.parametrize(
    "values",
    [
        1.7e9 + np.arange(4),
        2**40 + np.arange(4),
        1 + 1e-10 * np.arange(4),
        1e-60 * np.arange(4),
        1e60 * np.arange(1, 5),
        pd.date_range("2026-03-01", periods=4, freq="s"),
        pd.to_timedelta(10**9 + np.arange(4), "s"),
        pytest.param(pd.Categorical(2**30 + np.arange(4)), marks=pytest.mark.slow),
    ],
    ids=["epoch", "ids", "fine", "tiny", "huge", "datetimes", "durations", "categories"],
)
def test_feature_merged_by_float32_requires_x64(values):
    X = pd.DataFrame({"at": values})
    model = DecisionTreeRegressor().fit(X, [0, 0, 9, 9])
    function = model.to_jax()
    for converted in function, jax.jit(function), stack_models([model.prune(ccp_alpha=99), model]):
        with pytest.raises(ValueError, match=r"feature 'at'.*enable_x64"):
            converted(jnp.zeros((4, 1)))
    assert_array_equal(function(X), [0, 0, 9, 9])
    with jax.enable_x64(True):
        assert_array_equal(function(jnp.asarray(function.encode(X))), [0, 0, 9, 9])
    if not isinstance(values, pd.Categorical):
        with pytest.raises(ValueError, match="'at'"):
            model.to_sklearn()


def test_widely_spaced_large_integers_convert():
    X = np.arange(4)[:, None] * 2**40
    assert_array_equal(
        DecisionTreeRegressor().fit(X, [0, 1, 2, 3]).to_sklearn().predict(X), range(4)
    )


def test_dates_keep_leaves_in_float32():
    X = pd.DataFrame({"at": pd.date_range("2026-03-01", periods=4)})
    model = DecisionTreeRegressor().fit(X, [0, 1, 2, 3])
    for function in model.to_jax(), drop_neighbours(model).to_jax(X):
        assert_array_equal(function(jnp.asarray(function.encode(X))), [0, 1, 2, 3])


@pytest.mark.parametrize("values", [np.arange(4), 1.7e9 + np.arange(4)])
def test_unknown_neighbours_raise(values):
    with pytest.raises(ValueError, match=r"float32.*neighbours is NaN"):
        drop_neighbours(DecisionTreeRegressor().fit(make_column(values), [0, 1, 2, 3])).to_sklearn()


@pytest.mark.slow
def test_sums_near_float_limits_are_exact_or_raise():
    X = make_column([0, 1])
    function = RandomForestRegressor(3).fit(X, [3e38, 3e38]).to_jax()
    assert_allclose(function(jnp.asarray(X)), 3e38, rtol=1e-6)
    forest = RandomForestRegressor(3).fit(X, [1e308, 1e308])
    with jax.enable_x64(True):
        assert_allclose(forest.to_jax()(X), 1e308, rtol=1e-15)
    with pytest.raises(ValueError, match="overflow"):
        forest.to_sklearn()
    with pytest.raises(ValueError, match="x64"):
        DecisionTreeRegressor().fit(X, [0, 1e-50]).to_jax()


def test_forest_tied_classes_predict_first_class():
    """The two classes' probabilities have equal sums, up to rounding."""
    X = make_column([0])
    for probabilities in [0.1, 0.7, 0.7], [0.3, 0.9, 0.3], [0.85, 0.05, 0.6], [0.2, 0.6, 0.7]:
        for order in permutations(probabilities):
            forest = make_leaf_forest([[first, round(1 - first, 2), 0] for first in order])
            assert forest.predict(X) == forest.to_sklearn().predict(X) == forest.classes_[0]
            assert forest.to_jax()(X) == 0
