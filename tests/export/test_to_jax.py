"""`to_jax`, `stack_models` and `JaxModel` agree with the estimators."""

import copy
import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError

from jaxcart import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    batched_r2,
    stack_models,
)
from jaxcart.export.jax_predict import PredictionLimits
from jaxcart.protocols import copy_with
from tests.export.models import (
    ESTIMATOR_NAMES,
    get_fitted_model,
    make_chain_model,
    make_column,
    make_dataset,
    make_labels,
    make_leaf_forest,
    parametrize_estimators,
)


def make_new_rows():
    """Return rows that differ from the training rows, with unseen and missing categories."""
    X = make_dataset(True, seed=1, n_rows=60)[0]
    X["zone"] = X["zone"].astype(float)
    X.loc[::7, "town"], X.loc[::5, "zone"], X.loc[::9, "zone"] = "unseen", 10.5, np.nan
    return X


@parametrize_estimators("DecisionTreeClassifier", "GradientBoostingRegressor")
def test_jax_model_matches_estimator(estimator_name):
    model, X = get_fitted_model(estimator_name), make_new_rows()
    jax_model = model.to_jax()
    rows = jnp.asarray(jax_model.encode(X))
    leaves, result = jax.jit(lambda f, rows: (f.apply(rows), f(rows)))(jax_model, rows)
    assert_array_equal(leaves.reshape(len(X), -1), model.apply(X).reshape(len(X), -1))
    if "Classifier" in estimator_name:
        assert_array_equal(model.classes_[result], model.predict(X))
        assert_allclose(jax_model.predict_proba(X), model.predict_proba(X), rtol=1e-14)
    else:
        assert_array_equal(result, model.predict(X).astype(np.float32), strict=True)
        assert_array_equal(jax_model(X), model.predict(X), strict=True)


@pytest.mark.parametrize("loss", [pytest.param("log_loss", marks=pytest.mark.slow), "exponential"])
def test_binary_boosting_keeps_labels(loss):
    X, y = make_dataset(True)
    model = GradientBoostingClassifier(loss=loss, n_estimators=3, learning_rate=1.0)
    jax_model = model.fit(X, make_labels(y, (-3, 8))).to_jax()
    assert_array_equal(jax_model(jax_model.encode(X)), model.predict(X))
    assert_allclose(jax_model.predict_proba(jax_model.encode(X)), model.predict_proba(X), atol=1e-6)


def test_float32_rows_near_float64_thresholds_keep_leaves():
    values = np.array([-np.inf, -1e300, -0.1, -1e-50, 0, 1e-44, 0.1, 1, 1 + 1e-12, 1e300, np.inf])
    model = DecisionTreeRegressor().fit(make_column(values), np.arange(len(values)))
    with np.errstate(over="ignore"):
        near = np.append(values, model.tree_.threshold).astype(np.float32)
        rows = np.concatenate(
            [near, *(np.nextafter(near, direction) for direction in (-np.inf, np.inf))]
        )
    rows = np.append(rows, np.float32([np.nan, -0.0]))[:, None]
    jax_model = model.to_jax(allow_lossy=True)
    assert_array_equal(jax.jit(jax.vmap(jax_model.apply))(rows), model.apply(rows))
    assert_array_equal(jax_model.apply(make_column(values)), model.apply(make_column(values)))
    with jax.enable_x64(True):  # a conversion with x64 off keeps the float64 thresholds
        assert_array_equal(
            jax.jit(jax_model.apply)(make_column(values)), model.apply(make_column(values))
        )


@pytest.mark.parametrize(
    "is_converted_with_x64", [False, pytest.param(True, marks=pytest.mark.slow)]
)
def test_float64_values_survive_pickling_across_x64_modes(is_converted_with_x64):
    model, X = get_fitted_model("GradientBoostingRegressor"), make_new_rows()
    with jax.enable_x64(is_converted_with_x64):
        jax_model = model.to_jax()
    for converted in jax_model, pickle.loads(pickle.dumps(jax_model)):
        assert_array_equal(converted(X), model.predict(X))
    with jax.enable_x64(True):
        assert_array_equal(jax_model(jnp.asarray(jax_model.encode(X))), model.predict(X))


def test_numpy_rows_are_exact_where_float32_merges_values():
    X, y = make_column(48 + 1e-9 * np.arange(6)), 1e9 + np.arange(6) / 8
    jax_model = DecisionTreeRegressor().fit(X, y).to_jax()
    for rows in X, X.tolist(), pd.DataFrame(X), sparse.csr_array(X), X.astype(object):
        assert_array_equal(jax_model(rows), y, strict=True)
    assert_array_equal(jax_model(X.reshape(2, 3, 1)), y.reshape(2, 3))
    leaves = jax.jit(lambda jax_model: jax_model.apply(X))(jax_model)
    assert_array_equal(leaves, jax_model.apply(X))
    assert len(set(leaves.tolist())) == 6


