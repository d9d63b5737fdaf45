"""Gradient boosting for classification."""

from collections.abc import Iterator
from typing import Any, ClassVar, cast

import numpy as np
from numpy.typing import ArrayLike

from jaxcart.docstrings import inherit_docstring
from jaxcart.ensembles.base import Floats
from jaxcart.ensembles.boosting.base import BaseBoosting, create_boosting_constraints
from jaxcart.ensembles.boosting.losses import (
    BinomialLoss,
    ClassificationLoss,
    ExponentialLoss,
    MultinomialLoss,
)
from jaxcart.estimators.accuracy import AccuracyMixin
from jaxcart.estimators.base import METHOD_ARGUMENTS_DOC
from jaxcart.estimators.parameters import MonotonicConstraints
from jaxcart.estimators.placement import handle_placement
from jaxcart.estimators.regressor import DecisionTreeRegressor
from jaxcart.export.tree_sum import Link
from jaxcart.inputs.constraints import CLASS_WEIGHT, Constraint, allow_options
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.inputs.weights import ClassWeight
from jaxcart.outputs import convert_labels, convert_output, find_majority_class
from jaxcart.protocols import check_fitted
from jaxcart.runtime.arrays import AnyArray, NumpyArray
from jaxcart.runtime.devices import DeviceSpec

# Scores that differ by more cannot have tied probabilities, which then need not be computed.
MAX_TIED_SCORE_DIFFERENCE = 1e-9


