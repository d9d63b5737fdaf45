"""Conversion of boosting with a log link to scikit-learn's `HistGradientBoostingRegressor`.

scikit-learn's `GradientBoostingRegressor` has no such loss. The histogram estimator predicts by
float64 thresholds and takes missing values, so the conversion keeps every row in its leaf.
"""

import copy
from collections.abc import Mapping

import numpy as np
import sklearn
from sklearn.base import BaseEstimator

from jaxcart.export.sklearn_limits import check_representable
from jaxcart.export.tree_sum import TreeSum
from jaxcart.protocols import BoostingModel
from jaxcart.runtime.arrays import NumpyArray
from jaxcart.tree.structure import Tree

# The parameters that mean the same in both libraries, for any valid value.
_SHARED_PARAMETERS = ("max_depth", "max_leaf_nodes", "l2_regularization")


def to_histogram_boosting(model: BoostingModel, tree_sum: TreeSum) -> BaseEstimator:
    """Return `model`, whose trees are `tree_sum`, as a fitted `HistGradientBoostingRegressor`."""
    schema, parameters = model.schema_, model.get_params(deep=False)
    # Categories are not converted, as for the other losses.
    check_representable(tree_sum, schema, sklearn.ensemble.GradientBoostingRegressor())
    converted = sklearn.ensemble.HistGradientBoostingRegressor(
        loss=model.loss_, max_iter=1, early_stopping=False, random_state=0
    )
    converted.fit(np.zeros((2, schema.n_features)), np.ones(2))
    placeholder = converted._predictors[0][0]
    converted._predictors = [[copy.copy(placeholder)] for _ in tree_sum.trees]
    for (predictor,), tree in zip(converted._predictors, tree_sum.trees):
        predictor.nodes = _convert_nodes(tree, tree_sum.rate, placeholder.nodes.dtype)
    converted._baseline_prediction = tree_sum.baseline.reshape(1, 1).copy()
    if schema.names is not None:
        converted.feature_names_in_ = np.array(schema.names, object)

    signs = parameters["monotonic_cst"]
    return converted.set_params(
        max_iter=len(tree_sum.trees),
        learning_rate=tree_sum.rate,
        min_samples_leaf=_get_min_samples_leaf(parameters["min_samples_leaf"], tree_sum.trees[0]),
        monotonic_cst=dict(signs) if isinstance(signs, Mapping) else copy.deepcopy(signs),
        **{name: parameters[name] for name in _SHARED_PARAMETERS},
    )


def _get_min_samples_leaf(limit: int | float, tree: Tree) -> int:
    """Return `limit` as a count. A fraction is one of the rows that `tree` was grown on."""
    return int(limit if limit >= 1 else np.ceil(limit * tree.n_node_samples[0]))


def _convert_nodes(tree: Tree, learning_rate: float, dtype: np.dtype[np.void]) -> NumpyArray:
    """Return the nodes of `tree` as records of `dtype`, whose values include `learning_rate`."""
    nodes = np.zeros(tree.node_count, dtype)
    nodes["value"] = learning_rate * tree.value[:, 0, 0]
    nodes["count"], nodes["depth"] = tree.n_node_samples, tree.depth
    nodes["is_leaf"], nodes["missing_go_to_left"] = tree.is_leaf, tree.missing_go_to_left
    nodes["feature_idx"], nodes["num_threshold"] = tree.feature.clip(0), tree.threshold
    nodes["left"], nodes["right"] = tree.children_left.clip(0), tree.children_right.clip(0)
    return nodes
