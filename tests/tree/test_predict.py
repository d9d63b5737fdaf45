"""The traversal kernels, compared with a direct traversal of the trees' arrays."""

import gc
import threading
import weakref
from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.experimental.serialize_executable import serialize
from numpy.testing import assert_array_equal
from scipy import sparse

from jaxcart import DecisionTreeRegressor
from jaxcart.cache import native_check
from jaxcart.kernels.predict.dense_traversal import traverse_dense_rows
from jaxcart.runtime.settings import use_kernel_settings
from jaxcart.tree import columnwise_traversal, cpu_traversal, predict, row_chunks, sibling_table
from jaxcart.tree.ensemble_predictor import EnsemblePredictor
from jaxcart.tree.row_chunks import CHUNK_SIZE
from tests.ensembles.tables import FRAME, PRICE, X, Y
from tests.oracle import list_node_rows

KEEPS_SUBNORMALS = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="this XLA always flushes subnormals"
)


def find_expected_leaves(tree, rows):
    leaves = np.empty(len(rows), int)
    for node, reached in enumerate(list_node_rows(tree, rows)):
        leaves[reached] = node  # descendants come later
    return leaves


@pytest.mark.parametrize(
    ("is_parallel", "first_code"),
    # The six category codes fit in a mask if they start at 56 or below, and else need lists.
    [
        (False, 0),
        (False, 56),
        (False, 57),
        (True, 0),
        (True, 56),
        pytest.param(True, 57, marks=pytest.mark.slow),
    ],
)
def test_leaves_and_sums_match_reference_at_every_depth(is_parallel, first_code, data_parallel):
    model = DecisionTreeRegressor().fit(FRAME, PRICE)
    full = replace(model.tree_, category_codes=model.tree_.category_codes + first_code)
    columns = (model.schema_.encode(FRAME) + first_code * model.is_categorical_).T
    trees = [full.collapse(full.depth == depth) for depth in (4, 0, 99, 1, 5, 8, 0, 3)]
    assert {len(tree.category_codes) > 0 for tree in trees} == {False, True}
    generator = np.random.default_rng(0)
    rows = np.stack([generator.choice(column, 9001) for column in columns], axis=1)
    expected = np.array([find_expected_leaves(tree, rows) for tree in trees])
    values = np.array([tree.value[leaves] for tree, leaves in zip(trees, expected)])

    if is_parallel:
        data_parallel()
    predictor, options = EnsemblePredictor(trees), {"device": jax.devices()[0], "n_threads": 3}
    assert_array_equal(predictor.find_leaves(rows, **options), expected)
    assert_array_equal(predict.find_leaves(full, rows, **options), expected[2])
    totals = predictor.sum_leaf_values(rows, 2, **options)
    assert_array_equal(totals, np.stack([sum(values[0::2]), sum(values[1::2])], axis=1))


@pytest.mark.parametrize(("depth", "categorical"), [(1, False), (3, True), (6, False)])
def test_complete_and_columnwise_evaluation_match_traversal(depth, categorical, monkeypatch):
    features, y = (FRAME, PRICE) if categorical else (np.sign(X) * (X > -1) - (X < -1), Y)
    model = DecisionTreeRegressor(max_depth=depth).fit(features, y)
    full, generator = model.tree_, np.random.default_rng(0)
    trees = [full.collapse(generator.random(full.node_count) < p) for p in [0, 1, *[0.2] * 58]]
    trees[2] = replace(full, threshold=np.where(full.threshold == 0.5, 0.0, full.threshold))
    edge_values = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 5e-324, -5e-324, 0.5]
    columns = np.asarray(model.schema_.encode(features)).T
    is_categorical = model.is_categorical_ if categorical else [False] * 5
    pools = [
        [*c[:30], *([np.nan, 7, 62, 900] if k else edge_values)]
        for c, k in zip(columns, is_categorical)
    ]
    rows = np.stack([generator.choice(pool, 5001) for pool in pools], axis=1)
    values = np.array([tree.value[find_expected_leaves(tree, rows)] for tree in trees])
    predictor = EnsemblePredictor(trees)
    assert predictor._complete_trees.is_faster_than_traversal(len(rows))
    assert not predictor._complete_trees.is_faster_than_traversal(1)
    monkeypatch.setattr(columnwise_traversal, "BLOCK_ROWS", 2000)
    traverser = columnwise_traversal.ColumnwiseTraverser(rows)
    for tree in trees[:9]:
        assert_array_equal(traverser.find_leaves(tree), find_expected_leaves(tree, rows))
    totals = predictor.sum_leaf_values(rows, 3, device=jax.devices("cpu")[0], n_threads=2)
    assert_array_equal(totals, np.stack([sum(values[first::3]) for first in range(3)], axis=1))


