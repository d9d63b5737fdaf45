"""A node whose rows can be put in the order of each candidate column.

A numeric feature with missing values has two columns: one with the missing values last, and one
with them first. A split of the first column sends them right and a split of the second sends them
left, so the scan and the criteria need no special case for missing values.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from jax import Array

from jaxcart.kernels.backends import Segment
from jaxcart.kernels.primitives.loops import read_element
from jaxcart.kernels.primitives.sort_keys import (
    MISSING_LAST_RANK,
    SortedColumns,
    get_key_rank,
    get_key_row,
)
from jaxcart.kernels.splitters.categorical.ordering import CategoryGroups, sort_categories
from jaxcart.kernels.splitters.node_search import NodeSearch
from jaxcart.kernels.splitters.sorting.scratch import ScanScratch
from jaxcart.kernels.splitters.sorting.state import SortingTables


class CandidateColumn(NamedTuple):
    """One of the columns that a node considers."""

    feature: Array
    missing_go_to_left: Array | int  # 1 for the column that has the missing values first, else 0
    is_enabled: Array  # whether the feature was sampled, and is in this block


class OrderedRows(NamedTuple):
    """A node's rows in the order of one column. Positions are those of the node's segment."""

    feature: Array
    keys: Array
    offset: Array  # of the column in `keys`

    def get_rank(self, position: Array) -> Array:
        """Return the rank of the feature value at `position`."""
        return get_key_rank(read_element(self.keys, self.offset + position))

    def get_row(self, position: Array) -> Array:
        """Return the index in `GrowthState.rows` of the row at `position`."""
        return get_key_row(read_element(self.keys, self.offset + position))


@dataclass(frozen=True)
class SortedNode[Tables: SortingTables](ABC):
    """A node under a sorting splitter. Subclasses define how its rows get sorted."""

    search: NodeSearch[Tables]
    columns: SortedColumns  # `SortingWorkspace.columns`

    @abstractmethod
    def get_rank_range(self, scratch: ScanScratch, feature: Array) -> tuple[Array, Array]:
        """Return the node's lowest and highest rank of `feature`. Missing values rank highest."""

    @abstractmethod
    def order_rows(
        self, scratch: ScanScratch, feature: Array, missing_go_to_left: Array | int
    ) -> tuple[ScanScratch, OrderedRows]:
        """Return the updated `scratch`, and the rows in the order of a column of `feature`.

        A categorical feature is ordered so that its best subset of categories comes first.
        """

    def replace_segment(self, segment: Segment) -> Self:
        """Return a copy that uses `segment`, such as the one that `Segment.run_if` provides."""
        return replace(self, search=self.search.replace_segment(segment))

    def as_numeric(self) -> Self:
        """Return a copy that traces no code for categorical features."""
        config = replace(self.search.config, has_categorical_features=False)
        return replace(self, search=replace(self.search, config=config))

    @property
    def n_candidates(self) -> Array:
        """The number of valid indices for `get_candidate`."""
        return self.search.n_candidate_features * self.search.config.n_columns_per_feature

    @property
    def categorical_candidates(self) -> Array | None:
        """The indices of the categorical candidates, if they are to be searched separately."""
        return None

    def get_candidate(self, first_draw: Array | None, index: Array) -> CandidateColumn:
        """Return candidate `index`. For `first_draw`, see `NodeSearch.get_candidate_feature`.

        If any feature has missing values, every feature has two consecutive candidates.
        """
        missing_go_to_left: Array | int = 0
        if self.search.config.has_missing_values:
            index, missing_go_to_left = index >> 1, index & 1
        feature, is_enabled = self.search.get_candidate_feature(first_draw, index)
        return CandidateColumn(feature, missing_go_to_left, is_enabled)

    def get_sibling_candidate(self, index: Array, missing_go_to_left: Array) -> Array:
        """Return the candidate that has the feature of `index`, and `missing_go_to_left`."""
        return (index & -2) + missing_go_to_left

    def is_varying(self, scratch: ScanScratch, feature: Array) -> Array:
        """Return whether `feature` has more than one value in the node."""
        min_rank, max_rank = self.get_rank_range(scratch, feature)
        return min_rank != max_rank

    def should_scan(self, scratch: ScanScratch, candidate: CandidateColumn) -> Array:
        """Return whether `candidate` is enabled and may have a split that no other column has."""
        feature, missing_go_to_left, is_enabled = candidate
        min_rank, max_rank = self.get_rank_range(scratch, feature)
        if not self.search.config.has_missing_values:
            return is_enabled & (min_rank != max_rank)
        # In a categorical feature, missing is a category like any other and needs no second column.
        has_two_columns = (max_rank == MISSING_LAST_RANK) & ~self.search.is_categorical(feature)
        return is_enabled & (min_rank != max_rank) & ((missing_go_to_left == 0) | has_two_columns)

    def read_table(self, table: Array, feature: Array, row: Array) -> Array:
        """Return the element for `feature` and `row` of a flat (feature, row of X) `table`."""
        features, origin = self.search.features, self.search.get_origin(row)
        local_index = feature - features.first_feature
        return read_element(table, local_index * features.tables.stride + origin)

    def _reorder_if_categorical(
        self, scratch: ScanScratch, feature: Array, offset: Array, spare_offset: Array
    ) -> tuple[ScanScratch, OrderedRows]:
        """Finish `order_rows`, given the sorted column at `offset` in `scratch.keys`.

        If `feature` is categorical, this writes a reordered copy of the column at `spare_offset`.
        """
        search, keys, groups = self.search, scratch.keys, scratch.groups
        assert keys is not None
        if not search.config.has_categorical_features:
            return scratch, OrderedRows(feature, keys, offset)
        assert groups is not None

        def reorder_categories(
            segment: Segment, buffers: tuple[Array, CategoryGroups]
        ) -> tuple[tuple[Array, CategoryGroups], Array]:
            masked = search.replace_segment(segment)
            return sort_categories(masked, feature, *buffers, offset, spare_offset), spare_offset

        (keys, groups), result_offset = search.segment.run_if(
            search.is_categorical(feature), reorder_categories, (keys, groups), offset
        )
        return scratch._replace(keys=keys, groups=groups), OrderedRows(feature, keys, result_offset)
