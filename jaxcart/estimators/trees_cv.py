"""The trees that select their `ccp_alpha` by cross-validation."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from jaxcart.docstrings import inherit_docstring
from jaxcart.estimators.accuracy import AccuracyMixin
from jaxcart.estimators.base import METHOD_ARGUMENTS_DOC
from jaxcart.estimators.classifier import DecisionTreeClassifier
from jaxcart.estimators.cross_validation import (
    BaseDecisionTreeCV,
    CrossValidator,
    get_search_constraints,
)
from jaxcart.estimators.parameters import MonotonicConstraints
from jaxcart.estimators.path_scores import Scoring
from jaxcart.estimators.placement import handle_placement
from jaxcart.estimators.regressor import DecisionTreeRegressor
from jaxcart.inputs.features import CategoricalFeatures
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.inputs.weights import ClassWeight
from jaxcart.kernels.criteria import Criterion
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.devices import DeviceSpec


@inherit_docstring(METHOD_ARGUMENTS_DOC, DecisionTreeRegressor)
class DecisionTreeRegressorCV(RegressorMixin, BaseDecisionTreeCV):
    """A regression tree, pruned at the `ccp_alpha` that cross-validation chooses.

    It grows one tree per fold, and scores it for every step on the pruning path of all the data.

    Parameters
    ----------
    scoring : str, callable or None
        Any scikit-learn scorer. None is R². R² and the negated mean squared, root mean squared and
        mean absolute errors are computed for all alphas in one pass; any other scorer is called
        once for each distinct subtree.

    Examples
    --------
    >>> from jaxcart import DecisionTreeRegressorCV
    >>> search = DecisionTreeRegressorCV(cv=2).fit([[0], [1]] * 4, [3, 5] * 4)
    >>> search.ccp_alpha_, search.best_score_, search.predict([[1]])
    (0.0, 1.0, array([5.]))
    """

    _member_type = DecisionTreeRegressor
    _constraints = get_search_constraints(DecisionTreeRegressor)

    def __init__(
        self,
        *,
        cv: CrossValidator = None,
        scoring: Scoring = None,
        rule: str = "best",
        criterion: str | Criterion = "squared_error",
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: int | float = 2,
        min_samples_leaf: int | float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: int | float | str | None = None,
        random_state: int | np.random.RandomState | None = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        monotonic_cst: MonotonicConstraints = None,
        max_surrogates: int = 0,
        categorical_features: CategoricalFeatures = "from_dtype",
        device: DeviceSpec = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.cv = cv
        self.scoring = scoring
        self.rule = rule
        self.criterion = criterion
        self.splitter = splitter
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.random_state = random_state
        self.max_leaf_nodes = max_leaf_nodes
        self.min_impurity_decrease = min_impurity_decrease
        self.monotonic_cst = monotonic_cst
        self.max_surrogates = max_surrogates
        self.categorical_features = categorical_features
        self.device = device
        self.n_jobs = n_jobs
        self.verbose = verbose

    @handle_placement
    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the R² of the predictions for `X`, regardless of `scoring`."""
        return self._fitted_best_estimator.score(X, y, sample_weight)


@inherit_docstring(METHOD_ARGUMENTS_DOC, DecisionTreeClassifier)
class DecisionTreeClassifierCV(AccuracyMixin, BaseDecisionTreeCV):
    """A classification tree, pruned at the `ccp_alpha` that cross-validation chooses.

    An integer `cv` gives stratified folds. `class_weight` also applies to the test rows, unless the
    scorer takes no `sample_weight`. Each fold's tree has all the classes, and gives probability 0
    to those that its training rows lack.

    Parameters
    ----------
    scoring : str, callable or None
        Any scikit-learn scorer. None is accuracy or, with `loss_matrix`, the negated mean loss.
        Those, balanced accuracy and negated log loss are computed for all alphas in one pass; any
        other scorer is called once for each distinct subtree.

    Examples
    --------
    >>> from jaxcart import DecisionTreeClassifierCV
    >>> search = DecisionTreeClassifierCV(cv=2).fit([[0], [1]] * 4, ["no", "yes"] * 4)
    >>> search.get_n_leaves(), search.best_score_, search.predict([[1]]).tolist()
    (2, 1.0, ['yes'])
    """

    _member_type = DecisionTreeClassifier
    _constraints = get_search_constraints(DecisionTreeClassifier)

    def __init__(
        self,
        *,
        cv: CrossValidator = None,
        scoring: Scoring = None,
        rule: str = "best",
        criterion: str | Criterion = "gini",
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: int | float = 2,
        min_samples_leaf: int | float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: int | float | str | None = None,
        random_state: int | np.random.RandomState | None = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        class_weight: ClassWeight = None,
        loss_matrix: ArrayLike | None = None,
        chi2_alpha: float | None = None,
        chi2_bonferroni: bool = False,
        monotonic_cst: MonotonicConstraints = None,
        max_surrogates: int = 0,
        categorical_features: CategoricalFeatures = "from_dtype",
        device: DeviceSpec = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.cv = cv
        self.scoring = scoring
        self.rule = rule
        self.criterion = criterion
        self.splitter = splitter
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.random_state = random_state
        self.max_leaf_nodes = max_leaf_nodes
        self.min_impurity_decrease = min_impurity_decrease
        self.class_weight = class_weight
        self.loss_matrix = loss_matrix
        self.chi2_alpha = chi2_alpha
        self.chi2_bonferroni = chi2_bonferroni
        self.monotonic_cst = monotonic_cst
        self.max_surrogates = max_surrogates
        self.categorical_features = categorical_features
        self.device = device
        self.n_jobs = n_jobs
        self.verbose = verbose

    @handle_placement
    def predict_proba(self, X: MatrixLike) -> AnyArray | list[AnyArray]:
        """Return the class probabilities of each row of `X`: the class fractions in its leaf.

        The shape is (n_rows, n_classes). Several outputs give a list of such arrays.
        """
        return self._fitted_best_estimator.predict_proba(X)

    @handle_placement
    def predict_log_proba(self, X: MatrixLike) -> AnyArray | list[AnyArray]:
        """Return the logarithm of `predict_proba`, with -inf for a class that the leaf lacks."""
        return self._fitted_best_estimator.predict_log_proba(X)

    @property
    def classes_(self) -> NDArray[Any] | list[NDArray[Any]]:
        """The sorted labels: an array, or a list with one array per output."""
        return self._fitted_best_estimator.classes_

    @property
    def n_classes_(self) -> int | NDArray[np.intp]:
        """The number of classes: an int, or an array with one entry per output."""
        return self._fitted_best_estimator.n_classes_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
