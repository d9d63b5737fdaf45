"""Reading a `JaxModel`: its stack's axes, its node arrays, new values, and `jax.export`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcart import DecisionTreeRegressor, RandomForestRegressor, stack_models
from tests.export.test_saved_jax_models import load_model

rng = np.random.default_rng(0)
X = rng.integers(-25, 25, (60, 3)).astype(np.float32)
Y = X.sum(axis=1) + rng.random(60)
NODE_ARRAYS = "children_left", "children_right", "feature", "threshold", "missing_go_to_left"


@pytest.fixture(scope="module")
def estimators():
    return [DecisionTreeRegressor(max_depth=depth).fit(X, Y) for depth in (1, 2, 3)]


@pytest.fixture(scope="module")
def stack(estimators):
    return stack_models(estimators)


def test_stack_indexes_like_array(stack):
    assert (stack.shape, len(stack), stack[0].shape, stack[None].shape) == ((3,), 3, (), (1, 3))
    assert [int(model.n_leaves) for model in stack] == [2, 4, 8]
    host_stack = jax.device_get(stack)
    for index in -1, jnp.int32(1), slice(None, None, -2), [2, 2], np.array([True, False, True]):
        assert_array_equal(host_stack[index].n_leaves, np.array([2, 4, 8])[index])
    assert jax.jit(lambda stack: stack[stack.n_leaves.argmax()].n_leaves)(stack) == 8
    assert stack[0]
    with pytest.raises(TypeError, match="single model"):
        len(stack[0])
    for index in 3, jnp.int32(3), (0, 0):
        with pytest.raises(IndexError):
            stack[index]


@pytest.mark.parametrize("x64", [False, True])
def test_node_arrays_under_jit_match_trees(stack, estimators, x64):
    names = *NODE_ARRAYS, "value", "feature_importances"
    with jax.enable_x64(x64):
        arrays = jax.jit(lambda stack: {name: getattr(stack, name) for name in names})(stack)
    arrays = jax.device_get(arrays)
    assert arrays["threshold"].dtype == (np.float64 if x64 else np.float32)
    for index, estimator in enumerate(estimators):
        tree = estimator.tree_
        for name in NODE_ARRAYS:
            assert_array_equal(arrays[name][index, : tree.node_count], getattr(tree, name))
        assert (arrays["feature"][index, tree.node_count :] == -2).all()
        assert_allclose(arrays["value"][index, : tree.node_count], tree.value, rtol=1e-6)
        importances = arrays["feature_importances"][index]
        assert_allclose(importances, estimator.feature_importances_, rtol=1e-6)


def test_replaced_values_predict_and_differentiate(stack, estimators):
    model, leaves = stack[2], estimators[2].apply(X)
    value = rng.random(model.value.shape)
    assert_array_equal(model.replace_values(value)(X), value[leaves, 0, 0])
    assert_allclose(model(X), estimators[2].predict(X), rtol=1e-12)
    gradient = jax.jit(jax.grad(lambda value: model.replace_values(value)(X).sum()))(model.value)
    assert_array_equal(gradient[:, 0, 0], np.bincount(leaves, minlength=len(value)))
    with pytest.raises(ValueError, match=r"value must have shape \(16, 1, 1\)"):
        model.replace_values(value[:, 0, 0])
    with pytest.raises(ValueError, match="range of float32"):
        model.replace_values(value * 1e60)


def test_padding_trees_add_no_leaves_or_values(estimators):
    forest = RandomForestRegressor(16, max_depth=2, random_state=0).fit(X, Y)
    stack = stack_models([estimators[0], forest])
    assert stack.n_leaves.tolist() == [2, sum(tree.get_n_leaves() for tree in forest.estimators_)]
    assert_allclose(stack.feature_importances[1], forest.feature_importances_, rtol=1e-6)
    assert_array_equal(stack.replace_values(np.ones(stack.value.shape))(X), 1)


def test_categorical_split_has_nan_threshold():
    model = jax.device_get(load_model("JaxModel-tree", 2))
    is_categorical = np.isin(model.feature, [2, 3])
    assert is_categorical.any()
    assert_array_equal(np.isnan(model.threshold), is_categorical)


def test_export_accepts_symbolic_row_count(stack, estimators):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 3"), np.float32)
    exported = jax.export.export(jax.jit(lambda X: (stack(X), stack.apply(X))))(rows)
    for row_count in 1, 60:
        predictions, leaves = exported.call(X[:row_count])
        assert_array_equal(leaves[2], estimators[2].apply(X[:row_count]))
        assert_allclose(predictions[2], estimators[2].predict(X[:row_count]), rtol=1e-6)


def test_converted_model_has_no_estimator(stack):
    with pytest.raises(TypeError, match="converted from"):
        stack[0].to_estimator()


@pytest.mark.parametrize("name", ["JaxModel-tree", "fit_trees-tree"])
def test_released_pickle_asks_for_new_conversion(name):
    model = load_model(name, 2)
    assert model.shape == () and model.n_leaves > 2
    for read in model.to_estimator, lambda: model.feature_importances:
        with pytest.raises(ValueError, match=r"Convert the estimator again"):
            read()