@pytest.mark.parametrize("first_code", [0, 100], ids=["masks", "lists"])
def test_categorical_traversal_compiles_to_native_code(first_code, monkeypatch):
    tree = DecisionTreeRegressor().fit(FRAME, PRICE).tree_
    trees = [replace(tree, category_codes=tree.category_codes + first_code)]
    table = sibling_table.build_sibling_table(trees, np.ones(1), 1)
    assert (table.arrays.masks is not None) == (first_code == 0)
    with use_kernel_settings(), jax.default_device("cpu"):
        values, chunk, sizes = np.zeros((64, 3)), np.zeros(2048), np.zeros(6, int)
        lowered = traverse_dense_rows.lower(table, values, chunk, sizes, 2048)
        program = lowered.compile()
    monkeypatch.setattr(native_check, "_warning_lock", threading.Lock())
    native_check.warn_unless_native(serialize(program)[0])  # a warning fails the test


@pytest.mark.parametrize("n_features", [CHUNK_SIZE // 8 - 1, CHUNK_SIZE, CHUNK_SIZE + 1])
def test_rows_at_chunk_size_limits_find_correct_leaves(n_features):
    tree = DecisionTreeRegressor().fit(X, Y).tree_
    rows = np.pad(X[:17], [(0, 0), (0, n_features - 5)])
    for count in 1, 17:
        (leaves,) = EnsemblePredictor([tree]).find_leaves(rows[:count], device=jax.devices()[0])
        assert_array_equal(leaves, find_expected_leaves(tree, X[:count]))


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_no_rows_give_no_leaves(to_matrix):
    tree = DecisionTreeRegressor().fit(FRAME, PRICE).tree_
    assert tree.apply(to_matrix(np.zeros((0, tree.n_features)))).shape == (0,)


def test_jax_rows_of_new_count_need_no_compilation(compiled):
    model, cpu = DecisionTreeRegressor(device="cpu").fit(X, Y), jax.devices("cpu")[0]
    first, second = (jax.device_put(X[:count], cpu) for count in (100, 101))
    model.predict(first)
    compiled.clear()
    assert model.predict(second).shape == (101,)
    assert not compiled


def test_prediction_does_not_keep_tree_alive():
    model = DecisionTreeRegressor().fit(X, Y)
    model.predict(X)
    tree = weakref.ref(model.tree_)
    del model
    gc.collect()
    assert tree() is None


def fit_trees_on_extreme_values():
    """Return rows of values at the limits of float64, and trees whose thresholds are among them."""
    rng = np.random.default_rng(0)
    magnitudes = np.array([0, 5e-324, 1e-323, 1, 1 + 2**-52, 1.7e308, np.inf, np.nan])
    rows = rng.choice([*magnitudes, *-magnitudes], (3000, 2))
    models = (DecisionTreeRegressor().fit(rows[:200], rng.random(200)) for _ in range(4))
    return rows, [model.tree_ for model in models]


def test_traversal_of_sortable_bits_matches_reference(monkeypatch):
    (rows, trees), dtypes = fit_trees_on_extreme_values(), set()

    def record_dtype(*args):
        dtypes.add(args[2].dtype)
        return traverse_dense_rows(*args)

    monkeypatch.setattr(cpu_traversal, "traverse_dense_rows", record_dtype)
    monkeypatch.setattr(sibling_table, "BATCH_NODES", 500)
    original = rows.copy()
    leaves = EnsemblePredictor(trees).find_leaves(rows, device=jax.devices("cpu")[0])
    assert dtypes == {np.dtype(np.uint64)}
    assert_array_equal(leaves, [find_expected_leaves(tree, original) for tree in trees])
    assert rows.tobytes() == original.tobytes()


@pytest.mark.parametrize("dtype", [np.float64, pytest.param(np.float32, marks=KEEPS_SUBNORMALS)])
@pytest.mark.parametrize("offset", [0, 1, 7])
def test_large_matrix_is_read_in_place_at_any_alignment(dtype, offset):
    rng, tiny = np.random.default_rng(0), np.finfo(dtype).smallest_subnormal
    pool = np.array([0, -0.0, tiny, -tiny, 1, -1, np.inf, np.nan, -np.nan], dtype)
    elements = rng.choice(pool, 3 * CHUNK_SIZE)
    rows = elements[offset:][: len(elements) // 5 * 5 - 10].reshape(-1, 5)
    rows.setflags(write=False)
    chunks = list(row_chunks.iterate_dense_chunks(rows, 2**15, False, range(len(rows))))
    assert [row for chunk in chunks for row in chunk.rows] == list(range(len(rows)))
    views = [chunk for chunk in chunks if np.shares_memory(chunk.buffers, rows)]
    assert sum(len(chunk.rows) for chunk in views) > len(rows) - 8
    assert all(chunk.buffers.ctypes.data % 64 == 0 for chunk in chunks)
    tree = DecisionTreeRegressor(max_depth=6).fit(rows[:200], rng.random(200)).tree_
    leaves = predict.find_leaves(tree, rows, device=jax.devices("cpu")[0], n_threads=3)
    assert_array_equal(leaves, find_expected_leaves(tree, rows.astype(float)))


@KEEPS_SUBNORMALS
@pytest.mark.parametrize("n_rows", [1, 5000], ids=["traversal", "complete trees"])
def test_sums_keep_subnormal_leaf_values_beside_large_ones(n_rows):
    tree = DecisionTreeRegressor().fit([[0], [1]], [0, 1]).tree_
    predictor = EnsemblePredictor([replace(tree, value=np.maximum(tree.value, 5e-324))] * 50)
    assert predictor._complete_trees.is_faster_than_traversal(n_rows) == (n_rows > 1)
    totals = predictor.sum_leaf_values(np.zeros((n_rows, 1)), device=jax.devices("cpu")[0])
    assert_array_equal(totals, 50 * 5e-324)


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_small_blocks_give_same_sums(to_matrix, monkeypatch):
    rows, trees = fit_trees_on_extreme_values()
    values = [tree.value[find_expected_leaves(tree, rows)] for tree in trees]
    monkeypatch.setattr(cpu_traversal, "CACHE_BYTES", 1000)
    monkeypatch.setattr(cpu_traversal, "MIN_BLOCK_TO_TREE_RATIO", 0)
    monkeypatch.setattr(cpu_traversal, "MIN_STEPS_PER_THREAD", 100)
    options = {"device": jax.devices("cpu")[0], "n_threads": 3}
    totals = EnsemblePredictor(trees).sum_leaf_values(to_matrix(rows), 2, **options)
    assert_array_equal(totals, np.stack([sum(values[0::2]), sum(values[1::2])], axis=1))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_few_rows_find_leaves_without_kernel(dtype, monkeypatch):
    rows, (tree, *_) = fit_trees_on_extreme_values()
    with np.errstate(over="ignore", under="ignore"):
        rows = rows[:500].astype(dtype)
    monkeypatch.delattr(cpu_traversal, "traverse_dense_rows")
    options = {"device": jax.devices("cpu")[0]}
    leaves = [predict.find_leaves(tree, part, **options) for part in np.split(rows, 50)]
    expected = find_expected_leaves(tree, rows.astype(float))
    assert_array_equal(np.concatenate(leaves), expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("depth", [0, 3])
def test_small_tree_finds_leaves_by_columns(dtype, depth, monkeypatch):
    rows, (tree, *_) = fit_trees_on_extreme_values()
    with np.errstate(over="ignore", under="ignore"):
        rows = np.asfortranarray(rows, dtype)
    tree = tree.collapse(tree.depth == depth)
    monkeypatch.delattr(cpu_traversal, "traverse_dense_rows")
    monkeypatch.setattr(columnwise_traversal, "BLOCK_ROWS", 700)
    leaves = predict.find_leaves(tree, rows, device=jax.devices("cpu")[0])
    assert_array_equal(leaves, find_expected_leaves(tree, rows.astype(float)), strict=True)


def test_decision_paths_of_several_trees_list_reached_nodes():
    rows, trees = fit_trees_on_extreme_values()
    trees.insert(2, trees[0].collapse(trees[0].depth == 0))
    expected = np.zeros((len(rows), sum(tree.node_count for tree in trees)), int)
    node_rows = (reached for tree in trees for reached in list_node_rows(tree, rows))
    for node, reached in enumerate(node_rows):
        expected[reached, node] = 1
    leaves = np.stack([find_expected_leaves(tree, rows) for tree in trees], axis=1)
    assert leaves.size > 2 * predict.PATH_BLOCK_SIZE
    paths = predict.build_decision_path(trees, leaves)
    assert paths.has_canonical_format
    assert_array_equal(paths.toarray(), expected)
    assert len(rows) > max(predict.MIN_REPEATED_PATHS, trees[0].node_count)
    paths = predict.build_decision_path(trees[:1], leaves[:, :1])
    assert paths.has_canonical_format
    assert_array_equal(paths.toarray(), expected[:, : trees[0].node_count])
