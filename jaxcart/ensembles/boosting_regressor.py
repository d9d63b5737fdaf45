"""Gradient boosting for regression."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin

from jaxcart.docstrings import inherit_docstring
from jaxcart.ensembles.base import Floats
from jaxcart.ensembles.boosting.base import BaseBoosting, create_boosting_constraints
from jaxcart.ensembles.boosting.losses import (
    AbsoluteErrorLoss,
    GammaLoss,
    HuberLoss,
    Loss,
    PinballLoss,
    PoissonLoss,
    SquaredErrorLoss,
)
from jaxcart.estimators.base import METHOD_ARGUMENTS_DOC
from jaxcart.estimators.parameters import MonotonicConstraints
from jaxcart.estimators.placement import handle_placement
from jaxcart.estimators.regressor import DecisionTreeRegressor
from jaxcart.export.tree_sum import Link
from jaxcart.inputs.constraints import Constraint, allow_number, allow_options
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.metrics import r2_score
from jaxcart.outputs import convert_output
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.devices import DeviceSpec

_LOG_LINK_LOSSES = ("poisson", "gamma")


@inherit_docstring(METHOD_ARGUMENTS_DOC, DecisionTreeRegressor)
class GradientBoostingRegressor(RegressorMixin, BaseBoosting):
    """A sum of exact regression trees, each fitted to the negative gradient of the loss.

    Parameters
    ----------
    loss : "squared_error", "absolute_error", "huber", "quantile", "poisson" or "gamma"
        The loss that the rounds minimise. "poisson" needs non-negative `y`, and "gamma" positive
        `y`. With either, the trees add up to the logarithm of the prediction.
    alpha : float
        For "quantile", the quantile to predict. For "huber", the quantile of the absolute errors
        above which the loss is linear.
    init : estimator, "zero" or None
        The prediction before the first round. None is the constant that minimises the loss.

    Examples
    --------
    >>> from jaxcart import GradientBoostingRegressor
    >>> model = GradientBoostingRegressor(n_estimators=2, learning_rate=0.5).fit([[0], [1]], [2, 6])
    >>> list(model.staged_predict([[0], [1]]))
    [array([3., 5.]), array([2.5, 5.5])]
    """

    _constraints: ClassVar[dict[str, Constraint]] = {
        **create_boosting_constraints("predict"),
        "loss": allow_options(
            ["squared_error", "absolute_error", "huber", "quantile", *_LOG_LINK_LOSSES]
        ),
        "alpha": allow_number(0, 1, "()"),
    }

    def __init__(
        self,
        *,
        loss: str = "squared_error",
        learning_rate: float = 0.1,
        n_estimators: int = 100,
        subsample: float = 1.0,
        criterion: str = "squared_error",
        min_samples_split: int | float = 2,
        min_samples_leaf: int | float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_depth: int | None = 3,
        min_impurity_decrease: float = 0.0,
        init: Any = None,
        random_state: int | np.random.RandomState | None = None,
        max_features: int | float | str | None = None,
        alpha: float = 0.9,
        verbose: int = 0,
        max_leaf_nodes: int | None = None,
        warm_start: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int | None = None,
        tol: float = 1e-4,
        ccp_alpha: float = 0.0,
        l2_regularization: float = 0.0,
        monotonic_cst: MonotonicConstraints = None,
        categorical_features: Any = "from_dtype",
        device: DeviceSpec = None,
        n_jobs: int | None = None,
    ) -> None:
        self.loss = loss
        self.learning_rate = learning_rate
        self.n_estimators = n_estimators
        self.subsample = subsample
        self.criterion = criterion
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_depth = max_depth
        self.min_impurity_decrease = min_impurity_decrease
        self.init = init
        self.random_state = random_state
        self.max_features = max_features
        self.alpha = alpha
        self.verbose = verbose
        self.max_leaf_nodes = max_leaf_nodes
        self.warm_start = warm_start
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.tol = tol
        self.ccp_alpha = ccp_alpha
        self.l2_regularization = l2_regularization
        self.monotonic_cst = monotonic_cst
        self.categorical_features = categorical_features
        self.device = device
        self.n_jobs = n_jobs

    @handle_placement
    def predict(self, X: MatrixLike) -> AnyArray:
        """Return the predicted value of each row of `X`, shape (rows,)."""
        return convert_output(X, self._to_predictions(self._predict_raw(X)))

    @handle_placement
    def staged_predict(self, X: MatrixLike) -> Iterator[AnyArray]:
        """Yield `predict(X)` after each round."""
        stages = self._iterate_raw_stages(X)
        return (convert_output(X, self._to_predictions(stage)) for stage in stages)

    @handle_placement
    def apply(self, X: MatrixLike) -> AnyArray:
        """Return the leaf that each row of `X` reaches in each tree, shape (rows, rounds)."""
        return self._find_member_leaves(X)

    @handle_placement
    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return R² of the predictions for `X`, computed in float64 for any input dtype."""
        predictions = self._to_predictions(self._predict_raw(X))
        return float(r2_score(y, predictions, sample_weight=sample_weight))

    @property
    def _link(self) -> Link:
        """Whether the score is the prediction or its logarithm."""
        return "log" if self.loss_ in _LOG_LINK_LOSSES else "value"

    def _to_predictions(self, raw_predictions: Floats) -> Floats:
        """Convert (1, n_rows) `raw_predictions` to predictions of shape (n_rows,)."""
        return np.exp(raw_predictions[0]) if self._link == "log" else raw_predictions[0]

    def _create_training_loss(self, data: Dataset) -> Loss:
        """Return the loss that the parameters `loss` and `alpha` specify."""
        if self._is_warm_start and (self.loss in _LOG_LINK_LOSSES) != (self._link == "log"):
            raise ValueError(
                f"warm_start cannot change loss from {self.loss_!r} to {self.loss!r}: only one of "
                "them sums the trees to the logarithm of the prediction."
            )
        alpha = float(self.alpha)
        return {
            "squared_error": SquaredErrorLoss(),
            "absolute_error": AbsoluteErrorLoss(),
            "huber": HuberLoss(alpha),
            "quantile": PinballLoss(alpha),
            "poisson": PoissonLoss(),
            "gamma": GammaLoss(),
        }[self.loss]

    def _predict_raw_with_init(self, X: MatrixLike) -> Floats:
        """Return the predictions of `init_` for `X` as (1, n_rows) raw predictions."""
        predictions = np.asarray(self.init_.predict(X), np.float64).reshape(1, -1)
        if self._link != "log":
            return predictions
        if not (is_positive := predictions[0] > 0).all():
            row = is_positive.argmin()
            raise ValueError(
                f"loss={self.loss_!r} requires positive predictions from init; row {row} has "
                f"{predictions[0, row]}."
            )
        return np.log(predictions)
