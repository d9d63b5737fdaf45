"""The base class of the trees that select `ccp_alpha` by cross-validation."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import sklearn
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.base import MultiOutputMixin, clone
from tqdm import tqdm

from jaxcart.estimators.base import BaseCartEstimator, create_grower
from jaxcart.estimators.folds import FoldTask, SubtreeScoring, compute_fold_factors, read_splits
from jaxcart.estimators.parameters import resolve_hyperparameters
from jaxcart.estimators.path_scores import Floats, Scoring, find_path_score
from jaxcart.estimators.placement import handle_placement
from jaxcart.estimators.trees import BaseDecisionTree
from jaxcart.export.tree_sum import TreeSum
from jaxcart.inputs.constraints import NONE, Constraint, allow_integer, allow_options
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.kernels.criteria import Criterion
from jaxcart.protocols import ModelKind, check_fitted
from jaxcart.pruning.cost_complexity import compute_cv_alphas, count_leaves
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.floats import TOLERANCE
from jaxcart.runtime.threads import resolve_thread_count
from jaxcart.tree.structure import Tree


class _RowSplitter(Protocol):
    """A scikit-learn splitter, such as `KFold`."""

    def split(self, X: Any, y: Any, groups: Any) -> Iterable[tuple[ArrayLike, ArrayLike]]: ...


# The `cv` parameter.
type CrossValidator = int | _RowSplitter | Iterable[tuple[ArrayLike, ArrayLike]] | None

_SPLITS = Constraint(
    "a splitter or an iterable of (train, test) indices",
    lambda cv: not isinstance(cv, str) and (hasattr(cv, "split") or np.iterable(cv)),
)
_SCORER = Constraint(
    "a name from sklearn.metrics.get_scorer_names() or a callable (estimator, X, y)",
    lambda scoring: (
        scoring in sklearn.metrics.get_scorer_names()
        if isinstance(scoring, str)
        else callable(scoring)
    ),
)
_SEARCH_CONSTRAINTS = {
    "cv": NONE | allow_integer(2) | _SPLITS,
    "scoring": NONE | _SCORER,
    "rule": allow_options(["best", "1se"]),
}


def get_search_constraints(tree_type: type[BaseDecisionTree]) -> dict[str, Constraint]:
    """Return the constraints of `tree_type`, with the search's parameters replacing `ccp_alpha`."""
    constraints = tree_type._constraints | _SEARCH_CONSTRAINTS
    del constraints["ccp_alpha"]
    return constraints


