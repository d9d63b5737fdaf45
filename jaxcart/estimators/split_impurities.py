"""The cost of every candidate split of a root node, for inspecting how CART selects one."""

from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxcart.docstrings import inherit_docstring
from jaxcart.estimators.base import METHOD_ARGUMENTS_DOC
from jaxcart.estimators.parameters import REGRESSOR_CRITERION, resolve_criterion
from jaxcart.growth.grower import TreeGrower
from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.inputs.columns import Category
from jaxcart.inputs.constraints import allow_options
from jaxcart.inputs.dataset import Dataset, read_dataset
from jaxcart.inputs.features import CategoricalFeatures
from jaxcart.inputs.matrix import Matrix, MatrixLike
from jaxcart.kernels.criteria import CLASSIFICATION_CRITERIA, Criterion
from jaxcart.kernels.splitters.categorical.subsets import MAX_EXHAUSTIVE_CATEGORIES
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.devices import resolve_devices
from jaxcart.runtime.matrices import to_dense_matrix
from jaxcart.runtime.settings import suspend_placement_rules
from jaxcart.runtime.threads import resolve_thread_count

type _Floats = NDArray[np.float64]
type _Mask = NDArray[np.bool_]

MAX_INDICATOR_ELEMENTS = 2**22  # the most (row, subset) pairs that are evaluated at once

_CLASSIFICATION_CRITERION = allow_options(CLASSIFICATION_CRITERIA)


@inherit_docstring(METHOD_ARGUMENTS_DOC)
@suspend_placement_rules()
def split_impurities(
    X: MatrixLike,
    y: ArrayLike,
    criterion: str | Criterion = "gini",
    sample_weight: ArrayLike | None = None,
    *,
    categorical_features: CategoricalFeatures = "from_dtype",
) -> tuple[AnyArray, AnyArray]:
    """Return the cost J(k, t) of splitting `X` at every threshold t of every feature k.

    J(k, t) = (m_left·G_left + m_right·G_right) / m, where G is the impurity and m is the weight.
    The values come from the kernels that `fit` uses.

    Parameters
    ----------
    X : array, sparse matrix or data frame of shape (n_rows, n_features)
        The features, as `fit` takes them.
    y : array of shape (n_rows,) or (n_rows, n_outputs)
        Labels for "gini", "entropy" and "log_loss", and numbers for any other criterion.
    criterion : str or Criterion
        The impurity G: any that a classification or a regression tree takes.
    categorical_features : "from_dtype", None, or column names, indices or a mask
        The features that are split by subsets of their values, as in the estimators.

    Returns
    -------
    thresholds, J : arrays of shape (n_features, n_rows - 1)
        Entry (k, i) is the boundary after the i-th smallest value of feature k, counted from 0.
        J is inf between equal values.

        If `X` has categories, `thresholds` holds objects. An ordered feature's threshold is the
        last category that goes left. Any other categorical feature's row starts with a tuple for
        each of its splits: the categories on one side, where None is missing values. With over 12
        categories, only the split that `fit` selects is listed. Rows are padded with None and a J
        of inf, to the length of the longest.

    Examples
    --------
    >>> from jaxcart import split_impurities
    >>> thresholds, J = split_impurities([[0], [1], [2], [3]], ["no", "no", "yes", "yes"])
    >>> thresholds, J.round(3)
    (array([[0.5, 1.5, 2.5]]), array([[0.333, 0.   , 0.333]]))
    """
    (_CLASSIFICATION_CRITERION | REGRESSOR_CRITERION).check(
        "criterion", criterion, "split_impurities"
    )
    data = read_dataset(
        X,
        y,
        sample_weight,
        classify=_CLASSIFICATION_CRITERION.is_satisfied_by(criterion),
        categorical_features=categorical_features,
    )
    data = replace(data, X=to_dense_matrix(data.X))  # the result has an element for each of X's
    criterion = resolve_criterion(criterion, data)
    thresholds, costs = _evaluate_thresholds(data.X, data, criterion)
    if all(categories is None for categories in data.schema.levels):
        return thresholds, costs
    return _replace_categorical_rows(thresholds, costs, data, criterion)


