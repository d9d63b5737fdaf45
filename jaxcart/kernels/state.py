"""The arrays that hold a batch of growing trees on a device.

Trees grow one level at a time. The roots of a batch form its first level, and its rows are the rows
of `X`, repeated for each tree. The *frontier* is the set of nodes in the newest level that may be
split. The rows are kept grouped by node, so that a node's rows are one range of row indices, its
*segment*. `TrainingRows.origin` maps such an index back to the row of `X`.

Every array has a fixed capacity, and `GrowthCounts` says how much of it is in use. One compilation
therefore serves all levels, and all datasets of a similar size. Each record is a struct of arrays:
the annotated shapes are those of the whole table, and `read_element` returns one entry as a record
of the same type without the first axis.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends import SegmentList
from jaxcart.kernels.criteria.evaluator import TrainingRows
from jaxcart.kernels.primitives.loops import read_element
from jaxcart.kernels.primitives.pytrees import PyTree
from jaxcart.kernels.primitives.sort_keys import RowPermutation

if TYPE_CHECKING:
    from jaxtyping import Bool, Float64, Int8, Int32, Int64, UInt64

# The child that a row goes to. DROPPED means neither: the row is in a leaf or has zero weight.
DROPPED, LEFT, RIGHT = 0, 1, 2


class GrowthLimits(NamedTuple):
    """The stopping rules and the dataset's size, as arrays: changing them needs no compilation.

    The axis `tree` exists only in a batch of several trees.
    """

    n_rows: Int64[Array, ""]  # of X; the node offsets of tree t start at t × n_rows
    n_trees: Int64[Array, ""]
    max_depth: Int64[Array, ""]
    min_samples_split: Int64[Array, "*tree"]
    min_samples_leaf: Int64[Array, "*tree"]
    n_features: Int64[Array, ""]
    max_features: Int64[Array, ""]
    shuffle_ties: Bool[Array, ""]  # break ties between features at random, not by index
    # A node is split only if its range of offsets overlaps [offset_start, offset_stop). Threads
    # with different ranges thus grow different subtrees. See `NodeLocation.offset`.
    offset_start: Int64[Array, ""]
    offset_stop: Int64[Array, ""]
    min_weight_fraction_leaf: Float64[Array, "*tree_or_scalar"]  # a scalar, or one for each tree
    max_leaves: Int64[Array, ""] | None = None  # only for `BestFirstSplitter`
    l2_fraction: Float64[Array, ""] | None = None  # see `Hyperparameters`; None for no penalty

    @property
    def is_batch(self) -> bool:
        """Whether there are several trees."""
        return self.min_samples_leaf.ndim > 0

    def select_tree_entries[T](self, arrays: T, offset: Array) -> T:
        """Index the `tree` axis of `arrays` by the tree that has a node at `offset`.

        `arrays` is a pytree. Its scalars apply to all trees, and are returned unchanged.
        """
        if not self.is_batch:
            return arrays
        tree = lax.div(offset, self.n_rows)
        return jax.tree.map(
            lambda array: read_element(array, tree) if array.ndim else array, arrays
        )

    def create_row_origins(self, size: int) -> Array:
        """Return the initial index in `X` of each of `size` rows of the batch, as int32."""
        indices = jnp.arange(size, dtype=np.int32)
        return lax.rem(indices, self.n_rows.astype(np.int32)) if self.is_batch else indices


class StatisticsRecord(NamedTuple):
    """The statistics of a node's rows that the fitted tree stores."""

    weight: Float64[Array, " node"]
    impurity: Float64[Array, " node"]
    value: Float64[Array, "node output class_index"]  # the prediction


class SplitRecord(NamedTuple):
    """A node's split.

    The kernels compare ranks and never read the feature values. The host computes the threshold
    from the values in `low_row` and `high_row`.
    """

    n_left: Int32[Array, " node"]  # rows in the left child; 0 in a leaf
    feature: Int32[Array, " node"]
    low_row: Int32[Array, " node"]  # the row of X with the highest value in the left child
    high_row: Int32[Array, " node"]  # the row of X with the lowest value in the right child
    missing_side: Int8[Array, " node"]  # LEFT, RIGHT, or DROPPED if no value was missing
    impurity_decrease: Float64[Array, " node"]  # NaN if a rescan did not find the best split
    random_threshold: Float64[Array, " node"] | None  # only with random thresholds


