"""The search of stored entries gives the tree that the dense copy of a sparse matrix gives."""

import numpy as np
import pytest
from scipy import sparse

from jaxcart.growth.hyperparameters import Hyperparameters
from tests.growth.test_depth_first import create_case, grow_tree, make_features, make_limits
from tests.oracle import assert_same_tree

SEED_COUNT = 24


@pytest.mark.parametrize(
    "options",
    [
        create_case("absolute_error", is_slow=False),
        create_case("monotonic", weighted=True, missing=True, monotonic_cst=(1, 0, -1, 1, -1) * 2),
        create_case("outputs", outputs=2, missing=True, categories=True, max_features=2),
        create_case("random", missing=True, random_splitter=True),
        create_case("many_classes", classes=40, criterion="entropy", categories=True, missing=True),
    ],
)
def test_sparse_sort_tree_matches_presorted(options):
    options = dict(options)
    is_weighted, has_missing_values, has_categories, n_classes = (
        options.pop(name, False) for name in ("weighted", "missing", "categories", "classes")
    )
    n_outputs = options.pop("outputs", 1)
    options.setdefault("criterion", "absolute_error")
    for seed in range(SEED_COUNT):
        generator = np.random.default_rng(seed)
        n_rows = int(generator.integers(30, 250))
        X = make_features(generator, n_rows, has_missing_values)
        X = np.column_stack([X, generator.normal(size=n_rows)])
        is_stored = generator.random(X.shape) < generator.choice([0.05, 0.5, 1])
        is_stored[0] = True
        X[~is_stored] = 0
        y = generator.integers(n_classes or 6, size=(n_rows, n_outputs))
        if seed % 2 and not n_classes:
            y = y + generator.random(y.shape)
        weight = generator.uniform(0.5, 2, n_rows) if is_weighted else np.ones(n_rows)
        weight[generator.random(n_rows) < 0.2] = 0
        max_leaf_nodes = 9 if seed % 5 == 4 else None
        arguments = (
            y,
            weight,
            Hyperparameters(**options, **make_limits(generator), max_leaf_nodes=max_leaf_nodes),
            np.arange(X.shape[1]) < 2 if has_categories else None,
            [n_classes] if n_classes else None,
            seed,
        )
        expected = grow_tree(X, *arguments, splitter="presorted", driver="levelwise")
        matrix = sparse.csr_array((X[is_stored], is_stored.nonzero()), X.shape)  # stores zeros too
        overrides = {"driver": "levelwise", "n_subtree_tasks": 1 + seed % 3}
        actual = grow_tree(matrix, *arguments, splitter="sparse_sort", **overrides)
        assert_same_tree(actual, expected)
