"""The base class of the splitters that scan sorted rows.

They find a split in two passes. `find_best_splits` scans every candidate column, and keeps only the
best gain of each. Once the best gain of all blocks is known, `apply_splits` rescans the first
column that ties with it to find the threshold. The first pass thus needs only a running maximum,
and the tie rule is exact however the features are divided among threads and devices.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcart.kernels.backends import Segment
from jaxcart.kernels.backends.interface import get_sort_buffer_size
from jaxcart.kernels.primitives.sort_keys import SortedColumns
from jaxcart.kernels.splitters.categorical.class_pairs import allocate_pair_buffers
from jaxcart.kernels.splitters.categorical.ordering import allocate_groups, get_term_shapes
from jaxcart.kernels.splitters.interface import KernelConfig, Splitter, WorkspaceSizes
from jaxcart.kernels.splitters.node_search import NodeSearch
from jaxcart.kernels.splitters.row_layouts import CompactRowLayout
from jaxcart.kernels.splitters.sorting import select_split
from jaxcart.kernels.splitters.sorting.node import SortedNode
from jaxcart.kernels.splitters.sorting.scratch import ScanScratch, get_scratch_policy
from jaxcart.kernels.splitters.sorting.select_split import SelectionBuffers, SplitOutputs
from jaxcart.kernels.splitters.sorting.state import (
    BestGain,
    SortingTables,
    SortingWorkspace,
    tile_columns,
)
from jaxcart.kernels.splitters.sorting.threshold_scan import scan_thresholds
from jaxcart.kernels.state import FeatureBlock, GrowthState


@dataclass(frozen=True)
class SortingSplitter[Tables: SortingTables](Splitter[Tables, SortingWorkspace, BestGain]):
    """Evaluates every threshold of a feature with one prefix sum over the node's sorted rows."""

    row_layout = CompactRowLayout()

    @abstractmethod
    def create_node(self, search: NodeSearch[Tables], columns: SortedColumns) -> SortedNode[Tables]:
        """Return the object that orders the rows of `search`, given the workspace's `columns`."""

    @abstractmethod
    def needs_key_scratch(self, config: KernelConfig) -> bool:
        """Return whether `SortedNode.order_rows` writes to `ScanScratch.keys` under `config`."""

    @abstractmethod
    def update_columns(
        self, config: KernelConfig, state: GrowthState, columns: SortedColumns
    ) -> SortedColumns:
        """Return the workspace's `columns` for the newest level of `state`."""

    def allocate_workspace(
        self,
        config: KernelConfig,
        sizes: WorkspaceSizes,
        state: GrowthState,
        columns: SortedColumns | None,
    ) -> tuple[SortingWorkspace, BestGain]:
        capacity, groups = state.capacity, None
        if config.has_categorical_features:
            pairs = allocate_pair_buffers(config.evaluator, capacity)
            groups = allocate_groups(capacity, get_term_shapes(config, state), pairs)
        if columns is None:
            sort_buffer = jnp.zeros(get_sort_buffer_size(capacity), np.uint64)
            columns = SortedColumns(sort_buffer, *jnp.zeros(3, int))
        elif state.limits.is_batch:
            columns = tile_columns(columns, state.limits, sizes.n_keys, is_per_tree=False)
        else:
            columns = SortedColumns(*map(jnp.copy, columns))
        evaluator_scratch = config.evaluator.allocate_scratch(config.backend, state.rows)
        workspace = SortingWorkspace(columns, jnp.zeros(sizes.n_gains), evaluator_scratch, groups)
        return workspace, BestGain(jnp.zeros(()), jnp.int32(0) if config.samples_features else None)

    def restore_columns(
        self, workspace: SortingWorkspace, previous: SortingWorkspace
    ) -> SortingWorkspace:
        return workspace._replace(columns=previous.columns)

    def find_best_splits(
        self,
        config: KernelConfig,
        state: GrowthState,
        features: FeatureBlock[Tables],
        workspace: SortingWorkspace,
        best: BestGain,
    ) -> tuple[SortingWorkspace, BestGain]:
        """Fill `workspace.gains`, and write each frontier node's highest gain to `best`."""
        columns = self.update_columns(config, state, workspace.columns)
        workspace = workspace._replace(columns=columns)

        def search_node(
            segment: Segment, buffers: tuple[ScanScratch, Array, BestGain]
        ) -> tuple[ScanScratch, Array, BestGain]:
            scratch, gains, best = buffers
            node = self.create_node(NodeSearch.create(config, state, features, segment), columns)
            scratch, gains, result = _search_node(node, scratch, gains)
            return scratch, gains, segment.write_record(best, segment.index, result)

        buffers = self._acquire_scratch(config, state, workspace), workspace.gains, best
        scratch, gains, best = config.backend.for_each_segment(
            state.frontier_segments, search_node, buffers
        )
        workspace = get_scratch_policy(config.backend).release_scratch(workspace, scratch)
        return workspace._replace(gains=gains), best

    def apply_splits(
        self,
        config: KernelConfig,
        state: GrowthState,
        workspace: SortingWorkspace,
        features: FeatureBlock[Tables],
        block_results: Sequence[BestGain],
        min_decrease: Array,
    ) -> tuple[GrowthState, SortingWorkspace]:
        def split_node(segment: Segment, buffers: SelectionBuffers) -> SelectionBuffers:
            search = NodeSearch.create(config, state, features, segment)
            node = self.create_node(search, workspace.columns)
            node_min_decrease = state.limits.select_tree_entries(
                min_decrease, search.frontier_node.offset
            )
            return select_split.split_if_best(
                node, workspace.gains, block_results, node_min_decrease, buffers
            )

        outputs = SplitOutputs(
            state.nodes.split, state.side, state.categories, state.counts.n_categories
        )
        buffers = SelectionBuffers(self._acquire_scratch(config, state, workspace), outputs)
        scratch, outputs = config.backend.for_each_segment(
            state.frontier_segments, split_node, buffers
        )
        new_state = state._replace(
            nodes=state.nodes._replace(split=outputs.splits),
            side=outputs.sides,
            categories=outputs.categories,
            counts=state.counts._replace(n_categories=outputs.n_categories),
        )
        return new_state, get_scratch_policy(config.backend).release_scratch(workspace, scratch)

    def write_gains(
        self,
        config: KernelConfig,
        state: GrowthState,
        features: FeatureBlock[Tables],
        workspace: SortingWorkspace,
        feature: Array,
        gains: Array,
    ) -> Array:
        """Return `gains`, shape (row capacity,), with the gain of every split on `feature`.

        The gain at a position is for the split after it, with missing values on the right.
        """

        def scan_node(segment: Segment, gains: Array) -> Array:
            search = NodeSearch.create(config, state, features, segment)
            node = self.create_node(search, workspace.columns)
            scratch = self._acquire_scratch(config, state, workspace)
            result = scan_thresholds(node, scratch, feature, 0, lambda *_: (), gains=gains)
            return result.scan.buffers[0]

        return config.backend.for_each_segment(state.frontier_segments, scan_node, gains)

    def _acquire_scratch(
        self, config: KernelConfig, state: GrowthState, workspace: SortingWorkspace
    ) -> ScanScratch:
        """Return the scratch buffers for scanning the columns of `workspace`."""
        if not self.needs_key_scratch(config):
            return ScanScratch(None, workspace.evaluator_scratch, workspace.groups)
        n_keys = state.capacity * (1 + config.has_categorical_features)
        return get_scratch_policy(config.backend).acquire_scratch(workspace, n_keys)


