"""The meaning of a tree's parameters, derived independently of the code that fits the tree."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse

from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.schema import Schema
from jaxcart.testing.audit_case import AuditCase, NodeArrays
from jaxcart.testing.sparse_columns import SparseColumns

Parameters = Mapping[str, Any]  # a tree estimator's, as `get_params` returns them

_CRITERION_SYNONYMS = {"log_loss": "entropy", "friedman_mse": "squared_error"}


def normalize_hyperparameters(params: Hyperparameters, row_count: int) -> Hyperparameters:
    """Return `params` with the criterion's main name, and fractions of `row_count` as counts."""
    criterion = params.criterion
    if isinstance(criterion, str):
        criterion = _CRITERION_SYNONYMS.get(criterion, criterion)

    def to_count(limit: float) -> int:
        return int(limit) if isinstance(limit, Integral) else math.ceil(limit * row_count)

    return replace(
        params,
        criterion=criterion,
        min_samples_split=to_count(params.min_samples_split),
        min_samples_leaf=to_count(params.min_samples_leaf),
    )


def read_hyperparameters(parameters: Parameters, schema: Schema, row_count: int) -> Hyperparameters:
    """Return the rules of growth that `parameters` set, for `row_count` rows of `schema`."""
    names, signs = schema.names, parameters["monotonic_cst"]
    if isinstance(signs, Mapping):
        features = range(schema.n_features)
        signs = [signs.get(names[k] if names else k, signs.get(k, 0)) for k in features]
    max_features = _count_sampled_features(parameters["max_features"], schema.n_features)
    params = Hyperparameters(
        criterion=parameters["criterion"],
        random_splitter=parameters["splitter"] == "random",
        max_depth=parameters["max_depth"],
        min_samples_split=parameters["min_samples_split"],
        min_samples_leaf=parameters["min_samples_leaf"],
        min_weight_fraction_leaf=float(parameters["min_weight_fraction_leaf"]),
        max_features=max_features if max_features < schema.n_features else None,
        max_leaf_nodes=parameters["max_leaf_nodes"],
        min_impurity_decrease=float(parameters["min_impurity_decrease"]),
        monotonic_cst=tuple(map(int, signs)) if signs is not None and any(signs) else None,
    )
    return normalize_hyperparameters(params, row_count)


def _count_sampled_features(max_features: str | float | None, feature_count: int) -> int:
    """Return how many of `feature_count` features `max_features` samples at each node."""
    if max_features is None:
        return feature_count
    if isinstance(max_features, str):
        is_sqrt = max_features == "sqrt"
        return math.isqrt(feature_count) if is_sqrt else max(1, feature_count.bit_length() - 1)
    if isinstance(max_features, Integral):
        return int(max_features)
    return max(1, int(max_features * feature_count))


def create_case(nodes: NodeArrays, data: Dataset, params: Hyperparameters) -> AuditCase:
    """Return the case of the unpruned tree `nodes`, which `params` grew on `data`."""
    if nodes.value is not None and data.y.shape[1] != (output_count := nodes.value.shape[1]):
        raise ValueError(f"y has {data.y.shape[1]} outputs, but the model has {output_count}.")
    is_categorical = data.schema.categorical_mask
    if is_categorical is None:
        is_categorical = np.zeros(data.schema.n_features, bool)
    X = data.X
    return AuditCase(
        nodes=nodes,
        columns=SparseColumns(X) if isinstance(X, sparse.csr_array) else np.asarray(X, float).T,
        is_categorical=is_categorical,
        y=data.y,
        n_classes=data.n_classes,
        weight=np.ones(len(data.y)) if data.weight is None else data.weight,
        params=params,
    )


def create_estimator_case(
    nodes: NodeArrays, data: Dataset, parameters: Parameters, row_count: int
) -> AuditCase:
    """Return the case of the tree `nodes`, which an estimator with `parameters` fitted on `data`.

    A fractional limit is a fraction of `row_count`.
    """
    return replace(
        create_case(nodes, data, read_hyperparameters(parameters, data.schema, row_count)),
        ccp_alpha=float(parameters["ccp_alpha"]),
        chi2_alpha=parameters.get("chi2_alpha"),
        chi2_bonferroni=parameters.get("chi2_bonferroni", False),
    )
