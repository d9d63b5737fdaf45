"""The evaluator for absolute error: the mean absolute deviation from the weighted median.

The targets are kept sorted within each node, like a feature. A row's *rank* here is its position in
that order, counted from the start of the node, so no two rows of a node have the same rank.

Let d be a row's *deviation* from the node's median, w its weight and w·d its *moment*. For one side
of a split, whose own median has deviation m, the cost is

    Σ w·|d − m| = (moment above − moment below) − m·(weight above − weight below)

where "below" and "above" are the side's rows of lower rank than its median, and the others. The
backend finds those sums for every split of a column, in `Segment.compute_medians`.

Each output has its own order, so the outputs are processed in a loop, not as an axis.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcart.kernels.backends import Backend, MedianQuery, Segment, WeightedMedian
from jaxcart.kernels.backends.interface import WeightedSums, Write, is_below_median
from jaxcart.kernels.criteria.evaluator import (
    NodeStatistics,
    NodeView,
    SplitCandidate,
    SplitEvaluator,
    SplitScanSpec,
    TrainingRows,
    WeightScale,
    compute_value_error,
    get_weight_unit,
)
from jaxcart.kernels.primitives.fixed_point import FixedPointScale, Limbs
from jaxcart.kernels.primitives.loops import read_element
from jaxcart.kernels.primitives.pytrees import PyTree, allocate_buffers, tree_subtract, zero_unless
from jaxcart.kernels.primitives.sort_keys import RowPermutation, SortedColumns, get_key_row
from jaxcart.kernels.primitives.vectors import gather_elements


class _RankArrays(NamedTuple):
    """What `prepare_node` writes. Each array is flat, of shape (n_outputs * row capacity,)."""

    rank: Array  # by row
    sums: WeightedSums  # by row: the weight and the moment
    deviation: Array  # by position in target order
    cumulative_sums: WeightedSums  # by position in target order: from the node's start up to it


class AbsoluteErrorWorkspace(NamedTuple):
    """The arrays that cover the rows of all nodes."""

    sorted_y: SortedColumns  # a column for each output
    arrays: _RankArrays


class AbsoluteErrorSummary(NamedTuple):
    """What the search needs to know of one node."""

    weight_scale: WeightScale | None  # None if the rows have no weights
    cost: Array
    medians: Array  # for each output
    moment_scales: FixedPointScale  # for each output


class AbsoluteErrorScratch(NamedTuple):
    """The temporary arrays for the search of one column."""

    medians: list[PyTree]  # the backend's scratch for the lower and, if needed, the upper medians
    costs: Array | None  # by position: a split's cost, summed over the outputs so far


class _SplitMedians(NamedTuple):
    """One output's result for one split."""

    cost: Array  # of both sides together
    left_median: Array
    right_median: Array


type _Node = NodeView[AbsoluteErrorWorkspace, AbsoluteErrorSummary]


