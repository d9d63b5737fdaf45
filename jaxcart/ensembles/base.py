"""The base class of forests and boosting: member access, warm starts and prediction."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self, TypedDict
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import is_classifier
from tqdm import tqdm

from jaxcart.ensembles.members import check_members_compatible
from jaxcart.ensembles.warm_start import (
    extend_schema,
    is_identical_schema,
    recode_classes,
    recode_members,
)
from jaxcart.estimators.base import BaseCartEstimator
from jaxcart.estimators.trees import BaseDecisionTree
from jaxcart.inputs.constraints import BOOLEAN, Constraint, allow_integer
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.matrix import Matrix, MatrixLike
from jaxcart.outputs import get_classes_per_output
from jaxcart.protocols import TreeModel, copy_with, encode_features, get_constraints
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.devices import Device, resolve_devices
from jaxcart.runtime.threads import resolve_thread_count
from jaxcart.tree.ensemble_predictor import EnsemblePredictor
from jaxcart.tree.structure import Tree

type Floats = NDArray[np.float64]
type FittedState = dict[str, Any]  # fitted attributes by name

MAX_SEED = 2**31 - 1  # exclusive; scikit-learn draws its members' seeds below the same bound

# Kept outside the estimators, so that predicting changes neither their attributes nor a pickle.
_predictors: WeakKeyDictionary["BaseEnsemble", EnsemblePredictor] = WeakKeyDictionary()


class ExecutionOptions(TypedDict):
    """The keyword arguments that tell `EnsemblePredictor` where to run."""

    device: Device
    n_threads: int


def create_ensemble_constraints(
    member_type: type[BaseDecisionTree], *excluded_names: str
) -> dict[str, Constraint]:
    """Return the parameter constraints of an ensemble of `member_type` trees, by name.

    They are the member's, without `excluded_names` and those that only a single tree has, plus
    those of every ensemble.
    """
    constraints = get_constraints(member_type)
    names = sorted(constraints.keys() - {"splitter", "max_surrogates", *excluded_names})
    inherited = {name: constraints[name] for name in names}
    return inherited | {"n_estimators": allow_integer(1), "warm_start": BOOLEAN}


class BaseEnsemble(BaseCartEstimator):
    """An estimator that holds fitted trees in `estimators_`, which share its `schema_`."""

    _member_type: ClassVar[type[BaseDecisionTree]]
    # Parameters that a tree has too, but with another meaning. Members do not inherit them.
    _ensemble_only_parameters: ClassVar[set[str]]
    _splitter: ClassVar[str] = "best"
    n_estimators: int
    random_state: int | np.random.RandomState | None
    verbose: int
    warm_start: bool
    estimators_: Any  # a list in a forest, and a 2D object array in boosting

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, self._convert_members(value) if name == "estimators_" else value)

    def __len__(self) -> int:
        return len(self.estimators_)

    def __getitem__(self, index: int | slice) -> Any:
        return self.estimators_[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.estimators_)

    def __bool__(self) -> bool:
        return True  # otherwise Python calls __len__, which raises if the model is not fitted

    # Fitting

    def _create_member_template(self) -> BaseDecisionTree:
        """Return an unfitted tree with the parameters that the members inherit."""
        member = self._member_type(splitter=self._splitter)
        names = member.get_params(deep=False).keys() & self.get_params(deep=False).keys()
        names -= {"random_state", "verbose", *self._ensemble_only_parameters}
        return copy_with(member, **{name: getattr(self, name) for name in names})

    @property
    def _is_warm_start(self) -> bool:
        """Whether `fit` keeps the members of an earlier fit."""
        return bool(self.warm_start) and self.__sklearn_is_fitted__()

    def _validate_fit_inputs(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> Dataset:
        """Validate the parameters and the arguments of `fit`, and return the encoded dataset.

        In a warm start, `X` is encoded by the fitted schema plus any new categories, and `y` by
        the fitted classes.
        """
        data = super()._validate_fit_inputs(X, y, sample_weight)
        if not self._is_warm_start:
            return data
        if self.n_estimators < len(self):
            raise ValueError(
                f"n_estimators={self.n_estimators} must be at least the {len(self)} that are "
                "already fitted, when warm_start=True."
            )
        if not is_identical_schema(data.schema, self.schema_):
            matrix = encode_features(self, X)
            schema = extend_schema(self.schema_, matrix, data)
            if not is_identical_schema(schema, self.schema_):
                matrix = encode_features(self._copy_with_state({"schema_": schema}), X)
            data = replace(data, schema=schema, X=matrix)
        n_outputs = self._get_predictor().trees[0].n_outputs
        if data.y.shape[1] != n_outputs:
            raise ValueError(f"warm_start needs y with {n_outputs} outputs; got {data.y.shape[1]}.")
        return data if data.classes is None else recode_classes(data, get_classes_per_output(self))

    def _get_retained_members(self, data: Dataset) -> list[Any]:
        """Return the members that a warm start keeps, recoded for the schema of `data`."""
        if not self._is_warm_start:
            return []
        return recode_members(list(self._iterate_members()), self.schema_, data.schema)

    def _set_fitted_state(self, state: FittedState) -> None:
        """Replace all fitted attributes by `state` in one step.

        `fit` calls this last, so that a failed or interrupted fit changes nothing.
        """
        parameters = {name: value for name, value in vars(self).items() if not name.endswith("_")}
        self.__dict__ = parameters | state

    def _copy_with_state(self, state: FittedState) -> Self:
        """Return a shallow copy of this estimator whose only fitted attributes are `state`."""
        copied = copy_with(self)
        copied._set_fitted_state(state)
        return copied

    def _show_progress[T](self, items: Iterable[T], description: str, total: int) -> Iterable[T]:
        """Return `items`, wrapped in a progress bar of `total` steps if `verbose` is set."""
        return tqdm(items, desc=description, total=total) if self.verbose else items

    # Members and prediction

    def _convert_members(self, members: Iterable[object]) -> object:
        """Return `members`, which a user assigns to `estimators_`, in its container type."""
        raise NotImplementedError

    def _iterate_members(self) -> Iterable[TreeModel]:
        """Return the members as a flat iterable, in the order in which their values are added."""
        return self.estimators_

    def _get_trees(self) -> tuple[Tree, ...]:
        """Return the `tree_` of each member."""
        return tuple([member.tree_ for member in self._iterate_members()])

    def _compute_tree_factors(self) -> Floats | None:
        """Return each tree's factor in the sum of the trees, or None if all factors are 1."""
        return None

    def _get_predictor(self) -> EnsemblePredictor:
        """Return the cached predictor. If `estimators_` has changed, validate it and build one."""
        trees, predictor = self._get_trees(), _predictors.get(self)
        if predictor is None or predictor.trees != trees:
            members = list(self._iterate_members())
            check_members_compatible(
                self, members, compare_classes=is_classifier(self._member_type())
            )
            predictor = _predictors[self] = EnsemblePredictor(trees, self._compute_tree_factors())
        return predictor

    def _resolve_execution_options(self, matrix: Matrix) -> ExecutionOptions:
        """Return the device and the thread count with which to predict the rows of `matrix`."""
        device = resolve_devices(self.device, matrix)[0]
        return {"device": device, "n_threads": resolve_thread_count(self.n_jobs)}

    def _find_member_leaves(self, X: MatrixLike) -> AnyArray:
        """Return the leaf index of each row of `X` in each tree, shape (n_rows, n_trees)."""
        matrix = encode_features(self, X)
        options = self._resolve_execution_options(matrix)
        return self._get_predictor().find_leaves(matrix, **options).T
