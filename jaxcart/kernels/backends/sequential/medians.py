"""Running weighted medians in native loops, at O(log n) for each position.

As a scan moves along a column, one item after another passes from the right side to the left. A
Fenwick tree (binary indexed tree), indexed by the items' ranks, holds the sums of the left side.
The right side needs no tree, since its sums are those of the whole node minus the left side's.

A side's median has the highest rank such that the lower ranks hold under half of the side's weight.
A binary search finds that rank one bit at a time, and reads one entry of the tree for each bit.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxcart.kernels.backends.interface import (
    MedianQuery,
    WeightedMedian,
    WeightedSums,
    is_below_median,
)
from jaxcart.kernels.primitives.loops import fori_loop, read_element, write_element
from jaxcart.kernels.primitives.pytrees import tree_add, tree_subtract, tree_where, tree_zeros_like

# One side's binary search: a rank, and the sums of the *left* side's items of lower rank.
type _Search = tuple[Array, WeightedSums]


def compute_running_medians[Result](
    query: MedianQuery[Result],
    start: Array,
    size: Array,
    tree: WeightedSums,
    results: Result,
    n_positions: Array | None = None,
) -> tuple[WeightedSums, Result]:
    """Answer `query` for the first `n_positions` of the segment `[start, start + size)`.

    The default is all but the last. `tree` and `results` are buffers with an element for each
    position, and `tree` must be all zero. Returns `tree`, which is zero again, and `results` with
    each position's result.
    """
    node_total = query.get_cumulative_sums(size - 1)
    zero_sums, zero_rank = tree_zeros_like(node_total), jnp.int64(0)
    max_stride = 1 << (63 - lax.clz(size))  # the largest power of two that is at most `size`

    def insert_item(tree: WeightedSums, rank: Array, sums: WeightedSums) -> WeightedSums:
        def update_entry(carry: tuple[WeightedSums, Array]) -> tuple[WeightedSums, Array]:
            tree, entry = carry
            tree = write_element(
                tree, start + entry, tree_add(read_element(tree, start + entry), sums)
            )
            return tree, entry | (entry + 1)  # the next entry whose range includes `rank`

        return lax.while_loop(lambda carry: carry[1] < size, update_entry, (tree, rank))[0]

    def find_medians(
        tree: WeightedSums, left_total: WeightedSums, is_candidate: Array
    ) -> tuple[WeightedMedian, WeightedMedian]:
        right_total = tree_subtract(node_total, left_total)

        def try_stride(search: _Search, stride: Array, is_left: bool) -> _Search:
            """Advance `search` by `stride` ranks, unless that passes its side's median."""
            rank = search[0] + stride
            left_below = tree_add(search[1], read_element(tree, start + search[0] + stride - 1))
            if is_left:
                below, total = left_below, left_total
            else:
                below = tree_subtract(query.get_cumulative_sums(rank - 1), left_below)
                total = right_total
            can_advance = is_below_median(below[0], total[0], query.use_upper) & (rank < size)
            return tree_where(can_advance, (rank, left_below), search)

        def halve_stride(carry: tuple[Array, _Search, _Search]) -> tuple[Array, _Search, _Search]:
            stride, left, right = carry
            return stride >> 1, try_stride(left, stride, True), try_stride(right, stride, False)

        carry = max_stride * is_candidate, (zero_rank, zero_sums), (zero_rank, zero_sums)
        _, left, right = lax.while_loop(lambda carry: carry[0] > 0, halve_stride, carry)
        right_rank, left_below = right
        right_below = tree_where(
            right_rank > 0,
            tree_subtract(query.get_cumulative_sums(right_rank - 1), left_below),
            zero_sums,
        )
        return (
            WeightedMedian(*left, left_total),
            WeightedMedian(right_rank, right_below, right_total),
        )

    def visit_position(
        position: Array, carry: tuple[WeightedSums, Result, WeightedSums]
    ) -> tuple[WeightedSums, Result, WeightedSums]:
        tree, results, left_total = carry
        rank, sums = query.get_item(position)
        tree, left_total = insert_item(tree, rank, sums), tree_add(left_total, sums)
        result = query.compute_result(*find_medians(tree, left_total, query.is_candidate(position)))
        return tree, write_element(results, position, result), left_total

    def clear_entry(index: Array, tree: WeightedSums) -> WeightedSums:
        return write_element(tree, index, zero_sums)

    def clear_item(position: Array, tree: WeightedSums) -> WeightedSums:
        def clear_next_entry(carry: tuple[WeightedSums, Array]) -> tuple[WeightedSums, Array]:
            return clear_entry(start + carry[1], carry[0]), carry[1] | (carry[1] + 1)

        initial = tree, query.get_item(position)[0]
        return lax.while_loop(lambda carry: carry[1] < size, clear_next_entry, initial)[0]

    stop = start + (size - 1 if n_positions is None else n_positions)
    tree, results, _ = fori_loop(start, stop, visit_position, (tree, results, zero_sums))
    if n_positions is None:
        return fori_loop(start, start + size, clear_entry, tree), results
    return fori_loop(start, stop, clear_item, tree), results
