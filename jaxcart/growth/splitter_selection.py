"""The preconditions and cost models by which `strategy` selects a splitter.

All splitters give the same tree, so only time is at stake:

- "presorted" sorts each feature once, and keeps every column sorted within each node.
- "node_sort" sorts, in each node, only the features that the node samples.
- "histogram" sums the rows by bin, and sorts only the bins that may contain the best split.
- "rank_histogram" grows depth first, and sums the rows of a node by distinct value. With random
  thresholds it needs only a feature's range and one sum.
- "sparse_sort" sorts a node's stored entries, where "rank_histogram" cannot search a sparse matrix.

Costs are in nanoseconds, measured on one CPU core. Only their ratio matters.
"""

import math
from functools import lru_cache

import numpy as np

from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.growth.profile import DatasetProfile
from jaxcart.kernels.criteria import SplitEvaluator
from jaxcart.kernels.splitters.categorical.class_pairs import uses_class_pairs
from jaxcart.kernels.splitters.histogram.best_first import MAX_BEST_FIRST_LEAVES
from jaxcart.kernels.splitters.histogram.bounds import has_gain_bound
from jaxcart.kernels.splitters.histogram.pool import MAX_APPROXIMATE_ROWS
from jaxcart.kernels.splitters.histogram.state import FEATURE_BITS, N_BINS
from jaxcart.runtime.capacities import get_row_capacity

# If nodes sample a smaller fraction of the features, sorting those in each node takes less time
# than partitioning all the presorted columns.
MIN_PRESORTED_FEATURE_FRACTION = 1 / 7

MIN_HISTOGRAM_ROWS = 2**12  # on fewer rows, binning and compilation cost more than histograms save
MAX_HISTOGRAM_CLASSES = 4  # evaluating a bin takes time for every class; a sorted key does not
# Histograms are chosen if their cost is below this fraction of the sorted search's. Of 35 real and
# synthetic cases, none that came under 0.85 was more than 5% slower with histograms.
MAX_COST_RATIO = 0.85
# A single tree must save more, since the histogram kernels take longer to compile and to load.
MAX_SINGLE_TREE_COST_RATIO = 0.7
MAX_SMALL_ELEMENTS = 2**17  # a sorted level of this many values takes less time than a host call
# On a small matrix, fewer rows or trees do not justify loading the histogram splitter's program.
MIN_ASYNC_ROWS, MIN_ASYNC_TREES = 2**7, 2**6
SYNCHRONOUS_TREE_COST = 250_000  # the host's extra work on a tree, in the unit of `estimate_costs`
MAX_DIVIDED_SEARCH_DEPTH = 7  # a deeper level has more nodes than the pool has slots

MIN_DEPTH_FIRST_ROWS = 2**8  # smaller matrices grow in a single call, which costs less
MAX_DEPTH_FIRST_SUMS = 16  # evaluating a bin takes time for every sum
# A row adds only to its own class, so one output may have more, if there are few bins to evaluate.
MAX_DEPTH_FIRST_CLASSES = 2**8
MAX_BIN_TABLE_SUMS = 2**21  # with that many classes; each takes 16 bytes or more
MIN_DEPTH_FIRST_LEAVES = 2**9  # in a tree of few, large nodes, binned histograms are faster
# But batches make up for that in a forest of up to this many rows, if it samples from features of
# few values, or if the features that the root searches have at most this many elements.
MAX_SHALLOW_ROWS, MAX_SHALLOW_ELEMENTS = 2**16, 2**17
# Up to this size, a priority queue saves more than binned histograms do under `max_leaf_nodes`.
MAX_BEST_FIRST_ELEMENTS = 2**20
MAX_RANKS = 2**19  # with more, small nodes spend their time on scanning the bitmap of bins
# If nodes search most features, presorting is faster unless they have few distinct values.
MAX_MEAN_BIN_COUNT = 128
MAX_MEAN_BIN_SUMS = 1536  # the same limit, for the product of the bins and the sums in each

