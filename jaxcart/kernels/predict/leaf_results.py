"""The sizes and the result of the CPU's traversal kernels, for dense and for sparse rows.

A result is a flattened (group, row) array, and tree i belongs to group `i % n_groups`. With a
table of node values, it holds each group's sum of leaf values, added in the trees' order. Without
one, each tree is its own group, and it holds the leaves.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.cache.arithmetic import KEEP_SUBNORMALS
from jaxcart.kernels.primitives.loops import COMPILER_OPTIONS, read_element, write_element

TRAVERSAL_OPTIONS = COMPILER_OPTIONS | KEEP_SUBNORMALS


class Sizes[Size](NamedTuple):
    """The sizes of one call. They are values and not shapes, so one program serves all of them."""

    n_trees: Size
    n_groups: Size
    n_rows: Size
    n_features: Size
    first_element: Size  # of the first dense row in its chunk
    block_size: Size  # the dense rows, or for sparse rows the trees, that stay in the cache


def read_sizes(sizes: Array) -> Sizes[Array]:
    """Return the int64 array `sizes` by name."""
    return Sizes._make(read_element(sizes, index) for index in range(len(sizes)))


def allocate_result(values: Array | None, capacity: int) -> Array:
    """Return a result of `capacity` leaves or, for the (node, value) table `values`, sums."""
    if values is None:
        return jnp.zeros(capacity, np.int32)
    return jnp.full((capacity, values.shape[1]), -0.0)  # adding this changes no bit


def get_group_start(sizes: Sizes[Array], tree: Array) -> Array:
    """Return the index in the result of the first row, for the group of `tree`."""
    group = lax.rem(tree.astype(np.uint32), sizes.n_groups.astype(np.uint32))  # faster in 32 bits
    return group * sizes.n_rows


def record_leaf(result: Array, values: Array | None, index: Array, leaf: Array) -> Array:
    """Return `result` with `leaf` at `index`, or with the `values` of `leaf` added there."""
    if values is None:
        return write_element(result, index, leaf)
    return write_element(result, index, read_element(result, index) + read_element(values, leaf))