class NodeLocation(NamedTuple):
    """A node's position in the tree, and its segment of rows while its level is the newest."""

    parent: Int32[Array, " node"]
    start: Int32[Array, " node"]
    size: Int32[Array, " node"]
    # The number of rows in all leaves to the left of the node. Sorting the nodes by offset and
    # then by depth gives the depth-first order.
    offset: Int32[Array, " node"]
    seed: UInt64[Array, " node"]  # a hash of the path from the root, for random choices


class NodeTable(NamedTuple):
    """All nodes created so far, level by level. In a level, left children precede right ones."""

    location: NodeLocation
    statistics: StatisticsRecord
    split: SplitRecord
    # The lower and upper bound on each node's prediction, only if `SearchConfig.has_value_bounds`.
    bounds: tuple[Float64[Array, " node"], Float64[Array, " node"]] | None


class FrontierNode(NamedTuple):
    """What the split search needs to know about a node of the frontier.

    Each node measures weights in its own power-of-two unit, so that a node of very light rows is
    resolved as well as any other. `cost` and all the node's gains are in that unit.
    """

    node: Int32[Array, " frontier"]  # the index in the `NodeTable`
    start: Int32[Array, " frontier"]
    size: Int32[Array, " frontier"]
    offset: Int32[Array, " frontier"]
    seed: UInt64[Array, " frontier"]
    cost: Float64[Array, " frontier"]  # weight × impurity
    weight_fraction: Float64[Array, " frontier"]  # the node's unit / the tree's total weight
    value_error: Float64[Array, " frontier"]  # how far rounding may move a child's prediction
    summary: PyTree  # the `SplitEvaluator` defines its type


class CategoryTable(NamedTuple):
    """The splits on categorical features, with one entry for each category of each such node."""

    node: Int32[Array, " category"]
    row: Int32[Array, " category"]  # a row of X that has the category
    goes_left: Bool[Array, " category"]


class GrowthCounts(NamedTuple):
    """The counters that the host reads after each call."""

    depth: Int64[Array, ""]  # of the next level
    n_nodes: Int64[Array, ""]
    n_frontier_nodes: Int64[Array, ""]
    n_categories: Int64[Array, ""]  # entries in use in `GrowthState.categories`


class GrowthState(NamedTuple):
    """A batch of partly grown trees, and their training rows."""

    limits: GrowthLimits
    counts: GrowthCounts
    total_weight: Float64[Array, "*tree"]
    rows: TrainingRows
    moved_rows: TrainingRows | None  # scratch space of `CompactRowLayout`
    side: Int8[Array, " row"]  # LEFT, RIGHT or DROPPED: where each row goes in the next level
    permutation: RowPermutation  # how the newest level renumbered the rows
    work: PyTree  # per-row arrays, whose type the `SplitEvaluator` defines
    frontier: FrontierNode
    segment_ids: Int64[Array, " row"] | None  # see `Segment.record_segment_ids`
    nodes: NodeTable
    categories: CategoryTable | None  # only with categorical features

    @property
    def capacity(self) -> int:
        """The row capacity. With `DoubleBufferedRowLayout`, `rows` has twice this length."""
        return len(self.side)

    @property
    def max_categories(self) -> int:
        """The count at which the host must empty `categories`, or the next level may overflow."""
        return 1 if self.categories is None else len(self.categories.node) // 2

    @property
    def frontier_segments(self) -> SegmentList:
        """The row ranges of the frontier's nodes."""
        ranges = self.frontier.start, self.frontier.size
        return SegmentList(
            self.counts.n_frontier_nodes,
            lambda index: read_element(ranges, index),
            self.capacity,
            self.segment_ids,
        )


class FeatureBlock[Tables](NamedTuple):
    """The consecutive features that one thread or device searches. Kernels only read it."""

    first_feature: Int64[Array, ""]
    n_features: Int64[Array, ""]
    tables: Tables  # the features in the format of one `Splitter`
    # The next two cover all features of X, and are None if they would be all zero.
    categorical: Int8[Array, " feature"] | None = None  # 1 for a categorical feature
    monotonic: Int8[Array, " feature"] | None = None  # the constraint: -1, 0 or 1
    cancellation_flags: Int8[Array, " flag"] | None = None  # `CancellationToken.flags`, on a CPU
