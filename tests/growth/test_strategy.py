"""The choice of a growth strategy. Tests of cost models assert only extremes and monotonicity."""

import logging
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from jaxcart import DecisionTreeRegressor
from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.growth.profile import DatasetProfile
from jaxcart.growth.strategy import (
    MIN_ROWS_FOR_BOOSTING_DEDUPLICATION,
    Workload,
    can_grow_async,
    choose_batch_size,
    choose_strategy,
    get_overrides,
    override_strategy,
)
from jaxcart.growth.thread_schedule import ThreadLayout, choose_thread_layout
from jaxcart.kernels.criteria import create_split_evaluator
from jaxcart.kernels.splitters.histogram.best_first import MAX_BEST_FIRST_LEAVES

CPU, GPU = SimpleNamespace(platform="cpu"), SimpleNamespace(platform="gpu")
X = np.random.default_rng(0).normal(size=(20_000, 16))
BINARY_X = (X > 0).astype(float)
ONE_CONTINUOUS_X = np.c_[X[:, 0], BINARY_X[:, 1:]]
HISTOGRAMS = {"splitter": "histogram"}


def choose_test_strategy(
    X=X, *, categorical=None, devices=(CPU,), n_threads=1, overrides=None, workload=None, **params
):
    """Return the strategy for a regression tree on `X` with the hyperparameters `params`."""
    params = Hyperparameters(**{"criterion": "squared_error"} | params)
    profile = DatasetProfile(len(X), np.zeros(X.shape[1], bool), categorical, X)
    evaluator = create_split_evaluator(params.criterion, None, 1, False, None)
    workload = Workload(evaluator, **workload or {})
    return choose_strategy(profile, params, workload, devices, n_threads, overrides or {})


@pytest.mark.parametrize(
    "case",
    [
        {"criterion": "absolute_error"},
        {"monotonic_cst": (1,) * 16},
        {"random_splitter": True},
        {"X": np.abs(100 * X).round(), "categorical": np.arange(16) == 0},
        {"devices": [GPU]},
        {"devices": [CPU, CPU]},
        {"workload": {"is_traced": True}},
        {"workload": {"needs_root_gains": True}},
    ],
    ids=lambda case: next(iter(case)),
)
def test_histogram_override_yields_to_preconditions(case):
    assert choose_test_strategy(overrides=HISTOGRAMS).splitter == "histogram"
    assert choose_test_strategy(overrides=HISTOGRAMS, **case).splitter == "presorted"


def test_histograms_favored_by_few_values_large_nodes_and_reuse():
    def list_histogram_depths(X, is_reused):
        return {
            depth
            for depth in range(1, 16)
            if choose_test_strategy(X, max_depth=depth, workload={"is_reused": is_reused}).binning
        }

    depths = list_histogram_depths(X, True)
    assert depths == set(range(1, len(depths) + 1))
    assert list_histogram_depths(X, False) <= depths < list_histogram_depths(BINARY_X, True)
    assert depths
    assert not list_histogram_depths(BINARY_X[:100], True)


def test_shallow_tree_without_gain_bound_is_ranked_only_on_few_values():
    splitters = [
        choose_test_strategy(matrix, criterion="poisson", max_depth=4).splitter
        for matrix in (BINARY_X, X, BINARY_X[:100])
    ]
    assert splitters == ["rank_histogram", "presorted", "presorted"]


@pytest.mark.parametrize(
    ("matrix", "n_classes", "random_splitter", "expected"),
    [
        (BINARY_X, [100], False, "rank_histogram"),
        (X, [100], False, "presorted"),
        (ONE_CONTINUOUS_X, [50], False, "rank_histogram"),
        (np.tile(ONE_CONTINUOUS_X, (3, 1)), [50], False, "presorted"),
        (X, [100], True, "rank_histogram"),
        (BINARY_X, [1000], True, "presorted"),
        (BINARY_X, [10, 10], False, "presorted"),
    ],
)
def test_many_classes_are_ranked_only_with_few_bins(matrix, n_classes, random_splitter, expected):
    evaluator = create_split_evaluator("gini", n_classes, len(n_classes), False, None)
    profile = DatasetProfile(len(matrix), np.zeros(16, bool), None, matrix)
    params = Hyperparameters("gini", random_splitter=random_splitter)
    assert choose_strategy(profile, params, Workload(evaluator), [CPU], 1, {}).splitter == expected


def test_node_sort_chosen_for_few_sampled_features():
    wide = np.zeros((100, 1000))
    assert choose_test_strategy(wide, max_features=1).splitter == "node_sort"
    assert choose_test_strategy(wide, max_features=999).splitter == "presorted"


