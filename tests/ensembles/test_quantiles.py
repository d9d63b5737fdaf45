"""`predict_quantiles`, against Meinshausen's formula in exact arithmetic."""

import gc
import pickle
import weakref
from collections import Counter, defaultdict
from fractions import Fraction
from functools import cache
from itertools import accumulate
from unittest.mock import patch

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError

from jaxcart import ExtraTreesRegressor, RandomForestRegressor, load, save
from jaxcart.runtime.settings import use_kernel_settings
from jaxcart.testing import audit
from jaxcart.tree import quantile_predictor
from tests.ensembles.tables import COUNTS, FRAME, PRICE, X, Y, assert_same_members, mark_slow
from tests.kernels.test_programs import assert_native_in_place

QUANTILES = [0, 0.05, 0.2, 0.25, 1 / 3, 0.5, 0.8, 0.95, 1]
ROWS = X[:12] + 0.3


def compute_exact_weights(member, sample, rows, X, y, weight=None):
    """Return {target: probability} in the leaf of each of `rows`. `sample` lists the drawn rows."""
    training_leaves, weights_by_leaf = member.apply(X), defaultdict(Counter)
    for row in sample:
        row_weight = 1 if weight is None else Fraction(weight[row])
        weights_by_leaf[training_leaves[row]][y[row]] += row_weight
    return [
        {target: Fraction(w) / counter.total() for target, w in counter.items()}
        for counter in map(weights_by_leaf.get, member.apply(rows))
    ]


def compute_exact_quantiles(weights_by_tree, quantiles):
    """Return the (row, quantile) result for one `compute_exact_weights` result per tree."""
    result = []
    for row_weights in zip(*weights_by_tree):
        mixture = Counter()
        for weights in row_weights:
            mixture.update(weights)
        targets = sorted(mixture)
        cdf = list(accumulate(mixture[target] / len(row_weights) for target in targets))
        limits = [Fraction(q) * (1 - Fraction(1, 10**12)) if q < 1 else 1 for q in quantiles]
        result.append([next(t for t, p in zip(targets, cdf) if p >= limit) for limit in limits])
    return result


def predict_with_each_method(forest, rows, quantiles=QUANTILES):
    """Return the quantiles, after checking that bisection and the histogram agree on them."""
    result = forest.predict_quantiles(rows, quantiles)
    for cost in 0, 2**30:
        with patch.object(quantile_predictor, "BISECTION_STEP_COST", cost):
            assert_array_equal(forest.predict_quantiles(rows, quantiles), result)
    return result


def assert_exact(forest, rows, X, y, weight=None, quantiles=QUANTILES):
    """Assert that `forest`, fitted on `X`, `y` and `weight`, has the exact quantiles on `rows`."""
    weights_by_tree = [
        compute_exact_weights(member, sample, rows, X, y, None if forest.bootstrap else weight)
        for member, sample in zip(forest, forest.estimators_samples_)
    ]
    expected = compute_exact_quantiles(weights_by_tree, quantiles)
    assert predict_with_each_method(forest, rows, quantiles).tolist() == expected


def create_forest(n_estimators=5, forest_type=RandomForestRegressor, **options):
    defaults = {"min_samples_leaf": 8, "store_targets": True, "random_state": 0}
    return forest_type(n_estimators, **defaults | options)


@cache
def get_fitted_forest():
    return create_forest().fit(X, Y)


@pytest.mark.parametrize(
    ("options", "weight"),
    [
        ({}, None),
        ({"min_samples_leaf": 1}, None),
        ({"max_depth": 1}, None),
        ({"max_samples": 30}, COUNTS),
        ({"ccp_alpha": 0.2}, None),
        ({"min_samples_split": 1000}, None),
        mark_slow({"oob_score": True, "n_estimators": 30}, None),
        mark_slow({"bootstrap": False}, COUNTS / 7),
        mark_slow({"forest_type": ExtraTreesRegressor}, COUNTS),
        mark_slow({"criterion": "absolute_error", "max_leaf_nodes": 5}, None),
    ],
)
def test_quantiles_match_exact_reference(options, weight):
    assert_exact(create_forest(**options).fit(X, Y, weight), ROWS, X, Y, weight)


