"""Summing shallow trees on a CPU, by evaluating every split for every row in vector instructions.

That needs no branch and no gather. One comparison takes about a twentieth of the time of a
traversal step, so this is faster than traversal until a tree has about 2**6 leaves.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.cache import cached_jit
from jaxcart.kernels.predict.leaf_results import TRAVERSAL_OPTIONS
from jaxcart.kernels.primitives.sort_keys import to_sortable_bits
from jaxcart.kernels.traverse import get_category_bit

# Keys have this bit flipped to make them signed, since few processors compare unsigned vectors.
SIGN_BIT = np.uint64(1 << 63)

# XLA stops at 256-bit vectors by default.
WIDE_VECTOR_OPTIONS = TRAVERSAL_OPTIONS | {"xla_cpu_prefer_vector_width": 512}


class CompleteTrees(NamedTuple):
    """Trees padded to complete binary trees of one depth. Node i has children 2i + 1 and 2i + 2.

    A row goes left if `keys[column] & mask <= threshold`, with the keys of `_compute_keys`. The key
    of a category has one bit set. A categorical split has threshold 0, and its mask holds the bits
    of the categories that go right. A numeric split's mask has all bits set.
    """

    column: Array  # (tree, split): the feature's index, plus n_features if missing values go left
    threshold: Array  # (tree, split) int64
    mask: Array | None  # (tree, split) int64; None if no split is categorical
    value: Array  # (tree, leaf)
    is_categorical: Array  # (feature,)
    n_trees: Array  # without the padding of the tree axis


def _compute_keys(trees: CompleteTrees, X: Array) -> Array:
    """Return int64 keys of shape (2 × feature, row) for `X`, of shape (feature, row).

    Missing values have the largest key in the first half, and the smallest in the second.
    """
    missing_last = to_sortable_bits(X)
    missing_first = jnp.where(X == X, missing_last, np.uint64(0))
    keys = lax.bitcast_convert_type(jnp.stack([missing_last, missing_first]) ^ SIGN_BIT, np.int64)
    if trees.mask is not None:
        keys = jnp.where(trees.is_categorical[:, None], 1 << get_category_bit(X), keys)
    return keys.reshape(-1, X.shape[1])


@cached_jit(static_argnums=2, compiler_options=WIDE_VECTOR_OPTIONS)
def sum_complete_trees(trees: CompleteTrees, X: Array, n_sums: int) -> Array:
    """Return the (sum, row) totals of the leaf values for `X`, of shape (feature, row).

    Tree i is added to sum `i % n_sums`, in order.
    """
    keys, n_splits = _compute_keys(trees, X), trees.column.shape[1]

    def read_slice(array: Array, index: Array) -> Array:
        return lax.dynamic_index_in_dim(array, index, 0, False, allow_negative_indices=False)

    def add_tree(tree: Array, total: Array) -> Array:
        column, threshold, value = (
            read_slice(array, tree) for array in (trees.column, trees.threshold, trees.value)
        )
        mask = None if trees.mask is None else read_slice(trees.mask, tree)

        def predict_subtree(node: int) -> Array:
            if node >= n_splits:
                return lax.broadcast(value[node - n_splits], total.shape)
            key = read_slice(keys, column[node])
            goes_left = (key if mask is None else key & mask[node]) <= threshold[node]
            left, right = predict_subtree(2 * node + 1), predict_subtree(2 * node + 2)
            return lax.select(goes_left, left, right)

        return total + predict_subtree(0)

    def compute_sum(first_tree: Array) -> Array:
        def body_fun(iteration: Array, total: Array) -> Array:
            return add_tree(first_tree + iteration * n_sums, total)

        return lax.fori_loop(0, trees.n_trees // n_sums, body_fun, jnp.zeros(X.shape[1]))

    return lax.map(compute_sum, jnp.arange(n_sums))
