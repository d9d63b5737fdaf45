"""The interface between the split search and a criterion.

A node's *cost* is its weight times its impurity, and a split's *gain* is the cost that it removes.
For a node of weight m and impurity G, split on feature k at threshold t:

    J(k, t) = (m_left·G_left + m_right·G_right) / m
    gain    = m·(G − J(k, t))

So the split that minimizes J(k, t) is the one that maximizes the gain.

A `SplitEvaluator` is called in this order:

1. `allocate_state` and `allocate_scratch`, once for each tree.
2. `permute_rows`, once for each level, after the rows were renumbered.
3. `compute_node_statistics`, for each new node, and `prepare_node` if that node is to be searched.
4. `create_scan_spec`, for each sorted column of that node. A categorical feature and the histogram
   search instead add up `compute_category_term` over groups of rows, and call `evaluate_subset`.

Within a node, weights are divided by a power of two of the node's own (see `WeightScale`), so a
node of very small weights is resolved as well as any other. Costs and gains are in that unit too.

Whatever differs by output has the outputs as its first axis, so the size of a program does not
depend on their number. A single output has no such axis, since scalars make the fastest loops.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends.interface import Backend, GroupedSum, Segment, Sums
from jaxcart.kernels.primitives.fixed_point import (
    MIN_RELATIVE_WEIGHT,
    FixedPointScale,
    Limbs,
    round_down_to_power_of_two,
    round_small_to_int64,
)
from jaxcart.kernels.primitives.loops import read_element
from jaxcart.kernels.primitives.pytrees import PyTree
from jaxcart.kernels.primitives.sort_keys import RowPermutation, SortedColumns
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.floats import TOLERANCE

if TYPE_CHECKING:
    from jaxtyping import Int32, Real

_MAX_INT8_CLASSES = 128


class TrainingRows(NamedTuple):
    """The training rows that have not yet reached a leaf, grouped by node.

    The arrays have the row capacity as their length, or twice that in the histogram search.
    """

    y: Real[Array, " stored_row *output"]  # from `SplitEvaluator.convert_targets`
    weight: Real[Array, " stored_row"] | None  # None if every row weighs 1
    origin: Int32[Array, " stored_row"]  # the row's index in the caller's `X`

    def read_weight(self, row: Array) -> Array:
        """Return the weight of `row`."""
        return jnp.int64(1) if self.weight is None else read_element(self.weight, row)


class NodeStatistics[Summary](NamedTuple):
    """The statistics of one node. All arrays but `value` are scalars."""

    weight: Array  # in the node's unit
    weight_unit: Array  # `weight * weight_unit` is the sum of `TrainingRows.weight`
    impurity: Array
    value: Array  # the prediction, of shape `SplitEvaluator.value_shape`
    is_pure: Array  # all rows have the same targets
    value_error: Array  # predictions this close count as equal under monotonic constraints
    context: Summary  # the incomplete summary, for `prepare_node` or `create_summary`


class SplitCandidate(NamedTuple):
    """One way to divide a node's rows into a left and a right side."""

    gain: Array  # -inf if the criterion forbids the split
    weights: tuple[Array, Array]  # of the two sides, in the node's unit
    # Returns each side's prediction, or its probability of class 1, for monotonic constraints.
    get_values: Callable[[], tuple[Array, Array]]


class SplitScanSpec(NamedTuple):
    """How to evaluate all splits of one sorted column in one `Segment.scan_prefix_sums`."""

    get_term: Callable[..., Sums]  # that method's first argument
    grouped_sums: Sequence[GroupedSum[Sums]]
    # (position, prefix sum up to and including it) -> the split between it and the next position
    evaluate_after: Callable[[Array, Sums], SplitCandidate]


class NodeView[Workspace, Summary](NamedTuple):
    """What an evaluator reads of a node that is being searched."""

    segment: Segment
    rows: TrainingRows
    workspace: Workspace  # the evaluator's arrays, which cover the rows of all nodes
    summary: Summary  # from `SplitEvaluator.prepare_node`