@pytest.mark.parametrize(
    "case",
    [
        {"max_leaf_nodes": 9},
        {"devices": [CPU, CPU]},
        {"workload": {"n_trees": 2}},
        {"workload": {"reports_progress": True}},
    ],
    ids=str,
)
def test_subtree_task_override_yields_to_preconditions(case):
    overrides = {"n_subtree_tasks": 4}
    assert choose_test_strategy(overrides=overrides).n_subtree_tasks == 4
    assert choose_test_strategy(overrides=overrides, **case).n_subtree_tasks == 1


def test_shuffled_ties_use_one_feature_block():
    overrides = {"n_feature_blocks": 4}
    assert choose_test_strategy(overrides=overrides).n_feature_blocks == 4
    assert choose_test_strategy(overrides=overrides, shuffle_ties=True).n_feature_blocks == 1


@pytest.mark.parametrize(
    "case",
    [{"max_depth": 8}, {"max_features": 8}, {"max_leaf_nodes": 9}, {"workload": {"n_trees": 2}}],
    ids=str,
)
def test_divided_histogram_search_yields_to_preconditions(case):
    supported = {"overrides": {"n_feature_blocks": 4} | HISTOGRAMS, "max_depth": 7}
    assert choose_test_strategy(**supported).n_feature_blocks == 2  # one for each word of codes
    assert choose_test_strategy(**supported | case).n_feature_blocks == 1


@pytest.mark.parametrize(("n_rows", "n_blocks"), [(2**19 - 1, 1), (2**19, 2)])
def test_histogram_search_is_divided_only_on_large_matrix(n_rows, n_blocks):
    matrix = np.broadcast_to(0.0, (n_rows, 64))
    strategy = choose_test_strategy(matrix, overrides=HISTOGRAMS, n_threads=2, max_depth=3)
    assert strategy.n_feature_blocks == n_blocks


@pytest.mark.parametrize(
    "case",
    [
        {"categorical": np.arange(16) == 0},
        {"devices": [GPU]},
        {"workload": {"reports_progress": True}},
    ],
    ids=lambda case: next(iter(case)),
)
def test_single_call_override_yields_to_preconditions(case):
    overrides = {"driver": "single_call"}
    assert choose_test_strategy(overrides=overrides).driver == "single_call"
    assert choose_test_strategy(overrides=overrides, **case).driver == "levelwise"


def test_deduplication_requires_recoverable_row_counts():
    duplicates = {"has_many_duplicates": True}
    assert choose_test_strategy(workload=duplicates).deduplicate
    assert not choose_test_strategy().deduplicate
    assert not choose_test_strategy(workload=duplicates | {"is_weighted": True}).deduplicate
    assert not choose_test_strategy(
        workload=duplicates, max_leaf_nodes=4, min_samples_split=3
    ).deduplicate
    assert not choose_test_strategy(workload=duplicates, devices=[GPU]).deduplicate


def test_async_growth_requires_cpu_and_leaf_limit_in_kernel():
    assert not can_grow_async(Hyperparameters("squared_error"), "parallel")
    for max_leaves in None, MAX_BEST_FIRST_LEAVES, MAX_BEST_FIRST_LEAVES + 1:
        params = Hyperparameters("squared_error", max_leaf_nodes=max_leaves)
        assert can_grow_async(params, "sequential") == (max_leaves != MAX_BEST_FIRST_LEAVES + 1)


@pytest.mark.parametrize(
    ("n_rows", "max_depth", "n_trees", "driver"),
    [
        (128, 3, 64, "async"),
        (127, 3, 64, "single_call"),
        (128, 3, 63, "single_call"),
        (3000, 3, 64, "async"),
        (3000, 9, 64, "single_call"),  # whose small nodes would spend their time on bins
    ],
)
def test_many_shallow_boosted_trees_are_async_on_small_matrix(n_rows, max_depth, n_trees, driver):
    workload = {"is_reused": True, "n_async_trees": 1, "max_async_trees": n_trees}
    assert choose_test_strategy(X[:n_rows], workload=workload, max_depth=max_depth).driver == driver


@pytest.mark.parametrize(
    ("n_rows", "max_depth", "is_depth_first"),
    [(8192, 5, True), (8193, 5, False), (8192, 12, False)],
)
def test_shallow_forest_of_all_features_is_depth_first_if_small(n_rows, max_depth, is_depth_first):
    strategy = choose_test_strategy(X[:n_rows], max_depth=max_depth, shuffle_ties=True)
    assert (strategy.driver == "depth_first") == is_depth_first


def test_async_trees_of_many_classes_replace_subtree_tasks():
    def choose_driver(n_trees):
        options = {"overrides": HISTOGRAMS, "workload": {"n_async_trees": n_trees}}
        return choose_test_strategy(np.tile(X, (5, 1)), n_threads=8, max_depth=6, **options).driver

    assert (choose_driver(1), choose_driver(8)) == ("single_call", "async")


