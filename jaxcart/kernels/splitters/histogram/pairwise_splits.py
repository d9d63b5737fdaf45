"""Evaluating the splits of a very small node without a histogram.

For each row, the left child is the sum over all rows whose rank is not higher. That takes quadratic
time, but needs no sort, no unpredictable branch, and no pass over mostly empty bins. Without it, a
fully grown forest with `max_features=2` on 600,000 × 16 values takes 1.2 times as long.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxcart.kernels.primitives.loops import fori_loop, read_element, write_element
from jaxcart.kernels.primitives.pytrees import tree_add, tree_zeros_like
from jaxcart.kernels.primitives.sort_keys import MISSING_LAST_RANK
from jaxcart.kernels.splitters.histogram.node import (
    BestSplitState,
    BinnedNode,
    BinStatistics,
    SearchCarry,
)
from jaxcart.kernels.splitters.histogram.state import get_feature_index


def evaluate_pairwise_splits(
    node: BinnedNode, feature_key: Array, carry: SearchCarry
) -> SearchCarry:
    """Evaluate every split on the feature of `feature_key`, and return the updated `carry`.

    `node` has at most `MAX_PAIRWISE_ROWS` rows, whose statistics are in the workspace's
    `row_statistics`.
    """
    segment, (best, workspace) = node.search.segment, carry
    has_missing_values = node.search.config.has_missing_values

    def store_rank(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        ranks, min_rank, max_rank = carry
        rank = node.read_row_rank(get_feature_index(feature_key), segment.start + index)
        return write_element(ranks, index, rank), lax.min(min_rank, rank), lax.max(max_rank, rank)

    def sum_rows(includes_rank: Callable[[Array], Array], initial: BinStatistics) -> BinStatistics:
        def add_row(index: Array, total: BinStatistics) -> BinStatistics:
            mask = -includes_rank(read_element(ranks, index)).astype(jnp.int64)  # all ones, or 0
            terms = read_element(workspace.row_statistics, index)
            return tree_add(total, tuple(term & mask for term in terms))

        return fori_loop(0, segment.size, add_row, initial)

    def evaluate_direction(missing_go_to_left: Array, best: BestSplitState) -> BestSplitState:
        def evaluate_split_after(index: Array, best: BestSplitState) -> BestSplitState:
            split_rank = read_element(ranks, index)
            left = sum_rows(lambda rank: rank <= split_rank, initial_left)
            threshold_key = 2 * split_rank + missing_go_to_left
            is_valid = split_rank != MISSING_LAST_RANK
            return node.evaluate_split(best, feature_key, threshold_key, left, is_valid)[0]

        initial_left = zeros
        if has_missing_values:
            initial_left = lax.cond(
                missing_go_to_left == 1,
                lambda: sum_rows(lambda rank: rank == MISSING_LAST_RANK, zeros),
                lambda: zeros,
            )
        return fori_loop(0, segment.size * (min_rank < max_rank), evaluate_split_after, best)

    initial = workspace.pairwise_ranks, jnp.int64(MISSING_LAST_RANK), jnp.int64(0)
    ranks, min_rank, max_rank = fori_loop(0, segment.size, store_rank, initial)
    zeros = tree_zeros_like(read_element(workspace.row_statistics, 0))
    if has_missing_values:
        best = fori_loop(0, 1 + (max_rank == MISSING_LAST_RANK), evaluate_direction, best)
    else:
        best = evaluate_direction(jnp.int64(0), best)
    return best, workspace._replace(pairwise_ranks=ranks)
