"""The tables and buffers of `HistogramSplitter`.

The host assigns each value of a feature to a *bin*. Bins are ranges of consecutive values, and a
bin's number is its *code*. A bin is *multi-valued* if it holds several distinct values. Missing
values have the feature's last bin.

Most features have 8-bit codes. A feature may instead have 16-bit codes, with one bin for each of
its values. The 16-bit features share one range of codes, in which each continues after the previous
one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcart.kernels.splitters.categorical.ordering import CategoryGroups
from jaxcart.kernels.state import FrontierNode, SplitRecord

if TYPE_CHECKING:
    from jaxtyping import Bool, Float64, Int8, Int32, Int64, Integer, UInt, UInt16, UInt64

N_BINS = 256  # at most, in a feature with 8-bit codes
MAX_16BIT_BINS = 32 * N_BINS  # in all features with 16-bit codes together
BYTES_PER_WORD = 8
MAX_PAIRWISE_ROWS = 16  # the largest node that `evaluate_pairwise_splits` can search
TILE_SIZE = 2**12  # rows that are added to all histograms before the next ones are read

FEATURE_BITS = 18  # of each of the three fields of a feature key
NO_SPLIT_KEY = 2**63 - 1  # greater than every feature key and threshold key

# The nonzero values of `BinnedFeatures.flags`. A feature has at most one of them.
HAS_MULTI_VALUED_BINS, IS_CATEGORICAL = 1, 2


class BinLayoutSizes(NamedTuple):
    """The totals of `BinnedFeatures`."""

    n_8bit_features: Int64[Array, ""]
    n_16bit_features: Int64[Array, ""]
    n_histogram_entries: Int64[Array, ""]  # in all the histograms of one node
    # The size from which a node's histograms are kept for subtraction. Over MAX_PAIRWISE_ROWS.
    min_pooled_rows: Int64[Array, ""]
    n_sub_bin_rows: Int64[Array, ""]  # the intended size of a sub-bin; see `sub_bins`


class SearchRequest(NamedTuple):
    """One thread's part in a search that several share. See `growth.divided_search`."""

    # The positions, among the 8-bit and among the 16-bit features, of those to add to histograms.
    # A start is the first feature of a word.
    code_starts: Int64[Array, 2]
    code_stops: Int64[Array, 2]
    min_gains: Float64[
        Array, " frontier"
    ]  # lower gains cannot tie with the best; +inf skips a node
    searches_within_bins: Bool[Array, ""]
    may_reuse_histograms: Bool[Array, ""]


class BinnedFeatures(NamedTuple):
    """The read-only tables of `HistogramSplitter`. They cover all features, in every block."""

    # A flat (row of X, word) table. A row has the words of 8-bit codes, then those of 16-bit ones.
    codes: Int64[Array, " packed"]
    code_strides: tuple[Array, Array]  # in `codes`: to the next row, and to the next word
    # A flat (feature, row of X) table, filled only for features with multi-valued bins. In other
    # features, a value's rank is its code + 1.
    ranks: UInt[Array, " rank"]
    rank_stride: Int64[Array, ""]
    # At histogram_offset + code: twice the bin's highest rank, plus 1 if it is multi-valued.
    max_ranks: Int64[Array, " bin"]
    sizes: BinLayoutSizes
    byte_offset: Integer[Array, " binned_feature"]  # of the feature's code within a row's words
    code_mask: Integer[Array, " binned_feature"]  # 8 or 16 one bits
    histogram_offset: Integer[Array, " binned_feature"]  # the histogram entry for code 0
    first_code: Integer[Array, " binned_feature"]
    n_bins: Integer[Array, " binned_feature"]
    missing_code: Integer[Array, " binned_feature"]  # which no row has if no value is missing
    flags: Integer[Array, " binned_feature"]
    # The largest node for which `evaluate_pairwise_splits` is faster than a histogram.
    max_pairwise_rows: Integer[Array, " binned_feature"]
    request: SearchRequest | None = None  # only if threads divide the features


