"""The choice of how a tree grows. Every strategy gives the same tree, so only speed is at stake.

`choose_strategy` makes all the decisions for one batch of trees, and has no side effects. Only the
size of the batch is chosen earlier, by `choose_batch_size`, since a forest needs it to know how
many bootstrap samples to draw.

Each decision has preconditions, which say what the kernels support, and a cost model, which says
what is fastest. Tests and benchmarks replace the cost models with `override_strategy`.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple, TypedDict, Unpack

from jaxcart.growth import batching
from jaxcart.growth.features.binning import BinningConfig, choose_binning
from jaxcart.growth.features.deduplication import MAX_UNIQUE_FRACTION, can_deduplicate
from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.growth.memory_budget import get_memory_budget
from jaxcart.growth.profile import DatasetProfile
from jaxcart.growth.splitter_selection import (
    MAX_DEPTH_FIRST_SUMS,
    MIN_DEPTH_FIRST_ROWS,
    MIN_PRESORTED_FEATURE_FRACTION,
    can_divide_search,
    can_grow_best_first,
    can_grow_depth_first,
    can_use_histograms,
    should_grow_best_first,
    should_grow_depth_first,
    should_grow_small_tree_async,
    should_presort,
    should_rank_instead_of_sort,
    should_use_histograms,
)
from jaxcart.growth.thread_schedule import HISTOGRAM_KEY_COST, ThreadLayout, choose_thread_layout
from jaxcart.kernels.criteria import SplitEvaluator
from jaxcart.kernels.splitters.histogram.state import BYTES_PER_WORD
from jaxcart.runtime.capacities import get_async_node_capacity, get_node_capacity, get_row_capacity
from jaxcart.runtime.devices import Device, is_accelerator

# The (level, row, feature) elements of one kernel call. On a CPU that is some tenths of a second,
# so that an interrupt takes effect promptly.
MAX_CPU_CALL_ELEMENTS = 2**26
MAX_DEVICE_CALL_ELEMENTS = 2**32
MAX_COPIED_KEYS = 2**25  # in the private copies of all subtree tasks together: 256 MiB
# A histogram tree of at most this depth is one task. At depth 3, two tasks took 20% longer.
MAX_UNDIVIDED_HISTOGRAM_DEPTH = 4
# From this size of X, threads may divide the histogram search by features. On two cores that gained
# nothing at 500,000 × 32, and was 1.1 to 1.5 times as fast as subtree tasks at 1,000,000 × 64.
MIN_DIVIDED_SEARCH_ELEMENTS = 2**25
# Below this row count, boosting uses asynchronous growth even if rows could be deduplicated.
# Asynchronous time / deduplicated time: 0.7 to 0.9 at 250,000 rows, 2 at 1,400,000 rows.
MIN_ROWS_FOR_BOOSTING_DEDUPLICATION = 2**19


LEVELWISE_OVERRIDES = {"splitter", "driver", "n_feature_blocks"}

type SplitterName = Literal["presorted", "node_sort", "sparse_sort", "histogram", "rank_histogram"]
type BackendName = Literal["sequential", "parallel"]
type DriverName = Literal["levelwise", "single_call", "async", "traced", "depth_first"]

_logger = logging.getLogger("jaxcart")


class Workload(NamedTuple):
    """What the caller asks of one batch of trees, apart from the hyperparameters."""

    evaluator: SplitEvaluator
    n_trees: int = 1
    is_weighted: bool = False  # some weight is neither 0 nor 1
    has_many_duplicates: bool = False  # in a sample of the rows, with their targets
    is_reused: bool = False  # many trees share the cost of preparing the features
    reports_progress: bool = False  # the host must see each level of the whole tree
    needs_root_gains: bool = False  # the caller reads the gain of every split of the root
    n_async_trees: int = 0  # that the caller can start at once; 0 unless `can_grow_async` holds
    max_async_trees: int = 0  # that it may start in all
    is_traced: bool = False  # growth is part of one JAX program, as in `fit_trees`


class GrowthStrategy(NamedTuple):
    """How one batch of trees grows."""

    splitter: SplitterName  # see `splitter_selection`
    backend: BackendName  # loops for a CPU, or whole-array operations for an accelerator
    # "levelwise" returns to the host every `levels_per_call` levels, and "single_call" only at the
    # end. "async" is a single call that the host does not wait for. "traced" involves no host.
    # "depth_first" grows a node at a time, and goes with the "rank_histogram" splitter.
    driver: DriverName
    is_best_first: bool  # the histogram splitter applies only the splits within `max_leaf_nodes`
    levels_per_call: int
    n_subtree_tasks: int  # see `thread_schedule`
    n_feature_blocks: int
    batch_size: int
    binning: BinningConfig | None  # for the histogram splitter
    # Whether to merge duplicate rows first. If more than `max_unique_fraction` of the rows would
    # remain, the other fields apply. Otherwise a strategy is chosen for the unique rows.
    deduplicate: bool
    max_unique_fraction: float
    # Whether the "async" driver declines a later tree if its targets make deduplication worthwhile.
    rechecks_duplicates: bool


class StrategyOverrides(TypedDict, total=False):
    """Choices that replace the cost models. One that violates a precondition has no effect."""

    splitter: SplitterName
    backend: BackendName
    driver: DriverName
    n_subtree_tasks: int
    n_feature_blocks: int
    batch_size: int
    deduplicate: bool
    max_bins: int  # this and the next four are fields of `BinningConfig`
    max_wide_bins: int
    max_pairwise_rows: int
    min_subtraction_rows: int
    n_sub_bin_rows: int


def choose_strategy(
    profile: DatasetProfile,
    params: Hyperparameters,
    workload: Workload,
    devices: Sequence[Device],
    n_threads: int,
    overrides: StrategyOverrides,
) -> GrowthStrategy:
    """Return how to grow the trees of `workload` on `devices`, with at most `n_threads` threads."""
    backend = choose_backend(devices, overrides)
    is_parallel = backend == "parallel"
    is_on_one_cpu = len(devices) == 1 and not is_parallel
    splitter = _choose_splitter(profile, params, workload, is_on_one_cpu, overrides)
    is_best_first = splitter == "histogram" and _is_best_first(params, workload)
    max_leaves = params.get_max_grown_leaves(profile.n_rows, is_best_first)

    is_deduplicable = (
        workload.n_trees == 1
        and not (is_parallel or workload.is_traced or workload.needs_root_gains)
        and not (profile.is_deduplicated or profile.is_sparse)
        and can_deduplicate(params, workload.is_weighted)
    )
    deduplicate = is_deduplicable and overrides.get("deduplicate", workload.has_many_duplicates)
    prefers_deduplication = overrides.get(
        "deduplicate", profile.n_rows >= MIN_ROWS_FOR_BOOSTING_DEDUPLICATION
    )

    def choose_execution(n_threads: int) -> tuple[ThreadLayout, DriverName]:
        layout = _choose_layout(
            profile, params, workload, splitter, len(devices), n_threads, overrides
        )
        if splitter == "rank_histogram":
            return layout, "depth_first"
        needs_host = (
            is_parallel  # the host moves the trees to smaller buffers
            or _may_fill_category_table(profile, splitter, workload.n_trees * max_leaves)
        )
        return layout, _choose_driver(
            profile, params, workload, layout, is_best_first, needs_host, overrides
        )

    is_async = (
        workload.n_async_trees > 0
        and splitter == "histogram"
        and not (deduplicate and prefers_deduplication)
        and overrides.get("driver", "async") == "async"
    )
    if is_async:
        # Overlapping the kernel with the host's work gains about as much as a second thread.
        layout, driver = choose_execution(max(1, n_threads // max(2, workload.n_async_trees)))
        is_async = driver == "single_call" and layout.n_subtree_tasks == 1
    if not is_async:
        layout, driver = choose_execution(1 if is_parallel else n_threads)

    return GrowthStrategy(
        splitter=splitter,
        backend=backend,
        driver="async" if is_async else driver,
        is_best_first=is_best_first,
        levels_per_call=_choose_levels_per_call(
            profile, params, workload, is_parallel, is_best_first
        ),
        n_subtree_tasks=layout.n_subtree_tasks,
        n_feature_blocks=layout.n_feature_blocks,
        batch_size=workload.n_trees,
        binning=_choose_binning(profile, params, max_leaves, overrides)
        if splitter == "histogram"
        else None,
        deduplicate=deduplicate and not is_async,
        max_unique_fraction=1.0 if overrides.get("deduplicate") else MAX_UNIQUE_FRACTION,
        rechecks_duplicates=is_async and is_deduplicable and prefers_deduplication,
    )


def choose_backend(devices: Sequence[Device], overrides: StrategyOverrides) -> BackendName:
    """Return the backend for `devices`. A CPU can run either, and an accelerator only one."""
    return "parallel" if is_accelerator(devices[0]) else overrides.get("backend", "sequential")


def choose_batch_size(
    profile: DatasetProfile,
    params: Hyperparameters,
    devices: Sequence[Device],
    overrides: StrategyOverrides,
    n_trees: int | None = None,
    is_depth_first: bool = False,
) -> int:
    """Return the maximum number of trees in a batch. On an accelerator this reads the free memory.

    On a CPU, a small total `n_trees` does not justify compiling the batched kernels. Omit it if
    every batch size needs a compilation anyway. `is_depth_first` is `can_batch_depth_first`.
    """
    if profile.is_sparse and not is_depth_first:
        return 1
    if "batch_size" in overrides:
        return overrides["batch_size"]
    if choose_backend(devices, overrides) == "parallel":
        return batching.get_max_device_batch_size(profile, params, get_memory_budget(devices[0]))
    if n_trees is not None and n_trees < batching.MIN_CPU_BATCH_SIZE:
        return 1
    if is_depth_first:
        return batching.get_max_depth_first_batch_size(profile.n_rows)
    return batching.get_max_cpu_batch_size(profile)


def can_batch_depth_first(
    profile: DatasetProfile,
    params: Hyperparameters,
    workload: Workload,
    devices: Sequence[Device],
    overrides: StrategyOverrides,
) -> bool:
    """Return whether each tree of `workload` grows depth first, with few sums in each node."""
    is_on_one_cpu = len(devices) == 1 and choose_backend(devices, overrides) == "sequential"
    splitter = _choose_splitter(profile, params, workload, is_on_one_cpu, overrides)
    n_sums = math.prod(workload.evaluator.value_shape)
    return splitter == "rank_histogram" and n_sums <= MAX_DEPTH_FIRST_SUMS


def can_grow_async(params: Hyperparameters, backend: BackendName) -> bool:
    """Return whether the preconditions of asynchronous growth that need no data hold.

    No host is there between levels, so the kernel itself must apply any `max_leaf_nodes`.
    """
    return backend == "sequential" and (not params.max_leaf_nodes or can_grow_best_first(params))


def _is_best_first(params: Hyperparameters, workload: Workload) -> bool:
    """Return whether the histogram splitter would grow the trees of `workload` best first."""
    return can_grow_best_first(params) and workload.n_trees == 1 and not workload.reports_progress


def _choose_splitter(
    profile: DatasetProfile,
    params: Hyperparameters,
    workload: Workload,
    is_on_one_cpu: bool,
    overrides: StrategyOverrides,
) -> SplitterName:
    """Return the splitter. Histograms need one CPU, and a host that can bin the features."""
    if workload.needs_root_gains:  # only this splitter evaluates every threshold of every feature
        return "presorted"
    requested, evaluator = overrides.get("splitter"), workload.evaluator
    is_host_driven = is_on_one_cpu and not workload.is_traced
    # Depth-first growth has no levels to report, and needs no other driver or division of features.
    is_unconstrained = not (workload.reports_progress or overrides.keys() & LEVELWISE_OVERRIDES)
    supports_depth_first = is_host_driven and can_grow_depth_first(profile, evaluator)
    is_async = is_host_driven and is_unconstrained and workload.n_async_trees > 0
    if is_async and should_grow_small_tree_async(
        profile, params, evaluator, workload.max_async_trees
    ):
        return "histogram"
    if supports_depth_first:
        if profile.is_sparse or requested == "rank_histogram":
            return "rank_histogram"
        is_unconstrained_tree = is_unconstrained and workload.n_trees == 1
        if is_unconstrained_tree and should_grow_best_first(
            profile, params, evaluator, workload.is_reused
        ):
            return "histogram"
        if is_unconstrained and should_grow_depth_first(profile, params, evaluator):
            return "rank_histogram"
    if profile.is_sparse:
        return "sparse_sort"
    if requested == "presorted" or requested == "node_sort":
        return requested
    if is_host_driven:
        if requested == "histogram" and can_use_histograms(profile, params, workload.evaluator):
            return "histogram"
        if should_use_histograms(profile, params, workload.evaluator, workload.is_reused):
            return "histogram"
    if (
        supports_depth_first
        and is_unconstrained
        and should_rank_instead_of_sort(profile, params, evaluator)
    ):
        return "rank_histogram"
    return "presorted" if should_presort(params.max_features, profile.n_features) else "node_sort"


def _choose_binning(
    profile: DatasetProfile, params: Hyperparameters, max_leaves: int, overrides: StrategyOverrides
) -> BinningConfig:
    """Return the result of `choose_binning` for `max_leaves`, with `overrides` applied."""
    samples_features = (params.max_features or profile.n_features) < profile.n_features
    binning = choose_binning(max_leaves, profile.n_rows)
    max_wide_bins = overrides.get("max_wide_bins", binning.max_wide_bins)
    max_pairwise_rows = overrides.get("max_pairwise_rows", binning.max_pairwise_rows)
    min_subtraction_rows = overrides.get("min_subtraction_rows", binning.min_subtraction_rows)
    return BinningConfig(
        is_row_major=binning.is_row_major,
        max_bins=min(overrides.get("max_bins", binning.max_bins), binning.max_bins),
        max_wide_bins=0 if samples_features else max_wide_bins,  # sampling uses 8-bit codes only
        max_pairwise_rows=min(max_pairwise_rows, binning.max_pairwise_rows),
        min_subtraction_rows=max(min_subtraction_rows, max_pairwise_rows + 1),
        n_sub_bin_rows=overrides.get("n_sub_bin_rows", binning.n_sub_bin_rows),
    )


def _choose_layout(
    profile: DatasetProfile,
    params: Hyperparameters,
    workload: Workload,
    splitter: SplitterName,
    n_devices: int,
    n_threads: int,
    overrides: StrategyOverrides,
) -> ThreadLayout:
    """Return how to divide the work among `n_threads` threads and `n_devices` devices."""
    if workload.is_traced:
        return ThreadLayout(1, 1)
    n_rows, n_features = profile.n_rows, profile.n_features
    max_depth, max_features = params.get_max_depth(n_rows), params.max_features or n_features

    # A subtree task sees only its own nodes of one tree, on one device.
    needs_whole_tree = (
        workload.reports_progress or workload.needs_root_gains or params.max_leaf_nodes
    )
    can_divide_tree = not needs_whole_tree and n_devices == 1 and workload.n_trees == 1
    # Ties between feature blocks go to the first block, so a shuffled order needs a single one.
    needs_one_block = params.shuffle_ties or splitter in ("rank_histogram", "sparse_sort")
    is_single_call_requested = overrides.get("driver") in ("single_call", "async")
    max_blocks = 1 if needs_one_block or is_single_call_requested else n_features
    if splitter == "histogram":
        is_large = n_rows * n_features >= MIN_DIVIDED_SEARCH_ELEMENTS
        is_divided = is_large or "n_feature_blocks" in overrides
        if not (
            is_divided
            and workload.n_trees == 1
            and can_divide_search(profile, params, workload.evaluator)
        ):
            max_blocks = 1
        max_blocks = min(max_blocks, -(-n_features // BYTES_PER_WORD))

    n_presorted_columns = 0
    if splitter == "presorted":
        search_cost = n_presorted_columns = n_features + int(profile.has_missing_values.sum())
    elif splitter == "node_sort":
        search_cost = round(max_features * (1 / MIN_PRESORTED_FEATURE_FRACTION))
    elif splitter == "sparse_sort":  # each task lists the root's entries, as if it had columns
        n_presorted_columns = profile.n_entries // n_rows
        search_cost = round((1 + n_presorted_columns) / MIN_PRESORTED_FEATURE_FRACTION)
    elif splitter == "rank_histogram":
        search_cost = max_features
    else:
        search_cost = round(max_features * HISTOGRAM_KEY_COST)
    # A task's other buffers are as large as about 16 columns.
    max_tasks = MAX_COPIED_KEYS // (n_rows * (n_presorted_columns + 16))
    is_shallow = splitter == "histogram" and max_depth <= MAX_UNDIVIDED_HISTOGRAM_DEPTH
    limits = ThreadLayout(max_tasks if can_divide_tree and not is_shallow else 1, max_blocks)

    layout = choose_thread_layout(n_rows, search_cost, max_depth, limits, n_threads)
    n_tasks = overrides.get("n_subtree_tasks", layout.n_subtree_tasks)
    n_blocks = overrides.get("n_feature_blocks", layout.n_feature_blocks)
    return ThreadLayout(
        n_tasks if can_divide_tree else 1, min(max(n_devices, n_blocks), max_blocks)
    )


def _may_fill_category_table(
    profile: DatasetProfile, splitter: SplitterName, max_leaves: int
) -> bool:
    """Return whether the host may have to empty the table of split categories between levels."""
    if profile.categorical is None:
        return False
    row_capacity = get_row_capacity(profile.n_rows)
    return splitter != "histogram" or max_leaves * profile.max_category_count > row_capacity


def _choose_driver(
    profile: DatasetProfile,
    params: Hyperparameters,
    workload: Workload,
    layout: ThreadLayout,
    is_best_first: bool,
    needs_host: bool,
    overrides: StrategyOverrides,
) -> DriverName:
    """Return the synchronous driver for `layout`. With `needs_host`, it acts between levels."""
    if workload.is_traced:
        return "traced"
    needs_host_between_levels = (
        needs_host
        or workload.reports_progress
        or workload.needs_root_gains
        or layout.n_feature_blocks > 1  # the host exchanges the blocks' best gains
    )
    if needs_host_between_levels or overrides.get("driver") == "levelwise":
        return "levelwise"
    if overrides.get("driver") in ("single_call", "async"):
        return "single_call"

    # A single call is a separate program. It is used only for sizes that need their own programs
    # anyway: small matrices, and trees whose node tables are smaller than the row buffers.
    n_rows, max_depth = profile.n_rows, params.get_max_depth(profile.n_rows)
    row_capacity = get_row_capacity(workload.n_trees * n_rows)
    max_leaves = workload.n_trees * params.get_max_grown_leaves(n_rows, is_best_first)
    node_capacity = get_node_capacity(row_capacity, max_leaves)
    if workload.n_async_trees:
        node_capacity = get_async_node_capacity(node_capacity, max_leaves)
    has_few_rows = row_capacity <= get_row_capacity(MIN_DEPTH_FIRST_ROWS)
    is_small = has_few_rows or node_capacity < row_capacity
    # Without the host, only best-first growth stops at `max_leaf_nodes`.
    grows_no_surplus = is_best_first or not params.max_leaf_nodes
    has_own_programs = (is_small and grows_no_surplus) or row_capacity == get_row_capacity(1)
    if is_best_first:  # only the smaller child of a split adds its rows to the histograms
        max_depth = min(max_depth, 2 * max_leaves.bit_length())
    # Boosting, which always uses histograms here, would otherwise have to traverse each tree.
    element_cost = HISTOGRAM_KEY_COST if workload.n_async_trees else 1
    is_short = n_rows * profile.n_features * max_depth * element_cost < MAX_CPU_CALL_ELEMENTS
    return "single_call" if has_own_programs and is_short else "levelwise"


def _choose_levels_per_call(
    profile: DatasetProfile,
    params: Hyperparameters,
    workload: Workload,
    is_parallel: bool,
    is_best_first: bool,
) -> int:
    """Return the maximum number of levels that the "levelwise" driver adds in one kernel call."""
    needs_gain_bound = params.max_leaf_nodes and not is_best_first  # which the host computes
    if needs_gain_bound or workload.reports_progress or workload.needs_root_gains:
        return 1
    max_elements = MAX_DEVICE_CALL_ELEMENTS if is_parallel else MAX_CPU_CALL_ELEMENTS
    return max(1, max_elements // (workload.n_trees * profile.n_rows * profile.n_features))


# The active `override_strategy` contexts, outermost first, each with its list of strategies. This
# is global and not thread-local, because ensembles grow their trees on worker threads.
_contexts: list[tuple[StrategyOverrides, list[GrowthStrategy]]] = []


@contextmanager
def override_strategy(**overrides: Unpack[StrategyOverrides]) -> Iterator[list[GrowthStrategy]]:
    """Apply `overrides` to every thread of this process, for tests and benchmarks.

    Yields a list that receives each strategy used within the context. Contexts may be nested, and
    the innermost takes precedence. `fit_trees` on tracers ignores them: JAX caches its traces.
    """
    if unknown := overrides.keys() - StrategyOverrides.__optional_keys__:
        raise TypeError(
            f"overrides must be among {sorted(StrategyOverrides.__optional_keys__)}; "
            f"got {sorted(unknown)}."
        )
    strategies: list[GrowthStrategy] = []
    _contexts.append((get_overrides() | overrides, strategies))
    try:
        yield strategies
    finally:
        _contexts.pop()


def get_overrides() -> StrategyOverrides:
    """Return the overrides of the active `override_strategy` contexts."""
    return _contexts[-1][0] if _contexts else {}


def record_strategy(strategy: GrowthStrategy, profile: DatasetProfile) -> None:
    """Log `strategy` at DEBUG level, and report it to the active `override_strategy` contexts."""
    _logger.debug(
        "Growing on %d rows and %d features with %s", profile.n_rows, profile.n_features, strategy
    )
    for _, strategies in _contexts:
        strategies.append(strategy)
