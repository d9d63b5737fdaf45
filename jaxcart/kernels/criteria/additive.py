"""The evaluator for a `Criterion`: an impurity that is a function of weighted averages.

Squared error, Poisson deviance and custom criteria all use it. Each row has a *term*: its weight,
its weighted deviation `y - centre` from the node's mean, and its weighted statistics, all in fixed
point. The prefix sums of the terms along a sorted column are the sums on the left of each split,
and `Criterion.gain` turns the sums of both sides into a gain.

The outputs are processed in *groups*, each as one array, so most lists here have an entry for each
group. A classifier has a group for each distinct number of classes, since a criterion must not see
a padded one-hot vector. A regressor has one group, unless `split_into_short_vectors` divides it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from jaxcart.kernels.backends import Backend, Segment
from jaxcart.kernels.criteria.criterion import Criterion, Side, compute_impurity, compute_statistics
from jaxcart.kernels.criteria.evaluator import (
    NodeStatistics,
    NodeView,
    SplitCandidate,
    SplitEvaluator,
    SplitScanSpec,
    TrainingRows,
    WeightScale,
    compute_value_error,
    divide_exactly,
    get_weight_unit,
)
from jaxcart.kernels.criteria.rounding import is_negative_beyond_rounding
from jaxcart.kernels.primitives.fixed_point import (
    MIN_TERMS_FOR_SMALL_ENCODING,
    FixedPointScale,
    Limbs,
)
from jaxcart.kernels.primitives.pytrees import allocate_buffers, tree_subtract
from jaxcart.kernels.primitives.sort_keys import SortedColumns
from jaxcart.kernels.primitives.vectors import read_vector, split_into_short_vectors

type _Statistics = list[list[Array]]  # for each group: the deviation, then the statistics


class AdditiveTerms(NamedTuple):
    """The fixed-point term of one row, or a sum of such terms."""

    weight: Limbs  # empty if the rows have no weights
    groups: list[list[Limbs]]  # for each group: the deviation, then each statistic that gain reads


class AdditiveSummary(NamedTuple):
    """What the search needs to know of one node."""

    centres: list[Array]  # the weighted mean of each group's targets
    scales: list[list[FixedPointScale]]  # of `AdditiveTerms.groups`
    weight_scale: WeightScale | None  # None if the rows have no weights
    total: AdditiveTerms  # over all the node's rows; zero until the node is prepared


# The workspace holds the term of every row. The histogram search has none, and recomputes them.
type _Workspace = AdditiveTerms | None
type _Node = NodeView[_Workspace, AdditiveSummary]


class _WeightedSummer(NamedTuple):
    """Computes order-independent weighted sums of floats over the rows of one node."""

    segment: Segment
    rows: TrainingRows
    weight_scale: WeightScale | None
    n_limbs: int

    def apply_weight[Tree](self, row: Array, values: Tree) -> Tree:
        """Return `values` multiplied by the weight of `row`."""
        if self.weight_scale is None:
            return values
        weight = self.weight_scale.read_weight(self.rows, row)
        return jax.tree.map(lambda value: weight * value, values)

    def sum_rows[Tree](self, get_values: Callable[[Array], Tree], max_magnitudes: Tree) -> Tree:
        """Return the weighted sum of `get_values(row)` over the rows, as floats.

        `max_magnitudes` bounds each weighted value. The bound on the sum that follows from it is
        loose, and one extra limb makes up for that.
        """
        bounds, structure = jax.tree.flatten(max_magnitudes)
        scales = [
            FixedPointScale.from_bound(
                bound * lax.max(self.segment.size, MIN_TERMS_FOR_SMALL_ENCODING)
            )
            for bound in bounds
        ]

        def encode_row(row: Array) -> list[Limbs]:
            values = jax.tree.leaves(self.apply_weight(row, get_values(row)))
            return [scale.encode_small(x, self.n_limbs + 1) for scale, x in zip(scales, values)]

        totals = self.segment.compute_sum(encode_row)
        return jax.tree.unflatten(structure, map(FixedPointScale.decode, scales, totals))


class _TargetStatistics(NamedTuple):
    """The total weight of a node, and the range and the weighted mean of each group's targets."""

    weight: Array
    minima: list[Array]
    maxima: list[Array]
    centres: list[Array]


