"""A model's features in SQL: each column converted as by `Schema.encode`, and tests on it."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from sqlglot import exp

from jaxcart.export.conditions import Condition, Interval
from jaxcart.export.sql.categories import match_number, match_text, match_time
from jaxcart.export.sql.dialects.base import Dialect, Expression, check_text, create_column
from jaxcart.inputs.columns import Category
from jaxcart.inputs.floats import MAX_EXACT_INTEGER, to_float64
from jaxcart.inputs.schema import Schema
from jaxcart.tree.structure import Tree
from jaxcart.tree.surrogates import Surrogates

FEATURES_ALIAS = "x"  # of the record that holds one row's converted features

type _Floats = NDArray[np.float64]
# One feature's splits, of shape (n_splits, 3): the threshold and its two `Tree.neighbours`.
type _Splits = NDArray[np.float64]


class FeatureExpressions:
    """The expressions that read a model's features from a table, and the tests on them.

    `fields` has an expression for each column that a tree splits on, by column name. It is NULL for
    a missing value. The caller binds `fields` to `FEATURES_ALIAS`, so that each column is converted
    once per row, and `create_test` refers to that record.
    """

    def __init__(
        self,
        schema: Schema,
        names: Sequence[str],
        time_units: Mapping[int, str],
        trees: Sequence[Tree],
        dialect: Dialect,
    ) -> None:
        """Create the fields for the features of `schema` that `trees` use.

        `names` has the table's column for each feature. `time_units` has, by feature index, the
        unit of a time that is stored as a number.
        """
        self._schema, self._names, self._time_units = schema, names, time_units
        self._dialect = dialect
        # By feature index: the value of its field for each category code.
        self._category_literals: dict[int, list[Expression]] = {}
        tables: list[Tree | Surrogates] = [*trees]
        tables += [table for tree in trees if (table := tree.routing_surrogates)]
        features = np.concatenate([table.feature for table in tables])
        splits = np.vstack(
            [np.column_stack([table.threshold, table.neighbours]) for table in tables]
        )
        features, splits = features[features >= 0], splits[features >= 0]  # without the leaves
        used_features, split_counts = np.unique(features, return_counts=True)
        splits_by_feature = np.split(splits[features.argsort()], split_counts.cumsum())
        _check_names(names, used_features.tolist(), dialect)
        self.fields = {
            names[feature]: self._read_feature(feature, feature_splits)
            for feature, feature_splits in zip(used_features.tolist(), splits_by_feature)
        }

    def _read_feature(self, feature: int, splits: _Splits) -> Expression:
        """Return the field of `feature`, which has `splits`, and record its category literals."""
        dialect, name, kind = self._dialect, self._names[feature], self._schema.kinds[feature]
        categories = self._schema.levels[feature] or ()
        if kind == "text":
            texts = [category for category in categories if isinstance(category, str)]
            if len(texts) < len(categories):
                raise ValueError(
                    f"Column {name!r} mixes numbers with strings, which a SQL column cannot. "
                    "Convert it to strings and fit again."
                )
            field, self._category_literals[feature] = match_text(name, texts, dialect)
            return field
        if kind == "number" and any(map(_is_huge_integer, categories)):
            # A conversion to float64 could merge these categories, so compare them as they are.
            self._category_literals[feature] = list(map(exp.Literal.number, categories))
            return create_column(name)
        numbers = list(map(float, categories))
        self._category_literals[feature] = list(map(dialect.create_float, numbers))
        if kind != "number":
            return self._read_time(feature, splits, numbers)
        may_be_boolean = set(numbers) <= {0, 1} if numbers else _are_boolean_splits(splits)
        number = dialect.read_boolean(name) if may_be_boolean else dialect.read_number(name)
        codes = self._schema.category_code_maps[feature]
        return match_number(name, number, codes, dialect) if codes else number

    def _read_time(self, feature: int, splits: _Splits, categories: Sequence[float]) -> Expression:
        """Return the field of the datetime or duration `feature`, in seconds."""
        dialect, name, unit = self._dialect, self._names[feature], self._time_units.get(feature)
        if not dialect.has_nanoseconds and _needs_nanoseconds(splits, categories):
            raise ValueError(
                f"{type(dialect).__name__} stores microseconds, and the model splits column "
                f"{name!r} more finely. Round it to microseconds and fit again."
            )
        if self._schema.kinds[feature] == "duration":
            return dialect.read_duration(name, unit)
        seconds = dialect.read_datetime(name, self._schema.has_time_zone(feature), unit)
        return match_time(seconds, categories, dialect)

    def create_test(self, condition: Condition) -> Expression:
        """Return a test that is true if a row satisfies `condition`, and else false or NULL.

        `condition` is one side of a single split, so an interval has only one bound.
        """
        dialect = self._dialect
        get_value = partial(dialect.get_field, FEATURES_ALIAS, self._names[condition.feature])
        test: Expression
        if not isinstance(condition, Interval):
            literals = self._category_literals[condition.feature]
            members = [literals[code].copy() for code in sorted(condition.codes)]
            test = exp.In(this=get_value(), expressions=members)
            test = exp.Not(this=test) if condition.includes_missing else test
        elif condition.low is None:
            test = exp.LTE(this=get_value(), expression=dialect.create_float(condition.high))
        else:
            test = exp.GT(this=get_value(), expression=dialect.create_float(condition.low))
        if not condition.includes_missing:
            return test
        is_missing = exp.Is(this=get_value(), expression=exp.Null())
        return exp.Paren(this=exp.Or(this=test, expression=is_missing))


def _is_huge_integer(category: Category) -> bool:
    """Return whether `category` is an integer that float64 may not represent exactly."""
    return isinstance(category, int) and abs(category) >= MAX_EXACT_INTEGER


def _are_boolean_splits(splits: _Splits) -> bool:
    """Return whether `splits` could all be on a column that held only false, true and NULL."""
    thresholds, neighbours = splits[:, 0], splits[:, 1:]
    has_boolean_neighbours = (np.isin(neighbours, (0, 1)) | np.isnan(neighbours)).all(axis=1)
    is_between = has_boolean_neighbours & (thresholds >= 0) & (thresholds < 1)
    return bool((is_between | np.isin(thresholds, (0.5, math.inf))).all())


def _needs_nanoseconds(splits: _Splits, categories: Sequence[float]) -> bool:
    """Return whether rounding to microseconds, up or down, could change a training row's leaf.

    That is so if it changes one of `categories`, or takes a neighbour across its threshold in
    `splits`.
    """
    thresholds, left_neighbours, right_neighbours = splits.T
    rounded_down, rounded_up = _bracket_microseconds(np.array(categories, np.float64))
    return bool(
        (rounded_down < rounded_up).any()
        or (_bracket_microseconds(left_neighbours)[1] > thresholds).any()
        or (_bracket_microseconds(right_neighbours)[0] <= thresholds).any()
    )


def _bracket_microseconds(seconds: _Floats) -> tuple[_Floats, _Floats]:
    """Return `seconds` rounded down and up to microseconds, where float64 resolves those."""
    is_resolved = np.abs(seconds) < 2**33
    fraction, whole_seconds = np.modf(np.where(is_resolved, seconds, 0))
    ticks = whole_seconds.astype(np.int64) * 10**6 + np.rint(fraction * 10**6).astype(np.int64)
    below, nearest, above = (to_float64((ticks + step).astype("m8[us]")) for step in (-1, 0, 1))
    nearest = np.where(is_resolved, nearest, seconds)
    return np.where(nearest > seconds, below, nearest), np.where(nearest < seconds, above, nearest)


def _check_names(names: Sequence[str], used_features: Collection[int], dialect: Dialect) -> None:
    """Raise ValueError unless the column of each of `used_features` has a valid, unambiguous name.

    A name is ambiguous if `dialect` could resolve it to the column of another feature in `names`.
    """
    database, advice = type(dialect).__name__, "Pass the table's columns as feature_names."
    feature_by_key = {dialect.normalize_name(names[feature]): feature for feature in used_features}
    for feature in used_features:
        check_text(names[feature])
        if not names[feature]:
            raise ValueError(f"{database} does not accept an empty name. {advice}")
    for feature, name in enumerate(names):
        other = feature_by_key.get(dialect.normalize_name(name), feature)
        if names[other] != name:
            raise ValueError(
                f"{database} cannot distinguish {name!r} from {names[other]!r}, since it "
                f"{dialect.name_rule}. {advice}"
            )
        if other != feature and feature in used_features:
            raise ValueError(f"feature_names has {name!r} twice. {advice}")
