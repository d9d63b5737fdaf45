"""A node under `HistogramSplitter`: reading its rows' bins, and evaluating split candidates."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends.interface import Sums
from jaxcart.kernels.criteria.evaluator import SplitCandidate, SplitEvaluator
from jaxcart.kernels.primitives.loops import read_element
from jaxcart.kernels.primitives.pytrees import tree_where
from jaxcart.kernels.primitives.sort_keys import MISSING_LAST_RANK, ROW_MASK
from jaxcart.kernels.primitives.vectors import stack_by_masks
from jaxcart.kernels.splitters.histogram.state import (
    BYTES_PER_WORD,
    HAS_MULTI_VALUED_BINS,
    N_BINS,
    BinnedFeatures,
    HistogramWorkspace,
    SelectedSplit,
    get_feature_index,
)
from jaxcart.kernels.splitters.node_search import NodeSearch

# The int64 scalars that describe a set of rows, such as a bin. Those of disjoint sets add up. They
# are the flattened fixed-point sums of `SplitEvaluator.compute_category_term`, any padding, and
# then one with the row count in its low ROW_BITS bits, whose high bits a regressor's bound uses.
BinStatistics = tuple[Array, ...]


def has_vector_entries(evaluator: SplitEvaluator, is_weighted: bool) -> bool:
    """Return whether a bin has three sums under `evaluator`, padded to a SIMD vector of four."""
    return is_weighted and evaluator.n_classes is None and evaluator.n_limbs == 1


def count_statistics(evaluator: SplitEvaluator, is_weighted: bool) -> int:
    """Return the length of `BinStatistics` under `evaluator`, with weights if `is_weighted`."""
    n_sums = evaluator.n_classes[0] if evaluator.n_classes else 1 + is_weighted
    return n_sums * evaluator.n_limbs + has_vector_entries(evaluator, is_weighted) + 1


def get_row_count(statistics: BinStatistics) -> Array:
    """Return the number of rows that `statistics` describes."""
    return statistics[-1] & ROW_MASK


def read_bin_statistics(table: Array, index: Array | int) -> BinStatistics:
    """Return row `index` of `table`, which has shape (n_entries, n_statistics)."""
    vector = read_element(table, index)
    return tuple(lax.index_in_dim(vector, column, keepdims=False) for column in range(len(vector)))


class BestSplitState(NamedTuple):
    """The best of the split candidates evaluated so far in one node."""

    best_gain: Array
    second_best_gain: Array
    selected: SelectedSplit
    # Only one split is kept. This is True if `selected.min_gain` rose above that split's gain while
    # a discarded candidate may still tie with `best_gain`. The node must then be searched again.
    needs_rescan: Array

    @classmethod
    def create(cls, selected: SelectedSplit) -> "BestSplitState":
        """Return a state with `selected`, and no gains yet."""
        return cls(jnp.float64(-np.inf), jnp.float64(-np.inf), selected, jnp.bool_(False))


SearchCarry = tuple[BestSplitState, HistogramWorkspace]  # of the loops over a node's features


class Histogram(NamedTuple):
    """A view of the nonempty bins of one candidate feature, indexed in order of value."""

    entries: Array  # `HistogramWorkspace.histograms`
    nonempty_codes: Array  # `HistogramWorkspace.nonempty_codes`
    candidate_index: Array
    size: Array  # the number of nonempty bins
    entry_offset: Array | int  # the index in `entries` of code 0
    code_offset: Array  # where this feature's list starts in `nonempty_codes`

    def get_code(self, index: Array) -> Array:
        """Return the code of nonempty bin number `index`."""
        return read_element(self.nonempty_codes, self.code_offset + index).astype(np.int64)

    def read_statistics(self, index: Array) -> BinStatistics:
        """Return the statistics of nonempty bin number `index`."""
        return read_bin_statistics(self.entries, self.entry_offset + self.get_code(index))


@dataclass(frozen=True)
class BinnedNode:
    """One frontier node and the binned features. Array arguments and results are scalars.

    The parameter `row` is an index in `GrowthState.rows`, and `origin` is an index in `X`.
    """

    search: NodeSearch[BinnedFeatures]
    # The cost of the node whose fixed-point scale the statistics use: this one, or an ancestor.
    reference_cost: Array | None = None
    tie_margin: Array | None = None  # for `evaluate_split`; wider in an approximate search

    def replace_total(self, total: BinStatistics) -> Self:
        """Return a copy that can evaluate splits, given the `total` of all the node's rows."""
        search, frontier_node = self.search, self.search.frontier_node
        summary = search.config.evaluator.create_summary(frontier_node.summary, self.to_sums(total))
        frontier_node = frontier_node._replace(summary=summary)
        return replace(self, search=replace(search, frontier_node=frontier_node))

    # Codes and ranks

    @property
    def bins(self) -> BinnedFeatures:
        """The binned features."""
        return self.search.features.tables

    def has_flag(self, flag: int, feature: Array) -> Array:
        """Return whether `BinnedFeatures.flags` has `flag` for `feature`."""
        return read_element(self.bins.flags, feature) & flag != 0

    def read_word(self, byte_offset: Array, origin: Array) -> Array:
        """Return the 64-bit word that contains byte `byte_offset` of the codes of row `origin`."""
        word_index = byte_offset >> (BYTES_PER_WORD.bit_length() - 1)
        row_stride, word_stride = self.bins.code_strides
        return read_element(self.bins.codes, origin * row_stride + word_index * word_stride)

    def read_shifted_word(self, byte_offset: Array, origin: Array) -> Array:
        """Return the result of `read_word`, shifted so that `byte_offset` is its lowest byte."""
        return self.read_word(byte_offset, origin) >> (byte_offset & (BYTES_PER_WORD - 1)) * 8

    def read_code(self, feature: Array, origin: Array) -> Array:
        """Return the code of row `origin` in `feature`."""
        if self.search.config.samples_features:  # all codes have 8 bits, in feature order
            return self.read_shifted_word(feature, origin) & (N_BINS - 1)
        byte_offset, mask = read_element((self.bins.byte_offset, self.bins.code_mask), feature)
        return self.read_shifted_word(byte_offset, origin) & mask

    def read_row_code(self, feature: Array, row: Array) -> Array:
        """Return the code of `row` in `feature`."""
        return self.read_code(feature, self.search.get_origin(row))

    def read_max_rank_entry(self, feature: Array, code: Array) -> Array:
        """Return twice the highest rank in bin `code` of `feature`, plus 1 if multi-valued."""
        offset = read_element(self.bins.histogram_offset, feature)
        return read_element(self.bins.max_ranks, offset + code)

    def derive_rank_from_code(self, feature: Array, origin: Array) -> Array:
        """Return the rank of row `origin` in a `feature` that has no multi-valued bins."""
        code = self.read_code(feature, origin)
        if not self.search.config.has_missing_values:
            return code + 1
        is_missing = code == read_element(self.bins.missing_code, feature)
        return jnp.where(is_missing, MISSING_LAST_RANK, code + 1)

    def read_stored_rank(self, feature: Array, origin: Array) -> Array:
        """Return the rank of row `origin` in a `feature` that has multi-valued bins."""
        index = feature * self.bins.rank_stride + origin
        return read_element(self.bins.ranks, index).astype(np.int64)

    def read_row_rank(self, feature: Array, row: Array) -> Array:
        """Return the rank of `row` in any `feature`."""
        return lax.cond(
            self.has_flag(HAS_MULTI_VALUED_BINS, feature),
            self.read_stored_rank,
            self.derive_rank_from_code,
            feature,
            self.search.get_origin(row),
        )

    # Statistics

    def compute_row_terms(self, row: Array) -> BinStatistics:
        """Return the statistics of `row` alone, without the bits for the gain bound."""
        leaves = [leaf.ravel() for leaf in jax.tree.leaves(self._compute_category_term(row))]
        terms = (term for leaf in leaves for term in jnp.unstack(leaf))
        return *terms, *[jnp.int64(0)] * self._has_vector_entries, jnp.int64(1)

    def to_vector(self, statistics: BinStatistics) -> Array:
        """Return `statistics` as one array."""
        if not self._has_vector_entries:
            return jnp.stack(statistics)
        return stack_by_masks(statistics, len(statistics))

    @property
    def _has_vector_entries(self) -> bool:
        search = self.search
        return has_vector_entries(search.config.evaluator, search.state.rows.weight is not None)

    def to_sums(self, statistics: BinStatistics) -> Sums:
        """Convert `statistics` to the pytree of sums that the evaluator takes."""
        remaining = iter(statistics)

        def take_leaf(leaf: jax.ShapeDtypeStruct) -> Array:
            elements = [next(remaining) for _ in range(math.prod(leaf.shape))]
            return jnp.stack(elements).reshape(leaf.shape) if leaf.shape else elements[0]

        return jax.tree.map(take_leaf, self._term_shapes)

    def _compute_category_term(self, row: Array) -> Sums:
        return self.search.config.evaluator.compute_category_term(self.search.node_view, row)

    @cached_property
    def _term_shapes(self) -> Sums:
        return jax.eval_shape(self._compute_category_term, self.search.segment.start)

    # Split candidates

    def compute_candidate(self, left: BinStatistics) -> SplitCandidate:
        """Return the gain and the children's weights of the split whose left child is `left`."""
        search, sums = self.search, self.to_sums(left)
        return search.config.evaluator.evaluate_subset(
            search.node_view, sums, get_row_count(left), lambda _: jnp.bool_(False)
        )

    def evaluate_split(
        self,
        best: BestSplitState,
        feature_key: Array,
        threshold_key: Array,
        left: BinStatistics,
        is_valid: Array | bool = True,
    ) -> tuple[BestSplitState, Array]:
        """Compare `best` with the split that has these keys and the left child `left`.

        Returns the updated `best`, and the split's gain. A split is never selected if `is_valid` is
        False or a limit forbids it, but the returned gain ignores both.
        """
        search, candidate = self.search, self.compute_candidate(left)
        assert self.tie_margin is not None
        tie_margin = self.tie_margin

        def update_best() -> BestSplitState:
            current = best.selected
            is_allowed = is_valid & search.is_left_size_allowed(get_row_count(left))
            gain = search.get_allowed_gain(candidate, get_feature_index(feature_key))
            gain = jnp.where(is_allowed, gain, -np.inf)
            min_gain = lax.max(gain - tie_margin, current.min_gain)
            is_earlier = (feature_key < current.feature_key) | (
                (feature_key == current.feature_key) & (threshold_key < current.threshold_key)
            )
            is_current_beaten = current.gain < min_gain
            is_selected = (gain >= min_gain) & (is_earlier | is_current_beaten)
            selected = tree_where(
                is_selected,
                (feature_key, threshold_key, gain),
                (current.feature_key, current.threshold_key, current.gain),
            )
            needs_rescan = best.needs_rescan | is_current_beaten & (best.best_gain >= min_gain)
            second_best_gain = lax.max(lax.min(gain, best.best_gain), best.second_best_gain)
            return BestSplitState(
                best_gain=lax.max(gain, best.best_gain),
                second_best_gain=second_best_gain,
                selected=SelectedSplit(*selected, min_gain),
                needs_rescan=needs_rescan,
            )

        may_tie = candidate.gain >= best.selected.min_gain
        return lax.cond(may_tie, update_best, lambda: best), candidate.gain