@pytest.mark.slow
@given(st.data())
def test_quantiles_on_generated_data_match_exact_reference(data):
    n_rows = data.draw(st.integers(1, 40))
    features = data.draw(arrays(float, (n_rows, 2), elements=st.integers(0, 5), fill=st.nothing()))
    targets = st.integers(-3, 3) | st.floats(-1e6, 1e6, width=32)
    y = data.draw(arrays(float, n_rows, elements=targets, fill=st.nothing()))
    weights = arrays(float, n_rows, elements=st.sampled_from([0, 0.1, 0.3, 1, 2, 1000]))
    weight = data.draw(st.none() | weights.filter(np.any))
    probabilities = st.floats(0, 1) | st.fractions(0, 1, max_denominator=24).map(float)
    quantiles = data.draw(st.lists(probabilities, min_size=1, max_size=12))
    forest = create_forest(
        data.draw(st.integers(1, 6)),
        bootstrap=data.draw(st.booleans()),
        min_samples_leaf=data.draw(st.integers(1, 8)),
        random_state=data.draw(st.integers(0, 99)),
    ).fit(features, y, weight)
    assert_exact(forest, features[::-1] + 0.6, features, y, weight, quantiles)
    forest.estimators_ = [member.prune(max_leaf_nodes=2) for member in forest]
    assert_exact(forest, features, features, y, weight, quantiles)


@pytest.mark.slow
def test_large_leaf_with_many_distinct_targets_matches_numpy():
    y, quantiles = np.random.default_rng(0).normal(size=100_000), np.arange(129) / 128
    forest = create_forest(3, bootstrap=False).fit(np.zeros((len(y), 1)), y)
    expected = np.quantile(y, quantiles, method="inverted_cdf")
    assert_array_equal(predict_with_each_method(forest, [[0], [1]], quantiles), [expected] * 2)


def test_quantile_at_step_of_cdf_is_lower_target():
    forest = create_forest(3, bootstrap=False).fit(np.zeros((100, 5)), np.arange(1, 101))
    actual = predict_with_each_method(forest, ROWS[:1], np.arange(1, 101) / 100)
    assert actual.tolist() == [list(range(1, 101))]


@pytest.mark.slow
def test_extreme_weights_and_targets_keep_minimum_and_maximum():
    y, weight = np.array([-1e100, 5e-324, 1e-323, 1e100]), np.array([1e-40, 1, 1, 1e-40])
    forest = create_forest(2, bootstrap=False).fit(np.zeros((4, 1)), y, weight)
    assert predict_with_each_method(forest, [[0]], [0, 0.1, 0.9, 1]).tolist() == [y.tolist()]


def test_mean_of_quantiles_approaches_predict():
    forest, count = get_fitted_forest(), 2**17  # more than one kernel call holds by default
    quantiles = forest.predict_quantiles(ROWS[:3], (np.arange(count) + 0.5) / count)
    assert_allclose(quantiles.mean(axis=1), forest.predict(ROWS[:3]), atol=np.ptp(Y) / count)


@pytest.mark.slow
def test_frame_with_missing_values_and_categories_matches_exact_reference():
    rows = FRAME[:20].assign(colour=["unseen", None, "red", "grey"] * 5)
    assert_exact(create_forest().fit(FRAME, PRICE), rows, FRAME, PRICE)


@pytest.mark.slow
def test_sparse_input_matches_dense():
    dense = X.clip(0)
    forest = create_forest().fit(sparse.csc_array(dense), Y)
    assert_exact(forest, sparse.csr_array(ROWS.clip(0)), dense, Y)


@pytest.mark.slow
def test_several_outputs_give_marginal_quantiles(tmp_path):
    y = np.c_[Y, np.round(-X[:, 0])]
    save(create_forest().fit(X, y), tmp_path / "model")
    forest = load(tmp_path / "model")
    actual = forest.predict_quantiles(ROWS, QUANTILES)
    assert actual.shape == (len(ROWS), 2, len(QUANTILES))
    assert_array_equal(forest.predict_quantiles(ROWS, 0), actual[:, :, 0])
    for output in 0, 1:
        samples = zip(forest, forest.estimators_samples_)
        weights = [compute_exact_weights(*pair, ROWS, X, y[:, output]) for pair in samples]
        assert actual[:, output].tolist() == compute_exact_quantiles(weights, QUANTILES)


