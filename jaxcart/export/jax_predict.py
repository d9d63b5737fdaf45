"""The prediction kernels of a `JaxModel`, and the functions that run them.

The kernels are traced with x64 on, whatever the caller's setting, and add leaf values in float64.
Each is written for one model and a matrix of rows. `run_kernel` maps it over a stack of models and
any leading axes of `X`, and `run_kernel_in_blocks` does that for NumPy rows in bounded memory.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim
from scipy import sparse

from jaxcart.cache import cached_jit
from jaxcart.export.tree_sum import Link, get_log_odds_factor, has_raw_scores
from jaxcart.kernels.primitives.sort_keys import to_sortable_bits
from jaxcart.kernels.traverse import Subsets, TraversalArrays, find_leaf, join_words
from jaxcart.runtime.arrays import NumpyArray
from jaxcart.runtime.capacities import round_up_capacity
from jaxcart.runtime.floats import TOLERANCE
from jaxcart.runtime.matrices import HostMatrix, to_dense_matrix
from jaxcart.runtime.sharding import call_with_auto_sharding
from jaxcart.runtime.threads import map_threads, resolve_thread_count


class PredictionLimits(NamedTuple):
    """The sizes that bound the memory of a call. Trees run in batches, and NumPy rows in blocks."""

    max_traversals: int  # (model, tree, row) triples per batch of trees
    max_trees: int  # per batch; this applies under the caller's vmap, which hides the row count
    max_rows: int  # per block of rows
    max_sums: int  # (model, row, class) triples per block of rows


MAX_SPARSE_BLOCK_ELEMENTS = 2**20  # of the dense copy of a block of sparse rows: 8 MiB
# On a CPU, batches of 2**14 traversals stay in cache, and take half as long as batches of 2**18.
CPU_LIMITS = PredictionLimits(max_traversals=2**14, max_trees=32, max_rows=2**14, max_sums=2**19)
ACCELERATOR_LIMITS = PredictionLimits(
    max_traversals=2**18, max_trees=128, max_rows=2**20, max_sums=2**24
)


class Residuals(NamedTuple):
    """The differences ``x - float32(x)`` for the float arrays of a `JaxModel`.

    With x64 off, JAX stores those arrays in float32. Adding the residual restores the float64
    value. Each residual is a float64 split into a last axis of two uint32 words, which JAX leaves
    unchanged. Pickles name this class, its module and its fields.
    """

    values: Array | None  # None if all are 0
    baseline: Array
    rate: Array


class ModelArrays(NamedTuple):
    """The arrays that a call needs. `JaxModel` and `Comparands` describe the fields.

    The model's `Signature` is left out. It is static and holds column names and categories, which
    must not reach the key of the kernel cache.
    """

    roots: Array
    links: Array
    subsets: Subsets | None
    thresholds: Array
    category_keys: Array | None  # None if the rows already hold indices into `category_codes`
    category_codes: Array
    values: Array
    baseline: Array
    divisor: Array
    rate: Array
    labels: Array | None
    residuals: Residuals | None
    node_classes: Array | None
    next_tests: Array | None


class PredictionOptions(NamedTuple):
    """The static arguments of a kernel."""

    link: Link
    result_dtype: str  # of values and probabilities
    categorical_features: tuple[int, ...]
    limits: PredictionLimits
    n_models: int = 1  # in the stack; set by `run_kernel`


# A kernel takes the arrays of one model and rows of shape (n_rows, n_features).
type PredictionKernel = Callable[[PredictionOptions, ModelArrays, Array], Array]


@cached_jit(static_argnums=(0, 1))
def run_kernel(
    kernel: PredictionKernel, options: PredictionOptions, arrays: ModelArrays, X: Array
) -> Array:
    """Apply `kernel` to each model in `arrays`, for rows `X` of shape (..., n_features).

    The result has the axes of the stack, then the leading axes of `X`, then the kernel's own.
    """
    stack_shape = arrays.rate.shape
    stacked_kernel = partial(kernel, options._replace(n_models=math.prod(stack_shape)))
    for _ in stack_shape:
        stacked_kernel = jax.vmap(stacked_kernel, (0, None))

    def run_flattened(arrays: ModelArrays, X: Array) -> Array:
        n_words = arrays.thresholds.shape[-1]  # 1 for float32 thresholds, 2 for float64
        rows = X.astype(f"f{4 * n_words}").reshape(-1, X.shape[-1])
        # If the rows are constants of the caller's jit, XLA may constant-fold the bitcast of their
        # columns incorrectly. The barrier prevents that.
        result = stacked_kernel(*lax.optimization_barrier((arrays, lax.stop_gradient(rows))))
        return result.reshape(*stack_shape, *X.shape[:-1], *result.shape[len(stack_shape) + 1 :])

    # The result is sharded as the stack and the rows are. A mesh axis can divide only one of them.
    stack_axes = jax.typeof(arrays.links).sharding.spec[: len(stack_shape)]
    row_axes = jax.typeof(X).sharding.spec[: X.ndim - 1]
    if set(jax.tree.leaves(stack_axes)) & set(jax.tree.leaves(row_axes)):
        row_axes = ()
    result_axes = *stack_axes, *row_axes
    return call_with_auto_sharding(run_flattened, arrays, X, result_axes=result_axes)


def run_kernel_in_blocks(
    kernel: PredictionKernel,
    options: PredictionOptions,
    arrays: ModelArrays,
    X: HostMatrix,
) -> NumpyArray:
    """Return the result of `run_kernel` as a NumPy array, computed for a block of `X` at a time.

    Blocks are dense, and padded to one of a few sizes, so that similar row counts share a
    compilation.
    """
    rows, row_axis = X.reshape(-1, X.shape[-1]), arrays.rate.ndim
    limits, (n_rows, n_features) = options.limits, rows.shape
    n_sums_per_row = arrays.baseline.size * math.prod(arrays.values.shape[-2:])
    max_rows = min(limits.max_rows, limits.max_sums // max(1, n_sums_per_row))
    if isinstance(X, sparse.csr_array):
        max_rows = min(max_rows, MAX_SPARSE_BLOCK_ELEMENTS // n_features)
    n_blocks = max(1, -(-n_rows // max(1, max_rows)))
    capacity = round_up_capacity(-(-n_rows // n_blocks), 1, 1)

    def run_block(start: int) -> NumpyArray:
        block = np.zeros((capacity, n_features))
        n_block_rows = min(capacity, n_rows - start)
        block[:n_block_rows] = to_dense_matrix(rows[start : start + n_block_rows])
        result = np.asarray(run_kernel(kernel, options, arrays, block))
        return result[(slice(None),) * row_axis + (slice(n_block_rows),)]

    n_threads = resolve_thread_count(None) if n_blocks > 1 and limits == CPU_LIMITS else 1
    results = map_threads(run_block, range(0, max(1, n_rows), capacity), n_threads)
    result = np.concatenate(results, row_axis)
    shape = *result.shape[:row_axis], *X.shape[:-1], *result.shape[row_axis + 1 :]
    return result.reshape(shape)


def compute_leaf_indices(options: PredictionOptions, arrays: ModelArrays, rows: Array) -> Array:
    """Return each row's leaf within each tree: (n_rows, n_trees), or (n_rows,) for one tree."""
    roots = arrays.roots
    root_batches = _split_roots_into_batches(options, arrays, rows.shape[0], n_scores=1)
    leaves = lax.map(_create_traversal(options, arrays, rows), root_batches)
    leaves = (lax.collapse(leaves, 0, 3)[: len(roots)].T - roots).astype(np.int32)
    return leaves[:, 0] if len(roots) == 1 else leaves