def _get_magnitude(value: Array) -> Array:
    """Return `abs(value)`, with infinity in place of NaN, which a maximum would ignore."""
    return jnp.where(value == value, jnp.abs(value), np.inf)


@dataclass(frozen=True)
class AdditiveEvaluator(SplitEvaluator[_Workspace, AdditiveSummary, tuple[()]]):
    """The evaluator for `criterion`. `SplitEvaluator` documents the methods that it overrides."""

    criterion: Criterion

    @property
    def degree(self) -> int | None:
        """The degree that `criterion` declares."""
        return self.criterion.degree

    @property
    def orderable(self) -> bool:
        """Whether `criterion` declares itself orderable."""
        return self.criterion.orderable

    @property
    def needs_positive_sides(self) -> bool:
        """Whether `criterion` declares that it needs a positive target on each side."""
        return self.criterion.needs_positive_sides

    @property
    def _outputs_by_class_count(self) -> dict[int, NDArray[np.intp]]:
        """A classifier's groups: the indices of the outputs that have each number of classes."""
        counts = np.array(self.n_classes)
        return {n: np.flatnonzero(counts == n) for n in dict.fromkeys(self.n_classes or ())}

    def _read_targets(self, rows: TrainingRows, row: Array) -> list[Array]:
        """Return the targets of `row` for each group: floats, or one-hot vectors of classes."""
        y = read_vector(rows.y, row)
        if self.n_classes is None:
            return split_into_short_vectors(y)
        return [
            jax.nn.one_hot(y[outputs] if self.output_shape else y, n_classes, dtype=float)
            for n_classes, outputs in self._outputs_by_class_count.items()
        ]

    def _assemble_value(self, centres: list[Array]) -> Array:
        """Return the groups' `centres` as one array of `value_shape`, in the order of outputs."""
        if len(centres) == 1:
            return centres[0].reshape(self.value_shape)
        if self.n_classes is None:
            return jnp.concatenate(centres)[:, None]
        padded = [jnp.pad(c, [(0, 0), (0, self.value_shape[1] - c.shape[1])]) for c in centres]
        outputs = np.concatenate([*self._outputs_by_class_count.values()])
        return jnp.concatenate(padded)[outputs.argsort()]

    def _average_groups(self, groups: list[Array]) -> Array:
        """Return the mean over all outputs of `groups`, which has a scalar for each output."""
        return self.average_outputs(jnp.concatenate(groups) if len(groups) > 1 else groups[0])

    def _compute_statistics(self, y: Array, centre: Array, count: int | None = None) -> list[Array]:
        """Return `y - centre`, then the first `count` statistics of one group, or all if None."""
        statistics: Sequence[Array] = ()
        if count != 0:
            statistics = self.map_outputs(partial(compute_statistics, self.criterion))(y, centre)
        return [y - centre, *statistics[:count]]

    def _create_zero_terms(
        self, scales: list[list[FixedPointScale]], is_weighted: bool
    ) -> AdditiveTerms:
        """Return a term of zeros with the shapes of `scales`, and a weight if `is_weighted`."""

        def create_limbs(shape: tuple[int, ...]) -> Limbs:
            return (jnp.zeros(shape, np.int64),) * self.n_limbs

        groups = [[create_limbs(scale.unit.shape) for scale in group] for group in scales]
        return AdditiveTerms(create_limbs(()) if is_weighted else (), groups)

    def allocate_state(
        self, backend: Backend, rows: TrainingRows, sorted_y: SortedColumns | None
    ) -> tuple[AdditiveTerms, AdditiveSummary]:
        """Return a buffer for the term of each of `rows`, and an example summary."""
        targets, is_weighted = self._read_targets(rows, jnp.int64(0)), rows.weight is not None
        statistics = [self._compute_statistics(y, y, self.criterion.n_searched) for y in targets]
        scales = [[FixedPointScale.create_zeros(x.shape) for x in group] for group in statistics]
        terms = self._create_zero_terms(scales, is_weighted)
        weight_scale = WeightScale.create_zeros() if is_weighted else None
        summary = AdditiveSummary(targets, scales, weight_scale, terms)
        return allocate_buffers(len(rows.origin), terms), summary

    def allocate_scratch(self, backend: Backend, rows: TrainingRows) -> tuple[()]:
        """Return an empty scratch."""
        return ()

    def _summarize_targets(
        self, segment: Segment, rows: TrainingRows
    ) -> tuple[_WeightedSummer, _TargetStatistics]:
        """Return a summer for the `rows` in `segment`, and the statistics of their targets."""

        def get_extremes(row: Array) -> tuple[list[Array], list[Array], list[Array]]:
            targets = self._read_targets(rows, row)
            negated = [-y for y in targets]
            return targets, negated, [] if rows.weight is None else [rows.read_weight(row)]

        def get_heavy_targets(row: Array, is_heavy: Array) -> list[Array]:
            return [jnp.where(is_heavy, y, -np.inf) for y in self._read_targets(rows, row)]

        maxima, negated_minima, max_weights = segment.compute_max(get_extremes)
        minima = [-y for y in negated_minima]
        # The mean is computed as an offset from a reference target. With weights, that is the
        # target of a heavy row, so that the offset still resolves what far lighter rows add.
        weight_scale, references, ones = None, minima, []
        if rows.weight is not None:
            weight_scale, references = WeightScale.from_max_weight(
                segment, rows, max_weights[0], get_heavy_targets
            )
            ones = [jnp.float64(1)]  # whose weighted sum is the node's weight
        summer = _WeightedSummer(segment, rows, weight_scale, self.n_limbs)
        total_weights, offset_sums = summer.sum_rows(
            lambda row: (ones, tree_subtract(self._read_targets(rows, row), references)),
            jax.tree.map(lambda bound: 2 * bound, (ones, tree_subtract(maxima, minima))),
        )
        weight = total_weights[0] if total_weights else segment.size.astype(float)
        centres = [
            jnp.clip(reference + divide_exactly(offset_sum, weight), minimum, maximum)
            for reference, offset_sum, minimum, maximum in zip(
                references, offset_sums, minima, maxima
            )
        ]
        return summer, _TargetStatistics(weight, minima, maxima, centres)

    def compute_node_statistics(
        self, segment: Segment, rows: TrainingRows, workspace: _Workspace
    ) -> NodeStatistics[AdditiveSummary]:
        """Average the statistics over the `rows` in `segment`, and choose the search's scales.

        The impurity of a custom criterion is NaN if a statistic is not finite, and -inf if it is
        negative beyond rounding. The host turns both into errors.
        """
        summer, (weight, minima, maxima, centres) = self._summarize_targets(segment, rows)
        weight_scale, n_searched = summer.weight_scale, self.criterion.n_searched

        def compute_group_statistics(targets: list[Array]) -> _Statistics:
            return list(map(self._compute_statistics, targets, centres))

        def compute_row_statistics(row: Array) -> _Statistics:
            return compute_group_statistics(self._read_targets(rows, row))

        def select_summands(statistics: _Statistics) -> tuple[_Statistics, _Statistics]:
            """Return all statistics, and the magnitudes of those values that the search sums."""
            searched = [x if n_searched is None else x[: n_searched + 1] for x in statistics]
            return [group[1:] for group in statistics], jax.tree.map(jnp.abs, searched)

        if self.criterion.convex:  # the factor is there because scaled weights are under 2
            max_magnitudes = jax.tree.map(
                lambda at_min, at_max: 2 * jnp.maximum(abs(at_min), abs(at_max)),
                compute_group_statistics(minima),
                compute_group_statistics(maxima),
            )
        else:
            max_magnitudes = segment.compute_max(
                lambda row: jax.tree.map(
                    _get_magnitude, summer.apply_weight(row, compute_row_statistics(row))
                )
            )
        totals, total_magnitudes = summer.sum_rows(
            lambda row: select_summands(compute_row_statistics(row)),
            select_summands(max_magnitudes),
        )
        averages = [tuple(divide_exactly(total, weight) for total in group) for group in totals]
        compute_group_impurity = self.map_outputs(partial(compute_impurity, self.criterion))
        impurities = list(map(compute_group_impurity, averages, centres))
        impurity = lax.max(self._average_groups(impurities), 0.0)
        if not self.criterion.convex:  # a custom criterion, which may be invalid
            is_negative = self.map_outputs(partial(is_negative_beyond_rounding, self.criterion))
            checks = map(is_negative, impurities, averages, centres, minima, maxima)
            impurity = jnp.where(jnp.stack([x.any() for x in checks]).any(), -np.inf, impurity)
            # The integer sums would hide a statistic that is not finite.
            is_finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(max_magnitudes)])
            impurity = jnp.where(is_finite.all(), impurity, np.nan)
        scales = jax.tree.map(FixedPointScale.from_bound, total_magnitudes)
        is_weighted = weight_scale is not None
        return NodeStatistics(
            weight=weight,
            weight_unit=get_weight_unit(weight_scale),
            impurity=impurity,
            value=self._assemble_value(centres),
            is_pure=jnp.stack([jnp.all(low == high) for low, high in zip(minima, maxima)]).all(),
            value_error=compute_value_error(minima[0].ravel()[-1], maxima[0].ravel()[-1]),
            context=AdditiveSummary(
                centres, scales, weight_scale, self._create_zero_terms(scales, is_weighted)
            ),
        )

    def compute_single_row_value(self, rows: TrainingRows, row: Array) -> Array | None:
        """Return the targets of `row`, unless the criterion is a custom one."""
        return (
            self._assemble_value(self._read_targets(rows, row)) if self.criterion.convex else None
        )

    def _encode_row(
        self, rows: TrainingRows, summary: AdditiveSummary, row: Array
    ) -> AdditiveTerms:
        """Return the term of `row`, on the scales in the `summary` of its node."""
        weight_scale = summary.weight_scale
        weight = jnp.float64(1) if weight_scale is None else weight_scale.read_weight(rows, row)
        targets = self._read_targets(rows, row)
        groups = [
            [
                scale.encode(weight * value, self.n_limbs)
                for scale, value in zip(
                    scales, self._compute_statistics(y, centre, len(scales) - 1)
                )
            ]
            for y, centre, scales in zip(targets, summary.centres, summary.scales)
        ]
        if weight_scale is None:
            return AdditiveTerms((), groups)
        return AdditiveTerms(weight_scale.sum_scale.encode(weight, self.n_limbs), groups)

    def prepare_node(
        self, segment: Segment, rows: TrainingRows, workspace: _Workspace, context: AdditiveSummary
    ) -> tuple[_Workspace, AdditiveSummary]:
        """Write the term of each row in `segment` to `workspace`, and add up their total."""
        encode_row = partial(self._encode_row, rows, context)
        scan = segment.scan_prefix_sums(
            encode_row, write=lambda row, _: [(row, encode_row(row))], buffers=[workspace]
        )
        return scan.buffers[0], self.create_summary(context, scan.total)

    def create_summary(self, context: AdditiveSummary, total: AdditiveTerms) -> AdditiveSummary:
        """Return `context` with the node's `total`."""
        return context._replace(total=total)

    def compute_squared_deviation(self, node: _Node, row: Array) -> Array:
        """Return `weight * (y - centre) ** 2` for `row`, in a regressor with one output."""
        (y,), (centre,) = self._read_targets(node.rows, row), node.summary.centres
        weight_scale, square = node.summary.weight_scale, (y - centre) ** 2
        return square * (1 if weight_scale is None else weight_scale.read_weight(node.rows, row))

    def decode_sides(self, node: _Node, sums: AdditiveTerms, n_rows: Array) -> list[Side]:
        """Return one side of a split, for each group. It has `n_rows` rows, which total `sums`."""
        weight_scale = node.summary.weight_scale
        if weight_scale is None:
            weight = n_rows.astype(float)
        else:
            weight = weight_scale.sum_scale.decode(sums.weight)
        groups = (
            map(FixedPointScale.decode, scales, limbs)
            for scales, limbs in zip(node.summary.scales, sums.groups)
        )
        return [Side(weight, deviation, statistics) for deviation, *statistics in groups]

    def _evaluate_split(
        self, node: _Node, left_sums: AdditiveTerms, n_left: Array
    ) -> SplitCandidate:
        """Return the split of `node` whose left side has `n_left` rows, which total `left_sums`."""
        summary, n_rows = node.summary, node.segment.size
        lefts = self.decode_sides(node, left_sums, n_left)
        if summary.weight_scale is None:
            # No side is light enough for the difference to cancel, and floats are faster.
            rights = tree_subtract(self.decode_sides(node, summary.total, n_rows), lefts)
        else:
            right_sums = tree_subtract(summary.total, left_sums)
            rights = self.decode_sides(node, right_sums, n_rows - n_left)

        def compute_value(side: Side) -> Array:
            return (summary.centres[0] + side.deviation / side.weight).ravel()[-1]

        side_axes = Side(None, 0, 0)  # type: ignore[arg-type]  # all outputs share the weight
        compute_gain = self.map_outputs(self.criterion.gain, (side_axes, side_axes, 0))
        return SplitCandidate(
            gain=self._average_groups(list(map(compute_gain, lefts, rights, summary.centres))),
            weights=(lefts[0].weight, rights[0].weight),
            get_values=lambda: (compute_value(lefts[0]), compute_value(rights[0])),
        )

    def create_scan_spec(
        self,
        node: _Node,
        get_row: Callable[[Array], Array],
        is_candidate: Callable[[Array], Array],
        scratch: tuple[()],
    ) -> tuple[SplitScanSpec, tuple[()]]:
        """Sum the terms in the workspace of `node`, in the order of `get_row`."""

        def read_term(position: Array) -> _Workspace:
            return read_vector(node.workspace, get_row(position))

        def evaluate_after(position: Array, sums: AdditiveTerms) -> SplitCandidate:
            return self._evaluate_split(node, sums, position + 1 - node.segment.start)

        return SplitScanSpec(read_term, (), evaluate_after), scratch

    def compute_category_term(self, node: _Node, row: Array) -> AdditiveTerms:
        """Return the term of `row`, from the workspace if `node` has one."""
        if node.workspace is None:
            return self._encode_row(node.rows, node.summary, row)
        return read_vector(node.workspace, row)

    def compute_category_profile(
        self, node: _Node, sums: AdditiveTerms, n_rows: Array
    ) -> tuple[Array, Array]:
        """Return the category's weight, and its mean deviation from the centres of `node`."""
        sides = self.decode_sides(node, sums, n_rows)
        deviations = jnp.concatenate([side.deviation.ravel() for side in sides])
        return sides[0].weight, deviations / sides[0].weight

    def evaluate_subset(
        self, node: _Node, sums: AdditiveTerms, n_rows: Array, is_left: Callable[[Array], Array]
    ) -> SplitCandidate:
        """Evaluate the split from `sums` and `n_rows` alone, without calling `is_left`."""
        return self._evaluate_split(node, sums, n_rows)
