"""Applying a node's split: moving its rows, and recording the split."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.criteria.evaluator import TrainingRows
from jaxcart.kernels.depth_first.codes import MAX_CODE, CodedFeatures
from jaxcart.kernels.depth_first.selection import CodeSplit
from jaxcart.kernels.depth_first.state import DepthFirstState
from jaxcart.kernels.primitives.loops import (
    depend_on,
    fori_loop,
    read_element,
    write_element,
)
from jaxcart.kernels.splitters.node_search import NodeSearch
from jaxcart.kernels.state import LEFT, CategoryTable, SplitRecord

# `SearchScratch.sides`, the number of left rows, and any extreme code distances.
type _Listing = tuple[tuple[Array, ...], Array, tuple[Array, ...]]
# The number of swaps so far, the rows, and their positions.
type _Swaps = tuple[Array, TrainingRows, Array | None]


def apply_split(
    search: NodeSearch[CodedFeatures], split: CodeSplit, decrease: Array, state: DepthFirstState
) -> tuple[DepthFirstState, Array]:
    """Divide the node of `search` by `split`, which gains `decrease`.

    Returns the updated `state`, and the left child's size.
    """
    state, n_left, low_code, high_code = _move_rows(search, split, state)
    threshold = split.random_threshold if search.config.has_random_thresholds else None
    record = SplitRecord(
        n_left, split.feature, low_code, high_code, split.missing_side, decrease, threshold
    )
    splits = write_element(state.nodes.split, search.frontier_node.node, record)
    state = state._replace(nodes=state.nodes._replace(split=splits))
    return state if state.categories is None else _append_categories(search, split, state), n_left


def _move_rows(
    search: NodeSearch[CodedFeatures], split: CodeSplit, state: DepthFirstState
) -> tuple[DepthFirstState, Array, Array, Array]:
    """Move the node's left rows before its right ones, by swapping the misplaced ones.

    Returns `state`, the left child's size, its highest code, and the right child's lowest code.
    """
    segment, tables, categories = search.segment, search.features.tables, state.scratch.categories
    is_categorical = search.is_categorical(split.feature)
    min_right_code = jnp.where(is_categorical, 1, split.max_left_code + 1)
    missing_code = read_element(tables.missing_code, split.feature)
    max_right_code = jnp.where(split.missing_side == LEFT, missing_code - 1, MAX_CODE)
    max_distance = (max_right_code - min_right_code).astype(np.uint64)
    read_row_code, scratch = tables.matrix.read_row_codes(
        segment, state.rows.origin, state.row_positions, split.feature, state.scratch
    )

    def list_row(row: Array, carry: _Listing) -> _Listing:
        (left, right), n_left, extremes = carry
        code = read_row_code(row)
        if categories is not None:
            code = jnp.where(is_categorical, read_element(categories.goes_right, code), code)
        # As unsigned integers, the distances of the left codes wrap around to the largest values.
        distance = (code - min_right_code).astype(np.uint64)
        if extremes:
            extremes = lax.max(extremes[0], distance), lax.min(extremes[1], distance)
        # Both lists get the row, and the next row overwrites it in one of them.
        sides = write_element(left, n_left, row), write_element(right, row - n_left, row)
        return sides, n_left + (distance > max_distance), extremes

    def has_misplaced_pair(carry: _Swaps) -> Array:
        return (carry[0] < segment.size - n_left) & (read_element(right, carry[0]) < n_left)

    def swap_pair(carry: _Swaps) -> _Swaps:
        index, rows, positions = carry
        pair = [read_element(right, index), read_element(left, n_left - 1 - index)]
        pair = [segment.start + row for row in pair]
        swapped = [read_element(rows, position) for position in reversed(pair)]
        pair[0] = depend_on(pair[0], *(x.ravel()[0] for x in jax.tree.leaves(swapped[1])))
        for position, row in zip(pair, swapped):
            rows = write_element(rows, position, row)
            if positions is not None:
                positions = write_element(positions, row.origin, position)
        return -~index, rows, positions

    extremes: tuple[Array, ...] = ()
    if search.config.has_random_thresholds:
        extremes = jnp.uint64(0), ~jnp.uint64(0)
    zero = 0 * segment.size
    initial = scratch.sides, zero, extremes
    (left, right), n_left, extremes = fori_loop(0, segment.size, list_row, initial)
    _, rows, positions = lax.while_loop(
        has_misplaced_pair, swap_pair, (zero, state.rows, state.row_positions)
    )
    scratch = scratch._replace(sides=(left, right))
    low_code, high_code = split.max_left_code * ~is_categorical, split.min_right_code
    if extremes:
        low_code, high_code = (distance.astype(np.int64) + min_right_code for distance in extremes)
    state = state._replace(rows=rows, row_positions=positions, scratch=scratch)
    return state, n_left, low_code, high_code


def _append_categories(
    search: NodeSearch[CodedFeatures], split: CodeSplit, state: DepthFirstState
) -> DepthFirstState:
    """Return `state` with an entry for each category of the node, if `split` is categorical."""
    scratch, first = state.scratch.categories, state.counts.n_categories
    assert scratch is not None and state.categories is not None

    def append_category(index: Array, table: CategoryTable) -> CategoryTable:
        code = read_element(scratch.selected_codes, index)
        goes_left = read_element(scratch.goes_right, code) == 0
        entry = CategoryTable(search.frontier_node.node, code, goes_left)
        return write_element(table, first + index, entry)

    n_categories = split.max_left_code * search.is_categorical(split.feature)
    return state._replace(
        categories=fori_loop(0, n_categories, append_category, state.categories),
        counts=state.counts._replace(n_categories=first + n_categories),
    )
