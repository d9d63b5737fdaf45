"""The description of a model's training columns, which encodes any later `X` in the same way."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcart.inputs import warn_caller
from jaxcart.inputs.columns import Category, CategoryCodes, Column, FeatureKind, RawColumn
from jaxcart.inputs.floats import is_narrow_float
from jaxcart.inputs.lenient_reader import read_column_leniently
from jaxcart.inputs.matrix import InputMatrix, Matrix, MatrixLike
from jaxcart.migration import migrate_schema_state


@dataclass(frozen=True)
class Schema:
    """The names, kinds and categories of the training columns, as strings, numbers and tuples.

    Attributes
    ----------
    names : tuple of str, or None
        The column names, if they were strings.
    kinds : tuple of "number", "text", "datetime" or "duration"
        The kind of each feature. Datetimes and durations are encoded as seconds, in `levels` too.
    levels : tuple of (tuple or None)
        For a categorical feature, its training values in ascending order; a value's code is its
        index there. For an ordered one, its declared categories in their order. None for a numeric
        feature.
    labels : tuple of str, or None
        The column labels as text, for a data frame whose labels were not strings.
    zoned : tuple of int, or None
        The datetime features that had a time zone. None is unknown, and accepts either.
    all_missing : tuple of int
        The features that had no value.
    level_dtypes : tuple of (str or None), or None
        The dtype of each categorical feature that was a float narrower than float64, and None for
        every other feature. None if there is no such feature.
    uses_lenient_reader : bool
        Whether columns are read by `lenient_reader`.
    ordered : tuple of int
        The features whose categories are ordered. Trees split their codes by a threshold.
    """

    names: tuple[str, ...] | None
    kinds: tuple[FeatureKind, ...]
    levels: tuple[tuple[Category, ...] | None, ...]
    labels: tuple[str, ...] | None = None
    zoned: tuple[int, ...] | None = field(default=(), compare=False)
    all_missing: tuple[int, ...] = field(default=(), compare=False)
    level_dtypes: tuple[str | None, ...] | None = field(default=None, compare=False)
    uses_lenient_reader: bool = field(default=False, compare=False)
    ordered: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        """Raise ValueError if `all_missing` or `level_dtypes` does not match the features."""
        if not set(self.all_missing) <= set(range(self.n_features)):
            raise ValueError(f"all_missing must hold feature indices; got {self.all_missing}")
        if (dtypes := self.level_dtypes) is not None and not (
            len(dtypes) == self.n_features
            and all(name is None or is_narrow_float(np.dtype(name)) for name in dtypes)
        ):
            raise ValueError(f"level_dtypes must hold a float dtype per feature; got {dtypes}")

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields, without the cached properties."""
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the fields in `state`, which may be of an earlier format."""
        vars(self).update(migrate_schema_state(state))

    @classmethod
    def create_numeric(
        cls,
        n_features: int,
        names: tuple[str, ...] | None = None,
        labels: tuple[str, ...] | None = None,
    ) -> "Schema":
        """Return the schema of `n_features` numeric features with these `names` or `labels`."""
        kind: FeatureKind = "number"
        return cls(names, (kind,) * n_features, (None,) * n_features, labels)

    @property
    def n_features(self) -> int:
        """The number of features."""
        return len(self.kinds)

    @property
    def categorical_mask(self) -> NDArray[np.bool_] | None:
        """The mask of the features that are split by subsets, or None if there are none."""
        if self.levels.count(None) + len(self.ordered) == self.n_features:
            return None
        mask = np.array([categories is not None for categories in self.levels])
        mask[list(self.ordered)] = False
        return mask

    @cached_property
    def is_all_numeric(self) -> bool:
        """Whether every feature is a number that needs no encoding."""
        return self.levels.count(None) == self.n_features and set(self.kinds) == {"number"}

    @cached_property
    def _non_numeric_features(self) -> list[int]:
        """The features that are categorical or are times."""
        return [
            feature
            for feature, (kind, categories) in enumerate(zip(self.kinds, self.levels))
            if kind != "number" or categories is not None
        ]

    @cached_property
    def category_code_maps(self) -> list[CategoryCodes | None]:
        """The mapping from values to codes of each feature, or None for a numeric one."""
        dtypes = self.level_dtypes or [None] * self.n_features
        return [
            None if categories is None else CategoryCodes(categories, kind, dtype)
            for categories, kind, dtype in zip(self.levels, self.kinds, dtypes)
        ]

    def is_mixed(self, feature: int) -> bool:
        """Return whether `feature` is text, and has numbers among its categories."""
        categories = self.levels[feature] if self.kinds[feature] == "text" else None
        return any(not isinstance(category, str) for category in categories or ())

    def has_time_zone(self, feature: int) -> bool | None:
        """Return whether `feature` had a time zone in fit, or None if that is not recorded."""
        return None if self.zoned is None else feature in self.zoned

    def get_feature_name(self, feature: int) -> str | int:
        """Return the name of `feature`, or its index if there are no `display_names`."""
        return self.display_names[feature] if self.display_names else feature

    @cached_property
    def display_names(self) -> tuple[str, ...] | None:
        """`names`, or else `labels`, unless those are only the default 0, 1, 2, ..."""
        return self.names or (None if _is_default_range(self.labels or ()) else self.labels)

    def get_category_numbers(self, feature: int) -> NDArray[np.float64]:
        """Return the number that represents each category of `feature` in a numeric array.

        That is the category itself if it is a number, and otherwise its code.
        """
        categories = self.levels[feature] or ()
        if self.kinds[feature] != "number":
            return np.arange(len(categories), dtype=np.float64)
        numbers = np.array(categories, np.float64)
        if len(np.unique(numbers)) < len(numbers):
            raise ValueError(
                f"Feature {self.get_feature_name(feature)!r} has categories that are the same "
                "number in float64. Convert it to strings and fit again."
            )
        return numbers

    def encode(self, X: MatrixLike, model_name: str = "the model") -> Matrix:
        """Return `X` as a float matrix, after checking its columns against those of fit.

        A categorical value becomes its code, or NaN if fit did not see it. A sparse `X` gives a CSR
        array. `model_name` is used in error messages.
        """
        source = InputMatrix(X)
        if source.names != self.names or source.labels != self.labels:
            _check_column_labels(source, self, model_name)
        if source.shape[1] != self.n_features:
            raise ValueError(
                f"X has {source.shape[1]} features, but {model_name} is expecting "
                f"{self.n_features} features as input."
            )
        if self.is_all_numeric and (floats := source.to_float_matrix()) is not None:
            return floats
        all_missing = set(self.all_missing)

        def encode_column(raw: RawColumn, feature: int) -> NDArray[np.float64] | float:
            if self.levels[feature] == ():  # no tree splits on a feature that had no value
                return np.nan
            if feature not in all_missing:
                return self._encode_column(raw, feature)
            with suppress(TypeError, ValueError):  # a warm start may split on these values
                return self._encode_column(raw, feature)
            return np.nan

        matrix = source.encode_columns(encode_column, self._non_numeric_features)
        return source.put_on_source_device(matrix)

    def _encode_column(self, raw: RawColumn, feature: int) -> NDArray[np.float64] | float:
        """Return the column `raw` encoded as `feature`, or a scalar NaN if it has no value."""
        kind, code_map = self.kinds[feature], self.category_code_maps[feature]
        column = read_column_leniently(raw, kind) if self.uses_lenient_reader else raw.read()
        if mismatch := self._describe_mismatch(column, feature):
            if column.is_all_missing():
                return np.nan
            raise ValueError(f"{column.label} {mismatch}")
        return column.to_numbers() if code_map is None else column.to_codes(code_map)

    def _describe_mismatch(self, column: Column, feature: int) -> str | None:
        """Return how `column` is incompatible with `feature` in fit, or None if it is not."""
        kind = self.kinds[feature]
        if column.kind != kind and not (column.kind == "number" and self.is_mixed(feature)):
            return f"holds {column.kind} values, but held {kind} values in fit."
        if kind != "datetime" or self.has_time_zone(feature) in (None, column.is_zoned):
            return None
        if column.is_zoned:
            return (
                "has a time zone, but had none in fit. Convert it to the zone of the training "
                "data and remove the zone, as with .dt.tz_convert(zone).dt.tz_localize(None)."
            )
        return "has no time zone, but had one in fit. Set its zone, as with .dt.tz_localize(zone)."


def _is_default_range(labels: tuple[str, ...]) -> bool:
    """Return whether `labels` are 0, 1, 2, ..., as pandas labels columns that have no names."""
    return all(label == str(index) for index, label in enumerate(labels))


def _check_column_labels(source: InputMatrix, schema: Schema, model_name: str) -> None:
    """Raise ValueError if the column labels of `source` differ from those of `schema`.

    If only one of them has names, warn instead. The messages are scikit-learn's, since its users
    filter and match them.
    """
    actual, expected = source.names or source.labels or (), schema.names or schema.labels or ()
    if actual == expected:
        return
    is_one_side_named = (source.names is None) != (schema.names is None)
    other_side_labels = expected if source.names else actual
    is_unnamed = _is_default_range(other_side_labels) and set(actual).isdisjoint(expected)
    if is_one_side_named and is_unnamed:
        warn_caller(
            f"X does not have valid feature names, but {model_name} was fitted with feature names"
            if source.names is None
            else f"X has feature names, but {model_name} was fitted without feature names"
        )
        return
    if not actual or not expected:
        return
    message = "The feature names should match those that were passed during fit.\n"
    if unseen := set(actual) - set(expected):
        message += "Feature names unseen at fit time:\n" + _format_bullets(sorted(unseen))
    if missing := set(expected) - set(actual):
        message += "Feature names seen at fit time, yet now missing:\n"
        message += _format_bullets(sorted(missing))
    if not unseen and not missing:
        misplaced = (
            f"{actual_label} is in the position of {expected_label}"
            for actual_label, expected_label in zip(actual, expected)
            if actual_label != expected_label
        )
        message += "Feature names must be in the same order as they were in fit.\n"
        message += _format_bullets(misplaced)
    raise ValueError(message)


def _format_bullets(lines: Iterable[str], limit: int = 10) -> str:
    """Return the first `limit` of `lines` as a bulleted list, with a count of the rest."""
    items = list(lines)
    if len(items) > limit:
        items[limit:] = [f"and {len(items) - limit} more"]
    return "".join(f"- {line}\n" for line in items)


def resolve_feature_names(feature_names: object, schema: Schema) -> list[str]:
    """Return `feature_names` as checked strings or, if it is None, the names in `schema`."""
    if feature_names is None:
        feature_names = schema.display_names or [f"feature_{k}" for k in range(schema.n_features)]
    return read_names(feature_names, schema.n_features, "feature_names")


def read_names(names: object, count: int, parameter: str) -> list[str]:
    """Return `names`, the value of `parameter`, as strings. There must be `count` of them."""
    if isinstance(names, str) or not np.iterable(names):
        raise TypeError(f"{parameter} must be a sequence of {count} names; got {names!r}.")
    strings = list(map(str, names))
    if len(strings) != count:
        raise ValueError(f"{parameter} must hold {count} names; got {len(strings)}.")
    return strings
