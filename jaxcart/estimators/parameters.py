"""Resolving an estimator's parameters against its training data, into `Hyperparameters`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state

from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.inputs.constraints import allow_instance, allow_options, is_integer
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.features import get_feature_indices
from jaxcart.kernels.criteria import CLASSIFICATION_CRITERIA, REGRESSION_CRITERIA, Criterion
from jaxcart.kernels.criteria.snapshot import snapshot_criterion

CRITERION_ALIASES = {"friedman_mse": "squared_error"}  # both select the same splits
_USER_CRITERION = allow_instance(Criterion, "a jaxcart.Criterion")
CLASSIFIER_CRITERION = allow_options(CLASSIFICATION_CRITERIA) | _USER_CRITERION
REGRESSOR_CRITERION = allow_options({*REGRESSION_CRITERIA, *CRITERION_ALIASES}) | _USER_CRITERION


# The `monotonic_cst` parameter: -1, 0 or 1 for each feature, or by column name.
type MonotonicConstraints = Mapping[str, int] | ArrayLike | None


class GrowthLimitParameters(Protocol):
    """The growth parameters that the estimators share with `fit_trees`, already checked."""

    splitter: str
    max_depth: int | None
    min_samples_split: int | float
    min_samples_leaf: int | float
    min_weight_fraction_leaf: float
    max_features: int | float | str | None
    max_leaf_nodes: int | None
    min_impurity_decrease: float


class GrowthParameters(GrowthLimitParameters, Protocol):
    """The parameters of a tree estimator that control growth, already checked."""

    criterion: str | Criterion
    monotonic_cst: MonotonicConstraints


def resolve_hyperparameters(
    model: GrowthParameters, data: Dataset, *, shuffle_ties: bool = False
) -> Hyperparameters:
    """Return the hyperparameters for growing a tree on `data` with the parameters of `model`.

    With `shuffle_ties`, a tie between features is broken at random, as in a forest, and not in
    favour of the first.
    """
    criterion = resolve_criterion(model.criterion, data)
    params = resolve_limits(model, criterion, data.n_nonzero_weight_rows, data.schema.n_features)
    monotonic_cst = _resolve_monotonic_cst(model.monotonic_cst, data)
    return replace(params, monotonic_cst=monotonic_cst, shuffle_ties=shuffle_ties)


def resolve_limits(
    model: GrowthLimitParameters, criterion: str | Criterion, n_rows: int, n_features: int
) -> Hyperparameters:
    """Return hyperparameters with `criterion` and the limits of `model`.

    Fractions of `n_rows` and of `n_features` become counts.
    """
    max_features = resolve_max_features(model.max_features, n_features)
    return Hyperparameters(
        criterion=criterion,
        random_splitter=model.splitter == "random",
        max_depth=_resolve_limit(model.max_depth, n_rows),
        min_samples_split=max(2, _resolve_row_count(model.min_samples_split, n_rows)),
        min_samples_leaf=_resolve_row_count(model.min_samples_leaf, n_rows),
        min_weight_fraction_leaf=float(model.min_weight_fraction_leaf),
        max_features=max_features if max_features < n_features else None,
        max_leaf_nodes=_resolve_limit(model.max_leaf_nodes, n_rows),
        min_impurity_decrease=float(model.min_impurity_decrease),
    )


def draw_seed(random_state: int | np.random.RandomState | None, params: Hyperparameters) -> int:
    """Return a seed drawn from `random_state`, or 0 with no draw if `params` sample nothing."""
    if params.random_splitter or params.max_features is not None or params.shuffle_ties:
        return int(check_random_state(random_state).randint(2**31 - 1))
    return 0


def resolve_criterion(criterion: str | Criterion, data: Dataset) -> str | Criterion:
    """Return `criterion` as the grower takes it, after checking that it accepts `data.y`."""
    if not isinstance(criterion, str):
        return snapshot_criterion(criterion, data.n_classes)  # once, for all the trees of a fit
    if criterion == "poisson":
        if data.y.min() < 0:
            raise ValueError(f"criterion='poisson' requires non-negative y; got {data.y.min()}.")
        targets = data.y if data.weight is None else data.y[data.weight > 0]
        if not targets.any(axis=0).all():
            raise ValueError(
                "criterion='poisson' requires a positive sum of y in every output; got a sum of 0."
            )
    return CRITERION_ALIASES.get(criterion, criterion)


def resolve_max_features(max_features: int | float | str | None, n_features: int) -> int:
    """Return `max_features` as a count, for data with `n_features` features."""
    if max_features is None:
        return n_features
    if isinstance(max_features, str):
        return max(1, int({"sqrt": math.sqrt, "log2": math.log2}[max_features](n_features)))
    if is_integer(max_features):
        return int(max_features)
    return max(1, int(max_features * n_features))


def _resolve_limit(limit: int | None, n_rows: int) -> int | None:
    """Return `limit`, or None if no tree on `n_rows` rows can reach it.

    This also keeps every remaining limit within the range of the kernels' integers.
    """
    return None if limit is None or limit > n_rows else int(limit)


def _resolve_row_count(count_or_fraction: int | float, n_rows: int) -> int:
    """Return `count_or_fraction` as a count of at most `n_rows + 1`. A fraction is rounded up."""
    if is_integer(count_or_fraction):
        return min(int(count_or_fraction), n_rows + 1)
    return math.ceil(count_or_fraction * n_rows)


def _resolve_monotonic_cst(
    monotonic_cst: MonotonicConstraints, data: Dataset
) -> tuple[int, ...] | None:
    """Return -1, 0 or 1 for each feature of `data`, or None if `monotonic_cst` constrains none."""
    if monotonic_cst is None:
        return None
    schema = data.schema
    if isinstance(monotonic_cst, Mapping):
        indices = get_feature_indices(list(monotonic_cst), schema.names, "monotonic_cst")
        sign_by_feature = dict(zip(indices, monotonic_cst.values()))
        monotonic_cst = [sign_by_feature.get(feature, 0) for feature in range(schema.n_features)]
    signs = np.asarray(monotonic_cst, dtype=object)
    if signs.shape != (schema.n_features,) or any(sign not in (-1, 0, 1) for sign in signs):
        raise ValueError(
            f"monotonic_cst must hold -1, 0 or 1 for each of the {schema.n_features} features; "
            f"got {monotonic_cst!r}."
        )
    constrained = np.flatnonzero(signs).tolist()
    if not constrained:
        return None
    if data.y.shape[1] > 1:
        raise ValueError("monotonic_cst is not supported with multiple outputs.")
    if data.classes is not None and len(data.classes[0]) > 2:
        raise ValueError("monotonic_cst is not supported with multiclass classification.")
    for feature in constrained:
        if schema.levels[feature] is not None and feature not in schema.ordered:
            name = schema.get_feature_name(feature)
            raise ValueError(
                f"monotonic_cst constrains feature {name!r}, which is categorical. Give it an "
                "ordered dtype, and leave it out of categorical_features."
            )
    return tuple(map(int, signs))
