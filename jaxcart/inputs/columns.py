"""One column of `X`, independent of its source library, and its encodings as numbers or codes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxcart.inputs.floats import (
    find_float64_collision,
    is_integer_or_infinite,
    is_narrow_float,
    round_floats,
    to_float64,
)

FeatureKind = Literal["number", "datetime", "duration", "text"]
Category = str | int | float | bool  # one value of a categorical feature


@dataclass(frozen=True, eq=False)
class Column:
    """The values of one column, optionally dictionary-encoded.

    Row i holds `values[index[i]]`, or is missing if `index[i]` is -1. If `index` is None, row i
    holds `values[i]`. NaN and NaT in `values` are missing too.
    """

    label: str  # the column's name in error messages
    kind: FeatureKind
    values: NDArray[Any]
    index: NDArray[np.integer] | None = None
    has_categorical_dtype: bool = False
    is_zoned: bool = False  # the datetimes had a time zone, and are now in UTC
    is_converted: bool = False  # `values` were converted from objects or from an Arrow encoding
    # The other categories that a value matches, if it is not a category itself.
    synonyms: Mapping[Category, Sequence[Category]] | None = None
    # If the dtype is ordered: returns a column with a row for each declared category, in order.
    read_declared_order: "Callable[[], Column] | None" = None

    def select_rows(self, index: NDArray[np.integer]) -> "Column":
        """Return the column whose row i is row `index[i]` of this one, or missing for -1."""
        if self.index is not None:
            index = np.concatenate([self.index, [-1]]).take(index)
        return replace(self, index=index)

    def to_numbers(self) -> NDArray[np.float64]:
        """Return each row's value as float64, or NaN if it is missing. Times are in seconds."""
        try:
            return self._expand_to_rows(to_float64(self.values))
        except OverflowError:
            raise ValueError(f"{self.label} holds a number too large for float64.") from None

    def to_codes(self, code_map: "CategoryCodes") -> NDArray[np.float64]:
        """Return each row's code in `code_map`, or NaN if it is missing or is no category."""
        values = self._get_comparable_values()
        if values.dtype == object:
            return self._expand_to_rows(self._look_up_codes(values, code_map))
        distinct = np.unique(values)
        codes = self._look_up_codes(distinct, code_map)
        return self._expand_to_rows(codes[np.searchsorted(distinct, values)])

    def _look_up_codes(
        self, distinct: NDArray[Any], code_map: "CategoryCodes"
    ) -> NDArray[np.float64]:
        """Return the code in `code_map` of each of the `distinct` values, or NaN for no match.

        A value without a direct match may match through `synonyms`. If this column has a narrow
        float dtype, it may also match the one category that rounds to it in that dtype.
        """
        values, dtype = distinct.tolist(), self.values.dtype
        codes = np.array([code_map[value] for value in values], float)
        if self.synonyms:
            for index in np.flatnonzero(np.isnan(codes)):
                matches = (
                    name for name in self.synonyms.get(values[index], ()) if name in code_map
                )
                codes[index] = next(map(code_map.get, matches), np.nan)
        elif is_narrow_float(dtype):
            for index in np.flatnonzero(np.isnan(codes) & ~np.isnan(distinct)):
                categories = code_map.group_rounded_categories(dtype.name).get(values[index], ())
                if len(categories) > 1:
                    raise ValueError(
                        f"{self.label} is {dtype.name}, in which the categories "
                        f"{categories[0]} and {categories[1]} are equal. Pass it in the dtype "
                        "that it had in fit."
                    )
                codes[index] = code_map[categories[0]] if categories else np.nan
        return codes

    def find_categories(self) -> tuple[Category, ...]:
        """Return the distinct non-missing values, sorted."""
        values = self._get_comparable_values()
        distinct = set((values if values.dtype == object else np.unique(values)).tolist())
        return sort_category_values(value for value in distinct if value == value)

    def list_categories_in_row_order(self) -> tuple[Category, ...]:
        """Return the distinct non-missing values, in the order in which they first occur."""
        categories = self.find_categories()
        codes = self.to_codes(CategoryCodes(categories))
        return tuple(categories[int(code)] for code in dict.fromkeys(codes[codes >= 0].tolist()))

    def is_all_missing(self) -> bool:
        """Return whether the column has no value."""
        if self.values.dtype.kind in "fmM":
            return bool(np.isnan(self.values).all())
        return not self.find_categories()

    def check_float64_lossless(self, as_categories: bool) -> None:
        """Raise ValueError if two distinct values are equal in float64.

        With `as_categories`, strings and integers are exempt, since categories keep them exactly.
        """
        values = self.values
        if as_categories and values.dtype.kind in "iu":
            return
        if as_categories and values.dtype == object:
            values = values[[not isinstance(value, str | int) for value in values]]
        if pair := find_float64_collision(values):
            advice = (
                "Subtract an offset, or convert it to floats or to categories yourself"
                if self.kind in ("number", "text")
                else "Round it to microseconds, or subtract its earliest value"
            )
            raise ValueError(
                f"{self.label} holds {pair[0]!s} and {pair[1]!s}, which are the same number in "
                f"float64, where features are compared. {advice}."
            )

    def _get_comparable_values(self) -> NDArray[Any]:
        """Return `values` in the types of categories: strings, integers, bools or float64."""
        if self.values.dtype.kind in "biu":
            return self.values
        if self.values.dtype == object:
            primitives = [v if isinstance(v, str | int) else float(v) for v in self.values]
            return np.array(primitives, dtype=object)
        return to_float64(self.values)

    def _expand_to_rows(self, encoded: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return one entry per row, given `encoded` with one entry per element of `values`."""
        if self.index is None:
            return encoded
        return np.concatenate([encoded, [np.nan]]).take(self.index)


class RawColumn(NamedTuple):
    """An unread column in its source library's type, and the function that reads that type."""

    label: str
    values: Any
    reader: Callable[[str, Any], Column]

    def read(self) -> Column:
        """Return the values as a `Column`."""
        return self.reader(self.label, self.values)


def create_nested_error(label: str, dtype: object) -> TypeError:
    """Return the error for the column `label`, whose `dtype` is a list or a struct."""
    return TypeError(f"{label} has the nested dtype {dtype}. Unpack it or drop it.")


def sort_category_values(categories: Iterable[Category]) -> tuple[Category, ...]:
    """Return `categories` in ascending order, with numbers before strings."""
    return tuple(sorted(categories, key=lambda category: (isinstance(category, str), category)))


class CategoryCodes(dict[Category, float]):
    """A mapping from each category of a feature to its code, which is its index in `categories`.

    Any other value maps to NaN, unless it is a variant of exactly one category. A variant of a
    string differs in letter case or surrounding whitespace. A variant of a number rounds to the
    category in `dtype`, the feature's float dtype in fit, or is one of `float32_aliases`. If `kind`
    is a time, the categories are seconds and have no variants.
    """

    def __init__(
        self, categories: Iterable[Category], kind: FeatureKind = "number", dtype: str | None = None
    ) -> None:
        super().__init__((category, code) for code, category in enumerate(categories))
        self._is_time, self.dtype = kind in ("datetime", "duration"), dtype
        self._groups_by_dtype: dict[str, dict[float, list[Category]]] = {}

    def __missing__(self, value: Category) -> float:
        """Return the code of the category that `value` is a variant of, or NaN."""
        if isinstance(value, str):
            return self.normalized_codes.get(normalize_category(value), np.nan)
        if self._is_time:
            return np.nan
        if isinstance(value, float) and value in self.float32_aliases:
            return self[self.float32_aliases[value]]
        if self.dtype is None:
            return np.nan
        return self.get(round_floats([value], self.dtype)[0], np.nan)

    def group_rounded_categories(self, dtype: str) -> dict[float, list[Category]]:
        """Return the numeric categories, grouped by the value that they round to in `dtype`."""
        if dtype not in self._groups_by_dtype:
            categories = [category for category in self if not isinstance(category, str)]
            groups: dict[float, list[Category]] = {}
            for category, rounded in zip(categories, round_floats(categories, dtype)):
                groups.setdefault(rounded, []).append(category)
            self._groups_by_dtype[dtype] = groups
        return self._groups_by_dtype[dtype]

    @cached_property
    def float32_aliases(self) -> dict[float, Category]:
        """The float categories, by the value that each has after conversion to float32 and back.

        An integer value is excluded: it is more likely an unseen identifier than a rounded
        category.
        """
        return {
            rounded: categories[0]
            for rounded, categories in self.group_rounded_categories("float32").items()
            if len(categories) == 1 and isinstance(categories[0], float)
            if rounded not in self and not is_integer_or_infinite(rounded)
        }

    @cached_property
    def normalized_codes(self) -> dict[str, float]:
        """The codes by `normalize_category` of each string; NaN if several categories share it."""
        codes: dict[str, float] = {}
        for category, code in self.items():
            if isinstance(category, str):
                key = normalize_category(category)
                codes[key] = np.nan if key in codes else code
        return codes


def normalize_category(text: str) -> str:
    """Return `text` case-folded and without surrounding whitespace."""
    return text.strip().casefold()


def read_dictionary_column(
    codes: NDArray[np.integer], n_entries: int, read_entries: Callable[[NDArray[np.intp]], Column]
) -> Column:
    """Return the categorical column with `codes` into a dictionary of `n_entries` values.

    A code of -1 is a missing value. `read_entries` returns the dictionary's entries at the given
    indices. It receives only those in use, so that unused entries do not become categories.
    """
    codes, is_unused = codes.astype(np.intp, copy=False), np.ones(n_entries + 1, bool)
    is_unused[codes] = False
    is_unused[-1] = True  # the code of missing values
    entries = read_entries(np.flatnonzero(~is_unused)).select_rows(create_value_index(is_unused))
    return replace(entries.select_rows(codes), has_categorical_dtype=True)


def create_value_index(is_missing: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the `Column.index` for `values` that hold, in order, the rows not in `is_missing`."""
    index, value_rows = np.full(len(is_missing), -1), np.flatnonzero(~is_missing)
    index[value_rows] = np.arange(len(value_rows))
    return index
