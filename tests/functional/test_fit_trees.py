"""`fit_trees` grows the estimators' trees: eagerly, and under JAX's transformations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor, batched_r2, fit_trees
from jaxcart.functional.primitive import list_weight_branches
from jaxcart.functional.thresholds import compute_threshold_bits
from jaxcart.growth.assemble import compute_threshold
from jaxcart.growth.strategy import override_strategy
from jaxcart.kernels.primitives.sort_keys import to_sortable_bits
from jaxcart.testing import audit

N_ROWS = 40
rng = np.random.default_rng(0)
X = rng.normal(size=(N_ROWS, 3)).round(1).astype(np.float32)
X[rng.random(N_ROWS) < 0.2, 1] = np.nan
UNSEEN = np.concatenate([X, rng.normal(size=(60, 3)), np.full((1, 3), np.nan)], dtype=np.float32)
Y = rng.normal(size=(4, N_ROWS)).astype(np.float32) * np.float32([[1e-9], [1], [1], [1e9]])
CODES = rng.integers(3, size=(4, N_ROWS), dtype=np.int32)
COUNTS = rng.integers(3, size=(4, N_ROWS), dtype=np.int32)


def assert_matches_estimators(stack, y, weight, n_classes=None, matrix=X, **parameters):
    estimator_type = DecisionTreeRegressor if n_classes is None else DecisionTreeClassifier
    y, weight = np.broadcast_arrays(y, 1 if weight is None else weight)
    leaves, predictions = np.asarray(stack.apply(UNSEEN)), np.asarray(stack(UNSEEN))
    for index in np.ndindex(y.shape[:-1]):
        model = estimator_type(**parameters).fit(matrix, y[index], weight[index])
        assert model.get_n_leaves() > 2
        np.testing.assert_array_equal(leaves[index], model.apply(UNSEEN))
        np.testing.assert_allclose(predictions[index], model.predict(UNSEEN), rtol=2e-7)


def test_leading_axes_broadcast_to_stack():
    y, weight = Y[:2, None], COUNTS[:3] / 7
    stack = fit_trees(X, y, sample_weight=weight, min_samples_leaf=0.1)
    assert stack(X).shape == (2, 3, N_ROWS)
    assert_matches_estimators(stack, y, weight, min_samples_leaf=0.1)
    assert batched_r2(Y[0], stack(X)).shape == (2, 3)


def test_uneven_batches_match_estimators():
    weight = np.concatenate([COUNTS, COUNTS[:, ::-1], COUNTS[:3] + 1]) / 7
    with override_strategy(batch_size=6) as strategies:  # shares the previous test's program
        stack = fit_trees(X, Y[1], sample_weight=weight, min_samples_leaf=0.1)
    assert [strategy.batch_size for strategy in strategies] == [6]
    assert_matches_estimators(stack, Y[1], weight, min_samples_leaf=0.1)


fit_regressors = jax.jit(
    lambda X, y, weight: fit_trees(X, y, sample_weight=weight, max_leaf_nodes=7)
)
fit_classifiers = jax.jit(lambda y, weight: fit_trees(X, y, sample_weight=weight, n_classes=3))


@pytest.mark.slow
def test_jit_accepts_weights_of_any_range():
    for weight in np.float32(COUNTS / 7), np.float32(10.0 ** rng.integers(-30, 9, COUNTS.shape)):
        stack = fit_regressors(X, Y, weight)
        assert stack.values.dtype == np.float32
        assert_matches_estimators(stack, Y, weight, max_leaf_nodes=7)


def test_subnormal_weights_match_estimator():
    factors = np.stack([np.full(N_ROWS, 1.0), np.arange(N_ROWS) % 2] * 2)
    weight = np.float32(np.where(factors, 1e-42, 1) * (COUNTS + 1))
    assert_matches_estimators(fit_regressors(X, Y, weight), Y, weight, max_leaf_nodes=7)
    y, weight = Y[:2, None], COUNTS[:3] / 7 * 1e-310
    stack = fit_trees(X, y, sample_weight=weight, min_samples_leaf=0.1)
    assert_matches_estimators(stack, y, weight, min_samples_leaf=0.1)


def test_subnormal_targets_under_jit_give_nan():
    y = np.float32(np.float64(Y) * [[1e-32], [1], [1], [1]])
    predictions = fit_regressors(X, y, np.ones_like(Y))(X)
    assert np.isnan(predictions).all(1).tolist() == [True, False, False, False]


@pytest.mark.slow
def test_jit_classification_on_constant_matrix_matches_estimators():
    stack = fit_classifiers(CODES, COUNTS)
    assert_matches_estimators(stack, CODES, COUNTS, n_classes=3)
    expected = DecisionTreeClassifier().fit(X, CODES[2], COUNTS[2]).predict_proba(UNSEEN)
    np.testing.assert_allclose(stack.predict_proba(UNSEEN)[2], expected, rtol=2e-7)
    audit(stack, X, CODES, COUNTS)


@pytest.mark.parametrize(
    ("array", "value"), [(0, np.nan), (0, np.inf), (1, -1), (1, np.nan), (1, np.inf)]
)
def test_invalid_input_under_jit_affects_one_model(array, value):
    arrays = [Y.copy(), np.ones_like(Y)]
    expected = fit_regressors(X, *arrays)(X)
    expected[2] = np.nan
    arrays[array][2, 5] = value
    np.testing.assert_array_equal(fit_regressors(X, *arrays)(X), expected)


def test_invalid_codes_and_zero_weights_under_jit_give_no_class():
    codes, counts = CODES.copy(), COUNTS + 1
    codes[0, 0], counts[3] = 3, 0
    stack = fit_classifiers(codes, counts)
    assert np.isnan(stack.predict_proba(X)).all((1, 2)).tolist() == [True, False, False, True]
    assert (np.asarray(stack(X)) == -1).all(1).tolist() == [True, False, False, True]


def test_zero_weight_rows_accept_nan_targets():
    weight = np.float32(COUNTS)
    stack = fit_regressors(X, np.where(COUNTS, Y, np.nan), weight)
    np.testing.assert_array_equal(stack(X), fit_regressors(X, Y, weight)(X))


@pytest.mark.slow
def test_vmap_over_targets_and_matrices_matches_estimators():
    matrices = np.stack([X, X[::-1] + np.float32(0.5)]).astype(float)
    fit = jax.vmap(jax.vmap(partial(fit_trees, max_depth=3), (None, 0)), (0, None))
    with jax.enable_x64(True):
        stacks = fit(matrices, Y.astype(float))
        assert stacks.values.dtype == np.float64
        for index, matrix in enumerate(matrices):
            stack = jax.tree.map(lambda array, index=index: array[index], stacks)
            assert_matches_estimators(stack, Y, None, matrix=matrix, max_depth=3)


def test_wide_integer_weight_types_get_second_branch():
    def count_branches(dtype, n_rows):
        return len(list_weight_branches(jax.ShapeDtypeStruct((n_rows,), dtype)))

    assert count_branches(np.int32, 2**22) == 1
    assert count_branches(np.int32, 2**22 + 1) == count_branches(np.int64, 2) == 2


@pytest.mark.slow
def test_parallel_backend_under_jit_matches_eager_fit(data_parallel):
    options = {"criterion": "absolute_error", "splitter": "random", "max_features": 2}
    y, key = np.stack([Y[1]] * 3), jax.random.key(0)
    expected = fit_trees(X, y, key=key, **options)
    assert len({tree.tobytes() for tree in np.asarray(expected.links)}) == 3
    audit(expected, X, y)
    data_parallel()
    stack = jax.jit(partial(fit_trees, **options))(X, y, key=key)
    np.testing.assert_array_equal(stack(UNSEEN), expected(UNSEEN))


@pytest.mark.slow
def test_large_matrix_under_jit_fits_exactly():
    x = np.arange(140_000, dtype=np.float32)
    fit = jax.jit(partial(fit_trees, n_classes=4, criterion="entropy", max_depth=2))
    np.testing.assert_array_equal(fit(x[:, None], x // 35_000)(x[:, None]), x // 35_000)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_thresholds_separate_extreme_values(dtype):
    limits = [np.finfo(info) for info in {np.float32, dtype}]
    sizes = [info.smallest_subnormal * n for info in limits for n in (1, 2, 5, 12)]
    sizes += [*(info.tiny for info in limits), *(info.max for info in limits), 1, np.inf]
    ends = np.unique(np.array([0, *sizes, *np.negative(sizes)], dtype))
    low, high = (ends[side] for side in np.triu_indices(len(ends), 1))
    with jax.enable_x64(True):
        float32_bits, float64_bits = jax.jit(compute_threshold_bits)(low, high, None)
        expected = compute_threshold(low.astype(float), high.astype(float))
        np.testing.assert_array_equal(float64_bits, to_sortable_bits(jnp.asarray(expected)))
    with np.errstate(all="ignore"):
        low, high = np.float32(low), np.float32(high)
    is_separated = (to_sortable_bits(jnp.asarray(low)) <= float32_bits) & (
        float32_bits < to_sortable_bits(jnp.asarray(high))
    )
    assert is_separated[low < high].all()


def test_cuda_lowering_uses_parallel_backend():
    traced = jax.jit(partial(fit_trees, max_depth=3)).trace(X, Y)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.scatter" in text
    assert "xla_cpu_small_call" not in text


def test_datetime_frame_fitted_in_float64():
    frame = pd.DataFrame({"at": pd.date_range("2026-03-01", periods=4, freq="s")})
    model = fit_trees(frame, [0, 0, 9, 9])
    with pytest.raises(ValueError, match=r"float32.*feature 'at'"):
        jax.jit(model)(model.encode(frame))
    assert model(frame).tolist() == [0, 0, 9, 9]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": Y.T}, "40 rows of X along its last axis"),
        ({"y": Y, "sample_weight": COUNTS[:3]}, "do not broadcast"),
        ({"y": np.where(np.eye(4, N_ROWS, -2), np.nan, Y)}, r"y must be finite.*model \(2,\)"),
        ({"y": np.ma.masked_less(Y, 0)}, "masked"),
        ({"y": Y.astype(str)}, "real numbers"),
        ({"y": Y.astype(float) * 1e60}, "range of float32"),
        ({"y": Y, "sample_weight": -COUNTS}, "not be negative"),
        ({"y": Y, "sample_weight": 0 * COUNTS}, "zero in every row"),
        ({"y": CODES, "n_classes": 2}, "class codes from 0 to 1"),
        ({"y": Y, "criterion": "poisson"}, "non-negative y"),
        ({"y": Y, "criterion": "gini"}, "criterion"),
        ({"y": Y, "max_depth": 0}, "max_depth"),
        ({"y": Y, "max_depth": [2, 0]}, "'max_depth'.*Got 0"),
        ({"y": Y, "max_depth": jnp.float32(3)}, "'max_depth'.*an int"),
        ({"y": Y, "max_depth": []}, "max_depth must have at least one value"),
        ({"y": Y, "ccp_alpha": [0, np.nan, 0, 0]}, "'ccp_alpha'.*Got nan"),
        ({"y": Y, "max_depth": [2, 3]}, r"y has \(4,\), max_depth has \(2,\)"),
        ({"y": Y, "max_features": np.array([1, 2])}, "max_features must be one value"),
        ({"y": Y, "key": 0}, "key must be a JAX random key"),
        ({"y": Y, "key": np.zeros((4, 2), np.uint32)}, r"single key.*shape \(4,\)"),
        ({"y": Y, "max_features": 1}, "need a key"),
        ({"X": pd.DataFrame({"crop": ["oats", "rye"]}), "y": [0, 1]}, "'crop' is categorical"),
    ],
)
def test_invalid_input_error_names_cause(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_trees(**{"X": X} | arguments)
