"""The parallel backend, through the branches that small property tests do not reach."""

from unittest.mock import Mock

import jax
import numpy as np
import pytest
from sklearn.base import clone

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor, RandomForestRegressor
from jaxcart.growth import assembler, memory_budget
from jaxcart.growth.strategy import override_strategy
from jaxcart.kernels.backends.parallel import backend, grouped_sums, lanes
from jaxcart.kernels.growth import steps
from jaxcart.kernels.primitives import random
from jaxcart.kernels.splitters import NodeSortSplitter
from jaxcart.runtime.settings import use_kernel_settings
from tests.growth.helpers import IS_CPU_ONLY
from tests.oracle import assert_same_tree


@pytest.fixture
def fit_both_backends(data_parallel, monkeypatch):
    """Return a function that compares the backends and lists each call's config and features."""

    def compare_backends(model, X, y, weight=None):
        expected = clone(model).set_params(device="cpu").fit(X, y, weight).tree_
        data_parallel()
        monkeypatch.setattr(steps, "grow_levels", grow_levels := Mock(wraps=steps.grow_levels))
        tree = model.fit(X, y, weight).tree_
        assert_same_tree(tree, expected, ignored_fields=["impurity", "impurity_decrease"])
        np.testing.assert_allclose(tree.impurity, expected.impurity, rtol=1e-15)  # over outputs
        np.testing.assert_allclose(tree.impurity_decrease, expected.impurity_decrease, rtol=1e-12)
        return [(call.args[0], call.args[1][0]) for call in grow_levels.call_args_list]

    return compare_backends


@pytest.mark.slow
def test_long_matrix_searched_in_column_batches_then_shrunk(fit_both_backends, monkeypatch):
    monkeypatch.setattr(memory_budget, "get_free_memory", lambda device: 2**27)
    rng = np.random.default_rng(0)
    X = rng.random((lanes.MIN_RADIX_SORT_SIZE + 1, 3), np.float32)
    y = np.where(X[:, 0] < 0.02, 5 + X[:, 1] + np.sin(9 * X[:, 2]), 0)  # most rows end at depth 1
    X[::7, 1] = np.nan
    calls = fit_both_backends(DecisionTreeRegressor(max_depth=9), X, y)
    (first, features), (last, _) = calls[0], calls[-1]
    assert first.backend.choose_batches(first.backend.n_candidates)[0] > 1
    assert first.backend.n_lanes == 16 * last.backend.n_lanes > 16 * lanes.SCAN_TILE_SIZE
    assert features.tables.column_features is not None


@pytest.mark.slow
@pytest.mark.parametrize("criterion", ["squared_error", "absolute_error"])
def test_zero_weight_rows_get_no_lanes(criterion, fit_both_backends, monkeypatch):
    monkeypatch.setattr(backend, "MIN_LANES", 2**8)
    rng = np.random.default_rng(0)
    X, y, weight = rng.normal(size=(1000, 3)), rng.normal(size=1000), rng.random(1000) < 0.2
    X[::7, 1] = np.nan
    ((config, _),) = fit_both_backends(DecisionTreeRegressor(criterion=criterion), X, y, weight)
    assert config.backend.n_lanes == 2**8


@pytest.mark.slow
def test_tree_assembled_on_threads_matches_sequential(fit_both_backends, monkeypatch):
    monkeypatch.setattr(assembler, "MIN_NODES_PER_THREAD", 8)
    rng = np.random.default_rng(0)
    X = rng.integers(15, size=(250, 4)).astype(float)
    X[rng.random(X.shape) < 0.1] = np.nan
    model = DecisionTreeRegressor(categorical_features=[1, 3], n_jobs=5)
    fit_both_backends(model, X, rng.normal(size=250))


@pytest.mark.slow
def test_pipelined_batches_assembled_on_threads_match_sequential(data_parallel, monkeypatch):
    monkeypatch.setattr(assembler, "MIN_NODES_PER_THREAD", 8)
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 3)), rng.normal(size=40)
    forest = RandomForestRegressor(20, random_state=0, n_jobs=3)
    expected = clone(forest).set_params(device="cpu").fit(X, y).estimators_
    data_parallel()
    with override_strategy(batch_size=5) as strategies:
        members = forest.fit(X, y).estimators_
    assert [strategy.batch_size for strategy in strategies] == [5] * 4
    for member, expected_member in zip(members, expected, strict=True):
        assert_same_tree(member.tree_, expected_member.tree_, rtol=1e-12)