@pytest.mark.parametrize(
    "case",
    [
        {"max_leaf_nodes": None},
        {"max_leaf_nodes": MAX_BEST_FIRST_LEAVES + 1},
        {"overrides": {"splitter": "presorted"}},
        {"workload": {"n_trees": 2}},
        {"workload": {"reports_progress": True}},
    ],
    ids=str,
)
def test_best_first_growth_requires_one_histogram_tree_with_few_leaves(case):
    supported = {"overrides": HISTOGRAMS, "max_leaf_nodes": 31}
    assert choose_test_strategy(**supported).is_best_first
    assert not choose_test_strategy(**supported | case).is_best_first


@pytest.mark.parametrize("matrix", [X, BINARY_X, X[:300]], ids=["continuous", "binary", "small"])
def test_boosting_with_leaf_limit_grows_best_first_asynchronously(matrix):
    workload = {"is_reused": True, "n_async_trees": 1}
    strategy = choose_test_strategy(matrix, workload=workload, max_leaf_nodes=31)
    assert (strategy.is_best_first, strategy.driver) == (True, "async")


@pytest.mark.parametrize(("max_leaves", "driver"), [(128, "single_call"), (129, "levelwise")])
def test_single_call_requires_capacity_for_all_split_categories(max_leaves, driver):
    """The row capacity is 2**15, and a split can list 255 categories and the missing value."""
    codes = np.arange(len(X))[:, None] % 255.0
    options = {"categorical": np.ones(1, bool), "overrides": HISTOGRAMS}
    assert choose_test_strategy(codes, max_leaf_nodes=max_leaves, **options).driver == driver


def test_async_growth_yields_to_deduplication_only_on_many_rows():
    def choose_for_boosting(n_rows, has_many_duplicates):
        workload = {"n_async_trees": 1, "has_many_duplicates": has_many_duplicates}
        strategy = choose_test_strategy(
            np.zeros((n_rows, 1)), overrides=HISTOGRAMS, workload=workload, max_depth=3
        )
        return strategy.driver, strategy.deduplicate, strategy.rechecks_duplicates

    n_rows = MIN_ROWS_FOR_BOOSTING_DEDUPLICATION
    assert choose_for_boosting(n_rows - 1, True) == ("async", False, False)
    assert choose_for_boosting(n_rows, False) == ("async", False, True)
    assert choose_for_boosting(n_rows, True) == ("single_call", True, False)


def test_cpu_batches_need_many_small_trees():
    def choose_size(n_rows, n_trees):
        profile = DatasetProfile(n_rows, np.zeros(4, bool))
        return choose_batch_size(profile, Hyperparameters("gini"), [CPU], {}, n_trees)

    assert choose_size(100, 1000) > choose_size(1000, 1000) > 1
    assert choose_size(10**6, 1000) == choose_size(100, 2) == 1


@pytest.mark.parametrize("limits", [(0, 64), (3, 64), (64, 1), (64, 64)])
def test_thread_layout_for_large_fit_fills_threads_within_limits(limits):
    n_tasks, n_blocks = choose_thread_layout(10**6, 64, 30, ThreadLayout(*limits), 16)
    assert n_tasks <= max(1, limits[0])
    assert n_blocks <= limits[1]
    assert 8 < n_tasks * n_blocks <= 16


def test_thread_layout_for_extreme_shapes():
    limits = ThreadLayout(2, 2)
    assert choose_thread_layout(10, 2, 10, limits, 2) == (1, 1)
    assert choose_thread_layout(10**6, 1, 10**6, limits, 2) == (2, 1)  # deep, with one feature
    assert choose_thread_layout(10**4, 10**4, 2, limits, 2) == (1, 2)  # shallow and wide


def test_overrides_nest_and_reach_other_threads():
    with override_strategy(splitter="histogram", batch_size=2):
        with override_strategy(batch_size=3), ThreadPoolExecutor(1) as pool:
            assert pool.submit(get_overrides).result() == {"splitter": "histogram", "batch_size": 3}
        assert get_overrides()["batch_size"] == 2
    assert get_overrides() == {}


def test_unknown_override_raises():
    with pytest.raises(TypeError, match=r"got \['n_parts'\]"), override_strategy(n_parts=2):
        pass


def test_fit_logs_strategy_at_debug_level(caplog):
    with caplog.at_level(logging.DEBUG, "jaxcart"), override_strategy() as strategies:
        DecisionTreeRegressor().fit([[0], [1], [2]], [0, 1, 4])
    (strategy,) = strategies
    message = f"Growing on 3 rows and 1 features with {strategy}"
    assert ("jaxcart", logging.DEBUG, message) in caplog.record_tuples
