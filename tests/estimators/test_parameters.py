"""Invalid parameters raise by name, and valid ones resolve to hyperparameters."""

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, tree

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor, load, save
from jaxcart.estimators.parameters import resolve_hyperparameters
from jaxcart.files.model_codec import ESTIMATOR_CLASSES
from jaxcart.growth.grower import TreeGrower
from jaxcart.inputs.dataset import read_dataset

X = pd.DataFrame(np.arange(200.0).reshape(20, 10)).add_prefix("x")
Y = np.arange(20) % 2
INVALID_VALUES = {
    "criterion": ["squared_error", None, ["gini"]],
    "splitter": ["fast"],
    "max_depth": [0, 2.0, "3", True],
    "min_samples_split": [1, 0.0, 2.0],
    "min_samples_leaf": [0, 1.0, None],
    "min_weight_fraction_leaf": [-0.1, 0.6],
    "max_features": [0, 1.5, "auto"],
    "random_state": [-1, 2**32, 0.5],
    "max_leaf_nodes": [1],
    "min_impurity_decrease": [-1e-30, np.nan],
    "class_weight": ["even", 2],
    "loss_matrix": ["costs", 1, [0, 1], np.ones((2, 2))],
    "ccp_alpha": [-1, np.nan, None, np.zeros(2)],
    "chi2_alpha": [-0.1, 1.1],
    "chi2_bonferroni": ["yes"],
    "monotonic_cst": [[1], [2] * 10, [0.5] * 10, "up", {"z": 1}, {"x0": 3}],
    "max_surrogates": [-1, 1.5, None],
    "categorical_features": ["auto"],
    "device": ["abacus", "cpu:99"],
    "n_jobs": [0, 1.5],
    "verbose": [-1, "loud"],
}


def resolve_parameters(weight=None, **parameters):
    data = read_dataset(X, Y, weight, classify=False)
    return resolve_hyperparameters(DecisionTreeRegressor(**parameters), data)


def test_invalid_values_cover_every_parameter():
    assert INVALID_VALUES.keys() == DecisionTreeClassifier().get_params().keys()


@pytest.mark.parametrize(
    ("name", "value"), [(n, v) for n, values in INVALID_VALUES.items() for v in values]
)
def test_invalid_parameter_raises_before_growth(name, value, monkeypatch):
    monkeypatch.delattr(TreeGrower, "grow_tree")
    with pytest.raises(ValueError, match=name):
        DecisionTreeClassifier(**{name: value}).fit(X, Y)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (DecisionTreeRegressor(criterion="gini"), Y, "'criterion'"),
        (DecisionTreeRegressor(criterion="poisson"), Y - 0.1, "negative"),
        (DecisionTreeRegressor(criterion="poisson"), np.c_[Y, 0 * Y], "positive sum"),
        (DecisionTreeRegressor(monotonic_cst={"x0": 1}), np.c_[Y, Y], "multiple outputs"),
        (DecisionTreeClassifier(monotonic_cst={"x0": 1}), np.arange(20) % 3, "multiclass"),
        (DecisionTreeClassifier(monotonic_cst={"x2": 1}, categorical_features=[2]), Y, "'x2'"),
    ],
)
def test_parameter_incompatible_with_data_raises(model, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)


def test_poisson_check_ignores_zero_weight_rows():
    with pytest.raises(ValueError, match="positive sum"):
        resolve_parameters(weight=1 - Y, criterion="poisson")


@pytest.mark.parametrize("arguments", [{}, {"ccp_alpha": -1}, {"chi2_alpha": 2}])
def test_invalid_prune_arguments_raise(arguments):
    with pytest.raises(TypeError, match="_alpha"):
        DecisionTreeClassifier().fit(X, Y).prune(**arguments)


@pytest.mark.parametrize(
    ("max_features", "count"),
    [("sqrt", 3), ("log2", 3), (0.59, 5), (0.01, 1), (np.int8(4), 4), (1.0, None), (50, None)],
)
def test_max_features_resolves_to_count(max_features, count):
    assert resolve_parameters(max_features=max_features).max_features == count


def test_fractional_limits_count_nonzero_weight_rows():
    resolved = resolve_parameters(
        weight=Y * 7, min_samples_leaf=0.21, min_samples_split=np.float32(0.5)
    )
    assert (resolved.min_samples_leaf, resolved.min_samples_split) == (3, 5)


def test_huge_limits_are_accepted():
    assert resolve_parameters(max_depth=10**30, max_leaf_nodes=10**30) == resolve_parameters()
    assert DecisionTreeRegressor(min_samples_leaf=10**30).fit(X, Y).get_n_leaves() == 1


def test_monotonic_cst_resolves_to_signs():
    assert resolve_parameters(monotonic_cst={"x1": -1}).monotonic_cst == (0, -1, *[0] * 8)
    assert resolve_parameters(monotonic_cst=np.zeros(10)).monotonic_cst is None


def test_friedman_mse_is_squared_error():
    assert resolve_parameters(criterion="friedman_mse") == resolve_parameters()


SKLEARN_ESTIMATORS = [
    pytest.param(getattr(module, name), marks=[pytest.mark.slow] if module is ensemble else [])
    for module in (tree, ensemble)
    for name in ESTIMATOR_CLASSES
    if hasattr(module, name)
]


@pytest.mark.parametrize("sklearn_type", SKLEARN_ESTIMATORS, ids=lambda kind: kind.__name__)
def test_sklearn_default_parameters_give_default_model(sklearn_type, tmp_path):
    kind, parameters = ESTIMATOR_CLASSES[sklearn_type.__name__], sklearn_type().get_params()
    overrides = {"random_state": 0} | ({"n_estimators": 2} if "n_estimators" in parameters else {})
    save(kind(**parameters | overrides).fit(X, Y), tmp_path / "model")
    model = load(tmp_path / "model")
    assert model.get_params().items() >= (parameters | overrides).items()
    np.testing.assert_array_equal(model.predict(X), kind(**overrides).fit(X, Y).predict(X))
