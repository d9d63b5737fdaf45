"""Conversion of packed trees to the fields of a `JaxModel`, and of such a model to an estimator.

Pickles name this module and `create_estimator`.
"""

from typing import TypedDict

import jax
import numpy as np
from jax import Array

from jaxcart.estimators.classifier import DecisionTreeClassifier
from jaxcart.estimators.regressor import DecisionTreeRegressor
from jaxcart.estimators.trees import BaseDecisionTree, create_fitted_tree
from jaxcart.export.jax_model import Comparands, JaxModel, NodeRecords
from jaxcart.export.jax_nodes import read_splits
from jaxcart.export.jax_predict import Residuals
from jaxcart.functional.arguments import FitOptions
from jaxcart.functional.limits import Limits, to_parameter
from jaxcart.functional.packing import TreeArrays
from jaxcart.inputs.dataset import Dataset
from jaxcart.runtime.arrays import AnyArray, NumpyArray, get_array_namespace
from jaxcart.tree.structure import LEAF, Tree


class ModelFields(TypedDict):
    """The array fields of a `JaxModel` that `fit_trees` returns."""

    roots: Array
    links: Array
    float32: Comparands
    float64: Comparands
    values: Array
    baseline: Array
    divisor: Array
    rate: Array
    labels: Array | None
    residuals: Residuals
    importances: Array
    records: NodeRecords
    limits: dict[str, Array]


def create_model_fields(options: FitOptions, trees: TreeArrays, limits: Limits) -> ModelFields:
    """Return the fields for the NumPy or JAX `trees` and their `limits`, of shape (tree, setting).

    The labels of a failed tree are NaN or -1.
    """
    nodes, shape, float_dtype = trees.nodes, trees.has_failed.shape, options.float_dtype
    xp, labels = get_array_namespace(nodes.links), None
    if options.n_classes:
        codes = xp.arange(options.n_classes, dtype=options.label_dtype)
        no_label = np.nan if options.label_dtype.kind == "f" else -1
        labels = xp.where(trees.has_failed[..., None, None], no_label, codes)

    def create_comparands(thresholds: Array) -> Comparands:
        no_categories = xp.zeros((*shape, 0, 1, thresholds.shape[-1]), np.uint32)
        return Comparands(thresholds, no_categories, xp.zeros((*shape, 0, 1), np.int32))

    return ModelFields(
        roots=xp.zeros((*shape, 1), np.uint32),
        links=nodes.links,
        float32=create_comparands(nodes.float32_thresholds),
        float64=create_comparands(nodes.float64_thresholds),
        values=nodes.values,
        baseline=xp.zeros((*shape, 1), float_dtype),
        divisor=xp.ones(shape, float_dtype),
        rate=xp.ones(shape, float_dtype),
        labels=labels,
        residuals=Residuals(
            nodes.value_residuals,
            xp.zeros((*shape, 1, 2), np.uint32),
            xp.zeros((*shape, 2), np.uint32),
        ),
        importances=trees.importances,
        records=nodes.records,
        limits={
            name: xp.array(array)[..., None].view(np.uint32)
            for name, array in limits._asdict().items()
        },
    )


def read_limit_parameters(model: JaxModel) -> dict[str, float | None]:
    """Return the limits that `fit_trees` gave the single `model`, as the estimators' parameters."""
    return {
        name: to_parameter(name, float(_join_float_words(words)))
        for name, words in (model.limits or {}).items()
    }


def create_estimator(model: JaxModel) -> BaseDecisionTree:
    """Return the fitted estimator for `model`, a single tree that `fit_trees` returned."""
    model = jax.device_get(model)
    signature, params = model.signature, model.signature.params
    assert params is not None
    tree, classes = _create_tree(model), None
    if model.labels is not None:
        classes = (np.array(model.labels[0], float if model.labels.dtype.kind == "f" else int),)
    estimator_type = DecisionTreeRegressor if classes is None else DecisionTreeClassifier
    template = estimator_type(
        criterion=params.criterion,
        splitter="random" if params.random_splitter else "best",
        max_features=params.max_features,
    ).set_params(**read_limit_parameters(model))
    no_rows = np.zeros((0, tree.n_features))
    data = Dataset(signature.schema, no_rows, np.zeros((0, 1)), classes, None)
    return create_fitted_tree(template, data, tree)


def _create_tree(model: JaxModel) -> Tree:
    """Return the `Tree` of the single `model`, whose arrays are on the host."""
    assert model.records is not None and model.residuals is not None
    if not (n_nodes := np.count_nonzero(model.records.n_rows)):
        raise ValueError(
            "The model has no tree, since its inputs to fit_trees were invalid. Call fit_trees "
            "outside jit and vmap to see the cause."
        )
    records, links, thresholds, values, residuals = jax.tree.map(
        lambda array: array[:n_nodes],
        (model.records, model.links, model.float64.thresholds, model.values, model.residuals[0]),
    )
    splits = read_splits(links, thresholds, None)
    is_split = splits.children_left != LEAF
    value = values.astype(np.float64)
    if residuals is not None and values.dtype != np.float64:
        value += _join_float_words(residuals)
    return Tree(
        n_features=model.signature.schema.n_features,
        n_classes=np.array(model.signature.n_classes or [1], np.intp),
        children_left=np.array(splits.children_left, np.intp),
        children_right=np.array(splits.children_right, np.intp),
        feature=np.array(splits.feature, np.intp),
        threshold=np.array(splits.threshold),
        missing_go_to_left=np.array(splits.missing_go_to_left, np.uint8),
        impurity=_join_float_words(records.impurity),
        impurity_decrease=_join_float_words(records.impurity_decrease),
        n_node_samples=records.n_rows.astype(np.intp),
        weighted_n_node_samples=_join_float_words(records.weight),
        value=value,
        category_offsets=np.zeros(n_nodes + 1, np.intp),
        category_codes=np.zeros(0, np.int32),
        category_left=np.zeros(0, bool),
        neighbours=np.where(is_split[:, None], _join_float_words(records.neighbours), np.nan),
        saw_missing=np.array(records.saw_missing),
    )


def _join_float_words(words: AnyArray) -> NumpyArray:
    """Return a new array of the float64 values whose two uint32 words are the last axis."""
    return np.array(words, order="C").view(np.float64)[..., 0]
