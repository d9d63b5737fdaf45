"""The splitter that sorts only the stored entries of a sparse matrix, in each node, on a CPU.

It serves what depth-first growth lacks: absolute error, and categories with many classes.

In a sorted column, the zeros are one run with no threshold inside it. Every split therefore has
only stored entries on one of its sides. One scan from each end of the column up to the zeros
evaluates all the splits, since a gain does not depend on which side is called left. A categorical
feature or a random threshold takes a scan of all the node's rows, if it has an entry there.

`find_best_splits` keeps the gains of only the feature that wins each node, since a table of all
features and nodes would be as large as the dense matrix. `apply_splits` rescans that feature.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends import Segment
from jaxcart.kernels.backends.interface import Sums
from jaxcart.kernels.backends.sequential.backend import PartlyScannedSegment, update_maximum
from jaxcart.kernels.primitives.loops import fori_loop, read_element, write_element
from jaxcart.kernels.primitives.pytrees import tree_where
from jaxcart.kernels.primitives.sort_keys import (
    MISSING_FIRST_RANK,
    MISSING_LAST_RANK,
    SortedColumns,
    get_key_rank,
    get_key_row,
    move_missing_first,
    pack_key,
)
from jaxcart.kernels.splitters.interface import KernelConfig, Splitter, WorkspaceSizes
from jaxcart.kernels.splitters.node_search import NodeSearch
from jaxcart.kernels.splitters.sorting.node import CandidateColumn, OrderedRows
from jaxcart.kernels.splitters.sorting.node_sort import (
    NodeSortSplitter,
    OnDemandSortedNode,
    RankedFeatures,
    find_rank_range,
)
from jaxcart.kernels.splitters.sorting.scratch import ScanScratch, SharedScratchPolicy
from jaxcart.kernels.splitters.sorting.state import BestGain, SortingWorkspace
from jaxcart.kernels.splitters.sorting.threshold_scan import scan_thresholds
from jaxcart.kernels.splitters.sparse_rows import (
    ABSENT_ENTRY,
    NodeColumns,
    SparseRows,
    transpose_rows,
)
from jaxcart.kernels.state import FeatureBlock, GrowthState
from jaxcart.runtime.capacities import MAX_FEATURES


class SparseWorkspace(NamedTuple):
    """The mutable buffers of `SparseSortSplitter`."""

    sorting: SortingWorkspace  # its `gains` are those of each frontier node's winning feature
    columns: NodeColumns
    candidate_gains: Array  # by candidate column, in the node that is being searched


@dataclass(frozen=True)
class _SparseNode(OnDemandSortedNode):
    """A node that looks up every row's value in a sparse matrix, and has one candidate feature.

    That feature takes the place of `first_draw`, here and in `BestGain`.
    """

    @property
    def matrix(self) -> SparseRows:
        """The positions of the stored entries."""
        matrix = self.search.features.tables.sparse_rows
        assert matrix is not None
        return matrix

    @property
    def n_candidates(self) -> Array:
        return jnp.int64(self.search.config.n_columns_per_feature)

    def get_candidate(self, first_draw: Array | None, index: Array) -> CandidateColumn:
        assert first_draw is not None
        missing_go_to_left = index & 1 if self.search.config.has_missing_values else 0
        return CandidateColumn(first_draw, missing_go_to_left, jnp.bool_(True))

    def read_table(self, table: Array, feature: Array, row: Array) -> Array:
        return read_element(table, self.matrix.find_entry(self.search.get_origin(row), feature))


@dataclass(frozen=True)
class _WinnerSplitter(NodeSortSplitter):
    """Applies the best split of the one feature that `BestGain` names for each node."""

    def create_node(
        self, search: NodeSearch[RankedFeatures], columns: SortedColumns
    ) -> _SparseNode:
        return _SparseNode(search, columns)


@dataclass(frozen=True)
class SparseSortSplitter(Splitter[RankedFeatures, SparseWorkspace, BestGain]):
    """Searches the stored entries of each node. It needs one block, and the sequential backend."""

    row_layout = _WinnerSplitter.row_layout

    def allocate_workspace(
        self,
        config: KernelConfig,
        sizes: WorkspaceSizes,
        state: GrowthState,
        columns: SortedColumns | None,
    ) -> tuple[SparseWorkspace, BestGain]:
        sorting, best = _WinnerSplitter().allocate_workspace(config, sizes, state, None)
        workspace = SparseWorkspace(
            sorting,
            NodeColumns.allocate(sizes.n_keys, sizes.n_features),
            jnp.full(sizes.n_features * config.n_columns_per_feature, -np.inf),
        )
        return workspace, best._replace(first_draw=jnp.int32(0))

    def find_best_splits(
        self,
        config: KernelConfig,
        state: GrowthState,
        features: FeatureBlock[RankedFeatures],
        workspace: SparseWorkspace,
        best: BestGain,
    ) -> tuple[SparseWorkspace, BestGain]:
        """Write each frontier node's highest gain to `best`, with the feature that wins it."""
        policy, n_columns = SharedScratchPolicy(), config.n_columns_per_feature

        def search_node(
            segment: Segment, buffers: tuple[SparseWorkspace, BestGain]
        ) -> tuple[SparseWorkspace, BestGain]:
            (sorting, columns, candidate_gains), best = buffers
            node = _SparseNode(NodeSearch.create(config, state, features, segment), sorting.columns)
            columns = transpose_rows(node.matrix, segment, state.rows.origin, columns)
            entries = _NodeEntries.create(node, columns)
            scratch, candidate_gains, gain = replace(segment, index=jnp.int64(0)).fill_gain_table(
                entries.n_features * n_columns,
                entries.find_column_gain,
                policy.acquire_scratch(sorting, state.capacity),
                candidate_gains,
            )
            winner, gains = entries.find_winner(candidate_gains, gain), sorting.gains
            for column in range(n_columns):
                column_gain = read_element(candidate_gains, winner * n_columns + column)
                gains = write_element(gains, segment.index * n_columns + column, column_gain)
            sorting = policy.release_scratch(sorting._replace(gains=gains), scratch)
            result = BestGain(gain, entries.get_feature(winner)[0])
            best = segment.write_record(best, segment.index, result)
            return SparseWorkspace(sorting, columns, candidate_gains), best

        buffers = workspace, best
        return config.backend.for_each_segment(state.frontier_segments, search_node, buffers)

    def apply_splits(
        self,
        config: KernelConfig,
        state: GrowthState,
        workspace: SparseWorkspace,
        features: FeatureBlock[RankedFeatures],
        block_results: Sequence[BestGain],
        min_decrease: Array,
    ) -> tuple[GrowthState, SparseWorkspace]:
        state, sorting = _WinnerSplitter().apply_splits(
            config, state, workspace.sorting, features, block_results, min_decrease
        )
        return state, workspace._replace(sorting=sorting)


