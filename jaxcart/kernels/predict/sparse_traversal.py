"""The CPU kernel that finds the leaves of the rows of a CSR matrix, in many trees.

For each row, it records the index of each entry in a table by feature, and then descends a block of
trees. Only a new block clears the table, since earlier rows' indices are below this row's first.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.cache import cached_jit
from jaxcart.kernels.predict.leaf_results import (
    TRAVERSAL_OPTIONS,
    allocate_result,
    get_group_start,
    read_sizes,
    record_leaf,
)
from jaxcart.kernels.primitives.loops import (
    compile_native,
    fori_loop,
    fori_loop_prefetched,
    read_element,
    write_element,
)
from jaxcart.kernels.traverse import TraversalArrays, get_child_node

# The index of a chunk's first entry. Index 0 holds the value 0, which absent features read.
FIRST_ENTRY = 1
PREFETCH_DISTANCE = 2  # in entries: see `fori_loop_prefetched`
_SORTABLE_ZERO = np.uint64(2**63)  # `to_sortable_bits(0.0)`


class SparseChunk(NamedTuple):
    """Consecutive rows of a CSR matrix, in padded buffers.

    Row i has the entries `row_starts[i]:row_starts[i + 1]`. The length of `features` and `values`
    is at least the number of features of the matrix.
    """

    row_starts: Array  # (row + 1,) int32, from `FIRST_ENTRY`
    features: Array  # (entry,) int32
    values: Array  # (entry,) float64


@cached_jit(static_argnums=5, compiler_options=TRAVERSAL_OPTIONS)
def traverse_sparse_rows(
    arrays: TraversalArrays,
    roots: Array,
    values: Array | None,
    chunk: SparseChunk,
    sizes: Array,
    capacity: int,
) -> Array:
    """Return what `traverse_dense_rows` does, for sparse rows, and trees that start at `roots`."""
    # The dtypes differ, since XLA would merge two equal buffers and then copy one in the loop.
    buffers = allocate_result(values, capacity), jnp.zeros_like(chunk.features, np.uint32)
    return compile_native(_traverse_blocks)(arrays, roots, values, chunk, sizes, buffers)


def _traverse_blocks(
    arrays: TraversalArrays,
    roots: Array,
    values: Array | None,
    chunk: SparseChunk,
    size_array: Array,
    buffers: tuple[Array, Array],
) -> Array:
    """Return the result, after passing all the rows through each block of trees in turn."""
    sizes = read_sizes(size_array)

    def read_entry_feature(entry: Array, _: Array) -> Array:
        return read_element(chunk.features, entry)

    def record_entry(entry: Array, feature: Array, entry_by_feature: Array) -> Array:
        return write_element(entry_by_feature, feature, entry)

    def traverse_row(block: Array, row: Array, buffers: tuple[Array, Array]) -> tuple[Array, Array]:
        result, entry_by_feature = buffers
        start, stop = (read_element(chunk.row_starts, index) for index in (row, row + 1))
        entry_by_feature = fori_loop_prefetched(
            start, stop, read_entry_feature, record_entry, entry_by_feature, PREFETCH_DISTANCE
        )

        def read_feature(feature: Array) -> Array:
            entry = read_element(entry_by_feature, feature)
            return read_element(chunk.values, entry * (entry >= start))

        def is_absent_and_goes_left(node: Array) -> Array:
            feature = read_element(arrays.links, node)[0] >> 1
            is_absent = read_element(entry_by_feature, feature) < start
            return is_absent & (read_element(arrays.threshold, node) >= _SORTABLE_ZERO)

        def descend_to_next_entry(nodes: tuple[Array, Array]) -> tuple[Array, Array]:
            # Most steps are of this kind. The left child is the next node, so no step waits for
            # the loads of the one before. Leaves and categorical splits end the loop.
            node = lax.while_loop(is_absent_and_goes_left, lambda node: node + 1, nodes[1])
            return node, get_child_node(arrays, node, read_feature)

        def traverse_tree(tree: Array, result: Array) -> Array:
            root = read_element(roots, tree)
            # The carry is (node, its child). They are equal once the row is in a leaf.
            leaf, _ = lax.while_loop(
                lambda nodes: nodes[0] != nodes[1], descend_to_next_entry, (root + 1, root)
            )
            return record_leaf(result, values, get_group_start(sizes, tree) + row, leaf)

        first_tree = block * sizes.block_size
        tree_stop = lax.min(first_tree + sizes.block_size, sizes.n_trees)
        return fori_loop(first_tree, tree_stop, traverse_tree, result), entry_by_feature

    def traverse_block(block: Array, buffers: tuple[Array, Array]) -> tuple[Array, Array]:
        def clear_entry(feature: Array, entry_by_feature: Array) -> Array:
            return write_element(entry_by_feature, feature, np.uint32(0))

        entry_by_feature = fori_loop(0, sizes.n_features * (block > 0), clear_entry, buffers[1])
        initial = buffers[0], entry_by_feature
        return fori_loop(0, sizes.n_rows, partial(traverse_row, block), initial)

    n_blocks = lax.div(sizes.n_trees + sizes.block_size - 1, sizes.block_size)
    return fori_loop(0, n_blocks, traverse_block, buffers)[0]