HISTOGRAM_ROW_COST, SORTED_ROW_COST = 9, 13  # for each row and level, whatever the features
SMALL_NODE_ROWS = 2**9  # the rows of a smaller node lie too far apart to share cache lines
MAX_CACHED_ELEMENTS = 2**21  # a larger matrix does not fit in the CPU cache


def should_presort(max_features: int | None, n_features: int) -> bool:
    """Return whether presorting is faster than sorting `max_features` features in each node."""
    return (max_features or n_features) >= MIN_PRESORTED_FEATURE_FRACTION * n_features


def can_grow_depth_first(profile: DatasetProfile, evaluator: SplitEvaluator) -> bool:
    """Return whether the depth-first kernels support `profile` and `evaluator` on one CPU.

    They need a criterion of sums, and lack the search of categories for many classes.
    """
    needs_class_pairs = profile.categorical is not None and uses_class_pairs(evaluator)
    is_on_host = profile.is_sparse or profile.host_matrix is not None
    return is_on_host and not (evaluator.sorts_targets or needs_class_pairs)


def should_grow_depth_first(
    profile: DatasetProfile, params: Hyperparameters, evaluator: SplitEvaluator
) -> bool:
    """Return whether depth-first growth is expected to be the fastest."""
    if profile.is_sparse:
        return True
    if profile.host_matrix is None or not _has_cheap_bins(profile, params, evaluator):
        return False
    if profile.n_rows < MIN_DEPTH_FIRST_ROWS:
        return False
    if params.random_splitter:
        return True
    max_features = params.max_features or profile.n_features
    samples_few_features = 2 * max_features <= profile.n_features
    max_leaves = min(params.get_max_grown_leaves(profile.n_rows), params.max_leaf_nodes or 2**32)
    if params.is_forest_member and profile.n_rows <= MAX_SHALLOW_ROWS:
        is_small = profile.n_rows * max_features <= MAX_SHALLOW_ELEMENTS
        if samples_few_features and (is_small or _has_few_values(profile)):
            return True
        if is_small and max_leaves < MIN_DEPTH_FIRST_LEAVES:
            return True
    if params.max_leaf_nodes and profile.n_rows * profile.n_features <= MAX_BEST_FIRST_ELEMENTS:
        return _has_few_values(profile)
    if max_leaves < MIN_DEPTH_FIRST_LEAVES:
        return False
    if samples_few_features:
        return profile.n_rows <= MAX_RANKS or max(profile.estimated_bin_counts) < N_BINS
    return _has_few_values(profile, evaluator)


def should_rank_instead_of_sort(
    profile: DatasetProfile, params: Hyperparameters, evaluator: SplitEvaluator
) -> bool:
    """Return whether depth-first growth beats sorting in a tree that binning does not suit.

    For shallow trees of eight classes on features of few values, it was 1.3 to 2.5 times as fast.
    """
    is_large = profile.n_rows >= MIN_HISTOGRAM_ROWS
    is_cheap = is_large and _has_cheap_bins(profile, params, evaluator)
    return is_cheap and _has_few_values(profile, evaluator)


def _has_cheap_bins(
    profile: DatasetProfile, params: Hyperparameters, evaluator: SplitEvaluator
) -> bool:
    """Return whether the sums of `evaluator`, one for each output and class, suit rank bins."""
    n_sums = math.prod(evaluator.value_shape)
    if n_sums <= MAX_DEPTH_FIRST_SUMS:
        return True
    has_one_output = evaluator.n_classes is not None and evaluator.n_outputs == 1
    if not has_one_output or n_sums > MAX_DEPTH_FIRST_CLASSES:
        return False
    if params.random_splitter:
        return True
    # One continuous feature needs a bin for each row, however few values the others have.
    is_small = profile.n_rows * n_sums <= MAX_BIN_TABLE_SUMS
    has_small_table = is_small or max(profile.estimated_bin_counts) < N_BINS
    return has_small_table and _has_few_values(profile, evaluator)