class WeightScale(NamedTuple):
    """How one node converts its rows' float weights to its own unit, and to fixed point."""

    multiplier: Array  # a power of two that brings the node's largest weight into [1, 2)
    sum_scale: FixedPointScale  # for sums of the multiplied weights

    @classmethod
    def from_segment(cls, segment: Segment, rows: TrainingRows) -> WeightScale:
        """Return the scale for the `rows` in `segment`."""
        max_weight = segment.compute_max(rows.read_weight)
        return cls.from_max_weight(segment, rows, max_weight, lambda row, is_heavy: ())[0]

    @classmethod
    def from_max_weight[Maximum](
        cls,
        segment: Segment,
        rows: TrainingRows,
        max_weight: Array,
        get_value: Callable[[Array, Array], Maximum],
    ) -> tuple[WeightScale, Maximum]:
        """Return the scale for the `rows` in `segment`, whose largest weight is `max_weight`.

        The same pass gives the second result: the maximum of `get_value(row, is_heavy)`, where
        `is_heavy` says that the row's multiplied weight is at least 1.
        """
        multiplier = 1.0 / round_down_to_power_of_two(max_weight)
        # Rounding each weight up to a multiple of 2**-30 gives a tight bound on their sum.
        total, maximum = segment.compute_sum_and_max(
            lambda row: (
                round_small_to_int64(lax.floor(rows.read_weight(row) * multiplier * 2.0**30)) + 1
            ),
            lambda row: get_value(row, rows.read_weight(row) * multiplier >= 1),
        )
        return cls(multiplier, FixedPointScale.from_bound(total * 2.0**-30)), maximum

    @classmethod
    def create_zeros(cls) -> WeightScale:
        """Return a placeholder, from which to allocate buffers of scales."""
        return cls(jnp.zeros(()), FixedPointScale.create_zeros())

    def read_weight(self, rows: TrainingRows, row: Array) -> Array:
        """Return the weight of `row` in the node's unit, and at least `MIN_RELATIVE_WEIGHT`."""
        return lax.max(rows.read_weight(row) * self.multiplier, MIN_RELATIVE_WEIGHT)

    def encode_weight(self, rows: TrainingRows, row: Array, n_limbs: int) -> Limbs:
        """Return the weight of `row` in fixed point, as `n_limbs` limbs."""
        return self.sum_scale.encode(self.read_weight(rows, row), n_limbs)


def get_weight_unit(weight_scale: WeightScale | None) -> Array:
    """Return `NodeStatistics.weight_unit`. `weight_scale` is None if weights are not scaled."""
    return jnp.float64(1) if weight_scale is None else 1.0 / weight_scale.multiplier


def compute_value_error(min_y: Array, max_y: Array) -> Array:
    """Return how far rounding may move a prediction for targets in `[min_y, max_y]`."""
    return TOLERANCE * (max_y - min_y) + 2.0**-51 * jnp.maximum(-min_y, max_y)


def divide_exactly(values: Array, divisor: Array) -> Array:
    """Return `values / divisor`, correctly rounded, for a scalar `divisor`.

    XLA divides an array by a scalar by multiplying with its inverse, which makes 49 / 49 less than
    1. The `where` turns `divisor` into an array, and so prevents that.
    """
    return values / (jnp.where(values != 0, divisor, 1.0) if values.ndim else divisor)


