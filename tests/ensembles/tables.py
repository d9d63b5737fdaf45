"""Small datasets that several test modules share, so that they also share compiled kernels."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor

from tests.oracle import assert_same_tree

_generator = np.random.default_rng(0)
# Rounded to float32, as scikit-learn would, so that both libraries see the same values.
X = _generator.normal(size=(240, 5)).astype(np.float32).astype(np.float64)
Y = 2 * X[:, 0] + X[:, 1] * X[:, 2] + _generator.normal(size=240)
TWO = (Y > 0).astype(int)  # two classes
THREE = np.digitize(Y, [-1, 1])  # three classes
RARE = np.where((X[:, 3] > 1.5) & (np.arange(240) % 2 == 0), 2, TWO)  # class 2 has a few rows
COUNTS = _generator.integers(0, 4, 240).astype(float)  # integer weights, including 0

# Numeric and categorical features with missing values, and their regression target.
FRAME = pd.DataFrame(
    {
        "size": np.where(_generator.random(240) < 0.15, np.nan, X[:, 0]),
        "colour": _generator.choice(np.array(["red", "green", "blue", "grey", None]), 240),
        "noise": X[:, 3],
        "shape": pd.Categorical(_generator.choice(list("abcdef"), 240)),
    }
)
PRICE = (
    FRAME["size"].fillna(3)
    + 4 * FRAME["colour"].isin(["red", "blue"])
    + FRAME["shape"].isin(["a", "e"])
    + X[:, 4] / 4
).to_numpy()

VISITS = _generator.poisson(np.exp(Y / 3)).astype(float)  # counts, a third of them 0
COSTS = np.exp(Y / 6) * _generator.gamma(30, 1 / 30, 240)  # positive


def mark_slow(*values, **kwargs):
    """Return the parameter set `values`, marked as slow."""
    return pytest.param(*values, marks=pytest.mark.slow, **kwargs)


def get_members(model):
    """Return the members of a forest or a boosting `model` as a flat list."""
    return list(np.array([*model.estimators_], object).flat)


def get_trees(model):
    """Return the `tree_` of each member of `model`."""
    return [member.tree_ for member in get_members(model)]


def assert_same_members(actual, expected, **kwargs):
    """Assert that two ensembles have the same trees. `kwargs` go to `assert_same_tree`."""
    for tree, expected_tree in zip(get_trees(actual), get_trees(expected), strict=True):
        assert_same_tree(tree, expected_tree, **kwargs)


def fit_histogram_boosting(model, features, y, weight=None):
    """Return scikit-learn's histogram boosting with the parameters of `model`, fitted.

    With under 256 distinct values in each of `features`, it searches every threshold too.
    """
    names = "loss", "learning_rate", "max_depth", "min_samples_leaf", "l2_regularization"
    peer = HistGradientBoostingRegressor(max_iter=model.n_estimators, early_stopping=False)
    return peer.set_params(**{name: getattr(model, name) for name in names}).fit(
        features, y, weight
    )
