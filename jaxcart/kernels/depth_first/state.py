"""The configuration and the buffers of depth-first growth."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax import Array

from jaxcart.kernels.criteria.evaluator import TrainingRows
from jaxcart.kernels.depth_first.queues import Heap, Stack
from jaxcart.kernels.depth_first.terms import RowTerms
from jaxcart.kernels.splitters.categorical.ordering import CategoryGroups
from jaxcart.kernels.splitters.interface import SearchConfig
from jaxcart.kernels.splitters.sparse_rows import NodeColumns
from jaxcart.kernels.state import CategoryTable, NodeLocation, NodeTable

if TYPE_CHECKING:
    from jaxtyping import Float64, Int8, Int32, Int64, Integer, UInt64


@dataclass(frozen=True, kw_only=True)
class DepthFirstConfig(SearchConfig):
    """The static argument of the depth-first kernels. Each distinct value needs a compilation."""

    row_capacity: int  # of one tree, with room for the last chunk
    code_capacity: int  # a power of two, at least the number of ranks of any feature
    feature_capacity: int
    float_code_dtype: type[np.signedinteger] | None  # None if all the codes are ranks
    is_sparse: bool
    entry_capacity: int = 0  # of a sparse matrix
    is_best_first: bool  # whether `max_leaf_nodes` is set

    @property
    def is_vectorized(self) -> bool:
        """Whether chunks take SIMD instructions. Histograms of more sums are faster unrolled."""
        n_outputs, n_values = self.evaluator.value_shape
        has_blocks = self.float_code_dtype is not None and not self.is_sparse
        return n_outputs == 1 and (n_values <= 2 or has_blocks)


def drop_levelwise_fields(location: NodeLocation) -> NodeLocation:
    """Return `location` with None for the fields that only level-wise growth reads."""
    return NodeLocation._make((None, None, location.size, location.offset, None))


class PendingNode(NamedTuple):
    """A node that has its rows, and waits for its statistics and its split."""

    start: Int32[Array, " pending"]
    size: Int32[Array, " pending"]
    depth: Int32[Array, " pending"]
    seed: UInt64[Array, " pending"]
    bounds: tuple[Float64[Array, " pending"], Float64[Array, " pending"]] | None  # see `NodeTable`


class BinList(NamedTuple):
    """The nonempty bins of one feature in one node, in the order in which they are scanned."""

    code: Int32[Array, " code"]
    cumulative_sums: Int64[Array, "code group word"]  # of the bins up to and including this one


class CategoryScratch(NamedTuple):
    """The buffers that only categorical features need."""

    groups: CategoryGroups
    reordered_bins: BinList
    # The categories of the selected split, and by code whether each goes right.
    selected_codes: Int32[Array, " code"]
    goes_right: Int8[Array, " code"]


class BlockList(NamedTuple):
    """The features that wait for random thresholds, by blocks of `N_LANES` consecutive ones."""

    blocks: Int32[Array, " block"]  # the indices of the blocks that have such a feature
    lane_masks: Int32[Array, " block"]  # by index: a bit for each such feature; left 0
    draws: Int32[Array, " feature"]


class SearchScratch(NamedTuple):
    """The buffers that the search of a node writes to. `histogram` and the bitmaps are left 0."""

    row_terms: RowTerms
    histogram: Int64[Array, "code group word"]
    bin_bitmap: Int64[Array, " _"]  # a bit for each nonempty bin
    word_bitmap: Int64[Array, " _"]  # a bit for each nonzero word of `bin_bitmap`
    bins: BinList
    gains: Float64[Array, " code"]
    # By feature: `offset << 32 | offset + size` of a node in which it is constant, or 0.
    constant_range: Int64[Array, " feature"]
    entries: Int64[Array, " row"]  # see `list_entries` in `codes`
    # The codes in the node of some features: only for random thresholds or a sparse matrix.
    row_codes: Integer[Array, " row *lane"] | None
    sides: tuple[Int32[Array, " row"], ...]  # a split's left and right rows, by index in the node
    categories: CategoryScratch | None
    node_columns: NodeColumns | None  # see `SparseCodes.transpose_small_node`
    blocks: BlockList | None  # only for random thresholds in a dense matrix


class DepthFirstCounts(NamedTuple):
    """The counters of a partly grown batch of trees."""

    tree: Int64[Array, ""]  # the index in the batch of the latest tree, or -1 before the first
    root: Int64[Array, ""]  # its first node
    n_nodes: Int64[Array, ""]
    n_categories: Int64[Array, ""]  # entries in use in `DepthFirstState.categories`


class DepthFirstState(NamedTuple):
    """A partly grown batch. The same buffers serve one batch after another, without clearing."""

    counts: DepthFirstCounts
    rows: TrainingRows  # the latest tree's, grouped by node
    row_positions: Int32[Array, " row"] | None  # by row of a sparse X: its index in `rows`
    work: Any  # the criterion's read-only table, if it has one
    nodes: NodeTable  # in the order in which they were visited
    categories: CategoryTable | None  # with codes in the `row` field
    pending: Stack[PendingNode] | Heap[PendingNode]
    # Only in best-first growth: the highest `max_leaf_nodes - 1` priorities so far, negated.
    best_priorities: Heap[None] | None
    scratch: SearchScratch
