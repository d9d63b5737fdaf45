"""The splitter that finds the exact best split from histograms, with no sorted columns.

The host assigns each feature's values to bins, once. In each node, the splitter then:

1. sums the rows' statistics by bin (`build`), or subtracts a sibling's from the parent's (`pool`);
2. evaluates the splits between bins (`bin_boundary_splits`, `categories`);
3. bounds the gain within each bin of several values (`bounds`), and sorts and scans the rows of the
   few bins that may hold a better split (`sub_bins`, `within_bin_splits`);
4. moves the rows to the children (`partition`).

A very small node replaces steps 1 to 3 with `pairwise_splits`. The sums are the integers that a
scan of the sorted rows would produce, the gain formula is the same, and a split is skipped only if
it can neither win nor tie. The tree is therefore the one that the sorting splitters grow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcart.kernels.backends import Segment
from jaxcart.kernels.backends.interface import get_sort_buffer_size
from jaxcart.kernels.backends.sequential.vectorized import VectorizedSegment
from jaxcart.kernels.criteria.evaluator import NodeStatistics, TrainingRows
from jaxcart.kernels.primitives.loops import read_element, run_if, vectorize_short_loops
from jaxcart.kernels.primitives.pytrees import PyTree
from jaxcart.kernels.primitives.sort_keys import SortedColumns
from jaxcart.kernels.splitters.categorical.ordering import allocate_groups
from jaxcart.kernels.splitters.histogram.categories import create_empty_bitset
from jaxcart.kernels.splitters.histogram.node import count_statistics, has_vector_entries
from jaxcart.kernels.splitters.histogram.partition import SplitRecords, partition_node, record_split
from jaxcart.kernels.splitters.histogram.pool import allocate_pool, uses_subtraction
from jaxcart.kernels.splitters.histogram.search import search_node
from jaxcart.kernels.splitters.histogram.state import (
    MAX_PAIRWISE_ROWS,
    N_BINS,
    TILE_SIZE,
    BestBinnedSplit,
    BinnedFeatures,
    HistogramWorkspace,
    SelectedSplit,
)
from jaxcart.kernels.splitters.histogram.sub_bins import get_sub_bin_capacity
from jaxcart.kernels.splitters.interface import KernelConfig, Splitter, WorkspaceSizes
from jaxcart.kernels.splitters.node_search import NodeSearch, update_if
from jaxcart.kernels.splitters.row_layouts import DoubleBufferedRowLayout
from jaxcart.kernels.state import FeatureBlock, GrowthState
from jaxcart.runtime.capacities import get_histogram_pool_capacity

_SplitBuffers = tuple[TrainingRows, SplitRecords]


@dataclass(frozen=True)
class HistogramSplitter(Splitter[BinnedFeatures, HistogramWorkspace, BestBinnedSplit]):
    """Searches histograms of binned features.

    It requires the sequential backend, and an evaluator for which
    `has_gain_bound` holds. It supports neither random thresholds nor value bounds.
    """

    row_layout = DoubleBufferedRowLayout()

    def get_pool_capacity(self, n_histograms: int, row_capacity: int) -> int:
        """Return the number of histograms in the pool, if a node has `n_histograms`."""
        return get_histogram_pool_capacity(n_histograms, row_capacity)

    def get_histogram_shape(
        self, config: KernelConfig, sizes: WorkspaceSizes, row_capacity: int, is_weighted: bool
    ) -> tuple[int, int]:
        """Return the shape of `HistogramWorkspace.histograms` for `config` and `sizes`."""
        n_histograms = sizes.n_histograms
        if uses_subtraction(config, row_capacity):
            n_histograms = self.get_pool_capacity(n_histograms, row_capacity)
        return n_histograms * N_BINS, count_statistics(config.evaluator, is_weighted)

    def initialize_state(self, config: KernelConfig, state: GrowthState) -> GrowthState:
        """Also drop the evaluator's stored row terms, which `build_histograms` computes itself."""
        state = super().initialize_state(config, state)
        return state._replace(work=None) if config.evaluator.prepares_rows else state

    def compute_node_statistics(
        self, config: KernelConfig, segment: Segment, rows: TrainingRows, work: PyTree
    ) -> NodeStatistics:
        """Use vector instructions, which pay off in the large nodes that suit this splitter."""
        vectorized = VectorizedSegment(segment.index, segment.start, segment.size)
        return super().compute_node_statistics(config, vectorized, rows, work)

    def prepare_node(
        self,
        config: KernelConfig,
        segment: Segment,
        rows: TrainingRows,
        work: PyTree,
        context: PyTree,
    ) -> tuple[PyTree, PyTree]:
        """Skip the pass over the rows: `BinnedNode.replace_total` completes the summary later."""
        return work, context

    def allocate_workspace(
        self,
        config: KernelConfig,
        sizes: WorkspaceSizes,
        state: GrowthState,
        columns: SortedColumns | None,
    ) -> tuple[HistogramWorkspace, BestBinnedSplit]:
        n_features, capacity = sizes.n_histograms, state.capacity
        n_entries, n_statistics = self.get_histogram_shape(
            config, sizes, capacity, state.rows.weight is not None
        )
        pool = allocate_pool(config, capacity, read_element(state.frontier, 0), n_statistics)
        has_categories, n_sub_bins = config.has_categorical_features, get_sub_bin_capacity(capacity)
        workspace = HistogramWorkspace(
            feature_keys=jnp.zeros(n_features, np.int64),
            row_statistics=(jnp.zeros(TILE_SIZE, np.int64),) * n_statistics,
            histograms=jnp.zeros((n_entries, n_statistics), np.int64),
            pool=pool,
            nonempty_codes=jnp.zeros(n_features * N_BINS, np.uint16),
            n_nonempty_bins=jnp.zeros(n_features, np.int32),
            boundary_gains=jnp.zeros(2 * n_features),
            pairwise_ranks=jnp.zeros(MAX_PAIRWISE_ROWS, np.int64),
            is_bin_selected=jnp.zeros(N_BINS, np.int8),
            left_statistics=jnp.zeros((n_sub_bins, n_statistics), np.int64),
            is_sub_bin_selected=jnp.zeros(n_sub_bins, np.int8),
            sort_buffer=jnp.zeros(get_sort_buffer_size(capacity), np.uint64),
            groups=allocate_groups(2 * N_BINS, ()) if has_categories else None,
            left_categories=create_empty_bitset() if has_categories else None,
            queue=None,
        )
        selected = SelectedSplit.create_empty()
        return workspace, BestBinnedSplit(jnp.zeros(()), selected, workspace.left_categories)

    def find_best_splits(
        self,
        config: KernelConfig,
        state: GrowthState,
        features: FeatureBlock[BinnedFeatures],
        workspace: HistogramWorkspace,
        best: BestBinnedSplit,
    ) -> tuple[HistogramWorkspace, BestBinnedSplit]:
        def search_segment(
            segment: Segment, buffers: tuple[HistogramWorkspace, BestBinnedSplit]
        ) -> tuple[HistogramWorkspace, BestBinnedSplit]:
            workspace, best = buffers
            search = NodeSearch.create(config, state, features, segment)
            result, workspace = search_node(search, workspace)
            return workspace, segment.write_record(best, segment.index, result)

        segments = state.frontier_segments
        if has_vector_entries(config.evaluator, state.rows.weight is not None):
            zero = vectorize_short_loops(segments.n_segments)
            segments = segments._replace(n_segments=segments.n_segments + zero)
        return config.backend.for_each_segment(segments, search_segment, (workspace, best))

    def apply_splits(
        self,
        config: KernelConfig,
        state: GrowthState,
        workspace: HistogramWorkspace,
        features: FeatureBlock[BinnedFeatures],
        block_results: Sequence[BestBinnedSplit],
        min_decrease: Array,
    ) -> tuple[GrowthState, HistogramWorkspace]:
        def split_segment(segment: Segment, buffers: _SplitBuffers) -> _SplitBuffers:
            def apply_split(_: Segment, buffers: _SplitBuffers) -> _SplitBuffers:
                offset = search.frontier_node.offset
                node_min_decrease = state.limits.select_tree_entries(min_decrease, offset)
                rows, split, is_sufficient = partition_node(
                    search, best, node_min_decrease, buffers[0]
                )
                record = partial(record_split, search, best, split, rows)
                return rows, run_if(is_sufficient, record, buffers[1])

            search = NodeSearch.create(config, state, features, segment)
            best = read_element(block_results[0], segment.index)
            return update_if(segment, best.gain > -np.inf, apply_split, buffers)

        rows, records = config.backend.for_each_segment(
            state.frontier_segments, split_segment, (state.rows, SplitRecords.from_state(state))
        )
        return records.store_in_state(state._replace(rows=rows)), workspace
