"""The random forest for classification."""

from typing import Any, ClassVar, cast

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Tags

from jaxcart.docstrings import inherit_docstring
from jaxcart.ensembles.base import FittedState, Floats
from jaxcart.ensembles.forest.base import BaseForest, OutOfBagMetric, create_forest_constraints
from jaxcart.estimators.accuracy import AccuracyMixin
from jaxcart.estimators.base import METHOD_ARGUMENTS_DOC
from jaxcart.estimators.classifier import DecisionTreeClassifier
from jaxcart.estimators.placement import handle_placement
from jaxcart.inputs.constraints import CLASS_WEIGHT, Constraint, allow_options
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.kernels.criteria import Criterion
from jaxcart.outputs import (
    compute_log_proba,
    convert_labels,
    convert_output,
    decode_labels,
    find_majority_class,
    get_classes_per_output,
    split_by_output,
)
from jaxcart.protocols import check_fitted
from jaxcart.runtime.arrays import AnyArray, NumpyArray
from jaxcart.runtime.devices import DeviceSpec


@inherit_docstring(METHOD_ARGUMENTS_DOC, DecisionTreeClassifier)
class RandomForestClassifier(AccuracyMixin, BaseForest):
    """The mean class probabilities of exact classification trees grown on bootstrap samples.

    Parameters
    ----------
    class_weight : dict, one dict per output, "balanced", "balanced_subsample" or None
        A factor on the weight of each class's rows, and thus on their probability of being drawn.
        "balanced_subsample" draws without that factor, then balances the classes of each sample.
    oob_score : bool or callable
        Score each training row's label by the trees that were grown without it. The score is
        accuracy, or `oob_score(y_true, y_pred)`.

    Attributes
    ----------
    classes_ : ndarray, or a list with one per output
        The sorted labels.
    oob_decision_function_ : ndarray of shape (rows, classes) or (rows, classes, outputs)
        The out-of-bag probabilities, if `oob_score` is set. NaN for a row that is in every sample.

    Examples
    --------
    >>> from jaxcart import RandomForestClassifier
    >>> forest = RandomForestClassifier(10, random_state=0).fit([[0], [1]] * 10, ["no", "yes"] * 10)
    >>> forest.predict([[1]]).tolist(), forest.predict_proba([[1]])
    (['yes'], array([[0., 1.]]))
    """

    _member_type = DecisionTreeClassifier
    _constraints: ClassVar[dict[str, Constraint]] = {
        **create_forest_constraints(DecisionTreeClassifier),
        "class_weight": CLASS_WEIGHT | allow_options(["balanced_subsample"]),
    }
    classes_: NumpyArray | list[NumpyArray]

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str | Criterion = "gini",
        max_depth: int | None = None,
        min_samples_split: int | float = 2,
        min_samples_leaf: int | float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: int | float | str | None = "sqrt",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = True,
        oob_score: bool | OutOfBagMetric = False,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
        warm_start: bool = False,
        class_weight: Any = None,
        ccp_alpha: float = 0.0,
        max_samples: int | float | None = None,
        monotonic_cst: Any = None,
        categorical_features: Any = "from_dtype",
        device: DeviceSpec = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.criterion = criterion
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.max_leaf_nodes = max_leaf_nodes
        self.min_impurity_decrease = min_impurity_decrease
        self.bootstrap = bootstrap
        self.oob_score = oob_score
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose
        self.warm_start = warm_start
        self.class_weight = class_weight
        self.ccp_alpha = ccp_alpha
        self.max_samples = max_samples
        self.monotonic_cst = monotonic_cst
        self.categorical_features = categorical_features
        self.device = device

    @handle_placement
    def predict(self, X: MatrixLike) -> AnyArray:
        """Return the most probable class of each row of `X`, shape (rows,) or (rows, outputs)."""
        codes = find_majority_class(self._predict_means(X))
        return convert_labels(X, decode_labels(codes, get_classes_per_output(self)))

    @handle_placement
    def predict_proba(self, X: MatrixLike) -> AnyArray | list[AnyArray]:
        """Return the trees' mean probabilities for `X`: (rows, classes), or one such per output."""
        proba = convert_output(X, self._predict_means(X))
        return split_by_output(proba, self.estimators_[0].tree_.n_classes)

    @handle_placement
    def predict_log_proba(self, X: MatrixLike) -> AnyArray | list[AnyArray]:
        """Return the natural logarithm of `predict_proba(X)`."""
        log_proba = convert_output(X, np.asarray(compute_log_proba(self._predict_means(X))))
        return split_by_output(log_proba, self.estimators_[0].tree_.n_classes)

    @property
    def n_classes_(self) -> int | NDArray[np.intp]:
        """The number of classes: an int, or an array with one count per output."""
        check_fitted(self)
        return cast(DecisionTreeClassifier, self.estimators_[0]).n_classes_

    @property
    def _should_balance_samples(self) -> bool:
        """Whether the classes are balanced within each bootstrap sample."""
        return self.class_weight == "balanced_subsample"

    def _apply_class_weight(self, data: Dataset) -> Dataset:
        """Return `data` with `class_weight` applied, unless each sample is balanced separately."""
        return data if self._should_balance_samples else data.apply_class_weight(self.class_weight)

    def _score_out_of_bag(self, y: NumpyArray, means: Floats) -> float:
        """Return the accuracy, or the user's `oob_score` metric, of `means` for the codes `y`."""
        predicted = find_majority_class(means)
        if not callable(self.oob_score):
            return float((predicted == y).all(axis=1).mean())
        classes = get_classes_per_output(self)
        return float(self.oob_score(decode_labels(y, classes), decode_labels(predicted, classes)))

    def _convert_out_of_bag_means(self, means: Floats) -> FittedState:
        """Return `means` as `oob_decision_function_`, whose last axis is that of the outputs."""
        proba = means[:, 0] if means.shape[1] == 1 else means.transpose(0, 2, 1)
        return {"oob_decision_function_": proba}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
