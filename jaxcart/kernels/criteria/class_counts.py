"""The evaluator for Gini impurity and entropy, whose cost per row is the same for any class count.

A node's *majority class* is the one with the most weight, and all others are *minority classes*.
The cost of either side of a split follows from three sums (see `gini_entropy.py`): its weight, the
weight of its minority classes, and a sum of one *term* for each minority class, such as its weight
squared. When a row moves from the right side to the left, only the term of its own class changes.
So a scan adds up those changes, given the running weight of that one class, and never loops over
the classes. With two classes there is a single term, which follows from the minority weight.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.backends import Backend, GroupedSum, Segment
from jaxcart.kernels.criteria.evaluator import (
    NodeStatistics,
    NodeView,
    SplitCandidate,
    SplitEvaluator,
    SplitScanSpec,
    TrainingRows,
    WeightScale,
    divide_exactly,
    get_weight_unit,
)
from jaxcart.kernels.criteria.gini_entropy import Entropy, Gini, TabulatedEntropy
from jaxcart.kernels.primitives.fixed_point import FixedPointScale, Limbs
from jaxcart.kernels.primitives.pytrees import PyTree, tree_add, tree_subtract
from jaxcart.kernels.primitives.sort_keys import SortedColumns
from jaxcart.kernels.primitives.vectors import (
    argmax_last_axis,
    gather_elements,
    read_vector,
    sum_last_axis,
)
from jaxcart.runtime.floats import TOLERANCE


class ClassTotals(NamedTuple):
    """The class weights of a set of rows. All but `counts` have the evaluator's `output_shape`."""

    counts: Limbs  # the weight of each class, of shape (*output_shape, n_classes)
    majority_class: Array  # the index of the node's majority class
    minority_weight: Limbs  # the total weight of the minority classes
    terms: Limbs  # the sum of the minority classes' terms
    term_scale: FixedPointScale


class ClassCountSummary(NamedTuple):
    """What the search needs to know of one node."""

    weight_scale: WeightScale | None  # None for integer weights, which are summed as they are
    weight: Limbs
    cost: Array
    classes: ClassTotals


class _MinoritySums(NamedTuple):
    """The sums over the minority classes at one split. With two classes, the terms are empty."""

    left_weight: Limbs
    left_terms: Limbs = ()
    right_terms_change: Limbs = ()  # the right side's terms minus the whole node's


# With float weights, the workspace holds each row's weight in fixed point. With integer weights it
# is the table of `TabulatedEntropy`, or None for Gini impurity.
type _Workspace = Limbs | Array | None
type _Node = NodeView[_Workspace, ClassCountSummary]


