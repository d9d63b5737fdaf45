"""`to_sklearn` returns an estimator that agrees with the model, or raises."""

import copy
import pickle
from dataclasses import replace
from decimal import Decimal
from enum import Enum
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from jaxcart import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestRegressor,
)
from jaxcart.protocols import copy_with
from tests.export.models import (
    get_fitted_model,
    make_chain_model,
    make_column,
    make_dataset,
    make_labels,
    parametrize_estimators,
)


def assert_predictions_match(converted, model, X):
    # scikit-learn's boosting passes the frame to a tree that has no names, which would warn.
    rows = np.asarray(X) if hasattr(converted, "init_") else X
    assert_array_equal(converted.apply(rows), model.apply(X))
    if hasattr(model, "classes_"):
        assert_array_equal(converted.predict(X), model.predict(X))
        assert_allclose(converted.predict_proba(X), model.predict_proba(X), atol=1e-14)
    else:
        assert_allclose(converted.predict(X), model.predict(X), atol=1e-14)


@parametrize_estimators("DecisionTreeRegressor", "GradientBoostingRegressor")
def test_converted_estimator_matches_model_and_refits(estimator_name):
    model, (X, y) = get_fitted_model(estimator_name, False), make_dataset(False, seed=1)
    if "Boosting" in estimator_name:  # scikit-learn's boosting rejects missing values
        X = X.fillna(0)
    converted = pickle.loads(pickle.dumps(model.to_sklearn(X)))
    assert type(converted).__module__.startswith("sklearn.")
    assert type(converted).__name__ == estimator_name.removesuffix("CV")
    assert_predictions_match(converted, model, X)
    assert_array_equal(converted.feature_names_in_, list(X))
    assert_allclose(converted.feature_importances_, model.feature_importances_, atol=1e-9)
    assert converted.max_depth == model.max_depth
    clone(converted).fit(X, make_labels(y) if "Classifier" in estimator_name else y)


@parametrize_estimators()
def test_categorical_model_converts_unless_boosting(estimator_name):
    model, X = get_fitted_model(estimator_name), make_dataset(True, seed=1)[0]
    if "Boosting" in estimator_name:
        with pytest.raises(ValueError, match="'town' is categorical"):
            model.to_sklearn()
    else:
        X.loc[::7, "town"], X.loc[::5, "town"] = "unseen", " kIEL"
        pickled = pickle.dumps(model.to_sklearn(X))
        assert b"jaxcart" not in pickled
        assert_predictions_match(pickle.loads(pickled), model, X)


@pytest.mark.slow
def test_category_count_converts_up_to_sklearn_limit():
    X, y = make_column(range(256)) * 3, np.arange(256) * 7 % 5
    model = DecisionTreeRegressor(categorical_features=[0])
    assert_predictions_match(model.fit(X[1:], y[1:]).to_sklearn(), model, X)
    with pytest.raises(ValueError, match="256 categories"):
        model.fit(X, y).to_sklearn()


def test_interval_categories_raise_unless_passed_as_strings():
    X = pd.DataFrame({"band": pd.cut([1, 2, 3], 3)})
    model = DecisionTreeRegressor().fit(X, [0, 1, 3])
    with pytest.raises(ValueError, match=r"'band' has intervals.*astype\(str\)"):
        model.to_sklearn()
    with pytest.raises(ValueError, match=r"cannot read X.*Interval"):
        model.to_sklearn(X)
    assert_predictions_match(model.to_sklearn(X.astype(str)), model, X.astype(str))


@pytest.mark.parametrize(
    "values",
    [[b"a", b"b"], [UUID(int=1), UUID(int=2)], list(Enum("Size", "SMALL LARGE"))],
    ids=["bytes", "UUID", "Enum"],
)
def test_object_categories_raise_instead_of_counting_as_missing(values):
    X = pd.DataFrame({"x": values})
    model = DecisionTreeRegressor().fit(X, [0, 1])
    with pytest.raises(ValueError, match=type(values[0]).__name__):
        model.to_sklearn().predict(X)
    with pytest.raises(ValueError, match="cannot read X"):
        model.to_sklearn(X)


