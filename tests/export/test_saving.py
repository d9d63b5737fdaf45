"""`save` and `load` restore every estimator, label and parameter bit for bit."""

import copy
import datetime as dt
import os
import pickle
from decimal import Decimal

import jax
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn import config_context, model_selection
from sklearn.base import clone
from sklearn.dummy import DummyRegressor
from sklearn.exceptions import NotFittedError
from sklearn.metrics import get_scorer
from sklearn.pipeline import make_pipeline

from jaxcart import (
    Criterion,
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    GradientBoostingRegressor,
    load,
    save,
)
from jaxcart.files.model_codec import CV_SPLITTER_NAMES
from tests.export.models import (
    get_fitted_model,
    make_chain_model,
    make_column,
    make_dataset,
    parametrize_estimators,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.jaxcart"


@pytest.fixture
def round_trip(path):
    def save_and_load(model, **options):
        save(model, path, **options)
        return load(path)

    return save_and_load


def assert_identical(first, second):
    """Assert that `first` and `second` have the same types and bits, recursively."""
    assert type(first) is type(second)
    if isinstance(first, np.ndarray | np.generic):
        assert (first.dtype, first.shape) == (second.dtype, second.shape)
        if first.dtype == object:
            return assert_identical(first.tolist(), second.tolist())
        assert first.tobytes() == second.tobytes()
    elif isinstance(first, list | tuple):
        for pair in zip(first, second, strict=True):
            assert_identical(*pair)
    elif isinstance(first, dict):
        assert_identical(*(sorted(d.items(), key=lambda x: repr(x[0])) for d in (first, second)))
    elif isinstance(first, np.random.RandomState):
        assert_identical(first.get_state(), second.get_state())
    elif hasattr(first, "__dataclass_fields__"):
        for name in first.__dataclass_fields__:
            assert_identical(getattr(first, name), getattr(second, name))
    elif hasattr(first, "__dict__") and not isinstance(first, type):
        assert_identical(vars(first), vars(second))
    else:
        assert repr(first) == repr(second)


def copy_with_parameters(estimator_name, **parameters):
    return copy.copy(get_fitted_model(estimator_name)).set_params(**parameters)


@parametrize_estimators()
def test_round_trip_restores_estimator_exactly(estimator_name, round_trip):
    model, X = get_fitted_model(estimator_name), make_dataset(True, seed=1)[0]
    restored = round_trip(model)
    assert_identical(restored, model)
    assert_identical(restored.predict(X), model.predict(X))
    assert_identical(pickle.loads(pickle.dumps(restored)), model)


def test_loaded_forest_shares_schema_and_continues_warm_start(round_trip):
    X, y = make_dataset(True)
    forest = round_trip(get_fitted_model("RandomForestRegressor"))
    assert all(member.schema_ is forest.schema_ for member in forest)
    expected = clone(forest).set_params(n_estimators=5).fit(X, y)
    forest.set_params(n_estimators=5, warm_start=True).fit(X, y)
    assert_identical(forest.predict(X), expected.predict(X))


def test_loaded_forest_shares_draw_weights(round_trip):
    X, y = make_dataset(True)
    forest = clone(get_fitted_model("RandomForestRegressor")).fit(X, y, np.arange(len(y)) % 3)
    restored = round_trip(forest)
    assert_identical(restored, forest)
    assert all(member.draw_weight_ is restored.draw_weight_ for member in restored)


def test_round_trip_keeps_non_string_column_labels(round_trip):
    model = DecisionTreeRegressor().fit(pd.DataFrame({2021: [0, 1]}), [0, 1])
    assert round_trip(model).schema_.labels == ("2021",)
    assert_identical(pickle.loads(pickle.dumps(model)), model)


@pytest.mark.parametrize(
    "y",
    [
        np.array([True, False]),
        np.array([2**64 - 1, 2**64 - 2], np.uint64),
        np.array([-0.0, 3], np.float32),
        np.array(["가", "\ud800\n"]),
        np.array(["a\0", "a"], object),
        np.array([b"a", b"\xff"]),
        np.array([2**70, 1], object),
        np.array(["2020-01-01", "2021-01-01"], "M8[D]"),
        np.array([dt.date(2020, 1, 1), dt.date(2021, 1, 1)]),
        np.array([Decimal("1.10"), Decimal(2)]),
        np.array([["a", 1], ["b", 2]], object),
    ],
)
def test_round_trip_keeps_class_labels(y, round_trip):
    model = DecisionTreeClassifier().fit(make_column([0, 1]), y)
    assert_identical(round_trip(model), model)


def test_round_trip_keeps_categories_of_every_type(round_trip):
    X = pd.DataFrame(
        {
            "mixed": np.array([1, "1", 2.5], object),
            "floats": [-np.inf, 0.1, np.inf],
            "huge": [2**60, 2**60 + 1, 0],
            "bools": [True, False, True],
            "days": pd.to_datetime(["2020-01-01", None, "2021-01-01"]),
            "all_missing": pd.Categorical([None] * 3),
        }
    )
    model = DecisionTreeRegressor(categorical_features=list(X)).fit(X, [0, 1, 2])
    assert_identical(round_trip(model), model)


@pytest.mark.parametrize("y", [[0, 5e-324, 1e-320, 0], [1e308, -1e308, 1.7e308, 1.7e308]])
def test_round_trip_keeps_extreme_floats(y, round_trip):
    model = DecisionTreeRegressor().fit(make_column([-np.inf, 0, 5e-324, np.inf]), y)
    assert_identical(round_trip(model), model)


def test_round_trip_keeps_tree_deeper_than_recursion_limit(round_trip):
    assert_identical(round_trip(make_chain_model(1099)), make_chain_model(1099))


def make_used_random_state():
    generator = np.random.RandomState(3)
    generator.normal()  # leaves a cached Gaussian in the state
    return generator


@pytest.mark.parametrize(
    "parameters",
    [
        {"random_state": make_used_random_state()},
        {"class_weight": {0: 1, "0": 2.0, np.int8(3): np.float32(0.1), True: 4}},
        {"class_weight": [{"a": 1}, {"b": 2}]},
        {"max_depth": np.int64(3), "max_features": 1.0, "min_impurity_decrease": np.inf},
        {"monotonic_cst": np.array([1, 0, -1])[::-1], "categorical_features": range(3, 5)},
        {"cv": [(np.arange(3), [3, 4])], "scoring": "neg_log_loss", "device": ("cpu:1", "cpu")},
        {
            "cv": model_selection.StratifiedKFold(
                3, shuffle=True, random_state=make_used_random_state()
            )
        },
        {"cv": model_selection.RepeatedKFold(n_splits=3, n_repeats=2, random_state=1)},
    ],
)
def test_round_trip_keeps_parameters(parameters, round_trip):
    model = copy_with_parameters("DecisionTreeClassifierCV", **parameters)
    assert_identical(round_trip(model), model)


@pytest.mark.parametrize("name", CV_SPLITTER_NAMES)
def test_round_trip_keeps_cv_splitter(name, round_trip):
    required_arguments = {"PredefinedSplit": [[0, 1, -1]], "LeavePOut": [2], "LeavePGroupsOut": [2]}
    cv = getattr(sklearn.model_selection, name)(*required_arguments.get(name, []))
    assert_identical(round_trip(copy_with_parameters("DecisionTreeRegressorCV", cv=cv)).cv, cv)


def test_pandas_index_parameter_loads_as_array(round_trip):
    model = copy_with_parameters("DecisionTreeRegressor", categorical_features=pd.Index(["town"]))
    assert round_trip(model).categorical_features.tolist() == ["town"]


def test_round_trip_keeps_metadata_requests(round_trip):
    with config_context(enable_metadata_routing=True):
        model = copy_with_parameters("DecisionTreeRegressorCV").set_fit_request(groups="site")
    routing = round_trip(model).get_metadata_routing()
    assert routing.fit.requests == {"groups": "site", "sample_weight": None}


class CustomKFold(model_selection.KFold):
    pass


@pytest.mark.parametrize(
    ("estimator_name", "name", "value"),
    [
        ("DecisionTreeRegressor", "criterion", Criterion(lambda y, c: (y,), lambda a, c: a[0])),
        ("DecisionTreeRegressor", "random_state", np.random.RandomState(np.random.PCG64(0))),
        ("DecisionTreeRegressorCV", "scoring", get_scorer("r2")),
        ("DecisionTreeRegressorCV", "cv", CustomKFold()),
        ("DecisionTreeRegressorCV", "cv", iter([])),
        ("RandomForestRegressor", "oob_score", lambda y, predictions: 0),
    ],
)
def test_code_parameter_raises_or_is_omitted(estimator_name, name, value, path, round_trip):
    model = copy_with_parameters(estimator_name, **{name: value})
    with pytest.raises(TypeError, match=f"'{name}' parameter.*strict=False"):
        save(model, path)
    assert not os.listdir(path.parent)
    default = getattr(type(model)(), name)
    assert_identical(
        round_trip(model, strict=False), copy_with_parameters(estimator_name, **{name: default})
    )


def test_boosting_init_is_saved_only_if_jaxcart_estimator(path, round_trip):
    X, y = make_dataset(True)
    model = GradientBoostingRegressor(n_estimators=2, init=DecisionTreeRegressor(max_depth=1))
    assert_identical(round_trip(model.fit(X, y)), model)
    model.set_params(init=DummyRegressor()).fit(X, y)
    with pytest.raises(TypeError, match=r"init_ .* DummyRegressor"):
        save(model, path, strict=False)


def test_device_is_saved_by_name_and_reset_if_unavailable(path, round_trip):
    assert (
        round_trip(
            copy_with_parameters("DecisionTreeClassifier", device=jax.devices("cpu")[1])
        ).device
        == "cpu:1"
    )
    forest = copy.deepcopy(get_fitted_model("RandomForestRegressor"))
    for estimator in forest, *forest:
        estimator.device = "gpu:99"
    save(forest, path)
    with pytest.warns(UserWarning, match="gpu:99.*not available"):
        restored = load(path)
    assert_identical(restored, get_fitted_model("RandomForestRegressor"))
    assert load(path, device="cpu")[0].device == "cpu"
    with pytest.raises(ValueError, match="gpu:98"):
        load(path, device="gpu:98")


def test_save_invalid_model_or_path_raises(path):
    model = get_fitted_model("DecisionTreeRegressor")
    with pytest.raises(NotFittedError):
        save(DecisionTreeRegressor(), path)
    with pytest.raises(TypeError, match="Pipeline"):
        save(make_pipeline(model), path)
    with pytest.raises(ValueError, match="not a regular file"):
        save(model, path.parent)
    with pytest.raises(FileNotFoundError, match="no directory"):
        save(model, path / "model")


@pytest.mark.parametrize("failure", [OSError("No space left"), KeyboardInterrupt()])
def test_failed_save_leaves_only_old_file(failure, path, monkeypatch):
    def raise_failure(descriptor):
        raise failure

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_failure)
    with pytest.raises(type(failure)):
        save(get_fitted_model("DecisionTreeRegressor"), path)
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], b"old")


def test_repeated_save_keeps_symlink_permissions_and_bytes(path):
    save(get_fitted_model("DecisionTreeRegressor"), str(path))
    first, link = path.read_bytes(), path.with_name("latest")
    path.chmod(0o600)
    link.symlink_to(path)
    save(load(path), link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert path.read_bytes() == first