def compute_probabilities(options: PredictionOptions, arrays: ModelArrays, rows: Array) -> Array:
    """Return the class probabilities of `rows`, of shape (n_rows, n_outputs, n_classes)."""
    return _compute_outputs(options, arrays, rows).astype(options.result_dtype)


def compute_predictions(options: PredictionOptions, arrays: ModelArrays, rows: Array) -> Array:
    """Return the values or labels of `rows`: (n_rows, n_outputs), or (n_rows,) for one output."""
    outputs = _compute_outputs(options, arrays, rows)
    if arrays.labels is None:
        predictions = outputs[:, :, 0].astype(options.result_dtype)
    else:
        tolerance = TOLERANCE
        if len(arrays.roots) > 1 and arrays.residuals is None:
            # The terms may have been rounded to float32, and tied classes must still tie.
            tolerance = max(tolerance, 4 * float(np.finfo(arrays.values.dtype).eps))
        is_maximum = outputs >= outputs.max(axis=-1, keepdims=True) * (1 - tolerance)
        class_indices = lax.argmax(is_maximum, 2, np.int32)
        if arrays.node_classes is not None:  # a model with a loss matrix has one tree
            leaves = _create_traversal(options, arrays, rows)(arrays.roots[:1, None])[0, 0]
            least_loss = arrays.node_classes[leaves][:, None]
            class_indices = jnp.where(least_loss < 0, class_indices, least_loss)
        predictions = jax.vmap(jnp.take, (0, 1), 1)(arrays.labels, class_indices)
    return predictions[:, 0] if predictions.shape[1] == 1 else predictions


