"""The reader of scikit-learn's single trees."""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike
from sklearn.tree import BaseDecisionTree as ScikitLearnTree
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.validation import check_is_fitted

from jaxcart.inputs.features import read_features
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.testing.audit_case import AuditCase, CategoryPartition, Conventions, Floats, NodeArrays
from jaxcart.testing.readers.parameters import create_estimator_case
from jaxcart.testing.readers.trees import encode_training_data

CONVENTIONS = Conventions(
    tolerance=Fraction(1, 10**9),  # its sums are plain floats, and are not centred
    has_exact_rules=False,
    feature_dtype=np.float32,
    max_exhaustive_categories=2,
    clips_values=True,
    failure_hint="scikit-learn rounds X to float32, treats values within 1e-7 as equal, and loses "
    "the variance of targets that are tiny or far from zero.",
)


def read_scikit_learn_tree(
    model: ScikitLearnTree, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None
) -> Iterator[AuditCase]:
    """Yield the case of `model`, which was fitted on the other arguments."""
    check_is_fitted(model)
    tree, parameters = model.tree_, model.get_params(deep=False)
    if not isinstance(model.criterion, str):
        raise TypeError(
            f"The criterion of a scikit-learn tree must be a str; got {model.criterion!r}."
        )
    schema, _ = read_features(X, getattr(model, "is_categorical_", None))
    if schema.n_features != model.n_features_in_:
        raise ValueError(
            f"X has {schema.n_features} features, but the model has {model.n_features_in_}."
        )
    data = encode_training_data(model, schema, X, y, sample_weight)
    if (class_weight := parameters.get("class_weight")) is not None:
        factors = compute_sample_weight(class_weight, np.asarray(y))
        data = replace(data, weight=factors if data.weight is None else factors * data.weight)
    nodes = NodeArrays(
        children_left=tree.children_left,
        children_right=tree.children_right,
        feature=tree.feature,
        threshold=tree.threshold,
        missing_go_to_left=tree.missing_go_to_left,
        value=tree.value,
        n_node_samples=tree.n_node_samples,
        weighted_n_node_samples=tree.weighted_n_node_samples,
        impurity=tree.impurity,
    )
    case = create_estimator_case(nodes, data, parameters, len(data.y))
    if case.is_categorical.any():
        nodes = replace(nodes, category_subsets=_infer_category_subsets(model, X, case))
    yield replace(case, nodes=nodes, conventions=CONVENTIONS)


def _infer_category_subsets(
    model: ScikitLearnTree, X: MatrixLike, case: AuditCase
) -> dict[int, CategoryPartition]:
    """Return the subsets of `model`, which it does not expose, from its decision paths of `X`."""
    nodes, paths, subsets = case.nodes, model.decision_path(X).tocsc(), {}

    def list_categories(node_index: int, feature: int) -> Floats:
        rows = paths.indices[paths.indptr[node_index] : paths.indptr[node_index + 1]]
        x = case.columns[feature, rows[case.weight[rows] > 0]]
        return np.unique(x[~np.isnan(x)])

    for node_index in np.flatnonzero(nodes.children_left >= 0).tolist():
        if case.is_categorical[feature := nodes.feature[node_index]]:
            codes = list_categories(node_index, feature)
            left_codes = list_categories(nodes.children_left[node_index], feature)
            subsets[node_index] = CategoryPartition(codes, np.isin(codes, left_codes))
    return subsets
