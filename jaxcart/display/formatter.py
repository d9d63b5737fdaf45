"""Formatting a tree's conditions, numbers and classes, for all text exports and plots."""

import math
import re
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from jaxcart.display.number_format import (
    format_number_in_range,
    format_rounded,
    format_time_in_range,
    get_exact_range,
)
from jaxcart.display.threshold_ranges import ThresholdRanges
from jaxcart.export.conditions import (
    CategorySubset,
    Condition,
    Interval,
    get_split_conditions,
    get_strict_conditions,
)
from jaxcart.export.surrogate_limits import check_surrogates_unused
from jaxcart.inputs.columns import Category, FeatureKind
from jaxcart.inputs.constraints import NONE, allow_integer
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.inputs.schema import read_names, resolve_feature_names
from jaxcart.outputs import get_predicted_classes
from jaxcart.protocols import (
    TreeCVModel,
    TreeModel,
    check_fitted,
    encode_features,
    find_leaves,
    is_classifier_model,
    is_tree_cv_model,
    is_tree_model,
)
from jaxcart.runtime.matrices import to_host_matrix
from jaxcart.validation import create_model_type_error

type FeatureNames = Iterable[object] | None
type ClassNames = Iterable[object] | bool | None  # for several outputs, a list for each

COUNT_OR_NONE = NONE | allow_integer(0)
# Up to this many included categories are listed, even if the excluded ones are fewer.
MAX_ALWAYS_LISTED_CATEGORIES = 3

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_TRAILING_ZEROS = re.compile(r"(\.\d*[1-9])0+$|\.0+$")