def test_result_follows_order_and_shape_of_quantiles():
    forest = get_fitted_forest()
    expected = forest.predict_quantiles(ROWS, [0.1, 0.9])
    assert_array_equal(forest.predict_quantiles(ROWS, (0.9, 0.1, 0.9)), expected[:, [1, 0, 1]])
    assert_array_equal(forest.predict_quantiles(ROWS, 0.9), expected[:, 1], strict=True)
    assert_array_equal(forest.predict_quantiles(ROWS, [0.9]), expected[:, 1:], strict=True)


def test_float32_quantiles_match_float64():
    forest = create_forest(1, bootstrap=False).fit(np.zeros((10, 5)), np.arange(10))
    assert forest.predict_quantiles(ROWS[:1], jnp.array([0.1, 0.3])).tolist() == [[0, 2]]


def test_chunks_and_threads_do_not_change_result():
    forest, rows = create_forest(n_jobs=3).fit(X, Y), np.tile(ROWS, (3000, 1))
    expected = np.tile(forest.predict_quantiles(ROWS, QUANTILES), (3000, 1))
    assert_array_equal(forest.predict_quantiles(rows, QUANTILES), expected)


@pytest.mark.parametrize("is_accelerator", [False, mark_slow(True)])
def test_jax_rows_give_jax_result_on_same_device(is_accelerator, data_parallel):
    forest, device = get_fitted_forest(), jax.devices()[-1]
    expected = forest.predict_quantiles(X, QUANTILES)
    if is_accelerator:
        data_parallel()
        assert_array_equal(forest.predict_quantiles(X, QUANTILES), expected)
    rows = jax.device_put(X, device)
    with jax.transfer_guard("disallow"):
        actual = forest.predict_quantiles(rows, QUANTILES)
    assert actual.devices() == {device}
    assert_array_equal(actual, expected.astype(np.float32))


@pytest.mark.parametrize(
    ("quantiles", "message"),
    [
        ([0.5, 95], r"quantiles must be in \[0, 1\]; got 95"),
        (-0.1, r"quantiles must be in \[0, 1\]; got -0.1"),
        ([0.5, np.nan], "quantiles contains NaN"),
        (None, "quantiles"),
        ([], r"quantiles must be .* got shape \(0,\)"),
        ([[0.5]], r"quantiles must be .* got shape \(1, 1\)"),
        ("mean", "quantiles must hold numbers"),
    ],
)
def test_invalid_quantiles_raise(quantiles, message):
    with pytest.raises(ValueError, match=message):
        get_fitted_forest().predict_quantiles(ROWS, quantiles)


def test_result_beyond_memory_raises():
    with (
        patch("jaxcart.runtime.memory.get_free_memory", return_value=2**20),
        pytest.raises(MemoryError, match=r"shape \(240, 1, 100000\)"),
    ):
        get_fitted_forest().predict_quantiles(X, np.linspace(0, 1, 100_000))


def test_forest_without_targets_raises():
    forest = create_forest(store_targets=False)
    with pytest.raises(NotFittedError):
        forest.predict_quantiles(ROWS, 0.5)
    forest.fit(X, Y).set_params(store_targets=True)
    with pytest.raises(ValueError, match=r"this forest was fitted without.*store_targets=True"):
        forest.predict_quantiles(ROWS, 0.5)


def test_monotonic_constraint_with_store_targets_raises():
    with pytest.raises(ValueError, match="store_targets=True needs monotonic_cst=None"):
        create_forest(monotonic_cst=[1, 0, 0, 0, 0]).fit(X, Y)


def test_store_targets_leaves_trees_unchanged():
    assert_same_members(get_fitted_forest(), create_forest(store_targets=False).fit(X, Y))
    audit(get_fitted_forest(), X, Y)


def test_only_store_targets_writes_targets_of_drawn_rows(tmp_path):
    def find_stored_rows(model):
        save(model, tmp_path / "model")
        content = (tmp_path / "model").read_bytes() + pickle.dumps(model)
        return {row for row, target in enumerate(Y) if target.tobytes() in content}

    assert not find_stored_rows(RandomForestRegressor(2, min_samples_leaf=8).fit(X, Y))
    forest = create_forest(2).fit(X, Y, COUNTS)
    assert find_stored_rows(forest) == set(np.concatenate(forest.estimators_samples_))
    for exported in forest.to_jax(), forest.to_sklearn(allow_lossy=True):
        content = pickle.dumps(exported)
        assert not any(target.tobytes() in content for target in Y)


