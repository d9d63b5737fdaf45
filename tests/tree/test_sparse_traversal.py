"""The traversal of CSR rows, against a plain reading of the trees' arrays."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from jaxcart import DecisionTreeRegressor
from jaxcart.tree import row_chunks
from jaxcart.tree.complete_trees import CompleteTreePredictor
from jaxcart.tree.ensemble_predictor import EnsemblePredictor
from tests.oracle import list_node_rows

VALUES = np.array([0.0, -0.0, 1, 2, 3, -1, -2, 5e-324, -5e-324, np.inf, -np.inf, np.nan])
N_FEATURES = 6


def make_rows(n_rows, values=VALUES):
    """Return dense rows of which half the elements are stored, and their CSR array."""
    generator = np.random.default_rng(n_rows)
    is_stored = generator.random((n_rows, N_FEATURES)) < 0.5
    rows = np.where(is_stored, generator.choice(values, is_stored.shape), 0)
    return rows, sparse.csr_array((rows[is_stored], is_stored.nonzero()), rows.shape)


def fit_tree(X, **parameters):
    y = np.random.default_rng(0).random(len(X))
    return DecisionTreeRegressor(**parameters).fit(X, y).tree_


def find_expected_leaves(tree, rows):
    leaves = np.empty(len(rows), np.intp)
    for node, node_rows in enumerate(list_node_rows(tree, rows)):
        leaves[node_rows] = node  # descendants come later
    return leaves


@pytest.fixture(scope="module")
def tree():
    return fit_tree(make_rows(200)[0])


@pytest.mark.parametrize("n_threads", [1, 3])
def test_many_chunks_of_special_values_reach_expected_leaves(tree, n_threads):
    rows, X = make_rows(50_000)
    assert X.nnz > row_chunks.MIN_ENTRY_CAPACITY and len(rows) > row_chunks.ROW_CAPACITY
    trees = [tree.collapse(tree.depth == depth) for depth in (3, 0, 99, 1)]
    expected = np.array([find_expected_leaves(tree, rows) for tree in trees])
    options = {"device": jax.devices("cpu")[0], "n_threads": n_threads}
    assert_array_equal(EnsemblePredictor(trees).find_leaves(X, **options), expected, strict=True)
    assert_array_equal(tree.apply(X), expected[2], strict=True)


def test_matrix_without_entries_reaches_leaf_of_zeros(tree):
    expected = find_expected_leaves(tree, np.zeros((3, N_FEATURES)))
    assert_array_equal(tree.apply(sparse.csr_array((3, N_FEATURES))), expected)


def test_tree_apply_sums_duplicate_entries(tree):
    rows, X = make_rows(100, np.arange(-2, 4))
    doubled = sparse.csr_matrix((X.data.repeat(2), X.indices.repeat(2), 2 * X.indptr), X.shape)
    assert_array_equal(tree.apply(doubled), find_expected_leaves(tree, 2 * rows))
    assert doubled.nnz == 2 * X.nnz


@pytest.mark.slow
@pytest.mark.parametrize("n_features", [row_chunks.MIN_ENTRY_CAPACITY + n for n in (-1, 0)])
def test_full_rows_at_chunk_capacity_reach_expected_leaves(tree, n_features):
    rows, offset = make_rows(8, VALUES[2:])[0], n_features - N_FEATURES
    rows[:4] = np.where(rows[:4], rows[:4], 1)
    feature = tree.feature + offset * ~tree.is_leaf
    X = sparse.csr_array(np.pad(rows, [(0, 0), (offset, 0)], constant_values=1))
    actual = replace(tree, n_features=n_features, feature=feature).apply(X)
    assert_array_equal(actual, find_expected_leaves(tree, rows))


@pytest.mark.slow
@pytest.mark.parametrize("code_step", [1, 30], ids=["masks", "lists"])
def test_categorical_splits_read_absent_entry_as_code_zero(code_step):
    rows, X = make_rows(200, np.array([0, 1, 2, 3, np.nan]))
    tree = fit_tree(rows, categorical_features=range(N_FEATURES))
    tree = replace(tree, category_codes=tree.category_codes * code_step)
    assert_array_equal(tree.apply(X * code_step), find_expected_leaves(tree, rows * code_step))


def test_complete_trees_sum_sparse_rows(tree, monkeypatch):
    monkeypatch.setattr(CompleteTreePredictor, "is_faster_than_traversal", lambda *_: True)
    rows, X = make_rows(2500)
    trees = [tree.collapse(tree.depth == depth) for depth in (3, 2)]
    expected = sum(tree.value[find_expected_leaves(tree, rows)] for tree in trees)
    actual = EnsemblePredictor(trees).sum_leaf_values(X, device=jax.devices("cpu")[0])
    assert_array_equal(actual[:, 0], expected)
