"""The training data, a node and a split, in exact arithmetic.

A node's *cost* is its weight times its impurity, and a split's *gain* is the node's cost minus its
children's. A node's *margin* is the difference in gain that counts as a tie there. The audited
model computes gains with rounding errors, so the checks require two gains to tie only if they
differ by under half a margin, and forbid it only if they differ by over two margins.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from jaxcart.testing.audit_case import AuditCase, Floats, Indices, Mask
from jaxcart.testing.oracle import exact
from jaxcart.testing.oracle.custom_criteria import HostCriterion, get_host_criterion

CUSTOM_CRITERION_TOLERANCE = 1e-9  # a user's criterion can be evaluated only in floats

Bound = Fraction | float  # a float is ±inf


class ExactDataset:
    """The targets and weights of `case` as integers, and its limits in the same arithmetic.

    `cost_function` is an exact equivalent of a user's criterion, if the caller has one.
    """

    def __init__(self, case: AuditCase, cost_function: exact.CostFunction | None = None) -> None:
        self.case, self.params, self.conventions = case, case.params, case.conventions
        criterion, has_weight = case.params.criterion, case.weight > 0
        self.cost_function = cost_function
        self.custom_criteria: list[HostCriterion] = []  # by output, if there is no cost function
        if isinstance(criterion, str):
            self.cost_function = exact.COST_FUNCTIONS[criterion]
        elif cost_function is None:
            class_counts: list[int | None] = [None] * case.y.shape[1]
            if case.n_classes:
                class_counts = [*case.n_classes]
            self.custom_criteria = [get_host_criterion(criterion, n) for n in class_counts]

        # Each weight or target is an integer times its unit. Targets are listed by output.
        self.weights, self.weight_unit = exact.to_integers(case.weight)
        if case.n_classes:
            outputs = [(y.astype(object), Fraction(1)) for y in case.y.T]
        else:
            outputs = [exact.to_integers(np.where(has_weight, y, 0.0)) for y in case.y.T]
        self.targets = [integers for integers, _ in outputs]
        self.target_units = [unit for _, unit in outputs]

        self.root = ExactNode(self, np.flatnonzero(has_weight))
        self.has_tie_rule = self.conventions.has_exact_rules and not self.custom_criteria
        self.min_leaf_weight = Fraction(self.params.min_weight_fraction_leaf) * self.root.weight
        self.min_gain = Fraction(self.params.min_impurity_decrease) * self.root.weight
        self.monotonic_cst = self.params.monotonic_cst
        self.l2_penalty = Fraction(self.params.l2_fraction) * self.root.weight
        # The model must treat a limit as met if it is missed by a relative `min_slack` or less,
        # and as not met if it is missed by more than `max_slack`.
        tolerance = self.conventions.tolerance
        self.min_slack = tolerance / 2 if self.conventions.has_exact_rules else -tolerance
        self.max_slack = 2 * tolerance

    @property
    def allows_every_split(self) -> bool:
        """Whether `ExactSplit.find_violated_limit` returns None for every split."""
        has_limit = self.params.min_samples_leaf > 1 or self.min_leaf_weight or self.monotonic_cst
        has_limit = has_limit or self.l2_penalty
        return not has_limit and self.cost_function is not exact.compute_poisson_cost


@dataclass(eq=False)
class ExactNode:
    """The nonzero-weight `rows` of a node, with its depth and the monotonic bounds on its value."""

    dataset: ExactDataset
    rows: Indices
    depth: int = 0
    bounds: tuple[Bound, Bound] = (-math.inf, math.inf)

    @cached_property
    def weights(self) -> list[int]:
        """The rows' weights, in multiples of `dataset.weight_unit`."""
        return self.dataset.weights[self.rows].tolist()

    @cached_property
    def targets(self) -> list[list[int]]:
        """The (output, row) targets, in multiples of `dataset.target_units`."""
        return [y[self.rows].tolist() for y in self.dataset.targets]

    @cached_property
    def weight(self) -> Fraction:
        """The total weight."""
        return sum(self.weights) * self.dataset.weight_unit

    @cached_property
    def target_ranges(self) -> list[tuple[Fraction, Fraction]]:
        """The minimum and the maximum target of each output."""
        outputs = zip(self.targets, self.dataset.target_units)
        return [(min(y) * unit, max(y) * unit) for y, unit in outputs]

    @cached_property
    def means(self) -> list[dict[int, Fraction]]:
        """By output: {class index: fraction} for the classes that occur, or else {0: mean}."""
        if self.dataset.case.n_classes is None:
            outputs = zip(self.targets, self.dataset.target_units)
            return [{0: exact.compute_mean(y, self.weights) * unit} for y, unit in outputs]
        total = sum(self.weights)
        class_weights = (exact.sum_class_weights(y, self.weights) for y in self.targets)
        return [
            {int(class_index): Fraction(weight, total) for class_index, weight in output.items()}
            for output in class_weights
        ]

    @cached_property
    def values(self) -> list[dict[int, Fraction]]:
        """The values of a leaf with these rows, in the layout of `means`."""
        if self.dataset.cost_function is not exact.compute_absolute_error_cost:
            return self.means
        outputs = zip(self.targets, self.dataset.target_units)
        return [{0: exact.compute_median(y, self.weights) * unit} for y, unit in outputs]

    @property
    def prediction(self) -> Fraction:
        """The number that `monotonic_cst` constrains: the value, or the fraction of class 1."""
        return self.values[0].get(1 if self.dataset.case.n_classes else 0, Fraction(0))

    @cached_property
    def shrinkage_cost(self) -> Fraction:
        """What an L2 penalty adds to the least squared error of a leaf with these rows."""
        penalty = self.dataset.l2_penalty
        return self.prediction**2 * self.weight * penalty / (self.weight + penalty)

    @cached_property
    def prediction_scale(self) -> Fraction:
        """The scale of the tolerance on `prediction`: the targets' range, plus their rounding."""
        low, high = self.target_ranges[0]
        return high - low + max(-low, high) / 1000

    @cached_property
    def output_costs(self) -> list[Fraction]:
        """The cost of each output."""
        dataset, compute_cost = self.dataset, self.dataset.cost_function
        if compute_cost is None:
            return self.compute_custom_costs(np.ones(len(self.rows), bool))
        outputs = zip(self.targets, dataset.target_units)
        if compute_cost in exact.COST_DEGREES:  # integers are faster than fractions
            degree = exact.COST_DEGREES[compute_cost]
            return [
                compute_cost(y, self.weights) * unit**degree * dataset.weight_unit
                for y, unit in outputs
            ]
        weights = [weight * dataset.weight_unit for weight in self.weights]
        return [compute_cost([target * unit for target in y], weights) for y, unit in outputs]

    @cached_property
    def cost(self) -> Fraction:
        """The mean of `output_costs`."""
        return sum(self.output_costs[1:], self.output_costs[0]) / len(self.output_costs)

    @cached_property
    def margin(self) -> Fraction:
        """The difference in cost that counts as a tie in this node."""
        dataset, root = self.dataset, self.dataset.root
        if dataset.custom_criteria:
            outputs = zip(dataset.custom_criteria, self.custom_statistics)
            rounding_error = sum(
                criterion.estimate_rounding_error(statistics, self.weight_fractions, centre)
                for criterion, (statistics, centre) in outputs
            )
            relative_margin = Fraction(CUSTOM_CRITERION_TOLERANCE) * abs(self.cost)
            return relative_margin + self.weight * Fraction(rounding_error + math.ulp(0))
        if dataset.conventions.has_exact_rules:
            return dataset.conventions.tolerance * self.cost
        # A pure root has no cost, but uncentred sums of its targets have rounding errors.
        magnitude = max(abs(low) for low, _ in root.target_ranges)
        scale = root.cost or root.weight * (magnitude + magnitude**2)
        return dataset.conventions.tolerance * scale

    @cached_property
    def weight_fractions(self) -> Floats:
        """Each row's fraction of the total weight."""
        weight = self.dataset.case.weight[self.rows]
        return weight / weight.sum()

    @cached_property
    def custom_statistics(self) -> list[tuple[Floats, Floats]]:
        """By output: the (row, statistic) values of a user's criterion, and their `centre`."""
        outputs, targets = [], self.dataset.case.y[self.rows].T
        for criterion, y, means in zip(self.dataset.custom_criteria, targets, self.means):
            class_means = [float(means.get(k, 0)) for k in range(criterion.n_classes or 1)]
            centre = np.array(class_means if criterion.n_classes else class_means[0])
            statistics = criterion.compute_statistics(criterion.encode_targets(y), centre)
            outputs.append((statistics, centre))
        return outputs

    def compute_custom_costs(self, mask: Mask) -> list[Fraction]:
        """Return, by output, the cost of the rows in `mask` by a user's criterion.

        The statistics are taken about this node's centre, as in the split search.
        """
        costs, fractions = [], self.weight_fractions[mask]
        outputs = zip(self.dataset.custom_criteria, self.custom_statistics)
        for criterion, (statistics, centre) in outputs:
            totals = np.array([[math.fsum(fractions * column) for column in statistics[mask].T]])
            impurity = criterion.compute_impurity(totals / math.fsum(fractions), centre)[0]
            if not np.isfinite(impurity):
                raise ValueError(
                    f"criterion gave a NaN or infinite impurity on these targets; got {impurity}."
                )
            costs.append(Fraction(impurity) * Fraction(math.fsum(fractions)) * self.weight)
        return costs

    @property
    def is_pure(self) -> bool:
        """Whether the targets of each output are all equal."""
        return all(low == high for low, high in self.target_ranges)

    def find_stopping_limit(self) -> str | None:
        """Return `max_depth` or `min_samples_split`, with its value, if it makes this a leaf."""
        params = self.dataset.params
        if params.max_depth is not None and self.depth >= params.max_depth:
            return f"max_depth={params.max_depth}"
        if len(self.rows) < params.min_samples_split:
            return f"min_samples_split={params.min_samples_split}"
        return None

    @property
    def must_be_leaf(self) -> bool:
        """Whether the node is pure, or has a limit that forbids every split."""
        return self.is_pure or self.find_stopping_limit() is not None


