"""Applying the tie rule to splits that are evaluated one feature after another.

The rule prefers the first of the splits whose gains tie with the best gain, which is not known
until the last feature. Only the preferred split so far is kept. A later gain can raise the minimum
for a tie past that split but not past one that it displaced. The node is then searched again, with
the final minimum. That needs two gains that differ by less than 1e-12, and so is rare.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends.sequential.backend import update_maximum
from jaxcart.kernels.depth_first.codes import CodedFeatures, NodeEntries
from jaxcart.kernels.depth_first.state import DepthFirstConfig, SearchScratch
from jaxcart.kernels.depth_first.terms import TermLayout
from jaxcart.kernels.primitives.loops import mask_index, prevent_fusion, read_element
from jaxcart.kernels.primitives.pytrees import tree_where
from jaxcart.kernels.splitters.node_search import NodeSearch
from jaxcart.runtime.capacities import MAX_FEATURES


class CodeSplit(NamedTuple):
    """A split of one node. Rows whose codes are at most `max_left_code` go left."""

    gain: Array
    feature_order: Array  # the lowest is preferred among tied splits
    threshold_order: Array  # the same, within one feature
    feature: Array
    max_left_code: Array  # for a categorical feature: the number of categories in the node
    min_right_code: Array  # the node's next code; not known for a random threshold
    missing_side: Array  # LEFT, RIGHT, or DROPPED if the node has no missing values
    random_threshold: Array


class SplitSelection(NamedTuple):
    """The preferred split among those evaluated so far in one node."""

    split: CodeSplit
    best_gain: Array  # -inf until some split is allowed
    min_tied_gain: Array
    needs_rescan: Array

    @classmethod
    def create_empty(cls, min_tied_gain: Array) -> Self:
        """Return the selection before any split, which will ignore gains below `min_tied_gain`."""
        zero, no_gain = jnp.int64(0), jnp.float64(-np.inf)
        split = CodeSplit(no_gain, zero, zero, zero, zero, zero, zero, jnp.float64(0))
        return cls(split, no_gain, min_tied_gain, jnp.bool_(False))

    def raise_best_gain(self, gain: Array, tie_margin: Array) -> Self:
        """Return the selection after a split with `gain` was found, before `select_split`."""
        min_tied_gain = update_maximum(gain - tie_margin, self.min_tied_gain)
        has_lost_tie = (self.split.gain < min_tied_gain) & (self.best_gain >= min_tied_gain)
        return self._replace(
            best_gain=update_maximum(gain, self.best_gain),
            min_tied_gain=min_tied_gain,
            needs_rescan=self.needs_rescan | has_lost_tie,
        )

    def could_select(self, gain: Array, feature_order: Array) -> Array:
        """Return whether a split with `gain` and `feature_order` could replace the selected one."""
        is_displaced = self.split.gain < self.min_tied_gain
        is_earlier = feature_order <= self.split.feature_order
        return (gain >= self.min_tied_gain) & (is_displaced | is_earlier)

    def select_split(self, split: CodeSplit) -> Self:
        """Return the selection with `split`, for which `could_select` holds, if it is preferred."""
        is_preferred = (
            (self.split.gain < self.min_tied_gain)
            | (split.feature_order < self.split.feature_order)
            | (split.threshold_order < self.split.threshold_order)
        )
        return self._replace(split=tree_where(is_preferred, split, self.split))


@dataclass(frozen=True)
class PreparedNode:
    """A node whose rows have their terms in `SearchScratch.row_terms`."""

    search: NodeSearch[CodedFeatures]
    layout: TermLayout
    sums: Array  # (group, word), of all the node's rows
    row_positions: Array | None  # see `DepthFirstState`

    @property
    def config(self) -> DepthFirstConfig:
        """The configuration of `search`, with the fields of depth-first growth."""
        assert isinstance(self.search.config, DepthFirstConfig)
        return self.search.config

    def list_entries(
        self, feature: Array, scratch: SearchScratch
    ) -> tuple[NodeEntries, SearchScratch]:
        """Return the node's entries of `feature`, and the updated `scratch`."""
        search = self.search
        return search.features.tables.matrix.list_entries(
            search.segment, search.state.rows.origin, self.row_positions, feature, scratch
        )

    def get_feature_order(self, feature: Array, draw: Array) -> Array:
        """Return `CodeSplit.feature_order` for `feature`, which is the node's `draw`."""
        order = draw if self.search.config.samples_features else feature
        return self.search.get_tie_priority(feature) * MAX_FEATURES + order

    def may_vary(self, feature: Array, scratch: SearchScratch) -> Array:
        """Return False if `scratch` records that `feature` is constant in an ancestor."""
        return self._is_outside(read_element(scratch.constant_range, feature))

    def _is_outside(self, node_range: Array) -> Array:
        """Return whether the node is outside `node_range`, an entry of `constant_range`."""
        offset = self.search.frontier_node.offset
        return ((node_range >> 32) > offset) | ((node_range & 2**32 - 1) <= offset)

    def record_variation(
        self, feature: Array, is_varying: Array, scratch: SearchScratch
    ) -> SearchScratch:
        """Return `scratch` with `is_varying` recorded for `feature`, or for its whole block."""
        offset, size = self.search.frontier_node.offset, self.search.segment.size

        def update_ranges(ranges: Array) -> Array:
            start = mask_index(ranges, feature)
            old = lax.dynamic_slice_in_dim(ranges, start, is_varying.size)
            new = jnp.where(self._is_outside(old) & ~is_varying, offset << 32 | offset + size, old)
            return lax.dynamic_update_slice_in_dim(ranges, new, start, 0)

        return scratch._replace(
            constant_range=prevent_fusion(update_ranges)(scratch.constant_range)
        )

    def compute_gain(self, feature: Array, left_sums: Array) -> Array:
        """Return the gain if `feature` sends left the rows in `left_sums`; -inf if not allowed."""
        search, n_left = self.search, self.layout.count_rows(left_sums)
        candidate = search.config.evaluator.evaluate_subset(
            search.node_view,
            self.layout.to_evaluator_sums(left_sums),
            n_left,
            lambda row: jnp.bool_(False),  # only absolute error asks which rows go left
        )
        gain = search.get_allowed_gain(candidate, feature)
        return jnp.where(search.is_left_size_allowed(n_left), gain, -np.inf)