def test_int32_rows_are_compared_exactly():
    model = DecisionTreeRegressor().fit(make_column([2**30, 2**30 + 2**20]), [0, 1])
    rows = jnp.array([[2**30 + 2**19], [2**30 + 2**19 + 1]])
    assert_array_equal(model.to_jax()(rows), [0, 1])


@pytest.mark.parametrize(
    "y",
    [
        np.array([1, 3_000_000_000]),
        np.array([1, 2**63 + 1], np.uint64),
        np.array([1.0, 2.0**40 + 1]),
        np.array([1, 10**30 + 1], object),
        pytest.param(np.array([[1, 5], [3_000_000_000, 5]]), marks=pytest.mark.slow),
    ],
    ids=["int64", "uint64", "float64", "object", "outputs"],
)
def test_labels_beyond_32_bits_are_exact_or_raise(y):
    X = make_column([0, 1])
    jax_model = DecisionTreeClassifier().fit(X, y).to_jax()
    assert jax_model(X).tolist() == y.tolist()
    with pytest.raises(ValueError, match=r"labels range from 1 to .*jax_enable_x64"):
        jax_model(jnp.asarray(X))
    if y.dtype != object:
        with jax.enable_x64(True):
            assert jax.jit(jax_model)(X).tolist() == y.tolist()


def test_numeric_output_beside_text_output_keeps_labels():
    X, y = make_column([0, 1]), pd.DataFrame({"size": [10, 20], "name": ["b", "a"]})
    assert DecisionTreeClassifier().fit(X, y).to_jax()(X).tolist() == [[10, 1], [20, 0]]


def test_values_beyond_float32_are_exact_or_raise():
    X, y = make_column([0, 1]), [0, 1e100]
    model = DecisionTreeRegressor().fit(X, y)
    with jax.enable_x64(True):
        jax_model = model.to_jax()
    assert_array_equal(jax_model(X), y)
    with np.errstate(over="ignore"):
        narrowed = pickle.loads(pickle.dumps(jax_model))
    for predict, rows in (
        (jax_model, jnp.asarray(X)),
        (narrowed, X),
        (model.predict, jnp.asarray(X)),
    ):
        with pytest.raises(ValueError, match=r"beyond float32.*x64"):
            predict(rows)


def test_float_categories_match_across_widths():
    X = pd.DataFrame({"dose": [0.1, 0.2, 0.3]})
    jax_model = DecisionTreeRegressor().fit(X.astype("category"), [10, 20, 30]).to_jax()
    narrow = X.astype("float32")
    for rows in narrow, narrow.to_numpy(), jax_model.encode(narrow):
        assert_array_equal(jax_model(rows), [10, 20, 30])
    assert_array_equal(jax_model.encode(narrow), X)


@pytest.mark.slow
def test_categories_rounded_by_float32_match():
    X = make_column([0.1, 2, 2, 2**24 + 1])
    model = DecisionTreeRegressor(categorical_features=[0]).fit(X, [1, 2, 2, 3])
    assert_array_equal(model.to_jax()(jnp.asarray(X)), [1, 2, 2, 3])
    with jax.enable_x64(True):
        assert_array_equal(model.to_jax()(jnp.asarray(X)), [1, 2, 2, 3])


def test_probability_margin_below_float32_precision_decides_class():
    forest = make_leaf_forest([[0.5 - 1e-10, 0.5 + 1e-10, 0]] * 3)
    assert forest[0].to_jax()(jnp.zeros(1)) == forest.to_jax()(jnp.zeros(1)) == 1


def test_row_shapes_and_dtypes_are_accepted_or_raise():
    jax_model = make_chain_model(1099).to_jax()
    assert jax_model(jnp.array([1099])).shape == ()
    assert jax_model(jnp.array([1099])) == 1099
    assert jax_model(jnp.zeros((0, 1))).shape == (0,)
    assert_array_equal(jax_model(jnp.full((2, 3, 1), 7, jnp.bfloat16)), np.full((2, 3), 7))
    with pytest.raises(ValueError, match=r"\(\.\.\., 1\)"):
        jax_model(jnp.zeros((4, 2)))
    assert jax_model(np.zeros((0, 1))).shape == (0,)
    with pytest.raises(ValueError, match=r"\(\.\.\., 1\)"):
        jax_model(np.zeros((4, 2)))
    with pytest.raises(ValueError, match="omplex"):
        jax_model(np.zeros((4, 1), complex))
    with pytest.raises(TypeError, match="regressor"):
        jax_model.predict_proba(jnp.zeros(1))


def test_multi_output_classifier_matches_estimator():
    X = make_column([0, 1, 2])
    model = DecisionTreeClassifier().fit(X, [[1, 5], [2, 6], [2, 7]])
    assert_array_equal(model.to_jax()(X), model.predict(X))
    for actual, expected in zip(
        model.to_jax().predict_proba(X), model.predict_proba(X), strict=True
    ):
        assert_array_equal(actual, expected)