@pytest.mark.parametrize(
    ("training", "new"),
    [
        (["None", "nan", "b", None], ["NONE", " nan", "B ", np.nan]),
        (["a", "A", "b", None], ["A", "a ", " B", "c"]),
        (pd.array(["a", "b", "c", None], "string"), pd.array(["C", None, "d", "a"], "string")),
        (pd.Categorical([0.1, 0.2, 0.3, None]), np.float32([0.1, 0.2, 0.3, 0.4])),
        (pd.Categorical(np.float32([0.1, 0.2, 0.3, np.nan])), [0.1, 0.2, 0.3, 0.4]),
        (pd.Categorical([*map(Decimal, ["0.1", "0.2", "0.3"]), None]), [0.1, 0.2, 0.3, 0.4]),
        (pd.Categorical([2**30, 2**30 + 1, 5, None]), pd.array([2**30 + 2, None, 5, 2**30])),
        (pd.Categorical([True, False, None, None]), [True, False, True, False]),
        (pd.array([None] * 4, "string"), ["a", "b", "c", None]),
    ],
    ids=[
        *("missing spellings", "ambiguous case", "NA", "float64", "float32", "Decimal"),
        *("large integers", "booleans", "all missing"),
    ],
)
def test_category_matching_agrees_with_model(training, new):
    others = {"code": pd.Categorical([7] * 4), "size": pd.array([1, 1, 1, None]), "tag": "t"}
    X = pd.DataFrame({"code": others["code"], "x": training, **others})
    model = DecisionTreeRegressor().fit(X, [0, 10, 30, 70])
    converted = model.to_sklearn()
    for rows in X, X.assign(x=new):
        assert_predictions_match(converted, model, rows)


def test_categories_in_polars_and_unnamed_arrays_agree():
    X = pl.DataFrame({"size": [1, 1, None, 1], "town": ["Ulm", "Kiel", "Bonn", None]})
    for rows in X, X.to_numpy():
        model = DecisionTreeRegressor().fit(rows, [0, 10, 30, 70])
        assert_predictions_match(model.to_sklearn(), model, rows)


def test_tools_that_read_thresholds_raise_on_categorical_splits():
    shap = pytest.importorskip("shap")
    tree = get_fitted_model("DecisionTreeRegressor").to_sklearn()
    forest = get_fitted_model("RandomForestRegressor").to_sklearn()
    for converted in tree, forest, copy.deepcopy(tree):
        with pytest.raises(ValueError, match=r"categorical splits.*shap_values"):
            shap.TreeExplainer(converted)
    with pytest.raises(ValueError, match="categorical splits"):
        sklearn.tree.export_text(tree)


@pytest.mark.parametrize("estimator_name", ["DecisionTreeRegressor", "RandomForestRegressor"])
def test_unpickled_categorical_tree_predicts_and_hides_thresholds(estimator_name):
    shap = pytest.importorskip("shap")
    model, X = get_fitted_model(estimator_name), make_dataset(True)[0]
    converted = model.to_sklearn()
    for _ in range(2):
        converted = copy.deepcopy(pickle.loads(pickle.dumps(converted)))
        assert_predictions_match(converted, model, X)
        assert_allclose(converted.feature_importances_, model.feature_importances_, atol=1e-9)
        with pytest.raises((TypeError, ValueError), match=r"categorical splits.*shap_values"):
            shap.TreeExplainer(converted)
        for draw in sklearn.tree.export_text, sklearn.tree.export_graphviz:
            with pytest.raises(ValueError, match="categorical splits"):
                draw(getattr(converted, "estimators_", [converted])[0])


def test_boosting_fitted_on_missing_values_raises_by_default():
    model, X = get_fitted_model("GradientBoostingRegressor", False), make_dataset(False)[0]
    with pytest.raises(ValueError, match=r"'b' had missing values.*allow_lossy=True"):
        model.to_sklearn()
    with pytest.raises(ValueError, match=r"cannot read X.*NaN"):
        model.to_sklearn(X)
    assert_predictions_match(model.to_sklearn(allow_lossy=True), model, X.fillna(0))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_boosting_tied_classes_go_to_first(n_classes):
    X, y = np.zeros((2 * n_classes, 1)), np.arange(2 * n_classes) % n_classes
    model = GradientBoostingClassifier(n_estimators=2).fit(X, y)
    assert model.to_sklearn().predict(X).tolist() == model.predict(X).tolist() == [0] * len(X)


@pytest.mark.parametrize("second", [["long name", "longer name"], [0.0, 2.0**40]])
def test_outputs_with_different_label_types_keep_labels(second):
    X, y = make_column([0, 1]), pd.DataFrame({"first": np.int8([1, 2]), "second": second})
    model = DecisionTreeClassifier().fit(X, y)
    assert model.to_sklearn().predict(X).tolist() == model.predict(X).tolist()


