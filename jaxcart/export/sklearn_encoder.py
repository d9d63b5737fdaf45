"""The preprocessor that converts categories to codes inside a scikit-learn tree or forest.

It matches categories as `Schema` does, whereas a plain `OrdinalEncoder` would treat every value
that is not an exact match as missing. It consists only of callables from scikit-learn, NumPy and
the standard library, so that its pickle loads without jaxcart.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder
from sklearn.utils import check_array

from jaxcart.inputs.columns import Category, CategoryCodes
from jaxcart.inputs.schema import Schema
from jaxcart.runtime.arrays import NumpyArray

_STRING_TYPES = ["str", "str_"]
_MISSING_TYPES = ["NoneType", "NAType", "NaTType", "float", "float32", "float64"]


def create_preprocessor(schema: Schema, placeholder: NumpyArray) -> ColumnTransformer:
    """Return the `_preprocessor` for the features of `schema`, fitted on the rows `placeholder`.

    Features are grouped by how they are read: three groups of categorical features, and "numerical"
    for all the others.
    """
    groups: dict[str, list[int]] = {"text": [], "float32": [], "float64": [], "numerical": []}
    for feature, categories in enumerate(schema.levels):
        groups[_choose_group(schema.kinds[feature], categories)].append(feature)

    def list_categories(group: str) -> list[Sequence[Category]]:
        return [schema.levels[feature] or () for feature in groups[group]]

    transformers = {
        "text": _create_text_encoder(list_categories("text")),
        "float32": _create_number_encoder(list_categories("float32"), np.float32),
        "float64": _create_number_encoder(list_categories("float64"), np.float64),
        "numerical": _create_cast_step(np.float32),
    }
    steps = [(name, transformers[name], features) for name, features in groups.items()]
    preprocessor = ColumnTransformer(steps, sparse_threshold=0).set_output(transform="default")
    preprocessor.fit(placeholder)
    # The estimator reads its categorical columns from these indices of the output.
    order = [*groups["text"], *groups["float32"], *groups["float64"]]
    preprocessor.output_indices_["categorical"] = np.argsort(order)
    if schema.names is not None:
        preprocessor.feature_names_in_ = np.array(schema.names, object)
    return preprocessor


@np.errstate(over="ignore", under="ignore")
def _choose_group(kind: str, categories: Sequence[Category] | None) -> str:
    """Return the group of `create_preprocessor` for a feature with this `kind` and `categories`.

    Numeric categories are compared in float32 if they stay distinct, so that 0.1 matches its
    category whether the column is float32 or float64.
    """
    if categories is None:
        return "numerical"
    if kind == "text":
        return "text"
    rounded = np.array(categories, np.float64).astype(np.float32)
    is_distinct = (np.diff(rounded) > 0).all() and (np.abs(rounded) < 2**24).all()
    return "float32" if is_distinct else "float64"


def _create_number_encoder(categories: list[Sequence[Category]], dtype: type) -> BaseEstimator:
    """Return the encoder that matches each column with its `categories`, compared in `dtype`."""
    encoder = _create_ordinal_encoder(
        [np.array(column or [np.nan], dtype) for column in categories]
    )
    return make_pipeline(_create_cast_step(dtype), encoder)


def _create_text_encoder(categories: list[Sequence[Category]]) -> BaseEstimator:
    """Return the encoder that matches each column of strings with its `categories`.

    An exact match comes first, then one that ignores letter case and surrounding whitespace. The
    encoder raises ValueError for an object of another type, such as an interval.
    """
    exact = _create_ordinal_encoder([np.array(column or [""], object) for column in categories])
    normalized = make_pipeline(
        _create_elementwise_step(str),
        _create_elementwise_step(str.strip),
        _create_elementwise_step(str.casefold),
        _create_step(np.asarray, dtype=object),
        _create_ordinal_encoder(list(map(_list_normalized_spellings, categories))),
    )
    # An offset is added to each code: 0 for a string, and NaN for a missing value, whose `str` may
    # spell a category such as "none". Any other type makes this OrdinalEncoder raise.
    offsets = np.array([0.0] * len(_STRING_TYPES) + [np.nan] * len(_MISSING_TYPES))
    type_offsets = make_pipeline(
        _create_elementwise_step(attrgetter("__class__.__name__")),
        OrdinalEncoder(
            categories=[_STRING_TYPES + _MISSING_TYPES] * len(categories), dtype=np.intp
        ),
        _create_step(offsets.take),
    )
    codes = _combine_encoders(np.fmax, len(categories), exact, normalized)
    return make_pipeline(
        _create_step(np.asarray, dtype=object),
        _combine_encoders(np.add, len(categories), type_offsets, codes),
    )


def _list_normalized_spellings(categories: Sequence[Category]) -> NDArray[np.object_]:
    """Return the normalized spelling of each of `categories`.

    A spelling that several categories share is replaced by one with a leading space, which no
    normalized string has.
    """
    spellings = np.array([f" {code}" for code in range(max(1, len(categories)))], object)
    for spelling, code in CategoryCodes(categories).normalized_codes.items():
        if not np.isnan(code):
            spellings[int(code)] = spelling
    return spellings


def _combine_encoders(ufunc: np.ufunc, n_columns: int, *encoders: BaseEstimator) -> BaseEstimator:
    """Return the transformer that reduces the results of `encoders` elementwise with `ufunc`."""
    return make_pipeline(
        make_union(*encoders),
        _create_step(np.reshape, shape=(-1, len(encoders), n_columns)),
        _create_step(ufunc.reduce, axis=1),
    )


def _create_ordinal_encoder(categories: list[NumpyArray]) -> BaseEstimator:
    """Return the encoder that maps a value to its index in its column's `categories`, or NaN."""
    return OrdinalEncoder(
        categories=categories, handle_unknown="use_encoded_value", unknown_value=np.nan
    )


def _create_cast_step(dtype: type) -> BaseEstimator:
    """Return the transformer that converts its input to an array of `dtype`."""
    return _create_step(check_array, dtype=dtype, ensure_all_finite=False)


def _create_elementwise_step(function: Callable[[Any], str]) -> BaseEstimator:
    """Return the transformer that applies `function` to each element."""
    return _create_step(np.vectorize(function))


def _create_step(function: Callable[..., object], **arguments: object) -> BaseEstimator:
    """Return the transformer that calls `function` with its input and the keyword `arguments`."""
    return FunctionTransformer(function, kw_args=arguments)
