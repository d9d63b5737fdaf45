"""The optional columns of `export_rules`: statistics of the caller's rows, and exact conditions."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxcart.display.formatter import TreeFormatter
from jaxcart.display.number_format import find_time_in_range, get_exact_range
from jaxcart.export.conditions import CategorySubset, Condition
from jaxcart.inputs.columns import Category, FeatureKind
from jaxcart.inputs.targets import read_labels, read_targets
from jaxcart.inputs.weights import SampleWeight, read_weights
from jaxcart.outputs import get_classes_per_output

type _Columns = dict[str, NDArray[np.number]]  # each of shape (n_leaves,)


class _ObservedRows(NamedTuple):
    """The caller's rows, by leaf."""

    leaf_indices: NDArray[np.integer]  # (n_rows,), counting leaves and not all nodes
    weight: SampleWeight
    leaf_weights: NDArray[np.number]  # (n_leaves,); row counts if `weight` is None


@np.errstate(invalid="ignore")
def compute_observed_columns(
    formatter: TreeFormatter, y: ArrayLike | None, sample_weight: ArrayLike | None
) -> dict[str, list[float]]:
    """Return the `observed_` columns for the rows `X` of `formatter`, and their targets `y`.

    They have an entry for each leaf, and all but the row count are weighted by `sample_weight`. A
    rate or a mean is NaN in a leaf without weight.
    """
    tree = formatter.tree
    assert formatter.leaves is not None
    leaf_indices = (tree.is_leaf.cumsum() - 1)[formatter.leaves]
    weight = read_weights(sample_weight, len(leaf_indices))
    leaf_weights = np.bincount(leaf_indices, weight, tree.n_leaves)
    columns: _Columns = {"rows": np.bincount(leaf_indices, minlength=tree.n_leaves)}
    if weight is not None:
        columns["weight"] = leaf_weights
    columns["share"] = leaf_weights / leaf_weights.sum()
    if y is not None:
        is_regressor = formatter.class_names is None
        compute_columns = _compute_mean_columns if is_regressor else _compute_class_columns
        columns |= compute_columns(formatter, y, _ObservedRows(leaf_indices, weight, leaf_weights))
    return {f"observed_{name}": values.tolist() for name, values in columns.items()}


def _get_output_suffixes(formatter: TreeFormatter, n_outputs: int) -> list[str]:
    """Return each output's suffix for column names. `y` has `n_outputs`, which must be right."""
    if n_outputs != formatter.tree.n_outputs:
        raise ValueError(
            f"y has {n_outputs} outputs, but the model was fitted with {formatter.tree.n_outputs}."
        )
    return [f"_{output}" for output in range(n_outputs)] if n_outputs > 1 else [""]


def _compute_mean_columns(formatter: TreeFormatter, y: ArrayLike, rows: _ObservedRows) -> _Columns:
    """Return the mean of each output of `y`, the targets of `rows`, by leaf."""
    leaf_indices, weight, leaf_weights = rows
    # Dividing before summing cannot overflow.
    divisors = leaf_weights[leaf_indices]
    targets = read_targets(y, len(leaf_indices))
    columns: _Columns = {}
    for suffix, values in zip(_get_output_suffixes(formatter, targets.shape[1]), targets.T):
        terms = values / divisors if weight is None else values * (weight / divisors)
        means = np.bincount(leaf_indices, terms, len(leaf_weights))
        columns[f"mean{suffix}"] = np.where(leaf_weights, means, np.nan)
    return columns


def _compute_class_columns(formatter: TreeFormatter, y: ArrayLike, rows: _ObservedRows) -> _Columns:
    """Return the count and the rate of each class in `y`, the labels of `rows`, by leaf."""
    leaf_indices, weight, leaf_weights = rows
    labels, label_indices = read_labels(y, len(leaf_indices))
    n_leaves = len(leaf_weights)
    columns: _Columns = {}
    for output, suffix in enumerate(_get_output_suffixes(formatter, label_indices.shape[1])):
        names, class_indices = _match_labels(formatter, output, labels[output].tolist())
        flat_indices = class_indices[label_indices[:, output]] * n_leaves + leaf_indices
        counts = np.bincount(flat_indices, weight, len(names) * n_leaves).reshape(len(names), -1)
        for statistic, matrix in ("count", counts), ("rate", counts / leaf_weights):
            columns |= {f"{statistic}{suffix}_{name}": row for name, row in zip(names, matrix)}
    return columns


def _match_labels(
    formatter: TreeFormatter, output: int, labels: list[object]
) -> tuple[list[str], NDArray[np.intp]]:
    """Return the class names for `output`, and the index among them of each of `labels`.

    The model's classes come first, and then any `labels` that it was not fitted with.
    """
    assert formatter.class_names is not None
    fitted_labels = get_classes_per_output(formatter.model)[output].tolist()
    all_labels = list(dict.fromkeys(fitted_labels + labels))
    names = formatter.class_names[output] + list(map(str, all_labels[len(fitted_labels) :]))
    if len(set(names)) < len(names):
        raise ValueError(
            f"Different classes have the same name, among {names}. Check class_names, and that y "
            f"holds labels of the type seen in fit, such as {fitted_labels[0]!r}."
        )
    index_by_label = {label: index for index, label in enumerate(all_labels)}
    return names, np.array([index_by_label[label] for label in labels])


def convert_condition_to_dict(formatter: TreeFormatter, condition: Condition) -> dict[str, object]:
    """Return `condition` as an entry of the `conditions` column, with exact bounds.

    A value satisfies it if `low < value <= high` and it is among `levels`, where None is no limit.
    `missing` says whether missing values satisfy it too.
    """
    feature = condition.feature
    kind = formatter.schema.kinds[feature]
    low = high = levels = None
    if isinstance(condition, CategorySubset):
        categories = formatter.get_categories(feature)
        codes = formatter.list_included_codes(condition)
        levels = [_decode_value(categories[code], kind) for code in codes]
    elif feature in formatter.schema.ordered:
        levels = [
            _decode_value(category, kind)
            for code, category in enumerate(formatter.get_categories(feature))
            if (condition.low is None or condition.low < code) and code <= condition.high
        ]
    elif condition.is_empty:
        levels = []
    else:
        low = None if condition.low is None else _decode_value(condition.low, kind)
        high = None if condition.high == math.inf else _decode_value(condition.high, kind)
    return {
        "feature": formatter.feature_names[feature],
        "low": low,
        "high": high,
        "levels": levels,
        "missing": condition.includes_missing,
    }


def _decode_value(value: Category, kind: FeatureKind) -> object:
    """Return `value` in the type of a feature of this `kind`: seconds become a NumPy time."""
    if kind in ("number", "text"):
        return value
    seconds = float(value)
    low, high = get_exact_range(seconds)
    # A threshold may fall between two nanoseconds. It is then equivalent to the earlier one.
    times = (find_time_in_range(seconds, bound, high, kind) for bound in (low, low - 1e-9))
    return next((time for time in times if time is not None), value)
