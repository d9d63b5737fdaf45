"""Prediction with a fitted boosting model, after all its iterations or after each one."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from jaxcart.ensembles.base import BaseEnsemble, Floats
from jaxcart.estimators.importances import compute_feature_importances
from jaxcart.export.tree_sum import TreeSum, get_scaled_trees
from jaxcart.inputs.matrix import Matrix, MatrixLike
from jaxcart.protocols import TreeModel, check_fitted, encode_features, is_boosting_member


def get_common_learning_rate(learning_rates: Iterable[float]) -> float:
    """Return the first nonzero of the trees' `learning_rates`, or 1 if there is none.

    The raw predictions are `baseline + common rate * sum(tree * its rate / common rate)`. If all
    rates are equal, the factors inside the sum are exactly 1. Taking the first rate means that
    the trees of a later warm start do not change how the earlier ones are rounded.
    """
    return float(next(filter(None, learning_rates), 1.0))


class BaseAdditiveEnsemble(BaseEnsemble):
    """An ensemble that predicts a baseline plus the sum of each tree times its `learning_rate_`."""

    estimators_: NDArray[np.object_]  # of `BoostingMember`, shape (n_iterations, n_scores)
    baseline_: Floats
    init_: Any  # any fitted scikit-learn estimator, or None
    loss_: str

    @property
    def feature_importances_(self) -> Floats:
        """Each feature's fraction of the total impurity decrease of all the trees."""
        check_fitted(self)
        return compute_feature_importances(self._get_predictor().trees, "squared_error")

    @property
    def learning_rates_(self) -> Floats:
        """The learning rate of each round, which its members hold as `learning_rate_`."""
        check_fitted(self)
        return np.array(list(self._iterate_learning_rates()))[:: self.estimators_.shape[1]]

    @property
    def max_features_(self) -> int:
        """`max_features` as a count."""
        check_fitted(self)
        return self.estimators_[-1, 0].max_features_

    @property
    def n_estimators_(self) -> int:
        """The number of rounds, which is below `n_estimators` if the fit stopped early."""
        check_fitted(self)
        return len(self.estimators_)

    @property
    def n_trees_per_iteration_(self) -> int:
        """The number of scores: one per class if there are more than two, and otherwise one."""
        check_fitted(self)
        return self.estimators_.shape[1]

    def _convert_members(self, members: Iterable[object]) -> NDArray[np.object_]:
        """Return `members` as a 2D object array. A flat sequence has one tree per iteration."""
        array = np.asarray(members, object)
        return array[:, None] if array.ndim == 1 else array

    def _iterate_members(self) -> Iterable[TreeModel]:
        """Return the members in row-major order, in which tree i adds to score i % n_scores."""
        if self.estimators_.shape[1:] != self.baseline_.shape:
            raise ValueError(
                f"estimators_ must have shape (rounds, {len(self.baseline_)}), with one tree for "
                f"each score; got {self.estimators_.shape}."
            )
        return cast(Iterable[TreeModel], self.estimators_.flat)

    def _iterate_learning_rates(self) -> Iterator[float]:
        """Yield the `learning_rate_` of each member."""
        for member in self._iterate_members():
            if not is_boosting_member(member):
                raise ValueError("estimators_ holds a tree that has no learning_rate_.")
            yield member.learning_rate_

    def _get_common_learning_rate(self) -> float:
        """Return the learning rate that is factored out of the sum of the trees."""
        return get_common_learning_rate(self._iterate_learning_rates())

    def _compute_tree_factors(self) -> Floats:
        """Return each tree's learning rate divided by the common one."""
        return np.array(list(self._iterate_learning_rates())) / self._get_common_learning_rate()

    def _get_tree_sum(self) -> TreeSum:
        """Return the model as a baseline plus a sum of trees. Raise ValueError if it is not one."""
        if self.init_ is not None:
            raise ValueError(
                f"This {type(self).__name__} starts from the estimator given as init, so it is not "
                "just a sum of trees and cannot be converted. Fit it with init=None or 'zero'."
            )
        predictor = self._get_predictor()
        factor = self._get_common_learning_rate() * predictor.sum_scale
        return TreeSum(
            get_scaled_trees(predictor), self.baseline_, 1, factor, self._link, "boosting"
        )

    def _predict_raw_with_init(self, X: MatrixLike) -> Floats:
        """Return the raw predictions of `init_` for `X`, shape (n_scores, n_rows)."""
        raise NotImplementedError

    def _predict_baseline(self, X: MatrixLike) -> Floats:
        """Return the raw predictions for `X` without any tree: (n_scores, 1 or n_rows)."""
        return self.baseline_[:, None] if self.init_ is None else self._predict_raw_with_init(X)

    def _sum_trees(self, matrix: Matrix) -> tuple[Floats, float]:
        """Return the (n_scores, n_rows) sums of the trees for `matrix`, and their scale.

        The sums are in multiples of the scale, a power of two that prevents overflow.
        """
        predictor, options = self._get_predictor(), self._resolve_execution_options(matrix)
        sums = predictor.sum_leaf_values(matrix, len(self.baseline_), **options)
        return sums[:, :, 0, 0].T, predictor.sum_scale

    def _predict_raw(self, X: MatrixLike) -> Floats:
        """Return the raw predictions for `X`, shape (n_scores, n_rows)."""
        tree_sum, sum_scale = self._sum_trees(encode_features(self, X))
        return self._predict_baseline(X) + self._get_common_learning_rate() * sum_scale * tree_sum

    def _iterate_raw_stages(self, X: MatrixLike) -> Iterator[Floats]:
        """Yield the raw predictions for `X` after each iteration, shape (n_scores, n_rows)."""
        matrix = encode_features(self, X)
        baseline, predictor = self._predict_baseline(X), self._get_predictor()
        factor = self._get_common_learning_rate() * predictor.sum_scale
        n_scores, options = len(self.baseline_), self._resolve_execution_options(matrix)
        tree_sum = np.zeros((n_scores, matrix.shape[0]))
        all_leaves = predictor.iterate_leaves(matrix, **options)
        for index, (values, leaves) in enumerate(zip(predictor.get_scaled_values(), all_leaves)):
            tree_sum[index % n_scores] += values.take(leaves)
            if (index + 1) % n_scores == 0:
                yield baseline + factor * tree_sum
