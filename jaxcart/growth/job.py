"""What the kernels need to grow one batch of trees: their configuration, sizes and inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxcart.growth.features.layout import BlockLayout
from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.growth.memory_budget import create_parallel_backend
from jaxcart.growth.profile import DatasetProfile
from jaxcart.growth.strategy import GrowthStrategy, SplitterName
from jaxcart.growth.targets import TargetBatch
from jaxcart.kernels.backends import Backend, ParallelBackend, SequentialBackend
from jaxcart.kernels.criteria import SplitEvaluator
from jaxcart.kernels.growth.allocation import GrowthInputs
from jaxcart.kernels.primitives.random import compute_max_feistel_steps
from jaxcart.kernels.primitives.sort_keys import PARTITION_CHUNK_SIZE, SortedColumns
from jaxcart.kernels.splitters import (
    BestFirstSplitter,
    HistogramSplitter,
    NodeSortSplitter,
    PresortedSplitter,
    SparseSortSplitter,
    Splitter,
)
from jaxcart.kernels.splitters.histogram.state import N_BINS
from jaxcart.kernels.splitters.interface import KernelConfig, SearchConfig, WorkspaceSizes
from jaxcart.kernels.state import GrowthLimits
from jaxcart.runtime.arrays import AnyArray, get_array_namespace
from jaxcart.runtime.capacities import (
    get_feature_capacity,
    get_histogram_capacity,
    get_key_capacity,
    get_node_capacity,
    get_row_capacity,
)
from jaxcart.runtime.devices import Device
from jaxcart.runtime.floats import TOLERANCE
from jaxcart.runtime.memory import require_memory
from jaxcart.runtime.threads import divide_range

# Growth on fewer elements takes milliseconds, and handing it to a worker thread takes 0.1 ms.
MAX_SHORT_JOB_ELEMENTS = 2**18
# Sampling a feature retries until it is in range. On an accelerator each retry of a loop waits for
# the host, so the retries are unrolled if at most this many can be needed.
MAX_UNROLLED_SAMPLING_STEPS = 8

SPLITTERS: dict[SplitterName, Splitter] = {
    "presorted": PresortedSplitter(),
    "node_sort": NodeSortSplitter(),
    "sparse_sort": SparseSortSplitter(),
    "histogram": HistogramSplitter(),
}


@dataclass(frozen=True)
class GrowthJob:
    """The static description of a batch of `n_trees` trees. It holds no training data."""

    search_config: SearchConfig
    splitter: SplitterName
    layout: BlockLayout
    params: Hyperparameters
    n_trees: int
    n_subtree_tasks: int = 1
    is_best_first: bool = False
    n_search_threads: int = 1  # that divide the features of the histogram splitter's one block
    n_entries: int = 0  # that a sparse matrix stores

    @classmethod
    def create(
        cls,
        profile: DatasetProfile,
        params: Hyperparameters,
        evaluator: SplitEvaluator,
        strategy: GrowthStrategy,
        device: Device,
    ) -> "GrowthJob":
        """Return the job that follows `strategy`, sized for the memory of `device`."""
        n_rows, n_features, n_trees = profile.n_rows, profile.n_features, strategy.batch_size
        is_presorted = strategy.splitter == "presorted"
        n_blocks, n_search_threads = strategy.n_feature_blocks, 1
        if strategy.splitter == "histogram":
            n_blocks, n_search_threads = 1, n_blocks
        layout = BlockLayout.create(n_rows, profile.has_missing_values, n_blocks, is_presorted)
        row_capacity = get_row_capacity(n_trees * n_rows)
        has_missing_values = bool(profile.has_missing_values.any())
        max_features = params.max_features or n_features
        samples_features = max_features < n_features

        backend: Backend = SequentialBackend()
        n_sampling_steps = None
        if strategy.backend == "parallel":
            n_columns = n_candidates = layout.max_block_columns
            if samples_features or not is_presorted:
                n_candidates = max_features * (1 + has_missing_values)
            backend = create_parallel_backend(
                row_capacity, n_columns, n_candidates, evaluator, device
            )
            max_steps = compute_max_feistel_steps(n_features)
            if samples_features and max_steps <= MAX_UNROLLED_SAMPLING_STEPS:
                n_sampling_steps = max_steps

        max_leaves = n_trees * params.get_max_grown_leaves(n_rows, strategy.is_best_first)
        search_config = SearchConfig(
            backend=backend,
            evaluator=evaluator,
            node_capacity=get_node_capacity(row_capacity, max_leaves),
            has_missing_values=has_missing_values,
            has_categorical_features=profile.categorical is not None,
            samples_features=samples_features,
            has_random_thresholds=params.random_splitter,
            has_monotonic_constraints=params.monotonic_cst is not None,
            has_value_bounds=params.monotonic_cst is not None and params.has_value_bounds,
            n_sampling_steps=n_sampling_steps,
        )
        return cls(
            search_config,
            strategy.splitter,
            layout,
            params,
            n_trees,
            strategy.n_subtree_tasks,
            strategy.is_best_first,
            n_search_threads,
            profile.n_entries,
        )

    @cached_property
    def config(self) -> KernelConfig:
        """The static argument of the level-wise kernels."""
        splitter = BestFirstSplitter() if self.is_best_first else SPLITTERS[self.splitter]
        return KernelConfig(**vars(self.search_config), splitter=splitter)

    @property
    def row_capacity(self) -> int:
        """The length of the buffers that hold the rows of all the trees."""
        return get_row_capacity(self.n_trees * self.layout.n_rows)

    @property
    def is_short(self) -> bool:
        """Whether growth ends too soon for an interrupt to need a worker thread."""
        evaluator = self.search_config.evaluator
        n_elements = self.n_trees * self.layout.n_rows * self.layout.n_features
        is_small = n_elements * evaluator.n_outputs < MAX_SHORT_JOB_ELEMENTS
        return is_small and not (
            evaluator.sorts_targets or self.search_config.has_categorical_features
        )

    @cached_property
    def workspace_sizes(self) -> WorkspaceSizes:
        """The sizes of one block's buffers: for keys, gains by node and column, and bins."""
        config, layout = self.config, self.layout
        if isinstance(config.splitter, HistogramSplitter):
            return WorkspaceSizes(0, 0, get_histogram_capacity(layout.max_block_features))
        if isinstance(config.splitter, SparseSortSplitter):
            return WorkspaceSizes(
                n_keys=get_key_capacity(self.n_entries + 1),
                n_gains=config.node_capacity // 4 * config.n_columns_per_feature,
                n_features=get_feature_capacity(layout.n_features + 1),
            )
        n_keys = layout.get_batch_capacity(self.n_trees) if layout.is_presorted else 0
        if isinstance(config.backend, ParallelBackend):
            return WorkspaceSizes(n_keys, config.backend.n_candidates * self.row_capacity)

        n_searched_features = self.params.max_features or layout.max_block_features
        n_candidates = n_searched_features * config.n_columns_per_feature
        column_length = self.n_trees * layout.n_rows + PARTITION_CHUNK_SIZE
        n_elements = max(n_keys, get_key_capacity(n_candidates * column_length))
        n_gains = n_elements // 2  # a node that is searched has two rows or more
        if self.n_subtree_tasks > 1 and n_elements > 2**19:  # the saving is worth a compilation
            # A task has its fraction of the nodes, and those at both ends of its range.
            n_gains = n_gains // self.n_subtree_tasks + get_feature_capacity(3 * n_candidates)
        # A level has at most node_capacity / 4 nodes to search, and the rows fill at least a
        # quarter of their capacity.
        n_gains = min(n_gains, n_elements * config.node_capacity // self.row_capacity)
        return WorkspaceSizes(n_keys, n_gains)

    def get_offset_ranges(self, targets: TargetBatch) -> list[range]:
        """Return the node offsets that each subtree task covers. See `assemble` for offsets."""
        n_tasks = self.n_subtree_tasks
        if n_tasks == 1:
            return [range(self.n_trees * self.layout.n_rows)]
        return divide_range(int(targets.scaled.n_nonzero_weight_rows[0]), n_tasks)

    def pad_tree_values(self, values: AnyArray) -> AnyArray:
        """Return the (tree,) `values` for the kernels: padded, or a scalar for one tree."""
        if self.n_trees == 1:
            return values[0]
        capacity = min(get_feature_capacity(self.n_trees), self.search_config.node_capacity)
        return get_array_namespace(values).pad(values, (0, capacity - self.n_trees))

    def create_inputs(
        self,
        targets: TargetBatch,
        seeds: AnyArray,
        sorted_y: SortedColumns | None,
        offset_range: range,
    ) -> GrowthInputs:
        """Return the kernels' inputs for the subtree task that covers `offset_range`.

        `seeds` has an entry for each tree. `sorted_y` is needed if the evaluator sorts its targets.
        """
        params, layout, scaled = self.params, self.layout, targets.scaled
        min_samples_split, min_samples_leaf = compute_row_limits(
            (params.min_samples_split, params.min_samples_leaf, params.min_weight_fraction_leaf),
            scaled.n_nonzero_weight_rows,
            is_weighted=scaled.weight is not None,
        )
        # NumPy values stand in for the JAX arrays that the records declare.
        limits: dict[str, Any] = {
            "n_rows": np.int64(layout.n_rows),
            "n_trees": np.int64(self.n_trees),
            "max_depth": np.int64(params.get_max_depth(layout.n_rows)),
            "max_leaves": np.int64(params.max_leaf_nodes or 0) if self.is_best_first else None,
            "min_samples_split": self.pad_tree_values(min_samples_split),
            "min_samples_leaf": self.pad_tree_values(min_samples_leaf),
            "n_features": np.int64(layout.n_features),
            "max_features": np.int64(params.max_features or layout.n_features),
            "shuffle_ties": np.bool_(params.shuffle_ties),
            "offset_start": np.int64(offset_range.start),
            "offset_stop": np.int64(offset_range.stop),
            "min_weight_fraction_leaf": np.float64(params.min_weight_fraction_leaf),
            "l2_fraction": np.float64(params.l2_fraction) if params.l2_fraction else None,
        }
        per_row = scaled.y, scaled.weight, scaled.has_nonzero_weight
        per_tree = map(self.pad_tree_values, (scaled.n_nonzero_weight_rows, seeds))
        return GrowthInputs._make((*per_row, sorted_y, GrowthLimits(**limits), *per_tree))

    def estimate_memory(self, n_devices: int) -> tuple[float, float]:
        """Return the bytes on each of `n_devices` for the prepared features, and for growth."""
        config, layout, evaluator = self.config, self.layout, self.config.evaluator
        n_limbs, n_values = evaluator.n_limbs, math.prod(evaluator.value_shape)
        n_category_sums = n_values * config.has_categorical_features * layout.n_blocks
        node_bytes = 130 + 8 * n_values * (2 + n_limbs)
        row_bytes = 64 + 8 * n_limbs * (6 * evaluator.n_outputs + n_category_sums)
        state_bytes = node_bytes * config.node_capacity + row_bytes * self.row_capacity

        element_bytes = (8 if layout.is_presorted else 4) + 8 * config.has_random_thresholds
        feature_bytes = layout.buffer_capacity * element_bytes
        workspace_bytes = 8 * sum(self.workspace_sizes)
        if isinstance(config.splitter, SparseSortSplitter):
            feature_bytes = (36 + element_bytes) * self.n_entries  # with the temporary arrays
        if isinstance(config.splitter, HistogramSplitter):
            n_histograms = config.splitter.get_pool_capacity(
                self.workspace_sizes.n_histograms, self.row_capacity
            )
            bin_bytes = 8 * (2 + n_limbs * (1 + n_values))
            workspace_bytes = bin_bytes * N_BINS * n_histograms + 24 * self.row_capacity
            feature_bytes = feature_bytes * 7 // 4  # the ranks, and up to three copies of the codes
        blocks_per_device = layout.n_blocks / n_devices
        task_bytes = state_bytes + blocks_per_device * self.n_search_threads * workspace_bytes
        return blocks_per_device * feature_bytes, self.n_subtree_tasks * task_bytes

    def require_memory(self, devices: Sequence[Device], *, include_features: bool) -> None:
        """Raise MemoryError unless growth fits on `devices`, with the features if included."""
        layout, (feature_bytes, growth_bytes) = self.layout, self.estimate_memory(len(devices))
        require_memory(
            growth_bytes + include_features * feature_bytes,
            f"growing a tree on {layout.n_rows:,} rows and {layout.n_features:,} features",
            devices[0],
        )


def compute_row_limits(
    limits: Sequence[AnyArray | float], n_rows: AnyArray, is_weighted: bool
) -> tuple[AnyArray, AnyArray]:
    """Return `min_samples_split` and `min_samples_leaf` as counts, for trees with `n_rows` rows.

    `limits` holds those two, each as a count or a fraction, and `min_weight_fraction_leaf`. Unless
    the trees are weighted, the second count also enforces that fraction.
    """
    xp, (min_split, min_leaf, min_weight_fraction) = get_array_namespace(n_rows), limits
    min_leaf = xp.where(min_leaf < 1, min_leaf * n_rows, min_leaf)
    if not is_weighted:
        min_leaf = xp.maximum(min_leaf, min_weight_fraction * (1 - TOLERANCE) * n_rows)
    min_leaf = xp.ceil(xp.minimum(min_leaf, n_rows))
    min_split = xp.maximum(xp.where(min_split <= 1, min_split * n_rows, min_split), 2 * min_leaf)
    return xp.ceil(xp.minimum(min_split, n_rows + 1)).astype(np.int64), min_leaf.astype(np.int64)
