"""The splitter that sorts each feature once, and keeps it sorted within every node.

At each level, a stable partition of every column repeats the move of the rows to their children.
That takes time proportional to rows × features, however few features the nodes sample.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcart.kernels.primitives.loops import read_element
from jaxcart.kernels.primitives.sort_keys import SortedColumns
from jaxcart.kernels.splitters.interface import KernelConfig
from jaxcart.kernels.splitters.node_search import NodeSearch
from jaxcart.kernels.splitters.sorting.node import CandidateColumn, OrderedRows, SortedNode
from jaxcart.kernels.splitters.sorting.scratch import ScanScratch, get_scratch_policy
from jaxcart.kernels.splitters.sorting.splitter import SortingSplitter
from jaxcart.kernels.state import GrowthState

if TYPE_CHECKING:
    from jaxtyping import Float64, Int32, Int64


class PresortedFeatures(NamedTuple):
    """The read-only tables of `PresortedSplitter`. Feature indices are relative to the block.

    Column i has feature i with its missing values last. The columns with missing values first
    follow, and exist only for the features that have some.
    """

    stride: Int64[Array, ""]  # between two features in `values`
    values: Float64[Array, " value"] | None = None  # (feature, row of X), for random thresholds
    # With missing values: the column of each feature, at 2 × feature + missing_go_to_left.
    column_indices: Int32[Array, " column"] | None = None
    # The other two are for the parallel backend, where a disabled candidate takes as long as any
    # other. They apply only without feature sampling.
    column_features: Int32[Array, " column"] | None = None  # makes candidate i column i
    categorical_candidates: Int64[Array, " categorical"] | None = None  # searched separately


@dataclass(frozen=True)
class PresortedNode(SortedNode[PresortedFeatures]):
    """A node whose rows are already sorted in every column."""

    def get_rank_range(self, scratch: ScanScratch, feature: Array) -> tuple[Array, Array]:
        segment, policy = self.search.segment, get_scratch_policy(self.search.config.backend)
        keys = policy.get_column_keys(self.columns, scratch)
        rows = OrderedRows(feature, keys, self._get_column_offset(feature, 0))
        return rows.get_rank(segment.start), rows.get_rank(segment.stop - 1)

    def order_rows(
        self, scratch: ScanScratch, feature: Array, missing_go_to_left: Array | int
    ) -> tuple[ScanScratch, OrderedRows]:
        search, offset = self.search, self._get_column_offset(feature, missing_go_to_left)
        if not search.config.has_categorical_features:
            return scratch, OrderedRows(feature, self.columns.keys, offset)
        assert scratch.keys is not None
        keys, offset, spare_offset = get_scratch_policy(search.config.backend).stage_column(
            search.segment, self.columns, offset, scratch.keys, search.state.capacity
        )
        return self._reorder_if_categorical(
            scratch._replace(keys=keys), feature, offset, spare_offset
        )

    @property
    def n_candidates(self) -> Array:
        return super().n_candidates if self._column_features is None else self.columns.n_columns

    @property
    def categorical_candidates(self) -> Array | None:
        return self.search.features.tables.categorical_candidates

    def get_candidate(self, first_draw: Array | None, index: Array) -> CandidateColumn:
        if self._column_features is None:
            return super().get_candidate(first_draw, index)
        features = self.search.features
        feature = features.first_feature + read_element(self._column_features, index)
        return CandidateColumn(feature, (index >= features.n_features) * 1, jnp.bool_(True))

    def get_sibling_candidate(self, index: Array, missing_go_to_left: Array) -> Array:
        if self._column_features is None:
            return super().get_sibling_candidate(index, missing_go_to_left)
        return self._get_column(read_element(self._column_features, index), missing_go_to_left)

    @property
    def _column_features(self) -> Array | None:
        """The feature of each column if the candidates are exactly the columns, or else None."""
        if self.search.config.samples_features:
            return None
        return self.search.features.tables.column_features

    def _get_column(self, local_index: Array, missing_go_to_left: Array | int) -> Array:
        """Return a column of the block's feature number `local_index`."""
        column_indices = self.search.features.tables.column_indices
        if column_indices is None:
            return local_index
        return read_element(column_indices, 2 * local_index + missing_go_to_left)

    def _get_column_offset(self, feature: Array, missing_go_to_left: Array | int) -> Array:
        """Return where a column of `feature` starts in `columns.keys`."""
        local_index = feature - self.search.features.first_feature
        return self.columns.get_offset(self._get_column(local_index, missing_go_to_left))


@dataclass(frozen=True)
class PresortedSplitter(SortingSplitter[PresortedFeatures]):
    """Scans columns that stay sorted from level to level. It supports every option and backend."""

    def create_node(
        self, search: NodeSearch[PresortedFeatures], columns: SortedColumns
    ) -> PresortedNode:
        return PresortedNode(search, columns)

    def needs_key_scratch(self, config: KernelConfig) -> bool:
        return config.has_categorical_features

    def update_columns(
        self, config: KernelConfig, state: GrowthState, columns: SortedColumns
    ) -> SortedColumns:
        permutation = state.permutation
        has_frontier = state.counts.n_frontier_nodes > 0
        is_needed = has_frontier & (permutation.n_left < permutation.n_before)
        return config.backend.partition_columns(columns, permutation, is_needed)
