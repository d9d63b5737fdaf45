"""The CPU kernel that finds the leaves of the rows of a dense matrix, in many trees.

A tile of rows descends together, without branches, so the rows' cache misses overlap.
After each pass of a few levels, the rows that are in leaves are dropped from the tile.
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
from jaxcart.kernels.predict.sibling_table import SiblingTable, get_child_slot, read_leaf
from jaxcart.kernels.primitives.loops import compile_native, fori_loop, read_element, write_element

TILE_ROWS = 256
STEPS_PER_VISIT = 2  # levels that a row descends in registers
STEPS_PER_PASS = 4  # in each pass but the first
_ROW_SHIFT = np.uint64(32)


class _Tile(NamedTuple):
    """The rows that descend together, in arrays of `TILE_ROWS` elements."""

    slot: Array  # uint32
    location: Array  # uint64: the row's index in the tile, above its start in the chunk


class _Buffers(NamedTuple):
    """The arrays that the kernel writes."""

    result: Array
    tile: _Tile  # the rows that are not known to be in a leaf come first
    leaves: Array  # by index in the tile


@cached_jit(static_argnums=4, compiler_options=TRAVERSAL_OPTIONS)
def traverse_dense_rows(
    table: SiblingTable,
    values: Array | None,
    chunk: Array,
    sizes: Array,
    capacity: int,
) -> Array:
    """Return `capacity` leaves or sums of `values`, as `leaf_results` describes.

    `chunk` holds a flattened (row, feature) matrix of floats. If all splits are numeric and have no
    surrogates, it may hold their 64-bit `to_sortable_bits` instead.
    """
    # The values differ, since XLA would merge equal buffers and then copy them in the loop.
    tile = _Tile(jnp.zeros(TILE_ROWS, np.uint32), jnp.zeros(TILE_ROWS, np.uint64))
    buffers = _Buffers(allocate_result(values, capacity), tile, jnp.ones(TILE_ROWS, np.uint32))
    return compile_native(_traverse_blocks)(table, values, chunk, sizes, buffers)


def _traverse_blocks(
    table: SiblingTable,
    values: Array | None,
    chunk: Array,
    size_array: Array,
    buffers: _Buffers,
) -> Array:
    """Return the result, after passing each block of rows through all the trees in turn."""
    sizes = read_sizes(size_array)
    tiles_per_block = lax.div(
        lax.min(sizes.block_size, sizes.n_rows) + TILE_ROWS - 1, np.int64(TILE_ROWS)
    )

    def traverse_tile(task: Array, buffers: _Buffers) -> _Buffers:
        block_and_tree = lax.div(task, tiles_per_block)
        tree = lax.rem(block_and_tree, sizes.n_trees)
        block_start = lax.div(block_and_tree, sizes.n_trees) * sizes.block_size
        first_row = block_start + lax.rem(task, tiles_per_block) * TILE_ROWS
        block_stop = lax.min(block_start + sizes.block_size, sizes.n_rows)
        n_rows = lax.min(block_stop - first_row, np.int64(TILE_ROWS))
        header = read_element(table.words, tree)
        start = sizes.first_element + first_row * sizes.n_features

        def start_row(index: Array, tile: _Tile) -> _Tile:
            location = start + index * (sizes.n_features + (1 << int(_ROW_SHIFT)))
            return write_element(tile, index, _Tile(header, location))

        tile = fori_loop(0, n_rows, start_row, buffers.tile)
        state = tile, buffers.leaves, n_rows, (header >> 32).astype(np.int64)
        tile, leaves, _, _ = lax.while_loop(
            lambda state: state[2] > 0, partial(_run_pass, table, chunk), state
        )
        first_result = get_group_start(sizes, tree) + first_row

        def record_row(index: Array, result: Array) -> Array:
            return record_leaf(result, values, first_result + index, read_element(leaves, index))

        return _Buffers(fori_loop(0, n_rows, record_row, buffers.result), tile, leaves)

    n_blocks = lax.div(sizes.n_rows + sizes.block_size - 1, sizes.block_size)
    return fori_loop(0, n_blocks * sizes.n_trees * tiles_per_block, traverse_tile, buffers).result


def _run_pass(
    table: SiblingTable, chunk: Array, state: tuple[_Tile, Array, Array, Array]
) -> tuple[_Tile, Array, Array, Array]:
    """Return the next (tile, leaves, active row count, step count), after one pass from `state`."""
    tile, leaves, n_active, n_steps = state
    steps_per_visit = STEPS_PER_VISIT if table.arrays is None else 1

    def descend_row(index: Array, slots: Array) -> Array:
        # In place, so that no address depends on a comparison and the rows' steps can overlap.
        slot, location = read_element((slots, tile.location), index)

        def read_feature(feature: Array) -> Array:
            value = read_element(chunk, location.astype(np.uint32) + feature)
            return value.astype(np.float64) if value.dtype == np.float32 else value

        for _ in range(steps_per_visit):
            slot = get_child_slot(table, slot, read_feature)
        return write_element(slots, index, slot)

    def drop_if_leaf(index: Array, carry: tuple[_Tile, Array, Array]) -> tuple[_Tile, Array, Array]:
        tile, leaves, n_kept = carry
        row = read_element(tile, index)
        is_leaf, node = read_leaf(table, row.slot)
        leaves = write_element(leaves, row.location >> _ROW_SHIFT, node)
        return write_element(tile, n_kept, row), leaves, n_kept + ~is_leaf

    def visit_rows(_: Array, slots: Array) -> Array:
        return fori_loop(0, n_active, descend_row, slots)

    n_visits = lax.div(n_steps + steps_per_visit - 1, np.int64(steps_per_visit))
    descended = tile._replace(slot=fori_loop(0, n_visits, visit_rows, tile.slot))
    carry = fori_loop(0, n_active, drop_if_leaf, (descended, leaves, jnp.int64(0)))
    return *carry, jnp.int64(STEPS_PER_PASS)
