"""Ensembles on an accelerator's code path: the CPU's results, without row-sized transfers."""

from fractions import Fraction

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from jaxcart import GradientBoostingClassifier, GradientBoostingRegressor, RandomForestRegressor
from jaxcart.ensembles.boosting.grouped_statistics import RowGroups, create_reducer
from jaxcart.runtime.settings import use_kernel_settings
from tests.ensembles.tables import COUNTS, THREE, TWO, VISITS, X, Y, get_trees, mark_slow

SAMPLED = {"subsample": 0.7, "n_iter_no_change": 9, "random_state": 0}


def collect_results(model):
    """Return the thresholds, node values and losses of a fitted boosting `model`."""
    values = np.concatenate([tree.value.ravel() for tree in get_trees(model)])
    thresholds = np.concatenate([tree.threshold for tree in get_trees(model)])
    return thresholds, values, model.train_score_, getattr(model, "oob_improvement_", 0)


@pytest.mark.parametrize(
    ("model", "y", "weight"),
    [
        (GradientBoostingRegressor(), Y, None),
        mark_slow(
            GradientBoostingRegressor(loss="absolute_error", learning_rate=3.0), Y.clip(0), None
        ),
        mark_slow(GradientBoostingRegressor(loss="quantile", **SAMPLED), Y, None),
        mark_slow(  # trees whose leaves are all zero
            GradientBoostingRegressor(loss="quantile", alpha=0.1, max_depth=1),
            Y.clip(np.quantile(Y, 0.8)),
            COUNTS / 7,
        ),
        mark_slow(GradientBoostingRegressor(loss="huber", **SAMPLED), Y, COUNTS / 7),
        (GradientBoostingClassifier(), TWO, None),
        mark_slow(GradientBoostingClassifier(learning_rate=4.0), THREE, None),
        mark_slow(
            GradientBoostingRegressor(
                loss="poisson", l2_regularization=3, monotonic_cst=[1, 0, 0, -1, 0], **SAMPLED
            ),
            VISITS.astype(int),
            None,
        ),
    ],
)
def test_boosting_on_accelerator_matches_cpu(model, y, weight, data_parallel):
    model = clone(model).set_params(n_estimators=6, min_samples_leaf=10)
    expected = collect_results(model.fit(X, y, weight))
    data_parallel()
    for actual_array, expected_array in zip(collect_results(model.fit(X, y, weight)), expected):
        # NumPy and XLA may round exp and log differently, so losses that use them are not exact.
        assert_allclose(actual_array, expected_array, rtol=0, atol=0 if y.dtype == float else 1e-11)


def test_oob_predictions_on_accelerator_match_cpu(data_parallel, monkeypatch):
    forest = RandomForestRegressor(30, oob_score=True, random_state=0).fit(X, Y)
    expected = forest.oob_prediction_
    data_parallel()
    monkeypatch.setattr("jaxcart.tree.ensemble_predictor.MAX_BATCH_LEAVES", 240 * 15)
    with pytest.warns(UserWarning, match="grows no trees"):
        forest.set_params(warm_start=True).fit(jax.device_put(X), Y)
    assert_array_equal(forest.oob_prediction_, expected)


@pytest.mark.slow
def test_iteration_transfers_no_row_sized_array(data_parallel, monkeypatch):
    data_parallel()
    generator = np.random.default_rng(0)
    features, y = generator.random((16_000, 4), np.float32), generator.random(16_000)
    transfer_sizes = [[]]  # one list per iteration; the first includes the setup

    def record_transfers(function, array_type):
        def wrapper(arrays, *args, **kwargs):
            transferred = (a for a in jax.tree.leaves(arrays) if isinstance(a, array_type))
            transfer_sizes[-1] += [
                a.size for a in transferred if not isinstance(a, jax.core.Tracer)
            ]
            return function(arrays, *args, **kwargs)

        return wrapper

    for module, name in (np, "asarray"), (np, "array"), (jax, "device_get"):
        monkeypatch.setattr(module, name, record_transfers(getattr(module, name), jax.Array))
    monkeypatch.setattr(jax, "device_put", record_transfers(jax.device_put, np.ndarray))
    model = GradientBoostingRegressor(loss="huber", n_estimators=3, **SAMPLED)
    model.fit(features, y, monitor=lambda *_: transfer_sizes.append([]))
    assert max(transfer_sizes[0]) >= len(y)
    assert 0 < max(transfer_sizes[1] + transfer_sizes[2]) < len(y) * 0.6


@jax.jit
def compute_statistics_jitted(*args):
    """Return `compute_statistics(*args)`, computed by JAX."""
    return compute_statistics(*args)


def compute_statistics(values, weight, group, totals):
    """Return the weighted mean and the lower quartile of `values` in each group."""
    reducer = create_reducer(values, weight, RowGroups(group, totals))
    return reducer.compute_mean(values), reducer.compute_quantile(values, 0.25)


@given(
    arrays(float, 12, elements=st.floats(-1e300, 1e300).filter(lambda x: abs(x) > 1e-200)),
    arrays(float, 12, elements=st.sampled_from([0, 1, 2, 5])),
    arrays(np.int32, 12, elements=st.integers(0, 2)),
    st.sampled_from([1, 0.1, 1e-30]),
)
def test_grouped_statistics_are_exact_in_numpy_and_jax(values, counts, group, scale):
    counts[0] = 1
    values[counts == 0] = np.nan
    totals = np.bincount(group, counts, 3)
    nonempty_groups, args = np.flatnonzero(totals), (values, counts * scale, group, totals * scale)
    with np.errstate(all="ignore"), use_kernel_settings():
        means, quantiles = on_host = np.array(compute_statistics(*args))
        assert_array_equal(
            np.array(compute_statistics_jitted(*args))[:, nonempty_groups],
            on_host[:, nonempty_groups],
        )
    for index in nonempty_groups:
        repeated = np.repeat(values, (counts * (group == index)).astype(int))
        exact = float(sum(map(Fraction, repeated)) / len(repeated))
        assert means[index] == pytest.approx(exact, abs=1e-15 * np.abs(repeated).max())
        quantile = np.quantile(repeated, 0.25, method="averaged_inverted_cdf")
        assert quantiles[index] == pytest.approx(quantile, abs=1e-15 * np.abs(repeated).max())
