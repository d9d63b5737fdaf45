"""The base class of the forests: everything that classification and regression share."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.base import MultiOutputMixin
from sklearn.utils import check_random_state

from jaxcart.ensembles.base import (
    MAX_SEED,
    BaseEnsemble,
    FittedState,
    Floats,
    create_ensemble_constraints,
)
from jaxcart.ensembles.forest.bootstrap import redraw_member_rows, resolve_draw_count
from jaxcart.ensembles.forest.out_of_bag import N_FOLDS, OutOfBagAccumulator
from jaxcart.ensembles.forest.task import ForestTask
from jaxcart.ensembles.members import record_out_of_sample_rows
from jaxcart.ensembles.memory_checks import (
    MEMBER_BYTES,
    MemberMemoryCheck,
    estimate_out_of_bag_memory,
)
from jaxcart.estimators.importances import normalize_importances
from jaxcart.estimators.parameters import resolve_hyperparameters
from jaxcart.estimators.placement import handle_placement
from jaxcart.estimators.trees import BaseDecisionTree, create_fitted_tree
from jaxcart.export.tree_sum import TreeSum, get_scaled_trees
from jaxcart.growth.grower import TreeGrower
from jaxcart.inputs.constraints import (
    BOOLEAN,
    NONE,
    Constraint,
    allow_integer,
    allow_number,
    is_integer,
)
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.inputs.weights import SampleWeight
from jaxcart.protocols import ForestMember, ModelKind, check_fitted, copy_with, encode_features
from jaxcart.runtime.arrays import AnyArray, NumpyArray
from jaxcart.runtime.memory import require_memory
from jaxcart.runtime.threads import resolve_thread_count
from jaxcart.tree.ensemble_predictor import compute_scaled_mean
from jaxcart.tree.predict import build_decision_path

type OutOfBagMetric = Callable[[NumpyArray, NumpyArray], float]  # of (y_true, y_pred)

# The fitted attributes that a forest copies from its latest members.
_MEMBER_ATTRIBUTES = "n_samples_", "n_draws_", "draw_weight_", "classes_"
_POSITIVE = allow_number(0, brackets="()")


def create_forest_constraints(member_type: type[BaseDecisionTree]) -> dict[str, Constraint]:
    """Return the parameter constraints of a forest of `member_type` trees, by name."""
    positive_float = Constraint(
        "a positive float", lambda value: not is_integer(value) and _POSITIVE.is_satisfied_by(value)
    )
    return create_ensemble_constraints(member_type, "chi2_alpha", "chi2_bonferroni") | {
        "bootstrap": BOOLEAN,
        "oob_score": BOOLEAN | Constraint("a callable (y_true, y_pred)", callable),
        "max_samples": NONE | allow_integer(1) | positive_float,
    }


class BaseForest(MultiOutputMixin, BaseEnsemble):
    """The mean of trees that are grown on random rows and features.

    Parameters
    ----------
    n_estimators : int
        The number of trees.
    bootstrap : bool
        Draw each tree's rows with replacement. Otherwise every tree gets all the rows.
    max_samples : int, float or None
        The size of a bootstrap sample. None is the number of rows with nonzero weight. A float is
        a multiple of that number or of the total weight, whichever is larger.
    warm_start : bool
        Keep the trees of an earlier fit, and add to them until there are `n_estimators`.
    random_state : int, RandomState or None
        Seeds the bootstrap samples, the sampled features and the order of tied features. One seed
        gives the same forest for any `n_jobs`, device and joblib backend.
    n_jobs : int or None
        How many trees grow at once. None is what `joblib.parallel_config` sets, or else every
        core, or a worker's fraction of the cores inside joblib.

    Attributes
    ----------
    estimators_ : list of DecisionTreeClassifier or DecisionTreeRegressor
        The fitted trees. Each tree of a classifier has all the forest's labels in its `classes_`.
    oob_score_ : float
        The out-of-bag score. Present only with `oob_score`.
    n_samples_, n_draws_, draw_weight_
        The number of training rows, the size of a sample (None without `bootstrap`) and the rows'
        weights (None if there were none), for the latest trees. Each member has these three
        attributes too, and `estimators_samples_` is computed from them.
    """

    _model_kind: ClassVar[ModelKind] = "forest"
    _ensemble_only_parameters: ClassVar[set[str]] = {"class_weight"}
    bootstrap: bool
    max_samples: int | float | None
    oob_score: bool | OutOfBagMetric
    estimators_: list[ForestMember]
    n_samples_: int
    n_draws_: int | None
    draw_weight_: SampleWeight

    @handle_placement
    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Grow the trees and return the forest.

        A bootstrap draws each row with a probability that is proportional to its weight.
        """
        data = self._validate_fit_inputs(X, y, sample_weight)
        for name, value in ("max_samples", self.max_samples), ("oob_score", self.oob_score):
            if value and not self.bootstrap:
                raise ValueError(f"{name}={value!r} needs bootstrap=True; got bootstrap=False.")
        retained = self._get_retained_members(data)
        out_of_bag_bytes = estimate_out_of_bag_memory(data) if self.oob_score else 0
        require_memory(
            MEMBER_BYTES * (int(self.n_estimators) - len(retained)) + out_of_bag_bytes,
            f"a forest with n_estimators={self.n_estimators} and oob_score={bool(self.oob_score)}",
        )
        if self.oob_score:  # before any growth, so that a warm start on other rows fails quickly
            out_of_bag = OutOfBagAccumulator(data, self._resolve_execution_options(data.X))
            out_of_bag.add_members(retained, check_rows=True)

        generator = check_random_state(self.random_state)
        seeds = self._draw_new_seeds(generator, retained)
        if not seeds:
            message = (
                f"A warm start grows no trees unless n_estimators is raised above {len(retained)}."
            )
            warnings.warn(message, UserWarning, stacklevel=3)
        weighted_data, growers = self._apply_class_weight(data), list[TreeGrower]()
        members = self._grow_members(weighted_data, seeds, growers, out_of_bag_bytes)
        if self.bootstrap:
            record_out_of_sample_rows(members, data.X, resolve_thread_count(self.n_jobs))
        members = self._finish_members(members, data)
        latest = vars(members[0] if members else self)
        state: FittedState = {"schema_": data.schema, "estimators_": retained + members}
        state |= {name: latest[name] for name in _MEMBER_ATTRIBUTES if name in latest}

        if self.oob_score:
            out_of_bag.add_members(members)
            n_fold_trees = math.ceil(self.n_estimators / N_FOLDS)
            for fold_rows, fold_data in out_of_bag.iterate_folds(weighted_data.weight):
                seeds = generator.randint(MAX_SEED, size=n_fold_trees).tolist()
                fold_data = self._apply_class_weight(fold_data)
                out_of_bag.add_fold(self._grow_members(fold_data, seeds, growers), fold_rows)
            state |= self._copy_with_state(state)._compute_out_of_bag_state(data, out_of_bag)
        self._set_fitted_state(state)
        return self

    @handle_placement
    def apply(self, X: MatrixLike) -> AnyArray:
        """Return the leaf that each row of `X` reaches in each tree, shape (rows, trees)."""
        return self._find_member_leaves(X)

    @handle_placement
    def decision_path(
        self, X: MatrixLike
    ) -> tuple[sparse.csr_array | sparse.csr_matrix, NDArray[np.intp]]:
        """Return the nodes that each row of `X` visits, and the first column of each tree.

        The first result is the trees' sparse (rows, nodes) indicator matrices side by side.
        """
        leaves, trees = np.asarray(self._find_member_leaves(X)), self._get_trees()
        paths = build_decision_path(trees, leaves)
        return paths, np.cumsum([0, *(tree.node_count for tree in trees)])

    @property
    def estimator(self) -> BaseDecisionTree:
        """An unfitted tree of the members' type, with its default parameters."""
        return self._member_type(splitter=self._splitter)

    @property
    def estimator_(self) -> BaseDecisionTree:
        """An unfitted tree with the members' parameters."""
        check_fitted(self)
        return self._create_member_template()

    @property
    def estimators_samples_(self) -> list[NDArray[np.intp]]:
        """The indices of the rows that each tree was grown on. Each access draws them again."""
        check_fitted(self)
        return list(map(redraw_member_rows, self.estimators_))

    @property
    def feature_importances_(self) -> Floats:
        """Each feature's fraction of a tree's total impurity decrease, averaged over the trees."""
        check_fitted(self)
        self._get_predictor()  # validates the members
        importances = [member.feature_importances_ for member in self.estimators_]
        return normalize_importances(np.sum(importances, axis=0))

    @property
    def n_outputs_(self) -> int:
        """The number of columns of `y` in `fit`."""
        check_fitted(self)
        return self.estimators_[0].n_outputs_

    # Members share their `draw_weight_` array. Unlike pickle, joblib.dump writes an array again
    # for each object that refers to it. So the pickled state has one list of the distinct arrays,
    # `_draw_weights`, and a member's `draw_weight_` is an index into that list.

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        weights: list[Floats] = []
        index_by_id: dict[int, int] = {}
        members = []
        for member in state.get("estimators_", ()):
            if (weight := vars(member).get("draw_weight_")) is not None:
                index = index_by_id.setdefault(id(weight), len(weights))
                if index == len(weights):
                    weights.append(weight)
                member = copy_with(member, draw_weight_=index)
            members.append(member)
        if weights:
            state |= {"estimators_": members, "_draw_weights": weights}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if weights := state.pop("_draw_weights", None):
            for member in state["estimators_"]:
                if (index := vars(member).get("draw_weight_")) is not None:
                    member.draw_weight_ = weights[index]
        super().__setstate__(state)

    def _convert_members(self, members: Iterable[object]) -> list[object]:
        """Return `members` as a list. A list is not copied, so that it can be edited in place."""
        return members if isinstance(members, list) else list(members)

    def _apply_class_weight(self, data: Dataset) -> Dataset:
        """Return `data` with the weights by which the bootstrap draws its rows."""
        return data

    def _finish_members(self, members: list[ForestMember], data: Dataset) -> list[ForestMember]:
        """Return the new `members`, which were grown on `data`, as `estimators_` holds them."""
        return members

    @property
    def _should_balance_samples(self) -> bool:
        """Whether the classes are balanced within each bootstrap sample."""
        return False

    def _draw_new_seeds(
        self, generator: np.random.RandomState, retained: list[ForestMember]
    ) -> list[int]:
        """Return the seeds of the trees that a fit adds to the `retained` members.

        All `n_estimators` seeds are drawn from `generator`, so that a warm start gives the same
        forest as a single fit. The retained members normally have the first seeds, but not if the
        user edited `estimators_`, so the seeds in use are moved to the front and then dropped.
        """
        seeds = generator.randint(MAX_SEED, size=self.n_estimators).tolist()
        used_seeds = {member.random_state for member in retained}
        return sorted(seeds, key=lambda seed: seed not in used_seeds)[len(retained) :]

    def _grow_members(
        self, data: Dataset, seeds: list[int], growers: list[TreeGrower], reserved_bytes: int = 0
    ) -> list[ForestMember]:
        """Return one member for each of `seeds`, grown on a sample of `data`.

        The first call of a fit fills the list `growers`, and later calls reuse their sorted
        features. `reserved_bytes` of host memory are left free for the caller.
        """
        if not seeds:
            return []
        template = self._create_member_template()
        params = resolve_hyperparameters(template, data, shuffle_ties=True)
        n_draws = resolve_draw_count(self.max_samples, data) if self.bootstrap else None
        sampling = {
            "n_samples_": len(data.y),
            "n_draws_": n_draws,
            # A copy, since the caller may later change the array that it passed to `fit`.
            "draw_weight_": None if data.weight is None else data.weight.copy(),
        }
        task = ForestTask(
            template, data, params, n_draws, self._should_balance_samples, growers=growers
        )
        n_threads = resolve_thread_count(self.n_jobs)
        task.create_growers(n_threads)
        memory_check = MemberMemoryCheck(len(seeds), reserved_bytes=reserved_bytes)
        trees = task.run_batches(
            ForestTask.grow_batch,
            seeds,
            params,
            n_threads,
            memory_check.min_bytes,
            memory_check.add_trees,
        )
        return [
            create_fitted_tree(template, data, tree, random_state=seed, **sampling)
            for tree, seed in zip(self._show_progress(trees, "Trees", len(seeds)), seeds)
        ]

    def _compute_out_of_bag_state(
        self, data: Dataset, out_of_bag: OutOfBagAccumulator
    ) -> FittedState:
        """Return `oob_score_` and the out-of-bag predictions of `data`, by attribute name."""
        has_prediction, means = out_of_bag.tree_counts > 0, out_of_bag.compute_means()
        if not has_prediction.all():
            warnings.warn(
                f"{np.count_nonzero(~has_prediction)} rows are in every tree's sample, so they "
                "have no out-of-bag prediction and oob_score_ leaves them out. Increase "
                f"n_estimators={self.n_estimators}.",
                UserWarning,
                stacklevel=4,
            )
        is_scored = has_prediction if data.weight is None else has_prediction & (data.weight > 0)
        score = np.nan
        if is_scored.any():
            score = self._score_out_of_bag(data.y[is_scored], means[is_scored])
        return {"oob_score_": score, **self._convert_out_of_bag_means(means)}

    def _score_out_of_bag(self, y: NumpyArray, means: Floats) -> float:
        """Return the `oob_score` metric of the predictions `means` for the encoded targets `y`.

        `y` has shape (n_rows, n_outputs), and `means` (n_rows, n_outputs, n_classes).
        """
        raise NotImplementedError

    def _convert_out_of_bag_means(self, means: Floats) -> FittedState:
        """Return the attribute that holds the out-of-bag `means`, in scikit-learn's shape."""
        raise NotImplementedError

    def _get_tree_sum(self) -> TreeSum:
        """Return the forest as the sum of its trees, divided by their number."""
        predictor = self._get_predictor()
        trees, scale = get_scaled_trees(predictor), predictor.sum_scale
        return TreeSum(trees, np.zeros(1), len(self), scale, self._link, "forest")

    def _predict_means(self, X: MatrixLike) -> Floats:
        """Return the mean leaf value of each row of `X`, shape (n_rows, n_outputs, n_classes)."""
        matrix, predictor = encode_features(self, X), self._get_predictor()
        sums = predictor.sum_leaf_values(matrix, **self._resolve_execution_options(matrix))[:, 0]
        return compute_scaled_mean(sums, len(self), predictor.sum_scale)