@pytest.mark.slow
def test_model_supports_strict_promotion_and_grad():
    model, X = get_fitted_model("RandomForestRegressor"), make_new_rows()
    jax_model = pickle.loads(pickle.dumps(model.to_jax()))
    rows = jnp.asarray(jax_model.encode(X))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_allclose(jax.jit(jax_model)(rows), model.predict(X), atol=1e-5)
    gradient = jax.grad(lambda values: replace(jax_model, values=values)(rows).sum())(
        jax_model.values
    )
    assert_allclose(gradient.sum(), len(X), rtol=1e-5)
    assert not jax.grad(lambda rows: jax_model(rows).sum())(rows).any()


def test_model_and_rows_as_jit_constants_keep_leaves():
    model, X = get_fitted_model("DecisionTreeRegressor"), make_new_rows()
    jax_model = model.to_jax()
    rows = jnp.asarray(jax_model.encode(X))
    assert_array_equal(jax.jit(lambda: jax_model.apply(rows))(), model.apply(X))


@pytest.mark.parametrize(
    "estimator_name",
    [pytest.param("RandomForestClassifier", marks=pytest.mark.slow), "GradientBoostingClassifier"],
)
def test_uneven_batches_and_blocks_match_estimator(estimator_name, monkeypatch):
    limits = PredictionLimits(max_traversals=60, max_trees=2, max_rows=25, max_sums=1000)
    monkeypatch.setattr("jaxcart.export.jax_model.CPU_LIMITS", limits)
    model, X = get_fitted_model(estimator_name), make_new_rows()[:59]
    stack = stack_models([model, model])
    assert_array_equal(stack.apply(X), [model.apply(X).reshape(len(X), -1)] * 2)
    assert_allclose(stack.predict_proba(X), [model.predict_proba(X)] * 2, rtol=1e-14)


@pytest.mark.parametrize(
    "transform",
    [lambda function: function, pytest.param(jax.vmap, marks=pytest.mark.slow)],
    ids=["jit", "vmap"],
)
def test_scratch_memory_does_not_grow_with_trees_times_classes(transform):
    forest = get_fitted_model("RandomForestClassifier")
    jax_model = copy_with(forest, estimators_=forest.estimators_ * 200).to_jax()
    rows = jax.ShapeDtypeStruct((20_000, 5), np.float32)
    compiled = jax.jit(transform(jax_model.predict_proba)).lower(rows).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20_000 * 600 * 3  # a byte for each term


def test_model_uses_estimator_device():
    model = copy.copy(make_chain_model(3)).set_params(device="cpu:1")
    assert model.to_jax()(jnp.zeros((1, 1))).devices() == {jax.devices("cpu")[1]}


@pytest.mark.slow
def test_stack_of_different_regressors_feeds_batched_r2():
    X, y = make_dataset(True)
    is_selected = (X["town"] != "Bonn") & (X["zone"] != -5)  # gives other category codes
    models = [DecisionTreeRegressor().fit(X[is_selected], y[is_selected])]
    models += [
        get_fitted_model(estimator_name)
        for estimator_name in ESTIMATOR_NAMES
        if "Regressor" in estimator_name
    ]
    models.append(models[1].prune(ccp_alpha=1e9))
    stack = stack_models(iter(models))
    rows = jnp.asarray(stack.encode(X))
    assert_allclose(stack(rows), [model.predict(X) for model in models], atol=1e-5)
    assert_allclose(jax.vmap(lambda one: one(rows))(stack), stack(rows), atol=1e-6)
    scores = jax.jit(lambda stack: batched_r2(y, stack(rows)))(stack)
    assert_allclose(scores, [model.score(X, y) for model in models], atol=1e-5)


@pytest.mark.slow
def test_stack_of_classifiers_matches_probabilities():
    X = make_new_rows()
    models = list(map(get_fitted_model, ["DecisionTreeClassifier", "RandomForestClassifier"]))
    stack = stack_models(models)
    expected = [model.predict_proba(X) for model in models]
    assert_allclose(stack.predict_proba(stack.encode(X)), expected, atol=1e-6)


def test_unconvertible_models_raise():
    regressor = get_fitted_model("DecisionTreeRegressor")
    classifier = get_fitted_model("DecisionTreeClassifier")
    for models, message in [
        ([], "empty"),
        ([regressor, make_chain_model(3)], r"models\[1\].*column names.*'zone'\); got None"),
        ([regressor, classifier], "kind of prediction"),
        (
            [classifier, copy_with(classifier, classes_=np.arange(3))],
            r"classes.*; got \[\[0, 1, 2\]\]",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            stack_models(models)
    with pytest.raises(TypeError, match="JaxModel"):
        stack_models([regressor.to_jax()])
    with pytest.raises(NotFittedError):
        DecisionTreeRegressor().to_jax()
    with pytest.raises(ValueError, match="x64"):
        DecisionTreeRegressor().fit(make_column([0, 1]), [0, 1e100]).to_jax()
    with pytest.raises(ValueError, match="init"):
        GradientBoostingRegressor(n_estimators=1, init=regressor).fit(*make_dataset(True)).to_jax()