def _create_grower(X: Matrix, categorical: _Mask | None = None) -> TreeGrower:
    """Return a grower for `X`, whose columns in the mask `categorical` hold category codes."""
    devices, n_threads = resolve_devices(None, X), resolve_thread_count(None)
    return TreeGrower(X, categorical, devices=devices, n_threads=n_threads)


def _evaluate_thresholds(
    X: Matrix, data: Dataset, criterion: str | Criterion
) -> tuple[_Floats, _Floats]:
    """Return the thresholds of the numeric `X`, and their costs on the targets of `data`."""
    return _create_grower(X).compute_split_impurities(
        data.y, data.weight, criterion, data.n_classes
    )


def _replace_categorical_rows(
    thresholds: _Floats, costs: _Floats, data: Dataset, criterion: str | Criterion
) -> tuple[NDArray[np.object_], _Floats]:
    """Return `thresholds` as objects and `costs`, with the splits of the categories of `data`."""
    schema = data.schema
    subsets_by_feature = {
        feature: _evaluate_subsets(data, feature, criterion)
        for feature, categories in enumerate(schema.levels)
        if categories is not None and feature not in schema.ordered
    }
    n_thresholds = costs.shape[1]
    width = max([n_thresholds, *(len(subsets) for subsets, _ in subsets_by_feature.values())])
    splits = np.full((len(costs), width), None)
    all_costs = np.full(splits.shape, np.inf)
    splits[:, :n_thresholds], all_costs[:, :n_thresholds] = thresholds, costs
    for feature in schema.ordered:
        categories = schema.levels[feature] or ()
        splits[feature, :n_thresholds] = [
            categories[int(min(threshold, len(categories) - 1))] if cost < np.inf else None
            for threshold, cost in zip(thresholds[feature], costs[feature])
        ]
    for feature, (subsets, subset_costs) in subsets_by_feature.items():
        splits[feature], all_costs[feature] = None, np.inf
        splits[feature, : len(subsets)] = np.fromiter(subsets, object, len(subsets))
        all_costs[feature, : len(subsets)] = subset_costs
    return splits, all_costs


def _evaluate_subsets(
    data: Dataset, feature: int, criterion: str | Criterion
) -> tuple[list[tuple[Category | None, ...]], _Floats]:
    """Return one side of each candidate split of the categorical `feature`, and each one's cost.

    Missing values are the category None. Each subset is evaluated as a column of 0 and 1.
    """
    categories = [*(data.schema.levels[feature] or ()), None]
    column = np.asarray(data.X[:, [feature]], np.float64)
    codes = np.nan_to_num(column[:, 0], nan=len(categories) - 1).astype(np.intp)
    present = np.unique(codes if data.weight is None else codes[data.weight > 0])
    if len(present) <= MAX_EXHAUSTIVE_CATEGORIES:
        # The last category is never in the subset, so that each split occurs once.
        bits = np.arange(1, 2 ** (len(present) - 1))[:, None] >> np.arange(len(present)) & 1
    else:
        bits = _find_selected_subset(column, present, data, criterion)
    is_member = np.zeros((len(bits), len(categories)), bool)
    is_member[:, present] = bits
    costs, step = np.empty(len(is_member)), max(1, MAX_INDICATOR_ELEMENTS // len(codes))
    for start in range(0, len(is_member), step):
        indicators = is_member[start : start + step].T[codes].astype(np.float64)
        costs[start : start + step] = _evaluate_thresholds(indicators, data, criterion)[1].min(1)
    return [tuple(compress(categories, mask)) for mask in is_member], costs


def _find_selected_subset(
    column: _Floats, present: NDArray[np.intp], data: Dataset, criterion: str | Criterion
) -> _Mask:
    """Return which of the codes `present` go left when `fit` splits the categorical `column`.

    The shape is (1, n_present), or (0, n_present) if `fit` does not split it.
    """
    tree = _create_grower(column, np.ones(1, bool)).grow_tree(
        data.y, data.weight, Hyperparameters(criterion, max_depth=1), n_classes=data.n_classes
    )
    # `present` may end with the code of missing values, which the split does not list.
    goes_left = np.full((tree.n_leaves - 1, len(present)), bool(tree.missing_go_to_left[0]))
    goes_left[:, : len(tree.category_left)] = tree.category_left
    return goes_left