def _search_node(
    node: SortedNode, scratch: ScanScratch, gains: Array
) -> tuple[ScanScratch, Array, BestGain]:
    """Write the best gain of each candidate column of `node` to the table `gains`.

    Returns the updated `scratch` and `gains`, and the node's result.
    """
    search, segment, first_draw = node.search, node.search.segment, None
    if search.config.samples_features:
        first_draw = search.find_first_varying_draw(partial(node.is_varying, scratch))

    def find_column_gain(
        index: Array, scratch: ScanScratch, *, numeric_only: bool = False
    ) -> tuple[ScanScratch, Array]:
        def scan_column(segment: Segment, scratch: ScanScratch) -> tuple[ScanScratch, Array]:
            masked = (node.as_numeric() if numeric_only else node).replace_segment(segment)
            result = scan_thresholds(
                masked, scratch, feature, missing_go_to_left, lambda _, gain: gain
            )
            return result.scratch, result.scan.partial_maximum

        feature, missing_go_to_left, _ = candidate = node.get_candidate(first_draw, index)
        should_scan = node.should_scan(scratch, candidate) & ~search.is_cancelled(index)
        if numeric_only:
            should_scan &= ~search.is_categorical(feature)
        return segment.run_if(should_scan, scan_column, scratch, jnp.float64(-np.inf))

    n_candidates = node.n_candidates
    if node.categorical_candidates is None:
        scratch, gains, gain = segment.fill_gain_table(
            n_candidates, find_column_gain, scratch, gains
        )
        return scratch, gains, BestGain(gain, first_draw)

    # Columns that are scanned in parallel all execute the same operations. A separate pass spares
    # the numeric columns the work of ordering categories.
    _, gains, numeric_gain = segment.fill_gain_table(
        n_candidates,
        partial(find_column_gain, numeric_only=True),
        ScanScratch(None, scratch.evaluator, None),
        gains,
    )
    _, gains, categorical_gain = segment.fill_gain_table(
        n_candidates, find_column_gain, scratch, gains, node.categorical_candidates
    )
    return scratch, gains, BestGain(jnp.maximum(numeric_gain, categorical_gain), first_draw)
