"""The exhaustive search for the best subset of a few categories.

Step n of the search evaluates the subset whose bits are the Gray code of n. Consecutive subsets
then differ in one category, so the left child's sums are a prefix sum over the steps. The last
category always goes right, which leaves 2**(n_categories - 1) - 1 steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends import Segment
from jaxcart.kernels.backends.interface import Sums
from jaxcart.kernels.primitives.loops import fori_loop
from jaxcart.kernels.primitives.pytrees import tree_add, tree_subtract, tree_where, tree_zeros_like
from jaxcart.kernels.splitters.node_search import NodeSearch

MAX_EXHAUSTIVE_CATEGORIES = 12  # in a node, which makes at most 2**11 - 1 subsets

# A subset of a node's rows: its size, and the sum of `SplitEvaluator.compute_category_term`.
SubsetSums = tuple[Array, Sums]
GroupReader = Callable[[Array], SubsetSums]  # maps a category's position to its rows' sums


class _BatchStart(NamedTuple):
    """The first step of a batch of consecutive steps."""

    step: Array
    left: SubsetSums  # the left child before that step


class _SubsetSearchState(NamedTuple):
    """The carry of the loop over batches."""

    next_batch: _BatchStart
    best_gain: Array
    last_tied_batch: _BatchStart  # the last batch with a gain that ties with `best_gain`
    tied_step: Array  # in the latest batch, the last step that ties with the earlier best gain


def compute_subset_gain(
    search: NodeSearch, feature: Array, left: SubsetSums, is_member: Callable[[Array], Array]
) -> Array:
    """Return the gain of sending a subset of rows left, or -inf if a limit forbids it.

    The subset has the rows for which `is_member` holds, and `left` is their sum.
    """
    size, sums = left
    candidate = search.config.evaluator.evaluate_subset(search.node_view, sums, size, is_member)
    is_allowed = search.is_left_size_allowed(size)
    return jnp.where(is_allowed, search.get_allowed_gain(candidate, feature), -np.inf)


def _to_gray_code(step: Array) -> Array:
    """Return the subset of `step`, with a bit for each category."""
    return step ^ (step >> 1)


def find_best_subset(
    search: NodeSearch,
    feature: Array,
    categories: Segment,
    read_group: GroupReader,
    get_group_of_row: Callable[[Array], Array],
) -> Array:
    """Return the last subset that ties with the best one, as an int64 with a bit per category.

    `categories` has a position for each category of `feature`, at which `read_group` returns its
    sums. `get_group_of_row` returns the number of a row's category.

    The steps run in batches, with one step at each position of the node's segment, so that the
    parallel backend evaluates a whole batch at once. When the best gain is known, the last batch
    that ties with it runs again to find the step.
    """
    segment, margin = search.segment, search.tie_margin
    # Absolute error scans the node's rows for each subset, so its batches have a single step.
    is_single_step = search.config.evaluator.sorts_targets
    batch_size = jnp.int64(1) if is_single_step else jnp.maximum(segment.size, 1)
    n_steps = (1 << (categories.size - 1)) - 1
    n_batches = lax.div(n_steps + batch_size - 1, batch_size)

    def get_change(step: Array) -> SubsetSums:
        """Return what `step` adds to the left child: one category's sums, or their negation."""
        group = 63 - lax.clz(step & -step)  # the lowest set bit
        sums = read_group(categories.start + group)
        is_added = (_to_gray_code(step) >> group) & 1 == 1
        return tree_where(is_added, sums, tree_subtract(tree_zeros_like(sums), sums))

    def run_batch(batch_index: Array, state: _SubsetSearchState) -> _SubsetSearchState:
        start = tree_where(batch_index < n_batches, state.next_batch, state.last_tied_batch)

        def evaluate_step(step: Array, change: SubsetSums) -> tuple[Array, Array]:
            def is_member(row: Array) -> Array:
                return (_to_gray_code(step) >> get_group_of_row(row)) & 1 == 1

            gain = compute_subset_gain(search, feature, tree_add(start.left, change), is_member)
            return gain, jnp.where(gain >= state.best_gain - margin, step, 0)

        if is_single_step:
            change = get_change(start.step)
            gain, tied_step = evaluate_step(start.step, change)
        else:
            step_offset = start.step - segment.start
            batch = segment.take_prefix(jnp.minimum(batch_size, n_steps + 1 - start.step))
            scan = batch.scan_prefix_sums(
                lambda position: get_change(position + step_offset),
                maximize=lambda position, sums: evaluate_step(position + step_offset, sums),
            )
            change, (gain, tied_step) = scan.total, scan.maximum
        best_gain = jnp.where(gain > state.best_gain, gain, state.best_gain)
        return _SubsetSearchState(
            next_batch=_BatchStart(start.step + batch_size, tree_add(start.left, change)),
            best_gain=best_gain,
            last_tied_batch=tree_where(gain >= best_gain - margin, start, state.last_tied_batch),
            tied_step=tied_step,
        )

    def is_cancelled(state: _SubsetSearchState) -> Array:
        return search.is_cancelled(state.next_batch.step)

    first_batch = _BatchStart(jnp.int64(1), tree_zeros_like(read_group(categories.start)))
    initial = _SubsetSearchState(first_batch, jnp.float64(-np.inf), first_batch, jnp.int64(0))
    n_iterations = n_batches + lax.sign(n_batches)  # one more, to repeat the last tied batch
    final = fori_loop(0, n_iterations, run_batch, initial, is_cancelled if is_single_step else None)
    return _to_gray_code(final.tied_step)
