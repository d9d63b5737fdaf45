"""Ordering a node's categories so that the best subset of them comes first.

A splitter can then treat the feature like a numeric one: scanning the new order finds that subset,
under the same limits and tie rule as any other split. The order is one of these:

| Case | Order | Optimal |
| --- | --- | --- |
| Regression or two classes, with one output and no limits | By mean target | Yes |
| Otherwise, up to `MAX_EXHAUSTIVE_CATEGORIES` | The best of all subsets first | Yes |
| Otherwise | By mean target, or along the targets' principal axis | No |
| Random thresholds | A random subset first | |

A *group* is the set of the node's rows that have one category. Arrays by group reuse the positions
of the node's segment: group g is stored at position `segment.start + g`. The parameter `categories`
is always the segment of those positions.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcart.kernels.backends import Segment
from jaxcart.kernels.backends.interface import Sums, Write, get_sort_buffer_size
from jaxcart.kernels.criteria.class_counts import ClassCountEvaluator
from jaxcart.kernels.criteria.evaluator import NodeView
from jaxcart.kernels.primitives import random
from jaxcart.kernels.primitives.loops import DISCARD_INDEX, fori_loop, read_element
from jaxcart.kernels.primitives.pytrees import allocate_buffers, tree_add, zero_unless
from jaxcart.kernels.primitives.sort_keys import (
    get_key_rank,
    get_key_row,
    pack_key,
    to_sortable_bits,
)
from jaxcart.kernels.splitters.categorical.class_pairs import (
    ClassPairBuffers,
    ClassPairTable,
    read_increment,
)
from jaxcart.kernels.splitters.categorical.principal_axis import compute_principal_axis
from jaxcart.kernels.splitters.categorical.subsets import (
    MAX_EXHAUSTIVE_CATEGORIES,
    GroupReader,
    SubsetSums,
    compute_subset_gain,
    find_best_subset,
)
from jaxcart.kernels.splitters.interface import KernelConfig
from jaxcart.kernels.splitters.node_search import NodeSearch
from jaxcart.kernels.state import GrowthState

# Random sides for this many categories are the bits of one integer that is neither all zeros nor
# all ones. Independent sides for so many would all be equal only twice in a million draws.
MAX_JOINTLY_SAMPLED_SIDES = 20

GroupScorer = Callable[[Array], Array]  # maps a group's position to the float that it is sorted by


class CategoryGroups(NamedTuple):
    """The scratch buffers for ordering categories. Each has at least one element per row."""

    cumulative_sums: SubsetSums  # by group: over the rows up to the group's end
    group_of_row: Array
    score: Array  # by group
    order: Array  # a sort buffer, whose keys end up with the groups' positions in their row field
    shift: Array  # by group: how many positions its rows move
    pairs: ClassPairBuffers | None  # only with many classes


def get_term_shapes(config: KernelConfig, state: GrowthState) -> Sums:
    """Return the shapes and dtypes of `SplitEvaluator.compute_category_term` for `state`."""

    def sum_terms(segment: Segment) -> Sums:
        node = NodeView(segment, state.rows, state.work, read_element(state.frontier.summary, 0))
        return segment.compute_sum(partial(config.evaluator.compute_category_term, node))

    return jax.eval_shape(
        lambda: config.backend.run_on_range(jnp.int64(0), state.capacity, sum_terms)
    )


def allocate_groups(
    capacity: int, term_shapes: Sums, pairs: ClassPairBuffers | None = None
) -> CategoryGroups:
    """Return zeroed buffers for `capacity` rows, with sums of the shapes `term_shapes`."""
    index = jnp.int32(0)
    cumulative_sums, group_of_row, score, shift = allocate_buffers(
        capacity, ((index, term_shapes), index, jnp.zeros(()), index)
    )
    order = jnp.zeros(get_sort_buffer_size(capacity), np.uint64)
    return CategoryGroups(cumulative_sums, group_of_row, score, order, shift, pairs)


def sort_categories(
    search: NodeSearch,
    feature: Array,
    keys: Array,
    groups: CategoryGroups,
    source_offset: Array,
    target_offset: Array,
) -> tuple[Array, CategoryGroups]:
    """Copy the node's part of a sorted column within `keys`, with its groups in the best order.

    The column of `feature` starts at `source_offset`, and the copy at `target_offset`. Returns the
    updated `keys` and `groups`.
    """
    segment = search.segment
    groups, categories = _find_groups(
        search, lambda position: read_element(keys, source_offset + position), groups
    )
    mean_scorer = None
    if groups.pairs is not None and not search.config.has_random_thresholds:
        groups, mean_scorer = _create_class_pair_scorer(search, categories, groups, groups.pairs)
    read_group = partial(read_increment, groups.cumulative_sums, segment.start)
    groups = order_groups(search, feature, categories, read_group, groups, mean_scorer)
    cumulative_sizes = groups.cumulative_sums[0]

    def get_group_size(position: Array) -> Array:
        return read_increment(cumulative_sizes, segment.start, get_group(groups, position))

    def write_shift(position: Array, new_stop: Array) -> list[Write]:
        group = get_group(groups, position)
        return [(group, new_stop - read_element(cumulative_sizes, group))]

    scan = categories.scan_prefix_sums(get_group_size, write=write_shift, buffers=[groups.shift])
    (shift,) = scan.buffers

    def move_key(key: Array, position: Array) -> tuple[Array, Array]:
        group = segment.start + read_element(groups.group_of_row, get_key_row(key))
        return target_offset + position + read_element(shift, group), key

    return segment.copy_entries(keys, source_offset, move_key), groups._replace(shift=shift)


def order_groups(
    search: NodeSearch,
    feature: Array,
    categories: Segment,
    read_group: GroupReader,
    groups: CategoryGroups,
    mean_scorer: GroupScorer | None = None,
) -> CategoryGroups:
    """Return `groups` with the order of the `categories` of `feature`, which `get_group` reads.

    `mean_scorer` overrides the order that applies when the subsets are not searched exhaustively.
    """
    if search.config.has_random_thresholds:
        return _sort_groups(categories, groups, _sample_category_sides(search, feature, categories))
    # Both methods are traced, and the one that does not apply gets a segment with no work.
    is_exhaustive = _is_exhaustive(search, categories)
    get_group_of_row = partial(read_element, groups.group_of_row)
    sorted_categories = categories.take_prefix(jnp.where(is_exhaustive, 0, categories.size))
    get_mean = mean_scorer or _create_profile_scorer(
        search, sorted_categories, read_group, get_group_of_row
    )
    searched_categories = categories.take_prefix(jnp.where(is_exhaustive, categories.size, 1))
    subset = find_best_subset(search, feature, searched_categories, read_group, get_group_of_row)

    def get_score(position: Array) -> Array:
        is_right = 1.0 - ((subset >> (position - categories.start)) & 1)
        return jnp.where(is_exhaustive, is_right, get_mean(position))

    groups = _sort_groups(categories, groups, get_score)
    if search.config.evaluator.needs_positive_sides:
        scorer = _create_positive_sides_scorer(
            search, feature, categories, read_group, groups, get_score
        )
        groups = _sort_groups(categories, groups, scorer)
    return groups


def get_group(groups: CategoryGroups, position: Array) -> Array:
    """Return the original position of the group that `order_groups` put at `position`."""
    return get_key_row(read_element(groups.order, position))


def get_sampled_side(segment: Segment, groups: CategoryGroups, row: Array) -> Array:
    """Return 0.0 if the category of `row` goes left, and 1.0 if it goes right.

    This is valid after `sort_categories` has run on `segment` with random thresholds.
    """
    return read_element(groups.score, segment.start + read_element(groups.group_of_row, row))


def _find_groups(
    search: NodeSearch, get_key: Callable[[Array], Array], groups: CategoryGroups
) -> tuple[CategoryGroups, Segment]:
    """Find the runs of equal rank in the sorted keys that `get_key` returns by position.

    Returns `groups` with `cumulative_sums` and `group_of_row` filled, and the groups' segment.
    """
    segment, config = search.segment, search.config
    needs_sums = groups.pairs is None and not config.has_random_thresholds

    def is_group_end(position: Array) -> Array:
        is_rank_end = get_key_rank(get_key(position)) != get_key_rank(get_key(position + 1))
        return (is_rank_end | (position == segment.stop - 1)).astype(np.int64)

    def get_term(position: Array) -> tuple[Array, Sums]:
        row, is_end = get_key_row(get_key(position)), is_group_end(position)
        if not needs_sums:
            return is_end, ()
        return is_end, config.evaluator.compute_category_term(search.node_view, row)

    def write_group(position: Array, cumulative: tuple[Array, Sums]) -> list[Write]:
        n_ended_groups, sums = cumulative
        group = n_ended_groups - is_group_end(position)
        index = jnp.where(is_group_end(position), segment.start + group, DISCARD_INDEX)
        return [
            (index, (position + 1 - segment.start, sums)),
            (get_key_row(get_key(position)), group),
        ]

    sizes, sums = groups.cumulative_sums
    buffers = (sizes, sums if needs_sums else ()), groups.group_of_row
    scan = segment.scan_prefix_sums(get_term, write=write_group, buffers=buffers)
    (sizes, new_sums), group_of_row = scan.buffers
    groups = groups._replace(
        cumulative_sums=(sizes, new_sums if needs_sums else sums), group_of_row=group_of_row
    )
    return groups, segment.take_prefix(scan.total[0])


def _sort_positions(segment: Segment, buffer: Array, get_bits: Callable[[Array], Array]) -> Array:
    """Fill the sort `buffer` with the positions of `segment`, in order of the uint64 `get_bits`.

    A sort key has only 32 bits of rank, so this sorts stably by the low half and then the high one.
    """

    def sort_by_half(half: Array, buffer: Array) -> Array:
        def create_key(position: Array, previous_key: Array) -> Array:
            position = jnp.where(half == 0, position, get_key_row(previous_key))
            bits = get_bits(position)
            return pack_key(jnp.where(half == 0, get_key_row(bits), get_key_rank(bits)), position)

        return segment.sort_by_rank(buffer, create_key)

    return fori_loop(0, 2, sort_by_half, buffer)


def _sort_groups(
    categories: Segment, groups: CategoryGroups, get_score: GroupScorer
) -> CategoryGroups:
    """Return `groups` with the scores from `get_score`, and with `order` ascending by score."""
    score = categories.write_entries(groups.score, lambda position: (position, get_score(position)))
    order = _sort_positions(
        categories, groups.order, lambda position: to_sortable_bits(read_element(score, position))
    )
    return groups._replace(score=score, order=order)


def _is_orderable(search: NodeSearch) -> bool:
    """Return whether, without limits, the order by mean target contains the best subset."""
    return search.config.evaluator.orderable and search.config.evaluator.n_outputs == 1


def _is_exhaustive(search: NodeSearch, categories: Segment) -> Array:
    """Return whether to try all subsets: there are few `categories`, and no order is optimal."""
    is_small = categories.size <= MAX_EXHAUSTIVE_CATEGORIES
    return is_small & (search.has_split_limits | (not _is_orderable(search)))


def _sample_category_sides(search: NodeSearch, feature: Array, categories: Segment) -> GroupScorer:
    """Return scores of 0.0 (left) or 1.0 (right): uniformly random, but never all equal."""
    stream = random.CATEGORY_ORDER_STREAM
    seed = random.hash_seed(search.frontier_node.seed, stream, feature)
    n_patterns = (1 << jnp.minimum(categories.size, MAX_JOINTLY_SAMPLED_SIDES)) - 2
    pattern = 1 + random.sample_integer(n_patterns, seed, stream, 0)

    def get_side(position: Array) -> Array:
        group = position - categories.start
        independent_side = random.sample_integer(2, seed, stream, group)
        is_in_pattern = group < MAX_JOINTLY_SAMPLED_SIDES
        return jnp.where(is_in_pattern, (pattern >> group) & 1, independent_side).astype(float)

    return get_side


def _create_profile_scorer(
    search: NodeSearch,
    categories: Segment,
    read_group: GroupReader,
    get_group_of_row: Callable[[Array], Array],
) -> GroupScorer:
    """Return scores that order the `categories` by mean target.

    A group's *profile* is the difference between its mean target and the node's. With several
    classes or outputs it is a vector, and the score is its projection on the principal axis.
    """
    evaluator = search.config.evaluator

    def get_profile(position: Array) -> tuple[Array, Array]:
        size, sums = read_group(position)
        return evaluator.compute_category_profile(search.node_view, sums, size)

    def compute_one_vs_rest_gain(position: Array) -> Array:
        (size, sums), group = read_group(position), position - categories.start
        return evaluator.evaluate_subset(
            search.node_view, sums, size, lambda row: get_group_of_row(row) == group
        ).gain

    is_scalar = len(get_profile(categories.start)[1]) == 1
    axis = jnp.ones(1) if is_scalar else compute_principal_axis(categories, get_profile)
    if _is_orderable(search):
        # If no category differs from the node, all scores are 0, so rounding cannot order them.
        max_gain = categories.compute_max(compute_one_vs_rest_gain)
        axis *= max_gain * categories.size > search.tie_margin
    return lambda position: (get_profile(position)[1] * axis).sum()


def _create_class_pair_scorer(
    search: NodeSearch, categories: Segment, groups: CategoryGroups, pairs: ClassPairBuffers
) -> tuple[CategoryGroups, GroupScorer]:
    """Return the updated `groups`, and the scores of `_create_profile_scorer` for many classes.

    The dense sums by class in `groups` are filled only if an exhaustive search needs them.
    """
    evaluator, node = search.config.evaluator, search.node_view
    assert isinstance(evaluator, ClassCountEvaluator)
    get_group_of_row = partial(read_element, groups.group_of_row)
    sorted_rows = _sort_positions(
        search.segment,
        groups.order,
        lambda row: pack_key(get_group_of_row(row), read_element(node.rows.y, row)),
    )
    table = ClassPairTable.create(
        evaluator,
        node,
        pairs,
        lambda position: get_key_row(read_element(sorted_rows, position)),
        get_group_of_row,
    )
    n_searched = jnp.where(_is_exhaustive(search, categories), categories.size, 0)
    sizes, sums = groups.cumulative_sums
    sums = table.write_cumulative_sums(sums, n_searched)
    projected = table.segment.take_prefix(jnp.where(n_searched > 0, 0, table.segment.size))
    pairs, scorer = table._replace(segment=projected).project_on_principal_axis()
    return groups._replace(cumulative_sums=(sizes, sums), order=sorted_rows, pairs=pairs), scorer


def _create_positive_sides_scorer(
    search: NodeSearch,
    feature: Array,
    categories: Segment,
    read_group: GroupReader,
    groups: CategoryGroups,
    get_previous_score: GroupScorer,
) -> GroupScorer:
    """Return scores whose order has the best subset when each child needs a positive target.

    Poisson deviance forbids a child whose targets are all zero. The best subset is then either a
    prefix of the order in `groups`, which came from `get_previous_score`, or the union of all the
    zero-target categories with one other category.
    """

    def is_member(row: Array) -> Array:
        return jnp.bool_(False)  # unused: this criterion needs only the sums

    def compute_gain(subset: SubsetSums) -> Array:
        return compute_subset_gain(search, feature, subset, is_member)

    def has_zero_targets(position: Array) -> Array:
        size, sums = read_group(position)
        candidate = search.config.evaluator.evaluate_subset(search.node_view, sums, size, is_member)
        return candidate.gain == -np.inf

    def compute_union_gain(position: Array) -> Array:
        is_zero = has_zero_targets(position)
        return jnp.where(is_zero, -np.inf, compute_gain(tree_add(zero_sums, read_group(position))))

    def get_terms(position: Array) -> tuple[SubsetSums, SubsetSums]:
        ordered_group = read_group(get_group(groups, position))
        return ordered_group, zero_unless(has_zero_targets(position), read_group(position))

    scan = categories.scan_prefix_sums(get_terms, maximize=lambda _, sums: compute_gain(sums[0]))
    zero_sums, best_prefix_gain = scan.total[1], scan.maximum
    min_union_gain = categories.compute_max(compute_union_gain) - search.tie_margin
    added_group = categories.compute_max(
        lambda position: jnp.where(compute_union_gain(position) >= min_union_gain, position, -1)
    )

    def get_score(position: Array) -> Array:
        is_right = 1.0 - (has_zero_targets(position) | (position == added_group))
        return jnp.where(min_union_gain > best_prefix_gain, is_right, get_previous_score(position))

    return get_score