@dataclass(frozen=True)
class AbsoluteErrorEvaluator(
    SplitEvaluator[AbsoluteErrorWorkspace, AbsoluteErrorSummary, AbsoluteErrorScratch]
):
    """The evaluator for absolute error. `SplitEvaluator` documents the methods that it overrides.

    A side predicts the midpoint of its lower and upper median. Either gives the same cost, so the
    search computes both only if monotonic constraints need the predictions.
    """

    has_monotonic_constraints: bool

    @property
    def degree(self) -> int:
        """The impurity is proportional to the scale of the targets."""
        return 1

    @property
    def sorts_targets(self) -> bool:
        """Medians need the targets in sorted order."""
        return True

    def _read_weight(
        self, rows: TrainingRows, weight_scale: WeightScale | None, row: Array
    ) -> tuple[Array, Limbs]:
        """Return the weight of `row` in the node's unit: as a float, and in fixed point."""
        if weight_scale is None:
            return jnp.float64(1), (jnp.int64(1),)
        weight = weight_scale.read_weight(rows, row)
        return weight, weight_scale.encode_weight(rows, row, self.n_limbs)

    def _decode_weight(self, weight_scale: WeightScale | None, limbs: Limbs) -> Array:
        """Return the weight in `limbs` as a float."""
        if weight_scale is None:
            return limbs[0].astype(float)
        return weight_scale.sum_scale.decode(limbs)

    def _create_zero_sums(self) -> WeightedSums:
        """Return a weight and a moment of zero."""
        zero_limbs = (jnp.int64(0),) * self.n_limbs
        return zero_limbs, zero_limbs

    def _scan_outputs[Carry, Result](
        self, body_fun: Callable[[Carry, ArrayLike], tuple[Carry, Result]], carry: Carry
    ) -> tuple[Carry, Result]:
        """Run `lax.scan` over the outputs' indices, or just call `body_fun` for a single output."""
        if self.output_shape:
            return lax.scan(body_fun, carry, jnp.arange(self.n_outputs))
        return body_fun(carry, 0)

    def _select_output[Tree](self, values: Tree, output: ArrayLike) -> Tree:
        """Return the entry for `output` of `values`, whose leaves have shape `output_shape`."""
        return read_element(values, output) if self.output_shape else values

    def _get_flat_index(self, rows: TrainingRows, output: ArrayLike, index: Array) -> Array:
        """Return the index in `_RankArrays` of the row or position `index`, for `output`."""
        return output * len(rows.origin) + index if self.output_shape else index

    def _read_target(self, rows: TrainingRows, output: ArrayLike, row: Array) -> Array:
        """Return the target of `row` for `output`."""
        flat_y = rows.y.ravel()
        return read_element(flat_y, row * self.n_outputs + output if self.output_shape else row)

    def _read_sorted_row(
        self, workspace: AbsoluteErrorWorkspace, output: ArrayLike, position: Array
    ) -> Array:
        """Return the row at `position` in the target order of `output`."""
        sorted_y = workspace.sorted_y
        return get_key_row(read_element(sorted_y.keys, sorted_y.get_offset(output) + position))

    def _read_cumulative_sums(
        self, node: _Node, output: ArrayLike, position: Array
    ) -> WeightedSums:
        """Return the sums of the rows of `node` up to `position` in the order of `output`."""
        index = self._get_flat_index(node.rows, output, position)
        return read_element(node.workspace.arrays.cumulative_sums, index)

    def _read_deviation(self, node: _Node, output: ArrayLike, position: Array) -> Array:
        """Return the deviation of the row at `position` in the target order of `output`."""
        index = self._get_flat_index(node.rows, output, position)
        return read_element(node.workspace.arrays.deviation, index)

    def _gather_outputs(self, node: _Node, moments: Limbs, index: Array) -> Limbs:
        """Return the flat `moments` at the row or position `index`, with shape `output_shape`."""
        outputs = jnp.arange(self.n_outputs) if self.output_shape else jnp.int64(0)
        return gather_elements(moments, self._get_flat_index(node.rows, outputs, index))

    def allocate_state(
        self, backend: Backend, rows: TrainingRows, sorted_y: SortedColumns | None
    ) -> tuple[AbsoluteErrorWorkspace, AbsoluteErrorSummary]:
        """Return a workspace that holds `sorted_y`, and an example summary."""
        assert sorted_y is not None
        zero, sums, shape = jnp.zeros(()), self._create_zero_sums(), self.output_shape
        capacity = self.n_outputs * len(rows.origin)
        arrays = allocate_buffers(capacity, _RankArrays(jnp.int32(0), sums, zero, sums))
        weight_scale = None if rows.weight is None else WeightScale.create_zeros()
        summary = AbsoluteErrorSummary(
            weight_scale, zero, jnp.zeros(shape), FixedPointScale.create_zeros(shape)
        )
        return AbsoluteErrorWorkspace(sorted_y, arrays), summary

    def allocate_scratch(self, backend: Backend, rows: TrainingRows) -> AbsoluteErrorScratch:
        """Return the scratch that `backend` needs for the medians of `rows`."""
        capacity, zero = len(rows.origin), jnp.zeros(())
        example_result = _SplitMedians(zero, zero, zero)
        medians = [
            backend.allocate_median_scratch(capacity, self._create_zero_sums(), example_result)
            for _ in range(1 + self.has_monotonic_constraints)
        ]
        # A backend that needs no scratch can search several columns at once, so it is given none.
        keeps_costs = self.output_shape and jax.tree.leaves(medians)
        return AbsoluteErrorScratch(medians, jnp.zeros(capacity) if keeps_costs else None)

    def permute_rows(
        self, backend: Backend, workspace: AbsoluteErrorWorkspace, permutation: RowPermutation
    ) -> AbsoluteErrorWorkspace:
        """Partition the sorted targets by `permutation`, as is done for the features."""
        is_needed = permutation.n_left < permutation.n_before
        sorted_y = backend.partition_columns(
            workspace.sorted_y, permutation, is_needed, self.n_outputs
        )
        return workspace._replace(sorted_y=sorted_y)

    def compute_node_statistics(
        self, segment: Segment, rows: TrainingRows, workspace: AbsoluteErrorWorkspace
    ) -> NodeStatistics[AbsoluteErrorSummary]:
        """Find each output's median over the `rows` in `segment`, and sum the distances from it."""
        weight_scale = None if rows.weight is None else WeightScale.from_segment(segment, rows)
        total_weight = segment.compute_sum(
            lambda row: self._read_weight(rows, weight_scale, row)[1]
        )

        def summarize_output(_: None, output: ArrayLike) -> tuple[None, tuple[Array, ...]]:
            def read_sorted_target(position: Array) -> Array:
                row = self._read_sorted_row(workspace, output, position)
                return self._read_target(rows, output, row)

            def read_sorted_weight(position: Array) -> Limbs:
                row = self._read_sorted_row(workspace, output, position)
                return self._read_weight(rows, weight_scale, row)[1]

            def compute_row_cost(row: Array) -> Array:
                distance = jnp.abs(self._read_target(rows, output, row) - median)
                return self._read_weight(rows, weight_scale, row)[0] * distance

            lower, upper = segment.scan_prefix_sums(
                read_sorted_weight,
                maximize=lambda position, weight: _bound_median_positions(
                    segment, position, weight, total_weight
                ),
            ).maximum
            median = (
                read_sorted_target(lower)
                + (read_sorted_target(upper) - read_sorted_target(lower)) / 2
            )
            # This bound on the cost is loose, and one extra limb makes up for that.
            scale = FixedPointScale.from_bound(segment.compute_max(compute_row_cost) * segment.size)
            cost = scale.decode(
                segment.compute_sum(
                    lambda row: scale.encode(compute_row_cost(row), self.n_limbs + 1)
                )
            )
            min_y, max_y = read_sorted_target(segment.start), read_sorted_target(segment.stop - 1)
            return None, (median, cost, min_y, max_y)

        medians, costs, minima, maxima = self._scan_outputs(summarize_output, None)[1]
        weight, cost = self._decode_weight(weight_scale, total_weight), self.average_outputs(costs)
        return NodeStatistics(
            weight=weight,
            weight_unit=get_weight_unit(weight_scale),
            impurity=cost / weight,
            value=medians.reshape(self.value_shape),
            is_pure=jnp.all(minima == maxima),
            value_error=compute_value_error(minima, maxima).max(),
            context=AbsoluteErrorSummary(
                weight_scale, cost, medians, FixedPointScale.from_bound(costs)
            ),
        )

    def prepare_node(
        self,
        segment: Segment,
        rows: TrainingRows,
        workspace: AbsoluteErrorWorkspace,
        context: AbsoluteErrorSummary,
    ) -> tuple[AbsoluteErrorWorkspace, AbsoluteErrorSummary]:
        """Write the `_RankArrays` of the rows in `segment`, by one scan for each output."""

        def prepare_output(arrays: _RankArrays, output: ArrayLike) -> tuple[_RankArrays, None]:
            median, scale = self._select_output((context.medians, context.moment_scales), output)

            def encode_row(position: Array) -> tuple[Array, Array, WeightedSums]:
                row = self._read_sorted_row(workspace, output, position)
                weight, weight_limbs = self._read_weight(rows, context.weight_scale, row)
                deviation = self._read_target(rows, output, row) - median
                moment = scale.encode(weight * deviation, self.n_limbs)
                return row, deviation, (weight_limbs, moment)

            def get_entries(position: Array, cumulative_sums: WeightedSums) -> list[Write]:
                row, deviation, sums = encode_row(position)
                return [
                    (self._get_flat_index(rows, output, row), (position - segment.start, sums)),
                    (self._get_flat_index(rows, output, position), (deviation, cumulative_sums)),
                ]

            by_row, by_position = segment.scan_prefix_sums(
                lambda position: encode_row(position)[2],
                write=get_entries,
                buffers=[(arrays.rank, arrays.sums), (arrays.deviation, arrays.cumulative_sums)],
            ).buffers
            return _RankArrays(*by_row, *by_position), None

        arrays, _ = self._scan_outputs(prepare_output, workspace.arrays)
        return workspace._replace(arrays=arrays), context

    def _compute_side_cost(
        self, node: _Node, output: ArrayLike, side: WeightedMedian
    ) -> tuple[Array, Array]:
        """Return Σ w·|y − t| over one `side`, and t, which is the target at `side.rank`."""
        summary = node.summary
        node_median, scale = self._select_output((summary.medians, summary.moment_scales), output)
        deviation = self._read_deviation(node, output, node.segment.start + side.rank)
        above = tree_subtract(side.total, side.below)
        weight, moment = tree_subtract(above, side.below)
        cost = scale.decode(moment) - deviation * self._decode_weight(summary.weight_scale, weight)
        return cost, node_median + deviation

    def _decode_side_weights(self, node: _Node, left_weight: Limbs) -> tuple[Array, Array]:
        """Return the weights of both sides of a split of `node`, given its `left_weight`."""
        total = read_element(node.workspace.arrays.cumulative_sums[0], node.segment.stop - 1)
        weight_scale = node.summary.weight_scale
        return (
            self._decode_weight(weight_scale, left_weight),
            self._decode_weight(weight_scale, tree_subtract(total, left_weight)),
        )

    def create_scan_spec(
        self,
        node: _Node,
        get_row: Callable[[Array], Array],
        is_candidate: Callable[[Array], Array],
        scratch: AbsoluteErrorScratch,
    ) -> tuple[SplitScanSpec, AbsoluteErrorScratch]:
        """Compute the cost of every split now. The scan then sums only weights, and reads costs."""
        segment, arrays = node.segment, node.workspace.arrays

        def compute_medians(
            output: ArrayLike, use_upper: bool, median_scratch: PyTree
        ) -> tuple[Callable[[Array], _SplitMedians], PyTree]:
            def read_item(position: Array) -> tuple[Array, WeightedSums]:
                index = self._get_flat_index(node.rows, output, get_row(position))
                return read_element((arrays.rank, arrays.sums), index)

            def read_cumulative_sums(rank: Array) -> WeightedSums:
                return self._read_cumulative_sums(node, output, segment.start + rank)

            def compute_result(left: WeightedMedian, right: WeightedMedian) -> _SplitMedians:
                left_cost, left_median = self._compute_side_cost(node, output, left)
                right_cost, right_median = self._compute_side_cost(node, output, right)
                return _SplitMedians(left_cost + right_cost, left_median, right_median)

            query = MedianQuery(
                read_item, read_cumulative_sums, is_candidate, compute_result, use_upper
            )
            return segment.compute_medians(query, median_scratch)

        def add_output_costs(
            carry: tuple[PyTree, Array], output: ArrayLike
        ) -> tuple[tuple[PyTree, Array], None]:
            median_scratch, costs = carry
            get_result, median_scratch = compute_medians(output, False, median_scratch)

            def add_cost(earlier_cost: Array, position: Array) -> Write:
                is_initialized = cast(Array, output) > 0
                cost = jnp.where(is_initialized, earlier_cost, 0) + get_result(position).cost
                return position, cost

            return (median_scratch, segment.copy_entries(costs, jnp.int64(0), add_cost)), None

        if self.output_shape:  # monotonic constraints allow only one output
            costs = jnp.zeros(len(node.rows.origin)) if scratch.costs is None else scratch.costs
            carry = scratch.medians[0], costs
            (median_scratch, costs), _ = self._scan_outputs(add_output_costs, carry)
            kept_costs = None if scratch.costs is None else costs
            scratch = AbsoluteErrorScratch([median_scratch], kept_costs)
        else:
            answers = [
                compute_medians(0, use_upper, median_scratch)
                for use_upper, median_scratch in zip((False, True), scratch.medians)
            ]
            result_getters = [get_result for get_result, _ in answers]
            scratch = AbsoluteErrorScratch([updated for _, updated in answers], None)

        def evaluate_after(position: Array, left_weight: Limbs) -> SplitCandidate:
            def compute_values() -> tuple[Array, Array]:
                lower, upper = (get_result(position) for get_result in result_getters)
                left_value = (lower.left_median + upper.left_median) / 2
                return left_value, (lower.right_median + upper.right_median) / 2

            if self.output_shape:
                cost = self.average_outputs(read_element(costs, position))
            else:
                cost = result_getters[0](position).cost
            gain = node.summary.cost - cost
            return SplitCandidate(
                gain, self._decode_side_weights(node, left_weight), compute_values
            )

        def read_weight(position: Array) -> Limbs:
            return self._read_weight(node.rows, node.summary.weight_scale, get_row(position))[1]

        return SplitScanSpec(read_weight, (), evaluate_after), scratch

    def compute_category_term(self, node: _Node, row: Array) -> WeightedSums:
        """Return the weight of `row`, and its moment for each output."""
        weights, moments = node.workspace.arrays.sums
        return read_element(weights, row), self._gather_outputs(node, moments, row)

    def compute_category_profile(
        self, node: _Node, sums: WeightedSums, n_rows: Array
    ) -> tuple[Array, Array]:
        """Return the category's weight, and its mean targets minus those of `node`."""

        def compute_mean_deviations(weight_limbs: Limbs, moments: Limbs) -> tuple[Array, Array]:
            weight = self._decode_weight(node.summary.weight_scale, weight_limbs)
            return weight, node.summary.moment_scales.decode(moments).ravel() / weight

        weight, category_means = compute_mean_deviations(*sums)
        (weights, moments), last = node.workspace.arrays.cumulative_sums, node.segment.stop - 1
        _, node_means = compute_mean_deviations(
            read_element(weights, last), self._gather_outputs(node, moments, last)
        )
        return weight, category_means - node_means

    def evaluate_subset(
        self, node: _Node, sums: WeightedSums, n_rows: Array, is_left: Callable[[Array], Array]
    ) -> SplitCandidate:
        """Evaluate the split by one pass over all the rows of `node`, in each output's order.

        The pass tries every row's target as the prediction of each side. A median minimizes the
        cost, so the minimum over the pass is the side's cost.
        """
        segment, (left_weight, left_moments) = node.segment, sums

        def evaluate_output(_: None, output: ArrayLike) -> tuple[None, tuple[Array, list[Array]]]:
            left_total = left_weight, self._select_output(left_moments, output)
            node_total = self._read_cumulative_sums(node, output, segment.stop - 1)
            side_totals = left_total, tree_subtract(node_total, left_total)

            def read_left_sums(position: Array) -> WeightedSums:
                row = self._read_sorted_row(node.workspace, output, position)
                goes_left, index = is_left(row), self._get_flat_index(node.rows, output, row)
                return zero_unless(goes_left, read_element(node.workspace.arrays.sums, index))

            def evaluate_sides(
                position: Array, left: WeightedSums
            ) -> list[tuple[Array, list[Array]]]:
                """Return each side's negated cost here, and bounds on its medians' positions."""
                right = tree_subtract(self._read_cumulative_sums(node, output, position), left)
                results = []
                for below, total in zip((left, right), side_totals):
                    side = WeightedMedian(position - segment.start, below, total)
                    cost, _ = self._compute_side_cost(node, output, side)
                    results.append(
                        (-cost, _bound_median_positions(segment, position, below[0], total[0]))
                    )
                return results

            sides = segment.scan_prefix_sums(read_left_sums, maximize=evaluate_sides).maximum
            node_median = self._select_output(node.summary.medians, output)
            median_deviations = [
                [self._read_deviation(node, output, position) for position in median_positions]
                for _, median_positions in sides
            ]
            values = [node_median + (lower + upper) / 2 for lower, upper in median_deviations]
            negated_left_cost, negated_right_cost = (negated_cost for negated_cost, _ in sides)
            return None, (-negated_left_cost - negated_right_cost, values)

        results = self._scan_outputs(evaluate_output, None)
        costs, values = results[1]
        return SplitCandidate(
            gain=node.summary.cost - self.average_outputs(costs),
            weights=self._decode_side_weights(node, left_weight),
            get_values=lambda: (values[0], values[1]),
        )


def _bound_median_positions(
    segment: Segment, position: Array, cumulative_weight: Limbs, total_weight: Limbs
) -> list[Array]:
    """Return lower bounds on the positions of the lower and of the upper median, in target order.

    `cumulative_weight` is the weight up to and including `position`, out of `total_weight`. The
    maxima of these bounds over `segment` are the positions of the two medians.
    """
    is_below = (
        is_below_median(cumulative_weight, total_weight, use_upper) for use_upper in (False, True)
    )
    return [jnp.where(condition, position + 1, segment.start) for condition in is_below]