def _has_few_values(profile: DatasetProfile, evaluator: SplitEvaluator | None = None) -> bool:
    """Return whether the features of `profile` have few values, for bins of `evaluator`."""
    n_sums = math.prod(evaluator.value_shape) if evaluator else 1
    max_count = min(MAX_MEAN_BIN_COUNT, MAX_MEAN_BIN_SUMS / n_sums)
    return bool(np.mean(profile.estimated_bin_counts) <= max_count)


def can_use_histograms(
    profile: DatasetProfile, params: Hyperparameters, evaluator: SplitEvaluator
) -> bool:
    """Return whether the histogram splitter supports `profile`, `params` and `evaluator`.

    It relies on an upper bound on the gain within a bin. That bound ignores the value bounds of
    monotonic constraints, so under them it would exclude few bins.
    """
    return (
        profile.host_matrix is not None
        and has_gain_bound(evaluator)
        and not (params.random_splitter or (params.monotonic_cst and params.has_value_bounds))
        and profile.n_features < 2**FEATURE_BITS
        and profile.max_category_count <= N_BINS
    )


def can_grow_best_first(params: Hyperparameters) -> bool:
    """Return whether `params` has a `max_leaf_nodes` that `BestFirstSplitter` supports."""
    return params.max_leaf_nodes is not None and params.max_leaf_nodes <= MAX_BEST_FIRST_LEAVES


def should_grow_small_tree_async(
    profile: DatasetProfile, params: Hyperparameters, evaluator: SplitEvaluator, n_trees: int
) -> bool:
    """Return whether boosting `n_trees` on a small matrix should use histograms.

    Only they can grow asynchronously, which saves half of such a round's time. With
    `max_leaf_nodes` it saves far more, since the sorting splitters call the host for each level.
    """
    n_rows, max_leaves = profile.n_rows, params.get_max_grown_leaves(profile.n_rows)
    is_small = n_rows * profile.n_features <= MAX_SMALL_ELEMENTS
    if n_rows < MIN_ASYNC_ROWS or not can_use_histograms(profile, params, evaluator):
        return False
    if params.max_leaf_nodes:
        return is_small and can_grow_best_first(params)
    if n_trees < MIN_ASYNC_TREES or max_leaves > MIN_DEPTH_FIRST_LEAVES:
        return False
    histogram_cost, sorted_cost = _estimate_tree_costs(profile, params, is_reused=True)
    has_few_rows = is_small or n_rows < MIN_HISTOGRAM_ROWS
    return has_few_rows and n_rows * (histogram_cost - sorted_cost) < SYNCHRONOUS_TREE_COST


def should_grow_best_first(
    profile: DatasetProfile, params: Hyperparameters, evaluator: SplitEvaluator, is_reused: bool
) -> bool:
    """Return whether best-first histograms are expected to be the fastest, for one tree at a time.

    They beat depth-first growth by subtraction, which needs all features in every node.
    """
    n_features = profile.n_features
    if not can_grow_best_first(params) or (params.max_features or n_features) < n_features:
        return False
    return should_use_histograms(profile, params, evaluator, is_reused)


def can_divide_search(
    profile: DatasetProfile, params: Hyperparameters, evaluator: SplitEvaluator
) -> bool:
    """Return whether threads can divide the histogram search of a tree by features.

    They search each level twice, so the pool must keep its histograms, and the frontier must be
    small enough for the host to merge their results.
    """
    has_pool = (
        evaluator.n_classes is None
        and get_row_capacity(profile.n_rows) <= MAX_APPROXIMATE_ROWS
        and (params.max_features or profile.n_features) == profile.n_features
    )
    is_shallow = params.get_max_depth(profile.n_rows) <= MAX_DIVIDED_SEARCH_DEPTH
    return has_pool and is_shallow and params.max_leaf_nodes is None