class _NodeEntries(NamedTuple):
    """The stored entries of `node`, which are listed in `columns`, and its candidate features."""

    node: _SparseNode
    columns: NodeColumns
    first_draw: Array | None  # see `NodeSearch.get_candidate_feature`

    @classmethod
    def create(cls, node: _SparseNode, columns: NodeColumns) -> _NodeEntries:
        """Return the entries of `node`, with its first varying draw if it samples features."""
        entries = cls(node, columns, None)
        if not node.search.config.samples_features:
            return entries
        first_draw = node.search.find_first_varying_draw(lambda k: entries._inspect_feature(k)[0])
        return entries._replace(first_draw=first_draw)

    @property
    def n_features(self) -> Array:
        """The number of valid indices for `get_feature`."""
        if self.first_draw is None:
            return self.columns.n_features
        return self.node.search.n_candidate_features

    def get_feature(self, index: Array) -> tuple[Array, Array]:
        """Return candidate feature number `index`, and whether the node has to search it."""
        if self.first_draw is None:
            return read_element(self.columns.features, index), jnp.bool_(True)
        return self.node.search.get_candidate_feature(self.first_draw, index)

    def find_column_gain(self, index: Array, scratch: ScanScratch) -> tuple[ScanScratch, Array]:
        """Return the updated `scratch`, and the best gain of candidate column `index`."""
        search, config = self.node.search, self.node.search.config
        missing_go_to_left = index & (config.n_columns_per_feature - 1)
        feature, is_enabled = self.get_feature(index >> (config.n_columns_per_feature - 1))
        is_varying, has_missing_values = self._inspect_feature(feature)
        is_categorical = search.is_categorical(feature)
        should_scan = is_enabled & is_varying & ~search.is_cancelled(index)
        should_scan &= (missing_go_to_left == 0) | has_missing_values & ~is_categorical

        def scan_rows(_: Segment, scratch: ScanScratch) -> tuple[ScanScratch, Array]:
            result = scan_thresholds(
                self.node, scratch, feature, missing_go_to_left, lambda _, gain: gain
            )
            return result.scratch, result.scan.maximum

        def scan_entries(_: Segment, scratch: ScanScratch) -> tuple[ScanScratch, Array]:
            return self._scan_entries(scratch, feature, missing_go_to_left)

        segment, result = search.segment, (scratch, jnp.float64(-np.inf))
        if config.has_random_thresholds:
            return segment.run_if(should_scan, scan_rows, *result)
        if config.has_categorical_features:
            result = segment.run_if(should_scan & is_categorical, scan_rows, *result)
        return segment.run_if(should_scan & ~is_categorical, scan_entries, *result)

    def find_winner(self, candidate_gains: Array, best_gain: Array) -> Array:
        """Return the index of the first feature that has a column tied with `best_gain`."""
        search, shift = self.node.search, self.node.search.config.n_columns_per_feature - 1

        def keep_first(column: Array, first: tuple[Array, Array]) -> tuple[Array, Array]:
            def compare_order(first: tuple[Array, Array]) -> tuple[Array, Array]:
                feature = self.get_feature(index := column >> shift)[0]
                order = search.get_tie_priority(feature) * MAX_FEATURES
                order += feature if self.first_draw is None else index
                return tree_where(order < first[0], (order, index), first)

            is_tied = read_element(candidate_gains, column) >= best_gain - search.tie_margin
            return lax.cond(is_tied, compare_order, lambda first: first, first)

        initial = jnp.int64(MAX_FEATURES**2), jnp.int64(0)
        return fori_loop(0, self.n_features << shift, keep_first, initial)[1]

    def _list_keys(self, feature: Array) -> tuple[Segment, Callable[[Array], Array]]:
        """Return a position for each entry of `feature`, and the function that reads its key."""
        search, (first_item, count) = self.node.search, self.columns.get_item_range(feature)
        start, ranks = search.segment.start, search.features.tables.ranks

        def read_key(position: Array) -> Array:
            item = read_element(self.columns.items, first_item + position - start)
            return pack_key(read_element(ranks, item >> 32), start + get_key_row(item))

        return search.segment.take_prefix(count), read_key

    def _inspect_feature(self, feature: Array) -> tuple[Array, Array]:
        """Return whether `feature` varies in the node, and whether it has missing values there."""
        stored, read_key = self._list_keys(feature)
        min_rank, max_rank = find_rank_range(stored, lambda entry: get_key_rank(read_key(entry)))
        has_zeros = stored.size < self.node.search.segment.size
        is_varying = (stored.size > 0) & (has_zeros | (min_rank != max_rank))
        return is_varying, max_rank == MISSING_LAST_RANK

    def _scan_entries(
        self, scratch: ScanScratch, feature: Array, missing_go_to_left: Array
    ) -> tuple[ScanScratch, Array]:
        """Return the updated `scratch`, and the best gain of one column of a numeric `feature`."""
        search, (stored, read_key) = self.node.search, self._list_keys(feature)

        def create_key(position: Array, _: Array) -> Array:
            key = read_key(position)
            rank = move_missing_first(get_key_rank(key), missing_go_to_left == 1)
            return pack_key(rank, get_key_row(key))

        assert scratch.keys is not None
        rows = OrderedRows(feature, stored.sort_by_rank(scratch.keys, create_key), jnp.int64(0))
        zero_rank = read_element(search.features.tables.ranks, jnp.int64(ABSENT_ENTRY))
        column = _StoredColumn(search, rows, stored, zero_rank.astype(np.int64))
        n_low = stored.compute_sum(lambda p: (rows.get_rank(p) < column.zero_rank).astype(np.int64))
        ends = (n_low == 0).astype(np.int64), 1 + (n_low < stored.size)  # that have entries
        initial = scratch._replace(keys=None, groups=None), jnp.float64(-np.inf)
        updated, gain = fori_loop(*ends, partial(column.scan_end, n_low), initial)
        return scratch._replace(keys=rows.keys, evaluator=updated.evaluator), gain