def _compute_outputs(options: PredictionOptions, arrays: ModelArrays, rows: Array) -> Array:
    """Evaluate the `TreeSum` formula on `rows`, in float64: (n_rows, n_outputs, n_classes).

    The last axis has length 1 for a regressor.
    """
    residuals = arrays.residuals
    baseline = _restore_float64(arrays.baseline, residuals and residuals.baseline)
    rate = _restore_float64(arrays.rate, residuals and residuals.rate)
    n_scores = len(baseline)
    # A power of two above the number of terms: division by it is exact, and no sum overflows.
    scale = 2.0 ** (len(arrays.roots) // n_scores).bit_length()
    sums = _sum_leaf_values(options, arrays, rows, scale) / arrays.divisor
    scores = baseline[:, None, None, None] + rate * sums * scale
    if not has_raw_scores(options.link):
        return jnp.exp(scores[0]) if options.link == "log" else scores[0]
    scores = scores[:, :, :, 0].transpose(1, 2, 0)  # (n_rows, 1, n_scores)
    if n_scores > 1:
        return jax.nn.softmax(scores)
    log_odds = get_log_odds_factor(options.link) * scores
    return jax.nn.sigmoid(jnp.concatenate([-log_odds, log_odds], axis=-1))


def _sum_leaf_values(
    options: PredictionOptions, arrays: ModelArrays, rows: Array, scale: float
) -> Array:
    """Return the sums of the leaf values over `scale`: (n_scores, n_rows, n_outputs, n_classes).

    The terms are added in the order of the trees, as `predict` does, so that they round alike.
    """
    traverse, n_scores = _create_traversal(options, arrays, rows), len(arrays.baseline)
    values, residuals = arrays.values, arrays.residuals and arrays.residuals.values

    def add_iteration(sums: Array, leaves: Array) -> tuple[Array, None]:
        terms = _restore_float64(values[leaves], None if residuals is None else residuals[leaves])
        return sums + terms / scale, None

    def add_batch(sums: Array, roots: Array) -> tuple[Array, None]:
        return lax.scan(add_iteration, sums, traverse(roots), unroll=8)

    sums = jnp.zeros((n_scores, rows.shape[0], *values.shape[1:]))
    root_batches = _split_roots_into_batches(options, arrays, rows.shape[0], n_scores)
    return lax.scan(add_batch, sums, root_batches)[0]


def _split_roots_into_batches(
    options: PredictionOptions, arrays: ModelArrays, n_rows: int, n_scores: int
) -> Array:
    """Return the root indices in batches that fit the limits: (n_batches, batch size, n_scores).

    The last batch is padded with the index of the last node, which is a leaf of value 0.
    """
    n_iterations, limits = len(arrays.roots) // n_scores, options.limits
    if is_symbolic_dim(n_rows):  # under `jax.export`, only `limits.max_trees` applies
        n_rows = 1
    max_trees = min(limits.max_trees, limits.max_traversals // max(1, n_rows * options.n_models))
    n_batches = -(-n_iterations // max(1, max_trees // n_scores))
    padding_size = -n_iterations % n_batches * n_scores
    padding = jnp.full(padding_size, len(arrays.links) - 1, arrays.roots.dtype)
    return jnp.concatenate([arrays.roots, padding]).reshape(n_batches, -1, n_scores)


def _create_traversal(
    options: PredictionOptions, arrays: ModelArrays, rows: Array
) -> Callable[[Array], Array]:
    """Return a function that finds the leaves of `rows` in one batch of trees.

    It maps roots of shape (batch size, n_scores) to leaves of shape (batch size, n_scores, n_rows).
    """
    if features := list(options.categorical_features):
        codes = jax.vmap(_look_up_codes, (0, 0, 1), 1)(
            arrays.category_keys, arrays.category_codes, rows[:, features]
        )
        rows = rows.at[:, features].set(codes)
    # Joining the two words of all thresholds up front costs a pass over the nodes, and joining them
    # at each step doubles the traversal time. The latter is faster only for few rows.
    thresholds, n_traversals = arrays.thresholds, rows.shape[0] * len(arrays.roots)
    has_many_rows = is_symbolic_dim(n_traversals) or 64 * n_traversals >= len(thresholds)
    if thresholds.shape[-1] == 1 or has_many_rows:
        thresholds = join_words(thresholds)
    nodes = TraversalArrays(thresholds, arrays.links, arrays.subsets, next_tests=arrays.next_tests)
    return jax.vmap(jax.vmap(partial(jax.vmap(find_leaf, (None, 0, None)), nodes, rows)))


def _look_up_codes(category_keys: Array | None, category_codes: Array, column: Array) -> Array:
    """Return the category code of each value in `column`, of shape (n_rows,), in its dtype.

    A missing or unseen value gets -1, which no split lists. `category_keys` and `category_codes`
    are one feature's rows of the `ModelArrays` fields.
    """
    if category_keys is None:
        index, is_category = column.astype(np.int32), ~jnp.isnan(column)
    else:
        keys, bits = join_words(category_keys), to_sortable_bits(column)
        index = jnp.searchsorted(keys[:-1], bits)  # the last key is always padding
        is_category = keys[index] == bits
    return jnp.where(is_category, category_codes[index], -1).astype(column.dtype)


def _restore_float64(array: Array, residual: Array | None) -> Array:
    """Return `array` in float64, plus its `residual` if it was rounded to float32."""
    if residual is None or array.dtype == np.float64:
        return array.astype(np.float64)
    return array.astype(np.float64) + lax.bitcast_convert_type(residual, np.float64)
