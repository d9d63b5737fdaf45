"""Choosing the evaluator for a criterion, its targets and its weights, on the host."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxcart.kernels.criteria.absolute_error import AbsoluteErrorEvaluator
from jaxcart.kernels.criteria.additive import AdditiveEvaluator
from jaxcart.kernels.criteria.class_counts import ClassCountEvaluator
from jaxcart.kernels.criteria.criterion import Criterion
from jaxcart.kernels.criteria.evaluator import SplitEvaluator
from jaxcart.kernels.criteria.gini_entropy import Entropy, Gini
from jaxcart.kernels.criteria.poisson import POISSON
from jaxcart.kernels.criteria.snapshot import snapshot_criterion
from jaxcart.kernels.criteria.squared_error import SQUARED_ERROR
from jaxcart.kernels.primitives.fixed_point import choose_limb_count

CLASSIFICATION_CRITERIA: dict[str, Gini | Entropy] = {
    "gini": Gini(),
    "entropy": Entropy(),
    "log_loss": Entropy(),
}
ADDITIVE_CRITERIA: dict[str, Criterion] = {"squared_error": SQUARED_ERROR, "poisson": POISSON}
REGRESSION_CRITERIA = (*ADDITIVE_CRITERIA, "absolute_error")


class WeightProperties(NamedTuple):
    """The properties of a tree's sample weights that decide how they are summed."""

    total_to_min_ratio: float  # their sum over the smallest positive one; may be infinite
    is_integer: bool = False  # they are integers whose sum is less than the row capacity
    is_bootstrap: bool = False  # their sum is at most the row count, like a bootstrap's counts


def create_split_evaluator(
    criterion: str | Criterion,
    n_classes: Sequence[int] | None,
    n_outputs: int,
    has_monotonic_constraints: bool,
    weights: WeightProperties | None,
) -> SplitEvaluator:
    """Return the evaluator for `criterion`, which is a valid name or a `Criterion`.

    `n_classes` has an entry for each output, and is None in a regressor. `weights` is None if every
    weight is 0 or 1. Fits that get equal evaluators can share their compiled kernels.
    """
    class_counts = None if n_classes is None else tuple(map(int, n_classes))
    n_limbs = 1 if weights is None else choose_limb_count(weights.total_to_min_ratio)
    if isinstance(criterion, str) and class_counts is not None:
        capacity = _round_up_class_count(max(class_counts))
        impurity = CLASSIFICATION_CRITERIA[criterion]
        # Integer weights have their own kernels, which are up to twice as fast. For Gini with two
        # classes they save a tenth: worth a compilation for a forest, but not for `class_weight`.
        is_saving_small = impurity == Gini() and capacity == 2 and n_limbs == 1
        has_integer_weights = weights is None or (
            weights.is_integer and (weights.is_bootstrap or not is_saving_small)
        )
        return ClassCountEvaluator(
            n_limbs=1 if has_integer_weights else n_limbs,
            n_outputs=n_outputs,
            n_classes=(capacity,) * n_outputs,
            impurity=impurity,
            has_integer_weights=has_integer_weights,
        )
    if criterion == "absolute_error":
        return AbsoluteErrorEvaluator(n_limbs, n_outputs, None, has_monotonic_constraints)
    if isinstance(criterion, str):
        return AdditiveEvaluator(n_limbs, n_outputs, class_counts, ADDITIVE_CRITERIA[criterion])
    snapshot = snapshot_criterion(criterion, class_counts)
    return AdditiveEvaluator(n_limbs, n_outputs, class_counts, snapshot)


def _round_up_class_count(n_classes: int) -> int:
    """Return the number of classes to compile for, so that similar `n_classes` share a kernel.

    It is exact from 2 to 16, and beyond that a multiple of an eighth of the next power of two.
    """
    step = 1 if n_classes <= 16 else 1 << (n_classes - 1).bit_length() - 3
    return max(2, -(-n_classes // step) * step)