@dataclass(frozen=True)
class ClassCountEvaluator(SplitEvaluator[_Workspace, ClassCountSummary, tuple[()]]):
    """The evaluator for `impurity`. `SplitEvaluator` documents the methods that it overrides."""

    n_classes: tuple[int, ...]  # the same for every output
    impurity: Gini | Entropy
    has_integer_weights: bool  # and their sum is less than the row capacity

    @property
    def weight_dtype(self) -> type:
        """int32 for integer weights, and else float64."""
        return np.int32 if self.has_integer_weights else np.float64

    @property
    def prepares_rows(self) -> bool:
        """Only float weights need to be encoded for each node."""
        return not self.has_integer_weights

    @property
    def orderable(self) -> bool:
        """With two classes, the best subset is a prefix in the order of one class's probability."""
        return self._is_binary

    @property
    def _is_binary(self) -> bool:
        """Whether every output has two classes."""
        return self.n_classes[0] == 2

    @property
    def _has_integer_terms(self) -> bool:
        """Whether the terms are squares of integers, which are summed without a scale."""
        return self.has_integer_weights and isinstance(self.impurity, Gini)

    def _get_impurity(self, workspace: _Workspace) -> Gini | Entropy:
        """Return the impurity's formulas, which use the table in `workspace` if it is one."""
        return TabulatedEntropy(workspace) if isinstance(workspace, Array) else self.impurity

    def _encode_weight(
        self, rows: TrainingRows, weight_scale: WeightScale | None, row: Array
    ) -> Limbs:
        """Return the weight of `row` as limbs. An integer weight is its own single limb."""
        if weight_scale is None:
            return (rows.read_weight(row),)
        return weight_scale.encode_weight(rows, row, self.n_limbs)

    def decode_weight(self, weight_scale: WeightScale | None, limbs: Limbs) -> Array:
        """Return the weight in `limbs`: an int64 if `weight_scale` is None, and else a float64."""
        return limbs[0] if weight_scale is None else weight_scale.sum_scale.decode(limbs)

    def _encode_term(
        self,
        workspace: _Workspace,
        weight_scale: WeightScale | None,
        term_scale: FixedPointScale,
        class_weight: Limbs,
    ) -> Limbs:
        """Return the term of a class that weighs `class_weight`, in fixed point."""
        weight = self.decode_weight(weight_scale, class_weight)
        term = self._get_impurity(workspace).compute_term(weight)
        return (term,) if self._has_integer_terms else term_scale.encode(term, self.n_limbs)

    def _compute_cost(
        self, node: _Node, weight: Limbs, minority_weight: Limbs, terms: Limbs
    ) -> Array:
        """Return each output's cost for some rows of `node`, from their three sums."""
        weight_scale, impurity = node.summary.weight_scale, self._get_impurity(node.workspace)
        majority = self.decode_weight(weight_scale, tree_subtract(weight, minority_weight))
        minority = self.decode_weight(weight_scale, minority_weight)
        if self._is_binary:
            term_sum = impurity.compute_term(minority)
        elif self._has_integer_terms:
            term_sum = terms[0]
        else:
            term_sum = node.summary.classes.term_scale.decode(terms)
        return impurity.compute_cost(majority, minority, term_sum)

    def _sum_minority_classes(
        self,
        workspace: _Workspace,
        weight_scale: WeightScale | None,
        counts: Limbs,
        majority_class: Array,
        term_scale: FixedPointScale | None,
    ) -> ClassTotals:
        """Return the totals for the class weights `counts`, of shape (*output_shape, n_classes).

        If `term_scale` is None, one is chosen that also holds the terms of any subset of the rows.
        """
        is_majority = majority_class[..., None] == jnp.arange(self.n_classes[0])
        minority_counts = tuple(jnp.where(is_majority, 0, limb) for limb in counts)
        minority_weight = tuple(map(sum_last_axis, minority_counts))
        if term_scale is None:
            minority = self.decode_weight(weight_scale, minority_weight).astype(float)
            term_scale = FixedPointScale.from_bound(self.impurity.bound_terms(minority))
        class_scale = FixedPointScale(*(field[..., None] for field in term_scale))
        class_terms = self._encode_term(workspace, weight_scale, class_scale, minority_counts)
        terms = tuple(map(sum_last_axis, class_terms))
        return ClassTotals(counts, majority_class, minority_weight, terms, term_scale)

    def _sum_classes(self, counts: Limbs) -> Limbs:
        """Return the total weight in `counts`. Every output has the same, so the first is used."""
        return tuple(sum_last_axis(limb[0] if self.output_shape else limb) for limb in counts)

    def create_grouped_sum(
        self,
        rows: TrainingRows,
        weight_scale: WeightScale | None,
        get_row: Callable[[Array], Array],
    ) -> GroupedSum[Limbs]:
        """Return the request to sum the weights of the rows `get_row(position)` by class."""

        def get_item(position: Array) -> tuple[Array, Limbs]:
            row = get_row(position)
            return read_vector(rows.y, row), self._encode_weight(rows, weight_scale, row)

        return GroupedSum(self.n_classes[0], get_item)

    def allocate_state(
        self, backend: Backend, rows: TrainingRows, sorted_y: SortedColumns | None
    ) -> tuple[_Workspace, ClassCountSummary]:
        """Return the workspace for `rows`, and an example summary."""

        def create_limbs(*shape: int) -> Limbs:
            return (jnp.zeros(shape, np.int64),) * self.n_limbs

        shape, capacity = self.output_shape, len(rows.origin)
        sums, counts = create_limbs(*shape), create_limbs(*shape, self.n_classes[0])
        classes = ClassTotals(counts, sums[0], sums, sums, FixedPointScale.create_zeros(shape))
        weight_scale = None if self.has_integer_weights else WeightScale.create_zeros()
        summary = ClassCountSummary(weight_scale, create_limbs(), jnp.zeros(()), classes)
        if not self.has_integer_weights:
            return create_limbs(capacity), summary
        if isinstance(self.impurity, Entropy):
            return self.impurity.compute_term(jnp.arange(capacity, dtype=float)), summary
        return None, summary

    def allocate_scratch(self, backend: Backend, rows: TrainingRows) -> tuple[()]:
        """Return an empty scratch."""
        return ()

    def compute_node_statistics(
        self, segment: Segment, rows: TrainingRows, workspace: _Workspace
    ) -> NodeStatistics[ClassCountSummary]:
        """Sum the weights of the `rows` in `segment` by class, and derive all else from them."""
        weight_scale = self.choose_weight_scale(segment, rows)
        counts = segment.sum_by_group(self.create_grouped_sum(rows, weight_scale, lambda row: row))
        return self.summarize_counts(segment, rows, workspace, weight_scale, counts)

    def compute_single_row_value(self, rows: TrainingRows, row: Array) -> Array:
        """Return a probability of 1 for each output's class in `row`."""
        one_hot = jax.nn.one_hot(read_vector(rows.y, row), self.n_classes[0], dtype=float)
        return one_hot.reshape(self.value_shape)

    def choose_weight_scale(self, segment: Segment, rows: TrainingRows) -> WeightScale | None:
        """Return the scale of the weights of the `rows` in `segment`, or None for integers."""
        return None if self.has_integer_weights else WeightScale.from_segment(segment, rows)

    def summarize_counts(
        self,
        segment: Segment,
        rows: TrainingRows,
        workspace: _Workspace,
        weight_scale: WeightScale | None,
        counts: Limbs,
    ) -> NodeStatistics[ClassCountSummary]:
        """Return the statistics of the `rows` in `segment`, from their class weights `counts`."""
        total, class_weights = self._sum_classes(counts), self.decode_weight(weight_scale, counts)
        weight = self.decode_weight(weight_scale, total).astype(float)
        majority_class = argmax_last_axis(class_weights)
        classes = self._sum_minority_classes(workspace, weight_scale, counts, majority_class, None)
        summary = ClassCountSummary(weight_scale, total, weight, classes)  # its cost is set below
        node = NodeView(segment, rows, workspace, summary)
        cost = self.average_outputs(
            self._compute_cost(node, total, classes.minority_weight, classes.terms)
        )
        return NodeStatistics(
            weight=weight,
            weight_unit=get_weight_unit(weight_scale),
            impurity=lax.max(cost / weight, 0.0),
            value=divide_exactly(class_weights, weight).reshape(self.value_shape),
            is_pure=jnp.all(self.decode_weight(weight_scale, classes.minority_weight) == 0),
            value_error=jnp.float64(TOLERANCE),
            context=summary._replace(cost=cost),
        )

    def prepare_node(
        self,
        segment: Segment,
        rows: TrainingRows,
        workspace: _Workspace,
        context: ClassCountSummary,
    ) -> tuple[_Workspace, ClassCountSummary]:
        """Write the encoded weight of each row in `segment` to `workspace`, if they are floats."""
        if not self.has_integer_weights:
            workspace = segment.write_entries(
                workspace, lambda row: (row, self._encode_weight(rows, context.weight_scale, row))
            )
        return workspace, context

    def _evaluate_split(
        self, node: _Node, left_weight: Limbs, minority: _MinoritySums
    ) -> SplitCandidate:
        """Return the split of `node` whose left side has `left_weight` and the `minority` sums."""
        summary, classes, left_minority = node.summary, node.summary.classes, minority.left_weight
        right_weight, right_minority = tree_subtract(
            (summary.weight, classes.minority_weight), (left_weight, left_minority)
        )
        change = minority.right_terms_change
        right_terms = tree_add(classes.terms, change) if change else ()
        costs = self._compute_cost(node, left_weight, left_minority, minority.left_terms)
        costs += self._compute_cost(node, right_weight, right_minority, right_terms)

        def to_float(limbs: Limbs) -> Array:
            return self.decode_weight(summary.weight_scale, limbs).astype(float)

        def compute_probabilities() -> tuple[Array, Array]:
            """Return each side's probability of class 1, of two classes."""
            minority_fractions = (
                to_float(left_minority) / to_float(left_weight),
                to_float(right_minority) / to_float(right_weight),
            )
            left, right = (
                jnp.where(classes.majority_class == 0, p, 1 - p) for p in minority_fractions
            )
            return left, right

        return SplitCandidate(
            gain=summary.cost - self.average_outputs(costs),
            weights=(to_float(left_weight), to_float(right_weight)),
            get_values=compute_probabilities,
        )

    def create_scan_spec(
        self,
        node: _Node,
        get_row: Callable[[Array], Array],
        is_candidate: Callable[[Array], Array],
        scratch: tuple[()],
    ) -> tuple[SplitScanSpec, tuple[()]]:
        """Sum the weights, and the changes to both sides' terms, in the order of `get_row`."""
        weight_scale, classes = node.summary.weight_scale, node.summary.classes

        def read_prepared_item(position: Array) -> tuple[Array, PyTree]:
            return read_vector((node.rows.y, node.workspace), get_row(position))

        if self.has_integer_weights:
            class_sums = self.create_grouped_sum(node.rows, weight_scale, get_row)
        else:
            class_sums = GroupedSum(self.n_classes[0], read_prepared_item)

        def compute_term_change(old_weight: Limbs, new_weight: Limbs) -> Limbs:
            new_term, old_term = (
                self._encode_term(node.workspace, weight_scale, classes.term_scale, weight)
                for weight in (new_weight, old_weight)
            )
            return tree_subtract(new_term, old_term)

        def move_row_left(position: Array, left: Limbs = ()) -> tuple[Limbs, _MinoritySums]:
            """Return what the row adds to the sums. `left` is its class's weight before it."""
            class_index, weight = class_sums.get_item(position)
            moved = tuple(
                jnp.where(class_index != classes.majority_class, limb, 0) for limb in weight
            )
            if self._is_binary:
                return weight, _MinoritySums(moved)
            if self.output_shape:  # index the flattened (output, class) counts
                class_index = jnp.arange(self.n_outputs) * class_sums.n_groups + class_index
            class_weight = gather_elements(jax.tree.map(jnp.ravel, classes.counts), class_index)
            right = tree_subtract(class_weight, left)
            left_change = compute_term_change(left, tree_add(left, moved))
            right_change = compute_term_change(right, tree_subtract(right, moved))
            return weight, _MinoritySums(moved, left_change, right_change)

        spec = SplitScanSpec(
            get_term=move_row_left,
            grouped_sums=[] if self._is_binary else [class_sums],
            evaluate_after=lambda position, sums: self._evaluate_split(node, *sums),
        )
        return spec, scratch

    def compute_category_term(self, node: _Node, row: Array) -> Limbs:
        """Return the weight of `row` as one-hot vectors, of shape (*output_shape, n_classes)."""
        is_class = read_vector(node.rows.y, row)[..., None] == jnp.arange(self.n_classes[0])
        weight = self._encode_weight(node.rows, node.summary.weight_scale, row)
        return tuple(jnp.where(is_class, limb, 0) for limb in weight)

    def compute_category_profile(
        self, node: _Node, sums: Limbs, n_rows: Array
    ) -> tuple[Array, Array]:
        """Return the category's weight, and its class probabilities minus those of `node`."""
        weight_scale, classes = node.summary.weight_scale, node.summary.classes

        def compute_probabilities(counts: Limbs) -> tuple[Array, Array]:
            class_weights = self.decode_weight(weight_scale, counts)
            weight = self.decode_weight(weight_scale, self._sum_classes(counts))
            if self._is_binary:
                # The minority's probability is better resolved. The sign keeps class 1's order.
                class_weights = jnp.where(
                    classes.majority_class == 0, class_weights[..., 1], -class_weights[..., 0]
                )
            return weight.astype(float), class_weights.ravel() / weight

        weight, probabilities = compute_probabilities(sums)
        return weight, probabilities - compute_probabilities(classes.counts)[1]

    def evaluate_subset(
        self, node: _Node, sums: Limbs, n_rows: Array, is_left: Callable[[Array], Array]
    ) -> SplitCandidate:
        """Evaluate the split from the left side's class weights `sums` alone."""
        classes = node.summary.classes
        left, right = (
            self._sum_minority_classes(
                node.workspace,
                node.summary.weight_scale,
                counts,
                classes.majority_class,
                classes.term_scale,
            )
            for counts in (sums, tree_subtract(classes.counts, sums))
        )
        minority = _MinoritySums(
            left.minority_weight, left.terms, tree_subtract(right.terms, classes.terms)
        )
        return self._evaluate_split(node, self._sum_classes(sums), minority)
