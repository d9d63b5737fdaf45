"""The reader of jaxcart's single trees, with and without cross-validation."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator

from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.loss_matrix import read_loss_matrix
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.inputs.schema import Schema
from jaxcart.inputs.targets import read_labels, read_targets
from jaxcart.inputs.weights import read_weights
from jaxcart.outputs import get_classes_per_output
from jaxcart.protocols import (
    Model,
    TreeCVModel,
    TreeModel,
    check_fitted,
    is_boosting_member,
    is_forest_member,
)
from jaxcart.runtime.floats import TOLERANCE
from jaxcart.testing.audit_case import (
    AuditCase,
    CategoryPartition,
    CheckResult,
    Floats,
    NodeArrays,
    SurrogateCase,
)
from jaxcart.testing.readers.loss_matrix import apply_loss_matrix
from jaxcart.testing.readers.parameters import create_estimator_case
from jaxcart.tree.structure import Tree


def encode_training_data(
    model: Model | BaseEstimator,
    schema: Schema,
    X: MatrixLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
) -> Dataset:
    """Return the arguments of `fit`, encoded by `schema` and by the classes of `model`."""
    matrix = schema.encode(X, type(model).__name__)
    if not isinstance(matrix, sparse.csr_array):
        matrix = np.asfortranarray(matrix, np.float64)
    row_count = matrix.shape[0]
    weight, model_classes = read_weights(sample_weight, row_count), get_classes_per_output(model)
    if not model_classes:
        return Dataset(schema, matrix, read_targets(y, row_count), None, weight)
    classes, codes = read_labels(y, row_count)
    if len(classes) != len(model_classes):
        raise ValueError(f"y has {len(classes)} outputs, but the model has {len(model_classes)}.")
    for column, labels, model_labels in zip(codes.T, classes, model_classes):
        model_codes = {label: code for code, label in enumerate(model_labels.tolist())}
        if unknown := [label for label in labels.tolist() if label not in model_codes]:
            raise ValueError(f"y holds {unknown}, which are not among the model's classes.")
        column[:] = np.take([model_codes[label] for label in labels.tolist()], column)
    return Dataset(schema, matrix, codes, tuple(model_classes), weight)


def read_training_data(
    model: Model, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None
) -> Dataset:
    """Return the arguments of `fit`, encoded as the fitted `model` encodes them."""
    check_fitted(model)
    return encode_training_data(model, model.schema_, X, y, sample_weight)


def to_node_arrays(tree: Tree) -> NodeArrays:
    """Return the arrays of `tree`."""
    subsets = {}
    for node_index in np.flatnonzero(np.isnan(tree.threshold)).tolist():
        entries = slice(*tree.category_offsets[node_index : node_index + 2])
        subsets[node_index] = CategoryPartition(
            tree.category_codes[entries], tree.category_left[entries]
        )
    return NodeArrays(
        children_left=tree.children_left,
        children_right=tree.children_right,
        feature=tree.feature,
        threshold=tree.threshold,
        missing_go_to_left=tree.missing_go_to_left,
        value=tree.value,
        category_subsets=subsets,
        n_node_samples=tree.n_node_samples,
        weighted_n_node_samples=tree.weighted_n_node_samples,
        impurity=tree.impurity,
        impurity_decrease=tree.impurity_decrease,
        neighbours=tree.neighbours,
        saw_missing=tree.saw_missing,
    )


def create_tree_case(model: TreeModel, data: Dataset, row_count: int) -> AuditCase:
    """Return the case of `model`, which was grown on `data`.

    A fractional limit is a fraction of `row_count`.
    """
    nodes = to_node_arrays(model.tree_)
    return create_estimator_case(nodes, data, model.get_params(deep=False), row_count)


def read_tree(
    model: TreeModel, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None
) -> Iterator[AuditCase]:
    """Yield the case of `model`, which was fitted on the other arguments."""
    if is_forest_member(model) or is_boosting_member(model):
        raise TypeError(
            "model is a member of an ensemble, which determined its rows and targets. Audit the "
            "ensemble."
        )
    data = read_training_data(model, X, y, sample_weight)
    parameters = model.get_params(deep=False)
    data = data.apply_class_weight(parameters.get("class_weight"))
    case = create_tree_case(model, data, data.n_nonzero_weight_rows)
    table, max_surrogates = model.tree_.surrogates, parameters["max_surrogates"]
    if table or max_surrogates:
        case = replace(case, surrogates=SurrogateCase(table, max_surrogates, case.weight))
    if (loss_matrix := parameters.get("loss_matrix")) is not None:
        case = apply_loss_matrix(case, model, read_loss_matrix(loss_matrix, data.classes or ()))
    yield case


def read_cv_tree(
    model: TreeCVModel, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None
) -> Iterator[AuditCase]:
    """Yield the case of the final tree of `model`, with a check of its choice of alpha."""
    check_fitted(model)
    [case] = read_tree(model.best_estimator_, X, y, sample_weight)
    expected = model.ccp_alphas_[_select_pruning_step(model.cv_scores_, model.rule)]
    actual = [case.ccp_alpha, model.ccp_alpha_, float(model.ccp_alphas_[model.best_index_])]
    message = (
        f"rule={model.rule!r} selects alpha {expected} from cv_scores_, but best_estimator_, "
        f"ccp_alpha_ and best_index_ give {actual}"
    )
    yield replace(
        case,
        model_checks=[
            *case.model_checks,
            CheckResult("choice of alpha", set(actual) == {expected}, message),
        ],
        unchecked=[*case.unchecked, "cv_scores_: the folds' trees are not kept"],
    )


@np.errstate(invalid="ignore")
def _select_pruning_step(scores: Floats, rule: str) -> int:
    """Return the last step with the best mean of the (step, fold) `scores`.

    If `rule` is "1se", return the last step within one standard error of that.
    """
    means, fold_count = scores.mean(axis=1), scores.shape[1]
    best_index = np.nanargmax(means)
    if np.isinf(means[best_index]):
        return int(np.flatnonzero(means == means[best_index])[-1])
    min_mean = means[best_index] - TOLERANCE * np.abs(scores[best_index]).mean()
    if rule == "1se" and fold_count > 1:
        min_mean -= scores[means >= min_mean][-1].std(ddof=1) / np.sqrt(fold_count)
    return int(np.flatnonzero(means >= min_mean)[-1])