class TreeFormatter:
    """Formats the conditions and the values of one fitted tree.

    A formatted condition keeps every training row, and every row of `X`, on its true side.

    Parameters
    ----------
    model : fitted tree or CV estimator
    feature_names, class_names, decimals, show_missing
        As in `export_text`.
    less_equal : str
        The symbol for "less than or equal to".
    X : matrix or None
        Further rows for which the conditions must hold.
    pad_decimals : bool
        If True, numbers have all their decimals, as in scikit-learn's text. If False, thresholds
        have no trailing zeros, and other numbers lose a decimal for each digit beyond the hundreds.

    Attributes
    ----------
    model, tree, schema
        The tree estimator (for a CV estimator, its best one), its `tree_` and its `schema_`.
    feature_names, printable_feature_names : list of str
        Without and with control characters escaped.
    class_names : list of lists of str, or None
        The printable names of each output's classes. None for a regressor.
    leaves : array or None
        The leaf of each row of `X`.
    """

    def __init__(
        self,
        model: TreeModel | TreeCVModel,
        feature_names: FeatureNames,
        class_names: ClassNames,
        decimals: int | None,
        show_missing: bool | None,
        less_equal: str = "<=",
        X: MatrixLike = None,
        pad_decimals: bool = False,
    ) -> None:
        self.model = _get_fitted_tree_model(model)
        self.tree, self.schema = model.tree_, model.schema_
        self.decimals = decimals
        self._show_missing, self._less_equal = show_missing, less_equal
        self._pad_decimals = pad_decimals
        self.feature_names = resolve_feature_names(feature_names, self.schema)
        self.printable_feature_names = list(map(escape_control_characters, self.feature_names))
        self.class_names = _resolve_class_names(self.model, class_names)
        rows = None if X is None else to_host_matrix(encode_features(self.model, X))
        if rows is not None:
            check_surrogates_unused(self.tree, rows, "a rule")
        self.leaves = None if rows is None else np.asarray(find_leaves(self.model, rows))
        self._threshold_ranges = ThresholdRanges(self.model, rows, self.leaves)
        self._format_threshold = cache(self._format_threshold_uncached)

    def format_number(self, value: float) -> str:
        """Return `value`, such as an impurity or a prediction, rounded to `decimals`."""
        decimals = self.decimals
        if decimals is not None and not self._pad_decimals and 1e3 <= abs(value) < 1e15:
            decimals = max(0, decimals + 2 - int(math.log10(abs(value))))
        return format_rounded(value, decimals)

    def _format_weight(self, weight: float) -> str:
        """Return `weight` like `format_number`, but without decimals if it is an integer."""
        is_integer = abs(weight - round(weight)) <= 1e-9 * weight
        return f"{weight:.0f}" if is_integer else self.format_number(weight)

    def get_branch_condition(self, node: int, side: int) -> Condition:
        """Return the condition for going from `node` to `side`: 0 is left, and 1 is right.

        Categories that an ancestor's split keeps from reaching `node` are omitted.
        """
        tree = self.tree
        condition = get_split_conditions(tree, node)[side]
        while isinstance(condition, CategorySubset) and node > 0:
            child, node = node, tree.parent.item(node)
            if tree.feature[node] == condition.feature:
                is_right_child = child != node + 1
                ancestor_condition = get_split_conditions(tree, node)[is_right_child]
                condition = intersect_conditions(condition, ancestor_condition)
        return condition

    def list_included_codes(self, subset: CategorySubset) -> list[int]:
        """Return the sorted codes of the known categories that satisfy `subset`."""
        if not subset.includes_missing:
            return sorted(subset.codes)
        return sorted(set(range(len(self.get_categories(subset.feature)))) - subset.codes)

    def get_categories(self, feature: int) -> Sequence[Category]:
        """Return the categories of `feature` by code. A numeric feature has none."""
        return self.schema.levels[feature] or ()

    def format_condition(self, condition: Condition, max_categories: int | None = None) -> str:
        """Return `condition` as text, such as "2.45 < length <= 4.75" or "town in {Bonn, Ulm}".

        Categories beyond the first `max_categories` are only counted. The text does not include
        "or missing": see `should_show_missing`.
        """
        name = self.printable_feature_names[condition.feature]
        if self._is_only_missing(condition):
            return f"{name} is missing"
        if isinstance(condition, CategorySubset):
            return f"{name} {self._format_membership(condition, max_categories)}"
        feature, low, high = condition.feature, condition.low, condition.high
        if high == math.inf:
            if low is None:
                return f"{name} is not missing"
            return f"{name} > {self._format_threshold(feature, low)}"
        text = f"{name} {self._less_equal} {self._format_threshold(feature, high)}"
        return text if low is None else f"{self._format_threshold(feature, low)} < {text}"

    def format_surrogates(self, node: int) -> list[str]:
        """Return each surrogate of `node` as its condition for going left, with its agreement."""
        if not (surrogates := self.tree.surrogates):
            return []
        name = "unused surrogate" if self.tree.saw_missing[node] else "surrogate"
        return [
            f"{name}: {self.format_condition(get_strict_conditions(surrogates, index)[0])} "
            f"(agreement {self.format_number(surrogates.agreement.item(index))})"
            for index in surrogates.get_indices(node)
        ]

    def should_show_missing(self, condition: Condition) -> bool:
        """Return whether the text of `condition` must be followed by "or missing"."""
        is_enabled = self._show_missing
        if is_enabled is None:
            is_enabled = self._threshold_ranges.has_missing_values.item(condition.feature)
        return (
            bool(is_enabled) and condition.includes_missing and not self._is_only_missing(condition)
        )

    def _is_only_missing(self, condition: Condition) -> bool:
        """Return whether no number and no known category satisfies `condition`."""
        if isinstance(condition, Interval):
            return condition.is_empty
        n_categories = len(self.get_categories(condition.feature))
        return condition.includes_missing and len(condition.codes) == n_categories

    def _format_membership(self, subset: CategorySubset, max_categories: int | None) -> str:
        """Return "= a", "in {a, b}" or "not in {c}" for `subset`.

        "not in" needs a subset that includes missing and unseen categories. It is used if it is
        much shorter, or if `show_missing` is True, since only it is true of unseen categories.
        """
        categories, kind = self.get_categories(subset.feature), self.schema.kinds[subset.feature]
        n_unlisted = len(categories) - len(subset.codes)
        lists_excluded = subset.includes_missing and (
            self._show_missing or n_unlisted > max(MAX_ALWAYS_LISTED_CATEGORIES, len(subset.codes))
        )
        codes = sorted(subset.codes) if lists_excluded else self.list_included_codes(subset)
        suffix = self._get_time_zone_suffix(subset.feature)
        texts = [_format_category(categories[c], kind) + suffix for c in codes[:max_categories]]
        if len(codes) == 1 and not lists_excluded:
            return f"= {texts[0]}"
        if n_omitted := len(codes) - len(texts):
            texts.append(f"… {n_omitted:,} more")
        return f"{'not in' if lists_excluded else 'in'} {{{', '.join(texts)}}}"

    def _format_threshold_uncached(self, feature: int, threshold: float) -> str:
        """Return `threshold`, of a split on `feature`, rounded within its `ThresholdRanges`."""
        kind = self.schema.kinds[feature]
        if feature in self.schema.ordered:  # the last category that goes left
            categories = self.get_categories(feature)
            category = categories[int(np.clip(threshold, 0, len(categories) - 1))]
            return _format_category(category, kind) + self._get_time_zone_suffix(feature)
        low, high = self._threshold_ranges.ranges[feature, threshold]
        if kind == "number":
            text = format_number_in_range(threshold, low, high, self.decimals)
            return text if self._pad_decimals else _TRAILING_ZEROS.sub(r"\1", text)
        if self.decimals is None:
            low, high = get_exact_range(threshold)
        text = format_time_in_range(threshold, low, high, kind)
        return text + self._get_time_zone_suffix(feature)

    def _get_time_zone_suffix(self, feature: int) -> str:
        """Return " UTC" if `feature` had a time zone, or may have had one, and else "".

        Such times are stored in UTC. Without the suffix they would be read in the column's zone.
        """
        is_zoned = self.schema.has_time_zone(feature)
        if is_zoned is None:
            is_zoned = self.schema.kinds[feature] == "datetime"
        return " UTC" if is_zoned else ""

    @property
    def predicted_classes(self) -> NDArray[np.intp]:
        """The index of the predicted class, of shape (n_nodes, n_outputs)."""
        return get_predicted_classes(self.tree)

    def format_predictions(self, node: int) -> list[str]:
        """Return the class or the value that `node` predicts for each output."""
        if self.class_names is None:
            return list(map(self.format_number, self.tree.value[node, :, 0].tolist()))
        class_indices = self.predicted_classes[node].tolist()
        return [names[index] for names, index in zip(self.class_names, class_indices)]

    def format_prediction(self, node: int) -> str:
        """Return the class or the value that `node` predicts; for several outputs, as a list."""
        texts = self.format_predictions(node)
        return texts[0] if len(texts) == 1 else format_list(texts)

    def format_class_weights(self, node: int, as_fractions: bool = False) -> list[list[str]]:
        """Return each output's class weights in `node`, or their fractions if `as_fractions`."""
        tree = self.tree
        total = 1.0 if as_fractions else tree.weighted_n_node_samples.item(node)
        format_value = self.format_number if as_fractions else self._format_weight
        return [
            [format_value(fraction * total) for fraction in fractions[:n_classes]]
            for fractions, n_classes in zip(tree.value[node].tolist(), tree.n_classes.tolist())
        ]