class _StoredColumn(NamedTuple):
    """One feature's stored entries in the node of `search`, sorted at the positions `stored`."""

    search: NodeSearch[RankedFeatures]
    rows: OrderedRows
    stored: Segment
    zero_rank: Array

    def scan_end(
        self, n_low: Array, end: Array, carry: tuple[ScanScratch, Array]
    ) -> tuple[ScanScratch, Array]:
        """Return the scratch and the best gain in `carry`, updated by one scan up to the zeros.

        If `end` is 0, it ascends through the `n_low` entries that precede the zeros. If it is 1, it
        descends through the others, and so accumulates the right side of each split.
        """
        (scratch, best_gain), search, rows, stored = carry, self.search, self.rows, self.stored
        segment, is_descending = search.segment, end == 1
        n_entries = jnp.where(is_descending, stored.size - n_low, n_low)
        zeros_position = jnp.where(stored.size < segment.size, segment.start + n_entries, -1)

        def get_stored_position(position: Array) -> Array:
            return jnp.where(is_descending, stored.start + stored.stop - 1 - position, position)

        def is_split_position(position: Array) -> Array:
            rank, next_rank = (
                rows.get_rank(get_stored_position(position + step)) for step in (0, 1)
            )
            next_rank = jnp.where(position + 1 == zeros_position, self.zero_rank, next_rank)
            # The feature's other column has the split between missing and non-missing values.
            return (rank != next_rank) & (lax.min(rank, next_rank) != MISSING_FIRST_RANK)

        def compute_gain(position: Array, sums: Sums) -> Array:
            def evaluate_split() -> Array:
                split = spec.evaluate_after(position, sums)

                def get_values() -> tuple[Array, Array]:
                    scanned, other = split.get_values()
                    return tree_where(is_descending, (other, scanned), (scanned, other))

                return search.get_allowed_gain(split._replace(get_values=get_values), rows.feature)

            is_large_enough = position + 1 - segment.start >= search.min_left_size
            is_allowed = is_split_position(position) & is_large_enough
            return lax.cond(is_allowed, evaluate_split, lambda: jnp.float64(-np.inf))

        n_scanned = lax.min(n_entries, search.max_left_size)
        scanned = PartlyScannedSegment(segment.index, segment.start, segment.size, n_scanned)
        spec, evaluator_scratch = search.config.evaluator.create_scan_spec(
            search.replace_segment(scanned).node_view,
            lambda position: rows.get_row(get_stored_position(position)),
            is_split_position,
            scratch.evaluator,
        )
        scan = segment.take_prefix(n_scanned).scan_prefix_sums(
            spec.get_term, grouped_sums=spec.grouped_sums, maximize=compute_gain
        )
        scratch = scratch._replace(evaluator=evaluator_scratch)
        return scratch, update_maximum(scan.maximum, best_gain)
