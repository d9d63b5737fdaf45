"""The types of fitted models, for the packages that export, save, explain, display or audit them.

`export` lies below `estimators` and `ensembles`, so it cannot name their classes. This module
describes them structurally instead: a protocol and a type guard for each kind of model.

The estimators' public members are their documented API, so the hooks that other packages need have
a leading underscore. Other packages call the functions at the end of this module, not the hooks.
"""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, Protocol, TypeGuard

import jax
import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import NotFittedError

from jaxcart.inputs.constraints import Constraint
from jaxcart.inputs.matrix import Matrix, MatrixLike
from jaxcart.inputs.schema import Schema
from jaxcart.kernels.criteria import Criterion
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.devices import DeviceSpec
from jaxcart.tree.leaf_targets import LeafTargets
from jaxcart.tree.structure import Tree

type ModelKind = Literal["tree", "tree_cv", "forest", "boosting"]
type _Floats = NDArray[np.float64]


class Model(Protocol):
    """Any jaxcart estimator. Attributes with a trailing underscore exist once it is fitted."""

    _model_kind: ClassVar[ModelKind]
    _constraints: ClassVar[dict[str, Constraint]]  # by parameter name
    criterion: str | Criterion
    device: DeviceSpec
    n_jobs: int | None
    schema_: Schema

    @property
    def n_features_in_(self) -> int: ...

    @property
    def feature_importances_(self) -> _Floats: ...

    def get_params(self, deep: bool = True) -> dict[str, Any]: ...

    def predict(self, X: MatrixLike) -> AnyArray: ...

    def apply(self, X: MatrixLike) -> AnyArray: ...

    def __sklearn_is_fitted__(self) -> bool: ...


class ClassifierModel(Model, Protocol):
    """A classifier of any kind. `outputs.get_classes_per_output` always gives a list of labels."""

    @property
    def classes_(self) -> NDArray[Any] | list[NDArray[Any]]: ...

    def predict_proba(self, X: MatrixLike) -> AnyArray | list[AnyArray]: ...


class TreeModel(Model, Protocol):
    """A `DecisionTreeClassifier` or a `DecisionTreeRegressor`."""

    ccp_alpha: float
    random_state: int | np.random.RandomState | None
    tree_: Tree
    max_features_: int

    @property
    def n_outputs_(self) -> int: ...

    def _find_leaves(self, matrix: Matrix) -> AnyArray: ...

    def _predict_leaves(self, leaves: AnyArray) -> AnyArray: ...


class ForestMember(TreeModel, Protocol):
    """A tree that a forest grew. It records how the forest sampled its rows."""

    n_samples_: int  # the number of training rows
    n_draws_: int | None  # the size of the bootstrap sample; None without a bootstrap
    draw_weight_: _Floats | None  # the weights that the rows were drawn with


class BoostingMember(TreeModel, Protocol):
    """A tree that a boosting model grew."""

    learning_rate_: float
    l2_regularization_: float


class TreeCVModel(Model, Protocol):
    """A `DecisionTreeClassifierCV` or a `DecisionTreeRegressorCV`."""

    _member_type: ClassVar[type]  # the class of `best_estimator_`
    rule: str
    scoring: Any
    ccp_alphas_: _Floats
    cv_alphas_: _Floats
    cv_scores_: _Floats
    n_leaves_: NDArray[np.intp] | None
    best_index_: int
    ccp_alpha_: float
    best_estimator_: TreeModel

    @property
    def tree_(self) -> Tree: ...


class ForestModel(Model, Protocol):
    """A random forest or an extra-trees ensemble."""

    _member_type: ClassVar[type]  # the class of the trees in `estimators_`
    bootstrap: bool
    estimators_: list[ForestMember]
    n_samples_: int  # this and the next two are those of the latest members
    n_draws_: int | None
    draw_weight_: _Floats | None

    @property
    def estimator_(self) -> TreeModel: ...

    @property
    def estimators_samples_(self) -> list[NDArray[np.integer]]: ...

    def __iter__(self) -> Iterator[ForestMember]: ...

    def __len__(self) -> int: ...


class BoostingModel(Model, Protocol):
    """A `GradientBoostingClassifier` or a `GradientBoostingRegressor`."""

    _member_type: ClassVar[type]  # the class of the trees in `estimators_`
    init: Any
    n_iter_no_change: int | None
    subsample: float
    validation_fraction: float
    estimators_: NDArray[np.object_]  # of `BoostingMember`, shape (n_iterations, n_scores)
    baseline_: _Floats
    init_: Any
    loss_: str
    seed_: int
    train_score_: _Floats
    validation_score_: _Floats
    best_iteration_: int | None
    has_validation_set_: bool


