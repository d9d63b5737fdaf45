"""The splitter that sorts each sampled feature in each node.

A sort costs several times as much as the partition of a presorted column, but features that the
node does not sample cost nothing. This is faster if `max_features` is a small fraction of them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcart.kernels.backends import Segment
from jaxcart.kernels.primitives.sort_keys import (
    SortedColumns,
    move_missing_first,
    pack_key,
)
from jaxcart.kernels.splitters.interface import KernelConfig
from jaxcart.kernels.splitters.node_search import NodeSearch
from jaxcart.kernels.splitters.sorting.node import CandidateColumn, OrderedRows, SortedNode
from jaxcart.kernels.splitters.sorting.scratch import ScanScratch
from jaxcart.kernels.splitters.sorting.splitter import SortingSplitter
from jaxcart.kernels.splitters.sparse_rows import SparseRows
from jaxcart.kernels.state import GrowthState

if TYPE_CHECKING:
    from jaxtyping import Float64, Int64, UInt


class RankedFeatures(NamedTuple):
    """The read-only tables of `NodeSortSplitter`: flat (feature of the block, row of X) arrays.

    With `sparse_rows`, which only `SparseSortSplitter` takes, they are by stored entry instead.
    """

    stride: Int64[Array, ""]  # between two features
    values: Float64[Array, " value"] | None  # only with random thresholds
    ranks: UInt[Array, " rank"]  # ordered like the values; MISSING_LAST_RANK for a missing one
    sparse_rows: SparseRows | None = None


def find_rank_range(segment: Segment, get_rank: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Return the lowest and the highest `get_rank(position)` in `segment`."""

    def get_signed_ranks(position: Array) -> tuple[Array, Array]:
        rank = get_rank(position)
        return -rank, rank

    negated_min_rank, max_rank = segment.compute_max(get_signed_ranks)
    return -negated_min_rank, max_rank


@dataclass(frozen=True)
class OnDemandSortedNode(SortedNode[RankedFeatures]):
    """A node that sorts its rows by rank each time that a column is scanned."""

    def get_rank_range(self, scratch: ScanScratch, feature: Array) -> tuple[Array, Array]:
        return find_rank_range(self.search.segment, partial(self._get_rank, feature))

    def should_scan(self, scratch: ScanScratch, candidate: CandidateColumn) -> Array:
        if self.search.config.has_missing_values:
            return super().should_scan(scratch, candidate)
        return candidate.is_enabled  # detecting a constant feature costs as much as sorting it

    def order_rows(
        self, scratch: ScanScratch, feature: Array, missing_go_to_left: Array | int
    ) -> tuple[ScanScratch, OrderedRows]:
        def create_key(row: Array, _: Array) -> Array:
            rank = move_missing_first(self._get_rank(feature, row), missing_go_to_left == 1)
            return pack_key(rank, row)

        assert scratch.keys is not None
        offset, spare_offset = jnp.int64(0), jnp.int64(self.search.state.capacity)
        scratch = scratch._replace(keys=self.search.segment.sort_by_rank(scratch.keys, create_key))
        return self._reorder_if_categorical(scratch, feature, offset, spare_offset)

    def _get_rank(self, feature: Array, row: Array) -> Array:
        """Return the rank of `row` in `feature`."""
        return self.read_table(self.search.features.tables.ranks, feature, row).astype(np.int64)


@dataclass(frozen=True)
class NodeSortSplitter(SortingSplitter[RankedFeatures]):
    """Sorts the candidate features in each node, and keeps no sorted columns between levels."""

    def create_node(
        self, search: NodeSearch[RankedFeatures], columns: SortedColumns
    ) -> OnDemandSortedNode:
        return OnDemandSortedNode(search, columns)

    def needs_key_scratch(self, config: KernelConfig) -> bool:
        return True

    def update_columns(
        self, config: KernelConfig, state: GrowthState, columns: SortedColumns
    ) -> SortedColumns:
        return columns