def should_use_histograms(
    profile: DatasetProfile, params: Hyperparameters, evaluator: SplitEvaluator, is_reused: bool
) -> bool:
    """Return whether the histogram splitter is supported and is expected to be the fastest.

    `is_reused` says that many trees share the cost of binning the matrix of `profile`.
    """
    if profile.n_rows < MIN_HISTOGRAM_ROWS or evaluator.value_shape[1] > MAX_HISTOGRAM_CLASSES:
        return False
    if not can_use_histograms(profile, params, evaluator):
        return False
    histogram_cost, sorted_cost = _estimate_tree_costs(profile, params, is_reused)
    max_ratio = MAX_COST_RATIO if is_reused else MAX_SINGLE_TREE_COST_RATIO
    return histogram_cost < max_ratio * sorted_cost


def _estimate_tree_costs(
    profile: DatasetProfile, params: Hyperparameters, is_reused: bool
) -> tuple[float, float]:
    """Return the result of `estimate_costs` for a tree with `params` on the matrix of `profile`."""
    n_rows = profile.n_rows
    return estimate_costs(
        n_rows,
        profile.estimated_bin_counts,
        tuple(profile.has_missing_values.tolist()),
        params.max_features or profile.n_features,
        min(params.get_max_grown_leaves(n_rows), 2 * (params.max_leaf_nodes or n_rows)),
        is_reused,
    )


@lru_cache(16)  # each tree of an ensemble asks again
def estimate_costs(
    n_rows: int,
    bin_counts: tuple[int, ...],
    has_missing_values: tuple[bool, ...],
    max_features: int,
    max_leaves: int,
    is_reused: bool,
) -> tuple[float, float]:
    """Return the cost per row of a balanced tree: with histograms, and with sorted columns.

    `bin_counts` and `has_missing_values` have an entry for each feature. Each node searches
    `max_features` features, and the tree has at most `max_leaves` leaves. The arrays below have
    shape (level, feature), or broadcast to it.
    """
    n_features, n_bins = len(bin_counts), np.array(bin_counts)
    n_directions = 1 + np.array(has_missing_values)  # missing values are tried on both sides
    max_distinct_rows = int(2 ** min(np.log2(n_bins).sum(), 32))
    n_leaves = min(max_leaves, max_distinct_rows)
    n_levels = math.ceil(math.log2(max(2, min(n_leaves, n_rows / 4))))
    node_rows = n_rows / 2.0 ** np.arange(n_levels)[:, None]
    is_small_node = node_rows < SMALL_NODE_ROWS
    # A fully grown tree has many more small nodes than a balanced one.
    level_weights = 1 + 2 * is_small_node[:, 0] * (n_leaves > n_rows / 4)
    exceeds_cache = n_rows * n_features > MAX_CACHED_ELEMENTS
    cache_miss_cost = is_small_node * exceeds_cache * 4.0

    # Every bin is cleared and listed, and a nonempty one is evaluated. Tiny nodes cost less.
    node_cost = 30 + 0.7 * n_bins + 5 * n_directions * np.minimum(n_bins, node_rows)
    bin_cost = np.minimum(node_cost / node_rows, 9 * n_directions)
    # Sampled features are read one by one. Otherwise large nodes get half their sums by histogram
    # subtraction.
    sum_cost = 1.7 if max_features < n_features else np.where(is_small_node, 1.2, 0.6)
    histogram_costs = max_features * (sum_cost + bin_cost + cache_miss_cost).mean(1)

    scan_cost = n_directions * (1.9 + 25 / node_rows)
    if should_presort(max_features, n_features):
        partition_cost = 1 + n_directions.sum()  # 1 ns for each column
        cache_factor = 1.5 if exceeds_cache else 1
        sorted_costs = (partition_cost + max_features * scan_cost.mean(1)) * cache_factor
    else:
        sort_cost = 5 * n_directions
        sorted_costs = (max_features + 1) * (scan_cost + sort_cost + cache_miss_cost).mean(1)

    # Binning a feature with many values takes this much longer than sorting it.
    binning_cost = 0 if is_reused else 3 * np.count_nonzero(n_bins == N_BINS)
    return (
        float((HISTOGRAM_ROW_COST + histogram_costs) @ level_weights + binning_cost),
        float((SORTED_ROW_COST + sorted_costs) @ level_weights),
    )