@pytest.mark.slow
def test_many_classes_with_node_sort_match_sequential(fit_both_backends):
    rng = np.random.default_rng(0)
    X, n_classes = rng.integers(9, size=(250, 26)).astype(float), grouped_sums.MAX_TILED_GROUPS + 6
    X[:, 5:20], X[rng.random(X.shape) < 0.05] = 1, np.nan
    model = DecisionTreeClassifier(max_features=2, random_state=0)
    ((config, _),) = fit_both_backends(model, X, rng.permutation(250) % n_classes)
    assert config.evaluator.n_classes[0] > grouped_sums.MAX_TILED_GROUPS
    assert isinstance(config.splitter, NodeSortSplitter)
    assert (config.has_missing_values, config.n_sampling_steps) == (True, None)


@pytest.mark.slow
def test_categorical_candidates_listed_separately(fit_both_backends):
    rng = np.random.default_rng(0)
    X = rng.integers(15, size=(250, 4)).astype(float)
    y = np.sin(X[:, 1]) + np.cos(X[:, 3]) + X[:, 2] / 9
    X[rng.random(X.shape) < 0.1] = np.nan
    _, features = fit_both_backends(DecisionTreeRegressor(categorical_features=[1, 3]), X, y)[0]
    assert features.tables.categorical_candidates.tolist() == [1, 3]


@pytest.mark.slow
def test_more_sorted_outputs_than_columns_match_sequential(fit_both_backends):
    y = np.random.default_rng(0).normal(size=(30, 40))
    ((config, _),) = fit_both_backends(
        DecisionTreeRegressor(criterion="absolute_error"), y[:, :1], y
    )
    assert config.backend.n_columns < config.evaluator.n_outputs


@pytest.mark.parametrize("size", [1, 33, 4100])
@use_kernel_settings()
def test_cumulative_sums_match_numpy_for_any_tile_count(size, monkeypatch):
    monkeypatch.setattr(lanes, "SCAN_TILE_SIZE", 4)
    monkeypatch.setattr(lanes, "MAX_MASKED_TILES", 40)
    values = np.random.default_rng(0).integers(-9, 9, size)
    sums, counts = jax.jit(
        lambda x: (lanes.compute_running_sum(x), lanes.compute_running_count(x > 0))
    )(values)
    np.testing.assert_array_equal(sums, values.cumsum())
    np.testing.assert_array_equal(counts, (values > 0).cumsum())


@pytest.mark.parametrize("n_features", [2, 9, 10])
@use_kernel_settings()
def test_unrolled_feature_sampling_matches_loop(n_features):
    def sample_all(n_steps):
        def sample_one(seed, draw):
            return random.sample_feature(seed, draw, np.int64(n_features), n_steps)

        sample_grid = jax.jit(jax.vmap(jax.vmap(sample_one, (None, 0)), (0, None)))
        return np.asarray(sample_grid(np.arange(2000, dtype=np.uint64), np.arange(n_features)))

    actual = sample_all(random.compute_max_feistel_steps(n_features))
    np.testing.assert_array_equal(actual, sample_all(None))
    assert (np.sort(actual) == np.arange(n_features)).all()


@pytest.mark.slow
def test_tie_across_missing_directions_selects_lower_threshold(data_parallel):
    """The values divide as {0, missing} and {1}, or equally well as {0, 1} and {missing}."""
    data_parallel()
    tree = DecisionTreeRegressor(max_depth=1).fit([[0], [1], [np.nan]], [1, 0, 2]).tree_
    assert (tree.threshold[0], tree.missing_go_to_left[0]) == (0.5, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        {"backend": "parallel"},
        pytest.param(
            {"splitter": "node_sort", "n_subtree_tasks": 2, "n_feature_blocks": 2},
            marks=IS_CPU_ONLY,
        ),
    ],
    ids=str,
)
def test_large_nodes_match_single_thread(overrides):
    """Nodes of thousands of rows span many tiles, and are sorted by radix."""
    rng, n_rows = np.random.default_rng(0), 3000
    X = rng.normal(size=(n_rows, 8))
    X[:, 1], X[:, 2], X[:, 3], X[:, 4] = X[:, 1].round(1), X[:, 0], 1, rng.integers(0, 30, n_rows)
    y = np.digitize(X[:, 0] * X[:, 1] + np.sin(X[:, 4]) + rng.normal(size=n_rows), [-1, 1])
    X[:, 1:5][rng.random((n_rows, 4)) < 0.1] = np.nan
    model = DecisionTreeClassifier(
        categorical_features=[4], max_features=3, random_state=0, n_jobs=1
    )
    expected = model.fit(X, y).tree_
    with override_strategy(**overrides) as strategies:
        assert_same_tree(model.fit(X, y).tree_, expected)
    assert {name: getattr(strategies[0], name) for name in overrides} == overrides