@dataclass(frozen=True)
class SplitEvaluator[Workspace, Summary, Scratch](ABC):
    """A criterion, configured for one kind of targets and weights. It is static under `jit`.

    An evaluator holds no arrays. The kernels store three pytrees for it, without looking inside:

    - `Workspace`: arrays with an element for each row, such as its encoded weight.
    - `Summary`: one record for each node that is searched, such as its totals.
    - `Scratch`: temporary arrays for `create_scan_spec`, of which each thread has its own.
    """

    n_limbs: int  # of each fixed-point sum
    n_outputs: int
    n_classes: tuple[int, ...] | None  # for each output; None in a regressor

    @property
    def value_shape(self) -> tuple[int, int]:
        """The shape of `NodeStatistics.value`: (outputs, classes), perhaps with unused classes."""
        return self.n_outputs, max(self.n_classes or [1])

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of an array with one element for each output: a scalar for a single output."""
        return () if self.n_outputs == 1 else (self.n_outputs,)

    @property
    def degree(self) -> int | None:
        """The impurity scales as `y ** degree`. If None, the targets must not be rescaled."""
        return None

    @property
    def weight_dtype(self) -> type:
        """The dtype of `TrainingRows.weight`. Only float weights may be rescaled."""
        return np.float64

    @property
    def sorts_targets(self) -> bool:
        """Whether `allocate_state` needs `sorted_y`."""
        return False

    @property
    def prepares_rows(self) -> bool:
        """Whether `prepare_node` fills the workspace. The histogram search then needs none."""
        return True

    @property
    def orderable(self) -> bool:
        """Whether the best subset of categories is always a prefix, once sorted by profile."""
        return False

    @property
    def needs_positive_sides(self) -> bool:
        """Whether the criterion forbids exactly those splits where a side's targets are all 0."""
        return False

    def convert_targets[Targets: AnyArray](self, y: Targets) -> Targets:
        """Return `TrainingRows.y` for `y`: targets or class indices, of shape (rows, outputs)."""
        dtype: type = np.float64
        if self.n_classes is not None:
            dtype = np.int8 if max(self.n_classes) <= _MAX_INT8_CLASSES else np.int32
        return cast(Targets, (y if self.output_shape else y[:, 0]).astype(dtype, copy=False))

    def map_outputs[Result](
        self, function: Callable[..., Result], in_axes: PyTree = 0
    ) -> Callable[..., Result]:
        """Vectorize `function`, written for one output, over the outputs' axis, if there is one."""
        return jax.vmap(function, in_axes) if self.output_shape else function

    def average_outputs(self, values: Array) -> Array:
        """Return the mean of `values`, which has shape `output_shape`."""
        return values.sum() / self.n_outputs if self.output_shape else values

    @abstractmethod
    def allocate_state(
        self, backend: Backend, rows: TrainingRows, sorted_y: SortedColumns | None
    ) -> tuple[Workspace, Summary]:
        """Return the initial workspace for `rows`, and an example of a node's summary.

        If `sorts_targets` is true, `sorted_y` has a sorted column of keys for each output.
        """

    @abstractmethod
    def allocate_scratch(self, backend: Backend, rows: TrainingRows) -> Scratch:
        """Return the scratch that `create_scan_spec` needs for `rows`."""

    def permute_rows(
        self, backend: Backend, workspace: Workspace, permutation: RowPermutation
    ) -> Workspace:
        """Return `workspace` after the rows were renumbered by `permutation`.

        The default suits a workspace that `prepare_node` rewrites, or that does not depend on rows.
        """
        return workspace

    @abstractmethod
    def compute_node_statistics(
        self, segment: Segment, rows: TrainingRows, workspace: Workspace
    ) -> NodeStatistics[Summary]:
        """Return the weight, the impurity and the prediction of the `rows` in `segment`."""

    def compute_single_row_value(self, rows: TrainingRows, row: Array) -> Array | None:
        """Return `NodeStatistics.value` for a node that has only `row`, and so an impurity of 0.

        Returns None if only `compute_node_statistics` can tell, as for a custom criterion.
        """
        return None

    @abstractmethod
    def prepare_node(
        self, segment: Segment, rows: TrainingRows, workspace: Workspace, context: Summary
    ) -> tuple[Workspace, Summary]:
        """Prepare the node in `segment` for a search of its sorted columns.

        `context` is its `NodeStatistics.context`. Returns the updated workspace and its summary.
        """

    def create_summary(self, context: Summary, total: Sums) -> Summary:
        """Return a node's summary for the histogram search, which does not call `prepare_node`.

        `context` is its `NodeStatistics.context`, and `total` the sum of its rows' category terms.
        """
        return context

    @abstractmethod
    def create_scan_spec(
        self,
        node: NodeView[Workspace, Summary],
        get_row: Callable[[Array], Array],
        is_candidate: Callable[[Array], Array],
        scratch: Scratch,
    ) -> tuple[SplitScanSpec, Scratch]:
        """Return how to evaluate the splits of one sorted column of `node`, and the `scratch`.

        `get_row(position)` gives the column's order. The caller will use a split only where
        `is_candidate(position)` is true.
        """

    @abstractmethod
    def compute_category_term(self, node: NodeView[Workspace, Summary], row: Array) -> Sums:
        """Return what `row` adds to the sums of its category, or of its histogram bin."""

    @abstractmethod
    def compute_category_profile(
        self, node: NodeView[Workspace, Summary], sums: Sums, n_rows: Array
    ) -> tuple[Array, Array]:
        """Return the weight and the *profile* of a category of `n_rows` rows.

        `sums` is the total of their category terms. The profile is a vector: the difference between
        the category's mean targets, or class probabilities, and those of `node`.
        """

    @abstractmethod
    def evaluate_subset(
        self,
        node: NodeView[Workspace, Summary],
        sums: Sums,
        n_rows: Array,
        is_left: Callable[[Array], Array],
    ) -> SplitCandidate:
        """Return the split of `node` that sends the rows where `is_left(row)` is true left.

        There are `n_rows` of them, and `sums` is the total of their category terms.
        """
