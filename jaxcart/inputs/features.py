"""Reading the training `X`: which of its columns are categorical, and their categories."""

from dataclasses import replace

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxcart.inputs.columns import Category, CategoryCodes, Column, FeatureKind, RawColumn
from jaxcart.inputs.floats import find_missing_columns, is_narrow_float
from jaxcart.inputs.matrix import InputMatrix, Matrix, MatrixLike
from jaxcart.inputs.schema import Schema
from jaxcart.inputs.text_detection import reject_unparsed_text

# A string column with more values is usually an identifier, or numbers or dates left unparsed.
MAX_INFERRED_CATEGORIES = 1000

# The `categorical_features` parameter: "from_dtype", None, or column names, indices or a mask.
type CategoricalFeatures = str | ArrayLike | None


def read_features(
    X: MatrixLike, categorical_features: CategoricalFeatures = "from_dtype"
) -> tuple[Schema, Matrix]:
    """Return the schema of `X`, and `X` encoded by it.

    Without `categorical_features`, a float array is returned as it is, without a copy. A sparse
    matrix stays sparse.
    """
    source = InputMatrix(X)
    n_features = source.shape[1]
    listed = _resolve_categorical_features(categorical_features, source)
    listed_features = sorted(listed or ())
    source.check_sparse_float64_lossless(ignored=listed_features)
    if not listed and (floats := source.to_float_matrix()) is not None:
        schema = Schema.create_numeric(n_features, source.names, source.labels)
        if not isinstance(floats, jax.Array) and (all_missing := find_missing_columns(floats)):
            schema = replace(schema, all_missing=all_missing)
        return schema, floats

    kinds: list[FeatureKind] = ["number"] * n_features
    all_categories: list[tuple[Category, ...] | None] = [None] * n_features
    level_dtypes: list[str | None] = [None] * n_features
    zoned, ordered = [], []

    def read_column(raw: RawColumn, feature: int) -> NDArray[np.float64]:
        """Record the description of `feature`, and return its column `raw`, encoded."""
        column = raw.read()
        is_listed = None if listed is None else feature in listed
        declared = _read_declared_order(column, is_listed)
        if declared is None:
            categories = _find_categories(column, is_listed)
        else:
            categories = declared.list_categories_in_row_order()
            ordered.append(feature)
        if categories is None:
            encoded = column.to_numbers()
        else:
            encoded = column.to_codes(CategoryCodes(categories))
        column.check_float64_lossless(as_categories=categories is not None)
        kinds[feature], all_categories[feature] = (declared or column).kind, categories
        if categories and is_narrow_float(column.values.dtype):
            level_dtypes[feature] = column.values.dtype.name
        if column.is_zoned:
            zoned.append(feature)
        return encoded

    matrix = source.encode_columns(read_column, listed_features)
    schema = Schema(
        names=source.names,
        kinds=tuple(kinds),
        levels=tuple(all_categories),
        labels=source.labels,
        zoned=tuple(zoned),
        all_missing=find_missing_columns(matrix),
        level_dtypes=tuple(level_dtypes) if any(level_dtypes) else None,
        ordered=tuple(ordered),
    )
    return schema, source.put_on_source_device(matrix)


def _read_declared_order(column: Column, is_listed: bool | None) -> Column | None:
    """Return the declared categories of `column` if it is split by their order, or else None.

    `is_listed` is as in `_find_categories`. A listed column is split by subsets. A column of
    numbers or times that a list excludes is split by its values.
    """
    if column.read_declared_order is None or is_listed:
        return None
    if is_listed is False and column.kind != "text":
        return None
    declared = column.read_declared_order()
    return None if declared.is_all_missing() else declared


def _find_categories(column: Column, is_listed: bool | None) -> tuple[Category, ...] | None:
    """Return the sorted categories of `column`, or None if it is numeric.

    `is_listed` is whether `categorical_features` lists the column, or None if the dtype decides.
    Raises ValueError for a text column that is excluded from the list, or is unlikely to hold
    categories.
    """
    if is_listed or (is_listed is None and column.has_categorical_dtype):
        return column.find_categories()
    if column.kind != "text":
        return None
    categories = column.find_categories()
    if categories and is_listed is False:
        raise ValueError(
            f"{column.label} holds strings, such as {categories[-1]!r}, and is not in "
            "categorical_features. List it there, convert it or drop it."
        )
    if len(categories) > MAX_INFERRED_CATEGORIES:
        raise ValueError(
            f"{column.label} holds {len(categories):,} distinct strings, such as "
            f"{categories[-1]!r}; at most {MAX_INFERRED_CATEGORIES:,} are inferred as categories. "
            "Drop it if it is an identifier, convert it to numbers, dates or a categorical dtype, "
            "or list it in categorical_features with the other categorical columns."
        )
    reject_unparsed_text(column.label, categories)
    return categories


def _resolve_categorical_features(
    categorical_features: CategoricalFeatures, source: InputMatrix
) -> set[int] | None:
    """Return the columns of `source` that `categorical_features` lists; None for "from_dtype"."""
    if isinstance(categorical_features, str) and categorical_features == "from_dtype":
        return None
    if categorical_features is None:
        return set()
    n_features = source.shape[1]
    entries = np.asarray(categorical_features, dtype=object)
    kinds = {np.asarray(entry).dtype.kind for entry in entries.flat}
    if entries.ndim == 1 and kinds == {"b"}:
        if len(entries) != n_features:
            raise ValueError(
                f"categorical_features is a mask of {len(entries)} entries, but X has "
                f"{n_features} features."
            )
        return set(np.flatnonzero(entries).tolist())
    if entries.ndim == 1 and kinds <= {"i", "u"}:
        if out_of_range := [int(entry) for entry in entries if not 0 <= entry < n_features]:
            raise ValueError(
                f"categorical_features holds {out_of_range}, but the feature indices of X must be "
                f"in [0, {n_features - 1}]."
            )
        return set(map(int, entries))
    if entries.ndim == 1 and kinds == {"U"}:
        return set(get_feature_indices(list(entries), source.names, "categorical_features"))
    raise ValueError(
        "categorical_features must be 'from_dtype', None, or a list of column names, of column "
        f"indices or of one bool per column; got {categorical_features!r}."
    )


def get_feature_indices(
    requested: list[str], names: tuple[str, ...] | None, parameter: str
) -> list[int]:
    """Return the index in `names` of each of the `requested` names, which `parameter` lists."""
    if names is None:
        raise ValueError(f"{parameter} names columns, but X has no column names.")
    index_by_name = {name: index for index, name in enumerate(names)}
    if unknown := [str(name) for name in requested if name not in index_by_name]:
        raise ValueError(f"{parameter} names {unknown}, which X does not have.")
    return [index_by_name[name] for name in requested]
