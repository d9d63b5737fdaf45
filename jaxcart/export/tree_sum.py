"""`TreeSum`: the one formula that describes every kind of fitted estimator to the exporters."""

from dataclasses import replace
from typing import Literal, NamedTuple, Protocol, TypeGuard, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jaxcart.outputs import find_majority_class
from jaxcart.protocols import Model, check_fitted, is_model
from jaxcart.runtime.arrays import AnyArray, NumpyArray, get_array_namespace
from jaxcart.tree.ensemble_predictor import EnsemblePredictor
from jaxcart.tree.structure import Tree
from jaxcart.validation import create_model_type_error

# How scores become predictions. Pickles store these strings.
# - "value": the score is a regressor's prediction.
# - "log": the score is the logarithm of a regressor's prediction.
# - "shares": the score is a vector of class probabilities.
# - "log_loss", "exponential": a boosting classifier's loss. With several scores, the probabilities
#   are their softmax. A single score, times `get_log_odds_factor`, is the second class's log-odds.
Link = Literal["value", "log", "shares", "log_loss", "exponential"]


class TreeSum(NamedTuple):
    """A model as ``link(baseline + rate * sum of leaf values / divisor)``.

    The sum is taken for each score. There is one score, except in boosting with more than two
    classes, which has one per class. Tree `i` contributes to score ``i % n_scores``.
    """

    trees: tuple[Tree, ...]
    baseline: NDArray[np.float64]  # (n_scores,); zero except in boosting
    divisor: int  # the number of trees of a forest, otherwise 1
    # Boosting's learning rate, otherwise 1. If the sum would overflow, the trees' values are scaled
    # down, and this is scaled up by the same factor.
    rate: float
    link: Link
    kind: Literal["tree", "forest", "boosting"]

    @property
    def n_scores(self) -> int:
        """The number of separate sums."""
        return len(self.baseline)

    @property
    def n_outputs(self) -> int:
        """The number of columns of `y` in fit."""
        return self.trees[0].n_outputs


class ExportableModel(Model, Protocol):
    """An estimator with the hook that `get_tree_sum` calls. Every jaxcart estimator has it."""

    def _get_tree_sum(self) -> TreeSum: ...


def _is_exportable(value: object) -> TypeGuard[ExportableModel]:
    """Return whether `value` is a jaxcart estimator."""
    return is_model(value)


def get_tree_sum(model: object) -> TreeSum:
    """Return `model` as a `TreeSum`.

    Raises TypeError if `model` is not a jaxcart estimator, NotFittedError if it is not fitted, and
    ValueError if it is a boosting model with an `init` estimator.
    """
    if not _is_exportable(model):
        raise create_model_type_error(model, "a fitted jaxcart estimator")
    check_fitted(model)
    return model._get_tree_sum()


def has_raw_scores(link: Link) -> bool:
    """Return whether the scores of `link` need a sigmoid or a softmax to become probabilities."""
    return link in ("log_loss", "exponential")


def get_log_odds_factor(link: Link) -> float:
    """Return the factor from the raw score of a binary classifier with `link` to its log-odds."""
    return 2.0 if link == "exponential" else 1.0


def get_scaled_trees(predictor: EnsemblePredictor) -> tuple[Tree, ...]:
    """Return the trees of `predictor`, with `value` replaced by the terms that it adds up.

    A term differs from the tree's value if the members have different learning rates, or if the
    sum is scaled down to avoid overflow.
    """
    return tuple(
        tree if factor == 1 else replace(tree, value=tree.value * factor)
        for tree, factor in zip(predictor.trees, predictor.factors / predictor.sum_scale)
    )


def round_preserving_argmax(probabilities: AnyArray, dtype: DTypeLike) -> AnyArray:
    """Round `probabilities`, of shape (..., n_classes), to `dtype` and keep the predicted class.

    `predict` takes the first class within a tolerance of the maximum. Where a plain argmax of the
    rounded values would give another class, the predicted class is raised to one ulp above the
    maximum.
    """
    xp = get_array_namespace(probabilities)
    array = cast(NumpyArray, probabilities)  # a JAX array has the same methods
    predicted, rounded = find_majority_class(array), array.astype(dtype)
    is_argmax_wrong = (rounded.argmax(axis=-1) != predicted)[..., None]
    is_predicted = predicted[..., None] == xp.arange(probabilities.shape[-1])
    above_maximum = xp.nextafter(rounded.max(axis=-1, keepdims=True), np.inf)
    return xp.where(is_argmax_wrong & is_predicted, above_maximum, rounded)
