"""Evaluating the splits at the boundaries between a histogram's bins.

A prefix sum over the bins gives the left child's statistics at each boundary. They are the same
integers that a scan of the sorted rows would have there, so the gains are exact.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxcart.kernels.primitives.loops import (
    fori_loop,
    fori_loop_prefetched,
    read_element,
    write_element,
)
from jaxcart.kernels.primitives.pytrees import tree_add, zero_unless
from jaxcart.kernels.primitives.sort_keys import MISSING_LAST_RANK
from jaxcart.kernels.splitters.histogram.node import (
    BestSplitState,
    BinnedNode,
    BinStatistics,
    Histogram,
    SearchCarry,
    get_row_count,
)
from jaxcart.kernels.splitters.histogram.state import get_feature_index


def list_nonempty_bins(histogram: Histogram, first_code: Array, n_bins: Array) -> Histogram:
    """Return `histogram` with the nonempty bins listed, out of `n_bins` from `first_code` on.

    The list spares the later loops a test for empty bins, a branch that is hard to predict.
    """

    def count_rows(code: Array, _: object) -> Array:
        last_statistic = (histogram.entry_offset + code + 1) * histogram.entries.shape[1] - 1
        return get_row_count((read_element(histogram.entries.ravel(), last_statistic),))

    def append_if_nonempty(
        code: Array, n_rows: Array, carry: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        codes, size = carry
        return write_element(codes, histogram.code_offset + size, code), size + (n_rows > 0)

    initial, stop = (histogram.nonempty_codes, jnp.int64(0)), first_code + n_bins
    codes, size = fori_loop_prefetched(first_code, stop, count_rows, append_if_nonempty, initial, 2)
    return histogram._replace(nonempty_codes=codes, size=size)


def for_each_missing_direction[T](
    node: BinnedNode,
    histogram: Histogram,
    feature: Array,
    body: Callable[[Array, BinStatistics, Array, T], T],
    carry: T,
) -> T:
    """Update `carry` with missing values sent right and, if `feature` has any in `node`, left.

    The call is `body(missing_go_to_left, initial_left, n_bins, carry)`, which should scan the first
    `n_bins` bins of `histogram`. Missing values are in the last bin. If they go left, that bin is
    not scanned and is `initial_left` instead, which is otherwise zero.
    """
    last_bin = histogram.size - 1

    def run_direction(missing_go_to_left: Array, carry: T) -> T:
        initial_left = zero_unless(missing_go_to_left == 1, histogram.read_statistics(last_bin))
        return body(missing_go_to_left, initial_left, histogram.size - missing_go_to_left, carry)

    if not node.search.config.has_missing_values:
        return run_direction(jnp.int64(0), carry)
    max_rank = node.read_max_rank_entry(feature, histogram.get_code(last_bin)) >> 1
    return fori_loop(0, 1 + (max_rank == MISSING_LAST_RANK), run_direction, carry)


def evaluate_bin_boundaries(
    node: BinnedNode, histogram: Histogram, feature_key: Array, carry: SearchCarry
) -> SearchCarry:
    """Evaluate the splits between the bins of `histogram`, and return the updated `carry`.

    This also stores their highest gain, whether allowed or not, in the workspace's
    `boundary_gains`.
    """
    feature = get_feature_index(feature_key)

    def scan_bins(
        missing_go_to_left: Array,
        initial_left: BinStatistics,
        n_bins: Array,
        carry: tuple[BestSplitState, Array],
    ) -> tuple[BestSplitState, Array]:
        def evaluate_boundary(
            index: Array, carry: tuple[BinStatistics, BestSplitState, Array]
        ) -> tuple[BinStatistics, BestSplitState, Array]:
            left, best, max_gain = carry
            left = tree_add(left, histogram.read_statistics(index))
            max_rank_entry = node.read_max_rank_entry(feature, histogram.get_code(index))
            threshold_key = (max_rank_entry & -2) + missing_go_to_left
            best, gain = node.evaluate_split(best, feature_key, threshold_key, left)
            return left, best, lax.select(gain > max_gain, gain, max_gain)

        best, boundary_gains = carry
        initial = initial_left, best, jnp.float64(0)
        _, best, max_gain = fori_loop(0, n_bins - 1, evaluate_boundary, initial)
        index = 2 * histogram.candidate_index + missing_go_to_left
        return best, write_element(boundary_gains, index, max_gain)

    best, workspace = carry
    best, boundary_gains = for_each_missing_direction(
        node, histogram, feature, scan_bins, (best, workspace.boundary_gains)
    )
    return best, workspace._replace(boundary_gains=boundary_gains)
