"""The arrays of the growth kernels have the dtypes and shapes that their annotations declare."""

import sys
import typing
from unittest.mock import patch

import jax
import jaxtyping
import numpy as np
import pytest

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor
from jaxcart.growth import grower
from jaxcart.growth.strategy import override_strategy
from jaxcart.kernels.growth import allocation
from jaxcart.runtime.settings import use_kernel_settings


def list_annotated_arrays(record, path):
    """Yield the path, value and allowed types of each annotated array in a nested named tuple."""
    if not hasattr(record, "_fields"):
        return
    scope = vars(jaxtyping) | vars(sys.modules[type(record).__module__])
    for field, hint in typing.get_type_hints(type(record), scope).items():
        value, alternatives = getattr(record, field), typing.get_args(hint) or (hint,)
        array_types = tuple(
            alternative
            for alternative in alternatives
            if isinstance(alternative, type) and hasattr(alternative, "dims")
        )
        if array_types and isinstance(value, jax.Array):
            yield f"{path}.{field}", value, array_types
        if field != "reference":  # `HistogramPool` reuses this record with other shapes
            yield from list_annotated_arrays(value, f"{path}.{field}")


def fit_categorical_classifier(X):
    DecisionTreeClassifier(categorical_features=[0]).fit(X, X[:, 2], np.linspace(1, 2, len(X)))


def fit_regressor(X):
    DecisionTreeRegressor().fit(X, X[:, 2])


def fit_random_regressor(X):
    DecisionTreeRegressor(splitter="random", max_features=1).fit(X, X[:, 2])


@pytest.mark.parametrize(
    ("fit", "splitter", "backend"),
    [
        (fit_categorical_classifier, "presorted", "sequential"),
        (fit_categorical_classifier, "presorted", "parallel"),
        (fit_categorical_classifier, "histogram", "sequential"),
        (fit_regressor, "histogram", "sequential"),  # with a histogram pool
        (fit_random_regressor, "node_sort", "sequential"),
    ],
)
def test_initial_state_matches_annotations(fit, splitter, backend):
    X = np.random.default_rng(0).integers(4, size=(40, 3)).astype(float)
    X[::5, 1] = np.nan
    with (
        override_strategy(splitter=splitter, backend=backend, driver="levelwise") as strategies,
        patch.object(grower, "precompile_kernels"),
        patch.object(grower, "LevelwiseDriver", side_effect=InterruptedError) as driver,
        pytest.raises(InterruptedError),
    ):
        fit(X)
    if jax.default_backend() == "cpu":
        assert (strategies[-1].splitter, strategies[-1].backend) == (splitter, backend)
    config, sizes, inputs, (block,) = driver.call_args.args
    matches, mismatches = [], []

    def check_records(inputs, columns, features):
        records = inputs, features, *allocation.initialize_growth(config, sizes, inputs, columns)
        with jaxtyping.jaxtyped("context"):  # an axis name has the same size in all records
            for record in records:
                for path, array, types in list_annotated_arrays(record, type(record).__name__):
                    (matches if isinstance(array, types) else mismatches).append((path, array.aval))

    with use_kernel_settings():
        jax.eval_shape(check_records, inputs, block.columns, block.features)
    assert not mismatches
    assert len(matches) > 65
