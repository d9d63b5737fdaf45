"""Depth-first growth gives the tree of the presorted splitter, on dense and sparse matrices."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import sparse

from jaxcart import DecisionTreeRegressor, ExtraTreesClassifier, RandomForestRegressor
from jaxcart.growth import depth_first
from jaxcart.growth.features.coding import MIN_LONG_COLUMN_ROWS, code_dense_matrix
from jaxcart.growth.grower import TreeGrower, TreeSpec
from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.growth.strategy import override_strategy
from tests.oracle import assert_same_tree

SEED_COUNT = 12
EXTREME_VALUES = [-np.inf, -1e308, -1e-320, -0.0, 5e-324, 1e-320, 1.0, 1e308, np.inf]


def make_features(generator, n_rows, has_missing_values):
    """Return columns of few and many values, with zeros, duplicates and extreme values."""
    columns = [
        generator.integers(4, size=n_rows),
        generator.integers(20, size=n_rows),
        generator.normal(size=n_rows),
        generator.integers(-100, 100, size=n_rows) * (generator.random(n_rows) < 0.7),
        generator.normal(size=n_rows) * (generator.random(n_rows) < 0.1),
        generator.choice(EXTREME_VALUES, size=n_rows),
        np.zeros(n_rows),
    ]
    X = np.column_stack([*columns, columns[2], -columns[0]])
    if has_missing_values:
        X[generator.random(X.shape) < 0.1] = np.nan
        X[0, 2] = np.nan
    return X


def make_limits(generator):
    """Return growth limits that need no compilation of their own."""
    return {
        "max_depth": generator.choice([None, 4]),
        "min_samples_leaf": int(generator.choice([1, 1, 5])),
        "min_impurity_decrease": generator.choice([0, 0, 0.002]),
        "min_weight_fraction_leaf": generator.choice([0, 0, 0.05]),
        "shuffle_ties": bool(generator.integers(2)),
    }


def grow_tree(X, y, weight, params, categorical, n_classes, seed, **overrides):
    grower = TreeGrower(X, categorical, devices=jax.devices("cpu")[:1])
    with override_strategy(**overrides) as strategies:
        tree = grower.grow_tree(y, weight, params, n_classes=n_classes, seed=seed)
    assert [strategy.splitter for strategy in strategies] == [overrides["splitter"]]
    return tree


def create_case(name, *, is_slow=True, **options):
    return pytest.param(options, id=name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize(
    "options",
    [
        create_case("regression", is_slow=False),
        create_case("sparse", is_slow=False, is_sparse=True),
        create_case("forest", classes=3, missing=True, categories=True, max_features=3),
        create_case("extra_trees", classes=2, missing=True, random_splitter=True, max_features=2),
        create_case(
            "random_monotonic",
            weighted=True,
            missing=True,
            categories=True,
            random_splitter=True,
            monotonic_cst=(0, 0, 1, -1, 0, 0, 0, 0, 0),
        ),
        create_case("binary_forest", classes=2, missing=True, categories=True, max_features=3),
        create_case("weighted_binary_random", classes=2, weighted=True, random_splitter=True),
        create_case(
            "sparse_random_regression", is_sparse=True, weighted=True, random_splitter=True
        ),
        create_case("random_classes", classes=8, missing=True, random_splitter=True),
        create_case("weighted_random_classes", classes=5, weighted=True, random_splitter=True),
        create_case("many_classes", classes=70, missing=True, max_features=3),
        create_case("many_random_classes", classes=40, weighted=True, random_splitter=True),
        create_case("best_first", classes=2, criterion="entropy", max_leaf_nodes=12),
        create_case("poisson_outputs", criterion="poisson", outputs=2, categories=True),
        create_case(
            "sparse_forest", is_sparse=True, classes=5, weighted=True, missing=True, max_features=2
        ),
        create_case("sparse_categories", is_sparse=True, classes=3, missing=True, categories=True),
        create_case(
            "sparse_random_categories", is_sparse=True, categories=True, random_splitter=True
        ),
        create_case("sparse_many_classes", is_sparse=True, classes=200),
        create_case("sparse_many_outputs", is_sparse=True, outputs=40),
        create_case("sparse_random", is_sparse=True, classes=5, missing=True, random_splitter=True),
    ],
)
def test_depth_first_tree_matches_presorted(options, monkeypatch):
    options = dict(options)
    is_sparse, is_weighted, has_missing_values, has_categories, n_classes = (
        options.pop(name, False)
        for name in ("is_sparse", "weighted", "missing", "categories", "classes")
    )
    n_outputs = options.pop("outputs", 1)
    options.setdefault("criterion", "gini" if n_classes else "squared_error")
    monkeypatch.setattr(depth_first, "MAX_CPU_CALL_ELEMENTS", 2000)  # so that calls are resumed
    for seed in range(SEED_COUNT):
        generator = np.random.default_rng(seed)
        n_rows = int(generator.integers(30, 250))
        X = make_features(generator, n_rows, has_missing_values)
        y = generator.integers(n_classes or 6, size=(n_rows, n_outputs))
        if seed % 2 and not n_classes:
            y = y + generator.random(y.shape)
        weight = generator.uniform(0.5, 2, n_rows) if is_weighted else np.ones(n_rows)
        weight[generator.random(n_rows) < 0.2] = 0
        arguments = (
            y,
            weight,
            Hyperparameters(**options, **make_limits(generator)),
            np.arange(X.shape[1]) < 2 if has_categories else None,
            [n_classes] if n_classes else None,
            seed,
        )
        expected = grow_tree(X, *arguments, splitter="presorted")
        matrix = sparse.csr_array(X) if is_sparse else X
        n_tasks = 1 + seed % 3
        actual = grow_tree(matrix, *arguments, splitter="rank_histogram", n_subtree_tasks=n_tasks)
        assert_same_tree(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("n_rows", range(250, 256))
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_last_chunk_at_row_capacity_matches_presorted(n_rows, convert):
    generator = np.random.default_rng(n_rows)
    X, y = make_features(generator, n_rows, False), generator.random((n_rows, 1))
    arguments = y, None, Hyperparameters("squared_error"), None, None, 0
    actual = grow_tree(convert(X), *arguments, splitter="rank_histogram")
    assert_same_tree(actual, grow_tree(X, *arguments, splitter="presorted"))


@pytest.mark.slow
@pytest.mark.parametrize("has_subnormal", [False, True])
def test_random_thresholds_on_float32_values_match_presorted(has_subnormal):
    """A threshold between adjacent float32 values often rounds to the higher one."""
    limits = np.finfo(np.float32)
    extremes = [np.inf, limits.max, limits.smallest_normal, 0, 1e-40 if has_subnormal else 1]
    for seed in range(4):
        generator = np.random.default_rng(seed)
        steps = generator.integers(6, size=(200, 2)) * limits.eps
        X = np.column_stack([1 + steps, generator.choice(extremes, size=(200, 4))])
        X = (X * generator.choice([-1, 1], size=X.shape)).astype(np.float32).astype(float)
        X[generator.random(X.shape) < 0.05] = np.nan
        params = Hyperparameters("gini", random_splitter=True, max_features=2)
        arguments = generator.integers(2, size=(200, 1)), None, params, None, [2], seed
        actual = grow_tree(X, *arguments, splitter="rank_histogram")
        assert_same_tree(actual, grow_tree(X, *arguments, splitter="presorted"))


@pytest.mark.parametrize(
    "values",
    [
        [3, np.nan, -2, 3, 0],
        [np.nan] * 5,
        [-1, 1e-20, 0, np.nan, 1],
        [2.0**53, 2.0**53 + 2, np.nan, 2.0**53, 2.0**53 + 4],
        [np.inf, 1, np.nan, 1, 2],
    ],
)
def test_dense_ranks_with_missing_values_match_numpy(values):
    matrix = code_dense_matrix(np.array(values, float)[:, None], np.ones(1, bool), False, 1)
    expected_values, expected_ranks = np.unique(values, return_inverse=True)
    np.testing.assert_array_equal(matrix.values, expected_values)
    np.testing.assert_array_equal(matrix.features.matrix.codes[:5], expected_ranks)


@pytest.mark.parametrize("n_rows", [MIN_LONG_COLUMN_ROWS - 1, MIN_LONG_COLUMN_ROWS])
@pytest.mark.parametrize("samples_features", [False, True])
def test_ranks_of_every_kind_of_column_decode_to_values(n_rows, samples_features):
    rng = np.random.default_rng(0)
    kinds = [
        [-3, -0.0, 0, 5],  # integers that are their own ranks
        [-900, 7, 8, 1000],  # integers that index a table
        np.arange(300),
        [-np.inf, -5e-324, -0.0, 0, 5e-324, 0.1, np.inf],
        rng.normal(size=400),  # hashed, with collisions
        rng.normal(size=9000),  # sorted
        [np.nan],
        [2.5],
    ]
    missing = [np.nan, -np.nan]
    X = np.stack(
        [rng.choice([*x, *extra], n_rows) for x in kinds for extra in ([], missing)] * 5, 1
    )
    matrix = code_dense_matrix(X, np.ones(X.shape[1], bool), samples_features, 2)
    codes, row_stride, _, feature_stride = matrix.features.matrix
    for feature, column in enumerate(X.T):
        ranks = codes[feature * feature_stride + np.arange(n_rows) * row_stride].astype(int)
        np.testing.assert_array_equal(matrix.decode_values(ranks, np.array(feature)), column)
        np.testing.assert_array_equal(
            *(np.unique(x, return_inverse=True)[1] for x in (ranks, column))
        )
        assert (matrix.features.missing_code[feature] == ranks.max()) == np.isnan(column).any()


def test_gain_chain_within_tolerance_selects_first_tied_feature():
    """Feature 1 ties with the best, feature 2, but feature 0 ties only with feature 1."""
    X = 1 - np.eye(12, 3)
    y = np.zeros(12)
    y[:3] = 1 + np.array([0, 1, 2]) * 1e-12
    trees = []
    for splitter in "presorted", "rank_histogram":
        with override_strategy(splitter=splitter):
            trees.append(DecisionTreeRegressor(max_depth=1).fit(X, y).tree_)
    assert [tree.feature[0] for tree in trees] == [1, 1]


def test_sparse_float32_matches_dense():
    generator = np.random.default_rng(0)
    X = (generator.random((50, 4)) * (generator.random((50, 4)) < 0.5)).astype(np.float32)
    arguments = generator.random((50, 1)), None, Hyperparameters("squared_error"), None, None, 0
    actual = grow_tree(sparse.csr_array(X), *arguments, splitter="rank_histogram", deduplicate=True)
    assert_same_tree(actual, grow_tree(X, *arguments, splitter="presorted"))


@pytest.mark.slow
def test_shallow_tree_on_many_rows_matches_presorted():
    generator = np.random.default_rng(0)
    X, y = generator.normal(size=(70_000, 2)), generator.random((70_000, 1))  # over 2**16 ranks
    arguments = y, None, Hyperparameters("squared_error", max_depth=5), None, None, 0
    actual = grow_tree(X, *arguments, splitter="rank_histogram")
    assert_same_tree(actual, grow_tree(X, *arguments, splitter="presorted"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("convert", "options"),
    [
        (np.asarray, {"max_features": 3, "max_leaf_nodes": 12, "min_samples_leaf": 3}),
        (np.asarray, {"min_impurity_decrease": 0.002, "min_weight_fraction_leaf": 0.03}),
        (sparse.csr_array, {"random_splitter": True, "monotonic_cst": (0, 0, 1, -1, *[0] * 5)}),
    ],
)
def test_batch_matches_separate_presorted_trees(convert, options, monkeypatch):
    monkeypatch.setattr(depth_first, "MAX_CPU_CALL_ELEMENTS", 2000)  # so that calls are resumed
    generator = np.random.default_rng(0)
    X, params = make_features(generator, 120, True), Hyperparameters("squared_error", **options)
    categorical = np.arange(X.shape[1]) < 2 if convert is np.asarray else None
    specs = [
        TreeSpec(
            generator.random((120, 1)) * 3**seed, generator.poisson(1, 120) * 1.0, params, seed
        )
        for seed in range(5)
    ]
    grower = TreeGrower(convert(X), categorical, devices=jax.devices("cpu")[:1])
    with override_strategy(splitter="rank_histogram") as strategies:
        trees = grower.grow_trees(specs) + grower.grow_trees(specs[:2])
    assert [strategy.batch_size for strategy in strategies] == [5, 2]
    for tree, (y, weight, _, seed) in zip(trees, specs + specs[:2], strict=True):
        expected = grow_tree(X, y, weight, params, categorical, None, seed, splitter="presorted")
        assert_same_tree(tree, expected)


def test_reused_buffers_leave_earlier_tree_unchanged():
    generator = np.random.default_rng(0)
    X, params = make_features(generator, 200, False), Hyperparameters("squared_error")
    grower, targets = TreeGrower(X, devices=jax.devices("cpu")[:1]), generator.random((2, 200, 1))
    settings = [(targets[0], params), (targets[1], replace(params, max_depth=2))]
    with override_strategy(splitter="rank_histogram"):
        trees = [grower.grow_tree(y, None, limits) for y, limits in settings]
    for tree, (y, limits) in zip(trees, settings):
        assert_same_tree(tree, grow_tree(X, y, None, limits, None, None, 0, splitter="presorted"))


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [RandomForestRegressor, ExtraTreesClassifier])
def test_forest_with_many_distinct_values_matches_presorted(estimator):
    generator = np.random.default_rng(0)
    X = generator.normal(size=(9000, 4))  # over 4,096 ranks need several words in both bitmaps
    y = (X.sum(axis=1) + generator.normal(size=len(X)) > 0).astype(int)
    forests = [estimator(3, max_features=2, random_state=0) for _ in range(2)]
    with override_strategy() as strategies:
        forests[0].fit(X, y)
    assert {strategy.driver for strategy in strategies} == {"depth_first"}
    with override_strategy(splitter="presorted"):
        forests[1].fit(X, y)
    for actual, expected in zip(*(forest.estimators_ for forest in forests)):
        assert_same_tree(actual.tree_, expected.tree_)