@pytest.mark.parametrize(
    "model",
    [
        GradientBoostingClassifier(n_estimators=2, loss="exponential"),
        GradientBoostingClassifier(n_estimators=2, init="zero"),
        GradientBoostingRegressor(n_estimators=2, loss="quantile", alpha=0.2),
        GradientBoostingRegressor(n_estimators=2, loss="huber", criterion="friedman_mse"),
        pytest.param(
            DecisionTreeRegressor(monotonic_cst={"a": 1}, max_depth=3), marks=pytest.mark.slow
        ),
    ],
    ids=repr,
)
def test_loss_and_constraint_parameters_convert(model):
    X, y = make_dataset(False)
    y = make_labels(y, (0, 1, 1)) if "Classifier" in repr(model) else y
    converted = model.fit(X, y).to_sklearn(X.fillna(0))
    assert_predictions_match(converted, model, X.fillna(0))
    clone(converted).fit(X.fillna(0), y)


def test_converted_forest_keeps_estimators_samples():
    X, y = make_dataset(False)
    for weight in None, np.arange(len(y)) % 3:
        model = RandomForestRegressor(2, max_depth=2, random_state=0).fit(X, y, weight)
        assert_array_equal(model.to_sklearn().estimators_samples_, model.estimators_samples_)


def test_warm_start_with_changed_parameters_converts():
    X, y = make_dataset(False)
    X = X.fillna(0)
    boosted = GradientBoostingRegressor(n_estimators=2, warm_start=True).fit(X, y)
    boosted.set_params(n_estimators=4, learning_rate=0.7).fit(X, y).set_params(learning_rate=9)
    assert_predictions_match(boosted.to_sklearn(), boosted, X)
    forest = RandomForestRegressor(2, max_depth=2, warm_start=True).fit(X, y)
    converted = forest.set_params(n_estimators=3, max_samples=9).fit(X, y).to_sklearn()
    assert_predictions_match(converted, forest, X)
    assert not hasattr(converted, "estimators_samples_")


def test_multiple_outputs_and_near_ties_match_model():
    X = make_column([0, 1, 2])
    model = DecisionTreeClassifier().fit(X, [["a", "x"], ["b", "y"], ["b", "z"]])
    assert_array_equal(model.to_sklearn().predict(X), model.predict(X))
    model = get_fitted_model("DecisionTreeClassifier", False).prune(ccp_alpha=1)
    tied = np.array([[[0.5 - 1e-15, 0.5 + 1e-15, 0]]])
    model = copy_with(model, tree_=replace(model.tree_, value=tied))
    assert_predictions_match(model.to_sklearn(), model, make_dataset(False)[0])


def test_converted_tree_works_with_sklearn_functions():
    assert make_chain_model(1099).to_sklearn().get_depth() == 1099
    assert "class: mid" in sklearn.tree.export_text(
        get_fitted_model("DecisionTreeClassifier", False).to_sklearn()
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1e9, 1e9 + 1, 1e9 + 2], "float32.*'x' is split between 100000000"),
        ([0, 1, 1e300], "'x' had .* beyond float32"),
        ([0, 1, np.inf], "'x' had infinite"),
        (pd.date_range("2024", periods=3), "'x' holds datetimes"),
    ],
)
def test_unrepresentable_feature_raises(values, message):
    model = DecisionTreeRegressor().fit(pd.DataFrame({"x": values}), [0, 1, 3])
    with pytest.raises(ValueError, match=message):
        model.to_sklearn()


def fit_plain_model(estimator_name):
    """Return a model and its rows, without missing values or column names.

    A classifier has two classes, which SHAP needs for boosting.
    """
    X, y = make_dataset(False)
    X = X.fillna(0).to_numpy()
    y = make_labels(y, (0, 1)) if "Classifier" in estimator_name else y
    return clone(get_fitted_model(estimator_name, False)).fit(X, y), X


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::PendingDeprecationWarning")
@parametrize_estimators("DecisionTreeRegressor")
def test_shap_values_of_converted_model_sum_to_prediction(estimator_name):
    shap = pytest.importorskip("shap")
    model, X = fit_plain_model(estimator_name)
    explainer = shap.TreeExplainer(model.to_sklearn())
    method = next(m for m in ("decision_function", "predict_proba", "predict") if hasattr(model, m))
    total = explainer.shap_values(X).sum(axis=1) + explainer.expected_value
    assert_allclose(total, getattr(model, method)(X), atol=1e-9)
