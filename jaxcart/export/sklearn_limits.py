"""Checks that a scikit-learn estimator can stand for a model. Each raises ValueError.

`allow_lossy=True` skips all but `check_representable`.
"""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import sklearn
from sklearn.base import BaseEstimator
from sklearn.utils import get_tags

from jaxcart.export.tree_sum import TreeSum
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.inputs.schema import Schema
from jaxcart.outputs import find_majority_class, get_predicted_classes
from jaxcart.protocols import Model

MAX_CATEGORIES = 255  # per feature, in scikit-learn

_FLOAT32_MAX = np.finfo(np.float32).max
_PANDAS_INTERVAL = re.compile(r"[(\[](-?inf|-?\d[^,]*), (inf|-?\d[^,]*)[)\]]")  # "(0.5, 1.0]"
_ALLOW_LOSSY_ADVICE = "To convert the model regardless, pass allow_lossy=True."


def check_representable(tree_sum: TreeSum, schema: Schema, target: BaseEstimator) -> None:
    """Raise if the estimator `target` cannot represent `tree_sum` or a feature of `schema`."""
    supports_categories = "categorical_features" in target.get_params(deep=False)
    for feature, (kind, categories) in enumerate(zip(schema.kinds, schema.levels)):
        subject = f"Feature {schema.get_feature_name(feature)!r}"
        if kind in ("datetime", "duration"):
            raise ValueError(
                f"{subject} holds {kind}s, which scikit-learn does not read. Convert it to numbers "
                "and fit again."
            )
        if categories is None:
            continue
        if not supports_categories:
            raise ValueError(
                f"{subject} is categorical, and the {type(target).__name__} of scikit-learn "
                f"{sklearn.__version__} has no categorical splits."
            )
        if len(categories) > MAX_CATEGORIES:
            raise ValueError(
                f"{subject} has {len(categories):,} categories, and scikit-learn supports at most "
                f"{MAX_CATEGORIES}."
            )
        if schema.is_mixed(feature):
            raise ValueError(f"{subject} mixes numbers with strings, which scikit-learn rejects.")
        if kind == "number" and list(categories) != sorted(categories):
            raise ValueError(
                f"{subject} declares numbers in an order other than ascending, which scikit-learn "
                "rejects. Convert its categories to strings and fit again."
            )
        for category in categories if kind == "number" else ():
            if float(category) != category or np.isinf(float(category)):
                raise ValueError(
                    f"{subject} has the category {category!r}, and scikit-learn needs a finite "
                    "float64."
                )
    # A forest's rate exceeds 1 only if jaxcart scales its sum down to avoid overflow.
    if tree_sum.kind == "forest" and tree_sum.rate > 1:
        raise ValueError("scikit-learn's sum of these trees would overflow. Rescale y.")


def check_lossless(
    tree_sum: TreeSum,
    schema: Schema,
    target: BaseEstimator,
    float32_errors: Mapping[int, str],
    has_rows: bool,
) -> None:
    """Raise if `target` would send a training row to another leaf or class, or reject it.

    `float32_errors` come from `convert_to_float32`. If `has_rows`, the caller passed `X`, and
    `check_rows` tests on those rows what `target` rejects.
    """
    tree = tree_sum.trees[0]
    if tree.routing_surrogates:
        raise ValueError(
            "scikit-learn cannot follow the surrogate splits of max_surrogates, so rows with "
            f"missing values would reach other leaves. {_ALLOW_LOSSY_ADVICE}"
        )
    if tree.loss_matrix is not None:
        is_changed = get_predicted_classes(tree) != find_majority_class(tree.value)
        if is_changed[tree.is_leaf].any():
            raise ValueError(
                "scikit-learn predicts the most probable class, and loss_matrix makes a leaf "
                f"predict another. {_ALLOW_LOSSY_ADVICE}"
            )
    for feature, error in float32_errors.items():
        raise ValueError(
            "scikit-learn rounds features to float32. "
            f"Feature {schema.get_feature_name(feature)!r} {error} {_ALLOW_LOSSY_ADVICE}"
        )
    if has_rows:
        return
    for feature, error in _find_rejected_features(tree_sum, schema, target):
        name = schema.get_feature_name(feature)
        raise ValueError(f"Feature {name!r} {error} {_ALLOW_LOSSY_ADVICE}")


def _find_rejected_features(
    tree_sum: TreeSum, schema: Schema, target: BaseEstimator
) -> Iterator[tuple[int, str]]:
    """Yield the index of each feature with training values that `target` rejects, and why."""
    for feature, categories in enumerate(schema.levels):
        if categories and all(
            isinstance(category, str) and _PANDAS_INTERVAL.fullmatch(category)
            for category in categories
        ):
            yield (
                feature,
                f"has intervals such as {categories[0]} as categories, which scikit-learn reads "
                "only as strings. Convert the column with astype(str), and pass that frame as X.",
            )
    allows_missing = get_tags(target).input_tags.allow_nan
    for tree in tree_sum.trees:
        overflows = (np.abs(tree.neighbours) > _FLOAT32_MAX).any(axis=1)
        overflows |= (np.abs(tree.threshold) > _FLOAT32_MAX) & (tree.threshold < np.inf)
        for feature in tree.feature[overflows].tolist():
            yield feature, "had infinite values or ones beyond float32, which scikit-learn rejects."
        # Where the neighbours are unknown, `saw_missing` has its default of True, which proves
        # nothing. An infinite threshold separates missing values, so it does.
        is_known = ~np.isnan(tree.neighbours[:, 0]) | (tree.threshold == np.inf)
        is_rejected = tree.saw_missing & is_known & (not allows_missing)
        for feature in tree.feature[is_rejected].tolist():
            yield (
                feature,
                f"had missing values, which scikit-learn's {type(target).__name__} rejects. "
                "Impute them and fit again, or pass rows without them as X.",
            )


def check_rows(model: Model, converted: BaseEstimator, X: MatrixLike) -> None:
    """Raise unless `converted` reads `X`, and matches its categories as `model` does."""
    try:
        if all(categories is None for categories in model.schema_.levels):
            converted.predict(X)
            return
        is_misrouted = converted.apply(X) != np.asarray(model.apply(X))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"scikit-learn cannot read X: {str(error).splitlines()[0].rstrip('.')}. It needs "
            f"finite numbers, and categories that are strings or numbers. {_ALLOW_LOSSY_ADVICE}"
        ) from error
    if is_misrouted.any():
        raise ValueError(
            f"scikit-learn matches the categories in row {np.argwhere(is_misrouted)[0, 0]} of X "
            "differently from the model. Convert them to strings and fit again. "
            f"{_ALLOW_LOSSY_ADVICE}"
        )
