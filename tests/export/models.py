"""Small datasets, and a cached fitted model of each estimator class. Do not modify those."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import jaxcart
from jaxcart.inputs.schema import Schema
from jaxcart.protocols import copy_with
from jaxcart.tree.structure import LEAF, UNDEFINED, Tree

PARAMETERS = {
    "DecisionTreeClassifier": {},
    "DecisionTreeRegressor": {"max_depth": 5},
    "DecisionTreeClassifierCV": {"cv": 3},
    "DecisionTreeRegressorCV": {"cv": 3, "max_depth": 4},
    "RandomForestClassifier": {"n_estimators": 3, "max_depth": 4, "random_state": 0},
    "RandomForestRegressor": {"n_estimators": 3, "max_depth": 4, "random_state": 0},
    "ExtraTreesClassifier": {"n_estimators": 3, "max_depth": 4, "random_state": 0},
    "ExtraTreesRegressor": {"n_estimators": 3, "max_depth": 4, "random_state": 0},
    "GradientBoostingClassifier": {"n_estimators": 2, "max_depth": 2},
    "GradientBoostingRegressor": {"n_estimators": 4, "subsample": 0.8, "random_state": 0},
}
ESTIMATOR_NAMES = list(PARAMETERS)
TOWNS = np.array(["Bonn", "Kiel", "Ulm", "서울", 'a "b"', None], object)


def parametrize_estimators(*default_names):
    """Parametrize `estimator_name` over all the classes. Those not in `default_names` are slow.

    Without names, only the extra-trees are slow: no other test compiles their kernels.
    """
    default_names = default_names or [name for name in ESTIMATOR_NAMES if "Extra" not in name]
    parameters = [
        pytest.param(name, marks=() if name in default_names else pytest.mark.slow)
        for name in ESTIMATOR_NAMES
    ]
    return pytest.mark.parametrize("estimator_name", parameters)


def make_dataset(mixed, seed=0, n_rows=120):
    """Return a frame and its numeric targets. The numbers are exact in float32; "b" has NaN.

    If `mixed`, the frame also has a text and a numeric categorical column.
    """
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n_rows, 3)).astype("f4").astype("f8"), columns=list("abc"))
    town, zone = rng.integers(len(TOWNS), size=n_rows), rng.integers(4, size=n_rows)
    y = 2 * X["a"] + X["b"] + rng.normal(size=n_rows) / 3
    X.loc[rng.random(n_rows) < 0.15, "b"] = np.nan
    if mixed:
        X["town"] = pd.Series(TOWNS[town], dtype=object)
        X["zone"] = pd.Categorical(np.array([-5, 10, 20, 700])[zone])
        y += 3 * (town % 2) + 2 * (zone % 3)
    return X, y.to_numpy()


def make_labels(y, names=("high", "low", "mid")):
    """Return the quantile bin of each value of `y`, as one of the labels `names`."""
    return np.array(names)[np.argsort(np.argsort(y)) * len(names) // len(y)]


@cache
def get_fitted_model(estimator_name, mixed=True, **options):
    """Return the estimator `estimator_name` with `options`, fitted on `make_dataset(mixed)`."""
    X, y = make_dataset(mixed)
    model = getattr(jaxcart, estimator_name)(**PARAMETERS[estimator_name] | options)
    return model.fit(X, make_labels(y) if "Classifier" in estimator_name else y)


def make_column(values):
    """Return `values` as a float64 matrix of one column."""
    return np.array(values, np.float64)[:, None]


def make_leaf_forest(probabilities):
    """Return a forest on one feature, with a single-leaf tree for each row of `probabilities`."""
    forest, leaf = get_fitted_model("RandomForestClassifier"), make_chain_model(0)
    tree = replace(leaf.tree_, n_classes=np.array([3]), n_node_samples=np.array([120]))
    members = [
        copy_with(forest[0], schema_=leaf.schema_, tree_=replace(tree, value=np.array([[row]])))
        for row in probabilities
    ]
    return copy_with(forest, schema_=leaf.schema_, estimators_=members)


@cache
def make_chain_model(depth):
    """Return a regression tree of `depth` whose every left child is a leaf. It maps k to k."""
    node = np.arange(2 * depth + 1)
    is_split = (node % 2 == 0) & (node < 2 * depth)
    row_counts = np.where(is_split, depth + 1 - node // 2, 1)
    tree = Tree(
        n_features=1,
        n_classes=np.ones(1, np.intp),
        children_left=np.where(is_split, node + 1, LEAF),
        children_right=np.where(is_split, node + 2, LEAF),
        feature=np.where(is_split, 0, UNDEFINED),
        threshold=np.where(is_split, node // 2 + 0.5, UNDEFINED),
        missing_go_to_left=np.zeros(len(node), np.uint8),
        impurity=is_split * 1.0,
        impurity_decrease=is_split * 1.0,
        n_node_samples=row_counts,
        weighted_n_node_samples=row_counts * 1.0,
        value=(node // 2 * 1.0).reshape(-1, 1, 1),
        category_offsets=np.zeros(len(node) + 1, np.intp),
        category_codes=np.zeros(0, np.int32),
        category_left=np.zeros(0, bool),
        neighbours=np.where(is_split[:, None], node[:, None] // 2 + [0, 1], np.nan),
        saw_missing=np.zeros(len(node), bool),
    )
    return copy_with(
        jaxcart.DecisionTreeRegressor(),
        schema_=Schema.create_numeric(1),
        tree_=tree,
        max_features_=1,
    )


def make_correlated_dataset(seed, missing_fraction=0.0):
    """Return correlated numeric, categorical and ordered columns, and a target."""
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=120)
    a, b, c, d, e = signal + rng.normal(0, 0.6, (5, 120))
    X = pd.DataFrame({"a": a.round(1), "b": -b.round(1), "c": c.round()})
    X["town"] = np.array(list("qwertyu"))[d.round().clip(-3, 3).astype(int) + 3]
    X["band"] = pd.cut(-e, [-9, -1, 0, 1, 9], labels=["low", "mid", "high", "top"])
    X.loc[rng.random(120) < 0.05, "b"] = np.nan
    return X.mask(rng.random(X.shape) < missing_fraction), a + d + e