@inherit_docstring(METHOD_ARGUMENTS_DOC, DecisionTreeRegressor)
class GradientBoostingClassifier(AccuracyMixin, BaseBoosting):
    """Class scores that are sums of exact regression trees.

    Two classes have one score, and more classes have one score each.

    Parameters
    ----------
    loss : "log_loss" or "exponential"
        "exponential" is AdaBoost's loss, for two classes only.
    init : estimator with `predict_proba`, "zero" or None
        The prediction before the first round. None is each class's fraction of the total weight.
    class_weight : dict, "balanced" or None
        A factor on the weights of the training rows, by label. "balanced" gives every class the
        same total weight.

    Attributes
    ----------
    classes_ : ndarray
        The sorted labels.

    Examples
    --------
    >>> from jaxcart import GradientBoostingClassifier
    >>> model = GradientBoostingClassifier(n_estimators=2).fit([[0], [1]], ["no", "yes"])
    >>> model.predict([[1]]).tolist(), model.predict_proba([[1]]).round(2)
    (['yes'], array([[0.41, 0.59]]))
    """

    _constraints: ClassVar[dict[str, Constraint]] = {
        **create_boosting_constraints("predict_proba"),
        "loss": allow_options(["log_loss", "exponential"]),
        "class_weight": CLASS_WEIGHT,
    }
    classes_: NumpyArray

    def __init__(
        self,
        *,
        loss: str = "log_loss",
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
        verbose: int = 0,
        max_leaf_nodes: int | None = None,
        warm_start: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int | None = None,
        tol: float = 1e-4,
        ccp_alpha: float = 0.0,
        l2_regularization: float = 0.0,
        monotonic_cst: MonotonicConstraints = None,
        class_weight: ClassWeight = None,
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
        self.verbose = verbose
        self.max_leaf_nodes = max_leaf_nodes
        self.warm_start = warm_start
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.tol = tol
        self.ccp_alpha = ccp_alpha
        self.l2_regularization = l2_regularization
        self.monotonic_cst = monotonic_cst
        self.class_weight = class_weight
        self.categorical_features = categorical_features
        self.device = device
        self.n_jobs = n_jobs

    @handle_placement
    def decision_function(self, X: MatrixLike) -> AnyArray:
        """Return the scores of `X`, shape (rows, classes).

        For two classes the shape is (rows,), and a positive score favours the second class.
        """
        scores = self._predict_raw(X)
        return convert_output(X, scores[0] if len(scores) == 1 else np.ascontiguousarray(scores.T))

    @handle_placement
    def predict(self, X: MatrixLike) -> AnyArray:
        """Return the most probable class of each row of `X`, shape (rows,)."""
        return convert_labels(X, self._to_labels(self._predict_raw(X)))

    @handle_placement
    def predict_proba(self, X: MatrixLike) -> AnyArray:
        """Return the probability of each class for `X`, shape (rows, classes)."""
        return convert_output(X, np.exp(self._to_log_proba(self._predict_raw(X))))

    @handle_placement
    def predict_log_proba(self, X: MatrixLike) -> AnyArray:
        """Return the logarithm of `predict_proba(X)`. It is finite even where that underflows."""
        return convert_output(X, self._to_log_proba(self._predict_raw(X)))

    @handle_placement
    def staged_decision_function(self, X: MatrixLike) -> Iterator[AnyArray]:
        """Yield the scores of `X` after each round: (rows, classes), or (rows, 1) for two."""
        return (convert_output(X, stage.T) for stage in self._iterate_raw_stages(X))

    @handle_placement
    def staged_predict(self, X: MatrixLike) -> Iterator[AnyArray]:
        """Yield `predict(X)` after each round."""
        return (convert_labels(X, self._to_labels(stage)) for stage in self._iterate_raw_stages(X))

    @handle_placement
    def staged_predict_proba(self, X: MatrixLike) -> Iterator[AnyArray]:
        """Yield `predict_proba(X)` after each round."""
        stages = self._iterate_raw_stages(X)
        return (convert_output(X, np.exp(self._to_log_proba(stage))) for stage in stages)

    @handle_placement
    def apply(self, X: MatrixLike) -> AnyArray:
        """Return the leaf of each row of `X` in each tree, shape (rows, rounds, scores)."""
        return self._find_member_leaves(X).reshape(-1, *self.estimators_.shape)

    @property
    def n_classes_(self) -> int:
        """The number of classes."""
        check_fitted(self)
        return len(self.classes_)

    @property
    def _link(self) -> Link:
        """The name of the loss, which determines how scores become probabilities."""
        return cast(Link, self.loss_)

    def _validate_fit_inputs(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> Dataset:
        """Return the encoded dataset, with `class_weight` applied to its weights."""
        data = super()._validate_fit_inputs(X, y, sample_weight)
        return data.apply_class_weight(self.class_weight)

    def _to_log_proba(self, raw_predictions: Floats) -> Floats:
        """Convert (n_scores, n_rows) `raw_predictions` to (n_rows, n_classes) log probabilities."""
        loss = self._create_loss(len(self.classes_))
        return np.ascontiguousarray(loss.compute_log_proba(raw_predictions).T)

    def _to_labels(self, raw_predictions: Floats) -> NumpyArray:
        """Convert (n_scores, n_rows) `raw_predictions` to the most probable label of each row."""
        if len(raw_predictions) == 1:
            (scores,) = raw_predictions
            indices = (scores > 0).view(np.uint8)
            is_tied = np.abs(scores) <= MAX_TIED_SCORE_DIFFERENCE
        else:
            scores = np.ascontiguousarray(raw_predictions)
            is_close = scores >= scores.max(axis=0) - MAX_TIED_SCORE_DIFFERENCE
            classes = np.arange(len(scores), dtype=np.min_scalar_type(len(scores)))
            indices = (is_close * classes[:, None]).max(axis=0)  # faster than `argmax`
            is_tied = is_close.sum(axis=0, dtype=classes.dtype) != 1
        if len(rows := is_tied.nonzero()[0]):
            indices[rows] = find_majority_class(
                np.exp(self._to_log_proba(raw_predictions[:, rows]))
            )
        return self.classes_.take(indices)

    def _create_loss(self, n_classes: int, name: str | None = None) -> ClassificationLoss:
        """Return the loss called `name`, by default `loss_`, for `n_classes` classes."""
        if (name or self.loss_) == "log_loss":
            return BinomialLoss() if n_classes == 2 else MultinomialLoss(n_classes)
        if n_classes != 2:
            raise ValueError(f"loss='exponential' needs 2 classes in y; got {n_classes}.")
        return ExponentialLoss()

    def _create_training_loss(self, data: Dataset) -> ClassificationLoss:
        """Return the loss that the parameter `loss` specifies for the classes of `data`."""
        assert data.classes is not None
        if np.count_nonzero(np.bincount(data.y[:, 0], data.weight)) < 2:
            raise ValueError(
                "y must have at least 2 classes among the rows with nonzero sample_weight; got "
                "only 1 class."
            )
        if self._is_warm_start and self.loss != self.loss_:
            raise ValueError(
                f"warm_start cannot change loss from {self.loss_!r} to {self.loss!r}: the scores "
                "of the earlier rounds would mean other probabilities."
            )
        return self._create_loss(len(data.classes[0]), self.loss)

    def _predict_raw_with_init(self, X: MatrixLike) -> Floats:
        """Return the probabilities of `init_` for `X` as (n_scores, n_rows) raw predictions."""
        init, classes = self.init_, self.classes_
        init_proba = np.asarray(init.predict_proba(X), np.float64).T
        # `init_` lacks any class whose rows all had zero weight.
        proba = np.zeros((len(classes), init_proba.shape[1]))
        proba[np.searchsorted(classes, getattr(init, "classes_", classes))] = init_proba
        return self._create_loss(len(classes)).to_raw_predictions(proba)
