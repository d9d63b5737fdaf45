"""Splits on categorical features, in which every category has its own bin.

A set of categories is a bitset of their codes: an int64 array of shape (N_BINS / 64,).
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.primitives.loops import fori_loop, read_element, write_element
from jaxcart.kernels.primitives.pytrees import tree_add, tree_zeros_like, zero_unless
from jaxcart.kernels.splitters.categorical.ordering import CategoryGroups, get_group, order_groups
from jaxcart.kernels.splitters.categorical.subsets import GroupReader, SubsetSums
from jaxcart.kernels.splitters.histogram.node import (
    BestSplitState,
    BinnedNode,
    BinStatistics,
    Histogram,
    SearchCarry,
    get_row_count,
)
from jaxcart.kernels.splitters.histogram.pool import APPROXIMATE_MARGIN, uses_approximate_search
from jaxcart.kernels.splitters.histogram.state import (
    N_BINS,
    BestBinnedSplit,
    SelectedSplit,
    get_feature_index,
)
from jaxcart.kernels.state import CategoryTable


def create_empty_bitset() -> Array:
    """Return the empty set of categories."""
    return jnp.zeros(N_BINS // 64, np.int64)


def has_category(bitset: Array, code: Array) -> Array:
    """Return whether `bitset` contains `code`."""
    return (read_element(bitset, code >> 6) >> (code & 63)) & 1 == 1


def _add_category(bitset: Array, code: Array) -> Array:
    """Return `bitset` with `code` added."""
    return write_element(bitset, code >> 6, read_element(bitset, code >> 6) | 1 << (code & 63))


def pack_category_counts(n_categories: Array, n_left_categories: Array) -> Array:
    """Return an integer that orders one feature's splits in a node by `n_left_categories`."""
    return n_categories * N_BINS + n_left_categories


def _get_category_counts(selected: SelectedSplit) -> tuple[Array, Array]:
    """Return the arguments of `pack_category_counts` for the categorical split `selected`."""
    counts = selected.threshold_key >> 1
    return counts >> N_BINS.bit_length() - 1, counts & N_BINS - 1


def evaluate_category_subsets(
    node: BinnedNode, histogram: Histogram, feature_key: Array, carry: SearchCarry
) -> SearchCarry:
    """Evaluate every prefix of the best order of the categories in `histogram`.

    Returns the updated `carry`. If one of the prefixes is now the selected split, the workspace's
    `left_categories` holds its categories.
    """
    search, (best, workspace) = node.search, carry
    assert workspace.groups is not None and workspace.left_categories is not None

    def read_group(index: Array) -> SubsetSums:
        statistics = histogram.read_statistics(index)
        return get_row_count(statistics), node.to_sums(statistics)

    def evaluate_prefix(
        position: Array, carry: tuple[BestSplitState, BinStatistics]
    ) -> tuple[BestSplitState, BinStatistics]:
        best, left = carry
        left = tree_add(left, histogram.read_statistics(get_group(groups, position)))
        threshold_key = 2 * pack_category_counts(histogram.size, position + 1)
        return node.evaluate_split(best, feature_key, threshold_key, left)[0], left

    def add_left_category(position: Array, bitset: Array) -> Array:
        return _add_category(bitset, histogram.get_code(get_group(groups, position)))

    categories = replace(search.segment, start=jnp.int64(0), size=histogram.size)
    feature = get_feature_index(feature_key)
    groups = order_groups(search, feature, categories, read_group, workspace.groups)
    initial = best, tree_zeros_like(histogram.read_statistics(categories.start))
    best, _ = fori_loop(0, categories.size - 1, evaluate_prefix, initial)
    if uses_approximate_search(search.config, search.state.capacity):
        # A second best gain of +inf makes an approximate search repeat on the node's own scale.
        is_ambiguous = _is_order_ambiguous(node, histogram.size, read_group, groups)
        # So does a best gain near zero, for which `order_groups` may not order by mean.
        assert node.tie_margin is not None
        min_second_best = jnp.where(is_ambiguous, np.inf, node.tie_margin)
        best = best._replace(second_best_gain=lax.max(best.second_best_gain, min_second_best))

    is_selected = best.selected.feature_key == feature_key
    n_left_categories = is_selected * _get_category_counts(best.selected)[1]
    bitset = zero_unless(~is_selected, workspace.left_categories)
    bitset = fori_loop(0, n_left_categories, add_left_category, bitset)
    return best, workspace._replace(groups=groups, left_categories=bitset)


def _is_order_ambiguous(
    node: BinnedNode, n_categories: Array, read_group: GroupReader, groups: CategoryGroups
) -> Array:
    """Return whether another fixed-point scale could give another order than that of `groups`.

    The order is by mean target. A scale moves the mean of a category of weight w by far less than
    `APPROXIMATE_MARGIN` × √(reference cost / w), so the order is certain if the intervals of that
    radius are disjoint.
    """
    search = node.search
    assert node.reference_cost is not None
    unit_radius = APPROXIMATE_MARGIN * jnp.sqrt(node.reference_cost)

    def check_category(position: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        previous_stop, is_ambiguous = carry
        size, sums = read_group(get_group(groups, position))
        weight, (mean,) = search.config.evaluator.compute_category_profile(
            search.node_view, sums, size
        )
        radius = unit_radius / jnp.sqrt(weight)
        return mean + radius, is_ambiguous | ~(mean - radius > previous_stop)

    return fori_loop(0, n_categories, check_category, (jnp.float64(-np.inf), jnp.bool_(False)))[1]


def append_categories(
    node: BinnedNode, best: BestBinnedSplit, categories: CategoryTable, n_categories: Array
) -> tuple[CategoryTable, Array]:
    """Append an entry for each category in `node` of the feature of the split `best`.

    Returns `categories` and its new count. Every row writes an entry after the last one, and only
    the first row of each category advances the count. The loop ends once all have been found.
    """
    segment, left_categories = node.search.segment, best.left_categories
    assert left_categories is not None
    feature = get_feature_index(best.selected.feature_key)
    final_count = n_categories + _get_category_counts(best.selected)[0]

    def visit_row(
        row: Array, carry: tuple[CategoryTable, Array, Array]
    ) -> tuple[CategoryTable, Array, Array]:
        categories, n_categories, seen = carry
        code = node.read_row_code(feature, row)
        entry = node.search.create_category_entry(row, has_category(left_categories, code))
        is_new = (~has_category(seen, code)).astype(np.int64)
        categories = write_element(categories, n_categories, entry)
        return categories, n_categories + is_new, _add_category(seen, code)

    initial = categories, n_categories, create_empty_bitset()
    return fori_loop(
        segment.start, segment.stop, visit_row, initial, lambda carry: carry[1] == final_count
    )[:2]
