"""The limits of `fit_trees` as arrays and tracers, and the estimators of the resulting models."""

import pickle
from dataclasses import fields
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV

import jaxcart
from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor, Tree, fit_trees
from jaxcart.growth.strategy import override_strategy
from jaxcart.testing import audit
from tests.functional.test_fit_trees import CODES, COUNTS, UNSEEN, X, Y
from tests.test_docs import ROOT, read_code_blocks

# With these, the stack has six grown trees, and shares the program of `test_fit_trees`.
WEIGHTS = COUNTS[:3] / 7
GRID = {
    "min_samples_leaf": np.array([1, 0.1], object)[:, None],
    "min_samples_split": [2, 0.3, 5],
    "min_weight_fraction_leaf": [0, 0, 0.08],
    "min_impurity_decrease": [0.01, 0, 0],
    "max_leaf_nodes": np.array([None, 5])[:, None, None],
    "max_depth": np.array([2, 4, None])[:, None, None, None],
    "ccp_alpha": np.array([0, 0.02, 0.06, np.inf])[:, None, None, None, None],
}


def get_parameters(limits, shape, index):
    """Return the entry at `index` of each of `limits`, as a Python value."""
    return {
        name: np.broadcast_to(np.array(values, object), shape)[index]
        for name, values in limits.items()
    }


def assert_trees_equal(actual, expected):
    for field in fields(Tree):
        arrays = getattr(actual, field.name), getattr(expected, field.name)
        assert np.asarray(arrays[0]).dtype == np.asarray(arrays[1]).dtype
        if field.name in ("impurity", "impurity_decrease", "value", "weighted_n_node_samples"):
            assert_allclose(*arrays, rtol=1e-12, err_msg=field.name)
        else:
            assert_array_equal(*arrays, err_msg=field.name)


@pytest.fixture(scope="module")
def stack():
    return fit_trees(X, Y[1], sample_weight=WEIGHTS, **GRID)


def test_limit_arrays_match_estimators(stack):
    assert stack.shape == (4, 3, 2, 2, 3)
    assert len(np.unique(stack.n_leaves)) > 8
    host_stack = jax.device_get(stack)
    leaves, predictions = stack.apply(UNSEEN), stack(UNSEEN)
    for index in np.ndindex(stack.shape):
        parameters = get_parameters(GRID, stack.shape, index)
        expected = DecisionTreeRegressor(**parameters).fit(X, Y[1], WEIGHTS[index[-1]])
        actual = host_stack[index].to_estimator()
        assert actual.get_params() == expected.get_params()
        assert_trees_equal(actual.tree_, expected.tree_)
        assert_array_equal(leaves[index], expected.apply(UNSEEN))
        assert_allclose(predictions[index], expected.predict(UNSEEN), rtol=1e-12)
        assert host_stack.n_leaves[index] == expected.get_n_leaves()
        importances = host_stack.feature_importances[index]
        assert_allclose(importances, expected.feature_importances_, rtol=1e-6)


def test_pruned_stack_passes_audit(stack):
    assert audit(jax.device_get(stack)[1:3, 1:, 0], X, Y[1], WEIGHTS).checked["pruning"] > 20


def test_pruning_limits_share_growth():
    with override_strategy() as strategies:
        fit_trees(X, Y[1], sample_weight=WEIGHTS, **GRID)
    assert [strategy.batch_size for strategy in strategies] == [6]


def test_new_scalar_limits_compile_nothing(compiled):
    fit = partial(fit_trees, X, Y[1:3, None], sample_weight=WEIGHTS)
    fit()
    compiled.clear()
    for depth, leaf_size in (1, 2), (jnp.int32(2), 0.1), (3, 1):
        compiled.clear()
        stack = fit(max_depth=depth, min_samples_leaf=leaf_size, min_impurity_decrease=1e-9)
        assert compiled == []
        assert stack.values.shape[2] <= 2 ** (int(depth) + 1)
        assert stack[0, 0].to_estimator().get_depth() == depth


def test_path_alphas_give_path_subtrees():
    estimator = DecisionTreeRegressor().fit(X, Y[1], WEIGHTS[0])
    path = estimator.cost_complexity_pruning_path(X, Y[1], WEIGHTS[0]).ccp_alphas[-12:]
    alphas = np.stack([path, path * (1 - 1e-9)]).reshape(-1, 1)
    weights = np.tile(WEIGHTS, (2, 1))  # the shapes of `GRID`, whose program this shares
    stack = fit_trees(X, Y[1], sample_weight=weights, ccp_alpha=alphas, max_leaf_nodes=39)
    expected = [estimator.prune(ccp_alpha=alpha).get_n_leaves() for alpha in alphas[:, 0]]
    assert np.all(np.less(expected[:12], expected[12:]))
    assert jax.device_get(stack).n_leaves[:, 0].tolist() == expected