def _get_model_kind(value: object) -> ModelKind | None:
    """Return the kind of model that `value` is, or None if it is no jaxcart estimator."""
    return getattr(type(value), "_model_kind", None)


def is_model(value: object) -> TypeGuard[Model]:
    """Return whether `value` is a jaxcart estimator, fitted or not."""
    return _get_model_kind(value) is not None


def is_classifier_model(value: object) -> TypeGuard[ClassifierModel]:
    """Return whether `value` is a jaxcart classifier, fitted or not."""
    return is_model(value) and hasattr(type(value), "predict_proba")


def is_tree_model(value: object) -> TypeGuard[TreeModel]:
    """Return whether `value` is a single tree without cross-validation, fitted or not."""
    return _get_model_kind(value) == "tree"


def is_tree_cv_model(value: object) -> TypeGuard[TreeCVModel]:
    """Return whether `value` is a cross-validated tree, fitted or not."""
    return _get_model_kind(value) == "tree_cv"


def is_forest_model(value: object) -> TypeGuard[ForestModel]:
    """Return whether `value` is a forest, fitted or not."""
    return _get_model_kind(value) == "forest"


def is_boosting_model(value: object) -> TypeGuard[BoostingModel]:
    """Return whether `value` is a boosting estimator, fitted or not."""
    return _get_model_kind(value) == "boosting"


def is_forest_member(value: object) -> TypeGuard[ForestMember]:
    """Return whether `value` is a tree that a forest grew, and that was not refitted since."""
    return is_tree_model(value) and not vars(value).keys().isdisjoint(ForestMember.__annotations__)


def is_boosting_member(value: object) -> TypeGuard[BoostingMember]:
    """Return whether `value` is a tree that boosting grew, and that was not refitted since."""
    return is_tree_model(value) and "learning_rate_" in vars(value)


# The fitted attributes that only an ensemble's members have.
MEMBER_ATTRIBUTES = frozenset(
    [*ForestMember.__annotations__, *BoostingMember.__annotations__, "leaf_targets_"]
)


def get_leaf_targets(model: TreeModel) -> tuple[LeafTargets, ...] | None:
    """Return the targets by output that a forest's `store_targets` gave `model`, or else None."""
    return vars(model).get("leaf_targets_")


def check_fitted(model: Model) -> None:
    """Raise scikit-learn's `NotFittedError` unless `model` is fitted."""
    if not model.__sklearn_is_fitted__():
        raise NotFittedError(f"This {type(model).__name__} is not fitted yet. Call fit first.")


def get_constraints(model: Model | type[Model]) -> Mapping[str, Constraint]:
    """Return the constraints on the parameters of `model`, an estimator or its class, by name."""
    return model._constraints


def check_parameters(model: Model) -> None:
    """Raise `ParameterError` if a parameter of `model` violates its constraint."""
    for name, constraint in model._constraints.items():
        constraint.check(name, getattr(model, name), type(model).__name__)


def get_member_type(model: TreeCVModel | ForestModel | BoostingModel) -> type:
    """Return the class of the trees that `model` holds."""
    return model._member_type


def copy_with[M: Model](model: M, /, **attributes: object) -> M:
    """Return a shallow copy of `model` with some parameters or fitted `attributes` replaced."""
    copied = object.__new__(type(model))
    vars(copied).update(vars(model), **attributes)
    return copied


def encode_features(model: Model, X: MatrixLike) -> Matrix:
    """Return `X` as a float matrix, checked and encoded by the schema of the fitted `model`."""
    check_fitted(model)
    if isinstance(X, jax.core.Tracer):
        raise TypeError(
            f"{type(model).__name__} was given a JAX tracer, and cannot predict under jit, vmap "
            "or grad. Call the function that its to_jax() returns there."
        )
    return model.schema_.encode(X, type(model).__name__)


def find_leaves(model: TreeModel, matrix: Matrix) -> AnyArray:
    """Return the index of the leaf of `model` that each row of the encoded `matrix` reaches."""
    return model._find_leaves(matrix)


def predict_leaves(model: TreeModel, leaves: AnyArray) -> AnyArray:
    """Return what `model.predict` gives for rows that end in the nodes `leaves`."""
    return model._predict_leaves(leaves)
