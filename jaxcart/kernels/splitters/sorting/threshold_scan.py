"""Evaluating every split of one column in a single pass.

The split *at* a position sends the rows up to and including that position to the left. A prefix sum
over the sorted rows gives the left child's sums at every position, and the criterion computes the
gain from them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends.interface import ScanResult, Sums
from jaxcart.kernels.primitives.pytrees import PyTree
from jaxcart.kernels.primitives.sort_keys import MISSING_FIRST_RANK, MISSING_LAST_RANK
from jaxcart.kernels.splitters.categorical.ordering import get_sampled_side
from jaxcart.kernels.splitters.sorting.node import OrderedRows, SortedNode
from jaxcart.kernels.splitters.sorting.scratch import ScanScratch


class ColumnScan(NamedTuple):
    """The result of `scan_thresholds`."""

    scratch: ScanScratch
    rows: OrderedRows
    scan: ScanResult
    random_threshold: Array | None  # only with random thresholds


def scan_thresholds(
    node: SortedNode,
    scratch: ScanScratch,
    feature: Array,
    missing_go_to_left: Array | int,
    objective: Callable[[Array, Array], PyTree],
    *,
    gains: Array | None = None,
    should_stop: Callable[[Array], Array] | None = None,
) -> ColumnScan:
    """Maximize `objective(position, gain)` over the splits of one column of `feature` in `node`.

    The gain is -inf between equal values, and where a limit forbids the split. If `gains`, shape
    (row capacity,), is passed, the scan's only buffer is that array with the gain at each position.
    The scan may end early once `should_stop` holds for the maximum so far.
    """
    search, config, segment = node.search, node.search.config, node.search.segment
    scratch, rows = node.order_rows(scratch, feature, missing_go_to_left)
    random_position, random_threshold = None, None
    if config.has_random_thresholds:
        random_position, random_threshold = _sample_split(node, scratch, rows, missing_go_to_left)
    min_position = segment.start + search.min_left_size - 1

    def is_split_position(position: Array) -> Array:
        rank = rows.get_rank(position)
        is_split = rank != rows.get_rank(position + 1)
        if config.has_missing_values:
            # The feature's other column has the split between missing and non-missing values.
            is_split &= rank != MISSING_FIRST_RANK
        return is_split if random_position is None else is_split & (position == random_position)

    def compute_gain(position: Array, sums: Sums) -> Array:
        def evaluate_split() -> Array:
            gain = search.get_allowed_gain(spec.evaluate_after(position, sums), feature)
            return lax.select(position >= min_position, gain, -np.inf)

        return lax.cond(is_split_position(position), evaluate_split, lambda: jnp.float64(-np.inf))

    spec, evaluator_scratch = config.evaluator.create_scan_spec(
        search.node_view, rows.get_row, is_split_position, scratch.evaluator
    )
    buffers = () if gains is None else (gains,)
    scan = segment.take_prefix(search.max_left_size).scan_prefix_sums(
        spec.get_term,
        grouped_sums=spec.grouped_sums,
        maximize=lambda position, sums: objective(position, compute_gain(position, sums)),
        write=lambda position, sums: [(position, compute_gain(position, sums)) for _ in buffers],
        buffers=buffers,
        should_stop=should_stop,
    )
    return ColumnScan(scratch._replace(evaluator=evaluator_scratch), rows, scan, random_threshold)


def _find_partition_point(predicate: Callable[[Array], Array], start: Array, stop: Array) -> Array:
    """Return the first position in [`start`, `stop`) where `predicate` is false, or else `stop`.

    This is a binary search, so `predicate` must be false at all later positions too.
    """

    def halve_range(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) >> 1
        is_later = predicate(middle)
        return jnp.where(is_later, middle + 1, bounds[0]), jnp.where(is_later, bounds[1], middle)

    return lax.while_loop(lambda bounds: bounds[0] < bounds[1], halve_range, (start, stop))[0]


def _sample_split(
    node: SortedNode, scratch: ScanScratch, rows: OrderedRows, missing_go_to_left: Array | int
) -> tuple[Array, Array]:
    """Sample a threshold uniformly from the range of the finite values of `rows`.

    Returns the position of the split, and the threshold. The side for missing values is random
    too, and the position is -1 if that side differs from `missing_go_to_left`.
    """
    search, feature = node.search, rows.feature
    segment, values = search.segment, search.features.tables.values
    is_categorical = search.is_categorical(feature)

    def get_value(position: Array) -> Array:
        """Return the feature value, or for a category its random side, as 0.0 or 1.0."""
        row = rows.get_row(position)
        value = node.read_table(values, feature, row)
        if scratch.groups is None:
            return value
        return jnp.where(is_categorical, get_sampled_side(segment, scratch.groups, row), value)

    def goes_left(position: Array) -> Array:
        """Send the lowest value left and the highest right, however the threshold was rounded."""
        rank = rows.get_rank(position)
        return (rank == min_rank) | (rank != max_rank) & (get_value(position) <= threshold)

    # The non-missing values are at positions [start, stop).
    start, stop = segment.start, segment.stop
    if search.config.has_missing_values:
        start = _find_partition_point(
            lambda position: rows.get_rank(position) == MISSING_FIRST_RANK, start, stop
        )
        stop = _find_partition_point(
            lambda position: is_categorical | (rows.get_rank(position) != MISSING_LAST_RANK),
            start,
            stop,
        )
    min_rank, max_rank = rows.get_rank(start), rows.get_rank(stop - 1)
    # An infinite end of the range would put every threshold beyond all the finite values.
    finite_start = _find_partition_point(
        lambda position: get_value(position) == -np.inf,
        start,
        jnp.where(get_value(start) == -np.inf, stop - 1, start),
    )
    finite_stop = _find_partition_point(
        lambda position: get_value(position) < np.inf,
        jnp.where(get_value(stop - 1) == np.inf, finite_start + 1, stop),
        stop,
    )
    threshold = search.sample_threshold(
        feature, get_value(finite_start), get_value(finite_stop - 1)
    )

    has_two_columns = (stop - start < segment.size) & (min_rank != max_rank)
    sampled_side = search.sample_missing_side(feature)
    is_sampled_column = jnp.where(has_two_columns, sampled_side, 0) == missing_go_to_left
    position = _find_partition_point(goes_left, start, stop) - 1
    return jnp.where(is_sampled_column, position, -1), threshold