def test_estimator_works_with_exports(stack, tmp_path):
    frame = pd.DataFrame(X, columns=["rain", "sun", "wind"])
    index = 1, 1, 0, 0, 1
    model = pickle.loads(pickle.dumps(fit_trees(frame, Y[1], sample_weight=WEIGHTS, **GRID)))[index]
    actual = model.to_estimator()
    expected = DecisionTreeRegressor(**actual.get_params()).fit(frame, Y[1], WEIGHTS[1])
    assert jaxcart.export_text(actual) == jaxcart.export_text(expected)
    assert "`sun` <=" in jaxcart.export_sql(actual, "sqlite")
    assert jaxcart.export_onnx(actual).graph.node
    shap_values = (jaxcart.shap_values(tree, frame).values for tree in (actual, expected))
    assert_allclose(*shap_values, atol=1e-12)
    jaxcart.save(actual, tmp_path / "tree.jaxcart")
    assert_array_equal(jaxcart.load(tmp_path / "tree.jaxcart").predict(frame), model(frame))
    with pytest.raises(TypeError, match=r"to_estimator\(\)"):
        jaxcart.export_text(model)
    with pytest.raises(ValueError, match=r"stack\[0, 0, 0, 0, 0\]"):
        stack.to_estimator()
    with pytest.raises(TypeError, match="under jit"):
        jax.eval_shape(lambda model: model.to_estimator(), model)


def test_estimator_has_replaced_values(stack):
    model = stack[0, 0, 0, 0, 0]
    value = np.arange(model.value.size).reshape(model.value.shape) / 3
    estimator = model.replace_values(value).to_estimator()
    assert_array_equal(estimator.predict(UNSEEN), estimator.apply(UNSEEN) / 3)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("max_depth", 2.0, "max_depth must have an integer dtype; got float32"),
        ("ccp_alpha", True, "ccp_alpha must have an integer or float dtype"),
        ("n_classes", 3, "n_classes selects the compiled program"),
        ("max_features", 2, "max_features selects the compiled program"),
    ],
)
def test_invalid_tracer_error_names_cause(name, value, message):
    with pytest.raises(TypeError, match=message):
        jax.eval_shape(lambda value: fit_trees(X, CODES, **{name: value}), value)


def test_key_array_error_names_cause():
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), 4))
    with pytest.raises(ValueError, match=r"single key.*shape \(4,\).*vmap"):
        jax.eval_shape(lambda keys: fit_trees(X, Y, max_features=1, key=keys), keys)


@jax.jit
def fit_classifier_grid(depths, leaf_fractions, alphas, max_leaves):
    """Fit a stack of (max_leaves, depth, leaf fraction, alpha), whose first axis is mapped."""
    depths, leaf_fractions, alphas = jnp.ix_(depths, leaf_fractions, alphas)
    limits = {"max_depth": depths, "min_samples_leaf": leaf_fractions, "ccp_alpha": alphas}
    return jax.vmap(
        lambda count: fit_trees(X, CODES[0], n_classes=3, max_leaf_nodes=count, **limits)
    )(max_leaves)


@pytest.mark.slow
def test_traced_limits_match_estimators_in_one_compilation(compiled):
    fit_classifier_grid(*map(np.array, ([1, 2], [0.5, 0.5], [0.0, 0.0], [2, 2])))
    compiled.clear()
    max_leaves, depths, leaf_fractions, alphas = [6, 99], [3, 50], [0.01, 0.1], [0.0, 0.0251]
    stack = fit_classifier_grid(*map(np.array, (depths, leaf_fractions, alphas, max_leaves)))
    assert compiled == []
    stack = jax.device_get(stack)
    assert stack.shape == (2, 2, 2, 2) and len(np.unique(stack.n_leaves)) > 4
    for index in np.ndindex(stack.shape):
        expected = DecisionTreeClassifier(
            max_leaf_nodes=max_leaves[index[0]],
            max_depth=depths[index[1]],
            min_samples_leaf=leaf_fractions[index[2]],
            ccp_alpha=alphas[index[3]],
        ).fit(X, CODES[0])
        actual = stack[index].to_estimator()
        assert_trees_equal(actual.tree_, expected.tree_)
        assert_array_equal(actual.predict(UNSEEN), expected.predict(UNSEEN), strict=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("position", "axis", "value"), [(0, 1, 0), (1, 2, 1.0), (2, 3, -1.0), (2, 3, np.nan), (3, 0, 1)]
)
def test_invalid_traced_limit_affects_own_models(position, axis, value):
    arguments = list(map(np.array, ([3, 50], [0.01, 0.1], [0.0, 0.01], [6, 99])))
    expected = jax.device_get(fit_classifier_grid(*arguments))
    arguments[position][1] = value
    actual = jax.device_get(fit_classifier_grid(*arguments))
    valid, invalid = ((slice(None),) * axis + (index,) for index in range(2))
    jax.tree.map(assert_array_equal, actual[valid], expected[valid])
    assert np.isnan(actual[invalid].value).all() and (actual[invalid].n_leaves == 1).all()
    with pytest.raises(ValueError, match="invalid"):
        actual[1, 1, 1, 1].to_estimator()


@pytest.mark.slow
def test_parallel_backend_matches_sequential_backend(stack, data_parallel):
    data_parallel()
    actual = fit_trees(X, Y[1], sample_weight=WEIGHTS, **GRID)
    assert_array_equal(actual.links, stack.links)
    assert_allclose(actual.values, stack.values, rtol=1e-6)


@pytest.mark.slow
def test_documented_grid_search_matches_grid_search_cv():
    example = {}
    for block in read_code_blocks(ROOT / "docs" / "fit_trees.md"):
        exec(block, example)
    search = GridSearchCV(DecisionTreeRegressor(), example["grid"], cv=5, refit=False)
    scores = search.fit(example["X"], example["y"]).cv_results_["mean_test_score"]
    expected = scores.reshape(4, 5, 3).transpose(1, 2, 0)  # it sorts the parameters by name
    assert_allclose(example["scores"], expected, atol=1e-6)
