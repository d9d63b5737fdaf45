"""The base class of the boosting estimators: `fit` and its loop, for any loss."""

from collections import UserDict
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils import check_random_state, metadata_routing
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.validation import column_or_1d

from jaxcart.ensembles.base import MAX_SEED, FittedState, Floats, create_ensemble_constraints
from jaxcart.ensembles.boosting.additive_ensemble import (
    BaseAdditiveEnsemble,
    get_common_learning_rate,
)
from jaxcart.ensembles.boosting.booster import (
    AppliedIteration,
    Booster,
    IterationResult,
    ScoredIteration,
)
from jaxcart.ensembles.boosting.early_stopping import (
    EarlyStopping,
    ValidationSetStopping,
    split_validation_rows,
)
from jaxcart.ensembles.boosting.history import IterationHistory
from jaxcart.ensembles.boosting.losses import Loss
from jaxcart.ensembles.boosting.monotonic import is_monotonic
from jaxcart.ensembles.boosting.raw_predictions import InitialPredictions
from jaxcart.ensembles.boosting.training_state import NO_SEED, BoostingProblem
from jaxcart.ensembles.boosting.validation_set import check_initial_loss, read_validation_set
from jaxcart.ensembles.members import record_out_of_sample_rows
from jaxcart.ensembles.memory_checks import MemberMemoryCheck
from jaxcart.estimators.parameters import MonotonicConstraints, resolve_hyperparameters
from jaxcart.estimators.placement import handle_placement
from jaxcart.estimators.regressor import DecisionTreeRegressor
from jaxcart.inputs.constraints import NONE, Constraint, allow_integer, allow_number, allow_options
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.matrix import MatrixLike, take_rows
from jaxcart.inputs.targets import as_array
from jaxcart.inputs.weights import SampleWeight
from jaxcart.protocols import ModelKind
from jaxcart.runtime.arrays import NumpyArray
from jaxcart.runtime.memory import require_memory
from jaxcart.runtime.threads import resolve_thread_count

# Takes the iteration index, the model so far and a mapping of details. A true result stops the fit.
type Monitor = Callable[[int, Any, Any], object]


class _MonitorDetails(UserDict[str, object]):
    """A monitor's `details`. The raw predictions leave an accelerator only if it reads them."""

    def __getitem__(self, name: str) -> object:
        value = super().__getitem__(name)
        return np.asarray(value).T if name == "raw_predictions" else value


def create_boosting_constraints(init_method: str) -> dict[str, Constraint]:
    """Return boosting's parameter constraints. An `init` estimator must have `init_method`."""
    estimator = Constraint(
        f"an estimator with fit and {init_method}",
        lambda init: hasattr(init, "fit") and hasattr(init, init_method),
    )
    return create_ensemble_constraints(DecisionTreeRegressor) | {
        "criterion": allow_options(["squared_error", "friedman_mse", "deprecated"]),
        "learning_rate": allow_number(0, brackets="[)"),
        "l2_regularization": allow_number(0, brackets="[)"),
        "subsample": allow_number(0, 1, "(]"),
        "init": NONE | allow_options(["zero"]) | estimator,
        "validation_fraction": allow_number(0, 1, "()"),
        "n_iter_no_change": NONE | allow_integer(1),
        "tol": allow_number(0, brackets="[)"),
    }