def intersect_conditions(first: Condition, second: Condition) -> Condition:
    """Return the condition that `first` and `second`, which test the same feature, both hold."""
    if isinstance(first, Interval):
        assert isinstance(second, Interval)
        return first & second
    assert isinstance(second, CategorySubset)
    return first & second


def format_list(texts: Sequence[str]) -> str:
    """Return `texts` separated by commas, in square brackets."""
    return f"[{', '.join(texts)}]"


def escape_control_characters(value: object) -> str:
    r"""Return `str(value)` with line breaks and other control characters escaped, as in "\n"."""
    return _UNPRINTABLE.sub(lambda match: repr(match[0])[1:-1], str(value))


def _get_fitted_tree_model(model: object) -> TreeModel:
    """Return `model`, or the best tree of a CV estimator. Raise unless that is a fitted tree."""
    if is_tree_cv_model(model):
        check_fitted(model)
        return model.best_estimator_
    if is_tree_model(model):
        check_fitted(model)
        return model
    raise create_model_type_error(
        model, "one jaxcart tree", "For an ensemble, pass an element of its estimators_."
    )


def _resolve_class_names(model: TreeModel, class_names: ClassNames) -> list[list[str]] | None:
    """Return the printable names of each output's classes, or None if `model` is a regressor.

    They are the labels seen in `fit`, unless `class_names` lists other names.
    """
    class_counts = model.tree_.n_classes.tolist()
    if not is_classifier_model(model):
        return None
    names = model.classes_ if class_names is None or isinstance(class_names, bool) else class_names
    names_by_output = [names] if len(class_counts) == 1 or not np.iterable(names) else list(names)
    if len(names_by_output) != len(class_counts):
        raise ValueError(
            f"class_names must hold a list of names for each of the {len(class_counts)} outputs; "
            f"got {class_names!r}."
        )
    return [
        list(map(escape_control_characters, read_names(output_names, count, "class_names")))
        for output_names, count in zip(names_by_output, class_counts)
    ]


def _format_category(category: Category, kind: FeatureKind) -> str:
    """Return the text of one `category` of a feature of this `kind`."""
    if kind in ("datetime", "duration"):
        seconds = float(category)
        return format_time_in_range(seconds, *get_exact_range(seconds), kind)
    if isinstance(category, float):
        return repr(category).removesuffix(".0")
    # Quotes show where a string ends if it is empty, padded, or contains the list's punctuation.
    needs_quotes = isinstance(category, str) and (
        category != category.strip() or re.search("^$|[,{}]", category)
    )
    return escape_control_characters(repr(category) if needs_quotes else category)