class BaseDecisionTreeCV(MultiOutputMixin, BaseCartEstimator):
    """The base class of a tree that is pruned at the alpha that cross-validation selects.

    Parameters
    ----------
    cv : int, splitter, iterable of (train, test) indices, or None
        As for scikit-learn's `check_cv`. None is 5 folds.
    rule : "best" or "1se"
        Select the smallest tree with the best mean score, or within one standard error of it.

    Attributes
    ----------
    ccp_alphas_ : ndarray of shape (n_alphas,)
        The pruning path of the tree grown on all the data.
    n_leaves_ : ndarray of shape (n_alphas,)
        The number of leaves that each alpha keeps. `cv_table()` lists them with the scores.
    cv_alphas_ : ndarray of shape (n_alphas,)
        The alpha at which the folds' trees are pruned to score each step of the path: the geometric
        mean of the step's alpha and the next, and infinity for the last step.
    cv_scores_ : ndarray of shape (n_alphas, n_folds)
        Each fold's test score at each of `cv_alphas_`.
    ccp_alpha_, best_index_ : float and int
        The chosen alpha, and its index in `ccp_alphas_`.
    best_estimator_ : DecisionTreeClassifier or DecisionTreeRegressor
        The tree grown on all the data, pruned at `ccp_alpha_`.
    """

    _model_kind: ClassVar[ModelKind] = "tree_cv"
    _member_type: ClassVar[type[BaseDecisionTree]]
    criterion: str | Criterion
    cv: CrossValidator
    scoring: Scoring
    rule: str
    verbose: int
    ccp_alphas_: Floats
    n_leaves_: NDArray[np.intp] | None
    cv_alphas_: Floats
    cv_scores_: Floats
    best_index_: int
    ccp_alpha_: float
    best_estimator_: Any

    @handle_placement
    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Grow a tree on `X` and `y`, prune it at the best alpha, and return `self`.

        One more tree is grown for each fold, and scored at every alpha. `sample_weight` and
        `class_weight` apply to growing and to scoring.

        Parameters
        ----------
        groups : array of shape (n_rows,), or None
            Each row's group, for a splitter such as `GroupKFold`.
        """
        data = self._validate_fit_inputs(X, y, sample_weight)
        targets = _get_scorer_targets(data, y)
        template = self._create_template()

        # Common scores are computed for the whole path at once; others need a call per subtree.
        scoring = find_path_score(
            self.scoring, data.classes is not None, data.y.shape[1]
        ) or SubtreeScoring(sklearn.metrics.get_scorer(self.scoring), X, targets)
        accepts_weights = not isinstance(scoring, SubtreeScoring) or scoring.accepts_weights
        scoring_data = template._apply_class_weight(data) if accepts_weights else data
        weight_name = (
            "sample_weight" if scoring_data is data else "class_weight times sample_weight"
        )
        splits = read_splits(self._split_rows(X, data, targets, groups), scoring_data, weight_name)

        # The tree on all the rows gives the candidate alphas. The folds reuse its grower.
        n_threads = resolve_thread_count(self.n_jobs)
        grower = create_grower(self, data, math.ceil(n_threads / len(splits)))
        unpruned = clone(template)._fit_dataset(data, grower)
        alphas, _ = unpruned._compute_pruning_path()
        cv_alphas = compute_cv_alphas(alphas)

        task = FoldTask(template, data, cv_alphas, scoring, scoring_data.weight, growers=[grower])
        fold_scores = task.run_batches(
            FoldTask.score_folds, splits, resolve_hyperparameters(template, data), n_threads
        )
        if self.verbose:
            fold_scores = iter(tqdm(fold_scores, desc="Folds", total=len(splits)))
        scores = np.stack(list(fold_scores), axis=1)
        scores = scores * compute_fold_factors(splits, data, scoring_data)
        best = choose_step(scores, self.rule)

        self.__dict__.update(  # one update, so that a failed or interrupted fit changes nothing
            schema_=data.schema,
            ccp_alphas_=alphas,
            n_leaves_=count_leaves(unpruned.tree_, alphas),
            cv_alphas_=cv_alphas,
            cv_scores_=scores,
            best_index_=best,
            ccp_alpha_=float(alphas[best]),
            best_estimator_=unpruned.prune(ccp_alpha=float(alphas[best])),
        )
        return self

    @handle_placement
    def predict(self, X: MatrixLike) -> AnyArray:
        """Return the predicted class or value of each row of `X`.

        The shape is (n_rows,), or (n_rows, n_outputs) for several outputs.
        """
        return self._fitted_best_estimator.predict(X)

    @handle_placement
    def apply(self, X: MatrixLike) -> AnyArray:
        """Return the node index of the leaf that each row of `X` reaches."""
        return self._fitted_best_estimator.apply(X)

    @handle_placement
    def decision_path(self, X: MatrixLike) -> sparse.csr_matrix:
        """Return a sparse (n_rows, n_nodes) matrix with a 1 at each node that a row visits."""
        return self._fitted_best_estimator.decision_path(X)

    def get_depth(self) -> int:
        """Return the number of splits between the root and the deepest leaf."""
        return self._fitted_best_estimator.get_depth()

    def get_n_leaves(self) -> int:
        """Return the number of leaves."""
        return self._fitted_best_estimator.get_n_leaves()

    def cv_table(self) -> dict[str, NDArray[Any]]:
        """Return the pruning path as columns, for `pandas.DataFrame` or `polars.DataFrame`.

        There is a row for each step, with its `ccp_alpha` and `n_leaves`, the `cv_alpha` at
        which the folds were scored, their `mean_score` and its `standard_error`, and whether
        the row was `chosen`.

        Examples
        --------
        >>> from jaxcart import DecisionTreeRegressorCV
        >>> search = DecisionTreeRegressorCV(cv=2).fit([[0], [1]] * 4, [3, 5] * 4)
        >>> search.cv_table()["n_leaves"].tolist()
        [2, 1]
        """
        check_fitted(self)
        if self.n_leaves_ is None:
            raise ValueError(
                "cv_table requires n_leaves_, which was not saved with this model. Fit it again."
            )
        return {
            "ccp_alpha": self.ccp_alphas_.copy(),
            "n_leaves": self.n_leaves_.copy(),
            "cv_alpha": self.cv_alphas_.copy(),
            "mean_score": self.cv_scores_.mean(axis=1),
            "standard_error": compute_standard_error(self.cv_scores_),
            "chosen": np.arange(len(self.ccp_alphas_)) == self.best_index_,
        }

    @property
    def best_score_(self) -> float:
        """The folds' mean score for the chosen step of the path."""
        check_fitted(self)
        return float(self.cv_scores_[self.best_index_].mean())

    @property
    def tree_(self) -> Tree:
        """The pruned tree."""
        return self._fitted_best_estimator.tree_

    @property
    def feature_importances_(self) -> Floats:
        """The fraction of the total impurity decrease that is due to each feature."""
        return self._fitted_best_estimator.feature_importances_

    @property
    def surrogate_importances_(self) -> Floats:
        """Like `feature_importances_`, plus each surrogate's adjusted share of its split's gain."""
        return self._fitted_best_estimator.surrogate_importances_

    @property
    def n_outputs_(self) -> int:
        """The number of columns of y in fit."""
        return self._fitted_best_estimator.n_outputs_

    def _create_template(self) -> BaseDecisionTree:
        """Return an unfitted tree with this estimator's parameters, except those of the search."""
        names = self.get_params(deep=False).keys() - _SEARCH_CONSTRAINTS.keys()
        return self._member_type(**{name: getattr(self, name) for name in names})

    def _split_rows(
        self, X: MatrixLike, data: Dataset, targets: NDArray[Any], groups: ArrayLike | None
    ) -> Iterable[tuple[ArrayLike, ArrayLike]]:
        """Return the training rows and the test rows of each fold, as `cv` generates them.

        A user's splitter receives `targets`. The splitter that scikit-learn creates for an integer
        `cv` receives the class indices of `data`, since it stratifies only some types of label.
        """
        is_classifier = data.classes is not None
        splitter = sklearn.model_selection.check_cv(self.cv, data.y, classifier=is_classifier)
        return splitter.split(X, targets if splitter is self.cv else data.y, groups)

    def _get_tree_sum(self) -> TreeSum:
        """Return the pruned tree as a sum with one term."""
        return self._fitted_best_estimator._get_tree_sum()

    @property
    def _fitted_best_estimator(self) -> Any:
        """`best_estimator_`, raising `NotFittedError` before `fit`."""
        check_fitted(self)
        return self.best_estimator_