class BaseBoosting(BaseAdditiveEnsemble):
    """An additive ensemble that is fitted by gradient boosting, one round at a time.

    Parameters
    ----------
    learning_rate : float
        The factor on the trees that the next fit grows. The trees of earlier fits keep their own.
    n_estimators : int
        The maximum number of rounds.
    subsample : float
        The fraction of the rows that each round draws, without replacement.
    l2_regularization : float
        Added to the sum of the weighted hessians in each leaf. It shrinks the leaf values, and the
        gains of the splits that make small leaves.
    monotonic_cst : sequence or dict by column name, of -1, 0 or 1
        Make the prediction, or the second class's probability, decrease or increase with a feature.
        It needs at most two classes, and no `init` estimator.
    n_iter_no_change : int or None
        Stop when the validation loss has not improved by `tol` over this many rounds. None
        disables early stopping.
    validation_fraction : float
        The fraction of the rows that `n_iter_no_change` sets aside, unless `fit` gets `X_val`.
    tol : float
        The minimum decrease in the validation loss that counts as an improvement.
    warm_start : bool
        Keep the rounds of an earlier fit, and add to them until there are `n_estimators`.
    random_state : int, RandomState or None
        Seeds `subsample`, `max_features` and the validation rows. It has no other effect.
    criterion : "squared_error", "friedman_mse" or "deprecated"
        All choose the same splits. The last is scikit-learn's default.

    Attributes
    ----------
    estimators_ : ndarray of DecisionTreeRegressor, of shape (rounds, scores)
        The fitted trees. There is one score, unless there are more than two classes.
    loss_ : str
        The loss of the latest fit.
    baseline_ : ndarray of shape (scores,)
        The constant that the trees are added to. It is zero unless `init` is None.
    init_ : estimator or None
        The fitted copy of `init`, if that is an estimator.
    train_score_ : ndarray of shape (rounds,)
        The mean loss after each round, on its in-bag rows.
    oob_scores_, oob_improvement_, oob_score_
        With `subsample` below 1: the mean loss after each round on its out-of-bag rows, the
        decrease of that loss, and its last value.
    validation_score_ : ndarray
        Minus the mean validation loss: before the first round, and then after each round that was
        grown. It is empty if the latest fit had no validation rows.
    best_iteration_ : int or None
        The number of rounds with the highest `validation_score_`, or None if that is empty. It is
        at least 1, and at least the number of rounds that a warm start began with.
    has_validation_set_ : bool
        Whether the latest fit was given `X_val`, and so trained on all the rows of `X`.
    seed_ : int
        The seed of all random choices, which a warm start keeps.
    """

    __metadata_request__fit: ClassVar = {"monitor": metadata_routing.UNUSED}

    _model_kind: ClassVar[ModelKind] = "boosting"
    _member_type = DecisionTreeRegressor
    _ensemble_only_parameters: ClassVar[set[str]] = {"criterion"}
    init: Any  # any scikit-learn estimator, "zero" or None
    l2_regularization: float
    learning_rate: float
    loss: str
    max_features: int | float | str | None
    monotonic_cst: MonotonicConstraints
    n_iter_no_change: int | None
    subsample: float
    tol: float
    validation_fraction: float
    best_iteration_: int | None
    has_validation_set_: bool
    seed_: int
    validation_score_: Floats

    @handle_placement
    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        monitor: Monitor | None = None,
        *,
        X_val: MatrixLike = None,
        y_val: ArrayLike | None = None,
        sample_weight_val: ArrayLike | None = None,
    ) -> Self:
        """Add rounds of trees until `n_estimators` or an early stop, and return the model.

        Parameters
        ----------
        monitor : callable or None
            Called after each round, as `monitor(round_index, model_so_far, details)`. The fit
            stops if it returns True.
        X_val, y_val, sample_weight_val : like X, y and sample_weight, or None
            A validation set. Each round is scored on it, `n_iter_no_change` stops by it, and the
            model keeps only its first `best_iteration_` rounds. `class_weight` does not apply.
        """
        data = self._validate_fit_inputs(X, y, sample_weight)
        if as_array(y, "y").ndim == 2:
            column_or_1d(data.y, warn=True)  # warns for one column, and raises for several
        loss = self._create_training_loss(data)
        loss.check_targets(data.y[:, 0], "y")
        self._check_monotonic_cst(data)
        validation_data = read_validation_set(self, data, X_val, y_val, sample_weight_val)
        if validation_data is not None:
            loss.check_targets(validation_data.y[:, 0], "y_val")
        has_validation_set = validation_data is not None
        seed = self._choose_seed(has_validation_set)
        data, validation_weight = self._split_validation_rows(data, seed, has_validation_set)
        state = self._create_initial_state(X, data, loss)
        state |= {"seed_": seed, "has_validation_set_": has_validation_set}

        n_retained, n_scores = state["estimators_"].shape
        indices = range(n_retained, self.n_estimators)
        memory_check = MemberMemoryCheck(
            len(indices) * n_scores,
            # A monitor gets a float64 copy of all the raw predictions.
            reserved_bytes=0 if monitor is None else 8 * n_scores * len(data.y),
            may_stop_early=monitor is not None or self.n_iter_no_change is not None,
        )
        initial_model = self._copy_with_state(state)
        booster = Booster(
            self._create_member_template(),
            initial_model._create_problem(X, data, validation_weight, loss),
            float(self.learning_rate),
            len(indices),
            memory_check.min_bytes,
            initial_model._create_validation_problem(X_val, validation_data, data, loss),
        )
        validation_loss = None
        if has_validation_set or validation_weight is not None:
            validation_loss = booster.compute_initial_losses(n_retained).validation
        if validation_data is not None:
            check_initial_loss(validation_loss, validation_data)
        oob_score = self._get_initial_oob_score(booster, n_retained)
        history = IterationHistory(state, oob_score, validation_loss, memory_check)

        early_stopping = self._create_early_stopping(has_validation_set, validation_loss)
        self._run_iterations(indices, booster, history, early_stopping, monitor, data.y[:, 0])
        state = history.get_state(ends_at_best=has_validation_set)
        new_members = state["estimators_"][n_retained:].flat
        sampled = [member for member in new_members if member.tree_.float32_sides is not None]
        record_out_of_sample_rows(sampled, data.X, resolve_thread_count(self.n_jobs))
        self._set_fitted_state(state)
        return self

    def get_metadata_routing(self) -> MetadataRequest:
        """Return the metadata requests. With auto-requests on, `fit` takes a validation set."""
        requests = super().get_metadata_routing()
        requests.fit.add_auto_request("X_val", "y_val", "sample_weight_val")
        return requests

    def _run_iterations(
        self,
        indices: range,
        booster: Booster,
        history: IterationHistory,
        early_stopping: EarlyStopping | ValidationSetStopping | None,
        monitor: Monitor | None,
        y: NumpyArray,
    ) -> None:
        """Run the iterations `indices` with `booster`, and append them to `history`.

        Iterations are normally scored and assembled during later ones, while those trees grow in
        the background. A `monitor`, which is shown the targets `y`, and `early_stopping` both need
        each result before the next iteration starts, so with them it is assembled at once.
        """

        def record_iterations(last_index: int) -> IterationResult:
            results = booster.assemble_iterations(unassembled)
            for index, result in enumerate(results, last_index + 1 - len(results)):
                self._check_validation_loss(result, index)
                history.append_iteration(result)
            unassembled.clear()
            return results[-1]

        unscored: AppliedIteration | None = None
        unassembled: list[ScoredIteration] = []

        for index in self._show_progress(indices, "Rounds", len(indices)):
            started = booster.start_iteration(index)
            if unscored is not None:
                unassembled.append(booster.score_iteration(unscored))
                if booster.should_assemble(unassembled):
                    record_iterations(index - 1)
            unscored = booster.apply_iteration(started)
            if monitor is None and early_stopping is None and index < indices[-1]:
                continue

            unassembled.append(booster.score_iteration(unscored))
            result, unscored = record_iterations(index), None
            if monitor is not None:
                details = _MonitorDetails(result._asdict(), y=y)
                details["raw_predictions"] = booster.read_raw_predictions()
                if monitor(index, self._copy_with_state(history.get_state()), details):
                    break
                del details  # free the raw predictions before the next iteration
            if early_stopping and early_stopping.should_stop(result.validation_score):
                break

    def _create_early_stopping(
        self, has_validation_set: bool, initial_loss: float | None
    ) -> EarlyStopping | ValidationSetStopping | None:
        """Return the stopping rule, if any, for a fit whose validation loss is `initial_loss`."""
        if self.n_iter_no_change is None or initial_loss is None:
            return None
        if has_validation_set:
            return ValidationSetStopping(self.n_iter_no_change, self.tol, initial_loss)
        return EarlyStopping(self.n_iter_no_change, self.tol)

    def _check_validation_loss(self, result: IterationResult, iteration_index: int) -> None:
        """Raise ValueError if the validation loss in `result` is infinite."""
        if np.isinf(result.validation_score):
            raise ValueError(
                f"The validation loss overflowed in round {iteration_index + 1}, so rounds cannot "
                f"be compared. Lower learning_rate={self.learning_rate}, or scale y down."
            )

    def _create_training_loss(self, data: Dataset) -> Loss:
        """Return the loss for a fit on `data`. Raise ValueError if `loss` is invalid for it."""
        raise NotImplementedError

    def _check_monotonic_cst(self, data: Dataset) -> None:
        """Raise ValueError unless `monotonic_cst` suits `data`, and holds where the fit starts."""
        if self.monotonic_cst is None:
            return
        signs = resolve_hyperparameters(self._create_member_template(), data).monotonic_cst
        if signs is None:
            return
        init = self.init_ if self._is_warm_start else self.init
        if hasattr(init, "fit"):
            raise ValueError(
                "monotonic_cst needs init=None or 'zero', since it cannot constrain the "
                f"predictions of another estimator; got init={init!r}."
            )
        for index, tree in enumerate(self._get_trees() if self._is_warm_start else ()):
            if not is_monotonic(tree, signs):
                raise ValueError(
                    f"warm_start keeps the earlier rounds, and round {index + 1} violates "
                    f"monotonic_cst={self.monotonic_cst!r}. Fit with warm_start=False."
                )

    def _choose_seed(self, has_validation_set: bool) -> int:
        """Return `seed_` for this fit. A fit with no random choice does not use `random_state`."""
        if self._is_warm_start and self.seed_ != NO_SEED:
            return self.seed_
        splits_rows = self.n_iter_no_change is not None and not has_validation_set
        if self.subsample == 1 and self.max_features is None and not splits_rows:
            return NO_SEED
        return int(check_random_state(self.random_state).randint(1, MAX_SEED))

    def _split_validation_rows(
        self, data: Dataset, seed: int, has_validation_set: bool
    ) -> tuple[Dataset, SampleWeight]:
        """Return `split_validation_rows` of `data`, or `(data, None)` if no rows are set aside."""
        if self.n_iter_no_change is None or has_validation_set:
            return data, None
        return split_validation_rows(data, float(self.validation_fraction), seed)

    def _create_initial_state(self, X: MatrixLike, data: Dataset, loss: Loss) -> FittedState:
        """Return the fitted attributes before the first iteration of a fit on `X` and `data`."""
        if self._is_warm_start:
            state = {name: value for name, value in vars(self).items() if name.endswith("_")}
            members = np.array(self._get_retained_members(data), object)
            members = members.reshape(self.estimators_.shape)
            return state | {"schema_": data.schema, "estimators_": members, "loss_": self.loss}
        baseline = loss.compute_baseline(data.y[:, 0], data.weight)
        return {
            "schema_": data.schema,
            "estimators_": np.empty((0, len(baseline)), object),
            "baseline_": baseline if self.init is None else np.zeros_like(baseline),
            "init_": self._fit_init_estimator(X, data) if hasattr(self.init, "fit") else None,
            "loss_": self.loss,
            "train_score_": np.empty(0),
            "validation_score_": np.empty(0),
            **({} if data.classes is None else {"classes_": data.classes[0]}),
        }

    def _fit_init_estimator(self, X: MatrixLike, data: Dataset) -> object:
        """Return a clone of `init`, fitted on the rows of `X` that have nonzero weight in `data`.

        It gets `sample_weight` only if a weight is not 1, since not every estimator accepts that.
        """
        y, weight = data.y[:, 0], data.weight
        if data.classes is not None:
            y = data.classes[0][y]
        if weight is not None and not weight.all():
            rows = np.flatnonzero(weight)
            X, y, weight = take_rows(X, rows), y[rows], weight[rows]
        kwargs = {} if weight is None or (weight == 1).all() else {"sample_weight": weight}
        estimator = clone(self.init, safe=False)
        estimator.fit(X, y, **kwargs)
        return estimator

    def _create_problem(
        self, X: MatrixLike, data: Dataset, validation_weight: SampleWeight, loss: Loss
    ) -> BoostingProblem:
        """Return the problem of adding iterations to this model, which may have none yet.

        `data` is the encoded `X`. The original is needed as the input of `init_`.
        """
        shape = len(self.baseline_), len(data.y)
        if len(self) or self.init_ is not None:  # predicting takes up to five float64 arrays
            require_memory(40 * shape[0] * shape[1], f"computing initial scores of shape {shape}")
        if len(self):
            tree_sum, sum_scale = self._sum_trees(data.X)
        else:
            tree_sum, sum_scale = np.broadcast_to(0.0, shape), 1.0
        learning_rates = [*self._iterate_learning_rates(), float(self.learning_rate)]
        return BoostingProblem(
            data=data,
            validation_weight=validation_weight,
            loss=loss,
            initial=InitialPredictions(self._predict_baseline(X), tree_sum, sum_scale),
            common_learning_rate=get_common_learning_rate(learning_rates),
            l2_regularization=float(self.l2_regularization),
            subsample=float(self.subsample),
            seed=self.seed_,
            options=self._resolve_execution_options(data.X),
            retained_iterations=self.estimators_.tolist(),
        )

    def _create_validation_problem(
        self, X_val: MatrixLike, data: Dataset | None, training_data: Dataset, loss: Loss
    ) -> BoostingProblem | None:
        """Return the problem of scoring this model on `data`, the encoded `X_val`, if it exists."""
        if data is None:
            return None
        shape = len(self.baseline_), len(data.y)
        require_memory(40 * shape[0] * shape[1], f"computing scores of shape {shape} for X_val")
        with np.errstate(all="ignore"):
            loss = loss.specialize_for_validation(training_data.y[:, 0], training_data.weight)
        options = self._resolve_execution_options(training_data.X)
        problem = self._create_problem(X_val, data, None, loss)
        return problem._replace(options=options, retained_iterations=[])

    def _get_initial_oob_score(self, booster: Booster, first_index: int) -> float | None:
        """Return the loss from which `oob_improvement_[first_index]` is measured.

        That is the previous entry of `oob_scores_`, if there is one for the same loss function.
        Otherwise `booster` computes it. Without subsampling, the result is None.
        """
        if self.subsample == 1:
            return None
        recorded = vars(self).get("oob_scores_", ())
        previous = float(recorded[first_index - 1]) if 0 < first_index <= len(recorded) else np.nan
        is_comparable = not np.isnan(previous) and self.loss == self.loss_
        return previous if is_comparable else booster.compute_initial_losses(first_index).out_of_bag