class ExactSplit:
    """A partition of `node` by `feature`. `goes_left` has one entry for each of the node's rows."""

    def __init__(self, node: ExactNode, feature: int, goes_left: Mask) -> None:
        self.node, self.feature, self.goes_left = node, feature, goes_left
        self.children = self.left, self.right = [
            ExactNode(node.dataset, node.rows[mask], node.depth + 1, node.bounds)
            for mask in (goes_left, ~goes_left)
        ]
        signs = node.dataset.monotonic_cst
        self.monotonic_sign = signs[feature] if signs else 0
        if self.monotonic_sign and node.dataset.params.has_value_bounds:
            # The mean of the children's predictions separates their subtrees.
            midpoint = (self.left.prediction + self.right.prediction) / 2
            lower, upper = self.children[:: self.monotonic_sign]
            lower.bounds, upper.bounds = (node.bounds[0], midpoint), (midpoint, node.bounds[1])

    @cached_property
    def gain(self) -> Fraction:
        """The node's cost minus its children's, with any L2 penalty."""
        node = self.node
        if node.dataset.l2_penalty:
            parent, left, right = (n.cost + n.shrinkage_cost for n in (node, *self.children))
            return parent - left - right
        if not node.dataset.custom_criteria:
            return node.cost - self.left.cost - self.right.cost
        left_costs = node.compute_custom_costs(self.goes_left)
        right_costs = node.compute_custom_costs(~self.goes_left)
        return node.cost - Fraction(sum(left_costs + right_costs), len(node.output_costs))

    def find_violated_limit(self, slack: Fraction) -> str | None:
        """Return a limit that the children violate by more than a relative `slack`, or None."""
        node, dataset, params = self.node, self.node.dataset, self.node.dataset.params
        if min(len(child.rows) for child in self.children) < params.min_samples_leaf:
            return f"min_samples_leaf={params.min_samples_leaf}"
        min_weight = dataset.min_leaf_weight
        if min_weight and min(child.weight for child in self.children) < min_weight * (1 - slack):
            return f"min_weight_fraction_leaf={params.min_weight_fraction_leaf}"
        is_poisson = dataset.cost_function is exact.compute_poisson_cost
        if is_poisson and not all(map(any, self.left.targets + self.right.targets)):
            return "the rule of criterion='poisson' that each child has a positive target"
        if dataset.l2_penalty and self.gain < -slack * node.cost:
            return "the rule of l2_regularization that a split does not raise the penalized loss"
        sign = self.monotonic_sign
        if sign or (dataset.monotonic_cst and not dataset.conventions.clips_values):
            error, (low, high) = slack * node.prediction_scale, node.bounds
            left, right = self.left.prediction, self.right.prediction
            is_out_of_bounds = min(left, right) + error < low or max(left, right) - error > high
            if is_out_of_bounds or (sign and sign * (left - right) > error):
                return f"monotonic_cst={list(dataset.monotonic_cst or ())}"
        return None

    def format_with_decrease(self) -> str:
        """Return the split's condition and its impurity decrease, for a message."""
        return f"{self} (decrease {exact.to_float(self.gain / self.node.dataset.root.weight)})"

    def __str__(self) -> str:
        case = self.node.dataset.case
        x = case.columns[self.feature, self.left.rows]
        left_values = np.unique(x[~np.isnan(x)])
        if case.is_categorical[self.feature]:
            condition = f"in categories {left_values.astype(int).tolist()}"
        else:
            condition = f"<= {left_values.max(initial=-np.inf)}"
        return f"feature {self.feature} {condition}{' or missing' * bool(np.isnan(x).any())}"