def test_saved_and_pickled_forests_predict_same_quantiles(tmp_path):
    forest = get_fitted_forest()
    content = pickle.dumps(forest)
    expected = forest.predict_quantiles(ROWS, QUANTILES)
    assert pickle.dumps(forest) == content
    save(forest, tmp_path / "saved")
    joblib.dump(forest, tmp_path / "dumped")
    dumped = joblib.load(tmp_path / "dumped", mmap_mode="r")
    for restored in load(tmp_path / "saved"), dumped, pickle.loads(content):
        assert_array_equal(restored.predict_quantiles(ROWS, QUANTILES), expected)
        assert not restored[0].leaf_targets_[0].values.flags.writeable


def test_warm_start_on_same_data_matches_single_fit():
    forest = create_forest(2, warm_start=True).fit(X, Y)
    forest.predict_quantiles(ROWS, QUANTILES)
    forest.set_params(n_estimators=5).fit(X, Y)
    expected = get_fitted_forest().predict_quantiles(ROWS, QUANTILES)
    assert_array_equal(forest.predict_quantiles(ROWS, QUANTILES), expected)


def test_warm_start_on_other_data_keeps_targets_of_each_tree():
    datasets = [(X[:100], Y[:100])] * 2 + [(X[100:], Y[100:] + 1)]
    forest = create_forest(2, warm_start=True).fit(*datasets[0])
    forest.set_params(n_estimators=3).fit(*datasets[2])
    weights = [
        compute_exact_weights(member, sample, ROWS, *dataset)
        for member, sample, dataset in zip(forest, forest.estimators_samples_, datasets)
    ]
    expected = compute_exact_quantiles(weights, QUANTILES)
    assert forest.predict_quantiles(ROWS, QUANTILES).tolist() == expected


def test_warm_start_removes_targets_and_cannot_restore_them():
    forest = create_forest(2, warm_start=True).fit(X, Y)
    first_member = forest[0]
    forest.set_params(n_estimators=3, store_targets=False).fit(X, Y)
    assert not any(hasattr(member, "leaf_targets_") for member in forest)
    assert hasattr(first_member, "leaf_targets_")
    with pytest.raises(ValueError, match="3 of those that warm_start keeps were fitted without"):
        forest.set_params(n_estimators=4, store_targets=True).fit(X, Y)


def test_sliced_and_pruned_members_keep_exact_quantiles():
    forest = create_forest(min_samples_leaf=1).fit(X, Y)
    forest.predict_quantiles(ROWS, QUANTILES)
    forest.estimators_ = [forest[3], forest[1].prune(ccp_alpha=0.1), forest[0].prune(ccp_alpha=99)]
    assert [member.get_n_leaves() > 1 for member in forest] == [True, True, False]
    assert_exact(forest, ROWS, X, Y)


def test_refitted_or_replaced_member_tree_raises():
    forest = create_forest().fit(X, Y)
    forest.predict_quantiles(ROWS, 0.5)
    forest[1].tree_ = forest[1].prune(max_leaf_nodes=2).tree_
    with pytest.raises(ValueError, match="leaf_targets_ of tree 1 of estimators_ must have"):
        forest.predict_quantiles(ROWS, 0.5)
    forest[1].fit(X, Y)
    with pytest.raises(ValueError, match="tree 1 of estimators_ was fitted without"):
        forest.predict_quantiles(ROWS, 0.5)


def test_deleted_forest_releases_targets():
    forest = create_forest().fit(X, Y)
    forest.predict_quantiles(ROWS, 0.5)
    reference = weakref.ref(forest[0].leaf_targets_[0])
    del forest
    gc.collect()
    assert reference() is None


@pytest.mark.slow
def test_kernel_compiles_to_native_in_place_code():
    if jax.default_backend() != "cpu":
        pytest.skip("tests the CPU compiler")
    with (
        patch.object(quantile_predictor, "find_quantile_ranks", side_effect=KeyError) as kernel,
        pytest.raises(KeyError),
    ):
        get_fitted_forest().predict_quantiles(ROWS, 0.5)
    with use_kernel_settings():
        lowered = quantile_predictor.find_quantile_ranks.lower(*kernel.call_args.args)
        text = lowered.compile().as_text()
    assert_native_in_place(text, native_call_count=1)
    assert not [line for line in text.splitlines() if " copy(" in line and "[]" not in line]