@np.errstate(invalid="ignore")
def compute_standard_error(scores: Floats) -> Floats:
    """Return the standard error of the mean of `scores` over the last axis; NaN for one fold."""
    if (n_folds := scores.shape[-1]) == 1:
        return np.full(scores.shape[:-1], np.nan)
    return scores.std(axis=-1, ddof=1) / np.sqrt(n_folds)


def choose_step(scores: Floats, rule: str) -> int:
    """Return the step of the pruning path that `rule` selects, given (n_alphas, n_folds) `scores`.

    Later steps are smaller trees. The result is the last step whose mean score ties with the best
    or, if `rule` is "1se", is within one standard error of it.
    """
    mean = scores.mean(axis=1)
    if not np.isfinite(mean).any():
        raise ValueError(
            "scoring gave no alpha a finite mean score. R², for one, needs two test rows in every "
            "fold: choose another scoring, or a cv with larger folds."
        )
    best = int(np.nanargmax(mean))
    if np.isinf(mean[best]):
        return int(np.flatnonzero(mean == mean[best])[-1])
    margin = TOLERANCE * np.abs(scores[best]).mean()
    last_tied = np.flatnonzero(mean >= mean[best] - margin)[-1]
    if rule == "1se" and scores.shape[1] > 1:
        margin += compute_standard_error(scores[last_tied])
    return int(np.flatnonzero(mean >= mean[best] - margin)[-1])


def _get_scorer_targets(data: Dataset, y: ArrayLike) -> NDArray[Any]:
    """Return `y` as splitters and scorers expect it: a NumPy array, 1D for one output."""
    if data.y.shape[1] > 1:
        return data.y if data.classes is None else np.asarray(y)
    return data.y[:, 0] if data.classes is None else data.classes[0][data.y[:, 0]]