class SelectedSplit(NamedTuple):
    """The first split, by the tie rule, of those whose gain reaches `min_gain`.

    Comparing (feature_key, threshold_key) lexicographically implements the tie rule.
    """

    feature_key: Int64[Array, " frontier"]  # see `pack_feature_key`
    # Twice the highest rank that goes left, plus 1 if the missing values go left. For a
    # categorical feature, twice the result of `categories.pack_category_counts`.
    threshold_key: Int64[Array, " frontier"]
    # After an approximate search, these are an upper and a lower bound on the exact values.
    gain: Float64[Array, " frontier"]
    min_gain: Float64[Array, " frontier"]  # the lowest gain that ties with the best one

    @classmethod
    def create_empty(cls) -> SelectedSplit:
        """Return the selection before any split is evaluated, which any finite gain replaces."""
        key = jnp.int64(NO_SPLIT_KEY)
        return cls(key, key, jnp.float64(-np.inf), jnp.float64(np.finfo(float).min))


class BestBinnedSplit(NamedTuple):
    """The result of the search."""

    # The best gain, or +inf if the search was approximate and the exact gain is not yet known.
    gain: Float64[Array, " frontier"]
    selected: SelectedSplit
    left_categories: Int64[Array, "frontier word"] | None  # of a categorical split, as a bitset


class HistogramPool(NamedTuple):
    """Which node's histograms each slot of `HistogramWorkspace.histograms` holds. See `pool`."""

    node_id: Int64[Array, " slot"]
    depth: Int64[Array, " slot"]  # the value of `GrowthCounts.depth` when the slot was written
    total: Int64[Array, "slot statistic"]  # the statistics of all the node's rows
    # In a regressor, the node whose fixed-point scale the slot uses. Its fields are indexed by
    # slot, and its integers have 64 bits.
    reference: FrontierNode | None


class QueuedNode(NamedTuple):
    """A searched node whose split may still be applied. See `best_first`."""

    frontier_node: FrontierNode
    best: BestBinnedSplit
    depth: Int32[Array, " node"]  # the value of `GrowthCounts.depth` during the search


class SplitQueue(NamedTuple):
    """The splits that best-first growth chooses from, by the node's index in the `NodeTable`."""

    nodes: QueuedNode
    splits: SplitRecord  # `n_left` is 0 until the node's rows are partitioned
    # The split's impurity decrease, or an upper bound until the node's rows are partitioned. It is
    # -inf for a node that is not in the queue.
    decreases: Float64[Array, " node"]


class HistogramWorkspace(NamedTuple):
    """The mutable buffers of the search. Only the pooled histograms outlast a node's search."""

    feature_keys: Int64[Array, " candidate"]  # -1 for a candidate that is not searched
    row_statistics: tuple[Int64[Array, " tile"], ...]  # of the rows in the current tile
    histograms: Int64[Array, "entry statistic"]  # slot by slot, and then feature by feature
    pool: HistogramPool | None  # only with histogram subtraction
    nonempty_codes: UInt16[Array, " bin"]  # for each candidate, the codes of its nonempty bins
    n_nonempty_bins: Int32[Array, " candidate"]
    # At 2 × candidate + missing_go_to_left: the highest gain at a boundary between two bins.
    boundary_gains: Float64[Array, " 2*candidate"]
    pairwise_ranks: Int64[Array, " pairwise_row"]
    is_bin_selected: Int8[Array, " code"]  # whether the best split may lie within the bin
    left_statistics: Int64[Array, "sub_bin statistic"]  # see `SubBins`
    is_sub_bin_selected: Int8[Array, " sub_bin"]
    sort_buffer: UInt64[Array, " sort_key"]
    groups: CategoryGroups | None  # only with categorical features
    left_categories: Array | None  # of the selected split, if it is categorical
    queue: SplitQueue | None  # only in best-first growth


def pack_feature_key(tie_priority: Array, candidate_index: Array, feature: Array) -> Array:
    """Return an integer that orders features by `tie_priority` and then by `candidate_index`."""
    return (tie_priority << 2 * FEATURE_BITS) + (candidate_index << FEATURE_BITS) + feature


def get_feature_index(feature_key: Array) -> Array:
    """Return the feature that `pack_feature_key` stored in `feature_key`."""
    return feature_key & (2**FEATURE_BITS - 1)
